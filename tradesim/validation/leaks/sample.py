"""A sample of a panel's rows with the returns that came before and after each, for the look-ahead detectors."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.compiler import threads
from tradesim.market.cross_section import cross_sectional_deviations, hedged_prices
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, WEEK_NS, period_numbers, wall_clock
from tradesim.market.ranking import average_ranks
from tradesim.validation.leaks.kernels import pair_sums, standardise_groups

MAX_ROWS = 2**16  # in the sample
SEGMENT_ROWS = 2**13  # The sample is made of unbroken segments of up to this many rows.
BLOCK_ROWS = 2**10  # Each segment is also tested in blocks of this many.
MIN_ROWS = 20  # A statistic needs this many rows.

HORIZONS = (5, 10, 20, 40, 100)  # in bars
NEAR_BARS = 16  # Each of this many next returns is tested alone.
NEAR_HORIZONS = (5, 23)  # the rest of a day, in bars of four hours and of one


class Outcome(NamedTuple):
    """A future return that a column is tested against for look-ahead: its description and its horizon in bars."""

    description: str
    bars: int  # how many bars it spans


NEXT_BAR = Outcome("the next bar's return", 1)


class CalendarPeriod(NamedTuple):
    """One kind of calendar period, such as the week, prepared for a look-ahead test.

    It marks the rows that begin a week, say, and ranks each row's forward return over most of a week.
    """

    name: str
    is_first: np.ndarray  # (rows,) whether the row begins such a period
    later_ranks: pd.Series  # (rows,) the rank of the return over most of one such period from the row


class Sample:
    """Contiguous stretches of bars sampled from the data, with each bar's past and future returns, for leak tests.

    If `hedged`, prices and columns are measured relative to the other symbols. That reveals leaks of symbol-specific
    returns, which a strong market-wide move would hide.
    """

    def __init__(self, panel: Panel, ranges: Iterable[range], hedged: bool = False) -> None:
        self.panel = panel
        self.hedged = hedged
        segments = _choose_segments(ranges)
        self.rows = np.concatenate([np.arange(segment.start, segment.stop) for segment in segments])

        # A leak may be in one symbol, or in one stretch of time, so rows are tested in three groupings.
        self.whole = np.zeros(len(self.rows), int)
        self.segments = np.repeat(np.arange(len(segments)), [len(segment) for segment in segments])
        self._segment_bounds = group_bounds(self.segments)
        row_in_segment = np.concatenate([np.arange(len(segment)) for segment in segments])
        self.blocks = np.cumsum(row_in_segment % BLOCK_ROWS == 0) - 1

        # Symbols move together, so evidence is counted in distinct times and not in rows.
        times, self.time_indices = np.unique(panel.aligned_times[self.rows], return_inverse=True)
        self.time_count = len(times)

        open_, close = hedged_prices(panel) if hedged else (panel.column("open"), panel.column("close"))
        self._close = pd.Series(close[self.rows])
        self._price = self._close.abs().where(self._close != 0)
        self.later_ranks = self._rank_later_returns(pd.Series(open_[self.rows]))
        earlier_returns = {bars: self._earlier_return(bars) for bars in (1, *HORIZONS)}
        self.earlier_ranks = _rank_each(earlier_returns)
        self._autocorrelations: dict[tuple[Outcome, int], np.ndarray] = {}

        self.price_changes = self._close - self.shifted(self._close, 1)
        self.returns = self.price_changes / self.shifted(self._price, 1)
        return_scores = self.z_scores(self.returns)
        trends = [self.z_scores(self.shifted(earlier_returns[bars], 1)) for bars in (1, 5, 20)]
        self.return_residuals = self.residuals(return_scores, trends)  # what earlier returns do not explain
        self.near_returns = near_outcomes(return_scores)

    def forms(self, column: np.ndarray) -> list[pd.Series]:
        """Return the versions of a column to test: itself and, if it looks like a price, its distance from the close.

        A leaked future price correlates with returns only after the current close is subtracted from it.
        """
        close = self.panel.column("close")
        values = pd.Series(column[self.rows])
        forms = [column]
        if values.any() and 0.5 < (values / close[self.rows]).median() < 2:
            with np.errstate(all="ignore"):
                forms.append(np.where(close != 0, (column - close) / np.abs(close), np.nan))
        if self.hedged:
            forms = [cross_sectional_deviations(self.panel, form) for form in forms]
        return [pd.Series(form[self.rows]) for form in forms]

    def shifted(self, values: pd.Series, bars: int) -> pd.Series:
        """Return the values lagged by `bars` (led, if negative), within each contiguous stretch of the sample."""
        shifted = np.roll(values.to_numpy(float), bars)
        for start, stop in pairwise(self._segment_bounds.tolist()):
            segment = shifted[start:stop]
            segment[slice(bars) if bars >= 0 else slice(bars, None)] = np.nan
        return pd.Series(shifted, copy=False)

    def changes(self, values: pd.Series) -> pd.Series:
        """Return each value less the previous row's, or NaN where the value is unchanged apart from rounding error."""
        changes = values - self.shifted(values, 1)
        return changes.where(changes.abs() > 1e-9 * values.abs())

    def z_scores(self, values: pd.Series) -> np.ndarray:
        """Return the values as z-scores within each segment of the sample, with outliers clipped and NaN as 0."""
        scores = np.array(values, float)
        standardise_groups(scores, self._segment_bounds)
        return scores

    def residuals(self, values: Any, regressors: list[Any]) -> np.ndarray:
        """Return the residuals of a linear regression of the values on the regressors, as z-scores."""
        table = np.array([values, *regressors], float)
        known = np.isfinite(table).all(axis=0)
        residuals = np.full(len(known), np.nan)
        if known.sum() >= MIN_ROWS:
            table = table.compress(known, axis=1)
            table /= np.maximum(np.abs(table).max(axis=1, keepdims=True), 1e-300)
            table -= table.mean(axis=1, keepdims=True)
            y = table[0]
            x = table[1:]
            unexplained = y - np.linalg.lstsq(x.T, y, None)[0] @ x
            if unexplained.std() > 1e-9:  # Otherwise only rounding is left.
                residuals[known] = unexplained
        return self.z_scores(pd.Series(residuals, copy=False))

    def later_return_ranks(self, bars: int) -> pd.Series:
        """Return each row's close-to-close return over the next `bars` bars, as a rank among all the sample's rows."""
        return ranks_of(self._later_return(bars))

    def autocorrelations(self, outcome: Outcome, groups: np.ndarray) -> np.ndarray:
        """Return the rank correlation of the forward return `outcome` with the past return over as many bars.

        `groups` has each row's group number, and the result has one correlation for each group.
        """
        key = (outcome, groups[-1])  # Groupings with the same number of groups are the same.
        if key not in self._autocorrelations:
            earlier = self.earlier_ranks[outcome.bars]
            self._autocorrelations[key], _ = correlations(earlier, self.later_ranks[outcome], groups)
        return self._autocorrelations[key]

    def count_times(self, rows: Any) -> int:
        """Return how many distinct times the selected rows of the sample have."""
        return int(np.count_nonzero(np.bincount(self.time_indices[rows])))

    @cached_property
    def calendar_periods(self) -> list[CalendarPeriod]:
        """Those of day, week, month, quarter and year that the sample has enough of to test for look-ahead.

        The test is for a column that gives away a whole period's figure, such as a month's mean, at the period's start.
        """
        days = wall_clock(self.panel.times[self.rows], self.panel.zone) // DAY_NS
        months = period_numbers(days, 30 * DAY_NS)
        numbers_by_name = {
            "day": days,
            "week": period_numbers(days, WEEK_NS),
            "month": months,
            "quarter": months // 3,
            "year": months // 12,
        }
        periods = []
        for name, numbers in numbers_by_name.items():
            is_first = np.r_[False, (np.diff(numbers) != 0) & (np.diff(self.segments) == 0)]
            count = np.count_nonzero(is_first)
            if MIN_ROWS <= count <= len(self.rows) / 4:
                bars = round(2 / 3 * len(self.rows) / count)  # A period's mean says most about this much of it.
                periods.append(CalendarPeriod(name, is_first, self.later_return_ranks(bars)))
        return periods

    def _later_return(self, bars: int) -> pd.Series:
        return (self.shifted(self._close, -bars) - self._close) / self._price

    def _earlier_return(self, bars: int) -> pd.Series:
        return (self._close - self.shifted(self._close, bars)) / self._price

    def _rank_later_returns(self, open_: pd.Series) -> dict[Outcome, pd.Series]:
        """Return the ranks of each row's forward returns at several horizons, keyed by `Outcome`."""
        next_close = self.shifted(self._close, -1)
        next_body = next_close - self.shifted(open_, -1)
        move_after_next = self.shifted(self._close, -2) - next_close
        returns = {
            NEXT_BAR: self._later_return(1),
            Outcome("the next bar's move from open to close", 1): next_body / self._price,
            Outcome("the return of the bar after next", 1): move_after_next / self._price,
        }
        for bars in HORIZONS:
            returns[Outcome(f"the next {bars} bars' return", bars)] = self._later_return(bars)
        return _rank_each(returns)


def ranks_of(values: pd.Series) -> pd.Series:
    """Return each value's rank, as `values.rank()` does, but faster."""
    return pd.Series(average_ranks(values.to_numpy(float)), values.index, copy=False)


def _rank_each(series: dict[Any, pd.Series]) -> dict[Any, pd.Series]:
    """Return the ranks of each of these series, under the same keys, using all the cores."""
    return dict(zip(series, threads.for_each(ranks_of, list(series.values())), strict=True))


def _choose_segments(ranges: Iterable[range]) -> list[range]:
    """Cut the ranges of rows into segments, and keep evenly spaced ones that come to about `MAX_ROWS` rows."""
    segments = [rows[start : start + SEGMENT_ROWS] for rows in ranges for start in range(0, len(rows), SEGMENT_ROWS)]
    stride = math.ceil(sum(map(len, segments)) / MAX_ROWS)
    return segments[::stride]


def near_outcomes(returns: np.ndarray) -> dict[Outcome, np.ndarray]:
    """Return the short-horizon forward returns to test a column against, given each bar's own return.

    For each row they are the single-bar returns 1 to 16 bars ahead, and the sums of the next 5 and the next 23.
    """
    padded = np.r_[returns, np.zeros(max(NEAR_BARS, *NEAR_HORIZONS))]
    ahead = np.lib.stride_tricks.sliding_window_view(padded, len(returns))
    outcomes = {NEXT_BAR: ahead[1]}
    for bars in range(2, NEAR_BARS + 1):
        outcomes[Outcome(f"the return {bars} bars later", 1)] = ahead[bars]
    for bars in NEAR_HORIZONS:
        outcomes[Outcome(f"the next {bars} bars' return", bars)] = ahead[1 : bars + 1].sum(axis=0)
    return outcomes


def correlations(one: pd.Series, other: pd.Series, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlation of two series in each group of rows, and the number of rows where both have a value.

    The groups are runs of rows, numbered from 0. The correlation is 0 where either series is constant.
    """
    counts, sum_x, sum_y, sum_xx, sum_yy, sum_xy = pair_sums(one.to_numpy(), other.to_numpy(), group_bounds(groups))
    covariance = counts * sum_xy - sum_x * sum_y
    variance_x = counts * sum_xx - sum_x**2
    variance_y = counts * sum_yy - sum_y**2
    varies = (variance_x > 1e-12 * sum_x**2) & (variance_y > 1e-12 * sum_y**2) & (counts >= MIN_ROWS)
    deviations = np.sqrt(np.abs(variance_x * variance_y))
    return np.divide(covariance, deviations, out=np.zeros(len(counts)), where=varies), counts.astype(int)


def group_bounds(groups: np.ndarray) -> np.ndarray:
    """Return the row at which each group begins, and then the number of rows. `groups` has each row's group number."""
    return groups.searchsorted(np.arange(groups[-1] + 2))
