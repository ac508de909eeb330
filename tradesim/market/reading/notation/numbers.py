"""Parses numbers as people write them, such as 1,234.5, 1.234,5, $12, (3.2), 65.59K and 4.96%."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradesim.market.reading.notation.cells import MISSING_TEXTS, example_texts, is_numeric, to_arrow_text, to_numpy

MAX_NUMBER_CHARS = 60
_CURRENCIES = "USD[TC]?|EUR|GB[PXp]|CHF|JPY|CNY|CAD|AUD|NZD|HKD|INR|BRL|SEK|NOK|DKK|PLN|KRW|kr|zł|Kč|Rs\\.?|円|元|원"
_SUFFIX_POWERS = {"[kK]": 3, "(?:[mM]|Mio\\.?)": 6, "(?:[bB]n?|Mrd\\.?)": 9, "T": 12, "万": 4, "亿": 8, "%": -2}
_CLEANUPS = (  # each is a pattern and its replacement. They are applied in this order
    (rf"^[=']|\"|[A-Z]{{0,2}}\p{{Sc}}|{_CURRENCIES}", ""),  # a spreadsheet's quoting, and currencies
    ("[−–]", "-"),
    ("\u2019", "'"),
    (r"^ *\((.*)\) *$|^ *(.*\d)- *$", r"-\1\2"),  # (3.2) and 3.2- are negative
    (r"^ *(?:\+|(-))? *(.*?) *$", r"\1\2"),  # a plus sign, and spaces
    *((rf"(\d) ?{suffix}$", rf"\1e{power}") for suffix, power in _SUFFIX_POWERS.items()),
)
_NUMBER = re.compile(
    rf"[-+−(='\s]*(?:\D{{0,3}}[$€£¥₹₩₽]|{_CURRENCIES})?[-\s]*"  # a sign and a currency
    r"[.,]?\d[\d.,'\u2019]*(?:\s\d{3}[\d.,]*)*(?:[eE][-+]?\d+)?"  # the digits and an exponent
    rf"\s*(?:[kKmMbBT%)$€£¥₽]|{_CURRENCIES})?"  # a suffix or a currency
)
_BOOLEAN_WORDS = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
_YES_AND_NO = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}


def looks_like_number(text: str) -> bool:
    """Return whether the text could be a number, under either decimal mark and with any currency or suffix."""
    return len(text) < MAX_NUMBER_CHARS and _NUMBER.fullmatch(text.strip()) is not None


def parse_numbers(cells: pd.Series, decimal_mark: str) -> tuple[pd.Series, np.ndarray]:
    """Return a column as float64, and a mask of the rows whose text is not a number.

    Those rows are NaN. So are blank cells and marks such as "n/a", which are missing and are not in the mask.
    """
    unreadable = np.zeros(len(cells), bool)
    if is_numeric(cells):
        return cells.astype(np.float64), unreadable
    text = to_arrow_text(cells)
    values = _parse_plain(text, decimal_mark)
    if values is None:
        text = pc.utf8_trim_whitespace(text)
        is_missing = pc.is_in(pc.utf8_lower(text), pa.array(MISSING_TEXTS, text.type))
        text = pc.if_else(is_missing, None, text)
        values = _parse_plain(text, decimal_mark)
    if values is None:
        values = _parse_formatted(text, decimal_mark)
        unreadable = pc.and_(values.is_null(), text.is_valid()).to_numpy()
    return pd.Series(to_numpy(values, np.float64), index=cells.index, copy=False), unreadable


def parse_booleans(cells: pd.Series, yes_and_no: bool = True) -> pd.Series | None:
    """Return a column of "true" and "false" as booleans, or None if it holds other text.

    If some cells are missing, the result holds 1, 0 and NaN instead. `yes_and_no` accepts those words too.
    """
    words = _BOOLEAN_WORDS | _YES_AND_NO if yes_and_no else _BOOLEAN_WORDS
    if not any(text.lower() in words for text in example_texts(cells)):
        return None
    text = cells.astype("str").str.strip().str.lower()
    values = text.map(words).astype(np.float64)
    is_other_text = values.isna() & text.notna() & ~text.isin(MISSING_TEXTS)
    if is_other_text.any():
        return None
    return values if values.hasnans else values.astype(bool)


def _parse_plain(text: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray | None:
    """Return the text as float64 if every cell is a bare number, or else None. This is the fast path."""
    if decimal_mark == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _parse_formatted(text: pa.ChunkedArray, decimal_mark: str) -> pa.ChunkedArray:
    """Return text that may have currencies, suffixes or thousands marks as float64, with null where it is no number.

    A thousands mark is accepted only where it separates groups of digits, so 1,2 is not taken for 12.
    """
    thousands_marks = ", '" if decimal_mark == "." else ". '"
    integer = rf"(\d+|[1-9]\d{{0,2}}([{thousands_marks}]\d{{2,3}})*[{thousands_marks}]\d{{3}})"
    number = rf"^-?(({integer}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))$"
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFKC")  # full-width digits, and the many kinds of space

    # Each cleanup is slow, so it is applied only if some cell that is not yet a number needs it.
    is_number = pc.match_substring_regex(text, number)
    for pattern, replacement in _CLEANUPS:
        if pc.any(pc.match_substring_regex(text.filter(pc.invert(is_number)), pattern)).as_py():
            text = pc.replace_substring_regex(text, pattern, replacement)
            is_number = pc.match_substring_regex(text, number)
    text = pc.if_else(is_number, text, None)
    for mark in thousands_marks:
        text = pc.replace_substring(text, mark, "")
    return pc.replace_substring(text, ",", ".").cast(pa.float64())
