"""The Numba decorators that all of tradesim's compiled code is made with.

A kernel is a compiled function that Python calls. A kernel rule is a helper function, marked `@rule`, that kernels
call, on the CPU or on CUDA.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import numba
from numba.core.compiler import Compiler
from numba.extending import overload

from tradesim.compiler.cache_key import RULES, cache_key
from tradesim.compiler.disk_cache import enable_disk_cache

# `linking` depends on Numba's internals, so it is used only on the versions that it is tested with.
# Numba's own compiler takes about twice as long to make the same kernels.
LINKING_TESTED_ON = {(0, 68)}
if numba.version_info.short in LINKING_TESTED_ON:
    from tradesim.compiler.linking import KernelCompiler, RuleCompiler
else:
    KernelCompiler = RuleCompiler = Compiler  # type: ignore[misc]

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

# No reference counting, so no allocation either. Division by zero gives infinity or NaN instead of raising.
RULE_OPTIONS = {"_nrt": False, "forceinline": True, "error_model": "numpy"}
_MAX_INDEX = 2**31 - 1


def rule(function: Function, inlined: bool = True) -> Function:
    """Make a function callable from CPU and CUDA kernels, and return it unchanged so that Python can call it too.

    The function cannot allocate memory.
    """

    def implementation(*_: Any, **__: Any) -> Function:
        return function

    overload(function, RULE_OPTIONS, strict=False)(implementation)
    rule_by_types(function, inlined)(implementation)
    return function


def subroutine(function: Function) -> Function:
    """Make a function callable from kernels as `rule` does, but without inlining it. Use this for large functions."""
    return rule(function, inlined=False)


def rule_by_types(function: Callable[..., Any], inlined: bool = True) -> Callable[[Function], Function]:
    """Return a decorator that registers how CPU kernels implement `function`, as Numba's `overload` does.

    The decorated function is given the Numba types of the arguments. It returns the implementation for those types.
    """
    RULES.add(function)
    options = RULE_OPTIONS | {"pipeline_class": RuleCompiler, "forceinline": inlined, "no_cfunc_wrapper": True}
    return overload(function, options, strict=False, target="cpu")


@rule
def index(value: int) -> int:
    """Return an array index unchanged, in a form that tells the compiler it is not negative.

    Numba otherwise tests every index for wrap-around. The value must be from 0 to 2**31 - 1.
    """
    return value & _MAX_INDEX


def side_by_side(functions: Sequence[Callable[[Any], Value]], off: Value) -> Callable[[int, Any], tuple[Value, ...]]:
    """Combine several jitted functions into one, `(mask, argument) -> tuple`, that returns the result of each.

    Function `i` is called only if bit `i` of the mask is set. Otherwise its place in the tuple holds `off`. If the mask
    is a compile-time constant, the functions that it leaves out are not compiled in.
    """
    function, *remaining = functions

    @rule
    def call_first(mask: int, argument: Any) -> tuple[Value, ...]:
        return (function(argument) if mask & 1 else off,)

    if not remaining:
        return call_first
    call_remaining = side_by_side(remaining, off)

    @rule
    def call_all(mask: int, argument: Any) -> tuple[Value, ...]:
        result = function(argument) if mask & 1 else off
        return (result,) + call_remaining(mask >> 1, argument)  # noqa: RUF005

    return call_all


@cache
def row_reader(count: int) -> Callable[[Any, int], tuple[float, ...]]:
    """Return a function for compiled code, `(row, start) -> tuple`, that reads `count` consecutive values of an array.

    Numba cannot build a tuple in a loop, so the function recursively joins two tuples of half the length.
    """
    if count == 1:
        return rule(lambda row, start: (row[start],))
    half = count // 2
    read_left = row_reader(half)
    read_right = row_reader(count - half)
    return rule(lambda row, start: read_left(row, start) + read_right(row, start + half))


def compiled(variant: Sequence[object] = (), **options: Any) -> Callable[[Function], Function]:
    """Return a decorator that turns a function into a Numba CPU kernel, which releases the GIL and is cached on disk.

    If a factory makes several specialisations of the function, give the closure constants that distinguish them as
    `variant`, so that each is cached separately. The `options` go to `numba.njit`.
    """

    def decorate(function: Function) -> Function:
        jit = numba.njit(
            nogil=True, error_model="numpy", no_cfunc_wrapper=True, pipeline_class=KernelCompiler, **options
        )
        return cached(jit, function, variant)

    return decorate


def cached(jit: Callable[[Any], Any], function: Any, variant: Sequence[object] = ()) -> Any:
    """Apply a CPU or CUDA `jit` decorator to the function, and return the kernel with its disk cache turned on.

    `variant` holds the constants that this specialisation is compiled for. One that includes a user's reward function
    is not cached, because that code can change in ways that the cache key would not show.
    """
    # Numba names its cache files after the function, so the key goes in the name.
    # Variants need names of their own too: loaded from the cache under one name, they would replace each other.
    name_parts = (function.__name__, *variant, cache_key(function))
    function.__qualname__ = "_".join(map(str, name_parts))
    function.is_cached = not getattr(variant, "custom_reward", 0)
    kernel = jit(function)
    if function.is_cached:
        enable_disk_cache(kernel)
    return kernel


def specialise(kernel: Any, *arguments: Any) -> Callable[..., Any]:
    """Compile the kernel for the types of these arguments, and return an entry point that does not check types.

    Numba's usual dispatch works out the types at every call, which would cost more than stepping one env.
    """
    return kernel.compile(tuple(map(numba.typeof, arguments)))
