"""Launches the step on the CPU: on every core for a large batch, on one for a small batch."""

from collections.abc import Callable
from typing import Any, Literal

import numba
import numpy as np

from tradesim.compiling import bind, compiled
from tradesim.engine.episodes import fault, reset_env, step_env
from tradesim.engine.tables import NO_FAULT, Array, Market, Output, State

ENVS_PER_THREAD = 512  # with fewer, waking a thread takes longer than its share of the work


@compiled(_nrt=False)
def _refuse(market: Market, autoreset: int, actions: Array, state: State, out: Output) -> bool:
    """Find a fault before any env moves, so that the caller can mend it and step again."""
    for env in range(actions.size):
        problem = fault(env, market, autoreset, actions, state.cursor)
        if problem != NO_FAULT:
            out.fault[0], out.fault[1] = problem, env
            return True
    return False


@compiled(_nrt=False)
def _step_range(
    first: int, stop: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
) -> None:
    for env in range(max(first, 0), stop):
        step_env(env, market, spans, autoreset, actions, state, out)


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

    def stepper(self, envs: int, *buffers: Any) -> Callable[[], None]:
        shares = min(envs // ENVS_PER_THREAD, numba.config.NUMBA_NUM_THREADS)
        return bind(step_parallel, shares, *buffers) if shares > 1 else bind(step_serial, *buffers)

    def resetter(self, envs: int, *buffers: Any) -> Callable[[], None]:
        return bind(reset_serial, *buffers)
