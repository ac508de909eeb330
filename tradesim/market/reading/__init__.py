"""Reads bars from any ordinary file or DataFrame into one checked form. See docs/reference/data.md.

A source passes through five stages, each a package that imports none of the later ones:

1. `files` finds the source's files and unpacks them.
2. `tables` splits each file into columns of cells.
3. `columns` decides which column holds what.
4. `values` parses the cells into numbers, times and symbols.
5. `bars` joins the tables, and checks, sorts and adjusts the bars.

`notation` tells every stage what a name or a cell could mean. `feed` uses the stages on bars that arrive over time.
`dated` uses them on tables that are not bars, and `side_data` joins those to the bars.
"""

import os
from contextlib import ExitStack
from pathlib import Path, PurePath
from typing import TypeAlias, Unpack

import pandas as pd

from tradesim.config import shows_settings
from tradesim.errors import InputError, format_list, notify
from tradesim.keywords import ReadKeywords
from tradesim.market.adjustment import adjusted_prices
from tradesim.market.reading.bars import make_bars
from tradesim.market.reading.bars.plausibility import refuse_returns_as_prices, warn_of_odd_symbols
from tradesim.market.reading.bars.unmarked_splits import check_jumps
from tradesim.market.reading.columns import label_columns
from tradesim.market.reading.files.finding import find_files
from tradesim.market.reading.report import AmbiguityError, NoRowsError, ReadReport
from tradesim.market.reading.schema import SIDE_COLUMNS, SIDE_DELAY, TRUSTED, has_standard_form
from tradesim.market.reading.side_data import join_side_data
from tradesim.market.reading.tables import read_tables
from tradesim.market.reading.tables.frames import Frame, as_pandas, tables_from_frame
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.reading.values import TableBars, read_values
from tradesim.market.settings import STANDARD, ReadSettings

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame | Frame | None


def sample_path() -> Path:
    """Return the path of the sample bars, which are inside the package once installed, and in `data/` in a checkout."""
    packaged = Path(__file__).parents[1] / "sample" / "sample.parquet"
    return packaged if packaged.exists() else Path(__file__).parents[3] / "data" / "sample.parquet"


def describe_source(source: Source) -> str:
    """Return where the bars came from, for a run's manifest: an absolute path, "sample" or "DataFrame"."""
    if isinstance(source, str | os.PathLike):
        return str(Path(source).expanduser().absolute())
    return "sample" if source is None else "DataFrame"


@shows_settings(ReadSettings)
def load_bars(source: Source = None, *, adjust: bool = False, **read_settings: Unpack[ReadKeywords]) -> pd.DataFrame:
    """Read bars as a vendor or a spreadsheet saved them, check them, and return them in one standard form.

    Each repair, such as a dropped duplicate, is reported in a `Notice`.

    Args:
        source: A file, a folder, a glob, or a pandas or polars DataFrame. The default is the sample of five US stocks.
        adjust: Whether to adjust the prices for dividends, splits and rolls.
        **read_settings: What the file cannot say for itself, such as `timezone="America/New_York"` or
            `day_first=True`. `symbol="SPY"` reads one symbol only.

    Returns:
        A DataFrame, sorted by symbol and then by time. Its columns are `timestamp` (the bar's open, in UTC), `symbol`,
        `open`, `high`, `low`, `close` and `volume`, followed by `feature_*` and any other columns of numbers.

    Raises:
        InputError: If the bars are wrong, or can be read in two ways. The message names the setting that decides.

    Example:
        >>> bars = tradesim.load_bars(symbol="IBM")
        >>> list(bars.columns)
        ['timestamp', 'symbol', 'open', 'high', 'low', 'close', 'volume']
    """
    bars = read_bars(source, ReadSettings.parse(read_settings, {"adjust": adjust}))
    bars.attrs.pop(SIDE_COLUMNS, None)  # The user may change those columns from here on.
    bars.attrs.pop(SIDE_DELAY, None)
    return adjusted_prices(bars, backward=True) if adjust else bars


def read_bars(source: Source, settings: ReadSettings) -> pd.DataFrame:
    """Read a path or DataFrame into checked OHLCV bars, sorted by symbol and time, and warn of each kind of repair."""
    bars, report = read_with_report(source, settings)
    for notice in report.notices():
        notify(notice)
    return bars


def read_with_report(source: Source, settings: ReadSettings) -> tuple[pd.DataFrame, ReadReport]:
    """Read a path or DataFrame into checked OHLCV bars, sorted by symbol and time, and return them with a report.

    The report describes the source's layout and the repairs made. The user is not warned of those repairs here.
    """
    source = sample_path() if source is None else as_pandas(source)
    if isinstance(source, pd.Series):
        source = source.to_frame("close")

    read_before = False
    if isinstance(source, pd.DataFrame):
        read_before = has_standard_form(source)
        if read_before:
            settings = _drop_stale_columns_setting(settings, source)
        report = ReadReport("DataFrame")
        parts = _parse_tables(tables_from_frame(source, report.name, "DataFrame"), PurePath(), settings, report)
    elif isinstance(source, str | os.PathLike):
        report = ReadReport(os.fspath(source))
        parts = _parse_files(settings, report)
    else:
        cure = " Call .collect() on it." if hasattr(source, "collect") else ""
        raise InputError(f"Bars must be a path or a DataFrame, not {type(source).__name__}.{cure}")

    bars = make_bars(parts, settings, report, read_before)
    bars = check_jumps(bars, settings, report, read_before)
    if not read_before:
        refuse_returns_as_prices(bars, settings, report)
        warn_of_odd_symbols(bars, settings, report)
    bars = bars.reset_index(drop=True)
    if settings.side_data:
        bars, notices = join_side_data(bars, settings)
        for notice in notices:
            notify(notice)
    if report.trusted:
        bars.attrs[TRUSTED] = ",".join(sorted(report.trusted))
    return bars, report


def _drop_stale_columns_setting(settings: ReadSettings, bars: pd.DataFrame) -> ReadSettings:
    """Return the settings without any `columns` entries that name the original file's columns, which `bars` now lacks.

    Users often pass the result of `load_bars` in again, with the settings that described its file.
    """
    names_by_role = settings.columns if isinstance(settings.columns, dict) else {}
    still_valid = {role: name for role, name in names_by_role.items() if name in bars.columns and name not in STANDARD}
    return settings.model_copy(update={"columns": still_valid or None})


def _parse_files(settings: ReadSettings, report: ReadReport) -> list[TableBars]:
    """Return the unchecked bars of each table in the file, folder or glob that `report.name` names."""
    parts = []
    empty_files = []
    with ExitStack() as stack:
        queue = find_files(report, stack)
        file_count = len(queue)
        if file_count > 1:
            report.layout["files"] = file_count
        for position, file in enumerate(queue):
            is_first_try = position < file_count
            try:
                parts += _parse_tables(read_tables(file, settings.encoding, report), file.path, settings, report)
            except InputError as error:
                if file_count == 1:
                    raise
                if isinstance(error, AmbiguityError) and is_first_try:
                    queue.append(file)  # the other files may show how it should be read
                elif isinstance(error, NoRowsError) and is_first_try:
                    empty_files.append(file.name)
                else:
                    place = report.name if file.name in str(error) else f"{file.name} in {report.name}"
                    raise type(error)(str(error).replace(report.name, place, 1)) from None
    if not parts:
        raise report.error("none of its files has any bars.")
    if empty_files:
        report.note(f"left out for having no bars: {format_list(empty_files, 8)}.")
    return parts


def _parse_tables(
    tables: list[RawTable], path: PurePath, settings: ReadSettings, report: ReadReport
) -> list[TableBars]:
    """Return the unchecked bars of each of one file's tables. The list is emptied, to free their text early."""
    parts = []
    name = tables[0].name
    symbols = [table.symbol for table in tables]
    for symbol in symbols:
        try:
            parts.append(read_values(label_columns(tables.pop(0), settings, report), path, settings, report))
        except NoRowsError:
            if symbol is None or len(symbols) == 1:
                raise
            report.note(f"left out {symbol}, which has no prices.")
    if not parts:
        raise NoRowsError(f"{name} has no rows with prices.")
    return parts
