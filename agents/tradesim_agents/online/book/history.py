"""Every bar taken so far, in memory, and the slices of it that features, retraining and gates need."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market.adjustment import EVENT_COLUMNS, adjusted_prices, factor_changes
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.features import OHLCV, Layout
from tradesim.market.indicators import WARM_UP
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, Period, stamps
from tradesim.market.reading.schema import remember_zones
from tradesim.market.settings import ADJUSTMENTS, CONTRACT_ID, DELISTED, OPEN_UNKNOWN, RISK_FREE
from tradesim.market.slow_features import last_finished
from tradesim.market.volatility import VOLATILITY_DAYS, is_enough_history

OPTIONAL = ("spread_bps", "funding_rate", OPEN_UNKNOWN, *ADJUSTMENTS)  # and then the risk-free rate, and `delisted`
RARE = len(OPTIONAL)  # how many of the last columns most bars lack
TARGET, EARNED = -2, -1  # the columns after a bar's own: the book's decision, and production's return in the bar
ENDS = -3  # the column `delisted`
HIGH, LOW, CLOSE, VOLUME = map(OHLCV.index, ("high", "low", "close", "volume"))
# The ATR is recursive. Over this many bars it forgets its start by a factor of 1e33, far below a float's last bit.
LEAD_IN = 1024
VOLATILITY_NS = (max(VOLATILITY_DAYS) + 10) * DAY_NS  # enough for the volatility, unless there was a halt


def total_losses(values: np.ndarray) -> np.ndarray:
    """Mark the bars that end a listing at a close of 0."""
    return (values[:, ENDS] == 1) & (values[:, CLOSE] == 0)


class Series:
    """One symbol's bars. The arrays double when they are full."""

    def __init__(self, width: int) -> None:
        self._times, self._values, self.count = np.empty(0, np.int64), np.empty((0, width)), 0
        self.factor = 0, 1.0  # the last row whose adjustment was worked out, and that

    @property
    def times(self) -> np.ndarray:
        return self._times[: self.count]

    @property
    def values(self) -> np.ndarray:
        return self._values[: self.count]

    def extend(self, times: np.ndarray, values: np.ndarray) -> None:
        stop = self.count + len(times)
        if stop > len(self._times):
            self._times = np.resize(self.times, 2 * stop)
            self._values = np.resize(self.values, (2 * stop, values.shape[1]))
        self._times[self.count : stop], self._values[self.count : stop], self.count = times, values, stop

    def rows(self, period: Period) -> range:
        return range(self.times.searchsorted(period.start), self.times.searchsorted(period.end, "right"))


class History:
    def __init__(
        self, layout: Layout, zones: dict[str, str | None], sized_by_risk: bool = False, rate: str = RISK_FREE
    ) -> None:
        self.layout, self.zones, self.sized_by_risk = layout, zones, sized_by_risk
        self.user_features = [name for name in layout.sources if name.startswith(USER_PREFIX)]
        self.columns = [*OHLCV, *self.user_features, *OPTIONAL, rate, DELISTED]
        self.carried = [VOLUME, *map(self.columns.index, (*self.user_features, CONTRACT_ID)), len(self.columns) - 2]
        self.given = set(range(len(OHLCV)))  # the columns that have had a value
        self.series: dict[str, Series] = {}

    def values_of(self, bars: pd.DataFrame) -> np.ndarray:
        for name in self.user_features:
            if name not in bars:
                hint = suggest(name, bars.columns) or " A feed must name it in a header, again after each restart."
                raise InputError(f"The bars lack the policy's feature column {name!r}.{hint}")
        values = np.full((len(bars), len(self.columns) + 2), np.nan)
        for at, name in enumerate(self.columns):
            if name in bars:
                values[:, at] = bars[name].to_numpy(np.float64, na_value=np.nan)
        delisted = values[:, self.columns.index(DELISTED)]
        delisted[delisted == 0] = np.nan  # a blank takes no room in the registry
        return values

    def extend(self, symbol: str, times: np.ndarray, values: np.ndarray) -> None:
        self.given.update(np.flatnonzero(~np.isnan(values).all(axis=0)).tolist())
        self.series.setdefault(symbol, Series(values.shape[1])).extend(times, values)

    def ticks(self, until: int, count: int) -> np.ndarray:
        """The last distinct times up to this one."""
        latest = [series.times[: series.rows(Period(end=until)).stop][-count:] for series in self.series.values()]
        return np.unique(np.concatenate(latest))[-count:]

    def during(self, period: Period) -> tuple[Panel, np.ndarray]:
        return self.panel((name, series.rows(period)) for name, series in sorted(self.series.items()))

    def panel(self, wanted: Iterable[tuple[str, range]]) -> tuple[Panel, np.ndarray]:
        """These rows of each symbol, after enough earlier ones that they are observed and priced, to the bit, as they
        would be after all of them. Beside the panel come its rows as they are kept here."""
        names, times, parts, factors = [], [], [], []
        for name, rows in wanted:
            if len(rows):
                series = self.series[name]
                start = self._lead_in(series, rows.start)
                names.append(name)
                times.append(series.times[start : rows.stop])
                parts.append(self._carried(series.values, start, rows.stop))
                factors.append(self._factor(series, start))
        values, codes = np.concatenate(parts), np.repeat(np.arange(len(names)), [len(part) for part in parts])
        bars = self._frame(np.concatenate(times), pd.Categorical.from_codes(codes, names), values)
        remember_zones(bars, {name: self.zones.get(name) for name in names})
        return Panel(adjusted_prices(bars, np.array(factors))), values

    def _frame(self, times: np.ndarray, symbols: pd.Categorical, values: np.ndarray) -> pd.DataFrame:
        columns = {
            name: values[:, at]
            for at, name in enumerate(self.columns)
            if at in self.given or name in self.user_features
        }
        return pd.DataFrame({"timestamp": stamps(times), "symbol": symbols} | columns)

    def _factor(self, series: Series, row: int) -> float:
        """That adjusts this row's prices, from the events of all the bars before."""
        known, factor = series.factor if series.factor[0] <= row else (0, 1.0)
        if known < row and self.given & {*map(self.columns.index, EVENT_COLUMNS)}:
            part = self._carried(series.values, known, row + 1)
            symbols = pd.Categorical.from_codes(np.zeros(len(part), int), [""])
            factor = np.r_[factor, factor_changes(self._frame(series.times[known : row + 1], symbols, part))].cumprod()[
                -1
            ]
        series.factor = row, factor
        return factor

    def _lead_in(self, series: Series, row: int) -> int:
        layout = self.layout
        oldest, reach = max(row - layout.window, 0), LEAD_IN
        while layout.slow_names and reach < oldest:
            firsts, _ = last_finished(series.times[oldest - reach : oldest], layout.bar_ns, str(layout.slow_timeframe))
            if len(firsts) > WARM_UP + 3:
                break
            reach *= 2
        if self.sized_by_risk:  # the bar before the first is stepped from, and so needs its volatility too
            reach = max(reach, oldest - int(series.times.searchsorted(series.times[oldest] - VOLATILITY_NS)))
            while reach < oldest:
                rows = slice(oldest - reach, oldest + 1)
                if is_enough_history(series.times[rows], series.values[rows, CLOSE], series.values[rows, VOLUME]):
                    break
                reach *= 2
        return max(oldest - reach, 0)

    def _carried(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """A missing feature, volume, contract or rate takes the last one known, which may lie before the slice."""
        part = values[start:stop].copy()
        for column in self.carried:
            known = (lambda x: x > 0) if column == VOLUME else np.isfinite
            if (
                column in self.given
                and not known(part[0, column])
                and len(earlier := np.flatnonzero(known(values[:start, column])))
            ):
                part[0, column] = values[earlier[-1], column]
        return part
