"""Computes a backtest's `metrics` dict, either for one account per symbol or for a single portfolio account."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tradesim.backtesting.blocks import row_blocks
from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.metrics import curve_metrics
from tradesim.backtesting.record import Record
from tradesim.engine.types import Limit, Reason

Metrics = dict[str, Any]

# When separate accounts are combined, the first group of metrics is summed and the second is averaged.
_SUMMED = ("unfilled_orders", "partial_fills")
_AVERAGED = ("turnover", "exposure", "costs", "fees", "slippage", "financing", "shortfall")


def separate_accounts_metrics(records: Sequence[Record], combined: CombinedAccounts) -> Metrics:
    """Return the metrics of a backtest in which each symbol trades its own account.

    The top-level figures describe the accounts' equal-weight average. Each account's own metrics are under `symbols`.
    """
    simulation = records[0].simulation
    symbols = {simulation.panel.symbols[record.symbol]: _symbol_metrics(record) for record in records}
    accounts = list(symbols.values())
    if len(accounts) == 1:
        return accounts[0] | {"symbols": symbols}

    equity = combined.equity(records)
    excess = combined.level(record.excess for record in records) if records[0].span.earns_interest else None
    return {
        **curve_metrics(equity, combined.times, records[0].has_fixed_size, simulation.panel.zone, excess),
        **{name: sum(account[name] for account in accounts) for name in _SUMMED},
        **_trade_metrics(*np.concatenate([_trade_counts(record) for record in records]).sum(axis=0)),
        **{name: float(np.mean([account[name] for account in accounts])) for name in _AVERAGED},
        "max_leverage": max(account["max_leverage"] for account in accounts),
        "ruined": any(account["ruined"] for account in accounts),
        "constant": all(account["constant"] for account in accounts),
        "symbols": symbols,
    }


def portfolio_metrics(record: Record) -> Metrics:
    """Return a portfolio's metrics, with each symbol's profit, costs and mean weight under `symbols`."""
    gross, net, total_weights = weight_sums(record)
    was_flat = np.r_[True, gross[:-1] == 0]
    is_exposed = (gross > 0) | (was_flat & (record.totals.turnover > 0))  # The second is in and out within one bar.

    legs = record.totals.legs
    last = record.ended or len(record.rows) - 1
    by_symbol = {
        "profit": record.weights(last, last + 1)[0] * record.equity[last] - legs["spent"] - legs["financing"],
        **_trading_costs(record),
        "mean_weight": total_weights / (len(gross) - 1),
        "exposure": np.count_nonzero(record.holdings[1:], axis=0) / (len(gross) - 1),
    }
    figures = {metric: values.tolist() for metric, values in by_symbol.items()}
    counts = _trade_counts(record).tolist()
    symbols = {
        name: {metric: values[leg] for metric, values in figures.items()} | _trade_metrics(*counts[leg])
        for leg, name in enumerate(record.simulation.panel.symbols)
    }
    return _account_metrics(record, is_exposed, gross) | {
        "gross_exposure": float(gross[1:].mean()),
        "net_exposure": float(net[1:].mean()),
        "limits": _limit_counts(record),
        "symbols": symbols,
    }


def weight_sums(record: Record) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gross weight and the net weight at each close, and each symbol's sum of weights after the first."""
    gross, net = np.empty((2, len(record.rows)))
    by_symbol = np.zeros(record.span.leg_count)
    for steps in row_blocks(record.holdings):
        weights = record.weights(steps.start, steps.stop)
        gross[steps] = np.abs(weights).sum(axis=1)
        net[steps] = weights.sum(axis=1)
        after_first = weights if steps.start else weights[1:]
        by_symbol = np.vstack([by_symbol, after_first]).sum(axis=0)  # Adding row by row rounds alike for any block.
    return gross, net, by_symbol


def _limit_counts(record: Record) -> dict[str, int]:
    """Return how many of a portfolio's decisions each limit acted on."""
    return {limit.name.lower(): record.times_limited(limit) for limit in Limit}


def _symbol_metrics(record: Record) -> Metrics:
    """Return a single-symbol account's performance figures by name, such as its return, costs and time in the market.

    A bar counts as in the market if a position is held at its close, or was forcibly closed during it, as by a stop.
    """
    fills = record.fills
    is_exposed = record.holdings[:, 0] != 0
    forced_exits = np.flatnonzero(fills["reason"] > Reason.RESIZE)
    forced_exits = forced_exits[fills["units"][forced_exits] != 0]
    is_exposed[fills["step"][forced_exits]] = True  # The position was held for part of that bar.
    return _account_metrics(record, is_exposed, np.abs(record.weights()))


def _account_metrics(record: Record, is_exposed: np.ndarray, leverage: np.ndarray) -> Metrics:
    """Return the metrics common to single-symbol and portfolio accounts, given each bar's exposure and leverage."""
    return {
        **curve_metrics(record.equity, record.times, record.has_fixed_size, record.span.zone, record.excess),
        "unfilled_orders": record.unfilled_orders,
        "partial_fills": record.partial_fills,
        **_trade_metrics(*_trade_counts(record).sum(axis=0)),
        **{name: float(values.sum()) for name, values in _trading_costs(record).items()},
        "exposure": float(is_exposed[1:].mean()),
        "shortfall": record.shortfall,
        "max_leverage": float(leverage.max()),
        "ruined": bool(record.equity[-1] == 0),
        "constant": record.is_constant,
    }


def _trading_costs(record: Record) -> dict[str, np.ndarray]:
    """Return each symbol's turnover, fees, slippage, financing and total costs, as arrays keyed by metric name."""
    legs = record.totals.legs
    return {
        "turnover": legs["turnover"],
        "costs": legs["fees"] + legs["slippage"] + legs["financing"],
        "fees": legs["fees"],
        "slippage": legs["slippage"],
        "financing": legs["financing"],
    }


def _trade_counts(record: Record) -> np.ndarray:
    """Return how many trades the account opened, closed and won in each symbol, as a (symbols, 3) array."""
    legs = record.totals.legs
    return np.column_stack([legs["trades"], legs["closed_trades"], legs["winning_trades"]])


def _trade_metrics(trades: int, closed: int, won: int) -> Metrics:
    """Return the number of trades, and the share of the closed ones that made money."""
    return {"trades": int(trades), "win_rate": float(won / closed) if closed else None}
