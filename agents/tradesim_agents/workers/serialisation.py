"""Pickles tasks and their outcomes to send between processes. The pickles are never written to disk."""

import io
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from tblib import pickling_support

from tradesim.errors import InputError
from tradesim.usercode import is_installed

Task = Callable[..., Any]


class Failure(NamedTuple):
    """An exception that a task raised, in a form that can always be sent back from a worker."""

    pickled: bytes  # empty if the exception cannot be pickled
    traceback_text: str

    def error(self) -> Exception:
        """Return the task's exception with its traceback, or a `RuntimeError` that quotes it if it cannot be loaded."""
        with suppress(Exception):  # it may be of a class that only the worker has
            return pickle.loads(self.pickled)
        return RuntimeError(f"A worker failed:\n{self.traceback_text}")


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    return marshal.loads, (marshal.dumps(code),)


class _Pickler(cloudpickle.Pickler):
    """A pickler that keeps each function's file name, which cloudpickle leaves out and a traceback needs."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child({CodeType: _reduce_code})


def pack_task(task: Task, user_code: Iterable[object] = ()) -> bytes:
    """Return the pickled task, with the definitions of the user's functions and objects in `user_code` included.

    Those go by value and not by name, since a worker cannot import a notebook, and may not have the user's script.
    """
    modules = _user_modules(user_code)
    buffer = io.BytesIO()
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        _Pickler(buffer).dump(task)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Your code cannot be sent to a worker: {error}. Make that object inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return buffer.getvalue()


def _user_modules(objects: Iterable[object]) -> set[ModuleType]:
    """Return the modules that define these objects, except installed packages and the standard library."""
    modules = set()
    for value in objects:
        module = sys.modules.get(getattr(value, "__module__", ""))
        if module is None or module.__name__ in sys.stdlib_module_names:
            continue
        if not is_installed(getattr(module, "__file__", None)):
            modules.add(module)
    return modules


def run_packed_task(packed_task: bytes, *arguments: Any) -> Any:
    """Unpickle a task and call it with these arguments. Return its result, or a `Failure` if it raises."""
    try:
        return pickle.loads(packed_task)(*arguments)
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickling_support.install(error)
            pickled = cloudpickle.dumps(error)
        return Failure(pickled, traceback.format_exc())
