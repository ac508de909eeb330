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
        names, holders = sorted(_names(value.__code__)), [each for each in read if _is_users(each)]
        read += [getattr(each, name) for each in holders for name in names if name in vars(each)]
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


def is_installed(file: str | None) -> bool:
    return bool(file) and bool({"site-packages", "dist-packages"} & set(Path(str(file)).parts))


def is_near(helper: FunctionType, function: FunctionType) -> bool:
    return helper.__module__ == function.__module__ or not is_installed(helper.__code__.co_filename)


def _is_users(value: Any) -> bool:
    """Whether it is a module or an object of the user's own, whose attributes may be settings."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in sys.stdlib_module_names and not is_installed(
            vars(value).get("__file__")
        )
    return hasattr(value, "__dict__") and not isinstance(value, FunctionType)


def _names(code: CodeType) -> set[str]:
    """In it, and in the functions that it defines."""
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def reads(function: FunctionType) -> dict[str, Any]:
    """The globals and the enclosing functions' variables that it names."""
    named = {
        name: function.__globals__[name] for name in sorted(_names(function.__code__) & function.__globals__.keys())
    }
    return named | dict(inspect.getclosurevars(function).nonlocals)


def load_function(reference: str) -> Any:
    """Runs the file of `file.py:name`. Only what the user has just typed may be given to this."""
    file, _, name = reference.rpartition(":")
    if not (path := Path(file).expanduser()).is_file():
        fault = f"There is no file {file!r}" if file else f"{reference!r} names no function"
        raise InputError(f"{fault}. Give it as file.py:name.")
    sys.path.insert(0, str(path.absolute().parent))  # as for a script, so that it can import its neighbours
    defined = runpy.run_path(str(path), run_name="<reward_fn>")
    if not callable(defined.get(name)):
        raise InputError(f"{file} defines no function {name!r}.{suggest(name, defined)}")
    return defined[name]
