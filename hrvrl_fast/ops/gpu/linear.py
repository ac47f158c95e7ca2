# mypy: disable-error-code="no-untyped-def"
"""Matrix products with the block's elementwise work in their epilogues. Operands have 16 bits; sums are in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hrvrl_fast.ops.gpu.gelu import activate_hidden, gelu, gelu_derivative
from hrvrl_fast.ops.gpu.launch import Tile, get_chunk_width, launch_kernel
from hrvrl_fast.ops.gpu.norm import normalize_patches
from hrvrl_fast.ops.reference.block import Affine

# Pixels and outputs. The small tile is for few pixels.
LINEAR_TILES = Tile(128, 128, 8, 3), Tile(128, 128, 8, 3, True), Tile(64, 64, 4, 3)
BACKWARD_TILE = Tile(128, 64, 8, 3)


@triton.jit
def load_tile(base, row, rows, column, WIDTH: tl.constexpr):
    """Load the given rows and columns of a [rows, WIDTH] matrix, with zeros beyond its edges.

    With `rows` None, every row must exist. If the tile's width divides WIDTH, every column must exist.
    """
    mask = (column[None, :] < WIDTH) | (WIDTH // column.shape[0] * column.shape[0] == WIDTH)
    if rows is not None:
        mask = mask & (row[:, None] < rows)
    return tl.load(base + row[:, None] * WIDTH + column[None, :], mask, other=0.0)


@triton.jit
def store_tile(base, value, row, rows, column, WIDTH: tl.constexpr):
    tl.store(base + row[:, None] * WIDTH + column[None, :], value, (row[:, None] < rows) & (column[None, :] < WIDTH))


@triton.jit
def add_bias(x, bias, column, WIDTH: tl.constexpr):
    return x + tl.load(bias + column, column < WIDTH, other=0.0).to(tl.float32)[None, :]


@triton.jit
def locate_rows(index, total, ROWS: tl.constexpr):
    """Return tile `index`'s first row as int64, and its relative row indices and valid row count as int32."""
    first = index.to(tl.int64) * ROWS
    return first, tl.arange(0, ROWS), tl.minimum(total - first, ROWS).to(tl.int32)


@triton.jit
def add_residual(branch, residual, branch_scale, first, pixel, pixels, area, column, WIDTH: tl.constexpr):
    """Return residual + branch_scale * branch. `branch_scale` has a drop path factor per image of `area` pixels."""
    if branch_scale is not None:
        image = ((first % area).to(tl.int32) + pixel) // area
        branch *= tl.load(branch_scale + first // area + image, pixel < pixels, other=0.0)[:, None]
    return branch.to(residual.dtype.element_ty) + load_tile(residual + first * WIDTH, pixel, pixels, column, WIDTH)


@triton.jit
def _locate_tile(total, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adjacent programs have the same pixels, so that those are read from device memory once."""
    column_tiles: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    first, pixel, pixels = locate_rows(tl.program_id(0) // column_tiles, total, ROWS)
    return first, pixel, pixels, tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _dot_tiles(x, weight, pixel, pixels, output, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr):
    sums = tl.zeros((pixel.shape[0], output.shape[0]), tl.float32)
    for start in range(0, INPUTS, STEP):
        inputs = start + tl.arange(0, STEP)
        matrix = load_tile(weight, output, OUTPUTS, inputs, INPUTS)
        sums = tl.dot(load_tile(x, pixel, pixels, inputs, INPUTS), tl.trans(matrix), sums)
    return sums


@triton.jit
def linear_forward(
    bias, x, weight, residual, branch_scale, out, total, area,
    GELU: tl.constexpr, TMA: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With TMA, `x`, `weight` and `out` are tensor descriptors."""
    first, pixel, pixels, output = _locate_tile(total, OUTPUTS, ROWS, COLUMNS)
    if TMA:
        top, left = first.to(tl.int32), tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS
        y = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, STEP):
            y = tl.dot(x.load([top, start]), tl.trans(weight.load([left, start])), y)
    else:
        y = _dot_tiles(x + first * INPUTS, weight, pixel, pixels, output, INPUTS, OUTPUTS, STEP)
    if GELU:
        y = activate_hidden(y, tl.load(bias + output, output < OUTPUTS, other=0.0))
    else:
        y = add_bias(y, bias, output, OUTPUTS)
    if residual is not None:
        y = add_residual(y, residual, branch_scale, first, pixel, pixels, area, output, OUTPUTS)
    if TMA:
        out.store([top, left], y.to(out.dtype))
    else:
        store_tile(out + first * OUTPUTS, y, pixel, pixels, output, OUTPUTS)


@triton.jit
def hidden_backward(
    y, expand, bias, out_gradient, project, activations, gradients, bias_gradients, total,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first, pixel, pixels, unit = _locate_tile(total, OUTPUTS, ROWS, COLUMNS)
    y, out_gradient = y + first * INPUTS, out_gradient + first * INPUTS
    hidden = add_bias(_dot_tiles(y, expand, pixel, pixels, unit, INPUTS, OUTPUTS, STEP), bias, unit, OUTPUTS)
    store_tile(activations + first * OUTPUTS, gelu(hidden), pixel, pixels, unit, OUTPUTS)
    gradient = gelu_derivative(hidden) * _dot_tiles(out_gradient, project, pixel, pixels, unit, INPUTS, OUTPUTS, STEP)
    store_tile(gradients + first * OUTPUTS, gradient, pixel, pixels, unit, OUTPUTS)
    tl.store(bias_gradients + first // ROWS * OUTPUTS + unit, tl.sum(gradient, 0), unit < OUTPUTS)


def _compute_grid(x: Tensor, outputs: int, tile: Tile) -> tuple[tuple[int], int, tuple[int, int, int]]:
    inputs = x.shape[-1]
    pixels, step = x.numel() // inputs, min(max(get_chunk_width(inputs), 16), 64)
    return (triton.cdiv(pixels, tile.rows) * triton.cdiv(outputs, tile.columns),), pixels, (inputs, outputs, step)


def run_linear(
    x: Tensor, layer: Affine, tile: Tile, dtype: torch.dtype, gelu: bool = False, residual: tuple = (None, None)
) -> Tensor:
    """Apply `layer` to `x` [B, H, W, C], optionally with GELU, and round the result to `dtype`.

    `residual` holds a map to add, and the drop path factors [B] that first multiply the result. Each can be None.
    """
    out = x.new_empty(*x.shape[:-1], len(layer.bias), dtype=dtype)
    grid, pixels, sizes = _compute_grid(x, len(layer.bias), tile)
    matrices: list = [x.contiguous(), layer.weight.to(x.dtype).contiguous(), out]
    if tile.tma:
        blocks = [tile.rows, sizes[2]], [tile.columns, sizes[2]], [tile.rows, tile.columns]
        matrices = [TensorDescriptor.from_tensor(m.flatten(0, -2), b) for m, b in zip(matrices, blocks, strict=True)]
    arguments = layer.bias.contiguous(), *matrices[:2], *residual, matrices[2], pixels, pixels // len(x), gelu, tile.tma
    launch_kernel(linear_forward, grid, *arguments, *sizes, **tile.options)
    return out


def run_downsample(x: Tensor, layer: Affine, tile: Tile) -> Tensor:
    """Compute `downsample_reference`, with the product in the type of `layer.weight` and the result in that of `x`."""
    return run_linear(normalize_patches(x, layer.weight.dtype), layer, tile, x.dtype)


def compute_hidden_gradient(
    out_gradient: Tensor, y: Tensor, expand: Affine, project: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Recompute the hidden layer h = W1 y + b1, which the forward pass did not store.

    Returns gelu(h), the gradient gelu'(h) (out_gradient W2) of h, and that gradient's sum over the pixels.
    """
    units = len(expand.bias)
    grid, pixels, sizes = _compute_grid(y, units, BACKWARD_TILE)
    outputs = y.new_empty(pixels, units), y.new_empty(pixels, units)
    partial = y.new_empty(triton.cdiv(pixels, BACKWARD_TILE.rows), units, dtype=torch.float32)
    tensors = y, expand.weight.contiguous(), expand.bias.contiguous(), out_gradient, project.T.contiguous()
    launch_kernel(hidden_backward, grid, *tensors, *outputs, partial, pixels, *sizes, **BACKWARD_TILE.options)
    return *outputs, partial.sum(0)
