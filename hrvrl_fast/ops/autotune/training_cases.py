"""The autotune cases of a training step's operations, forward and backward, at about the sizes of pretraining."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from hrvrl_fast.ops.autotune.case import AutotuneCase, RandomInputs, format_case_name
from hrvrl_fast.ops.gpu.block import block_kernel
from hrvrl_fast.ops.gpu.launch import Operation
from hrvrl_fast.ops.gpu.nt_xent import nt_xent_kernel
from hrvrl_fast.ops.gpu.region_mask import region_mask_kernel
from hrvrl_fast.ops.gpu.segmentation_loss import segmentation_loss_kernel
from hrvrl_fast.ops.reference.block import BlockWeights, block_reference
from hrvrl_fast.ops.reference.nt_xent import nt_xent_reference
from hrvrl_fast.ops.reference.region_mask import region_mask_reference
from hrvrl_fast.ops.reference.segmentation_loss import segmentation_loss_reference

BLOCK_VALUE_COUNT = 2**24  # in the block case's map: enough for kernel time to exceed launch overhead
# The reference block is timed eagerly, but training compiles it, which fuses its elementwise steps.
MIN_BLOCK_SPEEDUP = 1.3


def create_nt_xent_case(dtype: torch.dtype, width: int, count: int = 128) -> AutotuneCase:
    def create_inputs(inputs: RandomInputs) -> tuple:
        vectors = (functional.normalize(inputs.draw_normal(rows, width)) for rows in (count, count, 2 * count))
        return *(vector.to(dtype) for vector in vectors), 0.1

    name = format_case_name("nt-xent", dtype, (count, width))
    return AutotuneCase(name, dtype, create_inputs, nt_xent_reference, nt_xent_reference, {"fused": nt_xent_kernel}, 3)


def create_segmentation_loss_case(dtype: torch.dtype, width: int = 0, batch: int = 20, side: int = 256) -> AutotuneCase:
    def create_inputs(inputs: RandomInputs) -> tuple:
        logits, distance = (inputs.draw_normal(batch, n, n, 3).to(dtype).permute(0, 3, 1, 2) for n in (side, side // 2))
        target = (inputs.draw_bytes(*distance.shape, below=16) - 8.0).clamp(min=0) / 7
        return logits, distance, inputs.draw_bytes(batch, side, side, below=9), target

    def scale_loss(loss: Operation) -> Operation:
        """Scale the loss as a gradient scaler would, so that the gradients are not subnormal in fp16."""
        return lambda logits, distance, labels, target: loss(logits, labels, distance, target) * 1024

    name = format_case_name("segmentation loss", dtype, (batch, side, side))
    reference, kernel = scale_loss(segmentation_loss_reference), scale_loss(segmentation_loss_kernel)
    return AutotuneCase(name, dtype, create_inputs, reference, reference, {"fused": kernel}, 2)


def create_region_mask_case(dtype: torch.dtype, width: int = 0, batch: int = 16, side: int = 256) -> AutotuneCase:
    def create_inputs(inputs: RandomInputs) -> tuple:
        return inputs.draw_bytes(*shape, 3), inputs.draw_bytes(*shape, below=4) + 1, list(range(1, 8))

    shape, kernels = (batch, side, side), {"fused": partial(region_mask_kernel, dtype=dtype)}
    reference, eager = (partial(region_mask_reference, dtype=each) for each in (torch.float32, dtype))
    return AutotuneCase(format_case_name("region mask", dtype, shape), dtype, create_inputs, reference, eager, kernels)


def create_block_case(dtype: torch.dtype, width: int, batch: int = 0, sides: tuple = (32, 32)) -> AutotuneCase:
    shape = batch or BLOCK_VALUE_COUNT // (sides[0] * sides[1] * width), *sides, width

    def create_inputs(inputs: RandomInputs) -> tuple:
        return inputs.draw_normal(*shape), inputs.draw_block(width), dtype, inputs.draw_uniform(shape[0]) + 0.5

    def run_reference(x: torch.Tensor, weights: BlockWeights, _: torch.dtype, scale: torch.Tensor) -> torch.Tensor:
        return block_reference(x, weights, torch.float32, scale)

    name, kernels = format_case_name("training block", dtype, shape), {"fused": block_kernel}
    return AutotuneCase(name, dtype, create_inputs, run_reference, block_reference, kernels, 2, MIN_BLOCK_SPEEDUP)


CASE_FACTORIES: dict[str, Callable[[torch.dtype, int], AutotuneCase]] = {
    "nt_xent": create_nt_xent_case,
    "segmentation_loss": create_segmentation_loss_case,
    "region_mask": create_region_mask_case,
    "block": create_block_case,
}
