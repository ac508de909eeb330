"""DataFrames as tables, whatever they keep in their index or in levels of column names."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tradesim.market.reading.aliases import has_role, rank
from tradesim.market.reading.table import Table, check_size
from tradesim.market.reading.zones import ZONE
from tradesim.market.settings import PRICES


def from_frame(frame: pd.DataFrame, name: str, layout: dict[str, Any]) -> list[Table]:
    check_size(name, *frame.shape)
    index = _index_columns(frame)
    columns = [_plain(column.reset_index(drop=True)) for _, column in frame.items()]
    levels = [[_label(label) for label in frame.columns.get_level_values(at)] for at in range(frame.columns.nlevels)]
    if all(isinstance(label, int | np.integer) and label < 1000 for label in frame.columns):  # larger ones are codes
        levels = [[""] * len(columns)]
    table = Table(name, [*index, *levels[0]], [*index.values(), *columns], index_columns=len(index), layout=layout)
    table.kept_zones = frame.attrs.get(ZONE)
    if len(levels) == 1:
        return [table]
    return split_by_symbol(
        table, [[*index, *level] if at == 0 else [""] * len(index) + level for at, level in enumerate(levels)]
    )


def split_by_symbol(table: Table, levels: list[list[str]]) -> list[Table]:
    """Columns named by a field and a symbol, in either order, make one table for each symbol."""
    fields = max(levels, key=lambda level: len({name for name in level if has_role(name)}) + _prices_in(level))
    others = [level for level in levels if level is not fields]
    symbols = max(others, key=lambda level: len({name for name, field in zip(level, fields, strict=True) if field}))
    shared = [at for at, pair in enumerate(zip(fields, symbols, strict=True)) if not all(pair)]
    groups: dict[str, list[int]] = {}
    for at, symbol in enumerate(symbols):
        if at not in shared:
            groups.setdefault(symbol, []).append(at)
    names = [field or symbol for field, symbol in zip(fields, symbols, strict=True)]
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
    return any(rank(name, role) is not None for name in names for role in (*PRICES, "adj_close"))


def _label(label: Any) -> str:
    return "" if label is None or label != label else clean_name(str(label))


def _index_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The levels of the index that say something: times, symbols, or anything with a name."""
    found = {}
    for at, label in enumerate(frame.index.names):
        level = frame.index.get_level_values(at)
        name = _label(label)
        if not name and level.dtype.kind in "iu" and (not len(level) or abs(level[0]) < 10**7):
            continue  # row numbers
        column = _plain(pd.Series(level, copy=False))
        if not name and frame.index.nlevels > 1 and column.dtype.kind == "O":
            name = "instrument"  # as pd.concat(frames, keys=symbols) leaves it
        if name not in found and not (name and name in frame.columns):
            found[name] = column
    return found


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
        return column.array.__arrow_array__().to_pandas(date_as_object=False)
    if isinstance(column.dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    return column.infer_objects() if column.dtype == object else column
