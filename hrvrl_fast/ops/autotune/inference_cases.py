"""The autotune cases of the encoder's operations. `shape` is that of the input map: (batch, rows, columns, width)."""

from collections.abc import Sequence
from functools import partial
from itertools import islice, product

import torch
from torch import Tensor

from hrvrl_fast.ops.autotune.case import AutotuneCase, RandomInputs, format_case_name
from hrvrl_fast.ops.gpu import depthwise, linear, mlp, stem
from hrvrl_fast.ops.gpu.launch import Operation, Tile, filter_tiles
from hrvrl_fast.ops.gpu.packed_depthwise import run_packed_depthwise
from hrvrl_fast.ops.reference import block
from hrvrl_fast.ops.reference.block import STEM_PATCH, Affine, BlockWeights, StemWeights
from hrvrl_fast.ops.reference.region_mask import region_mask_reference

Shape = tuple[int, int, int, int]


def get_stream_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the residual stream's type for products in `dtype`. bf16 has too few digits to accumulate the blocks."""
    return dtype if dtype == torch.float16 else torch.float32


def convert_block(weights: BlockWeights, dtype: torch.dtype) -> BlockWeights:
    """Return fp32 `weights` as the kernels read them. An fp16 b1 selects the packed GELU."""
    taps, bias, (w1, b1), (w2, b2) = weights
    taps, bias, b1 = (tensor.to(get_stream_dtype(dtype)) for tensor in (taps, bias, b1))
    return BlockWeights(depthwise.move_channels_last(taps), bias, Affine(w1.to(dtype), b1), Affine(w2.to(dtype), b2))


def create_stem_case(shape: Shape, dtype: torch.dtype, subsets: Sequence[int] | None = (1, 6)) -> AutotuneCase:
    """`shape` has the photographs' sides and the stem's width. With no `subsets`, there are no region bits."""
    stream = get_stream_dtype(dtype)

    def create_inputs(inputs: RandomInputs) -> tuple:
        width, pixels = shape[3], (max(shape[0] // len(subsets or [7]), 1), *shape[1:3])
        weights = StemWeights(inputs.draw_layer(3 * STEM_PATCH**2, width), *inputs.draw_normal(2, width))
        regions = inputs.draw_bytes(*pixels, below=4) + 1 if subsets else None
        return inputs.draw_bytes(*pixels, 3), regions, subsets or (7,), stem.pack_stem(weights)

    def run_reference(photos: Tensor, regions: Tensor | None, masks: Sequence[int], weights: stem.PackedStem) -> Tensor:
        return block.stem_reference(region_mask_reference(photos, regions, masks, torch.float32), weights.source)

    name = format_case_name("masked stem" if subsets else "stem", stream, shape)
    kernels = {f"fused {tile}": partial(stem.run_stem, dtype=stream, tile=tile) for tile in stem.STEM_TILES}
    return AutotuneCase(name, stream, create_inputs, run_reference, lambda *x: run_reference(*x).to(stream), kernels)


def _run_packed_block(x: Tensor, weights: BlockWeights, run_mlp: Operation) -> Tensor:
    return run_mlp(run_packed_depthwise(x, *weights[:2]), x, *weights[2:], normalize=True)


def _run_fp32_block(x: Tensor, weights: BlockWeights, run_mlp: Operation, tile: Tile) -> Tensor:
    return run_mlp(depthwise.run_depthwise_norm(x, *weights[:2], weights.expand.weight.dtype, tile), x, *weights[2:])


def create_block_case(shape: Shape, dtype: torch.dtype) -> AutotuneCase:
    """A candidate is a depthwise kernel and an MLP kernel, of which exactly one applies LayerNorm."""

    def create_inputs(inputs: RandomInputs) -> tuple:
        return inputs.draw_normal(*shape).to(get_stream_dtype(dtype)), convert_block(inputs.draw_block(shape[3]), dtype)

    mlps, tiles = mlp.get_mlp_kernels(shape[3], dtype), depthwise.get_depthwise_tiles(shape[3])
    kernels: dict[str, Operation] = {}
    if dtype == torch.float16:
        kernels = {f"packed, {name}": partial(_run_packed_block, run_mlp=run) for name, run in mlps.items()}
        mlps, tiles = dict(islice(mlps.items(), 1)), tiles[:1]  # every further candidate would need compiling
    for tile, (name, run) in product(tiles, mlps.items()):
        kernels[f"fp32 sums {tile}, {name}"] = partial(_run_fp32_block, run_mlp=run, tile=tile)
    reference, eager = (partial(block.block_reference, dtype=each) for each in (torch.float32, dtype))
    return AutotuneCase(format_case_name("block", dtype, shape), dtype, create_inputs, reference, eager, kernels)


def create_downsample_case(shape: Shape, dtype: torch.dtype) -> AutotuneCase:
    def create_inputs(inputs: RandomInputs) -> tuple:
        x = (inputs.draw_normal(*shape) + 1).to(get_stream_dtype(dtype))
        return x, inputs.draw_layer(4 * shape[3], 2 * shape[3], dtype)

    def run_eager(x: Tensor, layer: Affine) -> Tensor:
        return block.downsample_reference(x, layer, dtype).to(x.dtype)

    name, reference = (
        format_case_name("downsample", dtype, shape),
        partial(block.downsample_reference, dtype=torch.float32),
    )
    tiles = filter_tiles(*linear.LINEAR_TILES)
    kernels = {f"split {tile}": partial(linear.run_downsample, tile=tile) for tile in tiles}
    return AutotuneCase(name, dtype, create_inputs, reference, run_eager, kernels)
