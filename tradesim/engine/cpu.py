"""Launches the step on the CPU: on every core for a large batch, on one for a small batch."""

from collections.abc import Callable
from typing import Any, Literal

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tradesim import threads
from tradesim.compiling import bind, compiled, index
from tradesim.engine.episodes import fault, move_env, pay_env, reset_env
from tradesim.engine.tables import NO_FAULT, ROW, Array, Market, Output, State

ENVS_PER_THREAD = 512  # with fewer, waking a thread takes longer than its share of the work
LOOK_AHEAD = 8  # envs


@intrinsic
def _prefetch(typing_context: Any, address: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = cgutils.voidptr_t, ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])  # read, keep, data
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


@compiled(_nrt=False)
def _refuse(market: Market, autoreset: int, actions: Array, state: State, out: Output) -> bool:
    """Find a fault before any env moves, so that the caller can mend it and step again."""
    for env in range(actions.size):
        problem = fault(index(env), market, autoreset, actions, state.cursor)
        if problem != NO_FAULT:
            out.fault[0], out.fault[1] = problem, env
            return True
    return False


@compiled(_nrt=False)
def _step_range(
    first: int, stop: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
) -> None:
    for env in range(first, stop):
        # Each env reads a different part of the market. Asking early hides the wait for memory.
        row = index(state.cursor[index(min(env + LOOK_AHEAD, stop - 1)), ROW] + 1)
        _prefetch(market.bars.ctypes.data + row * market.bars.itemsize - 16)
        _prefetch(market.bars.ctypes.data + row * market.bars.itemsize + 40)
        _prefetch(market.features.ctypes.data + row * market.features.strides[0])
        move_env(index(env), market, spans, autoreset, actions, state, out)
    for count in range(stop - first):
        pay_env(index(first) + count, market, out)


@compiled(_nrt=False)
def step_serial(market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
    if not _refuse(market, autoreset, actions, state, out):
        _step_range(np.int64(0), actions.size, market, spans, autoreset, actions, state, out)  # type: ignore[arg-type]


@compiled(parallel=True)
def step_parallel(
    shares: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
) -> None:
    if not _refuse(market, autoreset, actions, state, out):
        for share in numba.prange(shares):
            first, stop = np.int64(share) * actions.size // shares, np.int64(share + 1) * actions.size // shares
            _step_range(first, stop, market, spans, autoreset, actions, state, out)


@compiled(_nrt=False)
def reset_serial(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
    for env in range(requests.size):
        reset_env(env, market, spans, requests, state, out)


class Cpu:
    """Kernels work on the NumPy arrays themselves."""

    name = "cpu"
    state_order: Literal["C", "F"] = "C"  # an env's state shares cache lines

    def put(self, array: np.ndarray) -> Array:
        return array

    def mailbox(self, size: int) -> Array:
        return np.zeros(size, np.int64)

    def get(self, array: Array) -> np.ndarray:
        return array

    def write(self, values: np.ndarray, array: Array) -> None:
        array[...] = values

    def wait(self) -> None:
        pass

    def run_once(self, rule: Callable[[Array], None], array: Array) -> None:
        rule(array)

    def stepper(self, envs: int, *buffers: Any) -> Callable[[], None]:
        shares = min(envs // ENVS_PER_THREAD, numba.config.NUMBA_NUM_THREADS)
        if shares <= 1:
            return bind(step_serial, *buffers)
        return threads.parallel(lambda: bind(step_parallel, shares, *buffers))

    def resetter(self, envs: int, *buffers: Any) -> Callable[[], None]:
        return bind(reset_serial, *buffers)
