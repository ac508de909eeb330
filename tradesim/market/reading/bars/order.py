"""Sort by symbol then time, and leave one bar for each time."""

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.report import ReadReport, format_time
from tradesim.market.reading.schema import nanoseconds, symbol_codes, symbol_starts
from tradesim.market.settings import ROLES, find_zone


def sort_bars(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    times, codes = nanoseconds(bars), symbol_codes(bars)
    report.layout["order"] = "by symbol, oldest first"
    if not _in_order(times, codes):
        order = np.argsort(codes, kind="stable")
        report.layout["order"] = "oldest first"
        if not _in_order(times[order], codes[order]):
            order = np.lexsort((times, codes))
            report.layout["order"] = "newest first" if (times[1:] <= times[:-1]).all() else "unsorted"
        bars = _drop_repeats(bars.take(order), report)
        if report.layout["order"] == "unsorted":
            _note_disorder(bars, report)
    elif len(bars["symbol"].cat.categories) == 1:
        report.layout["order"] = "oldest first"

    used = symbol_codes(bars)[symbol_starts(bars)]
    if len(used) < len(bars["symbol"].cat.categories):
        bars = bars.assign(symbol=bars["symbol"].cat.remove_unused_categories())
    return bars


def _in_order(times: np.ndarray, codes: np.ndarray) -> bool:
    return bool((codes[1:] >= codes[:-1]).all() and ((times[1:] > times[:-1]) | (codes[1:] != codes[:-1])).all())


def _note_disorder(bars: pd.DataFrame, report: ReadReport) -> None:
    """Each symbol of each file may run either way in time. Rows that go against that may have a wrong date."""
    as_written = bars[["timestamp", "symbol"]].take(np.lexsort((bars.index, symbol_codes(bars))))
    codes, tables = symbol_codes(as_written), report.tables_of(as_written.index.to_numpy())
    follows = np.append(False, (codes[1:] == codes[:-1]) & (tables[1:] == tables[:-1]))
    strays = _against_the_order(nanoseconds(as_written), follows)
    if not strays.any():
        return
    message = "the time is out of order in {rows}; the bars are sorted."
    local = as_written["timestamp"].dt.tz_convert(find_zone(report.layout["timezone"]) or "UTC").dt.tz_localize(None)
    if not _against_the_order(_swap_day_and_month(local.to_numpy()), follows).any():
        message += (
            " Swapping day and month where the day is 12 or less would restore the order, so those dates are probably"
            " wrong. A spreadsheet mangles them so: export the file again, or check --day-first."
        )
    report.count(message, as_written, strays)


def _against_the_order(times: np.ndarray, follows: np.ndarray) -> np.ndarray:
    """Rows that step the other way than most of their series. `follows` is False where a series begins."""
    steps = np.append(0, (times[1:] > times[:-1]).astype(np.int8) - (times[1:] < times[:-1])) * follows
    series = np.cumsum(~follows) - 1
    direction = np.where(np.bincount(series, steps) < 0, -1, 1)
    return steps == -direction[series]


def _swap_day_and_month(times: np.ndarray) -> np.ndarray:
    years, months, days = (times.astype(f"M8[{unit}]") for unit in "YMD")
    month, day = (months - years).astype(int), (days - months).astype(int)  # from 0
    swapped = (years.astype("M8[M]") + day % 12).astype("M8[D]") + month
    return np.where(day < 12, swapped + (times - days), times)


def _drop_repeats(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    times, codes = nanoseconds(bars), symbol_codes(bars)
    repeat = np.append(False, (times[1:] == times[:-1]) & (codes[1:] == codes[:-1]))
    rows = np.flatnonzero(repeat)
    if not rows.size:
        return bars
    for name in bars.columns.drop(["timestamp", "symbol"]):
        values = bars[name].array.codes if bars[name].dtype == "category" else bars[name].to_numpy()
        earlier, later = values[rows - 1], values[rows]
        differs = (earlier != later) & ~(np.isnan(earlier) & np.isnan(later))
        if not differs.any():
            continue
        if name in ROLES or name.startswith("feature_"):
            raise report.error(_conflict(bars, rows[differs], name, report))
        # A row counter or a percentage change differs between two downloads of the same bar.
        report.note(f"rows that repeat a bar disagree on {name!r}; the first of each is kept.")
    report.count("dropped {rows}, as duplicates of earlier rows.", bars, repeat)
    return bars[~repeat]


def _conflict(bars: pd.DataFrame, rows: np.ndarray, name: str, report: ReadReport) -> str:
    pair = bars.iloc[rows[0] - 1 : rows[0] + 1]
    one, other = (report.where(row) for row in pair.index)
    symbol = f" for {pair['symbol'].iloc[0]}" if len(bars["symbol"].cat.categories) > 1 else ""
    time = format_time(pair["timestamp"].iloc[0], report.zone)
    message = (
        f"{one} and {other} have a duplicate time{symbol}, {time}, but {name} differs: "
        f"{pair[name].iloc[0]} and {pair[name].iloc[1]}. "
    )
    if left_out := report.layout.get("left_out"):
        message += f"If {format_list(left_out, 6)} can tell two instruments apart, make that part of the symbol. "
    if len(rows) > len(bars) / 10 and len(rows) > 2:
        return message + (
            f"{len(rows):,} rows conflict so. If a column holds the symbol or the time of day, "
            "name it with --columns symbol=NAME or --columns time=NAME."
        )
    more = f", and of each of the {len(rows) - 1:,} other such pairs" if len(rows) > 1 else ""
    return message + f"Remove one of them{more}. If the clocks went back at that hour, give the zone with --timezone."
