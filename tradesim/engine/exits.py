"""The risk limits that force a position to close: stops, take-profit, margin, bankruptcy and the drawdown limit.

Within a bar, prices are multiplied by +1 for a long and −1 for a short. A lower value is then always worse, so the same
code serves both. `collateral` is the cash that backs a position. It is infinite for a position in a portfolio, where
margin is checked on the whole account.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import cannot_exit, has_event, is_locked, is_on
from tradesim.engine.legs import equity_at, exit_order, rules_of
from tradesim.engine.types import Bar, Event, Group, Leg, Market, Order, Position, Reason, Rules, Variant

LEVEL_TOLERANCE = 1e-12  # as a fraction of the level


@rule
def size_exit(variant: Variant, market: Market, leg: Leg, collateral: float, peak: float) -> Order:
    """Return the closing order that a stop, another risk limit or the session's end forces in the next bar.

    The order's reason is `Reason.NONE` if nothing forces an exit. `peak` is the account's highest equity so far.
    """
    rules = rules_of(market, leg)
    row = leg.row + 1
    units = leg.position.units
    bar = bar_after_trade(market, leg)
    lowest_equity = min(equity_at(collateral, units, bar.low, rules), equity_at(collateral, units, bar.high, rules))
    session_ends = (
        units != 0.0
        and has_event(Event.SESSION_END, variant, market, leg)
        and not is_locked(variant, market, rules, row, -units)
    )
    if lowest_equity > 0.0 and not session_ends and not is_on(Group.EXITS, variant, rules):
        return exit_order(Reason.NONE, 0.0)

    reason, quote = _limit_breached(collateral, leg.position, peak, bar, rules)
    if quote != bar.open and is_on(Group.EXTRAS, variant, rules) and market.extras[row].events & Event.DELISTING:
        quote = bar.close
    if cannot_exit(variant, market, leg):
        # Exits wait out a halt or a locked price. An account that is used up meanwhile ends at the close, since no
        # level inside the bar could have been traded.
        if not equity_at(collateral, units, bar.close, rules) > 0.0:
            return exit_order(Reason.RUIN, bar.close)
    elif reason != Reason.NONE:
        return exit_order(reason, quote)
    return exit_order(Reason.SESSION_END if session_ends else Reason.NONE, bar.close)


@rule
def breaches_drawdown_limit(equity: float, peak: float, rules: Rules) -> bool:
    """Return whether equity has fallen far enough to end the episode: by `max_drawdown` if it is set, or to 0."""
    return equity <= peak * rules.min_equity_share


@rule
def exits_at_open(collateral: float, position: Position, target: float, bar: Bar, rules: Rules) -> bool:
    """Return whether the bar's open triggers the position's stop, take-profit or margin call.

    It is false if the new `target` position is flat or on the other side, since that order closes the position anyway.
    """
    if not position.units * target > 0.0:
        return False
    reason, _ = _exit_in_bar(collateral, position, bar, True, rules)
    return reason != Reason.NONE


@rule
def exit_preempts_order(variant: Variant, market: Market, leg: Leg, target: float, collateral: float) -> bool:
    """Return whether a stop, take-profit or margin call at the next open cancels the order for `target`.

    Only an order that would stay on the same side, long or short, is cancelled.
    """
    rules = rules_of(market, leg)
    bar = market.bars[leg.row + 1]
    return is_on(Group.EXITS, variant, rules) and exits_at_open(collateral, leg.position, target, bar, rules)


@rule
def exits_before_limit(collateral: float, position: Position, bar: Bar, limit: float, rules: Rules) -> bool:
    """Return whether a stop, take-profit or margin call may close the position before a limit order fills in this bar.

    `limit` is that order's price, and `collateral` is the cash that backs the position.
    """
    if position.units == 0.0:
        return False
    # Prices beyond the limit surely came later.
    low = limit if limit < bar.open else bar.low
    high = bar.high if limit < bar.open else limit
    up_to_limit = Bar(bar.open, high, low, limit, bar.vol, bar.scale)
    before_fill = _part_of_bar(up_to_limit, bar.open, limit, position.units, limit)
    reason, _ = _exit_in_bar(collateral, position, before_fill, False, rules)
    return reason != Reason.NONE


@rule
def bar_after_trade(market: Market, leg: Leg) -> Bar:
    """Return the next bar's prices from the time that the symbol's order fills, for checking stops against.

    This is the whole bar, unless a limit order filled after the open. Then the bar's high (for a buy) or low (for a
    sell) may have come before the fill, so it is left out unless it is the position's worst price.
    """
    record = market.bars[leg.row + 1]
    bar = Bar(record.open, record.high, record.low, record.close, record.vol, record.scale)
    fill = leg.trade.fill
    if not fill.after_open:
        return bar
    extreme_past_limit = bar.low if fill.units > 0.0 else bar.high
    return _part_of_bar(bar, fill.quote, bar.close, fill.units_after, extreme_past_limit)


@rule
def _part_of_bar(bar: Bar, start: float, end: float, units: float, known_price: float) -> Bar:
    """Return a `Bar` for the part of `bar` that opens at the price `start` and closes at the price `end`.

    Its range includes `known_price`. To be pessimistic, it also includes the full bar's worst price for a position of
    `units`, since the timing of that price is unknown.
    """
    worst = bar.low if units > 0.0 else bar.high
    high = max(start, end, known_price, worst)
    low = min(start, end, known_price, worst)
    return Bar(start, high, low, end, bar.vol, bar.scale)


@rule
def _limit_breached(collateral: float, position: Position, peak: float, bar: Bar, rules: Rules) -> tuple[Reason, float]:
    """Return the first risk limit that this bar triggers, or `Reason.NONE`, and the exit price before costs.

    Stops, take-profit and margin are checked within the bar. The account's drawdown limit is checked at the close.
    """
    reason = Reason.NONE
    quote = bar.open
    if position.units != 0.0:
        reason, quote = _exit_in_bar(collateral, position, bar, False, rules)
    if reason != Reason.NONE:
        is_ruined = equity_at(collateral, position.units, quote, rules) <= 0.0  # a gap can pass every level at once
        return (Reason.RUIN if is_ruined else reason), quote
    if breaches_drawdown_limit(equity_at(collateral, position.units, bar.close, rules), peak, rules):
        ruined_by_costs = position.units == 0.0 and collateral <= 0.0
        return (Reason.RUIN if ruined_by_costs else Reason.MAX_DRAWDOWN), bar.close
    return reason, quote


@rule
def _exit_in_bar(
    collateral: float, position: Position, bar: Bar, open_only: bool, rules: Rules
) -> tuple[Reason, float]:
    """Return which stop, take-profit or margin call closes the position in this bar, or NONE, and the exit price.

    With `open_only`, only the bar's opening price is checked.
    """
    side = math.copysign(1.0, position.units)
    open_ = side * bar.open
    worst = min(side * bar.low, side * bar.high)
    best = max(side * bar.low, side * bar.high)
    reason, floor = _loss_level(collateral, position, max(side * position.best_price, open_), rules)
    ceiling = side * position.entry_price + _distance_from_entry(position, rules.take_profit, rules.take_profit_atr)
    has_ceiling = ceiling < math.inf

    if _is_at_or_below(open_, floor):
        return reason, bar.open
    if has_ceiling and _is_at_or_below(ceiling, open_):
        return Reason.TAKE_PROFIT, bar.open
    if not open_only:
        # A bar does not say whether its high or its low came first, so the loss is taken first.
        if _is_at_or_below(worst, floor):
            return reason, side * floor
        if has_ceiling and _is_at_or_below(ceiling, best):
            return Reason.TAKE_PROFIT, side * ceiling
        # A close beyond the trail from this bar's own best proves that the stop was hit, but not where: the trail may
        # have stood lower then. Paying its final level would sell with hindsight, so the exit is at the close.
        if rules.trailing_stop > 0.0 and _is_at_or_below(side * bar.close, _trailing_level(best, rules)):
            return Reason.TRAILING_STOP, bar.close
    return Reason.NONE, 0.0


@rule
def _loss_level(collateral: float, position: Position, best: float, rules: Rules) -> tuple[Reason, float]:
    """Return which exit a losing position hits first (a stop, a margin call or bankruptcy), and at what price.

    That price and `best`, the best price since entry, are both negated for a short.
    """
    reason = Reason.RUIN
    level = -collateral / (abs(position.units) * rules.multiplier)
    if rules.maintenance_margin > 0.0:
        # At this price, equity has fallen to the margin's share of the position's value.
        reason = Reason.MARGIN
        level = level / (1.0 - math.copysign(rules.maintenance_margin, level))
    if rules.trailing_stop > 0.0 and _trailing_level(best, rules) > level:
        reason = Reason.TRAILING_STOP
        level = _trailing_level(best, rules)
    entry = math.copysign(1.0, position.units) * position.entry_price
    stop = entry - _distance_from_entry(position, rules.stop_loss, rules.stop_atr)
    if stop >= level:
        reason = Reason.STOP_LOSS
        level = stop
    return reason, level


@rule
def _trailing_level(best: float, rules: Rules) -> float:
    return best - abs(best) * rules.trailing_stop


@rule
def _distance_from_entry(position: Position, fraction: float, atrs: float) -> float:
    """Return the distance in price from a position's entry to its stop or take-profit.

    It is the smaller of `fraction` of the entry price and `atrs` times the ATR at entry. Either is ignored if it is 0,
    and the distance is infinite if both are.
    """
    by_price = abs(position.entry_price) * fraction
    by_atr = position.entry_atr * atrs
    return min(by_price if fraction > 0.0 else math.inf, by_atr if by_atr > 0.0 else math.inf)


@rule
def _is_at_or_below(price: float, level: float) -> bool:
    """Return whether `price <= level`, with a tolerance so that a low of 95 hits a stop at 94.99999999999999.

    A level of minus infinity is never reached.
    """
    return price <= level + LEVEL_TOLERANCE * abs(level)
