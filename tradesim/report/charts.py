"""The charts of equity, drawdown, prices, seeds and training.

Each function returns its charts, or an empty list if the report lacks their data.
"""

from itertools import cycle, islice

import pandas as pd

from tradesim.report.contents import Report
from tradesim.report.thinning import evenly
from tradesim.report.traces import (
    BLUE,
    BROWN,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PINK,
    PURPLE,
    RED,
    Chart,
    Json,
    line,
    line_group,
    markers,
    points_for_each,
    shaded_periods,
    time_labels,
    value_axis,
)

MAX_SYMBOLS = 40  # that get a chart of prices
MAX_FILL_MARKERS = 600  # in one chart
MAX_RUNS = 24  # whose learning curves are drawn
LEARNING_CURVE_POINTS = 400
LEARNING_CHART_POINTS = 4000

BASELINE_COLOURS = {
    "flat": GREY,
    "buy-and-hold": ORANGE,
    "momentum": PURPLE,
    "trend": BROWN,
    "forecast": GREEN,
    "equal-weight": ORANGE,
    "inverse-volatility": PINK,
}
LOG_CURVES = {
    "validation_return_bps": "Validation return, bp a bar",
    "return_bps": "Training return, bp a bar",
    "reward": "Reward a step",
    "rollout_steps": "Rollout steps",
    "diversity": "Diversity",
    "diversity_weight": "Diversity weight",
    "entropy": "Entropy",
    "entropy_coef": "Entropy coefficient",
    "kl_coef": "KL coefficient",
}


def equity(report: Report) -> list[Chart]:
    """Return the chart of the policy's equity curve, with those of each training seed and each baseline strategy."""
    if report.equity is None:
        return []
    traces = line_group(report.seeds.values(), "each seed", color="#a9c3ea", width=1)
    for (name, curve), spare_colour in zip(report.baselines.items(), cycle(PALETTE)):
        traces.append(line(curve, name, color=BASELINE_COLOURS.get(name, spare_colour), width=1.2))
    traces.append(line(report.equity, report.name, color=BLUE, width=2) | {"legendrank": 1})

    traded_periods = None
    if report.periods is not None:
        traded_periods = report.periods[report.periods["end"] > report.equity.index[0]]
    return [Chart(traces, shaded_periods(traded_periods) | {"yaxis": value_axis(traces), "height": 380})]


def periods(report: Report) -> list[Chart]:
    """Return the chart of in-sample and out-of-sample equity.

    It is kept apart from the main chart, where a fitted policy's in-sample curve would dwarf all the others.
    """
    if report.equity is None or not report.in_sample:
        return []
    traces = line_group(report.in_sample, "in sample", color="#8fb0e3", width=1.2)
    traces.append(line(report.equity, "out of sample", color=BLUE, width=2))
    layout = shaded_periods(report.periods) | {"yaxis": value_axis(traces), "height": 260}
    return [Chart(traces, layout, note="Each period starts again from the same cash.")]


def drawdowns(report: Report) -> list[Chart]:
    """Return the chart of the policy's drawdown, with that of each training seed's policy in the background."""
    if report.equity is None:
        return []
    seed_drawdowns = [_drawdown(curve) for curve in report.seeds.values()]
    traces = line_group(seed_drawdowns, "each seed", color="#e8b9b5", width=1)
    shading = {"fill": "tozeroy", "fillcolor": "rgba(194,53,43,.15)"}
    traces.append(line(_drawdown(report.equity), report.name, color=RED, width=1) | shading)
    return [Chart(traces, {"yaxis": {"tickformat": ".2~%"}, "height": 190, "showlegend": False})]


def _drawdown(curve: pd.Series) -> pd.Series:
    return curve / curve.cummax() - 1


def prices(report: Report) -> list[Chart]:
    """Return a chart of each symbol's closes, with its buys and sells marked."""
    if report.prices is None:
        return []
    symbols = report.prices.dropna(subset="close").groupby("symbol", observed=True, sort=False)
    shown = min(symbols.ngroups, MAX_SYMBOLS)
    max_points = points_for_each(shown)
    charts = []
    for symbol, bars in islice(symbols, shown):
        closes = line(bars.set_index("timestamp")["close"], "close", max_points, color="#4a5361", width=1)
        traces = [closes]
        note = ""
        if shown < symbols.ngroups:
            note += f"Only the first {shown} of {symbols.ngroups:,} symbols are drawn. "
        if report.fills is not None:
            fills = report.fills[report.fills["symbol"] == symbol]
            fill_traces = _fill_markers(fills, min(MAX_FILL_MARKERS, max_points // 2))
            traces += fill_traces
            marked = sum(len(trace["x"]) for trace in fill_traces)
            if marked < len(fills):
                note += f"{marked:,} of {len(fills):,} fills are marked, evenly spaced."
        layout = shaded_periods(report.periods) | {"yaxis": value_axis(traces), "height": 320}
        layout["xaxis"] = {"range": [closes["x"][0], closes["x"][-1]]}  # Plotly would pad it for the markers.
        charts.append(Chart(traces, layout, str(symbol), note))
    return charts


def _fill_markers(fills: pd.DataFrame, max_markers: int) -> list[Json]:
    """Return one trace that marks the buys and one that marks the sells, thinned evenly to `max_markers` in all."""
    traces = []
    for name, sign, colour, shape in (("buy", 1, GREEN, "triangle-up"), ("sell", -1, RED, "triangle-down")):
        side = fills[sign * fills["units"] > 0]
        marked = side.iloc[evenly(len(side), max_markers // 2)]
        traces.append(markers(time_labels(marked["timestamp"]), marked["price"], name, color=colour, symbol=shape))
    return traces


def spread(report: Report) -> list[Chart]:
    """Return the chart of each seed's return in each fold of a walk-forward."""
    if report.spread is None:
        return []
    table = report.spread
    trace = markers(table["fold"].tolist(), table["total_return"], "", color=BLUE, size=10, opacity=0.6)
    trace["text"] = [f"seed {seed}" for seed in table["seed"]]
    trace["hovertemplate"] = "%{text}: %{y}<extra></extra>"
    layout = {
        "height": 260,
        "showlegend": False,
        "hovermode": "closest",
        "xaxis": {"type": "category", "title": {"text": "fold"}},
        "yaxis": {"tickformat": "+.2~%", "rangemode": "tozero", "zeroline": True},
    }
    return [Chart([trace], layout, note="Each dot is one seed's return in one test period.")]


def learning(report: Report) -> list[Chart]:
    """Return a small chart for each quantity in the training log, with a line for each run."""
    if report.log is None:
        return []
    log = report.log
    all_runs = [run for _, run in log.groupby("run", sort=False)] if "run" in log else [log]
    runs = [all_runs[index] for index in evenly(len(all_runs), MAX_RUNS)]
    colour = BLUE if len(runs) == 1 else "rgba(31,95,191,.4)"
    max_points = min(LEARNING_CURVE_POINTS, LEARNING_CHART_POINTS // len(runs))
    layout = {
        "height": 170,
        "showlegend": False,
        "hovermode": "closest",
        "xaxis": {"nticks": 5},
        "yaxis": {"rangemode": "tozero"},
    }

    charts = []
    for column, title in LOG_CURVES.items():
        if column not in log:
            continue
        is_unused = not log[column].fillna(0).any() and column != "validation_return_bps"
        if is_unused:
            continue
        curves = [run.set_index("step")[column].dropna() for run in runs]
        traces = [line(curve, "", max_points, color=colour, width=1.2) for curve in curves]
        charts.append(Chart(traces, layout, title))
    return charts
