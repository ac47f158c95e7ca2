# mypy: disable-error-code="no-untyped-def"
"""LayerNorm, Linear, GELU, Linear and the residual in one kernel. The hidden layer, 4 times the map, stays on chip.

    out = x + branch_scale (W2 gelu(W1 norm(z) + b1) + b2)

A program holds some pixels' inputs and outputs, and iterates over the hidden units, as flash attention does over keys.
Tiles must be powers of two, so a width is a head and a tail: 96 is 64 + 32, and 40 is 32 + 8, padded to 16.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hrvrl_fast.ops.gpu import linear
from hrvrl_fast.ops.gpu.gelu import activate_hidden
from hrvrl_fast.ops.gpu.launch import Operation, Tile, filter_tiles, get_chunk_width, launch_kernel, pad_length
from hrvrl_fast.ops.gpu.linear import add_bias, add_residual, load_tile, locate_rows, run_linear, store_tile
from hrvrl_fast.ops.gpu.norm import EPS, normalize_pixels
from hrvrl_fast.ops.reference.block import Affine

# By width. The packed GELU needs fewer registers, which allows these tiles.
FP16_TILES = {96: [Tile(128, 64, 4, 2, True)], 192: [Tile(128, 64, 8, 3, True)]}


@triton.jit
def _normalize_parts(head, tail, WIDTH: tl.constexpr):
    """Return the LayerNorm of pixels whose channels are split into `head` and `tail`, in their type."""
    a, b = head.to(tl.float32), tail.to(tl.float32)
    mean = ((tl.sum(a, 1) + tl.sum(b, 1)) * (1 / WIDTH))[:, None]
    a, b = a - mean, tl.where(tl.arange(0, b.shape[1])[None, :] + a.shape[1] < WIDTH, b - mean, 0.0)
    scale = tl.rsqrt((tl.sum(a * a, 1) + tl.sum(b * b, 1)) * (1 / WIDTH) + EPS)[:, None]
    return (a * scale).to(head.dtype), (b * scale).to(head.dtype)


@triton.jit
def _store_output(branch, bias, residual, branch_scale, out, first, pixel, pixels, area, channel, WIDTH: tl.constexpr):
    branch = add_bias(branch, bias, channel, WIDTH)
    total = add_residual(branch, residual, branch_scale, first, pixel, pixels, area, channel, WIDTH)
    store_tile(out + first * WIDTH, total, pixel, pixels, channel, WIDTH)


@triton.jit
def mlp_forward(
    z, w1_head, w1_tail, w2_head, w2_tail, b1, b2, residual, branch_scale, out, total, area,
    WIDTH: tl.constexpr, UNITS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, TMA: tl.constexpr,
    NORMALIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With TMA, the four weights are tensor descriptors. Without, a head and its tail are the same pointer."""
    first, pixel, pixels = locate_rows(tl.program_id(0), total, ROWS)
    head, tail = tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL)
    z += first * WIDTH
    y_head, y_tail = load_tile(z, pixel, pixels, head, WIDTH), load_tile(z, pixel, pixels, tail, WIDTH)
    if NORMALIZE:
        y_head, y_tail = _normalize_parts(y_head, y_tail, WIDTH)
    out_head, out_tail = tl.zeros((ROWS, HEAD), tl.float32), tl.zeros((ROWS, TAIL), tl.float32)
    for start in range(0, UNITS, COLUMNS):
        unit = start + tl.arange(0, COLUMNS)
        if TMA:
            a, b = w1_head.load([start, 0]), w1_tail.load([start, HEAD])
            c, d = w2_head.load([0, start]), w2_tail.load([HEAD, start])
        else:
            a, b = load_tile(w1_head, unit, None, head, WIDTH), load_tile(w1_tail, unit, None, tail, WIDTH)
            c, d = load_tile(w2_head, head, None, unit, UNITS), load_tile(w2_tail, tail, WIDTH, unit, UNITS)
        hidden = tl.dot(y_tail, tl.trans(b), tl.dot(y_head, tl.trans(a)))
        active = activate_hidden(hidden, tl.load(b1 + unit)).to(z.dtype.element_ty)
        out_head = tl.dot(active, tl.trans(c), out_head)
        out_tail = tl.dot(active, tl.trans(d), out_tail)
    _store_output(out_head, b2, residual, branch_scale, out, first, pixel, pixels, area, head, WIDTH)
    _store_output(out_tail, b2, residual, branch_scale, out, first, pixel, pixels, area, tail, WIDTH)


def run_fused_mlp(
    z: Tensor, x: Tensor, expand: Affine, project: Affine, branch_scale: Tensor | None = None,
    *, tile: Tile, normalize: bool = False,
) -> Tensor:  # fmt: skip
    """Return the block's output, in the type of `x`.

    Args:
        z: The depthwise convolution's output [B, H, W, C], in the 16-bit type of the products.
        x: The block's input, in fp16 or fp32.
        expand: W1 and b1. An fp16 bias selects the fp16 GELU.
        project: W2 and b2.
        branch_scale: The drop path factors [B].
        tile: Pixels, and hidden units per iteration, which must divide 4 C.
        normalize: Whether to apply LayerNorm. Without it, `z` must already be normalised.
    """
    units, width = expand.weight.shape
    out, pixels, head = x.new_empty(x.shape), x.numel() // width, pad_length(width) // 2
    tail, (w1, w2) = pad_length(width - head), (layer.weight.to(z.dtype).contiguous() for layer in (expand, project))
    weights: list = [w1, w1, w2, w2]
    if tile.tma:
        blocks = [tile.columns, head], [tile.columns, tail], [head, tile.columns], [tail, tile.columns]
        weights = list(map(TensorDescriptor.from_tensor, weights, blocks))
    tensors = z.contiguous(), *weights, expand.bias.contiguous(), project.bias.contiguous(), x.contiguous()
    grid, sizes = (triton.cdiv(pixels, tile.rows),), (pixels, pixels // len(x), width, units, head, tail, tile.tma)
    launch_kernel(mlp_forward, grid, *tensors, branch_scale, out, *sizes, normalize, **tile.options)
    return out


def run_split_mlp(
    z: Tensor, x: Tensor, expand: Affine, project: Affine, branch_scale: Tensor | None = None,
    *, tile: Tile, normalize: bool = False,
) -> Tensor:  # fmt: skip
    """The same in separate kernels, for widths at which a fused tile is too small to amortise its weight loads."""
    hidden = run_linear(normalize_pixels(z) if normalize else z, expand, tile, z.dtype, gelu=True)
    return run_linear(hidden, project, tile, x.dtype, residual=(x.contiguous(), branch_scale))


def get_mlp_kernels(width: int, dtype: torch.dtype) -> dict[str, Operation]:
    """Return the candidates for `width` and products in `dtype`, default first."""
    units = min(get_chunk_width(4 * width), 64) if width <= 96 else 32
    # Above 192, the outputs of 64 pixels overflow the registers of 4 warps.
    fused = [Tile(128, units, 8, 2), Tile(64, units, 4, 2)] if width <= 192 else []
    split = linear.LINEAR_TILES if width > 96 else ()
    if dtype == torch.float16:
        fused = [*FP16_TILES.get(width, ()), *fused]
    kernels: dict = {f"fused {tile}": partial(run_fused_mlp, tile=tile) for tile in filter_tiles(*fused)}
    return kernels | {f"split {tile}": partial(run_split_mlp, tile=tile) for tile in filter_tiles(*split)}
