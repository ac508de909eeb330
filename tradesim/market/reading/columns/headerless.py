"""Names for the columns of a file that has none, from what they hold."""

import re

import numpy as np

from tradesim.market.reading.columns.column import Column, share_outside
from tradesim.market.reading.notation.numbers import find_decimal_mark, looks_like_number, mostly, parse_numbers, sample
from tradesim.market.reading.notation.times import is_date, looks_like_clock
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import PRICES, ReadSettings

# Nearly everyone uses the first; Coinbase the second; Bitfinex and KuCoin the third.
ORDERS = (PRICES, ("low", "high", "open", "close"), ("open", "close", "high", "low"))


def guess_names(columns: list[Column], separator: str, settings: ReadSettings, report: ReadReport) -> list[str]:
    # Named so, any whole numbers of a code's length that come before the time count as codes.
    samples = [Column(column.position, "code", sample(column.cells)) for column in columns]
    time = next((column for column in samples if column.holds_times()), samples[0])
    names = {"timestamp": time}
    numeric: list[Column] = []
    for column in samples:
        if column is time or not (texts := column.examples):
            continue
        if column.position == time.position + 1 and mostly(looks_like_clock, texts):
            names["time"] = column
        elif not mostly(looks_like_number, texts):
            if not numeric and not column.holds_times():
                names.setdefault("symbol", column)
        elif column.position > time.position:
            numeric.append(column)
        elif column.holds_codes():
            names.setdefault("code", column)

    prices = [columns[column.position].cells for column in numeric[:5]]
    mark = settings.decimal or find_decimal_mark(prices, [], separator, report)
    values = [parse_numbers(column.cells, mark)[0].to_numpy() for column in numeric]
    if len(values) > 4 and "time" not in names and _clock_first(time, numeric[0], values):
        names["time"], values = numeric.pop(0), values[1:]
    elif len(values) > 4 and numeric[0].holds_times() and not numeric[1].holds_times():
        numeric, values = numeric[1:], values[1:]  # the bar's end, beside its start
    if not (order := ("close",) if len(values) == 1 else _fitting_order(values)):
        first = ", ".join(str(column.cells.iloc[0])[:24] for column in columns[:8])
        raise report.error(
            f"there is no header, and the {len(columns)} columns fit no usual order of time, open, high, low and "
            f"close. The first row is: {first}. Name them in order, as in --columns date,open,high,low,close,volume."
        )
    if order in ORDERS[1:]:
        report.note(f"there is no header; the prices fit the order {', '.join(order)}. --columns gives another.")
    names |= zip(order, numeric, strict=False)
    if len(values) > 5 and _is_a_price(values[4], values[order.index("close")]):
        names["volume"] = numeric[5]
        report.note(
            f"there is no header; column {numeric[4].position + 1} follows the price and is left out, and column "
            f"{numeric[5].position + 1} is read as the volume. If it is an adjusted close, name it with --columns."
        )
    elif len(values) > 4 and not (numeric[4].holds_times() and _steady(values[4])):
        names["volume"] = numeric[4]
    name_of = {column: name for name, column in names.items()}
    return [name_of.get(column, "") for column in samples]


def _steady(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all() or (np.diff(values) < 0).all())


def _fitting_order(values: list[np.ndarray]) -> tuple[str, ...] | None:
    for order in ORDERS if len(values) >= 4 else ():
        rows = len(values[0])
        if share_outside(*(values[order.index(name)] for name in PRICES)) <= max(0.05, 1 / rows if rows > 5 else 0):
            return order
    return None


def _clock_first(dates: Column, column: Column, values: list[np.ndarray]) -> bool:
    """Whether the number after the date is a time of day, such as 93000."""
    if not mostly(is_date, dates.examples) or not mostly(re.compile(r"\d{1,6}").fullmatch, column.examples):
        return False
    no_price = not dates.cells.is_unique or not values[0].any() or not _fitting_order(values)
    return no_price and _fitting_order(values[1:]) == PRICES


def _is_a_price(values: np.ndarray, close: np.ndarray) -> bool:
    """An average or adjusted price keeps in step with the close, which a volume never does."""
    known = (values > 0) & (close > 0)
    if known.sum() < 2 or np.ptp(values[known]) == 0:
        return False
    ratio = np.log(values[known] / close[known])
    return bool(np.median(np.abs(np.diff(ratio))) < 0.02 and -5 < np.median(ratio) < 0.1)
