"""Launches the step on the CPU: on every core for a large batch, on one for a small batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tradesim.compiler import threads
from tradesim.compiler.jit import compiled, index, rule, specialise
from tradesim.engine.kinds import episodes_of
from tradesim.engine.reward import pay
from tradesim.engine.types import Array, Autoreset, Cursor, Fault, Market, Output, State, Value, Variant

LEGS_PER_THREAD = 512  # with fewer, waking a thread takes longer than its share of the work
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


@rule
def _ask_early(market: Market, row: int) -> None:
    """Each env reads a different part of the market, and this hides the wait for memory."""
    _prefetch(market.bars.ctypes.data + row * market.bars.itemsize - 16)
    _prefetch(market.bars.ctypes.data + row * market.bars.itemsize + 40)
    _prefetch(market.features.ctypes.data + row * market.features.strides[0])


@rule
def _ask_for_legs(market: Market, slot: int) -> None:
    for row in market.rows[slot]:
        _ask_early(market, index(row + 1))


@cache
def _kernels(variant: Variant) -> tuple[Any, Any]:
    """To step, and to reset. Each is compiled when it is first used."""
    step_env, reset_env, fault = episodes_of(variant)

    @rule
    def refuse(market: Market, autoreset: int, actions: Array, state: State, out: Output) -> bool:
        """Find a fault before any env moves, so that the caller can mend it and step again."""
        suspect = autoreset == Autoreset.DISABLED
        # This loop never leaves early and, as under SAME_STEP, reads only the actions. So it is vectorised.
        for env in range(len(actions)):
            suspect |= fault(index(env), market, Autoreset.SAME_STEP, actions, state.cursor) != Fault.NONE
        if suspect:
            for env in range(len(actions)):
                problem = fault(index(env), market, autoreset, actions, state.cursor)
                if problem != Fault.NONE:
                    out.fault[0], out.fault[1] = problem, env
                    return True
        return False

    # Numba's cache key pickles this with all that it names, so it must name no intrinsic: each process numbers its own.
    @rule
    def step_range(
        first: int, stop: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
    ) -> None:
        for env in range(first, stop):
            if variant.portfolio:
                _ask_for_legs(market, index(state.cursor[index(min(env + 1, stop - 1)), Cursor.ROW]))
            else:
                _ask_early(market, index(state.cursor[index(min(env + LOOK_AHEAD, stop - 1)), Cursor.ROW] + 1))
            step_env(variant, index(env), market, spans, autoreset, actions, state, out)
        pay(market, out.terms, first, stop, out.values[Value.REWARD])

    @compiled(variant, _nrt=False)
    def step(
        runner: int,
        shares: int,
        room: int,
        market: Market,
        spans: Array,
        autoreset: int,
        actions: Array,
        state: State,
        out: Output,
    ) -> threads.Task:
        """With no shares, it only makes the task."""
        task = threads.make_task(step_range, (market, spans, autoreset, actions, state, out), room)
        if shares and not refuse(market, autoreset, actions, state, out):
            threads.parallel_for(runner, shares, len(actions), task)
        return task

    @compiled(variant, _nrt=False)
    def reset(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
        for env in range(requests.size):
            reset_env(variant, env, market, spans, requests, state, out)

    return step, reset


class Stepper(partial):
    """Steps every env. Compiled code can instead perform its `task` for a range of them, which acts as a GPU does on a
    fault: it holds the position, and leaves a note for `Batch.check`."""

    task: threads.Task
    room: threads.TaskBuffer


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

    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Stepper:
        shares = max(min(envs * buffers[0].rows.shape[1] // LEGS_PER_THREAD, envs, numba.config.NUMBA_NUM_THREADS), 1)
        step, room = specialise(_kernels(variant)[0], 0, shares, 0, *buffers), threads.TaskBuffer()
        stepper = Stepper(threads.bind_runner(step, shares > 1), shares, room.address, *buffers)
        stepper.task, stepper.room = step(0, 0, room.address, *buffers), room
        return stepper

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        return partial(specialise(_kernels(variant)[1], *buffers), *buffers)
