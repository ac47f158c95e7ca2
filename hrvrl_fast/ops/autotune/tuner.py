"""The one mechanism by which training and inference select GPU kernels.

A kernel runs on a device only after it has matched its reference there, and has been faster than eager PyTorch.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import triton.testing

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.ops.autotune import cache
from hrvrl_fast.ops.autotune.cache import EAGER, AutotuneResult
from hrvrl_fast.ops.autotune.case import TOLERANCE, AutotuneCase, Operation, compute_relative_error
from hrvrl_fast.runtime.progress import log

_lock = threading.Lock()


def measure_milliseconds(call: Callable[[], object], device: torch.device) -> float:
    with torch.cuda.device(device):
        return float(triton.testing.do_bench(call, warmup=5, rep=25, return_mode="median"))


def select_implementation(case: AutotuneCase, device: torch.device, backend: str = "auto") -> Operation:
    """Return `case.eager` or one of `case.kernels`.

    Args:
        case: The operation and its candidates.
        device: A device for which `can_run_kernels` holds.
        backend: "auto" gives the fastest correct candidate, and times them unless the result is cached. "cached" gives
            `case.eager` instead of timing them. "triton" gives the default kernel without verifying it.

    Raises:
        HrvrlError: If a kernel causes a fatal device error. It is then excluded for later processes.
    """
    if backend == "triton":
        return case.default_kernel
    cached = cache.load_cached(device, case.name)
    if cached.best == EAGER if cached else backend == "cached":
        return case.eager
    # A new thread does not inherit its caller's autocast, inference mode, stream or compiler state.
    with _lock, ThreadPoolExecutor(1) as executor:
        try:
            return case.kernels.get(executor.submit(_find_best, case, device, cached).result(), case.eager)
        except torch.OutOfMemoryError:
            log.warning("Too little free GPU memory to autotune %s; using PyTorch's operations", case.name)
            return case.eager


def _find_best(case: AutotuneCase, device: torch.device, cached: AutotuneResult | None) -> str:
    arguments, failures = case.create_arguments(device), []
    calls = {name: case.bind_arguments(run, arguments) for name, run in {EAGER: case.eager, **case.kernels}.items()}
    expected = case.bind_arguments(case.reference, arguments)()

    def get_rejection_reason(name: str) -> str | None:
        try:
            error = compute_relative_error(calls[name](), expected)
        except torch.OutOfMemoryError:
            raise
        except torch.AcceleratorError as failure:  # this process has lost its CUDA context, but the next one can run
            cache.save_cached(device, AutotuneResult(case.name, EAGER, {}, {name: "caused a fatal GPU error"}))
            message = f"fatal GPU error while autotuning {case.name}; repeat the command, which will skip that kernel"
            raise HrvrlError(message) from failure
        except Exception as failure:  # the compiler, its tools and the driver each raise their own types
            failures.append(failure)
            return f"failed ({type(failure).__name__}: {str(failure).strip().split('\n')[-1][:200]})"
        return None if error <= TOLERANCE[case.dtype] else f"differs from the reference by {error:.2g}"

    if cached and cached.best in case.kernels and not get_rejection_reason(cached.best):
        return cached.best  # verified in each process, since the driver or the compiler may have changed
    log.info("Autotuning %s for this GPU, once", case.name)
    rejected = {name: reason for name in case.kernels if (reason := get_rejection_reason(name))}
    if len(rejected) == len(case.kernels):
        log.warning("Using PyTorch's operations for %s: %s", case.name, next(iter(rejected.values())))
        if not failures:  # an exception, such as a missing C compiler, may be fixed before the next process
            cache.save_cached(device, AutotuneResult(case.name, EAGER, {}, rejected))
        return EAGER
    times = {name: measure_milliseconds(call, device) for name, call in calls.items() if name not in rejected}
    best = min(times, key=lambda name: times[name] * (1 if name == EAGER else case.min_speedup))
    cache.save_cached(device, AutotuneResult(case.name, best, times, rejected))
    return best
