"""`rim.trace_rim`, compiled from its own source. Only its two array-based callees are rewritten as loops."""

from typing import Any

import numpy as np

from hrvrl_fast.data import rim
from hrvrl_fast.runtime.jit import jit_kernel, overload_in_kernels, register_callees

register_callees(rim.trace_rim, rim.compute_terms, rim.locate_edge, *rim.CALLEES)
register_callees(rim.sample_contrast, inline=True)


@overload_in_kernels(rim.find_edges)
def _find_edges(pixels: Any, surround: Any, x: Any, y: Any, dx: Any, dy: Any) -> Any:
    levels, (height, width, _) = pixels.ravel(), pixels.shape
    contrast, positions, has_edge = np.empty(len(rim.RAY_SAMPLES)), np.empty(len(x)), np.empty(len(x), np.bool_)
    for ray in range(len(x)):
        is_interior = 2 + abs(dx[ray]) < min(x[ray], width - x[ray]) and 2 + abs(dy[ray]) < min(y[ray], height - y[ray])
        for index in range(len(contrast)):
            sample_x, sample_y = x[ray] + dx[ray] * rim.RAY_SAMPLES[index], y[ray] + dy[ray] * rim.RAY_SAMPLES[index]
            if is_interior:  # a constant argument, so that the compiler drops the bounds checks
                contrast[index] = rim.sample_contrast(levels, width, height, surround, sample_x, sample_y, True)
            else:
                contrast[index] = rim.sample_contrast(levels, width, height, surround, sample_x, sample_y, False)
        positions[ray], has_edge[ray] = rim.locate_edge(contrast)
    return positions, has_edge


@overload_in_kernels(rim.fit_conic)
def _fit_conic(x: Any, y: Any, weights: Any) -> Any:
    """Solve by Gauss-Jordan elimination, because `np.linalg.solve` takes seconds to compile."""
    system, coefficients, residuals = np.zeros((4, 5)), np.empty(4), np.empty(len(x))
    for point in range(len(x)):
        terms = rim.compute_terms(x[point], y[point])
        for row in range(4):
            for column in range(5):
                system[row, column] += weights[point] * terms[row] * terms[column]
    for pivot in range(4):
        system[pivot, pivot] += rim.RIDGE[pivot, pivot]
        for row in range(4):
            factor = system[row, pivot] / system[pivot, pivot] * (row != pivot)
            for column in range(5):
                system[row, column] -= factor * system[pivot, column]
    for row in range(4):
        coefficients[row] = system[row, 4] / system[row, row]
    for point in range(len(x)):
        terms = rim.compute_terms(x[point], y[point])
        residuals[point] = -terms[4]
        for row in range(4):
            residuals[point] += coefficients[row] * terms[row]
    return coefficients, residuals


@jit_kernel  # defined here, so that its cache key covers the overloads above
def _trace_rim(pixels: Any, surround: Any, outline: Any, scale_x: float, scale_y: float) -> Any:
    return rim.trace_rim(pixels, surround, outline, scale_x, scale_y)[:]  # Numba returns a plain tuple faster


def trace_rim(pixels: np.ndarray, *arguments: Any) -> rim.Rim:
    pixels = pixels.view()
    pixels.flags.writeable = False  # some decoders return read-only arrays, and Numba compiles once for each array type
    return rim.Rim(*_trace_rim(pixels, *arguments))
