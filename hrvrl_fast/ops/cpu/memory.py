"""Allocators of aligned, uninitialised arrays for the kernels' outputs."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from hrvrl_fast.ops.cpu.simd import ALIGNMENT

Allocator = Callable[[tuple[int, ...], DTypeLike], np.ndarray]


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate with NumPy, which requests huge pages on Linux and so avoids a page fault for every 4 KB."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)


class BufferPool:
    """A thread-safe allocator that reuses an array's memory once the array and all its views are unreferenced.

    malloc would return that memory to the system after each photograph, and page-fault it in again for the next.
    """

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)  # by size in bytes

    def __call__(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = self._free[size].pop()
        except IndexError:
            memory = allocate_aligned((size,), np.uint8)
        owner = np.frombuffer(memory.data, dtype)  # every view references it, since its own base is not an array
        weakref.finalize(owner, self._free[size].append, memory)
        return owner.reshape(shape)
