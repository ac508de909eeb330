"""The table that every format is read into, and how two levels of column names make several."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from tradesim.market.reading.notation.names import fits, has_role
from tradesim.market.settings import PRICES


@dataclass(frozen=True)
class RawTable:
    """Columns under the file's names ("" where it gives none), before any is understood."""

    name: str
    names: list[str]
    columns: list[pd.Series]  # each indexed by row number, from 0
    layout: dict[str, Any]
    first_line: int | None = None  # the line that holds row 0, in a text file
    symbol: str | None = None  # named outside the rows: in a header line, a JSON key or a partition folder
    zone: str | None = None  # named outside the rows, in a title
    remembered_zones: Any = None  # by bars that were read before
    remembered: dict[str, Any] = field(default_factory=dict)  # their other `attrs`
    index_columns: int = 0  # how many of the first columns were a DataFrame's index
    last_field: int | None = None  # the column in which text ends without a line break, and so may be cut short

    @property
    def separator(self) -> str:
        return self.layout.get("separator") or ""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


def split_by_symbol(table: RawTable, levels: list[list[str]]) -> list[RawTable]:
    """Columns named by a field and a symbol, in either order, make one table for each symbol."""
    if len(levels) == 1:
        return [table]
    fields = max(levels, key=lambda level: len({name for name in level if has_role(name)}) + _prices_in(level))
    others = [level for level in levels if level is not fields]
    symbols = max(others, key=lambda level: len({name for name, role in zip(level, fields, strict=True) if role}))
    shared = [at for at, pair in enumerate(zip(fields, symbols, strict=True)) if not all(pair)]
    groups: dict[str, list[int]] = {}
    for at, symbol in enumerate(symbols):
        if at not in shared:
            groups.setdefault(symbol, []).append(at)
    names = [role or symbol for role, symbol in zip(fields, symbols, strict=True)]
    if not groups or not all(_prices_in([fields[at] for at in group]) for group in groups.values()):
        return [replace(table, names=names)]  # the other level holds units or headings, not symbols
    tables = []
    for symbol, group in groups.items():
        kept = sorted(shared + group)
        columns = [table.columns[at] for at in kept]
        tables.append(replace(table, names=[names[at] for at in kept], columns=columns, symbol=symbol))
    return tables


def clean_name(name: str) -> str:
    """A column's name, or "" for one that pandas made up."""
    name = " ".join(name.replace("\ufeff", "").split())
    return "" if re.fullmatch(r"Unnamed: \d+(_level_\d+)?|__index_level_\d+__", name) else name


def _prices_in(names: list[str]) -> bool:
    return any(fits(name, *PRICES, "adj_close") for name in names)
