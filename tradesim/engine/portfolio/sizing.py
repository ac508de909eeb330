"""Sizes a portfolio's orders: turns each symbol's target into a weight, and that weight into a number of units."""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.conditions import has_event, is_on
from tradesim.engine.exits import exit_preempts_order
from tradesim.engine.ledger import load_leg_state, load_position
from tradesim.engine.legs import new_leg, rules_of, value_at
from tradesim.engine.portfolio.opening import Opening
from tradesim.engine.portfolio.weights import ROUNDING, clip_weight, weight_of_target
from tradesim.engine.sizing import changes_target, has_drifted, sizing_price, tradable_units, wanted_units
from tradesim.engine.types import Array, Event, Group, Leg, Market, Order, Reason, Variant

# Margin and ruin act on a portfolio as a whole, so no leg runs out of collateral on its own.
LEG_COLLATERAL = math.inf


@rule
def leg_with_order(
    variant: Variant, market: Market, time_index: int, symbol: int, target: float, opening: Opening, ledger: Array
) -> tuple[Leg, float]:
    """Return a symbol's `Leg` (its state for this step) with an order for its target weight, and its no-trade band.

    The order has no number of units yet. The band is the change of weight that is too small to trade. A NaN `target`
    keeps any pending order; if there is none, the order's weight is NaN.
    """
    row = index(market.rows[time_index, symbol])
    rules = market.rules[symbol]
    position = load_position(ledger, symbol)
    unit_weight = weight_of_target(variant, market, rules, time_index, row)
    if math.isnan(target):
        weight = load_leg_state(ledger, symbol).pending_weight
    else:
        weight = clip_weight(target * unit_weight, rules) * opening.weight_scale

    is_kept = math.isnan(weight) and position.units != 0.0 and market.rows[time_index + 1, symbol] > row
    if is_kept and has_event(Event.NEW_SESSION, variant, market, new_leg(symbol, row, weight, position)):
        weight = position.target  # it is about to be sold for the session's end, and is bought back
    if opening.liquidation != Reason.NONE:
        weight = math.nan
    return new_leg(symbol, row, weight, position), rules.no_trade_band * unit_weight


@rule
def size_to_weight(variant: Variant, market: Market, leg: Leg, equity: float, band: float) -> Order:
    """Return one symbol's order with its target weight converted to units. Its reason is NONE if there is no trade.

    Nothing trades if the current weight is within `band` of the target. Otherwise even an unchanged target trades, to
    undo price drift, which a single-symbol account does not do.
    """
    rules = rules_of(market, leg)
    held = leg.position.units
    price = sizing_price(variant, market, leg)
    current_weight = value_at(held, price, rules) / equity
    is_new = changes_target(leg.order.target, current_weight, max(band, ROUNDING))  # false for NaN
    if not (is_new or is_on(Group.RESIZES, variant, rules)):  # Returning here spares the rest a wait for the division.
        return Order(Reason.NONE, current_weight, held, price)
    weight = leg.order.target if is_new else current_weight
    wanted = wanted_units(variant, market, leg, weight, 1.0, equity, price)
    must_resize = is_on(Group.RESIZES, variant, rules) and has_drifted(held, wanted, equity, price, rules)
    if not (is_new or must_resize) or exit_preempts_order(variant, market, leg, weight, LEG_COLLATERAL):
        return Order(Reason.NONE, weight, held, price)
    units = tradable_units(variant, market, leg, wanted, price)
    return Order(Reason.ORDER if is_new else Reason.RESIZE, weight, units, price)
