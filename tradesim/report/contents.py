"""The data from which a report is drawn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from typing import Any

import pandas as pd

from tradesim.market.settings import find_zone


@dataclass(frozen=True)
class Report:
    """All the data of one HTML report. Whatever is absent or empty is left off the page.

    Each curve is a Series of equity, indexed by UTC timestamps.
    """

    title: str
    subtitle: str = ""
    verdict: Mapping[str, Any] | None = None  # with the keys verdict, summary and reasons
    warnings: Sequence[str] = ()
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # backtests' metrics, by name
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # any other tables, by heading

    zone: str | None = None  # the time zone in which all times are shown; None is UTC
    name: str = "policy"  # the name of the main curve
    equity: pd.Series | None = None  # the main curve, which also gives the drawdown and the monthly returns
    baselines: Mapping[str, pd.Series] = field(default_factory=dict)
    seeds: Mapping[str, pd.Series] = field(default_factory=dict)  # drawn faintly behind the main curve
    in_sample: Sequence[pd.Series] = ()  # the same policy on bars that it learned from
    periods: pd.DataFrame | None = None  # name, start, end: the periods that are shaded

    prices: pd.DataFrame | None = None  # timestamp, symbol, close
    fills: pd.DataFrame | None = None  # timestamp, symbol, units, price
    costs: Mapping[str, float] = field(default_factory=dict)  # money paid, by kind
    spread: pd.DataFrame | None = None  # fold, seed, total_return
    log: pd.DataFrame | None = None  # training's log lines; a `run` column tells several runs apart

    remarks: Sequence[str] = ()  # sentences that describe what the policy does
    # How much its decisions depend on each feature, from 0 to 1. The name of the Series says how that was measured.
    dependence: pd.Series | None = None
    responses: Mapping[str, pd.Series] = field(default_factory=dict)  # the mean position, by a feature's level

    weights: pd.DataFrame | None = None  # a portfolio's weights, as times by symbols
    turnover: pd.Series | None = None  # the value traded in each bar, over equity
    profits: pd.DataFrame | None = None  # by symbol: profit (after costs), costs

    # timestamp, holder, share: a policy's share of the capital, from 0 to 1, which lasts until its next row
    allocation: pd.DataFrame | None = None
    events: pd.DataFrame | None = None  # timestamp, kind, version, reason

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, pd.DataFrame | pd.Series) and value.empty:
                object.__setattr__(self, name, None)

    def on_local_clock(self) -> "Report":
        """Return the report with its UTC timestamps converted to the time zone `self.zone`, if one is set."""
        if self.zone is None:
            return self
        zone = find_zone(self.zone)
        return replace(self, **{name: _localised(value, zone) for name, value in vars(self).items()})


def _localised(value: Any, zone: tzinfo | None) -> Any:
    """Convert the timestamps in a table, or in a dict or list of tables, to this time zone."""
    if isinstance(value, pd.Series | pd.DataFrame) and isinstance(value.index, pd.DatetimeIndex):
        return value.tz_convert(zone)
    if isinstance(value, pd.DataFrame):
        return value.assign(**{name: value[name].dt.tz_convert(zone) for name in value.select_dtypes("datetimetz")})
    if isinstance(value, Mapping):
        return {name: _localised(part, zone) for name, part in value.items()}
    if isinstance(value, list):
        return [_localised(part, zone) for part in value]
    return value
