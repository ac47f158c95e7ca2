"""`export -o DIRECTORY`, and the tasks other than classification in every exported form."""

import shutil

import numpy as np
import onnx
import pytest
import torch

from hrvrl_fast import Screener
from hrvrl_fast.engines import open_engine, open_segmenter
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from hrvrl_fast.stats.outputs import compute_outputs
from tests.engines.tensorrt.double import FakeGpu
from tests.engines.tensorrt.patching import install_double
from tests.engines.tensorrt.test_engine import assert_scores_match, get_error_message
from tests.inference_fixtures import with_settings
from tests.models.oracles import create_runner
from tools.random_weights import create_random_network

TASKS = {
    "regression": ClassifierSpec(("age",), input_size=32, task="regression", target_deviation=100),
    "multilabel": ClassifierSpec(("a", "b"), input_size=32, task="multilabel", temperature=2, thresholds=(0.1, 0.9)),
}


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("task", TASKS)
def test_task_matches_pytorch_as_a_directory_a_file_and_an_engine(cli, photos, sample_inputs, tmp_path, task):
    network = create_random_network(ModelSpec("atto", classifier := TASKS[task]))
    with torch.no_grad():
        network.head.out.weight *= classifier.target_deviation
    save_model(network, model := tmp_path / "model")
    pixels = sample_inputs[0][:, ::4, ::4].copy()
    expected = open_engine(model, "cpu", "fp32").run(pixels)

    cli("export", model, "-o", tmp_path / "exported", "--no-segmenter")
    assert_scores_match(open_engine(tmp_path / "exported").run(pixels), expected)
    (actual,), (reference,) = (Screener(path, "cpu").predict(photos[0]) for path in (tmp_path / "exported", model))
    assert actual.prediction == pytest.approx(reference.prediction, abs=0.01)
    with install_double(FakeGpu()):
        cli("build-trt", model, "-o", tmp_path / "engine", "--no-segmenter", "--precision=fp32", "--batch-size=1")
        assert_scores_match(open_engine(tmp_path / "engine").run(pixels), expected)

    cli("export", model, "-o", tmp_path / "model.onnx")
    outputs = create_runner(onnx.load(tmp_path / "model.onnx"))(pixels)
    values = outputs["prediction"][:, None] if task == "regression" else outputs["probabilities"]
    tolerance = 1e-4 * classifier.target_deviation
    np.testing.assert_allclose(values, compute_outputs(classifier, expected.logits[:, 0]), atol=tolerance)


def test_second_export_replaces_the_first_and_leaves_no_stale_file(cli, classifier_model, segmenter_model, tmp_path):
    output, names = tmp_path / "exported", {"config.json", "engine.json", "model.onnx", "checks.npz"}
    cli("export", classifier_model, "-o", output, "--segmenter", segmenter_model)
    assert list_files(output) == {prefix + name for prefix in ("", "segmenter/", "quality/") for name in names}
    assert [item.name for item in onnx.load(output / "model.onnx").graph.output] == [
        "logits",
        "embedding",
        "signed_maps",
    ]
    other_model = shutil.copytree(classifier_model, tmp_path / "other")
    assert "for another input" in cli("export", other_model, "-o", output, status=1).output

    cli("export", classifier_model, "-o", output, "--no-segmenter", "--precision", "fp16")
    assert list_files(output) == {prefix + name for prefix in ("", "quality/") for name in names}
    assert open_engine(output).describe().startswith("cpu, fp16")
    assert "has no artery/vein segmenter; export it again" in get_error_message(open_segmenter, output)


@pytest.mark.parametrize("name", ["exported", "model.onnx"])
def test_16_bit_graph_out_of_tolerance_is_refused(cli, classifier_model, tmp_path, name):
    model = with_settings(classifier_model, tmp_path / "sharp", temperature=0.001)
    result = cli("export", model, "-o", tmp_path / name, "--precision", "fp16", status=1)
    assert "fp16 graph disagrees with its model" in result.output and "--precision fp32" in result.output
    assert list(tmp_path.iterdir()) == [model]


def test_invalid_output_or_option_is_refused_before_any_work(cli, classifier_model, exported_directory, tmp_path):
    def get_error(model, output, *options):
        return cli("export", model, "-o", output, *options, status=1).output

    assert "not an earlier export" in get_error(classifier_model, classifier_model, "--overwrite")
    assert "holds no weights" in get_error(exported_directory, tmp_path)
    assert "cannot run bf16" in get_error(classifier_model, tmp_path, "--precision", "bf16")
    assert "for --part" in get_error(classifier_model, tmp_path, "--part", "encoder")
    assert "for --segmenter" in get_error(classifier_model, tmp_path / "model.onnx", "--segmenter", classifier_model)
    assert not list(tmp_path.iterdir())
