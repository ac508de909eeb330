"""Versions of Python's and NumPy's functions that behave alike on the CPU and CUDA, for compiling a `reward_fn`.

Compiled code does not raise where Python would: `math.log(-1.0)` is NaN, and `min` or `int` may then turn that into
an ordinary number, which differs between the CPU and CUDA. These versions raise, and the step reports the failure.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from tradesim.compiler.jit import RULE_OPTIONS

MAX_INT64 = 2.0**63
WHOLE_FROM = 2.0**52  # every float of this size is a whole number


def _has_nan(value: Any) -> bool:
    """Return whether a number, or any number in a tuple or an array, is NaN."""
    return any(map(_has_nan, value)) if isinstance(value, tuple) else bool(np.isnan(value).any())


@overload(_has_nan, jit_options=RULE_OPTIONS, strict=False)
def _compile_has_nan(value: Any) -> Any:
    def in_array(value: Any) -> bool:
        found = False
        for number in value.flat:
            found |= number != number
        return found

    if isinstance(value, types.Float):
        return lambda value: value != value
    if isinstance(value, types.Array):
        return in_array
    if isinstance(value, types.BaseTuple) and len(value):
        return lambda value: _has_nan(value[0]) or _has_nan(value[1:])
    return lambda value: False


def _refusing_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of the function that raises if it is given NaN or would return it."""

    @register_jitable(**RULE_OPTIONS)
    def checked(*arguments: Any) -> Any:
        result = function(*arguments)
        if _has_nan(arguments) or _has_nan(result):
            raise ValueError
        return result

    return checked


def _refusing_overflow(to_integer: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of the function that raises for NaN, and for a number that no int64 can hold."""

    @register_jitable(**RULE_OPTIONS)
    def checked(*arguments: Any) -> Any:
        if len(arguments) == 1 and not abs(1.0 * arguments[0]) < MAX_INT64:
            raise ValueError
        return to_integer(*arguments)

    return checked


def _compiled_as(numpy_function: Callable[..., Any], formula: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `numpy_function` in plain Python, and `formula` when compiled by Numba."""

    def function(*arguments: Any) -> Any:
        return numpy_function(*arguments)

    overload(function, RULE_OPTIONS, strict=False)(lambda *_: formula)
    return function


def _clip(x: float, low: float, high: float) -> float:
    if x < low:
        return low
    return high if x > high else x


# These raise in Python for a number outside their domain.
_PARTIAL_FUNCTIONS = (
    *(math.sqrt, math.pow, math.log, math.log1p, math.log2, math.log10, math.gamma),
    *(math.sin, math.cos, math.tan, math.asin, math.acos, math.acosh, math.atanh),
)
# numba-cuda has no code for these. Each keeps NumPy's meaning, so it gives NaN and does not raise.
_NUMPY_FORMULAS: dict[Any, Callable[..., Any]] = {
    np.abs: lambda x: abs(x),
    np.ceil: lambda x: 1.0 * math.ceil(x) if abs(x) < WHOLE_FROM else x,
    np.clip: _clip,
    np.copysign: lambda x, y: math.copysign(1.0 * x, 1.0 * y),
    np.exp: lambda x: math.exp(x),
    np.expm1: lambda x: math.expm1(x),
    np.fabs: lambda x: math.fabs(x),
    np.floor: lambda x: 1.0 * math.floor(x) if abs(x) < WHOLE_FROM else x,
    np.isfinite: lambda x: math.isfinite(x),
    np.isinf: lambda x: math.isinf(x),
    np.log1p: lambda x: math.log1p(x),
    np.power: lambda x, y: x**y,
    np.sign: lambda x: (x > 0) - (x < 0) if x == x else x,
    np.sqrt: lambda x: math.sqrt(x),
    np.square: lambda x: x * x,
    np.tanh: lambda x: math.tanh(x),
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **{function: _refusing_nan(function) for function in (min, max, *_PARTIAL_FUNCTIONS)},
    **{function: _refusing_overflow(function) for function in (int, round, math.floor, math.ceil, math.trunc)},
    **{function: _compiled_as(function, formula) for function, formula in _NUMPY_FORMULAS.items()},
}


def for_both_devices(value: Any) -> Any:
    """Return the replacement for a math function that behaves alike on CPU and GPU, or `value` if it has none."""
    for original, replacement in _REPLACEMENTS.items():
        if value is original:  # not a look-up, since the value may be unhashable
            return replacement
    return value
