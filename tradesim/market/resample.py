"""Slower bars from faster ones."""

import re

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.hours import Sessions, find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.periods import DAY_NS, SECOND_NS, most_common, wall_clock
from tradesim.market.reading.schema import ZONE, nanoseconds, symbol_codes, utc_times, zones_of
from tradesim.market.reading.values.zones import first_moments
from tradesim.market.settings import DIVIDEND, OPEN_UNKNOWN, find_zone

WEEK = 7 * DAY_NS
FIRST_MONDAY = 4 * DAY_NS  # of 1970
UNITS = {  # nanoseconds, or months
    "s sec second": (SECOND_NS, 0),
    "m t min minute": (60 * SECOND_NS, 0),
    "h hr hour hourly": (3_600 * SECOND_NS, 0),
    "d day daily": (DAY_NS, 0),
    "w wk week weekly": (WEEK, 0),
    "mo mn mon month monthly": (0, 1),
    "q quarter quarterly": (0, 3),
    "y yr year yearly": (0, 12),
}
LONGEST_YEARS = 10


def bucket_bounds(times_ns: np.ndarray, every: str) -> tuple[np.ndarray, np.ndarray]:
    """For each time, the start and the (exclusive) end of its bucket. Days begin at 00:00 UTC, weeks on Monday."""
    length_ns, months = _interval(every)
    times_ns = np.asarray(times_ns, dtype=np.int64)
    if months:
        month = times_ns.view("M8[ns]").astype("M8[M]").view(np.int64) // months * months
        start, end = (edge.view("M8[M]").astype("M8[ns]").view(np.int64) for edge in (month, month + months))
        return start, end
    origin = FIRST_MONDAY if length_ns % WEEK == 0 else 0
    start = (times_ns - origin) // length_ns * length_ns + origin
    return start, start + length_ns


def resample(
    bars: pd.DataFrame, every: str, timezone: str | None = None, hours: HoursSettings | None = None
) -> pd.DataFrame:
    """Join read bars into one per symbol and bucket, stamped at the bucket's open. Empty buckets are left out.

    Days, weeks and months begin at midnight in `timezone`, or else in the symbol's own zone. Shorter buckets keep to
    UTC, where no hour comes twice. With `hours`, only the sessions' bars are kept: shorter buckets begin at each one's
    open and again after each break, and in longer ones it counts whole for the day on which it ends.
    """
    sessions = None
    if hours is not None and hours.has_hours:
        bars, sessions = _in_sessions(bars, hours)
    times, codes = nanoseconds(bars), symbol_codes(bars)
    zones = [timezone or zone for zone in zones_of(bars)] if _interval(every)[0] % DAY_NS == 0 else []
    local = {zone: np.array([symbol_zone == zone for symbol_zone in zones])[codes] for zone in set(filter(None, zones))}
    shift = sessions.resumed if sessions is not None and not zones else 0
    clock = sessions.ends - 1 if sessions is not None and zones else times - shift
    for zone, rows in local.items():
        clock[rows] = wall_clock(clock[rows], zone)
    start, end = (edge + shift for edge in bucket_bounds(clock, every))
    length_ns = bar_length_ns(times, codes)
    # The margin lets months of 31 days pass as monthly, and days that span a change of clocks as daily.
    if length_ns and length_ns > 1.04 * (end - start).max() * (1.07 if _interval(every)[1] else 1):
        raise InputError(
            f"Cannot resample bars of {show_length(length_ns)} to {every}, which is finer. Choose a longer interval."
        )
    if sessions is not None and not zones and length_ns:
        _check_aligned(times, length_ns, sessions)
    first = np.flatnonzero(np.append(True, (start[1:] != start[:-1]) | (codes[1:] != codes[:-1])))
    last = np.append(first[1:], len(bars)) - 1
    opens = start[first]
    for zone, rows in local.items():
        opens[rows[first]] = first_moments(opens[rows[first]], find_zone(zone))
    joined = {
        "timestamp": utc_times(opens),
        "open": bars["open"].to_numpy()[first],
        "high": np.maximum.reduceat(bars["high"].to_numpy(), first),
        "low": np.minimum.reduceat(bars["low"].to_numpy(), first),
        "volume": np.add.reduceat(bars["volume"].to_numpy(), first),
    }
    if OPEN_UNKNOWN in bars:
        joined[OPEN_UNKNOWN] = bars[OPEN_UNKNOWN].to_numpy()[first]
    if DIVIDEND in bars:
        joined[DIVIDEND] = np.add.reduceat(np.nan_to_num(bars[DIVIDEND].to_numpy()), first)
    if "funding_rate" in bars:
        rate = bars["funding_rate"].to_numpy()
        known = np.logical_or.reduceat(~np.isnan(rate), first)
        joined["funding_rate"] = np.where(known, np.add.reduceat(np.nan_to_num(rate), first), np.nan)
    slower = bars.take(last).reset_index(drop=True).assign(**joined)
    if timezone and local:
        slower.attrs = {ZONE: timezone}
    return slower


def _in_sessions(bars: pd.DataFrame, hours: HoursSettings) -> tuple[pd.DataFrame, Sessions]:
    sessions = find_sessions(nanoseconds(bars), np.bincount(symbol_codes(bars)), zones_of(bars), hours)
    if (outside := sessions.outside).all():
        raise InputError("No bar opens within the session. Check its hours, and their timezone.")
    if outside.any():
        notify(f"Left out {outside.sum():,} of {len(bars):,} bars, which are outside the session.")
    kept = bars[~outside]
    if DIVIDEND in bars:  # one that went before the open is paid at it
        paid = bars[DIVIDEND].groupby(symbol_codes(bars)).cumsum()[~outside]
        kept = kept.assign(**{DIVIDEND: paid.groupby(symbol_codes(kept)).diff().fillna(paid)})
    kept = kept.assign(symbol=kept["symbol"].cat.remove_unused_categories())
    return kept, Sessions(*(column[~outside] for column in sessions))


def _check_aligned(times: np.ndarray, length_ns: int, sessions: Sessions) -> None:
    """Refuse bars that mostly straddle the session's open, or the end of one of its breaks."""
    straddles = pd.Series((times - sessions.resumed) % length_ns > 0)
    shares = straddles.groupby(sessions.resumed - sessions.opens).mean()
    if (shares > 0.5).any():
        moment = "the session's open" if shares.get(0, 0) > 0.5 else "the end of the session's break"
        raise InputError(
            f"Bars of {show_length(length_ns)} do not begin at {moment}, so the new ones would be stamped "
            "before their prices. Use finer bars, or hours that these fit."
        )


def bar_length_ns(times_ns: np.ndarray, codes: np.ndarray) -> int | None:
    """The commonest step from a symbol's bar to its next; None when no symbol has two."""
    return most_common(np.diff(times_ns)[codes[1:] == codes[:-1]])


def show_length(length_ns: int) -> str:
    """A bar length as `every` spells it."""
    if 28 * DAY_NS < length_ns <= 31 * DAY_NS:
        return "1mo"
    for unit, size in (("w", WEEK), ("d", DAY_NS), ("h", 3_600 * SECOND_NS), ("min", 60 * SECOND_NS)):
        if length_ns % size == 0:
            return f"{length_ns // size}{unit}"
    return f"{length_ns / SECOND_NS:g}s"


def _interval(every: str) -> tuple[int, int]:
    """(nanoseconds, 0) for a fixed length, or (0, months)."""
    text = every.strip()
    if text.endswith("M") and not text[-2:-1].isalpha():
        raise InputError(f"The interval {every!r} could be minutes or months. Write {text[:-1]}min or {text[:-1]}mo.")
    # MetaTrader puts the unit first: M15, H4, D1.
    text = re.sub(r"^([a-z]+)(\d+)$", r"\2\1", text.lower())
    if parts := re.fullmatch(r"(\d+(?:\.\d+)?)?[ -]?([a-z]+)", text):
        count = float(parts[1] or 1)
        for spellings, (length_ns, months) in UNITS.items():
            plurals = [f"{spelling}s" for spelling in spellings.split() if len(spelling) > 1]
            years = count * (length_ns / (365 * DAY_NS) + months / 12)
            if parts[2] in spellings.split() + plurals and years <= LONGEST_YEARS and count * months % 1 == 0:
                interval = round(count * length_ns), round(count * months)
                if any(interval):
                    return interval
    raise InputError(f"Cannot read the interval {every!r}. Write a count and a unit, such as 15min, 1h, 1d, 1w or 1mo.")
