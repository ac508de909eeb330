"""Defines the charts of the whole account that share the report's time axis. `scripts/panes.js` draws them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.report.colours import curve_colours
from tradesim.report.contents import Report, nanoseconds
from tradesim.report.drawdowns import depths
from tradesim.report.packing import MONEY, RATIO

MAX_HOLDERS = 30  # The smallest of any more are added up in one row.
HEAT_ROW_PIXELS = 15
AXIS_PIXELS = 28  # what a chart needs above and below its plot


class Line(NamedTuple):
    """One series of a pane, with a value for each bar. In a heat map, it is one row."""

    name: str
    values: np.ndarray
    colour: str = ""
    style: str = "thin"  # "bold", "thin", "faint", "area" or "bars"
    in_tooltip: bool = True


class Pane(NamedTuple):
    """One chart on the shared time axis."""

    key: str  # its id in the page
    kind: str  # "equity", "lines" or "heat", which chooses the script's class that draws it
    title: str
    height: int  # in pixels
    number_format: str  # one of `FORMATS` in scripts/format.js
    lines: Sequence[Line]
    note: str = ""

    @property
    def fraction_bits(self) -> int:
        """The precision in which the pane's values are stored."""
        return MONEY if self.number_format == "money" else RATIO


def account_panes(report: Report, equity: pd.Series) -> list[Pane]:
    """Return the panes for which the report has data, from top to bottom."""
    drawdown = Line("drawdown", depths(equity.to_numpy()), "loss", "area")
    drawdown_title = "Drawdown of the mean curve" if report.seeds else "Drawdown"
    return [
        _equity_pane(report, equity),
        Pane("drawdown", "lines", drawdown_title, 120, "percent", [drawdown]),
        *_capital_panes(report, equity),
        *_exposure_panes(report),
        *_risk_panes(report),
        *_positions_panes(report),
    ]


def _of_first_seed(title: str, report: Report) -> str:
    """Return the title of a chart of one backtest, which says which one it is if there are several seeds."""
    return f"{title} (first seed)" if report.seeds else title


def position_format(report: Report) -> str:
    """Return the name of the format in which the report's positions and targets are shown."""
    return "weight" if report.positions_are_weights else "signed"


def _equity_pane(report: Report, equity: pd.Series) -> Pane:
    """Return the pane with the equity of the policy, of each baseline and of each seed."""
    colours = curve_colours(report.name, report.baselines)

    def curve(name: str, values: pd.Series, style: str) -> Line:
        label = f"{name} (mean of {report.averaged[name]})" if name in report.averaged else name
        return Line(label, values.to_numpy(), colours[name], style)

    lines = [curve(report.name, equity, "bold")]
    if report.seeds:
        first, *others = report.seeds
        lines.append(Line("first seed", first.to_numpy(), "first-seed"))
        lines += [Line("other seeds", seed.to_numpy(), "seeds", "faint", in_tooltip=False) for seed in others]
    lines += [curve(name, values, "thin") for name, values in report.baselines.items()]
    title = f"Equity, mean of {report.accounts:,} accounts" if report.accounts > 1 else "Equity"
    return Pane("equity", "equity", title, 300, "money", lines)


def _exposure_panes(report: Report) -> list[Pane]:
    """Return the panes of gross and net exposure and of turnover, if the report has several symbols."""
    if report.exposure is None:
        return []
    gross, net, turnover = (report.exposure[name].to_numpy() for name in ("gross", "net", "turnover"))
    exposures = [Line("gross", gross, "gross"), Line("net", net, "net")]
    exposure_note = "Gross is longs plus shorts, and net is longs less shorts, over equity."
    traded = [Line("turnover", turnover, "turnover", "bars")]
    turnover_note = "The value traded in each bar, over equity at the close before."
    return [
        Pane("exposure", "lines", _of_first_seed("Exposure", report), 130, "percent", exposures, exposure_note),
        Pane("turnover", "lines", _of_first_seed("Turnover", report), 96, "percent", traded, turnover_note),
    ]


def _risk_panes(report: Report) -> list[Pane]:
    """Return the panes of a portfolio's volatility and beta, each predicted and realised."""
    risk = report.risk
    if risk is None:
        return []

    def lines(measure: str) -> list[Line]:
        kinds = ("predicted", "realised")
        return [Line(f"{kind} {measure}", risk[f"{kind}_{measure}"].to_numpy(), f"{kind}-{measure}") for kind in kinds]

    volatility_title = _of_first_seed("Volatility a year", report)
    volatility_note = "The prediction is for the weights at that close. The realised figure looks back, so it lags."
    beta_title = _of_first_seed("Beta to the market", report)
    beta_note = "At a beta of 0.5, the portfolio tends to gain 0.5% when the market gains 1%."
    return [
        Pane("volatility", "lines", volatility_title, 130, "percent", lines("volatility"), volatility_note),
        Pane("beta", "lines", beta_title, 110, "ratio", lines("beta"), beta_note),
    ]


def _positions_panes(report: Report) -> list[Pane]:
    """Return the heat map of the positions in the symbols that matter most, if the report has several."""
    if report.positions is None:
        return []
    shown = report.positions.shape[1]
    note = "Blue is long and red is short. Click a row to chart that symbol."
    if shown < len(report.symbols):
        which = "largest" if report.positions_are_weights else "best and worst"
        note += f" These are the {shown} {which} of {len(report.symbols):,} symbols."
    title = _of_first_seed("Weights" if report.positions_are_weights else "Positions", report)
    return [_heat_map("positions", title, position_format(report), report.positions, note)]


def _capital_panes(report: Report, equity: pd.Series) -> list[Pane]:
    """Return the heat map of each policy's share of a paper-trading account, if the report has one."""
    if report.allocation is None:
        return []
    changes = report.allocation.astype({"holder": str})
    holders = changes["holder"].unique()
    shares = changes.pivot_table("share", "timestamp", "holder", "last")[holders].ffill()
    if len(holders) > MAX_HOLDERS:
        smallest = shares.max().nsmallest(len(holders) - MAX_HOLDERS + 1).index
        shares = shares.drop(columns=smallest).assign(others=shares[smallest].sum(axis=1))
    at_each_bar = shares.set_axis(nanoseconds(shares.index)).reindex(nanoseconds(equity.index), method="ffill")
    note = "A stronger blue is a larger share."
    return [_heat_map("capital", "Who held the capital", "percent", at_each_bar.fillna(0), note)]


def _heat_map(key: str, title: str, number_format: str, table: pd.DataFrame, note: str) -> Pane:
    """Return a heat map with a row for each of the table's columns."""
    rows = [Line(str(name), column.to_numpy()) for name, column in table.items()]
    height = AXIS_PIXELS + max(HEAT_ROW_PIXELS * len(rows), 3 * HEAT_ROW_PIXELS)
    return Pane(key, "heat", title, height, number_format, rows, note)
