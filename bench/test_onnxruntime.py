"""An exported `dr-atto` on ONNX Runtime against the PyTorch engine, and against ONNX Runtime's default session."""

from functools import partial

import numpy as np
import pytest
from skimage import data

from bench.harness import Benchmark
from hrvrl_fast import Screener
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.onnxruntime.session import load_onnxruntime
from hrvrl_fast.jobs.export import export_model

PHOTO_COUNTS = {"predict": 8, "explain": 2}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    export_model("dr-atto", directory := tmp_path_factory.mktemp("exported"))
    return directory


@pytest.fixture(scope="module")
def screeners(directory):
    screeners = {
        "ONNX Runtime engine": Screener(directory),
        "PyTorch engine, fp32": Screener("dr-atto", "cpu", "fp32"),
        "PyTorch engine, default": Screener("dr-atto", "cpu"),
    }
    for screener in screeners.values():
        screener.warm_up([data.retina()] * 2)
    return screeners


@pytest.mark.parametrize("method", PHOTO_COUNTS)
def test_screener(run_benchmark, screeners, method):
    photos = [data.retina()] * PHOTO_COUNTS[method]

    def run_method(screener):
        assert all(result.ok for result in getattr(screener, method)(photos))

    ours, *peers = ((name, partial(run_method, screener)) for name, screener in screeners.items())
    run_benchmark(Benchmark(f"Exported directory: {method}", dict([ours]), dict(peers), items=len(photos), rounds=5))


@pytest.mark.parametrize("count", [1, 14])
def test_session_options(run_benchmark, directory, count):
    photos = np.stack([load_framed(data.retina(), "disc", 512).pixels] * count)
    session = load_onnxruntime().InferenceSession(directory / "model.onnx", providers=["CPUExecutionProvider"])
    ours = {"ONNX Runtime engine": partial(open_engine(directory).run, photos)}
    peers = {"ONNX Runtime, default session": partial(session.run, None, {"photos": photos})}
    run_benchmark(Benchmark(f"Exported directory: batch of {count}", ours, peers, items=count, rounds=5))
