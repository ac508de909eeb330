"""SIMD vectors of float32 for CPU kernels, which LLVM keeps in the machine's vector registers.

Numba vectorises loops, but cannot keep a block of sums in registers through one, as a matrix product must.

The functions marked `@intrinsic` work only in compiled code. Numba passes their first argument, `typing`, itself.
Each is given its arguments' types, and returns a signature and a function that emits the LLVM instructions.
"""

import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

FLOAT_BYTES = 4
VECTOR_WIDTH = 16  # float32 values in a cache line
# The width for matrix products, at which six vectors just fit the registers. No result depends on it.
BLOCK_WIDTH = 64 if binding.get_host_cpu_features().get("avx512f") else VECTOR_WIDTH

_INT32 = ir.IntType(32)


def padded(size: Any) -> Any:
    """Return the size rounded up to a multiple of the SIMD vector width."""
    return -(-size // VECTOR_WIDTH) * VECTOR_WIDTH


def aligned_zeros(*shape: int) -> np.ndarray:
    """Return a float32 array of zeros that starts on a cache line, so that a SIMD load reads one line and not two."""
    size = math.prod(shape)
    buffer = np.zeros(size + VECTOR_WIDTH, np.float32)
    start = -buffer.ctypes.data // FLOAT_BYTES % VECTOR_WIDTH
    return buffer[start : start + size].reshape(shape)


class Vector(types.Type):
    """The Numba type of a SIMD vector of `width` float32 values."""

    def __init__(self, width: int) -> None:
        super().__init__(f"Vector{width}")
        self.width = width
        self.vector = ir.VectorType(ir.FloatType(), width)  # the LLVM type
        self.zeros = ir.Constant(self.vector, None)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba to hold a SIMD vector as one LLVM vector value."""

    def __init__(self, manager: Any, vector_type: Vector) -> None:
        super().__init__(manager, vector_type, vector_type.vector)


def broadcast(builder: Any, vector_type: Vector, number: Any) -> Any:
    """Emit the LLVM instructions that copy one number into every element of a SIMD vector."""
    in_first_element = builder.insert_element(vector_type.zeros, number, _INT32(0))
    all_from_first = ir.Constant(ir.VectorType(_INT32, vector_type.width), None)
    return builder.shuffle_vector(in_first_element, in_first_element, all_from_first)


def _vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a pointer to the vector that starts at `array[indices]`, for the arguments `(vector, array, indices)`."""
    vector_type, array_type, _ = signature.args
    _, array_value, indices_value = arguments
    array = context.make_array(array_type)(context, builder, array_value)
    indices = cgutils.unpack_tuple(builder, indices_value)
    element = cgutils.get_item_pointer(context, builder, array_type, array, indices)
    return builder.bitcast(element, vector_type.vector.as_pointer())


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Emit `total + left * right`, and let LLVM fuse it into one instruction."""
    product = builder.fmul(left, right, flags=["contract"])
    return builder.fadd(total, product, flags=["contract"])


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any = None) -> Any:
    """Return a SIMD vector of zeros. The `width` must be a compile-time constant."""
    vector_type = Vector(width.literal_value)
    return vector_type(width), lambda *_: vector_type.zeros


@intrinsic
def width_of(typing: Any, vector: Any = None) -> Any:
    """Return the number of elements in a SIMD vector."""
    return types.intp(vector), lambda context, *_: context.get_constant(types.intp, vector.width)


@intrinsic
def load(typing: Any, like: Any, array: Any, indices: Any = None) -> Any:
    """Return a SIMD vector as wide as `like`, read from consecutive elements that start at `array[indices]`.

    The indices are a tuple, and the array's rows must be contiguous. Nothing checks the bounds.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _vector_pointer(context, builder, signature, arguments)
        return builder.load(pointer, align=FLOAT_BYTES)

    return like(like, array, types.UniTuple(types.intp, array.ndim)), emit


@intrinsic
def store(typing: Any, vector: Any, array: Any, indices: Any = None) -> Any:
    """Write a SIMD vector to consecutive elements that start at `array[indices]`. Nothing checks the bounds."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_value, _, _ = arguments
        pointer = _vector_pointer(context, builder, signature, arguments)
        builder.store(vector_value, pointer, align=FLOAT_BYTES)
        return context.get_dummy_value()

    return types.void(vector, array, types.UniTuple(types.intp, array.ndim)), emit


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, vector: Any = None) -> Any:
    """Return `total + scale * vector`, where `scale` is one number and the others are SIMD vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total_value, scale_value, vector_value = arguments
        return _multiply_add(builder, total_value, broadcast(builder, total, scale_value), vector_value)

    return total(total, types.float32, vector), emit


@intrinsic
def add_product(typing: Any, total: Any, left: Any, right: Any = None) -> Any:
    """Return `total + left * right`, element by element, for three SIMD vectors."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _multiply_add(builder, *arguments)

    return total(total, left, right), emit


@intrinsic
def sum_of(typing: Any, vector: Any = None) -> Any:
    """Return the sum of a SIMD vector's elements. It adds halves together, so the width must be a power of two."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def take(values: Any, elements: range) -> Any:
            mask = ir.Constant(ir.VectorType(_INT32, len(elements)), list(elements))
            return builder.shuffle_vector(values, values, mask)

        (sums,) = arguments
        while sums.type.count > 1:
            half = sums.type.count // 2
            lower = take(sums, range(half))
            upper = take(sums, range(half, 2 * half))
            sums = builder.fadd(lower, upper)
        return builder.extract_element(sums, _INT32(0))

    return types.float32(vector), emit


@intrinsic
def where_positive(typing: Any, gate: Any, vector: Any = None) -> Any:
    """Return the SIMD vector with 0 wherever `gate` is 0 or less, as a ReLU and its gradient need.

    A NaN in the gate lets its element through, as torch's ReLU does.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        gate_value, vector_value = arguments
        is_blocked = builder.fcmp_ordered("<=", gate_value, gate.zeros)
        return builder.select(is_blocked, gate.zeros, vector_value)

    return vector(gate, vector), emit
