"""The parts that charts are built from, as the plain data and layouts that plotly.js draws."""

import html
from collections.abc import Collection, Iterable
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.report.thinning import extremes

Json = dict[str, Any]

CURVE_POINTS = 2200  # for one curve, which is two for each pixel of a wide chart
CHART_POINTS = 18_000  # for all the curves of a chart together, however many there are
MAX_LABELS = 12  # A chart with more shaded periods or stacked areas than this does not name them.
ROW_PIXELS = 15  # in a chart that has a row for each name

BLUE = "#1f5fbf"
GREEN = "#1a7f4b"
RED = "#c2352b"
GREY = "#7b8494"
ORANGE = "#d98a12"
PURPLE = "#8a56c2"
BROWN = "#8c5a3c"
PINK = "#c2559a"
TEAL = "#159a9c"
OLIVE = "#7a8b1f"
PALETTE = (TEAL, PINK, OLIVE, BROWN, BLUE, ORANGE, PURPLE, GREEN)
PERIOD_SHADES = ("#eef1f6", "#f9fafc")


class Chart(NamedTuple):
    """One chart of the report, with the heading above it and the note below it."""

    data: list[Json]  # Plotly's traces
    layout: Json
    title: str = ""
    note: str = ""


def points_for_each(curve_count: int) -> int:
    """Return how many points each curve may have in a chart with this many curves."""
    return max(min(CURVE_POINTS, CHART_POINTS // max(curve_count, 1)), 4)


def line(curve: pd.Series, name: object, max_points: int = CURVE_POINTS, **style: Any) -> Json:
    """Return a Plotly trace that draws the series as a line, thinned to about `max_points`."""
    curve = curve.iloc[extremes(curve.to_numpy(np.float64), max_points)]
    x = time_labels(curve.index) if isinstance(curve.index, pd.DatetimeIndex) else curve.index.tolist()
    mode = "lines" if len(curve) > 1 else "markers"
    return {"x": x, "y": numbers(curve), "name": plain_text(name), "mode": mode, "line": style}


def line_group(curves: Collection[pd.Series], name: str, **style: Any) -> list[Json]:
    """Return Plotly traces for background lines that share one entry in the legend."""
    traces = []
    for number, curve in enumerate(curves):
        trace = line(curve, name, points_for_each(len(curves)), **style)
        traces.append(trace | {"legendgroup": name, "showlegend": number == 0, "hoverinfo": "skip"})
    return traces


def markers(x: list[Any], y: Iterable[float], name: object, **style: Any) -> Json:
    """Return a Plotly trace that draws a marker at each point."""
    return {"x": x, "y": numbers(y), "name": plain_text(name), "mode": "markers", "marker": {"size": 6, **style}}


def horizontal_bars(values: pd.Series, colour: str) -> Json:
    """Return a Plotly trace that draws a horizontal bar for each label of the series."""
    labels = [plain_text(label) for label in values.index]
    return {"type": "bar", "orientation": "h", "y": labels, "x": numbers(values), "marker": {"color": colour}}


def row_layout(row_count: int) -> Json:
    """Return the Plotly layout of a chart with `row_count` labelled rows, such as a horizontal bar chart."""
    axis = {"type": "category", "autorange": "reversed", "dtick": 1, "showgrid": False, "tickfont": {"size": 10}}
    return {"yaxis": axis, "height": max(90 + ROW_PIXELS * row_count, 200), "hovermode": "closest"}


def shaded_periods(periods: pd.DataFrame | None) -> Json:
    """Return the Plotly layout entries that shade date ranges behind a chart, such as the training and test periods.

    `periods` has the columns `name`, `start` and `end`.
    """
    if periods is None:
        return {}
    shapes = []
    spans = zip(periods["name"], time_labels(periods["start"]), time_labels(periods["end"]), strict=True)
    for (name, start, end), shade in zip(spans, cycle(PERIOD_SHADES)):
        shape: Json = {"type": "rect", "x0": start, "x1": end, "y0": 0, "y1": 1, "yref": "paper", "layer": "below"}
        if len(periods) <= MAX_LABELS:
            font = {"size": 10, "color": GREY}
            shape["label"] = {"text": plain_text(name), "textposition": "top center", "font": font}
        shapes.append(shape | {"fillcolor": shade, "line": {"width": 0}})
    return {"shapes": shapes}


def value_axis(traces: list[Json]) -> Json:
    """Return the y axis for these traces, which is logarithmic if their values span more than a factor of 10.

    On a logarithmic axis, the curve of a ruined account simply ends.
    """
    values = np.array([value for trace in traces for value in trace["y"] if value is not None] or [0], float)
    lowest_positive = values[values > 0].min(initial=np.inf)
    highest = values.max()
    base = lowest_positive if values.all() else values[0]  # A fall to 0 does not count as a wide span.
    if values.min() < 0 or highest == 0 or highest < 10 * base:
        return {"type": "linear"}
    axis = {"type": "log", "minorloglabels": "complete", "exponentformat": "power" if highest > 1e12 else "B"}
    if highest < 1000 * lowest_positive:
        axis["dtick"] = "D2"  # ticks at 1, 2 and 5 times each power of ten
    return axis


def time_labels(times: Any) -> list[str]:
    """Return the times as text, since Plotly would move a number of milliseconds into the reader's time zone."""
    return np.datetime_as_string(pd.DatetimeIndex(times).tz_localize(None).to_numpy(), "s").tolist()


def numbers(values: Iterable[float]) -> list[float | None]:
    """Return the values rounded to seven digits for JSON, with None for any that is not finite."""
    return [float(f"{value:.7g}") if np.isfinite(value) else None for value in values]


def plain_text(value: object) -> str:
    """Return the value as text with HTML escaped, since Plotly would obey tags and links in a label."""
    return html.escape(str(value), quote=False)
