"""Formats the tables of the HTML report, such as metrics, costs and monthly returns, as cells of text."""

import calendar
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_ROWS = 2000
# The title and the format of each known column, in the order in which metrics are shown.
COLUMNS = {
    "total_return": ("return", "+,.2%"),
    "return_interval": ("95% interval", "+,.1%"),
    "cagr": ("CAGR", "+,.2%"),
    "sharpe": ("Sharpe", ".2f"),
    "sharpe_interval": ("95% interval", ".2f"),
    "probabilistic_sharpe": ("P(Sharpe > 0)", ".1%"),
    "luckiest_sharpe": ("Sharpe of the luckiest", ".2f"),
    "deflated_sharpe": ("deflated Sharpe", ".2f"),
    "overfitting_probability": ("P(overfitting)", ".2f"),
    "max_drawdown": ("drawdown", ".2%"),
    "turnover": ("turnover", ",.1f"),
    "trades": ("trades", ",.0f"),
    "exposure": ("exposure", ".0%"),
    "gross_exposure": ("gross", ".0%"),
    "net_exposure": ("net", "+.0%"),
    "mean_weight": ("mean weight", "+.2%"),
    "profit": ("profit", "+,.2f"),
    "max_leverage": ("greatest leverage", ",.2f"),
    "costs": ("costs", ",.2f"),
    "benchmark_return": ("holding the market", "+,.2%"),
    "win_rate": ("won", ".0%"),
    "paid": ("paid", ",.2f"),
    "share": ("share", ".0%"),
    "return_bps": ("bp a bar", "+.2f"),
}


class Cell(NamedTuple):
    """One cell of a table in the HTML report: its formatted text, its alignment, and its gain or loss shading."""

    text: str
    numeric: bool = True  # Numbers are aligned to the right.
    heat: float = 0.0  # its shading, from −1 for the worst loss to 1 for the best gain


class Table(NamedTuple):
    """A table whose cells are formatted, with a note to show below it."""

    header: list[Cell]
    rows: list[list[Cell]]
    note: str = ""


def from_frame(frame: pd.DataFrame | None) -> Table | None:
    """Format a DataFrame as a table, or return None if it is empty. A very long one is cut short, with a note."""
    if frame is None or frame.empty:
        return None
    titles, styles = zip(*(COLUMNS.get(name, (str(name), "")) for name in frame.columns), strict=True)
    rows = [list(map(_cell, row, styles)) for row in frame.head(MAX_ROWS).itertuples(index=False)]
    header = [Cell(title, cell.numeric) for title, cell in zip(titles, rows[0], strict=True)]
    note = f"The first {MAX_ROWS:,} of {len(frame):,} rows." if len(frame) > MAX_ROWS else ""
    return Table(header, rows, note)


def metrics(rows: Mapping[str, Mapping[str, Any]]) -> Table | None:
    """Return a formatted table of performance metrics, with a row for each named policy or baseline in `rows`."""
    columns = [key for key in COLUMNS if any(key in row for row in rows.values())]
    records = [{"": name} | {key: row.get(key) for key in columns} for name, row in rows.items()]
    return from_frame(pd.DataFrame(records))


def costs(paid: Mapping[str, float]) -> Table | None:
    """Return a table of the money paid for each kind of cost, and its share of the total."""
    if not paid:
        return None
    total = sum(paid.values())
    rows = {**paid, "total": total}
    shares = [amount / total if total > 0 else None for amount in rows.values()]
    return from_frame(pd.DataFrame({"": list(rows), "paid": list(rows.values()), "share": shares}))


def period_returns(equity: pd.Series, periods: np.ndarray) -> pd.Series:
    """Return the equity curve's return in each period, such as a month. `periods` numbers the period of each bar."""
    closes = equity.groupby(periods).last()
    previous_closes = closes.shift(fill_value=equity.iloc[0])
    return (closes / previous_closes - 1).fillna(0)  # A ruined account returns nothing.


def monthly(equity: pd.Series | None) -> Table | None:
    """Return a table of returns with a row for each year and a shaded cell for each month."""
    if equity is None:
        return None
    months = np.asarray(12 * equity.index.year + equity.index.month - 1)
    by_month = period_returns(equity, months)
    by_year = period_returns(equity, months // 12)
    full_heat_return = by_month.abs().quantile(0.95) or 1.0

    def month_cell(month: int) -> Cell:
        if month not in by_month:
            return Cell("")
        heat = float(np.clip(by_month[month] / full_heat_return, -1, 1))
        return Cell(figure(by_month[month], "+,.1%"), heat=round(heat, 2))

    rows = []
    for year, year_return in by_year.items():
        month_cells = map(month_cell, range(12 * year, 12 * year + 12))
        rows.append([Cell(str(year), numeric=False), *month_cells, Cell(figure(year_return, "+,.1%"))])
    header = [Cell("", numeric=False), *map(Cell, calendar.month_abbr[1:]), Cell("year")]
    return Table(header, rows)


def _cell(value: Any, style: str) -> Cell:
    """Format one value as a cell. `style` is its column's format for numbers, or "" if the column has none."""
    if isinstance(value, tuple | list) and style:
        return Cell(" to ".join(figure(end, style) for end in value))
    if isinstance(value, pd.Timestamp):
        return Cell(f"{value:%Y-%m-%d %H:%M}".removesuffix(" 00:00"), numeric=False)
    if isinstance(value, str | bool | tuple | list):
        return Cell(str(value), numeric=False)
    default_style = "," if isinstance(value, int) else ".4g"
    return Cell(figure(value, style or default_style))


def figure(value: Any, style: str) -> str:
    """Format a number for a table. A large one loses its decimals and a huge one gets an exponent, to stay narrow."""
    if pd.isna(value):
        return "n/a"
    is_percent = style.endswith("%")
    size = abs(100 * value) if is_percent else abs(value)
    if size >= 1e9:
        return f"{math.copysign(size, value):.2e}" + ("%" if is_percent else "")
    if size >= 1000:
        style = re.sub(r"\.\d(?=[f%])", ".0", style)
    return format(value, style)
