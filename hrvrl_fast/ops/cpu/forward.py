"""The forward pass of the stem, the downsampling layer and the block, each as one kernel.

In every kernel, `prenorm` [pixels, C] is the input of LayerNorm, and `sums` [TILE, PANEL] is one panel of a product.
"""

from typing import NamedTuple

import numpy as np
import torch

from hrvrl_fast.ops.cpu import matmul, tiles
from hrvrl_fast.ops.cpu.features import LANES
from hrvrl_fast.ops.cpu.gelu import gelu
from hrvrl_fast.ops.cpu.matmul import PANEL, Linear, load_output, multiply_panel, pack_linear, store_input
from hrvrl_fast.ops.cpu.simd import allocate_scratch, fma, load, load_channels, store, store_channels
from hrvrl_fast.ops.cpu.threads import Launcher, claim_task
from hrvrl_fast.ops.cpu.tiles import TILE, TILE_WIDTH, compute_moments, get_tile, load_normalized
from hrvrl_fast.ops.reference.block import STEM_PATCH, BlockWeights, StemWeights
from hrvrl_fast.regions import BACKGROUND, WHOLE
from hrvrl_fast.runtime.jit import jit_kernel
from hrvrl_fast.spec import PIXEL_SCALE, PIXEL_SHIFT

PATCH_ROW = 3 * STEM_PATCH  # values in one row of the stem's RGB patch


class Stem(NamedTuple):
    linear: Linear
    norm_weight: np.ndarray
    norm_bias: np.ndarray
    width: int  # output channels


class Block(NamedTuple):
    taps: np.ndarray
    expand: Linear
    project: Linear


def pack_stem(weights: StemWeights, from_bytes: bool = True) -> Stem:
    """Pack the stem. `from_bytes` folds in the normalisation: W (p scale + shift) + b = W scale p + W shift + b."""
    (weight, bias), *norm = weights
    if from_bytes:
        scale, shift = torch.tensor([PIXEL_SCALE, PIXEL_SHIFT], dtype=torch.float64).repeat(1, STEM_PATCH**2)
        weight, bias = weight * scale, bias + (weight * shift).sum(1)
    norm_weight, norm_bias = map(matmul.pad_to_vectors, norm)
    return Stem(pack_linear(weight, bias, torch.float32), norm_weight, norm_bias, len(bias))


def pack_block(weights: BlockWeights, dtype: torch.dtype) -> Block:
    """Pack a block for matrix products in the float type `dtype`."""
    taps = tiles.pack_taps(weights.depthwise, weights.depthwise_bias)
    return Block(taps, pack_linear(*weights.expand, dtype), pack_linear(*weights.project, dtype))


@jit_kernel
def _stem_kernel(
    counter: np.ndarray, photo: np.ndarray, bits: np.ndarray, subset: int, stem: Stem, out: np.ndarray
) -> None:
    width = out.shape[3]
    patches, prenorm = allocate_scratch(TILE, STEM_PATCH * PATCH_ROW), allocate_scratch(TILE, width)
    sums, moments = allocate_scratch(TILE, PANEL), allocate_scratch(2, TILE)
    line = np.zeros(TILE_WIDTH * PATCH_ROW + LANES, np.float32)
    while True:
        tile = get_tile(out, claim_task(counter))
        if tile.image >= len(out):
            return
        row_count, top, left = tile.height * TILE_WIDTH, tile.top * STEM_PATCH, tile.left * STEM_PATCH
        for y in range(tile.height * STEM_PATCH):
            pixels, row_bits = photo[top + y, 3 * left :], bits[top + y, left:]
            for x in range(tile.width * STEM_PATCH):
                visible = np.float32(row_bits[x] & subset != 0)
                for color in range(3):
                    line[3 * x + color] = np.float32(pixels[3 * x + color]) * visible
            for x in range(TILE_WIDTH):
                for i in range(PATCH_ROW):
                    patches[y // STEM_PATCH * TILE_WIDTH + x, y % STEM_PATCH * PATCH_ROW + i] = line[x * PATCH_ROW + i]
        for start in range(0, width, PANEL):
            for channel in multiply_panel(patches, row_count, stem.linear.panels, start, width, sums):
                for row in range(row_count):
                    store(prenorm, (row, channel), load_output(stem.linear, sums, row, start, channel))
        compute_moments(prenorm, row_count, width, moments)
        for y in range(tile.height):
            for x in range(tile.width):
                for channel in range(0, width, LANES):
                    value = load_normalized(prenorm, moments, y * TILE_WIDTH + x, channel)
                    value = fma(value, load(stem.norm_weight, (channel,)), load(stem.norm_bias, (channel,)))
                    store_channels(out, (0, tile.top + y, tile.left + x, channel), value)


def run_stem(
    photo: np.ndarray, stem: Stem, launcher: Launcher, bits: np.ndarray | None = None, subset: int = WHOLE
) -> np.ndarray:
    """Map `photo` [H, W, 3] to fp32 [1, H / 4, W / 4, C]. Pixels whose region `bits` are not in `subset` are black."""
    height, width, _ = photo.shape
    bits = np.full((height, width), BACKGROUND, np.uint8) if bits is None else bits
    out = launcher.allocate((1, height // STEM_PATCH, width // STEM_PATCH, stem.width), np.float32)
    launcher.run_kernel(_stem_kernel, photo.reshape(height, -1), bits, subset, stem, out)
    return out


@jit_kernel
def _downsample_kernel(counter: np.ndarray, x: np.ndarray, linear: Linear, out: np.ndarray) -> None:
    in_width, width = x.shape[3], out.shape[3]
    prenorm, moments = allocate_scratch(4 * TILE_WIDTH, in_width), allocate_scratch(2, 4 * TILE_WIDTH)
    patches, sums = allocate_scratch(TILE, 4 * in_width + LANES, linear.panels.dtype), allocate_scratch(TILE, PANEL)
    while True:
        tile = get_tile(out, claim_task(counter))
        if tile.image >= len(out):
            return
        for y in range(tile.height):
            for pixel in range(4 * tile.width):  # the four pixels of each 2 x 2 patch are consecutive
                map_y, map_x = 2 * (tile.top + y) + pixel // 2 % 2, 2 * (tile.left + pixel // 4) + pixel % 2
                for channel in range(0, in_width, LANES):
                    store(prenorm, (pixel, channel), load_channels(x, (tile.image, map_y, map_x, channel)))
            compute_moments(prenorm, 4 * tile.width, in_width, moments)
            for pixel in range(4 * tile.width):  # ascending, so that each overwrites the padding of the previous one
                for channel in range(0, in_width, LANES):
                    index = y * TILE_WIDTH + pixel // 4, pixel % 4 * in_width + channel
                    store(patches, index, load_normalized(prenorm, moments, pixel, channel))
        for start in range(0, width, PANEL):
            for channel in multiply_panel(patches, tile.height * TILE_WIDTH, linear.panels, start, width, sums):
                for y in range(tile.height):
                    for column in range(tile.width):
                        value = load_output(linear, sums, y * TILE_WIDTH + column, start, channel)
                        store_channels(out, (tile.image, tile.top + y, tile.left + column, channel), value)


def run_downsample(x: np.ndarray, linear: Linear, launcher: Launcher) -> np.ndarray:
    """Apply LayerNorm and a 2 x 2 convolution of stride 2: fp32 [B, H, W, C] to [B, H / 2, W / 2, 2 C]."""
    out = launcher.allocate((len(x), x.shape[1] // 2, x.shape[2] // 2, 2 * x.shape[3]), np.float32)
    launcher.run_kernel(_downsample_kernel, x, linear, out)
    return out


@jit_kernel
def _block_kernel(counter: np.ndarray, x: np.ndarray, block: Block, scales: np.ndarray, out: np.ndarray) -> None:
    width, (taps, expand, project), dtype = x.shape[3], block, block.expand.panels.dtype
    window, prenorm = allocate_scratch(tiles.WINDOW, LANES), allocate_scratch(TILE, width)
    normed, hidden = allocate_scratch(TILE, width, dtype), allocate_scratch(TILE, 4 * width, dtype)
    sums, moments = allocate_scratch(TILE, PANEL), allocate_scratch(2, TILE)
    while True:
        tile = get_tile(x, claim_task(counter))
        if tile.image >= len(x):
            return
        row_count = tile.height * TILE_WIDTH
        tiles.convolve_depthwise(x, tile, taps, window, prenorm)
        compute_moments(prenorm, row_count, width, moments)
        for channel in range(0, width, LANES):
            for row in range(row_count):
                store_input(expand, normed, row, channel, load_normalized(prenorm, moments, row, channel))
        for start in range(0, 4 * width, PANEL):
            for channel in multiply_panel(normed, row_count, expand.panels, start, 4 * width, sums):
                for row in range(row_count):
                    store_input(project, hidden, row, channel, gelu(load_output(expand, sums, row, start, channel))[0])
        for start in range(0, width, PANEL):
            for channel in multiply_panel(hidden, row_count, project.panels, start, width, sums):
                for y in range(tile.height):
                    for column in range(tile.width):
                        index = tile.image, tile.top + y, tile.left + column, channel
                        branch = load_output(project, sums, y * TILE_WIDTH + column, start, channel)
                        store_channels(out, index, fma(branch, scales[tile.image], load_channels(x, index)))


def run_block(x: np.ndarray, block: Block, launcher: Launcher, drop_path_scale: np.ndarray | None = None) -> np.ndarray:
    """Return x + drop_path_scale * branch(x), for fp32 `x` [B, H, W, C] and `drop_path_scale` [B] (default 1)."""
    out = launcher.allocate(x.shape, np.float32)
    scales = np.ones(len(x), np.float32) if drop_path_scale is None else drop_path_scale
    launcher.run_kernel(_block_kernel, x, block, scales, out)
    return out
