"""A Numba type for a vector of LANES fp32 values, for loops that LLVM does not vectorise well by itself.

An array's dtype selects its storage format: float32, bf16 as int16, or unsigned bytes as int8.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from hrvrl_fast.ops.cpu.features import LANES
from hrvrl_fast.runtime import llvm
from hrvrl_fast.runtime.llvm import I8, I16, I32, call_intrinsic, get_element_pointer, intrinsic, shuffle_vectors

F32_VECTOR, I32_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
ALIGNMENT = 64  # bytes in a cache line

# For functions that only kernels call. Omitting the Python and C wrappers shortens the compilation.
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit = numba.njit(nogil=True, error_model="numpy", **_NO_WRAPPERS)


class Vector(types.Type):
    """The Numba type of `F32_VECTOR`."""


VECTOR = Vector("Vector")
register_model(Vector)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, F32_VECTOR))


def emit_multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_intrinsic(builder, f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, a, b, c)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_minimum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


def _type_elementwise(emit: Callable[..., ir.Value], *operand_types: Any) -> tuple[Any, Callable[..., ir.Value]]:
    """Return the signature and code generator of the intrinsic `emit(builder, *vectors)`. Scalars are broadcast."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        operands = list(arguments)
        for index, operand_type in enumerate(operand_types):
            if operand_type != VECTOR:
                scalar = context.cast(builder, operands[index], operand_type, types.float32)
                operands[index] = llvm.broadcast_scalar(builder, scalar, LANES)
        return emit(builder, *operands)

    return VECTOR(*operand_types), generate_ir


def _define_binary(emit: Callable[..., ir.Value]) -> Any:
    return intrinsic(lambda _, a, b: _type_elementwise(emit, a, b))


maximum, minimum = _define_binary(_emit_maximum), _define_binary(_emit_minimum)  # return b if a or b is NaN
copysign = _define_binary(lambda builder, a, b: call_intrinsic(builder, f"llvm.copysign.v{LANES}f32", F32_VECTOR, a, b))
splat = intrinsic(lambda _, a: _type_elementwise(lambda builder, vector: vector, a))
fma = intrinsic(lambda _, a, b, c: _type_elementwise(emit_multiply_add, a, b, c))


def _overload_operator(python_operator: Callable[..., Any], emit: Callable[..., ir.Value]) -> None:
    operation = _define_binary(emit)
    overload(python_operator)(lambda a, b: (lambda a, b: operation(a, b)) if VECTOR in (a, b) else None)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of `vector`, by pairwise reduction."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        sums = arguments[0]
        while half := sums.type.count // 2:
            sums = builder.fadd(*(shuffle_vectors(builder, sums, sums, range(i, i + half)) for i in (0, half)))
        return builder.extract_element(sums, I32(0))

    return types.float32(VECTOR), generate_ir


def _emit_conversion(builder: ir.IRBuilder, value: ir.Value, dtype: Any) -> ir.Value:
    """Convert an fp32 vector to the storage format `dtype`. For bytes, clamp to 0..255 and round down."""
    if dtype == types.int16:
        return call_intrinsic(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(I16, LANES), value)
    if dtype == types.int8:
        value = _emit_minimum(builder, _emit_maximum(builder, value, F32_VECTOR(0.0)), F32_VECTOR(255.0))
        return builder.trunc(builder.fptosi(value, I32_VECTOR), ir.VectorType(I8, LANES))
    return value


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load the vector that starts at the tuple `index` of the float32 `array`, with no bounds check."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> ir.Value:
        return llvm.load_unaligned(
            builder, get_element_pointer(context, builder, signature.args, arguments), F32_VECTOR
        )

    return VECTOR(array, index), generate_ir


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` at the tuple `index` of `array`, in the array's storage format, with no bounds check."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        pointer = get_element_pointer(context, builder, signature.args, arguments)
        llvm.store_unaligned(builder, pointer, _emit_conversion(builder, arguments[2], array.dtype))

    return types.void(array, index, VECTOR), generate_ir


@intrinsic
def store_rows(_: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Store two rows of a matrix that a product reduces over its rows. In bf16, they interleave into one row."""

    def generate_ir(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        pointer = get_element_pointer(context, builder, signature.args, arguments)
        upper, lower = (_emit_conversion(builder, value, array.dtype) for value in arguments[2:])
        if array.dtype == types.int16:
            interleaved = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
            llvm.store_unaligned(builder, pointer, shuffle_vectors(builder, upper, lower, interleaved))
        else:
            stride = builder.extract_value(context.make_array(array)(context, builder, arguments[0]).strides, 0)
            llvm.store_unaligned(builder, pointer, upper)
            llvm.store_unaligned(builder, cgutils.pointer_add(builder, pointer, stride), lower)

    return types.void(array, index, VECTOR, VECTOR), generate_ir


def _emit_masked_access(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> Any:
    """Load from (array, index), or store (array, index, vector), only the lanes within the array's last axis."""
    pointer = builder.bitcast(get_element_pointer(context, builder, signature.args, arguments), F32_VECTOR.as_pointer())
    array_type, index_types = signature.args[:2]
    shape, axis = context.make_array(array_type)(context, builder, arguments[0]).shape, array_type.ndim - 1
    start = context.cast(builder, builder.extract_value(arguments[1], axis), index_types[axis], types.intp)
    remaining = builder.trunc(builder.sub(builder.extract_value(shape, axis), start), I32)
    mask = builder.icmp_signed("<", I32_VECTOR(list(range(LANES))), llvm.broadcast_scalar(builder, remaining, LANES))
    if len(arguments) == 2:
        return call_intrinsic(builder, "llvm.masked.load.v16f32.p0", F32_VECTOR, pointer, I32(4), mask, F32_VECTOR(0))
    call_intrinsic(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), arguments[2], pointer, I32(4), mask)
    return None


# Like `load` and `store` on a feature map, but lanes past the last channel load as zero and are not stored.
# Channel counts are multiples of 8, so only vectors of 16 lanes need a mask.
load_channels, store_channels = load, store
if LANES == 16:
    load_channels = intrinsic(lambda _, array, index: (VECTOR(array, index), _emit_masked_access))
    store_channels = intrinsic(lambda _, array, index, vector: (types.void(array, index, VECTOR), _emit_masked_access))


@jit
def allocate_scratch(row_count: int, column_count: int, dtype: Any = np.float32) -> np.ndarray:
    """Return a zeroed matrix that is aligned to a cache line, with `column_count` rounded up to a multiple of LANES."""
    column_count += -column_count % LANES
    buffer = np.zeros(row_count * column_count + ALIGNMENT, dtype)
    start = -np.intp(buffer.ctypes.data) % ALIGNMENT // buffer.itemsize
    return buffer[start : start + row_count * column_count].reshape(row_count, column_count)
