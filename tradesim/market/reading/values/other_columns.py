"""Parses the columns beside the time, the symbol and the prices: volume, features, events, and any other numbers."""

import numpy as np
import pandas as pd

from tradesim.market.reading.columns import LabelledTable
from tradesim.market.reading.columns.column import Column, columns_for_role
from tradesim.market.reading.columns.roles import Roles
from tradesim.market.reading.notation.cells import example_texts, is_numeric
from tradesim.market.reading.notation.names import has_role, matches_role
from tradesim.market.reading.notation.numbers import looks_like_number, parse_booleans, parse_numbers
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import is_feature
from tradesim.market.reading.values.prices import refuse_unreadable
from tradesim.market.settings import ADJUSTMENTS, CONTRACT, DELISTED, OPEN_UNKNOWN, OPTIONAL

MONEY_VOLUME_TOLERANCE = 0.05  # a volume in money is within this fraction of the volume in units times the close
_SPLIT_RATIO = r"^\s*(?P<new>[\d.]+)\s*(?:[:/]|-?for-?)\s*(?P<old>[\d.]+)\s*$"  # 4:1, 4/1 or 4-for-1


def read_volume(roles: Roles, close: pd.Series, decimal_mark: str, report: ReadReport) -> pd.Series:
    """Return each bar's volume in shares or contracts, or zeros if the table has none.

    `roles` lists the columns that may hold the volume, and the one chosen is recorded in it. `close` serves to tell a
    count of shares from a traded value in money.
    """
    total = _add_up_and_down(roles.up_and_down_volume, decimal_mark, report)
    if total is not None:
        return total
    if not roles.volume_candidates:
        return pd.Series(np.zeros(len(close)), index=close.index, copy=False)

    best, *alternatives = roles.volume_candidates
    volume = _read_numbers(best.cells, "volume", decimal_mark, report)
    for column in alternatives:
        alternative, unreadable = parse_numbers(column.cells, decimal_mark)
        if unreadable.any() or not (alternative > 0).any():
            continue
        replaces_zeros = matches_role(column.name, "volume") and not (volume > 0).any()
        if replaces_zeros or _is_in_money(volume, alternative, close):
            best = column
            volume = alternative
    roles.assigned["volume"] = best
    return volume


def _add_up_and_down(columns: list[Column], decimal_mark: str, report: ReadReport) -> pd.Series | None:
    """Return the sum of TradeStation's Up and Down volumes, or None if they are absent or are not whole counts."""
    if not columns:
        return None
    counts = []
    for column in columns:
        values, unreadable = parse_numbers(column.cells, decimal_mark)
        if (unreadable | (values < 0) | (values % 1 > 0)).any():
            return None
        counts.append(values)
    up, down = columns
    report.note(f"the volume is read as {up.name!r} plus {down.name!r}, as TradeStation splits it.")
    up_volume, down_volume = counts
    return up_volume + down_volume


def _is_in_money(volume: pd.Series, units: pd.Series, close: pd.Series) -> bool:
    """Return whether `volume` is traded value (about `units` × close) and not a count of shares.

    It is False for prices near 1, where the two cannot be told apart.
    """
    distance_from_value = abs((volume / (units * close)).median() - 1)
    distance_from_units = abs((volume / units).median() - 1)
    return distance_from_value < MONEY_VOLUME_TOLERANCE and distance_from_units > 2 * MONEY_VOLUME_TOLERANCE


def add_optional_columns(
    parsed: dict[str, pd.Series], table: LabelledTable, decimal_mark: str, report: ReadReport
) -> None:
    """Parse the table's optional columns of known meaning, such as dividends, funding rates and futures contracts.

    Each is added to the dict `parsed` under its standard name.
    """
    assigned = table.roles.assigned
    for role, column in assigned.items():
        if role in (*OPTIONAL, "dividend", "split") or is_feature(role):
            parsed[role] = _read_numbers(column.cells, role, decimal_mark, report)

    unassigned = (column for column in columns_for_role(table.columns, CONTRACT) if column not in assigned.values())
    contracts = assigned.get(CONTRACT) or next(unassigned, None)
    if contracts is None:
        return
    parsed[CONTRACT] = _read_contracts(contracts.cells)
    # Numbers under another name are left unassigned, so that they are also kept under that name.
    if contracts.name == CONTRACT or not is_numeric(contracts.cells):
        assigned[CONTRACT] = contracts


def _read_contracts(cells: pd.Series) -> pd.Series:
    """Return a column that names each bar's futures contract, as floats if it is numeric, or else as categories."""
    if is_numeric(cells):
        return cells.astype(float)
    return cells.astype("string").str.strip().replace("", None).astype("category")


def add_unassigned_columns(
    parsed: dict[str, pd.Series], table: LabelledTable, decimal_mark: str, report: ReadReport
) -> None:
    """Parse the table's `feature_*` columns, and its other unrecognised columns of numbers or booleans, into `parsed`.

    Columns of text and columns without a name are left out.
    """
    left_out = []
    for column in table.columns:
        name = column.name
        if not name or column in table.roles.assigned.values():
            continue
        if is_feature(name):
            name = "feature_" + name[len("feature_") :]
            if name in parsed:
                raise report.error(f"two columns are named {name!r}. Rename or remove one.")
            parsed[name] = _read_numbers(column.cells, name, decimal_mark, report)
            continue
        values = _read_if_numbers(column.cells, name, decimal_mark, report)
        if values is None:
            left_out.append(name)
            continue
        while name in parsed or name in OPTIONAL:
            name += "_2"
        parsed[name] = values
    report.layout["left_out"] = left_out


def _read_numbers(cells: pd.Series, name: str, decimal_mark: str, report: ReadReport) -> pd.Series:
    """Return a column that must hold numbers as float64, with true and false as 1 and 0. Raise at any other text."""
    values, unreadable = parse_numbers(cells, decimal_mark)
    if unreadable.any():
        booleans = parse_booleans(cells, yes_and_no=is_feature(name))
        if booleans is not None:
            return booleans.astype(np.float64)
    refuse_unreadable(cells, unreadable, name, report)
    return values


def _read_if_numbers(cells: pd.Series, name: str, decimal_mark: str, report: ReadReport) -> pd.Series | None:
    """Return a column as numbers or booleans, or None if it holds anything else.

    If only a few of its cells are not numbers, a notice says why it was left out.
    """
    if cells.dtype.kind in "Mmc":  # timestamps, durations and complex numbers
        return None
    if is_numeric(cells):
        return cells if isinstance(cells.dtype, np.dtype) else cells.astype(np.float64)
    # A Y under a name such as "dividend" says that there was one, and must not be taken for an amount of 1.
    is_users_own = not has_role(name) and name not in (*ADJUSTMENTS, DELISTED, OPEN_UNKNOWN)
    booleans = parse_booleans(cells, yes_and_no=is_users_own)
    if booleans is not None:
        return booleans
    if matches_role(name, "split"):
        ratios = _read_split_ratios(cells, decimal_mark)
        if ratios is not None:
            return ratios
    else:
        texts = example_texts(cells)
        if texts and not any(map(looks_like_number, texts)):
            return None

    values, unreadable = parse_numbers(cells, decimal_mark)
    if values.count() > unreadable.sum() > 0:
        cell = report.quote(cells, unreadable.argmax(), ", at")
        report.note(f"left out the column {name!r}: {cell}, is not a number.")
    return None if unreadable.any() else values


def _read_split_ratios(cells: pd.Series, decimal_mark: str) -> pd.Series | None:
    """Return splits written as ratios, such as 4:1, as new units for each old one, or None if none is a ratio."""
    sides = cells.str.extract(_SPLIT_RATIO).apply(pd.to_numeric, errors="coerce")
    if not sides["new"].notna().any():
        return None
    plain_numbers, _ = parse_numbers(cells, decimal_mark)
    return (sides["new"] / sides["old"]).fillna(plain_numbers).astype(float)
