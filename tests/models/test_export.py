"""The exported graphs against PyTorch, on ONNX Runtime."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from hrvrl_fast import Screener
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.tiling import segment_by_patches
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.onnxruntime.compiler import emulate_rounding, get_element_types
from hrvrl_fast.engines.tensorrt.builder import build_plan, choose_toolchain
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.spec import TOLERANCES, ClassifierSpec, ModelSpec, SegmenterSpec
from tests.distribution.wheels import ROOT
from tests.models.graph_cache import cache_exported_graphs  # noqa: F401
from tests.models.oracles import create_runner, segment_in_fp32
from tools.random_weights import create_random_network
from tools.synthetic import write_graded_data

MAP_TOLERANCES = {"fp32": 1e-4, "fp16": 0.03, "bf16": 0.03}  # as a fraction of the photograph's strongest map


@pytest.fixture(scope="module")
def photo_paths(tmp_path_factory):
    return sorted(write_graded_data(tmp_path_factory.mktemp("files"), 7, width=300, height=240)[0].iterdir())


@pytest.fixture
def export_onnx(cli, tmp_path):
    def export_model(model, precision):
        cli("export", model, "-o", tmp_path / "model.onnx", "--precision", precision)
        graph = onnx.load(tmp_path / "model.onnx")
        onnx.checker.check_model(graph, full_check=True)
        return graph

    return export_model


def assert_within_tolerance(actual, expected, precision):
    max_error, mean_error = TOLERANCES[precision]
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= max_error and np.abs(actual - expected).mean() <= mean_error


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_classifier_matches_pytorch_from_image_files(export_onnx, classifier_model, photo_paths, tmp_path, precision):
    model = classifier_model
    if precision == "bf16":  # the other head, framing and temperature
        spec = ClassifierSpec(("none", "<b>é"), "mlp", "pad", 96, temperature=0.5)
        save_model(create_random_network(ModelSpec("atto", spec)), model := tmp_path / "mlp")
    graph = export_onnx(model, precision)
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    framing, size = metadata["preprocessing"]["framing"], metadata["preprocessing"]["size"]
    photos = np.stack([load_framed(file, framing, size).pixels for file in photo_paths])
    results = list(Screener(model, "cpu", "fp32").predict(photo_paths))
    probabilities = np.array([[result.probabilities[name] for name in metadata["classes"]] for result in results])
    expected = open_engine(model, "cpu", "fp32").run(photos)
    maps, peaks = expected.maps[:, 0], np.abs(expected.maps).max((2, 3, 4))[..., None, None]
    assert peaks.min() > 0

    runners = [
        create_runner(variant)
        for variant in ([graph] * (precision != "bf16") + [emulate_rounding(graph)] * (precision != "fp32"))
    ]
    for run_graph in runners:
        for batch in (1, 7):
            actual = run_graph(photos[:batch])
            assert_within_tolerance(actual["probabilities"], probabilities[:batch], precision)
            np.testing.assert_array_equal(actual["maps"], actual["signed_maps"].clip(0))
            assert (np.abs(actual["signed_maps"] - maps[:batch]) / peaks[:batch]).max() <= MAP_TOLERANCES[precision]
            np.testing.assert_allclose(
                actual["embedding"], expected.embedding[:batch, 0], atol=TOLERANCES[precision][0]
            )
    assert list(actual)[:4] == ["logits", "embedding", "maps", "probabilities"]
    assert (np.abs(actual["logits"] - expected.logits[:, 0]).max() > 1e-4) == (precision != "fp32")


def test_fp16_casts_only_the_products_after_the_stem(export_onnx, classifier_model):
    graph = export_onnx(classifier_model, "fp16")
    element_types = get_element_types(graph)
    fp16_operators = {node.op_type for node in graph.graph.node if element_types[node.output[0]] == TensorProto.FLOAT16}
    assert {"Conv", "MatMul"} <= fp16_operators and not fp16_operators & {
        "LayerNormalization",
        "ReduceMean",
        "Gemm",
        "Softmax",
    }
    stem = next(node for node in graph.graph.node if node.op_type == "MatMul")
    assert {element_types[name] for name in (*stem.input, *(output.name for output in graph.graph.output))} == {1}
    assert str(ROOT).encode() not in graph.SerializeToString()


def test_segmenter_matches_pytorch(export_onnx, segmenter_model, photo_paths):
    photos = np.stack([load_framed(file, "disc", 256).pixels for file in photo_paths[:3]])
    run_graph = create_runner(export_onnx(segmenter_model, "fp32"))
    assert_within_tolerance(run_graph(photos)["vessels"], segment_in_fp32(segmenter_model, photos), "fp32")


def test_context_segmenter_matches_pytorch_in_fp16_and_builds_with_rtx(export_onnx, photo_paths, tmp_path):
    save_model(
        create_random_network(ModelSpec("atto", segmenter=SegmenterSpec(272, context=True, local_contrast=True))),
        model := tmp_path / "context",
    )
    run_graph = create_runner(emulate_rounding(graph := export_onnx(model, "fp16")))
    photos = load_framed(photo_paths[0], "disc", 272).pixels[None]
    expected = np.stack(segment_by_patches(photos, lambda *inputs: segment_in_fp32(model, *inputs)))
    assert_within_tolerance(
        np.stack(segment_by_patches(photos, lambda *inputs: run_graph(*inputs)["vessels"])), expected, "fp16"
    )
    pytest.importorskip("tensorrt_rtx", reason="the graph agrees, but TensorRT-RTX is not installed to build it")
    plan = build_plan(graph.SerializeToString(), choose_toolchain("tensorrt-rtx", "sm_89"), 1)
    assert len(plan) > graph.ByteSize()


def test_invalid_arguments_give_one_line_and_write_nothing(cli, classifier_model, tmp_path, monkeypatch):
    output, weights = tmp_path / "model.onnx", classifier_model / "model.safetensors"
    assert "is a file, but export writes a directory" in cli("export", classifier_model, "-o", weights, status=1).output
    assert "no artery/vein" in cli("export", classifier_model, "-o", output, "--part", "segmenter", status=1).output
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = cli("export", classifier_model, "-o", output, "--part", "encoder", "--precision", "bf16", status=1)
    assert "pip install onnx onnxscript" in result.output and not list(tmp_path.iterdir())
