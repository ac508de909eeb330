"""Whether text that ends without a line break was cut inside its last field. Many whole files end so too."""

import re

import numpy as np
import pandas as pd

from tradesim.market.reading.table import Report

ROWS_ABOVE = 200
FEWEST_ROWS = 5  # to show what a column usually holds
SHRUNK = 5  # a price that loses a digit is about a tenth of its neighbours
_NUMBER = re.compile(r"\D{0,4}?(\d[\d.,' ]*)\D{0,4}")


def note_cut(line: int, name: str, report: Report) -> None:
    of_file = "" if name == report.name else f" of {name}"
    report.note(
        f"dropped 1 row, at line {line}{of_file}, which is cut short. If it is whole, end it with a line break."
    )


def field_is_cut(column: pd.Series) -> bool:
    """Judged by the fields above it, before anything is known of their meaning."""
    *above, last = (text.strip() for text in column.iloc[-ROWS_ABOVE:].fillna("").tolist())
    filled = [text for text in above if text]
    if len(filled) < FEWEST_ROWS or last in above:
        return False
    if not last:
        return True
    if not all(map(_NUMBER.fullmatch, filled)):
        return last.isalpha() and filled[-1].startswith(last)  # a symbol
    if re.search(r"\d[.,]$|^[-+]$", last):
        return True
    if not re.search(r"\d$", last):
        return False
    places = {_places(text) for text in filled}
    # A final 0 shows that the writer pads its decimals. A whole number may still follow groups of thousands.
    padded = len(places) == 1 and any(text.endswith("0") for text in filled)
    return bool(padded and _places(last) < min(places) and (_places(last) or min(places) != 3))


def price_is_cut(text: pd.Series, prices: dict[str, pd.Series]) -> bool:
    """Whether the last field, a price, is shorter than usual and does not fit. A volume may be of any size."""
    if len(prices) < 4:
        *above, last = prices["close"].iloc[-FEWEST_ROWS - 1 :]
        misfit = len(above) == FEWEST_ROWS and SHRUNK * abs(last) < min(above)
    else:
        open_, high, low, close = (column.iloc[-1] for column in prices.values())
        misfit = min(open_, close) < low or max(open_, close) > high
    lengths = text.iloc[-ROWS_ABOVE:].dropna().str.len().to_numpy()
    return bool(misfit and len(lengths) > 1 and lengths[-1] < np.median(lengths[:-1]))


def _places(text: str) -> int:
    decimals = re.search(r"[.,](\d+)$", text)
    return len(decimals[1]) if decimals else 0
