"""Drawing the fundus's opacity, and multiplying by it only where it is neither 0 nor 255."""

import numpy as np

from hrvrl_fast.data.opacity import Axis, clip_to_int16, compute_exact_limits, compute_limits
from hrvrl_fast.runtime.jit import jit_kernel, register_callees

register_callees(compute_exact_limits, compute_limits, clip_to_int16)


@jit_kernel
def draw_opacity(size: int, step: float, width: float, x_axis: Axis, y_axis: Axis) -> np.ndarray:
    out, box_x, rim_x = np.empty((size, size), np.uint8), np.empty(size, np.int16), np.empty(size, np.int16)
    for x in range(size):
        box_x[x], rim_x[x] = compute_limits(x_axis, y_axis, x, step, width)
    for y in range(size):
        box_y, rim_y = compute_limits(y_axis, x_axis, y, step, width)
        for x in range(size):
            out[y, x] = min(box_x[x], box_y, max(np.int16(rim_x[x] + rim_y), np.int16(0)))
    return out


@jit_kernel
def apply_opacity(pixels: np.ndarray, opacity: np.ndarray) -> None:
    for y in range(len(pixels)):
        row, levels = pixels[y].ravel(), opacity[y]
        start, stop = 0, len(levels)
        while start < stop and levels[start] == 0:
            start += 1
        while stop > start and levels[stop - 1] == 0:
            stop -= 1
        row[: 3 * start] = row[3 * stop :] = 0
        for x, step in (start, 1), (stop - 1, -1):
            while start <= x < stop and levels[x] < 255:
                for index in range(3 * x, 3 * x + 3):
                    row[index] = (row[index] * np.int64(levels[x]) + 127) // 255
                x += step
            start = x if step == 1 else start
