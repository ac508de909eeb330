"""The table of unparsed cells that every format is read into."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from tradesim.market.reading.notation.names import is_header_name, matches_role
from tradesim.market.settings import PRICES


@dataclass(frozen=True)
class RawTable:
    """A table as its file holds it, before the reader has decided what any column means."""

    name: str  # of the file, for messages
    names: list[str]  # of the columns, with "" for each that has none
    columns: list[pd.Series]  # each is indexed by row number, from 0
    layout: dict[str, Any]  # the format, the separator and so on, as `tradesim data inspect` shows them
    first_line: int | None = None  # the line that holds row 0, in a text file
    symbol: str | None = None  # a symbol named outside the rows: in a header line, a JSON key or a partition folder
    zone: str | None = None  # a time zone named outside the rows, in a title
    attrs: dict[str, Any] = field(default_factory=dict)  # of a DataFrame, where an earlier reading leaves its record
    index_columns: int = 0  # how many of the first columns were a DataFrame's index
    unterminated_column: int | None = None  # the column in which text ends without a line break, so perhaps cut short

    @property
    def separator(self) -> str:
        """Return the character between the fields of delimited text, or "" for any other format."""
        return self.layout.get("separator") or ""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0


def split_by_symbol(table: RawTable, levels: list[list[str]]) -> list[RawTable]:
    """Return one table for each symbol, if the columns are named by both a field and a symbol, as yfinance's are.

    `levels` holds one list of column names for each level of the header, in any order. Otherwise return one table.
    """
    if len(levels) == 1:
        return [table]
    fields = max(levels, key=lambda level: len(set(filter(is_header_name, level))) + _names_a_price(level))

    def distinct_names_beside_fields(level: list[str]) -> int:
        """Count this header row's distinct labels, in the columns that have a field name such as Close.

        The row with the most is taken to hold the symbols.
        """
        return len({name for name, field_name in zip(level, fields, strict=True) if field_name})

    symbols = max((level for level in levels if level is not fields), key=distinct_names_beside_fields)

    names = []
    shared_positions = []  # of columns, such as the time, that lack a field or a symbol and so belong to all
    positions_by_symbol: dict[str, list[int]] = {}
    for position, (field_name, symbol) in enumerate(zip(fields, symbols, strict=True)):
        names.append(field_name or symbol)
        if field_name and symbol:
            positions_by_symbol.setdefault(symbol, []).append(position)
        else:
            shared_positions.append(position)
    groups = [[fields[position] for position in positions] for positions in positions_by_symbol.values()]
    if not groups or not all(map(_names_a_price, groups)):
        return [replace(table, names=names)]  # the other level holds units or headings, not symbols

    tables = []
    for symbol, positions in positions_by_symbol.items():
        kept = sorted(shared_positions + positions)
        kept_names = [names[position] for position in kept]
        kept_columns = [table.columns[position] for position in kept]
        tables.append(replace(table, names=kept_names, columns=kept_columns, symbol=symbol))
    return tables


def clean_name(name: str) -> str:
    """Return a column name with its spaces tidied, or "" if pandas made it up, as it does "Unnamed: 0"."""
    name = " ".join(name.replace("\ufeff", "").split())
    return "" if re.fullmatch(r"Unnamed: \d+(_level_\d+)?|__index_level_\d+__", name) else name


def _names_a_price(names: list[str]) -> bool:
    """Return whether any of these column names is that of an open, high, low, close or adjusted close."""
    return any(matches_role(name, *PRICES, "adj_close") for name in names)
