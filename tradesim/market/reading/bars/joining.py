"""Several tables as one. Files that name no symbol are either pieces of one series, or a symbol each."""

import itertools
import re
from pathlib import PurePath

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from tradesim.errors import format_list
from tradesim.files import storable
from tradesim.market.reading.files import SUFFIXES
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, nanoseconds, standard_frame, zones_by_symbol
from tradesim.market.reading.values import Piece
from tradesim.market.settings import CONTRACT

SEAM = 0.1  # the largest relative jump between two files that carry on one series without saying so
_MONTHS = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?|(nov|dec)(ember)?"
_PERIOD = re.compile(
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


def join(pieces: list[Piece], report: ReadReport) -> pd.DataFrame:
    if len(pieces) == 1:
        return pieces[0].bars
    unnamed = [piece for piece in pieces if not piece.named]
    chosen = iter(_name_files(unnamed, len(unnamed) < len(pieces), report) if unnamed else [])
    frames = [
        bars if named else bars.assign(symbol=bars["symbol"].cat.rename_categories([next(chosen)]))
        for bars, named, _ in pieces
    ]
    zones = [pair for frame in frames for pair in zones_by_symbol(frame).items()]
    bars = pd.concat([piece.bars.drop(columns="symbol") for piece in pieces])
    bars["symbol"] = union_categoricals([frame["symbol"] for frame in frames], sort_categories=True)
    if partial := [name for name in bars if not all(name in piece.bars for piece in pieces)]:
        report.note(f"only some files have {format_list(partial)}; the others get NaN there.")
    if CONTRACT in bars and bars[CONTRACT].dtype.kind != "f":
        bars[CONTRACT] = bars[CONTRACT].astype("string").astype("category")
    # Booleans that some file lacks come out of the join as objects.
    columns = {name: column.astype(float) if column.dtype == object else column for name, column in bars.items()}
    # A month's file shows one offset, and only one that spans a change of clocks shows the zone.
    return standard_frame(columns, dict(sorted(zones, key=lambda pair: "/" in (pair[1] or ""))))


def _name_files(pieces: list[Piece], beside_named: bool, report: ReadReport) -> list[str]:
    paths = [_without_suffix(piece.path) for piece in pieces]
    undated = _distinguishing([_PERIOD.sub("", path) for path in paths])
    groups: dict[str, list[Piece]] = {}
    for name, piece in zip(undated, pieces, strict=True):
        groups.setdefault(name, []).append(piece)

    if not beside_named and not _clash(pieces) and (len(groups) == 1 or _carry_on(pieces)):
        report.note(
            f"the {len(pieces):,} files are read as pieces of one series. If they are not, give each a symbol column."
        )
        return [UNNAMED_SYMBOL] * len(pieces)
    names = undated if all(groups) and not any(map(_clash, groups.values())) else _distinguishing(paths)
    symbols = sorted(set(names))
    report.note(
        f"{len(pieces):,} files name no symbol, and are read as {len(symbols):,} symbols named after them: "
        f"{format_list(symbols, 8)}. If they are one series, give them a symbol column."
    )
    return names


def _without_suffix(path: PurePath) -> str:
    while path.suffix.lower() in (*SUFFIXES, ".snappy", ".zstd"):
        path = path.with_suffix("")
    return storable(path.as_posix())


def _distinguishing(paths: list[str]) -> list[str]:
    """Each path without the folders, or the file name, that all of them share."""
    parts = [[part.strip("-_. ") for part in path.split("/") if part.strip("-_. ")] for path in paths]
    shared = set.intersection(*map(set, parts))
    return ["/".join(part for part in path if part not in shared) or "".join(path[-1:]) for path in parts]


def _in_time_order(pieces: list[Piece]) -> list[tuple[np.ndarray, np.ndarray]]:
    series = [(nanoseconds(piece.bars), piece.bars["close"].to_numpy()) for piece in pieces]
    return sorted(series, key=lambda pair: pair[0].min())


def _clash(pieces: list[Piece]) -> bool:
    """Whether two of the files give different prices for the same times. One bar may be an unfinished copy."""
    for (times, close), (next_times, next_close) in itertools.pairwise(_in_time_order(pieces)):
        if next_times.min() < times.max():
            _, here, there = np.intersect1d(times, next_times, return_indices=True)
            if (close[here] != next_close[there]).sum() > max(1, len(here) / 2):
                return True
    return False


def _carry_on(pieces: list[Piece]) -> bool:
    """Whether each file starts about where the one before it stopped."""
    for (times, close), (next_times, next_close) in itertools.pairwise(_in_time_order(pieces)):
        start = next_times.argmin()
        if next_times[start] < times.max():
            if next_times[start] not in times:
                return False
            last = close[(times == next_times[start]).argmax()]
        else:
            last = close[times.argmax()]
        if not abs(next_close[start] - last) <= SEAM * abs(last):
            return False
    return True
