"""The charts of what a policy has learned."""

from tradesim.report.charts import BLUE, Chart, Json, line, numbers, plain_text
from tradesim.report.contents import Report
from tradesim.report.portfolio import by_name

MAX_FEATURES = 12


def dependence(report: Report) -> list[Chart]:
    if report.dependence is None:
        return []
    shown = report.dependence.nlargest(MAX_FEATURES)
    bars = {"type": "bar", "orientation": "h", "y": [*map(plain_text, shown.index)], "x": numbers(shown)}
    layout = by_name(len(shown)) | {"xaxis": {"tickformat": ".1~%", "showgrid": True}, "showlegend": False}
    more = f" These are the first {len(shown)} of {len(report.dependence):,}." * (len(shown) < len(report.dependence))
    return [Chart([bars | {"marker": {"color": BLUE}}], layout, note=f"{report.dependence.name}{more}")]


def responses(report: Report) -> list[Chart]:
    layout: Json = {"height": 200, "showlegend": False, "hovermode": "closest", "yaxis": {"zeroline": True}}
    layout["xaxis"] = {"title": {"text": "standard deviations from its mean", "font": {"size": 10}}}
    return [
        Chart([line(curve, "mean position", color=BLUE, width=1.5) | {"mode": "lines+markers"}], layout, name)
        for name, curve in report.responses.items()
    ]
