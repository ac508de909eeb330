"""Which columns hold a bar's date and its time of day."""

import re

import pandas as pd

from tradesim.market.reading.columns.column import Column, described, ranked
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.notation.numbers import mostly
from tradesim.market.reading.notation.times import is_date, looks_like_clock, zone_in_label
from tradesim.market.reading.report import ReadReport

_CLOCKS = ("time", "hhmm", "hhmmss", "hour", "zeit", "uhrzeit", "heure", "hora", "ora", "czas", "tijd", "время", "时间")
_CLOCK_NUMBER = re.compile(r"\d{1,6}(\.0)?|0[.,]\d+|\d\d?[.h]\d\d(\.\d\d)?")


def find_times(
    columns: list[Column], free: list[Column], chosen: list[Column], index_columns: int, report: ReadReport
) -> dict[str, Column]:
    """`free` have no role yet, and the user has `chosen` some. Parts that are joined are added to `columns`."""
    zoned = [c for c in free if re.search("time|date|^[a-z]+/", c.name.lower()) and zone_in_label(c.name)]
    named = list(dict.fromkeys([*chosen, *ranked(free, "timestamp"), *zoned]))
    clocks = [column for column in named if _holds_clocks(column, column in chosen[1:] or key(column.name) in _CLOCKS)]
    if len(named) == 1 and not any(map(looks_like_clock, named[0].examples)):
        clocks = []
    dates = [column for column in named if column not in clocks]
    by_parts = len(chosen) < 2 and not any(isinstance(column.cells.dtype, pd.DatetimeTZDtype) for column in dates)
    if by_parts and (clock := _join(columns, free, ("hour", "minute", "second"), 2, ":")):
        clocks = [*(column for column in clocks if key(column.name) != "hour"), clock]
    if not chosen and not _with_times(dates) and (day := _join(columns, free, ("year", "month", "day"), 3, "-")):
        chosen = dates = [day]

    ends = ranked(free, "end_time")
    others = [column for column in free if column not in named and not fits(column.name, "end_time", "volume")]
    hinted = [column for column in others if column.position < max(index_columns, 1) or _hints_at_times(column)]
    picked = [column for column in dates if column in chosen]
    if not (candidates := picked or _with_times(dates) or _with_times(hinted) or _with_times(ends) or dates):
        raise report.error(
            f"found no column of dates or timestamps among {described(columns)}. Name it with --columns timestamp=NAME."
        )
    if len(candidates) > 1 and not chosen and not clocks:  # a full time says more than the date beside it
        candidates.sort(key=lambda column: all(is_date(text.removesuffix(" 00:00:00")) for text in column.examples))
    return {"timestamp": candidates[0]} | ({"time": clocks[0]} if clocks else {})


def _hints_at_times(column: Column) -> bool:
    return column.cells.dtype.kind == "M" or bool(re.search("date|time", key(column.name)))


def _with_times(columns: list[Column]) -> list[Column]:
    return [column for column in columns if column.holds_times()]


def _holds_clocks(column: Column, named_so: bool) -> bool:
    if column.cells.dtype.kind in "mM":
        return column.cells.dtype.kind == "m"
    return mostly(lambda text: looks_like_clock(text) or (named_so and _CLOCK_NUMBER.fullmatch(text)), column.examples)


def _join(columns: list[Column], free: list[Column], parts: tuple[str, ...], needed: int, mark: str) -> Column | None:
    """Parts of a date or a time in separate columns become one more column, if the first `needed` are there."""
    cells = {key(column.name): column.cells for column in free}
    if not all(part in cells for part in parts[:needed]):
        return None
    first, *rest = (cells[part].astype("str").str.removesuffix(".0").str.zfill(2) for part in parts if part in cells)
    columns.append(Column(len(columns), "", sum((mark + texts for texts in rest), first)))
    return columns[-1]
