"""The source of the released commit, and the files that its code writes."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASED_COMMIT = "bdccfba31eb1959bf52c3c8b45e6024b1afd2e8c"
TRAINING_COMMANDS = {
    "pretrain": "pretrain av --size atto --init random --steps 2 --batch-size 2 --device cpu",
    "finetune": "finetune photos --labels grades.csv --init segmenter --segmenter segmenter --input-size 64 --epochs 1 "
    "--refer 2,3,4 --sensitivity 0.5 --device cpu",
}


@pytest.fixture(scope="package")
def training_commands():
    """The arguments of the interrupted runs, without their outputs. Paths are relative to `artifact_directory`."""
    return {name: command.split() for name, command in TRAINING_COMMANDS.items()}


@pytest.fixture(scope="package")
def released_source(tmp_path_factory):
    try:
        command = ["git", "archive", RELEASED_COMMIT]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git and a clone that has commit {RELEASED_COMMIT[:7]}")
    directory = tmp_path_factory.mktemp("released-source")
    with tarfile.open(fileobj=io.BytesIO(archive)) as file:
        file.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="package")
def artifact_directory(released_source, training_commands, tmp_path_factory):
    """The output of `write_artifacts.py`. With no CPU features, the released code uses eager PyTorch."""
    directory = tmp_path_factory.mktemp("released-artifacts")
    environment = {"NUMBA_CPU_FEATURES": "", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("write_artifacts.py")],
        input=json.dumps(training_commands),
        cwd=directory,
        env=os.environ | environment | {"PYTHONPATH": str(released_source)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return directory
