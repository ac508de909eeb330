"""What a file of bars holds, and what is odd about it."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.market.periods import DAY_NS, SECOND_NS
from tradesim.market.reading import Source, read_with_report
from tradesim.market.reading.report import format_time
from tradesim.market.reading.schema import nanoseconds, symbol_codes, symbol_starts, zones_of
from tradesim.market.resample import bar_length_ns, show_length
from tradesim.market.settings import STANDARD, ReadSettings

GAP_BARS = 1.5  # above a month of 31 days after one of 28, or a day in which the clocks change
LONGEST_GAPS = 5
STALE_BARS = 20
WILD_MOVE = 0.2
WILD_MULTIPLE = 30


def inspect_bars(source: Source, settings: ReadSettings) -> dict[str, Any]:
    """Read the bars and describe them in plain JSON types. Notices go into `oddities` instead of being raised."""
    bars, report = read_with_report(source, settings)
    times, codes = nanoseconds(bars), symbol_codes(bars)
    starts = symbol_starts(bars)
    ends = np.append(starts[1:], len(bars)) - 1
    length_ns = bar_length_ns(times, codes)
    return {
        "source": report.name,
        "layout": report.layout,
        "rows": len(bars),
        "columns": list(bars.columns),
        "first_timestamp": _iso(times.min()),
        "last_timestamp": _iso(times.max()),
        "bar_length": length_ns and show_length(length_ns),
        "bar_seconds": length_ns and length_ns / SECOND_NS,
        "symbols": {
            name: {
                "rows": int(end - start + 1),
                "first_timestamp": _iso(times[start]),
                "last_timestamp": _iso(times[end]),
                "first_open": float(bars["open"].iloc[start]),
                "last_close": float(bars["close"].iloc[end]),
            }
            for name, start, end in zip(bars["symbol"].cat.categories, starts, ends, strict=True)
        },
        "gaps": _gaps(bars, length_ns or 0),
        "oddities": [notice.removeprefix(f"{report.name}: ") for notice in report.notices()] + _oddities(bars),
    }


def _iso(time_ns: int) -> str:
    return pd.Timestamp(time_ns, tz="UTC").isoformat()


def _gaps(bars: pd.DataFrame, length_ns: int) -> dict[str, Any]:
    times, codes = nanoseconds(bars), symbol_codes(bars)
    steps = np.diff(times)
    rows = np.flatnonzero((steps > GAP_BARS * length_ns) & (codes[1:] == codes[:-1]))
    # Day 2 of the Unix calendar was a Saturday.
    saturday_noons = (times[np.stack([rows, rows + 1])] - 5 * DAY_NS // 2) // (7 * DAY_NS)
    weekends = (saturday_noons[0] != saturday_noons[1]) & (steps[rows] > DAY_NS) & (steps[rows] < 4.5 * DAY_NS)
    return {
        "count": len(rows),
        "weekends": int(weekends.sum()),
        "longest": [
            {
                "symbol": bars["symbol"].iloc[row],
                "after": _iso(times[row]),
                "until": _iso(times[row + 1]),
                "missing_bars": round(int(steps[row]) / length_ns) - 1,
            }
            for row in rows[np.argsort(-steps[rows], kind="stable")[:LONGEST_GAPS]]
        ],
    }


def _oddities(bars: pd.DataFrame) -> list[str]:
    """Things that are valid, and that change what a backtest means."""
    high, low, close, volume = (bars[name].to_numpy() for name in ("high", "low", "close", "volume"))
    codes = symbol_codes(bars)
    follows = np.append(False, codes[1:] == codes[:-1])
    previous = np.roll(close, 1)
    with np.errstate(all="ignore"):
        move = np.where(follows & (previous != 0), np.abs(close / previous - 1), 0.0)
    wild = max(WILD_MOVE, WILD_MULTIPLE * float(np.median(move)))
    unchanged = follows & (close == previous)
    rows = np.arange(len(bars))
    run = rows - np.maximum.accumulate(np.where(unchanged, 0, rows))
    marks = {
        "a price is 0 or negative, which needs sizing in units,": low <= 0,
        "high equals low": high == low,
        "volume is 0": volume == 0,
        f"the close moves by more than {wild:.0%}": move > wild,
        f"the close has not changed for {STALE_BARS} bars or more": run >= STALE_BARS,
        **{f"{name} is missing": bars[name].isna().to_numpy() for name in bars.columns[len(STANDARD) :]},
    }
    return [f"{what} in {_where(bars, marked)}." for what, marked in marks.items() if marked.any()]


def _where(bars: pd.DataFrame, marked: np.ndarray) -> str:
    if marked.all():
        return "every bar"
    first = bars.iloc[marked.argmax()]
    zone = zones_of(bars)[symbol_codes(bars)[marked.argmax()]]
    symbol = f" in {first['symbol']}" if len(bars["symbol"].cat.categories) > 1 else ""
    return f"{marked.sum():,} of {len(bars):,} bars, first on {format_time(first['timestamp'], zone)}{symbol}"
