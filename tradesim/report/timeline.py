"""The chart of how a paper-trading account's capital was divided among policies, and when that changed."""

from itertools import cycle

import numpy as np
import pandas as pd

from tradesim.report.contents import Report
from tradesim.report.thinning import evenly, extremes
from tradesim.report.traces import (
    CHART_POINTS,
    GREEN,
    GREY,
    MAX_LABELS,
    PALETTE,
    RED,
    Chart,
    Json,
    line,
    markers,
    plain_text,
    time_labels,
)

MAX_HOLDERS = 40  # The smallest of any more are drawn as one.
MAX_EVENTS = 600  # of one kind
MAX_TOOLTIP_CHARS = 120
EVENT_HEIGHT = 1.06  # just above the stacked shares, which add up to 1
EVENT_MARKERS = {"promotion": (GREEN, "triangle-up"), "rollback": (RED, "triangle-down")}


def timeline(report: Report) -> list[Chart]:
    """Return the chart of each policy's share of a paper-trading account over time, or [] if the report has none.

    Promotions and rollbacks of policies are marked on it.
    """
    traces = []
    if report.allocation is not None:
        traces += _share_areas(report.allocation, report.equity)
    if report.events is not None:
        traces += _event_markers(report.events)
    if not traces:
        return []
    axis = {"tickformat": ".0%", "range": [0, 1.12], "tickvals": [0, 0.25, 0.5, 0.75, 1]}
    layout = {"yaxis": axis, "height": 340, "hovermode": "closest"}
    return [Chart(traces, layout, note="Each holder's share of the capital.")]


def _event_markers(events: pd.DataFrame) -> list[Json]:
    """Return a Plotly trace of markers for each kind of paper-trading event, such as a policy's promotion or rollback.

    Each marker's tooltip gives the policy's version and the reason.
    """
    traces = []
    for kind, of_kind in events.groupby("kind", sort=False, observed=True):
        colour, shape = EVENT_MARKERS.get(str(kind), (GREY, "circle"))
        shown = of_kind.iloc[evenly(len(of_kind), MAX_EVENTS)]
        heights = [EVENT_HEIGHT] * len(shown)
        trace = markers(time_labels(shown["timestamp"]), heights, kind, color=colour, symbol=shape, size=9)
        trace["text"] = [plain_text(f"{row.version}: {row.reason}"[:MAX_TOOLTIP_CHARS]) for row in shown.itertuples()]
        trace["hovertemplate"] = "%{text}"
        traces.append(trace)
    return traces


def _share_areas(allocation: pd.DataFrame, equity: pd.Series | None) -> list[Json]:
    """Return stacked Plotly areas of each policy's share of a paper-trading account, up to the end of `equity`."""
    table = allocation.astype({"holder": str})
    holders = table["holder"].unique()
    shares = table.pivot_table("share", "timestamp", "holder", "last")[holders].ffill().fillna(0)
    if len(holders) > MAX_HOLDERS:
        smallest = shares.max().nsmallest(len(holders) - MAX_HOLDERS + 1).index
        shares = shares.drop(columns=smallest).assign(others=shares[smallest].sum(axis=1))

    changed = shares.diff().ne(0).any(axis=1)
    changed.iloc[-1] = True
    shares = shares[changed]
    if equity is not None and equity.index[-1] > shares.index[-1]:
        shares.loc[equity.index[-1]] = shares.iloc[-1]

    # Stacked areas need the same times, so each keeps the others' extremes too.
    holder_count = shares.shape[1]
    max_points = max(2 * CHART_POINTS // holder_count**2, 8)
    kept_rows = np.concatenate([extremes(shares[name].to_numpy(), max_points) for name in shares])
    shares = shares.iloc[np.unique(kept_rows)]
    stacking = {"stackgroup": "capital", "showlegend": holder_count <= MAX_LABELS}
    return [
        line(shares[name], name, len(shares), color=colour, width=0.5, shape="hv") | stacking
        for name, colour in zip(shares, cycle(PALETTE))
    ]
