"""Numbers as people write them: 1,234.5 or 1.234,5, $12, (3.2), 65.59K, 4.96%."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tradesim.market.reading.report import ReadReport, Undecided

MISSING = (
    "", "null", "nan", "na", "n/a", "#n/a", "#n/a n/a", "#nv", "<na>", "none", "nil", "nat", "nd", "\\n",
    "-", "--", "–", "—", ".", "?",
)  # fmt: skip
SAMPLE_ROWS = 2_000
_CODES = "USD[TC]?|EUR|GB[PXp]|CHF|JPY|CNY|CAD|AUD|NZD|HKD|INR|BRL|SEK|NOK|DKK|PLN|KRW|kr|zł|Kč|Rs\\.?|円|元|원"
_POINT_OR_THOUSANDS = ". or, if the point marks thousands, --decimal ,"
_GAPS = "\u00a0\u202f\u2009"
_TIDY = (
    (rf"^[=']|\"|[A-Z]{{0,2}}\p{{Sc}}|{_CODES}", ""),
    ("[−–]", "-"),
    ("\u2019", "'"),
    (r"^ *\((.*)\) *$|^ *(.*\d)- *$", r"-\1\2"),
    (r"^ *(?:\+|(-))? *(.*?) *$", r"\1\2"),
)
_SUFFIXES = {"[kK]": 3, "(?:[mM]|Mio\\.?)": 6, "(?:[bB]n?|Mrd\\.?)": 9, "T": 12, "万": 4, "亿": 8, "%": -2}
_NUMBER = re.compile(rf"[-+−(='\s]*(?:\D{{0,3}}[$€£¥₹₩₽]|{_CODES})?[-\s]*[.,]?\d[\d.,'\u2019]*(?:\s\d{{3}}[\d.,]*)*"
                     rf"(?:[eE][-+]?\d+)?\s*(?:[kKmMbBT%)$€£¥₽]|{_CODES})?")  # fmt: skip


def looks_like_number(text: str) -> bool:
    return len(text) < 60 and _NUMBER.fullmatch(text.strip()) is not None


def is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iufb" or pd.api.types.is_numeric_dtype(column.dtype)


def as_text(column: pd.Series) -> pa.ChunkedArray:
    if not (isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "U"):
        column = column.astype("str")
    text = pa.array(column)
    return text if isinstance(text, pa.ChunkedArray) else pa.chunked_array([text])


def sample(column: pd.Series, rows: int = SAMPLE_ROWS) -> pd.Series:
    """Runs of rows from the start, the middle and the end."""
    if len(column) <= rows:
        return column
    run = rows // 3
    return pd.concat([column.iloc[start : start + run] for start in (0, len(column) // 2, len(column) - run)])


def examples(column: pd.Series) -> list[str]:
    """A few of the values that are not missing, as text."""
    texts = [str(value).strip() for value in sample(column, 30).dropna().tolist()]
    filled = [text for text in texts if text.lower() not in MISSING]
    return filled or [str(value).strip() for value in column.dropna().iloc[:30].tolist()]


def mostly(test: Callable[[str], object], texts: list[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def to_numpy(values: pa.ChunkedArray, dtype: type) -> np.ndarray:
    """A writable array. Nulls become NaN."""
    return np.require(values.to_numpy(), dtype, "W")


def parse_numbers(column: pd.Series, mark: str) -> tuple[pd.Series, np.ndarray]:
    """The values as float64, and the rows whose text is no number. Those are NaN."""
    unreadable = np.zeros(len(column), bool)
    if is_numeric(column):
        return column.astype(np.float64), unreadable
    if (values := _plain(text := as_text(column), mark)) is None:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(MISSING, text.type)), None, text)
        if (values := _plain(text, mark)) is None:
            values = _dressed(text, mark)
            unreadable = pc.and_(values.is_null(), text.is_valid()).to_numpy()
    return pd.Series(to_numpy(values, np.float64), index=column.index, copy=False), unreadable


def parse_flags(column: pd.Series) -> pd.Series | None:
    """A column of true and false as booleans, or as 1, 0 and NaN when some are missing. None for other text."""
    words = {"true": 1.0, "false": 0.0, "wahr": 1.0, "falsch": 0.0, "vrai": 1.0, "faux": 0.0}
    if not any(text.lower() in words for text in examples(column)):
        return None
    text = column.astype("str").str.strip().str.lower()
    flags = text.map(words).astype(np.float64)
    if (flags.isna() & text.notna() & ~text.isin(MISSING)).any():
        return None
    return flags if flags.hasnans else flags.astype(bool)


def find_decimal_mark(
    prices: Sequence[pd.Series], others: Sequence[pd.Series], separator: str, report: ReadReport
) -> str:
    """One number such as 1.5 or 1,234,567 settles the mark for the whole table. Prices are asked first."""
    prices, others = ([column for column in group if not is_numeric(column)] for group in (prices, others))
    for columns in (map(sample, prices), map(sample, others), prices):
        if mark := _proved_mark(columns):
            report.settled.setdefault("decimal", mark)
            return mark
    for column in prices:
        if pc.all(pc.match_substring_regex(as_text(column), r"^\d+'([0-2]\d|3[01])\d?$")).as_py():
            raise report.error(f"prices such as {examples(column)[0]} look like 32nds. Export them as decimals.")
    # Semicolons are the habit of countries where a point marks thousands.
    for sign, column in product(",." if separator == ";" else ",", (*prices, *others)):
        doubtful = pc.match_substring_regex(as_text(column), rf"^[^\d]*\d{{1,3}}[{sign}]\d{{3}}[^\d]*$")
        if (row := pc.index(doubtful, True).as_py()) < 0:
            continue
        if separator != ";" and not any(column is price for price in prices):
            break  # beside whole prices, a count such as 1,234 is whole too
        if mark := report.settled.get("decimal") or (_steady_mark(prices, report) if sign == "." else None):
            return mark
        name, cure = ("comma", ", or --decimal .") if sign == "," else ("point", _POINT_OR_THOUSANDS)
        raise Undecided(
            f"{report.name}: the {name} in {report.quote(column, row, ', at')}, could mark decimals or thousands. "
            f"Give the decimal mark with --decimal {cure}"
        )
    return "."


def _steady_mark(prices: Sequence[pd.Series], report: ReadReport) -> str | None:
    """Beside 998, 1.002 is a thousand and two: read the other way, the price would leap a thousandfold."""
    leaps = {}
    for mark in ".,":
        steps = [np.log10(values[values > 0]).diff().abs() for values, _ in (parse_numbers(p, mark) for p in prices)]
        leaps[mark] = pd.concat(steps).max() if steps else 0
    for mark, other in (".,", ",."):
        if leaps[mark] < 0.3 and leaps[other] > 2.7:
            meaning = "decimals" if mark == "." else "thousands"
            report.note(f"the point marks {meaning}, or prices would leap a thousandfold. --decimal says otherwise.")
            return mark
    return None


def _proved_mark(columns: Iterable[pd.Series]) -> str | None:
    votes = {".": 0, ",": 0}
    for column in columns:
        text = as_text(column)
        for mark, other in (".,", ",."):
            this, that = f"[{mark}]", f"[{other}]"
            proofs = (
                rf"\d*{this}(\d\d?|\d{{4,}})",  # not three digits after it
                rf"(0|\d{{4,}}){this}\d+",  # no group of thousands before it
                rf"\d{{1,3}}(({that}|[ '{_GAPS}])\d{{2,3}})+{this}\d+",
                rf"\d{{1,3}}({that}\d{{2,3}})+{that}\d{{3}}",
            )
            proved = pc.match_substring_regex(text, rf"^[^\d.,]*({'|'.join(proofs)})([eE][-+]?\d+)?[^\d.,]*$")
            votes[mark] += pc.sum(proved).as_py() or 0
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def _plain(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray | None:
    if mark == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def _dressed(text: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    """Null where the text is no number. A mark for thousands has to stand where thousands do."""
    thousands = "[, ']" if mark == "." else "[. ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{2,3}})*{thousands}\d{{3}})"
    number = rf"^-?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf(inity)?))$"
    if not pc.all(pc.string_is_ascii(text)).as_py():
        text = pc.utf8_normalize(text, "NFKC")  # full-width digits, and the many kinds of space
    # Each pass is slow, so only those that some value needs are made.
    passes = [*_TIDY, *((rf"(\d) ?{suffix}$", rf"\1e{power}") for suffix, power in _SUFFIXES.items())]
    valid = pc.match_substring_regex(text, number)
    for pattern, replacement in passes:
        if pc.any(pc.match_substring_regex(text.filter(pc.invert(valid)), pattern)).as_py():
            text = pc.replace_substring_regex(text, pattern, replacement)
            valid = pc.match_substring_regex(text, number)
    text = pc.if_else(valid, text, None)
    for sign in thousands[1:-1]:
        text = pc.replace_substring(text, sign, "")
    return pc.replace_substring(text, ",", ".").cast(pa.float64())
