"""The charts that show which features a policy's decisions depend on."""

from tradesim.report.contents import Report
from tradesim.report.traces import BLUE, Chart, horizontal_bars, line, row_layout

MAX_FEATURES = 12


def dependence(report: Report) -> list[Chart]:
    """Return the bar chart of how much the policy's decisions depend on each of its strongest features."""
    if report.dependence is None:
        return []
    shown = report.dependence.nlargest(MAX_FEATURES)
    layout = row_layout(len(shown)) | {"xaxis": {"tickformat": ".1~%", "showgrid": True}, "showlegend": False}
    note = str(report.dependence.name)
    if len(shown) < len(report.dependence):
        note += f" These are the first {len(shown)} of {len(report.dependence):,}."
    return [Chart([horizontal_bars(shown, BLUE)], layout, note=note)]


def responses(report: Report) -> list[Chart]:
    """Return a chart for each influential feature, of the policy's mean position against the feature's value."""
    layout = {
        "height": 200,
        "showlegend": False,
        "hovermode": "closest",
        "yaxis": {"zeroline": True},
        "xaxis": {"title": {"text": "standard deviations from its mean", "font": {"size": 10}}},
    }
    charts = []
    for name, curve in report.responses.items():
        trace = line(curve, "mean position", color=BLUE, width=1.5) | {"mode": "lines+markers"}
        charts.append(Chart([trace], layout, name))
    return charts
