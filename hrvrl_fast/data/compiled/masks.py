"""Upsampling a segmenter's probabilities to labels, and painting labels as PNG scanlines."""

import math

import numpy as np

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN
from hrvrl_fast.runtime.jit import jit_kernel

THRESHOLD = np.float32(127.5)  # a probability of 0.5, in uint8 levels


@jit_kernel
def upsample_labels(
    artery: np.ndarray, vein: np.ndarray, left: float, top: float, step: float, out: np.ndarray
) -> None:
    """Upsample the uint8 [size, size] planes bilinearly by `step`, and write their labels into the zeroed `out`.

    The planes' corner lies at (`left`, `top`) of `out`. The result differs from the reference's only where a
    probability is within rounding error of 0.5.

    A cell lies between the centres of four source pixels; a cell with no vessel at any corner is skipped. Each band (a
    row of cells) lists its remaining output columns once, with their levels at the band's upper and lower edges. The
    band's output rows then interpolate between those.
    """
    size, (height, width) = len(artery), out.shape
    columns, rows = _compute_cell_starts(left, step, size, width), _compute_cell_starts(top, step, size, height)
    has_vessel, scale = np.empty(size, np.uint8), np.float32(1 / step)
    indices, edges, labels = np.empty(width, np.uint32), np.empty((4, width), np.float32), np.empty(width, np.uint8)
    for band in range(size + 1):
        if rows[band] == rows[band + 1]:
            continue
        upper, lower, count = max(band - 1, 0), min(band, size - 1), np.uint64(0)
        a, b, c, d = artery[upper], artery[lower], vein[upper], vein[lower]
        for x in range(size):
            has_vessel[x] = (a[x] | b[x] | c[x] | d[x]) >> 7
        for cell in range(size + 1):
            x0, x1 = np.uint64(max(cell - 1, 0)), np.uint64(min(cell, size - 1))
            if not has_vessel[x0] | has_vessel[x1]:
                continue
            for x in range(columns[cell], columns[cell + 1]):
                weight_x = np.float32(x + 0.5 - left - (cell - 0.5) * step) * scale
                edges[0, count], edges[1, count] = _lerp(a[x0], a[x1], weight_x), _lerp(b[x0], b[x1], weight_x)
                edges[2, count], edges[3, count] = _lerp(c[x0], c[x1], weight_x), _lerp(d[x0], d[x1], weight_x)
                indices[count] = x
                count += np.uint64(1)
        weight_y = np.float32(rows[band] + 0.5 - top - (band - 0.5) * step) * scale
        for y in range(rows[band], rows[band + 1]):
            for index in range(count):
                is_artery = _lerp(edges[0, index], edges[1, index], weight_y) >= THRESHOLD
                is_vein = _lerp(edges[2, index], edges[3, index], weight_y) >= THRESHOLD
                labels[index] = ARTERY * is_artery + VEIN * is_vein
            for index in range(count):  # a separate scatter, so that the loop above vectorises
                out[y, indices[index]] = labels[index]
            weight_y += scale


@jit_kernel
def _compute_cell_starts(start: float, step: float, size: int, length: int) -> np.ndarray:
    """Return each cell's first output pixel, then the end of the last cell. The outermost cells are half as wide."""
    starts = np.empty(size + 2, np.uint64)
    for cell in range(size + 2):
        starts[cell] = min(max(math.ceil(start + min(max(cell - 0.5, 0), size) * step - 0.5), 0), length)
    return starts


@jit_kernel
def _lerp(start: float, end: float, weight: np.float32) -> np.float32:
    return np.float32(start) + (np.float32(end) - np.float32(start)) * weight


@jit_kernel
def paint_scanlines(labels: np.ndarray) -> np.ndarray:
    """Paint `labels` [H, W] as uint8 [H, 1 + 3 W]: each row is the PNG filter type 0, then RGB pixels."""
    scanlines = np.empty((len(labels), 1 + 3 * labels.shape[1]), np.uint8)
    for y in range(len(labels)):
        scanlines[y, 0], row, colors = 0, labels[y], scanlines[y, 1:]
        for x in range(len(row)):
            is_unknown = row[x] == UNKNOWN
            colors[3 * x] = 255 * (is_unknown | (row[x] == ARTERY))
            colors[3 * x + 1] = 255 * (is_unknown | (row[x] == ARTERY | VEIN))
            colors[3 * x + 2] = 255 * (is_unknown | (row[x] == VEIN))
    return scanlines
