"""Move times that mark each bar's close to its open."""

import numpy as np
import pandas as pd

from tradesim.market.hours import find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.periods import DAY_NS, SECOND_NS, most_common, wall_clock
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

MINUTE_NS = 60 * SECOND_NS
HALF_HOUR_NS = 30 * MINUTE_NS
INTRADAY_NS = 0.9 * DAY_NS  # a bar shorter than this is intraday
SAMPLE_ROWS = 50_000
MIN_BREAKS = 2


def stamped_at_open(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars whose times mark their opens. Their `attrs` record a move, so that none is made twice."""
    if CONVERTED in report.stamps:
        if len(report.stamps) > 1:
            raise report.error("only some files have had their times moved from close to open. Convert them all alike.")
        bars.attrs[STAMPS] = CONVERTED
        return bars
    by_layout = settings.stamps is None and report.stamps == {LIKELY_CLOSE}
    if settings.stamps is None and shows_closes(bars, settings, by_layout):
        report.note("the times mark each bar's close, and are moved to its open. If they do not, give --stamps open.")
    elif settings.stamps != "close":
        if by_layout:
            report.note("in this layout the times usually mark each bar's end. --stamps close moves them to its open.")
            bars.attrs[STAMPS] = LIKELY_CLOSE
        return bars

    closes = whole_closes(nanoseconds(bars))
    opens = np.empty_like(closes)
    starts = symbol_starts(bars)
    usual_ns = _bar_length(closes, symbol_codes(bars)) or DAY_NS
    for start, stop, zone in zip(starts, [*starts[1:], len(bars)], zones_of(bars), strict=True):
        own = closes[start:stop]
        # A symbol with few bars may have no two in a row.
        length_ns = most_common(np.diff(own)) if len(own) > 100 else None
        opens[start:stop] = opens_of(own, length_ns or usual_ns, zone, settings)
    bars = bars.assign(timestamp=utc_times(opens, bars.index))
    bars.attrs[STAMPS] = CONVERTED
    return bars


def whole_closes(times_ns: np.ndarray) -> np.ndarray:
    """Return the times, rounded up if they all stop just short of a minute, as 09:59:59.999 does."""
    short_by = -times_ns % MINUTE_NS
    return times_ns + short_by if (short_by <= SECOND_NS).all() else times_ns


def opens_of(closes: np.ndarray, length_ns: int, zone: str | None, settings: ReadSettings) -> np.ndarray:
    """Return the open of each of one symbol's bars, given their closes."""
    if length_ns >= INTRADAY_NS:
        return _period_starts(closes, length_ns, zone)
    opens = closes - length_ns
    # A short bar, such as a session's last, begins when the one before it closes.
    previous = np.append(opens[0], closes[:-1])
    opens = np.where(previous < closes, np.maximum(opens, previous), opens)
    if hours := _hours(settings):
        sessions = find_sessions(closes - 1, np.array([len(closes)]), [zone], hours)
        follows_a_break = opens != np.append(0, closes[:-1])
        opens = np.where(follows_a_break & ~sessions.outside, np.maximum(opens, sessions.resumed), opens)
    return opens


def _period_starts(closes: np.ndarray, length_ns: int, zone: str | None) -> np.ndarray:
    """Daily and slower bars open at the local midnight that begins their day, week or month."""
    clock = wall_clock(closes, zone)
    days = (clock - 1) // DAY_NS
    if length_ns >= 27 * DAY_NS:
        months = round(length_ns / (30.44 * DAY_NS))
        first_days = (days.astype("M8[D]").astype("M8[M]") - (months - 1)).astype("M8[D]").view(np.int64)
    elif length_ns >= 6 * DAY_NS:
        weeks = round(length_ns / (7 * DAY_NS))
        first_days = days - (days + 3) % 7 - 7 * (weeks - 1)
    else:
        weekdays = (clock // DAY_NS + 3) % 7  # Monday is 0
        rests_at_weekends = np.count_nonzero(weekdays >= 5) <= np.count_nonzero(weekdays == 0) / 10
        if length_ns > 1.1 * DAY_NS or ((clock % DAY_NS).any() and not rests_at_weekends):
            return closes - length_ns
        # Bare dates from Monday to Friday name the day itself, and not the midnight that ends the one before.
        first_days = clock // DAY_NS if rests_at_weekends else days
    return first_moments(first_days * DAY_NS, find_zone(zone or "UTC"))


def shows_closes(bars: pd.DataFrame, settings: ReadSettings, by_layout: bool) -> bool:
    """Return whether hours are set, and these sorted intraday bars are nearly sure to be stamped at their close."""
    if not (hours := _hours(settings)):
        return False
    times = whole_closes(nanoseconds(bars)[:SAMPLE_ROWS])
    codes = symbol_codes(bars)[:SAMPLE_ROWS]
    length_ns = _bar_length(times, codes)
    if not length_ns or length_ns >= INTRADAY_NS:
        return by_layout and not length_ns
    zones = zones_of(bars)
    counts = np.bincount(codes, minlength=len(zones))
    zones = [zone for zone, count in zip(zones, counts, strict=True) if count]
    ending = find_sessions(times - 1, counts[counts > 0], zones, hours)
    following = find_sessions(times + length_ns - 1, counts[counts > 0], zones, hours)
    at_open = np.count_nonzero(~following.outside & (times <= following.opens))
    after_open = np.count_nonzero(~ending.outside & (times <= ending.opens + length_ns))
    at_end = np.count_nonzero(times == ending.ends)
    if at_end > 10 * at_open and after_open >= at_end / 2:
        return True
    if at_open > 10 * at_end and at_open >= MIN_BREAKS:
        return False
    return by_layout or _breaks_show_closes(times, codes, length_ns)


def _breaks_show_closes(times: np.ndarray, codes: np.ndarray, length_ns: int) -> bool:
    """Markets stop and start on the half hour, so such bars run from 18:01 to 17:00 and not from 18:00 to 16:59."""
    breaks = np.flatnonzero((np.diff(times) >= 1.5 * HALF_HOUR_NS) & (codes[1:] == codes[:-1]))
    if length_ns > 10 * MINUTE_NS or len(breaks) < MIN_BREAKS:
        return False
    fits = (times[breaks] % HALF_HOUR_NS == 0) & (times[breaks + 1] % HALF_HOUR_NS == length_ns)
    return bool(fits.mean() > 0.7)


def _bar_length(times: np.ndarray, codes: np.ndarray) -> int | None:
    return most_common(np.diff(times)[codes[1:] == codes[:-1]])


def _hours(settings: ReadSettings) -> HoursSettings | None:
    return settings if isinstance(settings, HoursSettings) and settings.has_hours else None
