"""Scores the trials of a hyperparameter search on the same bars, and measures the selection bias of the best."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tradesim.backtesting.metrics import has_yearly_return, log_returns, periods_per_year, simple_returns, yearly_return
from tradesim.evaluation.comparison import SeedGroup, mean_curve, sharpe_and_shape
from tradesim.evaluation.result import BacktestResult
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.ranking import distinct
from tradesim.validation.statistics import deflated_sharpe, expected_max_sharpe, overfitting_probability

MAX_BLOCKS = 12  # that the bars are cut into, for the probability of backtest overfitting
MIN_BLOCK_BARS = 4


class TrialScore(NamedTuple):
    """How one trial did on the scoring bars, net of costs and of the risk-free rate."""

    return_bps: float  # mean log return a bar
    yearly_return: float | None  # the same, compounded over a year; None for under a day of bars
    sharpe: float | None  # annualised; None if it stayed flat


class SelectionBias(NamedTuple):
    """Multiple-testing statistics that show whether a search's best trial could be explained by luck."""

    luckiest_sharpe: float  # the highest annualised Sharpe ratio to expect of as many unskilled trials
    deflated_sharpe: float | None  # the probability that the winner's true ratio is above that; None if it stayed flat
    overfitting_probability: float | None  # None unless there are two trials, and one of them traded


class _Moments(NamedTuple):
    sharpe: float  # a bar
    skew: float
    kurtosis: float


class TrialScores:
    """The returns of each trial of a search over one scoring period, aligned bar for bar."""

    def __init__(self, panel: Panel, period: Period) -> None:
        is_scored = (panel.times >= period.start) & (panel.times <= period.end)
        self._times = distinct(panel.aligned_times[is_scored])
        self._bars_per_year = periods_per_year(self._times)
        self._annualiser = math.sqrt(self._bars_per_year)
        self._log_returns: dict[int, np.ndarray] = {}  # by trial
        self._moments: dict[int, _Moments | None] = {}

    def __len__(self) -> int:
        return len(self._log_returns)

    def add(self, trial: int, backtests: Sequence[BacktestResult]) -> TrialScore:
        """Store a hyperparameter trial's excess returns, and return their mean in bps per bar and their Sharpe ratio.

        `backtests` has one backtest of the scoring period for each of the trial's random seeds.
        """
        seeds = SeedGroup(backtests)
        # A longer warm-up may bring a symbol in later, so each scoring time takes the latest equity there is.
        rows = np.maximum(seeds.equity.index.asi8.searchsorted(self._times, "right") - 1, 0)
        returns = log_returns(mean_curve(seeds.excess)[rows])
        # The Sharpe ratio is of the seeds' own curves, since their mean is smoother than any policy that could trade.
        measured = sharpe_and_shape([simple_returns(curve[rows], seeds.fixed_size) for curve in seeds.excess])
        moments = _Moments(*measured) if measured else None
        self._log_returns[trial] = returns
        self._moments[trial] = moments
        bps = float(1e4 * returns.mean())
        is_long_enough = has_yearly_return(len(returns), self._bars_per_year)
        yearly = yearly_return(bps, self._bars_per_year) if is_long_enough else None
        return TrialScore(bps, yearly, moments.sharpe * self._annualiser if moments else None)

    def selection_bias(self, winner: int) -> SelectionBias:
        """Return statistics of how much of this trial's score comes from its being the best of all those added."""
        returns = np.array(list(self._log_returns.values()))
        trial_count, bars = returns.shape
        sharpe_ratios = [moments.sharpe if moments else 0.0 for moments in self._moments.values()]
        variance = float(np.var(sharpe_ratios, ddof=1)) if trial_count > 1 else 0.0

        deflated = None
        best = self._moments[winner]
        if best is not None:
            deflated = deflated_sharpe(best.sharpe, bars, best.skew, best.kurtosis, trial_count, variance)
        overfitting = None
        if trial_count > 1 and returns.any():
            block_pairs = bars // (2 * MIN_BLOCK_BARS)  # the number of blocks must be even
            overfitting = overfitting_probability(returns, min(MAX_BLOCKS, 2 * block_pairs))
        return SelectionBias(expected_max_sharpe(trial_count, variance) * self._annualiser, deflated, overfitting)
