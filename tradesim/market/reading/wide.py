"""A table with a column of closes for each symbol, made into one with a row for each symbol and time."""

import re
from itertools import pairwise

import numpy as np
import pandas as pd

from tradesim.market.reading.aliases import is_feature, key, rank
from tradesim.market.reading.numbers import MISSING, examples, looks_like_number, parse_numbers, sample
from tradesim.market.reading.table import Report, Table, check_size, listing
from tradesim.market.reading.times import holds_times, looks_like_clock
from tradesim.market.settings import PRICES, ReadSettings

_FIELDS = re.compile(r"(?i)(^|[^a-z])(bid|ask|mid|volume|change|returns?|spread|signal|value)([^a-z]|$)")
_CLOSE = re.compile(r"(?i)^close[-_. ]+|[-_. ]+close$")  # AAPL_close
BAR_MOVES = 8  # the four prices of one bar lie within this many usual moves of each other


def stack_if_wide(table: Table, settings: ReadSettings, report: Report) -> None:
    if isinstance(settings.columns, tuple) or not set(settings.columns or ()) <= {"timestamp", "date", "time"}:
        return
    if any(rank(name, role) is not None and len(name) > 1 for name in table.names for role in ("close", "adj_close")):
        return
    named = list(enumerate(zip(table.names, table.columns, strict=True)))
    times = [at for at, (name, column) in named if _holds_time(name, column, at)]
    shared = times + [at for at, (name, _) in named if is_feature(name)]
    closes = [at for at, (name, column) in named if name and at not in shared and _holds_numbers(column)]
    names = [table.names[at] for at in closes]
    if all(map(_CLOSE.search, names)):
        names = [_CLOSE.sub("", name) for name in names]
    # Times that repeat are those of a long table, whose symbols are in a column.
    if not times or 2 * pd.concat([table.columns[at] for at in times], axis=1).duplicated().sum() >= len(table):
        return
    if not _are_symbols(names) or not _are_closes([table.columns[at] for at in closes]):
        return
    dates = [table.columns[at] for at in times if not any(map(looks_like_clock, examples(table.columns[at])))]
    if len(dates) > 1 and times[-1] > closes[0] and not all(map(dates[0].equals, dates)):
        raise report.error("its symbols have columns of dates that differ. Give them one, or save a file for each.")
    if twice := sorted({name for name, other in pairwise(sorted(names)) if name == other}):
        raise report.error(f"several columns are named {listing(twice)}. Keep one for each symbol.")

    rows = table.stacked = len(table)
    check_size(table.name, rows * len(closes), 0)
    report.note(f"the columns are read as the closes of {len(names):,} symbols: {listing(names, 8)}.")
    again = np.tile(np.arange(rows), len(closes))
    table.columns = [
        *(table.columns[at].iloc[again].reset_index(drop=True) for at in shared),
        pd.Series(pd.Categorical.from_codes(np.repeat(np.arange(len(names)), rows), names)),
        pd.concat([table.columns[at] for at in closes], ignore_index=True),
    ]
    table.names = [*(table.names[at] for at in shared), "symbol", "close"]


def _holds_time(name: str, column: pd.Series, position: int) -> bool:
    """Past the first column, numbers are times only under such a name: T and DAY are tickers."""
    texts = examples(column)
    if rank(name, "timestamp") is not None and (not position or len(name) > 3):
        return True
    if position and any(map(looks_like_number, texts)):
        return False
    return holds_times(column) or (bool(texts) and all(map(looks_like_clock, texts)))


def _are_symbols(names: list[str]) -> bool:
    """LOW and OPEN are tickers too, so only several such names make it a table of bars that lacks its close."""
    if len(names) < 2 or any((_FIELDS.search(name) and not name.isupper()) or key(name) == "volume" for name in names):
        return False
    if set(map(key, names)) <= set("ohlcv"):
        return False
    fields = {role for role in PRICES for name in names if len(name) > 1 and rank(name, role) is not None}
    return len(fields) < 2 or len(names) > 20


def _are_closes(columns: list[pd.Series]) -> bool:
    """Numbers, few of them below zero as returns would be, and not the prices of one bar under unknown names."""
    texts = [text for column in columns for text in examples(column)]
    if 2 * sum(map(looks_like_number, texts)) <= len(texts):
        return False
    if sum(text.startswith("-") for text in texts) > len(texts) / 10:
        return False
    readings = [np.array([parse_numbers(sample(column), mark)[0] for column in columns[:8]]) for mark in ".,"]
    values = min(readings, key=lambda values: np.isnan(values).sum())
    return not any(_are_one_bar(values[at : at + 4]) for at in range(len(values) - 3))


def _holds_numbers(column: pd.Series) -> bool:
    return column.dtype.kind not in "bM" and (not (texts := examples(column)) or any(map(_is_cell, texts)))


def _is_cell(text: str) -> bool:
    return looks_like_number(text) or text.lower() in MISSING


def _are_one_bar(prices: np.ndarray) -> bool:
    prices = prices[:, ~np.isnan(prices).any(axis=0)]
    if prices.shape[1] < 2:
        return False
    bounded = min((prices == ends).mean(axis=1).max() for ends in (prices.max(axis=0), prices.min(axis=0))) > 0.9
    return bounded and np.median(np.ptp(prices, axis=0)) <= BAR_MOVES * np.abs(np.diff(prices)).mean()
