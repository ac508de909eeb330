"""Compares a policy's backtests, one for each training seed, with baseline strategies on the same bars."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from tradesim.backtesting.baselines import Baseline, benchmark_name, is_available
from tradesim.backtesting.metrics import MAX_LOG_GROWTH, additive_returns, log_growth, sharpe, simple_returns
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import replay, run_baseline, run_jobs
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.evaluation.result import BacktestResult, build_result, measure_rl_added
from tradesim.evaluation.rl_added import with_rl_added
from tradesim.market.periods import Period
from tradesim.validation.capacity import capacity_table
from tradesim.validation.statistics import (
    MIN_BLOCKS,
    Bootstrap,
    interquartile_mean,
    interval,
    mean_over_seeds,
    probability_above_zero,
    resampled_sharpe,
    skew_and_kurtosis,
)
from tradesim.validation.stress import Stress
from tradesim.validation.verdict import assess

MATCHED_RANDOM = "matched-random"  # the baseline that makes the policy's own trades at other times
MIN_RANDOM_DRAWS = 4
SHIFT_RANGE = (0.1, 0.9)  # the share of the bars by which that baseline moves the decisions
ACTIVE_BASELINES = ("inverse-volatility", "momentum", "trend")
LONG_BASELINES = ("inverse-volatility",)  # These never sell short, so a neutral book's limits would leave them flat.
# The metrics that are averaged over seeds. Only a portfolio has the gross and net exposure, and only a
# result with a benchmark has the tracking error and the information ratio.
AVERAGED = (
    *("cagr", "sharpe", "sortino", "volatility", "max_drawdown", "trades", "turnover", "exposure", "max_leverage"),
    *("gross_exposure", "net_exposure", "tracking_error", "information_ratio"),
    *("costs", "fees", "slippage", "financing", "unfilled_orders", "partial_fills"),
)


class ResultSummary(NamedTuple):
    """The equity curves and metrics of a baseline strategy's backtest, without its fills, which can be very large."""

    equity: pd.Series
    excess_equity: np.ndarray
    metrics: dict[str, Any]
    has_fixed_size: bool

    @classmethod
    def of(cls, result: BacktestResult) -> "ResultSummary":
        """Return a backtest's equity curves and performance metrics, without its fills."""
        return cls(result.equity, result.excess_equity, result.metrics, result.has_fixed_size)


Result = TypeVar("Result", BacktestResult, ResultSummary)


def mean_curve(curves: Sequence[np.ndarray]) -> np.ndarray:
    """Return the interquartile mean of equity curves that start alike. It is taken in logs, since returns compound."""
    if len(curves) == 1:
        return curves[0]
    cash = curves[0][0]
    return cash * np.exp(interquartile_mean(log_growth(np.array(curves) / cash)))


def sharpe_and_shape(seeds: Sequence[np.ndarray]) -> tuple[float, float, float] | None:
    """Return the Sharpe ratio (not annualised), skew and kurtosis of returns, as interquartile means over seeds.

    `seeds` holds one series of per-bar returns for each seed. Return None if every seed stayed flat.
    """
    ratios = [sharpe(returns) for returns in seeds]
    shapes = [skew_and_kurtosis(returns) for returns, ratio in zip(seeds, ratios, strict=True) if ratio is not None]
    if not shapes:
        return None
    skew, kurtosis = interquartile_mean(shapes).tolist()
    return float(interquartile_mean([ratio or 0 for ratio in ratios])), skew, kurtosis


def resampled_return(curves: Sequence[np.ndarray], fixed_size: bool, bootstrap: Bootstrap) -> np.ndarray:
    """Return the mean per-bar return in each bootstrap resample, as an interquartile mean over seeds.

    `curves` holds each seed's equity. The returns are log returns or, with `fixed_size` (positions that do not
    compound), profits divided by the starting equity.
    """
    return interquartile_mean([bootstrap.means(additive_returns(curve, fixed_size)) for curve in curves])


def _is_run_of(baseline: str, simulation: Simulation, record: Record) -> bool:
    """Return whether the record is already the backtest of this baseline, under this simulation's settings."""
    is_baseline = isinstance(record.actor, Baseline) and record.actor.name == baseline
    return is_baseline and record.is_replayable and record.simulation.settings == simulation.settings


class SeedGroup(Generic[Result]):
    """A group of backtests that differ only by random seed, summarised by interquartile means across the seeds."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results: Sequence[Result] = results
        self.curves = [result.equity.to_numpy() for result in results]
        self.excess = [result.excess_equity for result in results]
        self.fixed_size = results[0].has_fixed_size

    @cached_property
    def equity(self) -> pd.Series:
        """The seeds' mean equity at each close."""
        first = self.results[0].equity
        return first if len(self.curves) == 1 else pd.Series(mean_curve(self.curves), first.index)

    @property
    def returns(self) -> list[np.ndarray]:
        """Each seed's per-bar returns, net of the risk-free rate."""
        return [simple_returns(curve, self.fixed_size) for curve in self.excess]

    @property
    def is_constant(self) -> bool:
        """Whether every seed's policy kept the same target throughout, as buy-and-hold does."""
        return all(result.metrics["constant"] for result in self.results)

    def metrics(self, bootstrap: Bootstrap) -> dict[str, Any]:
        """Return the seeds' mean metrics, with confidence intervals for the total return and the Sharpe ratio."""
        seeds = [result.metrics for result in self.results]
        metrics: dict[str, Any] = {"total_return": float(self.equity.iloc[-1] / self.equity.iloc[0] - 1)}
        for name in AVERAGED:
            if name in seeds[0]:
                metrics[name] = mean_over_seeds([seed[name] for seed in seeds])
        return metrics | self._uncertainty(bootstrap)

    def _uncertainty(self, bootstrap: Bootstrap) -> dict[str, Any]:
        """Return confidence intervals for the total return and the yearly Sharpe ratio, and P(Sharpe > 0).

        All three come from one bootstrap, and are None for a backtest that never traded or is very short.
        """
        returns = self.returns
        stayed_flat = all(sharpe(seed) is None for seed in returns)
        if stayed_flat or bootstrap.blocks < MIN_BLOCKS:
            return {"return_interval": None, "sharpe_interval": None, "probabilistic_sharpe": None}

        bars = len(self.equity) - 1
        growth = interval(bars * resampled_return(self.curves, self.fixed_size, bootstrap), bootstrap.blocks)
        total_return = growth.clip(min=-1) if self.fixed_size else np.expm1(growth.clip(max=MAX_LOG_GROWTH))
        annualised = resampled_sharpe(returns, bootstrap) * math.sqrt(self.results[0].metrics["periods_per_year"])
        return {
            "return_interval": total_return.tolist(),
            "sharpe_interval": interval(annualised, bootstrap.blocks).tolist(),
            "probabilistic_sharpe": probability_above_zero(annualised, bootstrap.blocks),
        }


class Comparison:
    """Evaluates a policy's backtests, one for each seed: whether they show an edge, and beat the baselines.

    The verdict, the stress tests and the baselines' backtests are each computed when first read.
    """

    def __init__(
        self, results: Sequence[BacktestResult], seen: Sequence[Period] = (), forecast: BacktestResult | None = None
    ) -> None:
        """Take a policy's backtest `results`, one for each seed.

        `seen` lists training periods that the results do not already record. `forecast` is a ready-made backtest of the
        baseline that trades the policy's return forecast alone. A walk-forward passes one, since each fold has its own
        forecast.
        """
        self.records = [result.records for result in results]  # by seed, and then by account
        self.simulation = self.records[0][0].simulation
        self.policy = SeedGroup(results)
        self.seen = seen
        times = results[0].equity.index
        self.period = Period(times[0].value, times[-1].value, self.simulation.panel.zone)
        self._forecast = forecast

    @cached_property
    def baselines(self) -> dict[str, SeedGroup[ResultSummary]]:
        """Backtests of baseline strategies, such as "flat" and "momentum", on the same bars as the policy, by name."""
        # They have the user's costs but not their stops. Holding that is stopped out and re-enters would flatter any
        # policy.
        settings = self.simulation.settings.without_exits()
        without_stops = self.simulation.with_settings(settings)
        unhedged = without_stops.with_settings(settings.unhedged()) if settings.has_limits else without_stops
        jobs: dict[str, Callable[[], ResultSummary | None]] = {}
        for name in ("flat", benchmark_name(settings)):
            jobs[name] = partial(self._run, name, unhedged)
        for name in ACTIVE_BASELINES:
            if is_available(name, settings):
                simulation = unhedged if name in LONG_BASELINES else without_stops
                jobs[name] = partial(self._try_to_run, name, simulation)
        draws_per_seed = 0 if self.policy.is_constant else math.ceil(MIN_RANDOM_DRAWS / len(self.records))
        draws = [partial(self._shifted, records, draw) for draw, records in enumerate(self.records * draws_per_seed)]
        all_jobs: list[Callable[[], ResultSummary | None]] = [*jobs.values(), *draws]
        answers = run_jobs(all_jobs, self.records[0])

        summaries = {name: [answer] for name, answer in zip(jobs, answers, strict=False) if answer is not None}
        if self._forecast_result is not None:
            summaries["forecast"] = [ResultSummary.of(self._forecast_result)]
        if draws:
            summaries[MATCHED_RANDOM] = list(filter(None, answers[len(jobs) :]))
        return {name: SeedGroup(seeds) for name, seeds in summaries.items()}

    @cached_property
    def verdict(self) -> dict[str, Any]:
        """The judgement of the policy over all seeds ("edge", "no-edge" or "inconclusive"), with its evidence.

        If the policy has a forecast, `rl_added` and the last of the reasons say what RL added to that forecast's rule.
        """
        first = self.policy.results[0]
        if len(self.records) == 1 and not self.seen and self._forecast is None:
            return first.assessment
        verdict = assess(self.records, self.seen, first.recorded, first.reference)
        return with_rl_added(verdict, measure_rl_added(self.policy.results, self._forecast_result))

    @cached_property
    def capacity(self) -> pd.DataFrame:
        """The policy's metrics at each amount of starting cash. Without volume, this raises `InputError`."""
        return capacity_table(self.records)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The verdict, the policy's and the baselines' metrics, and the stress tests, in a form that JSON can hold."""
        first_seed = self.policy.results[0].metrics
        _ = self._forecast_result  # Two of the jobs read this, and would otherwise both compute it.
        # The verdict may call the user's function, so it is the first job, which stays on the user's thread.
        jobs: list[Callable[[], Any]] = [lambda: self.verdict, lambda: self.baselines, Stress(self.records).summary]
        verdict, baselines, stress = run_jobs(jobs, self.records[0])

        bootstrap = Bootstrap(first_seed["bars"] - 1)
        return verdict | {
            **{name: first_seed[name] for name in ("start", "end", "bars")},
            "metrics": self.policy.metrics(bootstrap),
            "baselines": {name: group.metrics(bootstrap) for name, group in baselines.items()},
            "stress": stress,
        }

    def _run(self, name: str, simulation: Simulation) -> ResultSummary:
        """Backtest the named baseline on the policy's bars, and return its equity curves and metrics."""
        records = self.records[0]
        if not all(_is_run_of(name, simulation, record) for record in records):
            records = [run_baseline(record.span.under(simulation), name) for record in records]
        return ResultSummary.of(build_result(records))

    def _try_to_run(self, name: str, simulation: Simulation) -> ResultSummary | None:
        """Do as `_run` does, or return None if the equity overflows, which must not cost the policy its result."""
        try:
            return self._run(name, simulation)
        except InputError:
            return None

    @property
    def _forecast_result(self) -> BacktestResult | None:
        """The backtest of the rule that trades the policy's forecast without RL, or None if it has no forecast."""
        return self._forecast or self.policy.results[0].forecast_result

    def _shifted(self, records: Sequence[Record], draw: int) -> ResultSummary:
        """Return the result of replaying one seed's decisions after a random circular shift in time.

        This baseline keeps the number and length of the policy's trades, but destroys their timing.
        """
        share = np.random.default_rng(draw).uniform(*SHIFT_RANGE)
        shifted = [
            replay(record, np.roll(record.decisions, int(share * len(record.rows)), axis=0), self.simulation)
            for record in records
        ]
        return ResultSummary.of(build_result(shifted))
