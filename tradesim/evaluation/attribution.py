"""What a policy has learned: the features that it goes by, where it earns, and which baseline it amounts to."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.accounts import benchmark
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.metrics import sharpe, simple_returns
from tradesim.evaluation.comparison import RANDOM, Comparison, mean_curve
from tradesim.evaluation.result import BacktestResult
from tradesim.market.settings import find_zone
from tradesim.policies.policy import Policy

ALIKE = 0.95  # the correlation of returns at which two policies are one in effect
MAX_DECISIONS, MAX_BARS = 6000, 2000  # that are played again for each feature: in all, and of one account
MAX_ROWS, LEVELS, STRONGEST = 100_000, 10, 3
SHUFFLED = "How much the latest decisions change when one feature is taken from other times, beside when all are."
ASSOCIATED = "The share of the position's variance that each feature explains alone. It may only move with the cause."


def resemblance(comparison: Comparison, name: str) -> list[str]:
    """A sentence on the baseline that the policy is most like, if it is very like one."""
    ours, links = simple_returns(comparison.policy.equity.to_numpy()), {}
    for other, seeds in comparison.baselines.items():
        theirs = simple_returns(seeds.equity.to_numpy())
        if other not in (name, RANDOM) and ours.std() > 0 and theirs.std() > 0:
            links[other] = float(np.corrcoef(ours, theirs)[0, 1])
    held = benchmark(comparison.simulation)
    if name in comparison.baselines or not (alike := [other for other, link in links.items() if link >= ALIKE]):
        return []
    other = held if held in alike else max(alike, key=links.__getitem__)
    called = {held: held, "forecast": "its forecast's band rule"}.get(other, f"the {other} baseline")
    return [f"The policy is in effect {called}: their returns have a correlation of {links[other]:.2f}."]


def by_year(comparison: Comparison) -> pd.DataFrame:
    curves = comparison.policy.equity, comparison.baselines[benchmark(comparison.simulation)].equity
    years = curves[0].index.tz_convert(find_zone(comparison.simulation.panel.zone or "UTC")).year[1:]
    levels = *(curve.to_numpy() for curve in curves), mean_curve(comparison.policy.excess)
    ours, market, excess = (pd.Series(simple_returns(level)).groupby(years.to_numpy()) for level in levels)
    yearly = comparison.policy.results[0].metrics["periods_per_year"] ** 0.5
    table = {
        "total_return": ours.agg(lambda returns: (1 + returns).prod() - 1),
        "benchmark_return": market.agg(lambda returns: (1 + returns).prod() - 1),
        "sharpe": excess.agg(lambda returns: yearly * (sharpe(returns.to_numpy()) or np.nan)),
        "bars": ours.size(),
    }
    return pd.DataFrame(table).rename(index=str).reset_index(names="")


def by_side(result: BacktestResult) -> pd.DataFrame:
    trades = result.trades.assign(won=result.trades["pnl"] > 0)
    sides = trades.groupby(trades["side"].astype(str))
    table = sides.agg(profit=("pnl", "sum"), costs=("costs", "sum"), trades=("pnl", "size"), win_rate=("won", "mean"))
    return table.reset_index(names="")


def features_used(replays: Sequence[Episode]) -> dict[str, Any]:
    """A report's `dependence` and `responses`."""
    simulation, actor = replays[0].simulation, replays[0].actor
    if simulation.layout is None or all(replay.is_constant for replay in replays):
        return {}
    legs, names = [leg for replay in replays for leg in replay.legs], list(simulation.layout.columns)
    rows = np.concatenate([np.arange(leg.rows.start, leg.rows.stop - 1) for leg in legs])
    kept = slice(None, None, 1 + len(rows) // MAX_ROWS)
    positions = pd.Series(np.concatenate([leg.tape.decisions for leg in legs])[kept])
    values = pd.DataFrame(simulation.market.features[rows[kept]].astype(float), columns=names)
    values = (values - values.mean()) / values.std().replace(0, 1)
    levels = np.ceil(LEVELS * values.rank(pct=True))
    dependence = _shuffled(replays, actor) if isinstance(actor, Policy) else None
    if dependence is None:
        explained = {name: positions.groupby(levels[name]).transform("mean").var() for name in names}
        dependence = (pd.Series(explained) / (positions.var() or 1)).rename(ASSOCIATED)
    responses = {
        name: positions.groupby(levels[name]).mean().set_axis(values[name].groupby(levels[name]).mean().round(3))
        for name in dependence[dependence > 0].nlargest(STRONGEST).index
    }
    return {"dependence": dependence, "responses": responses}


def _shuffled(replays: Sequence[Episode], policy: Policy) -> pd.Series | None:
    """None if the policy's latest decisions go by no feature, as may happen in the last fold."""
    simulation, layout = replays[0].simulation, policy.layout
    market, legs = simulation.market, len(simulation.panel.symbols) if layout.portfolio else 1
    replays = replays[:: 1 + len(replays) // 20]
    bars = min(max(MAX_DECISIONS // (legs * len(replays)), 20), MAX_BARS)
    stretches = [type(replay)(simulation, replay.symbol, replay.rows[-bars:]) for replay in replays]
    if layout.portfolio:
        rows = np.unique(market.rows[stretches[0].rows])
    else:
        rows = np.concatenate([np.array(stretch.rows) for stretch in stretches])
    rows = rows[rows >= 0]
    true, forecasts = market.features[rows], market.forecast[rows if layout.forecast else 0]

    def decisions(columns: Any) -> np.ndarray:
        """The market is changed in place, since a copy of it may be far larger than these rows."""
        try:
            market.features[np.ix_(rows, columns)] = np.roll(true[:, columns], int(0.382 * len(rows)), axis=0)
            if layout.forecast:
                market.forecast[rows] = layout.forecast.values(market.features, layout.starts(rows))
            return np.nan_to_num(np.concatenate([each.again().run(policy).tape.decisions for each in stretches]))
        finally:
            market.features[rows], market.forecast[rows if layout.forecast else 0] = true, forecasts

    every, usual = np.arange(len(layout.columns)), decisions(np.zeros(0, int))
    if not (whole := np.abs(decisions(every) - usual).sum()):
        return None
    shares = [min(np.abs(decisions([column]) - usual).sum() / whole, 1) for column in every]
    return pd.Series(shares, layout.columns, name=SHUFFLED)
