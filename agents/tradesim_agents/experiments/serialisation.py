"""Jobs and their failures, as they travel between processes. Nothing that is pickled here is ever stored."""

import io
import marshal
import pickle
import sys
import traceback
from contextlib import suppress
from types import CodeType
from typing import Any, NamedTuple

import cloudpickle
from tblib import pickling_support

from tradesim.errors import InputError
from tradesim.usercode import is_installed


class Failure(NamedTuple):
    pickled: bytes
    text: str

    def error(self) -> Exception:
        """With the traceback that it had."""
        with suppress(Exception):  # it may be of a class that only the worker has
            return pickle.loads(self.pickled)
        return RuntimeError(f"A worker failed:\n{self.text}")


class _Pickler(cloudpickle.Pickler):
    """Keeps each function's file name, which cloudpickle leaves out and a traceback needs."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
    )


def pack(job: Any) -> bytes:
    """The user's functions go by value, since a worker cannot import a notebook, and may not have a script."""
    codes = (job.fit, job.settings.reward_fn, job.settings.network)
    homes = {sys.modules.get(getattr(getattr(code, "value", None), "__module__", "")) for code in codes}
    modules = [home for home in homes if home and not is_installed(getattr(home, "__file__", None))]
    modules = [module for module in modules if module.__name__ not in sys.stdlib_module_names]
    try:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        _Pickler(file := io.BytesIO()).dump(job)
        return file.getvalue()
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Your code cannot be sent to a worker: {error}. Make that object inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def attempt(bars: Any, job: bytes) -> bytes | Failure:
    from tradesim_agents.experiments.jobs import perform

    try:
        return perform(bars, pickle.loads(job))
    except Exception as error:
        pickled = b""
        with suppress(Exception):
            pickling_support.install(error)
            pickled = cloudpickle.dumps(error)
        return Failure(pickled, traceback.format_exc())


def unpack(outcome: bytes | Failure) -> bytes | Exception:
    return outcome if isinstance(outcome, bytes) else outcome.error()
