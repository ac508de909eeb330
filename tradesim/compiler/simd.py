"""A run of float32 values as one compiled value, which LLVM maps to the machine's vector registers.

Numba vectorises loops, but cannot keep a block of sums in registers through one, as a matrix product must.
"""

import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16  # a cache line
# Six runs of so many just fit the registers. No result depends on it.
WIDE = 64 if binding.get_host_cpu_features().get("avx512f") else LANES


def padded(size: Any) -> Any:
    return -(-size // LANES) * LANES


def aligned_zeros(*shape: int) -> np.ndarray:
    """Of float32, starting on a cache line, so that a run is on one line and not two."""
    raw = np.zeros(math.prod(shape) + LANES, np.float32)
    return raw[-raw.ctypes.data // 4 % LANES :][: math.prod(shape)].reshape(shape)


class Lanes(types.Type):
    def __init__(self, width: int) -> None:
        super().__init__(f"Lanes{width}")
        self.width, self.vector = width, ir.VectorType(ir.FloatType(), width)
        self.zeros = ir.Constant(self.vector, None)


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, kind.vector)


def spread(builder: Any, kind: Lanes, number: Any) -> Any:
    """LLVM's code for one number in every lane."""
    first = builder.insert_element(kind.zeros, number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), kind.width), None))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of `array[place]`, where the arguments are a run, the array and the place. Nothing checks the bounds."""
    (run, kind, _), (_, array, place) = signature.args, arguments
    array, place = context.make_array(kind)(context, builder, array), cgutils.unpack_tuple(builder, place)
    return builder.bitcast(cgutils.get_item_pointer(context, builder, kind, array, place), run.vector.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(typing: Any, width: Any = None) -> Any:
    """The `width` must be a constant."""
    kind = Lanes(width.literal_value)
    return kind(width), lambda *_: kind.zeros


@intrinsic
def width_of(typing: Any, run: Any = None) -> Any:
    return types.intp(run), lambda context, *_: context.get_constant(types.intp, run.width)


@intrinsic
def load(typing: Any, like: Any, array: Any, place: Any = None) -> Any:
    """A run as wide as `like`, from `array[place]` on. The place is a tuple, and the array's rows are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return like(like, array, types.UniTuple(types.intp, array.ndim)), generate


@intrinsic
def store(typing: Any, values: Any, array: Any, place: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[0], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(values, array, types.UniTuple(types.intp, array.ndim)), generate


def _fused(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, values: Any = None) -> Any:
    """`total + scale * values`, for one number `scale`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _fused(builder, arguments[0], spread(builder, total, arguments[1]), arguments[2])

    return total(total, types.float32, values), generate


@intrinsic
def add_product(typing: Any, total: Any, a: Any, b: Any = None) -> Any:
    return total(total, a, b), lambda _, builder, __, arguments: _fused(builder, *arguments)


@intrinsic
def sum_of(typing: Any, values: Any = None) -> Any:
    """By halves, so the width must be a power of two."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (run,), whole = arguments, ir.IntType(32)
        while half := run.type.count // 2:
            masks = (ir.Constant(ir.VectorType(whole, half), list(range(at, at + half))) for at in (0, half))
            run = builder.fadd(*(builder.shuffle_vector(run, run, mask) for mask in masks))
        return builder.extract_element(run, whole(0))

    return types.float32(values), generate


@intrinsic
def where_positive(typing: Any, gate: Any, values: Any = None) -> Any:
    """`values`, with 0 wherever `gate` is 0 or less. A NaN gate lets its value through, as torch's ReLU does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", arguments[0], gate.zeros), gate.zeros, arguments[1])

    return values(gate, values), generate
