# mypy: disable-error-code="no-untyped-def"
"""LayerNorm over a pixel's channels, in fp32 and without its affine: y = (x - mean) r, r = 1 / sqrt(variance + eps).

    d loss / d x = r (g - mean(g) - y mean(g y))

PyTorch gives each pixel a block of threads, most of which idle at these widths. Here a program takes many pixels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.launch import launch_kernel, pad_length
from hrvrl_fast.spec import NORM_EPS

EPS = tl.constexpr(NORM_EPS)
TILE_SIZE = 4096  # values


@triton.jit
def normalize_rows(x, WIDTH: tl.constexpr):
    """Return the LayerNorm of an fp32 tile [pixels, padded width] whose padding is zero."""
    centered = tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x - tl.sum(x, 1)[:, None] * (1 / WIDTH), 0.0)
    return centered * tl.rsqrt(tl.sum(centered * centered, 1) * (1 / WIDTH) + EPS)[:, None]


@triton.jit
def _locate_tile(pixels, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    pixel, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    return pixel, channel, (pixel < pixels) & (channel < WIDTH)


@triton.jit
def norm_forward(x, out, pixels, columns, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """With `columns`, the map's width, the output is ordered in 2 x 2 patches."""
    pixel, channel, mask = _locate_tile(pixels, WIDTH, PADDED, ROWS)
    y = normalize_rows(tl.load(x + pixel * WIDTH + channel, mask, other=0.0).to(tl.float32), WIDTH)
    if columns is not None:
        index = pixel.to(tl.int32)  # int64 division is slow, and 2^31 pixels exceed any device's memory
        row, column = index // columns, index % columns  # the row index continues across images
        pixel = (row // 2 * 2 * columns + column // 2 * 4 + row % 2 * 2 + column % 2).to(tl.int64)
    tl.store(out + pixel * WIDTH + channel, y, mask)


@triton.jit
def norm_backward(
    output_gradient, normalized, inverse_std, out, pixels, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    pixel, channel, mask = _locate_tile(pixels, WIDTH, PADDED, ROWS)
    g = tl.load(output_gradient + pixel * WIDTH + channel, mask, other=0.0).to(tl.float32)
    y = tl.load(normalized + pixel * WIDTH + channel, mask, other=0.0).to(tl.float32)
    gradient = g - (tl.sum(g, 1)[:, None] + y * tl.sum(g * y, 1)[:, None]) / WIDTH
    tl.store(out + pixel * WIDTH + channel, gradient * tl.load(inverse_std + pixel, pixel < pixels, other=0.0), mask)


def _compute_grid(x: Tensor) -> tuple[tuple[int], int, tuple[int, int, int]]:
    width = x.shape[-1]
    pixels, rows = x.numel() // width, TILE_SIZE // pad_length(width)
    return (triton.cdiv(pixels, rows),), pixels, (width, pad_length(width), rows)


def normalize_pixels(x: Tensor) -> Tensor:
    """Normalise a map [B, H, W, C], keeping its type."""
    out = x.new_empty(x.shape)
    grid, pixels, sizes = _compute_grid(x)
    launch_kernel(norm_forward, grid, x.contiguous(), out, pixels, None, *sizes)
    return out


def normalize_patches(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Normalise a map [B, H, W, C] with even sides, and cut it into 2 x 2 patches: [B, H / 2, W / 2, 4 C]."""
    batch, rows, columns, width = x.shape
    if rows % 2 or columns % 2:
        raise ValueError(f"downsampling needs even sides, not {rows} x {columns}")
    out = x.new_empty(batch, rows // 2, columns // 2, 4 * width, dtype=dtype)
    grid, pixels, sizes = _compute_grid(x)
    launch_kernel(norm_forward, grid, x.contiguous(), out, pixels, columns, *sizes)
    return out


def compute_norm_gradient(output_gradient: Tensor, normalized: Tensor, inverse_std: Tensor) -> Tensor:
    """The gradient of LayerNorm's input, from that of its output, the output itself and each pixel's r."""
    out = torch.empty_like(normalized)
    grid, pixels, sizes = _compute_grid(out)
    launch_kernel(norm_backward, grid, output_gradient.contiguous(), normalized, inverse_std, out, pixels, *sizes)
    return out
