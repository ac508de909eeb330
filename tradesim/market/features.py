"""The market features that a policy observes: which they are, their values and their scaling."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.compiler import threads
from tradesim.compiler.simd import aligned_zeros
from tradesim.errors import InputError, format_list, grouping_notices, notify, suggest
from tradesim.market.cross_section import cross_sectional_deviations, cross_sectional_ranks
from tradesim.market.feature_names import (
    ACCOUNT_FEATURES,
    ALWAYS_OBSERVED,
    BAR_FEATURES,
    BUILT_IN_FEATURES,
    CALENDAR_FEATURES,
    COMPARED_FEATURES,
    FEATURES_VERSION,
    PORTFOLIO_FEATURES,
    RANK,
    RELATIVE,
    RISK_FEATURE,
    RISK_VALUES,
    SESSION_FEATURES,
    SMOOTHED_PREFIXES,
    SPREAD_FEATURE,
    TREND_FEATURES,
    USER_PREFIX,
    source_of,
    unsmoothed,
)
from tradesim.market.feature_tables import Scaling, copy_columns
from tradesim.market.forecast import DEFAULT_CORRELATION_KEPT, Forecast
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.indicators import FEATURE_LIMIT, WARM_UP, bar_features, calendar_features, trend_features
from tradesim.market.panel import Panel
from tradesim.market.reading.bars.events import column_for
from tradesim.market.settings import ADJUSTMENTS, CONTRACT, DELISTED, OPEN_UNKNOWN, OPTIONAL, STANDARD
from tradesim.market.slow_features import slow_features
from tradesim.market.smoothing import smoothed

OHLCV = ("open", "high", "low", "close", "volume")
FLOAT32_MAX = float(np.finfo(np.float32).max)
SIDE_DATA_HINT = " If it came from side data, give the same side_data and side_delay again."
NO_FORECAST = np.zeros(1, np.float32)
MAX_COMPARING_THREADS = 4  # Each holds about five float64 tables of times by symbols.


@dataclass(frozen=True)
class Layout:
    """The contents and order of an observation.

    It has the market features of the last `window` bars, oldest first, then the account features. A portfolio's risk
    model may follow, and any forecast comes last.
    """

    names: tuple[str, ...]  # the features that were chosen
    window: int = 1
    slow_timeframe: str | None = None
    bar_ns: int = 0  # a bar's length, which tells when a bar of the slow timeframe has finished
    scaling: Scaling | None = None
    version: int = FEATURES_VERSION  # of the features' arithmetic
    forecast: Forecast | None = None  # which is computed from the scaled features
    portfolio: bool = False  # A portfolio's observation has one such row for each symbol.
    side_delay: str | None = None  # by which the side data among the features was joined to the bars

    @classmethod
    def choose(
        cls,
        panel: Panel,
        names: Sequence[str] | None,
        window: int,
        slow_timeframe: str | None,
        portfolio: bool = False,
        hours: bool = False,
    ) -> Self:
        """Return the observation layout with the named features or, if `names` is None, the defaults for these bars.

        An observation covers the last `window` bars. `slow_timeframe` is a longer bar length on which features are also
        computed. `hours` says whether trading hours are set, which adds features of the session to the defaults.
        """
        if names is None:
            names = _default_features(panel, portfolio, hours)
        layout = cls(tuple(names), window, slow_timeframe, panel.bar_ns, portfolio=portfolio)
        return replace(layout, side_delay=panel.side_delay if set(layout.sources) & set(panel.side_columns) else None)

    @property
    def sources(self) -> tuple[str, ...]:
        """The base features to compute for each symbol: the chosen names without prefixes such as `rank_`."""
        return tuple(dict.fromkeys(unsmoothed(source_of(name)) for name in self.names))

    @property
    def slow_names(self) -> tuple[str, ...]:
        """The names of the features that are also computed on longer bars, as on daily bars beside hourly ones."""
        if not self.slow_timeframe:
            return ()
        return tuple(name for name in self.names if name in BAR_FEATURES)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the market features of one bar, in order."""
        market = [name for name in self.names if name not in (*ACCOUNT_FEATURES, RISK_FEATURE)]
        slow = [f"slow_{name}" for name in self.slow_names]
        return (*market, *slow)

    @property
    def account(self) -> tuple[str, ...]:
        """The names of the observed features that describe the account, such as its position, in the order observed."""
        observed = ALWAYS_OBSERVED + self.names
        if self.portfolio:
            observed += PORTFOLIO_FEATURES
        return tuple(name for name in ACCOUNT_FEATURES if name in observed)

    @property
    def risk(self) -> tuple[str, ...]:
        """The names of the observed values of the risk model, which are none unless the feature `risk` was chosen."""
        return RISK_VALUES if RISK_FEATURE in self.names else ()

    @property
    def correlation_kept(self) -> float:
        """The share of each of the risk model's correlations that a portfolio's policy allows for."""
        return DEFAULT_CORRELATION_KEPT if self.forecast is None else self.forecast.correlation_kept

    @property
    def network_inputs(self) -> tuple[str, ...]:
        """The observed values that a network sees. The risk model is not among them, since it only sizes positions."""
        return tuple(name for name in self.observed if name not in RISK_VALUES)

    @property
    def observed(self) -> tuple[str, ...]:
        """A name for each value of an observation. The feature of two bars ago is written as `name[-2]`."""
        names = []
        for lag in reversed(range(self.window)):
            names += [f"{name}[-{lag}]" if lag else name for name in self.columns]
        names += self.account + self.risk
        if self.forecast is not None:
            names.append("forecast")
        return tuple(names)

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Return the offset at which each row's window of features begins in the flattened feature table."""
        return np.maximum(rows + 1 - self.window, 0) * len(self.columns)

    def forecasts(self, scaled: np.ndarray) -> np.ndarray:
        """Return the next bar's forecast return at each row of the scaled features.

        If the observation has no forecast, return a placeholder array.
        """
        if self.forecast is None:
            return NO_FORECAST
        return self.forecast.values(scaled, self.starts(np.arange(len(scaled))))

    def scaled(self, scaling: Scaling) -> Self:
        """Return the same layout with this scaling of its features."""
        return replace(self, scaling=scaling)


class Features(NamedTuple):
    """The market features of every row of a panel."""

    values: np.ndarray  # (rows, columns) float32
    volatility_unit: np.ndarray  # (rows,) float64: the average true range, as a fraction of the price
    first_rows: list[int]  # each symbol's first row at which a whole observation can be made


def compute(
    panel: Panel,
    layout: Layout,
    hours: HoursSettings | None = None,
    spreads_bps: Sequence[float] = (0.0,),
    ready: list[int] | None = None,
    members: np.ndarray | None = None,
) -> Features:
    """Compute the layout's market features for every row of the panel, and scale them if it has a scaling.

    `spreads_bps` has the spread of each symbol, or one for all, for the bars that have none of their own. If these
    features are to join others, `ready` has each symbol's first row at which those are warmed up. `members` says which
    rows are in a portfolio's universe, since only those are ranked and averaged.
    """
    user_columns = _UserColumns(panel, layout)
    panel_columns = _session_features(panel, layout, hours) | _spread_feature(panel, layout, spreads_bps)
    if not set(layout.sources).isdisjoint(CALENDAR_FEATURES):
        panel_columns |= calendar_features(panel.times)
    ohlcv = [panel.column(name) for name in OHLCV]
    needs_bar_features = not set(layout.sources).isdisjoint(BAR_FEATURES)
    needs_trends = not set(layout.sources).isdisjoint(TREND_FEATURES)
    smoothed_names = [name for name in map(source_of, layout.columns) if name.startswith(SMOOTHED_PREFIXES)]

    values = aligned_zeros(len(panel), len(layout.columns))
    volatility_unit = np.empty(len(panel))
    first_rows = []
    for rows in panel.slices():
        times = panel.times[rows]
        bars = [column[rows] for column in ohlcv]
        columns, volatility_unit[rows] = bar_features(*bars, wanted=needs_bar_features)
        columns |= {name: column[rows] for name, column in panel_columns.items()}
        if needs_trends:
            columns |= trend_features(bars[OHLCV.index("close")], volatility_unit[rows])

        filled_columns, user_warm_up = user_columns.filled(rows)
        columns |= filled_columns
        for name in smoothed_names:
            mean = smoothed(name, columns[unsmoothed(name)], volatility_unit[rows])
            columns[name] = mean.clip(-FLOAT32_MAX, FLOAT32_MAX)
        warm_up = max(WARM_UP, user_warm_up) if layout.columns else 0
        if layout.slow_timeframe and layout.slow_names:
            slow, slow_warm_up = slow_features(times, bars, layout.bar_ns, layout.slow_timeframe, layout.slow_names)
            columns |= slow
            warm_up = max(warm_up, slow_warm_up)

        copy_columns([columns[source_of(name)] for name in layout.columns], values[rows])
        first_rows.append(rows.start + warm_up + layout.window - 1)

    _make_cross_sectional(panel, layout, values, ready or first_rows, members)
    if ready is None:  # otherwise the other features gave these warnings
        user_columns.warn_of_missing_values()
    if layout.scaling is not None:
        layout.scaling.apply(values)
    return Features(values, volatility_unit, first_rows)


def limit_of(name: str) -> float:
    """Return the largest absolute value that this feature can have. The user's own features have no practical limit."""
    is_users = unsmoothed(name.removeprefix(RELATIVE)).startswith(USER_PREFIX)
    return FLOAT32_MAX if is_users else FEATURE_LIMIT


def warn_of_unobserved_columns(panel: Panel, universe_column: str | None = None) -> None:
    """Tell the user of columns that the agent will not see, because their names do not begin with `feature_`."""
    event_columns = [column_for(panel.frame, role) for role in ("dividend", "capital_gain", "split")]
    known = (*STANDARD, *OPTIONAL, *ADJUSTMENTS, OPEN_UNKNOWN, DELISTED, CONTRACT, *event_columns, universe_column)
    others = [name for name in panel.frame.columns if name not in known and not name.startswith(USER_PREFIX)]
    if others:
        renaming = shlex.quote(f"feature_{others[0]}={others[0]}")
        notify(
            f"The agent does not see {format_list(others, 8)}: it is given only columns named feature_*. "
            f"To add one, rename it, or use --columns {renaming}."
        )


class _UserColumns:
    """The user's `feature_*` columns that the agent observes. It forward-fills their NaNs and warns of them."""

    def __init__(self, panel: Panel, layout: Layout) -> None:
        names = [name for name in layout.sources if name.startswith(USER_PREFIX)]
        for name in names:
            if name not in panel.frame:
                hint = suggest(name, _user_column_names(panel))
                raise InputError(f"The bars lack the feature column {name!r}.{hint}{SIDE_DATA_HINT}")
            if panel.frame[name].isna().all():
                raise InputError(f"{name} holds no values. Fill it, drop it, or leave it out of `features`.")
        self._panel = panel
        self._columns = {name: panel.column(name) for name in names}
        self._gap_counts = Counter[str]()
        self._untraded_rows: dict[str, list[range]] = {}  # for each column that starts after the warm-up

    def filled(self, rows: slice) -> tuple[dict[str, np.ndarray], int]:
        """Return one symbol's columns with gaps filled forward, and how many bars pass before all have a value."""
        columns = {}
        warm_up = 0
        for name, whole_column in self._columns.items():
            column = whole_column[rows]
            missing = np.isnan(column)
            first_known = len(column) if missing.all() else int(missing.argmin())
            if missing.any():
                column = pd.Series(column).ffill().fillna(0).to_numpy()
            columns[name] = np.clip(column, -FLOAT32_MAX, FLOAT32_MAX)
            warm_up = max(warm_up, first_known)

            self._gap_counts[name] += int(missing[first_known:].sum())
            if first_known > WARM_UP:
                untraded = range(rows.start + WARM_UP, rows.start + first_known)
                self._untraded_rows.setdefault(name, []).append(untraded)
        return columns, warm_up

    @grouping_notices()
    def warn_of_missing_values(self) -> None:
        """Warn of forward-filled NaNs, and of columns whose leading NaNs keep early bars from being traded."""
        for name, gaps in self._gap_counts.items():
            if gaps:
                message = f"{name} is missing in {gaps:,} rows; each takes the last value before it."
                notify(message, kind="missing values", about=name, severity=gaps)
        for name, untraded in self._untraded_rows.items():
            last_missing = self._panel.describe_row(untraded[0][-1])
            bars = sum(map(len, untraded))
            notify(
                f"{name} starts late: it has no value up to {last_missing}. That leaves "
                f"{bars:,} bars untraded, and any training, validation and test periods divide the "
                "rest. To use those bars, fill the column or leave it out of `features`.",
                kind="late start",
                about=name,
                severity=bars,
            )


def _default_features(panel: Panel, portfolio: bool, has_hours: bool) -> list[str]:
    """Return the features that are observed when the user names none."""
    user_names = _user_column_names(panel)
    names = list(BUILT_IN_FEATURES)
    if has_hours:
        names += SESSION_FEATURES
    names += user_names
    if portfolio:
        for prefix in (RELATIVE, RANK):
            names += [prefix + name for name in (*COMPARED_FEATURES, *user_names)]
    return names


def _user_column_names(panel: Panel) -> list[str]:
    return [name for name in panel.frame.columns if name.startswith(USER_PREFIX)]


def _session_features(panel: Panel, layout: Layout, hours: HoursSettings | None) -> dict[str, np.ndarray]:
    """Return the features `in_session` and `session_left`, the fraction of the trading session left at a bar's close.

    They come from the scheduled hours alone, so they cannot reveal that a day's data ends early.
    """
    wanted = [name for name in SESSION_FEATURES if name in layout.sources]
    if not wanted:
        return {}
    if hours is None or not hours.has_hours:
        raise InputError(f"The feature {wanted[0]} needs the trading hours. Give them as session or calendar.")
    sessions = panel.sessions(hours)
    remaining_ns = (sessions.ends - panel.times - layout.bar_ns).clip(min=0)
    length_ns = (sessions.ends - sessions.opens).clip(min=1)
    return {"in_session": ~sessions.outside, "session_left": remaining_ns / length_ns}


def _spread_feature(panel: Panel, layout: Layout, spreads_bps: Sequence[float]) -> dict[str, np.ndarray]:
    """Return the feature `spread`, which is ln(1 + the bar's spread in basis points), if the layout has it.

    The spread that the next order will pay is the next bar's, which is not known yet.
    """
    if SPREAD_FEATURE not in layout.sources:
        return {}
    spreads = np.broadcast_to(spreads_bps, len(panel.symbols)).repeat(np.diff(panel.bounds))
    if "spread_bps" in panel.frame:
        spreads = np.where(np.isnan(panel.column("spread_bps")), spreads, panel.column("spread_bps"))
    return {SPREAD_FEATURE: np.log1p(spreads).clip(max=FEATURE_LIMIT)}


def _make_cross_sectional(
    panel: Panel, layout: Layout, values: np.ndarray, first_rows: list[int], members: np.ndarray | None
) -> None:
    """Replace the `rank_*` and `relative_*` columns of `values`, in place, by comparisons across the symbols.

    They arrive holding each symbol's own feature. They become its rank among the symbols at that time, or its
    difference from their mean. `first_rows` has each symbol's first fully warmed-up row, so that values still warming
    up are left out, as are the rows that are not `members` of the universe.
    """
    warming_up = np.zeros(len(panel), bool)
    for rows, first_row in zip(panel.slices(), first_rows, strict=True):
        warming_up[rows][: first_row + 1 - layout.window - rows.start] = True

    def compare_column(index: int) -> None:
        name = layout.columns[index]
        column = values[:, index].astype(float)
        column[warming_up] = np.nan
        if members is not None:
            column[~members] = np.nan
        compare = cross_sectional_ranks if name.startswith(RANK) else cross_sectional_deviations
        limit = limit_of(name)
        values[:, index] = compare(panel, column).clip(-limit, limit)

    compared = [index for index, name in enumerate(layout.columns) if name != source_of(name)]
    threads.for_each(compare_column, compared, MAX_COMPARING_THREADS)
