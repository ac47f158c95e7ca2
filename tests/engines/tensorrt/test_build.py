"""`build-trt`: real builds with TensorRT-RTX, and the logic of a build on a GPU with the test double."""

import json
import sys

import numpy as np
import onnx
import pytest

from hrvrl_fast.engines import open_engine, open_segmenter
from hrvrl_fast.engines.exported.checks import Checks
from hrvrl_fast.engines.exported.directory import read_engine
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.engines.tensorrt.builder import build_plan, choose_toolchain
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models import export
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tests.engines.tensorrt.double import FakeGpu
from tests.engines.tensorrt.patching import install_double
from tools.random_weights import create_random_network


@pytest.fixture
def real_rtx(monkeypatch):
    """The real TensorRT-RTX, with no GPU available."""
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    return pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is not installed")


@pytest.fixture
def run_build(cli):
    return lambda model, output, *options, **status: cli(
        "build-trt", model, "-o", output, "--no-segmenter", *options, **status
    )


def test_real_rtx_builds_tiny_for_sm_80_and_sm_89(real_rtx, cli, tmp_path):
    spec = ModelSpec("tiny", ClassifierSpec(tuple("01234"), "mlp"))
    save_model(network := create_random_network(spec), tmp_path / "tiny")
    result = cli("build-trt", tmp_path / "tiny", "-o", tmp_path / "a100", "--target", "8.0", "--batch-size", "7")
    assert "checked when they are loaded" in result.output
    build = (files := read_engine(tmp_path / "a100")).build
    assert (build.package, build.version, build.target) == ("tensorrt-rtx", real_rtx.__version__, "sm_80")
    assert ModelSpec.read(tmp_path / "a100").classifier == spec.classifier
    assert "region_bits" in Checks.from_bytes(read_engine(tmp_path / "a100/segmenter").checks).outputs
    assert read_engine(tmp_path / "a100/quality").build == build

    graph = export.export_graph(network, "classifier", "fp16").SerializeToString()
    plans = files.program, build_plan(graph, choose_toolchain(target="sm_89"), 7)
    assert plans[0] != plans[1] and all(2 * 12_348_000 < len(plan) < 4 * 12_348_000 for plan in plans)
    checks = Checks.from_bytes(files.checks)
    np.testing.assert_array_equal(checks.photos[0], draw_phantom(0, 512)[0])
    assert checks.outputs["signed_maps"].shape == (2, 4, 5, 32, 32)
    with pytest.raises(HrvrlError, match="pip install pycuda"):
        open_engine(tmp_path / "a100")


def test_parser_errors_are_reported(real_rtx):
    graph = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 20]> '
        "g (float[N, 3] photos) => (float[N, 3] y) { y = UnknownOperator(photos) }"
    )
    with pytest.raises(HrvrlError, match=r"could not parse the graph(.|\n)*UnknownOperator"):
        build_plan(graph.SerializeToString(), choose_toolchain(target="sm_89"), 1)


@pytest.mark.parametrize("module_name", ["tensorrt_rtx", "cuda.bindings.driver"])
def test_double_members_exist_in_the_real_bindings(module_name):
    real_module = pytest.importorskip(module_name)
    for name, double in vars(FakeGpu().create_modules("tensorrt_rtx")[module_name]).items():
        if not name.startswith("_"):
            members = {member for member in dir(double) if not member.startswith("_")}
            assert members <= set(dir(getattr(real_module, name))), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "--target"),
        (("--target", "sm_90"), "not sm_90; use --package tensorrt on that GPU"),
        (("--target", "sm_80", "--package", "tensorrt"), "use --package tensorrt-rtx"),
    ],
)
def test_unsupported_build_names_the_fix(real_rtx, run_build, classifier_model, tmp_path, options, message):
    result = run_build(classifier_model, tmp_path / "engine", *options, status=1)
    assert message in result.output and result.output.count("\n") == 1 and not list(tmp_path.iterdir())


def test_invalid_arguments_are_rejected_before_building(cli, classifier_model, engine_directory, tmp_path):
    def get_error(model, output, *options, status=1):
        return cli("build-trt", model, "-o", output, *options, status=status).output

    assert "already exists" in get_error(classifier_model, classifier_model)
    assert "holds no weights" in get_error(engine_directory, tmp_path)
    assert "holds no weights" in cli("export", engine_directory, "-o", tmp_path / "model.onnx", status=1).output
    assert "no artery/vein segmenter" in get_error(classifier_model, tmp_path, "--segmenter", classifier_model)
    assert "sm_80 is an A100" in get_error(classifier_model, tmp_path, "--target", "A100", status=2)


def test_local_build_is_verified_and_reuses_the_timing_cache(fake_gpu, run_build, classifier_model, tmp_path):
    for name in ("first", "second"):
        assert "fp16 for the GPU model Test double" in run_build(classifier_model, tmp_path / name).output
    assert set(fake_gpu.executions) == {(0, 1), (1, 7), (2, 28)}
    first_cache, *later_caches = fake_gpu.deserialized_caches  # one for each plan
    assert first_cache == b"" and set(later_caches) == {b"cached"}
    assert not fake_gpu.device_memory
    with pytest.raises(HrvrlError, match=r"no artery/vein segmenter; rebuild .* --segmenter"):
        open_segmenter(tmp_path / "first")


def test_auto_precision_falls_back_to_fp32_above_tolerance(fake_gpu, run_build, classifier_model, tmp_path):
    fake_gpu.corrupt_output = lambda name, values, run: values * np.nan if "16" in run["precision"] else values
    result = run_build(classifier_model, tmp_path / "requested", "--precision", "fp16", status=1)
    assert "rebuild it with --precision fp32" in result.output and not list(tmp_path.glob("*requested*"))
    assert "Warning: In fp16" in run_build(classifier_model, tmp_path / "auto").output
    assert json.loads((tmp_path / "auto/engine.json").read_text())["build"]["precision"] == "fp32"


def test_failed_build_reports_the_logged_error(fake_gpu, run_build, classifier_model, tmp_path):
    fake_gpu.failing_calls = {"build"}
    result = run_build(classifier_model, tmp_path / "engine", status=1)
    assert "could not build the engine (build: injected failure)" in result.output


def test_rtx_builds_for_the_local_gpu_and_reuses_the_runtime_cache(run_build, classifier_model, tmp_path):
    with install_double(FakeGpu(), "tensorrt_rtx") as fake_gpu:
        assert "any sm_89 GPU" in run_build(classifier_model, tmp_path / "engine", "--batch-size", "3").output
        assert set(fake_gpu.executions) == {(0, 1), (1, 3)} and "replayed" in fake_gpu.operations
    other_gpu = FakeGpu()
    other_gpu.name = "Other model"
    with install_double(other_gpu, "tensorrt_rtx"):
        assert open_engine(tmp_path / "engine").describe().startswith("Other model, fp16, tensorrt-rtx")
    assert other_gpu.deserialized_caches == [b"cached"]


def test_rtx_self_check_runs_the_specialized_kernels(run_build, classifier_model, tmp_path):
    with install_double(FakeGpu(), "tensorrt_rtx") as fake_gpu:
        fake_gpu.corrupt_output = lambda name, values, run: values * (2 if run["kernels"] == "specialized" else 1)
        result = run_build(classifier_model, tmp_path / "engine", "--precision", "fp16", status=1)
    assert "disagrees with its model" in result.output


def test_model_without_classifier_builds_an_encoder(fake_gpu, cli, segmenter_model, tmp_path):
    cli("build-trt", segmenter_model, "-o", tmp_path / "engine", "--precision", "fp32", "--batch-size", "1")
    photos = draw_phantom(3, 512)[0][None]
    actual, expected = (
        open_engine(model, precision="fp32").run(photos) for model in (tmp_path / "engine", segmenter_model)
    )
    np.testing.assert_allclose(actual.embedding, expected.embedding, atol=1e-4)
    assert (actual.logits.shape, actual.maps.shape) == (expected.logits.shape, expected.maps.shape)
    assert open_segmenter(tmp_path / "engine").spec.segmenter.fundus_width == 256
