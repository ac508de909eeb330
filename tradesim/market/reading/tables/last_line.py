"""Decides whether text that ends without a line break was cut short. Many complete files end that way too."""

import re

import pandas as pd

from tradesim.market.reading.tables.header import is_value, split_line

COMPARED_ROWS = 200  # the last field is compared with this many last rows of its column
MIN_COMPARED_ROWS = 5  # fewer do not show what a column usually holds
_NUMBER = re.compile(r"\D{0,4}?(\d[\d.,' ]*)\D{0,4}")


def starts_as_bar(line: str, separator: str) -> bool:
    """Return whether one of a line's first two fields is a time or a number, as in a bar and not in a footer."""
    first_fields = split_line(line.replace('"', ""), separator)[:2]
    return any(map(is_value, first_fields))


def is_line_truncated(text_above: str, last_line: str, separator: str) -> bool:
    """Return whether a last line of bars stops inside quotes, or has fewer fields than the line above it."""
    if not last_line or not starts_as_bar(last_line, separator):
        return False
    _, _, line_above = text_above.rpartition("\n")
    lacks_fields = len(split_line(last_line, separator)) < len(split_line(line_above, separator))
    return lacks_fields or (last_line.count('"') % 2 == 1 and text_above.count('"') % 2 == 0)


def is_last_field_truncated(cells: pd.Series) -> bool:
    """Return whether a column's last cell looks cut short, judged only by the text of the cells above it."""
    *above, last = (text.strip() for text in cells.iloc[-COMPARED_ROWS:].fillna("").tolist())
    filled = [text for text in above if text]
    if len(filled) < MIN_COMPARED_ROWS or last in above:
        return False
    if not last:
        return True
    if not all(map(_NUMBER.fullmatch, filled)):
        return last.isalpha() and filled[-1].startswith(last)  # the start of a symbol
    if re.search(r"\d[.,]$|^[-+]$", last):  # it stops at a decimal mark or a sign
        return True
    return bool(re.search(r"\d$", last)) and _lacks_padded_decimals(last, filled)


def _lacks_padded_decimals(number: str, numbers_above: list[str]) -> bool:
    """Return whether a number has fewer decimals than those above it, in a column that pads them all to one length."""
    lengths = set(map(_decimal_places, numbers_above))
    is_padded = len(lengths) == 1 and any(text.endswith("0") for text in numbers_above)
    if not is_padded:
        return False
    usual_places = lengths.pop()
    places = _decimal_places(number)
    # What looks like three decimals may be a group of thousands, so a whole number such as 950 may follow 1,200.
    may_be_thousands = usual_places == 3 and places == 0
    return places < usual_places and not may_be_thousands


def _decimal_places(number: str) -> int:
    """Return the number of digits after a number's last point or comma, or 0 if it has neither."""
    decimals = re.search(r"[.,](\d+)$", number)
    return len(decimals[1]) if decimals else 0
