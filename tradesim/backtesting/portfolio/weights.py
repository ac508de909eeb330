"""Matches the user's weights to a portfolio's symbols and times. A weight at the wrong time is look-ahead."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.row_times import Timeline, note_waits, place_rows
from tradesim.backtesting.targets import holds_times
from tradesim.engine.portfolio.episodes import MAX_TARGET
from tradesim.errors import InputError, notify, suggest
from tradesim.market.panel import Panel
from tradesim.market.settings import ReadSettings
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan


class Weights(Actor):
    """A table with a row for each slot. Each rebalance takes the latest weights given since the last."""

    def __init__(self, table: np.ndarray, script: str) -> None:
        self.table, self.targets_name = table, script

    def plan(self, now: DecisionContext) -> TargetPlan:
        targets = self.table[now.rows.start : now.rows.stop]
        if now.rows.start and np.isnan(targets[0]).any():  # weights from before the start still stand
            targets = np.r_[pd.DataFrame(self.table[: now.rows.start + 1]).ffill().to_numpy()[-1:], targets[1:]]
        targets = _checked(targets, now)
        _note_idle_cells(targets, now)
        if not now.due.all():
            due, latest = np.flatnonzero(now.due), pd.DataFrame(targets).groupby(now.due.cumsum() - now.due).last()
            targets = np.full(targets.shape, np.nan)
            targets[due] = latest.to_numpy()[: len(due)]
        return TargetPlan(targets)


class WeightsFunction(Actor):
    """The user's function from an observation to weights, asked at every rebalance."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function = function

    def plan(self, now: DecisionContext) -> TargetPlan:
        panel, answer = now.simulation.panel, self.function(now.observe())
        weights = _by_symbol(panel, answer) if is_by_symbol(answer) else np.asarray(answer)
        if weights.shape != (len(panel.symbols),) or weights.dtype.kind not in "biuf":
            raise InputError(
                f"The policy gave {weights.dtype} of shape {weights.shape} for {panel.describe_time(now.rows[0])}. "
                f"It must give a dict, or {len(panel.symbols):,} weights in the order of the observation's rows."
            )
        return now.hold_until_next_rebalance(_checked(weights[None].astype(float), now)[0])


def is_by_symbol(policy: Any) -> bool:
    labelled = isinstance(policy, pd.Series) and policy.index.inferred_type in ("string", "categorical")
    return labelled or isinstance(policy, Mapping)


def is_weights(policy: Any) -> bool:
    return is_by_symbol(policy) or isinstance(policy, pd.DataFrame) or getattr(policy, "ndim", 0) == 2


def table_of(panel: Panel, policy: Any, settings: ReadSettings) -> np.ndarray:
    """(slots, symbols), from a dict of fixed weights or a table of times by symbols."""
    shape = len(panel.calendar.times), len(panel.symbols)
    if is_by_symbol(policy):
        return np.broadcast_to(_by_symbol(panel, policy), shape)
    if not isinstance(policy, pd.DataFrame):
        if policy.shape != shape:
            raise InputError(
                f"The weights have the shape {policy.shape}, and the bars have {shape[0]:,} times and {shape[1]:,} "
                "symbols. Give a DataFrame, with times as its index and symbols as its columns."
            )
        return _numbers(pd.DataFrame(np.asarray(policy), columns=panel.symbols))
    if not holds_times(policy.index) or policy.columns.nlevels > 1 or policy.empty:
        cure = "pandas.to_datetime on its index" if policy.index.inferred_type == "string" else ".pivot"
        raise InputError(f"A table of weights needs times as its index, and a column for each symbol. Try {cure}.")
    columns = _columns(panel, policy.columns)
    slots, values = _latest_in_each_slot(panel, policy, columns, settings)
    if len(columns) < shape[1]:  # a symbol that is left out is not held
        values = np.c_[values, np.where(np.isnan(values).all(axis=1), np.nan, 0)]
    sources = np.full(shape[1], len(columns))
    sources[columns] = np.arange(len(columns))
    table = np.full(shape, np.nan)
    table[slots] = values[:, sources]
    return table


def _by_symbol(panel: Panel, weights: Any) -> np.ndarray:
    row, given = np.zeros(len(panel.symbols)), pd.Series(weights).to_frame().T
    row[_columns(panel, given.columns)] = _numbers(given)[0]
    return row


def _numbers(table: pd.DataFrame) -> np.ndarray:
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        if (bad := pd.to_numeric(column.astype(object), errors="coerce").isna() & column.notna()).any():
            when = f" at {column.index[bad.argmax()]}" * holds_times(column.index)
            raise InputError(f"The weight of {name}{when} is {column[bad].iloc[0]!r:.40}, which is not a number.")
    return table.to_numpy(np.float64, na_value=np.nan)


def _columns(panel: Panel, names: pd.Index) -> np.ndarray:
    names = names.astype(str)
    if names.has_duplicates:
        raise InputError(f"The weights name {names[names.duplicated()][0]!r} twice.")
    if (columns := pd.Index(panel.symbols).get_indexer(names)).min(initial=0) < 0:
        name = names[columns.argmin()]
        raise InputError(f"The weights name {name!r}, which the bars lack.{suggest(name, panel.symbols)}")
    return columns


def _latest_in_each_slot(
    panel: Panel, weights: pd.DataFrame, columns: np.ndarray, settings: ReadSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots at whose closes rows become known, and each symbol's latest weight in those rows."""
    values = _numbers(weights)
    timeline = Timeline.of_portfolio(panel)
    placement = place_rows(weights.index, timeline, settings)
    if len(misplaced := np.flatnonzero(placement.is_misplaced)):
        raise InputError(
            f"The weights' time {weights.index[misplaced[0]]} matches no bar ({len(misplaced):,} of {len(weights):,} "
            f"do not). Stamp each row as the bar at whose close it is decided. The bars run from {panel.span}."
        )
    note_waits(weights.index, placement, timeline)
    if len(np.unique(placement.bars)) == len(weights):
        return placement.bars, values

    # A weekend's rows may follow Friday's, but two rows that name one bar contradict each other.
    table = pd.DataFrame(values)
    is_repeated = placement.is_own_bar | weights.index.duplicated(keep=False)
    twice = table[is_repeated].groupby(placement.bars[is_repeated]).count() > 1
    if twice.any(axis=None):
        row, column = np.argwhere(twice.to_numpy())[0]
        raise InputError(f"There are two weights for {panel.describe_time(twice.index[row], columns[column])}.")
    order = weights.index.argsort()
    latest = table.iloc[order].groupby(placement.bars[order]).last()
    return latest.index.to_numpy(), latest.to_numpy()


def _checked(targets: np.ndarray, now: DecisionContext) -> np.ndarray:
    if (bad := np.abs(targets) > MAX_TARGET).any():
        step, symbol = np.argwhere(bad)[0]
        where = now.simulation.panel.describe_time(now.rows[step], symbol)
        raise InputError(f"The weight of {where} is {targets[step, symbol]:g}. Give a share of equity; 0 is flat.")
    return targets


def _note_idle_cells(targets: np.ndarray, now: DecisionContext) -> None:
    """Those that may not do what was meant."""
    panel, latest = now.simulation.panel, now.simulation.market.rows[now.rows.start : now.rows.stop]
    if (absent := latest < 0).any() and (absent := absent & (np.abs(targets) > 0)).any():
        step, symbol = np.argwhere(absent)[0]
        notify(
            f"{np.count_nonzero(absent):,} weights are for symbols before their first bar or after their last, "
            f"starting with {panel.describe_time(now.rows[step], symbol)}. That share stays in cash."
        )
    if (blank := np.isnan(targets)).any():
        held = np.abs(pd.DataFrame(targets).ffill().to_numpy()) > 0
        blank &= held & ~blank.all(axis=1, keepdims=True) & (np.diff(latest, axis=0, prepend=-1) > 0)
        if blank.any():
            step, symbol = np.argwhere(blank)[0]
            notify(
                f"{np.count_nonzero(blank):,} weights are NaN beside others that are not, starting with "
                f"{panel.describe_time(now.rows[step], symbol)}. NaN keeps what is held: write 0 to sell."
            )
