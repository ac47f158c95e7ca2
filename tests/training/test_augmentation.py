from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from hrvrl_fast.regions import mask_subsets
from hrvrl_fast.training.augmentation import (
    COLUMN_COUNTS,
    GAMMA_PIVOT,
    augment_views,
    compute_visible_fractions,
    create_noise_field,
    draw_parameters,
)
from hrvrl_fast.training.finetuning_recipes import FORMAT_1_RECIPE, RECIPES, Augmentation
from tools.synthetic import draw_fundus

RNG = np.random.default_rng(0)
PHOTO = RNG.integers(1, 256, (48, 48, 3), np.uint8)
BITS = RNG.choice(np.array([1, 2, 3, 4], np.uint8), (48, 48))
DEFAULT = RECIPES["default"].augmentation


def list_flips(pixels):
    return {pixels[::vertical, ::horizontal].tobytes() for vertical in (1, -1) for horizontal in (1, -1)}


def draw_seeded_parameters(settings, count, size=48):
    return draw_parameters(np.random.default_rng(0), settings, count, size)


def split_columns(parameters):
    return dict(zip(COLUMN_COUNTS, np.split(parameters, np.cumsum([*COLUMN_COUNTS.values()])[:-1], -1), strict=True))


def render_views(photos, settings):
    """Return the views of `photos` [B, S, S, C] and the unmasked views, both [B, S, S, 3]."""
    parameters, _ = draw_seeded_parameters(settings, *np.shape(photos)[:2])
    noise = create_noise_field(len(photos[0]))
    outputs = augment_views(torch.tensor(np.array(photos)), torch.tensor(parameters), noise, settings)
    return [output.movedim(1, 3).numpy() for output in outputs]


def test_views_match_opencv():
    settings, photo = replace(FORMAT_1_RECIPE.augmentation, noise=0, regions=0), draw_fundus(0, 128, 128)[0]
    for view, row in zip(
        render_views([photo] * 8, settings)[0], draw_seeded_parameters(settings, 8, 128)[0], strict=True
    ):
        columns = split_columns(row)
        matrix, blur = columns["affine"].reshape(2, 3).astype(float), float(columns["blur"][0])
        matrix[:, 2] = 64 * matrix[:, 2] + 63.5 * (1 - matrix[:, :2].sum(1))
        warped = cv2.warpAffine(photo, matrix, (128, 128), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        blurred = cv2.addWeighted(
            warped, 1 - blur, cv2.GaussianBlur(warped, (5, 5), 1, borderType=cv2.BORDER_CONSTANT), blur, 0
        )
        log_gain = cv2.resize(
            columns["log_gain"].reshape(3, 4, 4).transpose(1, 2, 0), (128, 128), None, 0, 0, cv2.INTER_CUBIC
        )
        expected = (blurred ** columns["gamma"] * np.exp(log_gain)).clip(0, 255)
        errors = np.abs(view - expected)[cv2.cvtColor(warped, cv2.COLOR_RGB2GRAY) > 1]
        assert errors.mean() < 0.6 and np.quantile(errors, 0.99) < 2.5


def test_parameters_span_the_recipes_ranges():
    columns = split_columns(draw_seeded_parameters(replace(DEFAULT, shading=0, tint=0), 4000, 512)[0])
    linear, shift = np.split(columns["affine"].reshape(-1, 2, 3), [2], 2)
    ranges = [
        (np.abs(np.linalg.det(linear)) ** -0.5, DEFAULT.zoom),
        (256 * np.linalg.solve(linear, shift), (-4, 4)),
        (np.arctan2(linear[:, 0, 1], linear[:, 0, 0]), (-np.pi, np.pi)),
        (np.exp(columns["log_gain"]) * GAMMA_PIVOT ** (columns["gamma"] - 1), (0.6, 1.4)),
        (np.log(columns["gamma"]), (-0.3, 0.3)),
        (columns["blur"], (-1, 1)),
        (columns["scale"], (0.35, 1)),
        (columns["field_height"], (0.75, 1)),
        (columns["grey"], (-0.4, 0.4)),
    ]
    for values, expected in ranges:
        assert (values.min(), values.max()) == pytest.approx(expected, rel=0.01)


def test_noise_has_the_drawn_standard_deviation():
    settings = Augmentation(noise=20)
    views, _ = render_views(np.full((4, 48, 48, 3), 128, np.uint8), settings)
    expected = split_columns(draw_seeded_parameters(settings, 4)[0])["noise"][:, 0]
    assert views.std((1, 2, 3)) == pytest.approx(np.abs(expected), rel=0.05, abs=0.2)


def test_flips_preserve_pixel_values():
    assert {view.tobytes() for view in render_views([PHOTO] * 30, Augmentation())[0]} == list_flips(PHOTO)


def test_region_views_are_the_subsets_of_an_explanation():
    views, _ = render_views([np.dstack([PHOTO, BITS])] * 600, Augmentation(regions=0.5))
    subsets = map(list_flips, mask_subsets(PHOTO[None], BITS[None], range(8))[0])
    counts = [sum(view.tobytes() in flips for view in views) for flips in subsets]
    assert sum(counts) == 600
    assert min(counts) > 10
    assert counts[7] == pytest.approx(300, abs=35)


def test_paper_recipe_converts_20_percent_of_views_to_grey():
    _, unmixed = render_views([PHOTO] * 300, RECIPES["paper"].augmentation)
    assert np.mean(np.ptp(unmixed, axis=3).max((1, 2)) == 0) == pytest.approx(0.2, abs=0.06)


def test_mixed_fractions_match_the_pixel_weights():
    settings = Augmentation(mixing=2.0)
    views, _ = render_views([np.zeros_like(PHOTO), np.full_like(PHOTO, 255)] * 8, settings)
    fractions = draw_seeded_parameters(settings, 16)[1][:, 0]
    assert ((fractions > 0) & (fractions < 1)).all()
    assert views[::2].mean((1, 2, 3)) / 255 == pytest.approx(fractions[::2], abs=0.003)
    assert views[1::2].mean((1, 2, 3)) / 255 == pytest.approx(1 - fractions[1::2], abs=0.003)
    assert {len(np.unique(view)) for view in views} == {1, 2}  # Mixup and CutMix


def test_default_recipe_keeps_the_border_black_and_masks_regions_last():
    photo = np.pad(PHOTO // 2 + 60, [(32, 32), (32, 32), (0, 0)])
    views, unmasked = render_views([np.dstack([photo, np.pad(BITS, 32, constant_values=4)])] * 40, DEFAULT)
    assert not unmasked[:, :8].any() and unmasked[:, 52:60, 52:60].any(3).all()
    assert not views[~unmasked.any(3)].any()
    assert ((views == unmasked) | (views == 0))[1::2].all()
    assert 0 < (views != unmasked)[1::2].any((1, 2, 3)).sum() < 10
    assert (views != unmasked)[::2].any((1, 2, 3)).all()  # degraded


def test_haze_blends_toward_the_mean_color_of_the_fundus():
    settings, photo = Augmentation(haze=0.3), np.pad(PHOTO // 2 + 60, [(8, 8), (8, 8), (0, 0)])
    views, _ = render_views([photo] * 4, settings)
    weights = split_columns(draw_seeded_parameters(settings, 4, 64)[0])["haze"]
    fundus, views = photo[8:-8, 8:-8], views[:, 8:-8, 8:-8]
    assert views.mean((1, 2)) == pytest.approx(np.tile(fundus.mean((0, 1)), (4, 1)), abs=0.1)
    assert views.std((1, 2)) == pytest.approx((1 - weights) * fundus.std((0, 1)), abs=0.1)


def test_dust_makes_small_bright_and_dark_spots_within_its_limit():
    views, _ = render_views(np.full((16, 128, 128, 3), 100, np.uint8), Augmentation(dust=0.3))
    assert 70 <= views.min() < 90 and 110 < views.max() <= 130
    assert np.mean(views != 100) < 0.02


def test_visible_fraction_is_relative_to_the_fundus():
    unmasked = torch.nn.functional.pad(torch.full((3, 3, 4, 4), 9, dtype=torch.uint8), (2, 2))
    views = unmasked * (torch.arange(4)[:, None] < torch.tensor([0, 1, 4]).view(3, 1, 1, 1))
    assert compute_visible_fractions(views, unmasked).ravel().tolist() == [0, 0.25, 1]
