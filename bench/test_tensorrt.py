"""A TensorRT engine against the PyTorch engine, from host memory to host memory. It needs a GPU."""

from functools import partial

import numpy as np
import pytest

from bench.harness import Benchmark
from hrvrl_fast.engines import open_engine
from hrvrl_fast.engines.phantom import draw_phantom
from hrvrl_fast.engines.tensorrt.builder import choose_toolchain
from hrvrl_fast.engines.tensorrt.packages import PACKAGES
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.jobs.build_trt import BuildSettings, build_trt
from hrvrl_fast.models.serialization import save_model
from hrvrl_fast.regions import WHOLE, compute_region_bits
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.spec import ClassifierSpec, ModelSpec
from tools.random_weights import create_random_network

# Each job's photograph count and subsets. 448 inputs are a whole number of batches for both engines.
JOBS = {"predict one": (1, (WHOLE,)), "predict 448": (448, (WHOLE,)), "explain 64": (64, tuple(range(1, 8)))}


@pytest.fixture(scope="module", params=PACKAGES)
def directories(request, tmp_path_factory):
    try:
        choose_toolchain(request.param)
    except HrvrlError as error:
        pytest.skip(f"needs an NVIDIA GPU, pycuda and {request.param}: {error}")
    model, engine = (tmp_path_factory.mktemp(name) for name in ("model", "engine"))
    save_model(create_random_network(ModelSpec("tiny", ClassifierSpec(tuple("01234")))), model)
    build_trt(model, engine, None, BuildSettings(package=request.param, precision="fp16"))
    return engine, model


@pytest.mark.parametrize("job", JOBS)
def test_engines(run_benchmark, directories, job):
    count, subsets = JOBS[job]
    photo, labels = draw_phantom(0, 512)
    photos = np.stack([photo] * count)
    regions = np.stack([compute_region_bits(labels)] * count) if len(subsets) > 1 else None
    implementations = []
    for engine in map(open_engine, directories):
        plan = engine.plan_job(JobSize(None, len(subsets)))
        engine.run(photos, regions, subsets, plan)
        implementations.append({engine.describe(): partial(engine.run, photos, regions, subsets, plan)})
    ours, peers = implementations
    run_benchmark(Benchmark(f"TensorRT: {job}", ours, peers, items=count, rounds=20))
