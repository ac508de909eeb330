"""Every bar received so far, kept in memory, and the slices of them that trading, retraining and backtests need."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market import (
    ADJUSTMENTS,
    CONTRACT_ID,
    CORRECTION,
    DAY_NS,
    DELISTED,
    DIVIDEND,
    EVENT_COLUMNS,
    FEED_COLUMNS,
    OHLCV,
    OPEN_UNKNOWN,
    SIDE_COLUMNS,
    SPLIT,
    USER_PREFIX,
    VOLATILITY_DAYS,
    WARM_UP,
    Layout,
    Panel,
    Period,
    adjusted_prices,
    factor_changes,
    is_enough_history,
    is_enough_risk_history,
    last_finished,
    remember_zones,
    stamps,
    universe_flags,
)
from tradesim.strategies import Causality
from tradesim_agents.online.settings import OnlineSettings

# A registry stores each bar's values in the order of `History.columns`, so that order is a format.
OPTIONAL_COLUMNS = ("spread_bps", "funding_rate", OPEN_UNKNOWN, *ADJUSTMENTS)
CLOSE = OHLCV.index("close")
VOLUME = OHLCV.index("volume")
IS_DELISTED = -1 - len(FEED_COLUMNS)

# The ATR is recursive. Over this many bars it forgets its start by a factor of 1e33, far below a float's last bit.
LEAD_IN_BARS = 1024
VOLATILITY_LEAD_IN_NS = (max(VOLATILITY_DAYS) + 10) * DAY_NS  # enough for `vol_target`, unless there was a halt
TRADED_VALUE_LEAD_IN_NS = 14 * DAY_NS  # enough for `universe_top`, whose window is a week of short bars
SLOW_LEAD_IN_BARS = WARM_UP + 3  # of the slow timeframe; the first and the last may be incomplete

NewBars = Mapping[str, tuple[np.ndarray, np.ndarray]]  # for each symbol, times and their (bars, columns) values


class Open(NamedTuple):
    """How a bar has opened: its first price as traded, and any split and dividend since the bar before."""

    price: float
    split: float = 1.0  # new shares for each old one
    dividend: float = 0.0  # for each new share


def is_total_loss(values: np.ndarray) -> np.ndarray:
    """Return, for each bar (a row of `values`), whether it marks a delisting at a close of 0."""
    return (values[:, IS_DELISTED] == 1) & (values[:, CLOSE] == 0)


class Series:
    """One symbol's bars, in arrays that double in size when they are full."""

    def __init__(self, columns: int) -> None:
        self._times = np.empty(0, np.int64)
        self._values = np.empty((0, columns))
        self.count = 0
        self.factor_row = 0  # the last row whose price adjustment was worked out
        self.factor = 1.0  # that adjustment

    @property
    def times(self) -> np.ndarray:
        """Return the bars' times, in nanoseconds."""
        return self._times[: self.count]

    @property
    def values(self) -> np.ndarray:
        """Return the symbol's bars as an array with a row for each: open, high, low, close, volume and any extras."""
        return self._values[: self.count]

    def extend(self, times: np.ndarray, values: np.ndarray) -> None:
        """Append bars that are later than all those so far."""
        stop = self.count + len(times)
        if stop > len(self._times):
            self._times = np.resize(self.times, 2 * stop)
            self._values = np.resize(self.values, (2 * stop, values.shape[1]))
        self._times[self.count : stop] = times
        self._values[self.count : stop] = values
        self.count = stop

    def rows(self, period: Period) -> range:
        """Return the rows whose times lie in the period."""
        return range(self.times.searchsorted(period.start), self.times.searchsorted(period.end, "right"))


class History:
    """Every bar that paper trading has accepted, kept in memory by symbol, at the prices that were received."""

    def __init__(
        self, layout: Layout, zones: dict[str, str | None], settings: OnlineSettings, input_columns: Sequence[str] = ()
    ) -> None:
        self.layout = layout
        self.zones = zones
        self.series: dict[str, Series] = {}
        self.user_features = [name for name in layout.sources if name.startswith(USER_PREFIX)]
        self._universe = settings.universe
        if self._universe and self._universe not in self.user_features:
            input_columns = [self._universe, *input_columns]
        self.columns = [*OHLCV, *self.user_features, *input_columns]
        self.columns += [*OPTIONAL_COLUMNS, settings.rate_column, DELISTED, *FEED_COLUMNS]
        self.side_columns: tuple[str, ...] = ()  # the features that were joined from `side_data`
        self.computed: tuple[str, ...] = ()  # the features that the user's `feature_fn` has given
        self.computed_causality: Causality | None = None  # what a check of that function found
        self._has_feature_fn = settings.feature_fn is not None
        self._input_columns = input_columns
        self._ranks_by_value = settings.universe_top is not None
        self._needs_volatility = settings.sized_by_risk
        # A policy with features may be retrained into one that reads the risk model. A strategy has no features.
        self._needs_risk_model = settings.portfolio and bool(layout.names or settings.uses_risk_model)
        rate_column = len(self.columns) + IS_DELISTED - 1  # by its place, since it may have a feature's name
        self._filled_forward = [VOLUME, *map(self.columns.index, (*self.user_features, CONTRACT_ID)), rate_column]
        self._present = set(range(len(OHLCV)))  # the traded columns that have had a value
        self._is_traded_column = np.array([name == CORRECTION or name not in FEED_COLUMNS for name in self.columns])

    def values_of(self, bars: pd.DataFrame) -> np.ndarray:
        """Return a table of bars as an array with this history's columns, and NaN where the table has none."""
        for name in self.user_features:
            if name not in bars and not self._has_feature_fn:
                hint = suggest(name, bars.columns) or " A feed must name it in a header, again after each restart."
                raise InputError(f"The bars lack the policy's feature column {name!r}.{hint}")
        if self._universe:
            universe_flags(bars, self._universe)  # It refuses a bad column before anything is stored.
        self.side_columns = tuple(bars.attrs.get(SIDE_COLUMNS, self.side_columns))
        values = np.full((len(bars), len(self.columns)), np.nan)
        for column, name in enumerate(self.columns):
            if name in bars:
                values[:, column] = bars[name].to_numpy(np.float64, na_value=np.nan)
        delisted = values[:, IS_DELISTED]
        delisted[delisted == 0] = np.nan  # a blank takes no room in the registry
        return values

    def extend(self, symbol: str, times: np.ndarray, values: np.ndarray) -> None:
        """Append bars to a symbol's series, and start the series if the symbol is new."""
        has_value = ~np.isnan(values).all(axis=0)
        self._present.update(np.flatnonzero(has_value & self._is_traded_column).tolist())
        self.series.setdefault(symbol, Series(values.shape[1])).extend(times, values)

    @contextmanager
    def with_trial_bars(self, time_ns: int, opens: Mapping[str, Open]) -> Iterator[None]:
        """Give each of these symbols one more bar for the length of the `with` block, whose price stays at its open.

        The bar has no funding. Its volume and its other columns are those of the bar before.
        """
        present = self._present.copy()
        for symbol, opening in opens.items():
            values = self.series[symbol].values[-1:].copy()
            values[0, : CLOSE + 1] = opening.price
            values[0, self.columns.index("funding_rate")] = np.nan
            values[0, self.columns.index(SPLIT)] = opening.split if opening.split != 1 else np.nan
            values[0, self.columns.index(DIVIDEND)] = opening.dividend or np.nan
            self.extend(symbol, np.array([time_ns]), values)
        try:
            yield
        finally:
            self._present = present
            for symbol in opens:
                self.series[symbol].count -= 1

    @property
    def counts(self) -> dict[str, int]:
        """Return each symbol's number of bars."""
        return {name: series.count for name, series in self.series.items()}

    def until(self, stops: Mapping[str, int]) -> Panel:
        """Return a panel of each named symbol's bars, from its first to before its row in `stops`."""
        return self.panel((name, range(stop)) for name, stop in sorted(stops.items()))

    def set_computed(self, panel: Panel, columns: Mapping[str, np.ndarray]) -> None:
        """Store the features that a `feature_fn` gave for a panel of each symbol's first bars."""
        for name in self.user_features:
            if name not in columns and np.isnan(panel.column(name)).all():
                raise InputError(f"Neither the bars nor feature_fn give the policy's feature column {name!r}.")
        self.computed = tuple(name for name in columns if name in self.columns)
        for name in self.computed:
            column = self.columns.index(name)
            self._present.add(column)
            for symbol, rows in zip(panel.symbols, panel.slices(), strict=True):
                self.series[symbol].values[: rows.stop - rows.start, column] = columns[name][rows]

    def last_times(self, until: int, count: int) -> np.ndarray:
        """Return the last `count` distinct times at which any symbol has a bar, up to and including `until`."""
        latest = []
        for series in self.series.values():
            stop = series.rows(Period(end=until)).stop
            latest.append(series.times[:stop][-count:])
        return np.unique(np.concatenate(latest))[-count:]

    def lacks_feature(self, panel: Panel) -> bool:
        """Return whether one of the user's `feature_*` columns is NaN in every row, so that no symbol can trade yet."""
        return any(np.isnan(panel.column(name)).all() for name in self.user_features)

    def during(self, period: Period) -> Panel:
        """Return a panel of all the bars in the period, after enough earlier ones to warm up the features."""
        return self.panel((name, series.rows(period)) for name, series in sorted(self.series.items()))

    def panel(self, wanted: Iterable[tuple[str, range]]) -> Panel:
        """Return a panel of the `wanted` rows of each named symbol, preceded by earlier bars to warm up the features.

        The warm-up is long enough that the wanted rows get exactly the features and adjusted prices that they would in
        a panel of the whole history. So results do not depend on how the bars are split into batches.
        """
        names = []
        times = []
        values = []
        factors = []
        for name, rows in wanted:
            if not rows:
                continue
            series = self.series[name]
            start = self._lead_in_start(series, rows.start)
            names.append(name)
            times.append(series.times[start : rows.stop])
            values.append(self._slice(series, start, rows.stop))
            factors.append(self._price_factor(series, start))
        codes = np.repeat(np.arange(len(names)), [len(each) for each in times])
        bars = self._table(np.concatenate(times), pd.Categorical.from_codes(codes, names), np.concatenate(values))
        remember_zones(bars, {name: self.zones.get(name) for name in names})
        panel = Panel(adjusted_prices(bars, np.array(factors)))
        panel.side_columns = self.side_columns
        panel.computed = self.computed
        panel.computed_causality = self.computed_causality
        return panel

    def _table(self, times: np.ndarray, symbols: pd.Categorical, values: np.ndarray) -> pd.DataFrame:
        columns = {
            name: values[:, column]
            for column, name in enumerate(self.columns)
            if column in self._present or name in self.user_features or name in self._input_columns
        }
        return pd.DataFrame({"timestamp": stamps(times), "symbol": symbols} | columns)

    def _price_factor(self, series: Series, row: int) -> float:
        """Return the factor that adjusts this row's prices for the dividends, splits and rolls of all earlier bars."""
        if series.factor_row > row:
            series.factor_row = 0
            series.factor = 1.0
        has_events = any(self.columns.index(name) in self._present for name in EVENT_COLUMNS)
        if has_events and series.factor_row < row:
            values = self._slice(series, series.factor_row, row + 1)
            symbols = pd.Categorical.from_codes(np.zeros(len(values), int), [""])
            changes = factor_changes(self._table(series.times[series.factor_row : row + 1], symbols, values))
            series.factor = np.r_[series.factor, changes].cumprod()[-1]
        series.factor_row = row
        return series.factor

    def _lead_in_start(self, series: Series, row: int) -> int:
        """Return the first row that the observation and the position size at `row` depend on."""
        layout = self.layout
        oldest = max(row - layout.window, 0)
        lead_in = LEAD_IN_BARS
        if self._ranks_by_value:
            first = int(series.times.searchsorted(series.times[oldest] - TRADED_VALUE_LEAD_IN_NS))
            lead_in = max(lead_in, oldest - first)
        while layout.slow_names and lead_in < oldest:
            times = series.times[oldest - lead_in : oldest]
            slow_starts, _ = last_finished(times, layout.bar_ns, str(layout.slow_timeframe))
            if len(slow_starts) > SLOW_LEAD_IN_BARS:
                break
            lead_in *= 2
        if self._needs_volatility:  # the bar before the first is stepped from, and so needs its volatility too
            first = int(series.times.searchsorted(series.times[oldest] - VOLATILITY_LEAD_IN_NS))
            lead_in = max(lead_in, oldest - first)
        while lead_in < oldest and not self._is_enough_to_size(series, slice(oldest - lead_in, oldest + 1)):
            lead_in *= 2
        return max(oldest - lead_in, 0)

    def _is_enough_to_size(self, series: Series, rows: slice) -> bool:
        """Return whether these rows give the same volatility and risk model at their end as the whole history would."""
        bars = (series.times[rows], series.values[rows, CLOSE], series.values[rows, VOLUME])
        if self._needs_volatility and not is_enough_history(*bars):
            return False
        return not self._needs_risk_model or is_enough_risk_history(*bars, self.layout.bar_ns)

    def _slice(self, series: Series, start: int, stop: int) -> np.ndarray:
        """Return a copy of a series' rows from `start` to `stop`, with gaps in the first row filled from earlier bars.

        This covers the columns that are forward-filled later (user features, volume, contract id and interest rate),
        whose last known value may lie before `start`.
        """
        values = series.values[start:stop].copy()
        for column in self._filled_forward:
            if column not in self._present or _is_known(values[0, column], column):
                continue
            known_rows = np.flatnonzero(_is_known(series.values[:start, column], column))
            if len(known_rows):
                values[0, column] = series.values[known_rows[-1], column]
        return values


def _is_known(values: np.ndarray, column: int) -> np.ndarray:
    return values > 0 if column == VOLUME else np.isfinite(values)
