"""The quality gate's wiring, shared batches and the debug log."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from hrvrl_fast import HrvrlError, Screener, Segmenter
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.engines.pytorch.engine import TorchEngine
from hrvrl_fast.engines.pytorch.segmenter import TorchSegmenter
from hrvrl_fast.inference.quality import QualityGate
from hrvrl_fast.runtime.plan import ExecutionPlan
from tests.runtime.test_batching import TIMEOUT_SECONDS, wait_for_requests
from tools.fake_cuda import install_fake_cuda

REFUSED, ACCEPTED = SimpleNamespace(score=0.125, reason="blurred"), SimpleNamespace(score=0.875, reason="")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The sizes of the batches that the classifier and the segmenter receive."""
    sizes = SimpleNamespace(classifier=[], segmenter=[])
    submit, run = TorchEngine.submit, TorchSegmenter.run

    def record_classifier(engine, photos, *arguments):
        if engine.spec.classifier.classes == ("0", "1", "2") and np.any(photos[0]):  # not the black image
            sizes.classifier.append(len(photos))
        return submit(engine, photos, *arguments)

    monkeypatch.setattr(TorchEngine, "submit", record_classifier)
    monkeypatch.setattr(TorchSegmenter, "run", lambda *args: sizes.segmenter.append(len(args[1])) or run(*args))
    return sizes


@pytest.fixture
def refuse_alternately(monkeypatch):
    """Make the gate refuse the first photograph of each batch, the third, and so on."""

    def submit_discs(_, discs, plan):
        return lambda: [ACCEPTED if index % 2 else REFUSED for index in range(len(discs))]

    monkeypatch.setattr(QualityGate, "submit", submit_discs)


@pytest.mark.parametrize("method", ["predict", "embed", "explain"])
def test_refused_photograph_reaches_no_other_network(screener, photos, refuse_alternately, batch_sizes, method):
    results = list(getattr(screener, method)(photos[:4]))
    actual = [(result.status, result.reason, result.quality_score) for result in results]
    assert actual == [("ungradable", "blurred", 0.125), ("ok", "", 0.875)] * 2
    assert (batch_sizes.classifier, batch_sizes.segmenter) == ([2], [2] * (method == "explain"))
    if method == "embed":
        assert results[0].embedding is None
    else:
        assert results[0].refer and results[0].prediction is results[0].referral_score is None
        assert not results[0].probabilities


def test_accepted_photographs_keep_their_own_results(screener, model, photos, refuse_alternately):
    expected = list(Screener(model, "cpu", "fp32", gate=False).predict(photos))
    assert {result.quality_score for result in expected} == {None}
    actual = [result.outputs for result in screener.predict(photos)]
    np.testing.assert_allclose(actual[1::2], [result.outputs for result in expected[1::2]], atol=1e-5)


def test_segmenter_applies_the_gate(segmenter_model, photos, refuse_alternately, batch_sizes):
    refused, accepted = Segmenter(segmenter_model, "cpu").segment(photos[:2])
    assert (refused.status, refused.quality_score, refused.mask) == ("ungradable", 0.125, None)
    assert accepted.mask.shape == (280, 320, 3) and batch_sizes.segmenter == [1]


def test_refusals_do_not_shrink_the_batches_of_a_bulk_job(
    screener, photos, refuse_alternately, batch_sizes, monkeypatch
):
    monkeypatch.setattr(screener._engine, "batch_size", 2)
    assert [result.path for result in screener.predict(photos)] == photos
    assert batch_sizes.classifier == [2, 1]


def test_gpu_discards_the_scores_of_refused_photographs(model, photos, refuse_alternately):
    with install_fake_cuda(), Screener(model, "cuda", "fp32") as screener:
        results = list(screener.predict(photos[:2]))
    assert [(result.status, bool(result.probabilities)) for result in results] == [("ungradable", False), ("ok", True)]


def test_warm_up_ignores_the_gates_decision(model, segmenter_model, photos, batch_sizes, monkeypatch):
    gate_sizes = []

    def refuse_all(_, discs, plan):
        gate_sizes.append(len(discs))
        return lambda: [REFUSED] * len(discs)

    monkeypatch.setattr(QualityGate, "submit", refuse_all)
    monkeypatch.setattr("hrvrl_fast.engines.base.create_plan", lambda *_: ExecutionPlan("cpu", batch_size=8))
    screener = Screener(model, "cpu", "fp32", segmenter_model)
    screener.warm_up()
    assert gate_sizes == batch_sizes.classifier == [8, 2, 1, 1] and batch_sizes.segmenter == [2, 1]
    Segmenter(segmenter_model, "cpu").warm_up()
    assert batch_sizes.segmenter == [2, 1, 1]
    assert next(screener.predict(photos[0])).status == "ungradable"


def run_concurrently(screener, calls):
    """Queue the first result of each of `calls` behind a running batch, and return their futures."""
    release = threading.Event()
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        pool.submit(screener._batcher.run_request, lambda _: [release.wait(TIMEOUT_SECONDS)], None, "blocked", 1)
        wait_for_requests(screener._batcher, 1)
        futures = [pool.submit(lambda call=call: next(call())) for call in calls]
        wait_for_requests(screener._batcher, len(calls) + 1)
        release.set()
    return futures


def test_concurrent_calls_share_a_batch(screener, photos, batch_sizes):
    futures = run_concurrently(screener, [partial(screener.predict, photo) for photo in photos])
    assert batch_sizes.classifier == [len(photos)]
    for future, expected in zip(futures, screener.predict(photos), strict=True):
        assert future.result().path == expected.path
        assert future.result().quality_score == pytest.approx(expected.quality_score, abs=1e-4)
        np.testing.assert_allclose(future.result().outputs, expected.outputs, atol=1e-5)


def test_concurrent_calls_keep_their_own_method_and_arguments(screener, photos, masks):
    calls = [partial(screener.explain, photos[0], masks[0], name) for name in "010"]
    *explanations, embedding = run_concurrently(screener, [*calls, partial(screener.embed, photos[0])])
    assert [future.result().explained_class for future in explanations] == list("010")
    assert embedding.result().embedding.shape == (160,)


def test_engine_error_reaches_only_its_caller(screener, photos, monkeypatch):
    invalid, submit = load_framed(photos[1], "disc", 128).pixels, screener._engine.submit

    def fail_on_invalid(batch, *arguments):
        if any(np.array_equal(pixels, invalid) for pixels in batch):
            raise HrvrlError("out of memory")
        return submit(batch, *arguments)

    monkeypatch.setattr(screener._engine, "submit", fail_on_invalid)
    first, second, third = run_concurrently(screener, [partial(screener.predict, photo) for photo in photos[:3]])
    assert first.result().ok and third.result().ok and str(second.exception()) == "out of memory"


def test_single_photograph_starts_no_thread(screener, photos, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", None)
    assert next(screener.predict(photos[0])).ok


def test_debug_log_has_a_line_for_each_photograph(screener, photos, caplog, tmp_path):
    with caplog.at_level(logging.INFO, "hrvrl_fast"):
        list(screener.predict(photos[0]))
    assert not caplog.messages
    with caplog.at_level(logging.DEBUG, "hrvrl_fast"):
        list(screener.predict([photos[0], tmp_path / "absent.jpg"]))
    first, second = (message for message in caplog.messages if message.startswith("predict "))
    assert first.startswith(f"predict image='{photos[0].name}' status=ok") and "batch_size=1 load_ms=" in first
    assert "image='absent.jpg' status=unreadable" in second and "/" not in first + second
