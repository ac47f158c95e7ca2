"""Collective operations across the ranks that `torchrun` started. Every function also works in a single process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hrvrl_fast.errors import HrvrlError
from hrvrl_fast.runtime.environment import get_world

COLLECTIVE_TIMEOUT = timedelta(hours=12)  # the other ranks wait while rank 0 decodes a large data set


@contextmanager
def join_process_group(device: str) -> Iterator[None]:
    """Make `device` current and join the other ranks. CPU tensors go through gloo, so they synchronise no GPU."""
    if device != "cpu":
        torch.cuda.set_device(device)
    if get_world().size == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl", timeout=COLLECTIVE_TIMEOUT)
    try:
        yield
        # gloo's threads take the GIL to free the last message's tensors, and abort the process if Python is exiting.
        dist.barrier()
    except BaseException:
        # Destroying an NCCL group is collective, so it would wait for ranks that are blocked in another collective.
        # A failed rank exits instead, and torchrun then terminates the others. Destroying a gloo group is local.
        if device == "cpu":
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only. Every rank returns its result, or raises its `HrvrlError` or `OSError`."""
    if not dist.is_initialized():
        return function()
    outcome: list[Any] = [None, None]
    if get_world().is_rank_zero:
        try:
            outcome[0] = function()
        except (HrvrlError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def get_rank_shard(array: np.ndarray) -> np.ndarray:
    """Return this rank's contiguous part of `array`, along its first axis."""
    return np.array_split(array, get_world().size)[get_world().rank]


def gather_objects[T](value: T) -> list[T]:
    """Return every rank's `value`, in rank order."""
    values = [value] * get_world().size
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def all_reduce_mean(values: Tensor) -> Tensor:
    """Return the mean of `values` over the ranks, without gradients."""
    if not dist.is_initialized():
        return values
    total = values.clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def all_reduce_any(*flags: bool) -> list[bool]:
    """Return, for each of `flags`, whether it is true on any rank."""
    return (all_reduce_mean(torch.tensor(flags, dtype=torch.float32)) > 0).tolist()


def broadcast_buffers(module: torch.nn.Module) -> None:
    """Copy the buffers of `module`, such as running statistics, from rank 0 to every rank."""
    if dist.is_initialized():
        for buffer in module.buffers():
            dist.broadcast(buffer, 0)


class _AllGather(torch.autograd.Function):
    """Every rank's loss uses every rank's rows, so the gradient of a row is the sum over the ranks."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        shards = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(shards, rows)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


def gather_rows(rows: Tensor) -> Tensor:
    """Concatenate every rank's `rows` [n, d] to [ranks * n, d], with gradients."""
    return torch.compiler.disable(_AllGather.apply)(rows.contiguous()) if dist.is_initialized() else rows
