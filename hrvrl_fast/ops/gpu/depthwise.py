# mypy: disable-error-code="no-untyped-def,assignment,var-annotated"
"""The depthwise 7 x 7 convolution with fp32 sums: fused with LayerNorm, and its two gradients.

    z[y, x, c]          = b[c] + sum_ij k[i, j, c] in[y + i - 3, x + j - 3, c]
    d loss / d in       = the same sum over d loss / d z, with k flipped
    d loss / d k[i,j,c] = sum over images and pixels of in[y + i - 3, x + j - 3, c] (d loss / d z)[y, x, c]

Loading the input of each tap would cost one load per product, and L1 delivers a quarter as many values as the
cores multiply. A thread therefore holds a column of outputs in registers, as a tuple with a tensor for each row:
14 loads feed the 56 products of 8 rows. A width is 3 or 5 equal chunks of a power of two, so no lane is padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.launch import Tile, get_chunk_width, launch_kernel
from hrvrl_fast.ops.gpu.norm import EPS
from hrvrl_fast.ops.reference.block import KERNEL_SIZE

SIDE, HALO = tl.constexpr(KERNEL_SIZE), tl.constexpr(KERNEL_SIZE // 2)
GRADIENT_THREAD_COUNT = 2**17  # enough to fill a large GPU, and few enough for the partial sums to stay in L2


def get_depthwise_tiles(width: int) -> tuple[Tile, ...]:
    """Output pixels of a program, default first. A thread holds 32 to 96 sums."""
    chunk = get_chunk_width(width)
    if width // chunk > 3:
        return Tile(8, 256 // chunk, 4, 1), Tile(4, 256 // chunk, 2, 1)
    columns = max(512 // chunk, 8)  # a narrower tile would read mostly its neighbours' pixels
    return Tile(8, columns, columns * chunk // 128, 1), Tile(4, 512 // chunk, 4, 1)


@triton.jit
def _locate_tile(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's first row and its columns, both [COLUMNS, 1], and the batch's index of the row's first pixel."""
    column_tiles, row_tiles = tl.cdiv(columns, COLUMNS), tl.cdiv(rows, ROWS)
    band = tl.program_id(0) // column_tiles
    top, column = band % row_tiles * ROWS, tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first = ((band // row_tiles).to(tl.int64) * rows + top) * columns
    return top + tl.zeros_like(column), column, first  # the interpreter cannot broadcast a scalar comparison to a mask


@triton.jit
def _apply_taps(x, taps, start, top, column, channel, rows, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """One chunk of channels: ROWS sums [COLUMNS, CHUNK] that begin at `start`. `x` points at row `top`."""
    sums = ()
    for _ in tl.static_range(ROWS):
        sums += (start,)
    for j in range(SIDE):
        source = column + j - HALO
        inside = (source >= 0) & (source < columns)
        inputs, weights, updated = (), (), ()
        for row in tl.static_range(-HALO, ROWS + HALO):
            pointers = x + row * columns * WIDTH + (source * WIDTH + channel)
            inputs += (tl.load(pointers, inside & (top + row >= 0) & (top + row < rows), other=0.0).to(tl.float32),)
        for i in tl.static_range(SIDE):
            weights += (tl.load(taps + (i * SIDE + j) * WIDTH + tl.broadcast_to(channel, start.shape)).to(tl.float32),)
        for row in tl.static_range(ROWS):
            total = sums[row]
            for i in tl.static_range(SIDE):
                total = tl.fma(inputs[row + i], weights[i], total)
            updated += (total,)
        sums = updated
    return sums


@triton.jit
def depthwise_norm_forward(
    x, taps, bias, out, inverse_std, rows, columns,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    top, column, first = _locate_tile(rows, columns, ROWS, COLUMNS)
    lane = tl.arange(0, CHUNK)[None, :]
    chunks = ()
    for base in tl.static_range(0, WIDTH, CHUNK):
        start = tl.load(bias + base + tl.broadcast_to(lane, (COLUMNS, CHUNK))).to(tl.float32)
        chunks += (_apply_taps(x + first * WIDTH, taps, start, top, column, base + lane, rows, columns, WIDTH, ROWS),)
    for row in tl.static_range(ROWS):
        total, squares = tl.zeros((COLUMNS, CHUNK), tl.float32), tl.zeros((COLUMNS, CHUNK), tl.float32)
        for index in tl.static_range(WIDTH // CHUNK):
            total += chunks[index][row]
        mean = tl.sum(total, 1)[:, None] * (1 / WIDTH)
        for index in tl.static_range(WIDTH // CHUNK):
            squares += (chunks[index][row] - mean) * (chunks[index][row] - mean)
        scale = tl.rsqrt(tl.sum(squares, 1)[:, None] * (1 / WIDTH) + EPS)
        pixel, mask = first + row * columns + column, (top + row < rows) & (column < columns)
        for index in tl.static_range(WIDTH // CHUNK):
            tl.store(out + pixel * WIDTH + index * CHUNK + lane, (chunks[index][row] - mean) * scale, mask)
        if inverse_std is not None:
            tl.store(inverse_std + pixel, scale, mask)


@triton.jit
def depthwise_backward_input(
    gradient, flipped, residual, out, rows, columns,
    WIDTH: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    top, column, first = _locate_tile(rows, columns, ROWS, COLUMNS)
    channel, zero = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[None, :], tl.zeros((COLUMNS, CHUNK), tl.float32)
    sums = _apply_taps(gradient + first * WIDTH, flipped, zero, top, column, channel, rows, columns, WIDTH, ROWS)
    for row in tl.static_range(ROWS):
        offset, mask = (first + row * columns + column) * WIDTH + channel, (top + row < rows) & (column < columns)
        tl.store(out + offset, sums[row] + tl.load(residual + offset, mask, other=0.0), mask)


@triton.jit(do_not_specialize=["batch"])
def depthwise_backward_taps(
    x, gradient, partial, batch, columns,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A thread walks down a column of several images with 49 running sums: 8 loads feed 49 products."""
    channel = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)[None, :]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    offset, pitch, zero = column * WIDTH + channel, columns * WIDTH, tl.zeros((COLUMNS, CHUNK), tl.float32)
    sums = ()
    for _ in tl.static_range(SIDE * SIDE):
        sums += (zero,)
    image = tl.program_id(2).to(tl.int64)
    while image < batch:
        window = (zero, zero, zero, zero, zero, zero, zero)  # the gradient at rows row + 3, ..., row - 3
        for row in range(-HALO, HEIGHT):
            start = (image * HEIGHT + row) * pitch
            below = tl.load(gradient + start + HALO * pitch + offset, (column < columns) & (row + HALO < HEIGHT), 0.0)
            window = (below.to(tl.float32), window[0], window[1], window[2], window[3], window[4], window[5])
            updated = ()
            for j in tl.static_range(SIDE):
                inside = (column + j >= HALO) & (column + j - HALO < columns) & (row >= 0)
                value = tl.load(x + start + offset + (j - HALO) * WIDTH, inside, other=0.0)
                for i in tl.static_range(SIDE):
                    updated += (tl.fma(value, window[i], sums[j * SIDE + i]),)
            sums = updated
        image += tl.num_programs(2)
    out = partial + tl.program_id(2).to(tl.int64) * SIDE * SIDE * pitch + offset
    for tap in tl.static_range(SIDE * SIDE):
        tl.store(out + tap * pitch, sums[tap], column < columns)


def move_channels_last(weight: Tensor) -> Tensor:
    """The same [C, 1, 7, 7] weight with its channels adjacent in memory, as the kernels read it."""
    return weight.movedim(0, 3).contiguous().movedim(3, 0)


def _count_programs(x: Tensor, tile: Tile) -> int:
    return len(x) * triton.cdiv(x.shape[1], tile.rows) * triton.cdiv(x.shape[2], tile.columns)


def run_depthwise_norm(
    x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, tile: Tile, inverse_std: Tensor | None = None
) -> Tensor:
    """Return the normalised convolution of `x` [B, H, W, C]. `inverse_std` [B, H, W] receives LayerNorm's r."""
    out = x.new_empty(x.shape, dtype=dtype)
    tensors, grid = (x.contiguous(), move_channels_last(weight), bias.contiguous(), out), (_count_programs(x, tile),)
    sizes = *x.shape[1:], get_chunk_width(x.shape[3])
    launch_kernel(depthwise_norm_forward, grid, *tensors, inverse_std, *sizes, **tile.options)
    return out


def compute_input_gradient(gradient: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    """The gradient of the convolution's input, added to the fp32 `residual`."""
    out, width = residual.new_empty(residual.shape), gradient.shape[3]
    chunk = min(get_chunk_width(width), 32)
    tile = Tile(8, 512 // chunk, 4, 1)
    grid = _count_programs(gradient, tile), width // chunk
    arguments = gradient, move_channels_last(weight.flip(2, 3)), residual.contiguous(), out, *out.shape[1:], chunk
    launch_kernel(depthwise_backward_input, grid, *arguments, **tile.options)
    return out


def compute_weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """Return the weight's gradient [C, 1, 7, 7], from the output's gradient and the input `x`, both [B, H, W, C]."""
    batch, rows, columns, width = x.shape
    chunk, groups = min(get_chunk_width(width), 32), min(batch, triton.cdiv(GRADIENT_THREAD_COUNT, columns * width))
    strip = 256 // chunk
    partial = x.new_empty(groups, KERNEL_SIZE, KERNEL_SIZE, columns, width)  # column tap, then row tap
    grid, sizes = (width // chunk, triton.cdiv(columns, strip), groups), (batch, columns, rows, width, chunk, strip)
    launch_kernel(depthwise_backward_taps, grid, x.contiguous(), gradient, partial, *sizes)
    return partial.sum((0, 3)).permute(2, 1, 0).contiguous().view(width, 1, KERNEL_SIZE, KERNEL_SIZE)
