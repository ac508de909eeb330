"""Simulates one bar of trading for one symbol, in stages: dividends, interest, the order, funding and forced exits.

`advance` runs the stages for a single-symbol account, and `portfolio/step.py` runs them for each symbol of a portfolio.
Training, backtests and paper trading all use them, on the CPU and the GPU.

A stage takes the cash and a `Leg` (one symbol's position, order and transactions), and returns whichever it changes. No
stage may read beyond the bar after the policy's decision. `collateral` is the cash that backs a position against a
margin call.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.accounting import apply_fill, mark_account, mark_position
from tradesim.engine.conditions import cannot_exit, is_on, must_wait
from tradesim.engine.costs import carry_cost, funding_cost, interest_earned
from tradesim.engine.events import event_fill
from tradesim.engine.execution import execute, execute_exit
from tradesim.engine.exits import breaches_drawdown_limit, exit_preempts_order, exits_at_open, size_exit
from tradesim.engine.legs import (
    equity_at,
    no_transaction,
    rules_of,
    value_at,
    with_event,
    with_exit,
    with_financing,
    with_position,
    with_segment,
    with_trade,
)
from tradesim.engine.reward import Transition, activity_of, write_terms
from tradesim.engine.segments import score_ended_segments
from tradesim.engine.sizing import changes_target, size_order, sizing_price, target_reached
from tradesim.engine.types import Account, Array, Fill, Group, Leg, Market, Order, Reason, StepResult, Variant


@rule
def advance(
    variant: Variant, market: Market, account: Account, leg: Leg, is_last: bool, terms: Array
) -> tuple[Account, Leg, StepResult]:
    """Simulate one bar for a single-symbol account: execute the order in `leg`, and move to the next close.

    `leg` holds the symbol's position and order. Return the new account, the updated `leg`, and whether the episode
    terminated, with any debt left unpaid. `is_last` marks the episode's last step. The reward's components are written
    to `terms`, to be summed later.
    """
    rules = rules_of(market, leg)
    cash, leg = settle_events(variant, market, leg, account.cash)
    cash = earn_interest(variant, market, leg, cash)
    cash, leg = pay_carry(variant, market, leg, cash, max(-cash, 0.0))
    cash, leg = trade(variant, market, leg, cash)
    cash, leg = pay_funding(variant, market, leg, cash, cash)
    cash, leg = force_exit(variant, market, leg, cash, cash, account.peak)
    leg = with_position(leg, mark_position(variant, market, leg))

    exited = leg.exit.fill.reason != Reason.NONE
    if exited:  # rounding must not leave a little cash after ruin
        cash = 0.0 if leg.exit.fill.reason == Reason.RUIN else max(cash, 0.0)
    equity = equity_at(cash, leg.position.units, market.bars[leg.row + 1].close, rules)
    vol = market.bars[leg.row].vol
    after = mark_account(variant, account, cash, equity, vol)
    terminated = exited and breaches_drawdown_limit(equity, account.peak, rules)

    scores = score_ended_segments(leg, 0.0, equity, vol, is_last, rules)
    activity = activity_of(market, leg, equity - cash, True)
    transition = Transition(account, after, scores, vol, is_last, terminated, activity, leg.position.target)
    write_terms(variant, market, transition, terms)
    if is_last:  # the open segment has been scored, so it starts anew, or bootstrapping would count it twice
        leg = with_position(leg, with_segment(leg.position, equity, 0.0))
    return after, leg, StepResult(terminated, max(0.0, -leg.exit.cash))


@rule
def settle_events(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """Apply any dividend, futures roll or session-end sale due before the next open. Return the new cash and `leg`."""
    if not is_on(Group.EVENTS, variant, rules_of(market, leg)) or leg.position.units == 0.0:
        return cash, leg
    fill = event_fill(variant, market, leg)
    if fill.reason == Reason.NONE:
        return cash, leg
    event, position = apply_fill(variant, market, leg, cash, fill, 0.0)
    return event.cash, with_event(leg, event, position)


@rule
def earn_interest(variant: Variant, market: Market, leg: Leg, cash: float) -> float:
    """Return a single-symbol account's cash, plus the risk-free interest that it earns over the next bar."""
    rules = rules_of(market, leg)
    if not is_on(Group.BROKER, variant, rules):
        return cash
    value = value_at(leg.position.units, market.bars[leg.row].close, rules)
    return cash + interest_earned(market.extras[leg.row + 1].interest, cash + value, value, rules)


@rule
def pay_carry(variant: Variant, market: Market, leg: Leg, cash: float, debt: float) -> tuple[float, Leg]:
    """Charge the borrow fee on a short position, and the interest on `debt` (borrowed cash), up to the next open.

    Return the new cash, and `leg` (the symbol's state in this step) with the charge recorded.
    """
    carry = carry_cost(market, leg, debt) if is_on(Group.EXTRAS, variant, rules_of(market, leg)) else 0.0
    return cash - carry, with_financing(leg, carry, leg.funding)


@rule
def trade(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """Execute a single-symbol account's order in the next bar, and return the new cash and the updated `leg`.

    `leg` holds the symbol's position and its order. An order that gives only a target exposure is first converted to
    units. Nothing is traded if no change is needed or the market is halted.
    """
    rules = rules_of(market, leg)
    held = leg.position
    is_sized = not math.isnan(leg.order.units)
    is_new = changes_target(leg.order.target, held.target, rules.no_trade_band)
    # A CPU predicts this branch badly, so it comes first and does not wait for any price to load.
    if not (is_sized or is_new or is_on(Group.RESIZES, variant, rules)):
        return cash, leg
    if must_wait(variant, market, rules, leg.row):
        return cash, leg
    price = sizing_price(variant, market, leg)
    equity_at_open = equity_at(cash, held.units, market.bars[leg.row + 1].open, rules)
    if not min(equity_at(cash, held.units, price, rules), equity_at_open) > 0.0:
        return cash, leg

    order = leg.order if is_sized else size_order(variant, market, leg, cash, price)
    if order.reason == Reason.NONE or exit_preempts_order(variant, market, leg, order.target, cash):
        return cash, leg
    fill = execute(variant, market, leg, order, cash, cash)
    return book_trade(variant, market, leg, cash, fill, target_reached(order, fill, held))


@rule
def book_trade(variant: Variant, market: Market, leg: Leg, cash: float, fill: Fill, target: float) -> tuple[float, Leg]:
    """Apply a simulated or broker's fill to one symbol's position, and return the new cash and the updated `leg`.

    `target` is recorded in the new position as the policy's target exposure that it now represents.
    """
    if fill.unfilled == 1.0:
        return cash, with_trade(leg, no_transaction(1.0), leg.position)
    transaction, position = apply_fill(variant, market, leg, cash, fill, target)
    return transaction.cash, with_trade(leg, transaction, position)


@rule
def pay_funding(variant: Variant, market: Market, leg: Leg, cash: float, collateral: float) -> tuple[float, Leg]:
    """Charge the next bar's perpetual-futures funding on the units held just after its open.

    Return the new cash and the updated `leg`, the symbol's state in this step. `collateral` is the cash that backs the
    position, and is needed because a position that is liquidated at the open pays no funding.
    """
    rules = rules_of(market, leg)
    held = leg.position
    funding = 0.0
    if is_on(Group.EXTRAS, variant, rules):
        bar = market.bars[leg.row + 1]
        if leg.trade.fill.after_open:
            funding = funding_cost(market, leg, leg.trade.before.units)
        elif cannot_exit(variant, market, leg) or not exits_at_open(collateral, held, held.units, bar, rules):
            funding = funding_cost(market, leg, held.units)
    return cash - funding, with_financing(leg, leg.carry, funding)


@rule
def force_exit(
    variant: Variant, market: Market, leg: Leg, cash: float, collateral: float, peak: float
) -> tuple[float, Leg]:
    """Close the position if a stop, a take-profit, margin, the drawdown limit or the session's end requires it.

    Return the new cash and the updated `leg`, the symbol's state in this step. `collateral` is the cash that backs the
    position against a margin call, and `peak` is the account's highest equity so far.
    """
    order = size_exit(variant, market, leg, collateral, peak)
    if order.reason == Reason.NONE:
        return cash, leg
    return close_position(variant, market, leg, cash, order)


@rule
def close_position(variant: Variant, market: Market, leg: Leg, cash: float, order: Order) -> tuple[float, Leg]:
    """Execute an order that forces a position closed, such as a stop or a margin call.

    Return the new cash, and `leg` (the symbol's state in this step) with the exit recorded.
    """
    fill = execute_exit(variant, market, leg, order)
    transaction, _ = apply_fill(variant, market, leg, cash, fill, order.target)
    return transaction.cash, with_exit(leg, transaction)
