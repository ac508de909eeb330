"""Joins the bars of several files. Files that name no symbol are either pieces of one series, or one symbol each."""

import itertools
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from tradesim.errors import format_list
from tradesim.files import storable
from tradesim.market.reading.files.finding import DATA_SUFFIXES
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, nanoseconds, standard_frame, zones_by_symbol
from tradesim.market.reading.values import TableBars
from tradesim.market.settings import CONTRACT

MAX_JUMP_BETWEEN_FILES = 0.1  # as a fraction of the price, for files with unrelated names to be taken as one series
_MONTHS = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?|(nov|dec)(ember)?"
_DATE_OR_PART_NUMBER = re.compile(  # what tells apart the files of one series, such as -2024-01 or _part3
    r"[-_. ]*(?:"
    r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(-c?\d+)?"  # a writer's random name
    r"|\b(year|month|day|date|hour)=[^/]*"
    r"|(?<!\d)\d\d?[-_.]\d\d?[-_.](19|20)\d\d(?!\d)"
    rf"|(?<![a-z])({_MONTHS})[-_ ]?(19|20)?\d\d(?!\d)"
    rf"|(?<!\d)(19|20)\d\d([-_./]?([01]\d|[qh][1-4]|{_MONTHS})([-_./]?[0-3]\d)?)?(\d{{4}}|\d{{6}})?(?!\d)"
    r"|(?<![a-z])(part|chunk|page|batch)[-_. ]?\d+| \(\d+\)"
    r")",
    re.IGNORECASE,
)


class _Closes(NamedTuple):
    """The times and closes of one file, in the file's order."""

    times: np.ndarray
    prices: np.ndarray


def join_tables(parts: list[TableBars], report: ReadReport) -> pd.DataFrame:
    """Return the bars of all the tables as one unsorted DataFrame. Tables that name no symbol are given one."""
    if len(parts) == 1:
        return parts[0].bars
    frames = _frames_with_symbols(parts, report)
    bars = pd.concat([part.bars.drop(columns="symbol") for part in parts])
    bars["symbol"] = union_categoricals([frame["symbol"] for frame in frames], sort_categories=True)
    incomplete = [name for name in bars if not all(name in part.bars for part in parts)]
    if incomplete:
        report.note(f"only some files have {format_list(incomplete)}; the others get NaN there.")
    if CONTRACT in bars and bars[CONTRACT].dtype.kind != "f":
        bars[CONTRACT] = bars[CONTRACT].astype("string").astype("category")
    # A column of booleans that some file lacks comes out of the join as objects.
    columns = {name: column.astype(float) if column.dtype == object else column for name, column in bars.items()}
    return standard_frame(columns, _merge_zones(frames))


def _frames_with_symbols(parts: list[TableBars], report: ReadReport) -> list[pd.DataFrame]:
    """Return each table's bars, with a symbol chosen for those that name none."""
    unnamed = [part for part in parts if not part.has_symbols]
    symbols = iter(_choose_symbols(unnamed, len(unnamed) < len(parts), report) if unnamed else [])
    frames = []
    for part in parts:
        bars = part.bars
        if not part.has_symbols:
            bars = bars.assign(symbol=bars["symbol"].cat.rename_categories([next(symbols)]))
        frames.append(bars)
    return frames


def _merge_zones(frames: list[pd.DataFrame]) -> dict[str, str | None]:
    """Return each symbol's time zone, preferring a named zone such as Europe/Berlin to a fixed offset.

    A month's file shows only one offset. Only a file that spans a change of the clocks shows the zone.
    """
    offsets = {}
    named_zones = {}
    for frame in frames:
        for symbol, zone in zones_by_symbol(frame).items():
            if zone and "/" in zone:
                named_zones[symbol] = zone
            else:
                offsets[symbol] = zone
    return offsets | named_zones


def _choose_symbols(parts: list[TableBars], others_have_symbols: bool, report: ReadReport) -> list[str]:
    """Return a symbol for each of these files that name none, and add a notice that says how they were chosen.

    If the files are consecutive parts of one price series, all get the default symbol. Otherwise each file's symbol is
    made from its path, without any date in it.
    """
    paths = [_path_without_suffixes(part.path) for part in parts]
    undated_names = _distinguishing_names([_DATE_OR_PART_NUMBER.sub("", path) for path in paths])
    groups: dict[str, list[TableBars]] = {}
    for name, part in zip(undated_names, parts, strict=True):
        groups.setdefault(name, []).append(part)

    if not others_have_symbols and not _prices_conflict(parts) and (len(groups) == 1 or _prices_continue(parts)):
        report.note(
            f"the {len(parts):,} files are read as pieces of one series. If they are not, give each a symbol column."
        )
        return [UNNAMED_SYMBOL] * len(parts)
    groups_are_series = "" not in groups and not any(map(_prices_conflict, groups.values()))
    names = undated_names if groups_are_series else _distinguishing_names(paths)
    symbols = sorted(set(names))
    report.note(
        f"{len(parts):,} files name no symbol, and are read as {len(symbols):,} symbols named after them: "
        f"{format_list(symbols, 8)}. If they are one series, give them a symbol column."
    )
    return names


def _path_without_suffixes(path: PurePath) -> str:
    """Return a path as text, without any endings for its format and compression, such as .csv.gz."""
    while path.suffix.lower() in (*DATA_SUFFIXES, ".snappy", ".zstd"):
        path = path.with_suffix("")
    return storable(path.as_posix())


def _distinguishing_names(paths: list[str]) -> list[str]:
    """Return each path without the folders or file name that they all share, or its last part if none is left."""
    parts_by_path = []
    for path in paths:
        stripped = (part.strip("-_. ") for part in path.split("/"))
        parts_by_path.append([part for part in stripped if part])
    shared = set.intersection(*map(set, parts_by_path))
    return ["/".join([part for part in parts if part not in shared] or parts[-1:]) for parts in parts_by_path]


def _consecutive_files(parts: list[TableBars]) -> Iterator[tuple[_Closes, _Closes]]:
    """Return the closes of each file paired with those of the next, with the files in order of their first times."""
    files = [_Closes(nanoseconds(part.bars), part.bars["close"].to_numpy()) for part in parts]
    return itertools.pairwise(sorted(files, key=lambda file: file.times.min()))


def _prices_conflict(parts: list[TableBars]) -> bool:
    """Return whether two of the files give different closes at most of the times that they share.

    One difference is allowed, since a download's last bar may have been unfinished.
    """
    for earlier, later in _consecutive_files(parts):
        if later.times.min() < earlier.times.max():
            shared, earlier_rows, later_rows = np.intersect1d(earlier.times, later.times, return_indices=True)
            differences = (earlier.prices[earlier_rows] != later.prices[later_rows]).sum()
            if differences > max(1, len(shared) / 2):
                return True
    return False


def _prices_continue(parts: list[TableBars]) -> bool:
    """Return whether each file's first close is near the previous file's close at that time, as in one price series."""
    for earlier, later in _consecutive_files(parts):
        first_row = later.times.argmin()
        meeting_time = min(later.times[first_row], earlier.times.max())
        at_meeting = earlier.times == meeting_time
        if not at_meeting.any():  # they overlap, and yet do not share their times
            return False
        price = earlier.prices[at_meeting.argmax()]
        is_users_helper = abs(later.prices[first_row] - price) <= MAX_JUMP_BETWEEN_FILES * abs(price)
        if not is_users_helper:
            return False
    return True
