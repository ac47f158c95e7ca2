"""The instance index: the photograph, position, side and region subset of each instance. It holds no pixels.

For each photograph and each side P that fits, repeat ATTEMPTS times: centre a 2P window on a random skeleton point,
clip it to the photograph, and draw a P x P patch uniformly inside. Accept the patch unless it overlaps an accepted one
by half its area or more. Each subset with enough vessel pixels is a vascular instance. The background subset is a
non-vascular instance, and so is the whole patch if it has no vessel pixel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.regions import ARTERY, BACKGROUND, VEIN, WHOLE
from hrvrl_fast.runtime.jit import jit_kernel, jit_parallel_kernel
from hrvrl_fast.runtime.llvm import intrinsic
from hrvrl_fast.sampling.atlas import STRIP, Atlas

SIDES = (96, 128, 256, 384, 512)
ATTEMPTS = 300
# A vascular instance has 150 vessel pixels below a side of 256, and otherwise its photograph's density times 256 x 256.
MIN_VESSEL_PIXELS, DENSITY_SIDE = 150, 256

INSTANCE = np.dtype([("photo", "i4"), ("left", "i2"), ("top", "i2"), ("side", "i2"), ("subset", "i2")])
_NO_VESSEL = 1  # a patch's subset mask is this bit, or has the bit 1 << subset for each vascular subset


@dataclass(frozen=True, eq=False)
class Index:
    """Rows of `INSTANCE`, sorted by photograph and then by side."""

    vascular: np.ndarray
    non_vascular: np.ndarray

    def count_by(self, field: str, values: Sequence[int]) -> list[dict[str, int]]:
        """Count the `patches`, and the `vascular` and `non_vascular` instances, whose `field` has each of `values`."""
        patches = self.non_vascular[self.non_vascular["subset"] == BACKGROUND]  # exactly one row for each patch
        kinds = {"patches": patches, "vascular": self.vascular, "non_vascular": self.non_vascular}
        counts = {kind: np.bincount(rows[field], minlength=max(values) + 1) for kind, rows in kinds.items()}
        return [{kind: int(counts[kind][value]) for kind in kinds} for value in values]


def draw_index(atlas: Atlas, seed: int | Sequence[int]) -> Index:
    """Sample every photograph of `atlas`. Raises HrvrlError if there is no vascular instance.

    All random numbers are drawn first, so the result is independent of the thread count.
    """
    draws = np.random.PCG64(seed).random_raw((len(atlas), len(SIDES), ATTEMPTS))
    patches = np.empty((len(atlas), len(SIDES), 3, ATTEMPTS), np.int16)  # left, top, subset mask
    accepted = np.empty(patches.shape[:2], np.int64)
    _sample_patches((atlas.vessels, atlas.skeleton, atlas.first_point, atlas.summary), draws, patches, accepted)
    vascular, non_vascular = np.empty(6 * accepted.sum(), INSTANCE), np.empty(2 * accepted.sum(), INSTANCE)
    counts = _list_instances(patches, accepted, vascular, non_vascular)
    if not counts[0]:
        raise HrvrlError(
            f"no patch shows enough vessel at a fundus width of {atlas.width}; check the masks, or use a larger width"
        )
    return Index(vascular[: counts[0]], non_vascular[: counts[1]])


@register_jitable
def sample_patch_offset(center: Any, side: Any, low: Any, high: Any, draw: Any) -> Any:
    """Return a patch's offset on one axis, in the window around `center` clipped to low..high. `draw` has 16 bits."""
    first, last = np.maximum(center - side, low), np.minimum(center, high - side)
    return first + (draw * (last - first + 1) >> 16)


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@register_jitable
def _compute_density(vessels: np.ndarray, photo: Any) -> float:
    """Return the fraction of vessel pixels. Recounting it sequentially also prefetches the planes into the cache."""
    count = 0
    for strip in range(len(vessels)):
        for y in range(vessels.shape[2]):
            count += _count_bits(vessels[strip, 0, y] | vessels[strip, 1, y])
    return count / ((photo.right - photo.left) * (photo.bottom - photo.top))


@register_jitable
def _get_subset_mask(vessels: np.ndarray, left: int, top: int, side: int, min_pixels: float) -> int:
    """Count a patch's vessel pixels, 64 in a word. A strip's rows are contiguous, so the inner loop vectorises."""
    artery = vein = vessel = 0
    ones = ~np.uint64(0)
    for strip in range(left // STRIP, (left + side - 1) // STRIP + 1):
        before, after = max(left - strip * STRIP, 0), max((strip + 1) * STRIP - left - side, 0)
        columns = (ones << np.uint64(before)) & (ones >> np.uint64(after))
        for row in range(side):
            y = np.uint64(top + row)  # an unsigned index avoids the wraparound check for negative indices
            a, v = vessels[strip, 0, y] & columns, vessels[strip, 1, y] & columns
            artery += _count_bits(a)
            vein += _count_bits(v)
            vessel += _count_bits(a | v)
        if artery >= min_pixels and vein >= min_pixels:
            break
    with_background = 1 | 1 << BACKGROUND
    return (
        (artery >= min_pixels) * (with_background << ARTERY)
        | (vein >= min_pixels) * (with_background << VEIN)
        | (vessel >= min_pixels) * (with_background << (ARTERY | VEIN))
        | (vessel == 0) * _NO_VESSEL
    )


@register_jitable
def _sample_side(
    vessels: np.ndarray, points: np.ndarray, photo: Any, side: int, min_pixels: float, draws: Any, patches: np.ndarray
) -> int:
    """Write the accepted patches to the start of `patches` [3, ATTEMPTS], and return their count."""
    min_x, min_y, max_x, max_y = photo.left, photo.top, photo.right, photo.bottom
    if side > max_x - min_x or side > max_y - min_y:
        return 0
    # A draw has 16 bits for x, 16 for y and 32 for the point. In separate loops, the gathers overlap in the pipeline
    # and the offset arithmetic vectorises.
    for attempt in range(ATTEMPTS):
        point = (draws[attempt] >> np.uint64(32)) * np.uint64(photo.points) >> np.uint64(32)
        patches[0, attempt], patches[1, attempt] = points[point, 0], points[point, 1]
    for attempt in range(ATTEMPTS):
        draw = np.int64(draws[attempt])
        patches[0, attempt] = sample_patch_offset(patches[0, attempt], side, min_x, max_x, draw & 0xFFFF)
        patches[1, attempt] = sample_patch_offset(patches[1, attempt], side, min_y, max_y, draw >> 16 & 0xFFFF)
    accepted, rejected = 0, np.zeros(ATTEMPTS, np.int32)
    for attempt in range(ATTEMPTS):
        if rejected[attempt]:
            continue
        left, top = patches[0, attempt], patches[1, attempt]
        for other in range(ATTEMPTS):  # reject those that overlap it; the casts keep vector lanes at 32 bits
            overlap_x = max(np.int32(side - abs(np.int32(patches[0, other] - left))), np.int32(0))
            overlap_y = np.int32(side - abs(np.int32(patches[1, other] - top)))
            rejected[other] |= np.int32(overlap_x * overlap_y) >= np.int32(side * side // 2)
        patches[0, accepted], patches[1, accepted] = left, top
        patches[2, accepted] = _get_subset_mask(vessels, left, top, side, min_pixels)
        accepted += 1
    return accepted


@jit_parallel_kernel
def _sample_patches(atlas: tuple[np.ndarray, ...], draws: np.ndarray, patches: np.ndarray, counts: np.ndarray) -> None:
    vessels, skeleton, first_point, summary = atlas
    for n in numba.prange(len(summary)):
        points, density = skeleton[first_point[n] :], _compute_density(vessels[n], summary[n])
        for s in range(len(SIDES)):
            minimum = MIN_VESSEL_PIXELS if SIDES[s] < DENSITY_SIDE else density * DENSITY_SIDE**2
            counts[n, s] = _sample_side(vessels[n], points, summary[n], SIDES[s], minimum, draws[n, s], patches[n, s])


@register_jitable
def _set_instance(row: Any, photo: int, left: int, top: int, side: int, subset: int) -> None:
    row.photo, row.left, row.top, row.side, row.subset = photo, left, top, side, subset


@jit_kernel
def _list_instances(
    patches: np.ndarray, accepted: np.ndarray, vascular: np.ndarray, non_vascular: np.ndarray
) -> tuple[int, int]:
    """Write a row for each instance of each patch, and return the row counts of both arrays."""
    vascular_count = other_count = 0
    for n in range(len(accepted)):
        for s in range(len(SIDES)):
            for patch in range(accepted[n, s]):
                left, top, subset_mask = patches[n, s, 0, patch], patches[n, s, 1, patch], patches[n, s, 2, patch]
                for subset in range(1, WHOLE + 1):
                    if subset_mask >> subset & 1:
                        _set_instance(vascular[vascular_count], n, left, top, SIDES[s], subset)
                        vascular_count += 1
                    elif subset == BACKGROUND or (subset == WHOLE and subset_mask == _NO_VESSEL):
                        _set_instance(non_vascular[other_count], n, left, top, SIDES[s], subset)
                        other_count += 1
    return vascular_count, other_count
