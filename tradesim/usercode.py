"""The user's code as a setting. Only its name is ever stored, so opening a folder cannot run it."""

import hashlib
import inspect
import runpy
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from tradesim.errors import InputError, suggest


class Code(str):
    """Reads as NAME#FINGERPRINT. One that was read back from a file has no `value`."""

    value: Any = None

    @classmethod
    def of(cls, value: Any, essence: object = None) -> Self:
        """`essence` tells it from others of its name. A function's is its code and the values that it reads."""
        name = getattr(value, "__name__", type(value).__name__)
        digest = hashlib.sha256(repr(_essence(value if essence is None else essence, set())).encode())
        code = cls(f"{name}#{digest.hexdigest()[:8]}")
        code.value = value
        return code

    @classmethod
    def stored(cls, given: object) -> Self | None:
        """`given`, if it is one already or is the text of one."""
        if isinstance(given, str) and given[-9:-8] == "#":
            return given if isinstance(given, cls) else cls(given)
        return None

    @property
    def name(self) -> str:
        return self.rpartition("#")[0]


def _essence(value: Any, met: set[int]) -> object:
    value = getattr(value, "py_func", value)  # if Numba has compiled it
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _essence(value.co_consts, met)
    if isinstance(value, FunctionType) and id(value) not in met:
        met.add(id(value))
        # A library's functions are not followed, since they read state that changes as a program runs.
        read = [each for each in reads(value).values() if not isinstance(each, FunctionType) or is_near(each, value)]
        return _essence((value.__code__, value.__defaults__, value.__kwdefaults__, read), met)
    if isinstance(value, tuple):
        return [_essence(each, met) for each in value]
    if isinstance(value, list | dict) and id(value) not in met:
        met.add(id(value))
        return _essence(tuple(value.items() if isinstance(value, dict) else value), met)
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, int | float | str | bytes | None):
        return value
    if hasattr(type(value), "tobytes") and getattr(value, "dtype", object) != object:  # noqa: E721
        return hashlib.sha256(value.tobytes()).digest()
    return getattr(value, "__name__", type(value).__name__)


def is_near(helper: FunctionType, function: FunctionType) -> bool:
    return helper.__module__ == function.__module__ or "site-packages" not in helper.__code__.co_filename


def reads(function: FunctionType) -> dict[str, Any]:
    """The globals and the enclosing functions' variables that it names."""
    found = inspect.getclosurevars(function)
    return {**found.globals, **found.nonlocals}


def load_function(reference: str) -> Any:
    """Runs the file of `file.py:name`. Only what the user has just typed may be given to this."""
    file, _, name = reference.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        raise InputError(f"There is no file {file or reference!r}. Give the function as file.py:name.")
    sys.path.insert(0, str(path.absolute().parent))  # as for a script, so that it can import its neighbours
    defined = runpy.run_path(str(path), run_name="<reward_fn>")
    if not callable(defined.get(name)):
        raise InputError(f"{file} defines no function {name!r}.{suggest(name, defined)}")
    return defined[name]
