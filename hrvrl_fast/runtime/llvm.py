"""LLVM IR builders for Numba intrinsics: address arithmetic, unaligned memory access and vector shuffles.

These functions run at compile time and emit instructions into `builder`. The emitted code has no bounds checks.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

I8, I16, I32 = ir.IntType(8), ir.IntType(16), ir.IntType(32)

# Typed as Any because callers omit the first parameter (the typing context), which a type checker would reject.
intrinsic: Any = extending.intrinsic


def call_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic `name`. Pass its oldest signature: LLVM upgrades that to the current one."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle_vectors(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: Iterable[int]) -> ir.Value:
    """Select the lanes `indices` from the concatenation of the vectors `first` and `second`."""
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(mask))(mask))


def broadcast_scalar(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    """Build a vector with `scalar` in each of its `lane_count` lanes."""
    vector = builder.insert_element(ir.VectorType(scalar.type, lane_count)(ir.Undefined), scalar, I32(0))
    return shuffle_vectors(builder, vector, vector, [0] * lane_count)


def offset_address(builder: ir.IRBuilder, address: ir.Value, *terms: tuple[Any, Any]) -> ir.Value:
    """Build a byte pointer to the integer `address` plus index * stride for each (index, stride) in `terms`.

    Strides are in bytes. An index or a stride is a Python int or an IR value with the type of `address`.
    """
    pointer = builder.inttoptr(address, I8.as_pointer())
    for term in terms:
        factors = (address.type(factor) if isinstance(factor, int) else factor for factor in term)
        pointer = builder.gep(pointer, [builder.mul(*factors)])
    return pointer


def get_element_pointer(context: Any, builder: ir.IRBuilder, argument_types: Any, arguments: Any) -> ir.Value:
    """Build a pointer to array[indices], where the first two `arguments` of an intrinsic are (array, indices)."""
    array_type, index_types = argument_types[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    typed_indices = zip(cgutils.unpack_tuple(builder, arguments[1]), index_types, strict=True)
    indices = [context.cast(builder, index, index_type, types.intp) for index, index_type in typed_indices]
    return cgutils.get_item_pointer(context, builder, array_type, array, indices)


def load_unaligned(builder: ir.IRBuilder, pointer: ir.Value, value_type: ir.Type) -> ir.Value:
    """Load a scalar or a vector of `value_type` from `pointer`, which may have any type and alignment."""
    return builder.load(builder.bitcast(pointer, value_type.as_pointer()), align=1)


def store_unaligned(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    """Store the scalar or vector `value` at `pointer`, which may have any type and alignment."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)
