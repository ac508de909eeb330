"""Resamples bars to a longer interval, such as minutes to hours."""

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.hours import Sessions, find_sessions
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.intervals import bar_length_ns, bucket_bounds, parse_interval, show_length
from tradesim.market.periods import wall_clock
from tradesim.market.reading.schema import ZONE, nanoseconds, symbol_codes, utc_times, zones_of
from tradesim.market.reading.values.zones import first_moments
from tradesim.market.settings import DIVIDEND, OPEN_UNKNOWN, find_zone

CLOCK_CHANGE_MARGIN = 1.04  # lets a day that spans a change of clocks pass as daily
MONTH_MARGIN = 1.07  # lets a month of 31 days pass as monthly


def resample(
    bars: pd.DataFrame, every: str, timezone: str | None = None, hours: HoursSettings | None = None
) -> pd.DataFrame:
    """Aggregate clean bars into one for each symbol and interval, stamped at the interval's start.

    Intervals without bars are left out. Days, weeks and months begin at midnight in `timezone`, or else in the
    symbol's own zone. Shorter intervals keep to UTC, where no hour comes twice.

    With `hours`, only the bars of the trading sessions are kept. Intervals shorter than a day then begin at each
    session's open, and again after each break. In longer ones, a session counts for the day on which it ends.
    """
    sessions = None
    if hours is not None and hours.has_hours:
        bars, sessions = _keep_session_bars(bars, hours)
    times = nanoseconds(bars)
    codes = symbol_codes(bars)
    length_ns = bar_length_ns(times, codes)
    is_whole_days = parse_interval(every).is_whole_days

    rows_by_zone = _rows_by_zone(bars, timezone) if is_whole_days else {}
    if is_whole_days:
        local_times = times.copy() if sessions is None else sessions.ends - 1
        for zone, rows in rows_by_zone.items():
            local_times[rows] = wall_clock(local_times[rows], zone)
        starts, ends = bucket_bounds(local_times, every)
    else:
        origins = 0 if sessions is None else sessions.resumed
        starts, ends = (bounds + origins for bounds in bucket_bounds(times - origins, every))

    if length_ns:
        _check_not_finer(length_ns, every, int((ends - starts).max()))
        if sessions is not None and not is_whole_days:
            _check_aligned(times, length_ns, sessions)

    begins_bucket = np.append(True, (starts[1:] != starts[:-1]) | (codes[1:] != codes[:-1]))
    first_rows = np.flatnonzero(begins_bucket)
    open_times = starts[first_rows]
    for zone, rows in rows_by_zone.items():
        in_zone = rows[first_rows]
        open_times[in_zone] = first_moments(open_times[in_zone], find_zone(zone))

    resampled = _aggregate(bars, first_rows).assign(timestamp=utc_times(open_times))
    if timezone and rows_by_zone:
        resampled.attrs = {ZONE: timezone}
    return resampled


def _rows_by_zone(bars: pd.DataFrame, timezone: str | None) -> dict[str, np.ndarray]:
    """Return a dict from each time zone's name to a mask of the bars whose symbol is in that zone.

    `timezone`, if given, overrides every symbol's own zone. Symbols without a zone are in no mask.
    """
    symbol_zones = [timezone or zone for zone in zones_of(bars)]
    codes = symbol_codes(bars)
    return {zone: np.array([each == zone for each in symbol_zones])[codes] for zone in set(symbol_zones) if zone}


def _aggregate(bars: pd.DataFrame, first_rows: np.ndarray) -> pd.DataFrame:
    """Return one bar for each group of consecutive rows, where `first_rows` gives the start of each group.

    It has the first open, the highest high, the lowest low, and the sums of volume, dividends and funding. Other
    columns, such as the close, come from the group's last row.
    """
    merged = {
        "open": bars["open"].to_numpy()[first_rows],
        "high": np.maximum.reduceat(bars["high"].to_numpy(), first_rows),
        "low": np.minimum.reduceat(bars["low"].to_numpy(), first_rows),
        "volume": np.add.reduceat(bars["volume"].to_numpy(), first_rows),
    }
    if OPEN_UNKNOWN in bars:
        merged[OPEN_UNKNOWN] = bars[OPEN_UNKNOWN].to_numpy()[first_rows]
    if DIVIDEND in bars:
        merged[DIVIDEND] = np.add.reduceat(np.nan_to_num(bars[DIVIDEND].to_numpy()), first_rows)
    if "funding_rate" in bars:
        rates = bars["funding_rate"].to_numpy()
        has_rate = np.logical_or.reduceat(~np.isnan(rates), first_rows)
        total_rates = np.add.reduceat(np.nan_to_num(rates), first_rows)
        merged["funding_rate"] = np.where(has_rate, total_rates, np.nan)
    last_rows = np.append(first_rows[1:], len(bars)) - 1
    return bars.take(last_rows).reset_index(drop=True).assign(**merged)


def _keep_session_bars(bars: pd.DataFrame, hours: HoursSettings) -> tuple[pd.DataFrame, Sessions]:
    """Return the bars that open within the trading hours, and the session of each."""
    sessions = find_sessions(nanoseconds(bars), np.bincount(symbol_codes(bars)), zones_of(bars), hours)
    inside = ~sessions.outside
    if not inside.any():
        raise InputError("No bar opens within the session. Check its hours, and their timezone.")
    if not inside.all():
        notify(f"Left out {sessions.outside.sum():,} of {len(bars):,} bars, which are outside the session.")

    kept = bars[inside]
    if DIVIDEND in bars:
        # A dividend in a bar that is left out moves to the next bar that is kept.
        paid_so_far = bars[DIVIDEND].groupby(symbol_codes(bars)).cumsum()[inside]
        dividends = paid_so_far.groupby(symbol_codes(kept)).diff().fillna(paid_so_far)
        kept = kept.assign(**{DIVIDEND: dividends})
    kept = kept.assign(symbol=kept["symbol"].cat.remove_unused_categories())
    return kept, Sessions(*(column[inside] for column in sessions))


def _check_not_finer(length_ns: int, every: str, longest_bucket_ns: int) -> None:
    """Refuse to resample to an interval that is shorter than the bars."""
    margin = MONTH_MARGIN if parse_interval(every).months else 1
    if length_ns > CLOCK_CHANGE_MARGIN * longest_bucket_ns * margin:
        raise InputError(
            f"Cannot resample bars of {show_length(length_ns)} to {every}, which is finer. Choose a longer interval."
        )


def _check_aligned(times: np.ndarray, length_ns: int, sessions: Sessions) -> None:
    """Raise InputError if most bars are out of step with the session's open, or with the end of one of its breaks.

    Hourly bars that start on the hour are, for a 09:30 open. Resampled bars would then be stamped before their prices.
    """
    straddles = pd.Series((times - sessions.resumed) % length_ns > 0)
    shares = straddles.groupby(sessions.resumed - sessions.opens).mean()
    if (shares > 0.5).any():
        moment = "the session's open" if shares.get(0, 0) > 0.5 else "the end of the session's break"
        raise InputError(
            f"Bars of {show_length(length_ns)} do not begin at {moment}, so the new ones would be stamped "
            "before their prices. Use finer bars, or hours that these fit."
        )
