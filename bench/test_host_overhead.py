"""What the host spends on each photograph of a GPU job, with the device's work stubbed out.

Each benchmark records `measured` and `limit` in `extra_info`. Times are CPU times summed over all threads, with the
quality gate on. The training step is in `test_host_overhead_training.py`.
"""

import ctypes
import signal
import time
from functools import partial

import cv2
import numba
import numpy as np
import pytest
import simplejpeg

from bench.stub_device import StubEngine, StubSegmenter
from hrvrl_fast import Screener, Segmenter
from hrvrl_fast.data.framing import get_decoding_factor
from hrvrl_fast.data.loading import load_framings
from hrvrl_fast.engines.pytorch.device_pixels import resample_pending
from hrvrl_fast.inference.quality import Assessment, QualityGate
from hrvrl_fast.jobs.explain import explain
from tools.fake_cuda import install_fake_cuda
from tools.synthetic import draw_fundus, save_image

SIZES = {"12 MP": (4288, 2848), "3 MP": (2144, 1424), "0.8 MP": (1072, 712)}
PHOTO_COUNT = 256
MIN_GIL_SAMPLE_COUNT = 100  # for a standard error of 10%
EXPLAIN_COMMAND_LIMIT_MS = 0.4 * 32  # of release 0.1.0 on an AVX2 core


@pytest.fixture
def stub_screener(monkeypatch):
    monkeypatch.setattr("hrvrl_fast.inference.screener.open_engine", StubEngine)
    monkeypatch.setattr("hrvrl_fast.inference.quality.open_engine", StubEngine)
    monkeypatch.setattr("hrvrl_fast.inference.segmenter.open_segmenter", StubSegmenter)
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)  # as the commands do
    yield Screener("dr-atto")
    cv2.setNumThreads(thread_count)


@pytest.fixture(scope="module")
def jpeg_paths(tmp_path_factory):
    """For each size, `PHOTO_COUNT` hard links to four photographs."""
    paths = {}
    for name, size in SIZES.items():
        directory = tmp_path_factory.mktemp("jpegs")
        paths[name] = [save_image(directory / f"{seed}.jpg", draw_fundus(seed, *size, seed)[0]) for seed in range(4)]
        for index in range(4, PHOTO_COUNT):
            (link := directory / f"{index}.jpg").hardlink_to(paths[name][index % 4])
            paths[name].append(link)
    return paths


def measure_cpu_ms(function, clock=time.process_time):
    started = clock()
    function()
    return 1e3 * (clock() - started) / PHOTO_COUNT


def measure_gil_fraction(function):
    """Return the fraction of the CPU time of `function` under the GIL, sampled by a native SIGPROF handler."""
    counts = np.zeros(2, np.int64)
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    get_counts, address = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64), counts.ctypes.data
    cast_address = get_counts(("labs", ctypes.CDLL(None)))  # the identity, since Numba cannot cast an integer

    @numba.cfunc("void(intc)")
    def count_sample(_):
        cast_address(address)[holds_gil()] += 1

    ctypes.CDLL(None).signal(signal.SIGPROF, count_sample.ctypes)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        while counts[1] < MIN_GIL_SAMPLE_COUNT:
            function()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return counts[1] / counts.sum()


def consume_results(method, paths):
    assert all(result.ok for result in method(paths))


def decode_photos(paths, width, height):
    factor = get_decoding_factor(height)
    for path in paths:
        simplejpeg.decode_jpeg(path.read_bytes(), min_width=width // factor, min_height=height // factor)


@pytest.mark.parametrize("size", ["12 MP", "3 MP"])
@pytest.mark.parametrize(("method", "limit"), [("predict", 1.3), ("explain", 1.5)])
def test_cpu_time_over_bare_decoding(record_cost, stub_screener, jpeg_paths, method, limit, size):
    run_job = partial(consume_results, getattr(stub_screener, method), jpeg_paths[size])
    run_job()
    decode = partial(decode_photos, jpeg_paths[size], *SIZES[size])
    record_cost(lambda: measure_cpu_ms(run_job) / measure_cpu_ms(decode), limit, "x bare decoding")


def test_cpu_time_of_the_explain_command(record_cost, stub_screener, jpeg_paths, tmp_path):
    def run_job(name):
        explain(jpeg_paths["0.8 MP"][0].parent, "dr-atto", tmp_path / name)

    run_job("warm-up")
    record_cost(lambda: measure_cpu_ms(partial(run_job, "timed")), EXPLAIN_COMMAND_LIMIT_MS, "ms")


@pytest.mark.parametrize("resource", ["GIL", "calling thread"])
@pytest.mark.parametrize(("method", "limit"), [("predict", 0.3), ("explain", 0.6)])
def test_serial_time(record_cost, stub_screener, jpeg_paths, method, limit, resource):
    run_job = partial(consume_results, getattr(stub_screener, method), jpeg_paths["12 MP"])
    run_job()
    if resource == "GIL":
        record_cost(lambda: measure_cpu_ms(run_job) * measure_gil_fraction(run_job), limit, "ms")
    else:
        record_cost(lambda: measure_cpu_ms(run_job, time.thread_time), limit, "ms")


def test_segmenter_operator_calls(record_cost, jpeg_paths):
    with install_fake_cuda() as device, Segmenter(device="cuda") as segmenter:
        plan = segmenter.plan_job(100)
        batch = [load_framings(jpeg_paths["0.8 MP"][0], [("disc", 512), segmenter.framing])] * plan.batch_size
        for _ in range(2):
            device.reset_counts()
            segmenter.submit_regions(batch, "disc", plan)
    record_cost(lambda: device.launch_count / len(batch), 10, "calls a photograph")


def test_resampling_operator_calls(record_cost, jpeg_paths):
    """The upload and three framings of 3-megapixel photographs. At 10 µs each, 20 calls fit the calling thread."""
    with install_fake_cuda() as device, Segmenter(device="cuda") as segmenter:
        framings, paths = [("disc", 512), segmenter.framing, ("disc", 128)], jpeg_paths["3 MP"][:18]  # one batch
        device.reset_counts()
        batch = [load_framings(path, framings, upload_crop=segmenter._engine.upload_crop) for path in paths]
        resample_pending([framed.pixels for framed, *_ in batch])
    record_cost(lambda: device.launch_count / len(batch), 20, "calls a photograph")


@pytest.mark.parametrize(("counter", "limit"), [("download", 0.5), ("synchronisations", 1)])
def test_transfers_of_an_explanation(record_cost, jpeg_paths, monkeypatch, counter, limit):
    monkeypatch.setattr(QualityGate, "assess_logits", lambda _, logits, *__: [Assessment(1.0, "")] * len(logits))
    paths = jpeg_paths["0.8 MP"][:18]  # one batch
    with install_fake_cuda() as device, Screener("dr-atto", "cuda") as screener:
        for _ in range(2):
            device.reset_counts()
            consume_results(screener.explain, paths)
    if counter == "download":
        record_cost(lambda: device.download_bytes / len(paths) / 1e6, limit, "MB a photograph")
    else:
        record_cost(lambda: device.sync_count, limit, "for a batch")
