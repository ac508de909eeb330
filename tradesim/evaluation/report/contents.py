"""What a report is handed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Report:
    """Whatever is absent or empty is left off the page. Curves are equity, indexed by UTC timestamps."""

    title: str
    subtitle: str = ""
    verdict: Mapping[str, Any] | None = None  # verdict, summary, reasons
    warnings: Sequence[str] = ()
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a backtest's metrics for each row's name
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # any others, by heading

    name: str = "policy"  # of the main curve
    equity: pd.Series | None = None  # the main curve, which also gives the drawdown and the monthly returns
    baselines: Mapping[str, pd.Series] = field(default_factory=dict)
    seeds: Mapping[str, pd.Series] = field(default_factory=dict)  # drawn faintly behind the main curve
    in_sample: Sequence[pd.Series] = ()  # the same policy on bars that it learned from
    periods: pd.DataFrame | None = None  # name, start, end: shaded

    prices: pd.DataFrame | None = None  # timestamp, symbol, close
    fills: pd.DataFrame | None = None  # timestamp, symbol, units, price
    costs: Mapping[str, float] = field(default_factory=dict)  # money paid, by kind
    spread: pd.DataFrame | None = None  # fold, seed, total_return
    log: pd.DataFrame | None = None  # training's log lines; a `run` column tells several runs apart

    allocation: pd.DataFrame | None = None  # timestamp, holder, share (0 to 1): it stands until the holder's next row
    events: pd.DataFrame | None = None  # timestamp, kind, version, reason

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, pd.DataFrame | pd.Series) and value.empty:
                object.__setattr__(self, name, None)
