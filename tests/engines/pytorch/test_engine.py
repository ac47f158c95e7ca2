import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from hrvrl_fast.engines import open_segmenter
from hrvrl_fast.engines.pytorch import selection
from hrvrl_fast.engines.pytorch.backends import EagerBackend
from hrvrl_fast.engines.pytorch.engine import TorchEngine
from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.ops.cpu import features
from hrvrl_fast.regions import mask_subsets, normalize_pixels
from hrvrl_fast.runtime.plan import JobSize
from hrvrl_fast.spec import TOLERANCES
from tools.synthetic import draw_fundus

needs_bf16 = pytest.mark.skipif(not features.HAS_BF16, reason="this CPU has no bf16")
pytestmark = pytest.mark.skipif(not features.SUPPORTED, reason="this CPU has no fused kernels")


@pytest.fixture(scope="module")
def photos():
    return np.stack([draw_fundus(seed, 128, 128, seed % 5)[0] for seed in range(40)])


@pytest.fixture
def network(classifier_model):
    return load_model(classifier_model)


def set_temperature(network, temperature):
    network.spec = replace(network.spec, classifier=replace(network.spec.classifier, temperature=temperature))
    return network


@torch.no_grad()
def compute_fp32_logits(network, inputs):
    return network.compute_scores(network.encoder(torch.from_numpy(normalize_pixels(inputs))))[0]


def run_job(network, precision, photos, regions=None, subsets=(7,), photo_count=1000):
    engine = TorchEngine(network, "cpu", precision)
    return engine, engine.run(photos, regions, subsets, engine.plan_job(JobSize(photo_count, len(subsets))))


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16), "int8"])
@pytest.mark.parametrize("subsets", [(7,), (0, 1, 6)])
def test_each_precision_is_within_tolerance(network, photos, precision, subsets):
    regions = np.random.default_rng(0).choice(np.uint8([1, 2, 4]), (40, 16, 16)).repeat(8, 1).repeat(8, 2)
    engine, scores = run_job(network, precision, photos, regions, subsets)
    expected = compute_fp32_logits(network, mask_subsets(photos, regions, subsets).reshape(-1, 128, 128, 3)).softmax(1)
    error = (torch.from_numpy(scores.logits).flatten(0, 1).softmax(1) - expected).abs()
    assert error.max() <= TOLERANCES[precision][0] and error.mean() <= TOLERANCES[precision][1]
    assert precision in engine.describe()
    assert scores.maps.shape == (40, len(subsets), 3, 8, 8)


@needs_bf16
def test_auto_precision_falls_back_to_fp32_above_tolerance(network, photos):
    assert "bf16" in run_job(network, "auto", photos)[0].describe()
    assert "fp32" in run_job(set_temperature(network, 0.002), "auto", photos)[0].describe()


def test_int8_above_tolerance_is_an_error(network, photos):
    with pytest.raises(HrvrlError, match=r"int8 disagrees with fp32.*use --precision auto"):
        run_job(set_temperature(network, 0.002), "int8", photos)


def test_int8_runs_in_fp32_until_a_batch_is_large_enough_to_calibrate_on(network, photos):
    engine, _ = run_job(network, "int8", photos[:23], photo_count=None)
    assert "fp32" in engine.describe()
    for batch in photos[:24], photos[:1]:
        engine.run(batch, plan=engine.plan_job(JobSize(None)))
    assert "int8" in engine.describe()


def test_failed_spot_check_returns_fp32_results(network, photos, monkeypatch, caplog):
    monkeypatch.setitem(selection.SPOT_CHECK_INTERVALS, "cpu", 1)
    engine, _ = run_job(network, "int8", photos)
    noise = np.random.default_rng(0).integers(0, 256, (1, 128, 128, 3), np.uint8)
    with torch.no_grad():  # a tie between the classes, which magnifies the error
        network.head.out.weight *= 50
        network.head.out.bias -= compute_fp32_logits(network, noise)[0]
    with caplog.at_level(logging.WARNING):
        logits = engine.run(noise, plan=engine.plan_job(JobSize(1000))).logits
    assert "Continuing in fp32" in caplog.text
    np.testing.assert_allclose(logits, 0, atol=0.01)


def test_one_photograph_waits_for_no_compiler(classifier_model):
    program = (
        "import sys, numpy; from hrvrl_fast.engines import open_engine;"
        "engine, x = open_engine(sys.argv[1], 'cpu'), numpy.ones((1, 512, 512, 3), 'uint8');"
        "engine.run(x);"
        "print({'numba', 'triton', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, classifier_model], text=True) == "set()\n"


def test_running_out_of_memory_shrinks_the_batch(network, photos, monkeypatch):
    regions, subsets, call = np.ones((3, 128, 128), np.uint8), (0, 1, 2, 7), EagerBackend.__call__
    expected = TorchEngine(network, "cpu", "fp32").run(photos[:3], regions, subsets)
    max_input_count = 2

    def call_with_memory_limit(self, pixels, bits, chunk_subsets):
        if len(pixels) * len(chunk_subsets) > max_input_count:
            raise torch.OutOfMemoryError
        return call(self, pixels, bits, chunk_subsets)

    monkeypatch.setattr(EagerBackend, "__call__", call_with_memory_limit)
    engine = TorchEngine(network, "cpu", "fp32")
    np.testing.assert_allclose(engine.run(photos[:3], regions, subsets).logits, expected.logits, atol=1e-4)
    max_input_count = 0
    with pytest.raises(HrvrlError, match="out of memory"):
        engine.run(photos[:1])


def test_requests_that_cannot_be_met_are_refused(network, photos):
    with pytest.raises(HrvrlError, match="no fast fp16"):
        TorchEngine(network, "cpu", "fp16")
    with pytest.raises(HrvrlError, match="unknown precision"):
        TorchEngine(network, "cpu", "half")
    with pytest.raises(ValueError, match="multiples of 16"):
        TorchEngine(network, "cpu").run(photos[:, :100])
    with pytest.raises(ValueError, match="region bits"):
        TorchEngine(network, "cpu").run(photos, np.ones((40, 64, 64), np.uint8), (1,))


@torch.no_grad()
def test_the_segmenter_agrees_with_fp32_on_both_backends(segmenter_model):
    photo = draw_fundus(0, 256, 256)[0][None]
    expected = (
        load_model(segmenter_model).segment_vessels(torch.from_numpy(normalize_pixels(photo)))[0].sigmoid().numpy()
    )
    segmenter = open_segmenter(segmenter_model, "cpu")
    for photo_count in 1, None:
        error = np.abs(segmenter.run(photo, segmenter.plan_job(JobSize(photo_count))) - expected)
        assert error.max() < 0.03 and error.mean() < 0.005


def test_backend_depends_on_the_job_size_and_not_on_earlier_jobs(network, photos):
    engine = TorchEngine(network, "cpu", "fp32")
    first = engine.run(photos[:1])
    engine.run(photos, plan=engine.plan_job(JobSize(1000)))
    assert "fused CPU kernels" in engine.describe()
    assert np.array_equal(engine.run(photos[:1]).logits, first.logits)
    assert "eager PyTorch" in engine.describe()


def test_first_calls_of_a_stream_are_spot_checked(network, photos, monkeypatch):
    engine, _ = run_job(network, "int8", photos, photo_count=None)
    monkeypatch.setattr(selection, "find_violation", lambda *_: "the error is too large")
    engine.run(photos[:1], plan=engine.plan_job(JobSize(None)))
    assert "fp32" in engine.describe()
