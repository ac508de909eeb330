"""The market's half of an observation: which features, their values, and their scaling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.compiler.simd import aligned_zeros
from tradesim.errors import InputError, format_list, notify, suggest
from tradesim.market.cross_section import compared
from tradesim.market.feature_names import (
    ACCOUNT_FEATURES,
    ALWAYS_OBSERVED,
    BAR_FEATURES,
    BUILT_IN_FEATURES,
    COMPARED_FEATURES,
    FEATURES_VERSION,
    PORTFOLIO_FEATURES,
    RANK,
    RELATIVE,
    SESSION_FEATURES,
    TREND_FEATURES,
    USER_PREFIX,
    source_of,
)
from tradesim.market.forecast import Forecast
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.indicators import FEATURE_LIMIT, WARM_UP, bar_features, calendar_features, trend_features
from tradesim.market.panel import Panel
from tradesim.market.reading.bars.events import column_for
from tradesim.market.resample import bucket_bounds, show_length
from tradesim.market.settings import ADJUSTMENTS, CONTRACT, DELISTED, OPEN_UNKNOWN, OPTIONAL, STANDARD

OHLCV = ("open", "high", "low", "close", "volume")
FLOAT32_MAX = float(np.finfo(np.float32).max)
NO_FORECAST = np.zeros(1, np.float32)
_BLOCK = 4096  # rows worked on at a time, so that they stay in the cache


class Scaling(NamedTuple):
    mean: np.ndarray  # (features,) float32
    deviation: np.ndarray  # (features,) float32

    @classmethod
    def fit(cls, blocks: Sequence[np.ndarray]) -> Self:
        """The mean and population deviation of these rows. A constant feature is only centred."""
        pieces = [block[i : i + _BLOCK] for block in blocks for i in range(0, len(block), _BLOCK)]
        count = sum(map(len, pieces))
        mean = sum(piece.sum(axis=0, dtype=np.float64) for piece in pieces) / count
        deviation = np.sqrt(sum(np.square(piece - mean).sum(axis=0) for piece in pieces) / count)
        constant = deviation <= 1e-6 * np.abs(mean) + 1e-30
        return cls(np.asarray(mean, np.float32), np.where(constant, 1, deviation).astype(np.float32))

    def apply(self, values: np.ndarray, limit: float = FEATURE_LIMIT) -> None:
        """Turn rows of features into clipped z-scores, in place."""
        # Spread over a block beforehand, since NumPy is slow to broadcast so short a row.
        mean, deviation = (np.tile(part, (min(len(values), _BLOCK), 1)) for part in self)
        with np.errstate(over="ignore"):
            for block in np.split(values, range(_BLOCK, len(values), _BLOCK)):
                block -= mean[: len(block)]
                block /= deviation[: len(block)]
                np.clip(block, -limit, limit, out=block)


@dataclass(frozen=True)
class Layout:
    """An observation is `window` rows of `columns`, oldest first, followed by the account and any forecast."""

    names: tuple[str, ...]
    window: int = 1
    slow_timeframe: str | None = None
    bar_ns: int = 0  # a bar's length, which tells when a slow bar is finished
    scaling: Scaling | None = None
    version: int = FEATURES_VERSION  # of the features' arithmetic
    forecast: Forecast | None = None  # from the scaled features
    portfolio: bool = False  # then there is such a row for each symbol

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
        if names is None:
            sources = (*COMPARED_FEATURES, *_user_columns(panel)) if portfolio else ()
            built_in = BUILT_IN_FEATURES + SESSION_FEATURES * hours
            names = [*built_in, *_user_columns(panel), *(p + n for p in (RELATIVE, RANK) for n in sources)]
        return cls(tuple(names), window, slow_timeframe, panel.bar_ns, portfolio=portfolio)

    @property
    def sources(self) -> tuple[str, ...]:
        """The features of single symbols that it is made from."""
        return tuple(dict.fromkeys(map(source_of, self.names)))

    @property
    def slow_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name in BAR_FEATURES) if self.slow_timeframe else ()

    @property
    def columns(self) -> tuple[str, ...]:
        return (*(name for name in self.names if name not in ACCOUNT_FEATURES), *(f"slow_{n}" for n in self.slow_names))

    @property
    def account(self) -> tuple[str, ...]:
        observed = ALWAYS_OBSERVED + PORTFOLIO_FEATURES * self.portfolio + self.names
        return tuple(name for name in ACCOUNT_FEATURES if name in observed)

    @property
    def observed(self) -> tuple[str, ...]:
        """A name for each value of an observation."""
        lags = range(self.window - 1, -1, -1)
        market = (f"{name}[-{lag}]" if lag else name for lag in lags for name in self.columns)
        return (*market, *self.account, *["forecast"] * (self.forecast is not None))

    def starts(self, rows: np.ndarray) -> np.ndarray:
        """Where each row's window begins in the flattened features."""
        return np.maximum(rows + 1 - self.window, 0) * len(self.columns)

    def forecasts(self, scaled: np.ndarray) -> np.ndarray:
        """For each row of features."""
        return self.forecast.values(scaled, self.starts(np.arange(len(scaled)))) if self.forecast else NO_FORECAST

    def scaled(self, scaling: Scaling) -> Self:
        return replace(self, scaling=scaling)


class Features(NamedTuple):
    values: np.ndarray  # (rows, columns) float32
    scale: np.ndarray  # (rows,) float64, an ordinary bar's move as a fraction of the price
    ready: list[int]  # per symbol, the first row with a whole observation behind it


def compute(panel: Panel, layout: Layout, hours: HoursSettings | None = None) -> Features:
    _check_columns(panel, layout)
    of_sessions = _session_features(panel, layout, hours)
    values, scale = aligned_zeros(len(panel), len(layout.columns)), np.empty(len(panel))
    ohlcv = [panel.column(name) for name in OHLCV]
    user_columns = {name: panel.column(name) for name in layout.sources if name.startswith(USER_PREFIX)}
    ready, carried, late = [], dict.fromkeys(user_columns, 0), dict[str, list[range]]()
    for rows in panel.slices():
        times, prices = panel.times[rows], [column[rows] for column in ohlcv]
        columns, scale[rows] = bar_features(*prices)
        columns |= calendar_features(times)
        columns |= {name: column[rows] for name, column in of_sessions.items()}
        if set(layout.sources) & set(TREND_FEATURES):
            columns |= trend_features(prices[OHLCV.index("close")], scale[rows])
        first = WARM_UP
        for name, column in user_columns.items():
            columns[name], known_from, gaps = _carry_forward(column[rows])
            first, carried[name] = max(first, known_from), carried[name] + gaps
            if known_from > WARM_UP:
                late.setdefault(name, []).append(range(rows.start + WARM_UP, rows.start + known_from))
        if layout.slow_names:
            slow, known_from = _slow_features(times, prices, layout)
            columns, first = columns | slow, max(first, known_from)
        _gather([columns[source_of(name)] for name in layout.columns], values[rows])
        ready.append(rows.start + first + layout.window - 1)
    _compare(panel, layout, values, ready)
    for name, gaps in carried.items():
        if gaps:
            notify(f"{name} is missing in {gaps:,} rows; each takes the last value before it.")
    for name, lost in late.items():
        notify(
            f"{name} starts late: it has no value up to {panel.describe_row(lost[0][-1])}. That leaves "
            f"{sum(map(len, lost)):,} bars untraded, and any training, validation and test periods divide the rest. "
            "To use those bars, fill the column or leave it out of `features`."
        )
    if layout.scaling is not None:
        layout.scaling.apply(values)
    return Features(values, scale, ready)


def _session_features(panel: Panel, layout: Layout, hours: HoursSettings | None) -> dict[str, np.ndarray]:
    """As of each bar's close, and by the clock alone: a day whose bars will stop early does not show it."""
    if not (wanted := [name for name in SESSION_FEATURES if name in layout.sources]):
        return {}
    if hours is None or not hours.has_hours:
        raise InputError(f"The feature {wanted[0]} needs the hours, from session or calendar.")
    sessions = panel.sessions(hours)
    left = (sessions.ends - panel.times - layout.bar_ns).clip(min=0) / (sessions.ends - sessions.opens).clip(min=1)
    return {"in_session": ~sessions.outside, "session_left": left}


def _compare(panel: Panel, layout: Layout, values: np.ndarray, ready: list[int]) -> None:
    """Turns the columns that compare symbols from their sources' values into their own."""
    for at, name in enumerate(layout.columns):
        if name != source_of(name):
            column, limit = values[:, at].astype(float), limit_of(name)
            for rows, first in zip(panel.slices(), ready, strict=True):
                column[rows][: first + 1 - layout.window - rows.start] = np.nan  # still warming up
            values[:, at] = compared(name, panel, column).clip(-limit, limit)


def limit_of(name: str) -> float:
    """Of an observed value, either side of zero."""
    return FLOAT32_MAX if name.removeprefix(RELATIVE).startswith(USER_PREFIX) else FEATURE_LIMIT


def last_finished(times_ns: np.ndarray, bar_ns: int, every: str) -> tuple[np.ndarray, np.ndarray]:
    """Each slow bar's first row, and for each row the last slow bar finished by its close (−1 before any)."""
    starts, ends = bucket_bounds(times_ns, every)
    if len(starts) and ends[0] - starts[0] <= bar_ns:
        raise InputError(f"slow_timeframe = {every!r} must be longer than the bars, {show_length(bar_ns)}.")
    opens_bucket = np.r_[True, starts[1:] != starts[:-1]]
    # A row finishes its slow bar only if it is the bar's last and the clock alone says so. Where the clock says
    # so too early, because the bars are shorter than `bar_ns`, later rows would leak into the slow bar.
    finishes = times_ns + bar_ns >= ends
    opens_bucket[1:] |= finishes[:-1]
    return np.flatnonzero(opens_bucket), np.cumsum(opens_bucket) - 2 + finishes


def _slow_features(times: np.ndarray, prices: list[np.ndarray], layout: Layout) -> tuple[dict[str, np.ndarray], int]:
    firsts, finished = last_finished(times, layout.bar_ns, str(layout.slow_timeframe))
    open_, high, low, close, volume = prices
    slow_bars = [
        open_[firsts],
        np.maximum.reduceat(high, firsts),
        np.minimum.reduceat(low, firsts),
        close[np.r_[firsts[1:], len(times)] - 1],
        np.add.reduceat(volume, firsts),
    ]
    for column in slow_bars:
        column.flags.writeable = False
    columns, _ = bar_features(*slow_bars)
    # The first slow bar may be cut short by the start of the data, but only its close is ever read.
    known = np.maximum(finished, 0)
    return {f"slow_{name}": columns[name][known] for name in layout.slow_names}, int(finished.searchsorted(WARM_UP))


def _carry_forward(column: np.ndarray) -> tuple[np.ndarray, int, int]:
    """The column without gaps, its first known row, and how many gaps came after that."""
    missing = np.isnan(column)
    known_from = len(column) if missing.all() else int(missing.argmin())
    if missing.any():
        column = pd.Series(column).ffill().fillna(0).to_numpy()
    return np.clip(column, -FLOAT32_MAX, FLOAT32_MAX), known_from, int(missing[known_from:].sum())


def _gather(columns: list[np.ndarray], out: np.ndarray) -> None:
    for start in range(0, len(out), _BLOCK):
        for index, column in enumerate(columns):
            out[start : start + _BLOCK, index] = column[start : start + _BLOCK]


def warn_of_unobserved_columns(panel: Panel) -> None:
    known = (
        *STANDARD,
        *OPTIONAL,
        *ADJUSTMENTS,
        OPEN_UNKNOWN,
        DELISTED,
        CONTRACT,
        *(column_for(panel.frame, role) for role in ("dividend", "capital_gain", "split")),
    )
    if others := [name for name in panel.frame.columns if name not in known and not name.startswith(USER_PREFIX)]:
        notify(
            f"The agent does not see {format_list(others, 8)}: it is given only columns named feature_*. "
            f"To add one, rename it, or use --columns feature_{others[0]}={others[0]}."
        )


def _user_columns(panel: Panel) -> list[str]:
    return [name for name in panel.frame.columns if name.startswith(USER_PREFIX)]


def _check_columns(panel: Panel, layout: Layout) -> None:
    for name in layout.sources:
        if name.startswith(USER_PREFIX):
            if name not in panel.frame:
                raise InputError(f"The bars lack the feature column {name!r}.{suggest(name, _user_columns(panel))}")
            if panel.frame[name].isna().all():
                raise InputError(f"{name} holds no values. Fill it, drop it, or leave it out of `features`.")
