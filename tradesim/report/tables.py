"""Formats the tables of the HTML report, such as the metrics and the monthly returns, as cells of text."""

import calendar
import math
import re
from collections.abc import Mapping
from datetime import UTC, tzinfo
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.percentages import huge_percent
from tradesim.report.colours import curve_colours
from tradesim.report.contents import Exhibit, Report

MAX_ROWS = 5000
ROWS_UNFOLDED = 20  # A longer table shows this many rows until the reader asks for all.
# The title and the number format of each known column.
COLUMNS = {
    "total_return": ("Total return", "+z,.2%"),
    "cagr": ("Return a year", "+z,.2%"),
    "yearly_return": ("Return a year", "+z,.2%"),
    "volatility": ("Volatility a year", ",.1%"),
    "sharpe": ("Sharpe ratio", ".2f"),
    "probabilistic_sharpe": ("P(Sharpe\N{NO-BREAK SPACE}>\N{NO-BREAK SPACE}0)", ".1%"),
    "luckiest_sharpe": ("Sharpe of the luckiest", ".2f"),
    "deflated_sharpe": ("Deflated Sharpe", ".2f"),
    "overfitting_probability": ("P(overfitting)", ".2f"),
    "max_drawdown": ("Worst drawdown", ".2%"),
    "yearly_turnover": ("Turnover a year", ",.1f"),
    "trades": ("Trades", ",.0f"),
    "exposure": ("Time in market", ".0%"),
    "gross_exposure": ("Gross exposure", ".0%"),
    "mean_weight": ("Mean weight", "+.2%"),
    "profit": ("Profit", "+,.2f"),
    "max_leverage": ("Greatest leverage", ",.2f"),
    "costs": ("Costs", ",.2f"),
    "win_rate": ("Won", ".0%"),
    "return_bps": ("bp a bar", "+.2f"),
    **{name: (name.capitalize(), "") for name in ("symbol", "side", "peak", "trough", "recovered", "bars", "seed")},
    **{name: (name.capitalize(), "") for name in ("fold", "train", "validation", "test", "trial", "error")},
    **{name: (name.capitalize(), "") for name in ("kind", "version", "reason")},
    "timestamp": ("Time", ""),
}
MAIN_METRICS = (
    *("total_return", "cagr", "volatility", "sharpe", "probabilistic_sharpe", "max_drawdown"),
    *("yearly_turnover", "trades", "exposure", "gross_exposure", "costs"),
)
INTERVALS = {"total_return": ("return_interval", "+z,.0%"), "sharpe": ("sharpe_interval", ".2f")}


class Cell(NamedTuple):
    """One cell of a table in the HTML report."""

    text: str
    numeric: bool = True  # Numbers are aligned to the right.
    detail: str = ""  # is shown small, below the text
    heat: float = 0.0  # its shading, from −1 for the worst loss to 1 for the best gain
    colour: str = ""  # of the line that the row describes
    symbol: str | None = None  # Clicking the cell charts this symbol.
    zoom: tuple[float, float] | None = None  # Clicking the cell zooms to these times, in milliseconds since 1970.


class Table(NamedTuple):
    """A table whose cells are formatted."""

    header: list[Cell]
    rows: list[list[Cell]]
    folded: range = range(0)  # the rows that are hidden until the reader asks for all
    note: str = ""


def from_exhibit(exhibit: Exhibit, clock: tzinfo = UTC) -> Table | None:
    """Format an exhibit's table, with times in the zone `clock`, or return None if it is empty."""
    if exhibit.table.empty:
        return None
    frame, note = _cut_short(exhibit)
    formats = COLUMNS | dict(exhibit.formats)
    header = []
    columns = []
    for name, values in frame.items():
        title, style = formats.get(name, (str(name), ""))
        cells = [_cell(value, style, clock) for value in values]
        if name == "symbol":
            cells = [cell._replace(symbol=cell.text or None) for cell in cells]
        header.append(Cell(title, cells[0].numeric))
        columns.append(cells)
    if exhibit.zoom is not None:
        header.append(Cell(""))
        columns.append(_zoom_cells(frame, *exhibit.zoom))

    folded = range(0)
    if len(frame) > 1.5 * ROWS_UNFOLDED:
        half = ROWS_UNFOLDED // 2
        folded = range(half, len(frame) - half) if exhibit.is_ranking else range(ROWS_UNFOLDED, len(frame))
    return Table(header, [list(row) for row in zip(*columns, strict=True)], folded, note)


def _cut_short(exhibit: Exhibit) -> tuple[pd.DataFrame, str]:
    """Return no more than `MAX_ROWS` rows of the exhibit's table, and a sentence that says so if any are left out."""
    table = exhibit.table
    if len(table) <= MAX_ROWS:
        return table, ""
    if exhibit.is_ranking:
        half = MAX_ROWS // 2
        ends = pd.concat([table.head(half), table.tail(half)])
        return ends, f"These are the first and the last {half:,} of {len(table):,} rows."
    return table.head(MAX_ROWS), f"These are the first {MAX_ROWS:,} of {len(table):,} rows."


def _zoom_cells(frame: pd.DataFrame, start_column: str, end_column: str) -> list[Cell]:
    """Return a button for each row, which zooms to the times in two of its columns, and charts any symbol it names."""
    symbols = frame["symbol"] if "symbol" in frame else [None] * len(frame)
    cells = []
    for start, end, symbol in zip(frame[start_column], frame[end_column], symbols, strict=True):
        end_ms = end.value / 1e6 if isinstance(end, pd.Timestamp) else math.inf  # A trade that is open has no end.
        cells.append(Cell("Zoom", symbol=symbol or None, zoom=(start.value / 1e6, end_ms)))
    return cells


def metrics(report: Report) -> Table | None:
    """Return the main table, with a row of figures for the policy and for each baseline."""
    if not report.metrics:
        return None
    keys = [key for key in MAIN_METRICS if any(key in row for row in report.metrics.values())]
    if "gross_exposure" in keys and "exposure" in keys:
        keys.remove("exposure")  # A portfolio is nearly always in the market, so its gross exposure says more.
    colours = curve_colours(report.name, report.baselines)
    rows = []
    for name, figures in report.metrics.items():
        label = Cell(name, numeric=False, detail=report.descriptions.get(name, ""), colour=colours.get(name, ""))
        rows.append([label, *(_metric_cell(figures, key) for key in keys)])
    titles = (COLUMNS[key][0].replace("a year", "a\N{NO-BREAK SPACE}year") for key in keys)
    return Table([Cell("", numeric=False), *map(Cell, titles)], rows)


def _metric_cell(figures: Mapping[str, Any], key: str) -> Cell:
    """Return the cell of one metric, with its 95% interval, or a portfolio's net exposure, below it."""
    detail = ""
    if key in INTERVALS:
        interval_key, style = INTERVALS[key]
        ends = figures.get(interval_key) or ()
        if key == "total_return" and ends and ends[1] - ends[0] < 0.2:
            style = "+.1%"
        detail = " to ".join(figure(end, style) for end in ends)
    elif key == "gross_exposure":
        detail = f"net {figure(figures.get('net_exposure'), '+z.0%')}"
    return Cell(figure(figures.get(key), COLUMNS[key][1]), detail=detail)


def period_returns(equity: pd.Series, periods: np.ndarray) -> pd.Series:
    """Return the equity curve's return in each period, such as a month. `periods` numbers the period of each bar."""
    closes = equity.groupby(periods).last()
    previous_closes = closes.shift(fill_value=equity.iloc[0])
    return (closes / previous_closes - 1).fillna(0)  # A ruined account returns nothing.


def monthly(report: Report) -> Table | None:
    """Return a table of returns with a row for each year and a shaded cell for each month."""
    if report.equity is None:
        return None
    times = report.equity.index.tz_convert(report.clock)
    months = np.asarray(12 * times.year + times.month - 1)
    by_month = period_returns(report.equity, months)
    by_year = period_returns(report.equity, months // 12)
    full_heat_return = by_month.abs().quantile(0.95) or 1.0

    def month_cell(month: int) -> Cell:
        if month not in by_month:
            return Cell("")
        heat = float(np.clip(by_month[month] / full_heat_return, -1, 1))
        return Cell(figure(by_month[month], "+z,.1%"), heat=round(heat, 2))

    rows = []
    for year, year_return in by_year.items():
        month_cells = map(month_cell, range(12 * year, 12 * year + 12))
        rows.append([Cell(str(year), numeric=False), *month_cells, Cell(figure(year_return, "+z,.1%"))])
    header = [Cell("", numeric=False), *map(Cell, calendar.month_abbr[1:]), Cell("Year")]
    folded = range(ROWS_UNFOLDED, len(rows)) if len(rows) > 1.5 * ROWS_UNFOLDED else range(0)
    return Table(header, rows, folded)


def _cell(value: Any, style: str, clock: tzinfo) -> Cell:
    """Format one value as a cell. `style` is its column's format for numbers, or "" if the column has none."""
    if isinstance(value, tuple | list) and style:
        return Cell(" to ".join(figure(end, style) for end in value))
    if isinstance(value, pd.Timestamp):
        return Cell(show_time(value, clock), numeric=False)
    if isinstance(value, str | bool | tuple | list):
        return Cell(str(value), numeric=False)
    default_style = "," if isinstance(value, int) else ".4g"
    return Cell(figure(value, style or default_style))


def show_time(time: pd.Timestamp, clock: tzinfo) -> str:
    """Return a time in the zone `clock` as text, without its seconds or its time of day if those are zero."""
    return f"{time.tz_convert(clock):%Y-%m-%d %H:%M:%S}".removesuffix(":00").removesuffix(" 00:00")


def figure(value: Any, style: str) -> str:
    """Format a number for a table. A large one loses its decimals and a huge one is shortened, to stay narrow."""
    if pd.isna(value):
        return "n/a"
    is_percent = style.endswith("%")
    size = abs(100 * value) if is_percent else abs(value)
    if is_percent and (bound := huge_percent(value)):
        return bound
    if size >= 1e11:
        return f"{value:.2e}"
    if size >= 1000:
        style = re.sub(r"\.\d(?=[f%])", ".0", style)
    return format(value, style)
