"""The forward pass, explanation, prediction and training, against the stock runtimes and the authors' pipeline."""

import pytest

from bench import network_benchmarks
from bench.harness import DEVICE


@pytest.mark.parametrize("calibrated", [True, False] if DEVICE == "cpu" else [True])
@pytest.mark.parametrize(
    ("size", "batch", "side"),
    [("tiny", 1, 512), ("tiny", 7, 512), ("tiny", 64, 512), ("tiny", 7, 224), ("tiny", 1, 1024), ("atto", 7, 512)],
)
def test_forward(run_benchmark, size, batch, side, calibrated):
    run_benchmark(network_benchmarks.create_forward_benchmark(size, batch, side, calibrated))


def test_explain(run_benchmark):
    run_benchmark(network_benchmarks.create_explain_benchmark(count=32 if DEVICE == "cuda" else 2))


def test_predict(run_benchmark):
    run_benchmark(network_benchmarks.create_predict_benchmark())


@pytest.mark.parametrize("size", ["tiny", "atto"])
def test_training_step(run_benchmark, size):
    run_benchmark(network_benchmarks.create_training_benchmark(size, batch=256 if DEVICE == "cuda" else 16))
