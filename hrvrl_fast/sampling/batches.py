"""Training batches. Each is a pure function of the seed and the step, so a resumed run needs no sampler state.

Every process draws the random numbers of the whole batch and renders only its own slice of it.
"""

import functools
from collections.abc import Sequence

import cv2
import numpy as np

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, VEIN
from hrvrl_fast.sampling import augment
from hrvrl_fast.sampling.atlas import Atlas
from hrvrl_fast.sampling.augment import Augmentation, draw_factor
from hrvrl_fast.sampling.index import draw_index, sample_patch_offset
from hrvrl_fast.sampling.render import make_views, render_views
from hrvrl_fast.sampling.targets import make_targets

CROP_AREA, CROP_RATIO, CROP_ATTEMPTS = (0.08, 1.0), 4 / 3, 10  # as in torchvision's RandomResizedCrop
GRAYSCALE_PROBABILITY = 0.2
_INDEX, _ORDER, _VIEWS, _PATCHES, _PAIRS = range(5)  # independent streams of random numbers


def _get_rank_slice(batch_size: int, rank: int, world: int) -> slice:
    if batch_size < world or batch_size % world:
        raise HrvrlError(f"a batch of {batch_size} cannot be shared among {world} processes; use a multiple of {world}")
    return slice(rank * batch_size // world, (rank + 1) * batch_size // world)


def make_whole_views(instances: np.ndarray) -> np.ndarray:
    """Return `VIEW` rows that show the `INSTANCE` rows `instances` without augmentation."""
    fields = {name: instances[name] for name in ("photo", "left", "top", "subset")}
    return make_views(len(instances), width=instances["side"], height=instances["side"], **fields)


def draw_random_views(instances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a `VIEW` of each of `instances`: a random resized crop with random flips and random greyscale."""
    views, count = make_whole_views(instances), len(instances)
    area, ratio = rng.uniform(*CROP_AREA, (CROP_ATTEMPTS, count)), draw_factor(rng, CROP_RATIO, CROP_ATTEMPTS, count)
    candidates = (np.sqrt([area * ratio, area / ratio]) * instances["side"]).round()
    fits = (candidates <= instances["side"]).all(0)
    extents = np.where(fits.any(0), candidates[:, fits.argmax(0), np.arange(count)], instances["side"])
    for start, name, extent in zip(("left", "top"), ("width", "height"), extents, strict=True):
        views[name] = extent
        views[start] += rng.integers(instances["side"] - views[name] + 1)
    views["flip_x"], views["flip_y"] = rng.random((2, count)) < 0.5
    views["saturation"] = rng.random(count) >= GRAYSCALE_PROBABILITY
    return views


class ContrastiveBatches:
    """Batches for stage 1. Each epoch draws a new index, and uses each of its vascular instances about once.

    Args:
        atlas: The labelled photographs.
        batch_size: The number of vascular instances, and of non-vascular ones, over all processes.
        seed: The seed of all random draws.
        rank: The index of this process.
        world: The number of processes.
        view_size: The side S of a view, in pixels.

    Raises:
        HrvrlError: `batch_size` is not a multiple of `world`, or no patch has enough vessel pixels.
    """

    def __init__(
        self, atlas: Atlas, batch_size: int, seed: int, rank: int = 0, world: int = 1, view_size: int = 256
    ) -> None:
        self.atlas, self.batch_size, self.seed, self.view_size = atlas, batch_size, seed, view_size
        self._rank_slice = _get_rank_slice(batch_size, rank, world)
        self._get_epoch = functools.lru_cache(2)(functools.partial(_draw_shuffled_index, atlas, seed))
        self.steps_per_epoch = max(len(self._get_epoch(0)[0]) // batch_size, 1)

    def select_instances(self, step: int) -> np.ndarray:
        """Return `INSTANCE` [2, batch_size]: the vascular and the non-vascular instances of all processes."""
        epoch, epoch_step = divmod(step, self.steps_per_epoch)
        positions = epoch_step * self.batch_size + np.arange(self.batch_size)
        return np.stack([rows[positions % len(rows)] for rows in self._get_epoch(epoch)])

    def draw_views(self, step: int) -> np.ndarray:
        """Return `VIEW` [4, b], the views that `batch` renders at `step`."""
        instances, rng = self.select_instances(step).repeat(2, 0), np.random.default_rng([self.seed, _VIEWS, step])
        return draw_random_views(instances.ravel(), rng).reshape(4, -1)[:, self._rank_slice]

    def batch(self, step: int, out: np.ndarray | None = None) -> np.ndarray:
        """Render this rank's slice of a batch, with b = batch_size / world.

        Args:
            step: The training step, from 0.
            out: An optional contiguous array for the result.

        Returns:
            uint8 [4, b, S, S, 3]: two views of b vascular instances, then two views of b non-vascular ones.
        """
        return render_views(self.atlas, self.draw_views(step), self.view_size, out=out)


def _draw_shuffled_index(atlas: Atlas, seed: int, epoch: int) -> list[np.ndarray]:
    index, rng = draw_index(atlas, [seed, _INDEX, epoch]), np.random.default_rng([seed, _ORDER, epoch])
    return [rows.take(rng.permutation(len(rows))) for rows in (index.vascular, index.non_vascular)]


class SegmentationBatches:
    """Batches for stage 2. Each step draws new patches, with all photographs equally likely.

    Args:
        atlas: The labelled photographs.
        batch_size: The number of patches over all processes.
        seed: The seed of all random draws.
        context: Whether a batch has the key `context`.
        rank: The index of this process.
        world: The number of processes.
        view_size: The side S of a patch, in pixels.
        augmentation: The augmentation settings.
        distance: Whether a batch has the key `distance`.

    Raises:
        HrvrlError: `batch_size` is not a multiple of `world`.
        ValueError: `view_size` is odd.
    """

    def __init__(
        self,
        atlas: Atlas,
        batch_size: int,
        seed: int,
        context: bool,
        rank: int = 0,
        world: int = 1,
        view_size: int = 256,
        augmentation: Augmentation = augment.RECIPES["default"],
        distance: bool = True,
    ) -> None:
        if view_size % 2:
            raise ValueError(f"view_size must be even, but is {view_size}")
        self.atlas, self.batch_size, self.seed, self.view_size = atlas, batch_size, seed, view_size
        self.context, self.augmentation, self.distance = context, augmentation, distance
        self._rank_slice = _get_rank_slice(batch_size, rank, world)

    def batch(self, step: int) -> dict[str, np.ndarray]:
        """Render this rank's slice of a batch, with b = batch_size / world.

        Args:
            step: The training step, from 0.

        Returns:
            `patch`, uint8 [b, S, S, 3], and `labels`, uint8 [b, S, S]. If enabled, also `distance`, float32
            [b, 3, S / 2, S / 2], and `context`, uint8 [b, S, S, 3]: a window of twice the side, centred on the patch.
        """
        rng = np.random.default_rng([self.seed, _PATCHES, step])
        settings, count, part = self.augmentation, self.batch_size, self._rank_slice
        views = self._draw_crops(rng)
        views["flip_x"], views["flip_y"], transposed = rng.random((3, count)) < 0.5
        colors = self.atlas.summary["colour"][views["photo"]]
        curves, views["saturation"] = augment.draw_color_transforms(rng, settings, colors)
        views["curves"] = np.arange(count) if settings.recolour else -1
        views["blur"] = rng.uniform(1, augment.MAX_BLUR, count) ** (rng.random(count) < settings.blurred)
        spots = augment.draw_spots(rng, settings.spotted, count, self.view_size)
        noise = rng.uniform(0, augment.MAX_NOISE, count) * (rng.random(count) < settings.noisy)
        noise_seeds = rng.integers(2**32, size=count)

        patch, coverage, *context = self._render_views(views[part], curves, transposed[part] & settings.transpose)
        augment.add_spots_and_noise(patch, spots[part], noise[part], noise_seeds[part])
        labels, distance = make_targets(coverage, self.distance)
        batch = {"patch": patch, "labels": labels}
        if self.distance:
            batch["distance"] = distance
        if self.context:
            batch["context"] = context[0]
        return batch

    def _draw_crops(self, rng: np.random.Generator) -> np.ndarray:
        """Draw crops near skeleton points. A crop that is larger than its photograph may extend beyond it."""
        atlas, settings, count = self.atlas, self.augmentation, self.batch_size
        photo = rng.integers(len(atlas), size=count)
        views = make_views(count, photo=photo, subset=rng.choice(settings.subsets, count))
        summary = atlas.summary[photo]
        side = self.view_size * rng.choice(settings.sides, count) * draw_factor(rng, settings.scale, count)
        stretch = draw_factor(rng, settings.stretch, count) ** 0.5
        points = atlas.skeleton[atlas.first_point[photo] + rng.integers(summary["points"])]
        anywhere = rng.random(count) < settings.anywhere
        axes = ("left", "right", "width", side * stretch), ("top", "bottom", "height", side / stretch)
        for center, (start, end, name, extent) in zip(points.T, axes, strict=True):
            views[name] = extent.round().clip(1)
            overhang = (views[name] - summary[end] + summary[start]).clip(0)
            bounds = summary[start] - overhang, summary[end] + overhang
            near_vessel = sample_patch_offset(center, views[name], *bounds, rng.integers(2**16, size=count))
            views[start] = np.where(anywhere, rng.integers(atlas.width, size=count) - views[name] // 2, near_vessel)
        return views

    def _render_views(self, views: np.ndarray, curves: np.ndarray, transposed: np.ndarray) -> list[np.ndarray]:
        """Render the patches, their masks and, if enabled, their contexts."""
        masks, windows = views.copy(), views.copy()
        masks["labels"], masks["blur"] = True, 1
        for start, extent in ("left", "width"), ("top", "height"):
            windows[start] -= views[extent] // 2
            windows[extent] *= 2
        view_sets = [views, masks, windows] if self.context else [views, masks]
        rendered = [render_views(self.atlas, view_set, self.view_size, curves) for view_set in view_sets]
        for batch in rendered:
            for i in np.flatnonzero(transposed):
                batch[i] = cv2.transpose(batch[i])
        return rendered


def render_paired_views(
    atlas: Atlas, count: int, seed: int, subsets: Sequence[int], view_size: int = 256
) -> np.ndarray:
    """Render `count` patches that are vascular for both artery and vein, in each of `subsets`.

    Returns uint8 [len(subsets), count, view_size, view_size, 3]. Raises HrvrlError if there is no such patch.
    """
    rows = draw_index(atlas, [seed, _PAIRS, 0]).vascular
    # A patch's rows are adjacent and in order of subset, so this finds those that are vascular in both.
    both = rows[:-1][(rows["subset"][:-1] == ARTERY) & (rows["subset"][1:] == VEIN)]
    if not len(both):
        raise HrvrlError("no patch shows enough of both an artery and a vein; check the masks")
    order = np.random.default_rng([seed, _PAIRS, 1]).permutation(len(both))
    views = np.tile(make_whole_views(both[np.resize(order, count)]), (len(subsets), 1))
    views["subset"] = np.reshape(subsets, (-1, 1))
    return render_views(atlas, views, view_size)
