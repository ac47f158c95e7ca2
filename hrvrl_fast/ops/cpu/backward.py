"""The block's gradients. Only the input is saved: the backward pass recomputes each tile while it is in cache.

With m = depthwise(x), y = norm(m), z = W1 y + b1, h = gelu(z), and g the gradient of the branch W2 h + b2:

    dz = (W2^T g) gelu'(z)      dW2 = g h^T      dW1 = dz y^T      dy = W1^T dz
    dm = (dy - mean(dy) - y mean(dy y)) / sigma                    dx = dout + depthwise(dm) with flipped taps

A task sums the weight gradients of one shard, a fixed range of tiles, so the result is bitwise reproducible.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hrvrl_fast.ops.cpu import forward, simd, tiles
from hrvrl_fast.ops.cpu.features import LANES
from hrvrl_fast.ops.cpu.gelu import gelu
from hrvrl_fast.ops.cpu.matmul import PANEL, WORD_BYTES, add_transposed, load_output, multiply_panel, pack_panels
from hrvrl_fast.ops.cpu.simd import allocate_scratch, fma, jit, load, load_channels, splat, store, store_channels
from hrvrl_fast.ops.cpu.threads import Launcher, claim_task
from hrvrl_fast.ops.cpu.tiles import HALO, TAPS, TILE, TILE_WIDTH, WINDOW, WINDOW_WIDTH, Tile, load_normalized
from hrvrl_fast.ops.reference.block import KERNEL_SIZE, Affine, BlockWeights
from hrvrl_fast.runtime.jit import jit_kernel


class Inputs(NamedTuple):
    """What the backward kernels read."""

    x: np.ndarray
    d_out: np.ndarray
    scales: np.ndarray  # [B], of drop path
    block: forward.Block
    expand_transposed: np.ndarray  # the panels of W1^T
    project_transposed: np.ndarray  # the panels of W2^T
    flipped_taps: np.ndarray


class ShardSums(NamedTuple):
    """The weight gradients of each shard."""

    expand: np.ndarray  # [shards, panels of 4C, C, PANEL], transposed
    project: np.ndarray  # [shards, panels of 4C, C, PANEL]
    expand_bias: np.ndarray  # [shards, 4C]
    project_bias: np.ndarray  # [shards, C padded to a multiple of LANES]
    taps: np.ndarray  # [shards, *shape of the packed taps], flipped


@jit
def _get_shard_tiles(x: np.ndarray, shard: int, shard_count: int) -> range:
    return range(tiles.count_tiles(x) * shard // shard_count, tiles.count_tiles(x) * (shard + 1) // shard_count)


@jit
def _load_pixel(x: np.ndarray, tile: Tile, row: int, channel: int) -> Any:
    """Load a vector of pixel number `row` of `tile`, or zeros if that pixel is outside the feature map."""
    y, column = row // TILE_WIDTH, row % TILE_WIDTH
    inside = y < tile.height and column < tile.width
    return load_channels(x, (tile.image, tile.top + y, tile.left + column, channel)) if inside else splat(0)


@jit
def _store_row_pair(rows: np.ndarray, paired: np.ndarray, row: int, column: int, offset: int, a: Any, b: Any) -> None:
    """Store two rows: in `rows` at `column` to reduce over channels, and in `paired` at `offset` over pixels."""
    store(rows, (row, column), a)
    store(rows, (row + 1, column), b)
    group = WORD_BYTES // paired.itemsize
    simd.store_rows(paired, (row // group, offset * group), a, b)


@jit
def _layer_norm_backward(dy: np.ndarray, m: np.ndarray, moments: np.ndarray, tile: Tile, dm: np.ndarray) -> None:
    width = dm.shape[3]
    for y in range(tile.height):
        for x in range(tile.width):
            row, total, dot = y * TILE_WIDTH + x, splat(0), splat(0)
            for channel in range(0, width, LANES):
                gradient = load(dy, (row, channel))
                total, dot = total + gradient, fma(gradient, load_normalized(m, moments, row, channel), dot)
            mean, projection = simd.sum_lanes(total) / np.float32(width), simd.sum_lanes(dot) / np.float32(width)
            for channel in range(0, width, LANES):
                gradient = load(dy, (row, channel)) - fma(load_normalized(m, moments, row, channel), projection, mean)
                store_channels(dm, (tile.image, tile.top + y, tile.left + x, channel), gradient * moments[1, row])


@jit_kernel
def _branch_backward_kernel(counter: np.ndarray, inputs: Inputs, sums: ShardSums, dm: np.ndarray) -> None:
    x, d_out, scales, (taps, expand, _), expand_transposed, project_transposed, _ = inputs
    width, dtype = x.shape[3], expand.panels.dtype
    window, m = allocate_scratch(WINDOW, LANES), allocate_scratch(TILE, width)
    dy, moments = allocate_scratch(TILE, width), allocate_scratch(2, TILE)
    products, dh = allocate_scratch(TILE, PANEL), allocate_scratch(TILE, PANEL)
    y, g = allocate_scratch(TILE, width, dtype), allocate_scratch(TILE, width, dtype)
    dz, group = allocate_scratch(TILE, 4 * width, dtype), WORD_BYTES // y.itemsize  # `group` rows share a word
    depth, y_width, h_width = TILE // group, y.shape[1] * group, PANEL * group
    y_paired, g_paired = allocate_scratch(depth, y_width, dtype), allocate_scratch(depth, y_width, dtype)
    h_paired, dz_paired = allocate_scratch(depth, h_width, dtype), allocate_scratch(depth, h_width, dtype)
    while True:
        shard = claim_task(counter)
        if shard >= len(sums.taps):
            return
        for index in _get_shard_tiles(x, shard, len(sums.taps)):
            tile = tiles.get_tile(x, index)
            if scales[tile.image] == 0:
                dm[tile.image, tile.top : tile.top + tile.height, tile.left : tile.left + tile.width] = 0
                continue
            tiles.convolve_depthwise(x, tile, taps, window, m)
            tiles.compute_moments(m, TILE, width, moments)
            for channel in range(0, width, LANES):
                bias = load(sums.project_bias, (shard, channel))
                for row in range(0, TILE, 2):
                    a, b = load_normalized(m, moments, row, channel), load_normalized(m, moments, row + 1, channel)
                    _store_row_pair(y, y_paired, row, channel, channel, a, b)
                    a = _load_pixel(d_out, tile, row, channel) * scales[tile.image]
                    b = _load_pixel(d_out, tile, row + 1, channel) * scales[tile.image]
                    _store_row_pair(g, g_paired, row, channel, channel, a, b)
                    bias = bias + (a + b)
                store(sums.project_bias, (shard, channel), bias)
            for start in range(0, 4 * width, PANEL):
                multiply_panel(y, TILE, expand.panels, start, 4 * width, products)
                for channel in multiply_panel(g, TILE, project_transposed, start, 4 * width, dh):
                    bias, offset = load(sums.expand_bias, (shard, channel)), channel - start
                    for row in range(0, TILE, 2):
                        upper, a = gelu(load_output(expand, products, row, start, channel))
                        lower, b = gelu(load_output(expand, products, row + 1, start, channel))
                        simd.store_rows(h_paired, (row // group, offset * group), upper, lower)
                        a, b = a * load(dh, (row, offset)), b * load(dh, (row + 1, offset))
                        _store_row_pair(dz, dz_paired, row, channel, offset, a, b)
                        bias = bias + (a + b)
                    store(sums.expand_bias, (shard, channel), bias)
                add_transposed(y_paired, dz_paired, 4 * width - start, sums.expand[shard, start // PANEL])
                add_transposed(g_paired, h_paired, 4 * width - start, sums.project[shard, start // PANEL])
            for start in range(0, width, PANEL):
                for channel in multiply_panel(dz, TILE, expand_transposed, start, width, products):
                    for row in range(TILE):
                        store(dy, (row, channel), load(products, (row, channel - start)))
            _layer_norm_backward(dy, m, moments, tile, dm)


@jit
def _add_tap_gradients(window: np.ndarray, pixels: np.ndarray, tile: Tile, sums: np.ndarray) -> None:
    """Add to sums[tap] the sum over pixels of x times dm at the offset of `tap`: the gradient of the flipped tap."""
    for tap_y in range(KERNEL_SIZE):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = splat(0)
        for y in range(tile.height):
            for column in range(TILE_WIDTH):
                x, first = load(pixels, (y * TILE_WIDTH + column, 0)), ((y + tap_y) * WINDOW_WIDTH + column) * LANES
                s0 = fma(x, load(window, (0, first)), s0)
                s1 = fma(x, load(window, (0, first + LANES)), s1)
                s2 = fma(x, load(window, (0, first + 2 * LANES)), s2)
                s3 = fma(x, load(window, (0, first + 3 * LANES)), s3)
                s4 = fma(x, load(window, (0, first + 4 * LANES)), s4)
                s5 = fma(x, load(window, (0, first + 5 * LANES)), s5)
                s6 = fma(x, load(window, (0, first + 6 * LANES)), s6)
        for tap_x, value in enumerate((s0, s1, s2, s3, s4, s5, s6)):
            store(sums, (tap_y * KERNEL_SIZE + tap_x, 0), load(sums, (tap_y * KERNEL_SIZE + tap_x, 0)) + value)


@jit_kernel
def _depthwise_backward_kernel(
    counter: np.ndarray, inputs: Inputs, dm: np.ndarray, sums: np.ndarray, dx: np.ndarray
) -> None:
    x, d_out, flipped_taps = inputs.x, inputs.d_out, inputs.flipped_taps
    window, pixels = allocate_scratch(WINDOW, LANES), allocate_scratch(TILE, LANES)
    d_branch = allocate_scratch(TILE, x.shape[3])
    while True:
        shard = claim_task(counter)
        if shard >= len(sums):
            return
        for tile_index in _get_shard_tiles(x, shard, len(sums)):
            tile = tiles.get_tile(x, tile_index)
            for channel in range(0, x.shape[3], LANES):
                tiles.gather_window(dm, tile, channel, window)
                tiles.convolve_window(window, tile, flipped_taps, channel, d_branch)
                d_taps = sums[shard, channel // LANES]
                bias = load(d_taps, (TAPS, 0))
                for row in range(tile.height * TILE_WIDTH):
                    store(pixels, (row, 0), _load_pixel(x, tile, row, channel))
                    bias = bias + load(window, ((row // TILE_WIDTH + HALO) * WINDOW_WIDTH + row % TILE_WIDTH + HALO, 0))
                store(d_taps, (TAPS, 0), bias)
                _add_tap_gradients(window, pixels, tile, d_taps)
            for y in range(tile.height):
                for column in range(tile.width):
                    for channel in range(0, x.shape[3], LANES):
                        index = tile.image, tile.top + y, tile.left + column, channel
                        gradient = load_channels(d_out, index) + load(d_branch, (y * TILE_WIDTH + column, channel))
                        store_channels(dx, index, gradient)


class _BlockFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(x, scales, *tensors)
        weights = BlockWeights(tensors[0], tensors[1], Affine(*tensors[2:4]), Affine(*tensors[4:]))
        ctx.dtype, ctx.block, launcher = dtype, forward.pack_block(weights, dtype), Launcher(torch.get_num_threads())
        return torch.from_numpy(forward.run_block(x.numpy(), ctx.block, launcher, scales.numpy()))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, scales, taps, bias, expand, _, project, _ = ctx.saved_tensors
        width, block, launcher = len(bias), ctx.block, Launcher(torch.get_num_threads())
        w1t, w2t = (pack_panels(weight.to(ctx.dtype).T) for weight in (expand, project))
        flipped_taps = tiles.pack_taps(taps.flip(2, 3), torch.zeros(width))
        inputs = Inputs(x.numpy(), d_out.contiguous().numpy(), scales.numpy(), block, w1t, w2t, flipped_taps)
        shard_count = min(launcher.thread_count, -(-x.shape[:3].numel() // TILE))
        panel_shape = len(block.expand.panels), width, PANEL
        shapes = panel_shape, panel_shape, block.expand.bias.shape, block.project.bias.shape, block.taps.shape
        sums = ShardSums(*(torch.zeros(shard_count, *shape).numpy() for shape in shapes))
        dm, dx = launcher.allocate(x.shape, np.float32), launcher.allocate(x.shape, np.float32)
        launcher.run_kernel(_branch_backward_kernel, inputs, sums, dm)
        launcher.run_kernel(_depthwise_backward_kernel, inputs, dm, sums.taps, dx)

        dw1, dw2, db1, db2, d_taps = (torch.from_numpy(shards).sum(0) for shards in sums)
        dw1, dw2 = dw1.mT.flatten(0, 1)[: 4 * width], dw2.transpose(0, 1).flatten(1)[:, : 4 * width]
        d_taps = d_taps.mT.flatten(0, 1)[:width]
        d_depthwise = d_taps[:, :TAPS].flip(1).reshape(taps.shape)
        return torch.from_numpy(dx), None, None, d_depthwise, d_taps[:, TAPS], dw1, db1, dw2, db2[:width]


def run_differentiable_block(
    x: Tensor, weights: BlockWeights, dtype: torch.dtype, drop_path_scale: Tensor | None = None
) -> Tensor:
    """Compute `ops.reference.block.block_reference` for fp32 `x` [B, H, W, C], with matrix products in `dtype`."""
    scales = torch.ones(len(x)) if drop_path_scale is None else drop_path_scale
    tensors = weights.depthwise, weights.depthwise_bias, *weights.expand, *weights.project
    return _BlockFunction.apply(x.contiguous(), scales, dtype, *tensors)
