"""The fourth stage of reading bars: parses the cells of identified columns into times, symbols and numbers.

Rows keep their order, and are not yet checked.
"""

import re
from pathlib import PurePath
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from tradesim.market.reading.columns import LabelledTable
from tradesim.market.reading.notation.cells import is_numeric, true_for_most
from tradesim.market.reading.notation.decimal_mark import find_decimal_mark
from tradesim.market.reading.notation.names import matches_role
from tradesim.market.reading.notation.times import zone_in_label
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import CONVERTED, LIKELY_CLOSE, STAMPS, ZONE, standard_frame, zones_from_attribute
from tradesim.market.reading.values.other_columns import add_optional_columns, add_unassigned_columns, read_volume
from tradesim.market.reading.values.prices import read_prices
from tradesim.market.reading.values.returns import read_returns
from tradesim.market.reading.values.symbols import read_symbols
from tradesim.market.reading.values.times import read_times
from tradesim.market.settings import PRICES, ReadSettings

_NINJATRADER_TIME = re.compile(r"\d{8} \d{6}")


class TableBars(NamedTuple):
    """The bars of one table, parsed but not yet checked or sorted."""

    bars: pd.DataFrame
    has_symbols: bool  # whether the data named its symbols. If not, the bars have the default symbol
    path: PurePath  # of the table's file


def read_values(table: LabelledTable, path: PurePath, settings: ReadSettings, report: ReadReport) -> TableBars:
    """Parse a table whose columns are identified into bars with UTC timestamps, symbols, and numeric prices and volume.

    The table's raw cells are deleted, to free their memory early.
    """
    assigned = table.roles.assigned
    decimal_mark = settings.decimal or _find_decimal_mark(table, report)
    if not is_numeric(assigned["close"].cells):
        report.layout["decimal"] = decimal_mark

    # Prices come first, since reading them drops the rows that have none from every column.
    columns = read_prices(table, read_returns(assigned, decimal_mark, settings, report), decimal_mark, report)
    columns["symbol"] = read_symbols(table, report)
    columns["timestamp"], zones = _read_timestamps(table, columns["symbol"].array, settings, report)
    columns["volume"] = read_volume(table.roles, columns["close"], decimal_mark, report)
    report.stamp_evidence.add(_stamp_evidence(table, columns["volume"]))
    add_optional_columns(columns, table, decimal_mark, report)
    report.layout["columns"] = {
        role: column.name or f"column {column.position + 1}" for role, column in assigned.items()
    }
    add_unassigned_columns(columns, table, decimal_mark, report)

    for column in table.columns:
        del column.cells
    pa.default_memory_pool().release_unused()
    has_symbols = "symbol" in assigned or table.raw.symbol is not None
    return TableBars(standard_frame(columns, zones), has_symbols, path)


def _find_decimal_mark(table: LabelledTable, report: ReadReport) -> str:
    """Return the table's decimal mark, judged by its prices, and then by its other columns but times and symbols."""
    assigned = table.roles.assigned
    price_positions = {assigned[role].position for role in PRICES if role in assigned}
    prices = [table.columns[position].cells for position in price_positions]
    main_columns = [assigned.get(role) for role in ("timestamp", "time", "symbol", *PRICES)]
    others = [column.cells for column in table.columns if column not in main_columns]
    return find_decimal_mark(prices, others, table.raw.separator, report)


def _read_timestamps(
    table: LabelledTable, symbols: pd.Categorical, settings: ReadSettings, report: ReadReport
) -> tuple[pd.Series, dict[str, str | None]]:
    """Return the table's timestamps in UTC, and the name of the time zone that each symbol's were written in."""
    assigned = table.roles.assigned
    column_names = " ".join(assigned[role].name for role in ("timestamp", "time") if role in assigned)
    default_zone = settings.timezone or zone_in_label(column_names) or table.raw.zone
    settings = settings.model_copy(update={"timezone": default_zone})
    clocks = assigned["time"].cells if "time" in assigned else None
    times = read_times(assigned["timestamp"].cells, clocks, symbols, settings, report)
    if not times.used_clocks:
        assigned.pop("time", None)

    earlier_zones = zones_from_attribute(table.raw.attrs.get(ZONE), symbols.categories)
    zones = {
        symbol: zone or earlier_zone
        for symbol, zone, earlier_zone in zip(symbols.categories, times.zones, earlier_zones, strict=True)
    }
    report.zone = next(iter(zones.values()), None)
    return times.utc, zones


def _stamp_evidence(table: LabelledTable, volume: pd.Series) -> str | None:
    """Return what is known about whether a table's timestamps mark each bar's open or its close.

    That is CONVERTED if `load_bars` has already moved them to the open, LIKELY_CLOSE if the vendor's format or the
    column's name suggests closing times, and otherwise None.
    """
    recorded = table.raw.attrs.get(STAMPS)
    if recorded in (CONVERTED, LIKELY_CLOSE):
        return recorded
    times = table.roles.assigned["timestamp"]
    is_tradestation = bool(table.roles.up_and_down_volume)
    # HistData has the same layout as NinjaTrader and stamps the open, but it has no volume.
    is_ninjatrader = (
        table.raw.separator == ";"
        and not any(table.raw.names)
        and true_for_most(_NINJATRADER_TIME.fullmatch, times.examples)
        and volume.any()
    )
    return LIKELY_CLOSE if is_tradestation or is_ninjatrader or matches_role(times.name, "end_time") else None
