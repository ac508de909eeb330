"""Forced exits inside a bar: stops, take-profit, liquidation and ruin.

Prices here are multiplied by the position's side, so that lower is always worse and one rule serves both sides.
"""

import math

from tradesim.compiler.jit import rule
from tradesim.engine.legs import Fill, Reason, worth
from tradesim.engine.types import Bar, Position, Rules


@rule
def _trail(best: float, rules: Rules) -> float:
    return best - abs(best) * rules.trailing_stop


@rule
def _distance(position: Position, fraction: float, atrs: float) -> float:
    """From the entry price to the nearer of two levels; infinite if both are off."""
    by_price, by_range = abs(position.entry_price) * fraction, position.entry_atr * atrs
    return min(by_price if fraction > 0.0 else math.inf, by_range if by_range > 0.0 else math.inf)


@rule
def _floor(cash: float, position: Position, best: float, rules: Rules) -> tuple[Reason, float]:
    """The first exit that a worsening price meets, and its level."""
    entry = math.copysign(1.0, position.units) * position.entry_price
    reason, level = Reason.RUIN, -cash / (abs(position.units) * rules.multiplier)
    if rules.maintenance_margin > 0.0:
        # Where equity has fallen to the margin's share of the position's value.
        reason, level = Reason.MARGIN, level / (1.0 - math.copysign(rules.maintenance_margin, level))
    if rules.trailing_stop > 0.0 and _trail(best, rules) > level:
        reason, level = Reason.TRAILING_STOP, _trail(best, rules)
    stop = entry - _distance(position, rules.stop_loss, rules.stop_atr)
    if stop >= level:
        reason, level = Reason.STOP_LOSS, stop
    return reason, level


@rule
def _reached(price: float, level: float) -> bool:
    """Whether the price is at or under the level. A stop worked out as 94.99999999999999 is hit by a low of 95."""
    return price <= level + 1e-12 * abs(level)


@rule
def _forced_exit(cash: float, position: Position, bar: Bar, open_only: bool, rules: Rules) -> tuple[Reason, float]:
    """Why the position is closed in this bar (NONE if it is not), and at what quote."""
    side = math.copysign(1.0, position.units)
    open_, entry = side * bar.open, side * position.entry_price
    worst, best = min(side * bar.low, side * bar.high), max(side * bar.low, side * bar.high)
    reason, floor = _floor(cash, position, max(side * position.best_price, open_), rules)
    ceiling = entry + _distance(position, rules.take_profit, rules.take_profit_atr)
    takes_profit = ceiling < math.inf

    if _reached(open_, floor):
        return reason, bar.open
    if takes_profit and _reached(ceiling, open_):
        return Reason.TAKE_PROFIT, bar.open
    if not open_only:
        # A bar does not say whether its high or its low came first, so the loss is taken first.
        if _reached(worst, floor):
            return reason, side * floor
        if takes_profit and _reached(ceiling, best):
            return Reason.TAKE_PROFIT, side * ceiling
        # A close beyond the trail from this bar's own best proves that the stop was hit, but not where: the trail may
        # have stood lower then. Paying its final level would sell with hindsight, so the exit is at the close.
        if rules.trailing_stop > 0.0 and _reached(side * bar.close, _trail(best, rules)):
            return Reason.TRAILING_STOP, bar.close
    return Reason.NONE, 0.0


@rule
def gapped(cash: float, position: Position, target: float, bar: Bar, rules: Rules) -> bool:
    """Whether an exit at the open closes a position that `target` would keep, at this size or another."""
    return position.units * target > 0.0 and _forced_exit(cash, position, bar, True, rules)[0] != Reason.NONE


@rule
def _stretch(bar: Bar, start: float, end: float, units: float, sure: float) -> Bar:
    """Of a bar that a limit order's fill cuts in two. It is `sure` to hold one price beside its ends, and is taken to
    hold the bar's worst for a position of these units, which may have come on either side of the fill."""
    worst = bar.low if units > 0.0 else bar.high
    return Bar(start, max(start, end, sure, worst), min(start, end, sure, worst), end, bar.vol, bar.scale)


@rule
def exits_before(cash: float, position: Position, bar: Bar, limit: float, rules: Rules) -> bool:
    """Whether the position may have been closed before the price came to an order's limit."""
    if position.units == 0.0:
        return False
    # Prices beyond the limit surely came later.
    low, high = (limit, bar.high) if limit < bar.open else (bar.low, limit)
    before = _stretch(Bar(bar.open, high, low, limit, bar.vol, bar.scale), bar.open, limit, position.units, limit)
    return _forced_exit(cash, position, before, False, rules)[0] != Reason.NONE


@rule
def after_order(bar: Bar, order: Fill) -> Bar:
    """What the position meets of its bar. The extreme away from a limit may have come first, so it takes no profit."""
    if not order.inside:
        return bar
    return _stretch(bar, order.price, bar.close, order.held, bar.low if order.units > 0.0 else bar.high)


@rule
def past_limit(equity: float, peak: float, rules: Rules) -> bool:
    return equity <= peak * rules.lowest_share


@rule
def exit_due(cash: float, position: Position, peak: float, bar: Bar, rules: Rules) -> tuple[Reason, float]:
    """As `_forced_exit`, and with the account's own limits at the close."""
    reason, quote = Reason.NONE, bar.open
    if position.units != 0.0:
        reason, quote = _forced_exit(cash, position, bar, False, rules)
    if reason != Reason.NONE and worth(cash, position.units, quote, rules) <= 0.0:
        return Reason.RUIN, quote  # a gap past a stop can also be past everything
    if reason == Reason.NONE and past_limit(worth(cash, position.units, bar.close, rules), peak, rules):
        # Costs alone can ruin an account that holds nothing.
        return (Reason.RUIN if position.units == 0.0 and cash <= 0.0 else Reason.MAX_DRAWDOWN), bar.close
    return reason, quote


@rule
def entry_prices(position: Position, units: float, price: float, atr: float) -> tuple[float, float, float]:
    """The mean entry price, the best price since and the mean ATR, once an order at `price` has left `units`."""
    if position.units * units <= 0.0:
        return price, price, atr
    added, entry, mean_atr = max(1.0 - position.units / units, 0.0), position.entry_price, position.entry_atr
    return entry + added * (price - entry), position.best_price, mean_atr + added * (atr - mean_atr)


@rule
def best_price(position: Position, bar: Bar) -> float:
    return max(position.best_price, bar.high) if position.units > 0.0 else min(position.best_price, bar.low)
