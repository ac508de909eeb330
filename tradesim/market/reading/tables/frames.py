"""DataFrames as tables, whatever they keep in their index or in levels of column names."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.market.reading.limits import check_size
from tradesim.market.reading.schema import ZONE
from tradesim.market.reading.tables.raw import RawTable, clean_name, split_by_symbol


def from_frame(frame: pd.DataFrame, name: str, form: str) -> list[RawTable]:
    check_size(name, *frame.shape)
    index = _index_columns(frame)
    columns = [*index.values(), *(_plain(column.reset_index(drop=True)) for _, column in frame.items())]
    top, *lower = ([*map(_label, frame.columns.get_level_values(at))] for at in range(frame.columns.nlevels))
    if all(isinstance(label, int | np.integer) and label < 1000 for label in frame.columns):  # larger ones are codes
        top, lower = [""] * len(top), []
    zones = frame.attrs.get(ZONE)
    table = RawTable(name, [*index, *top], columns, {"format": form}, remembered_zones=zones, index_columns=len(index))
    return split_by_symbol(table, [table.names, *([""] * len(index) + level for level in lower)])


def _label(label: Any) -> str:
    return "" if label is None or label != label else clean_name(str(label))


def _index_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """The levels of the index that say something: times, symbols, or anything with a name."""
    columns = {}
    for at, label in enumerate(frame.index.names):
        level = frame.index.get_level_values(at)
        name = _label(label)
        if not name and level.dtype.kind in "iu" and (not len(level) or abs(level[0]) < 10**7):
            continue  # row numbers
        column = _plain(pd.Series(level, copy=False))
        if not name and frame.index.nlevels > 1 and column.dtype.kind == "O":
            name = "instrument"  # as pd.concat(frames, keys=symbols) leaves it
        if name not in columns and not (name and name in frame.columns):
            columns[name] = column
    return columns


def _plain(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind == "M":
        return column.array.__arrow_array__().to_pandas(date_as_object=False)
    if isinstance(column.dtype, pd.SparseDtype):
        return column.sparse.to_dense()
    return column.infer_objects() if column.dtype == object else column
