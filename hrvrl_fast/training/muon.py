"""Muon: the update of a matrix is its momentum with every singular value set near 1, so weak directions also train.

`torch.optim.Muon` accepts no convolutions, and cannot skip a step on a condition that stays on the device.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hrvrl_fast.ops.devices import get_native_dtype

MOMENTUM = 0.9
# Newton-Schulz maps each singular value s to a s + b s^3 + c s^5.
COEFFICIENTS, ITERATION_COUNT = (3.4445, -4.775, 2.0315), 5
UPDATE_RMS = 0.2  # typical of AdamW, so that one learning rate and weight decay serve both optimisers
MIN_PADDED_ROW_COUNT = 128


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return wide `matrices` [n, rows, columns] with the same singular vectors, and singular values near 1."""
    a, b, c = COEFFICIENTS
    dtype = torch.bfloat16 if get_native_dtype(matrices.device) == torch.bfloat16 else torch.float32
    x = nn.functional.normalize(matrices, dim=(1, 2)).to(dtype)  # type: ignore[arg-type]
    for _ in range(ITERATION_COUNT):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def get_matrix_shape(weight: Tensor) -> tuple[int, int]:
    """Return the shape of `weight` as a matrix, with the shorter side first."""
    rows, columns = len(weight), weight.shape[1:].numel()
    return min(rows, columns), max(rows, columns)


@dataclass(frozen=True)
class _Stack:
    """Matrices that are orthogonalised in one batch, each transposed to be wide and padded with zeros."""

    buffer: Tensor  # [n, rows, columns]: the gradients, then the weights, then the updates
    momentum: Tensor
    update_scales: Tensor  # [n, 1, 1], relative to the schedule's learning rate
    decay_scales: Tensor


class Muon:
    """Updates the matrices in the parameter `groups` of a task, in a few stacks that span the layers.

    Args:
        groups: Dictionaries with `params`, `rate_scale`, `weight_decay` and optionally `adam`, which excludes a group.
        pad: Whether matrices of similar shapes share a stack. Zero padding changes no result. It saves kernel launches
            on a GPU, and only adds arithmetic on a CPU.
    """

    def __init__(self, groups: list[dict[str, Any]], pad: bool) -> None:
        members: dict[Any, list[tuple[Tensor, dict[str, Any]]]] = defaultdict(list)
        self._checkpoint_layout: dict[tuple[int, torch.Size], list[Tensor]] = defaultdict(list)
        for group_index, group in enumerate(groups):
            for weight in group["params"]:
                # This excludes the depthwise convolutions and the stem.
                if weight.ndim > 1 and weight.shape[1] > 3 and not group.get("adam"):
                    shape = get_matrix_shape(weight)
                    key = (max(shape[0], MIN_PADDED_ROW_COUNT) - 1).bit_length() if pad else shape
                    members[key].append((weight, group))
                    self._checkpoint_layout[group_index, weight.shape].append(weight)
        self._buffer_views: dict[Tensor, Tensor] = {}  # by weight, and of its shape
        self._momentum_views: dict[Tensor, Tensor] = {}
        self._stacks = [self._create_stack(stack_members) for stack_members in members.values()]

    def _create_stack(self, members: list[tuple[Tensor, dict[str, Any]]]) -> _Stack:
        shapes, device = [get_matrix_shape(weight) for weight, _ in members], members[0][0].device
        buffer, momentum = torch.zeros(2, len(members), *map(max, zip(*shapes, strict=True)), device=device)
        scales = []
        for index, ((weight, group), (rows, columns)) in enumerate(zip(members, shapes, strict=True)):
            for views, stack in ((self._buffer_views, buffer), (self._momentum_views, momentum)):
                matrix = stack[index, :rows, :columns]
                views[weight] = (matrix if len(weight) == rows else matrix.T).unflatten(1, weight.shape[1:])
            scales.append([group["rate_scale"] * scale for scale in (UPDATE_RMS * columns**0.5, group["weight_decay"])])
        return _Stack(buffer, momentum, *torch.tensor(scales).to(device).T[..., None, None])

    def step(self, rate: float, is_finite: Tensor) -> None:
        """Apply and clear the gradients at learning `rate`. Nothing changes unless the scalar `is_finite` is true."""
        if not self._stacks:
            return
        weights, views = list(self._buffer_views), list(self._buffer_views.values())
        torch._foreach_copy_(views, [weight.grad for weight in weights])  # type: ignore[misc]
        is_skipped, momentum_weight, directions = ~is_finite, (1 - MOMENTUM) * is_finite, []
        for stack in self._stacks:
            stack.momentum.lerp_(stack.buffer.masked_fill_(is_skipped, 0), momentum_weight)
            directions.append(orthogonalize_matrices(stack.buffer.lerp_(stack.momentum, MOMENTUM)))
        torch._foreach_copy_(views, weights)
        for stack, direction in zip(self._stacks, directions, strict=True):
            stack.buffer.mul_(stack.decay_scales).addcmul_(direction, stack.update_scales).mul_(is_finite)
        torch._foreach_add_(weights, views, alpha=-rate)
        for weight in weights:
            weight.grad = None

    def get_momenta(self) -> list[Tensor]:
        """Return one tensor [n, out, in] for each parameter group and shape, which is the same on every device."""
        layout = self._checkpoint_layout.values()
        return [torch.stack([self._momentum_views[weight] for weight in weights]).flatten(2) for weights in layout]

    def load_momenta(self, momenta: list[Tensor]) -> None:
        """Restore what `get_momenta` returned."""
        for weights, matrices in zip(self._checkpoint_layout.values(), momenta, strict=True):
            for weight, matrix in zip(weights, matrices, strict=True):
                self._momentum_views[weight].copy_(matrix.view(weight.shape))
