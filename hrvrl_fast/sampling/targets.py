"""The segmenter's targets, from rendered masks: labels, and each mask's distance transform at half resolution."""

import math

import numba
import numpy as np
from numba.extending import register_jitable

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from hrvrl_fast.runtime.jit import jit_parallel_kernel


def make_targets(coverage: np.ndarray, with_distance: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Convert mask `coverage`, uint8 [b, S, S, 3], to labels [b, S, S] and distances [b, 3, S / 2, S / 2].

    The planes are artery, vein and vessel. A pixel is in a mask if it is at least half covered. Its distance is
    Euclidean, to the nearest pixel outside that mask. Distances are max-pooled 2 x 2, which preserves thin vessels, and
    each plane is scaled to a maximum of 1. Without `with_distance`, the distances have no plane.
    """
    count, size = coverage.shape[:2]
    labels = np.empty((count, size, size), np.uint8)
    distance = np.zeros((count, 3 if with_distance else 0, size // 2, size // 2), np.float32)
    _targets_kernel(coverage.reshape(count, size, 3 * size), labels, distance)
    return labels, distance


@register_jitable
def _threshold_coverage(coverage: np.ndarray, labels: np.ndarray) -> None:
    for y in range(len(labels)):
        for x in range(len(labels)):
            typed = ARTERY * (coverage[y, 3 * x] > 127) | VEIN * (coverage[y, 3 * x + 1] > 127)
            labels[y, x] = typed | UNKNOWN * ((typed == 0) & (coverage[y, 3 * x + 2] > 127))


@register_jitable
def _compute_distances(labels: np.ndarray, bits: int, out: np.ndarray) -> None:
    """An exact transform. It is faster than a general one because the search along a row ends early in thin vessels."""
    size = len(labels)
    vertical = np.empty((size + 2, size), np.int16)  # row y + 1: the vertical distance to a pixel outside the mask
    for x in range(size):
        vertical[0, x] = vertical[size + 1, x] = size
    for y in range(size):
        for x in range(size):
            vertical[y + 1, x] = np.int16(vertical[y, x] + 1) * (labels[y, x] & bits != 0)
    max_square = 1
    for y in range(size - 1, -1, -1):
        row = vertical[y + 1]
        for x in range(size):
            row[x] = min(row[x], np.int16(vertical[y + 2, x] + 1))
        for x in range(size):
            if row[x]:
                square, step = row[x] ** 2, 1
                while step * step < square:
                    nearest = min(row[max(x - step, 0)], row[min(x + step, size - 1)])
                    square = min(square, step * step + nearest**2)
                    step += 1
                out[y >> 1, x >> 1] = max(out[y >> 1, x >> 1], np.float32(square))
                max_square = max(max_square, square)
    for y in range(len(out)):
        for x in range(len(out)):
            out[y, x] = math.sqrt(out[y, x] / np.float32(max_square))


@jit_parallel_kernel
def _targets_kernel(coverage: np.ndarray, labels: np.ndarray, distance: np.ndarray) -> None:
    for i in numba.prange(len(labels)):
        _threshold_coverage(coverage[i], labels[i])
        for plane in range(distance.shape[1]):
            _compute_distances(labels[i], (ARTERY, VEIN, ARTERY | VEIN | UNKNOWN)[plane], distance[i, plane])
