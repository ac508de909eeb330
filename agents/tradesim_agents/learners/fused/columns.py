"""Arithmetic on a network's outputs, for rules that serve both torch and the CPU's kernels.

In torch a `Column` is a (values, samples) tensor, a `Number` is (samples,), and `at` is a slice of them all. Compiled,
they are one sample's `Vector`, a float, and its row. Either way + − × / and `abs` work, and a number spreads over a
column.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tradesim.compiler.jit import rule, rule_by_types
from tradesim.compiler.simd import Vector, broadcast, width_of, zeros

Column = Any
Number = Any


def _lanewise(build: Callable[[Any, Any, Any], Any]) -> Callable[..., Any]:
    @intrinsic
    def operation(typing: Any, a: Any, b: Any = None) -> Any:
        kind = a if isinstance(a, Vector) else b

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(values, signature.args, strict=True)
            return build(
                builder, *(value if each == kind else broadcast(builder, kind, value) for value, each in pairs)
            )

        return kind(*(each if each == kind else types.float32 for each in (a, b))), generate

    return lambda a, b: (lambda a, b: operation(a, b)) if Vector in (type(a), type(b)) else None


for _operator, _build in {
    operator.add: ir.IRBuilder.fadd,
    operator.sub: ir.IRBuilder.fsub,
    operator.mul: ir.IRBuilder.fmul,
    operator.truediv: ir.IRBuilder.fdiv,
}.items():
    rule_by_types(_operator)(_lanewise(_build))


@intrinsic
def _get(typing: Any, values: Any, at: Any = None) -> Any:
    return types.float32(values, types.intp), lambda _, builder, __, given: builder.extract_element(*given)


@intrinsic
def _with(typing: Any, values: Any, value: Any, at: Any = None) -> Any:
    return values(values, types.float32, types.intp), lambda _, builder, __, given: builder.insert_element(*given)


def _each(function: Callable[[float], float]) -> Callable[[Column], Column]:
    def apply(values: Column) -> Column:
        for lane in range(width_of(values)):
            values = _with(values, function(_get(values, lane)), lane)
        return values

    return apply


rule_by_types(abs)(lambda values: _each(abs) if isinstance(values, Vector) else None)


def exp(values: Any) -> Any:
    return values.exp()


rule_by_types(exp)(lambda values: _each(math.exp) if isinstance(values, Vector) else lambda values: math.exp(values))


def clamp(value: Number, least: Number, most: Number) -> Number:
    return value.clamp(least, most)


rule_by_types(clamp)(lambda *_: lambda value, least, most: min(max(value, least), most))


def column(like: Column, table: Any, at: Any) -> Column:
    """Of a (values, samples) table. One with a single column for all samples is read `at` 0."""
    return table


@rule_by_types(column)
def _column(*_: Any) -> Any:
    def read(like: Column, table: Any, at: int) -> Column:
        for lane in range(width_of(like)):
            like = _with(like, table[lane, at], lane)
        return like

    return read


@rule
def write(values: Column, table: Any, at: int) -> None:
    """Compiled code's alone."""
    for lane in range(width_of(values)):
        table[lane, at] = _get(values, lane)


def total(values: Column) -> Number:
    return values.sum(0)


@rule_by_types(total)
def _total(*_: Any) -> Any:
    def add(values: Column) -> Number:
        sums = _get(values, 0)
        for lane in range(1, width_of(values)):
            sums += _get(values, lane)
        return sums

    return add


def one_at(like: Column, place: Number) -> Column:
    """1 at that place, and 0 elsewhere."""
    return (torch.arange(len(like), device=like.device)[:, None] == place).float()


@rule_by_types(one_at)
def _one_at(like: Any, _: Any) -> Any:
    width = like.width
    return lambda like, place: _with(zeros(width), 1.0, int(place))


def equal(values: Column, value: Number) -> Column:
    return (values == value).float()


@rule_by_types(equal)
def _equal(*_: Any) -> Any:
    def compare(values: Column, value: Number) -> Column:
        for lane in range(width_of(values)):
            values = _with(values, _get(values, lane) == value, lane)
        return values

    return compare


def best(values: Column) -> Number:
    """The first place of the greatest."""
    return values.max(0).indices


@rule_by_types(best)
def _best(*_: Any) -> Any:
    def find(values: Column) -> Number:
        place, top = 0, _get(values, 0)
        for lane in range(1, width_of(values)):
            value = _get(values, lane)
            place, top = (lane, value) if value > top else (place, top)
        return place

    return find


def softmax(logits: Column) -> tuple[Column, Column]:
    """The probabilities, and their logs."""
    logs = logits.log_softmax(0)
    return logs.exp(), logs


@rule_by_types(softmax)
def _softmax(*_: Any) -> Any:
    def normalise(logits: Column) -> tuple[Column, Column]:
        logits = logits - _get(logits, best(logits))
        odds = exp(logits)
        return odds / total(odds), logits - math.log(total(odds))

    return normalise


def apart(values: Column) -> tuple[Column, Number]:
    """All but the last, and the last."""
    return values[:-1], values[-1]


@rule_by_types(apart)
def _apart(values: Any) -> Any:
    last = values.width - 1
    return lambda values: (_copied(values, zeros(last), last), _get(values, last))


def joined(values: Column, last: Number) -> Column:
    return torch.cat([values, last[None]])


@rule_by_types(joined)
def _joined(values: Any, _: Any) -> Any:
    count, wider = values.width, values.width + 1
    return lambda values, last: _with(_copied(values, zeros(wider), count), last, count)


@rule
def _copied(values: Column, into: Column, count: int) -> Column:
    for lane in range(count):
        into = _with(into, _get(values, lane), lane)
    return into
