"""Computes the key under which a Numba kernel is cached on disk.

Numba's cache notices edits to the kernel's own file only. A kernel also bakes in the functions that it calls, the
constants that they read and the layouts of their named tuples, which may all be in other files. The key covers those.
"""

import hashlib
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from numba.core.dispatcher import Dispatcher

RULES: set[Callable[..., Any]] = set()  # every function that has been made callable from a kernel


def cache_key(kernel: FunctionType) -> str:
    """Return a hash of all the source files and constants that the kernel can reach."""
    digest = hashlib.sha256(_compiler_source())
    for name in sorted(_modules_reached(kernel)):
        module = sys.modules[name]
        digest.update(_source(module))
        digest.update(repr(_constants(module)).encode())
    return digest.hexdigest()[:12]


def _modules_reached(kernel: FunctionType) -> set[str]:
    """Return the names of the tradesim modules that define the kernel, its possible callees, and their types."""
    modules = set()
    visited = {id(kernel)}
    waiting: list[Any] = [kernel]
    while waiting:
        current = waiting.pop()
        name = current.__name__ if isinstance(current, ModuleType) else current.__module__ or ""
        neighbours = list(_closure_values(current))
        if name.startswith("tradesim") and name not in modules:
            modules.add(name)
            neighbours += vars(sys.modules[name]).values()
        for neighbour in neighbours:
            if isinstance(neighbour, Dispatcher):
                neighbour = neighbour.py_func
            if id(neighbour) not in visited and _can_be_compiled_in(neighbour):
                visited.add(id(neighbour))
                waiting.append(neighbour)
    return modules


def _can_be_compiled_in(value: object) -> bool:
    """Return whether a kernel's code may depend on the value: a jitted function, named tuple class, enum or module."""
    if isinstance(value, FunctionType):
        return value in RULES or hasattr(value, "is_cached")
    if isinstance(value, type):
        return issubclass(value, tuple | int)
    # A package's attributes depend on what has been imported so far, which would make the key vary.
    return isinstance(value, ModuleType) and "__path__" not in vars(value)


def _closure_values(function: object) -> Iterator[object]:
    """Yield what a function closes over, and the members of any tuple among that."""
    for cell in getattr(function, "__closure__", None) or ():
        try:
            value = cell.cell_contents
        except ValueError:  # the enclosing function has not assigned it yet
            continue
        yield from value if isinstance(value, tuple) else (value,)


def _constants(module: ModuleType) -> dict[str, object]:
    """Return the module's upper-case globals that hold plain data, by name, including those that it imports."""
    return {name: value for name, value in vars(module).items() if name.isupper() and _is_plain_data(value)}


def _is_plain_data(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain_data, value))
    return isinstance(value, int | float | str)


@cache
def _source(module: ModuleType) -> bytes:
    return Path(str(module.__file__)).read_bytes()


@cache
def _compiler_source() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
