"""Sums a backtest's fills and financing costs for each symbol and for each bar, in one compiled pass."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.backtesting.spans import AccountSpan
from tradesim.compiler.jit import compiled, index, rule
from tradesim.engine.legs import keeps_segment
from tradesim.engine.types import Array, Reason, record_type


class LegTotals(NamedTuple):
    """The fields of a structured array that holds one symbol's running totals of costs, turnover and trades."""

    fills: int
    fees: float  # money
    slippage: float  # money
    financing: float  # money
    spent: float  # money paid for units and fees, less what sales and dividends brought in
    turnover: float  # the value traded, in multiples of equity
    trades: int  # segments that held a position, including one that is still open
    closed_trades: int
    winning_trades: int  # closed with a profit after costs
    last_step: int  # of the latest fill
    last_reason: int  # of the latest fill
    held: float  # units after the latest fill
    segment_equity: float  # the leg's equity as its latest segment began
    is_in_trade: bool  # whether that segment has held a position


class Totals(NamedTuple):
    """An account's totals for each symbol, and its costs, turnover and holdings for each bar."""

    legs: np.ndarray  # (legs,) of `LegTotals`
    costs: np.ndarray  # (steps,) fees, slippage and financing, in money
    turnover: np.ndarray  # (steps,) the value traded, over the equity at the close before
    holdings: np.ndarray  # (steps, legs) adjusted units at each close


_LEG_TOTALS_DTYPE = record_type(LegTotals)


class RunningTotals:
    """Sums an account's fills as they arrive, so that they need not all be kept."""

    def __init__(self, span: AccountSpan, equity: np.ndarray) -> None:
        """Start from no fills. `equity` must be known up to the bar of each fill by the time that it is added."""
        self._span = span
        self._equity = equity
        self._multipliers = span.multipliers
        steps = len(equity)
        legs = len(self._multipliers)
        self._no_financing = np.zeros((0, legs, 2))
        self._totals = Totals(
            np.zeros(legs, _LEG_TOTALS_DTYPE), np.zeros(steps), np.zeros(steps), np.zeros((steps, legs))
        )

    def add(self, fills: np.ndarray) -> None:
        """Add the next fills."""
        self._add(fills, self._no_financing, 0)

    def finish(self, fills: np.ndarray, financing: np.ndarray | None, ended: int) -> Totals:
        """Add the last fills and all the financing, and return the account's totals.

        `ended` is the bar at which trading stopped early, after which holdings are zero, or 0 if it did not stop.
        """
        stop = ended + 1 if ended else len(self._equity)
        self._add(fills, self._no_financing if financing is None else financing, stop)
        return self._totals

    def _add(self, fills: np.ndarray, financing: np.ndarray, stop: int) -> None:
        equity_floor = self._span.LEG_RECORD.EQUITY_FLOOR
        _add_up(self._equity, fills, financing, self._multipliers, equity_floor, stop, *self._totals)


@compiled(_nrt=False)
def _add_up(
    equity: Array,
    fills: Array,
    financing: Array,
    multipliers: Array,
    equity_floor: float,
    stop: int,
    legs: Array,
    costs: Array,
    turnover: Array,
    holdings: Array,
) -> None:
    """Add the fills and financing to `legs`, `costs` and `turnover`, and fill in `holdings` up to the bar `stop`."""
    for number in range(fills.size):
        fill = fills[number]
        leg = index(fill.leg)
        step = index(fill.step)
        totals = legs[leg]
        traded = abs(fill.units * fill.price) * multipliers[leg] / equity[step - 1]
        totals.turnover += traded
        turnover[step] += traded
        costs[step] += fill.fee + fill.slippage
        _add_costs(fill, multipliers[leg], totals)
        _count_trades(fill, equity_floor, totals)
        _hold_until(step, leg, totals, holdings)
        totals.fills += 1
        totals.last_step = step
        totals.last_reason = fill.reason
        totals.held = fill.held

    for leg in range(legs.size):
        _hold_until(stop, leg, legs[leg], holdings)

    for step in range(financing.shape[0]):
        for leg in range(legs.size):
            paid = financing[step, leg, 0] + financing[step, leg, 1]
            legs[leg].financing += paid
            costs[step] += paid


@rule
def _add_costs(fill: Any, multiplier: float, totals: Any) -> None:
    """Add a fill's fee, slippage and net cash spent to its symbol's running totals."""
    totals.fees += fill.fee
    totals.slippage += fill.slippage
    totals.spent += (fill.held - totals.held) * fill.price * multiplier + fill.fee
    if fill.reason == Reason.ROLL:  # Any other fill has its slippage in the price.
        totals.spent += fill.slippage


@rule
def _count_trades(fill: Any, equity_floor: float, totals: Any) -> None:
    """Count the trade that a fill closes and the one that it opens, if it does either."""
    if not keeps_segment(fill.reason):
        equity = max(fill.boundary, equity_floor)
        totals.closed_trades += totals.is_in_trade
        totals.winning_trades += totals.is_in_trade & (equity > totals.segment_equity)
        totals.segment_equity = equity
        totals.is_in_trade = False
    opens_trade = (fill.held != 0.0) & (not totals.is_in_trade)
    totals.trades += opens_trade
    totals.is_in_trade |= opens_trade


@rule
def _hold_until(stop: int, leg: int, totals: Any, holdings: Array) -> None:
    """Forward-fill one symbol's units in `holdings`, from the bar of its latest fill up to but excluding `stop`."""
    for step in range(totals.last_step, stop):
        holdings[index(step), leg] = totals.held
