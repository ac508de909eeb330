"""Stage 4, values: labelled columns in the standard types. Rows keep their order, and are not yet checked."""

import re
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tradesim.market.reading.columns import LabelledTable
from tradesim.market.reading.columns.column import Column, ranked
from tradesim.market.reading.columns.roles import Roles
from tradesim.market.reading.notation import numbers
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.notation.times import zone_in_label
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import CONVERTED, LIKELY_CLOSE, STAMPS, is_feature, standard_frame, zones_among
from tradesim.market.reading.values.prices import read_prices, refuse_text
from tradesim.market.reading.values.returns import read_returns
from tradesim.market.reading.values.symbols import read_symbols
from tradesim.market.reading.values.times import read_times
from tradesim.market.settings import CONTRACT, OPTIONAL, PRICES, ReadSettings


class Piece(NamedTuple):
    """The bars of one table."""

    bars: pd.DataFrame
    named: bool  # whether its symbols come from the data
    path: PurePath


def read_values(table: LabelledTable, path: PurePath, settings: ReadSettings, report: ReadReport) -> Piece:
    """Uses the table up, to free its text early."""
    origin, columns, roles, _ = table
    sure = roles.sure
    mark = settings.decimal or _decimal_mark(table, report)
    if not numbers.is_numeric(sure["close"].cells):
        report.layout["decimal"] = mark
    bars = read_prices(table, read_returns(sure, mark, settings, report), mark, report)
    bars["symbol"] = read_symbols(roles, columns, origin.symbol, report)
    bars["timestamp"], zones = _read_timestamps(table, bars["symbol"].array, settings, report)
    bars["volume"] = _read_volume(roles, bars["close"], mark, report)
    report.stamps.add(_stamps_shown(table, bars["volume"]))
    for role, column in sure.items():
        if role in (*OPTIONAL, "dividend", "split") or is_feature(role):
            bars[role] = _read_numbers(column.cells, role, mark, report)
    named = (column for column in ranked(columns, CONTRACT) if column not in sure.values())
    if contracts := sure.get(CONTRACT) or next(named, None):
        bars[CONTRACT] = _read_contracts(contracts.cells)
        if contracts.name == CONTRACT or not numbers.is_numeric(contracts.cells):
            sure[CONTRACT] = contracts
    report.layout["columns"] = {role: column.name or f"column {column.position + 1}" for role, column in sure.items()}
    _add_the_rest([column for column in columns if column.name and column not in sure.values()], bars, mark, report)
    for column in columns:
        del column.cells
    pa.default_memory_pool().release_unused()
    return Piece(standard_frame(bars, zones), "symbol" in sure or origin.symbol is not None, path)


def _decimal_mark(table: LabelledTable, report: ReadReport) -> str:
    sure = table.roles.sure
    prices = [table.columns[at].cells for at in {sure[role].position for role in PRICES if role in sure}]
    others = [c.cells for c in table.columns if c not in map(sure.get, ("timestamp", "time", "symbol", *PRICES))]
    return numbers.find_decimal_mark(prices, others, table.origin.separator, report)


def _read_timestamps(
    table: LabelledTable, symbols: pd.Categorical, settings: ReadSettings, report: ReadReport
) -> tuple[pd.Series, dict[str, str | None]]:
    """In UTC, with the zone of each symbol."""
    sure = table.roles.sure
    label = " ".join(sure[role].name for role in ("timestamp", "time") if role in sure)
    settings = settings.model_copy(update={"timezone": settings.timezone or zone_in_label(label) or table.origin.zone})
    clocks = sure["time"].cells if "time" in sure else None
    utc, stated, used_clocks = read_times(sure["timestamp"].cells, clocks, symbols, settings, report)
    if not used_clocks:
        sure.pop("time", None)
    remembered = zones_among(table.origin.remembered_zones, symbols.categories)
    zones = {symbol: new or old for symbol, new, old in zip(symbols.categories, stated, remembered, strict=True)}
    report.zone = next(iter(zones.values()), None)
    return utc, zones


def _stamps_shown(table: LabelledTable, volume: pd.Series) -> str | None:
    """Return what the table's layout, or an earlier reading, tells of which end of a bar its times mark."""
    if (remembered := table.origin.remembered.get(STAMPS)) in (CONVERTED, LIKELY_CLOSE):
        return remembered
    times = table.roles.sure["timestamp"]
    is_tradestation = bool(table.roles.volume_parts)
    # HistData shares NinjaTrader's layout and stamps the open, but has no volume.
    is_bare = table.origin.separator == ";" and not any(table.origin.names)
    is_ninjatrader = is_bare and numbers.mostly(re.compile(r"\d{8} \d{6}").fullmatch, times.examples) and volume.any()
    return LIKELY_CLOSE if is_tradestation or is_ninjatrader or fits(times.name, "end_time") else None


def _read_numbers(cells: pd.Series, name: str, mark: str, report: ReadReport) -> pd.Series:
    values, unreadable = numbers.parse_numbers(cells, mark)
    if unreadable.any() and (flags := numbers.parse_flags(cells)) is not None:
        return flags.astype(np.float64)
    refuse_text(cells, unreadable, name, report)
    return values


def _read_contracts(cells: pd.Series) -> pd.Series:
    return (
        cells.astype(float)
        if numbers.is_numeric(cells)
        else cells.astype("string").str.strip().replace("", None).astype("category")
    )


def _read_volume(roles: Roles, close: pd.Series, mark: str, report: ReadReport) -> pd.Series:
    """Of several volumes, the one that counts units traded."""
    parts = [numbers.parse_numbers(column.cells, mark) for column in roles.volume_parts]
    if parts and not any((unreadable | (part < 0) | (part % 1 > 0)).any() for part, unreadable in parts):
        up, down = roles.volume_parts
        report.note(f"the volume is read as {up.name!r} plus {down.name!r}, as TradeStation splits it.")
        return parts[0][0] + parts[1][0]
    if not roles.volumes:
        return pd.Series(np.zeros(len(close)), index=close.index, copy=False)
    best, *rest = roles.volumes
    volume = _read_numbers(best.cells, "volume", mark, report)
    for column in rest:
        other, unreadable = numbers.parse_numbers(column.cells, mark)
        if unreadable.any() or not (other > 0).any():
            continue
        stands_in = fits(column.name, "volume") and not (volume > 0).any()
        # A volume in money is about the volume in units times the price, which shows unless the price is near 1.
        is_money = abs((volume / (other * close)).median() - 1) < 0.05 < abs((volume / other).median() - 1) / 2
        if stands_in or is_money:
            best, volume = column, other
    roles.sure["volume"] = best
    return volume


def _add_the_rest(columns: list[Column], bars: dict[str, pd.Series], mark: str, report: ReadReport) -> None:
    """Features, and any other column of numbers or booleans."""
    report.layout["left_out"] = left_out = list[str]()
    for column in columns:
        if is_feature(name := column.name):
            name = "feature_" + name[len("feature_") :]
            if name in bars:
                raise report.error(f"two columns are named {name!r}. Rename or remove one.")
            bars[name] = _read_numbers(column.cells, name, mark, report)
        elif (values := _read_other(column.cells, name, mark, report)) is None:
            left_out.append(name)
        else:
            while name in bars or name in OPTIONAL:
                name += "_2"
            bars[name] = values


def _read_other(cells: pd.Series, name: str, mark: str, report: ReadReport) -> pd.Series | None:
    if cells.dtype.kind in "Mmc":
        return None
    if numbers.is_numeric(cells):
        return cells if isinstance(cells.dtype, np.dtype) else cells.astype(np.float64)
    if (flags := numbers.parse_flags(cells)) is not None:
        return flags
    if (
        (texts := numbers.examples(cells))
        and not any(map(numbers.looks_like_number, texts))
        and not fits(name, "split")
    ):
        return None
    if fits(name, "split"):  # 4:1, or 4/1
        sides = cells.str.extract(r"^\s*([\d.]+)\s*(?:[:/]|-?for-?)\s*([\d.]+)\s*$").apply(
            pd.to_numeric, errors="coerce"
        )
        if sides[0].notna().any():
            return (sides[0] / sides[1]).fillna(numbers.parse_numbers(cells, mark)[0]).astype(float)
    values, unreadable = numbers.parse_numbers(cells, mark)
    if values.count() > unreadable.sum() > 0:
        report.note(
            f"left out the column {name!r}: {report.quote(cells, unreadable.argmax(), ', at')}, is not a number."
        )
    return None if unreadable.any() else values
