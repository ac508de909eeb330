"""Scales the book's positions to the real money, and turns the gap that is left into an order that a venue accepts."""

import math
from decimal import Decimal
from typing import NamedTuple

from tradesim_agents.online.live.brokers.base import Instrument
from tradesim_agents.online.live.types import Account, Holding, exact

LOT_TOLERANCE = 1e-6  # A size that is this fraction of a lot short of a whole number of them counts as whole.
# The book's order is sized at the open, and the real one a moment later. A larger difference has another cause.
MAX_PREVIEW_ERROR = 0.02


class Target(NamedTuple):
    """The book's position in one symbol after its latest decision, for the real account to follow."""

    time: int  # of the bar that was decided on
    close: float  # of that bar
    price: float  # the venue's, at which the book's order was sized
    units: float
    trades: bool  # whether the book needs an order to get there
    equity: float  # of the book's account that holds the symbol
    earlier_orders: int  # how many fills the book has had in the symbol


def follow(account: Account, symbol: str, target: Target, now: int) -> None:
    """Set the units that the real account wants of a symbol: the book's, times the real money over the book's.

    They are worked out again only if the book trades, or has done something unforeseen since the last target. So the
    real account does not trade where a backtest would not. But what it has yet to buy, as after a halt, is cut to what
    the real money buys now.
    """
    holding = account.holdings[symbol]
    was_foreseen = target.earlier_orders == holding.simulated_orders and math.isclose(
        target.units, holding.simulated, rel_tol=MAX_PREVIEW_ERROR
    )
    scale = _money_for(account, holding) / target.equity if target.equity > 0 else 0.0
    if target.trades or not was_foreseen:
        holding.scale = scale
        holding.wanted = target.units * scale
        holding.sized_at = now
    else:
        already_held = abs(holding.units) if holding.units * holding.wanted > 0 else 0.0
        largest = max(already_held, abs(target.units) * scale)
        holding.wanted = math.copysign(min(abs(holding.wanted), largest), holding.wanted)
    if target.time != holding.bar_time:
        holding.added = 0.0
    holding.bar_time = target.time
    holding.close = target.close
    holding.simulated = target.units
    holding.simulated_orders = target.earlier_orders + target.trades


def _money_for(account: Account, holding: Holding) -> float:
    """Return the real money that stands behind a holding: all of a portfolio's, or else the symbol's own share."""
    usable = min(account.equity, account.max_capital or math.inf)
    if usable <= 0:
        return 0.0
    if account.is_portfolio:
        return usable
    shares = [max(account.capital / len(account.holdings) + each.profit, 0.0) for each in account.holdings.values()]
    share = max(account.capital / len(account.holdings) + holding.profit, 0.0)
    return usable * share / sum(shares)


def next_order(wanted: float, held: float, price: float, instrument: Instrument, max_value: float) -> float:
    """Return the signed units of the next order on the way from `held` to `wanted`, or 0 if there is none.

    The position is never taken through zero: it is closed first. An order is a whole number of lots, is worth at most
    `max_value`, and is left out if it is too small for the venue. Closing is the exception, since it sells the whole
    balance however small or odd that is.
    """
    goal = whole_lots(wanted, instrument.lot) if wanted * held >= 0 else 0.0
    gap = exact(goal - held)
    largest = whole_lots(min(instrument.max_units, max_value / price), instrument.lot)
    if gap * held < 0:  # The limit on an order's size must not trap a position.
        largest = max(largest, instrument.min_units)
    if goal == 0 and abs(gap) <= largest:
        return gap
    size = min(whole_lots(abs(gap), instrument.lot), largest)
    is_dust = size < instrument.min_units or size * price < instrument.min_value
    return 0.0 if is_dust and goal != 0 else math.copysign(size, gap)


def whole_lots(units: float, lot: float) -> float:
    """Return the units rounded toward zero to a whole number of lots."""
    if math.isinf(units):
        return units
    lots = math.floor(abs(units) / lot + LOT_TOLERANCE)
    return math.copysign(float(lots * Decimal(repr(lot))), units) + 0.0
