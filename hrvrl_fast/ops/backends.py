"""The choice between an operation's Triton kernel and its reference. Importing this module loads no compiler."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

import torch

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_environment
from hrvrl_fast.runtime.plan import Backend

DEFAULT_BACKEND = get_environment().backend  # replaces "auto"; a constant, so that `torch.compile` can trace it


def resolve_backend(backend: str = "auto") -> str:
    """Return `backend`, or HRVRL_FAST_BACKEND for "auto". Raises HrvrlError if the result is not a `Backend`."""
    backend = DEFAULT_BACKEND if backend == "auto" else backend
    if backend not in get_args(Backend):
        raise HrvrlError(f"unknown backend {backend!r}; set HRVRL_FAST_BACKEND to auto, triton or reference")
    return backend


@contextmanager
def skip_autotuning() -> Iterator[None]:
    """Make "auto" use only the kernels that an earlier autotuning selected, so that nothing waits for the autotuner."""
    global DEFAULT_BACKEND
    previous, DEFAULT_BACKEND = DEFAULT_BACKEND, "cached" if DEFAULT_BACKEND == "auto" else DEFAULT_BACKEND
    try:
        yield
    finally:
        DEFAULT_BACKEND = previous


def should_use_kernel(backend: str, operation: str, device: torch.device, dtype: torch.dtype, width: int = 0) -> bool:
    """Return whether `backend` selects the Triton kernel of `operation`, a key of `training_cases.CASE_FACTORIES`."""
    resolved = resolve_backend(backend)
    if resolved == "reference" or (resolved != "triton" and device.type != "cuda"):
        return False
    from hrvrl_fast.ops.autotune.dispatch import is_kernel_selected

    return is_kernel_selected(resolved, operation, device, dtype, operator.index(width))  # specialises a symbolic width
