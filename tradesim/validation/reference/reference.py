"""The benchmark and the factors that the user gave, and what they say about a backtest's returns."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.metrics import has_yearly_return, periods_per_year, sharpe, simple_returns
from tradesim.backtesting.record import Record
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel, Source
from tradesim.market.ranking import distinct
from tradesim.validation.reference.alignment import Alignment, ReturnSeries, Timeline, align
from tradesim.validation.reference.reading import read_benchmark, read_factors
from tradesim.validation.reference.regression import Fit, Regression, share_explained
from tradesim.validation.settings import ReferenceSettings
from tradesim.validation.statistics import Bootstrap

MARKET = "(market)"  # among loadings, the name of simply holding the traded symbols
MIN_PERIODS = 12
MIN_PERIODS_PER_COEFFICIENT = 3
MIN_COVERAGE = 0.9  # of the bars. A notice is given below it.
MAX_MARKET_EXPLAINED = 0.999  # If the user's series explain more of the market's variance, they stand in for it.


@dataclass(frozen=True)
class Reference:
    """The returns of the benchmark and the factors that a result is measured against."""

    benchmark: ReturnSeries | None
    invested: float  # the sum of the benchmark's weights; the rest of it is cash
    factors: Sequence[ReturnSeries]  # one for each file
    risk_free: ReturnSeries | None  # the factors' column RF

    @classmethod
    def read(cls, settings: ReferenceSettings, panel: Panel, bars: Source) -> Self | None:
        """Read what the `benchmark` and `factors` settings name, or return None if neither is set.

        `bars` is the source of the `panel`.
        """
        if settings.benchmark is None and settings.factors is None:
            return None
        benchmark, invested = None, 0.0
        if settings.benchmark is not None:
            benchmark, invested = read_benchmark(settings.benchmark, panel, bars, settings)
        factors, risk_free = ([], None) if settings.factors is None else read_factors(settings.factors, panel, settings)
        return cls(benchmark, invested, factors, risk_free)

    @property
    def regressors(self) -> list[ReturnSeries]:
        """The benchmark, if there is one, followed by the factors."""
        return [*([self.benchmark] if self.benchmark else []), *self.factors]

    @property
    def names(self) -> list[str]:
        """The name of each column of the `regressors`. A benchmark that shares a factor's name is marked."""
        factor_names = [name for series in self.factors for name in series.names]
        if self.benchmark is None:
            return factor_names
        (name,) = self.benchmark.names
        return [f"{name} (benchmark)" if name in factor_names else name, *factor_names]

    @property
    def in_brief(self) -> str:
        """A few words that name the benchmark and count the factors, such as "SPY and 3 factors"."""
        factor_names = self.factors_alone().names
        factors = [f"{len(factor_names)} factors"] if len(factor_names) > 1 else factor_names
        return " and ".join([*(self.benchmark.names if self.benchmark else []), *factors])

    def hashes(self) -> dict[str, str]:
        """Return the SHA-256 of the benchmark's and of the factors' returns as they were read, for those given."""
        given = {"benchmark_sha256": [self.benchmark], "factors_sha256": [*self.factors, self.risk_free]}
        return {name: _hash_of(list(filter(None, series))) for name, series in given.items() if any(series)}

    def factors_alone(self) -> "Reference":
        """Return this reference without its benchmark."""
        return Reference(None, 0.0, self.factors, self.risk_free)

    def aligned_with(self, bars: Timeline) -> Alignment:
        """Return the periods that the bars share with the regressors and RF. Raise `InputError` if they are too few."""
        alignment = align(bars, [*self.regressors, *([self.risk_free] if self.risk_free else [])])
        coefficients = len(self.names) + 2  # with the intercept and the market
        needed = max(MIN_PERIODS, MIN_PERIODS_PER_COEFFICIENT * coefficients)
        if len(alignment.starts) < needed:
            raise InputError(
                f"The bars to be judged have {len(alignment.starts)} whole {alignment.frequency.name.lower()}s in "
                f"common with {self._sources}, and an alpha needs {needed}. {self._describe_dates(bars)} "
                "Give returns that cover the bars, at a higher frequency if there is one."
            )
        return alignment

    def check(self, panel: Panel, usable: dict[int, range]) -> None:
        """Raise `InputError` if the returns cover too few of the rows in `usable`, and warn if they leave many out.

        Call this before any long work whose result is to be judged on those rows.
        """
        times = distinct(np.concatenate([panel.aligned_times[rows.start : rows.stop] for rows in usable.values()]))
        bars = Timeline(times, panel.bar_ns, panel.zone)
        coverage = self.aligned_with(bars).bars / (len(times) - 1)
        if coverage < MIN_COVERAGE:
            notify(
                f"Only {coverage:.0%} of the bars are covered by {self._sources}, and the alpha is measured on those "
                f"alone. {self._describe_dates(bars)}"
            )

    def tracking(self, records: Sequence[Record]) -> dict[str, Any]:
        """Return a backtest's tracking error, information ratio, active return and beta against the benchmark.

        All but the beta are for a year. `records` has one record for each account.
        """
        assert self.benchmark is not None
        total = CombinedAccounts(records)
        alignment = align(_timeline(records, total), [self.benchmark])
        fixed_size = records[0].has_fixed_size
        returns = alignment.compound(simple_returns(total.equity(records), fixed_size), fixed_size)
        benchmark = alignment.returns[:, 0] + (1 - self.invested) * alignment.compound(_cash_returns(records, total))
        active = returns - benchmark

        per_year = periods_per_year(total.times) * len(active) / alignment.bars
        ratio = sharpe(active)
        variance = benchmark.var(ddof=1)
        return {
            "active_return": float(active.mean() * per_year) if has_yearly_return(len(active), per_year) else None,
            "tracking_error": float(active.std(ddof=1) * math.sqrt(per_year)),
            "information_ratio": None if ratio is None else ratio * math.sqrt(per_year),
            "beta": float(np.cov(returns, benchmark)[0, 1] / variance) if variance else 0.0,
        }

    @property
    def _sources(self) -> str:
        """The names of the benchmark and the factors, for a message."""
        return " and ".join(dict.fromkeys(series.source for series in self.regressors))

    def _describe_dates(self, bars: Timeline) -> str:
        """Return a sentence that gives the dates of the bars and of each series."""
        others = "".join(f", and {series.source} from {series.timeline.span}" for series in self.regressors)
        return f"The bars run from {bars.span}{others}."


class AlphaModel:
    """Regresses backtests of the same bars on a reference's returns, with a bootstrap of their common periods."""

    def __init__(self, reference: Reference, records: Sequence[Record]) -> None:
        """Take the reference, and one backtest's record for each account, which supply the bars and the interest."""
        total = CombinedAccounts(records)
        self.alignment = reference.aligned_with(_timeline(records, total))
        self.bootstrap = Bootstrap(len(self.alignment.starts))
        self._names = reference.names
        self._fixed_size = records[0].has_fixed_size

        # A backtest with a risk-free rate is already measured net of it. Any other has the factors' RF taken off here.
        interest = self.alignment.compound(_cash_returns(records, total))
        self._rf_column = np.zeros(len(interest))
        if reference.risk_free is not None and not records[0].span.earns_interest:
            self._rf_column = self.alignment.returns[:, -1]
        self._regressors = self.alignment.returns[:, : len(self._names)].copy()
        if reference.benchmark is not None:
            self._regressors[:, 0] -= reference.invested * (interest + self._rf_column)

    def fit(self, seeds: Sequence[np.ndarray], market: np.ndarray | None = None) -> tuple[list[str], list[Fit]]:
        """Return the names of the regressors, and a fit for each seed's per-bar returns, with its intercept per bar.

        `market` has the per-bar returns of holding the traded symbols. They join the regressors, unless those repeat
        them, as a benchmark of the one traded symbol does.
        """
        names = self._names
        regressors = self._regressors
        if market is not None and share_explained(self._excess(market), regressors) < MAX_MARKET_EXPLAINED:
            names = [MARKET, *names]
            regressors = np.column_stack([self._excess(market), regressors])
        regression = Regression(regressors, self.bootstrap)
        bars_per_period = self.alignment.bars / len(regressors)
        fits = [regression.fit(self._excess(returns)) for returns in seeds]
        return names, [fit._replace(intercept=fit.intercept / bars_per_period) for fit in fits]

    def regressors_by_bar(self, bars: int) -> list[np.ndarray]:
        """Return each regressor as a return for each of the bars, by spreading each period's return evenly over it."""
        starts, ends = self.alignment.starts, self.alignment.ends
        rates = self._regressors / (ends - starts)[:, None]
        changes = np.zeros((bars + 1, rates.shape[1]))
        changes[starts] += rates
        changes[ends] -= rates
        return list(changes.cumsum(axis=0)[:-1].T)

    def describe_periods(self) -> dict[str, Any]:
        """Return how many periods the regression has, and whether each is a "bar", "day", "week" or "month"."""
        return {"periods": len(self.alignment.starts), "period": self.alignment.frequency.name.lower()}

    def _excess(self, returns: np.ndarray) -> np.ndarray:
        """Return per-bar returns compounded over each period, less any risk-free return that they still hold."""
        return self.alignment.compound(returns, self._fixed_size) - self._rf_column


def _hash_of(all_series: Sequence[ReturnSeries]) -> str:
    """Return the SHA-256 of the times and the returns of these series."""
    digest = hashlib.sha256()
    for series in all_series:
        digest.update(series.timeline.times.tobytes())
        digest.update(series.returns.tobytes())
    return digest.hexdigest()


def _timeline(records: Sequence[Record], total: CombinedAccounts) -> Timeline:
    """Return the timeline of the accounts' combined equity."""
    panel = records[0].simulation.panel
    return Timeline(total.times, panel.bar_ns, panel.zone)


def _cash_returns(records: Sequence[Record], total: CombinedAccounts) -> np.ndarray:
    """Return the interest that cash earns in each bar but the first, which is 0 without a risk-free rate."""
    if not records[0].span.earns_interest:
        return np.zeros(len(total.times) - 1)
    return simple_returns(total.level(1 / record.span.discounted(np.ones(len(record.rows)), 0) for record in records))
