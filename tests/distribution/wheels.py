"""Building the project's distributions in a copy of the checkout, through the same hooks as pip."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNEL_PATH = "hrvrl_fast/engines/tensorrt/region_mask.cuda.so"


def _call_build_hook(hook, source, output, environment):
    script = f"import sys, setuptools.build_meta as backend; backend.{hook}(sys.argv[1])"
    process = subprocess.run(
        [sys.executable, "-c", script, output], cwd=source, env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def _copy_checkout(directory):
    source = directory / "source"
    for name in ("hrvrl_fast", "kernels", "lean", "tools"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.so", "build"))
    for file in ROOT.iterdir():
        if file.is_file():
            shutil.copy(file, source)
    return source


def build_lean_wheel(directory):
    """Build in the source tree, as `pip install ./lean` does."""
    _call_build_hook("build_wheel", _copy_checkout(directory) / "lean", directory, {})
    return next(directory.glob("*.whl"))


def build_wheel(directory, hook, **environment):
    """`hook` is "build_wheel", which builds from the source distribution, or "build_editable"."""
    source = _copy_checkout(directory)
    if hook == "build_wheel":
        _call_build_hook("build_sdist", source, directory, environment)
        shutil.unpack_archive(next(directory.glob("*.tar.gz")), directory / "unpacked", filter="data")
        (source,) = (directory / "unpacked").iterdir()
    _call_build_hook(hook, source, directory, environment)
    return next(directory.glob("*.whl"))


@functools.cache
def build_cuda_wheel(base_directory):
    """Build the wheel with the real nvcc and CMake, once for each `base_directory`."""
    if sys.platform != "linux" or not (shutil.which("nvcc") and shutil.which("cmake")):
        pytest.skip("the CUDA masking kernel needs Linux, nvcc and cmake")
    return build_wheel(base_directory / "cuda-wheel", "build_wheel")
