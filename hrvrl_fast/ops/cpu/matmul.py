"""Matrix products on operands that are already in cache, in fp32, bf16 and int8.

The three types differ in one instruction. It multiplies a 32-bit word of the left matrix (one fp32, two bf16 or four
bytes) with a vector of words of the right matrix, and adds to 32-bit accumulators. The right matrix is packed in panels
that are three vectors wide. The depth of a product is the length of its reduction axis, in words.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor
from torch.nn import functional

from hrvrl_fast.ops.cpu.features import HAS_VNNI, LANES
from hrvrl_fast.ops.cpu.simd import F32_VECTOR, I32_VECTOR, emit_multiply_add, fma, jit, load, store
from hrvrl_fast.runtime import llvm
from hrvrl_fast.runtime.llvm import I8, I16, I32, call_intrinsic, load_unaligned, offset_address, store_unaligned

PANEL = 3 * LANES  # columns in a panel
# 3 accumulators for each row, 3 weights and an input fill the 32 registers of AVX-512, or the 16 of AVX2.
REGISTER_ROWS = LANES // 2
WORD_BYTES = 4
# Without VNNI, the same half of this many consecutive words is summed in 16 bits. That is exact only if the positive
# weights of such a partial sum total at most PARTIAL_SUM_LIMIT, and the negative ones likewise: 255 x 128 < 2^15.
PARTIAL_SUM_WORDS, PARTIAL_SUM_LIMIT = 2, 128


class Linear(NamedTuple):
    """A packed layer: y = W convert(x input_scale + input_offset) scale + bias. `convert` rounds to the type of W."""

    panels: np.ndarray  # W as [panel count, depth, PANEL * values in a word]
    input_scale: np.ndarray  # [in]; this and the following fields are zero-padded to a multiple of LANES
    input_offset: np.ndarray
    scale: np.ndarray  # [out]
    bias: np.ndarray


def pad_to_vectors(values: Tensor) -> np.ndarray:
    """Copy `values` to an fp32 array whose last axis is zero-padded to a multiple of LANES."""
    return functional.pad(values.detach().float(), (0, -values.shape[-1] % LANES)).numpy()


def pack_panels(weight: Tensor) -> np.ndarray:
    """Pack `weight` [out, in] of fp32, bf16 or int8 into the layout of `Linear.panels`."""
    words = weight.detach().contiguous().view(torch.int32)
    if padding := -len(words) % PANEL:
        words = functional.pad(words, (0, 0, 0, padding))
    panels = words.unflatten(0, (-1, PANEL)).mT.contiguous()
    return panels.view(torch.int16 if weight.dtype == torch.bfloat16 else weight.dtype).numpy()


def pack_linear(weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Linear:
    """Pack `weight` [out, in] and `bias` [out] for products in the float type `dtype`."""
    vectors = torch.ones(weight.shape[1]), torch.zeros(weight.shape[1]), torch.ones(len(weight)), bias
    return Linear(pack_panels(weight.to(dtype)), *map(pad_to_vectors, vectors))


def _emit_dot_product(
    builder: ir.IRBuilder, dtype: Any, sums: ir.Value, lefts: Sequence[ir.Value], rights: Sequence[ir.Value]
) -> ir.Value:
    """Add to each lane of `sums` the dot product of that lane's words in `lefts` and `rights`."""
    if dtype == types.int8 and not HAS_VNNI:
        return builder.add(sums, _emit_byte_products(builder, lefts, rights))
    (left,), (right,) = lefts, rights
    if dtype == types.float32:
        return emit_multiply_add(builder, builder.bitcast(left, F32_VECTOR), builder.bitcast(right, F32_VECTOR), sums)
    if dtype == types.int16:
        return call_intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", F32_VECTOR, sums, left, right)
    return call_intrinsic(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", I32_VECTOR, sums, left, right)


def _emit_byte_products(builder: ir.IRBuilder, lefts: Sequence[ir.Value], rights: Sequence[ir.Value]) -> ir.Value:
    """Sum each half of the words in 16 bits, and widen once: 3 multiplications for 2 words, instead of 4."""
    pmaddubsw = "llvm.x86.avx2.pmadd.ub.sw" if LANES == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    pmaddwd = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
    products = []
    for pair in zip(lefts, rights, strict=True):
        operands = (builder.bitcast(words, ir.VectorType(I8, 4 * LANES)) for words in pair)
        products.append(call_intrinsic(builder, pmaddubsw, ir.VectorType(I16, 2 * LANES), *operands))
    partial_sums = functools.reduce(builder.add, products)
    return call_intrinsic(builder, pmaddwd, I32_VECTOR, partial_sums, partial_sums.type(1))


def _define_microkernel(vector_count: int) -> Any:
    """Define an intrinsic that accumulates REGISTER_ROWS x `vector_count` vectors of a product in registers.

    Its arguments are an array with the operands' dtype, the left matrix's address and its row and depth strides in
    bytes, a panel's address and its depth, the address of the output [rows, PANEL], and whether to add to that output.
    """
    positions = [(row, vector) for row in range(REGISTER_ROWS) for vector in range(vector_count)]

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        _, left, row_stride, depth_stride, right, depth, out, accumulate = arguments
        dtype = signature.args[0].dtype
        sum_type = I32_VECTOR if dtype == types.int8 else F32_VECTOR
        sums = {position: cgutils.alloca_once_value(builder, sum_type(None)) for position in positions}
        word_count = PARTIAL_SUM_WORDS if dtype == types.int8 and not HAS_VNNI else 1

        def load_weights(word: ir.Value, vector: int) -> ir.Value:
            pointer = offset_address(builder, right, (word, PANEL * WORD_BYTES), (vector, LANES * WORD_BYTES))
            return load_unaligned(builder, pointer, I32_VECTOR)

        def load_inputs(word: ir.Value, row: int) -> ir.Value:
            pointer = offset_address(builder, left, (row, row_stride), (word, depth_stride))
            return llvm.broadcast_scalar(builder, load_unaligned(builder, pointer, I32), LANES)

        # A step of several words needs more registers for its weights, so it accumulates fewer rows in one loop.
        for first_row in range(0, REGISTER_ROWS, row_count := REGISTER_ROWS // word_count):
            with cgutils.for_range_slice(builder, depth.type(0), depth, depth.type(word_count)) as (first_word, _):
                words = [builder.add(first_word, depth.type(offset)) for offset in range(word_count)]
                weights = [[load_weights(word, vector) for word in words] for vector in range(vector_count)]
                for row in range(first_row, first_row + row_count):
                    inputs = [load_inputs(word, row) for word in words]
                    for vector, weight in enumerate(weights):
                        partial = builder.load(sums[row, vector])
                        builder.store(_emit_dot_product(builder, dtype, partial, inputs, weight), sums[row, vector])

        results = [builder.load(sums[position]) for position in positions]
        results = [builder.sitofp(result, F32_VECTOR) for result in results] if dtype == types.int8 else results
        pointers = [offset_address(builder, out, (row * PANEL + v * LANES, WORD_BYTES)) for row, v in positions]
        with builder.if_else(accumulate) as (if_accumulate, if_overwrite):
            with if_accumulate:
                for pointer, result in zip(pointers, results, strict=True):
                    previous = load_unaligned(builder, pointer, F32_VECTOR)
                    store_unaligned(builder, pointer, builder.fadd(previous, result))
            with if_overwrite:
                for pointer, result in zip(pointers, results, strict=True):
                    store_unaligned(builder, pointer, result)

    def type_microkernel(
        _: Any, array: Any, left: Any, row_stride: Any, depth_stride: Any, right: Any, depth: Any, out: Any, add: Any
    ) -> Any:
        return types.void(array, *[types.intp] * 6, types.boolean), generate_ir

    return llvm.intrinsic(type_microkernel)


_microkernel_1, _microkernel_2, _microkernel_3 = map(_define_microkernel, (1, 2, 3))


@jit
def _run_microkernels(
    left: np.ndarray, height: int, strides: tuple[int, int], right: np.ndarray, width: int, out: np.ndarray, add: bool
) -> None:
    for row in range(0, height, REGISTER_ROWS):
        inputs, sums = left.ctypes.data + row * strides[0], out.ctypes.data + row * PANEL * WORD_BYTES
        if width > 2 * LANES:
            _microkernel_3(left, inputs, strides[0], strides[1], right.ctypes.data, len(right), sums, add)
        elif width > LANES:
            _microkernel_2(left, inputs, strides[0], strides[1], right.ctypes.data, len(right), sums, add)
        else:
            _microkernel_1(left, inputs, strides[0], strides[1], right.ctypes.data, len(right), sums, add)


@jit
def multiply_panel(
    left: np.ndarray, row_count: int, panels: np.ndarray, start: int, width: int, sums: np.ndarray, add: bool = False
) -> range:
    """Write, or `add`, to `sums` [row_count, PANEL] the product of `left` and the panel that begins at column `start`.

    `width` is the column count of the whole product. Returns the first column of each vector that was computed.
    """
    _run_microkernels(left, row_count, (left.strides[0], WORD_BYTES), panels[start // PANEL], width - start, sums, add)
    return range(start, min(start + PANEL, width), LANES)


@jit
def add_transposed(left: np.ndarray, right: np.ndarray, column_count: int, sums: np.ndarray) -> None:
    """Compute sums [C, PANEL] += left^T right, for matrices that `store_rows` wrote."""
    _run_microkernels(left, len(sums), (WORD_BYTES, left.strides[0]), right, column_count, sums, True)


@jit
def store_input(layer: Linear, inputs: np.ndarray, row: int, column: int, value: Any) -> None:
    """Store the vector `value` at inputs[row, column], after the input scale and offset of `layer`."""
    store(inputs, (row, column), fma(value, load(layer.input_scale, (column,)), load(layer.input_offset, (column,))))


@jit
def load_output(layer: Linear, sums: np.ndarray, row: int, start: int, column: int) -> Any:
    """Load the output vector of `layer` at (row, column), from the `sums` of the panel that begins at `start`."""
    return fma(load(sums, (row, column - start)), load(layer.scale, (column,)), load(layer.bias, (column,)))
