"""`colors.measure_colors`, compiled from its own source, so that it runs without the GIL."""

from typing import Any

import numpy as np

from hrvrl_fast.data import colors
from hrvrl_fast.runtime.jit import jit_kernel, register_callees

register_callees(colors.measure_colors, colors.summarize_colors)


@jit_kernel
def _measure_colors(pixels: Any, factor: int, origin: Any, box: Any, center: Any, radii: Any) -> Any:
    return colors.measure_colors(pixels, factor, origin, box, center, radii)[:]  # Numba returns a plain tuple faster


def measure_colors(pixels: np.ndarray, *arguments: Any) -> colors.Colors:
    pixels = np.ascontiguousarray(pixels).view()
    pixels.flags.writeable = False  # some decoders return read-only arrays, and Numba compiles once for each array type
    return colors.Colors(*_measure_colors(pixels, *arguments))
