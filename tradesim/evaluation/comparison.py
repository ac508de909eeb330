"""One policy's backtests, a seed each and all on the same bars, beside the baselines."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.accounts import baseline, benchmark
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.metrics import additive_returns, log_growth, sharpe, simple_returns
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.evaluation.result import BacktestResult, build_result
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor
from tradesim.validation.statistics import (
    Bootstrap,
    interquartile_mean,
    interval,
    probabilistic_sharpe,
    sharpe_of_moments,
    skew_and_kurtosis,
)
from tradesim.validation.stress import Stress
from tradesim.validation.verdict import assess

RANDOM = "matched-random"
MIN_RANDOM_DRAWS = 4
AVERAGED = (
    *("cagr", "sharpe", "sortino", "max_drawdown", "trades", "turnover", "exposure", "max_leverage"),
    *("gross_exposure", "net_exposure"),  # of a portfolio
    *("costs", "fees", "slippage", "financing", "unfilled_orders", "partial_fills"),
)


def mean_curve(curves: Sequence[np.ndarray]) -> np.ndarray:
    """Averaged in logs, as returns compound."""
    cash = curves[0][0]
    return curves[0] if len(curves) == 1 else cash * np.exp(interquartile_mean(log_growth(np.array(curves) / cash)))


class SeedGroup:
    """Backtests that differ only by seed. Each figure is the interquartile mean of theirs."""

    def __init__(self, results: Sequence[BacktestResult]) -> None:
        self.results = results
        self.curves = [result.equity.to_numpy() for result in results]
        self.excess = [result._excess for result in results]
        self.fixed = results[0]._replays[0].simulation.settings.sizing == "units"

    @cached_property
    def equity(self) -> pd.Series:
        first = self.results[0].equity
        return first if len(self.curves) == 1 else pd.Series(mean_curve(self.curves), first.index)

    @property
    def constant(self) -> bool:
        return all(result.metrics["constant"] for result in self.results)

    def metrics(self, bootstrap: Bootstrap) -> dict[str, Any]:
        rows, bars = [result.metrics for result in self.results], len(self.equity) - 1
        figures: dict[str, Any] = {"total_return": float(self.equity.iloc[-1] / self.equity.iloc[0] - 1)}
        for name in filter(rows[0].__contains__, AVERAGED):
            # A flat seed has no Sharpe ratio, but leaving it out would flatter the rest.
            values = [row[name] for row in rows]
            figures[name] = None if set(values) == {None} else float(interquartile_mean([v or 0 for v in values]))
        figures |= {"return_interval": None, "sharpe_interval": None, "probabilistic_sharpe": None}

        returns = [simple_returns(curve, self.fixed) for curve in self.excess]
        if (moments := sharpe_and_shape(returns)) and bootstrap.blocks > 2:
            growth = bars * interquartile_mean(
                [bootstrap.means(additive_returns(curve, self.fixed)) for curve in self.curves]
            )
            ratios = [sharpe_of_moments(bootstrap.means(each), bootstrap.means(np.square(each))) for each in returns]
            yearly = interquartile_mean(ratios) * math.sqrt(rows[0]["periods_per_year"])
            ends = interval(growth, bootstrap.blocks)
            figures["return_interval"] = (ends.clip(min=-1) if self.fixed else np.expm1(ends.clip(max=700))).tolist()
            figures["sharpe_interval"] = interval(yearly, bootstrap.blocks).tolist()
            figures["probabilistic_sharpe"] = probabilistic_sharpe(moments[0], bars, *moments[1:])
        return figures


def sharpe_and_shape(seeds: Sequence[np.ndarray]) -> tuple[float, float, float] | None:
    """The Sharpe ratio a bar, skew and kurtosis of the seeds' returns, or None if every seed stayed flat."""
    ratios = [sharpe(returns) for returns in seeds]
    if not (
        shapes := [
            skew_and_kurtosis(returns) for returns, ratio in zip(seeds, ratios, strict=True) if ratio is not None
        ]
    ):
        return None
    skew, kurtosis = interquartile_mean(shapes).tolist()
    return float(interquartile_mean([ratio or 0 for ratio in ratios])), skew, kurtosis


class Comparison:
    def __init__(
        self, results: Sequence[BacktestResult], seen: Sequence[Period] = (), forecast: BacktestResult | None = None
    ) -> None:
        """`seen` has dates that the policy learned from, for replays that only follow its targets. `forecast` is the
        backtest of its forecast's band rule, where several policies took turns."""
        self.policy, self.seen, self._forecast = SeedGroup(results), seen, forecast
        self.replays = [result._replays for result in results]
        self.simulation = self.replays[0][0].simulation
        first, last = (time.value for time in results[0].equity.index[[0, -1]])
        self.period = Period(first, last, self.simulation.panel.zone)

    @cached_property
    def baselines(self) -> dict[str, SeedGroup]:
        # With the user's costs but not their stops: holding that is stopped out and re-enters would flatter any policy.
        unstopped = self.simulation.with_settings(self.simulation.settings.without_exits())

        def played(name: str) -> SeedGroup:
            return self._played(unstopped, baseline(unstopped, name))

        baselines = {name: played(name) for name in ("flat", benchmark(unstopped))}
        for name in (*["inverse-volatility"] * unstopped.settings.portfolio, "momentum", "trend"):
            with suppress(InputError):  # its equity overflowed, which must not cost the policy its result
                baselines[name] = played(name)
        if self._forecast is not None:
            baselines["forecast"] = SeedGroup([self._forecast])
        elif (actor := self.replays[0][0].actor) and (rule := actor.forecast_rule):
            with suppress(InputError):  # under all of the policy's rules, so that the difference is what RL added
                baselines["forecast"] = self._played(self.simulation, rule)
        if not self.policy.constant:
            draws = -(-MIN_RANDOM_DRAWS // len(self.replays))
            baselines[RANDOM] = SeedGroup([self._shifted(seed, draw) for draw, seed in enumerate(self.replays * draws)])
        return baselines

    @cached_property
    def verdict(self) -> dict[str, Any]:
        return assess(self.replays, self.seen)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Everything, as JSON holds it."""
        first = self.policy.results[0].metrics
        bootstrap = Bootstrap(first["bars"] - 1)
        return self.verdict | {
            **{name: first[name] for name in ("start", "end", "bars")},
            "metrics": self.policy.metrics(bootstrap),
            "baselines": {name: group.metrics(bootstrap) for name, group in self.baselines.items()},
            "stress": Stress(self.replays).summary(),
        }

    def _played(self, simulation: Simulation, actor: Actor) -> SeedGroup:
        return SeedGroup([build_result([replay.again(simulation).run(actor) for replay in self.replays[0]])])

    def _shifted(self, replays: Sequence[Episode], draw: int) -> BacktestResult:
        """The policy's own decisions, moved round in time: as many trades, held as long, but blind to the prices."""
        share = np.random.default_rng(draw).uniform(0.1, 0.9)
        moved = {replay: np.roll(replay.tape.decisions, int(share * len(replay.rows)), axis=0) for replay in replays}
        return build_result([old.again(self.simulation).follow(moved[old]) for old in replays])
