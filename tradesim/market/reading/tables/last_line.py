"""Whether text that ends without a line break was cut short. Many whole files end so too."""

import re

import pandas as pd

from tradesim.market.reading.tables.header import is_value, split_line

ROWS_ABOVE = 200
MIN_ROWS = 5  # to show what a column usually holds
_NUMBER = re.compile(r"\D{0,4}?(\d[\d.,' ]*)\D{0,4}")


def starts_as_bar(line: str, separator: str) -> bool:
    """Whether a line starts as a bar does, perhaps with its symbol. A footer starts with words."""
    return any(map(is_value, split_line(line.replace('"', ""), separator)[:2]))


def line_is_cut(above: str, last: str, separator: str) -> bool:
    """Whether a last line without a line break stops inside quotes, or lacks fields that the one above has."""
    if not last or not starts_as_bar(last, separator):
        return False
    fewer = len(split_line(last, separator)) < len(split_line(above.rpartition("\n")[2], separator))
    return fewer or (last.count('"') % 2 == 1 and above.count('"') % 2 == 0)


def field_is_cut(column: pd.Series) -> bool:
    """Judged by the fields above it, before anything is known of their meaning."""
    *above, last = (text.strip() for text in column.iloc[-ROWS_ABOVE:].fillna("").tolist())
    filled = [text for text in above if text]
    if len(filled) < MIN_ROWS or last in above:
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


def _places(text: str) -> int:
    decimals = re.search(r"[.,](\d+)$", text)
    return len(decimals[1]) if decimals else 0
