"""Finds the columns that hold each bar's date and its time of day."""

import re

import pandas as pd

from tradesim.market.reading.columns.column import Column, columns_for_role, describe_columns
from tradesim.market.reading.notation.cells import true_for_most
from tradesim.market.reading.notation.names import matches_role, normalize_name
from tradesim.market.reading.notation.times import is_date, looks_like_clock, zone_in_label
from tradesim.market.reading.report import ReadReport

_CLOCK_NAMES = (
    "time", "hhmm", "hhmmss", "hour", "zeit", "uhrzeit", "heure", "hora", "ora", "czas", "tijd", "время", "时间",
)  # fmt: skip
_CLOCK_AS_NUMBER = re.compile(r"\d{1,6}(\.0)?|0[.,]\d+|\d\d?[.h]\d\d(\.\d\d)?")  # 93000, 0.396 or 9.30


def find_time_columns(
    columns: list[Column], unassigned: list[Column], given: list[Column], index_columns: int, report: ReadReport
) -> dict[str, Column]:
    """Return the column of dates or timestamps as "timestamp", and any separate time of day as "time".

    `given` holds the time columns that the user has named, and `unassigned` the columns that have no role yet. If a
    date or a time is spread over several columns, those are joined into a new one, which is appended to `columns`.
    """
    zoned = filter(_names_time_and_zone, unassigned)
    named = list(dict.fromkeys([*given, *columns_for_role(unassigned, "timestamp"), *zoned]))
    clocks = _clock_columns(named, given)
    dates = [column for column in named if column not in clocks]

    has_zoned_timestamps = any(isinstance(column.cells.dtype, pd.DatetimeTZDtype) for column in dates)
    if len(given) < 2 and not has_zoned_timestamps:
        joined_clock = _join_parts(columns, unassigned, ("hour", "minute"), ":", optional="second")
        if joined_clock is not None:
            clocks = [column for column in clocks if normalize_name(column.name) != "hour"] + [joined_clock]
    timestamp = next((column for column in dates if column in given), None)
    if not given and not _holding_times(dates):
        timestamp = _join_parts(columns, unassigned, ("year", "month", "day"), "-")

    if timestamp is None:
        others = [column for column in unassigned if column not in named]
        candidates = _holding_times(dates) or _fallback_columns(unassigned, others, index_columns) or dates
        if not candidates:
            raise report.error(
                f"found no column of dates or timestamps among {describe_columns(columns)}. "
                "Name it with --columns timestamp=NAME."
            )
        if len(candidates) > 1 and not given and not clocks:
            candidates.sort(key=_holds_bare_dates)  # a full timestamp says more than the date beside it
        timestamp = candidates[0]
    return {"timestamp": timestamp, "time": clocks[0]} if clocks else {"timestamp": timestamp}


def _names_time_and_zone(column: Column) -> bool:
    """Return whether a column's name is that of a time in a stated zone, such as "Time (EET)" or "Europe/Berlin"."""
    return bool(re.search("time|date|^[a-z]+/", column.name.lower()) and zone_in_label(column.name))


def _clock_columns(named: list[Column], given: list[Column]) -> list[Column]:
    """Return those of the `named` columns, whose names suggest a time, that hold a time of day without a date.

    `given` holds the time columns that the user specified. After its first, a bare number such as 93000 counts as a
    time.
    """
    if len(named) == 1 and not any(map(looks_like_clock, named[0].examples)):
        return []  # a lone column of numbers called "time" holds timestamps
    clocks = []
    for column in named:
        is_named_as_clock = column in given[1:] or normalize_name(column.name) in _CLOCK_NAMES
        if _holds_clocks(column, numbers_count=is_named_as_clock):
            clocks.append(column)
    return clocks


def _holds_clocks(column: Column, numbers_count: bool) -> bool:
    """Return whether a column holds times of day. With `numbers_count`, a bare number such as 93000 counts as one."""
    if column.cells.dtype.kind in "mM":
        return column.cells.dtype.kind == "m"

    def is_clock(text: str) -> bool:
        """Return whether one cell holds a time of day."""
        return looks_like_clock(text) or (numbers_count and bool(_CLOCK_AS_NUMBER.fullmatch(text)))

    return true_for_most(is_clock, column.examples)


def _fallback_columns(unassigned: list[Column], others: list[Column], index_columns: int) -> list[Column]:
    """Return candidate timestamp columns for a table in which no column has a standard name for the time.

    These are the `others` that hold times and are the first column, part of a DataFrame's index, or have a type or name
    that hints at a time. Failing those, they are the columns that hold each bar's end time.
    """
    hinted = [
        column
        for column in others
        if not matches_role(column.name, "end_time", "volume")
        and (column.position < max(index_columns, 1) or _hints_at_times(column))
    ]
    return _holding_times(hinted) or _holding_times(columns_for_role(unassigned, "end_time"))


def _hints_at_times(column: Column) -> bool:
    """Return whether a column has a datetime type, or a name with "date" or "time" in it."""
    return column.cells.dtype.kind == "M" or bool(re.search("date|time", normalize_name(column.name)))


def _holding_times(columns: list[Column]) -> list[Column]:
    """Return those of the columns whose values are timestamps, dates or months."""
    return [column for column in columns if column.holds_times()]


def _holds_bare_dates(column: Column) -> bool:
    """Return whether a column holds dates with no time of day other than midnight."""
    return all(is_date(text.removesuffix(" 00:00:00")) for text in column.examples)


def _join_parts(
    columns: list[Column], unassigned: list[Column], parts: tuple[str, ...], separator: str, optional: str | None = None
) -> Column | None:
    """Join the columns named in `parts`, such as year, month and day, into one, append it to `columns` and return it.

    Return None if any of them is missing. The `optional` part is added at the end if it is there.
    """
    cells_by_name = {normalize_name(column.name): column.cells for column in unassigned}
    if not all(part in cells_by_name for part in parts):
        return None
    present = [cells_by_name[part] for part in (*parts, optional) if part in cells_by_name]
    joined, *rest = (cells.astype("str").str.removesuffix(".0").str.zfill(2) for cells in present)
    for texts in rest:
        joined = joined + (separator + texts)
    column = Column(len(columns), "", joined)
    columns.append(column)
    return column
