"""A result in brief, for a notebook. It has no scripts, so it shows wherever the notebook does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.report import tables
from tradesim.report.page import template
from tradesim.report.thinning import extremes

SHOWN = ("total_return", "cagr", "sharpe", "max_drawdown", "trades", "costs")
WIDTH, HEIGHT = 560, 160


def summary_html(
    verdict: Mapping[str, Any], metrics: Mapping[str, Mapping[str, Any]], equity: pd.Series, report: Path | None = None
) -> str:
    kept = equity.iloc[extremes(equity.to_numpy(), WIDTH)]
    times, low, high = kept.index.asi8.astype(float), kept.min(), kept.max()
    x = WIDTH * (times - times[0]) / (np.ptp(times) or 1)
    y = HEIGHT * (high - kept.to_numpy()) / (high - low) if high > low else np.full(len(x), HEIGHT / 2)
    return template("summary.html").render(
        verdict=verdict,
        table=tables.metrics({name: {key: row.get(key) for key in SHOWN} for name, row in metrics.items()}),
        points=" ".join(f"{across:.1f},{down:.1f}" for across, down in zip(x, y, strict=True)),
        levels=[tables.figure(level, ",.0f") for level in (high, low)],
        dates=[f"{time:%Y-%m-%d}" for time in kept.index[[0, -1]]],
        size=(WIDTH, HEIGHT),
        report=report,
    )
