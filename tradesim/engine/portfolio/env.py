"""The env that trades a portfolio of symbols from one account, whose state array is updated in place."""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.buffers import Cursor, LegValue, Moment, Output, State, Value
from tradesim.engine.episodes import AccountKind, make_env_rules
from tradesim.engine.ledger import load_account, open_ledger
from tradesim.engine.portfolio.observation import observe_legs
from tradesim.engine.portfolio.step import LegResult, make_advance
from tradesim.engine.portfolio.weights import MAX_TARGET, is_due
from tradesim.engine.reward import leg_reward, money_volatility
from tradesim.engine.team import own_symbols, team_any
from tradesim.engine.types import Account, Array, Market, StepResult, Variant


@rule
def _accepts(market: Market, actions: Array, env: int) -> bool:
    """Return whether none of the env's target weights is so large as to overflow. NaN, meaning hold, is valid."""
    too_large = False
    for symbol in own_symbols(actions.shape[1]):
        too_large |= math.fabs(actions[env, symbol]) > MAX_TARGET
    return not team_any(too_large)


@rule
def _restart(env: int, account: Account, state: State) -> None:
    open_ledger(account, state.ledger[env])
    state.cursor[env, Cursor.FIRST] = state.cursor[env, Cursor.ROW]


@rule
def _start_step(env: int, state: State, out: Output) -> None:
    """Zero the env's per-symbol rewards at the start of a step."""
    rewards = out.legs[LegValue.REWARD, env]
    for symbol in own_symbols(rewards.size):
        rewards[symbol] = 0.0


@rule
def _rebalances_now(env: int, market: Market, cursor: Array) -> bool:
    time_index = index(cursor[env, Cursor.ROW])
    return is_due(market.rules[0], time_index - cursor[env, Cursor.FIRST], market.calendar[time_index].scheduled)


@rule
def _credit_leg(market: Market, result: LegResult, context: tuple[Array, float]) -> None:
    """Add the reward for one symbol's step `result` to that symbol's entry in the per-symbol rewards.

    `context` holds the array of per-symbol rewards, and the account's equity at the start of the step.
    """
    rewards, equity = context
    profit = result.profit / money_volatility(equity, market.bars[result.leg.row].vol)
    rewards[result.leg.symbol] += leg_reward(market, profit, result.score)


_advance_portfolio = make_advance(_credit_leg)


@rule
def _advance(
    variant: Variant,
    env: int,
    market: Market,
    books: None,
    actions: Array,
    acts: bool,
    is_last: bool,
    state: State,
    out: Output,
) -> tuple[None, StepResult]:
    """Simulate one bar of the portfolio in env number `env`, updating `state` in place, and return `(None, result)`.

    `actions[env]` is applied only if `acts` is true and a rebalance is due. The None stands where the single-symbol env
    returns its account.
    """
    time_index = index(state.cursor[env, Cursor.ROW])
    ledger = state.ledger[env]
    decides = acts and _rebalances_now(env, market, state.cursor)
    context = (out.legs[LegValue.REWARD, env], load_account(ledger).equity)
    terms = out.terms[:, :, env]
    result, _ = _advance_portfolio(variant, market, time_index, actions[env], decides, is_last, ledger, terms, context)
    return None, result


@rule
def _publish(
    variant: Variant, env: int, market: Market, books: None, is_final: bool, state: State, out: Output
) -> None:
    """Write one env's observation, portfolio weights and equity to the output arrays `out`.

    With `is_final`, they go to the separate entries that keep an ended episode's last values.
    """
    ledger = state.ledger[env]
    observations = out.observations[Moment.FINAL if is_final else Moment.CURRENT, env]
    weights = out.legs[LegValue.FINAL_WEIGHT if is_final else LegValue.WEIGHT, env]
    time_index = index(state.cursor[env, Cursor.ROW])
    observe_legs(variant, market, time_index, _rebalances_now(env, market, state.cursor), ledger, observations, weights)
    out.values[Value.FINAL_EQUITY if is_final else Value.EQUITY, env] = load_account(ledger).equity


PORTFOLIO_ENV = make_env_rules(AccountKind(_accepts, _restart, _start_step, _advance, _publish))
