"""A portfolio's charts of weights, exposure and profit. With many symbols, only the most important are drawn."""

import math

import numpy as np
import pandas as pd

from tradesim.report.contents import Report
from tradesim.report.traces import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Chart,
    horizontal_bars,
    line,
    numbers,
    plain_text,
    row_layout,
    time_labels,
)

MAX_SYMBOLS = 40
MAX_TIME_BINS = 260


def weights(report: Report) -> list[Chart]:
    """Return the heat map of the largest symbols' weights over time."""
    if report.weights is None:
        return []
    mean_sizes = report.weights.abs().mean()
    largest = mean_sizes.nlargest(MAX_SYMBOLS).index
    table = _mean_over_time_bins(report.weights[largest])
    colour_limit = float(np.quantile(table.abs(), 0.99)) or 1.0
    trace = {
        "type": "heatmap",
        "x": time_labels(table.index),
        "y": [plain_text(symbol) for symbol in largest],
        "z": [numbers(column.round(5)) for _, column in table.items()],
        "zmin": -colour_limit,
        "zmax": colour_limit,
        "colorscale": [[0, RED], [0.5, "#ffffff"], [1, BLUE]],
        "colorbar": {"tickformat": ".2~%", "thickness": 10},
        "hovertemplate": "%{y}, %{x}: %{z:.2%}<extra></extra>",
    }

    note = "Blue is long and red is short."
    if len(table) < len(report.weights):
        note += f" Each column is the mean of about {len(report.weights) / len(table):,.0f} bars."
    if len(largest) < len(mean_sizes):
        share = mean_sizes[largest].sum() / (mean_sizes.sum() or 1)
        note += f" These are the {len(largest)} largest of {len(mean_sizes):,} symbols,"
        note += f" and {share:.0%} of the exposure."
    return [Chart([trace], row_layout(len(largest)), note=note)]


def exposure(report: Report) -> list[Chart]:
    """Return the chart of the portfolio's gross and net exposure, and the chart of its turnover."""
    if report.weights is None or report.turnover is None:
        return []
    gross = line(report.weights.abs().sum(axis=1), "gross", color=BLUE, width=1.2)
    net = line(report.weights.sum(axis=1), "net", color=GREEN, width=1.2)
    turnover = _mean_over_time_bins(report.turnover.to_frame("turnover"))["turnover"]
    turnover_bars = {
        "type": "bar",
        "x": time_labels(turnover.index),
        "y": numbers(turnover),
        "name": "turnover",
        "marker": {"color": GREY},
    }
    axis = {"tickformat": ".2~%", "rangemode": "tozero", "zeroline": True}
    return [
        Chart([gross, net], {"yaxis": axis, "height": 220}),
        Chart([turnover_bars], {"yaxis": axis, "height": 150}, note="The value traded in a bar, over equity."),
    ]


def profits(report: Report) -> list[Chart]:
    """Return the bar chart of each symbol's profit and costs. Of many symbols, only the best and worst are drawn."""
    if report.profits is None:
        return []
    table = report.profits.sort_values("profit", ascending=False)
    note = "Profits are after costs."
    if len(table) > MAX_SYMBOLS:
        half = MAX_SYMBOLS // 2
        others = table["profit"].iloc[half:-half]
        note += f" These are the {half} best and the {half} worst."
        note += f" The other {len(others):,} made {others.sum():+,.2f} together."
        table = pd.concat([table.head(half), table.tail(half)])
    traces = [
        horizontal_bars(table["profit"], BLUE) | {"name": "profit"},
        horizontal_bars(table["costs"], ORANGE) | {"name": "costs"},
    ]
    layout = row_layout(len(table)) | {"xaxis": {"zeroline": True, "showgrid": True}}
    return [Chart(traces, layout, note=note)]


def _mean_over_time_bins(table: pd.DataFrame) -> pd.DataFrame:
    """Average runs of consecutive rows, so that few enough are left to draw. Each is labelled with its first time."""
    rows_in_bin = math.ceil(len(table) / MAX_TIME_BINS)
    bins = np.arange(len(table)) // rows_in_bin
    return table.groupby(bins).mean().set_axis(table.index[::rows_in_bin])
