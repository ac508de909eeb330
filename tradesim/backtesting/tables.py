"""Builds a backtest's history, fills and trades DataFrames, in unadjusted prices and units."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.record import Record
from tradesim.engine.legs import keeps_segment
from tradesim.engine.types import REASONS, Reason
from tradesim.market.periods import stamps

Columns = dict[str, np.ndarray]  # Times are nanoseconds, and words are indices into a list of them.
Rows = np.ndarray | slice

ALL_ROWS = slice(None)
_SIDES = ("short", "long")
_REASONS = (*REASONS, "open")
_STILL_OPEN = _REASONS.index("open")
_TIME_COLUMNS = ("timestamp", "entry_time", "exit_time")


class SymbolTables:
    """One symbol's rows of a backtest's tables, as arrays by column name. They are computed when they are asked for."""

    reason_names = _REASONS

    def __init__(self, leg: LegRecord, record: Record) -> None:
        self._leg = leg
        self._record = record
        self.name = leg.name
        self.times = leg.times

    @property
    def equity(self) -> np.ndarray:
        """The starting cash plus the symbol's profit, at each close."""
        return self._leg.equity

    @property
    def closes(self) -> np.ndarray:
        """The unadjusted close of each bar."""
        return self._leg.closes / self._leg.price_factors()

    @property
    def positions(self) -> np.ndarray:
        """The target that is held at each close or, in a portfolio, the weight."""
        return self._leg.positions

    @property
    def fill_bars(self) -> np.ndarray:
        """The number of the bar in which each row of `fills` was made."""
        return self._leg.fills["step"][self._shown_fills]

    def history(self, rows: Rows = ALL_ROWS) -> Columns:
        """Return the symbol's equity, position, close, reward and policy decision at these bars.

        The last bar has no decision and so no reward, and both are NaN there.
        """
        leg = self._leg
        factors = leg.price_factors(np.arange(len(leg.rows))[rows])
        return {
            "timestamp": self.times[rows],
            "symbol": np.full(len(factors), leg.symbol),
            "equity": leg.equity[rows],
            "position": self.positions[rows],
            "units": leg.held[rows] * factors,
            "close": leg.closes[rows] / factors,
            "reward": np.concatenate([leg.rewards_from(self._record.rewards), [np.nan]])[rows],
            "decision": np.concatenate([leg.decisions, [np.nan]])[rows],
        }

    def fills(self, rows: Rows = ALL_ROWS) -> Columns:
        """Return the time, reason, target, units, price, fee and slippage of these of the symbol's fills."""
        fills = self._leg.fills[self._shown_fills]
        fills = fills[rows] if isinstance(rows, slice) else fills.take(rows)  # Indexing copies records slowly.
        factors = self._leg.price_factors(fills["step"])
        return {
            "timestamp": self.times[fills["step"]],
            "symbol": np.full(len(fills), self._leg.symbol),
            "reason": fills["reason"],
            "target": fills["target"],
            "units": fills["units"] * factors,
            "price": fills["price"] / factors,
            "fee": fills["fee"],
            "slippage": fills["slippage"],
        }

    def trades(self) -> Columns:
        """Return each of the symbol's trades, with its entry, exit, size, profit and costs."""
        return _trades(self._leg)

    @cached_property
    def _shown_fills(self) -> Rows:
        """Selects the fills that the user sees. A futures roll is one of zero units, with both contracts' costs."""
        fills = self._leg.fills
        is_shown = (fills["units"] != 0) | (fills["reason"] == Reason.ROLL.value)
        return ALL_ROWS if is_shown.all() else np.flatnonzero(is_shown)


def symbol_tables(records: Sequence[Record]) -> list[SymbolTables]:
    """Return each symbol's part of a backtest's tables."""
    return [SymbolTables(leg, record) for record in records for leg in record.legs]


def table_parts(
    records: Sequence[Record], columns_of: Callable[[SymbolTables], Columns], rows_per_part: float = math.inf
) -> Iterator[pd.DataFrame]:
    """Yield one of a backtest's tables in parts of whole symbols. By default, there is only one part.

    `columns_of` chooses the table, and is `SymbolTables.history`, `SymbolTables.fills` or `SymbolTables.trades`.
    """
    waiting: list[Columns] = []
    rows = 0
    for symbol in symbol_tables(records):
        if rows >= rows_per_part:
            yield _table(records, waiting)
            waiting = []
            rows = 0
        # Columns are copied out of the symbol's records at once, while those are still in the CPU's cache.
        waiting.append({name: np.ascontiguousarray(values) for name, values in columns_of(symbol).items()})
        rows += len(waiting[-1]["symbol"])
    yield _table(records, waiting)


def _table(records: Sequence[Record], parts: list[Columns]) -> pd.DataFrame:
    """Concatenate every symbol's columns into one DataFrame, decoding timestamps and category codes.

    Building a DataFrame for each of thousands of symbols would take longer than the backtest itself.
    """
    words = {
        "symbol": records[0].simulation.panel.symbols,
        "side": _SIDES,
        "reason": _REASONS,
        "exit_reason": _REASONS,
    }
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


def _trades(leg: LegRecord) -> Columns:
    """Return one symbol's trades as arrays by column name, with each trade's entry, exit, size, profit and costs.

    A trade is one position from entry to exit. One that is still open is valued at the last close.
    """
    fills = _with_final_mark(leg)
    is_within_segment = keeps_segment(fills["reason"])
    segment_starts = np.flatnonzero(~is_within_segment)
    trades = np.flatnonzero(np.logical_or.reduceat(fills["held"] != 0, segment_starts))
    entry_indices = segment_starts[trades]
    exit_indices = segment_starts[trades + 1]
    entries = fills.take(entry_indices)
    exits = fills.take(exit_indices)
    is_open = exit_indices == len(fills) - 1

    held_before = np.concatenate([[0.0], fills["held"][:-1]])
    entry_costs = entries["fee"] + entries["slippage"] - _closing_costs(entries, held_before[entry_indices])
    exit_costs = _closing_costs(exits, held_before[exit_indices])
    costs_within_segments = (fills["fee"] + fills["slippage"]) * is_within_segment
    resizing_costs = np.add.reduceat(costs_within_segments, segment_starts)[trades]
    costs = entry_costs + exit_costs + _financing_between(leg, entries, exits) + resizing_costs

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
    mark["price"] = leg.closes[-1]
    as_bytes = np.dtype((np.void, mark.itemsize))  # NumPy joins records field by field, which is slow.
    return np.concatenate([leg.fills.view(as_bytes), mark.view(as_bytes)]).view(mark.dtype)


def _closing_costs(fills: np.ndarray, held_before: np.ndarray) -> np.ndarray:
    """Return the part of each fill's fee and slippage that paid for reducing the position held before it."""
    size = np.abs(fills["units"])
    reduced = np.clip(-held_before * np.sign(fills["units"]), 0.0, size)
    share = np.divide(reduced, size, out=np.zeros(len(size)), where=size > 0)
    return (fills["fee"] + fills["slippage"]) * share


def _financing_between(leg: LegRecord, entries: np.ndarray, exits: np.ndarray) -> np.ndarray:
    """Return the borrowing and funding costs that each trade paid between its entry and exit fills.

    Costs charged in a bar before its order fills belong to the trade that the order closes.
    """
    if not leg.has_financing:
        return np.zeros(len(entries))
    paid = leg.financing.ravel().cumsum().reshape(-1, 2)
    before_order, after_order = paid.T
    paid_at_exit = np.where(exits["reason"] == Reason.ORDER, before_order[exits["step"]], after_order[exits["step"]])
    return paid_at_exit - before_order[entries["step"]]
