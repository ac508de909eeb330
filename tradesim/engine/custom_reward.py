"""Prepares the user's `reward_fn` to be compiled into the kernels, and explains at which line it fails."""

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
from tradesim.engine.custom_term import RewardStep
from tradesim.engine.reward import PART_PLANES
from tradesim.engine.types import Variant
from tradesim.errors import InputError, suggest
from tradesim.usercode import Code, is_users_helper, reads

_NUMBER_TYPES = (numba.types.Integer, numba.types.Float, numba.types.Boolean)
# The two ways in which Numba's messages give a file and a line.
_LOCATION = re.compile(r'File "([^"]+)", line (\d+)|(?:at|from) ([^\n]+?) \((\d+)\)')

Copies = dict[Any, FunctionType]  # each of the user's functions, and its copy for the kernels


@cache
def variant_class_for(code: Code) -> type[Variant]:
    """Return a subclass of `Variant` (the kernels' compile options) that carries the user's reward function.

    Numba specialises a kernel on its arguments' types, so attaching the function to a type is how it gets compiled in.
    Raise `InputError` if the function cannot be compiled.
    """
    copies: Copies = {}
    reward_fn = _frozen_copy(code.value, copies)
    functions = list(copies.values())
    _refuse_raising(code, functions)
    _check_compiles(code, reward_fn, functions)
    return type(f"Variant_{code[-8:]}", (Variant,), {"reward_fn": staticmethod(reward_fn), "functions": functions})


def _refuse_raising(code: Code, functions: list[FunctionType]) -> None:
    """Raise an `InputError` if any of the functions has a `raise` or an `assert`, whose message a kernel would lose."""
    for function in functions:
        source = function.__code__
        for instruction in dis.get_instructions(source):
            if instruction.opname == "RAISE_VARARGS" and instruction.positions:
                where = _quote_line(source.co_filename, instruction.positions.lineno or source.co_firstlineno)
                raise InputError(
                    f"reward_fn {code.name} cannot raise or assert, since its message would be lost, at {where}\n"
                    "Return math.nan there instead, which stops with an error that names the line."
                )


def _check_compiles(code: Code, reward_fn: FunctionType, functions: list[FunctionType]) -> None:
    """Raise an `InputError` unless Numba can compile the function, and it returns a number or a pair of numbers."""
    trial = numba.njit(**RULE_OPTIONS)(lambda step: reward_fn(step))
    step_type = numba.typeof(RewardStep(*[0.0] * len(RewardStep._fields)))
    try:
        trial.compile((step_type,))
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise InputError(_explain_compile_error(code, str(error), functions)) from None
    returned = trial.nopython_signatures[0].return_type
    is_pair = isinstance(returned, numba.types.BaseTuple) and len(returned) == 2
    parts = returned if is_pair else [returned]
    if not all(isinstance(part, _NUMBER_TYPES) for part in parts):
        where = _quote_definition(reward_fn)
        raise InputError(f"reward_fn {code.name} must always return a number, not {returned}, at {where}")


def _frozen_copy(function: Any, copies: Copies) -> FunctionType:
    """Return a copy of the user's function that Numba code can call, with its globals fixed at their present values.

    The user's helpers that it calls are copied in the same way. `copies` caches the functions already copied.
    """
    function = getattr(function, "py_func", function)
    if function in copies:
        return copies[function]
    source = function.__code__
    copy_globals = dict(function.__globals__)
    cells = {name: CellType() for name in source.co_freevars}
    copy = FunctionType(source, copy_globals, None, function.__defaults__, tuple(cells.values()))
    # Not a `rule`: it needs Numba's whole compiler, since it may do such things as print.
    copies[function] = register_jitable(**RULE_OPTIONS)(copy)
    used_builtins = {name: vars(builtins)[name] for name in _names_in(source) & vars(builtins).keys()}
    for name, value in (used_builtins | reads(function)).items():
        value = _for_kernels(value, function, copies)
        if name in cells:
            cells[name].cell_contents = value
        else:
            copy_globals[name] = value
    return copies[function]


def _names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code names, with those of the functions that it defines."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _for_kernels(value: Any, reader: FunctionType, copies: Copies, within: tuple = ()) -> Any:
    """Return the Numba-compilable replacement for a global or closure value that the user's function `reader` uses.

    The user's own functions are copied with their globals frozen, and math functions are swapped for versions that
    behave alike on CPU and GPU. Modules are searched recursively; `within` lists the enclosing ones, to stop cycles.
    """
    if isinstance(value, ModuleType) and value not in within:
        module = ModuleType(value.__name__)
        vars(module).update(vars(value))
        for name in _names_in(reader.__code__) & vars(value).keys():
            vars(module)[name] = _for_kernels(vars(value)[name], reader, copies, (*within, value))
        return module
    if hasattr(value, "py_func") or (isinstance(value, FunctionType) and is_users_helper(value, reader)):
        return _frozen_copy(value, copies)
    return custom_math.for_both_devices(value)


def _lines_named(message: str, functions: list[FunctionType]) -> list[str]:
    """Return the source lines, in these functions' files, that a Numba error message refers to."""
    paths = {PurePath(each.__code__.co_filename).name: each.__code__.co_filename for each in functions}
    lines = []
    for match in _LOCATION.finditer(message):
        file, number = filter(None, match.groups())
        name = PurePath(file).name
        if name in paths:
            lines.append(_quote_line(paths[name], int(number)))
    return lines


def not_compiled_for_gpu(variant: Variant, error: Exception) -> InputError | None:
    """Return an error that names the line of the `reward_fn` that numba-cuda could not compile, or else None."""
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


def _explain_compile_error(code: Code, message: str, functions: list[FunctionType]) -> str:
    """Turn Numba's long `message` on a reward function into a short one, with the failing line and how to fix it."""
    lines = _lines_named(message, functions)
    where = lines[0] if lines else _quote_definition(functions[0])
    advice = "It must take one step, and may use arithmetic, if, min, max, math, constants and other such functions."
    unknown_field = re.search(r"Unknown attribute '(\w+)' of type RewardStep", message)
    unknown_name = re.search(r"name '\w+' is not defined|Untyped global name '\w+'", message)
    if unknown_field:
        field = unknown_field.group(1)
        hint = suggest(field, RewardStep._fields) or f" It has {', '.join(RewardStep._fields)}."
        advice = f"A step has no {field!r}.{hint}"
    elif unknown_name:
        cause = unknown_name.group()
        advice = f"{cause[0].upper()}{cause[1:]}. {advice}"
    return f"Numba cannot compile reward_fn {code.name}, at {where}\n{advice}"


def not_finite(variant: Variant, terms: np.ndarray) -> InputError:
    """Return the error for a step in which the user's `reward_fn` gave NaN or infinity, naming the line to blame.

    `terms` is that step's buffer of reward terms, in which the kernel saved the function's inputs.
    """
    attributes = vars(type(variant))
    reward_fn = attributes["reward_fn"].__func__
    step = RewardStep(*terms[PART_PLANES:].ravel()[: len(RewardStep._fields)])
    outcome, where = _trace_failure(reward_fn, step, attributes["functions"])
    message = f"reward_fn {reward_fn.__name__} {outcome}, from {where}\nA reward must be finite."
    inputs = [f"{name} = {getattr(step, name):g}" for name in step._fields if name in reward_fn.__code__.co_names]
    if inputs:
        message += f" The step had {', '.join(inputs)}."
    return InputError(message)


def _trace_failure(reward_fn: FunctionType, step: RewardStep, functions: list[FunctionType]) -> tuple[str, str]:
    """Rerun a failed `reward_fn` in plain Python, to find the first line that raised or gave NaN or infinity.

    Return a description of the outcome, such as "returned NaN", and that line.
    """
    user_files = {each.__code__.co_filename for each in functions}
    latest_line = (reward_fn.__code__.co_filename, reward_fn.__code__.co_firstlineno)
    blamed_lines = []

    def watch(frame: FrameType, event: str, value: Any) -> Any:
        nonlocal latest_line
        returned = value if isinstance(value, tuple) else (value,)
        values = (*frame.f_locals.values(), *returned)
        if event == "exception" or any(isinstance(each, float) and not math.isfinite(each) for each in values):
            blamed_lines.append(latest_line)
        if event == "line" and frame.f_code.co_filename in user_files:
            latest_line = (frame.f_code.co_filename, frame.f_lineno)
        return watch

    earlier_tracer = sys.gettrace()
    sys.settrace(watch)
    try:
        with np.errstate(all="ignore"):
            outcome = f"returned {np.sum(reward_fn(step))}".replace("nan", "NaN")
    except (ArithmeticError, ValueError):  # where compiled code gives NaN
        outcome = "returned NaN"
    except Exception as error:
        outcome = f"raised {error!r}"
    finally:
        sys.settrace(earlier_tracer)
    file, number = blamed_lines[0] if blamed_lines else latest_line
    return outcome, _quote_line(file, number)


def _quote_definition(function: FunctionType) -> str:
    return _quote_line(function.__code__.co_filename, function.__code__.co_firstlineno)


def _quote_line(file: str, number: int) -> str:
    """Return a line's number, its file's name and, if the source can be found, its text."""
    return f"line {number} of {PurePath(file).name}: {linecache.getline(file, number).strip()}".removesuffix(": ")
