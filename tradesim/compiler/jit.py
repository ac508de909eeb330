"""What all compiled code is made with, and a disk cache that never runs stale code."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event
from numba.core.compiler import Compiler
from numba.extending import overload

from tradesim.compiler.cache_key import RULES, cache_key

# `linking` depends on Numba's internals, so it is used only on the versions that it is tested with.
# Numba's own compiler takes about twice as long to make the same kernels.
LINKING_TESTED_ON = {(0, 68)}
if numba.version_info.short in LINKING_TESTED_ON:
    from tradesim.compiler.linking import KernelCompiler, RuleCompiler
else:
    KernelCompiler = RuleCompiler = Compiler  # type: ignore[misc]

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")
RULE_OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy"}


def rule(function: Function, inlined: bool = True) -> Function:
    """Plain Python that CPU kernels, CUDA kernels and the CUDA simulator can all call. It cannot allocate."""
    overload(function, RULE_OPTIONS, strict=False)(lambda *_, **__: function)
    rule_by_types(function, inlined)(lambda *_, **__: function)
    return function


def rule_by_types(function: Callable[..., Any], inlined: bool = True) -> Callable[[Function], Function]:
    """Decorates what gives a CPU kernel the code for `function`, from its arguments' types."""
    RULES.add(function)
    options = RULE_OPTIONS | {"pipeline_class": RuleCompiler, "forceinline": inlined, "no_cfunc_wrapper": True}
    return overload(function, options, strict=False, target="cpu")


def subroutine(function: Function) -> Function:
    """A rule that is too large to copy to each place that calls it."""
    return rule(function, inlined=False)


@rule
def index(value: int) -> int:
    """The same value, which the compiler now knows is not negative: that spares each use a wrap-around test."""
    return value & 0x7FFFFFFF


def side_by_side(functions: Sequence[Callable[[Any], Value]], off: Value) -> Callable[[int, Any], tuple[Value, ...]]:
    """One rule that gives every function's value for a subject. Those whose bit is not set in `wanted` give `off`, and
    where that is known as the kernel is compiled, they are left out of it."""
    first, *others = functions
    if not others:
        return rule(lambda wanted, subject: (first(subject) if wanted & 1 else off,))
    rest = side_by_side(others, off)
    return rule(lambda wanted, subject: (first(subject) if wanted & 1 else off,) + rest(wanted >> 1, subject))  # noqa: RUF005


@cache
def row_reader(count: int) -> Callable[[Any, int], tuple[float, ...]]:
    """A rule that gives `count` values of a row, from a column on, as a tuple."""
    if count == 1:
        return rule(lambda row, at: (row[at],))
    half = count // 2
    left, right = row_reader(half), row_reader(count - half)
    return rule(lambda row, at: left(row, at) + right(row, at + half))


def compiled(variant: Sequence[object] = (), **options: Any) -> Callable[[Function], Function]:
    """A CPU kernel, cached on disk. `variant` has the constants that it closes over, if it is one of a family."""

    def decorate(function: Function) -> Function:
        return cached(
            numba.njit(
                nogil=True, error_model="numpy", no_cfunc_wrapper=True, pipeline_class=KernelCompiler, **options
            ),
            function,
            variant,
        )

    return decorate


def cached(jit: Callable[[Any], Any], function: Any, variant: Sequence[object] = ()) -> Any:
    """The kernel that `jit` makes of it, for either device, kept on disk."""
    # Numba names its cache files after the function, so the key goes in the name.
    # Variants need names of their own too: loaded from the cache under one name, they would replace each other.
    marks = (*variant, cache_key(function))
    function.__qualname__ = "_".join(map(str, (function.__name__, *marks)))
    function.is_cached = not getattr(variant, "own", 0)  # the user's code can change in ways that no key would show
    kernel = jit(function)
    try:
        if function.is_cached:
            kernel.enable_caching()
            _survive_faults(kernel._cache)
    except RuntimeError:  # no folder that Numba tries can be written to
        _FirstCompile.outlook = "no cache can be written, so set NUMBA_CACHE_DIR to keep them"
    return kernel


def _survive_faults(disk_cache: Any) -> None:
    """Make a damaged cache file count as a miss, and a failure to write one cost only the next compilation."""
    load = disk_cache.load_overload
    save = disk_cache.save_overload

    def forget() -> None:
        # Numba writes the index first. After a failed save, it could name a file that holds another signature's code.
        with suppress(OSError):
            Path(disk_cache._cache_file._index_path).unlink()

    def load_or_miss(*arguments: Any) -> Any:
        try:
            return load(*arguments)
        except Exception:  # unpickling a damaged file can raise any exception
            forget()
            return None

    def save_or_warn(*arguments: Any) -> None:
        try:
            save(*arguments)
        except Exception as error:  # saving reads the index too
            forget()
            _warn_not_cached(getattr(error, "strerror", None) or str(error))

    disk_cache.load_overload = load_or_miss
    disk_cache.save_overload = save_or_warn


@cache
def _warn_not_cached(cause: str) -> None:
    """Log the warning once for each cause."""
    logging.getLogger("tradesim").warning(
        "Cannot cache tradesim's kernels (%s), so the next run will compile them again. "
        "Set NUMBA_CACHE_DIR to keep them in another folder.",
        cause,
    )


def typed_for(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """The kernel for arguments like these. Working out their types at each call would cost more than one env's step."""
    return kernel.compile(tuple(map(numba.typeof, arguments)))


class _FirstCompile(event.Listener):
    """Explains the wait. Numba sends this event only when its cache has missed."""

    said, outlook = False, "they are cached"

    def on_start(self, compile_event: Any) -> None:
        dispatcher = compile_event.data["dispatcher"]
        if not self.said and getattr(dispatcher.py_func, "is_cached", False):
            self.said = True
            logging.getLogger("tradesim").warning("Compiling tradesim's kernels for this machine; %s.", self.outlook)

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _FirstCompile())
