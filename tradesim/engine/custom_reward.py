"""Compiles the user's `reward_fn` for the kernels, and says at which line it fails."""

import builtins
import dis
import linecache
import math
import re
import sys
import traceback
from functools import cache
from pathlib import PurePath
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import register_jitable

from tradesim.compiler.jit import RULE_OPTIONS
from tradesim.engine import custom_math
from tradesim.engine.reward import RewardStep
from tradesim.engine.types import Variant
from tradesim.errors import InputError, suggest
from tradesim.usercode import Code, is_near, reads

_NUMBERS = (numba.types.Integer, numba.types.Float, numba.types.Boolean)
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|(?:at|from) ([^\n]+?) \((\d+)\)')


@cache
def variant_paying(code: Code) -> type[Variant]:
    """A type of its own, by which `own_reward` finds the function while a kernel is compiled."""
    copies: dict[Any, FunctionType] = {}
    function = _frozen(code.value, copies)
    functions = list(copies.values())
    for source in (each.__code__ for each in functions):
        for step in dis.get_instructions(source):
            if step.opname == "RAISE_VARARGS" and step.positions:
                where = _line(source.co_filename, step.positions.lineno or source.co_firstlineno)
                raise InputError(
                    f"reward_fn {code.name} cannot raise or assert, since its message would be lost, at {where}\n"
                    "Return math.nan there instead, which stops with an error that names the line."
                )
    trial = numba.njit(**RULE_OPTIONS)(lambda step: function(step))
    try:
        trial.compile((numba.typeof(RewardStep(*[0.0] * len(RewardStep._fields))),))
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise InputError(_not_compiled(code, str(error), functions)) from None
    kind = trial.nopython_signatures[0].return_type
    parts = kind if isinstance(kind, numba.types.BaseTuple) and len(kind) == 2 else [kind]
    if not all(isinstance(part, _NUMBERS) for part in parts):
        where = _line(function.__code__.co_filename, function.__code__.co_firstlineno)
        raise InputError(f"reward_fn {code.name} must always return a number, not {kind}, at {where}")
    return type(f"Variant_{code[-8:]}", (Variant,), {"reward_fn": staticmethod(function), "functions": functions})


def _frozen(function: Any, copies: dict[Any, FunctionType]) -> FunctionType:
    """A rule that reads what the function reads now, whatever is assigned later. Its helpers become rules too."""
    function = getattr(function, "py_func", function)
    if function not in copies:
        source, names = function.__code__, {**function.__globals__}
        cells = {name: CellType() for name in source.co_freevars}
        copy = FunctionType(source, names, None, function.__defaults__, tuple(cells.values()))
        copies[function] = register_jitable(**RULE_OPTIONS)(copy)  # compiled in full, since it may do such as print
        named = _names_in(source)
        used_builtins = {name: vars(builtins)[name] for name in named & vars(builtins).keys()}
        for name, value in (used_builtins | reads(function)).items():
            value = _for_kernels(value, function, copies)
            if name in cells:
                cells[name].cell_contents = value
            else:
                names[name] = value
    return copies[function]


def _names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code names, with those of the functions that it defines."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _for_kernels(value: Any, reader: FunctionType, copies: dict[Any, FunctionType], within: tuple = ()) -> Any:
    """Return what a kernel should see in place of a value that `reader` names. `within` has the enclosing modules."""
    if isinstance(value, ModuleType) and value not in within:
        module = ModuleType(value.__name__)
        vars(module).update(vars(value))
        for name in _names_in(reader.__code__) & vars(value).keys():
            vars(module)[name] = _for_kernels(vars(value)[name], reader, copies, (*within, value))
        return module
    if hasattr(value, "py_func") or (isinstance(value, FunctionType) and is_near(value, reader)):
        return _frozen(value, copies)
    return custom_math.for_both_devices(value)


def _lines_named(message: str, functions: list[FunctionType]) -> list[str]:
    """Return each line of these functions' files that a message of Numba's points to."""
    files = {PurePath(each.__code__.co_filename).name: each.__code__.co_filename for each in functions}
    places = ((PurePath(a or c).name, int(b or d)) for a, b, c, d in _PLACE.findall(message))
    return [_line(files[name], line) for name, line in places if name in files]


def not_compiled_for_gpu(variant: Variant, error: Exception) -> InputError | None:
    """Return an error that names the line of the `reward_fn` at which numba-cuda failed, or None if it did not."""
    functions = getattr(variant, "functions", [])
    # An error in typing has the place in its message. In code generation, only the compiler's frames have it.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    instructions = [frame.f_locals["inst"] for frame in frames if "inst" in frame.f_locals]
    places = [f"at {instruction.loc}" for instruction in instructions if hasattr(instruction, "loc")]
    lines = _lines_named("\n".join([*reversed(places), str(error)]), functions)
    if not lines:
        return None
    return InputError(
        f"reward_fn {functions[0].__name__} cannot be compiled for a GPU, at {lines[0]}\n"
        "Write that line with arithmetic and functions from math, or use device cpu."
    )


def _not_compiled(code: Code, message: str, functions: list[FunctionType]) -> str:
    source = functions[0].__code__
    where = [*_lines_named(message, functions), _line(source.co_filename, source.co_firstlineno)][0]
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

    files = {each.__code__.co_filename for each in vars(type(variant))["functions"]}

    def watch(frame: FrameType, event: str, value: Any) -> Any:
        nonlocal place
        values = (*frame.f_locals.values(), *(value if isinstance(value, tuple) else [value]))
        if event == "exception" or any(isinstance(each, float) and not math.isfinite(each) for each in values):
            blamed.append(place)
        if event == "line" and frame.f_code.co_filename in files:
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
