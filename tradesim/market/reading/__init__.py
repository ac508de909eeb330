"""Bars from any ordinary file or DataFrame, in one checked form. docs/data.md describes the rules.

The stages run one way, and none imports a later one: `files`, `tables`, `columns`, `values`, `bars`.
"""

import os
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import Any, Protocol, TypeAlias, Unpack, runtime_checkable

import pandas as pd

from tradesim.config import shows_settings
from tradesim.errors import InputError, format_list, notify
from tradesim.keywords import ReadKeywords
from tradesim.market.adjustment import adjusted_prices
from tradesim.market.reading.bars import make_bars
from tradesim.market.reading.bars.doubts import note_doubts, refuse_returns
from tradesim.market.reading.bars.splits import with_jumps_checked
from tradesim.market.reading.columns import label_columns
from tradesim.market.reading.files import find_files
from tradesim.market.reading.report import NoRows, ReadReport, Undecided
from tradesim.market.reading.schema import TRUSTED, has_standard_form
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.tables.frames import from_frame
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.values import Piece, read_values
from tradesim.market.settings import STANDARD, ReadSettings


@runtime_checkable
class Frame(Protocol):
    """A table that Arrow can read, such as one of polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Frame | None


def sample_path() -> Path:
    """The sample bars: inside the package once installed, and in `data/` in a checkout."""
    packaged = Path(__file__).parents[1] / "sample" / "sample.parquet"
    return packaged if packaged.exists() else Path(__file__).parents[3] / "data" / "sample.parquet"


def as_pandas(table: Any) -> Any:
    """Another library's DataFrame as pandas', and anything else as it is."""
    if isinstance(table, pd.DataFrame) or not (isinstance(table, Frame) and hasattr(table, "schema")):
        return table
    import pyarrow

    table = pyarrow.table(table)
    # polars numbers its categories with unsigned integers, which older Arrows cannot give to pandas.
    coded = pyarrow.dictionary(pyarrow.int32(), pyarrow.large_string())
    fields = (field.with_type(coded) if pyarrow.types.is_dictionary(field.type) else field for field in table.schema)
    return table.cast(pyarrow.schema(fields)).to_pandas(date_as_object=False)


def describe_source(source: Source) -> str:
    """Where the bars are, as a manifest records it."""
    if isinstance(source, str | os.PathLike):
        return str(Path(source).expanduser().absolute())
    return "sample" if source is None else "DataFrame"


@shows_settings(ReadSettings)
def load_bars(source: Source = None, *, adjust: bool = False, **read_settings: Unpack[ReadKeywords]) -> pd.DataFrame:
    """Read bars from a file, a folder, a glob or a DataFrame of pandas or polars; by default, the sample.

    The result is sorted by symbol, then time. Its columns are `timestamp` (UTC, the bar's open), `symbol`, `open`,
    `high`, `low`, `close` and `volume`, then `feature_*` and any other columns of numbers.

    `adjust=True` adjusts the prices for dividends, splits and rolls. Wrong or ambiguous bars raise InputError, and
    every repair is told in a Notice.
    """
    bars = read_bars(source, ReadSettings.parse(read_settings, {"adjust": adjust}))
    return adjusted_prices(bars, backward=True) if adjust else bars


def read_bars(source: Source, settings: ReadSettings) -> pd.DataFrame:
    bars, report = read_with_report(source, settings)
    for notice in report.notices():
        notify(notice)
    return bars


def read_with_report(source: Source, settings: ReadSettings) -> tuple[pd.DataFrame, ReadReport]:
    source = sample_path() if source is None else as_pandas(source)
    source = source.to_frame("close") if isinstance(source, pd.Series) else source
    if read_before := isinstance(source, pd.DataFrame) and has_standard_form(source):
        # Such bars may come back with the settings that described their file.
        pairs = settings.columns if isinstance(settings.columns, dict) else {}
        pairs = {role: name for role, name in pairs.items() if name in source.columns and name not in STANDARD}
        settings = settings.model_copy(update={"columns": pairs or None})
    if isinstance(source, pd.DataFrame):
        report = ReadReport("DataFrame")
        pieces = _read_pieces(from_frame(source, report.name, "DataFrame"), PurePath(), settings, report)
    elif isinstance(source, str | os.PathLike):
        report = ReadReport(os.fspath(source))
        pieces = _read_files(settings, report)
    else:
        cure = " Call .collect() on it." * hasattr(source, "collect")
        raise InputError(f"Bars must be a path or a DataFrame, not {type(source).__name__}.{cure}")
    bars = make_bars(pieces, settings, report, read_before)
    bars = with_jumps_checked(bars, settings, report, read_before)
    if not read_before:
        refuse_returns(bars, settings, report)
        note_doubts(bars, settings, report)
    bars = bars.reset_index(drop=True)
    if report.trusted:
        bars.attrs[TRUSTED] = ",".join(sorted(report.trusted))
    return bars, report


def _read_files(settings: ReadSettings, report: ReadReport) -> list[Piece]:
    pieces, empty = [], []
    with ExitStack() as stack:
        files = find_files(report, stack)
        if (count := len(files)) > 1:
            report.layout["files"] = count
        for turn, file in enumerate(files):
            try:
                pieces += _read_pieces(read_tables(file, settings.encoding, report), file.path, settings, report)
            except InputError as error:
                if count == 1:
                    raise
                if isinstance(error, Undecided) and turn < count:
                    files.append(file)  # once more, after the others have had their say
                elif isinstance(error, NoRows) and turn < count:
                    empty.append(file.name)
                else:
                    named = report.name if file.name in str(error) else f"{file.name} in {report.name}"
                    raise type(error)(str(error).replace(report.name, named, 1)) from None
    if not pieces:
        raise report.error("none of its files has any bars.")
    if empty:
        report.note(f"left out for having no bars: {format_list(empty, 8)}.")
    return pieces


def _read_pieces(tables: list[RawTable], path: PurePath, settings: ReadSettings, report: ReadReport) -> list[Piece]:
    """Takes the tables out of their list, so that their text is freed as it is read."""
    pieces, name = [], tables[0].name
    for symbol in (symbols := [table.symbol for table in tables]):
        try:
            pieces.append(read_values(label_columns(tables.pop(0), settings, report), path, settings, report))
        except NoRows:
            if symbol is None or len(symbols) == 1:
                raise
            report.note(f"left out {symbol}, which has no prices.")
    if not pieces:
        raise NoRows(f"{name} has no rows with prices.")
    return pieces
