"""Decides whether a table writes its decimals with a point or with a comma."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from tradesim.market.reading.notation.cells import example_texts, is_numeric, sample_rows, to_arrow_text
from tradesim.market.reading.notation.numbers import parse_numbers
from tradesim.market.reading.report import AmbiguityError, ReadReport

MAX_STEADY_STEP = 0.3  # in log10, from one price to the next: about double
MIN_THOUSANDFOLD_STEP = 2.7  # in log10: about 500 times
_OTHER_MARK = {".": ",", ",": "."}
_SPACES_AND_APOSTROPHE = " '\u00a0\u202f\u2009"  # these can separate thousands under either decimal mark
_THIRTY_SECONDS = r"^\d+'([0-2]\d|3[01])\d?$"  # a bond's price, such as 110'16


def find_decimal_mark(
    prices: Sequence[pd.Series], others: Sequence[pd.Series], separator: str, report: ReadReport
) -> str:
    """Return a table's decimal mark, "." or ",", given its price columns, its other columns and its field separator.

    One number that reads only one way, such as 1.5 or 1,234,567, decides for the whole table, and prices count first.
    If every number reads both ways, as 1,234 does, and nothing else shows the mark, this raises an AmbiguityError.
    """
    prices = [cells for cells in prices if not is_numeric(cells)]
    others = [cells for cells in others if not is_numeric(cells)]
    for columns in (map(sample_rows, prices), map(sample_rows, others), prices):
        mark = _proven_mark(columns)
        if mark is not None:
            report.inferred_settings.setdefault("decimal", mark)
            return mark
    for cells in prices:
        if pc.all(pc.match_substring_regex(to_arrow_text(cells), _THIRTY_SECONDS)).as_py():
            raise report.error(f"prices such as {example_texts(cells)[0]} look like 32nds. Export them as decimals.")

    # A point is in doubt only beside semicolons, which are the habit of countries where it marks thousands.
    marks_in_doubt = ",." if separator == ";" else ","
    for written_mark, cells in product(marks_in_doubt, (*prices, *others)):
        row = _first_ambiguous_row(cells, written_mark)
        if row is None:
            continue
        is_price = any(cells is price for price in prices)
        if separator != ";" and not is_price:
            break  # beside whole prices, a count such as 1,234 is whole too
        mark = report.inferred_settings.get("decimal")
        if mark is None and written_mark == ".":
            mark = _mark_that_keeps_prices_steady(prices, report)
        if mark is None:
            raise _ambiguity_error(cells, row, written_mark, report)
        return mark
    return "."


def _proven_mark(columns: Iterable[pd.Series]) -> str | None:
    """Return the decimal mark that most of the unambiguous numbers in these columns use, or None if there are none."""
    votes = {".": 0, ",": 0}
    for cells in columns:
        text = to_arrow_text(cells)
        for mark in votes:
            votes[mark] += pc.sum(pc.match_substring_regex(text, _proof_pattern(mark))).as_py() or 0
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _proof_pattern(decimal_mark: str) -> str:
    """Return a regular expression for the numbers that can be read with this decimal mark and not with the other."""
    decimal = f"[{decimal_mark}]"
    thousands = f"[{_OTHER_MARK[decimal_mark]}]"
    proofs = (
        rf"\d*{decimal}(\d\d?|\d{{4,}})",  # not three digits after the mark: 1.5
        rf"(0|\d{{4,}}){decimal}\d+",  # no group of thousands before it: 0.125
        rf"\d{{1,3}}(({thousands}|[{_SPACES_AND_APOSTROPHE}])\d{{2,3}})+{decimal}\d+",  # both marks: 1,234.567
        rf"\d{{1,3}}({thousands}\d{{2,3}})+{thousands}\d{{3}}",  # the other mark twice: 1,234,567
    )
    return rf"^[^\d.,]*({'|'.join(proofs)})([eE][-+]?\d+)?[^\d.,]*$"


def _first_ambiguous_row(cells: pd.Series, mark: str) -> int | None:
    """Return the position of the first number like 1,234, in which this mark could separate decimals or thousands."""
    is_ambiguous = pc.match_substring_regex(to_arrow_text(cells), rf"^[^\d]*\d{{1,3}}[{mark}]\d{{3}}[^\d]*$")
    row = pc.index(is_ambiguous, True).as_py()
    return None if row < 0 else row


def _mark_that_keeps_prices_steady(prices: Sequence[pd.Series], report: ReadReport) -> str | None:
    """Return the decimal mark under which prices move steadily, if the other would make them leap a thousandfold.

    For example, beside 998 the text 1.002 is a thousand and two.
    """
    largest_steps = {mark: _largest_log_step(prices, mark) for mark in _OTHER_MARK}
    for mark, other in _OTHER_MARK.items():
        if largest_steps[mark] < MAX_STEADY_STEP and largest_steps[other] > MIN_THOUSANDFOLD_STEP:
            meaning = "decimals" if mark == "." else "thousands"
            report.note(f"the point marks {meaning}, or prices would leap a thousandfold. --decimal says otherwise.")
            return mark
    return None


def _largest_log_step(prices: Sequence[pd.Series], decimal_mark: str) -> float:
    """Return the largest change in log10 from one price to the next, if they are read with this decimal mark."""
    steps = []
    for cells in prices:
        values, _ = parse_numbers(cells, decimal_mark)
        steps.append(np.log10(values[values > 0]).diff().abs())
    return pd.concat(steps).max() if steps else 0


def _ambiguity_error(cells: pd.Series, row: int, written_mark: str, report: ReadReport) -> AmbiguityError:
    """Return the error that quotes a number which reads two ways, and asks for the `decimal` setting."""
    if written_mark == ",":
        name = "comma"
        options = "--decimal , or --decimal ."
    else:
        name = "point"
        options = "--decimal . or, if the point marks thousands, --decimal ,"
    return AmbiguityError(
        f"{report.name}: the {name} in {report.quote(cells, row, ', at')}, could mark decimals or thousands. "
        f"Give the decimal mark with {options}"
    )
