"""The fundus fades to black at its edge. With a hard edge, any jitter of the rim fit would change the probabilities."""

from typing import Any, NamedTuple

import cv2
import numpy as np

# Fractions of the fundus's width: the margin that is dropped because the surround blends into it, and the faded margin.
TRIM_FRACTION, FADE_FRACTION = 0.002, 0.008
MAX_RIM_TERM = 16000  # so that the sum of two terms fits int16


class Axis(NamedTuple):
    """Coordinates along the x or the y axis of a photograph."""

    origin: float  # of the square
    start: float  # of the fundus's bounding box
    stop: float
    center: float
    radius: float  # 0 if no rim is visible


def compute_exact_limits(axis: Axis, other: Axis, index: Any, step: Any, width: Any) -> tuple[Any, Any]:
    """Return the box's opacity limit at `index` (a column or row), and its term of the rim's, before rounding.

    Near the rim, the distance from it is r (1 - (x / rx)^2 - (y / ry)^2) / 2: a column's term plus a row's term.
    Every number may be a scalar, an array or a tensor.
    """
    trim, gradient, position = TRIM_FRACTION * width, 255 / (FADE_FRACTION * width), axis.origin + (index + 0.5) * step
    box = gradient * ((axis.stop - axis.start) / 2 - trim - abs(position - (axis.start + axis.stop) / 2))
    offset, radius = (position - axis.center) / (axis.radius - trim), (axis.radius + other.radius) / 2 - trim
    return box, (axis.radius != 0) * gradient * radius / 2 * (0.5 - offset * offset) + (axis.radius == 0) * 255


def compute_limits(axis: Axis, other: Axis, index: Any, step: float, width: float) -> tuple[Any, Any]:
    """Return the results of `compute_exact_limits` as int16."""
    box, rim = compute_exact_limits(axis, other, index, step, width)
    return clip_to_int16(box, 0, 255), clip_to_int16(rim, -MAX_RIM_TERM, MAX_RIM_TERM)


def clip_to_int16(value: Any, minimum: int, maximum: int) -> Any:
    return np.int16(np.rint(np.minimum(np.maximum(value, minimum), maximum)))


def draw_opacity(size: int, step: float, width: float, x_axis: Axis, y_axis: Axis) -> np.ndarray:
    """Return the opacity, uint8 [size, size], of a fundus `width` pixels wide, sampled every `step` pixels."""
    box_x, rim_x = compute_limits(x_axis, y_axis, np.arange(size), step, width)
    box_y, rim_y = compute_limits(y_axis, x_axis, np.arange(size)[:, None], step, width)
    return cv2.min(np.minimum(box_x, box_y), np.maximum(rim_x + rim_y, 0)).astype(np.uint8)


def apply_opacity(pixels: np.ndarray, opacity: np.ndarray) -> None:
    """Multiply RGB uint8 `pixels` in place by `opacity` / 255. Each row of `opacity` must rise and then fall."""
    cv2.multiply(pixels, cv2.cvtColor(opacity, cv2.COLOR_GRAY2RGB), pixels, scale=1 / 255)
