"""Shares a kernel's work among Numba's threads. Under OpenMP they are torch's too, and each library disturbs the other.

Numba compiles the body of a `prange` three times. So there is just one, and it is handed the address of the work.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tradesim.compiler.jit import cached, rule

_PAIR = (types.int64, types.int64)
_TASK = (*_PAIR, types.int64)  # it is called with two numbers, and the address of its other arguments
_RUNNER = (*_PAIR, *_PAIR)
TASK_BYTES = 4096  # that a task's arguments may take
Task = tuple[int, int]  # the addresses of its code and of its arguments
NO_TASK = (0, 0)
_started = threading.Event()
_one_at_a_time = threading.Lock()


class Room:
    """For a task's arguments. The task is good while this and its arrays are kept, and this is given to no other."""

    def __init__(self) -> None:
        self._cells = np.zeros(TASK_BYTES // 8, np.int64)
        self.address = self._cells.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        return Room, ()


@intrinsic
def task_of(typing: Any, work: Any, arguments: Any, room: Any = None) -> Any:
    """Makes the rule `work(first, second, *arguments)` two addresses, for `perform`. The arguments are copied to the
    address `room` or, if that is None, to the caller's stack. Nothing keeps their arrays alive."""
    called = work.get_call_type(typing, (*_PAIR, *arguments), {})

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        module, convention, kind = builder.module, context.call_conv, values[1].type
        assert context.get_abi_sizeof(kind) <= TASK_BYTES
        place = (
            cgutils.alloca_once(builder, kind) if room == types.none else builder.inttoptr(values[2], kind.as_pointer())
        )
        builder.store(values[1], place)
        task = ir.Function(module, convention.get_function_type(types.none, _TASK), module.get_unique_name("task"))
        task.linkage, inside = "internal", ir.IRBuilder(task.append_basic_block())
        task.attributes.add("noinline")
        *pair, address = convention.get_arguments(task)
        given = cgutils.unpack_tuple(inside, inside.load(inside.inttoptr(address, place.type)))
        context.get_function(work, called)(inside, [*pair, *given])
        convention.return_native_none(inside)
        addresses = [builder.ptrtoint(each, ir.IntType(64)) for each in (task, place)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(work, arguments, room), generate


@intrinsic
def _call(typing: Any, address: Any = None, arguments: Any = None) -> Any:
    """A compiled function of integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention, kinds = context.call_conv, tuple(arguments)
        function = builder.inttoptr(values[0], convention.get_function_type(types.none, kinds).as_pointer())
        status, _ = convention.call_function(
            builder, function, types.none, kinds, cgutils.unpack_tuple(builder, values[1])
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), generate


@rule
def perform(task: Task, first: int, second: int) -> None:
    _call(task[0], (first, second, task[1]))


@rule
def share_out(runner: int, shares: int, count: int, task: Task) -> None:
    """Divides `range(count)`, and performs the task for each share's start and stop. A `runner` of 0 keeps them on this
    thread. The task must not raise: on another thread, that would end its share unnoticed."""
    if runner:
        _call(runner, (shares, count, task[0], task[1]))
    else:
        for share in range(shares):
            perform(task, share * count // shares, (share + 1) * count // shares)


def _run(shares: int, count: int, address: int, place: int) -> None:
    for each in numba.prange(shares):
        share = numba.int64(each)
        perform((address, place), share * count // shares, (share + 1) * count // shares)


_run_kernel = cached(numba.njit(parallel=True, no_cfunc_wrapper=True), _run)


@cache
def _runner() -> int:
    _start()  # before compiling or loading starts them
    _run_kernel.compile(_RUNNER)
    result = _run_kernel.overloads[_RUNNER]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def launcher(kernel: Callable[..., None], parallel: bool) -> Callable[..., None]:
    """Gives a kernel its first argument, the runner for `share_out`. It is then safe to call from any Python thread."""
    launch = partial(kernel, _runner() if parallel else 0)
    if not parallel or numba.threading_layer() != "workqueue":
        return launch

    def in_turn(*arguments: Any) -> None:
        with _one_at_a_time:  # Numba's fallback, where there is no OpenMP, ends the process if two calls overlap
            launch(*arguments)

    return in_turn


def for_each(work: Callable[[Any], None], parts: Sequence[Any]) -> None:
    """For work that lets go of the GIL. These threads end with it, so unlike Numba's they leave a later fork safe."""
    if len(parts) < 2:
        list(map(work, parts))
        return
    count = numba.config.NUMBA_NUM_THREADS
    with suppress(ValueError):  # Numba's have not started, and asking for their number would start them
        count = numba.threading_layer() and numba.get_num_threads()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, parts))


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Use no more threads than this. GNU OpenMP ends and starts threads whenever two users' counts alternate."""
    if not _started.is_set():  # asking would start them, and a child forked after that could not use them
        yield
        return
    before = numba.get_num_threads()
    numba.set_num_threads(min(count, before))
    try:
        yield
    finally:
        numba.set_num_threads(before)


def _start() -> None:
    """As numba starts its threads it resets OpenMP's count of them, which is torch's too. So put that back."""
    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch and torch.get_num_threads() != before:
        torch.set_num_threads(before)
    _started.set()
