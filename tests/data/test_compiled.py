"""The Numba kernels must give the results of their references."""

import subprocess
import sys
from dataclasses import astuple

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.framing import Frame
from hrvrl_fast.data.fundus import Fundus
from hrvrl_fast.data.kernels import get_kernels
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import restore_labels
from tests.data.test_gate import NON_FUNDUS_PATHS, get_refusal_reason
from tools.synthetic import draw_fundus


def run_reference_and_compiled(call):
    return [call(compiled) for compiled in (False, True)]


def assert_equal_loading(image):
    reference, compiled = run_reference_and_compiled(
        lambda compiled: load_framed(image, "disc", 512, gate=False, compiled=compiled)
    )
    for first, second in zip(astuple(reference.frame.fundus), astuple(compiled.frame.fundus), strict=True):
        assert first == pytest.approx(second, abs=1e-6)
    assert np.array_equal(reference.pixels, compiled.pixels)
    assert len(set(run_reference_and_compiled(lambda compiled: get_refusal_reason(image, compiled)))) == 1


@pytest.mark.parametrize("seed", range(24))
def test_clipped_fundus_loads_equally(seed):
    random = np.random.default_rng(seed)
    photo = draw_fundus(seed, *random.integers(200, 600, 2), grade=seed % 5)[0]
    top, bottom, left, right = random.integers(1, 60, 4)
    photo = np.where(photo.any(2, keepdims=True), photo, np.uint8(random.choice([0, 0, 128, 255])))
    assert_equal_loading(photo[top:-bottom, left:-right])


@pytest.mark.parametrize("path", NON_FUNDUS_PATHS, ids=lambda path: path.stem)
def test_non_fundus_image(path):
    assert_equal_loading(read_pixels(path))


def test_irregular_real_photographs_load_equally(real_data):
    for path in sorted([*real_data.glob("forms/photos/*.[jtp]*"), *real_data.glob("full-size/*.jpg")]):
        assert_equal_loading(path)


@pytest.mark.parametrize("block", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("shape", [(64, 96), (67, 101), (1, 3)])
def test_block_means_are_equal(block, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    pixels[:16, :16] = 255
    assert np.array_equal(
        *run_reference_and_compiled(lambda compiled: get_kernels(compiled).average_blocks(pixels, block))
    )


@pytest.mark.parametrize("seed", range(20))
def test_foregrounds_are_equal(seed):
    random = np.random.default_rng(seed)
    shape, threshold = random.integers(1, 40, 2), random.random()
    thumbnail = random.integers(100, 104 + seed % 4, (*shape, 3), np.uint8)  # so that some lines are uniform
    contrast = cv2.blur(random.integers(0, 256, shape, np.uint8), (3, 3))
    masks = contrast, contrast.copy()
    for compiled, mask in enumerate(masks):
        get_kernels(bool(compiled)).mark_foreground(thumbnail, mask, threshold)
    assert np.array_equal(*masks) and contrast.max() <= 1


@pytest.mark.parametrize("radii", [(40.0, 30.0), (np.inf, np.inf), (0.1, 0.1)])
def test_color_statistics_are_equal(radii):
    pixels = np.random.default_rng(0).integers(0, 30, (40, 50, 3), np.uint8)
    arguments = pixels, 2, (-1, 0), (10.0, 15.0, 90.0, 75.0), (50.0, 45.0), radii
    reference, compiled = run_reference_and_compiled(lambda compiled: get_kernels(compiled).measure_colors(*arguments))
    assert compiled == pytest.approx(reference)
    assert reference.pixel_count / 32**2 == pytest.approx(
        {40: np.pi / 4 * 0.9**2, np.inf: 1, 0.1: 0}[radii[0]], abs=0.01
    )


@st.composite
def draw_frame(draw):
    shape, size = (draw(st.integers(1, 400)), draw(st.integers(1, 400))), draw(st.integers(1, 90))
    x, y, x_extent, y_extent = (draw(st.floats(20, 300)) for _ in range(4))
    box = x - draw(st.floats(1, 300)), y - y_extent, x + x_extent, y + draw(st.floats(1, 300))
    actual = Fundus((x, y), draw(st.sampled_from([None, (x_extent, y_extent)])), box)
    return Frame.create_around(actual, shape, draw(st.sampled_from(["disc", "pad", "center"])), size)


@settings(max_examples=200)
@given(draw_frame())
def test_opacity_kernels_are_equal(frame):
    def fade_pixels(compiled):
        pixels = np.random.default_rng(0).integers(0, 256, (frame.size, frame.size, 3), np.uint8)
        get_kernels(compiled).apply_opacity(pixels, opacity := frame.compute_opacity(get_kernels(compiled)))
        return np.dstack([pixels, opacity])

    assert np.array_equal(*run_reference_and_compiled(fade_pixels))


@settings(max_examples=200)
@given(draw_frame())
def test_upsampled_labels_differ_only_by_rounding(frame):
    noise = np.random.default_rng(0).random((3, frame.size, frame.size), np.float32)
    reference, compiled = run_reference_and_compiled(
        lambda compiled: restore_labels(noise**3, frame, compiled=compiled)
    )
    assert reference.shape == compiled.shape == frame.shape
    assert np.sum(reference != compiled) <= 2 + 0.004 * np.count_nonzero(reference)


def test_large_mask_is_continuous_across_strips(large_photo):
    frame = load_framed(large_photo, "disc", 256).frame
    smooth = cv2.resize(np.random.default_rng(0).random((40, 40, 3), np.float32), (256, 256))
    reference, compiled = run_reference_and_compiled(
        lambda compiled: restore_labels(smooth.transpose(2, 0, 1).copy(), frame, compiled=compiled)
    )
    assert reference.any() and np.mean(reference != compiled) < 1e-3


def test_numba_is_imported_only_when_compiled_is_set():
    script = """
import sys
import numpy as np
from hrvrl_fast.data.loading import load_framed
from hrvrl_fast.data.masks import restore_strips
from hrvrl_fast.data.png import encode_mask
from tools.synthetic import draw_fundus

photo, outputs = draw_fundus(0, 1500, 1100)[0], []
for compiled in [False] * 20 + [True]:
    framed = [load_framed(photo, *each, compiled=compiled) for each in (("disc", 64), ("center", 224), ("pad", 96))]
    frame = framed[0].frame
    mask = encode_mask(frame.shape, restore_strips(np.zeros((3, 64, 64), np.float32), frame, compiled), compiled)
    outputs.append((mask, *(each.pixels.tobytes() for each in framed)))
    assert ("numba" in sys.modules) == compiled
assert len(set(outputs)) == 1
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
