"""Stage 4, values: labelled columns in the standard types. Rows keep their order, and are not yet checked."""

import unicodedata
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from tradesim.files import storable
from tradesim.market.reading.columns import LabelledTable
from tradesim.market.reading.columns.column import Column
from tradesim.market.reading.columns.roles import Roles
from tradesim.market.reading.notation import numbers
from tradesim.market.reading.notation.names import fits
from tradesim.market.reading.notation.times import zone_in_label
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, is_feature, standard_frame, zones_among
from tradesim.market.reading.values.prices import read_prices, refuse_text
from tradesim.market.reading.values.times import read_times
from tradesim.market.settings import OPTIONAL, PRICES, ReadSettings


class Piece(NamedTuple):
    """The bars of one table."""

    bars: pd.DataFrame
    named: bool  # whether its symbols come from the data
    path: PurePath


def read_values(table: LabelledTable, path: PurePath, settings: ReadSettings, report: ReadReport) -> Piece:
    """Uses the table up, to free its text early."""
    origin, columns, roles, _ = table
    sure = dict(roles.sure)
    mark = settings.decimal or _decimal_mark(table, report)
    if not numbers.is_numeric(sure["close"].cells):
        report.layout["decimal"] = mark
    bars, dropped = read_prices(table, mark, report)
    still_needed = [*roles.volumes, *(column for role, column in sure.items() if role not in PRICES)]
    for column in columns:
        if column in sure.values() and column not in still_needed:
            column.cells = bars["close"]
        column.cells = column.cells[~dropped] if dropped.any() else column.cells
    bars = {name: prices[~dropped] for name, prices in bars.items()} if dropped.any() else bars

    if "symbol" not in sure and origin.symbol is None and roles.maybe_symbol and _is_symbol(roles.maybe_symbol, sure):
        sure["symbol"] = roles.maybe_symbol
    if "symbol" in sure and sure["symbol"].cells.isna().all():
        del sure["symbol"]
    if "symbol" in sure:
        bars["symbol"] = _read_symbols(sure["symbol"].cells, report)
    else:
        lone = pd.CategoricalDtype([storable(origin.symbol or UNNAMED_SYMBOL)])
        codes = np.zeros(len(bars["close"]), np.int8)
        bars["symbol"] = pd.Series(pd.Categorical.from_codes(codes, dtype=lone, validate=False), bars["close"].index)

    symbols, clocks = bars["symbol"].array, sure["time"].cells if "time" in sure else None
    label = " ".join(sure[role].name for role in ("timestamp", "time") if role in sure)
    settings = settings.model_copy(update={"timezone": settings.timezone or zone_in_label(label) or origin.zone})
    bars["timestamp"], stated, used_clocks = read_times(sure["timestamp"].cells, clocks, symbols, settings, report)
    if not used_clocks:
        sure.pop("time", None)
    remembered = zones_among(origin.remembered_zones, symbols.categories)
    zones = {symbol: new or old for symbol, new, old in zip(symbols.categories, stated, remembered, strict=True)}
    report.zone = next(iter(zones.values()), None)

    bars["volume"], volume_column = _read_volume(roles, bars["close"], mark, report)
    sure |= {"volume": volume_column} if volume_column else {}
    for role, column in sure.items():
        if role in OPTIONAL or is_feature(role):
            bars[role] = _read_numbers(column.cells, role, mark, report)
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


def _is_symbol(labels: Column, sure: dict[str, Column]) -> bool:
    """Whether the labels tell rows of the same time apart, or are one exchange code throughout."""
    times = pd.DataFrame({role: sure[role].cells for role in ("timestamp", "time") if role in sure})
    tells_apart = times.assign(symbol=labels.cells).duplicated().sum() < times.duplicated().sum() / 2 > len(times) / 20
    return tells_apart or (labels.holds_codes() and labels.cells.nunique() == 1)


def _read_symbols(cells: pd.Series, report: ReadReport) -> pd.Series:
    symbols = cells.array if isinstance(cells.dtype, pd.CategoricalDtype) else None
    codes, labels = pd.factorize(cells) if symbols is None else (symbols.codes, symbols.categories)
    names = [str(int(name) if isinstance(name, float) and name.is_integer() else name).strip() for name in labels]
    names = [unicodedata.normalize("NFC", name) for name in names]  # an accent has two encodings
    categories = pd.Index(sorted(set(names) - {""}), dtype="str")
    if symbols is None or not categories.equals(labels) or labels.dtype != "str" or symbols.ordered:
        codes = np.append(categories.get_indexer(names), -1).astype(np.min_scalar_type(-len(categories) - 1))[codes]
        cells = pd.Series(pd.Categorical.from_codes(codes, categories, validate=False), index=cells.index)
    report.refuse("the symbol is missing at {first}. Fill it in on every row.", cells, codes < 0)
    return cells


def _read_numbers(cells: pd.Series, name: str, mark: str, report: ReadReport) -> pd.Series:
    values, unreadable = numbers.parse_numbers(cells, mark)
    if unreadable.any() and (flags := numbers.parse_flags(cells)) is not None:
        return flags.astype(np.float64)
    refuse_text(cells, unreadable, name, report)
    return values


def _read_volume(roles: Roles, close: pd.Series, mark: str, report: ReadReport) -> tuple[pd.Series, Column | None]:
    """Of several volumes, the one that counts units traded, and its column."""
    parts = [numbers.parse_numbers(column.cells, mark) for column in roles.volume_parts]
    if parts and not any((unreadable | (part < 0) | (part % 1 > 0)).any() for part, unreadable in parts):
        up, down = roles.volume_parts
        report.note(f"the volume is read as {up.name!r} plus {down.name!r}, as TradeStation splits it.")
        return parts[0][0] + parts[1][0], None
    if not roles.volumes:
        return pd.Series(np.zeros(len(close)), index=close.index, copy=False), None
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
    return volume, best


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
    if (texts := numbers.examples(cells)) and not any(map(numbers.looks_like_number, texts)):
        return None
    values, unreadable = numbers.parse_numbers(cells, mark)
    if values.count() > unreadable.sum() > 0:
        report.note(
            f"left out the column {name!r}: {report.quote(cells, unreadable.argmax(), ', at')}, is not a number."
        )
    return None if unreadable.any() else values
