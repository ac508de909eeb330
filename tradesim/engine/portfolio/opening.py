"""What a portfolio knows of all its legs before any of them trades, and the order that each leg then has."""

import math
from typing import NamedTuple

from tradesim.compiler.jit import index, rule
from tradesim.engine import execution, orders, step
from tradesim.engine.events import overnight
from tradesim.engine.legs import Leg, Reason, has_event, is_on, leg_of, rules_of, worth
from tradesim.engine.portfolio.ledger import load_account, load_leg
from tradesim.engine.portfolio.weights import ROUNDING, fitting, limited, weight_of_target
from tradesim.engine.types import Array, Event, Group, Market, Variant

BACKED = 1e200  # as a leg's backing, it leaves the leg no margin call of its own


class Opening(NamedTuple):
    """What must be known of all the legs before any of them trades."""

    equity: float  # at the open, after carry and before any order's costs
    sizing: float  # the equity that orders are sized by
    call: Reason  # why every leg is closed there, if it is
    scale: float  # brings the new weights within `max_gross`
    debt: float  # borrowed cash, for each unit of value held long
    interest: float  # that the account has earned
    vol: float  # the legs' mean
    staggered: bool  # whether the legs trade at different moments, so that no order may know another leg's new price
    may_stick: bool  # whether some position might not be sold in full


@rule
def _debt(variant: Variant, market: Market, slot: int, ledger: Array) -> float:
    cash, long = load_account(ledger).cash, 0.0
    if variant.groups & Group.EXTRAS and cash < 0.0:
        for symbol in range(market.rules.size):
            units = load_leg(ledger, symbol)[0].units
            if units > 0.0:
                long = worth(long, units, market.bars[index(market.rows[slot, symbol])].close, market.rules[symbol])
    return -cash / long if long > 0.0 else 0.0


@rule
def value_at(market: Market, leg: Leg, row: int) -> float:
    return worth(0.0, leg.position.units, market.bars[row].close, rules_of(market, leg))


@rule
def to_the_open(variant: Variant, market: Market, leg: Leg, debt: float) -> tuple[float, Leg]:
    cash, leg = overnight(variant, market, leg, 0.0)
    return step.pay_carry(variant, market, leg, cash, debt * max(value_at(market, leg, leg.decision.row), 0.0))


@rule
def call_at(equity: float, margin: float) -> Reason:
    return Reason.RUIN if equity <= 0.0 else Reason.MARGIN if equity <= margin else Reason.NONE


@rule
def may_stick(variant: Variant, market: Market, slot: int, symbol: int) -> bool:
    """Return whether a sale of this listed symbol might not fill whole in the next slot."""
    row = index(market.rows[slot, symbol])
    rules = market.rules[symbol]
    has_bar = market.rows[slot + 1, symbol] > row
    return not has_bar or is_on(Group.TERMS, variant, rules) or step.is_halted(variant, market, rules, row + 1)


@rule
def survey(variant: Variant, market: Market, slot: int, targets: Array, decides: bool, ledger: Array) -> Opening:
    account, debt = load_account(ledger), _debt(variant, market, slot, ledger)
    rate = market.slots[slot + 1].interest if variant.groups & Group.TERMS else 0.0
    equity, margin, asked, kept, vol = account.cash, 0.0, 0.0, 0.0, 0.0
    interest = rate * account.equity if variant.groups & Group.TERMS else 0.0
    margin_at_close = 0.0
    moment = -1
    staggered = False
    any_may_stick = False
    for symbol in range(market.rules.size):
        if market.rows[slot, symbol] < 0:
            continue
        row, rules, (position, held) = index(market.rows[slot, symbol]), market.rules[symbol], load_leg(ledger, symbol)
        leg = leg_of(symbol, row, held.order, position)
        value = value_at(market, leg, row)
        if decides and not math.isnan(targets[symbol]):
            size = abs(limited(targets[symbol] * weight_of_target(variant, market, rules, slot, row), rules))
            asked += size
        else:
            size = abs(value / account.equity if math.isnan(held.order) else held.order)
            kept += size
        margin_at_close += rules.maintenance_margin * abs(value)
        is_held = position.units != 0.0
        if market.rows[slot + 1, symbol] > row:
            cash, leg = to_the_open(variant, market, leg, debt)
            equity, value = equity + cash, worth(0.0, leg.position.units, market.bars[row + 1].open, rules)
            if is_on(Group.EXTRAS, variant, rules) and (is_held or size > 0.0):
                staggered = staggered or (moment >= 0 and market.extras[row + 1].moment != moment)
                moment = market.extras[row + 1].moment
        any_may_stick |= is_held & may_stick(variant, market, slot, symbol)
        if variant.groups & Group.TERMS:
            interest += orders.interest(rate, -leg.event.fee - leg.event.slippage, value_at(market, leg, row), rules)
        equity, margin, vol = equity + value, margin + rules.maintenance_margin * abs(value), vol + market.bars[row].vol
    equity, vol = equity + interest, vol / market.slots[slot].listed if vol > 0.0 else 1.0
    if staggered:  # the account has no one open, so it is judged at the last closes
        equity = account.equity
        margin = margin_at_close
    sizing = account.equity if execution.uses_limits(variant, market.rules[0]) else equity
    scale = fitting(asked, kept, market.rules[0])
    return Opening(equity, sizing, call_at(equity, margin), scale, debt, interest, vol, staggered, any_may_stick)


@rule
def ordering(
    variant: Variant, market: Market, slot: int, symbol: int, target: float, opening: Opening, ledger: Array
) -> tuple[Leg, float]:
    """The leg, with the weight that waits for its next open as its decision, and its no-trade band."""
    row, rules, (position, held) = index(market.rows[slot, symbol]), market.rules[symbol], load_leg(ledger, symbol)
    unit = weight_of_target(variant, market, rules, slot, row)
    order = held.order if math.isnan(target) else limited(target * unit, rules) * opening.scale
    if math.isnan(order) and position.units != 0.0 and market.rows[slot + 1, symbol] > row:
        ends = has_event(Event.NEW_SESSION, variant, market, leg_of(symbol, row, order, position))
        order = position.target if ends else order
    return leg_of(symbol, row, order if opening.call == Reason.NONE else math.nan, position), rules.no_trade_band * unit


@rule
def wanted(variant: Variant, market: Market, leg: Leg, equity: float, band: float) -> tuple[float, float, bool]:
    """The units to go to, their weight, and whether the policy chose them. A weight that is repeated does trade, back
    from where it has drifted."""
    weight, rules, held = leg.decision.target, rules_of(market, leg), leg.position.units
    price = execution.sizing_price(variant, market, leg)
    drifted = worth(0.0, held, price, rules) / equity
    changes = orders.changes_target(weight, drifted, max(band, ROUNDING))  # never for NaN
    weight = weight if changes else drifted
    units = orders.wanted_units(variant, market, leg, weight, 1.0, equity, price)
    drifts = is_on(Group.RESIZES, variant, rules) and orders.has_drifted(held, units, equity, price, rules)
    trades = (changes or drifts) and not step.overtaken(variant, market, leg, weight, BACKED)
    return orders.tradable_units(variant, market, leg, units, price) if trades else held, weight, changes
