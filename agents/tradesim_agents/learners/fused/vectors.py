"""Arithmetic on one row's network outputs, held as a SIMD vector of float32. Only compiled code can call it.

The operators + − × / and `abs` work element by element, and apply a plain number to every element. A vector's
width is part of its type, so a function that makes a new one takes another, `like`, for the width.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tradesim.compiler import rule, rule_by_types, simd
from tradesim.compiler.simd import broadcast, width_of
from tradesim.engine import Array

Vector = Any
# For each built-in function that works on vectors, what `rule_by_types` was given. A GPU registers the same.
OVERLOADS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _define_operator(function: Callable[[Any, Any], Any], instruction: Callable[[Any, Any, Any], Any]) -> None:
    """Make a binary operator compile to this LLVM instruction whenever either operand is a vector."""

    @intrinsic
    def operation(typing_context: Any, left: Any, right: Any = None) -> Any:
        vector_type = left if isinstance(left, simd.Vector) else right

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            operands = [
                value if value_type == vector_type else broadcast(builder, vector_type, value)
                for value, value_type in zip(values, signature.args, strict=True)
            ]
            return instruction(builder, *operands)

        operand_types = [given if given == vector_type else types.float32 for given in (left, right)]
        return vector_type(*operand_types), generate

    @rule_by_types(function)
    def implementation(left: Any, right: Any) -> Any:
        if isinstance(left, simd.Vector) or isinstance(right, simd.Vector):
            return lambda left, right: operation(left, right)
        return None

    OVERLOADS[function] = implementation


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def get_element(typing_context: Any, values: Any, element: Any = None) -> Any:
    """Return the value in one element of a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return types.float32(values, types.intp), generate


@intrinsic
def with_element(typing_context: Any, values: Any, value: Any, element: Any = None) -> Any:
    """Return a copy of a vector in which one element has a new value."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.insert_element(*arguments)

    return values(values, types.float32, types.intp), generate


@intrinsic
def zeros_like(typing_context: Any, like: Any = None) -> Any:
    """Return a vector of zeros, as wide as the one given."""
    return like(like), lambda *_: like.zeros


@rule
def _absolute(values: Vector) -> Vector:
    """Return the absolute value of each element."""
    for element in range(width_of(values)):
        values = with_element(values, abs(get_element(values, element)), element)
    return values


@rule_by_types(abs)
def _define_abs(values: Any) -> Any:
    """Make `abs` work on a vector."""
    return (lambda values: _absolute(values)) if isinstance(values, simd.Vector) else None


OVERLOADS[abs] = _define_abs


@rule
def read(like: Vector, array: Array) -> Vector:
    """Return the first values of a one-dimensional array, as a vector as wide as `like`."""
    for element in range(width_of(like)):
        like = with_element(like, array[element], element)
    return like


@rule
def read_column(like: Vector, table: Array, column: int) -> Vector:
    """Return one column of a two-dimensional array, as a vector as wide as `like`."""
    for element in range(width_of(like)):
        like = with_element(like, table[element, column], element)
    return like


@rule
def write_column(values: Vector, table: Array, column: int) -> None:
    """Write a vector to one column of a two-dimensional array."""
    for element in range(width_of(values)):
        table[element, column] = get_element(values, element)


@rule
def total(values: Vector) -> float:
    """Return the sum of a vector's elements."""
    result = get_element(values, 0)
    for element in range(1, width_of(values)):
        result += get_element(values, element)
    return result


@rule
def one_hot(like: Vector, element: float) -> Vector:
    """Return a vector as wide as `like`, with 1 in this element and 0 in the others."""
    return with_element(zeros_like(like), 1.0, int(element))


@rule
def equal(values: Vector, value: float) -> Vector:
    """Return a vector with 1 in each element that equals `value`, and 0 in the others."""
    for element in range(width_of(values)):
        values = with_element(values, get_element(values, element) == value, element)
    return values


@rule
def argmax(values: Vector) -> int:
    """Return the index of the vector's greatest value, or of the first if several are equal."""
    best_element = 0
    best_value = get_element(values, 0)
    for element in range(1, width_of(values)):
        value = get_element(values, element)
        is_better = value > best_value
        best_element = element if is_better else best_element
        best_value = value if is_better else best_value
    return best_element


@rule
def softmax(logits: Vector) -> tuple[Vector, Vector]:
    """Return the probabilities that a softmax gives these logits, and their logarithms."""
    shifted = logits - get_element(logits, argmax(logits))
    odds = shifted
    for element in range(width_of(odds)):
        odds = with_element(odds, math.exp(get_element(odds, element)), element)
    total_odds = total(odds)
    return odds / total_odds, shifted - math.log(total_odds)
