"""A table with a column of closes for each symbol, made into one with a row for each symbol and time."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.columns.column import Column, sampled_numbers
from tradesim.market.reading.columns.returns import RETURNS_CURE, is_crsp
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.notation.numbers import MISSING, looks_like_number, mostly
from tradesim.market.reading.notation.times import looks_like_clock
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import is_feature
from tradesim.market.settings import PRICES, RETURNS, ReadSettings

_FIELDS = re.compile(r"(?i)(^|[^a-z])(bid|ask|mid|volume|change|returns?|spread|signal|value)([^a-z]|$)")
_CLOSE = re.compile(r"(?i)^close[-_. ]+|[-_. ]+close$")  # AAPL_close
_RETURN = re.compile(r"(?i)^ret(urns?)?[-_. ]+|[-_. ]+ret(urns?)?$")
BAR_MOVES = 8  # the four prices of one bar lie within this many usual moves of each other


def stack_if_wide(columns: list[Column], name: str, settings: ReadSettings, report: ReadReport) -> list[Column]:
    """The columns of the long table, or none if this one is not wide."""
    if isinstance(settings.columns, tuple) or not set(settings.columns or ()) <= {"timestamp", "date", "time"}:
        return []
    if any(len(column.name) > 1 and fits(column.name, "close", "adj_close") for column in columns):
        return []
    if is_crsp(columns) or any(fits(column.name, RETURNS) for column in columns):
        return []
    times, rows = list(filter(_holds_time, columns)), len(columns[0].cells)
    shared = times + [column for column in columns if is_feature(column.name)]
    closes = [column for column in columns if column.name and column not in shared and _holds_numbers(column)]
    symbols = [column.name for column in closes]
    if all(map(_CLOSE.search, symbols)):
        symbols = [_CLOSE.sub("", symbol) for symbol in symbols]
    elif all(map(_RETURN.search, symbols)):
        symbols = [_RETURN.sub("", symbol) for symbol in symbols]
    # Times that repeat are those of a long table, whose symbols are in a column.
    once = times and 2 * pd.concat([column.cells for column in times], axis=1).duplicated().sum() < rows
    texts = [text for column in closes for text in column.examples]
    if not (once and len(symbols) > 1 and mostly(looks_like_number, texts)):
        return []
    if not settings.returns:
        if not _are_symbols(symbols) or _hold_a_bar(closes):
            return []
        if sum(text.startswith("-") for text in texts) > len(texts) / 10:
            raise report.error(
                f"many values of {format_list(symbols, 4)} are negative, so they look like returns, not prices. "
                f"{RETURNS_CURE} If one column holds prices, name it with --columns close=NAME."
            )
    dates = [column.cells for column in times if not any(map(looks_like_clock, column.examples))]
    if len(dates) > 1 and times[-1].position > closes[0].position and not all(map(dates[0].equals, dates)):
        raise report.error("its symbols have columns of dates that differ. Give them one, or save a file for each.")
    if twice := sorted(symbol for symbol, count in Counter(symbols).items() if count > 1):
        raise report.error(f"several columns are named {format_list(twice)}. Keep one for each symbol.")

    check_size(name, rows * len(closes))
    content = "returns" if settings.returns else "closes"
    report.note(f"the columns are read as the {content} of {len(symbols):,} symbols: {format_list(symbols, 8)}.")
    again = np.tile(np.arange(rows), len(closes))
    return [
        *(Column(at, column.name, column.cells.iloc[again].reset_index(drop=True)) for at, column in enumerate(shared)),
        Column(len(shared), "symbol", pd.Series(pd.Categorical(symbols, symbols).repeat(rows))),
        Column(len(shared) + 1, "close", pd.concat([column.cells for column in closes], ignore_index=True)),
    ]


def _holds_time(column: Column) -> bool:
    """Past the first column, numbers are times only under such a name: T and DAY are tickers."""
    texts = column.examples
    if fits(column.name, "timestamp") and (not column.position or len(column.name) > 3):
        return True
    if column.position and any(map(looks_like_number, texts)):
        return False
    return column.holds_times() or (bool(texts) and all(map(looks_like_clock, texts)))


def _holds_numbers(column: Column) -> bool:
    cells = [looks_like_number(text) or text.lower() in MISSING for text in column.examples]
    return column.cells.dtype.kind not in "bM" and (not cells or any(cells))


def _are_symbols(names: list[str]) -> bool:
    """LOW and OPEN are tickers too, so only several such names make it a table of bars that lacks its close."""
    if any((_FIELDS.search(name) and not name.isupper()) or key(name) == "volume" for name in names):
        return False
    fields = {role for role in PRICES for name in names if len(name) > 1 and fits(name, role)}
    return not set(map(key, names)) <= set("ohlcv") and (len(fields) < 2 or len(names) > 20)


def _hold_a_bar(columns: list[Column]) -> bool:
    """Return whether four of the columns are the prices of one bar, under unknown names."""
    values = sampled_numbers(columns[:8])
    return any(_are_one_bar(values[at : at + 4]) for at in range(len(values) - 3))


def _are_one_bar(prices: np.ndarray) -> bool:
    prices = prices[:, ~np.isnan(prices).any(axis=0)]
    if prices.shape[1] < 2:
        return False
    bounded = min((prices == ends).mean(axis=1).max() for ends in (prices.max(axis=0), prices.min(axis=0))) > 0.9
    return bounded and np.median(np.ptp(prices, axis=0)) <= BAR_MOVES * np.abs(np.diff(prices)).mean()
