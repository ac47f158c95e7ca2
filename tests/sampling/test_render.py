import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance

from hrvrl_fast.regions import compute_region_bits, mask_subsets
from hrvrl_fast.sampling.render import make_views, render_views
from tests.sampling.reference import unpack_atlas

CROP = {"left": 31, "top": 100, "width": 90, "height": 90}


@pytest.fixture(scope="module")
def subset_images(atlas):
    """The first photograph in every subset."""
    photos, labels = unpack_atlas(atlas)
    return mask_subsets(photos[:1], compute_region_bits(labels[0])[None], range(8))[0]


def compute_error(actual, expected):
    return np.abs(actual.astype(int) - np.asarray(expected))


def test_subsets_are_exact_without_resizing(atlas, subset_images):
    views = make_views(8, subset=range(8), **CROP)
    assert np.array_equal(render_views(atlas, views, 90), subset_images[:, 100:190, 31:121])


@settings(max_examples=80)
@given(
    st.tuples(st.integers(-200, 600), st.integers(-200, 600), st.integers(1, 800), st.integers(1, 800)),
    st.sampled_from([97, 256]),
    st.integers(1, 7),
    st.booleans(),
    st.booleans(),
)
def test_resize_matches_pillow(atlas, subset_images, crop, size, subset, flip_x, flip_y):
    left, top, width, height = crop
    views = make_views(1, left=left, top=top, width=width, height=height, subset=subset, flip_x=flip_x, flip_y=flip_y)
    image = Image.fromarray(subset_images[subset]).crop((left, top, left + width, top + height))
    expected = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))
    errors = compute_error(render_views(atlas, views, size)[0], expected[:: 1 - 2 * flip_y, :: 1 - 2 * flip_x])
    assert errors.max() <= 2
    assert errors.mean() < 0.3


def test_upscaling_matches_opencv(atlas, subset_images):
    expected = cv2.resize(subset_images[7, 100:190, 31:121], (256, 256), interpolation=cv2.INTER_LINEAR)
    assert compute_error(render_views(atlas, make_views(1, **CROP), 256)[0], expected).max() <= 2


@pytest.mark.parametrize("saturation", [0, 0.6, 1.4])
def test_saturation_matches_pillow(atlas, subset_images, saturation):
    actual = render_views(atlas, make_views(1, subset=5, saturation=saturation, **CROP), 90)[0]
    assert (
        compute_error(
            actual, ImageEnhance.Color(Image.fromarray(subset_images[5, 100:190, 31:121])).enhance(saturation)
        ).max()
        <= 2
    )
    assert (np.ptp(actual, axis=-1).max() == 0) == (saturation == 0)


def test_curves_apply_only_to_unmasked_pixels(atlas, subset_images):
    curves = np.random.default_rng(0).integers(1, 256, (2, 3, 256), np.uint8)
    crop = subset_images[6, 100:190, 31:121]
    actual = render_views(atlas, make_views(1, subset=6, curves=1, **CROP), 90, curves)[0]
    assert np.array_equal(actual, curves[1, np.arange(3), crop] * (crop > 0))


def test_blur_widens_triangle_filter(atlas, subset_images):
    triangle = np.array([1, 2, 3, 2, 1]) / 9
    expected = cv2.sepFilter2D(subset_images[7, 100:190, 31:121], -1, triangle, triangle)
    assert compute_error(render_views(atlas, make_views(1, blur=3, **CROP), 90)[0], expected)[2:-2, 2:-2].max() <= 2


def test_invalid_output_buffer_is_rejected(atlas):
    for out in np.empty((1, 8, 8, 3), np.float32), np.empty((1, 8, 16, 3), np.uint8)[:, :, ::2]:
        with pytest.raises(ValueError, match="contiguous uint8"):
            render_views(atlas, make_views(1, **CROP), 8, out=out)
