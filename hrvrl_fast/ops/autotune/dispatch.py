"""The autotuner's selection for a training operation, as a constant that `torch.compile` can trace through."""

import functools

import torch

from hrvrl_fast.ops.devices import can_run_kernels


@torch.compiler.assume_constant_result
def is_kernel_selected(backend: str, operation: str, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Return whether `tuner.select_implementation` gives a kernel. It is asked once for each set of arguments."""
    return _is_kernel_selected(backend, operation, device, dtype, width)


@functools.cache
def _is_kernel_selected(backend: str, operation: str, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    if not can_run_kernels(backend, device):
        return False
    from hrvrl_fast.ops.autotune import training_cases, tuner

    case = training_cases.CASE_FACTORIES[operation](dtype, width)
    return tuner.select_implementation(case, device, backend) is not case.eager
