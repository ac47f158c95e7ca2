"""The depthwise convolution and LayerNorm of one tile, whose pixels are the rows of a scratch matrix [TILE, C]."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from hrvrl_fast.ops.cpu import simd
from hrvrl_fast.ops.cpu.features import LANES
from hrvrl_fast.ops.cpu.matmul import pad_to_vectors
from hrvrl_fast.ops.cpu.simd import fma, jit, load, load_channels, splat, store, sum_lanes
from hrvrl_fast.ops.reference.block import KERNEL_SIZE
from hrvrl_fast.runtime.llvm import get_element_pointer, intrinsic, load_unaligned
from hrvrl_fast.spec import NORM_EPS

TILE_HEIGHT, TILE_WIDTH = 8, 16
TILE = TILE_HEIGHT * TILE_WIDTH  # pixels in a tile
HALO = KERNEL_SIZE // 2
WINDOW_WIDTH = TILE_WIDTH + 2 * HALO
WINDOW = (TILE_HEIGHT + 2 * HALO) * WINDOW_WIDTH  # pixels in a tile and its halo; one vector each fits the L1 cache
TAPS = KERNEL_SIZE * KERNEL_SIZE
STRIP = LANES  # pixels that are accumulated in registers at once, which leaves registers for a row of 7 taps


class Tile(NamedTuple):
    image: int  # index in the batch
    top: int
    left: int
    height: int  # less than TILE_HEIGHT at the edge of the feature map
    width: int


@jit
def count_tiles(x: np.ndarray) -> int:
    return len(x) * -(-x.shape[1] // TILE_HEIGHT) * -(-x.shape[2] // TILE_WIDTH)


@jit
def get_tile(x: np.ndarray, index: int) -> Tile:
    """Return tile number `index` of the feature map `x` [B, H, W, C], in row-major order."""
    index, column = divmod(index, -(-x.shape[2] // TILE_WIDTH))
    image, row = divmod(index, -(-x.shape[1] // TILE_HEIGHT))
    top, left = row * TILE_HEIGHT, column * TILE_WIDTH
    return Tile(image, top, left, min(TILE_HEIGHT, x.shape[1] - top), min(TILE_WIDTH, x.shape[2] - left))


def pack_taps(weight: Tensor, bias: Tensor) -> np.ndarray:
    """Pack a depthwise `weight` [C, 1, 7, 7] and `bias` [C] as [ceil(C / LANES), 49 taps and the bias, LANES]."""
    taps = torch.from_numpy(pad_to_vectors(torch.cat([weight.flatten(1).T, bias[None]])))
    return taps.unflatten(1, (-1, LANES)).transpose(0, 1).contiguous().numpy()


@jit
def gather_window(x: np.ndarray, tile: Tile, channel: int, window: np.ndarray) -> None:
    """Copy LANES channels of `tile` and its halo from `x` to `window` [WINDOW, LANES], with zero padding."""
    for row in range(tile.height + 2 * HALO):
        map_y = tile.top + row - HALO
        for column in range(WINDOW_WIDTH):
            map_x = tile.left + column - HALO
            inside = 0 <= map_y < x.shape[1] and 0 <= map_x < x.shape[2]
            value = load_channels(x, (tile.image, map_y, map_x, channel)) if inside else splat(0)
            store(window, (row * WINDOW_WIDTH + column, 0), value)


@intrinsic
def _convolve_strip(_: Any, window: Any, window_index: Any, taps: Any, taps_index: Any) -> Any:
    """Return the convolution at STRIP adjacent pixels. Each input is loaded once for the 7 taps that use it."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        pixels, weights = (get_element_pointer(context, builder, signature.args[i:], arguments[i:]) for i in (0, 2))
        intp = context.get_value_type(types.intp)

        def load_vector(start: ir.Value, row: ir.Value, row_length: int, column: int) -> ir.Value:
            offset = builder.add(builder.mul(row, intp(row_length * LANES)), intp(column * LANES))
            return load_unaligned(builder, builder.gep(start, [offset]), simd.F32_VECTOR)

        sums = [cgutils.alloca_once_value(builder, load_vector(weights, intp(0), 0, TAPS)) for _ in range(STRIP)]
        with cgutils.for_range(builder, intp(KERNEL_SIZE)) as loop:
            row = [load_vector(weights, loop.index, KERNEL_SIZE, column) for column in range(KERNEL_SIZE)]
            for column in range(STRIP + KERNEL_SIZE - 1):
                value = load_vector(pixels, loop.index, WINDOW_WIDTH, column)
                for pixel in range(max(column - KERNEL_SIZE + 1, 0), min(column + 1, STRIP)):
                    result = simd.emit_multiply_add(builder, value, row[column - pixel], builder.load(sums[pixel]))
                    builder.store(result, sums[pixel])
        return context.make_tuple(builder, signature.return_type, [builder.load(pointer) for pointer in sums])

    return types.UniTuple(simd.VECTOR, STRIP)(window, window_index, taps, taps_index), generate_ir


@jit
def convolve_window(window: np.ndarray, tile: Tile, taps: np.ndarray, channel: int, out: np.ndarray) -> None:
    """Convolve a gathered `window` into the LANES columns of `out` [TILE, C] that start at `channel`."""
    for row in range(tile.height):
        for left in range(0, TILE_WIDTH, STRIP):
            sums = _convolve_strip(window, (row * WINDOW_WIDTH + left, 0), taps, (channel // LANES, 0, 0))
            for column in range(STRIP):
                store(out, (row * TILE_WIDTH + left + column, channel), sums[column])


@jit
def convolve_depthwise(x: np.ndarray, tile: Tile, taps: np.ndarray, window: np.ndarray, out: np.ndarray) -> None:
    """Convolve all channels of `tile` into `out` [TILE, C]. `window` is scratch space."""
    for channel in range(0, x.shape[3], LANES):
        gather_window(x, tile, channel, window)
        convolve_window(window, tile, taps, channel, out)


@jit
def compute_moments(values: np.ndarray, row_count: int, width: int, moments: np.ndarray) -> None:
    """Set `moments` [2, row_count] to each row's mean and 1 / standard deviation. Columns past `width` must be 0."""
    padding, inverse_width = np.float32(values.shape[1] - width), np.float32(1 / width)
    for row in range(row_count):
        sums = splat(0)
        for column in range(0, width, LANES):
            sums = sums + load(values, (row, column))
        moments[0, row] = sum_lanes(sums) * inverse_width
    for row in range(row_count):
        mean, squares = moments[0, row], splat(0)
        for column in range(0, width, LANES):
            centered = load(values, (row, column)) - mean
            squares = fma(centered, centered, squares)
        variance = max(sum_lanes(squares) - padding * mean * mean, np.float32(0)) * inverse_width
        moments[1, row] = np.float32(1) / np.sqrt(variance + np.float32(NORM_EPS))


@jit
def load_normalized(values: np.ndarray, moments: np.ndarray, row: int, column: int) -> Any:
    """Load the vector at values[row, column], after LayerNorm without its weight and bias."""
    return (load(values, (row, column)) - moments[0, row]) * moments[1, row]
