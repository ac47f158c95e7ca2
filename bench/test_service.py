"""A warm `Screener` as a service: concurrent calls with one JPEG each, against one bulk call and no batching."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest

from bench.harness import DEVICE, Benchmark
from hrvrl_fast import Screener
from hrvrl_fast.runtime.batching import DynamicBatcher
from tools.synthetic import draw_fundus, save_image

THREAD_COUNT = 16
PHOTO_COUNT = 1024 if DEVICE == "cuda" else 96
MIN_BULK_FRACTION = 0.7
BULK, UNBATCHED = "one bulk call", "no shared batches"


@pytest.fixture(scope="module")
def uploads(tmp_path_factory):
    """The bytes of `PHOTO_COUNT` JPEGs of 3 megapixels."""
    directory = tmp_path_factory.mktemp("uploads")
    paths = [save_image(directory / f"{seed}.jpg", draw_fundus(seed, 2144, 1424, seed)[0]) for seed in range(4)]
    return [path.read_bytes() for path in paths] * (PHOTO_COUNT // len(paths))


@pytest.fixture(scope="module")
def screener(uploads):
    with Screener("dr-atto", DEVICE) as screener:
        screener.warm_up(explain=False)
        for upload in uploads[:32]:  # a 16-bit type is compared with fp32 in each of the first calls
            predict_upload(screener, upload)
        yield screener


def predict_upload(screener, upload):
    (result,) = screener.predict(upload)
    assert result.ok, result.reason


@contextmanager
def disable_batching():
    with mock.patch.object(DynamicBatcher, "run_request", lambda _, function, item, *__: function([item])[0]):
        yield


def test_concurrent_throughput(run_benchmark, screener, uploads):
    def run_bulk():
        assert all(result.ok for result in screener.predict(uploads))

    with ThreadPoolExecutor(THREAD_COUNT) as pool:

        def run_threads():
            list(pool.map(lambda upload: predict_upload(screener, upload), uploads))

        run_benchmark(
            Benchmark(
                f"Screener.predict from {THREAD_COUNT} threads, dr-atto, 3 MP JPEGs",
                {"shared batches": run_threads},
                {BULK: run_bulk, UNBATCHED: disable_batching()(run_threads)},
                items=PHOTO_COUNT,
                targets={BULK: MIN_BULK_FRACTION},
            )
        )


def test_latency_of_a_lone_call(record_cost, screener, uploads):
    def time_call(upload):
        started = time.perf_counter()
        predict_upload(screener, upload)
        return time.perf_counter() - started

    def measure_ratio():
        time_unbatched = disable_batching()(time_call)
        return statistics.median(time_call(upload) / time_unbatched(upload) for upload in uploads[:64])

    record_cost(measure_ratio, 1.05, "x the latency with no shared batches")
