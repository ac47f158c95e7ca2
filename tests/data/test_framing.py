from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

from hrvrl_fast.data.decoding import read_pixels
from hrvrl_fast.data.framing import Frame
from hrvrl_fast.data.fundus import Fundus
from hrvrl_fast.data.kernels import get_kernels
from hrvrl_fast.data.loading import load_framed, load_framings
from hrvrl_fast.errors import UngradableError
from tests.data.image_files import save_oriented
from tools.synthetic import draw_fundus, save_image

SURROUNDS = {"black": (0, 0, 0), "grey": (128, 128, 128), "green": (25, 60, 25), "white": (255, 255, 255)}


def compute_mean_difference(first, second):
    return np.abs(first.astype(int) - second).mean()


def paint_surround(photo, color):
    return np.where(photo.any(2, keepdims=True), photo, np.uint8(color))


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("surround", SURROUNDS)
def test_fundus_is_located_at_any_offset(photo, surround, seed):
    random = np.random.default_rng([seed, *SURROUNDS[surround]])
    margins = random.choice([-24, -10, 0, 3, 20, 70, 160], 4)  # a negative margin cuts the fundus
    squeeze, exposure = random.choice([1, 1, 0.7, 1.3]), random.choice([1, 1, 0.15])
    extra = random.choice(["", "bar", "text"])
    tight = cv2.resize(photo[5:275, 25:295], (round(270 * squeeze), 270), interpolation=cv2.INTER_NEAREST)
    top, bottom, left, right = margins
    padded = np.pad((tight * exposure).astype(np.uint8), ((160, 160), (160, 160), (0, 0)))
    image = paint_surround(
        padded[160 - top : 430 + bottom, 160 - left : 160 + tight.shape[1] + right], SURROUNDS[surround]
    )
    if extra == "bar":
        image = np.pad(image, ((0, 0), (0, 30), (0, 0)), constant_values=250)
    if extra == "text":
        cv2.putText(image, "OD 45 2020-01-01", (2, 14), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 0))
    fundus = load_framed(image, "disc", 32, gate=False).frame.fundus
    assert fundus.center == pytest.approx((left + 135 * squeeze, top + 135), abs=2)
    assert fundus.radii == pytest.approx((135 * squeeze, 135), abs=3)


@pytest.mark.parametrize("surround", SURROUNDS)
def test_surround_is_masked_out(photo, surround):
    cut = np.pad(photo[30:250], ((25, 40), (0, 0), (0, 0)))
    pixels, frame = load_framed(paint_surround(cut, SURROUNDS[surround]), "disc", 128)
    assert frame.fundus.box == pytest.approx((25, 25, 295, 245), abs=1)
    assert not pixels[~frame.compute_fundus_mask()].any()
    assert compute_mean_difference(pixels, load_framed(cut, "disc", 128).pixels) < 0.6


@pytest.mark.parametrize("grid", [(1, 2), (2, 1), (1, 3), (2, 2)])
@pytest.mark.parametrize("margin", [-12, 0, 30])
@pytest.mark.parametrize("surround", ["black", "white"])
def test_several_eyes_are_refused_with_the_gate_on_or_off(grid, margin, surround):
    """A negative margin clips each fundus, so that their outlines merge."""
    crop = slice(35 - margin, 305 + margin), slice(55 - margin, 325 + margin)
    eyes = [np.pad(draw_fundus(seed, 320, 280)[0], ((30, 30), (30, 30), (0, 0)))[crop] for seed in range(4)]
    image = np.vstack([np.hstack(eyes[2 * row : 2 * row + grid[1]]) for row in range(grid[0])])
    for gate in False, True:
        with pytest.raises(UngradableError, match="two or more eyes"):
            load_framed(paint_surround(image, SURROUNDS[surround]), "disc", 32, gate)


def test_small_round_logo_is_not_a_second_eye(photo):
    image = cv2.circle(np.pad(photo, ((0, 0), (0, 300), (0, 0))), (480, 140), 40, (250, 120, 40), -1)
    assert load_framed(image, "disc", 32).frame.fundus.center == pytest.approx((160, 140), abs=1)


@pytest.mark.parametrize("gray", [False, True])
def test_fundus_without_a_rim_is_not_cropped(gray):
    inner = data.retina()[350:1050:2, 120:1200:2]
    inner = inner[..., 1] if gray else inner
    pixels, frame = load_framed(inner, "disc", 128)
    assert (frame.fundus.radii, frame.fundus.box) == (None, (0, 0, 540, 350))
    for margin in (0, 255):
        letterboxed = cv2.copyMakeBorder(inner, 95, 95, 0, 30, cv2.BORDER_CONSTANT, value=(margin,) * 3)
        boxed = load_framed(letterboxed, "disc", 128)
        assert boxed.frame.fundus.box == (0, 95, 540, 445)
        assert compute_mean_difference(boxed.pixels, pixels) < 0.4


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_a_jpeg_agrees_with_its_array_and_with_cropped_copies(large_photo, tmp_path, orientation):
    path = save_oriented(tmp_path / "eye.jpg", large_photo, orientation, quality=92)
    pixels, frame = load_framed(path, "disc", 512)
    array = read_pixels(path)
    cropped = array[:, 151:-152]
    for copy in (array, cropped, np.pad(cropped, ((89, 90), (0, 0), (0, 0)))):
        other = load_framed(copy, "disc", 512)
        assert other.frame.side == pytest.approx(frame.side, abs=0.15 * frame.step)
        assert compute_mean_difference(other.pixels, pixels) < 0.4
        assert other.pixels.mean() == pytest.approx(pixels.mean(), abs=0.05)


@pytest.mark.parametrize("size", [128, 224, 512, 1024, 1600])
def test_the_disc_is_as_sharp_as_bicubic_resampling(size):
    retina = data.retina()
    pixels, frame = load_framed(retina, "disc", size)
    box = np.array([frame.left, frame.top, frame.left + frame.side, frame.top + frame.side]) + 50
    expected = Image.fromarray(np.pad(retina, ((50, 50), (50, 50), (0, 0)))).resize(
        (size, size), Image.BICUBIC, tuple(box)
    )
    inside = frame.compute_opacity(get_kernels(compiled=False)) == 255
    assert compute_mean_difference(pixels[inside], np.asarray(expected)[inside]) < (0.7 if size < 200 else 0.4)


@pytest.mark.parametrize("shape", [(280, 320), (275, 320), (280, 201), (280, 280)])
@pytest.mark.parametrize("size", [96, 512])
def test_center_and_pad_are_the_authors_pillow_pipeline(photo, shape, size):
    image = photo[: shape[0], : shape[1]] + np.uint8(3)
    short, long = sorted(shape)
    top, left = ((side - short) // 2 for side in shape)
    padding = [((long - side) // 2, long - side - (long - side) // 2) for side in shape]
    squares = {"center": image[top : top + short, left : left + short], "pad": np.pad(image, [*padding, (0, 0)])}
    for framing, square in squares.items():
        pixels, frame = load_framed(image, framing, size)
        assert np.array_equal(pixels, Image.fromarray(square).resize((size, size), Image.BICUBIC))
        assert compute_mean_difference(frame.apply(image), pixels) < 2


def test_framing_is_independent_of_other_framings_and_threads(large_photo, tmp_path):
    path = save_image(tmp_path / "eye.jpg", large_photo)
    requests = [("disc", 1536), ("center", 64), ("disc", 512), ("disc", 128)]
    with ThreadPoolExecutor(4) as pool:
        separate_results = list(pool.map(lambda request: load_framed(path, *request), requests))
    for combined, separate in zip(load_framings(path, requests), separate_results, strict=True):
        assert combined.frame == separate.frame
        assert np.array_equal(combined.pixels, separate.pixels)


@st.composite
def draw_frame(draw, shape):
    side, size = draw(st.floats(60, 500)), draw(st.integers(24, 200))
    x, y = (draw(st.floats(0.3, 0.7)) * length for length in shape[::-1])
    return Frame(shape, size, x - side / 2, y - side / 2, side, Fundus((x, y), None, (0, 0, *shape[::-1])))


def create_coordinates(shape, left=0.0, top=0.0, step=1.0):
    """The x and y, on the photograph, of each pixel's centre."""
    y, x = (np.indices(shape) + 0.5) * step
    return np.dstack([left + x, top + y]).astype(np.float32)


def create_frame_coordinates(frame):
    return create_coordinates((frame.size, frame.size), frame.left, frame.top, frame.step)


def is_inside(points, left, top, right, bottom, margin):
    return ((points > (left + margin, top + margin)) & (points < (right - margin, bottom - margin))).all(2)


@given(st.data(), st.tuples(st.integers(60, 300), st.integers(60, 300)))
def test_resampling_preserves_coordinates(data, shape):
    frame, other = data.draw(draw_frame(shape)), data.draw(draw_frame(shape))
    square = (frame.left, frame.top, frame.left + frame.side, frame.top + frame.side)
    for resampled, expected, source, step in [
        (frame.apply(create_coordinates(shape)), create_frame_coordinates(frame), (0, 0, *shape[::-1]), frame.step),
        (frame.restore(create_frame_coordinates(frame)), create_coordinates(shape), square, frame.step),
        (
            frame.transfer_to(create_frame_coordinates(frame), other),
            create_frame_coordinates(other),
            square,
            max(frame.step, other.step),
        ),
    ]:
        inside = is_inside(expected, *source, margin=3 * max(step, 1))
        np.testing.assert_allclose(resampled[inside], expected[inside], atol=0.05 * max(step, 1))
        assert not resampled[~is_inside(expected, *source, margin=-1e-3)].any()


@given(draw_frame((140, 160)))
def test_content_is_what_the_photograph_covers(frame):
    top, left, bottom, right = frame.content
    expected = np.zeros((frame.size, frame.size), bool)
    expected[top:bottom, left:right] = True
    assert np.array_equal(frame.apply(np.ones((140, 160), bool)), expected)


@pytest.mark.parametrize("framing", ["disc", "center", "pad"])
def test_the_fundus_mask(photo, framing):
    frame = load_framed(photo, framing, 200).frame
    assert np.mean(frame.compute_fundus_mask() != frame.apply(photo.any(2))) < 0.01


def test_fundus_geometry_of_irregular_real_photographs(real_data):
    """Centres and widths model-labelled from a montage."""
    expected = {
        "000c1434d8d7.png": (119, 109, 228),
        "01_test.tif": (284, 298, 536),
        "Image_01L.jpg": (493, 479, 918),
        "dark.jpg": (810, 505, 1143),
        "drimdb_example.jpg": (370, 275, 779),
        "im0001.ppm": (353, 299, 648),
        "neo02od1_d.png": (389, 246, 561),
        "off_centre.jpg": (882, 696, 851),
        "wide_image_01.png": (648, 363, 1297),
    }
    for name, geometry in expected.items():
        fundus = load_framed(real_data / "forms/photos" / name, "disc", 64, gate=name[0] != "0").frame.fundus
        assert (*fundus.center, fundus.width) == pytest.approx(geometry, abs=0.02 * geometry[2]), name
