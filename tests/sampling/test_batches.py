from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN, compute_region_bits
from hrvrl_fast.sampling.atlas import Atlas, make_entry
from hrvrl_fast.sampling.augment import PAPER, Augmentation, add_spots_and_noise, draw_color_transforms, draw_spots
from hrvrl_fast.sampling.batches import ContrastiveBatches, SegmentationBatches, draw_random_views, render_paired_views
from hrvrl_fast.sampling.index import INSTANCE
from hrvrl_fast.sampling.targets import make_targets
from tests.sampling.reference import unpack_atlas

STRONG_AUGMENTATION = Augmentation(subsets=(7, 5, 6), blurred=0.5, noisy=0.5, spotted=0.5)


def render_contrastive_batch(atlas, step, seed=1, **rank_options):
    return (
        ContrastiveBatches(atlas, 6, seed, view_size=32, **rank_options)
        .batch(step)
        .swapaxes(0, 1)
        .reshape(-1, 4 * 32 * 96)
    )


def render_segmentation_batch(atlas, step, seed=1, **rank_options):
    batch = SegmentationBatches(
        atlas, 6, seed, True, view_size=64, augmentation=STRONG_AUGMENTATION, **rank_options
    ).batch(step)
    return np.hstack([part.reshape(len(part), -1) for part in batch.values()])


@pytest.mark.parametrize("batch", [render_contrastive_batch, render_segmentation_batch])
class TestBothStages:
    def test_a_batch_depends_on_seed_and_step(self, atlas, batch):
        first = batch(atlas, 900)
        assert np.array_equal(first, batch(atlas, 900))
        assert not np.array_equal(first, batch(atlas, 901))
        assert not np.array_equal(first, batch(atlas, 900, seed=2))

    def test_batch_is_independent_of_thread_count(self, atlas, batch):
        def render_with_threads(count):
            numba.set_num_threads(count)  # thread-local
            return batch(atlas, 3)

        with ThreadPoolExecutor(2) as pool:
            assert np.array_equal(*pool.map(render_with_threads, [1, numba.config.NUMBA_NUM_THREADS]))

    @pytest.mark.parametrize("world", [2, 3])
    def test_rank_slices_concatenate_to_single_process_batch(self, atlas, batch, world):
        assert np.array_equal(np.vstack([batch(atlas, 5, rank=r, world=world) for r in range(world)]), batch(atlas, 5))

    def test_indivisible_batch_size_is_rejected(self, atlas, batch):
        with pytest.raises(HrvrlError, match="multiple of 4"):
            batch(atlas, 0, world=4)


def test_resumed_sampler_matches_uninterrupted_sampler(atlas):
    uninterrupted = ContrastiveBatches(atlas, 400, 0)
    views = [uninterrupted.draw_views(step).tolist() for step in range(3 * uninterrupted.steps_per_epoch)]
    assert all(ContrastiveBatches(atlas, 400, 0).draw_views(step).tolist() == rows for step, rows in enumerate(views))


def test_epoch_has_unique_instances_and_next_epoch_is_resampled(atlas):
    batches = ContrastiveBatches(atlas, 50, 0)
    steps = batches.steps_per_epoch
    first, second = (
        {row for s in range(e, e + steps) for row in batches.select_instances(s)[0].tolist()} for e in (0, steps)
    )
    assert len(first) == 50 * steps
    assert len(first & second) < 0.05 * len(first)


def test_layout_of_a_contrastive_batch(atlas):
    batches, out = ContrastiveBatches(atlas, 40, 0, view_size=16), np.zeros((4, 40, 16, 16, 3), np.uint8)
    assert batches.batch(0, out=out) is out
    assert np.array_equal(out, batches.batch(0))
    views, instances = batches.draw_views(0), np.repeat(batches.select_instances(0), 2, 0)
    assert set(views["subset"][:2].ravel().tolist()) == {1, 2, 3, 5, 6, 7}
    assert np.array_equal(views["subset"], instances["subset"])
    assert np.array_equal(views["photo"], instances["photo"])
    for start, extent in ("left", "width"), ("top", "height"):
        assert (views[start] >= instances[start]).all()
        assert (views[start] + views[extent] <= instances[start] + instances["side"]).all()
    assert (views[0] != views[1]).all()


def test_random_crop_distribution_matches_torchvision():
    torch.manual_seed(0)
    image, count = torch.empty(3, 128, 128), 1500
    expected = np.array([RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(count)])
    views = draw_random_views(np.array([(0, 0, 0, 128, 7)] * 20_000, INSTANCE), np.random.default_rng(0))
    for name, values in zip(("top", "left", "height", "width"), expected.T, strict=True):
        assert ks_2samp(views[name], values).statistic < 0.05
    fractions = [views[name].mean() for name in ("flip_x", "flip_y", "saturation")]
    assert fractions == pytest.approx([0.5, 0.5, 0.8], abs=0.015)


def test_paired_views_show_the_same_patches(atlas):
    whole, vessels, background, artery = render_paired_views(atlas, 500, 0, [7, 3, 4, 1], 24).astype(int)
    assert np.abs(vessels + background - whole).max() <= 2
    assert artery.any((1, 2, 3)).all()


@pytest.fixture(scope="module")
def mask_atlas(atlas):
    """An atlas whose red is its artery mask, whose green is its vein mask, and whose blue is white."""
    labels = unpack_atlas(atlas)[1][0] & (ARTERY | VEIN)
    pixels = np.dstack([labels & ARTERY > 0, labels & VEIN > 0, labels >= 0]) * np.uint8(255)
    return Atlas.from_entries([make_entry(pixels, labels, (0, 0, 560, 560))], 560)


def test_labels_align_with_pixels_under_geometric_augmentation(mask_atlas):
    geometric = Augmentation(sides=(0.5, 1, 1.5, 9), anywhere=0.3, recolour=0, blurred=0, noisy=0, spotted=0)
    batch = SegmentationBatches(mask_atlas, 40, 0, False, view_size=96, augmentation=geometric).batch(0)
    assert np.array_equal(batch["labels"] & ARTERY > 0, batch["patch"][..., 0] > 127)
    assert np.array_equal(batch["labels"] & VEIN > 0, batch["patch"][..., 1] > 127)


def test_resizing_preserves_vessel_width(mask_atlas):
    batch = SegmentationBatches(mask_atlas, 30, 0, False, augmentation=replace(PAPER, subsets=(7,))).batch(0)
    assert (batch["labels"] & ARTERY).sum() == pytest.approx(batch["patch"][..., 0].sum() / 255, rel=0.02)


@pytest.mark.parametrize("subset", [5, 6, 7])
def test_masked_vessel_is_black_and_has_no_target(atlas, subset):
    photos, labels = (part[0] for part in unpack_atlas(atlas))
    whole = replace(PAPER, sides=(1,), subsets=(subset,))
    single_atlas = Atlas.from_entries([make_entry(photos, labels, (0, 0, 560, 560))], 560)
    batch = SegmentationBatches(single_atlas, 1, 0, False, view_size=560, augmentation=whole).batch(0)
    patch, target = photos * (compute_region_bits(labels) & subset != 0)[..., None], labels & (subset & 3 | UNKNOWN)
    assert any(
        np.array_equal(batch["patch"][0], patch[::y, ::x]) and np.array_equal(batch["labels"][0], target[::y, ::x])
        for x in (1, -1)
        for y in (1, -1)
    )
    assert batch["distance"][0].any((1, 2)).tolist() == [bool(subset & ARTERY), bool(subset & VEIN), True]


def test_the_context_is_centred_on_the_patch(atlas):
    settings = replace(PAPER, sides=(1,), transpose=True, recolour=1)
    batch = SegmentationBatches(atlas, 12, 0, True, augmentation=settings, distance=False).batch(0)
    assert set(batch) == {"patch", "labels", "context"}
    for patch, context in zip(batch["patch"], batch["context"], strict=True):
        halved = np.asarray(Image.fromarray(patch).resize((128, 128), Image.Resampling.BILINEAR))
        assert np.abs(context[64:192, 64:192] - halved.astype(int))[1:-1, 1:-1].max() <= 2


def test_distances_match_scipy(atlas):
    batch = SegmentationBatches(atlas, 9, 0, False, view_size=128, augmentation=PAPER).batch(0)
    for labels, planes in zip(batch["labels"], batch["distance"], strict=True):
        for bits, plane in zip((ARTERY, VEIN, 255), planes, strict=True):
            exact = distance_transform_edt(labels & bits).reshape(64, 2, 64, 2).max((1, 3))
            np.testing.assert_allclose(plane, exact / max(exact.max(), 1), atol=1e-6)


def test_distances_of_an_empty_and_of_a_full_mask():
    labels, distance = make_targets(np.full((1, 8, 8, 3), [255, 0, 255], np.uint8))
    assert (labels == ARTERY).all()
    assert distance[0, 0].min() > 0
    assert distance.max((2, 3)).tolist() == [[1, 0, 1]]


def test_tone_curves_vary_and_are_monotonic_from_zero():
    colors = np.tile([200.0, 90, 0], (400, 1))
    curves, saturation = draw_color_transforms(np.random.default_rng(0), Augmentation(), colors)
    assert not curves[..., 0].any()
    assert (np.diff(curves.astype(int)) >= 0).all()
    assert curves[:, 0, 200].max() <= 225
    assert np.ptp(curves[:, 1, 90]) > 70
    assert np.mean(saturation == 1) == pytest.approx(0.15, abs=0.05)


def test_spots_and_noise_match_settings_and_preserve_black():
    patches = np.full((200, 64, 64, 3), 100, np.uint8)
    patches[:, :, :8] = 0
    spots, noise = draw_spots(np.random.default_rng(0), 0.5, 200, 64), np.zeros(200)
    spots["radius"][0], noise[0] = 0, 0.04
    add_spots_and_noise(patches, spots, noise, np.arange(200))
    assert not patches[:, :, :8].any()
    noisy, others = patches[0, :, 8:], patches[1:, :, 8:]
    assert (noisy.mean(), noisy.std()) == pytest.approx((100, 4), abs=0.2)
    assert (others != 100).any((1, 2, 3)).mean() == pytest.approx(0.45, abs=0.1)
    assert others.min() < 60 < 150 < others.max()
