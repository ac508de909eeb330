"""What a report is handed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import Any

import pandas as pd

from tradesim.market.settings import find_zone


@dataclass(frozen=True)
class Report:
    """Whatever is absent or empty is left off the page. Curves are equity, indexed by UTC timestamps."""

    title: str
    subtitle: str = ""
    verdict: Mapping[str, Any] | None = None  # verdict, summary, reasons
    warnings: Sequence[str] = ()
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # a backtest's metrics for each row's name
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # any others, by heading

    zone: str | None = None  # that all times are shown in; None is UTC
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

    remarks: Sequence[str] = ()  # on what the policy does
    dependence: pd.Series | None = None  # of its decisions on each feature, from 0 to 1; the name says how it was found
    responses: Mapping[str, pd.Series] = field(default_factory=dict)  # the mean position, by a feature's level

    weights: pd.DataFrame | None = None  # a portfolio's, as times by symbols
    turnover: pd.Series | None = None  # its value traded in each bar, over equity
    profits: pd.DataFrame | None = None  # by symbol: profit (after costs), costs

    allocation: pd.DataFrame | None = None  # timestamp, holder, share (0 to 1): it stands until the holder's next row
    events: pd.DataFrame | None = None  # timestamp, kind, version, reason

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, pd.DataFrame | pd.Series) and value.empty:
                object.__setattr__(self, name, None)

    def on_local_clock(self) -> "Report":
        """With every time as a clock in its zone showed it."""
        if self.zone is None:
            return self
        return replace(self, **{name: _localised(value, find_zone(self.zone)) for name, value in vars(self).items()})


def _localised(value: Any, zone: tzinfo | None) -> Any:
    if isinstance(value, pd.Series | pd.DataFrame) and isinstance(value.index, pd.DatetimeIndex):
        return value.tz_convert(zone)
    if isinstance(value, pd.DataFrame):
        return value.assign(**{name: value[name].dt.tz_convert(zone) for name in value.select_dtypes("datetimetz")})
    if isinstance(value, Mapping):
        return {name: _localised(part, zone) for name, part in value.items()}
    return [_localised(part, zone) for part in value] if isinstance(value, list) else value
