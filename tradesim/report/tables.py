"""The tables, as text ready for the page."""

import calendar
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_ROWS = 2000
COLUMNS = {
    "total_return": ("return", "+,.2%"),
    "return_interval": ("95% interval", "+,.1%"),
    "cagr": ("CAGR", "+,.2%"),
    "sharpe": ("Sharpe", ".2f"),
    "sharpe_interval": ("95% interval", ".2f"),
    "probabilistic_sharpe": ("P(Sharpe > 0)", ".1%"),
    "expected_max_sharpe": ("Sharpe of the luckiest", ".2f"),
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
    text: str
    numeric: bool = True
    heat: float = 0.0  # from −1, the worst loss, to 1


class Table(NamedTuple):
    header: list[Cell]
    rows: list[list[Cell]]
    note: str = ""


def of(frame: pd.DataFrame | None) -> Table | None:
    if frame is None or frame.empty:
        return None
    styles = [COLUMNS.get(name, (str(name), "")) for name in frame.columns]
    rows = [
        [_cell(value, style) for value, (_, style) in zip(row, styles, strict=True)]
        for row in frame.head(MAX_ROWS).itertuples(index=False)
    ]
    header = [Cell(title, cell.numeric) for (title, _), cell in zip(styles, rows[0], strict=True)]
    return Table(header, rows, f"The first {MAX_ROWS:,} of {len(frame):,} rows." * (len(frame) > MAX_ROWS))


def metrics(rows: Mapping[str, Mapping[str, Any]]) -> Table | None:
    columns = [name for name in COLUMNS if any(name in row for row in rows.values())]
    return of(pd.DataFrame([{"": name} | {key: row.get(key) for key in columns} for name, row in rows.items()]))


def costs(paid: Mapping[str, float]) -> Table | None:
    if not paid:
        return None
    rows = {**paid, "total": sum(paid.values())}
    shares = [value / rows["total"] if rows["total"] > 0 else None for value in rows.values()]
    return of(pd.DataFrame({"": list(rows), "paid": list(rows.values()), "share": shares}))


def period_returns(equity: pd.Series, periods: np.ndarray) -> pd.Series:
    """From each period's last close to the next one's. `periods` numbers the period of each bar."""
    closes = equity.groupby(periods).last()
    return (closes / closes.shift(fill_value=equity.iloc[0]) - 1).fillna(0)  # a ruined account returns nothing


def monthly(equity: pd.Series | None) -> Table | None:
    if equity is None:
        return None
    months = np.asarray(12 * equity.index.year + equity.index.month - 1)
    by_month, by_year = period_returns(equity, months), period_returns(equity, months // 12)
    hottest = by_month.abs().quantile(0.95) or 1.0

    def month(number: int) -> Cell:
        if number not in by_month:
            return Cell("")
        return Cell(figure(by_month[number], "+,.1%"), heat=round(float(np.clip(by_month[number] / hottest, -1, 1)), 2))

    rows = [
        [Cell(str(year), False), *map(month, range(12 * year, 12 * year + 12)), Cell(figure(total, "+,.1%"))]
        for year, total in by_year.items()
    ]
    return Table([Cell("", False), *map(Cell, calendar.month_abbr[1:]), Cell("year")], rows)


def _cell(value: Any, style: str) -> Cell:
    if isinstance(value, tuple | list) and style:
        return Cell(" to ".join(figure(end, style) for end in value))
    if isinstance(value, pd.Timestamp):
        return Cell(f"{value:%Y-%m-%d %H:%M}".removesuffix(" 00:00"), False)
    if isinstance(value, str | bool | tuple | list):
        return Cell(str(value), False)
    return Cell(figure(value, style or ("," if isinstance(value, int) else ".4g")))


def figure(value: Any, style: str) -> str:
    """Large figures lose their decimals, and then their digits, so that a table keeps its width."""
    if pd.isna(value):
        return "n/a"
    unit, size = ("%", abs(100 * value)) if style.endswith("%") else ("", abs(value))
    if size >= 1e9:
        return f"{math.copysign(size, value):.2e}{unit}"
    return format(value, re.sub(r"\.\d(?=[f%])", ".0", style) if size >= 1000 else style)
