"""Recognises a wide table, which has a column of closes for each symbol, and stacks it into one row for each bar."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.columns.column import Column, sample_numbers
from tradesim.market.reading.columns.returns import RETURNS_CURE, is_crsp
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.cells import MISSING_TEXTS, true_for_most
from tradesim.market.reading.notation.names import matches_role, normalize_name
from tradesim.market.reading.notation.numbers import looks_like_number
from tradesim.market.reading.notation.times import looks_like_clock
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import is_feature
from tradesim.market.settings import PRICES, RETURNS, ReadSettings

MAX_NEGATIVE_FRACTION = 0.1  # of the values. With more, they are taken for returns
MAX_TICKER_LIKE_CHARS = 3  # a time column's name that is this short, such as T or DAY, may be a ticker
MAX_BAR_COLUMNS = 20  # a table with more columns of numbers is wide, even if some are named like prices
SEARCHED_COLUMNS = 8  # the first columns, among which four prices of one bar are looked for
MIN_BOUNDED_FRACTION = 0.9  # of the rows, in which one such column must be the highest and one the lowest
MAX_RANGE_IN_MOVES = 8  # the four prices of one bar lie within this many mean bar-to-bar moves of each other

_FIELD_WORD = re.compile(r"(?i)(^|[^a-z])(bid|ask|mid|volume|change|returns?|spread|signal|value)([^a-z]|$)")
_CLOSE_AFFIX = re.compile(r"(?i)^close[-_. ]+|[-_. ]+close$")  # as in AAPL_close
_RETURN_AFFIX = re.compile(r"(?i)^ret(urns?)?[-_. ]+|[-_. ]+ret(urns?)?$")


def stack_if_wide(columns: list[Column], name: str, settings: ReadSettings, report: ReadReport) -> list[Column] | None:
    """Reshape a wide table (a column of closes or returns for each symbol) into time, symbol and close columns.

    Return None if the table is not wide. `name` is the file's name, for error messages.
    """
    if _names_show_long_table(columns, settings):
        return None
    times = list(filter(_is_time_column, columns))
    shared = times + [column for column in columns if is_feature(column.name)]
    closes = [column for column in columns if column.name and column not in shared and _may_hold_numbers(column)]
    symbols = _strip_common_affix([column.name for column in closes])
    examples = [text for column in closes for text in column.examples]
    if len(symbols) < 2 or not _has_one_row_per_time(times) or not true_for_most(looks_like_number, examples):
        return None
    if not settings.returns:
        if not _look_like_symbols(symbols) or _include_a_bar(closes):
            return None
        negatives = sum(text.startswith("-") for text in examples)
        if negatives / len(examples) > MAX_NEGATIVE_FRACTION:
            raise report.error(
                f"many values of {format_list(symbols, 4)} are negative, so they look like returns, not prices. "
                f"{RETURNS_CURE} If one column holds prices, name it with --columns close=NAME."
            )
    _refuse_separate_dates(times, closes, report)
    repeated = sorted(symbol for symbol, count in Counter(symbols).items() if count > 1)
    if repeated:
        raise report.error(f"several columns are named {format_list(repeated)}. Keep one for each symbol.")

    check_size(name, len(columns[0].cells) * len(closes))
    content = "returns" if settings.returns else "closes"
    report.note(f"the columns are read as the {content} of {len(symbols):,} symbols: {format_list(symbols, 8)}.")
    return _stack(shared, closes, symbols)


def _stack(shared: list[Column], closes: list[Column], symbols: list[str]) -> list[Column]:
    """Return the `shared` columns repeated for each symbol, a column of symbols, and all the closes in one column."""
    rows = len(closes[0].cells)
    source_rows = np.tile(np.arange(rows), len(closes))
    named_cells = [(column.name, column.cells.iloc[source_rows].reset_index(drop=True)) for column in shared]
    named_cells.append(("symbol", pd.Series(pd.Categorical(symbols, symbols).repeat(rows))))
    named_cells.append(("close", pd.concat([column.cells for column in closes], ignore_index=True)))
    return [Column(position, name, cells) for position, (name, cells) in enumerate(named_cells)]


def _names_show_long_table(columns: list[Column], settings: ReadSettings) -> bool:
    """Return whether the column names or the `columns` setting show one bar per row, not one column per symbol."""
    if isinstance(settings.columns, tuple) or not set(settings.columns or ()) <= {"timestamp", "date", "time"}:
        return True
    # A column named C may be a ticker.
    if any(len(column.name) > 1 and matches_role(column.name, "close", "adj_close") for column in columns):
        return True
    return is_crsp(columns) or any(matches_role(column.name, RETURNS) for column in columns)


def _is_time_column(column: Column) -> bool:
    """Return whether a column of a possibly wide table holds dates or times of day, and not one symbol's prices."""
    is_first = column.position == 0
    if matches_role(column.name, "timestamp") and (is_first or len(column.name) > MAX_TICKER_LIKE_CHARS):
        return True
    texts = column.examples
    if not is_first and any(map(looks_like_number, texts)):
        return False
    return column.holds_times() or (bool(texts) and all(map(looks_like_clock, texts)))


def _may_hold_numbers(column: Column) -> bool:
    """Return whether a column holds some numbers or missing values, and is not of booleans or timestamps."""
    if column.cells.dtype.kind in "bM":
        return False
    texts = column.examples
    return not texts or any(looks_like_number(text) or text.lower() in MISSING_TEXTS for text in texts)


def _strip_common_affix(names: list[str]) -> list[str]:
    """Return the column names without a "close" or a "return" that they all share, so AAPL_close becomes AAPL."""
    for affix in (_CLOSE_AFFIX, _RETURN_AFFIX):
        if all(map(affix.search, names)):
            return [affix.sub("", name) for name in names]
    return names


def _has_one_row_per_time(times: list[Column]) -> bool:
    """Return whether most rows have a time of their own. Times repeat in a table that has its symbols in a column."""
    if not times:
        return False
    is_repeat = pd.concat([column.cells for column in times], axis=1).duplicated()
    return bool(2 * is_repeat.sum() < len(is_repeat))


def _look_like_symbols(names: list[str]) -> bool:
    """Return whether these column names could be ticker symbols, as opposed to field names such as Open, Bid or Volume.

    One price name among them is allowed, because LOW and OPEN are also tickers.
    """
    for name in names:
        if normalize_name(name) == "volume" or (_FIELD_WORD.search(name) and not name.isupper()):
            return False
    if set(map(normalize_name, names)) <= set("ohlcv"):
        return False
    named_prices = {role for role in PRICES for name in names if len(name) > 1 and matches_role(name, role)}
    return len(named_prices) < 2 or len(names) > MAX_BAR_COLUMNS


def _include_a_bar(columns: list[Column]) -> bool:
    """Return whether any four adjacent columns behave like one symbol's open, high, low and close."""
    values = sample_numbers(columns[:SEARCHED_COLUMNS])
    starts = range(len(values) - len(PRICES) + 1)
    return any(_are_bar_prices(values[start : start + len(PRICES)]) for start in starts)


def _are_bar_prices(prices: np.ndarray) -> bool:
    """Return whether the rows of a (4, bars) array look like one symbol's open, high, low and close, in any order.

    They do if they stay close together, one is usually the highest, and one is usually the lowest.
    """
    prices = prices[:, ~np.isnan(prices).any(axis=0)]
    if prices.shape[1] < 2:
        return False
    has_high = (prices == prices.max(axis=0)).mean(axis=1).max() > MIN_BOUNDED_FRACTION
    has_low = (prices == prices.min(axis=0)).mean(axis=1).max() > MIN_BOUNDED_FRACTION
    if not (has_high and has_low):
        return False
    usual_range = np.median(np.ptp(prices, axis=0))
    return bool(usual_range <= MAX_RANGE_IN_MOVES * np.abs(np.diff(prices)).mean())


def _refuse_separate_dates(times: list[Column], closes: list[Column], report: ReadReport) -> None:
    """Raise an InputError if a wide table has columns of dates among its symbols, and those dates differ."""
    dates = [column.cells for column in times if not any(map(looks_like_clock, column.examples))]
    is_interleaved = times[-1].position > closes[0].position
    if is_interleaved and len(dates) > 1 and not all(map(dates[0].equals, dates)):
        raise report.error("its symbols have columns of dates that differ. Give them one, or save a file for each.")
