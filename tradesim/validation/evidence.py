"""The three significance tests that a backtest must pass to count as an edge: net return, alpha and market timing.

They can also be rerun with suspect profits removed, with delayed decisions, or under stricter rules for fills.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tradesim.backtesting.baselines import benchmark_name
from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.metrics import (
    additive_returns,
    has_yearly_return,
    periods_per_year,
    simple_returns,
    yearly_return,
)
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import replay, run_baseline
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.validation.reference.reference import AlphaModel, Reference
from tradesim.validation.statistics import NORMAL, Bootstrap, interquartile_mean, interval, mean_over_seeds, t_statistic
from tradesim.validation.stress import delayed
from tradesim.validation.timing import average_holdings_profit

LEVEL = 0.01  # the one-sided significance level
ROUNDING_BPS = 1e-8  # A mean return this small is only rounding error.
MIN_TIMING_SHARE = 0.05  # of the net return. A fixed mix can earn less than this just by drifting between rebalances.

# A test's result holds the mean `bps` a bar, its 95% `interval_bps`, a `p_value` and its `z_score`.
# `yearly` and `yearly_interval` give the first two for a year, as fractions. They are None for under a day of bars.
Test = dict[str, Any]
Money = Callable[[LegRecord], np.ndarray]  # gives an amount of money for each of one symbol's bars


def is_significant(test: Test) -> bool:
    """Return whether the test's estimate is positive and significant at the 1% level."""
    return test["bps"] > ROUNDING_BPS and test["p_value"] <= LEVEL


class Evidence(NamedTuple):
    """The results of a backtest's three significance tests: of its net return, its alpha and its market timing."""

    net_return: Test
    alpha: Test  # over the market, and any benchmark and factors; it has the `beta` to the market too
    timing: Test  # over the policy's own average holdings

    @property
    def has_timing(self) -> bool:
        """Whether the return beyond holding the policy's average positions is a material share of the net return."""
        return self.timing["bps"] > max(MIN_TIMING_SHARE * self.net_return["bps"], ROUNDING_BPS)

    @property
    def passes(self) -> bool:
        """Whether net return, alpha and timing are all significantly positive, and the timing gain is not tiny."""
        return self.has_timing and all(map(is_significant, self))


def _excess_equity(record: Record) -> np.ndarray:
    return record.excess


class Backtests:
    """A policy's backtests on one market, with the statistical tests of their returns.

    Each seed has a record for each account. Seeds are combined by their interquartile mean, and only time is
    resampled, because a thousand seeds that all bought the same rally are one piece of evidence.
    """

    def __init__(self, seeds: Sequence[Sequence[Record]], reference: Reference | None = None) -> None:
        self.seeds = seeds
        self.reference = reference  # the user's benchmark and factors, which the alpha must also be beyond
        self.records = [record for seed in seeds for record in seed]
        self.simulation = self.records[0].simulation
        self.vouched = self.simulation.settings.vouch or ()  # the checks that the user has switched off
        self.total = CombinedAccounts(seeds[0])
        self.bars = len(self.total.times) - 1
        self.bars_per_year = periods_per_year(self.total.times)
        self._bootstrap = Bootstrap(self.bars)
        self._in_units = self.simulation.settings.sizing == "units"
        self._benchmark = _benchmark_records(seeds[0])
        self._market = self._returns(self._benchmark, _excess_equity)
        self._alpha_model = None if reference is None else AlphaModel(reference, seeds[0])

    @cached_property
    def evidence(self) -> Evidence:
        """The tests of net return, alpha and timing, on the backtests as they ran."""
        return self._test(self.seeds, self._market)

    @cached_property
    def against_benchmark(self) -> dict[str, Any] | None:
        """The name of the user's benchmark, with the tracking error and related figures, or None if there is none."""
        if self.reference is None or self.reference.benchmark is None:
            return None
        seeds = [self.reference.tracking(seed) for seed in self.seeds]
        figures = {name: mean_over_seeds([seed[name] for seed in seeds]) for name in seeds[0]}
        return {"name": self.reference.benchmark.names[0], **figures}

    @cached_property
    def against_factors(self) -> Test | None:
        """The test of the alpha over the user's factors alone, with their loadings, or None if there are none."""
        if self.reference is None or not self.reference.factors:
            return None
        model = AlphaModel(self.reference.factors_alone(), self.seeds[0])
        return self._test_alpha(model, [self._returns(seed, _excess_equity) for seed in self.seeds])

    @cached_property
    def legs(self) -> list[LegRecord]:
        """The record of every symbol's trading, for every seed."""
        return [leg for record in self.records for leg in record.legs]

    @cached_property
    def symbol_rows(self) -> dict[int, slice]:
        """The rows of the table of all symbols' bars that the backtests covered, as a slice for each symbol's index."""
        usable = self.simulation.usable(self.records[0].period) if self.simulation.settings.portfolio else {}
        usable = usable or {record.symbol: record.rows for record in self.seeds[0]}
        return {symbol: slice(rows.start, rows.stop) for symbol, rows in usable.items()}

    def without(self, money: Money, price_errors: np.ndarray | None = None) -> Evidence:
        """Rerun the net return, alpha and timing tests with a suspect profit removed from the policy and benchmark.

        `money(leg)` gives that profit for each bar of one symbol. `price_errors` gives any suspect price change in each
        bar, which is also removed from the timing test's baseline of holding the policy's average positions.
        """
        equity_of = partial(_equity_without, money)
        return self._test(self.seeds, self._returns(self._benchmark, equity_of), equity_of, price_errors)

    def delayed_by(self, bars: int) -> Evidence:
        """Rerun the net return, alpha and timing tests with each decision executed this many bars late."""
        seeds = [[replay(old, delayed(old.decisions, bars)) for old in seed] for seed in self.seeds]
        return self._test(seeds, self._market)

    def replayed_in(self, simulation: Simulation) -> Evidence:
        """Rerun the net return, alpha and timing tests with the same decisions under other prices or fill rules."""
        seeds = [[replay(old, old.decisions, simulation) for old in seed] for seed in self.seeds]
        return self._test(seeds, self._market)

    @cached_property
    def gross_timing_bps(self) -> float:
        """The policy's mean return before costs, beyond holding its average positions, in basis points per bar."""
        return self.evidence.timing["bps"] + max(self.mean_bps(lambda record: record.costs()), 0)

    def share_lost(self, rest: Evidence) -> float:
        """Return the fraction of the policy's market-timing profit, before costs, that disappears under a stricter
        backtest.

        `rest` holds the significance tests of that stricter backtest, such as one with every decision delayed by a bar.
        """
        return (self.evidence.timing["bps"] - rest.timing["bps"]) / self.gross_timing_bps

    def mean_bps(self, money: Callable[[Record], np.ndarray]) -> float:
        """Return the mean size of a cash flow, such as fees, in basis points of equity per bar.

        `money(record)` gives one account's amount in each bar. Training seeds are combined by their interquartile mean.
        """
        means = [self._as_returns(seed, map(money, seed)).mean() for seed in self.seeds]
        return float(1e4 * interquartile_mean(means))

    def controls(self) -> dict[str, list[np.ndarray]]:
        """Return, for each of the three tests, the per-bar returns for which it gives the policy no credit."""
        passive = [self._as_returns(seed, map(average_holdings_profit, seed)) for seed in self.seeds]
        given = [] if self._alpha_model is None else self._alpha_model.regressors_by_bar(self.bars)
        return {"net_return": [], "alpha": [self._market, *given], "timing": [self._market, np.mean(passive, axis=0)]}

    def detectable_sharpe(self, power: float) -> float:
        """Return the per-bar Sharpe ratio that a backtest of this length would detect with probability `power`."""
        return self._bootstrap.detectable_sharpe(LEVEL, power)

    def _test(
        self,
        seeds: Sequence[Sequence[Record]],
        market: np.ndarray,
        equity_of: Callable[[Record], np.ndarray] = _excess_equity,
        price_errors: np.ndarray | None = None,
    ) -> Evidence:
        """Test whether the net return, the alpha and the market-timing gain of these backtests are each above zero.

        `seeds` has the backtest records of each training seed, and `equity_of` gives the equity curve to test for a
        record. `market` has the benchmark's returns. `price_errors` are suspect price changes, to remove from the
        timing test's baseline of holding the policy's average positions.
        """
        resampled = self._bootstrap.means
        market_mean = resampled(market)
        market_variance = resampled(np.square(market)) - np.square(market_mean)

        all_returns = []
        growths = []
        alphas = []
        betas = []
        timings = []
        timing_scores = []
        for seed in seeds:
            equity = self.total.level(map(equity_of, seed))
            returns = simple_returns(equity, self._in_units)
            mean = resampled(returns)
            covariance = resampled(returns * market) - mean * market_mean
            beta = np.divide(covariance, market_variance, out=np.zeros_like(mean), where=market_variance > 1e-24)
            passive = self._as_returns(seed, (average_holdings_profit(record, price_errors) for record in seed))
            all_returns.append(returns)
            growths.append(resampled(additive_returns(equity, self._in_units)))
            alphas.append(mean - beta * market_mean)
            betas.append(beta[0])
            timings.append(mean - resampled(passive))
            timing_scores.append(t_statistic(returns - passive))

        alpha = self._summarise(alphas)
        if self._alpha_model is not None:
            # Both alphas must pass, so that shopping for a benchmark or factors can never gain an edge.
            joint = self._test_alpha(self._alpha_model, all_returns, market)
            weaker = {
                "p_value": max(alpha["p_value"], joint["p_value"]),
                "z_score": min(alpha["z_score"], joint["z_score"]),
            }
            alpha = joint | weaker
        alpha["beta"] = float(interquartile_mean(betas))
        # Doubling down after each loss looks safe to a block bootstrap, so timing must also pass a per-bar t-test.
        timing = self._summarise(timings)
        per_bar_score = float(interquartile_mean(timing_scores))
        timing["p_value"] = max(timing["p_value"], NORMAL.cdf(-per_bar_score))
        timing["z_score"] = min(timing["z_score"], per_bar_score)
        return Evidence(self._summarise(growths), alpha, timing)

    def _test_alpha(self, model: AlphaModel, seeds: list[np.ndarray], market: np.ndarray | None = None) -> Test:
        """Test the intercept of each seed's per-bar returns on the model's regressors, and on any `market` returns.

        The result also has the `loadings` by name, their 95% `loading_intervals`, `r_squared`, and the periods used.
        """
        names, fits = model.fit(seeds, market)
        loadings = dict(zip(names, interquartile_mean([fit.loadings for fit in fits]).T, strict=True))
        blocks = model.bootstrap.blocks
        return self._summarise([fit.intercept for fit in fits], model.bootstrap) | {
            "loadings": {name: float(estimates[0]) for name, estimates in loadings.items()},
            "loading_intervals": {name: interval(estimates, blocks).tolist() for name, estimates in loadings.items()},
            "r_squared": float(interquartile_mean([fit.r_squared for fit in fits])),
            **model.describe_periods(),
        }

    def _returns(self, records: Sequence[Record], equity_of: Callable[[Record], np.ndarray]) -> np.ndarray:
        return simple_returns(self.total.level(map(equity_of, records)), self._in_units)

    def _as_returns(self, seed: Sequence[Record], amounts: Iterable[np.ndarray]) -> np.ndarray:
        """Convert per-bar cash amounts, one array for each account in `seed`, into returns on their combined equity.

        The divisor is the previous bar's equity, or the starting equity if positions are sized in fixed units.
        """
        money = self.total.flow(amount[1:] for amount in amounts)
        equity = self.total.equity(seed)
        if self._in_units:
            return money / equity[0]
        return np.divide(money, equity[:-1], out=np.zeros(len(money)), where=equity[:-1] > 0)

    def _summarise(self, seed_estimates: list[np.ndarray], bootstrap: Bootstrap | None = None) -> Test:
        """Return a test's estimate and confidence interval, for a bar and for a year, and its p-value.

        Each training seed gives an array of its estimate followed by its bootstrap resamples. The seeds are combined by
        their interquartile mean. `bootstrap` is the one that drew the resamples, if it is not that of the bars.
        """
        bootstrap = bootstrap or self._bootstrap
        estimates = interquartile_mean(seed_estimates)
        bps = float(1e4 * estimates[0])
        interval_bps = (1e4 * interval(estimates, bootstrap.blocks)).tolist()
        yearly = partial(yearly_return, bars_per_year=self.bars_per_year, fixed_size=self._in_units)
        is_long_enough = has_yearly_return(len(self.total.times) - 1, self.bars_per_year)
        return {
            "bps": bps,
            "interval_bps": interval_bps,
            "yearly": yearly(bps) if is_long_enough else None,
            "yearly_interval": list(map(yearly, interval_bps)) if is_long_enough else None,
            "p_value": bootstrap.p_value(estimates),
            "z_score": bootstrap.z_score(estimates),
        }


def _equity_without(money: Money, record: Record) -> np.ndarray:
    """Return a backtest's equity curve with a suspect profit removed, divided by the growth of risk-free cash.

    `money` is a function that gives the profit to remove in each bar, for one symbol of the account.
    """
    equity = record.equity
    removed = record.over_legs(money)
    if record.rules.sized_in_units:
        return record.span.discounted(np.maximum(equity - removed.cumsum(), 0), record.ended)
    growth = np.divide(equity[1:] - removed[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0)
    return record.span.discounted(equity[0] * np.r_[1.0, np.maximum(growth, 0).cumprod()], record.ended)


def _benchmark_records(records: Sequence[Record]) -> list[Record]:
    """Backtest the benchmark for alpha on the same bars: buy-and-hold, or a rebalanced equal-weight portfolio.

    The benchmark has none of the user's costs, stops or leverage, which would make it too easy to beat. It keeps the
    volatility target, universe and trading hours, so that their effects are not credited to the policy as alpha.
    """
    simulation = records[0].simulation
    settings = simulation.settings
    kept = ["portfolio", "rebalance", "session", "calendar", "flat_overnight", "risk_free", "universe", "universe_top"]
    if settings.sized_by_risk or settings.portfolio_vol:
        kept += ["vol_target", "portfolio_vol", "max_leverage", "max_gross"]
    plain = {"fee_bps": 0} | {name: getattr(settings, name) for name in kept}
    if records[0].span.earns_interest:
        funded = zip(simulation.panel.symbols, simulation.market.rules["funded"].tolist(), strict=True)
        plain["per_symbol"] = {name: {"futures": not is_funded} for name, is_funded in funded}
    if settings.sizing == "units" and simulation.panel.column("low").min() <= 0:
        plain |= {"sizing": "units", "cash": 4 * float(np.abs(simulation.panel.column("close")).max()) or 1}

    simulation = simulation.with_settings(MarketSettings.parse(plain))
    if settings.portfolio:
        return [run_baseline(records[0].span.under(simulation), benchmark_name(settings))]
    return [replay(record, np.ones(len(record.rows)), simulation) for record in records]
