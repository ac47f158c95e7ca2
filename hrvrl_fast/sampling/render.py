"""Rendering views: crop, colour, region subset, antialiased resize and flips, in one pass into the batch.

The resize is Pillow's bilinear: a triangle filter that widens for downscaling, applied horizontally, then vertically,
with integer weights that sum to 256. In the horizontal pass, a pixel is three 16-bit lanes of one word, so one
multiplication weights all its channels. In the vertical pass, rows are contiguous bytes, which vectorise. Casts to
narrow types keep Numba from widening the lanes to 64 bits, and unsigned indices avoid the wraparound check.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from hrvrl_fast.regions import ARTERY, UNKNOWN, VEIN, WHOLE
from hrvrl_fast.runtime.jit import jit_parallel_kernel
from hrvrl_fast.sampling.atlas import LABEL_SHIFT, REGION_SHIFT, Atlas

VIEW = np.dtype(
    [
        ("photo", "i8"),
        ("left", "i8"),  # the crop; pixels outside the atlas are black
        ("top", "i8"),
        ("width", "i8"),
        ("height", "i8"),
        ("subset", "i8"),
        ("curves", "i8"),  # a row of the tone curves, or -1 for none
        ("saturation", "f8"),  # 0 is grey, 1 is the identity
        ("blur", "f8"),  # widens the filter; 1 is the identity
        ("flip_x", "?"),
        ("flip_y", "?"),
        ("labels", "?"),  # draw the subset's artery, vein and vessel masks as red, green and blue
    ],
    align=True,
)
_NO_CURVES = np.empty((0, 3, 256), np.uint8)


def make_views(count: int, **fields: Any) -> np.ndarray:
    """Return `count` rows of `VIEW` with the given `fields`. The others default to no augmentation."""
    views = np.zeros(count, VIEW)
    for name, value in ({"subset": WHOLE, "curves": -1, "saturation": 1, "blur": 1} | fields).items():
        views[name] = value
    return views


def render_views(
    atlas: Atlas, views: np.ndarray, size: int, curves: np.ndarray = _NO_CURVES, out: np.ndarray | None = None
) -> np.ndarray:
    """Render `views` of any shape to uint8 [*views.shape, size, size, 3].

    `curves` are look-up tables, uint8 [rows, 3, 256]. Raises ValueError if `out` is not contiguous with that shape.
    """
    shape = (*views.shape, size, size, 3)
    if out is None:
        out = np.empty(shape, np.uint8)
    elif out.shape != shape or out.dtype != np.uint8 or not out.flags.c_contiguous:
        raise ValueError(f"out must be a contiguous uint8 array of shape {shape}")
    _render_kernel(atlas.pixels, views.ravel(), curves, out.reshape(-1, size, 3 * size))
    return out


@register_jitable
def _compute_filter(length: int, size: int, blur: float, flip: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's first input index [size] and its weights [taps, size]. The tap count is even."""
    scale = length / size
    radius = max(scale, 1.0) * blur
    taps = 2 * math.ceil(radius)
    starts, weights = np.empty(size, np.uint32), np.empty((taps, size), np.uint16)
    for i in range(size):
        center = ((size - 1 - i if flip else i) + 0.5) * scale - 0.5
        first = max(math.floor(center - radius) + 1, 0)
        total = 0.0
        for tap in range(min(taps, length - first)):
            total += max(radius - abs(first + tap - center), 0.0)
        starts[i] = first
        cumulative, previous = 0.0, 0
        for tap in range(taps):  # rounding the running sum makes the weights add up to exactly 256
            cumulative += max(radius - abs(first + tap - center), 0.0)
            rounded = min(int(256 * cumulative / total + 0.5), 256)
            weights[tap, i] = rounded - previous
            previous = rounded
    return starts, weights


@register_jitable
def _pack_lanes(red: Any, green: Any, blue: Any) -> np.uint64:
    return np.uint64(red | green << 16 | blue << 32)


@register_jitable
def _read_labels(source: np.ndarray, subset: int, line: np.ndarray) -> None:
    visible = subset & (ARTERY | VEIN) | UNKNOWN
    for x in range(len(source)):
        label = source[x] >> LABEL_SHIFT & visible
        line[x] = _pack_lanes(255 * (label & ARTERY != 0), 255 * (label & VEIN != 0), 255 * (label != 0))


@register_jitable
def _read_pixels(source: np.ndarray, view: Any, curves: np.ndarray, line: np.ndarray) -> None:
    """The subset mask is applied after the tone curves, so that masked pixels are black for any curve."""
    visible, row, saturation = view.subset << REGION_SHIFT, np.int64(view.curves), int(256 * view.saturation)
    if row < 0:
        for x in range(len(source)):
            pixel = source[x] if source[x] & visible else np.uint32(0)
            line[x] = _pack_lanes(pixel & 255, pixel >> 8 & 255, pixel >> 16 & 255)
    else:
        for x in range(len(source)):
            pixel = source[x]
            red, green = curves[row, 0, pixel & 255], curves[row, 1, pixel >> 8 & 255]
            line[x] = _pack_lanes(red, green, curves[row, 2, pixel >> 16 & 255]) * np.uint64(pixel & visible != 0)
    if saturation != 256:
        for x in range(len(source)):
            word = np.int64(line[x])
            r, g, b = word & 255, word >> 16 & 255, word >> 32 & 255
            gray = (256 - saturation) * ((77 * r + 150 * g + 29 * b + 128) >> 8) + 128  # ITU-R 601 luma
            r, g, b = (gray + saturation * r) >> 8, (gray + saturation * g) >> 8, (gray + saturation * b) >> 8
            line[x] = _pack_lanes(min(max(r, 0), 255), min(max(g, 0), 255), min(max(b, 0), 255))


@register_jitable
def _resize_horizontal(
    line: np.ndarray, starts: np.ndarray, weights: np.ndarray, sums: np.ndarray, out: np.ndarray
) -> None:
    for x in range(len(starts)):  # upscaling has only this pair of taps
        index = np.uint64(starts[x])
        sums[x] = line[index] * weights[0, x] + line[index + np.uint64(1)] * weights[1, x]
    for pair in range(1, len(weights) // 2):
        for x in range(len(starts)):
            index = np.uint64(starts[x] + 2 * pair)
            sums[x] += line[index] * weights[2 * pair, x] + line[index + np.uint64(1)] * weights[2 * pair + 1, x]
    for x in range(len(starts)):
        word = np.int64(sums[x]) + 0x80_0080_0080  # adds 0.5 to each lane for rounding
        out[3 * x], out[3 * x + 1], out[3 * x + 2] = word >> 8, word >> 24, word >> 40


@register_jitable
def _resize_vertical(rows: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    sums = np.empty(out.shape[1], np.uint16)
    for y in range(len(out)):
        for pair in range(len(weights) // 2):
            index, upper, lower = starts[y] + 2 * pair, weights[2 * pair, y], weights[2 * pair + 1, y]
            for x in range(len(sums)):  # LLVM hoists both conditions out of this loop
                partial = sums[x] if pair else np.uint16(128)
                total = np.uint16(partial + rows[index, x] * upper + rows[index + 1, x] * lower)
                if 2 * pair + 2 < len(weights):
                    sums[x] = total
                else:
                    out[y, x] = total >> 8


@register_jitable
def _render_view(pixels: np.ndarray, view: Any, curves: np.ndarray, out: np.ndarray) -> None:
    size = len(out)
    columns, column_weights = _compute_filter(view.width, size, view.blur, view.flip_x)
    rows, row_weights = _compute_filter(view.height, size, view.blur, view.flip_y)
    # The padding at the ends of these buffers is multiplied only by zero weights.
    line, sums = np.zeros(view.width + len(column_weights), np.uint64), np.empty(size, np.uint64)
    intermediate = np.empty((view.height + len(row_weights), 3 * size), np.uint8)
    left = max(view.left, 0)
    for y in range(view.height):
        if not 0 <= view.top + y < len(pixels):
            for x in range(3 * size):
                intermediate[y, x] = 0
            continue
        source = pixels[view.top + y][left : max(view.left + view.width, 0)]
        if view.labels:
            _read_labels(source, view.subset, line[left - view.left :])
        else:
            _read_pixels(source, view, curves, line[left - view.left :])
        _resize_horizontal(line, columns, column_weights, sums, intermediate[y])
    _resize_vertical(intermediate, rows, row_weights, out)


@jit_parallel_kernel
def _render_kernel(pixels: np.ndarray, views: np.ndarray, curves: np.ndarray, out: np.ndarray) -> None:
    for i in numba.prange(len(views)):
        _render_view(pixels[views[i].photo], views[i], curves, out[i])
