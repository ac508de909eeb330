"""Tests whether a checkpoint beats a baseline policy, on a period whose returns are mostly noise.

Each bar's return is split in two. The expected part is what the forecast says that the position will earn, less its
costs, and is known almost exactly. The residual is put down to chance unless it is large. So a policy that waits out
high costs gets full credit at once, and one with a lucky run of trades does not.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tradesim.backtesting import LegRecord, Record, log_returns, simple_returns
from tradesim.market import Period, distinct
from tradesim_agents.forecast.sample import decision_rows, next_returns
from tradesim_agents.learners.problem import Problem

BLOCKS = 64  # of consecutive bars, whose sums are taken as independent
# The standard errors of each part of the gain that are put down to chance.
EXPECTED_STANDARD_ERRORS = 1.5
EXPECTED_STANDARD_ERRORS_ON_FEW_BARS = 2.5
RESIDUAL_GAIN_STANDARD_ERRORS = 3.0  # the luckiest of 20 checkpoints passes this once in 25 runs
RESIDUAL_LOSS_STANDARD_ERRORS = 2.5
# On fewer training bars, a policy can gain by the forecast, and yet lose to the forecast's rule on new bars.
MIN_BARS_TO_TRUST_FORECAST = 5000


class Gain(NamedTuple):
    """A conservative estimate of what a policy earns over the baseline, in basis points per bar, in two parts."""

    expected_bps: float  # from lower costs, and from positions that the forecast expects to earn more
    residual_bps: float  # from returns that the forecast did not expect; 0 unless it is too large for chance
    is_behind: bool = False  # whether the expected part is below 0 by more than chance

    @property
    def total_bps(self) -> float:
        """The sum of both parts."""
        return self.expected_bps + self.residual_bps


class _BlockSums(NamedTuple):
    """A policy's results, summed over its accounts within each block of time. Each field is (BLOCKS,)."""

    forecast: np.ndarray  # what the forecast says that the positions will earn, before costs
    expected: np.ndarray  # log return, less the residual
    residual: np.ndarray  # return that neither the forecast nor the costs explain
    squared_returns: np.ndarray
    bars: np.ndarray


class PairedTest:
    """Estimates how much candidate policies gain over one baseline policy, on the same bars of one period.

    `baseline` holds the backtest records of the policy to beat. Returns are compared in blocks of consecutive bars.
    With `match_risk`, each candidate's returns are scaled to the baseline's volatility, so that only a higher Sharpe
    ratio can win.
    """

    def __init__(self, problem: Problem, period: Period, baseline: Iterable[Record], match_risk: bool = False) -> None:
        times = problem.simulation.panel.times
        self._block_starts = _block_starts(times[(period.start <= times) & (times <= period.end)])
        self._price_forecasts = _price_forecasts(problem)
        self._forecast_error = _relative_error_of_forecast(problem)
        self._expected_errors = (
            EXPECTED_STANDARD_ERRORS_ON_FEW_BARS if has_few_bars(problem) else EXPECTED_STANDARD_ERRORS
        )
        self._match_risk = match_risk
        self._baseline = self._block_sums(baseline)

    def gain(self, records: Iterable[Record]) -> Gain:
        """Return a conservative estimate of a policy's gain over the baseline, given its records for the period."""
        candidate = self._block_sums(records)
        scale = self._risk_scale(candidate)
        forecast = candidate.forecast * scale - self._baseline.forecast
        expected = candidate.expected * scale - self._baseline.expected
        residual = candidate.residual * scale - self._baseline.residual

        # The forecast's own strength is uncertain too, which matters to a policy that pays more to follow it closely.
        expected_error = math.hypot(_standard_error_of_sum(expected), self._forecast_error * forecast.sum())
        expected_gain = expected.sum() - self._expected_errors * expected_error
        is_behind = bool(expected.sum() < -EXPECTED_STANDARD_ERRORS * expected_error)

        residual_error = _standard_error_of_sum(residual)
        least = -RESIDUAL_LOSS_STANDARD_ERRORS * residual_error
        greatest = RESIDUAL_GAIN_STANDARD_ERRORS * residual_error
        residual_gain = residual.sum() - np.clip(residual.sum(), least, greatest)

        to_bps_per_bar = 1e4 / candidate.bars.sum()
        return Gain(float(expected_gain * to_bps_per_bar), float(residual_gain * to_bps_per_bar), is_behind)

    def _risk_scale(self, candidate: _BlockSums) -> float:
        """Return the factor that scales the candidate's returns to the baseline policy's volatility.

        It is 1 if risk matching is off, or if either policy's returns are all zero.
        """
        baseline_squares = self._baseline.squared_returns.sum()
        candidate_squares = candidate.squared_returns.sum()
        if self._match_risk and baseline_squares and candidate_squares:
            return math.sqrt(baseline_squares / candidate_squares)
        return 1.0

    def _block_sums(self, records: Iterable[Record]) -> _BlockSums:
        """Split each bar's return into its forecast part and the residual, and sum both over each block of bars."""
        forecast, expected, residual, squared_returns, bars = np.zeros((len(_BlockSums._fields), BLOCKS))
        for record in records:
            blocks = self._block_starts.searchsorted(record.times[:-1], "right")
            equity = record.excess
            returns = simple_returns(equity)
            forecasts = self._forecast_returns(record)
            known_costs = 0.0 if self._price_forecasts is None else record.cost_shares()
            residuals = returns - forecasts + known_costs
            forecast += np.bincount(blocks, forecasts, BLOCKS)
            expected += np.bincount(blocks, log_returns(equity) - residuals, BLOCKS)
            residual += np.bincount(blocks, residuals, BLOCKS)
            squared_returns += np.bincount(blocks, np.square(returns), BLOCKS)
            bars += np.bincount(blocks, minlength=BLOCKS)
        return _BlockSums(forecast, expected, residual, squared_returns, bars)

    def _forecast_returns(self, record: Record) -> np.ndarray:
        """Return each bar's forecast profit before costs, as a fraction of equity, or 0 if there is no forecast."""
        if self._price_forecasts is None:
            return np.zeros(len(record.equity) - 1)
        profits = record.over_legs(self._forecast_profits)[1:]
        equity_before = record.equity[:-1]
        return np.divide(profits, equity_before, out=np.zeros(len(profits)), where=equity_before > 0)

    def _forecast_profits(self, leg: LegRecord) -> np.ndarray:
        """Return the money that one symbol's position was forecast, at the previous close, to make in each bar."""
        assert self._price_forecasts is not None
        previous_forecasts = np.r_[0, self._price_forecasts[leg.rows.start : leg.rows.stop - 1]]
        return leg.held * leg.rules.multiplier * previous_forecasts


def has_few_bars(problem: Problem) -> bool:
    """Return whether the training period is too short for its forecast to say reliably which policy is better."""
    return sum(map(len, problem.train_ranges)) < MIN_BARS_TO_TRUST_FORECAST


def _price_forecasts(problem: Problem) -> np.ndarray | None:
    """Return the forecast of the next bar's change in price at each row of the panel, or None without a forecast."""
    if problem.fitted is None:
        return None
    if problem.expected_returns is None:  # no position is expected to earn anything, and costs still count
        return np.zeros(len(problem.simulation.panel))
    bars = problem.simulation.raw_bars
    with np.errstate(invalid="ignore"):  # at a price of 0
        volatility_in_price = np.nan_to_num(np.abs(bars["close"]) * bars["vol"])
    return problem.expected_returns * volatility_in_price


def _relative_error_of_forecast(problem: Problem) -> float:
    """Return the standard error of what the forecast earns out of fold, as a fraction of that, and at most 1."""
    if problem.expected_returns is None:
        return 0.0
    rows = decision_rows(problem.forecast_ranges)
    times = problem.simulation.panel.times[rows]
    earned = problem.expected_returns[rows] * next_returns(problem.simulation, rows)
    block_sums = np.bincount(_block_starts(times).searchsorted(times, "right"), earned, BLOCKS)
    error = _standard_error_of_sum(block_sums)
    return error / max(block_sums.sum(), error) if error else 0.0


def _block_starts(times: np.ndarray) -> np.ndarray:
    """Return the time at which each block but the first begins, when these times are cut into equal blocks."""
    distinct_times = distinct(times)
    return distinct_times[np.arange(1, BLOCKS) * len(distinct_times) // BLOCKS]


def _standard_error_of_sum(values: np.ndarray) -> float:
    """Return the standard error of the sum of independent values."""
    return math.sqrt(len(values)) * values.std()
