"""Explains a policy's results: feature importance, returns by year and side, and the baseline it most resembles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.baselines import benchmark_name
from tradesim.backtesting.metrics import sharpe, simple_returns
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.spans import AccountSpan
from tradesim.evaluation.comparison import MATCHED_RANDOM, Comparison, mean_curve
from tradesim.evaluation.result import BacktestResult
from tradesim.market.settings import find_zone
from tradesim.policies.policy import Policy

SAME_POLICY_CORRELATION = 0.95  # of returns, from which two policies are in effect one

# Each feature's importance is measured by running the policy again over the latest bars of a few accounts.
MAX_SHUFFLED_ACCOUNTS = 20
MAX_SHUFFLED_DECISIONS = 6000  # over all accounts and legs
MIN_SHUFFLED_BARS = 20  # of one account
MAX_SHUFFLED_BARS = 2000
SHUFFLE_SHIFT = 0.382  # the share of the rows by which a feature is rotated; a golden section lines up with no cycle

MAX_RESPONSE_ROWS = 100_000
RESPONSE_QUANTILES = 10
RESPONSES_SHOWN = 3  # for the features that matter most

SHUFFLED = (
    "Each bar shows how much the policy's latest decisions change when that feature is replaced by its values from "
    "other times. 100% is the change when every feature is replaced."
)
ASSOCIATED = (
    "Each bar shows the share of the position's variance that the feature explains alone. "
    "A feature that the policy ignores also scores if it moves with one that the policy uses."
)


def resemblance(comparison: Comparison, name: str) -> list[str]:
    """Return a list of one sentence naming the baseline whose returns closely match the policy's, or an empty list."""
    if name in comparison.baselines:
        return []
    returns = simple_returns(comparison.policy.equity.to_numpy())
    alike = {}
    for baseline, group in comparison.baselines.items():
        baseline_returns = simple_returns(group.equity.to_numpy())
        if baseline != MATCHED_RANDOM and returns.std() > 0 and baseline_returns.std() > 0:
            correlation = float(np.corrcoef(returns, baseline_returns)[0, 1])
            if correlation >= SAME_POLICY_CORRELATION:
                alike[baseline] = correlation
    if not alike:
        return []

    benchmark = benchmark_name(comparison.simulation.settings)
    closest = benchmark if benchmark in alike else max(alike, key=alike.__getitem__)
    words = {benchmark: benchmark, "forecast": "its forecast's band rule"}.get(closest, f"the {closest} baseline")
    return [f"The policy is in effect {words}: their returns have a correlation of {alike[closest]:.2f}."]


def by_year(comparison: Comparison) -> pd.DataFrame:
    """Return a row for each calendar year, with the policy's return and Sharpe ratio and the benchmark's return."""
    simulation = comparison.simulation
    equity = comparison.policy.equity
    benchmark = comparison.baselines[benchmark_name(simulation.settings)].equity
    years = equity.index.tz_convert(find_zone(simulation.panel.zone or "UTC")).year[1:].to_numpy()
    annualising = comparison.policy.results[0].metrics["periods_per_year"] ** 0.5

    def yearly_returns(curve: np.ndarray) -> Any:
        return pd.Series(simple_returns(curve)).groupby(years)

    def compounded(returns: pd.Series) -> float:
        return (1 + returns).prod() - 1

    def annual_sharpe(returns: pd.Series) -> float:
        return annualising * (sharpe(returns.to_numpy()) or np.nan)

    returns = yearly_returns(equity.to_numpy())
    table = {
        "total_return": returns.agg(compounded),
        "benchmark_return": yearly_returns(benchmark.to_numpy()).agg(compounded),
        "sharpe": yearly_returns(mean_curve(comparison.policy.excess)).agg(annual_sharpe),
        "bars": returns.size(),
    }
    return pd.DataFrame(table).rename(index=str).reset_index(names="")


def by_side(result: BacktestResult) -> pd.DataFrame:
    """Return a row for the long trades and one for the short, with their profit, costs, number and win rate.

    With separate accounts, the money is that of the mean account, so the profits add up to the gain in equity.
    """
    trades = result.trades.assign(won=result.trades["pnl"] > 0)
    sides = trades.groupby(trades["side"].astype(str))
    table = sides.agg(profit=("pnl", "sum"), costs=("costs", "sum"), trades=("pnl", "size"), win_rate=("won", "mean"))
    table[["profit", "costs"]] /= len(result.records)
    return table.reset_index(names="")


def features_used(records: Sequence[Record]) -> dict[str, Any]:
    """Return a dict for the report that shows how the policy's decisions depend on its features.

    `dependence` is an importance score for each feature. `responses` gives, for the most important features, the mean
    target position in each decile of the feature. The dict is empty if the policy observed no features, or never
    changed its position.
    """
    simulation = records[0].simulation
    if simulation.layout is None or all(record.is_constant for record in records):
        return {}
    legs = [leg for record in records for leg in record.legs]
    rows = np.concatenate([np.arange(leg.rows.start, leg.rows.stop - 1) for leg in legs])
    sample = slice(None, None, 1 + len(rows) // MAX_RESPONSE_ROWS)
    decisions = pd.Series(np.concatenate([leg.decisions for leg in legs])[sample])
    features = pd.DataFrame(simulation.market.features[rows[sample]].astype(float), columns=simulation.layout.columns)
    features = (features - features.mean()) / features.std().replace(0, 1)
    quantiles = np.ceil(RESPONSE_QUANTILES * features.rank(pct=True))

    actor = records[0].actor
    dependence = _permutation_importance(records, actor) if isinstance(actor, Policy) else None
    if dependence is None:
        explained = {name: decisions.groupby(quantiles[name]).transform("mean").var() for name in features}
        dependence = (pd.Series(explained) / (decisions.var() or 1)).rename(ASSOCIATED)

    responses = {}
    for name in dependence[dependence > 0].nlargest(RESPONSES_SHOWN).index:
        mean_feature = features[name].groupby(quantiles[name]).mean().round(3)
        responses[name] = decisions.groupby(quantiles[name]).mean().set_axis(mean_feature)
    return {"dependence": dependence, "responses": responses}


def _permutation_importance(records: Sequence[Record], policy: Policy) -> pd.Series | None:
    """Return each feature's permutation importance, measured on the policy's most recent bars.

    That is the change in decisions when the feature is shuffled, divided by the change when all features are. Return
    None if shuffling all the features changes nothing.
    """
    shuffler = _FeatureShuffler(_latest_spans(records), policy)
    columns = list(range(len(policy.layout.columns)))
    usual = shuffler.decisions([])

    def change(shuffled_columns: list[int]) -> float:
        return np.abs(shuffler.decisions(shuffled_columns) - usual).sum()

    change_by_all = change(columns)
    if not change_by_all:
        return None
    shares = [min(change([column]) / change_by_all, 1) for column in columns]
    return pd.Series(shares, policy.layout.columns, name=SHUFFLED)


def _latest_spans(records: Sequence[Record]) -> list[AccountSpan]:
    """Return the ranges of bars on which to measure feature importance: the latest of a sample of the backtests.

    They are kept short enough that the policy can be run over them again for every feature.
    """
    simulation = records[0].simulation
    records = records[:: 1 + len(records) // MAX_SHUFFLED_ACCOUNTS]
    legs = sum(record.span.leg_count for record in records)
    bars = min(max(MAX_SHUFFLED_DECISIONS // legs, MIN_SHUFFLED_BARS), MAX_SHUFFLED_BARS)
    return [record.span.under(simulation).part(-bars) for record in records]


class _FeatureShuffler:
    """Reruns a policy over given ranges of bars with chosen features shifted in time, for permutation importance.

    The whole feature matrix can be large, so it is copied once, and only the rows in those ranges are rewritten per
    run.
    """

    def __init__(self, spans: Sequence[AccountSpan], policy: Policy) -> None:
        simulation = spans[0].simulation
        self._spans = spans
        self._policy = policy
        self._rows = np.concatenate([np.array(leg.rows) for span in spans for leg in span.leg_spans()])
        self._true_features = simulation.market.features[self._rows]
        self._features = simulation.market.features.copy()
        self._forecasts = simulation.market.forecast.copy()
        self._simulation = simulation.with_features(self._features, self._forecasts)

    def decisions(self, shuffled_columns: list[int]) -> np.ndarray:
        """Return the policy's decisions with these features rotated in time, and 0 where it made none."""
        features = self._true_features.copy()
        shift = int(SHUFFLE_SHIFT * len(features))
        features[:, shuffled_columns] = np.roll(features[:, shuffled_columns], shift, axis=0)
        self._features[self._rows] = features

        layout = self._policy.layout
        if layout.forecast:
            self._forecasts[self._rows] = layout.forecast.values(self._features, layout.starts(self._rows))
        records = [run_actor(span.under(self._simulation), self._policy) for span in self._spans]
        return np.nan_to_num(np.concatenate([record.decisions for record in records]))
