"""One portfolio's share of a batch step, as `engine.episodes` is one symbol's."""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.episodes import begin, check_reward, earn_nothing, flag, report
from tradesim.engine.portfolio.ledger import load_account, open_ledger
from tradesim.engine.portfolio.observation import observe_legs
from tradesim.engine.portfolio.step import Outcome, advancing
from tradesim.engine.portfolio.weights import is_due
from tradesim.engine.reward import leg_reward, ordinary_gain
from tradesim.engine.step import Receipt
from tradesim.engine.types import (
    Array,
    Autoreset,
    Cursor,
    Fault,
    LegValue,
    Market,
    Moment,
    Output,
    Request,
    State,
    Value,
    Variant,
)

MAX_TARGET = 1e100  # past this, a sum of weights could overflow


@rule
def _credit(market: Market, outcome: Outcome, notes: tuple[Array, float]) -> None:
    (rewards, equity), (symbol, row, _) = notes, outcome.leg.decision
    rewards[symbol] += leg_reward(market, outcome.profit / ordinary_gain(equity, market.bars[row].vol), outcome.score)


_advance = advancing(_credit)


@rule
def _decides(env: int, market: Market, cursor: Array) -> bool:
    slot = index(cursor[env, Cursor.ROW])
    return is_due(market.rules[0], slot - cursor[env, Cursor.FIRST], market.slots[slot].scheduled)


@rule
def _show(variant: Variant, env: int, market: Market, final: bool, state: State, out: Output) -> None:
    moment = Moment.FINAL if final else Moment.CURRENT
    weights = out.legs[LegValue.FINAL_WEIGHT if final else LegValue.WEIGHT, env]
    slot, decides, ledger = index(state.cursor[env, Cursor.ROW]), _decides(env, market, state.cursor), state.ledger[env]
    observe_legs(variant, market, slot, decides, ledger, out.observations[moment, env], weights)
    out.values[Value.FINAL_EQUITY if final else Value.EQUITY, env] = load_account(ledger).equity


@rule
def _begin(env: int, market: Market, spans: Array, staggered: bool, state: State) -> None:
    open_ledger(begin(env, market, spans, staggered, state.cursor), state.ledger[env])
    state.cursor[env, Cursor.FIRST] = state.cursor[env, Cursor.ROW]


@rule
def reset_env(
    variant: Variant, env: int, market: Market, spans: Array, requests: Array, state: State, out: Output
) -> None:
    if requests[env] != Request.KEEP:
        _begin(env, market, spans, requests[env] == Request.RESTART_STAGGERED, state)
        _show(variant, env, market, False, state, out)


@rule
def fault(env: int, market: Market, autoreset: int, actions: Array, cursor: Array) -> Fault:
    if autoreset != Autoreset.SAME_STEP and cursor[env, Cursor.ENDED]:  # an env that is restarting takes no action
        return Fault.NEEDS_RESET if autoreset == Autoreset.DISABLED else Fault.NONE
    bad = False
    for symbol in range(actions.shape[1]):
        bad |= math.fabs(actions[env, symbol]) > MAX_TARGET
    return Fault.BAD_ACTION if bad else Fault.NONE


@rule
def step_env(
    variant: Variant, env: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
) -> None:
    cursor, ledger, rewards = state.cursor, state.ledger[env], out.legs[LegValue.REWARD, env]
    receipt, truncated, problem = Receipt(False, 0.0), False, fault(env, market, autoreset, actions, cursor)
    report(env, problem, out)
    for symbol in range(rewards.size):
        rewards[symbol] = 0.0

    restart = autoreset == Autoreset.NEXT_STEP and cursor[env, Cursor.ENDED] != 0
    if cursor[env, Cursor.ENDED]:
        earn_nothing(env, out)
    else:
        slot, decides = index(cursor[env, Cursor.ROW]), problem == Fault.NONE and _decides(env, market, cursor)
        last, notes = slot + 1 == cursor[env, Cursor.STOP], (rewards, load_account(ledger).equity)
        receipt, _ = _advance(variant, market, slot, actions[env], decides, last, ledger, out.terms[:, :, env], notes)
        truncated, cursor[env, Cursor.ROW] = last and not receipt.terminated, slot + 1
        check_reward(variant, env, out)
        if receipt.terminated or truncated:
            cursor[env, Cursor.ENDED] = 1
            restart = autoreset == Autoreset.SAME_STEP
            _show(variant, env, market, True, state, out)
    if restart:
        _begin(env, market, spans, False, state)
    _show(variant, env, market, False, state, out)
    flag(env, receipt, truncated, out)
