"""Models, runs and engine directories that the released commit wrote open or resume."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from hrvrl_fast import Screener
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.outputs.runs import list_differences
from hrvrl_fast.runtime.files import read_json
from hrvrl_fast.training.fingerprints import fingerprint_model
from tests.engines.tensorrt.double import FakeGpu
from tests.engines.tensorrt.patching import install_double


@pytest.fixture(autouse=True)
def enter_artifact_directory(artifact_directory, monkeypatch):
    monkeypatch.chdir(artifact_directory)


def assert_explanations_match(screener, artifact_directory, model):
    photos = sorted((artifact_directory / "photos").iterdir())[:2]
    expected_results = read_json(artifact_directory / "expected.json")[model]
    for actual, expected in zip(screener.explain(photos, class_name="predicted"), expected_results, strict=True):
        assert (actual.prediction, actual.refer) == (expected["prediction"], expected["refer"])
        assert actual.probabilities == pytest.approx(expected["probabilities"], abs=1e-3)
        assert actual.shapley == pytest.approx(expected["shapley"], abs=1e-2, rel=1e-2)


def read_training_rows(stage_directory):
    rows = map(json.loads, (stage_directory / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "rate" in row]


def resume_run(cli, arguments, source, output, stages):
    """Resume a copy of the run `source`, and check that it continues the last of `stages` and repeats no step."""
    shutil.copytree(source, output)
    assert "resuming at step 1 of" in cli(*arguments, "-o", output).stderr
    assert read_json(output / "run.json")["finished"]
    for stage in stages:
        before, after = read_training_rows(source / stage), read_training_rows(output / stage)
        assert before and after[: len(before)] == before
        assert [row["step"] for row in after] == list(range(1, len(after) + 1))
        assert (len(after) > len(before)) == (stage == stages[-1])


def test_model_loads_every_tensor(artifact_directory):
    expected = load_file(artifact_directory / "model/model.safetensors")
    torch.testing.assert_close(load_model(artifact_directory / "model").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("model", "segmenter"), [("model", "model"), ("run", "segmenter")])
def test_model_and_finished_run_give_the_released_results(artifact_directory, model, segmenter):
    with Screener(model, "cpu", "fp32", segmenter=segmenter) as screener:
        assert_explanations_match(screener, artifact_directory, model)


def test_engine_directory_gives_the_released_results(artifact_directory):
    with install_double(FakeGpu()) as gpu, Screener("engine") as screener:
        assert_explanations_match(screener, artifact_directory, "run")
    assert gpu.executions


def test_finished_run_is_not_overwritten(cli, training_commands):
    assert "finished" in cli(*training_commands["finetune"], "-o", "run", status=1).stderr


def test_interrupted_pretraining_resumes(cli, training_commands, artifact_directory, tmp_path):
    source, output = artifact_directory / "interrupted-pretraining", tmp_path / "run"
    resume_run(cli, training_commands["pretrain"], source, output, ["contrastive", "segmentation"])
    assert load_model(output / "model").segmenter is not None


def test_interrupted_finetuning_resumes(cli, training_commands, artifact_directory, tmp_path):
    source, output = artifact_directory / "interrupted-finetuning", tmp_path / "run"
    resume_run(cli, training_commands["finetune"], source, output, ["tuning", "distilling"])
    actual, expected = (pd.read_csv(run / "validation/predictions.csv") for run in (output, artifact_directory / "run"))
    assert actual["image"].tolist() == expected["image"].tolist()  # the same split
    assert load_model(output / "model").spec.classifier.referral.classes == ("2", "3", "4")


@pytest.mark.parametrize("name", ["dr-atto", "av-atto"])
def test_run_from_a_released_bundled_model_accepts_the_present_one(released_source, name):
    saved = {"init": fingerprint_model(released_source / "hrvrl_fast/weights" / name)}
    assert not list_differences(saved, {"init": fingerprint_model(name)})
    assert list_differences(saved, {"init": fingerprint_model("quality-atto")})
