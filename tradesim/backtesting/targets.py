"""Matches a column, an array or a Series of targets to its bars. A target on the wrong bar is look-ahead."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.row_times import Placement, Timeline, note_waits, place_rows
from tradesim.engine.settings import EnvSettings
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel, Source
from tradesim.market.reading import read_with_report
from tradesim.market.settings import ReadSettings

_COLUMN = "policy_targets"


def from_column(bars: Source, settings: ReadSettings, name: str) -> tuple[Panel, np.ndarray]:
    panel = Panel.read(bars, settings)
    numeric = list(panel.frame.select_dtypes(["number", "bool"]))
    if name not in numeric:
        raise InputError(f"The bars have no numeric column {name!r}. They have {', '.join(numeric)}.")
    return panel, panel.column(name)


def from_array(bars: Source, settings: EnvSettings, policy: Any) -> tuple[Panel, np.ndarray]:
    try:
        values = np.asarray(policy, np.float64)
    except (TypeError, ValueError):
        values = np.empty(())
    if values.ndim != 1:
        raise InputError(
            "policy must be a run folder, a baseline's name, column:NAME, a function, or a flat array. "
            "With portfolio=True, it may be a table of weights or a dict."
        )
    if not len(values):
        raise InputError("The policy holds no targets. Give one for each bar.")
    labels = policy.index if isinstance(policy, pd.Series) else None
    if isinstance(bars, pd.DataFrame) and len(bars) == len(values) and bars.columns.nlevels == 1:
        if labels is not None and not labels.equals(bars.index) and _same_labels(labels, bars.index):
            values, labels = values[labels.get_indexer(bars.index)], None
        if labels is None or labels.equals(bars.index) or _only_counts(labels):
            # As a column, each target stays with its bar however the rows are then sorted or dropped.
            return from_column(bars.assign(**{_COLUMN: values}), settings, _COLUMN)
    if labels is None or _only_counts(labels):
        return _in_order(bars, settings, values)
    panel = Panel.read(bars, settings)
    return panel, _by_time(panel, settings, values, labels)


def _same_labels(ours: pd.Index, theirs: pd.Index) -> bool:
    return ours.nlevels == theirs.nlevels and ours.is_unique and theirs.is_unique and bool(ours.isin(theirs).all())


def _only_counts(labels: pd.Index) -> bool:
    return labels.equals(pd.RangeIndex(len(labels)))


def _in_order(bars: Source, settings: ReadSettings, values: np.ndarray) -> tuple[Panel, np.ndarray]:
    frame, report = read_with_report(bars, settings)
    for notice in report.notices():
        notify(notice)
    if len(values) != len(frame):
        raise InputError(f"The policy's array has {len(values):,} targets for {len(frame):,} bars. Give one a bar.")
    panel = Panel(frame)
    if report.layout["order"] != ("oldest first" if len(panel.symbols) == 1 else "by symbol, oldest first"):
        notify(
            "The bars' rows were sorted by symbol, then time, as load_bars gives them. The policy's array is taken in "
            "that order, not the file's."
        )
    return panel, values


def _by_time(panel: Panel, settings: EnvSettings, values: np.ndarray, labels: pd.Index) -> np.ndarray:
    levels = sorted(map(labels.get_level_values, range(labels.nlevels)), key=lambda level: not holds_times(level))
    if not holds_times(levels[0]) or len(levels) > 2 or not labels.is_unique:
        raise InputError(
            "The policy's Series cannot be matched to the bars. Index it as the bars' DataFrame is, by time, or by "
            "time and symbol, with no label twice. To take it in row order, pass its .to_numpy()."
        )
    times = pd.DatetimeIndex(levels[0])
    # Without a level of symbols, every symbol gets all the rows.
    symbol_rows = pd.RangeIndex(len(times)).groupby(levels[1].astype(str)) if len(levels) > 1 else None
    targets = np.full(len(panel), np.nan)
    is_noted = False
    for symbol, (name, bars) in enumerate(zip(panel.symbols, panel.slices(), strict=True)):
        rows = slice(None) if symbol_rows is None else symbol_rows.get(name)
        if rows is None:
            continue
        timeline = Timeline.of_symbol(panel, symbol)
        placement = place_rows(times[rows], timeline, settings)
        targets[bars] = _on_bars(values[rows], times[rows], placement, len(timeline.opens), settings.portfolio)
        if placement.waits.any() and not is_noted:
            note_waits(times[rows], placement, timeline)
            is_noted = True
    return targets


def _on_bars(
    values: np.ndarray, times: pd.DatetimeIndex, placement: Placement, bars: int, is_portfolio: bool
) -> np.ndarray:
    """Return a value for each of one symbol's bars, or NaN where the Series gives none."""
    is_used = placement.is_coarse | placement.is_own_bar
    order = np.flatnonzero(is_used)[times[is_used].argsort()]
    targets = pd.Series(values[order]).groupby(placement.bars[order].clip(min=0)).last().reindex(range(bars))
    # A target stands until the next. In a portfolio, NaN already means that.
    if placement.is_coarse and not is_portfolio:
        targets = targets.ffill().fillna(0)
    return targets.to_numpy()


def holds_times(level: pd.Index) -> bool:
    return level.inferred_type in ("datetime64", "datetime", "date")
