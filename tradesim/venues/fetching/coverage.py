"""Finds where a symbol's bars fall short of what was asked for, and says so. No gap is ever filled."""

import numpy as np
import pandas as pd

from tradesim.errors import notify
from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.venues.fetching.record import Gap, Range, Record, iso
from tradesim.venues.sources.base import FUNDING, Source

MAX_LISTED_GAPS = 100
MAX_CLOSURE_NS = 5 * DAY_NS  # A stock exchange may be shut this long for a weekend and its holidays.
MAX_FUNDING_INTERVAL_NS = DAY_NS


def describe_bars(record: Record, bars: pd.DataFrame, source: Source, zone: str) -> None:
    """Put the count, the first and last times and the gaps of a symbol's bars in its record."""
    times_ns = bars.index.to_numpy()
    record.bars = len(bars)
    record.first = iso(times_ns[0])
    record.last = iso(times_ns[-1])

    is_gap = np.diff(times_ns) > source.length_ns
    if source.has_sessions:
        dates = pd.DatetimeIndex(times_ns, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy("M8[D]")
        is_same_day = dates[1:] == dates[:-1]
        weekdays_missing = np.busday_count(dates[:-1] + 1, dates[1:])
        is_gap = np.where(is_same_day, is_gap, weekdays_missing > 1)
        record.single_weekdays_missing = int((weekdays_missing == 1).sum())
    record.gap_count = int(is_gap.sum())
    record.longest_gaps = _longest(times_ns, is_gap)

    if FUNDING in bars:
        paid_ns = np.r_[times_ns[0], times_ns[bars[FUNDING].notna()], times_ns[-1]]
        record.funding_gaps = _longest(paid_ns, np.diff(paid_ns) > MAX_FUNDING_INTERVAL_NS)


def _longest(times_ns: np.ndarray, is_gap: np.ndarray) -> list[Gap]:
    """Return the longest of the marked steps between these times, longest first."""
    rows = np.flatnonzero(is_gap)
    rows = rows[np.argsort(times_ns[rows] - times_ns[rows + 1], kind="stable")[:MAX_LISTED_GAPS]]
    return [Gap(after=iso(times_ns[row]), until=iso(times_ns[row + 1])) for row in rows]


def report_shortfalls(record: Record, wanted: Range, source: Source, now: pd.Timestamp) -> None:
    """Give a notice for each way in which a symbol's bars are fewer than those that were asked for."""
    symbol = record.symbol
    slack_ns = MAX_CLOSURE_NS if source.has_sessions else source.length_ns
    if pd.Timestamp(record.first).value - wanted.start_ns >= slack_ns:
        message = f"{symbol} starts at {shown(record.first)}, later than asked, as {source.name} has no earlier bars."
        notify(message, kind="late start", about=symbol)

    last_final_ns = now.value - int(source.settle_s * SECOND_NS) - source.length_ns
    if min(wanted.end_ns - 1, last_final_ns) - pd.Timestamp(record.last).value >= slack_ns:
        message = f"{symbol} ends at {shown(record.last)}, as {source.name} has no later bars. It may be delisted."
        notify(message, kind="early end", about=symbol)

    if record.longest_gaps:
        longest = _span(record.longest_gaps[0])
        gaps = f"a gap, {longest}" if record.gap_count == 1 else f"{record.gap_count:,} gaps, the longest {longest}"
        message = f"{symbol} has {gaps}. {source.name} has no bars there, and none were made up."
        notify(message, kind="gaps", about=symbol, severity=record.gap_count)

    if record.funding_gaps:
        span = _span(record.funding_gaps[0])
        message = f"{source.name} lists no funding for {symbol} {span}, so a backtest pays none there."
        notify(message, kind="funding gaps", about=symbol)


def shown(time: str) -> str:
    """Return a time from a record as a message shows it."""
    return f"{pd.Timestamp(time):%Y-%m-%d %H:%M} UTC"


def _span(gap: Gap) -> str:
    return f"between {shown(gap.after)} and {shown(gap.until)}"
