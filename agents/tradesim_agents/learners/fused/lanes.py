"""Sixteen float32 values as one compiled value, which LLVM maps to the machine's vector registers.

Numba vectorises loops, but cannot keep a block of sums in registers through one, as a matrix product must.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

import tradesim.compiling  # noqa: F401  (kernels bake this code in, so the cache must watch this file)

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ZEROS = ir.Constant(_VECTOR, None)


class Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Of `array[row, column]`, where these are the first three arguments. Nothing checks the bounds."""
    kind, (array, *place) = signature.args[0], arguments[:3]
    pointer = cgutils.get_item_pointer(context, builder, kind, context.make_array(kind)(context, builder, array), place)
    return builder.bitcast(pointer, _VECTOR.as_pointer())


@intrinsic
def zeros(typing: Any = None) -> Any:
    return Lanes()(), lambda *_: _ZEROS


@intrinsic
def load(typing: Any, array: Any, row: Any, column: Any = None) -> Any:
    """`array[row, column : column + LANES]`, of an array whose rows are contiguous."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return Lanes()(array, types.intp, types.intp), generate


@intrinsic
def store(typing: Any, array: Any, row: Any, column: Any, values: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _address(context, builder, signature, arguments), align=4)
        return context.get_dummy_value()

    return types.void(array, types.intp, types.intp, values), generate


@intrinsic
def add_scaled(typing: Any, total: Any, scale: Any, values: Any = None) -> Any:
    """`total + scale * values`, for one number `scale`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total, scale, values = arguments
        first = builder.insert_element(_ZEROS, scale, ir.IntType(32)(0))
        scales = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))
        return builder.fadd(total, builder.fmul(scales, values, flags=["contract"]), flags=["contract"])

    return total(total, types.float32, values), generate


@intrinsic
def where_positive(typing: Any, gate: Any, values: Any = None) -> Any:
    """`values`, with 0 wherever `gate` is 0 or less. A NaN gate lets its value through, as torch's ReLU does."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", arguments[0], _ZEROS), _ZEROS, arguments[1])

    return values(gate, values), generate
