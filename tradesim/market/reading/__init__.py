"""Bars from any ordinary file or DataFrame, in one checked form. docs/data.md describes the rules.

`sources` finds the files, and `text`, `json_bars` and `frames` make tables of them. `standard` gives each table the
standard columns, `joining` makes one of many, and `checks`, `order` and `adjusting` finish the bars.
"""

import os
from contextlib import ExitStack
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.periods import Period
from tradesim.market.reading.adjusting import adjusted, note_splits
from tradesim.market.reading.checks import (
    check_others,
    check_prices,
    note_guessed_names,
    note_swapped_ends,
    note_twin_symbols,
)
from tradesim.market.reading.frames import from_frame
from tradesim.market.reading.joining import Piece, join
from tradesim.market.reading.order import keep_symbols, sort_bars
from tradesim.market.reading.sources import WORKBOOKS, File, find_files, read_tables, without_notes
from tradesim.market.reading.standard import standardise
from tradesim.market.reading.table import NoRows, Report, Table, Undecided, listing
from tradesim.market.settings import STANDARD, ReadSettings

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


def load_bars(source: Source, *, adjust: bool = False, **read_settings: Any) -> pd.DataFrame:
    """Read bars from a file, a folder, a glob or a DataFrame.

    The result is sorted by symbol, then time. Its columns are `timestamp` (UTC, the bar's open), `symbol`, `open`,
    `high`, `low`, `close` and `volume`, then `feature_*` and any other columns of numbers.

    `adjust=True` applies the adjusted close, where there is one. The other settings are `timezone`, `day_first`,
    `columns`, `decimal`, `encoding` and `symbol`. Wrong or ambiguous bars raise InputError, and every repair is told
    in a Notice.
    """
    return read_bars(source, ReadSettings.parse(read_settings, {"adjust": adjust}))


def read_bars(source: Source, settings: ReadSettings) -> pd.DataFrame:
    bars, report = read_with_report(source, settings)
    for notice in report.notices():
        notify(notice)
    return bars


def read_with_report(source: Source, settings: ReadSettings) -> tuple[pd.DataFrame, Report]:
    read_before = isinstance(source, pd.DataFrame) and _has_standard_form(source)
    if isinstance(source, str | os.PathLike):
        report = Report(os.fspath(source))
        bars = join(_read_files(settings, report), report)
    else:
        report = Report("DataFrame")
        settings = _still_to_apply(settings, source) if read_before else settings
        tables = from_frame(_as_frame(source), report.name, {"format": "DataFrame"})
        bars = join(_read_tables(tables, PurePath(), settings, report), report)
    if settings.symbol:
        bars = keep_symbols(bars, settings.symbol, report)
    bars = sort_bars(check_others(check_prices(bars, report), report), report)
    if len(bars) < 2:
        raise report.error("too few bars: there is 1, and at least 2 are needed.")
    if settings.adjust:
        bars = adjusted(bars, report)
    if not read_before:
        note_splits(bars, Period.of(settings), report)
        note_guessed_names(bars, settings, report)
        note_swapped_ends(bars, report)
        note_twin_symbols(bars, report)
    return bars.reset_index(drop=True), report


def _as_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, pd.Series):
        return source.to_frame("close")
    if not isinstance(source, pd.DataFrame):
        raise InputError(f"Bars must be a path or a pandas DataFrame, not {type(source).__name__}.")
    return source


def _has_standard_form(frame: pd.DataFrame) -> bool:
    if tuple(frame.columns[: len(STANDARD)]) != STANDARD:
        return False
    time, symbol, *numbers = frame.dtypes.iloc[: len(STANDARD)]
    floats = all(dtype == np.float64 for dtype in numbers)
    return floats and time == "datetime64[ns, UTC]" and isinstance(symbol, pd.CategoricalDtype)


def _still_to_apply(settings: ReadSettings, bars: pd.DataFrame) -> ReadSettings:
    """Bars that were read before may come back with the settings that described their file."""
    pairs = settings.columns if isinstance(settings.columns, dict) else {}
    columns = {role: name for role, name in pairs.items() if name in bars and name not in STANDARD}
    return settings.model_copy(update={"columns": columns or None})


def _read_files(settings: ReadSettings, report: Report) -> list[Piece]:
    with ExitStack() as stack:
        files = without_notes(found := find_files(report.name, stack))
        if len(files) < len(found):
            workbooks = [file.name for file in found if file.path.suffix.lower() in WORKBOOKS]
            report.note(f"passed over {listing(workbooks, 4)}: workbooks are not read beside other files of bars.")
        if len(files) == 1:
            return _read_tables(read_tables(files[0], settings.encoding, report), files[0].path, settings, report)
        report.layout["files"] = len(files)
        pieces, undecided, empty = [], [], []
        for file in files:
            try:
                pieces += _read_one_of_many(file, settings, report)
            except Undecided:
                undecided.append(file)
            except NoRows:
                empty.append(file.name)
        for file in undecided:
            pieces += _read_one_of_many(file, settings, report)
    if not pieces:
        raise report.error("none of its files has any bars.")
    if empty:
        report.note(f"left out for having no bars: {listing(empty, 8)}.")
    return pieces


def _read_one_of_many(file: File, settings: ReadSettings, report: Report) -> list[Piece]:
    try:
        return _read_tables(read_tables(file, settings.encoding, report), file.path, settings, report)
    except InputError as error:
        if file.name in str(error):
            raise
        raise type(error)(str(error).replace(report.name, f"{file.name} in {report.name}", 1)) from None


def _read_tables(tables: list[Table], path: PurePath, settings: ReadSettings, report: Report) -> list[Piece]:
    pieces = []
    for table in tables:
        try:
            pieces.append(Piece(*standardise(table, settings, report), path))
        except NoRows:
            if table.symbol is None or len(tables) == 1:
                raise
            report.note(f"left out {table.symbol}, which has no prices.")
    if not pieces:
        raise NoRows(f"{tables[0].name} has no rows with prices.")
    return pieces
