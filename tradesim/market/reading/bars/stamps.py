"""Moves timestamps that mark each bar's close to its open, and detects bars that are stamped at the close."""

import numpy as np
import pandas as pd

from tradesim.market.hours import find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.periods import (
    DAY_NS,
    MIN_DAILY_NS,
    MIN_MONTHLY_NS,
    MIN_WEEKLY_NS,
    MINUTE_NS,
    SATURDAY,
    SECOND_NS,
    WEEK_NS,
    most_common,
    wall_clock,
    weekdays,
)
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import (
    CONVERTED,
    LIKELY_CLOSE,
    STAMPS,
    nanoseconds,
    symbol_codes,
    symbol_starts,
    utc_times,
    zones_of,
)
from tradesim.market.reading.values.zones import first_moments
from tradesim.market.settings import ReadSettings, find_zone

HALF_HOUR_NS = 30 * MINUTE_NS
MEAN_MONTH_NS = 30.44 * DAY_NS
MAX_DAILY_NS = 1.1 * DAY_NS
MONDAY = 0
FEW_BARS = 100  # a symbol with no more than this may have no two in a row, and so may not show their length
SAMPLE_ROWS = 50_000  # the first rows, from which the stamps are judged
OVERWHELMING_RATIO = 10  # one kind of evidence decides if it is this many times as common as the other
MIN_BREAKS = 2  # in trading, to show anything
MIN_BREAK_NS = 45 * MINUTE_NS
MAX_BAR_NS_FOR_BREAKS = 10 * MINUTE_NS  # longer bars often end on the half hour by chance
MIN_MATCHING_BREAKS = 0.7  # the fraction of the breaks that must suggest closes


def stamp_at_open(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars whose timestamps mark their opens, moving them if the user or the file says they are closes.

    A move is recorded in the bars' `attrs`, so that it is never made twice.
    """
    if CONVERTED in report.stamp_evidence:
        if len(report.stamp_evidence) > 1:
            raise report.error("only some files have had their times moved from close to open. Convert them all alike.")
        bars.attrs[STAMPS] = CONVERTED
        return bars
    if settings.stamps == "open":
        return bars
    if settings.stamps == "close":
        return _move_to_open(bars, settings)

    layout_suggests_closes = report.stamp_evidence == {LIKELY_CLOSE}
    if are_stamped_at_close(bars, settings, layout_suggests_closes):
        report.note("the times mark each bar's close, and are moved to its open. If they do not, give --stamps open.")
        return _move_to_open(bars, settings)
    if layout_suggests_closes:
        report.note("in this layout the times usually mark each bar's end. --stamps close moves them to its open.")
        bars.attrs[STAMPS] = LIKELY_CLOSE
    return bars


def _move_to_open(bars: pd.DataFrame, settings: ReadSettings) -> pd.DataFrame:
    """Return sorted bars with each timestamp moved from the bar's close to its open, and that noted in `attrs`."""
    closes = round_up_closes(nanoseconds(bars))
    opens = np.empty_like(closes)
    usual_length_ns = _bar_length(closes, symbol_codes(bars)) or DAY_NS
    starts = symbol_starts(bars)
    stops = [*starts[1:], len(bars)]
    for start, stop, zone in zip(starts, stops, zones_of(bars), strict=True):
        symbol_closes = closes[start:stop]
        length_ns = most_common(np.diff(symbol_closes)) if len(symbol_closes) > FEW_BARS else None
        opens[start:stop] = open_times(symbol_closes, length_ns or usual_length_ns, zone, settings)
    bars = bars.assign(timestamp=utc_times(opens, bars.index))
    bars.attrs[STAMPS] = CONVERTED
    return bars


def round_up_closes(times_ns: np.ndarray) -> np.ndarray:
    """Return the times rounded up to the minute if all are within a second of it, as 09:59:59.999 is, or else as is."""
    short_by_ns = -times_ns % MINUTE_NS
    return times_ns + short_by_ns if (short_by_ns <= SECOND_NS).all() else times_ns


def open_times(closes: np.ndarray, length_ns: int, zone: str | None, settings: ReadSettings) -> np.ndarray:
    """Return the times at which one symbol's bars opened, given the sorted times of their closes, in nanoseconds.

    An intraday bar opens one length earlier, but not before the previous bar's close or its session's open.
    """
    if length_ns >= MIN_DAILY_NS:
        return _period_starts(closes, length_ns, zone)
    opens = closes - length_ns
    # A short bar, such as a session's last, begins when the one before it closes.
    previous_closes = np.append(opens[0], closes[:-1])
    opens = np.where(previous_closes < closes, np.maximum(opens, previous_closes), opens)
    hours = _market_hours(settings)
    if hours is None:
        return opens
    last_moments = closes - 1
    sessions = find_sessions(last_moments, np.array([len(closes)]), [zone], hours)
    follows_a_break = opens != np.append(0, closes[:-1])
    return np.where(follows_a_break & ~sessions.outside, np.maximum(opens, sessions.resumed), opens)


def _period_starts(closes: np.ndarray, length_ns: int, zone: str | None) -> np.ndarray:
    """Return the opens of daily or longer bars: the local midnight that begins each one's day, week or month."""
    local_ns = wall_clock(closes, zone)
    last_days = (local_ns - 1) // DAY_NS  # a bar that closes at midnight belongs to the day before
    if length_ns >= MIN_MONTHLY_NS:
        months = round(length_ns / MEAN_MONTH_NS)
        first_months = last_days.astype("M8[D]").astype("M8[M]") - (months - 1)
        first_days = first_months.astype("M8[D]").view(np.int64)
    elif length_ns >= MIN_WEEKLY_NS:
        weeks = round(length_ns / WEEK_NS)
        first_days = last_days - weekdays(last_days) - 7 * (weeks - 1)
    elif length_ns > MAX_DAILY_NS:
        return closes - length_ns
    elif _rests_at_weekends(local_ns // DAY_NS):
        # Bare dates from Monday to Friday name the day itself, and not the midnight that ends the one before.
        first_days = local_ns // DAY_NS
    elif (local_ns % DAY_NS).any():  # a market that never closes, whose days do not end at midnight
        return closes - length_ns
    else:
        first_days = last_days
    return first_moments(first_days * DAY_NS, find_zone(zone or "UTC"))


def _rests_at_weekends(days: np.ndarray) -> bool:
    """Return whether far fewer of these dates, given in days since 1970, fall on weekends than on Mondays."""
    day_of_week = weekdays(days)
    weekend_count = np.count_nonzero(day_of_week >= SATURDAY)
    monday_count = np.count_nonzero(day_of_week == MONDAY)
    return bool(weekend_count <= monday_count / OVERWHELMING_RATIO)


def are_stamped_at_close(bars: pd.DataFrame, settings: ReadSettings, layout_suggests_closes: bool) -> bool:
    """Return whether sorted intraday bars almost surely have timestamps that mark their closes.

    `layout_suggests_closes` says that files in this format usually do, and decides if the times are inconclusive. The
    result is False unless the settings give market hours, since only then would a bar land in the wrong session.
    """
    hours = _market_hours(settings)
    if hours is None:
        return False
    times = round_up_closes(nanoseconds(bars)[:SAMPLE_ROWS])
    codes = symbol_codes(bars)[:SAMPLE_ROWS]
    length_ns = _bar_length(times, codes)
    if not length_ns:
        return layout_suggests_closes
    if length_ns >= MIN_DAILY_NS:
        return False

    all_zones = zones_of(bars)
    sampled_codes, counts = np.unique(codes, return_counts=True)
    zones = [all_zones[code] for code in sampled_codes]
    # The session that holds each bar's last moment, if its time is read as a close and if it is read as an open.
    if_closes = find_sessions(times - 1, counts, zones, hours)
    if_opens = find_sessions(times + length_ns - 1, counts, zones, hours)
    at_session_open = np.count_nonzero(~if_opens.outside & (times <= if_opens.opens))
    one_bar_after_open = np.count_nonzero(~if_closes.outside & (times <= if_closes.opens + length_ns))
    at_session_end = np.count_nonzero(times == if_closes.ends)
    if at_session_end > OVERWHELMING_RATIO * at_session_open and one_bar_after_open >= at_session_end / 2:
        return True
    if at_session_open > OVERWHELMING_RATIO * at_session_end and at_session_open >= MIN_BREAKS:
        return False
    return layout_suggests_closes or _breaks_suggest_closes(times, codes, length_ns)


def _breaks_suggest_closes(times: np.ndarray, codes: np.ndarray, length_ns: int) -> bool:
    """Return whether the timestamps around breaks in trading suggest that bars are stamped at their close.

    Markets stop and start on the half hour, so bars stamped at the close run from 18:01 to 17:00, not 18:00 to 16:59.
    """
    before_break = np.flatnonzero((np.diff(times) >= MIN_BREAK_NS) & (codes[1:] == codes[:-1]))
    if length_ns > MAX_BAR_NS_FOR_BREAKS or len(before_break) < MIN_BREAKS:
        return False
    stops_on_half_hour = times[before_break] % HALF_HOUR_NS == 0
    resumes_one_bar_later = times[before_break + 1] % HALF_HOUR_NS == length_ns
    return bool((stops_on_half_hour & resumes_one_bar_later).mean() > MIN_MATCHING_BREAKS)


def _bar_length(times: np.ndarray, codes: np.ndarray) -> int | None:
    """Return the most common time between a symbol's consecutive bars in nanoseconds, or None if no symbol has two."""
    return most_common(np.diff(times)[codes[1:] == codes[:-1]])


def _market_hours(settings: ReadSettings) -> HoursSettings | None:
    """Return the settings if they give market hours, through `session` or `calendar`, or else None."""
    return settings if isinstance(settings, HoursSettings) and settings.has_hours else None
