# mypy: disable-error-code="no-untyped-def,assignment,var-annotated"
"""The depthwise 7 x 7 convolution in packed fp16, for inference. `depthwise` gives the formula.

A thread holds the 49 taps of two channels in registers, and moves down a strip of 4 columns with the sums of 6
unfinished rows: 10 loads feed 196 multiply-adds, each on both channels. The sums are in fp16. Each pair of channels
is an int32, since with fp16 tensors Triton would repack every operand.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hrvrl_fast.ops.gpu.depthwise import HALO, SIDE, move_channels_last
from hrvrl_fast.ops.gpu.launch import launch_kernel

STRIP_WIDTH, WARP_COUNT = 4, 2
MIN_THREAD_COUNT = 2**16  # below this, the rows are split into bands, each of which reads 6 extra rows
MIN_BAND_HEIGHT = 4


@triton.jit
def _multiply_add(a, b, c):
    return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _load_row(pointers, column, columns, is_valid, WIDTH: tl.constexpr, STRIP: tl.constexpr):
    """Load a strip's row with its halo, as a tuple of STRIP + 6 tensors."""
    values = ()
    for j in tl.static_range(-HALO, STRIP + HALO):
        if j < 0:
            mask = is_valid & (column + j >= 0)
        elif j >= STRIP:
            mask = is_valid & (column + j < columns)
        else:
            mask = is_valid
        values += (tl.load(pointers + j * WIDTH, mask, other=0),)
    return values


@triton.jit(do_not_specialize=["thread_count", "rows", "columns", "band_height"])
def packed_depthwise_forward(
    x, taps, bias, out, thread_count, rows, columns, band_height,
    WIDTH: tl.constexpr, STRIP: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Threads past the end, and a last strip that overlaps its neighbour, write the same values twice."""
    thread = tl.minimum(tl.program_id(0) * THREADS + tl.arange(0, THREADS), thread_count - 1)
    channel, strip, strip_count = thread % WIDTH, thread // WIDTH, tl.cdiv(columns, STRIP)
    column, pitch = tl.minimum(strip % strip_count * STRIP, columns - STRIP), columns * WIDTH
    top = tl.program_id(1) * band_height
    first, last = tl.maximum(top - HALO, 0), tl.minimum(top + band_height + HALO, rows)
    offset = ((strip // strip_count).to(tl.int64) * rows + first) * pitch + (column * WIDTH + channel)
    weights, sums, initial = (), (), tl.load(bias + channel)
    for tap in tl.static_range(SIDE * SIDE):
        weights += (tl.load(taps + channel + tap * WIDTH),)
    for _ in tl.static_range((SIDE - 1) * STRIP):
        sums += (initial,)  # of the output rows from row - 3 to row + 2
    zero = tl.zeros((THREADS,), tl.int32)  # the interpreter cannot broadcast a scalar comparison to a mask
    prefetched = _load_row(x + offset, column, columns, zero == 0, WIDTH, STRIP)
    for row in range(first, last):
        inputs, remaining = prefetched, ()
        prefetched = _load_row(x + offset + pitch, column, columns, zero + row + 1 < last, WIDTH, STRIP)
        for i in tl.static_range(SIDE):
            for j in tl.static_range(STRIP):
                total = sums[i * STRIP + j] if i < SIDE - 1 else initial
                for k in tl.static_range(SIDE):
                    total = _multiply_add(inputs[j + k], weights[(SIDE - 1 - i) * SIDE + k], total)
                if i == 0:
                    tl.store(out + offset - HALO * pitch + j * WIDTH, total, zero + row - HALO >= top)
                else:
                    remaining += (total,)
        sums, offset = remaining, offset + pitch
    for i in tl.static_range(HALO):
        band_row = zero + last - HALO + i - top
        mask = (band_row >= 0) & (band_row < band_height)
        for j in tl.static_range(STRIP):
            tl.store(out + offset + (i - HALO) * pitch + j * WIDTH, sums[i * STRIP + j], mask)


def run_packed_depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve `x` [B, H, W, C] with `weight` [C, 1, 7, 7] and add `bias` [C]. All are fp16, and C is even."""
    out, taps = x.new_empty(x.shape), move_channels_last(weight).movedim(0, 3)
    tensors = [tensor.contiguous().view(torch.int32) for tensor in (x, taps, bias, out)]
    batch, rows, columns, pair_count = tensors[0].shape
    strip = min(STRIP_WIDTH, columns)
    thread_count = batch * triton.cdiv(columns, strip) * pair_count
    band_height = max(triton.cdiv(rows, triton.cdiv(MIN_THREAD_COUNT, thread_count)), MIN_BAND_HEIGHT)
    grid = triton.cdiv(thread_count, 32 * WARP_COUNT), triton.cdiv(rows, band_height)
    sizes = thread_count, rows, columns, band_height, pair_count, strip, 32 * WARP_COUNT
    launch_kernel(packed_depthwise_forward, grid, *tensors, *sizes, num_warps=WARP_COUNT, num_stages=1)
    return out
