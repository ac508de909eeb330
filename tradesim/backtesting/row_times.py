"""The rule for time: a row of the user's is acted on only after the latest moment that it can describe.

A row that is stamped as one of the bars describes that bar, and so is acted on at the next open.
Rows on a coarser grid may each describe the whole period that they label, as those from pandas' `resample` do.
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
DAYS_IN_MONTH = 30.44
MONDAY = 0
FRIDAY = 4


class Timeline(NamedTuple):
    """The bars at whose closes an account decides."""

    opens: np.ndarray  # (bars,) the stamp of each; in a portfolio, the latest among its symbols'
    days: np.ndarray | None  # (bars,) the local date of each, if they are daily or slower
    stamps: np.ndarray  # every distinct stamp
    stamp_bars: np.ndarray  # the bar that each of those belongs to
    bar_ns: int
    zone: str | None

    @classmethod
    def of_portfolio(cls, panel: Panel) -> Self:
        calendar = panel.calendar
        days = calendar.days if panel.is_daily else None
        return cls(calendar.times, days, calendar.stamps, calendar.stamp_indices, panel.bar_ns, panel.zone)

    @classmethod
    def of_symbol(cls, panel: Panel, symbol: int) -> Self:
        times = panel.times[panel.bounds[symbol] : panel.bounds[symbol + 1]]
        zone = panel.zones[symbol]
        days = trading_days(times, zone) if panel.is_daily else None
        return cls(times, days, times, np.arange(len(times)), panel.bar_ns, zone)


class Placement(NamedTuple):
    """Where each of the user's rows falls among the bars."""

    bars: np.ndarray  # at whose close it is known; -1 if that is before the first bar
    is_own_bar: np.ndarray  # whether its label is that bar's stamp or date
    is_misplaced: np.ndarray  # whether it lies inside a bar that it does not name, or outside all the bars
    is_coarse: bool  # whether the rows are not meant to be one for each bar
    waits: np.ndarray  # whether its period kept it past the bar that its label falls in


def holds_times(labels: pd.Index) -> bool:
    """Return whether an index holds times or dates."""
    return labels.inferred_type in ("datetime64", "datetime", "date")


def place_rows(labels: pd.Index, timeline: Timeline, settings: ReadSettings) -> Placement:
    """Return the bar at whose close each row is known. Times without a zone are read in whichever way fits the bars."""
    placements = [_place(times, timeline) for times in _readings(pd.DatetimeIndex(labels), timeline, settings)]
    misfits = [np.count_nonzero(placement.is_misplaced) for placement in placements]
    first, *others = (placement for placement, count in zip(placements, misfits, strict=True) if count == min(misfits))
    if any((other.bars > first.bars).any() for other in others):
        raise InputError(
            f"The policy's times name no zone, and fit the bars both as times in {timeline.zone} and in UTC. One of "
            "those would act on each row before it was known. Say which they are, with .tz_localize or `timezone`."
        )
    if settings.stamps == "close" and not first.is_coarse and any((other.bars != first.bars).any() for other in others):
        raise InputError(
            "The policy's times fit the bars both as their closes, which the file has, and as their opens, which "
            "load_bars gives. Give a row for every bar of the file, or give the targets as a column of the bars."
        )
    return first


def warn_of_waiting_rows(labels: pd.Index, placement: Placement, timeline: Timeline) -> None:
    """Tell the user if rows are acted on later than their labels suggest."""
    waiting = np.flatnonzero(placement.waits & (placement.bars + 1 < len(timeline.opens)))
    if len(waiting):
        row = waiting[0]
        fill = stamps(timeline.opens[[placement.bars[row] + 1]]).tz_convert(find_zone(timeline.zone or "UTC"))[0]
        notify(
            "The policy's rows are further apart than the bars, so each may describe the whole period that it labels, "
            f"as after resample. Each is traded once that period is over: the row of {labels[row]} in the bar at "
            f"{fill:%Y-%m-%d %H:%M}. If they are known sooner, give a row for every bar: .reindex(times) for "
            "a portfolio, or .reindex(times).ffill().fillna(0) otherwise."
        )


def _readings(labels: pd.DatetimeIndex, timeline: Timeline, settings: ReadSettings) -> list[pd.DatetimeIndex]:
    """Return the times that the labels may mean, with the usual meaning first."""
    readings = [labels]
    if labels.tz is None:
        zones = [settings.timezone or timeline.zone or "UTC"]
        are_dates_of_bars = timeline.days is not None and labels.is_normalized
        if timeline.zone and not settings.timezone and not are_dates_of_bars:
            zones.append("UTC")  # as `load_bars` gives its times
        readings = [_localized(labels, zone) for zone in zones]
    if settings.stamps == "close" and timeline.days is None and not labels.is_normalized:
        readings += [times - pd.Timedelta(timeline.bar_ns) for times in readings]  # as the file has them
    return readings


def _localized(clock: pd.DatetimeIndex, zone: object) -> pd.DatetimeIndex:
    """Return these times of a zone's clock. In the hour that comes twice, a label's first use is the earlier one."""
    is_earlier = clock.duplicated(keep="last") & clock.is_monotonic_increasing
    tzinfo = find_zone(zone) if isinstance(zone, str) else zone
    return clock.tz_localize(tzinfo, ambiguous=is_earlier, nonexistent="shift_forward")


def _place(times: pd.DatetimeIndex, timeline: Timeline) -> Placement:
    labelled = times.as_unit("ns").asi8
    own_bars = np.r_[timeline.stamp_bars, -1][pd.Index(timeline.stamps).get_indexer(labelled)]
    containing = timeline.opens.searchsorted(labelled, "right") - 1

    has_every_bar = own_bars.min() >= 0 and np.bincount(own_bars)[own_bars.min() :].all()
    period_ends = None if has_every_bar else _period_ends(times, timeline)
    step = 0 if has_every_bar else most_common(np.diff(np.unique(labelled))) or 0
    is_coarse = step > 1.5 * timeline.bar_ns or bool(2 * len(labelled) < np.ptp(containing))
    if period_ends is None:
        # A row may also fall where there are no bars, if a bar of its own would fit in that gap.
        next_opens = np.r_[timeline.opens, timeline.opens[-1]][containing + 1]
        is_in_gap = np.minimum(labelled - timeline.opens[containing], next_opens - labelled) >= timeline.bar_ns
        is_own_bar = own_bars >= 0
        bars = np.where(is_own_bar, own_bars, containing)
        return Placement(bars, is_own_bar, ~is_own_bar & ~is_in_gap, is_coarse, np.zeros(len(bars), bool))

    ends = period_ends.as_unit("ns")
    bars = timeline.opens.searchsorted(ends.asi8) - 1
    if timeline.days is not None:
        bars = np.maximum(bars, _bars_of_dates(_wall_days(ends) - 1, timeline))
        dates = _wall_days(times.tz_convert(ends.tz))
        containing = _bars_of_dates(dates, timeline)
        bar_periods = period_numbers(timeline.days[containing], timeline.bar_ns)
        own_bars = np.where(bar_periods == period_numbers(dates, timeline.bar_ns), containing, -1)

    # The label of a period's end may be later than the last bar, by up to that period.
    is_too_late = (own_bars < 0) & (labelled - step * is_coarse > timeline.opens[-1] + timeline.bar_ns)
    waits = bars > containing
    return Placement(bars, own_bars == bars, (bars < 0) | is_too_late, is_coarse or bool(waits.any()), waits)


def _bars_of_dates(days: np.ndarray, timeline: Timeline) -> np.ndarray:
    """Return the daily or slower bar that covers each date, or else the last one before it."""
    assert timeline.days is not None
    periods = period_numbers(timeline.days, timeline.bar_ns)
    return periods.searchsorted(period_numbers(days, timeline.bar_ns), "right") - 1


def _wall_days(times: pd.DatetimeIndex) -> np.ndarray:
    return times.tz_localize(None).as_unit("ns").asi8 // DAY_NS


def _period_ends(times: pd.DatetimeIndex, timeline: Timeline) -> pd.DatetimeIndex | None:
    """Return when the period that each row labels is over, or None if the rows label only bars."""
    zones = [times.tz, find_zone(timeline.zone or "UTC"), find_zone("UTC")]
    clocks = [times.tz_convert(zone).tz_localize(None) for zone in zones]
    could_be_dates = timeline.days is not None or times.nunique() >= MIN_DATES
    for zone, clock in zip(zones, clocks, strict=True):
        if could_be_dates and clock.is_normalized:
            return _localized(_date_period_ends(clock, times.freq), zone)

    steps = np.diff(np.unique(times.as_unit("ns").asi8))
    step = most_common(steps) or 0
    if step <= timeline.bar_ns:
        return None
    if isinstance(times.freq, pd.offsets.Tick):  # pandas itself says that the rows are periods of this length
        return times + pd.Timedelta(step)
    if len(steps) + 1 < MIN_GRID_ROWS or step >= DAY_NS:
        return None

    wall_times = [clock.as_unit("ns").asi8 for clock in clocks]
    begins_periods = any(not (wall % step).any() for wall in wall_times)
    ends_periods = not ((wall_times[0] + timeline.bar_ns) % step).any()
    is_evenly_spaced = not (steps % step).any() and np.mean(steps == step) > 0.6
    if not begins_periods and (ends_periods or not is_evenly_spaced):
        return None
    # Periods leave no bars between them. A daily entry and exit, which can look like a grid, do.
    starts = np.sort(times.as_unit("ns").asi8)
    opens = timeline.opens[(timeline.opens >= starts[0]) & (timeline.opens <= starts[-1])]
    is_in_a_period = opens - starts[starts.searchsorted(opens, "right") - 1] < step
    return times + pd.Timedelta(step) if is_in_a_period.sum() >= 0.95 * len(opens) else None


def _date_period_ends(dates: pd.DatetimeIndex, frequency: pd.offsets.BaseOffset | None) -> pd.DatetimeIndex:
    """Return the midnight that ends each date's period. A date that cannot begin a longer period is only that day."""
    steps = np.diff(np.unique(_wall_days(dates)))
    step = most_common(steps) or 1
    next_day = dates + pd.Timedelta(days=1)
    # pandas knows which of its periods it labels by their first day. Other tools label a week by its Monday.
    if frequency is not None and pd.Grouper(freq=frequency).label == "left":
        return dates + frequency
    if (len(steps) + 1 < MIN_GRID_ROWS and frequency is None) or dates.is_month_end.all():
        return next_day

    if dates.is_month_start.all():
        return (dates.to_period("M") + round(step / DAYS_IN_MONTH)).to_timestamp()
    for half_month in (pd.offsets.SemiMonthBegin(), pd.offsets.SemiMonthEnd()):
        if step > 7 and all(map(half_month.is_on_offset, dates)):
            return dates + half_month
    if step == 1:  # If there are no weekend rows, Friday's may hold the weekend.
        return dates + pd.offsets.BDay() if (dates.day_of_week <= FRIDAY).all() else next_day
    if not (steps % step).any() and (step % 7 != 0 or (dates.day_of_week == MONDAY).all()):
        return dates + pd.Timedelta(days=step)
    return next_day
