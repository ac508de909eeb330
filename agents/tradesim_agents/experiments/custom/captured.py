"""Fingerprints all that a `fit` or a `network` takes to a worker, so that a study never resumes with other data.

A pickle's bytes would not do: they hold memory addresses and the order of sets, which differ between processes.
"""

import copyreg
import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.usercode import is_installed

_OWN_PACKAGES = ("tradesim", "tradesim_agents")
_SCALARS = (int, float, complex, str, bytes, type(None))


class Captured(NamedTuple):
    """Plain values, such as numbers and lists of them, count as code. Arrays, tables and other objects are data."""

    code: str
    data: dict[str, str]  # by the name of the variable that holds it

    def changed_since(self, before: "Captured") -> list[str]:
        """Return the variables that both read, and that now hold other data."""
        return [name for name, digest in self.data.items() if before.data.get(name, digest) != digest]


def captured_by(fit: Any) -> Captured:
    """Return the fingerprints of a function of a fold, or of a regressor."""
    function = fit.func if isinstance(fit, partial) else fit
    walk = _Walk(home=function.__module__ if isinstance(function, FunctionType) else None)
    if hasattr(fit, "get_params"):  # it is cloned, so whatever it has been fitted to is dropped
        walk.add_variables({"fit": type(fit), **fit.get_params()})
    else:
        walk.add_variables({"fit": fit})
    return walk.captured()


def captured_by_network(module: Any) -> Captured:
    """Return the fingerprints of a torch module. The weights that it trains are left out: they are drawn at random."""
    walk = _Walk(home=None)
    for weights in module.parameters():
        if weights.requires_grad:
            walk.leave_out(weights)
    walk.add_variables({"network": module})
    return walk.captured()


class _Digest(NamedTuple):
    value: bytes
    is_data: bool = False


def _hashed(content: Any, is_data: bool = False) -> _Digest:
    return _Digest(hashlib.sha256(content).digest(), is_data)


def _joined(parts: Iterable[_Digest], is_data: bool = False) -> _Digest:
    parts = list(parts)
    return _hashed(b"".join(part.value for part in parts), is_data or any(part.is_data for part in parts))


class _Walk:
    """Follows the user's functions and classes to the values that they read. A library's are known by name alone."""

    def __init__(self, home: str | None) -> None:
        self.home = home  # the module of `fit`, which is the user's even if it is installed
        self.code = hashlib.sha256()
        self.data: dict[str, Any] = {}
        self._known: dict[int, tuple[Any, _Digest]] = {}  # each object is kept, so that no other takes its id

    def add_variables(self, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            digest = self._digest(value)
            total = self.data.setdefault(name, hashlib.sha256()) if digest.is_data else self.code
            total.update(digest.value)

    def leave_out(self, value: Any) -> None:
        self._known[id(value)] = value, _hashed(b"left out")

    def captured(self) -> Captured:
        return Captured(self.code.hexdigest(), {name: digest.hexdigest() for name, digest in self.data.items()})

    def _digest(self, value: Any) -> _Digest:
        if isinstance(value, _SCALARS):
            return _hashed(ascii(value).encode())
        if id(value) not in self._known:
            self.leave_out(value)  # where it is met again within itself
            self._known[id(value)] = value, self._digest_anew(value)
        return self._known[id(value)][1]

    def _digest_anew(self, value: Any) -> _Digest:
        if type(value) in (tuple, list):
            return _joined(map(self._digest, value))
        if type(value) is dict:
            return _joined(map(self._digest, value.items()))
        if isinstance(value, set | frozenset):
            return _joined(sorted(map(self._digest, value)), is_data=isinstance(value, set))
        if type(value) is np.ndarray and not value.dtype.hasobject and not value.dtype.names:
            content = _hashed(np.ascontiguousarray(value).reshape(-1).view(np.uint8), is_data=True)
            return _joined([self._digest((value.dtype.str, value.shape)), content])
        if (code := self._as_code(value)) is not None:
            return self._digest(code)
        return _joined([self._digest(type(value)), self._digest(_contents(value))], is_data=True)

    def _as_code(self, value: Any) -> object:
        """Return what stands for a piece of code, and add the variables that it reads. Return None for data."""
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_consts
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType) and self._is_users(value.__globals__):
            self.add_variables(self._variables(value))
            self.code.update(self._digest(value.__code__).value)
            return value.__qualname__
        is_named_callable = callable(value) and hasattr(value, "__name__") and not self._owns(type(value))
        if is_named_callable or isinstance(value, classmethod):
            # A library's function may wrap the user's, and a built-in method belongs to an object.
            return value.__name__, getattr(value, "__wrapped__", None), getattr(value, "__self__", None)
        return None

    def _class(self, kind: type) -> str:
        for base in kind.__mro__:
            if self._owns(base):
                self.add_variables(
                    {
                        f"{base.__name__}.{name}": member
                        for name, member in vars(base).items()
                        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
                    }
                )
        return kind.__qualname__

    def _variables(self, function: FunctionType) -> dict[str, Any]:
        """Return its defaults, and the variables that it names, those in the user's other modules included."""
        code = function.__code__
        instructions = list(_instructions(code))
        loaded = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}

        variables = {name: function.__globals__[name] for name in sorted(loaded & function.__globals__.keys())}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has not been assigned yet
                variables[name] = cell.cell_contents
        variables |= zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False)
        variables |= function.__kwdefaults__ or {}

        modules = [value for value in variables.values() if isinstance(value, ModuleType)]
        for module in modules:  # it grows, by the modules within them
            if self._is_users(vars(module)):
                for name in sorted(attributes & vars(module).keys()):
                    variables[f"{module.__name__}.{name}"] = value = getattr(module, name)
                    if isinstance(value, ModuleType) and value not in modules:
                        modules.append(value)
        return variables

    def _owns(self, kind: type) -> bool:
        """Return whether the user wrote this class."""
        return self._is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))

    def _is_users(self, namespace: dict[str, Any]) -> bool:
        """Return whether these are the globals of the user's own module, script or notebook."""
        name = str(namespace.get("__name__"))
        if name in (self.home, "__main__"):
            return True
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package in _OWN_PACKAGES:
            return False
        return not is_installed(namespace.get("__file__"))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield its instructions, and those of the functions that it defines."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _contents(value: Any) -> object:
    """Return the simpler values that an object is made of, whatever their layout in memory."""
    if type(value) is np.ndarray:  # the padding between a record's fields holds anything
        return [value[name] for name in value.dtype.names] if value.dtype.names else value.tolist()
    if isinstance(value, pd.Index):
        return list(value.names), str(value.dtype), _row_hashes(value)
    if isinstance(value, pd.Series):
        return value.name, value.index, str(value.dtype), _row_hashes(value)
    if isinstance(value, pd.DataFrame):
        return value.index, [(name, str(column.dtype), _row_hashes(column)) for name, column in value.items()]
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.nn.Module):  # its mode is set anew, and each process numbers its hooks
            return {name: part for name, part in vars(value).items() if "hook" not in name and name != "training"}
        if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
            return None
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        parts = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # such as an open file, which holds no data of its own
        return None
    return parts if isinstance(parts, str) else [list(part) if isinstance(part, Iterator) else part for part in parts]


def _row_hashes(values: pd.Series | pd.Index) -> np.ndarray:
    return pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy()
