"""Lines up what a user's function returns with the bars that it was given.

A row that is labelled with a time counts from the close of the first bar that is stamped at or after that time. The
rule does not depend on later rows or bars, so a backtest and paper trading place a row alike.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list, suggest
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.periods import DAY_NS, WEEK_NS, stamps
from tradesim.market.reading import as_pandas
from tradesim.market.settings import find_zone
from tradesim.strategies.causality import Causality
from tradesim.strategies.known_bars import KnownBars, distinct

FRIDAY = 4
DAYS_IN_WEEK = 7
KEYS = ("timestamp", "symbol")


class Aligner:
    """Places a function's answers on a panel's rows or, for a portfolio's weights, on its calendar.

    In each method, `rows` are the panel's rows that the function was given. Anything without an answer is NaN.
    """

    def __init__(self, bars: KnownBars, name: str) -> None:
        self._bars = bars
        self._panel = bars.panel
        self._name = name
        self._naive_zone: str | None = None  # of times that name none; the first answer settles it
        self._may_be_renumbered = False

    def targets(self, answer: Any, rows: np.ndarray) -> np.ndarray:
        """Return a strategy's answer as (rows, 1) targets or, in a portfolio, as (times, symbols) weights."""
        table = self._as_table(answer, rows)
        keys = [key for key in KEYS if key in table.columns]
        if "timestamp" in keys:
            table = table.set_index(keys)
        if table.index.inferred_type in ("string", "categorical") and table.shape[1] == 1:  # one for each symbol
            return self._by_symbol(table.T.iloc[[0] * len(self._stamps)], self._stamps)

        is_by_symbol = table.shape[1] > 1 or str(table.columns[0]) in self._panel.symbols
        positions = None if is_by_symbol and len(self._panel.symbols) > 1 else self._positions(table.index, rows)
        if positions is not None and table.shape[1] == 1:
            values = self._on_rows(table, positions)
            return self._panel.calendar.table(self._panel, values[:, 0]) if self._bars.portfolio else values
        table = self._indexed_by_time(table)
        return self._by_symbol(table, self._times(table.index, rows))

    def features(self, answer: Any, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
        """Return the names of the columns in a `feature_fn`'s answer, and their values as (rows, columns)."""
        table = self._as_table(answer, rows)
        if "timestamp" in table.columns:  # It added its columns to the bars.
            if set(KEYS) <= set(table.columns):
                table = table.set_index(list(KEYS))
            table = table.drop(columns=self._bars.frame.columns, errors="ignore")
        positions = self._positions(table.index, rows)
        if positions is None or table.columns.nlevels > 1 or not table.shape[1]:
            raise self._error(
                "a table that cannot be matched to the bars",
                "Return a new column for each feature, indexed as the bars are, or by time and symbol.",
            )
        return [str(name) for name in table.columns], self._on_rows(table, positions)

    def explained(self, causality: Causality) -> Causality:
        """Return a finding, with a hint if its look-ahead may come from rows that were dropped and numbered anew."""
        if causality.status != "violated" or not self._may_be_renumbered:
            return causality
        hint = "If you drop rows, do not reset the index, since that moves each later value to an earlier bar."
        return causality._replace(reason=f"{causality.reason} {hint}")

    def _as_table(self, answer: Any, rows: np.ndarray) -> pd.DataFrame:
        """Return any kind of answer as a DataFrame, with labels for the rows of an array."""
        answer = as_pandas(answer)
        if isinstance(answer, Mapping):
            is_fixed = all(map(np.isscalar, answer.values()))
            answer = pd.Series(answer) if is_fixed else pd.DataFrame(answer)
        if isinstance(answer, pd.Series):
            return answer.to_frame(answer.name if str(answer.name).startswith(USER_PREFIX) else "value")
        if isinstance(answer, pd.DataFrame):
            return answer if answer.shape[1] else answer.assign(value=np.nan)

        values = np.asarray(answer)
        if values.ndim not in (1, 2):
            kind = "None" if answer is None else f"a single {type(answer).__name__}"
            raise self._error(kind, "It is called once, with all the bars, and must return a value for each of them.")
        if len(values) == len(rows):
            return pd.DataFrame(values)
        times = distinct(self._panel.times[rows])
        symbols = np.array(self._panel.symbols)[np.unique(self._bars.symbols[rows])]
        if values.shape != (len(times), len(symbols)):
            raise self._error(
                f"an array of the shape {values.shape} for {len(rows):,} bars",
                "Return a value for each, or a Series or a DataFrame whose index says which bars are meant.",
            )
        return pd.DataFrame(values, stamps(times), symbols)

    def _positions(self, index: pd.Index, rows: np.ndarray) -> np.ndarray | None:
        """Return the panel's row that each label names, or None unless every label names one bar of its own."""
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        times = [level for level in levels if _holds_times(level)]
        if not times:
            numbers = levels[-1]  # `groupby(...).rolling(...)` puts the symbol before the bars' own index.
            is_valid = (
                numbers.dtype.kind in "iu" and numbers.is_unique and ((numbers >= 0) & (numbers < len(rows))).all()
            )
            if is_valid and 0 < len(numbers) < len(rows) and numbers.equals(pd.RangeIndex(len(numbers))):
                self._may_be_renumbered |= rows[len(numbers)] not in self._panel.bounds
            return rows[numbers] if is_valid else None

        labels = self._zoned(times[0], rows).as_unit("ns").asi8
        own_times = self._panel.times[rows]
        others = [level for level in levels if not _holds_times(level)]
        if not others and np.array_equal(labels, own_times):
            return rows
        if len(others) > 1 or not index.is_unique or (not others and len(self._panel.symbols) > 1):
            return None
        symbols = pd.Index(self._panel.symbols).get_indexer(others[0].astype(str)) if others else 0 * labels
        known = pd.MultiIndex.from_arrays([self._bars.symbols[rows], own_times])
        found = known.get_indexer(pd.MultiIndex.from_arrays([symbols, labels]))
        return rows[found] if (found >= 0).all() else None

    def _on_rows(self, table: pd.DataFrame, positions: np.ndarray) -> np.ndarray:
        values = np.full((len(self._panel), table.shape[1]), np.nan)
        values[positions] = self._as_floats(table)
        return values

    def _indexed_by_time(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a table with a row for each time and a column for each symbol. A lone Series serves every symbol."""
        index = table.index
        time_levels = [level for level in range(index.nlevels) if _holds_times(index.get_level_values(level))]
        is_series = table.shape[1] == 1
        max_levels = 2 if is_series else 1
        if len(time_levels) != 1 or index.nlevels > max_levels or not index.is_unique or table.columns.nlevels > 1:
            raise self._error(
                f"a table of {format_list(list(table.columns), 4)} that cannot be matched to the bars",
                "Return a Series with the bars' own index, or a DataFrame with a row for each time and a column for "
                "each symbol, as bars.pivot(index='timestamp', columns='symbol', values='close') has.",
            )
        if index.nlevels == 2:
            return table.iloc[:, 0].unstack(1 - time_levels[0])
        if is_series and (table.columns[0] == "value" or len(self._panel.symbols) == 1):
            return pd.DataFrame(dict.fromkeys(self._panel.symbols, table.iloc[:, 0]))
        return table

    def _by_symbol(self, table: pd.DataFrame, times: np.ndarray) -> np.ndarray:
        """Place a table of times by symbols. A symbol that it leaves out is not held."""
        panel = self._panel
        order = np.argsort(times, kind="stable")
        times = times[order]
        given = self._as_floats(table)[order]
        values = np.where(np.isnan(given).all(axis=1, keepdims=True), np.nan, np.zeros(len(panel.symbols)))
        symbols = self._symbol_indices(table.columns, given)
        values[:, symbols[symbols >= 0]] = given[:, symbols >= 0]

        if self._bars.portfolio:
            count = len(panel.calendar.times)
            steps = np.r_[self._stamp_steps, count][self._stamps.searchsorted(times)]
            return _latest_in_each(steps, values, count)
        parts = [
            _latest_in_each(panel.times[rows].searchsorted(times), values[:, [symbol]], rows.stop - rows.start)
            for symbol, rows in enumerate(panel.slices())
        ]
        return np.concatenate(parts)

    def _symbol_indices(self, columns: pd.Index, values: np.ndarray) -> np.ndarray:
        """Return each column's symbol, or −1 for one that the bars lack and that is never held."""
        names = columns.astype(str)
        if names.has_duplicates:
            raise self._error(f"two columns named {names[names.duplicated()][0]!r}", "Return one for each symbol.")
        symbols = pd.Index(self._panel.symbols).get_indexer(names)
        is_unknown = (symbols < 0) & (np.abs(values) > 0).any(axis=0)
        if is_unknown.any():
            name = names[is_unknown.argmax()]
            symbols_are = f"Return only the targets of {format_list(self._panel.symbols, 8)}."
            hint = suggest(name, self._panel.symbols).strip() or symbols_are
            raise self._error(f"a column {name!r}, which is no symbol of the bars", hint)
        return symbols

    def _times(self, labels: pd.Index, rows: np.ndarray) -> np.ndarray:
        """Return the labels in nanoseconds. A week or month that ends at a weekend without bars is over on Friday.

        For example, `resample("W")` labels the week of Monday 4 March 2024 with Sunday the 10th. In a market that has
        had no weekend bar, that label moves to Friday the 8th, so the row is traded at Monday's open and not Tuesday's.
        A week that is labelled by its start stays where it is, since the Friday before would be a week too early.
        """
        times = self._zoned(labels, rows)
        nanoseconds = times.as_unit("ns").asi8
        if not self._panel.is_daily:
            return nanoseconds
        fridays = nanoseconds - DAY_NS * (times.day_of_week.to_numpy(np.int64) - FRIDAY).clip(min=0)
        weekend_stamps = self._stamps[stamps(self._stamps).tz_convert(times.tz).day_of_week > FRIDAY]
        has_weekends_off = (fridays >= self._stamps[0] + WEEK_NS) & (weekend_stamps.searchsorted(fridays) == 0)
        spacing = pd.Series(nanoseconds).sort_values().diff().sort_index().fillna(np.inf).to_numpy() / DAY_NS
        are_labelled_by_ends = nanoseconds.max(initial=0) > self._panel.times[rows].max()
        ends_week = (spacing.round() == DAYS_IN_WEEK) & are_labelled_by_ends
        ends_month = times.is_month_end & (spacing > 2 * DAYS_IN_WEEK)
        return np.where(has_weekends_off & (ends_week | ends_month), fridays, nanoseconds)

    def _zoned(self, labels: pd.Index, rows: np.ndarray) -> pd.DatetimeIndex:
        """Return labels as times with a zone. Those without one are in UTC, unless the bars' own zone fits better."""
        if isinstance(labels, pd.PeriodIndex):
            labels = labels.to_timestamp(how="end").floor("D" if self._panel.is_daily else "s")
        times = pd.DatetimeIndex(labels)
        if times.hasnans:
            raise self._error("a row without a time", "Drop it.")
        if times.tz is not None:
            return times
        if self._naive_zone is None:
            zones = ("UTC", self._panel.zone or "UTC")
            self._naive_zone = max(zones, key=lambda zone: self._fit(_localized(times, zone), rows))
        return _localized(times, self._naive_zone)

    def _fit(self, times: pd.DatetimeIndex, rows: np.ndarray) -> tuple[int, bool]:
        """Return how many of these times name a bar, and whether the last bar is among those."""
        own_times = distinct(self._panel.times[rows])
        labels = times.as_unit("ns").asi8
        bars = own_times.searchsorted(labels).clip(max=len(own_times) - 1)
        lead = own_times[bars] - labels
        named = bars[(lead >= 0) & (lead < self._panel.bar_ns)]
        return len(named), len(own_times) - 1 in named

    @cached_property
    def _stamps(self) -> np.ndarray:
        """The distinct times of the bars, in order."""
        return distinct(self._panel.times)

    @cached_property
    def _stamp_steps(self) -> np.ndarray:
        """The step of a portfolio's calendar at which each of the distinct times is known."""
        stamps, steps = self._panel.calendar.stamps(self._panel)
        return steps[np.argsort(stamps)]

    def _as_floats(self, table: pd.DataFrame) -> np.ndarray:
        kinds = {dtype.kind for dtype in table.dtypes}
        try:
            if not kinds & set("mMc"):
                return table.to_numpy(np.float64, na_value=np.nan) if kinds == {"f"} else _objects_as_floats(table)
        except (TypeError, ValueError):
            pass
        raise self._error("values that are not numbers", "Return only numbers, booleans and NaN.")

    def _error(self, returned: str, cure: str) -> InputError:
        return InputError(f"{self._name} returned {returned}. {cure}")


def _objects_as_floats(table: pd.DataFrame) -> np.ndarray:
    """Return a table of integers, booleans or objects as floats, with NaN for any kind of missing value."""
    values = table.to_numpy()
    return np.where(pd.isna(values), np.nan, values).astype(np.float64)


def _holds_times(labels: pd.Index) -> bool:
    return labels.inferred_type in ("datetime64", "datetime", "date", "period")


def _localized(times: pd.DatetimeIndex, zone: str) -> pd.DatetimeIndex:
    """Attach a zone to naive times. A time that daylight saving repeats is the earlier hour the first time."""
    return times.tz_localize(find_zone(zone), ambiguous=~times.duplicated(), nonexistent="shift_forward")


def _latest_in_each(slots: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows, each with every column's last value among the rows of `values` that fall in that slot."""
    placed = np.full((count + 1, values.shape[1]), np.nan)  # The extra row takes whatever falls after the last bar.
    if (np.diff(slots[slots < count]) > 0).all():
        placed[slots] = values
    else:
        latest = pd.DataFrame(values).groupby(slots).last()
        placed[latest.index] = latest.to_numpy()
    return placed[:count]
