"""Builds a backtest's history, fills and trades DataFrames, in unadjusted prices and units."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.record import Record
from tradesim.engine.legs import keeps_segment
from tradesim.engine.types import REASONS, Reason
from tradesim.market.periods import stamps

Columns = dict[str, np.ndarray]  # Times are nanoseconds, and words are indices into a list of them.

_SIDES = ("short", "long")
_REASONS = (*REASONS, "open")
_STILL_OPEN = _REASONS.index("open")
_TIME_COLUMNS = ("timestamp", "entry_time", "exit_time")


def history_table(records: Sequence[Record]) -> pd.DataFrame:
    """Return a row for each symbol and bar, with its equity, position, close, reward and decision."""
    return _table(records, (_history(leg, record.rewards) for record in records for leg in record.iter_legs()))


def fills_table(records: Sequence[Record]) -> pd.DataFrame:
    """Return a DataFrame with a row for each executed order, resize and forced exit.

    A futures roll is a single row of zero units, with the costs of both closing the old contract and opening the new.
    """
    return _table(records, (_fills(leg) for record in records for leg in record.iter_legs()))


def trades_table(records: Sequence[Record]) -> pd.DataFrame:
    """Return a DataFrame with a row for each trade (one position, from entry to exit), with its profit and costs."""
    return _table(records, (_trades(leg) for record in records for leg in record.iter_legs()))


def _table(records: Sequence[Record], legs_columns: Iterable[Columns]) -> pd.DataFrame:
    """Concatenate every symbol's columns into one DataFrame, decoding timestamps and category codes.

    Building a DataFrame for each of thousands of symbols would take longer than the backtest itself.
    """
    words = {
        "symbol": records[0].simulation.panel.symbols,
        "side": _SIDES,
        "reason": _REASONS,
        "exit_reason": _REASONS,
    }
    parts = list(legs_columns)
    table: dict[str, Any] = {}
    for name in list(parts[0]):
        values = np.concatenate([part.pop(name) for part in parts])
        if name in words:
            table[name] = pd.array(words[name], "str").take(values)
        elif name in _TIME_COLUMNS:
            table[name] = stamps(values)
        else:
            table[name] = values
    return pd.DataFrame(table, copy=False)


def _history(leg: LegRecord, account_rewards: np.ndarray) -> Columns:
    """Return one symbol's equity, position, close, reward and policy decision at each bar, as arrays by column name.

    The last bar has no decision and so no reward, and both are NaN there.
    """
    factors = leg.price_factors()
    return {
        "timestamp": leg.times,
        "symbol": np.full(len(leg.rows), leg.symbol),
        "equity": leg.equity,
        "position": leg.positions,
        "units": leg.held * factors,
        "close": leg.bars["close"] / factors,
        "reward": np.r_[leg.rewards_from(account_rewards), np.nan],
        "decision": np.r_[leg.decisions, np.nan],
    }


def _fills(leg: LegRecord) -> Columns:
    """Return one symbol's fills as arrays by column name: time, reason, target, units, price, fee and slippage."""
    fills = leg.fills
    shown = np.flatnonzero((fills["units"] != 0) | (fills["reason"] == Reason.ROLL))
    steps = fills["step"][shown]
    factors = leg.price_factors(steps)
    return {
        "timestamp": leg.times[steps],
        "symbol": np.full(len(shown), leg.symbol),
        "reason": fills["reason"][shown],
        "target": fills["target"][shown],
        "units": fills["units"][shown] * factors,
        "price": fills["price"][shown] / factors,
        "fee": fills["fee"][shown],
        "slippage": fills["slippage"][shown],
    }


def _trades(leg: LegRecord) -> Columns:
    """Return one symbol's trades as arrays by column name, with each trade's entry, exit, size, profit and costs.

    A trade is one position from entry to exit. One that is still open is valued at the last close.
    """
    fills = _with_final_mark(leg)
    segment_starts = np.flatnonzero(~keeps_segment(fills["reason"]))
    trades = np.flatnonzero(np.logical_or.reduceat(fills["held"] != 0, segment_starts))
    entry_indices = segment_starts[trades]
    exit_indices = segment_starts[trades + 1]
    entries = fills.take(entry_indices)
    exits = fills.take(exit_indices)
    is_open = exit_indices == len(fills) - 1

    closing_costs = _closing_costs(fills)
    entry_costs = entries["fee"] + entries["slippage"] - closing_costs[entry_indices]
    costs_within_segments = (fills["fee"] + fills["slippage"]) * keeps_segment(fills["reason"])
    resizing_costs = np.add.reduceat(costs_within_segments, segment_starts)[trades]
    costs = entry_costs + closing_costs[exit_indices] + _financing_between(leg, entries, exits) + resizing_costs

    profits = np.maximum(exits["boundary"], leg.EQUITY_FLOOR) - np.maximum(entries["boundary"], leg.EQUITY_FLOOR)
    equity = leg.equity_at_risk(entries)
    entry_factors = leg.price_factors(entries["step"])
    return {
        "symbol": np.full(len(trades), leg.symbol),
        "entry_time": leg.times[entries["step"]],
        "exit_time": np.where(is_open, pd.NaT.value, leg.times[exits["step"]]),
        "side": (entries["target"] > 0).astype(int),
        "target": entries["target"],
        "units": entries["held"] * entry_factors,
        "entry_price": entries["price"] / entry_factors,
        "exit_price": exits["price"] / leg.price_factors(exits["step"]),
        "bars_held": exits["step"].astype(np.int64) - entries["step"] + is_open,
        "pnl": profits,
        "return": np.divide(profits, equity, out=np.zeros(len(profits)), where=equity > 0),
        "costs": costs,
        "exit_reason": np.where(is_open, _STILL_OPEN, exits["reason"]),
        "open": is_open,
    }


def _with_final_mark(leg: LegRecord) -> np.ndarray:
    """Return the symbol's fills plus a cost-free dummy fill that marks the position to market at the last close."""
    mark = np.zeros(1, leg.fills.dtype)
    mark["step"] = len(leg.rows) - 1
    mark["boundary"] = leg.equity[-1]
    mark["price"] = leg.bars["close"][-1]
    return np.concatenate([leg.fills, mark])


def _closing_costs(fills: np.ndarray) -> np.ndarray:
    """Return the part of each fill's fee and slippage that paid for reducing the position held before it."""
    held_before = np.r_[0.0, fills["held"][:-1]]
    size = np.abs(fills["units"])
    reduced = np.clip(-held_before * np.sign(fills["units"]), 0.0, size)
    share = np.divide(reduced, size, out=np.zeros(len(size)), where=size > 0)
    return (fills["fee"] + fills["slippage"]) * share


def _financing_between(leg: LegRecord, entries: np.ndarray, exits: np.ndarray) -> np.ndarray:
    """Return the borrowing and funding costs that each trade paid between its entry and exit fills.

    Costs charged in a bar before its order fills belong to the trade that the order closes.
    """
    paid = leg.financing.ravel().cumsum().reshape(-1, 2)
    before_order, after_order = paid.T
    paid_at_exit = np.where(exits["reason"] == Reason.ORDER, before_order[exits["step"]], after_order[exits["step"]])
    return paid_at_exit - before_order[entries["step"]]
