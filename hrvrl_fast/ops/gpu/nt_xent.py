# mypy: disable-error-code="no-untyped-def"
"""NT-Xent with an online log-sum-exp: similarities live in registers, a tile at a time, and are never stored.

With L_i the loss of anchor i, j its sibling, Z_i = L_i + p_i, w_ik = exp(s_ik - Z_i) and q_i = exp(-L_i) - 1:

    d loss / d a_i = (sum_k w_ik b_k + (q_i + q_j) a_j) / (2n T)
    d loss / d b_k = (sum_i w_ik a_i) / (2n T)

Products are `tf32x3`: three passes of the tensor cores, as exact as fp32. Plain TF32 would be off by 1e-3 / T.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.launch import Tile, launch_kernel, pad_length

TILE = Tile(16, 32)  # vectors per program, and vectors of the other side per loop iteration


@triton.jit
def _locate_vectors(base, index, count, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Pointers to some rows of a [count, WIDTH] matrix, and which of them exist."""
    column = tl.arange(0, PADDED)[None, :]
    return base + index.to(tl.int64)[:, None] * WIDTH + column, (index < count)[:, None] & (column < WIDTH)


@triton.jit
def _load_vectors(base, index, count, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    pointers, mask = _locate_vectors(base, index, count, WIDTH, PADDED)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def nt_xent_forward(
    anchors, negatives, losses, log_sums, inverse_t,
    ANCHORS: tl.constexpr, NEGATIVES: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    target = _load_vectors(anchors, row, ANCHORS, WIDTH, PADDED) * inverse_t
    positive = tl.sum(target * _load_vectors(anchors, (row + ANCHORS // 2) % ANCHORS, ANCHORS, WIDTH, PADDED), 1)
    maximum, total = positive, tl.full((ROWS,), 1.0, tl.float32)  # the sum so far is total * exp(maximum)
    for start in range(0, NEGATIVES, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        other = _load_vectors(negatives, column, NEGATIVES, WIDTH, PADDED)
        similarity = tl.dot(target, tl.trans(other), input_precision="tf32x3")
        similarity = tl.where(column[None, :] < NEGATIVES, similarity, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(similarity, 1))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(similarity - new_maximum[:, None]), 1)
        maximum = new_maximum
    tl.store(losses + row, maximum - positive + tl.log(total), row < ANCHORS)
    tl.store(log_sums + row, maximum + tl.log(total), row < ANCHORS)


@triton.jit
def nt_xent_backward(
    targets, others, losses, log_sums, loss_gradient, gradient, inverse_t,
    TARGETS: tl.constexpr, OTHERS: tl.constexpr, OF_ANCHORS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The gradient of one side, anchors or negatives. Each row has one writer, so no atomics are needed."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    target = _load_vectors(targets, row, TARGETS, WIDTH, PADDED) * inverse_t
    sums = tl.zeros((ROWS, PADDED), tl.float32)
    for start in range(0, OTHERS, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        other = _load_vectors(others, column, OTHERS, WIDTH, PADDED)
        if OF_ANCHORS:
            total = tl.load(log_sums + row, row < TARGETS, other=0.0)[:, None]
        else:
            total = tl.load(log_sums + column, column < OTHERS, other=0.0)[None, :]
        similarity = tl.dot(target, tl.trans(other), input_precision="tf32x3")
        present = (row[:, None] < TARGETS) & (column[None, :] < OTHERS)
        weight = tl.exp(tl.where(present, similarity - total, float("-inf")))
        sums = tl.dot(weight, other, sums, input_precision="tf32x3")
    if OF_ANCHORS:
        sibling = (row + TARGETS // 2) % TARGETS
        coefficient = tl.exp(-tl.load(losses + row, row < TARGETS, other=0.0)) + tl.exp(-tl.load(losses + sibling)) - 2
        sums += coefficient[:, None] * _load_vectors(targets, sibling, TARGETS, WIDTH, PADDED)
    pointers, mask = _locate_vectors(gradient, row, TARGETS, WIDTH, PADDED)
    tl.store(pointers, sums * (tl.load(loss_gradient) * inverse_t / (TARGETS if OF_ANCHORS else OTHERS)), mask)


def _launch_rows(kernel: Any, targets: Tensor, *arguments: Any) -> None:
    grid, width = (triton.cdiv(len(targets), TILE.rows),), targets.shape[1]
    launch_kernel(kernel, grid, targets, *arguments, width, pad_length(width), **TILE.options)


@torch.library.custom_op("hrvrl::nt_xent", mutates_args=())
def _run_forward(anchors: Tensor, negatives: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The loss, and each anchor's L and Z as [2, 2n]."""
    saved = anchors.new_empty(2, len(anchors))
    _launch_rows(nt_xent_forward, anchors, negatives, *saved, 1 / temperature, len(anchors), len(negatives))
    return saved[0].mean(), saved


@torch.library.custom_op("hrvrl::nt_xent_backward", mutates_args=())
def _run_backward(
    loss_gradient: Tensor, anchors: Tensor, negatives: Tensor, saved: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    def compute_gradient(targets: Tensor, others: Tensor, of_anchors: bool) -> Tensor:
        out = torch.empty_like(targets)
        sizes = len(targets), len(others), of_anchors
        _launch_rows(nt_xent_backward, targets, others, *saved, loss_gradient, out, 1 / temperature, *sizes)
        return out

    return compute_gradient(anchors, negatives, True), compute_gradient(negatives, anchors, False)


def _save_context(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.temperature = inputs[2]


_run_forward.register_fake(lambda anchors, *_: (anchors.new_empty(()), anchors.new_empty(2, anchors.shape[0])))
_run_backward.register_fake(lambda _, *inputs: tuple(map(torch.empty_like, inputs[:2])))
_run_forward.register_autograd(
    lambda ctx, g, _: (*_run_backward(g, *ctx.saved_tensors, ctx.temperature), None), setup_context=_save_context
)


def nt_xent_kernel(first: Tensor, second: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    with torch.autocast(first.device.type, enabled=False):
        anchors = torch.cat([first, second]).float().contiguous()
    return _run_forward(anchors, negatives.float().contiguous(), temperature)[0]
