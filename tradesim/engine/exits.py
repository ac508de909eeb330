"""Forced exits inside a bar: stops, take-profit, liquidation and ruin.

Prices here are multiplied by the position's side, so that lower is always worse and one rule serves both sides.
"""

import math

from tradesim.compiling import rule
from tradesim.engine.legs import Reason, worth
from tradesim.engine.tables import Bar, Position, Rules


@rule
def _trail(best: float, rules: Rules) -> float:
    return best - abs(best) * rules.trailing_stop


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
    if rules.stop_loss > 0.0 and entry - abs(entry) * rules.stop_loss >= level:
        reason, level = Reason.STOP_LOSS, entry - abs(entry) * rules.stop_loss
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
    takes_profit, ceiling = rules.take_profit > 0.0, entry + abs(entry) * rules.take_profit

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
def entry_prices(position: Position, units: float, price: float) -> tuple[float, float]:
    """The mean entry price and the best price since, once an order at `price` has left `units`."""
    if position.units * units <= 0.0:
        return price, price
    added = max(1.0 - position.units / units, 0.0)
    return position.entry_price + added * (price - position.entry_price), position.best_price


@rule
def best_price(position: Position, bar: Bar) -> float:
    return max(position.best_price, bar.high) if position.units > 0.0 else min(position.best_price, bar.low)
