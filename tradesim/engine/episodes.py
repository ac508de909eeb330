"""Runs one env's episodes: random starts, action validation, termination, truncation and autoreset.

This logic is shared by single-symbol and portfolio envs. An `AccountKind` supplies the functions that differ.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tradesim.compiler.jit import index, rule
from tradesim.engine.accounting import opening_account
from tradesim.engine.buffers import Autoreset, Cursor, Fault, Flag, Output, Request, State, Value
from tradesim.engine.reward import TERM_COUNT, custom_term_failed
from tradesim.engine.team import leads_team, wait_for_team
from tradesim.engine.types import Account, Array, Market, StepResult, Variant

_LOW_32_BITS = 0xFFFFFFFF


class AccountKind(NamedTuple):
    """The functions that differ between a single-symbol env and a portfolio env.

    They pass each other `books`: any account state that is held in local variables during a step, and not in the state
    array.
    """

    accepts: Callable[..., bool]  # (market, actions, env): whether the env's action is valid
    restart: Callable[..., Any]  # (env, account, state): open the account with no positions, and return its books
    start_step: Callable[..., Any]  # (env, state, out): return the books
    advance: Callable[..., Any]  # (variant, env, market, books, actions, acts, is_last, state, out): books, StepResult
    publish: Callable[..., None]  # (variant, env, market, books, is_final, state, out): store and observe the books


class EnvRules(NamedTuple):
    """The functions that step, reset and validate one env, which the CPU and GPU kernels call for each env."""

    step: Callable[..., None]
    reset: Callable[..., None]
    find_fault: Callable[..., Fault]


def make_env_rules(kind: AccountKind) -> EnvRules:
    """Return the functions that step, reset and validate one env, for a single-symbol or a portfolio account."""
    accepts, restart, start_step, advance, publish = kind

    @rule
    def find_fault(env: int, market: Market, autoreset: int, actions: Array, cursor: Array) -> Fault:
        """Return why the env cannot take its action, or `Fault.NONE` if it can."""
        if autoreset != Autoreset.SAME_STEP and cursor[env, Cursor.ENDED]:  # an env that is restarting takes no action
            return Fault.NEEDS_RESET if autoreset == Autoreset.DISABLED else Fault.NONE
        return Fault.NONE if accepts(market, actions, env) else Fault.BAD_ACTION

    @rule
    def reset(
        variant: Variant, env: int, market: Market, spans: Array, requests: Array, state: State, out: Output
    ) -> None:
        """Start a new episode in the env at index `env`, and write its first observation into `out`.

        The episode is drawn from the ranges of bars in `spans`. Nothing happens if `requests[env]` is `Request.KEEP`.
        """
        if requests[env] != Request.KEEP:
            account = _draw_episode(env, market, spans, requests[env] == Request.RESTART_STAGGERED, state.cursor)
            publish(variant, env, market, restart(env, account, state), False, state, out)

    @rule
    def step(
        variant: Variant,
        env: int,
        market: Market,
        spans: Array,
        autoreset: int,
        actions: Array,
        state: State,
        out: Output,
    ) -> None:
        """Advance the env at index `env` by one bar, and write its observation, reward terms and done flags into `out`.

        The caller must then sum the terms into the reward. `autoreset` says when an ended episode restarts, and `spans`
        holds the ranges of bars that new episodes are drawn from.
        """
        cursor = state.cursor
        books = start_step(env, state, out)
        fault = find_fault(env, market, autoreset, actions, cursor)
        _report_fault(env, fault, out)

        result = StepResult(False, 0.0)
        truncated = False
        restarts = autoreset == Autoreset.NEXT_STEP and cursor[env, Cursor.ENDED] != 0
        if cursor[env, Cursor.ENDED]:
            _clear_terms(env, out)
        else:
            next_row = index(cursor[env, Cursor.ROW]) + 1
            is_last = next_row == cursor[env, Cursor.STOP]
            books, result = advance(variant, env, market, books, actions, fault == Fault.NONE, is_last, state, out)
            wait_for_team()
            cursor[env, Cursor.ROW] = next_row
            truncated = is_last and not result.terminated
            if custom_term_failed(variant, out.terms[:, :, env]):
                _report_fault(env, Fault.BAD_REWARD, out)
            if result.terminated or truncated:
                cursor[env, Cursor.ENDED] = 1
                restarts = autoreset == Autoreset.SAME_STEP
                publish(variant, env, market, books, True, state, out)
        if restarts:
            wait_for_team()
            if leads_team():
                books = restart(env, _draw_episode(env, market, spans, False, cursor), state)
            wait_for_team()
        publish(variant, env, market, books, False, state, out)

        out.values[Value.SHORTFALL, env] = result.shortfall
        out.flags[Flag.TERMINATED, env] = result.terminated
        out.flags[Flag.TRUNCATED, env] = truncated
        out.flags[Flag.DONE, env] = result.terminated or truncated

    return EnvRules(step, reset, find_fault)


@rule
def _hash32(x: int) -> int:
    """Return a 32-bit hash of `x`. Its products never overflow int64, so Python, the CPU and the GPU all agree."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _LOW_32_BITS
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _LOW_32_BITS
    return x ^ (x >> 15)


@rule
def _random_below(cursor: Array, env: int, count: int) -> int:
    """Return the env's next random integer below `count`. It avoids floats, which could round up to `count`."""
    cursor[env, Cursor.DRAWS] += 1
    counter = (cursor[env, Cursor.DRAWS] + cursor[env, Cursor.KEY_LOW]) & _LOW_32_BITS
    bits = _hash32(_hash32(counter) ^ cursor[env, Cursor.KEY_HIGH])
    return (bits * count) >> 32


@rule
def _draw_episode(env: int, market: Market, spans: Array, staggered: bool, cursor: Array) -> Account:
    """Pick a random symbol and start bar for the env's next episode, and return its new, cash-only account.

    The choice is written to `cursor`. With `staggered`, the episode's length is random too.
    """
    span = spans[_random_below(cursor, env, spans.size)]
    rules = market.rules[span.symbol]
    row = span.first + _random_below(cursor, env, span.starts)
    length = 1 + _random_below(cursor, env, rules.episode_bars) if staggered else rules.episode_bars
    cursor[env, Cursor.ROW] = row
    cursor[env, Cursor.STOP] = min(row + length, span.last)
    cursor[env, Cursor.SYMBOL] = span.symbol
    cursor[env, Cursor.ENDED] = 0
    return opening_account(rules.cash)


@rule
def _report_fault(env: int, fault: Fault, out: Output) -> None:
    """Record an env's error code in `out.fault` for Python code to raise later, since a kernel cannot raise."""
    if fault != Fault.NONE:
        out.fault[1] = env  # first, so that the host never sees a fault without its env
        out.fault[0] = fault


@rule
def _clear_terms(env: int, out: Output) -> None:
    for term in range(TERM_COUNT):
        out.terms[0, term, env] = 0.0
        out.terms[1, term, env] = 0.0
