import io
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from hrvrl_fast import HrvrlError, Screener, Segmenter
from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.models.serialization import load_model
from hrvrl_fast.regions import normalize_pixels


def stack_probabilities(results):
    return np.array([list(result.probabilities.values()) for result in results])


@pytest.fixture(scope="module")
def expected(model, photos):
    pixels = np.stack([load_framed(photo, "disc", 128).pixels for photo in photos])
    network = load_model(model)
    with torch.no_grad():
        logits, embedding, _ = network.compute_scores(network.encoder(torch.from_numpy(normalize_pixels(pixels))))
    return (logits / 1.7).softmax(1).numpy(), embedding.numpy()


def test_importing_the_package_loads_nothing_and_the_screener_no_torch():
    code = """
import sys, threading, logging, os
before = dict(os.environ)
import hrvrl_fast
assert "numpy" not in sys.modules and dict(os.environ) == before
from hrvrl_fast import Screener
import hrvrl_fast.jobs.predict, hrvrl_fast.jobs.embed, hrvrl_fast.jobs.segment, hrvrl_fast.jobs.explain
heavy = {"torch", "pandas", "scipy", "sklearn", "numba", "skimage", "matplotlib"} & set(sys.modules)
assert not heavy, heavy
assert threading.active_count() == 1 and not logging.getLogger().handlers
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("setting", ["pass", "gc.disable()", "gc.freeze()"])
def test_opening_leaves_the_programs_garbage_collector_unchanged(model, setting):
    code = f"""
import gc, weakref
from hrvrl_fast import Screener
sentinel = []
{setting}
def get_gc_state():
    return gc.isenabled(), gc.get_threshold(), any(each is sentinel for each in gc.get_objects())
def self_referencing():
    pass
self_referencing.itself, reference, before = self_referencing, weakref.ref(self_referencing), get_gc_state()
Screener({str(model)!r})
assert get_gc_state() == before
del self_referencing
gc.collect()
assert reference() is None
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_predictions_and_embeddings_are_the_networks_in_order(screener, photos, expected):
    results = list(screener.predict(photos))
    np.testing.assert_allclose(stack_probabilities(results), expected[0], atol=1e-4)
    assert [result.path for result in results] == photos
    assert [result.prediction for result in results] == [str(index) for index in expected[0].argmax(1)]
    assert [result.refer for result in results] == [False] * len(photos)
    np.testing.assert_allclose([result.embedding for result in screener.embed(photos)], expected[1], atol=1e-3)


def test_one_path_or_array_is_one_photograph(screener, photos, expected):
    for source in (photos[0], str(photos[0]), read_pixels(photos[0]), read_pixels(photos[0])[None]):
        np.testing.assert_allclose(stack_probabilities(screener.predict(source)), expected[0][:1], atol=1e-4)
    assert list(screener.predict([])) == []


def test_bad_photographs_give_results_and_are_referred(screener, photos, expected, tmp_path):
    (tmp_path / "cut.png").write_bytes(photos[0].read_bytes()[:3000])
    blank = np.zeros((300, 300, 3), np.uint8)
    results = list(screener.predict([tmp_path / "cut.png", photos[0], blank, tmp_path / "none.jpg", 7, photos[1]]))
    assert [result.status for result in results] == ["unreadable", "ok", "ungradable", "unreadable", "unreadable", "ok"]
    for result in results:
        assert result.ok or (result.reason and result.refer and result.prediction is None and not result.probabilities)
    np.testing.assert_allclose(stack_probabilities(results[1::4]), expected[0][:2], atol=1e-4)


def test_an_unforeseen_failure_to_load_gives_a_result(screener, photos, monkeypatch):
    monkeypatch.setattr("hrvrl_fast.inference.pipeline.load_framings", lambda *_, **__: 1 / 0)
    (result,) = screener.predict(photos[0])
    assert result.status == "unreadable" and "ZeroDivisionError" in result.reason


def test_the_gate_can_be_switched_off(model):
    with Screener(model, gate=False) as screener:
        assert next(screener.predict(np.full((200, 200, 3), 90, np.uint8))).ok


def test_bad_masks_give_results(screener, photos, masks):
    small = read_pixels(masks[0])[::2, ::2]
    results = list(screener.explain(photos[:4], av=[small, photos[1], None, read_pixels(masks[3])]))
    assert [result.status for result in results] == ["unreadable"] * 3 + ["ok"]
    assert "160 x 140" in results[0].reason and photos[1].name in results[1].reason
    assert results[0].heatmap is None and results[0].refer and not results[0].has_evidence


def test_wrong_requests_fail_at_the_call(screener, photos, masks, segmenter_model):
    with pytest.raises(HrvrlError, match="6 photographs but 2"):
        screener.explain(photos, av=masks[:2])
    with pytest.raises(HrvrlError, match="no class 'severe'"):
        screener.explain(photos, av=masks, class_name="severe")
    with pytest.raises(HrvrlError, match="av_convention"):
        screener.explain(photos, av=masks, av_convention="rgb")
    with pytest.raises(HrvrlError, match="has no classifier"):
        Screener(segmenter_model).predict(photos)
    with pytest.raises(HrvrlError, match="masks ended"):
        list(screener.explain(iter(photos[:2]), av=iter(masks[:1])))


def test_a_live_stream_gets_each_result_before_the_next_photograph_comes(screener, photos, expected):
    camera = queue.Queue()
    results = screener.predict(iter(lambda: camera.get(timeout=120), None))
    for photo, probabilities in zip(photos[:2], expected[0], strict=False):
        camera.put(photo)
        np.testing.assert_allclose(stack_probabilities([next(results)])[0], probabilities, atol=1e-4)
    camera.put(None)
    assert list(results) == []


def test_a_camera_may_reuse_its_buffer(screener, photos, expected):
    frames = [read_pixels(photo) for photo in photos]

    def capture_frames():
        buffer = np.empty_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            yield buffer

    np.testing.assert_allclose(stack_probabilities(screener.predict(capture_frames())), expected[0], atol=1e-4)


def test_threads_can_share_a_screener(screener, photos, expected):
    orders = [np.roll(range(len(photos)), shift) for shift in range(4)]
    with ThreadPoolExecutor(4) as pool:
        actual = pool.map(lambda order: stack_probabilities(screener.predict(photos[index] for index in order)), orders)
    for order, probabilities in zip(orders, actual, strict=True):
        np.testing.assert_allclose(probabilities, expected[0][order], atol=1e-4)


def test_closed_screener_raises(model, photos):
    with Screener(model) as screener:
        pass
    with pytest.raises(HrvrlError, match="closed"):
        next(screener.predict(photos))


def test_explaining_without_masks_runs_the_segmenter(screener, segmenter_model, photos):
    with Segmenter(segmenter_model) as segmenter:
        (actual,) = segmenter.segment(photos[0])
    (result,) = screener.explain(photos[0])
    assert actual.mask.shape == (280, 320, 3)
    vessels = result.view.frame.apply(actual.labels > 0)
    assert vessels.any() and np.mean(result.view.regions[vessels] != 4) > 0.99


def test_no_request_compiles_or_changes_backend_after_warm_up(model, segmenter_model, photos, masks, tmp_path):
    code = f"""
import numba.core.dispatcher, numpy, PIL.Image
from hrvrl_fast import Screener
screener = Screener({str(model)!r}, "cpu", segmenter={str(segmenter_model)!r})
screener.warm_up()
numba.core.dispatcher.Dispatcher.compile = None  # compiling or loading a kernel now fails
image = PIL.Image.open({str(photos[0])!r})
image.resize((2600, 2275)).save({str(tmp_path / "large.jpg")!r})
for photo in {str(photos[0])!r}, {str(tmp_path / "large.jpg")!r}, numpy.asarray(image), numpy.array(image)[::-1]:
    for method in screener.predict, screener.explain:
        (result,) = method(photo)
        assert result.ok and result.plan.backend == "auto", result
assert next(screener.explain({str(photos[0])!r}, {str(masks[0])!r})).ok
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "convert", [bytes, bytearray, memoryview, io.BytesIO, lambda data: Image.open(io.BytesIO(data))]
)
def test_file_in_memory_is_one_photograph(screener, photos, masks, expected, convert):
    (result,) = screener.predict(convert(photos[0].read_bytes()))
    np.testing.assert_allclose(stack_probabilities([result]), expected[0][:1], atol=1e-4)
    assert result.path is None
    (explanation,) = screener.explain(convert(photos[0].read_bytes()), convert(masks[0].read_bytes()))
    assert explanation.shapley == next(screener.explain(photos[0], masks[0])).shapley


@pytest.mark.parametrize("open_source", [lambda path: path.open("rb"), Image.open])
def test_generator_may_close_each_source(screener, photos, expected, open_source):
    def generate_sources():
        for photo in photos:
            with open_source(photo) as source:
                yield source

    np.testing.assert_allclose(stack_probabilities(screener.predict(generate_sources())), expected[0], atol=1e-4)
