"""Computes the baseline for the market-timing test: the profit from constantly holding a policy's average positions.

This baseline collects interest and risk premia, so whatever the policy earns beyond it is due to timing.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.blocks import ColumnReader
from tradesim.backtesting.record import Record
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Event, Group


class Holding(NamedTuple):
    """One symbol's position in an account, at each of that symbol's closes."""

    symbol: int
    rows: slice  # the symbol's bars in the panel
    steps: np.ndarray | slice  # where each of those bars is in the account's record
    units: np.ndarray  # times the multiplier, so that a change of price gives money


def average_holdings_profit(record: Record, price_errors: np.ndarray | None = None) -> np.ndarray:
    """Return the profit in each bar from constantly holding the account's average position in each symbol.

    The profit is before trading costs, and in excess of any risk-free rate. `price_errors` gives a suspect price change
    for each row of the panel, which is subtracted from that bar's price change.

    Resizing by `portfolio_vol` is not the policy's timing. Other limits may have stopped any part of it, so the average
    positions are held both with and without it, and the one that earns more is returned.
    """
    profit = _profit_of(record, _average_holdings(record), price_errors)
    if not record.simulation.settings.portfolio_vol:
        return profit
    resized_profit = _profit_of(record, _average_holdings(record, _volatility_scales(record)), price_errors)
    equity_before = np.where(record.equity[:-1] > 0, record.equity[:-1], np.inf)
    return max(profit, resized_profit, key=lambda each: (each[1:] / equity_before).sum())


def _profit_of(record: Record, holdings: Iterator[Holding], price_errors: np.ndarray | None) -> np.ndarray:
    """Return what these positions, each of which is always long or always short, earn in each of the record's bars."""
    profit = np.zeros(len(record.rows))
    for holding in holdings:
        gains = _gains_per_unit(record.simulation, holding, is_long=bool(holding.units.max() > 0))
        if price_errors is not None:
            gains[1:] -= price_errors[holding.rows][1:]
        gains[1:] *= holding.units[:-1]
        profit[holding.steps] += gains
    return profit


def _average_holdings(record: Record, scales: np.ndarray | None = None) -> Iterator[Holding]:
    """Yield each symbol's position if the account had always asked for its average target.

    `scales` has a factor for each of the record's closes, by which every position is resized.
    """
    for holding in _holdings(record):
        units_per_target = _units_per_target(record, holding)
        if scales is not None:
            units_per_target *= scales[holding.steps]
        is_counted = (units_per_target > 0) & _can_be_held(record.simulation, holding)
        counted = slice(None) if is_counted.all() else is_counted
        targets = holding.units[counted] / units_per_target[counted]
        if len(targets):
            yield holding._replace(units=targets.sum() / len(targets) * units_per_target)


def _volatility_scales(record: Record) -> np.ndarray:
    """Return the factor at each close that takes the average holdings to `portfolio_vol`, within `max_gross`."""
    simulation = record.simulation
    settings = simulation.settings
    values = np.full(record.holdings.shape, np.nan)
    for holding in _average_holdings(record):
        values[holding.steps, holding.symbol] = holding.units * simulation.closes[holding.rows]
    values /= np.where(record.equity > 0, record.equity, np.inf)[:, None]
    # A symbol that has no bar at some time keeps its last weight.
    weights = pd.DataFrame(values).ffill().fillna(0).to_numpy() * simulation.members[record.rows]

    volatility_used = simulation.market.risk.volatility_of(weights, record.rows) / settings.portfolio_vol
    gross_used = np.abs(weights).sum(axis=1) / settings.max_gross
    used = np.maximum(volatility_used, gross_used)
    return np.divide(1, used, out=np.zeros(len(used)), where=used > 0)


def _holdings(record: Record) -> Iterator[Holding]:
    """Yield the account's position in each of its symbols, bar by bar."""
    multipliers = record.span.multipliers
    holdings = ColumnReader(record.holdings)
    for leg in record.span.leg_spans():
        units = holdings[leg.leg][leg.steps] * multipliers[leg.leg]
        yield Holding(leg.symbol, slice(leg.rows.start, leg.rows.stop), leg.steps, units)


def _units_per_target(record: Record, holding: Holding) -> np.ndarray:
    """Return the number of units that a target position of 1 corresponds to at each close.

    Holdings are divided by this before averaging, so that resizing by `vol_target` is not counted as market timing.
    """
    simulation = record.simulation
    settings = simulation.settings
    if settings.sizing == "units":
        return 1 / simulation.price_factors(holding.symbol, np.arange(holding.rows.start, holding.rows.stop))

    value = record.equity[holding.steps]
    if settings.vol_target:
        value = value * np.minimum(simulation.market.extras["leverage"][holding.rows], settings.leverage_cap)
        if settings.portfolio:
            value /= simulation.market.calendar["listed"][record.rows.start : record.rows.stop][holding.steps]
    if simulation.member_rows is not None:  # Joining or leaving the universe is not the policy's timing.
        value = value * simulation.member_rows[holding.rows]
    close = simulation.closes[holding.rows]
    return np.divide(value, close, out=np.zeros(len(close)), where=close > 0)


def _can_be_held(simulation: Simulation, holding: Holding) -> np.ndarray | bool:
    """Return whether a position may be held at each close, which `flat_overnight` forbids outside the session."""
    if not simulation.settings.flat_overnight:
        return True
    ends_session = simulation.market.extras["events"][holding.rows] & Event.SESSION_END != 0
    return ~(ends_session | simulation.panel.sessions(simulation.settings).outside[holding.rows])


def _gains_per_unit(simulation: Simulation, holding: Holding, is_long: bool) -> np.ndarray:
    """Return each bar's profit from being long one unit of `holding`'s symbol, after funding. The first is 0.

    With `is_long`, any interest forgone on the cash spent to buy the unit is subtracted too.
    """
    market = simulation.market
    rules = market.rules[holding.symbol]
    close = simulation.closes[holding.rows]
    gains = np.zeros(len(close))
    gains[1:] = close[1:] - close[:-1]
    if not int(rules["groups"]) & Group.EXTRAS:
        return gains

    open_ = market.bars["open"][holding.rows]
    extras = market.extras[holding.rows]
    gains -= extras["funding_rate"] * np.abs(open_)
    if is_long and rules.funded:
        gains[1:] -= extras["interest"][1:] * close[:-1]
    if simulation.settings.flat_overnight:
        begins_session = extras["events"] & Event.NEW_SESSION != 0
        gains[begins_session] = (close - open_)[begins_session]
        gains[simulation.panel.sessions(simulation.settings).outside[holding.rows]] = 0
    gains[0] = 0
    return gains
