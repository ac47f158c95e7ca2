"""The documented ways to deploy: with no PyTorch, in a screening pipeline, and on ONNX Runtime."""

import re
import shutil
import sys
from dataclasses import replace

import pytest

from hrvrl_fast import HrvrlError, Screener
from hrvrl_fast.spec import ModelSpec, Referral
from tests.distribution.lean import run_lean_commands
from tests.distribution.wheels import ROOT
from tests.inference_fixtures import read_rows
from tools.synthetic import write_av_data

INSTALL_DOUBLE = """
import conftest
from tests.engines.tensorrt.double import FakeGpu

sys.modules.update(FakeGpu().create_modules())
"""


def load_example(name):
    """Return the function `name` from the examples in docs/deployment.md."""
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text("utf-8"), re.DOTALL):
        exec(block, scope)
    return scope[name]


@pytest.fixture(scope="module")
def photo_data(tmp_path_factory):
    return write_av_data(tmp_path_factory.mktemp("lean"), 2, width=320, height=280)


def test_explain_runs_with_only_the_lean_requirements(engine_directory, classifier_model, photo_data, tmp_path):
    photos = sorted((photo_data / "images").iterdir())
    run_lean_commands([["explain", *photos, "-m", engine_directory, "-o", tmp_path]], INSTALL_DOUBLE)
    expected = [result.probabilities["1"] for result in Screener(classifier_model, "cpu", "fp32").predict(photos)]
    assert [float(row["p_1"]) for row in read_rows(tmp_path / "explanations.csv")] == pytest.approx(expected, abs=1e-4)


def test_model_directory_reports_that_it_needs_torch(classifier_model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(HrvrlError, match=r"needs PyTorch.*build-trt"):
        patch.setitem(sys.modules, "torch", None)
        Screener(classifier_model)


def test_documented_screening_pipeline_runs_on_an_engine(fake_gpu, engine_directory, photo_data, tmp_path):
    photos = sorted((photo_data / "images").iterdir())
    (unreadable := tmp_path / "broken.jpg").write_text("not a photograph")
    with Screener(engine_directory) as screener:
        risks = [result.probabilities["2"] for result in screener.predict(photos)]
    spec, directory = ModelSpec.read(engine_directory), shutil.copytree(engine_directory, tmp_path / "engine")
    replace(spec, classifier=replace(spec.classifier, referral=Referral(("2",), sum(risks) / 2, 0.9))).write(directory)

    decisions = [row[:2] for row in load_example("screen")(directory, iter([unreadable, *photos]))]
    expected = ["review" if risk == max(risks) else "routine" for risk in risks]
    assert decisions == [(unreadable, "retake"), *zip(photos, expected, strict=True)]
    assert not fake_gpu.device_memory


def test_documented_onnx_example_matches_the_model(cli, classifier_model, photo_data, tmp_path):
    cli("export", classifier_model, "-o", tmp_path / "grader.onnx")
    (expected,) = Screener(classifier_model, "cpu", "fp32").predict([photo := photo_data / "images/eye_000.png"])
    assert load_example("grade")(tmp_path / "grader.onnx", photo) == pytest.approx(expected.probabilities, abs=1e-4)
