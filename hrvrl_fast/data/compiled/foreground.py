"""`foreground.mark_foreground` as one kernel, which releases the GIL once instead of for each array operation."""

import numpy as np

from hrvrl_fast.data.foreground import MAX_UNIFORM_RANGE, MIN_CONTRAST
from hrvrl_fast.runtime.jit import jit_kernel

RED_WEIGHT, GREEN_WEIGHT, BLUE_WEIGHT, WEIGHT_BITS = 9798, 19235, 3735, 15  # OpenCV's conversion to grey


@jit_kernel
def _compute_mean_above(values: np.ndarray, bound: int) -> float:
    total = count = 0
    for index in range(len(values)):
        is_above = int(values[index] > bound)
        total, count = total + is_above * values[index], count + is_above
    return total * (1 / count) if count else 0.0  # OpenCV multiplies by the reciprocal


@jit_kernel
def _is_uniform(line: np.ndarray) -> bool:
    """Return whether the grey levels of the RGB pixels `line` [n, 3] span at most MAX_UNIFORM_RANGE."""
    low, high = 255, 0
    for index in range(len(line)):
        total = RED_WEIGHT * line[index, 0] + GREEN_WEIGHT * line[index, 1] + BLUE_WEIGHT * line[index, 2]
        gray = (total + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS
        low, high = min(low, gray), max(high, gray)
        if high - low > MAX_UNIFORM_RANGE:
            return False
    return True


@jit_kernel
def _erode_mask(mask: np.ndarray) -> np.ndarray:
    """Return the minimum of each 3 x 3 neighbourhood, within the bounds of `mask`."""
    height, width = mask.shape
    out, minima = np.empty_like(mask), np.ones(width + 2, np.uint8)
    for y in range(height):
        above, row, below = mask[max(y - 1, 0)], mask[y], mask[min(y + 1, height - 1)]
        for x in range(width):
            minima[x + 1] = above[x] & row[x] & below[x]
        for x in range(width):
            out[y, x] = minima[x] & minima[x + 1] & minima[x + 2]
    return out


@jit_kernel
def mark_foreground(thumbnail: np.ndarray, contrast: np.ndarray, threshold: float) -> None:
    (height, width), values = contrast.shape, contrast.ravel()
    fundus_contrast = _compute_mean_above(values, int(_compute_mean_above(values, -1)))
    bound, mask = int(max(threshold * fundus_contrast, MIN_CONTRAST)), np.empty_like(contrast)
    columns = np.empty(width, np.uint8)
    for x in range(width):
        columns[x] = not _is_uniform(thumbnail[:, x])
    for y in range(height):
        row = np.uint8(not _is_uniform(thumbnail[y]))
        for x in range(width):
            mask[y, x] = row & columns[x] & np.uint8(contrast[y, x] > bound)
    one = np.uint8(1)
    np.bitwise_xor(_erode_mask(_erode_mask(mask) ^ one), one, contrast)  # a dilation is the erosion of the complement
