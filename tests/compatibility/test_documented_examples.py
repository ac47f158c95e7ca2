"""Every Python example in the released commit's documentation runs unchanged."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hrvrl_fast import Screener
from hrvrl_fast.jobs import finetune, pretrain

EXAMPLE_PAGES = "README data deployment evaluation explanation finetuning gpu prediction pretraining sampling"


def read_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.fixture
def run_examples(released_source, artifact_directory, tmp_path, monkeypatch):
    """Return a function that runs the examples of a page among the files that they name, and returns their globals."""
    monkeypatch.chdir(tmp_path)
    for name in ("left.jpg", "right.jpg", "eye.jpg"):
        shutil.copy(artifact_directory / "photos/eye_004.jpg", name)

    def run_page(page, files=None, **variables):
        for name, source in (files or {}).items():
            Path(name).parent.mkdir(exist_ok=True)
            (shutil.copytree if (artifact_directory / source).is_dir() else shutil.copy)(
                artifact_directory / source, name
            )
        for example in read_examples(released_source / ("README.md" if page == "README" else f"docs/{page}.md")):
            exec(example, variables)
        return variables

    return run_page


def override_options(monkeypatch, module, function_name, **overrides):
    """Shorten the training that an example starts, by replacing fields of the options that it passes."""
    train = getattr(module, function_name)

    def train_briefly(data, output, options, runtime):
        return train(data, output, replace(options, **overrides), runtime)

    monkeypatch.setattr(module, function_name, train_briefly)


def test_no_other_page_has_an_example(released_source):
    assert {page.stem for page in released_source.rglob("*.md") if read_examples(page)} == set(EXAMPLE_PAGES.split())


def test_readme(run_examples):
    assert set(run_examples("README")["result"].shares) == {"artery", "vein", "background"}


def test_prediction(run_examples):
    assert list(run_examples("prediction", {"run": "run"})["result"].probabilities) == list("01234")


def test_explanation(run_examples):
    variables = run_examples("explanation", {"run": "run", "pretraining-run": "segmenter"})
    assert variables["on_photograph"].shape == (180, 200)


def test_data(run_examples):
    assert run_examples("data")["pixels"].shape == (512, 512, 3)


def test_deployment(run_examples):
    variables = run_examples("deployment", {"run": "run", "grader.onnx": "grader.onnx"})
    assert [row[1] for row in variables["screen"]("run", ["eye.jpg", "missing.jpg"])] == ["review", "retake"]
    (expected,) = Screener("run", "cpu", "fp32").predict(["eye.jpg"])
    assert variables["grade"]("grader.onnx", "eye.jpg") == pytest.approx(expected.probabilities, abs=1e-3)


def test_evaluation(run_examples):
    files = {"predictions.csv": "predictions.csv", "old.csv": "predictions.csv", "grades.csv": "grades.csv"}
    result = run_examples("evaluation", files)["result"]
    assert result["counts"]["scored"] == 30 and result["auroc_macro"]["value"] > 0.8


def test_finetuning(run_examples, artifact_directory, monkeypatch):
    model = artifact_directory / "segmenter"
    override_options(monkeypatch, finetune, "finetune", init=model, segmenter=model, epochs=1, input_size=32)
    variables = run_examples("finetuning", {"photos": "photos", "grades.csv": "grades.csv"})
    assert variables["results"]["validation"]["auroc_macro"]["value"] > 0.5


def test_pretraining(run_examples, monkeypatch):
    override_options(monkeypatch, pretrain, "pretrain", init="random", steps=1, batch_size=1)
    variables = run_examples("pretraining", {"hrf/training": "av"})
    assert variables["recipe"].segmentation.settings.steps == 30_000
    assert variables["results"]["segmentation"]["steps"] == 1


def test_sampling(run_examples):
    variables = run_examples("sampling", {"drive/training": "av"})
    assert (variables["views"].shape, variables["batch"]["patch"].shape) == ((4, 128, 256, 256, 3), (20, 256, 256, 3))


def test_gpu(run_examples):
    first, second, negatives = torch.nn.functional.normalize(torch.randn(3, 4, 16), dim=-1)
    photos, regions = torch.ones(2, 16, 16, 3, dtype=torch.uint8), torch.ones(2, 16, 16, dtype=torch.uint8)
    logits, distance = torch.randn(2, 3, 16, 16), torch.rand(2, 3, 8, 8)
    inputs = {"photos": photos, "regions": regions, "first": first, "second": second, "negatives": negatives}
    variables = run_examples("gpu", **inputs, logits=logits, labels=regions, distance=distance, target=distance)
    assert variables["x"].shape == (6, 16, 16, 3) and variables["loss"].isfinite()
