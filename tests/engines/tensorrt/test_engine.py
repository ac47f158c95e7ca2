"""The TensorRT runner, on the test double in `double.py`."""

import json
import logging
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hrvrl_fast import Screener
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines import has_segmenter, open_engine, open_segmenter
from hrvrl_fast.engines.exported.checks import Checks
from hrvrl_fast.engines.exported.directory import BuildInfo
from hrvrl_fast.engines.pytorch.regions import RegionConverter
from hrvrl_fast.engines.tensorrt.batching import get_batch_sizes, split_into_chunks
from hrvrl_fast.engines.tensorrt.packages import describe_packages
from hrvrl_fast.engines.tensorrt.slots import Slot
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import WHOLE
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tests.engines.tensorrt.double import FakeGpu
from tests.engines.tensorrt.patching import install_double
from tests.models.oracles import segment_in_fp32


@pytest.fixture(scope="module")
def reference_engine(classifier_model):
    return open_engine(classifier_model, "cpu", "fp32")


def assert_scores_match(actual, expected):
    for actual_values, expected_values in zip(astuple(actual), astuple(expected), strict=True):
        assert actual_values.dtype == np.float32
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-3 * np.abs(expected_values).max())


def get_error_message(call, *arguments, **options):
    with pytest.raises(HrvrlError) as caught:
        call(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@given(st.integers(0, 20), st.integers(1, 20), st.integers(1, 30))
def test_chunks_cover_every_input_once_within_capacity(photo_count, subset_count, capacity):
    visits = np.zeros((photo_count, subset_count), int)
    for chunk in split_into_chunks(photo_count, subset_count, capacity):
        assert 0 < visits[chunk].size <= capacity and visits[chunk].shape[1] <= 8
        visits[chunk] += 1
    assert (visits == 1).all()


@pytest.mark.parametrize("masking_device", ["host", "GPU"])
def test_outputs_match_pytorch_in_subset_order(
    request, fake_gpu, engine_directory, reference_engine, sample_inputs, masking_device
):
    if masking_device == "GPU":
        request.getfixturevalue("device_masking")
    engine, (photos, regions) = open_engine(engine_directory), sample_inputs
    assert engine.describe() == f"Test double, fp32, tensorrt 11.0.0, CUDA graphs on, masking on the {masking_device}"
    for arguments in (
        (photos, regions, (4, 7, 1)),
        (photos[:1], regions[:1], (6, 0, 5, 1, 2, 3, 4, 7)),
        (photos[::2], None, (1, 4)),
    ):
        assert_scores_match(engine.run(*arguments), reference_engine.run(*arguments))


def test_large_batch_is_split_and_copies_overlap_with_inference(
    fake_gpu, engine_directory, reference_engine, sample_inputs
):
    engine, photos = open_engine(engine_directory), sample_inputs[0][np.arange(17) % 5]
    fake_gpu.executions.clear()
    fake_gpu.operations.clear()
    assert_scores_match(engine.run(photos), reference_engine.run(photos))
    assert fake_gpu.executions == [(2, 8), (2, 8), (0, 1)]
    assert fake_gpu.operations[: fake_gpu.operations.index("replayed")].count("upload") == 2
    assert engine.run(photos[:0]).maps.shape == (0, 1, 3, 8, 8)


def test_concurrent_calls_return_their_own_outputs(fake_gpu, engine_directory, reference_engine, sample_inputs):
    engine, photos = open_engine(engine_directory), sample_inputs[0]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda photo: (engine.run(photo[None]), fake_gpu.context_depth), photos))
    for photo, (scores, context_depth) in zip(photos, outputs, strict=True):
        assert_scores_match(scores, reference_engine.run(photo[None]))
        assert context_depth == 0


@pytest.mark.parametrize("release_method", ["closed in another thread", "garbage collected"])
def test_release_frees_all_memory_with_the_context_current(fake_gpu, engine_directory, sample_inputs, release_method):
    engine = open_engine(engine_directory)
    assert fake_gpu.device_memory and fake_gpu.pinned_memory and fake_gpu.graphs
    if release_method == "garbage collected":
        del engine
    else:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(engine.close).result()
        engine.close()
        assert "closed" in get_error_message(engine.run, sample_inputs[0])
    assert not (fake_gpu.device_memory or fake_gpu.pinned_memory or fake_gpu.graphs)
    assert not (fake_gpu.unsafe_free_count or fake_gpu.context_depth)


def test_segmenter_loads_from_the_same_directory(
    fake_gpu, engine_directory, segmenter_model, classifier_model, sample_inputs
):
    assert has_segmenter(engine_directory) and not has_segmenter(classifier_model)
    photos = sample_inputs[0][:2].repeat(2, 1).repeat(2, 2)
    np.testing.assert_allclose(
        open_segmenter(engine_directory).run(photos), segment_in_fp32(segmenter_model, photos), atol=1e-4
    )


def test_explain_downloads_region_bits_and_no_probabilities(
    fake_gpu, engine_directory, segmenter_model, photos, monkeypatch
):
    downloads, download_outputs = set(), Slot.download_outputs
    with Screener(engine_directory) as screener:
        screener.warm_up()
        monkeypatch.setattr(
            Slot, "download_outputs", lambda *args: downloads.update(args[2]) or download_outputs(*args)
        )
        results = list(screener.explain(photos[:2]))
    assert "region_bits" in downloads and "vessels" not in downloads
    pixels = np.stack([load_framed(photo, "disc", 256).pixels for photo in photos[:2]])
    tensors = map(torch.from_numpy, (segment_in_fp32(segmenter_model, pixels), pixels))
    expected = RegionConverter(256, 128, torch.device("cpu"))(*tensors).numpy()
    assert len(np.unique(expected)) == 4
    assert (np.stack([result.view.regions for result in results]) != expected).mean() < 0.001
    assert open_segmenter(engine_directory).submit_regions([], 64, None) is None  # not the size that was built


def test_engine_recovers_from_a_failed_call(fake_gpu, engine_directory, reference_engine, sample_inputs):
    engine, photos = open_engine(engine_directory), sample_inputs[0]
    fake_gpu.failing_calls = {"launch"}
    for _ in range(3):  # more calls than slots
        assert "a CUDA graph failed (CUDA_ERROR_" in get_error_message(engine.run, photos)
    fake_gpu.failing_calls = set()
    assert "takes uint8 [5, 128, 128, 3], not uint8 [5, 64, 128, 3]" in get_error_message(engine.run, photos[:, :64])
    assert "not float32" in get_error_message(engine.run, photos.astype(np.float32))
    assert "takes uint8 [5, 128, 128]" in get_error_message(engine.run, photos, sample_inputs[1][:2], (1, 2))
    assert_scores_match(engine.run(photos[:2]), reference_engine.run(photos[:2]))


@pytest.mark.parametrize(
    ("output", "batch_size", "fault"),
    [
        ("logits", 1, lambda values: values * 1.01),
        ("logits", 7, lambda values: values[::-1]),
        ("embedding", 8, lambda values: values * np.nan),
        ("signed_maps", 1, lambda values: values.swapaxes(-1, -2)),
        ("vessels", 8, lambda values: values[:, ::-1]),
        ("region_bits", 7, lambda values: values ^ 4),
    ],
)
def test_engine_above_tolerance_is_rejected_and_released(fake_gpu, engine_directory, output, batch_size, fault):
    fake_gpu.corrupt_output = lambda name, values, run: (
        fault(values) if (name, run["batch_size"]) == (output, batch_size) else values
    )
    message = get_error_message(
        open_segmenter if output in ("vessels", "region_bits") else open_engine, engine_directory
    )
    assert str(engine_directory) in message and "disagrees with its model" in message and "rebuild" in message
    assert not fake_gpu.device_memory


def test_logit_error_is_detected_despite_saturated_probabilities():
    outputs, pixels = np.array([[[12.0, 0.0]]]), np.zeros((1, 1, 1, 3), np.uint8)
    checks, spec = (
        Checks(pixels, pixels[..., 0], np.array([7]), {"logits": outputs}),
        ModelSpec("atto", ClassifierSpec(("a", "b"))),
    )

    def verify_with_error(error):
        session = SimpleNamespace(
            batch_sizes=[1],
            slot_count=2,
            input_shapes={"photos": (1, 1, 3)},
            run_batch=lambda *_, **__: {"logits": outputs + np.array([0, error])},
        )
        checks.verify_session(session, spec, BuildInfo("tensorrt", "11", "sm_89", "fp16"))

    verify_with_error(0.01)
    assert "the largest error in a borderline probability is 0.05" in get_error_message(verify_with_error, 0.2)


def test_temperature_change_needs_no_rebuild(fake_gpu, engine_directory, tmp_path):
    spec = ModelSpec.read(shutil.copytree(engine_directory, tmp_path / "engine"))
    replace(spec, classifier=replace(spec.classifier, temperature=2.5)).write(tmp_path / "engine")
    assert open_engine(tmp_path / "engine").spec.classifier.temperature == 2.5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"has_driver": False}, "no NVIDIA driver or GPU was found (cuInit failed"),
        ({"capability": (8, 0)}, "built for sm_89, but Test double is sm_80; rebuild it"),
        ({"version": "10.9"}, "built with tensorrt 11.0.0, but 10.9 is installed; rebuild it"),
        (
            {"failing_calls": {"deserialize"}},
            "could not load the engine (deserialize: injected failure); update the driver",
        ),
        ({"failing_calls": {"context"}}, "--batch-size"),
        ({"failing_calls": {"profile"}}, "could not run the engine (profile: injected failure); free GPU memory"),
        ({"failing_calls": {"execute"}}, "could not run the engine (execute: injected failure)"),
        ({"name": "Other model"}, "built for the GPU model Test double, but this one is Other model; rebuild it"),
        ({"free_bytes": 1000}, "out of memory; free some, or build with a lower --batch-size"),
    ],
)
def test_incompatible_system_gives_one_line_with_the_fix(engine_directory, fault, message):
    fake_gpu = FakeGpu()
    vars(fake_gpu).update(fault)
    with install_double(fake_gpu):
        assert message in get_error_message(open_engine, engine_directory)
    assert not (fake_gpu.context_depth or fake_gpu.device_memory or fake_gpu.unsafe_free_count)


@pytest.mark.parametrize(
    ("module", "message"), [("tensorrt", "`pip install tensorrt==11.0.0`"), ("pycuda.driver", "`pip install pycuda`")]
)
def test_missing_package_is_named(fake_gpu, engine_directory, monkeypatch, module, message):
    monkeypatch.setitem(sys.modules, module, None)
    assert message in get_error_message(open_engine, engine_directory)
    assert describe_packages()[module.split(".")[0]].startswith("off: ")


def test_missing_libcuda_is_reported_as_a_missing_driver(fake_gpu, engine_directory, monkeypatch, tmp_path):
    (tmp_path / "pycuda").mkdir()
    (tmp_path / "pycuda/driver.py").write_text("raise ImportError('libcuda.so.1: cannot open shared object file')")
    monkeypatch.delitem(sys.modules, "pycuda.driver")
    sys.modules["pycuda"].__path__ = [str(tmp_path / "pycuda")]
    assert "install the driver" in get_error_message(open_engine, engine_directory)


@pytest.mark.parametrize("name", ["model.plan", "checks.npz", "engine.json"])
def test_damaged_file_is_reported_before_deserialization(engine_directory, tmp_path, name):
    file = shutil.copytree(engine_directory, tmp_path / "engine") / name
    file.write_bytes(file.read_bytes()[:-20])
    message = get_error_message(open_engine, file.parent)
    assert message.startswith(f"{file}: ") and "damaged" in message and "build-trt" in message


def test_unsupported_device_or_precision_is_an_error(fake_gpu, engine_directory):
    assert "for a CPU, use the model directory" in get_error_message(open_engine, engine_directory, "cpu")
    assert "cuda:3 is not among" in get_error_message(open_engine, engine_directory, "cuda:3")
    assert "built in fp32, not int8" in get_error_message(open_engine, engine_directory, precision="int8")


@pytest.mark.parametrize(
    ("capacity", "expected"), [(1, [1]), (3, [1, 3]), (7, [1, 7]), (28, [1, 7, 28]), (256, [1, 7, 28, 112, 256])]
)
def test_batch_sizes_include_one_prediction_and_one_explanation(capacity, expected):
    assert get_batch_sizes(capacity) == expected


def test_every_batch_is_padded_to_a_verified_size(fake_gpu, engine_directory, reference_engine, sample_inputs):
    engine, photos = open_engine(engine_directory), sample_inputs[0][np.arange(10) % 5]
    assert set(fake_gpu.executions) == {(0, 1), (1, 7), (2, 8)}
    fake_gpu.executions.clear()
    for photo_count in (5, 2, 1, 10):
        assert_scores_match(engine.run(photos[-photo_count:]), reference_engine.run(photos[-photo_count:]))
    assert [batch_size for _, batch_size in fake_gpu.executions] == [7, 7, 1, 8, 7]


def test_manifest_without_a_gpu_model_opens_and_shows_the_warning_of_tensorrt(
    fake_gpu, engine_directory, tmp_path, caplog
):
    path = shutil.copytree(engine_directory, tmp_path / "engine") / "engine.json"
    manifest = json.loads(path.read_text())
    del manifest["build"]["gpu"]
    path.write_text(json.dumps(manifest))
    fake_gpu.name, logger = "Other model", logging.getLogger("hrvrl_fast")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [caplog.handler])
        patch.setattr(logger, "propagate", False)
        for _ in range(2):
            open_engine(path.parent)
    assert caplog.messages == ["tensorrt: The plan comes from a different model of device"]


def test_self_check_covers_every_graph_replay(fake_gpu, engine_directory):
    replays = set()

    def record_replay(name, values, run):
        if run["is_replay"]:
            replays.add((run["output_address"], run["batch_size"]))
        return values

    fake_gpu.corrupt_output = record_replay
    with closing(open_engine(engine_directory)):
        assert len(replays) == len(fake_gpu.graphs) == 2 * 3
    fake_gpu.corrupt_output = lambda name, values, run: values * 1.01 if run["is_replay"] else values
    assert "disagrees with its model" in get_error_message(open_engine, engine_directory)


@pytest.mark.parametrize("failure", ["import", "begin_capture", "capture", "end_capture", "instantiate"])
def test_failed_capture_falls_back_to_plain_execution(
    fake_gpu, engine_directory, reference_engine, sample_inputs, monkeypatch, failure
):
    fake_gpu.failing_calls = {failure}
    if failure == "import":
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
        assert "pip install cuda-bindings" in describe_packages()["cuda-bindings"]
    engine = open_engine(engine_directory)
    assert "CUDA graphs off" in engine.describe() and not fake_gpu.graphs
    assert_scores_match(engine.run(*sample_inputs, (7, 2)), reference_engine.run(*sample_inputs, (7, 2)))
    assert "replayed" not in fake_gpu.operations


def test_submitted_batch_uploads_while_the_previous_inference_runs(
    fake_gpu, engine_directory, reference_engine, sample_inputs
):
    engine, photos = open_engine(engine_directory), sample_inputs[0]
    is_running, has_uploaded = threading.Event(), threading.Event()

    class Operations(list):
        def append(self, operation):
            if operation == "upload" and is_running.is_set():
                has_uploaded.set()

    def block_until_upload(name, values, run):
        is_running.set()
        assert has_uploaded.wait(30), "the second call waited for the first to finish"
        return values

    fake_gpu.operations, fake_gpu.corrupt_output = Operations(), block_until_upload
    plan = engine.plan_job(JobSize(2))
    wait_for_first = engine.submit(photos[:1], None, (WHOLE,), plan)
    assert is_running.wait(30)
    wait_for_second = engine.submit(photos[1:2], None, (WHOLE,), plan)
    assert_scores_match(wait_for_first(), reference_engine.run(photos[:1]))
    assert_scores_match(wait_for_second(), reference_engine.run(photos[1:2]))


def test_concurrent_calls_with_many_chunks_do_not_deadlock(fake_gpu, engine_directory, reference_engine, sample_inputs):
    engine, rows = open_engine(engine_directory), np.random.default_rng(0).integers(5, size=(12, 30))
    expected = reference_engine.run(sample_inputs[0]).logits
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda indices: engine.run(sample_inputs[0][indices]).logits, rows, timeout=60))
    np.testing.assert_allclose(actual, expected[rows], atol=1e-3)


def test_close_waits_for_the_chunk_in_flight(fake_gpu, engine_directory, reference_engine, sample_inputs):
    engine, photos, is_running = open_engine(engine_directory), sample_inputs[0][:1], threading.Event()

    def delay_output(name, values, run):
        is_running.set()
        time.sleep(0.02)
        return values

    fake_gpu.corrupt_output = delay_output
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(engine.run, photos)
        assert is_running.wait(30)
        engine.close()
        assert_scores_match(call.result(), reference_engine.run(photos))
    assert not (fake_gpu.device_memory or fake_gpu.unsafe_free_count)
