"""Colour statistics of a 32 x 32 sample of the fundus. `compiled.colors` compiles this module unchanged."""

from typing import NamedTuple

import numpy as np

MIN_BRIGHTNESS = 24  # the level, of 255, from which a pixel is lit
MAX_GREY_CHROMA = 3  # the difference between a grey pixel's channels, which compression can make non-zero
SAMPLE_SIZE = 32
SAMPLE_RADIUS = 0.9  # of the rim's, so that the sample excludes the surround

_POSITIONS = (np.arange(SAMPLE_SIZE) + 0.5) / SAMPLE_SIZE


class Colors(NamedTuple):
    pixel_count: int
    lit_count: int
    chromatic_count: int  # of the lit pixels
    red: float  # the mean level
    green: float
    blue: float
    max_deviation: float  # the largest standard deviation of a channel


def summarize_colors(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> Colors:
    """Return the statistics of the uint8 levels `red`, `green` and `blue`, each [N]."""
    if not len(red):
        return Colors(0, 0, 0, 0.0, 0.0, 0.0, 0.0)
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    is_lit = brightest >= MIN_BRIGHTNESS
    chromatic_count = (is_lit & (brightest - darkest > MAX_GREY_CHROMA)).sum()
    deviation = max(red.std(), green.std(), blue.std())
    return Colors(len(red), is_lit.sum(), chromatic_count, red.mean(), green.mean(), blue.mean(), deviation)


def measure_colors(pixels: np.ndarray, factor: int, origin: tuple, box: tuple, center: tuple, radii: tuple) -> Colors:
    """Summarise RGB `pixels`, a `Raster` at `factor` and `origin`, inside a `Fundus`. No rim is infinite `radii`."""
    (left, top, right, bottom), (height, width, _), levels = box, pixels.shape, pixels.ravel()
    x, y = left + (right - left) * _POSITIONS, top + (bottom - top) * _POSITIONS
    columns = np.minimum(((x - origin[0]) / factor).astype(np.int64), width - 1)
    rows = np.minimum(((y - origin[1]) / factor).astype(np.int64), height - 1)
    squared_radii = np.square((x - center[0]) / radii[0]) + np.square((y - center[1]) / radii[1]).reshape(-1, 1)
    indices = (3 * (rows.reshape(-1, 1) * width + columns)).ravel()[squared_radii.ravel() < SAMPLE_RADIUS**2]
    return summarize_colors(levels[indices], levels[indices + 1], levels[indices + 2])
