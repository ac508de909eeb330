"""Turns tables of side data into releases: each value, with the period that it describes and when it became known."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.intervals import Interval, parse_interval
from tradesim.market.periods import DAY_NS, MIN_DAILY_NS, YEAR_NS, most_common
from tradesim.market.reading.dated import MISSING_TIME, DatedTable, Times, from_clock
from tradesim.market.reading.schema import is_feature

EVERY_SYMBOL = ""
MIN_PERIODS = 3  # dates, all on the first of a month, that show a series to be dated by the starts of its periods
DELAY_ADVICE = (
    "Add an available_at column, or give side_delay (--side-delay): how long after the date in its row a value is "
    "published, such as 45d. Give 0d if it is known by the close of that date."
)


class Releases(NamedTuple):
    """The published values of one series, in no particular order."""

    values: np.ndarray
    periods: np.ndarray  # the date that each value describes, in nanoseconds on the table's own clock
    known: np.ndarray  # when it became known, in nanoseconds since 1970 UTC
    by_date: np.ndarray  # whether only the date of that is known, so that `known` is the date's last moment


def parse_delay(text: str | None) -> Interval | None:
    """Parse the `side_delay` setting, such as 35d, 2mo or 0d."""
    if text is None:
        return None
    if re.fullmatch(r"0+(\.0*)? ?[a-z]*", text.strip().lower()):
        return Interval()
    try:
        # To most users of macro data, 1m is a month. Reading it as a minute would let every value in early.
        if not re.fullmatch(r"[\d. ]+m", text.strip().lower()):
            return parse_interval(text)
    except InputError:
        pass
    raise InputError(f"Cannot read side_delay = {text!r}. Write a count and a unit, such as 30min, 35d, 2w or 3mo.")


def is_shorter_delay(delay: str, other: str) -> bool:
    """Return whether one `side_delay` is shorter than another. A month counts as a twelfth of a year."""
    first, second = (parse_delay(text) or Interval() for text in (delay, other))
    return (first.length_ns - second.length_ns) + (first.months - second.months) * YEAR_NS / 12 < 0


def feature_name(column: str) -> str:
    """Return the name under which a column of side data joins the bars, such as feature_cpi for cpi."""
    return USER_PREFIX + (column[len(USER_PREFIX) :] if is_feature(column) else column)


class ReleaseTable:
    """One table of side data, checked, which can give its releases for any symbol."""

    def __init__(self, table: DatedTable, delay: Interval | None, symbol: str = EVERY_SYMBOL) -> None:
        """Check that the table says when each value was known. `symbol` applies if the table itself names none."""
        self.table = table
        self._delay = delay or Interval()
        self._periods = table.times.clock_ns
        symbols = np.full(len(table.values), symbol, object) if table.symbols is None else table.symbols
        self.rows_by_symbol: dict[str, np.ndarray] = pd.Series(symbols).groupby(symbols).indices
        self.columns = {feature_name(name): column.to_numpy() for name, column in table.values.items()}
        if len(self.columns) < len(table.values.columns):
            raise table.report.error("two columns differ only by feature_ in front. Rename or remove one.")

        published = table.available_at
        self._is_published = np.zeros(len(symbols), bool) if published is None else published.ns != MISSING_TIME
        self._check_timing(delay)
        self._check_repeats(symbols)
        self._note_blank_symbols(symbols == EVERY_SYMBOL)
        self._known_by_zone: dict[str | None, tuple[np.ndarray, np.ndarray]] = {}

    def releases(self, feature: str, symbol: str, zone: str | None) -> Releases:
        """Return the releases of one feature that apply to a symbol whose bars are in this time zone."""
        no_rows = np.zeros(0, int)
        rows = np.concatenate([self.rows_by_symbol.get(name, no_rows) for name in (EVERY_SYMBOL, symbol)])
        values = self.columns[feature]
        rows = rows[~np.isnan(values[rows])]
        if zone not in self._known_by_zone:
            self._known_by_zone[zone] = self._when_known(zone)
        known, by_date = self._known_by_zone[zone]
        return Releases(values[rows], self._periods[rows], known[rows], by_date[rows])

    def refuse_unfinished_periods(self) -> None:
        """Raise an InputError if the delay lets a month's, quarter's or year's value in before that period is over.

        FRED and pandas date such a value by the period's first day.
        """
        starts = np.unique(self._periods[~self._is_published])
        months = starts.view("M8[ns]").astype("M8[M]")
        if len(starts) < MIN_PERIODS or (months.astype("M8[ns]").view(np.int64) != starts).any():
            return
        length = most_common(np.diff(months.view(np.int64))) or 1
        ends = (months + np.timedelta64(length, "M")).astype("M8[ns]").view(np.int64)
        known = _moments(Times(starts, None, has_zone=False), np.ones(len(starts), bool), self._delay, None)
        if (known + 1 < ends).any():
            period = {1: "month", 3: "quarter", 12: "year"}.get(length, "period")
            raise self.table.report.error(
                f"its dates are the first days of {period}s, and side_delay counts from the date as written, so a "
                f"{period}'s value would be seen before the {period} is over. Give a delay that includes the {period}, "
                f"such as {31 * length + 14}d. If the values really are known so early, give --trust periods."
            )

    def _when_known(self, zone: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Return when each row became known, for bars in this zone, and whether only the date of that is known."""
        known = np.empty(len(self._periods), np.int64)
        by_date = np.empty(len(self._periods), bool)
        sources = [
            (self.table.available_at, self._is_published, Interval()),
            (self.table.times, ~self._is_published, self._delay),
        ]
        for times, rows, delay in sources:
            if times is None or not rows.any():
                continue
            by_date[rows] = self._are_dates(times)[rows]
            known[rows] = _moments(times._replace(ns=times.ns[rows]), by_date[rows], delay, zone)
            if zone and not times.has_zone and not by_date[rows].all():
                self.table.report.note(
                    f"its times name no zone, so each is read in {zone} or in UTC, whichever is later. "
                    "To say which, write their offsets or give --timezone."
                )
        return known, by_date

    def _are_dates(self, times: Times) -> np.ndarray:
        """Return whether each time is a bare date. Midnight is one, unless the series has several rows a day."""
        is_given = times.ns != MISSING_TIME
        is_midnight = is_given & (times.clock_ns % DAY_NS == 0)
        if is_midnight.any() and (is_given & ~is_midnight).any():
            steps = [np.diff(np.unique(times.ns[rows][is_given[rows]])) for rows in self.rows_by_symbol.values()]
            is_within_a_day = np.concatenate(steps) < MIN_DAILY_NS
            if 2 * is_within_a_day.sum() > len(is_within_a_day):
                return np.zeros(len(is_midnight), bool)
        return is_midnight

    def _check_timing(self, delay: Interval | None) -> None:
        """Raise an InputError unless `available_at` or the delay says when every row was known."""
        table = self.table
        report = table.report
        if table.available_at is None:
            if delay is None:
                raise report.error(f"it does not say when its values were known. {DELAY_ADVICE}")
            return
        if delay is None:
            message = "available_at is blank in {rows}. Fill it in, or give side_delay (--side-delay) for those rows."
            report.refuse_rows(message, table.values, ~self._is_published)
        elif self._is_published.all():
            report.note("side_delay is not used here, because available_at says when every value was known.")
        is_early = self._is_published & (table.available_at.clock_ns < self._periods - DAY_NS)
        message = "available_at is before the date in {rows}. That is right only for a forecast or a schedule."
        report.note_rows(message, table.values, is_early)

    def _note_blank_symbols(self, is_blank: np.ndarray) -> None:
        """Warn of rows that name no symbol in a series whose other rows do, as merged cells leave them."""
        values = self.table.values
        is_by_symbol = values[~is_blank].notna().any()
        is_suspect = is_blank & values.loc[:, is_by_symbol].notna().any(axis=1).to_numpy(bool)
        self.table.report.note_rows(
            "the symbol is blank in {rows}. Such a row is for every symbol.", values, is_suspect
        )

    def _check_repeats(self, symbols: np.ndarray) -> None:
        """Raise an InputError if two rows give different values for one date, and neither was published later."""
        table = self.table
        published = 0 if table.available_at is None else table.available_at.ns
        keys = pd.DataFrame({"symbol": symbols, "date": table.times.ns, "published": published}, table.values.index)
        is_repeat = keys.duplicated(keep=False)
        if not is_repeat.any():
            return
        for name, column in table.values[is_repeat].items():
            given = keys[is_repeat].assign(value=column).dropna().drop_duplicates()
            message = (
                f"{name} has a second value for one date in {{rows}}. If it is a revision, say when each was published "
                "in an available_at column. If it is for another symbol or series, add a symbol column, or give each "
                "series a column."
            )
            table.report.refuse_rows(message, given, given.duplicated(list(keys.columns)).to_numpy())


def _moments(times: Times, are_dates: np.ndarray, delay: Interval, bars_zone: str | None) -> np.ndarray:
    """Return each time plus the delay, in nanoseconds since 1970 UTC. A bare date stands for its last moment.

    A date that names no zone is in the bars' zone. A time of day that names none could also be in UTC, and the later
    reading is taken.
    """
    zone = times.zone if times.has_zone else bars_zone
    clock_ns = times.clock_ns + DAY_NS * are_dates
    if delay.months:
        clock_ns = (pd.DatetimeIndex(clock_ns.view("M8[ns]")) + pd.DateOffset(months=delay.months)).asi8
    if times.has_zone and not delay.is_whole_days:  # Hours are counted as they pass, through any change of clocks.
        return np.where(are_dates, from_clock(clock_ns, zone) - 1, times.ns) + delay.length_ns
    clock_ns = clock_ns + delay.length_ns
    local = from_clock(clock_ns, zone)
    return np.where(are_dates, local - 1, local if times.has_zone else np.maximum(local, clock_ns))


def release_tables(tables: list[DatedTable], delay: Interval | None, symbols: Collection[str]) -> list[ReleaseTable]:
    """Check the tables of one source. Files with the same columns are each for one symbol if they are named so."""
    stems = [table.path.name.removesuffix(".gz").rpartition(".")[0] for table in tables]
    stems_by_header = defaultdict(list)
    for table, stem in zip(tables, stems, strict=True):
        stems_by_header[tuple(table.values.columns)].append(stem)

    checked = []
    for table, stem in zip(tables, stems, strict=True):
        alike = stems_by_header[tuple(table.values.columns)]
        is_file_per_symbol = len(alike) > 1 and not set(alike).isdisjoint(symbols)
        checked.append(ReleaseTable(table, delay, stem if is_file_per_symbol else EVERY_SYMBOL))
    return checked
