"""Guesses the names of the columns in a file that has no header, from the values that they hold."""

import re

import numpy as np

from tradesim.market.reading.columns.column import Column, fraction_outside_range
from tradesim.market.reading.notation.cells import sample_rows, true_for_most
from tradesim.market.reading.notation.decimal_mark import find_decimal_mark
from tradesim.market.reading.notation.numbers import looks_like_number, parse_numbers
from tradesim.market.reading.notation.times import is_date, looks_like_clock
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import PRICES, ReadSettings

PRICE_ORDERS = (
    PRICES,  # nearly every vendor
    ("low", "high", "open", "close"),  # Coinbase
    ("open", "close", "high", "low"),  # Bitfinex and KuCoin
)
MAX_OUTSIDE_FRACTION = 0.05  # of the bars may open or close outside their range, in an order that fits
MIN_ROWS_FOR_ONE_OUTLIER = 6  # from this many rows on, one such bar is always allowed
MAX_RATIO_STEP = 0.02  # the usual change, from bar to bar, in the log of another price over the close
LOG_RATIO_RANGE = (-5, 0.1)  # of that ratio. An adjusted close can be far below the close, but hardly above it


def guess_names(columns: list[Column], separator: str, settings: ReadSettings, report: ReadReport) -> list[str]:
    """Return a name for each column of a table that has no header, with "" for those to leave out.

    The time is expected first, after an optional symbol, and then the prices and the volume.
    """
    # Under the name "code", whole numbers of a code's length count as codes even without leading zeros.
    samples = [Column(column.position, "code", sample_rows(column.cells)) for column in columns]
    named, numeric = _split_labels_from_numbers(samples)
    price_cells = [columns[column.position].cells for column in numeric[: len(PRICES) + 1]]
    decimal_mark = settings.decimal or find_decimal_mark(price_cells, [], separator, report)
    values = {column: parse_numbers(column.cells, decimal_mark)[0].to_numpy() for column in numeric}

    if len(numeric) > len(PRICES):
        if "time" not in named and _starts_with_clock(named["timestamp"], values):
            named["time"] = numeric.pop(0)
        elif numeric[0].holds_times() and not numeric[1].holds_times():
            del numeric[0]  # it is the time of the bar's end

    order = ("close",) if len(numeric) == 1 else _find_price_order([values[column] for column in numeric])
    if order is None:
        first_row = ", ".join(str(column.cells.iloc[0])[:24] for column in columns[:8])
        raise report.error(
            f"there is no header, and the {len(columns)} columns fit no usual order of time, open, high, low and "
            f"close. The first row is: {first_row}. Name them in order, as in "
            "--columns date,open,high,low,close,volume."
        )
    if order in PRICE_ORDERS and order != PRICES:
        report.note(f"there is no header; the prices fit the order {', '.join(order)}. --columns gives another.")
    named |= zip(order, numeric, strict=False)
    volume = _find_volume(numeric[len(PRICES) :], values, values[named["close"]], report)
    if volume is not None:
        named["volume"] = volume
    names = {column: name for name, column in named.items()}
    return [names.get(column, "") for column in samples]


def _split_labels_from_numbers(columns: list[Column]) -> tuple[dict[str, Column], list[Column]]:
    """Split a headerless table's columns into those that identify a bar and those that may be prices or volume.

    Return a dict of the first kind, under "timestamp" and any of "time", "symbol" and "code", and a list of the numeric
    columns to the right of the timestamp.
    """
    timestamp = next((column for column in columns if column.holds_times()), columns[0])
    named = {"timestamp": timestamp}
    numeric: list[Column] = []
    for column in columns:
        if column is timestamp:
            continue
        texts = column.examples
        if not texts:
            continue
        if column.position == timestamp.position + 1 and true_for_most(looks_like_clock, texts):
            named["time"] = column
        elif not true_for_most(looks_like_number, texts):
            if not numeric and not column.holds_times():
                named.setdefault("symbol", column)
        elif column.position > timestamp.position:
            numeric.append(column)
        elif column.holds_codes():
            named.setdefault("code", column)
    return named, numeric


def _find_price_order(values: list[np.ndarray]) -> tuple[str, ...] | None:
    """Return the first common order, such as open-high-low-close, that makes these columns valid bars, or None."""
    if len(values) < len(PRICES):
        return None
    rows = len(values[0])
    allowed = max(MAX_OUTSIDE_FRACTION, 1 / rows) if rows >= MIN_ROWS_FOR_ONE_OUTLIER else MAX_OUTSIDE_FRACTION
    for order in PRICE_ORDERS:
        prices = [values[order.index(name)] for name in PRICES]
        if fraction_outside_range(*prices) <= allowed:
            return order
    return None


def _starts_with_clock(dates: Column, values: dict[Column, np.ndarray]) -> bool:
    """Return whether the first column of numbers after the dates is a time of day, such as 93000, and not a price."""
    first_column = next(iter(values))
    if not true_for_most(is_date, dates.examples):
        return False
    if not true_for_most(re.compile(r"\d{1,6}").fullmatch, first_column.examples):
        return False
    arrays = list(values.values())
    could_be_price = dates.cells.is_unique and values[first_column].any() and _find_price_order(arrays) is not None
    return not could_be_price and _find_price_order(arrays[1:]) == PRICES


def _find_volume(
    after_prices: list[Column], values: dict[Column, np.ndarray], close: np.ndarray, report: ReadReport
) -> Column | None:
    """Return the volume among the columns that follow the four prices, skipping one that is a price or a time."""
    if not after_prices:
        return None
    first = after_prices[0]
    if len(after_prices) > 1 and _tracks_close(values[first], close):
        second = after_prices[1]
        report.note(
            f"there is no header; column {first.position + 1} follows the price and is left out, and column "
            f"{second.position + 1} is read as the volume. If it is an adjusted close, name it with --columns."
        )
        return second
    is_time = first.holds_times() and _is_monotonic(values[first])
    return None if is_time else first


def _is_monotonic(values: np.ndarray) -> bool:
    """Return whether the values only rise or only fall, as times do."""
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _tracks_close(values: np.ndarray, close: np.ndarray) -> bool:
    """Return whether the values move in step with the close, as an average price does and a volume does not."""
    both_positive = (values > 0) & (close > 0)
    if both_positive.sum() < 2 or np.ptp(values[both_positive]) == 0:
        return False
    log_ratio = np.log(values[both_positive] / close[both_positive])
    lowest, highest = LOG_RATIO_RANGE
    return bool(np.median(np.abs(np.diff(log_ratio))) < MAX_RATIO_STEP and lowest < np.median(log_ratio) < highest)
