"""Antialiased resampling of masks and maps, at any offset and scale, without overshoot.

Coordinates are continuous: pixel i spans i to i + 1. Downsampling takes block means while the scale allows, then one
low-pass filter, then bilinear samples. OpenCV vectorises each step, and releases the GIL.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

MIN_OVERSAMPLING = 1.125  # block means alias, so the reduction stops at this multiple of the final size
BILINEAR = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP  # the matrix maps the output to the input


def average_blocks(pixels: np.ndarray, block: int) -> np.ndarray:
    """Return the means of `block` x `block` pixels. An incomplete last block replicates the edge, as JPEG does."""
    height, width = pixels.shape[:2]
    if height % block or width % block:
        pixels = cv2.copyMakeBorder(pixels, 0, -height % block, 0, -width % block, cv2.BORDER_REPLICATE)
    size = (pixels.shape[1] // block, pixels.shape[0] // block)
    if block == 2 and pixels.ndim == 3:
        # `resize` rounds these means upwards, and that bias of 1/8 of a level changes a classifier's output.
        return cv2.warpAffine(pixels, np.array([[2, 0, 0.5], [0, 2, 0.5]]), size, flags=BILINEAR)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


BlockAverager = Callable[[np.ndarray, int], np.ndarray]


@dataclass(frozen=True)
class Raster:
    """Pixels that each cover `factor` x `factor` full-size pixels, the first with its corner at (`left`, `top`)."""

    pixels: np.ndarray
    factor: int = 1
    left: int = 0
    top: int = 0

    def reduce_by(self, factor: int, average: BlockAverager = average_blocks) -> "Raster":
        """Return the block means at `factor`, a power of two, computed by `average`."""
        if factor <= self.factor:
            return self
        return Raster(average(self.pixels, factor // self.factor), factor, self.left, self.top)


def get_reduction_factor(step: float, oversampling: float = MIN_OVERSAMPLING) -> int:
    """Return the largest power of two that leaves `oversampling` pixels between samples `step` pixels apart."""
    return 1 << max(int(step / oversampling).bit_length() - 1, 0)


def resample_image(image: np.ndarray, origin: tuple[float, float], step: float, shape: tuple[int, int]) -> np.ndarray:
    """Sample `image` on a grid of `shape` with cells `step` pixels wide, from `origin` (x, y). It is zero outside."""
    if image.dtype == bool:
        return resample_image(image * np.uint8(255), origin, step, shape) > 127
    rows = get_covered_slice(origin[1], step, shape[0], image.shape[0])
    columns = get_covered_slice(origin[0], step, shape[1], image.shape[1])
    raster = Raster(np.ascontiguousarray(image)).reduce_by(get_reduction_factor(step))
    pixels, step = raster.pixels, step / raster.factor
    source_rows, y = _get_source_window(origin[1] / raster.factor, step, rows)
    source_columns, x = _get_source_window(origin[0] / raster.factor, step, columns)
    result = np.zeros((*shape, *pixels.shape[2:]), pixels.dtype)
    target, source = result[rows, columns], pixels[source_rows, source_columns]
    if not target.size:
        return result
    if step > 1:  # a box filter as wide as a cell, which is under 3 pixels
        taps = np.array([(step - 1) / 2, 1, (step - 1) / 2], np.float32) / np.float32(step)
        source = cv2.sepFilter2D(source, -1, taps, taps, borderType=cv2.BORDER_REPLICATE)
    matrix = np.array([[step, 0, x], [0, step, y]])
    cv2.warpAffine(source, matrix, target.shape[1::-1], target, BILINEAR, cv2.BORDER_REPLICATE)
    return result


def get_covered_slice(start: float, step: float, cell_count: int, length: int) -> slice:
    """Of `cell_count` cells that lie `step` apart from `start`, return those centred between 0 and `length`."""
    return slice(*(min(max(math.ceil((edge - start) / step - 0.5), 0), cell_count) for edge in (0, length)))


def _get_source_window(start: float, step: float, cells: slice) -> tuple[slice, float]:
    """Return the source pixels within the filter radius of `cells`, and the first cell's position among them."""
    position, radius = start + (cells.start + 0.5) * step - 0.5, 3 * step + 4
    first = max(int(position - radius), 0)
    return slice(first, int(position + (cells.stop - cells.start) * step + radius)), position - first
