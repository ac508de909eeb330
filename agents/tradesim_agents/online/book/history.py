"""Every bar taken so far, in memory, and the slices of it that features, retraining and gates need."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from tradesim.errors import InputError, suggest
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.features import OHLCV, Layout, last_finished
from tradesim.market.indicators import VOLATILITY_DAYS, WARM_UP
from tradesim.market.periods import DAY_NS, Period, stamps
from tradesim.market.pool import Pool
from tradesim.market.reading.schema import remember_zones
from tradesim.market.settings import OPEN_UNKNOWN

OPTIONAL = ("spread_bps", "funding_rate", OPEN_UNKNOWN)
TARGET, EARNED = -2, -1  # the columns after a bar's own: the book's decision, and production's return in the bar
HIGH, LOW, CLOSE, VOLUME = map(OHLCV.index, ("high", "low", "close", "volume"))
# The ATR is recursive. Over this many bars it forgets its start by a factor of 1e33, far below a float's last bit.
LEAD_IN = 1024
VOLATILITY_NS = max(VOLATILITY_DAYS) * DAY_NS


class Series:
    """One symbol's bars. The arrays double when they are full."""

    def __init__(self, width: int) -> None:
        self._times, self._values, self.count = np.empty(0, np.int64), np.empty((0, width)), 0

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
    def __init__(self, layout: Layout, zones: dict[str, str | None], sized_by_risk: bool = False) -> None:
        self.layout, self.zones, self.sized_by_risk = layout, zones, sized_by_risk
        self.user_features = [name for name in layout.sources if name.startswith(USER_PREFIX)]
        self.columns = [*OHLCV, *self.user_features, *OPTIONAL]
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
        return values

    def extend(self, symbol: str, times: np.ndarray, values: np.ndarray) -> None:
        self.series.setdefault(symbol, Series(values.shape[1])).extend(times, values)

    def ticks(self, until: int, count: int) -> np.ndarray:
        """The last distinct times up to this one."""
        latest = [series.times[: series.rows(Period(end=until)).stop][-count:] for series in self.series.values()]
        return np.unique(np.concatenate(latest))[-count:]

    def during(self, period: Period) -> tuple[Pool, np.ndarray]:
        return self.pool((name, series.rows(period)) for name, series in sorted(self.series.items()))

    def pool(self, wanted: Iterable[tuple[str, range]]) -> tuple[Pool, np.ndarray]:
        """These rows of each symbol, after enough earlier ones that they are observed and priced, to the bit, as they
        would be after all of them. Beside the pool come its rows as they are kept here."""
        names, times, parts = [], [], []
        for name, rows in wanted:
            if len(rows):
                series = self.series[name]
                start = self._lead_in(series, rows.start)
                names.append(name)
                times.append(series.times[start : rows.stop])
                parts.append(self._carried(series.values, start, rows.stop))
        values, codes = np.concatenate(parts), np.repeat(np.arange(len(names)), [len(part) for part in parts])
        columns = {
            name: column
            for name, column in zip(self.columns, values.T, strict=False)
            if name not in OPTIONAL or not np.isnan(column).all()
        }
        keys = {"timestamp": stamps(np.concatenate(times)), "symbol": pd.Categorical.from_codes(codes, names)}
        remember_zones(bars := pd.DataFrame(keys | columns), {name: self.zones.get(name) for name in names})
        return Pool(bars), values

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
        return max(oldest - reach, 0)

    def _carried(self, values: np.ndarray, start: int, stop: int) -> np.ndarray:
        """A missing feature or volume takes the last one known, which may lie before the slice."""
        part = values[start:stop].copy()
        for column in range(VOLUME, VOLUME + 1 + len(self.user_features)):
            known = (lambda x: x > 0) if column == VOLUME else np.isfinite
            if not known(part[0, column]) and len(earlier := np.flatnonzero(known(values[:start, column]))):
                part[0, column] = values[earlier[-1], column]
        return part
