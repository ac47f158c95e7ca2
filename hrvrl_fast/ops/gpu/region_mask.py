# mypy: disable-error-code="no-untyped-def"
"""Region masking and normalisation. A program reads its bytes of a photograph once, and writes them in every subset."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.launch import launch_kernel
from hrvrl_fast.regions import BACKGROUND
from hrvrl_fast.spec import PIXEL_SCALE, PIXEL_SHIFT

TILE_SIZE = 1024  # values
RED_SCALE, GREEN_SCALE, BLUE_SCALE = map(tl.constexpr, PIXEL_SCALE)
RED_SHIFT, GREEN_SHIFT, BLUE_SHIFT = map(tl.constexpr, PIXEL_SHIFT)
NO_REGIONS = tl.constexpr(BACKGROUND)


def pack_subsets(subsets: Sequence[int]) -> int:
    """Up to eight subsets in one integer, three bits each, so that no list has to be copied to the device."""
    return sum(subset << 3 * index for index, subset in enumerate(subsets))


@triton.jit
def load_region_bits(regions, first, pixel, mask):
    """The region bits of some pixels of the photograph that begins at pixel `first` of the batch."""
    if regions is None:
        bits = tl.full(pixel.shape, NO_REGIONS, tl.uint8)
    else:
        bits = tl.load(regions + first + pixel, mask, other=0)
    return bits


@triton.jit
def is_in_subset(bits, subsets, index):
    """Whether pixels belong to the subset at `index` of the packed `subsets`."""
    return (bits & ((subsets >> 3 * index) & 7).to(tl.uint8)) != 0


@triton.jit(do_not_specialize=["subsets"])
def region_mask_forward(photos, regions, out, pixels, subsets, SUBSETS: tl.constexpr, TILE_SIZE: tl.constexpr):
    tiles = tl.cdiv(3 * pixels, TILE_SIZE)
    photo = (tl.program_id(0) // tiles).to(tl.int64)
    offset = tl.program_id(0) % tiles * TILE_SIZE + tl.arange(0, TILE_SIZE)  # within one photograph, so int32 suffices
    channel, mask = offset % 3, offset < 3 * pixels
    scale = tl.where(channel == 0, RED_SCALE, tl.where(channel == 1, GREEN_SCALE, BLUE_SCALE))
    black = tl.where(channel == 0, RED_SHIFT, tl.where(channel == 1, GREEN_SHIFT, BLUE_SHIFT))
    value = tl.load(photos + photo * 3 * pixels + offset, mask, other=0).to(tl.float32) * scale + black
    bits = load_region_bits(regions, photo * pixels, offset // 3, mask)
    for index in tl.static_range(SUBSETS):
        masked = tl.where(is_in_subset(bits, subsets, index), value, black)
        tl.store(out + (photo * SUBSETS + index) * 3 * pixels + offset, masked, mask)


def _allocate_output(photos: Tensor, regions: Tensor | None, subsets: list[int], dtype: torch.dtype) -> Tensor:
    return photos.new_empty(photos.shape[0] * len(subsets), *photos.shape[1:], dtype=dtype)


@torch.library.custom_op("hrvrl::region_mask", mutates_args=())
def region_mask_kernel(photos: Tensor, regions: Tensor | None, subsets: list[int], dtype: torch.dtype) -> Tensor:
    out, pixels = _allocate_output(photos, regions, subsets, dtype), photos.shape[1] * photos.shape[2]
    bits = None if regions is None else regions.contiguous()
    grid, sizes = (len(photos) * triton.cdiv(3 * pixels, TILE_SIZE),), (len(subsets), TILE_SIZE)
    launch_kernel(region_mask_forward, grid, photos.contiguous(), bits, out, pixels, pack_subsets(subsets), *sizes)
    return out


region_mask_kernel.register_fake(_allocate_output)
