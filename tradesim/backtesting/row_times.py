"""Maps the timestamps of user-supplied targets to the bars at which they may be traded without look-ahead.

A row with the same timestamp as a bar may use that whole bar, so it is traded at the next open. Rows spaced more widely
than the bars, as from pandas' `resample`, may use the whole period that they label, so they wait until it ends.
"""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, most_common, period_numbers, stamps, trading_days
from tradesim.market.settings import ReadSettings, find_zone

MIN_DATES = 3  # rows, all at midnight, that show the labels to be dates and not the stamps of midnight's bars
MIN_GRID_ROWS = 8  # Fewer rows can be evenly spaced by chance.
MIN_EVEN_SHARE = 0.6  # Rows are evenly spaced if more than this share of the gaps between them are the usual one.
MIN_COVERED_SHARE = 0.95  # of the bars, that must lie inside the periods of a grid
COARSE_STEP_BARS = 1.5  # Rows that are usually further apart than this are not meant to be one for each bar.
DAYS_IN_WEEK = 7
DAYS_IN_MONTH = 30.44
MONDAY = 0
FRIDAY = 4


class Timeline(NamedTuple):
    """The times of the bars at whose closes an account decides, in nanoseconds."""

    opens: np.ndarray  # (bars,) each bar's stamp; in a portfolio, the latest among its symbols'
    days: np.ndarray | None  # (bars,) each bar's local date, in days since 1970; None for bars shorter than a day
    stamps: np.ndarray  # every distinct stamp
    stamp_bars: np.ndarray  # the bar that each of those stamps belongs to
    bar_ns: int
    zone: str | None

    @classmethod
    def of_portfolio(cls, panel: Panel) -> Self:
        """Return the timeline of the calendar that all the panel's symbols share."""
        calendar = panel.calendar
        days = calendar.days if panel.is_daily else None
        return cls(calendar.times, days, *calendar.stamps(panel), panel.bar_ns, panel.zone)

    @classmethod
    def of_symbol(cls, panel: Panel, symbol: int) -> Self:
        """Return the timeline of one symbol's own bars."""
        times = panel.times[panel.bounds[symbol] : panel.bounds[symbol + 1]]
        zone = panel.zones[symbol]
        days = trading_days(times, zone) if panel.is_daily else None
        return cls(times, days, times, np.arange(len(times)), panel.bar_ns, zone)


class Placement(NamedTuple):
    """For each row of the user's targets, the bar at whose close it becomes known, and how well its timestamp fits."""

    bars: np.ndarray  # the bar at whose close the row is known; -1 if that is before the first bar
    is_own_bar: np.ndarray  # whether its label is that bar's stamp or date
    is_misplaced: np.ndarray  # whether it lies inside a bar that it does not name, or outside all the bars
    is_coarse: bool  # whether the rows are not meant to be one for each bar
    waits: np.ndarray  # whether its period kept it past the bar that its label falls in


def holds_times(labels: pd.Index) -> bool:
    """Return whether an index holds times or dates."""
    return labels.inferred_type in ("datetime64", "datetime", "date")


def place_rows(labels: pd.Index, timeline: Timeline, settings: ReadSettings) -> Placement:
    """Return, for each timestamp of the user's targets, the bar at whose close that row becomes known.

    Naive timestamps are read as local time or as UTC, whichever matches more bars. Raise `InputError` if that is
    ambiguous.
    """
    placements = [_place(times, timeline) for times in _readings(pd.DatetimeIndex(labels), timeline, settings)]
    misfits = [np.count_nonzero(placement.is_misplaced) for placement in placements]
    best, *rivals = (placement for placement, count in zip(placements, misfits, strict=True) if count == min(misfits))
    if any((rival.bars > best.bars).any() for rival in rivals):
        raise InputError(
            f"The policy's times name no zone, and fit the bars both as times in {timeline.zone} and in UTC. One of "
            "those would act on each row before it was known. Say which they are, with .tz_localize or `timezone`."
        )
    if settings.stamps == "close" and not best.is_coarse and any((rival.bars != best.bars).any() for rival in rivals):
        raise InputError(
            "The policy's times fit the bars both as their closes, which the file has, and as their opens, which "
            "load_bars gives. Give a row for every bar of the file, or give the targets as a column of the bars."
        )
    return best


def warn_of_waiting_rows(labels: pd.Index, placement: Placement, timeline: Timeline) -> None:
    """Warn if some of the user's target positions are traded later than their timestamps (`labels`) suggest.

    A row that may summarise a whole period, such as a week from `resample`, waits until that period ends, to avoid
    look-ahead.
    """
    fill_bars = placement.bars + 1
    waiting = np.flatnonzero(placement.waits & (fill_bars < len(timeline.opens)))
    if not len(waiting):
        return
    row = waiting[0]
    fill_time = stamps(timeline.opens[[fill_bars[row]]]).tz_convert(find_zone(timeline.zone or "UTC"))[0]
    notify(
        "The policy's rows are further apart than the bars, so each may describe the whole period that it labels, "
        f"as after resample. Each is traded once that period is over: the row of {labels[row]} in the bar at "
        f"{fill_time:%Y-%m-%d %H:%M}. If they are known sooner, give a row for every bar: .reindex(times) for "
        "a portfolio, or .reindex(times).ffill().fillna(0) otherwise."
    )


def _readings(labels: pd.DatetimeIndex, timeline: Timeline, settings: ReadSettings) -> list[pd.DatetimeIndex]:
    """Return the possible meanings of the timestamps (local time or UTC, bar open or close), likeliest first."""
    readings = [labels]
    if labels.tz is None:
        zones = [settings.timezone or timeline.zone or "UTC"]
        are_dates_of_bars = timeline.days is not None and labels.is_normalized
        if timeline.zone and not settings.timezone and not are_dates_of_bars:
            zones.append("UTC")  # `load_bars` gives its times in UTC.
        readings = [_localized(labels, zone) for zone in zones]
    if settings.stamps == "close" and timeline.days is None and not labels.is_normalized:
        readings += [times - pd.Timedelta(timeline.bar_ns) for times in readings]  # They may be the file's own stamps.
    return readings


def _localized(clock: pd.DatetimeIndex, zone: object) -> pd.DatetimeIndex:
    """Attach a time zone to naive times. A time repeated as daylight saving ends is read as the earlier hour first."""
    is_earlier = clock.duplicated(keep="last") & clock.is_monotonic_increasing
    tzinfo = find_zone(zone) if isinstance(zone, str) else zone
    return clock.tz_localize(tzinfo, ambiguous=is_earlier, nonexistent="shift_forward")


def _nanoseconds(times: pd.DatetimeIndex) -> np.ndarray:
    return times.as_unit("ns").asi8


def _wall_days(times: pd.DatetimeIndex) -> np.ndarray:
    """Return each time's date in its own zone, in days since 1970."""
    return _nanoseconds(times.tz_localize(None)) // DAY_NS


def _place(times: pd.DatetimeIndex, timeline: Timeline) -> Placement:
    """Return, for each timestamp of the user's targets, the bar at whose close it is known, and how well it fits.

    A timestamp that labels a longer period, such as a week of daily bars, is known only at that period's last bar.
    """
    labels = _nanoseconds(times)
    own_bars = np.r_[timeline.stamp_bars, -1][pd.Index(timeline.stamps).get_indexer(labels)]  # -1 if it names none
    containing = timeline.opens.searchsorted(labels, "right") - 1

    has_every_bar = own_bars.min() >= 0 and np.bincount(own_bars)[own_bars.min() :].all()
    step = 0
    period_ends = None
    if not has_every_bar:
        step = most_common(np.diff(np.unique(labels))) or 0
        period_ends = _period_ends(times, timeline)
    misses_most_bars = bool(2 * len(labels) < np.ptp(containing))
    is_coarse = step > COARSE_STEP_BARS * timeline.bar_ns or misses_most_bars

    if period_ends is None:
        is_own_bar = own_bars >= 0
        bars = np.where(is_own_bar, own_bars, containing)
        is_misplaced = ~is_own_bar & ~_is_in_gap(labels, containing, timeline)
        return Placement(bars, is_own_bar, is_misplaced, is_coarse, np.zeros(len(bars), bool))

    bars = timeline.opens.searchsorted(_nanoseconds(period_ends)) - 1
    if timeline.days is not None:  # Daily and slower bars are matched by date, whatever the hour of their stamps.
        bars = np.maximum(bars, _bars_of_dates(_wall_days(period_ends) - 1, timeline))
        dates = _wall_days(times.tz_convert(period_ends.tz))
        containing = _bars_of_dates(dates, timeline)
        bar_periods = period_numbers(timeline.days[containing], timeline.bar_ns)
        own_bars = np.where(bar_periods == period_numbers(dates, timeline.bar_ns), containing, -1)

    # The label of a period's end may be later than the last bar, by up to that period.
    latest_label = timeline.opens[-1] + timeline.bar_ns + (step if is_coarse else 0)
    is_too_late = (own_bars < 0) & (labels > latest_label)
    waits = bars > containing
    return Placement(bars, own_bars == bars, (bars < 0) | is_too_late, is_coarse or bool(waits.any()), waits)


def _is_in_gap(labels: np.ndarray, previous_bars: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Return whether each time falls in a market closure, such as a weekend, at least one bar's length from any bar."""
    since_previous = labels - timeline.opens[previous_bars]
    until_next = np.r_[timeline.opens, timeline.opens[-1]][previous_bars + 1] - labels
    return np.minimum(since_previous, until_next) >= timeline.bar_ns


def _bars_of_dates(days: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Return the index of the daily, weekly or monthly bar that covers each date, or else of the last bar before it."""
    assert timeline.days is not None
    periods = period_numbers(timeline.days, timeline.bar_ns)
    return periods.searchsorted(period_numbers(days, timeline.bar_ns), "right") - 1


def _period_ends(times: pd.DatetimeIndex, timeline: Timeline) -> pd.DatetimeIndex | None:
    """Return the end of the period, such as an hour or a month, that each timestamp labels.

    Return None if the timestamps seem to label single bars and not longer periods.
    """
    zones = [times.tz, find_zone(timeline.zone or "UTC"), find_zone("UTC")]
    clocks = [times.tz_convert(zone).tz_localize(None) for zone in zones]
    could_be_dates = timeline.days is not None or times.nunique() >= MIN_DATES
    for zone, clock in zip(zones, clocks, strict=True):
        if could_be_dates and clock.is_normalized:
            return _localized(_date_period_ends(clock, times.freq), zone)

    step = most_common(np.diff(np.unique(_nanoseconds(times)))) or 0
    if step <= timeline.bar_ns:
        return None
    has_fixed_frequency = isinstance(times.freq, pd.offsets.Tick)  # Then pandas itself says that the rows are periods.
    if has_fixed_frequency or _is_intraday_grid(times, clocks, step, timeline):
        return times + pd.Timedelta(step)
    return None


def _is_intraday_grid(times: pd.DatetimeIndex, clocks: list[pd.DatetimeIndex], step: int, timeline: Timeline) -> bool:
    """Return whether the times look like the starts of periods of `step` nanoseconds, which is less than a day.

    `clocks` has them as wall-clock times in each zone that they may have been resampled in, with their own zone first.
    """
    starts = np.sort(_nanoseconds(times))
    gaps = np.diff(np.unique(starts))
    if len(gaps) + 1 < MIN_GRID_ROWS or step >= DAY_NS:
        return False

    wall_times = [_nanoseconds(clock) for clock in clocks]
    begin_periods = any(not (wall % step).any() for wall in wall_times)
    are_last_bars_of_periods = not ((wall_times[0] + timeline.bar_ns) % step).any()
    are_evenly_spaced = not (gaps % step).any() and np.mean(gaps == step) > MIN_EVEN_SHARE
    if not begin_periods and (are_last_bars_of_periods or not are_evenly_spaced):
        return False

    # Periods leave no bars between them. A daily entry and exit, which can look like a grid, do.
    opens = timeline.opens[(timeline.opens >= starts[0]) & (timeline.opens <= starts[-1])]
    is_in_a_period = opens - starts[starts.searchsorted(opens, "right") - 1] < step
    return bool(is_in_a_period.sum() >= MIN_COVERED_SHARE * len(opens))


def _date_period_ends(dates: pd.DatetimeIndex, frequency: pd.offsets.BaseOffset | None) -> pd.DatetimeIndex:
    """Return the midnight that ends the day, week or month which each date labels, inferred from the dates' spacing.

    A date that does not look like the start of a longer period is taken to label only that day.
    """
    gaps = np.diff(np.unique(_wall_days(dates)))
    step = most_common(gaps) or 1
    next_day = dates + pd.Timedelta(days=1)
    if frequency is not None and pd.Grouper(freq=frequency).label == "left":  # pandas labels these by their first day.
        return dates + frequency
    are_too_few = len(gaps) + 1 < MIN_GRID_ROWS and frequency is None
    if are_too_few or dates.is_month_end.all():
        return next_day

    if dates.is_month_start.all():
        return (dates.to_period("M") + round(step / DAYS_IN_MONTH)).to_timestamp()
    for half_month in (pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd()):
        if step > DAYS_IN_WEEK and all(map(half_month.is_on_offset, dates)):
            return dates + half_month
    if step == 1:  # If there are no weekend rows, Friday's may hold the weekend.
        return dates + pd.offsets.BDay() if (dates.day_of_week <= FRIDAY).all() else next_day

    # Other tools label a week by its Monday. Any other weekday is taken for the week's last.
    labels_week_ends = step % DAYS_IN_WEEK == 0 and not (dates.day_of_week == MONDAY).all()
    if not (gaps % step).any() and not labels_week_ends:
        return dates + pd.Timedelta(days=step)
    return next_day
