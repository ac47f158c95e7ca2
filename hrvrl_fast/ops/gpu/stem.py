# mypy: disable-error-code="no-untyped-def"
"""Region masking, normalisation, the 4 x 4 stem and its LayerNorm in one kernel, from uint8 to the first map.

A program reads its patches once and loops over the subsets, so no masked or normalised image reaches memory.
Normalisation is folded into the weights: W (scale p + shift) + b = (W scale) p + (W shift + b). The stem must be as
exact as fp32. Pixels are exact in fp16, so two fp16 products suffice: with the rounded weights and their remainder.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.launch import Tile, launch_kernel, pad_length
from hrvrl_fast.ops.gpu.linear import add_bias, load_tile, store_tile
from hrvrl_fast.ops.gpu.norm import normalize_rows
from hrvrl_fast.ops.gpu.region_mask import is_in_subset, load_region_bits, pack_subsets
from hrvrl_fast.ops.reference.block import STEM_PATCH, StemWeights
from hrvrl_fast.ops.reference.region_mask import check_inputs
from hrvrl_fast.spec import PIXEL_SCALE, PIXEL_SHIFT

SIDE = tl.constexpr(STEM_PATCH)
INPUTS = tl.constexpr(3 * STEM_PATCH**2)
WEIGHT_SCALE = tl.constexpr(2.0**12)  # keeps the weights' remainders out of fp16's subnormal range
STEM_TILES = Tile(64, 64, 4, 1), Tile(32, 64, 4, 1)  # patches, and a patch's 48 values with their padding


class PackedStem(NamedTuple):
    rounded: Tensor  # fp16 [C, 48]
    remainder: Tensor
    bias: Tensor  # fp32 [C]
    source: StemWeights


def pack_stem(weights: StemWeights) -> PackedStem:
    """Fold the pixel normalisation into the stem's weight, and split that into two fp16 terms."""
    matrix = weights.linear.weight.double()
    scale, shift = (matrix.new_tensor(values * STEM_PATCH**2) for values in (PIXEL_SCALE, PIXEL_SHIFT))
    scaled, bias = (matrix * scale * WEIGHT_SCALE.value).contiguous(), matrix @ shift + weights.linear.bias
    return PackedStem(scaled.half(), (scaled - scaled.half()).half(), bias.float(), weights)


@triton.jit(do_not_specialize=["subsets"])
def stem_forward(
    photos, regions, rounded, remainder, bias, norm_weight, norm_bias, out, patches, columns, subsets,
    SUBSETS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`patches` and `columns` count a photograph's patches, in total and per row."""
    tiles = tl.cdiv(patches, ROWS)
    photo = (tl.program_id(0) // tiles).to(tl.int64)
    patch = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    offset, channel = tl.arange(0, COLUMNS), tl.arange(0, PADDED)
    corner = ((patch // columns * SIDE * columns + patch % columns) * SIDE)[:, None]
    pixel = corner + (offset // (3 * SIDE) * SIDE * columns + offset // 3 % SIDE)[None, :]
    first, mask = photo * patches * SIDE * SIDE, (patch[:, None] < patches) & (offset[None, :] < INPUTS)
    value = tl.load(photos + first * 3 + (pixel * 3 + offset[None, :] % 3), mask, other=0).to(tl.float16)
    bits = load_region_bits(regions, first, pixel, mask)
    coarse = tl.trans(load_tile(rounded, channel, WIDTH, offset, INPUTS))
    fine = tl.trans(load_tile(remainder, channel, WIDTH, offset, INPUTS))
    for index in range(SUBSETS):
        masked = tl.where(is_in_subset(bits, subsets, index), value, tl.zeros_like(value))
        y = tl.dot(masked, coarse, tl.dot(masked, fine)) * (1 / WEIGHT_SCALE)
        y = normalize_rows(add_bias(y, bias, channel, WIDTH), WIDTH)
        y = add_bias(y * tl.load(norm_weight + channel, channel < WIDTH, other=0.0)[None, :], norm_bias, channel, WIDTH)
        store_tile(out + (photo * SUBSETS + index) * patches * WIDTH, y, patch, patches, channel, WIDTH)


def run_stem(
    photos: Tensor, regions: Tensor | None, subsets: Sequence[int], weights: PackedStem, dtype: torch.dtype, tile: Tile
) -> Tensor:
    """Photographs [B, H, W, 3] and region bits [B, H, W] to the map [B S, H / 4, W / 4, C] in `dtype`."""
    check_inputs(photos, regions, subsets)
    if any(side % STEM_PATCH for side in photos.shape[1:3]):
        raise ValueError(f"a photograph's sides must be multiples of {STEM_PATCH}, not {photos.shape[1:3]}")
    rows, columns, width = photos.shape[1] // STEM_PATCH, photos.shape[2] // STEM_PATCH, len(weights.bias)
    out = photos.new_empty(len(photos) * len(subsets), rows, columns, width, dtype=dtype)
    bits = None if regions is None else regions.contiguous()
    sizes = rows * columns, columns, pack_subsets(subsets), len(subsets), width, pad_length(width)
    grid, parameters = (len(photos) * triton.cdiv(rows * columns, tile.rows),), (*weights[:3], *weights.source[1:])
    launch_kernel(stem_forward, grid, photos.contiguous(), bits, *parameters, out, *sizes, **tile.options)
    return out
