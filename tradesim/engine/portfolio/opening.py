"""Computes a portfolio's account-wide values, such as equity and margin, at the next open before any order fills."""

import math
from typing import NamedTuple

from tradesim.compiler.jit import index, rule
from tradesim.engine.conditions import is_halted, is_on, uses_limits
from tradesim.engine.costs import interest_earned
from tradesim.engine.ledger import load_account, load_leg_state, load_position
from tradesim.engine.legs import equity_at, new_leg, rules_of, value_at
from tradesim.engine.portfolio.weights import bound_reached, clip_weight, gross_scale, weight_of_target
from tradesim.engine.step import pay_carry, settle_events
from tradesim.engine.team import counted_once, own_symbols, team_any, team_bits, team_max, team_sum
from tradesim.engine.types import Array, Group, Leg, Limit, Market, Reason, Variant

MIN_UNSCALED_FACTOR = 0.99  # Weights that `max_gross` multiplies by less than this count as scaled back.


class Opening(NamedTuple):
    """A portfolio's account-wide values, such as equity and margin status, at the next open before any order fills."""

    equity: float  # after carry and interest, and before any order's costs
    sizing_equity: float  # the equity that orders are sized by
    liquidation: Reason  # why every leg is closed at the open, or NONE
    weight_scale: float  # brings the new weights within `max_gross`
    limits_acted: int  # the `Limit` bits of that limit and of the bounds on single symbols, if they cut the weights
    debt_ratio: float  # borrowed cash, for each unit of value held long
    interest: float  # that the account has earned since the decision
    mean_vol: float  # the legs' mean volatility unit
    staggered: bool  # whether the legs trade at different moments, so that no order may know another leg's new price
    sales_may_wait: bool  # whether some position might not be sold in full


@rule
def assess_opening(
    variant: Variant, market: Market, time_index: int, targets: Array, decides: bool, ledger: Array
) -> Opening:
    """Return the portfolio's equity and margin status at the next open, without changing the account.

    The result also has the factor that scales the new target weights to fit the gross exposure limit.
    """
    account = load_account(ledger)
    debt_ratio = _debt_ratio(variant, market, time_index, ledger)
    rate = market.calendar[time_index + 1].interest if variant.groups & Group.BROKER else 0.0
    interest = counted_once(rate * account.equity) if variant.groups & Group.BROKER else 0.0
    equity = counted_once(account.cash)
    margin = 0.0
    margin_at_close = 0.0
    gross_asked = 0.0
    gross_kept = 0.0
    limits_acted = 0
    total_vol = 0.0
    listed = 0
    moment = -1  # when the latest leg trades; no real one is negative
    staggered = False
    sales_may_wait = False
    for symbol in own_symbols(market.rules.size):
        if market.rows[time_index, symbol] < 0:
            continue
        row = index(market.rows[time_index, symbol])
        rules = market.rules[symbol]
        pending_weight = load_leg_state(ledger, symbol).pending_weight
        leg = new_leg(symbol, row, pending_weight, load_position(ledger, symbol))
        is_held = leg.position.units != 0.0
        value = value_at_close(market, leg, row)
        margin_at_close += rules.maintenance_margin * abs(value)

        if decides and not math.isnan(targets[symbol]):
            weight = targets[symbol] * weight_of_target(variant, market, rules, time_index, row)
            limits_acted |= bound_reached(weight, rules)
            size = abs(clip_weight(weight, rules))
            gross_asked += size
        else:
            size = abs(value / account.equity if math.isnan(pending_weight) else pending_weight)
            gross_kept += size

        if market.rows[time_index + 1, symbol] > row:
            cash, leg = carry_to_open(variant, market, leg, debt_ratio)
            equity += cash
            value = value_at(leg.position.units, market.bars[row + 1].open, rules)
            if is_on(Group.EXTRAS, variant, rules) and (is_held or size > 0.0):
                staggered = staggered or (moment >= 0 and market.extras[row + 1].moment != moment)
                moment = market.extras[row + 1].moment
        if variant.groups & Group.BROKER:
            event_gain = -leg.event.fill.fee - leg.event.fill.slippage
            interest += interest_earned(rate, event_gain, value_at_close(market, leg, row), rules)
        sales_may_wait |= is_held & sale_may_wait(variant, market, time_index, symbol)
        equity += value
        margin += rules.maintenance_margin * abs(value)
        total_vol += market.bars[row].vol
        listed += 1

    interest = team_sum(interest)
    equity = team_sum(equity) + interest
    margin = team_sum(margin)
    total_vol = team_sum(total_vol)
    listed = team_sum(listed)
    last_moment = team_max(moment)
    staggered = team_any(staggered or 0 <= moment < last_moment)
    if staggered:  # the account has no single open, so it is valued at the last closes
        equity = account.equity
        margin = team_sum(margin_at_close)
    weight_scale = gross_scale(team_sum(gross_asked), team_sum(gross_kept), market.rules[0])
    return Opening(
        equity=equity,
        sizing_equity=account.equity if uses_limits(variant, market.rules[0]) else equity,
        liquidation=liquidation_reason(equity, margin),
        weight_scale=weight_scale,
        limits_acted=team_bits(limits_acted) | (Limit.MAX_GROSS * (weight_scale < MIN_UNSCALED_FACTOR)),
        debt_ratio=debt_ratio,
        interest=interest,
        mean_vol=total_vol / listed if total_vol > 0.0 else 1.0,
        staggered=staggered,
        sales_may_wait=team_any(sales_may_wait),
    )


@rule
def liquidation_reason(equity: float, margin: float) -> Reason:
    """Return RUIN if no equity is left, MARGIN if it has fallen to the maintenance margin, and otherwise NONE."""
    if equity <= 0.0:
        return Reason.RUIN
    return Reason.MARGIN if equity <= margin else Reason.NONE


@rule
def value_at_close(market: Market, leg: Leg, row: int) -> float:
    """Return the signed market value of one symbol's position at the close of the bar `row`."""
    return value_at(leg.position.units, market.bars[row].close, rules_of(market, leg))


@rule
def carry_to_open(variant: Variant, market: Market, leg: Leg, debt_ratio: float) -> tuple[float, Leg]:
    """Apply dividends, futures rolls, session-end sales and borrowing costs to one position, up to the next open.

    Return the net cash flow and the updated `leg`. `debt_ratio` is the portfolio's borrowed cash over its long value.
    """
    cash, leg = settle_events(variant, market, leg, 0.0)
    debt = debt_ratio * max(value_at_close(market, leg, leg.row), 0.0)
    return pay_carry(variant, market, leg, cash, debt)


@rule
def sale_may_wait(variant: Variant, market: Market, time_index: int, symbol: int) -> bool:
    """Return whether an order to sell this symbol might not fill in full at the portfolio's next timestamp.

    That is so if the symbol has no bar then, is halted, or has broker rules such as limit orders or a volume cap.
    """
    row = index(market.rows[time_index, symbol])
    rules = market.rules[symbol]
    has_next_bar = market.rows[time_index + 1, symbol] > row
    return not has_next_bar or is_on(Group.BROKER, variant, rules) or is_halted(variant, market, rules, row + 1)


@rule
def _debt_ratio(variant: Variant, market: Market, time_index: int, ledger: Array) -> float:
    """Return the portfolio's borrowed cash over the value of its longs, for sharing the interest among the longs."""
    cash = load_account(ledger).cash
    long_value = 0.0
    if variant.groups & Group.EXTRAS and cash < 0.0:
        for symbol in own_symbols(market.rules.size):
            units = load_position(ledger, symbol).units
            if units > 0.0:
                close = market.bars[index(market.rows[time_index, symbol])].close
                long_value = equity_at(long_value, units, close, market.rules[symbol])
        long_value = team_sum(long_value)
    return -cash / long_value if long_value > 0.0 else 0.0
