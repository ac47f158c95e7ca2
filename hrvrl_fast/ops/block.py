"""Dispatch of `block` to a kernel or to its reference. `ops.reference.block` gives the formula."""

import torch
from torch import Tensor

from hrvrl_fast.ops.backends import should_use_kernel
from hrvrl_fast.ops.reference.block import BlockWeights, block_reference


def run_training_block(
    x: Tensor, weights: BlockWeights, dtype: torch.dtype, drop_path_scale: Tensor | None = None
) -> Tensor:
    """Compute `block_reference`, differentiably, with the fastest implementation for the device of `x`."""
    if dtype != torch.float32 and should_use_kernel("auto", "block", x.device, dtype, len(weights.depthwise)):
        from hrvrl_fast.ops.gpu.block import block_kernel

        return block_kernel(x, weights, dtype, drop_path_scale)
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        from hrvrl_fast.ops.cpu import backward, features

        if features.supports_dtype(dtype):
            return backward.run_differentiable_block(x, weights, dtype, drop_path_scale)
    return block_reference(x, weights, dtype, drop_path_scale)
