"""Dynamic scheduling of a kernel's tasks: each thread claims the next task when free, so a busy core delays none."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types

from hrvrl_fast.ops.cpu.memory import Allocator, allocate_aligned
from hrvrl_fast.runtime.fork import find_openmp
from hrvrl_fast.runtime.llvm import intrinsic

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@intrinsic
def claim_task(_: Any, counter: Any) -> Any:
    """Increment counter[0] atomically, and return its previous value: the index of the claimed task.

    Kernels call it in a `while True` loop, because Numba cannot type an assignment expression in a loop condition.
    """

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        pointer = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", pointer, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate_ir


load_openmp = functools.cache(find_openmp)


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:  # a forked child needs its own threads
    return ThreadPoolExecutor(os.cpu_count(), "hrvrl-kernel")


def run_on_threads(function: Callable[[], object], thread_count: int) -> None:
    """Call `function` on each of `thread_count` threads, wait for all, and raise the first exception.

    PyTorch's OpenMP threads are used where possible. They spin for milliseconds after each PyTorch operation, so they
    would compete for the cores with any other pool.
    """
    errors: list[BaseException] = []

    def capture_error(_: object = None) -> None:
        try:
            function()
        except BaseException as error:  # an exception cannot propagate through OpenMP
            errors.append(error)

    if thread_count == 1:
        capture_error()
    elif library := load_openmp():
        library.GOMP_parallel(_CALLBACK(capture_error), None, thread_count, 0)
    else:
        wait([_get_pool(os.getpid()).submit(capture_error) for _ in range(thread_count)])
    if errors:
        raise errors[0]


@dataclass(frozen=True)
class Launcher:
    """The threads that run a kernel, and the allocator of its output."""

    thread_count: int
    allocate: Allocator = allocate_aligned

    def run_kernel(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Call `kernel(counter, *arguments)` on each thread, with one shared `counter` for `claim_task`."""
        counter = np.zeros(1, np.int64)
        run_on_threads(lambda: kernel(counter, *arguments), self.thread_count)


def map_on_kernel_threads(function: Callable[[int, Launcher], Any], count: int, allocate: Allocator) -> list[Any]:
    """Return `function(index, launcher)` for each index below `count`, computed on PyTorch's number of threads.

    While an index remains for every thread, each call is single-threaded, which avoids a barrier after each layer.
    Each of the remaining calls uses all threads.
    """
    thread_count = torch.get_num_threads()
    results: list[Any] = [None] * (count - count % thread_count)
    pending = iter(range(len(results)))

    def process_pending() -> None:
        for index in pending:
            results[index] = function(index, Launcher(1, allocate))

    if results:
        run_on_threads(process_pending, thread_count)
    return results + [function(index, Launcher(thread_count, allocate)) for index in range(len(results), count)]
