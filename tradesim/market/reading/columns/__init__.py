"""Stage 3, columns: which column is which. The user's word comes first, then the names, and without any the values."""

import re
from dataclasses import replace
from typing import NamedTuple

from tradesim.errors import suggest
from tradesim.market.reading.columns.column import Column, described
from tradesim.market.reading.columns.headerless import guess_names
from tradesim.market.reading.columns.returns import close_as_returns, first_table, name_returns
from tradesim.market.reading.columns.roles import Roles, find_roles
from tradesim.market.reading.columns.times import find_times
from tradesim.market.reading.columns.wide import stack_if_wide
from tradesim.market.reading.limits import check_size
from tradesim.market.reading.notation.names import key
from tradesim.market.reading.report import NoRows, ReadReport
from tradesim.market.reading.schema import TRUSTED, is_feature
from tradesim.market.reading.tables.raw import RawTable
from tradesim.market.settings import STANDARD, ReadSettings


class LabelledTable(NamedTuple):
    origin: RawTable  # without its cells, so that each column's text is freed once it has been read
    columns: list[Column]  # indexed by the report's row numbers
    roles: Roles
    wide_rows: int  # that a wide table had before its columns were put one under another; else 0


def label_columns(table: RawTable, settings: ReadSettings, report: ReadReport) -> LabelledTable:
    if not len(table):
        raise NoRows(f"{table.name} has no rows of bars.")
    rows = len(table := first_table(table, report))
    columns = [Column(at, *pair) for at, pair in enumerate(zip(table.names, table.columns, strict=True))]
    stacked = stack_if_wide(columns, table.name, settings, report)
    columns = stacked or columns
    index = report.number_rows(table.name, table.first_line, rows, len(columns[0].cells))
    check_size(report.name, index.stop, len(columns))
    report.layout.update(table.layout)
    report.trusted.update(settings.trust or (), re.findall(r"\w+", str(table.remembered.get(TRUSTED, ""))))
    for column in columns:
        column.cells = column.cells.set_axis(index)

    given: dict[str, Column] = {}
    if isinstance(settings.columns, tuple):
        _rename(columns, settings.columns, table.index_columns, report)
    elif settings.columns:
        given = {role: _pick(columns, name, report) for role, name in settings.columns.items()}
    if read_before := tuple(column.name for column in columns[: len(STANDARD)]) == STANDARD:
        # Bars that were read before keep their meaning, whatever their other columns are called.
        taken = {"timestamp" if role == "date" else role for role in given}
        given |= {c.name: c for c in columns[: len(STANDARD)] if c.name not in taken and c not in given.values()}
    if not any(column.name for column in columns) and "close" not in given:
        for column, name in zip(columns, guess_names(columns, table.separator, settings, report), strict=True):
            column.name = name
    given = name_returns(columns, given, settings, report)
    free = [column for column in columns if column not in given.values() and not is_feature(column.name)]
    chosen = [given.pop(role) for role in ("timestamp", "date", "time") if role in given]
    times = find_times(columns, free, chosen, table.index_columns, report)
    roles = find_roles(columns, [column for column in free if column not in times.values()], times, given, report)
    if settings.returns:
        close_as_returns(roles.sure, read_before, report)
    return LabelledTable(replace(table, columns=[]), columns, roles, rows if stacked else 0)


def _rename(columns: list[Column], names: tuple[str, ...], index_columns: int, report: ReadReport) -> None:
    renamed = columns[index_columns:] if len(names) <= len(columns) - index_columns else columns
    # Without a header, naming the first few is enough. With one, a short list is more likely a slip.
    if len(names) > len(columns) or (len(names) < min(len(renamed), 5) and any(column.name for column in columns)):
        raise report.error(
            f"--columns gives {len(names)} names, but there are {len(columns)} columns: {described(columns)}. "
            "Name each in order (- leaves one out), or some by pairs, as in close=Last."
        )
    for column, name in zip(renamed, names, strict=False):
        column.name = "" if name in ("-", "_") else name
    for column in renamed[len(names) :]:
        column.name = "" if key(column.name) in map(key, names) else column.name


def _pick(columns: list[Column], name: str, report: ReadReport) -> Column:
    names = [column.name for column in columns]
    for wanted, spellings in ((name, names), (key(name), [*map(key, names)])):
        if wanted and wanted in spellings:
            return columns[spellings.index(wanted)]
    if name.isdecimal() and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    raise report.error(
        f"--columns names {name!r}, but there is no such column.{suggest(name, names)} "
        f"The columns are {described(columns)}."
    )
