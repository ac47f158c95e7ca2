"""Fitting the fundus's rim from a coarse outline, with subpixel accuracy: an axis-aligned ellipse and a clipping box.

Rays that cross the outline locate the rim, so a reduced or cropped copy of a photograph gives the same result.
`compiled.rim` compiles this module, so it uses only NumPy that Numba supports, except in `fit_conic` and `find_edges`.
"""

import math
from typing import Any, NamedTuple

import numpy as np

SEARCH_RADIUS = 0.04  # the length of a ray on each side of the expected edge, in radii of the fundus
CONTRAST_WEIGHTS = (0.6, 0.25, 0.15)  # of red, green and blue; red stays bright closest to the rim
RAY_SAMPLES = np.linspace(-1, 1, 33)
RIDGE = np.diag([1e-9, 1e-9, 1e-9, 1e-3])  # regularises towards a circle where short arcs do not determine the shape

_ANGLES = (np.arange(192) + 0.5) * 2 * np.pi / 192
_COS, _SIN = np.cos(_ANGLES), np.sin(_ANGLES)
_CHORD_SAMPLES = np.arange(-7.5, 8) / 12  # the central part of a chord, in half-lengths
_RANSAC_SAMPLES = np.random.default_rng(0).random((48, 5))  # each iteration's five points, as fractions of the outline

Color = tuple[int, int, int]
Ellipse = tuple[float, float, float, float]  # centre x, centre y, radius x, radius y
Box = tuple[float, float, float, float]  # left, top, right, bottom
NO_ELLIPSE = 0.0, 0.0, 0.0, 0.0


class Rim(NamedTuple):
    visibility: float  # the fraction of the unclipped rim on which an edge was detected
    ellipse: Ellipse
    box: Box


def trace_rim(pixels: np.ndarray, surround: Color, outline: np.ndarray, scale_x: float, scale_y: float) -> Rim:
    """Fit the rim on RGB `pixels`, from an `outline` [n, 2] whose units are `scale_x` by `scale_y` pixels."""
    x, y = (outline[:, 0] + 0.5) * scale_x, (outline[:, 1] + 0.5) * scale_y
    box = np.array([x.min() - scale_x / 2, y.min() - scale_y / 2, x.max() + scale_x / 2, y.max() + scale_y / 2])
    ellipse = _estimate_ellipse(x, y, _mask_inside(x, y, box, 1.6 * scale_x, 1.6 * scale_y), box)
    weights = np.zeros(len(_COS))
    for tolerance, iteration_count in (0.08, 3), (0.02, 2):
        if ellipse[2]:
            ellipse, weights = _refine_ellipse(pixels, surround, ellipse, tolerance, iteration_count)
    if not ellipse[2]:
        return Rim(0.0, ellipse, (box[0], box[1], box[2], box[3]))
    margin = 0.02 * max(ellipse[2], ellipse[3])
    unclipped = _mask_inside(ellipse[0] + ellipse[2] * _COS, ellipse[1] + ellipse[3] * _SIN, box, margin, margin)
    visibility = (unclipped * (weights > 0.3)).sum() / max(unclipped.sum(), 12)
    return Rim(visibility, ellipse, _find_clipping_box(pixels, surround, ellipse, box))


def _mask_inside(x: np.ndarray, y: np.ndarray, box: np.ndarray, margin_x: float, margin_y: float) -> np.ndarray:
    """Return 1.0 for each point that is inside `box` by more than the margins, and 0.0 for the others."""
    return 1.0 * ((x > box[0] + margin_x) & (x < box[2] - margin_x) & (y > box[1] + margin_y) & (y < box[3] - margin_y))


def compute_terms(x: Any, y: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return the terms of a x + b y + c + e (x^2 - y^2) = x^2 + y^2: an ellipse, linear in its coefficients."""
    return x, y, 0 * x + 1, x * x - y * y, x * x + y * y


def fit_conic(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted least-squares (a, b, c, e), and each point's residual: about twice its distance in radii."""
    terms = np.array(compute_terms(x, y))
    system = terms[:4] * weights @ terms.T
    coefficients = np.linalg.solve(system[:, :4] + RIDGE, system[:, 4])
    return coefficients, coefficients @ terms[:4] - terms[4]


def _convert_to_ellipse(coefficients: np.ndarray, x0: float, y0: float, unit: float) -> Ellipse:
    """Convert a conic fitted in `unit`s from (`x0`, `y0`). Reject it if it is too eccentric or far from unit size."""
    a, b, c, e = coefficients
    if abs(e) > 0.6:  # an axis ratio of 2
        return NO_ELLIPSE
    x, y = a / (2 - 2 * e), b / (2 + 2 * e)
    squared = c + (1 - e) * x * x + (1 + e) * y * y
    if not 0.1 < squared < 4:
        return NO_ELLIPSE
    return x0 + unit * x, y0 + unit * y, unit * math.sqrt(squared / (1 - e)), unit * math.sqrt(squared / (1 + e))


def _estimate_ellipse(x: np.ndarray, y: np.ndarray, usable: np.ndarray, box: np.ndarray) -> Ellipse:
    """Fit the `usable` points by RANSAC, because a shadow, a notch or a bright bar may form much of an outline."""
    (indices,) = np.nonzero(usable)
    if len(indices) < 12:
        return NO_ELLIPSE
    x0, y0, unit = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2, max(box[2] - box[0], box[3] - box[1]) / 2
    x, y, best_inliers = (x - x0) / unit, (y - y0) / unit, np.zeros(len(x))
    for sample in _RANSAC_SAMPLES:
        weights = np.zeros(len(x))
        for fraction in sample:
            weights[indices[int(fraction * len(indices))]] += 1
        inliers = _find_inliers(x, y, weights, usable)
        if inliers.sum() > best_inliers.sum():
            best_inliers = inliers
        if best_inliers.sum() > 0.9 * len(indices):
            break
    return _convert_to_ellipse(fit_conic(x, y, _find_inliers(x, y, best_inliers, usable))[0], x0, y0, unit)


def _find_inliers(x: np.ndarray, y: np.ndarray, weights: np.ndarray, usable: np.ndarray) -> np.ndarray:
    return usable * (np.abs(fit_conic(x, y, weights)[1]) < 0.04)


def sample_contrast(
    levels: np.ndarray, width: int, height: int, surround: Color, x: Any, y: Any, is_interior: bool
) -> Any:
    """Return how much a bilinear sample of the flat RGB `levels` differs from `surround`; 0 outside the image.

    `x` and `y` are scalars or arrays. They are rounded to 1/256 of a pixel, so that the sums are exact.
    `is_interior` asserts that every sample lies inside the image.
    """
    fixed_x, fixed_y = np.int64(np.floor(256 * x - 127.5)), np.int64(np.floor(256 * y - 127.5))
    left, top, fraction_x, fraction_y = fixed_x >> 8, fixed_y >> 8, fixed_x & 255, fixed_y & 255
    red = green = blue = total = np.int64(0)
    for row, weight_y in (top, 256 - fraction_y), (top + 1, fraction_y):
        for column, weight_x in (left, 256 - fraction_x), (left + 1, fraction_x):
            inside = is_interior | ((row >= 0) & (row < height) & (column >= 0) & (column < width))
            weight, index = weight_y * weight_x * inside, 3 * (row * width + column) * inside
            red += weight * np.int64(levels[np.uint64(index)])
            green += weight * np.int64(levels[np.uint64(index + 1)])
            blue += weight * np.int64(levels[np.uint64(index + 2)])
            total += weight
    red, green, blue = red - total * surround[0], green - total * surround[1], blue - total * surround[2]
    red_weight, green_weight, blue_weight = CONTRAST_WEIGHTS
    return (red_weight * np.abs(red) + green_weight * np.abs(green) + blue_weight * np.abs(blue)) / 256**2


def find_edges(
    pixels: np.ndarray, surround: Color, x: np.ndarray, y: np.ndarray, dx: np.ndarray, dy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each ray (x + t dx, y + t dy), -1 <= t <= 1, return the t at which `surround` begins, and whether it does."""
    sample_x, sample_y = x + dx * RAY_SAMPLES[:, None], y + dy * RAY_SAMPLES[:, None]
    return locate_edge(
        sample_contrast(pixels.ravel(), pixels.shape[1], len(pixels), surround, sample_x, sample_y, False)
    )


def locate_edge(contrast: np.ndarray) -> tuple[Any, Any]:
    """Return the results of `find_edges` from the `contrast` along one ray, or along one ray in each column."""
    total = moment = 0.0
    for index in range(1, len(RAY_SAMPLES) - 1):  # a soft argmax, which is continuous in the pixel values
        weight = np.maximum(contrast[index - 1] - contrast[index + 1], 1e-3) ** 4
        total, moment = total + weight, moment + weight * RAY_SAMPLES[index]
    return moment / total, contrast[2] + contrast[4] > 2 * (contrast[-3] + contrast[-5]) + 4


def _refine_ellipse(
    pixels: np.ndarray, surround: Color, ellipse: Ellipse, tolerance: float, iteration_count: int
) -> tuple[Ellipse, np.ndarray]:
    """Return the ellipse through the edges near `ellipse`, by reweighted least squares, and each ray's weight."""
    x0, y0, radius_x, radius_y = ellipse
    unit, x, y = max(radius_x, radius_y), radius_x * _COS, radius_y * _SIN
    positions, has_edge = find_edges(pixels, surround, x0 + x, y0 + y, SEARCH_RADIUS * x, SEARCH_RADIUS * y)
    radius = 1 + SEARCH_RADIUS * positions
    x, y, residuals = x * radius / unit, y * radius / unit, radius * radius - 1
    for _ in range(iteration_count):
        weights = has_edge * np.square(np.maximum(1 - np.square(residuals / tolerance), 0))  # Tukey's biweight
        coefficients, residuals = fit_conic(x, y, weights)
        tolerance = max(tolerance / 2, 0.02)
    return _convert_to_ellipse(coefficients, x0, y0, unit) if weights.sum() >= 12 else NO_ELLIPSE, weights


def _find_clipping_box(pixels: np.ndarray, surround: Color, ellipse: Ellipse, outline_box: np.ndarray) -> Box:
    """Return the bounding box of `ellipse`, clipped at each side of `outline_box` that is a straight, sharp edge."""
    box, zeros = np.empty(4), 0 * _CHORD_SAMPLES
    for side in range(4):
        axis = side % 2
        center, radius = ellipse[axis], ellipse[2 + axis] * (-1 if side < 2 else 1)
        box[side], distance = center + radius, abs((outline_box[side] - center) / radius)
        if distance > 0.98:
            continue
        chord = ellipse[1 - axis] + ellipse[3 - axis] * math.sqrt(1 - distance**2) * _CHORD_SAMPLES
        offset, normal = zeros + (center + radius * distance), zeros + SEARCH_RADIUS * radius
        rays = (chord, offset, zeros, normal) if axis else (offset, chord, normal, zeros)
        positions, has_edge = find_edges(pixels, surround, *rays)
        edge = np.sort((offset + normal * positions)[has_edge])
        if len(edge) >= 12 and edge[-3] - edge[2] < 0.02 * abs(radius):
            box[side] = edge[2:-2].mean()
    return box[0], box[1], box[2], box[3]


# The private callees of `trace_rim`, which `compiled.rim` compiles unchanged.
CALLEES = _mask_inside, _convert_to_ellipse, _estimate_ellipse, _find_inliers, _refine_ellipse, _find_clipping_box
