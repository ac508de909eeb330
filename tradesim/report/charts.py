"""The charts, as the plain data and layouts that plotly.js draws."""

import html
from collections.abc import Iterable
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.report.contents import Report
from tradesim.report.thinning import evenly, extremes

Json = dict[str, Any]

CURVE_POINTS = 2200  # for one curve: two for each pixel of a wide chart
SHARED_POINTS = 18_000  # for a chart's curves together, however many there are
MAX_SYMBOLS, MAX_RUNS, MAX_HOLDERS, MAX_MARKERS = 40, 24, 40, 600
BLUE, GREEN, RED, GREY = "#1f5fbf", "#1a7f4b", "#c2352b", "#7b8494"
BASELINE_COLOURS = {"flat": GREY, "buy-and-hold": "#d98a12", "momentum": "#8a56c2", "trend": "#8c5a3c"}
BASELINE_COLOURS |= {"forecast": GREEN, "equal-weight": "#d98a12", "inverse-volatility": "#c2559a"}
PALETTE = ("#159a9c", "#c2559a", "#7a8b1f", "#8c5a3c", BLUE, "#d98a12", "#8a56c2", GREEN)
EVENT_MARKERS = {"promotion": (GREEN, "triangle-up"), "rollback": (RED, "triangle-down")}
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


class Chart(NamedTuple):
    data: list[Json]
    layout: Json
    title: str = ""
    note: str = ""


def equity(report: Report) -> list[Chart]:
    if report.equity is None:
        return []
    traces = _family(report.seeds.values(), len(report.seeds), "each seed", color="#a9c3ea", width=1)
    for (name, curve), spare in zip(report.baselines.items(), cycle(PALETTE)):
        traces.append(line(curve, name, color=BASELINE_COLOURS.get(name, spare), width=1.2))
    traces.append(line(report.equity, report.name, color=BLUE, width=2) | {"legendrank": 1})
    traded = None if report.periods is None else report.periods[report.periods["end"] > report.equity.index[0]]
    return [Chart(traces, _over_time(traded) | {"yaxis": _scale(traces), "height": 380})]


def periods(report: Report) -> list[Chart]:
    """Apart from the main chart, where a fitted policy's in-sample curve would dwarf all the others."""
    if report.equity is None or not report.in_sample:
        return []
    traces = _family(report.in_sample, len(report.in_sample), "in sample", color="#8fb0e3", width=1.2)
    traces.append(line(report.equity, "out of sample", color=BLUE, width=2))
    layout = _over_time(report.periods) | {"yaxis": _scale(traces), "height": 260}
    return [Chart(traces, layout, note="Each period starts again from the same cash.")]


def drawdowns(report: Report) -> list[Chart]:
    if report.equity is None:
        return []
    *seeds, depth = (curve / curve.cummax() - 1 for curve in (*report.seeds.values(), report.equity))
    trace = line(depth, report.name, color=RED, width=1) | {"fill": "tozeroy", "fillcolor": "rgba(194,53,43,.15)"}
    traces = [*_family(seeds, len(seeds), "each seed", color="#e8b9b5", width=1), trace]
    return [Chart(traces, {"yaxis": {"tickformat": ".2~%"}, "height": 190, "showlegend": False})]


def prices(report: Report) -> list[Chart]:
    if report.prices is None:
        return []
    symbols = report.prices.dropna(subset="close").groupby("symbol", observed=True, sort=False)
    shown, charts = min(symbols.ngroups, MAX_SYMBOLS), []
    for (symbol, bars), _ in zip(symbols, range(shown), strict=False):
        traces = [line(bars.set_index("timestamp")["close"], "close", _share(shown), color="#4a5361", width=1)]
        note = f"Only the first {shown} of {symbols.ngroups:,} symbols are drawn. " * (shown < symbols.ngroups)
        if report.fills is not None:
            fills = report.fills[report.fills["symbol"] == symbol]
            most = min(MAX_MARKERS, _share(shown) // 2)
            for name, side, colour, shape in (("buy", 1, GREEN, "triangle-up"), ("sell", -1, RED, "triangle-down")):
                marked = fills[side * fills["units"] > 0]
                marked = marked.iloc[evenly(len(marked), most // 2)]
                traces.append(
                    _markers(time_labels(marked["timestamp"]), marked["price"], name, color=colour, symbol=shape)
                )
            if (drawn := len(traces[1]["x"]) + len(traces[2]["x"])) < len(fills):
                note += f"{drawn:,} of {len(fills):,} fills are marked, evenly spaced."
        layout = _over_time(report.periods) | {"yaxis": _scale(traces), "height": 320}
        layout["xaxis"] = {"range": [traces[0]["x"][0], traces[0]["x"][-1]]}  # markers would pad it
        charts.append(Chart(traces, layout, str(symbol), note))
    return charts


def spread(report: Report) -> list[Chart]:
    if report.spread is None:
        return []
    table = report.spread
    trace = _markers(table["fold"].tolist(), table["total_return"], "", color=BLUE, size=10, opacity=0.6)
    trace |= {"text": [f"seed {seed}" for seed in table["seed"]], "hovertemplate": "%{text}: %{y}<extra></extra>"}
    layout: Json = {"height": 260, "showlegend": False, "hovermode": "closest"}
    layout["xaxis"] = {"type": "category", "title": {"text": "fold"}}
    layout["yaxis"] = {"tickformat": "+.2~%", "rangemode": "tozero", "zeroline": True}
    return [Chart([trace], layout, note="Each dot is one seed's return in one test period.")]


def learning(report: Report) -> list[Chart]:
    if report.log is None:
        return []
    log = report.log
    runs = [run for _, run in log.groupby("run", sort=False)] if "run" in log else [log]
    runs, charts = [runs[index] for index in evenly(len(runs), MAX_RUNS)], []
    style = {"color": BLUE if len(runs) == 1 else "rgba(31,95,191,.4)", "width": 1.2}
    for column, title in LOG_CURVES.items():
        if column in log and (log[column].fillna(0).any() or column == "validation_return_bps"):
            curves = (run.set_index("step")[column].dropna() for run in runs)
            traces = [line(curve, "", min(400, 4000 // len(runs)), **style) for curve in curves]
            layout: Json = {"height": 170, "showlegend": False, "hovermode": "closest", "xaxis": {"nticks": 5}}
            layout["yaxis"] = {"rangemode": "tozero"}
            charts.append(Chart(traces, layout, title))
    return charts


def timeline(report: Report) -> list[Chart]:
    traces = [] if report.allocation is None else _holders(report.allocation, report.equity)
    if report.events is not None:
        for kind, events in report.events.groupby("kind", sort=False, observed=True):
            colour, shape = EVENT_MARKERS.get(str(kind), (GREY, "circle"))
            events = events.iloc[evenly(len(events), MAX_MARKERS)]
            trace = _markers(
                time_labels(events["timestamp"]), [1.06] * len(events), kind, color=colour, symbol=shape, size=9
            )
            trace["text"] = [plain_text(f"{row.version}: {row.reason}"[:120]) for row in events.itertuples()]
            traces.append(trace | {"hovertemplate": "%{text}"})
    axis = {"tickformat": ".0%", "range": [0, 1.12], "tickvals": [0, 0.25, 0.5, 0.75, 1]}
    layout = {"yaxis": axis, "height": 340, "hovermode": "closest"}
    return [Chart(traces, layout, note="Each holder's share of the capital.")] if traces else []


def _holders(allocation: pd.DataFrame, curve: pd.Series | None) -> list[Json]:
    table = allocation.astype({"holder": str})
    order = table["holder"].unique()
    shares = table.pivot_table("share", "timestamp", "holder", "last")[order].ffill().fillna(0)
    if len(order) > MAX_HOLDERS:
        small = shares.max().nsmallest(len(order) - MAX_HOLDERS + 1).index
        shares = shares.drop(columns=small).assign(others=shares[small].sum(axis=1))
    changed = shares.diff().ne(0).any(axis=1)
    changed.iloc[-1] = True
    shares = shares[changed]
    if curve is not None and curve.index[-1] > shares.index[-1]:
        shares.loc[curve.index[-1]] = shares.iloc[-1]
    # Stacked areas need the same times, so each keeps the others' extremes too.
    most = max(2 * SHARED_POINTS // shares.shape[1] ** 2, 8)
    shares = shares.iloc[np.unique(np.concatenate([extremes(shares[name].to_numpy(), most) for name in shares]))]
    return [
        line(shares[name], name, len(shares), color=colour, width=0.5, shape="hv")
        | {"stackgroup": "capital", "showlegend": shares.shape[1] <= 12}
        for name, colour in zip(shares, cycle(PALETTE))
    ]


def _share(curves: int) -> int:
    return max(min(CURVE_POINTS, SHARED_POINTS // max(curves, 1)), 4)


def _family(curves: Iterable[pd.Series], count: int, name: str, **style: Any) -> list[Json]:
    """Curves that share one entry in the legend."""
    return [
        line(curve, name, _share(count), **style) | {"legendgroup": name, "showlegend": not at, "hoverinfo": "skip"}
        for at, curve in enumerate(curves)
    ]


def line(curve: pd.Series, name: object, most: int = CURVE_POINTS, **style: Any) -> Json:
    curve = curve.iloc[extremes(curve.to_numpy(np.float64), most)]
    x = time_labels(curve.index) if isinstance(curve.index, pd.DatetimeIndex) else curve.index.tolist()
    mode = "lines" if len(curve) > 1 else "markers"
    return {"x": x, "y": numbers(curve), "name": plain_text(name), "mode": mode, "line": style}


def _markers(x: list[Any], y: Iterable[float], name: object, **style: Any) -> Json:
    return {"x": x, "y": numbers(y), "name": plain_text(name), "mode": "markers", "marker": {"size": 6, **style}}


def _over_time(periods: pd.DataFrame | None) -> Json:
    if periods is None:
        return {}
    shapes = []
    spans = zip(periods["name"], time_labels(periods["start"]), time_labels(periods["end"]), strict=True)
    for (name, start, end), shade in zip(spans, cycle(("#eef1f6", "#f9fafc"))):
        shape: Json = {"type": "rect", "x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper", "layer": "below"}
        if len(periods) <= 12:
            shape["label"] = {
                "text": plain_text(name),
                "textposition": "top center",
                "font": {"size": 10, "color": GREY},
            }
        shapes.append(shape | {"fillcolor": shade, "line": {"width": 0}})
    return {"shapes": shapes}


def _scale(traces: list[Json]) -> Json:
    """Logarithmic where the values span more than a factor of 10. A ruined account's curve then just ends."""
    values = np.array([value for trace in traces for value in trace["y"] if value is not None] or [0], float)
    low, high = values[values > 0].min(initial=np.inf), values.max()
    if values.min() < 0 or high < 10 * (low if values.all() else values[0]) or not high:
        return {"type": "linear"}
    axis = {"type": "log", "minorloglabels": "complete", "exponentformat": "power" if high > 1e12 else "B"}
    return axis | ({"dtick": "D2"} if high < 1000 * low else {})  # 1, 2, 5


def time_labels(times: Any) -> list[str]:
    """As text, since plotly would move a number of milliseconds into the reader's time zone."""
    return np.datetime_as_string(pd.DatetimeIndex(times).tz_localize(None).to_numpy(), "s").tolist()


def numbers(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values]


def plain_text(value: object) -> str:
    """Plotly reads tags in its labels, links among them."""
    return html.escape(str(value), quote=False)
