"""Forced exits inside a bar: stops, take-profit, liquidation and ruin.

Prices here are multiplied by the position's side, so that lower is always worse and one rule serves both sides.
"""

import math

from tradesim.compiling import rule
from tradesim.engine.orders import MARGIN, NONE, RUIN, STOP_LOSS, TAKE_PROFIT, TRAILING_STOP
from tradesim.engine.tables import Bar, Position, Rules


@rule
def _trail(best: float, rules: Rules) -> float:
    return best - abs(best) * rules.trailing_stop


@rule
def _floor(cash: float, position: Position, best: float, rules: Rules) -> tuple[int, float]:
    """The first exit that a worsening price meets, and its level."""
    entry = math.copysign(1.0, position.units) * position.entry_price
    reason, level = RUIN, -cash / (abs(position.units) * rules.multiplier)
    if rules.maintenance_margin > 0.0:
        # Where equity has fallen to the margin's share of the position's value.
        reason, level = MARGIN, level / (1.0 - math.copysign(rules.maintenance_margin, level))
    if rules.trailing_stop > 0.0 and _trail(best, rules) > level:
        reason, level = TRAILING_STOP, _trail(best, rules)
    if rules.stop_loss > 0.0 and entry - abs(entry) * rules.stop_loss >= level:
        reason, level = STOP_LOSS, entry - abs(entry) * rules.stop_loss
    return reason, level


@rule
def _reached(price: float, level: float) -> bool:
    """Whether the price is at or under the level. A stop worked out as 94.99999999999999 is hit by a low of 95."""
    return price <= level + 1e-12 * abs(level)


@rule
def forced_exit(cash: float, position: Position, bar: Bar, open_only: bool, rules: Rules) -> tuple[int, float]:
    """Why the position is closed in this bar (NONE if it is not), and at what quote."""
    side = math.copysign(1.0, position.units)
    open_, entry = side * bar.open, side * position.entry_price
    worst, best = min(side * bar.low, side * bar.high), max(side * bar.low, side * bar.high)
    reason, floor = _floor(cash, position, max(side * position.best_price, open_), rules)
    takes_profit, ceiling = rules.take_profit > 0.0, entry + abs(entry) * rules.take_profit

    if _reached(open_, floor):
        return reason, bar.open
    if takes_profit and _reached(ceiling, open_):
        return TAKE_PROFIT, bar.open
    if not open_only:
        # A bar does not say whether its high or its low came first, so the loss is taken first.
        if _reached(worst, floor):
            return reason, side * floor
        if takes_profit and _reached(ceiling, best):
            return TAKE_PROFIT, side * ceiling
        # A close beyond the trail from this bar's own best proves that the stop was hit, but not where: the trail may
        # have stood lower then. Paying its final level would sell with hindsight, so the exit is at the close.
        if rules.trailing_stop > 0.0 and _reached(side * bar.close, _trail(best, rules)):
            return TRAILING_STOP, bar.close
    return NONE, 0.0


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
