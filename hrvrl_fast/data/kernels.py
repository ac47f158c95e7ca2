"""Dispatch between the reference and the Numba implementations of the loading kernels."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hrvrl_fast.data import bicubic, colors, foreground, opacity, resampling, rim


@dataclass(frozen=True)
class LoadingKernels:
    """One implementation of each kernel. The defaults are the references, which need no compiler."""

    trace_rim: Callable[..., rim.Rim] = rim.trace_rim
    resize_bicubic: Callable[..., np.ndarray] = bicubic.resize_bicubic
    draw_opacity: Callable[..., np.ndarray] = opacity.draw_opacity
    apply_opacity: Callable[..., None] = opacity.apply_opacity
    mark_foreground: Callable[..., None] = foreground.mark_foreground
    average_blocks: resampling.BlockAverager = resampling.average_blocks
    measure_colors: Callable[..., colors.Colors] = colors.measure_colors


@functools.cache
def get_kernels(compiled: bool) -> LoadingKernels:
    """Return the Numba kernels if `compiled`, which are faster and release the GIL. The results are equal."""
    if not compiled:
        return LoadingKernels()
    from hrvrl_fast.data.compiled.bicubic import resize_bicubic
    from hrvrl_fast.data.compiled.blocks import average_blocks
    from hrvrl_fast.data.compiled.colors import measure_colors
    from hrvrl_fast.data.compiled.foreground import mark_foreground
    from hrvrl_fast.data.compiled.opacity import apply_opacity, draw_opacity
    from hrvrl_fast.data.compiled.rim import trace_rim

    return LoadingKernels(
        trace_rim, resize_bicubic, draw_opacity, apply_opacity, mark_foreground, average_blocks, measure_colors
    )
