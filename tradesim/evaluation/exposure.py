"""Works out, for a report, what a backtest with several symbols held and traded at each bar."""

import numpy as np
import pandas as pd

from tradesim.backtesting.account_metrics import weight_sums
from tradesim.backtesting.blocks import row_blocks
from tradesim.backtesting.record import Record
from tradesim.evaluation.result import BacktestResult, PortfolioResult

MAX_SYMBOLS = 30  # that get a row in the heat map of positions


def exposure_table(result: BacktestResult) -> pd.DataFrame:
    """Return the gross exposure, net exposure and turnover at each bar, as fractions of the equity of all accounts."""
    times = result.equity.index.asi8
    gross, net, traded = np.zeros((3, len(times)))
    for record in result.records:
        steps, latest = _on_time_axis(record, times)
        gross_weight, net_weight, _ = weight_sums(record)
        gross[steps] += (gross_weight * record.equity)[latest]
        net[steps] += (net_weight * record.equity)[latest]
        value_traded = record.totals.turnover[1:] * record.equity[:-1]
        np.add.at(traded, times.searchsorted(record.times[1:]).clip(max=len(times) - 1), value_traded)

    equity = len(result.records) * result.equity.to_numpy()
    equity = np.where(equity > 0, equity, np.inf)  # A ruined account holds nothing.
    columns = {"gross": gross / equity, "net": net / equity, "turnover": traded / np.r_[equity[0], equity[:-1]]}
    return pd.DataFrame(columns, result.equity.index)


def main_positions(result: BacktestResult, ranking: list[str]) -> pd.DataFrame:
    """Return the positions in the symbols that matter most, as a table of times by symbols.

    Those are a portfolio's largest weights, or the best and the worst of separate accounts. `ranking` lists the symbols
    from the best to the worst, and gives the order of the columns. A separate account has NaN where it has no bars.
    """
    if isinstance(result, PortfolioResult):
        return _largest_weights(result, ranking)

    half = MAX_SYMBOLS // 2
    times = result.equity.index.asi8
    positions = {name: np.full(len(times), np.nan) for name in [*ranking[:half], *ranking[-half:]]}
    for record in result.records:
        name = record.simulation.panel.symbols[record.symbol]
        if name in positions:
            steps, latest = _on_time_axis(record, times)
            positions[name][steps] = record.legs[0].positions[latest]
    return pd.DataFrame(positions, result.equity.index)


def _largest_weights(result: PortfolioResult, ranking: list[str]) -> pd.DataFrame:
    """Return the weights of the symbols in which a portfolio held most on average, in the order of `ranking`."""
    (record,) = result.records
    symbols = pd.Index(record.simulation.panel.symbols, name="symbol")
    blocks = list(row_blocks(record.holdings))
    sizes = sum(np.abs(record.weights(steps.start, steps.stop)).sum(axis=0) for steps in blocks)
    largest = set(pd.Series(sizes, symbols).nlargest(MAX_SYMBOLS).index)
    legs = symbols.get_indexer([name for name in ranking if name in largest])
    weights = np.concatenate([record.weights(steps.start, steps.stop)[:, legs] for steps in blocks])
    return pd.DataFrame(weights, result.equity.index, symbols[legs])


def _on_time_axis(record: Record, times: np.ndarray) -> tuple[slice, np.ndarray]:
    """Return the part of `times` that an account's bars cover, and the index of its latest bar at each of those."""
    first, last = times.searchsorted(record.times[[0, -1]])
    steps = slice(first, last + 1)
    return steps, record.times.searchsorted(times[steps], "right") - 1
