"""Stage 3, columns: decides what each column of a table holds, which is called its role.

The user's `columns` setting comes first, then the columns' names. A table without names is judged by its values.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from tradesim.errors import suggest
from tradesim.market.reading.columns.column import Column, describe_columns
from tradesim.market.reading.columns.headerless import guess_names
from tradesim.market.reading.columns.returns import assign_return_roles, drop_later_tables, use_close_as_returns
from tradesim.market.reading.columns.roles import Roles, find_roles
from tradesim.market.reading.columns.times import find_time_columns
from tradesim.market.reading.columns.wide import stack_if_wide
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.names import normalize_name
from tradesim.market.reading.report import NoRowsError, ReadReport
from tradesim.market.reading.schema import TRUSTED, is_feature
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.settings import STANDARD, ReadSettings

MIN_LISTED_NAMES = 5  # the time and four prices


class LabelledTable(NamedTuple):
    """A table of bars whose time, symbol, price and volume columns are identified, but not yet parsed."""

    raw: RawTable  # without its cells, so that each column's text can be freed once it has been parsed
    columns: list[Column]  # their cells are indexed by the report's row numbers
    roles: Roles
    wide_rows: int | None  # the rows that a wide table had before its columns were stacked, or None if it was not wide


def label_columns(table: RawTable, settings: ReadSettings, report: ReadReport) -> LabelledTable:
    """Return the table with its time, symbol, price and volume columns identified. Raise if it has no time or close."""
    if not len(table):
        raise NoRowsError(f"{table.name} has no rows of bars.")
    table = drop_later_tables(table, report)
    named_cells = zip(table.names, table.columns, strict=True)
    columns = [Column(position, name, cells) for position, (name, cells) in enumerate(named_cells)]
    stacked = stack_if_wide(columns, table.name, settings, report)
    columns = stacked or columns
    _register_table(table, columns, settings, report)

    given = _apply_columns_setting(columns, table.index_columns, settings, report)
    read_before = tuple(column.name for column in columns[: len(STANDARD)]) == STANDARD
    if read_before:
        given |= _standard_roles(columns, given)
    if not any(column.name for column in columns) and "close" not in given:
        for column, name in zip(columns, guess_names(columns, table.separator, settings, report), strict=True):
            column.name = name
    given = assign_return_roles(columns, given, settings, report)

    unassigned = [column for column in columns if column not in given.values() and not is_feature(column.name)]
    given_times = [given.pop(role) for role in ("timestamp", "date", "time") if role in given]
    times = find_time_columns(columns, unassigned, given_times, table.index_columns, report)
    unassigned = [column for column in unassigned if column not in times.values()]
    roles = find_roles(columns, unassigned, times, given, report)
    if settings.returns and not read_before:  # in bars that were read before, the returns have become prices
        use_close_as_returns(roles.assigned, report)
    return LabelledTable(replace(table, columns=[]), columns, roles, len(table) if stacked else None)


def _register_table(table: RawTable, columns: list[Column], settings: ReadSettings, report: ReadReport) -> None:
    """Record a table's location, file format and any data checks that the user switched off (`trust`) in `report`.

    Each column's cells are reindexed by row numbers from the report, so that later messages can name a bad row's line.
    """
    row_numbers = report.number_rows(table.name, table.first_line, len(table), len(columns[0].cells))
    check_size(report.name, row_numbers.stop, len(columns))
    report.layout.update(table.layout)
    trusted_earlier = re.findall(r"\w+", str(table.attrs.get(TRUSTED, "")))
    report.trusted.update(settings.trust or (), trusted_earlier)
    for column in columns:
        column.cells = column.cells.set_axis(row_numbers)


def _apply_columns_setting(
    columns: list[Column], index_columns: int, settings: ReadSettings, report: ReadReport
) -> dict[str, Column]:
    """Return a dict from standard names, such as "close", to the columns that the `columns` setting gives them.

    If the setting is a plain list of names, rename the columns in order instead, and return an empty dict.
    """
    if isinstance(settings.columns, tuple):
        _rename_in_order(columns, settings.columns, index_columns, report)
        return {}
    return {role: _find_named(columns, name, report) for role, name in (settings.columns or {}).items()}


def _standard_roles(columns: list[Column], given: dict[str, Column]) -> dict[str, Column]:
    """Return the timestamp, symbol and OHLCV columns of a table that `load_bars` produced earlier, keyed by name.

    Columns and names that the user has reassigned in `given` are left out.
    """
    given_roles = {"timestamp" if role == "date" else role for role in given}
    return {
        column.name: column
        for column in columns[: len(STANDARD)]
        if column.name not in given_roles and column not in given.values()
    }


def _rename_in_order(columns: list[Column], names: tuple[str, ...], index_columns: int, report: ReadReport) -> None:
    """Rename the columns to `names`, from left to right, in place.

    The first `index_columns` columns come from a DataFrame's index, and are skipped unless there are names to spare.
    """
    names_the_index = len(names) > len(columns) - index_columns
    renamed = columns if names_the_index else columns[index_columns:]
    # Without a header, naming the first few is enough. With one, a short list is more likely a mistake.
    has_header = any(column.name for column in columns)
    is_too_short = has_header and len(names) < min(len(renamed), MIN_LISTED_NAMES)
    if is_too_short or len(names) > len(columns):
        raise report.error(
            f"--columns gives {len(names)} names, but there are {len(columns)} columns: {describe_columns(columns)}. "
            "Name each in order (- leaves one out), or some by pairs, as in close=Last."
        )
    for column, name in zip(renamed, names, strict=False):
        column.name = "" if name in ("-", "_") else name
    taken = set(map(normalize_name, names))
    for column in renamed[len(names) :]:
        if normalize_name(column.name) in taken:
            column.name = ""


def _find_named(columns: list[Column], name: str, report: ReadReport) -> Column:
    """Return the column that the user means by this name: an exact match, a loose match, or a position from 1."""
    names = [column.name for column in columns]
    if name and name in names:
        return columns[names.index(name)]
    loose_name = normalize_name(name)
    loose_names = list(map(normalize_name, names))
    if loose_name and loose_name in loose_names:
        return columns[loose_names.index(loose_name)]
    if name.isdecimal() and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    raise report.error(
        f"--columns names {name!r}, but there is no such column.{suggest(name, names)} "
        f"The columns are {describe_columns(columns)}."
    )
