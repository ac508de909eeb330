"""How far a portfolio's purchases can go while its sales are incomplete.

A sale may be held up by a missing bar, a halt, a locked price, the cap on volume or its limit. Until it fills, it frees
neither gross weight nor cash. The purchases share what there is in proportion, and the rest of each one waits.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine import execution, orders
from tradesim.engine.legs import Leg, Reason, is_locked, is_on, leg_of, rules_of, worth
from tradesim.engine.orders import Deal
from tradesim.engine.portfolio.ledger import load_account
from tradesim.engine.portfolio.opening import BACKED, Opening, may_stick, ordering, to_the_open, value_at, wanted
from tradesim.engine.portfolio.weights import ROUNDING
from tradesim.engine.step import close_out, is_halted
from tradesim.engine.types import Array, Group, Market, Variant

MIN_SHARE = 0.01  # if there is headroom for less than this share of the purchases, they wait whole


class Headroom(NamedTuple):
    gross_share: float  # of each position's growth, that fits within `max_gross`
    cash_share: float  # the cash, for each unit of it that purchases claim; infinite if it limits none of them
    cash_to_come: bool  # whether a sale that is held up will bring more


class Sizes(NamedTuple):
    """One position's weights at the open, without their sign."""

    held: float
    ordered: float
    reached: float  # if a purchase fills whole, and a sale only as far as it surely can


@rule
def headroom_for_purchases(
    variant: Variant, market: Market, slot: int, targets: Array, decides: bool, opening: Opening, ledger: Array
) -> Headroom:
    gross_share = 1.0
    if opening.may_stick and opening.call == Reason.NONE:
        gross_share = _gross_share(variant, market, slot, targets, decides, opening, ledger)
    if is_on(Group.TERMS, variant, market.rules[0]) and market.rules[0].cash_account:
        return _with_cash(variant, market, slot, targets, decides, opening, gross_share, ledger)
    return Headroom(gross_share, math.inf, False)


@rule
def deal_within(
    variant: Variant, market: Market, leg: Leg, units: float, chosen: bool, opening: Opening, headroom: Headroom
) -> Deal:
    """Return the deal for an order to hold these units. What must wait for headroom counts as unfilled."""
    held = leg.position.units
    allowed = _within_gross(variant, market, leg, units, headroom.gross_share)
    budget = math.inf
    if variant.groups & Group.TERMS and headroom.cash_share < math.inf and allowed > held:
        budget = headroom.cash_share * _claim(variant, market, leg, allowed, chosen, opening)
    deal = execution.deal(variant, market, leg, allowed, chosen, budget, BACKED)
    waits = allowed != units or (headroom.cash_to_come and budget < math.inf)
    if waits and deal.units != units:
        return Deal(deal.units, deal.quote, deal.rests, deal.inside, 1.0 - (deal.units - held) / (units - held))
    return deal


@rule
def _within_gross(variant: Variant, market: Market, leg: Leg, units: float, gross_share: float) -> float:
    """Return the units to hold, if the position may grow by only this share of what is wanted."""
    size = abs(leg.position.units)
    if gross_share == 1.0 or abs(units) <= size:
        return units
    allowed = math.copysign(size + gross_share * (abs(units) - size), units)
    return orders.tradable_units(variant, market, leg, allowed, execution.sizing_price(variant, market, leg))


@rule
def _gross_share(
    variant: Variant, market: Market, slot: int, targets: Array, decides: bool, opening: Opening, ledger: Array
) -> float:
    """Return the share of the positions' growth that may go ahead. Only what cannot be sold counts against it, so that
    drift alone holds no purchase up."""
    unsold = 0.0
    for symbol in range(market.rules.size):
        if _goes_on(market, slot, symbol) and may_stick(variant, market, slot, symbol):
            sizes = _sizes(variant, market, slot, symbol, targets[symbol] if decides else math.nan, opening, ledger)
            unsold += max(sizes.reached - sizes.ordered, 0.0)
    if unsold <= ROUNDING:
        return 1.0

    gross = 0.0
    growth = 0.0
    for symbol in range(market.rules.size):
        if _goes_on(market, slot, symbol):
            sizes = _sizes(variant, market, slot, symbol, targets[symbol] if decides else math.nan, opening, ledger)
            gross += sizes.reached
            growth += max(sizes.reached - sizes.held, 0.0)
    cut = min(unsold, gross - market.rules[0].max_gross)
    if cut <= ROUNDING:
        return 1.0
    return 1.0 - cut / growth if cut <= (1.0 - MIN_SHARE) * growth else 0.0


@rule
def _goes_on(market: Market, slot: int, symbol: int) -> bool:
    """Return whether the symbol is listed in this slot and the next."""
    return market.rows[slot, symbol] >= 0 and market.rows[slot + 1, symbol] >= 0


@rule
def _sizes(
    variant: Variant, market: Market, slot: int, symbol: int, target: float, opening: Opening, ledger: Array
) -> Sizes:
    leg, band = ordering(variant, market, slot, symbol, target, opening, ledger)
    rules = market.rules[symbol]
    row = leg.decision.row
    price = market.bars[row].close
    can_trade = market.rows[slot + 1, symbol] > row
    if can_trade:
        leg = to_the_open(variant, market, leg, opening.debt)[1]
        price = price if opening.staggered else execution.sizing_price(variant, market, leg)
        can_trade = not is_halted(variant, market, rules, row + 1)
    unit_weight = worth(0.0, 1.0, price, rules) / opening.sizing
    held = leg.position.units * unit_weight
    changes = orders.changes_target(leg.decision.target, held, max(band, ROUNDING))
    weight = leg.decision.target if changes else held

    reached = weight
    if not can_trade or is_locked(variant, market, rules, row + 1, weight - held):
        reached = held
    elif is_on(Group.TERMS, variant, rules) and abs(weight) <= abs(held):
        most = 0.0 if execution.uses_limits(variant, rules) else market.extras[row + 1].room * unit_weight
        reached = min(max(weight, held - most), held + most)
    return Sizes(abs(held), abs(weight), abs(reached))


@rule
def _planned_change(market: Market, leg: Leg, opening: Opening) -> float:
    """Return the value that the leg's order would buy at the decision's close. A sale's is negative."""
    if math.isnan(leg.decision.target):
        return 0.0
    return leg.decision.target * opening.sizing - value_at(market, leg, leg.decision.row)


@rule
def _claim(variant: Variant, market: Market, leg: Leg, units: float, chosen: bool, opening: Opening) -> float:
    """Return the cash that a purchase up to these units asks for."""
    if opening.staggered:
        return max(_planned_change(market, leg, opening), 0.0)
    rests = execution.would_rest(chosen, rules_of(market, leg))
    return execution.outlay(variant, market, leg, units - leg.position.units, rests)


@rule
def _with_cash(
    variant: Variant,
    market: Market,
    slot: int,
    targets: Array,
    decides: bool,
    opening: Opening,
    gross_share: float,
    ledger: Array,
) -> Headroom:
    """Return the headroom in a cash account. Purchases share the cash and what is sold at their own moment, whatever
    the symbols' order. Cash is set aside for each purchase that may fill, and no sale that may not is counted on."""
    cash = load_account(ledger).cash + opening.interest
    crumb = ROUNDING * opening.sizing
    claimed = 0.0
    cash_to_come = False
    for symbol in range(market.rules.size):
        if market.rows[slot, symbol] < 0:
            continue
        leg, band = ordering(variant, market, slot, symbol, targets[symbol] if decides else math.nan, opening, ledger)
        rules = market.rules[symbol]
        row = leg.decision.row
        if market.rows[slot + 1, symbol] < 0:
            ended = leg_of(symbol, row - 1, math.nan, leg.position)
            cash = close_out(variant, market, ended, cash, Reason.DELISTED, market.bars[row].close)[0]
            continue
        can_trade = market.rows[slot + 1, symbol] > row
        if can_trade:
            brought, leg = to_the_open(variant, market, leg, opening.debt)
            cash += brought
            can_trade = not is_halted(variant, market, rules, row + 1)
        if opening.staggered or not can_trade:
            change = _planned_change(market, leg, opening)
            cash_to_come = cash_to_come or change < -crumb
            claimed += max(change, 0.0) if can_trade else 0.0
            continue

        units, _, chosen = wanted(variant, market, leg, opening.sizing, band)
        units = _within_gross(variant, market, leg, units, gross_share)
        if units > leg.position.units:
            if not is_locked(variant, market, rules, row + 1, 1.0):
                claimed += _claim(variant, market, leg, units, chosen, opening)
        elif units < leg.position.units:
            if execution.would_rest(chosen, rules):
                cash_to_come = True
            else:
                sale = execution.deal(variant, market, leg, units, chosen, math.inf, BACKED)
                cash = orders.fill(variant, market, leg, Reason.ORDER, cash, sale).cash
                cash_to_come = cash_to_come or sale.unfilled > 0.0
    if cash <= crumb or (cash_to_come and cash < MIN_SHARE * claimed):
        cash = 0.0
    if opening.staggered:  # a purchase can cost more than it claimed, so each gets its part of all the cash
        return Headroom(gross_share, cash / max(claimed, crumb), cash_to_come)
    return Headroom(gross_share, cash / claimed if claimed > cash else math.inf, cash_to_come)
