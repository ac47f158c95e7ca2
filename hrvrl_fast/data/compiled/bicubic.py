"""`bicubic.resize_bicubic` in Numba. As in Pillow, weights are integers over 2^22, and each pass rounds to uint8.

Both passes compute weighted sums of runs of 16 pixels. The horizontal pass first transposes 16 rows, so that a run is
a column.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from hrvrl_fast.data.bicubic import Span
from hrvrl_fast.runtime import llvm
from hrvrl_fast.runtime.jit import jit_kernel

WEIGHT_BITS = 22
LANES = 16
RUN = 3 * LANES  # bytes in a run of RGB pixels
TILE = 64  # bytes of each row that are transposed together


@jit_kernel
def _compute_filter(length: int, start: float, stop: float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each output's first input index, and its weights: Keys' kernel (a = -0.5), scaled to the output step."""
    step = np.float64(np.float32(stop) - np.float32(start)) / size  # Pillow stores a box in fp32
    width = max(step, 1.0)
    offsets, weights = np.empty(size, np.int64), np.zeros((size, int(4 * width) + 1), np.int32)
    kernel = np.empty(weights.shape[1])
    for index in range(size):
        center = np.float32(start) + (index + 0.5) * step
        offsets[index] = first = max(int(center - 2 * width + 0.5), 0)
        tap_count, total = min(min(int(center + 2 * width + 0.5), length) - first, len(kernel)), 0.0
        for tap in range(tap_count):
            x = min(abs((first + tap - center + 0.5) * (1 / width)), 2.0)
            kernel[tap] = (1.5 * x - 2.5) * x * x + 1 if x < 1 else -0.5 * (((x - 5) * x + 8) * x - 4)
            total += kernel[tap]
        for tap in range(tap_count):
            weights[index, tap] = int(kernel[tap] / total * 2**WEIGHT_BITS + (0.5 if kernel[tap] >= 0 else -0.5))
    return offsets, weights


def _create_transpose(row_count: int) -> Any:
    """Create an intrinsic that transposes `row_count` rows of bytes, stored as LANES vectors of TILE bytes.

    Its `source` and `out` are addresses, and its strides are in bytes.
    """

    def transpose_tile(_: Any, source: Any, source_stride: Any, out: Any, out_stride: Any) -> Any:
        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
            source, source_stride, out, out_stride = arguments
            pointers = (llvm.offset_address(builder, source, (index, source_stride)) for index in range(LANES))
            vectors = [llvm.load_unaligned(builder, pointer, ir.VectorType(llvm.I8, TILE)) for pointer in pointers]
            interleaved = np.arange(2 * TILE).reshape(2, TILE).T.reshape(2, TILE).tolist()
            for _ in range(row_count.bit_length() - 1):  # each perfect shuffle rotates a byte's index left by one bit
                pairs = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
                vectors = [llvm.shuffle_vectors(builder, *pair, indices) for pair in pairs for indices in interleaved]
            for index, vector in enumerate(vectors):
                llvm.store_unaligned(builder, llvm.offset_address(builder, out, (index, out_stride)), vector)

        return types.void(*[types.intp] * 4), generate_code

    return llvm.intrinsic(transpose_tile)


_transpose_to_columns, _transpose_to_rows = _create_transpose(LANES), _create_transpose(TILE)


@llvm.intrinsic
def _sum_runs(_: Any, source: Any, stride: Any, weights: Any, tap_count: Any, out: Any) -> Any:
    """Store at `out` the weighted sum of `tap_count` runs, which lie `stride` bytes apart from address `source`."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        source, stride, weights, tap_count, out = arguments
        i8x16, i32x16 = ir.VectorType(llvm.I8, LANES), ir.VectorType(llvm.I32, LANES)
        accumulators = [cgutils.alloca_once_value(builder, i32x16([2 ** (WEIGHT_BITS - 1)] * LANES)) for _ in range(3)]
        with cgutils.for_range(builder, tap_count) as loop:
            weight = llvm.load_unaligned(builder, llvm.offset_address(builder, weights, (loop.index, 4)), llvm.I32)
            weight = llvm.broadcast_scalar(builder, weight, LANES)
            for index, accumulator in enumerate(accumulators):
                pointer = llvm.offset_address(builder, source, (loop.index, stride), (index, LANES))
                levels = builder.zext(llvm.load_unaligned(builder, pointer, i8x16), i32x16)
                builder.store(builder.add(builder.load(accumulator), builder.mul(levels, weight)), accumulator)
        for index, accumulator in enumerate(accumulators):
            total = builder.ashr(builder.load(accumulator), i32x16([WEIGHT_BITS] * LANES))
            for comparison, limit in ("<", i32x16([0] * LANES)), (">", i32x16([255] * LANES)):
                total = builder.select(builder.icmp_signed(comparison, total, limit), limit, total)
            pointer = llvm.offset_address(builder, out, (index, LANES))
            llvm.store_unaligned(builder, pointer, builder.trunc(total, i8x16))

    return types.void(*[types.intp] * 5), generate_code


@jit_kernel
def _resize_horizontally(pixels: np.ndarray, left: int, offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Resize rows of RGB bytes, starting at pixel `left`. Each output row is padded to a whole number of runs."""
    (height, width), (size, tap_count) = pixels.shape, weights.shape
    length, stride = 3 * (offsets[-1] + tap_count), (3 * size + RUN + TILE) // TILE * TILE
    start, stop, out = max(3 * left, 0), min(3 * left + length, width), np.empty((height + LANES, stride), np.uint8)
    columns, sums = np.zeros((length, LANES), np.uint8), np.empty((stride, LANES), np.uint8)
    for top in range(0, height, LANES):
        x, row_count = start, min(LANES, height - top)
        while row_count == LANES and x + TILE <= stop:
            column_address = columns.ctypes.data + (x - 3 * left) * LANES
            _transpose_to_columns(pixels.ctypes.data + top * width + x, width, column_address, TILE)
            x = min(x + TILE, stop - TILE) if x + TILE < stop else stop  # the last tile overlaps the previous one
        for column in range(x, stop):
            for row in range(row_count):
                columns[column - 3 * left, row] = pixels[top + row, column]
        for index in range(size):
            source, target = columns.ctypes.data + offsets[index] * RUN, sums.ctypes.data + index * RUN
            _sum_runs(source, RUN, weights.ctypes.data + 4 * tap_count * index, tap_count, target)
        for x in range(0, 3 * size, TILE):
            _transpose_to_rows(sums.ctypes.data + x * LANES, TILE, out.ctypes.data + top * stride + x, stride)
    return out[:height]


@jit_kernel
def _resize_vertically(rows: np.ndarray, top: int, offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    (height, width), (size, tap_count) = rows.shape, weights.shape
    out = np.empty(3 * size * size + RUN, np.uint8)
    for index in range(size):  # in ascending order, because a row's last run may overwrite the start of the next row
        first = top + offsets[index]
        start, stop = max(first, 0), min(first + tap_count, height)
        weight_address = weights.ctypes.data + 4 * (tap_count * index + start - first)
        for x in range(0, 3 * size, RUN):
            target = out.ctypes.data + 3 * size * index + x
            _sum_runs(rows.ctypes.data + start * width + x, width, weight_address, stop - start, target)
    return out[:-RUN]


def resize_bicubic(pixels: np.ndarray, x: Span, y: Span, size: int) -> np.ndarray:
    rows = np.ascontiguousarray(pixels[max(y.offset, 0) : max(y.offset + y.length, 0)]).reshape(-1, 3 * pixels.shape[1])
    rows.flags.writeable = False  # some decoders return read-only arrays, and Numba compiles once for each array type
    x_filter, y_filter = (_compute_filter(span.length, span.start, span.stop, size) for span in (x, y))
    resized = _resize_vertically(_resize_horizontally(rows, x.offset, *x_filter), min(y.offset, 0), *y_filter)
    return resized.reshape(size, size, 3)
