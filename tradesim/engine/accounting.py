"""Applies fills to an account's cash and positions, and marks them to market at each close.

No other module changes the units that a position holds.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import is_on
from tradesim.engine.exits import bar_after_trade
from tradesim.engine.legs import equity_at, flat_position, rules_of
from tradesim.engine.reward import INITIAL_MEAN_SQUARE, updated_moments
from tradesim.engine.types import Account, Fill, Group, Leg, Market, Position, Reason, Rules, Transaction, Variant
from tradesim.market.indicators import TINY


@rule
def opening_account(cash: float) -> Account:
    """Return a new account that holds only this cash."""
    return Account(cash, cash, cash, 0.0, 0.0, INITIAL_MEAN_SQUARE)


@rule
def apply_fill(
    variant: Variant, market: Market, leg: Leg, cash: float, fill: Fill, target: float
) -> tuple[Transaction, Position]:
    """Apply a fill to one symbol's position. Return the transaction, which holds the new cash, and the new position.

    `target` is recorded in the new position as the policy's target exposure that it now represents.
    """
    rules = rules_of(market, leg)
    held = leg.position
    if is_on(Group.EVENTS, variant, rules) and Reason.DIVIDEND <= fill.reason <= Reason.ROLL:
        return _apply_adjustment(held, cash, fill, rules)

    transaction = _pay_for(held, cash, fill, target, rules)
    if fill.reason >= Reason.STOP_LOSS:
        return transaction, flat_position()

    entry_price = best_price = fill.price
    entry_atr = 0.0
    if is_on(Group.EXITS, variant, rules):
        entry_price, best_price, entry_atr = _entry_levels(variant, market, leg, fill)

    start_equity = held.start_equity
    bars_held = held.bars_held
    if fill.reason == Reason.ORDER:  # it starts a new segment
        start_equity = max(transaction.boundary, 0.0)
        bars_held = 0.0
    return transaction, Position(target, fill.units_after, start_equity, bars_held, entry_price, best_price, entry_atr)


@rule
def _pay_for(held: Position, cash: float, fill: Fill, target: float, rules: Rules) -> Transaction:
    """Return a record of `fill` that holds the cash left after paying for it, and the policy's new `target` position.

    Its fee and slippage are split pro rata between the units of `held` that it closes and the units that it opens.
    """
    equity = equity_at(cash, held.units, fill.quote, rules)
    size = abs(fill.units)
    units_closed = min(max(-held.units * math.copysign(1.0, fill.units), 0.0), size)
    closing_cost = (fill.fee + fill.slippage) * (units_closed / max(size, TINY))
    cash_after = equity_at(cash - fill.fee, -fill.units, fill.price, rules)
    return Transaction(fill, target, closing_cost, equity - closing_cost, cash_after, held)


@rule
def _apply_adjustment(held: Position, cash: float, fill: Fill, rules: Rules) -> tuple[Transaction, Position]:
    """Apply a dividend or a futures roll to a position, and return the transaction and the new position.

    Positions are counted in units of the back-adjusted price, so either event changes that count. The difference is
    settled in cash.
    """
    units = fill.units_after
    cash_after = equity_at(cash - fill.fee - fill.slippage, held.units - units, fill.price, rules)
    equity = equity_at(cash_after, units, fill.price, rules)
    position = Position(
        held.target, units, held.start_equity, held.bars_held, held.entry_price, held.best_price, held.entry_atr
    )
    return Transaction(fill, held.target, 0.0, equity, cash_after, held), position


@rule
def _entry_levels(variant: Variant, market: Market, leg: Leg, fill: Fill) -> tuple[float, float, float]:
    """Return a position's average entry price, best price since entry and average entry ATR, after a fill.

    Stops and take-profits are measured from these.
    """
    held = leg.position
    atr = market.extras[leg.row].atr if is_on(Group.BROKER, variant, rules_of(market, leg)) else 0.0
    if held.units * fill.units_after <= 0.0:
        return fill.price, fill.price, atr
    added_share = max(1.0 - held.units / fill.units_after, 0.0)
    entry_price = held.entry_price + added_share * (fill.price - held.entry_price)
    entry_atr = held.entry_atr + added_share * (atr - held.entry_atr)
    best_price = held.best_price
    if fill.after_open:  # the position was held at the open, which the rest of the bar does not include
        open_ = market.bars[leg.row + 1].open
        best_price = max(best_price, open_) if held.units > 0.0 else min(best_price, open_)
    return entry_price, best_price, entry_atr


@rule
def mark_position(variant: Variant, market: Market, leg: Leg) -> Position:
    """Return one symbol's position at the next close, with its bars held and its best price since entry updated."""
    held = leg.position
    bars_held = (held.bars_held + 1.0) * (held.target != 0.0)
    best_price = held.best_price
    if is_on(Group.EXITS, variant, rules_of(market, leg)):
        bar = bar_after_trade(market, leg)
        best_price = max(best_price, bar.high) if held.units > 0.0 else min(best_price, bar.low)
    return Position(held.target, held.units, held.start_equity, bars_held, held.entry_price, best_price, held.entry_atr)


@rule
def mark_account(variant: Variant, before: Account, cash: float, equity: float, vol: float) -> Account:
    """Return the account marked to this `cash` and `equity`, with its peak equity and worst drawdown updated.

    If the reward has a Sharpe term, the moving moments of returns, scaled by the volatility `vol`, are updated too.
    """
    mean_move, mean_square = updated_moments(variant, before, equity, vol)
    peak = max(before.peak, equity)
    worst_drawdown = max(before.worst_drawdown, 1.0 - equity / before.peak)
    return Account(cash, equity, peak, worst_drawdown, mean_move, mean_square)
