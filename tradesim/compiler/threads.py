"""Runs a kernel's loop on Numba's threads, without disturbing torch, which shares the same OpenMP thread pool.

Numba compiles the body of a `prange` three times. So tradesim has just one `prange`, in a small kernel called the
runner. Other kernels hand it a task: the address of a compiled function, and the address of that function's arguments.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tradesim.compiler.jit import cached, rule

Item = TypeVar("Item")
Answer = TypeVar("Answer")

Task = tuple[int, int]  # the address of its code, and the address of its arguments
NO_TASK = (0, 0)
NO_RUNNER = 0  # in place of the runner's address, this keeps the work on the calling thread
MAX_TASK_BYTES = 4096  # the most that a task's arguments may take

_RANGE_TYPES = (types.int64, types.int64)  # start, stop
_TASK_SIGNATURE = (*_RANGE_TYPES, types.int64)  # start, stop, the address of the other arguments
_RUNNER_SIGNATURE = (types.int64,) * 4  # the parameters of `_run_in_parallel`

_threads_started = threading.Event()
_workqueue_lock = threading.Lock()
# Numba keeps its count for each thread, so `for_each` passes the caller's on to its own threads.
_callers_thread_count: ContextVar[int | None] = ContextVar("callers_thread_count", default=None)


class TaskBuffer:
    """Memory that holds the arguments of a compiled callback (a task), so that it can outlive the call that made it.

    The task stays valid while this buffer and the task's arrays are kept alive, and no other task is given the buffer.
    """

    def __init__(self) -> None:
        self._memory = np.zeros(MAX_TASK_BYTES // np.dtype(np.int64).itemsize, np.int64)
        self.address = self._memory.ctypes.data

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle this as a new, empty buffer, since the addresses in it would not be valid in a copy."""
        return TaskBuffer, ()


@intrinsic
def make_task(typing: Any, work: Any, arguments: Any, buffer_address: Any = None) -> Any:
    """In compiled code, bind `work(start, stop, *arguments)` to its arguments, and return a callback that runs it.

    The callback (a `Task`) is the function's address and the address of a copy of the arguments. They are copied to the
    `TaskBuffer` at `buffer_address` or, if that is None, to the caller's stack. The caller must keep any arrays among
    them alive.
    """
    work_signature = work.get_call_type(typing, (*_RANGE_TYPES, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, arguments_value, buffer_value = values
        assert context.get_abi_sizeof(arguments_value.type) <= MAX_TASK_BYTES
        if buffer_address == types.none:
            storage = cgutils.alloca_once(builder, arguments_value.type)
        else:
            storage = builder.inttoptr(buffer_value, arguments_value.type.as_pointer())
        builder.store(arguments_value, storage)

        function = _emit_task_function(context, builder.module, work, work_signature, storage.type)
        addresses = [builder.ptrtoint(pointer, ir.IntType(64)) for pointer in (function, storage)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(work, arguments, buffer_address), emit


def _emit_task_function(context: Any, module: Any, work: Any, work_signature: Any, storage_type: Any) -> Any:
    """Emit an LLVM function `(start, stop, address)` that loads the arguments at the address and calls `work`."""
    convention = context.call_conv
    function_type = convention.get_function_type(types.none, _TASK_SIGNATURE)
    function = ir.Function(module, function_type, module.get_unique_name("task"))
    function.linkage = "internal"
    function.attributes.add("noinline")

    builder = ir.IRBuilder(function.append_basic_block())
    start, stop, address = convention.get_arguments(function)
    arguments = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(address, storage_type)))
    context.get_function(work, work_signature)(builder, [start, stop, *arguments])
    convention.return_native_none(builder)
    return function


@intrinsic
def _call_address(typing: Any, address: Any = None, arguments: Any = None) -> Any:
    """In compiled code, call the compiled function at an address with a tuple of integers, and pass on any error."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address_value, arguments_value = values
        convention = context.call_conv
        argument_types = tuple(arguments)
        function_type = convention.get_function_type(types.none, argument_types)
        function = builder.inttoptr(address_value, function_type.as_pointer())
        unpacked = cgutils.unpack_tuple(builder, arguments_value)
        status, _ = convention.call_function(builder, function, types.none, argument_types, unpacked)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64, arguments), emit


@rule
def run_task(task: Task, start: int, stop: int) -> None:
    """Run a task, made by `make_task`, for the items from `start` up to `stop`, on the calling thread."""
    code_address, arguments_address = task
    _call_address(code_address, (start, stop, arguments_address))


@rule
def parallel_for(runner: int, chunks: int, count: int, task: Task) -> None:
    """Split `range(count)` into even chunks, and run the compiled callback `task` on each, in parallel if possible.

    `runner` is the address of the compiled parallel loop, which `bind_runner` supplies, or `NO_RUNNER` to run serially.
    The task must not raise: on another thread, that would end its chunk unnoticed.
    """
    if runner != NO_RUNNER:
        code_address, arguments_address = task
        _call_address(runner, (chunks, count, code_address, arguments_address))
    else:
        for chunk in range(chunks):
            run_task(task, chunk * count // chunks, (chunk + 1) * count // chunks)


def _run_in_parallel(chunks: int, count: int, code_address: int, arguments_address: int) -> None:
    """Split `range(count)` into even chunks, and run the task at these addresses on each, on Numba's threads."""
    for unsigned_chunk in numba.prange(chunks):
        chunk = numba.int64(unsigned_chunk)
        run_task((code_address, arguments_address), chunk * count // chunks, (chunk + 1) * count // chunks)


_runner_kernel = cached(numba.njit(parallel=True, no_cfunc_wrapper=True), _run_in_parallel)


@cache
def _runner_address() -> int:
    """Compile or load the kernel that holds the parallel loop, and return the address of its machine code."""
    _start_threads()  # compiling or loading would start them too, but without protecting torch's setting
    _runner_kernel.compile(_RUNNER_SIGNATURE)
    result = _runner_kernel.overloads[_RUNNER_SIGNATURE]
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def bind_runner(kernel: Callable[..., None], parallel: bool) -> Callable[..., None]:
    """Return the kernel with its first argument bound to the address of the parallel loop that `parallel_for` calls.

    The result is safe to call from any Python thread. Unless `parallel` is set, it runs on the calling thread alone.
    """
    if not parallel:
        return partial(kernel, NO_RUNNER)
    launch = partial(kernel, _runner_address())
    if numba.threading_layer() != "workqueue":
        return launch

    def launch_under_lock(*arguments: Any) -> None:
        with _workqueue_lock:  # Numba's fallback, where there is no OpenMP, ends the process if two calls overlap
            launch(*arguments)

    return launch_under_lock


def for_each(work: Callable[[Item], Answer], items: Sequence[Item], max_threads: int | None = None) -> list[Answer]:
    """Return `work(item)` for each item, from several Python threads, which is faster if `work` releases the GIL.

    There are as many threads as Numba would use, or `max_threads` if that is fewer. The calling thread is one of them,
    and takes the first item. Unlike Numba's threads, the others exit afterwards, so the process can still fork safely.
    """
    count = min(available(), len(items), max_threads or len(items))
    if count < 2:
        return [work(item) for item in items]

    context = copy_context()  # It says where notices go.
    context.run(_callers_thread_count.set, available())
    pool = ThreadPoolExecutor(count - 1)
    try:
        futures = {place: pool.submit(context.copy().run, work, items[place]) for place in range(1, len(items))}
        answers = {0: work(items[0])}
        for place, future in futures.items():
            if future.cancel():  # No other thread has begun it.
                answers[place] = work(items[place])
        return [answers[place] if place in answers else futures[place].result() for place in range(len(items))]
    finally:
        pool.shutdown(cancel_futures=True)


def available() -> int:
    """Return the most threads that `for_each` uses, which the user sets as Numba's number of threads."""
    return _callers_thread_count.get() or _thread_count()


def _thread_count() -> int:
    """Return how many threads Numba would use, without starting them as `numba.get_num_threads` does."""
    try:
        numba.threading_layer()
    except ValueError:  # they have not started
        return numba.config.NUMBA_NUM_THREADS
    return numba.get_num_threads()


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Make Numba use at most `count` threads inside the `with` block.

    Use it to match torch's thread count, since GNU OpenMP destroys and recreates threads whenever the count changes.
    """
    if not _threads_started.is_set():  # asking would start them, and a child forked after that could not use them
        yield
        return
    previous_count = numba.get_num_threads()
    numba.set_num_threads(min(count, previous_count))
    try:
        yield
    finally:
        numba.set_num_threads(previous_count)


def _start_threads() -> None:
    """Start Numba's threads, and restore torch's thread count, which Numba resets because both use OpenMP's."""
    torch = sys.modules.get("torch")
    torch_count = torch.get_num_threads() if torch else None
    numba.get_num_threads()
    if torch and torch.get_num_threads() != torch_count:
        torch.set_num_threads(torch_count)
    _threads_started.set()
