"""Steps and resets a batch of envs on the CPU: on all cores for a large batch, and on one for a small batch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numba
import numpy as np

from tradesim.compiler import threads
from tradesim.compiler.disk_cache import is_first_use
from tradesim.compiler.jit import compiled, index, rule, specialise
from tradesim.compiler.prefetching import prefetch
from tradesim.engine.all_actions import Outcomes, try_action
from tradesim.engine.buffers import Autoreset, Cursor, Fault, Output, State, Value
from tradesim.engine.kinds import env_rules
from tradesim.engine.reward import sum_rewards
from tradesim.engine.types import Array, Market, Variant

LEGS_PER_THREAD = 512  # with fewer, waking a thread takes longer than its share of the work
PREFETCH_ENVS = 8  # how many envs ahead the market's data is asked for


@rule
def _prefetch_row(market: Market, row: int) -> None:
    """Prefetch one bar's prices and features into the CPU cache, since each env reads a different part of the data."""
    bar = market.bars.ctypes.data + row * market.bars.itemsize
    prefetch(bar - 16)  # the previous bar's volatility units
    prefetch(bar + 40)  # this bar's last field
    prefetch(market.features.ctypes.data + row * market.features.strides[0])


@rule
def _prefetch_legs(market: Market, time_index: int) -> None:
    for row in market.rows[time_index]:
        _prefetch_row(market, index(row + 1))


class _Kernels(NamedTuple):
    step: Any
    reset: Any
    try_actions: Any


@cache
def _kernels(variant: Variant) -> _Kernels:
    """Return the CPU's kernels for these compile options. Each is compiled when it is first used."""
    step_env, reset_env, find_fault = env_rules(variant)

    @rule
    def has_fault(market: Market, autoreset: int, actions: Array, state: State, out: Output) -> bool:
        """Return whether any env has an invalid action or needs a reset, and record the first in `out.fault`.

        This runs before any env is stepped, so the caller can correct the error and retry.
        """
        suspect = autoreset == Autoreset.DISABLED
        # This loop never leaves early and, as under SAME_STEP, reads only the actions. So it is vectorised.
        for env in range(len(actions)):
            suspect |= find_fault(index(env), market, Autoreset.SAME_STEP, actions, state.cursor) != Fault.NONE
        if suspect:
            for env in range(len(actions)):
                fault = find_fault(index(env), market, autoreset, actions, state.cursor)
                if fault != Fault.NONE:
                    out.fault[0] = fault
                    out.fault[1] = env
                    return True
        return False

    # Numba's cache key pickles this with all that it names, so it must name no intrinsic: each process numbers its own.
    @rule
    def step_range(
        first: int, stop: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
    ) -> None:
        """Step the envs from `first` up to `stop`, and write their rewards."""
        for env in range(first, stop):
            if variant.portfolio:
                next_env = index(min(env + 1, stop - 1))
                _prefetch_legs(market, index(state.cursor[next_env, Cursor.ROW]))
            else:
                later_env = index(min(env + PREFETCH_ENVS, stop - 1))
                _prefetch_row(market, index(state.cursor[later_env, Cursor.ROW] + 1))
            step_env(variant, index(env), market, spans, autoreset, actions, state, out)
        sum_rewards(market, out.terms, first, stop, out.values[Value.REWARD])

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
        """Step all the envs on `shares` threads, and return a compiled callback that steps any range of them.

        `runner` hands the work to the threads, and `room` is the address at which the callback's arguments are stored.
        Nothing is stepped if `shares` is 0, or if any env has an invalid action or needs a reset.
        """
        task = threads.make_task(step_range, (market, spans, autoreset, actions, state, out), room)
        if shares and not has_fault(market, autoreset, actions, state, out):
            threads.parallel_for(runner, shares, len(actions), task)
        return task

    @compiled(variant, _nrt=False)
    def reset(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
        for env in range(requests.size):
            reset_env(variant, env, market, spans, requests, state, out)

    @rule
    def try_range(first: int, stop: int, market: Market, state: State, out: Outcomes) -> None:
        """Simulate the pairs of an env and an action from `first` up to `stop`, and write their rewards."""
        for outcome in range(first, stop):
            try_action(variant, index(outcome), market, state, out)
        sum_rewards(market, out.terms, first, stop, out.rewards)

    @compiled(variant, _nrt=False)
    def try_actions(runner: int, shares: int, market: Market, state: State, out: Outcomes) -> None:
        """Simulate every action in every env, on `shares` threads. `runner` hands the work to the threads."""
        task = threads.make_task(try_range, (market, state, out), None)
        threads.parallel_for(runner, shares, out.rewards.size, task)

    return _Kernels(step, reset, try_actions)


def step_was_never_compiled() -> bool:
    """Return whether the disk cache could hold the envs' step for the CPU, and has no variant of it yet."""
    return is_first_use(_kernels(Variant(0, 0, 0)).step)


class Stepper(partial):
    """A callable that steps every env of a batch on the CPU.

    Its `task` attribute lets other compiled code step a range of the envs directly. Actions are then not validated
    first: an env with an invalid action holds its position, and `Batch.check` raises the error later.
    """

    task: threads.Task
    room: threads.TaskBuffer  # holds the task's arguments, so it must live as long as the task


class Cpu:
    """The CPU backend for a batch of envs. Its kernels work directly on NumPy arrays, with no transfers."""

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
        market, *_ = buffers
        legs = envs * market.rows.shape[1]
        shares = max(min(legs // LEGS_PER_THREAD, envs, numba.config.NUMBA_NUM_THREADS), 1)
        step = specialise(_kernels(variant).step, 0, shares, 0, *buffers)
        room = threads.TaskBuffer()
        stepper = Stepper(threads.bind_runner(step, shares > 1), shares, room.address, *buffers)
        stepper.task = step(0, 0, room.address, *buffers)
        stepper.room = room
        return stepper

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        return partial(specialise(_kernels(variant).reset, *buffers), *buffers)

    def action_trier(self, variant: Variant, outcomes: int, *buffers: Any) -> Callable[[], None]:
        shares = max(min(outcomes // LEGS_PER_THREAD, numba.config.NUMBA_NUM_THREADS), 1)
        try_actions = specialise(_kernels(variant).try_actions, 0, shares, *buffers)
        return partial(threads.bind_runner(try_actions, shares > 1), shares, *buffers)
