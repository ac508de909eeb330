"""Names for the columns of a file that has none, from what they hold."""

import re

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.reading.dates import is_date
from tradesim.market.reading.numbers import examples, find_decimal_mark, looks_like_number, parse_numbers, sample
from tradesim.market.reading.table import Report, Table
from tradesim.market.reading.times import holds_times, looks_like_clock
from tradesim.market.settings import PRICES, ReadSettings

# Nearly everyone uses the first; Coinbase the second; Bitfinex and KuCoin the third.
ORDERS = (PRICES, ("low", "high", "open", "close"), ("open", "close", "high", "low"))


def guess_names(table: Table, settings: ReadSettings, report: Report) -> list[str]:
    columns = [sample(column) for column in table.columns]
    names = [""] * len(columns)
    time = next((at for at, column in enumerate(columns) if holds_times(column)), 0)
    names[time] = "timestamp"
    numeric = []
    for at, column in enumerate(columns):
        texts = examples(column)
        if at == time or not texts:
            continue
        if at == time + 1 and _mostly([looks_like_clock(text) for text in texts]):
            names[at] = "time"
        elif _mostly([looks_like_number(text) for text in texts]):
            if at > time:
                numeric.append(at)
            elif "code" not in names and holds_codes("code", column):
                names[at] = "code"
        elif "symbol" not in names and not numeric and not holds_times(column):
            names[at] = "symbol"

    chosen = [table.columns[at] for at in numeric[:5]]
    mark = settings.decimal or find_decimal_mark(chosen, [], table.layout.get("separator") or "", report)
    values = [parse_numbers(columns[at], mark)[0].to_numpy() for at in numeric]
    if len(values) > 4 and "time" not in names and _clock_first(columns[time], columns[numeric[0]], values):
        names[numeric.pop(0)] = "time"
        values.pop(0)
    elif len(values) > 4 and holds_times(columns[numeric[0]]) and not holds_times(columns[numeric[1]]):
        numeric, values = numeric[1:], values[1:]  # the bar's end, beside its start
    if len(values) == 1:
        names[numeric[0]] = "close"
        return names
    order = next((order for order in ORDERS if _fits(order, values)), None)
    if order is None:
        raise _unknown(table, report)
    if order != PRICES:
        report.note(f"there is no header; the prices fit the order {', '.join(order)}. --columns gives another.")
    for at, name in zip(numeric, order, strict=False):
        names[at] = name
    if len(values) > 5 and _is_a_price(values[4], values[order.index("close")]):
        names[numeric[5]] = "volume"
        report.note(
            f"there is no header; column {numeric[4] + 1} follows the price and is left out, and column "
            f"{numeric[5] + 1} is read as the volume. If it is an adjusted close, name it with --columns."
        )
    elif len(values) > 4 and not (holds_times(columns[numeric[4]]) and _steady(values[4])):
        names[numeric[4]] = "volume"
    return names


def holds_codes(name: str, column: pd.Series) -> bool:
    """Whether a column holds an exchange's numeric codes, such as 005930."""
    texts = examples(column)
    padded = any(text.startswith("0") for text in texts)
    named = padded or bool(re.search("code|코드|コード", name.lower()))
    return named and bool(texts) and all(re.fullmatch(r"\d{4,6}", text) for text in texts)


def _mostly(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


def _steady(values: np.ndarray) -> bool:
    return bool((np.diff(values) > 0).all() or (np.diff(values) < 0).all())


def _fits(order: tuple[str, ...], values: list[np.ndarray]) -> bool:
    if len(values) < 4:
        return False
    rows = len(values[0])
    return share_outside(*(values[order.index(name)] for name in PRICES)) <= max(0.05, 1.0 / rows if rows > 5 else 0)


def share_outside(open_: np.ndarray, high: np.ndarray, low: np.ndarray, close: np.ndarray) -> float:
    # A zero may be a placeholder, and says nothing about the order.
    outside = [(price != 0) & ((price > high) | (price < low)) & (high != 0) for price in (open_, close)]
    return float(np.mean(outside[0] | outside[1]))


def _clock_first(dates: pd.Series, column: pd.Series, values: list[np.ndarray]) -> bool:
    """Whether the number after the date is a time of day, such as 93000."""
    if not _mostly([is_date(text) for text in examples(dates)]):
        return False
    texts = examples(column)
    if not _mostly([bool(re.fullmatch(r"\d{1,6}", text)) for text in texts]) or not _fits(PRICES, values[1:]):
        return False
    return not dates.is_unique or not values[0].any() or not any(_fits(order, values) for order in ORDERS)


def _is_a_price(values: np.ndarray, close: np.ndarray) -> bool:
    """An average or adjusted price keeps in step with the close, which a volume never does."""
    known = (values > 0) & (close > 0)
    if known.sum() < 2 or np.ptp(values[known]) == 0:
        return False
    ratio = np.log(values[known] / close[known])
    return bool(np.median(np.abs(np.diff(ratio))) < 0.02 and -5 < np.median(ratio) < 0.1)


def _unknown(table: Table, report: Report) -> InputError:
    first = ", ".join(str(column.iloc[0])[:24] for column in table.columns[:8])
    return report.error(
        f"there is no header, and the {len(table.columns)} columns fit no usual order of time, open, high, low and "
        f"close. The first row is: {first}. Name them in order, as in --columns date,open,high,low,close,volume."
    )
