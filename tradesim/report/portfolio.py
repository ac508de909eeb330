"""A portfolio's charts. Each keeps to the symbols that matter most, so that it can be read however many there are."""

import numpy as np
import pandas as pd

from tradesim.report.charts import BLUE, GREEN, GREY, RED, Chart, Json, line, numbers, plain_text, time_labels
from tradesim.report.contents import Report

MAX_SYMBOLS, MAX_COLUMNS, ROW_PIXELS = 40, 260, 15


def weights(report: Report) -> list[Chart]:
    if report.weights is None:
        return []
    sizes = report.weights.abs().mean()
    table = _in_columns(report.weights[sizes.nlargest(MAX_SYMBOLS).index])
    reach = float(np.quantile(table.abs(), 0.99)) or 1.0
    trace: Json = {"type": "heatmap", "x": time_labels(table.index), "y": [*map(plain_text, table.columns)]}
    trace |= {"z": [numbers(column.round(5)) for _, column in table.items()], "zmin": -reach, "zmax": reach}
    trace |= {
        "colorscale": [[0, RED], [0.5, "#ffffff"], [1, BLUE]],
        "colorbar": {"tickformat": ".2~%", "thickness": 10},
    }
    trace["hovertemplate"] = "%{y}, %{x}: %{z:.2%}<extra></extra>"
    note = "Blue is long and red is short."
    if len(table) < len(report.weights):
        note += f" Each column is the mean of about {len(report.weights) / len(table):,.0f} bars."
    if table.shape[1] < len(sizes):
        share = sizes[table.columns].sum() / (sizes.sum() or 1)
        note += f" These are the {table.shape[1]} largest of {len(sizes):,} symbols, and {share:.0%} of the exposure."
    return [Chart([trace], by_name(table.shape[1]), note=note)]


def exposure(report: Report) -> list[Chart]:
    if report.weights is None or report.turnover is None:
        return []
    gross, net = report.weights.abs().sum(axis=1), report.weights.sum(axis=1)
    traces = [line(gross, "gross", color=BLUE, width=1.2), line(net, "net", color=GREEN, width=1.2)]
    traded = _in_columns(report.turnover.to_frame("turnover"))["turnover"]
    bars = {
        "type": "bar",
        "x": time_labels(traded.index),
        "y": numbers(traded),
        "name": "turnover",
        "marker": {"color": GREY},
    }
    axis = {"tickformat": ".2~%", "rangemode": "tozero", "zeroline": True}
    return [
        Chart(traces, {"yaxis": axis, "height": 220}),
        Chart([bars], {"yaxis": axis, "height": 150}, note="The value traded in a bar, over equity."),
    ]


def profits(report: Report) -> list[Chart]:
    if report.profits is None:
        return []
    table, note = report.profits.sort_values("profit", ascending=False), "Profits are after costs."
    if len(table) > MAX_SYMBOLS:
        half = MAX_SYMBOLS // 2
        note += f" These are the {half} best and the {half} worst. The other {len(table) - 2 * half:,} made"
        note += f" {table['profit'].iloc[half:-half].sum():+,.2f} together."
        table = pd.concat([table.head(half), table.tail(half)])
    bars = {"type": "bar", "orientation": "h", "y": [*map(plain_text, table.index)]}
    traces = [
        bars | {"x": numbers(table[name]), "name": name, "marker": {"color": colour}}
        for name, colour in (("profit", BLUE), ("costs", "#d98a12"))
    ]
    return [Chart(traces, by_name(len(table)) | {"xaxis": {"zeroline": True, "showgrid": True}}, note=note)]


def _in_columns(table: pd.DataFrame) -> pd.DataFrame:
    groups = np.arange(len(table)) // -(-len(table) // MAX_COLUMNS)
    return table.groupby(groups).mean().set_axis(table.index[np.diff(groups, prepend=-1) > 0])


def by_name(count: int) -> Json:
    axis = {"type": "category", "autorange": "reversed", "dtick": 1, "showgrid": False, "tickfont": {"size": 10}}
    return {"yaxis": axis, "height": max(90 + ROW_PIXELS * count, 200), "hovermode": "closest"}
