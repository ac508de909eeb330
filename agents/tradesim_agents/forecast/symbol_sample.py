"""Tries forecasts on a bounded sample of a portfolio's symbols, with the allocation that its policies use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tradesim.engine import Simulation
from tradesim.market import DEFAULT_CORRELATION_KEPT, YEAR_NS, ForecastRule, risk_model
from tradesim.policies import RiskAllocation
from tradesim_agents.forecast.band import RuleSearch
from tradesim_agents.forecast.sample import next_returns, tradable_rows

# A sample of the symbols is enough to tell what a forecast earns and how fast it changes.
MAX_BARS = 400_000
MAX_CELLS = 1_500_000  # of a table of times by symbols, which a changing universe leaves mostly empty
MIN_SYMBOLS = 64

# A portfolio allows for more of the correlations than by default if its gain in Sharpe ratio has this t statistic.
HIGHER_CORRELATIONS_KEPT = (0.8, 0.95)
MIN_CORRELATION_T = 1.65


@dataclass(frozen=True)
class SymbolSample:
    """The training bars of some of a portfolio's symbols. Its methods take and return a value for each of `rows`."""

    simulation: Simulation
    symbols: np.ndarray  # (symbols,) their indices in the panel
    rows: np.ndarray  # (rows,) the bars at which an order could be placed, in the panel's order
    times: np.ndarray  # (times,) the indices of their times in the calendar
    cells: tuple[np.ndarray, np.ndarray]  # each row's index into `times` and into `symbols`
    correlation_kept: float = DEFAULT_CORRELATION_KEPT

    @classmethod
    def of(cls, simulation: Simulation, ranges: list[range]) -> Self:
        """Return the bars in these ranges of evenly spaced symbols, which are all of them unless there are many."""
        panel = simulation.panel
        rows = np.sort(tradable_rows(simulation, ranges))
        counts = np.diff(rows.searchsorted(panel.bounds))
        traded = np.flatnonzero(counts)
        time_count = int(np.count_nonzero(np.bincount(panel.calendar.time_indices[rows])))
        size = min(MAX_BARS * len(traded) // len(rows), MAX_CELLS // time_count)
        size = min(max(size, MIN_SYMBOLS), len(traded))
        symbols = traded[np.arange(size) * len(traded) // size]
        rows = rows[np.isin(np.arange(len(counts)), symbols).repeat(counts)]
        times, time_of_row = np.unique(panel.calendar.time_indices[rows], return_inverse=True)
        return cls(simulation, symbols, rows, times, (time_of_row, np.arange(size).repeat(counts[symbols])))

    @property
    def years(self) -> float:
        """The time that the sample covers."""
        first, last = self.simulation.panel.calendar.times[self.times[[0, -1]]]
        return float(last - first) / YEAR_NS

    @cached_property
    def returns(self) -> np.ndarray:
        """The return of a long position that is ordered at each row, in units of ATR over the close."""
        return next_returns(self.simulation, self.rows)

    def risks(self, forecasts: np.ndarray) -> np.ndarray:
        """Return the best portfolio's risk in each row's symbol, for each of these (forecasts, rows) values."""
        tables = self._tables(forecasts)
        for times, allocation in self._allocations():
            tables[:, times] = allocation.risks(tables[:, times])
        return tables[:, *self.cells]

    def profits(self, risks: np.ndarray) -> np.ndarray:
        """Return what a portfolio with these risks earns at each time, before costs."""
        return np.bincount(self.cells[0], risks * self.returns)

    def share_after_costs(self, risks: np.ndarray, search: RuleSearch) -> float:
        """Return the share of a portfolio's expected profit that is left when it trades through its best band."""
        values, slope = self._standardised(risks, search)
        free = search._replace(order_costs=np.zeros_like(search.order_costs), has_impact=False)
        return search.best_rule(values, slope).share_kept / (free.best_rule(values, slope).share_kept or 1)

    def search(self, forecast: np.ndarray) -> RuleSearch:
        """Return a search for a no-trade band, with the costs of orders of the size that this forecast would place."""
        simulation = self.simulation
        share = simulation.equal_share(np.median(simulation.market.calendar["listed"][self.times]))
        if simulation.settings.portfolio_vol:  # the simulator then scales the policy's weights, and so its orders
            share = min(share, self._share_for_volatility(forecast))
        return RuleSearch.of(simulation, self.rows, float(share))

    def with_best_correlations(self, forecast: np.ndarray, search: RuleSearch) -> Self:
        """Return this sample with the share of the correlations under which this forecast's portfolio does best.

        The more exact a forecast is, the more hedging pays. A higher share must beat this one by more than chance.
        """

        def profits_per_risk(sample: Self) -> np.ndarray:
            [risks] = sample.risks(forecast[None])
            profits = sample.profits(risks)
            costs = (1 - sample.share_after_costs(risks, search)) * profits.mean()
            return (profits - costs) / (profits.std() or 1)

        usual = profits_per_risk(self)
        best = self
        best_gain = 0.0
        for correlation_kept in HIGHER_CORRELATIONS_KEPT:
            candidate = replace(self, correlation_kept=correlation_kept)
            gains = profits_per_risk(candidate) - usual
            if gains.mean() > max(MIN_CORRELATION_T * gains.std() / np.sqrt(len(gains)), best_gain):
                best = candidate
                best_gain = gains.mean()
        return best

    def best_rule(self, forecast: np.ndarray, search: RuleSearch) -> ForecastRule:
        """Return the no-trade band and trading rate through which to trade this forecast's positions."""
        [table] = self._tables(forecast[None])
        for times, allocation in self._allocations():
            table[times] = allocation.centres(table[times]) / np.where(allocation.unit > 0, allocation.unit, 1)
        positions = table[self.cells]
        slope = float(positions @ self.returns / (positions @ positions or 1))
        return search.slowest_good_rule(positions[self.rows.searchsorted(search.rows)], slope)

    def _standardised(self, risks: np.ndarray, search: RuleSearch) -> tuple[np.ndarray, float]:
        """Return the risks at the search's rows, scaled to a mean square of 1, and the return for a value of 1."""
        values = risks / (np.sqrt(np.square(risks).mean()) or 1)
        return values[self.rows.searchsorted(search.rows)], float(values @ self.returns / len(values))

    def _share_for_volatility(self, forecast: np.ndarray) -> float:
        """Return roughly the weight of one equal share at which this forecast's portfolio has `portfolio_vol`."""
        simulation = self.simulation
        [table] = self._tables(forecast[None])
        for times, allocation in self._allocations():
            table[times] = allocation.centres(table[times])
        if simulation.settings.sized_by_risk:
            table[self.cells] *= simulation.market.extras["leverage"][self.rows]
        risk = risk_model(simulation.panel)
        symbols = self.symbols
        sampled = risk._replace(
            volatility=risk.volatility[:, symbols],
            loadings=risk.loadings[:, symbols],
            specific=risk.specific[:, symbols],
        )
        # With the symbols that were not sampled, the volatility grows as the square root of their number.
        members = simulation.members[self.times]
        growth = np.sqrt(members.sum() / members[:, symbols].sum().clip(min=1))
        volatility = growth * np.median(sampled.volatility_of(table, self.times))
        return simulation.settings.portfolio_vol / volatility if volatility else np.inf

    def _tables(self, values: np.ndarray) -> np.ndarray:
        """Return (series, rows) values as (series, times, symbols). A symbol without a bar keeps its last value."""
        tables = np.zeros((len(values), len(self.times), len(self.symbols)))
        tables[:, *self.cells] = values
        latest = np.zeros(tables.shape[1:], int)
        latest[self.cells] = self.cells[0]
        return tables[:, np.maximum.accumulate(latest), np.arange(len(self.symbols))]

    def _allocations(self) -> Iterator[tuple[slice, RiskAllocation]]:
        """Yield each stretch of the times that has the same correlations and symbols, and its allocation."""
        risk = risk_model(self.simulation.panel)
        cells = np.ix_(self.times, self.symbols)
        members = self.simulation.members[cells]
        volatility = risk.volatility[cells].astype(float)
        for times, refresh in risk.stretches(self.times, members):
            listed = members[times.start].astype(float)
            loadings = risk.loadings[refresh, self.symbols].astype(float)
            yield (
                times,
                RiskAllocation(self.simulation.settings, listed, volatility[times], loadings, self.correlation_kept),
            )
