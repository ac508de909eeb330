"""The small charts, which are not on the report's time axis: of training, of seeds, and of a policy's features.

Each function returns its charts, or an empty list if the report lacks their data.
"""

from itertools import cycle

import pandas as pd

from tradesim.report.colours import POLICY, css, distinct_hues
from tradesim.report.contents import Report
from tradesim.report.thinning import evenly
from tradesim.report.traces import Chart, Json, axis_title, line, numbers, plain_text

MAX_RUNS = 24  # whose learning curves are drawn
MAX_FEATURES = 12
LEARNING_CURVE_POINTS = 400
LEARNING_CHART_POINTS = 4000
LOG_SCALE_SPAN = 10  # An axis is logarithmic if its largest value is this many times its smallest.

VALIDATION_RETURN = "validation_return_bps"
LEARNING_CURVES = {
    VALIDATION_RETURN: "Validation return, basis points a bar",
    "return_bps": "Training return, basis points a bar",  # One rollout's mean is too noisy to compound for a year.
    "reward": "Reward a step",
    "rollout_steps": "Rollout steps",
    "diversity": "Diversity",
    "diversity_weight": "Diversity weight",
    "entropy": "Entropy",
    "entropy_coef": "Entropy coefficient",
    "kl_coef": "KL coefficient",
}


def in_and_out_of_sample(report: Report) -> list[Chart]:
    """Return the chart of the policy's equity on the bars that it learned from, and on the test bars.

    It is kept apart from the main chart, where a fitted policy's in-sample curve would dwarf all the others.
    """
    if report.equity is None or not report.in_sample:
        return []
    curves = {**report.in_sample, "test": report.equity}
    colours = dict(zip(report.in_sample, cycle(("olive", "coral", "indigo")))) | {"test": POLICY}
    hover = {"hovertemplate": "%{fullData.name}, %{x|%Y-%m-%d %H:%M}: %{y:,.2f}<extra></extra>"}
    local_curves = {name: curve.tz_convert(report.clock) for name, curve in curves.items()}
    traces = [line(curve, name, css(colours[name])) | hover for name, curve in local_curves.items()]
    y_axis = _scale_for(pd.concat(curves.values())) | {"nticks": 6}
    return [Chart(traces, {"height": 260, "showlegend": True, "yaxis": y_axis})]


def spread(report: Report) -> list[Chart]:
    """Return the chart of each seed's return in each fold of a walk-forward."""
    if report.spread is None:
        return []
    table = report.spread
    trace = {
        "x": table["fold"].tolist(),
        "y": numbers(table["total_return"]),
        "text": [f"seed {seed}" for seed in table["seed"]],
        "mode": "markers",
        "marker": {"color": css(POLICY), "size": 10, "opacity": 0.6},
        "hovertemplate": "fold %{x}, %{text}: %{y}<extra></extra>",
    }
    layout = {
        "height": 240,
        "xaxis": {"type": "category", **axis_title("fold")},
        "yaxis": {"tickformat": "+.2~%", "rangemode": "tozero", "zeroline": True},
    }
    return [Chart([trace], layout)]


def learning(report: Report) -> list[Chart]:
    """Return a small chart for each quantity in the training log, with a line for each run."""
    if report.log is None:
        return []
    log = report.log
    all_runs = list(log.groupby("run", sort=False)) if "run" in log else [(report.name, log)]
    runs = [all_runs[index] for index in evenly(len(all_runs), MAX_RUNS)]
    max_points = min(LEARNING_CURVE_POINTS, LEARNING_CHART_POINTS // len(runs))
    colours = distinct_hues(len(runs)) if len(runs) > 1 else [css(POLICY)]

    charts = []
    for column, title in LEARNING_CURVES.items():
        if column not in log:
            continue
        is_validation = column == VALIDATION_RETURN
        is_unused = not log[column].fillna(0).any() and not is_validation
        if is_unused:
            continue
        to_yearly = report.yearly_return if is_validation else None
        traces = []
        for (name, run), colour in zip(runs, colours, strict=True):
            curve = run.set_index("step")[column].dropna()
            if to_yearly:
                curve = curve.map(to_yearly)
            hover = "%{fullData.name} at step %{x:,}: %{y}<extra></extra>"
            traces.append(line(curve, name, colour, max_points, width=1.2) | {"hovertemplate": hover})
        y_axis = {"rangemode": "tozero", "zeroline": True, "tickformat": ",.1~%" if to_yearly else ""}
        shown_title = "Validation return a year" if to_yearly else title
        charts.append(Chart(traces, {"height": 160, "xaxis": {"nticks": 5}, "yaxis": y_axis}, shown_title))
    return charts


def dependence(report: Report) -> list[Chart]:
    """Return the bar chart of how much the policy's decisions depend on each of its strongest features."""
    if report.dependence is None:
        return []
    shown = report.dependence.nlargest(MAX_FEATURES)
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": [plain_text(name) for name in shown.index],
        "x": numbers(shown),
        "marker": {"color": css(POLICY)},
        "hovertemplate": "%{y}: %{x}<extra></extra>",
    }
    layout = {
        "height": 50 + 20 * len(shown),
        "xaxis": {"tickformat": ".1~%", "showgrid": True, "rangemode": "tozero"},
        "yaxis": {"type": "category", "autorange": "reversed", "dtick": 1, "showgrid": False},
    }
    is_cut = len(shown) < len(report.dependence)
    return [Chart([trace], layout, f"The first {len(shown)} of {len(report.dependence):,} features" if is_cut else "")]


def responses(report: Report) -> list[Chart]:
    """Return a chart for each influential feature, of the policy's mean position against the feature's value."""
    layout = {"height": 190, "yaxis": {"zeroline": True}, "xaxis": axis_title("standard deviations from its mean")}
    style = {"mode": "lines+markers", "hovertemplate": "%{x}: mean position %{y:.3g}<extra></extra>"}
    return [Chart([line(curve, "", css(POLICY)) | style], layout, name) for name, curve in report.responses.items()]


def exhibit_curve(curve: pd.Series | None) -> list[Chart]:
    """Return the chart of an exhibit's curve against its index, which gets a logarithmic axis if it spans widely."""
    if curve is None or curve.empty:
        return []
    x_axis = axis_title(curve.index.name or "") | _scale_for(curve.index)
    layout = {"height": 220, "xaxis": x_axis, "yaxis": axis_title(curve.name or "") | {"zeroline": True}}
    return [Chart([line(curve, "", css(POLICY)) | {"mode": "lines+markers"}], layout)]


def _scale_for(values: pd.Series | pd.Index) -> Json:
    """Return the layout entries that make an axis logarithmic, if these values are numbers that span widely."""
    is_wide = values.dtype.kind in "if" and values.max() > LOG_SCALE_SPAN * values.min() > 0
    return {"type": "log", "minorloglabels": "complete"} if is_wide else {}
