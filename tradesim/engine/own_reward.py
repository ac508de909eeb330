"""Compiles the user's `reward_fn` for the kernels, and says at which line it fails."""

import dis
import linecache
import math
import re
import sys
from functools import cache
from pathlib import PurePath
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import register_jitable

from tradesim.compiling import RULE_OPTIONS, rule
from tradesim.engine.reward import RewardStep, squash
from tradesim.engine.tables import Variant
from tradesim.errors import InputError, suggest
from tradesim.usercode import Code, is_installed, is_near, reads

_NUMBERS = (numba.types.Integer, numba.types.Float, numba.types.Boolean)
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|(?:at|from) ([^\n]+?) \((\d+)\)')


@rule
def _tanh(x: float) -> float:
    """Near 0, Lambert's continued fraction is good to 1e-14."""
    if abs(x) > 0.7:
        return squash(x, 1.0)
    square = x * x
    fourth = square * square
    above = 135135.0 + 17325.0 * square + fourth * (378.0 + square)
    return x * above / (135135.0 + 62370.0 * square + fourth * (3150.0 + 28.0 * square))


def _with_quick_tanh(value: Any) -> Any:
    """Rewards are often bounded by it, and the library's takes half as long as the whole step."""
    if value is math or value is np:
        vars(copy := ModuleType(value.__name__)).update(vars(value), tanh=_tanh)
        return copy
    return _tanh if value is math.tanh or value is np.tanh else value


@cache
def variant_paying(code: Code) -> type[Variant]:
    """A type of its own, by which `own_reward` finds the function while a kernel is compiled."""
    copies: dict[Any, FunctionType] = {}
    function = _frozen(code.value, copies)
    for source in (each.__code__ for each in copies.values()):
        for step in dis.get_instructions(source):
            if step.opname == "RAISE_VARARGS" and step.positions:
                where = _line(source.co_filename, step.positions.lineno or source.co_firstlineno)
                raise InputError(
                    f"reward_fn {code.name} cannot raise or assert, since a GPU would drop the error, at {where}\n"
                    "Return math.nan there instead, which stops with an error that names the line."
                )
    trial = numba.njit(**RULE_OPTIONS)(lambda step: function(step))
    try:
        trial.compile((numba.typeof(RewardStep(*[0.0] * len(RewardStep._fields))),))
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise InputError(_not_compiled(code, str(error), [*copies.values()])) from None
    kind = trial.nopython_signatures[0].return_type
    parts = kind if isinstance(kind, numba.types.BaseTuple) and len(kind) == 2 else [kind]
    if not all(isinstance(part, _NUMBERS) for part in parts):
        where = _line(function.__code__.co_filename, function.__code__.co_firstlineno)
        raise InputError(f"reward_fn {code.name} must always return a number, not {kind}, at {where}")
    return type(f"Variant_{code[-8:]}", (Variant,), {"reward_fn": staticmethod(function)})


def _frozen(function: Any, copies: dict[Any, FunctionType]) -> FunctionType:
    """A rule that reads what the function reads now, whatever is assigned later. Its helpers become rules too."""
    function = getattr(function, "py_func", function)
    if function not in copies:
        source, names = function.__code__, {**function.__globals__}
        cells = {name: CellType() for name in source.co_freevars}
        copy = FunctionType(source, names, None, function.__defaults__, tuple(cells.values()))
        copies[function] = register_jitable(**RULE_OPTIONS)(copy)  # compiled in full, since it may do such as print
        for name, value in reads(function).items():
            if hasattr(value, "py_func") or (isinstance(value, FunctionType) and is_near(value, function)):
                value = _frozen(value, copies)
            value = _with_quick_tanh(value)
            if name in cells:
                cells[name].cell_contents = value
            else:
                names[name] = value
    return copies[function]


def _not_compiled(code: Code, message: str, functions: list[FunctionType]) -> str:
    files = {PurePath(each.__code__.co_filename).name: each.__code__.co_filename for each in functions}
    places = ((PurePath(a or c).name, int(b or d)) for a, b, c, d in _PLACE.findall(message))
    first = functions[0].__code__.co_filename, functions[0].__code__.co_firstlineno
    where = _line(*next(((files[name], line) for name, line in places if name in files), first))
    advice = "It must take one step, and may use arithmetic, if, min, max, math, constants and other such functions."
    if unknown := re.search(r"Unknown attribute '(\w+)' of type RewardStep", message):
        hint = suggest(unknown[1], RewardStep._fields) or f" It has {', '.join(RewardStep._fields)}."
        advice = f"A step has no {unknown[1]!r}.{hint}"
    elif unknown := re.search(r"name '\w+' is not defined|Untyped global name '\w+'", message):
        advice = f"{unknown[0][0].upper()}{unknown[0][1:]}. {advice}"
    return f"Numba cannot compile reward_fn {code.name}, at {where}\n{advice}"


def not_finite(variant: Variant, terms: np.ndarray) -> InputError:
    """For a step's (planes, terms), which hold what the function was given. It is run again in Python, and watched."""
    function = vars(type(variant))["reward_fn"].__func__
    step = RewardStep(*terms[2:].ravel()[: len(RewardStep._fields)])
    place, blamed = (function.__code__.co_filename, function.__code__.co_firstlineno), []

    def watch(frame: FrameType, event: str, value: Any) -> Any:
        nonlocal place
        values = (*frame.f_locals.values(), *(value if isinstance(value, tuple) else [value]))
        if event == "exception" or any(isinstance(each, float) and not math.isfinite(each) for each in values):
            blamed.append(place)
        if event == "line" and not is_installed(frame.f_code.co_filename):
            place = frame.f_code.co_filename, frame.f_lineno
        return watch

    before = sys.gettrace()
    sys.settrace(watch)
    try:
        with np.errstate(all="ignore"):
            outcome = f"returned {np.sum(function(step))}".replace("nan", "NaN")
    except (ArithmeticError, ValueError):  # where compiled code gives NaN
        outcome = "returned NaN"
    except Exception as error:
        outcome = f"raised {error!r}"
    finally:
        sys.settrace(before)
    read = ", ".join(f"{name} = {getattr(step, name):g}" for name in step._fields if name in function.__code__.co_names)
    return InputError(
        f"reward_fn {function.__name__} {outcome}, from {_line(*[*blamed, place][0])}\n"
        f"A reward must be finite.{f' The step had {read}.' * bool(read)}"
    )


def _line(file: str, number: int) -> str:
    return f"line {number} of {PurePath(file).name}: {linecache.getline(file, number).strip()}".removesuffix(": ")
