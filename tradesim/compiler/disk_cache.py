"""Keeps compiled kernels on disk, survives a damaged or full cache, and tells the user when compiling starts."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

logger = logging.getLogger("tradesim")

MAX_WAIT_SECONDS = 30  # for another process to compile a kernel. One that takes longer may have been suspended.


class _CompileNotice(event.Listener):
    """Logs one message to explain the wait when the first kernel is compiled.

    Numba sends the compile event only when its cache has missed.
    """

    def __init__(self) -> None:
        self.logged = False
        self.cache_is_writable = True

    def on_start(self, compile_event: Any) -> None:
        function = compile_event.data["dispatcher"].py_func
        if self.logged or not getattr(function, "is_cached", False):
            return
        self.logged = True
        if self.cache_is_writable:
            outlook = "later runs will reuse them"
        else:
            outlook = "no cache can be written, so set NUMBA_CACHE_DIR to keep them"
        logger.warning("Compiling tradesim's kernels for this machine; %s.", outlook)

    def on_end(self, compile_event: Any) -> None:
        pass


_compile_notice = _CompileNotice()
event.register("numba:compile", _compile_notice)


def enable_disk_cache(kernel: Any) -> None:
    """Turn on Numba's disk cache for the kernel, if there is a folder that it can write to."""
    try:
        kernel.enable_caching()
    except RuntimeError:
        _compile_notice.cache_is_writable = False
        return
    if type(kernel._cache) is FunctionCache:  # numba-cuda's cache has a key of another form
        _use_stable_index_key(kernel._cache, kernel.py_func)
        _compile_in_one_process(kernel)
    _tolerate_file_errors(kernel._cache)


def _compile_in_one_process(kernel: Any) -> None:
    """Make a process that needs the kernel wait while another compiles it, and then load it from the cache."""
    compile_or_load = kernel.compile
    index_path = Path(kernel._cache._cache_file._index_path)

    def compile_in_turn(signature: Any) -> Any:
        if kernel.overloads or index_path.exists():
            return compile_or_load(signature)
        with _turn_at(index_path.with_suffix(".lock")):
            return compile_or_load(signature)

    kernel.compile = compile_in_turn


@contextmanager
def _turn_at(lock_path: Path) -> Iterator[None]:
    """Hold a lock file inside the `with` block. It only saves work, so the block runs even if there is no lock."""
    from filelock import FileLock

    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # The wait timed out, or the file system has no locks.
            held.enter_context(FileLock(lock_path, timeout=MAX_WAIT_SECONDS))
        yield
    with suppress(OSError):
        lock_path.unlink()


def is_first_use(kernel: Any) -> bool:
    """Return whether the kernel has a disk cache, and that holds no variant of it yet."""
    folder = kernel.stats.cache_path
    function = kernel.py_func
    key = function.__qualname__.rpartition("_")[-1]
    return folder is not None and not any(Path(folder).glob(f"*.{function.__name__}_*{key}-*.nbi"))


def _use_stable_index_key(disk_cache: Any, function: FunctionType) -> None:
    """Make the cache find the kernel by a description of its closure, and not by a hash of the closure's pickle.

    The pickle of a nested function differs with whether Python read it from source or from a .pyc file, and with
    the folder that it is in. Each such difference would compile the kernel again.
    """

    def stable_key(signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple(), _describe(function)

    disk_cache._index_key = stable_key


def _describe(value: object) -> object:
    """Return plain data that identifies one of a kernel's closure values, and is the same in every process.

    A tradesim function is identified by where it is defined and by its own closure values. Its source need not be
    included, because `cache_key` covers that.
    """
    value = getattr(value, "py_func", value)
    if isinstance(value, FunctionType) and str(value.__module__).startswith("tradesim"):
        code = value.__code__
        closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
        positions = tuple(code.co_positions())  # these tell apart two lambdas on one line
        return value.__module__, code.co_qualname, positions, _describe(closure), _describe(value.__defaults__)
    if isinstance(value, tuple):
        return type(value).__name__, *map(_describe, value)
    if isinstance(value, int | float | str | None):
        return repr(value)
    return dumps(value)


def _tolerate_file_errors(disk_cache: Any) -> None:
    """Patch Numba's disk cache so that a damaged file counts as a cache miss, and a failed write is not an error."""
    load = disk_cache.load_overload
    save = disk_cache.save_overload

    def delete_index() -> None:
        # Numba writes the index first. After a failed save, it could name a file that holds another signature's code.
        with suppress(OSError):
            Path(disk_cache._cache_file._index_path).unlink()

    def load_or_miss(*arguments: Any) -> Any:
        try:
            return load(*arguments)
        except Exception:  # unpickling a damaged file can raise any exception
            delete_index()
            return None

    def save_or_warn(*arguments: Any) -> None:
        try:
            save(*arguments)
        except Exception as error:  # saving reads the index too
            delete_index()
            _warn_not_cached(getattr(error, "strerror", None) or str(error))

    disk_cache.load_overload = load_or_miss
    disk_cache.save_overload = save_or_warn


@cache
def _warn_not_cached(cause: str) -> None:
    """Warn that kernels cannot be saved to disk, once for each cause."""
    logger.warning(
        "Cannot cache tradesim's kernels (%s), so the next run will compile them again. "
        "Set NUMBA_CACHE_DIR to keep them in another folder.",
        cause,
    )
