"""The block for training, forward and backward, as two custom operations.

The forward pass is that of inference. It saves the block's input, the normalised map and LayerNorm's inverse standard
deviation, but not the hidden layer: recomputing that costs a sixth more FLOPs, and saves most of the block's memory and
traffic. cuBLAS computes the backward pass's matrix products that have no epilogue.
"""

from typing import Any

import torch
from torch import Tensor

from hrvrl_fast.ops.gpu import depthwise
from hrvrl_fast.ops.gpu.linear import compute_hidden_gradient
from hrvrl_fast.ops.gpu.mlp import get_mlp_kernels
from hrvrl_fast.ops.gpu.norm import compute_norm_gradient
from hrvrl_fast.ops.reference.block import Affine, BlockWeights

Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


@torch.library.custom_op("hrvrl::block", mutates_args=())
def _run_forward(
    x: Tensor, taps: Tensor, bias: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    width, inverse_std = x.shape[3], x.new_empty(x.shape[:3])
    y = depthwise.run_depthwise_norm(x, taps, bias, w1.dtype, depthwise.get_depthwise_tiles(width)[0], inverse_std)
    mlp = next(iter(get_mlp_kernels(width, w1.dtype).values()))
    return mlp(y, x, Affine(w1, b1), Affine(w2, b2), branch_scale=scale), y, inverse_std


@torch.library.custom_op("hrvrl::block_backward", mutates_args=())
def _run_backward(
    out_gradient: Tensor, x: Tensor, taps: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, drop_path_scale: Tensor | None,
    y: Tensor, inverse_std: Tensor,
) -> Gradients:  # fmt: skip
    """The gradients of `x`, the taps, their bias, W1, b1, W2 and b2."""
    scale = 1.0 if drop_path_scale is None else drop_path_scale[:, None, None, None]
    branch = torch.mul(out_gradient, scale, out=torch.empty_like(y))
    activations, hidden, hidden_sum = compute_hidden_gradient(branch, y, Affine(w1, b1), w2)
    conv_gradient = compute_norm_gradient(hidden @ w1, y, inverse_std)
    return (
        depthwise.compute_input_gradient(conv_gradient, taps, out_gradient),
        depthwise.compute_weight_gradient(conv_gradient, x),
        conv_gradient.sum((0, 1, 2), dtype=torch.float32),
        hidden.T @ y.flatten(0, 2),
        hidden_sum,
        branch.flatten(0, 2).T @ activations,
        branch.sum((0, 1, 2), dtype=torch.float32),
    )


@_run_forward.register_fake
def _fake_forward(x: Tensor, taps: Tensor, bias: Tensor, w1: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), w1.new_empty(x.shape), x.new_empty(x.shape[:3])


@_run_backward.register_fake
def _fake_backward(_: Tensor, x: Tensor, taps: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, *rest: Any) -> Any:
    bias = x.new_empty(x.shape[3])
    return tuple(like.new_empty(like.shape) for like in (x, taps, bias, w1, b1, w2, bias))


def _save_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    x, taps, _, w1, b1, w2, _, drop_path_scale = inputs
    ctx.save_for_backward(x, taps, w1, b1, w2, drop_path_scale, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


_run_forward.register_autograd(
    lambda ctx, gradient, *_: (*_run_backward(gradient, *ctx.saved_tensors), None), setup_context=_save_context
)


def block_kernel(x: Tensor, weights: BlockWeights, dtype: torch.dtype, drop_path_scale: Tensor | None = None) -> Tensor:
    """`block_reference` for an fp32 map and fp32 weights, with products in a 16-bit `dtype`."""
    taps, bias, (w1, b1), (w2, b2) = weights
    drop_path_scale = None if drop_path_scale is None else drop_path_scale.contiguous()
    return _run_forward(x, taps, bias, w1.to(dtype), b1, w2.to(dtype), b2, drop_path_scale)[0]
