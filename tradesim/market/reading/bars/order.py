"""Sorts bars by symbol and then time, and leaves one bar for each symbol and time."""

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.report import ReadReport, format_time
from tradesim.market.reading.schema import nanoseconds, symbol_codes, symbol_starts
from tradesim.market.settings import ROLES, find_zone

MANY_CONFLICTS = 0.1  # if over this fraction of the rows conflict, a column that tells them apart was probably missed


def sort_bars(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars sorted by symbol and time, without duplicates, and record in the report how they were ordered.

    Raise an InputError if two different bars have the same symbol and time.
    """
    order_name, rows = _find_order(bars)
    report.layout["order"] = order_name
    if rows is not None:
        bars = _drop_duplicates(bars.take(rows), report)
    if order_name == "unsorted":
        _note_rows_out_of_order(bars, report)

    if len(symbol_starts(bars)) < len(bars["symbol"].cat.categories):
        bars = bars.assign(symbol=bars["symbol"].cat.remove_unused_categories())
    return bars


def _find_order(bars: pd.DataFrame) -> tuple[str, np.ndarray | None]:
    """Return a label for the rows' order, such as "newest first", and the indices that sort them by symbol and time.

    The indices are None if the rows are already sorted.
    """
    times = nanoseconds(bars)
    codes = symbol_codes(bars)
    if _is_sorted(times, codes):
        has_one_symbol = len(bars["symbol"].cat.categories) == 1
        return "oldest first" if has_one_symbol else "by symbol, oldest first", None
    rows = np.argsort(codes, kind="stable")  # enough for interleaved symbols, and faster than a full sort
    if _is_sorted(times[rows], codes[rows]):
        return "oldest first", rows
    is_newest_first = (times[1:] <= times[:-1]).all()
    return "newest first" if is_newest_first else "unsorted", np.lexsort((times, codes))


def _is_sorted(times: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether rows are in order of their symbol codes, with strictly rising times within each symbol."""
    if not (codes[1:] >= codes[:-1]).all():
        return False
    return bool(((times[1:] > times[:-1]) | (codes[1:] != codes[:-1])).all())


def _note_rows_out_of_order(bars: pd.DataFrame, report: ReadReport) -> None:
    """Add a warning to `report` about rows that are out of time order within their symbol, a sign of wrong dates.

    Each symbol of each file may be listed either oldest first or newest first.
    """
    as_written = bars[["timestamp", "symbol"]].take(np.lexsort((bars.index, symbol_codes(bars))))
    codes = symbol_codes(as_written)
    tables = report.table_numbers(as_written.index.to_numpy())
    continues_series = np.append(False, (codes[1:] == codes[:-1]) & (tables[1:] == tables[:-1]))
    is_out_of_order = _against_series_order(nanoseconds(as_written), continues_series)
    if not is_out_of_order.any():
        return
    message = "the time is out of order in {rows}; the bars are sorted."
    zone = find_zone(report.layout["timezone"]) or "UTC"
    local_times = as_written["timestamp"].dt.tz_convert(zone).dt.tz_localize(None).to_numpy()
    if not _against_series_order(_swap_day_and_month(local_times), continues_series).any():
        message += (
            " Swapping day and month where the day is 12 or less would restore the order, so those dates are probably"
            " wrong. A spreadsheet mangles them so: export the file again, or check --day-first."
        )
    report.note_rows(message, as_written, is_out_of_order)


def _against_series_order(times: np.ndarray, continues_series: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that go back in time in a mostly ascending series, or forward in a descending one.

    A series is a run of rows, such as one symbol's in one file. `continues_series` is False in the first row of each.
    """
    directions = (times[1:] > times[:-1]).astype(np.int8) - (times[1:] < times[:-1])
    directions = np.append(0, directions) * continues_series
    series = np.cumsum(~continues_series) - 1
    usual_directions = np.where(np.bincount(series, directions) < 0, -1, 1)
    return directions == -usual_directions[series]


def _swap_day_and_month(times: np.ndarray) -> np.ndarray:
    """Return datetime64 times with their day and month exchanged, wherever the day is 12 or less."""
    years, months, days = (times.astype(f"M8[{unit}]") for unit in "YMD")
    month_index = (months - years).astype(int)  # from 0
    day_index = (days - months).astype(int)  # from 0
    swapped_days = (years.astype("M8[M]") + day_index % 12).astype("M8[D]") + month_index
    time_of_day = times - days
    return np.where(day_index < 12, swapped_days + time_of_day, times)


def _drop_duplicates(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars with only the first row for each symbol and time. Raise if the copies' prices differ."""
    times = nanoseconds(bars)
    codes = symbol_codes(bars)
    is_duplicate = np.append(False, (times[1:] == times[:-1]) & (codes[1:] == codes[:-1]))
    rows = np.flatnonzero(is_duplicate)
    if not rows.size:
        return bars
    for name in bars.columns.drop(["timestamp", "symbol"]):
        values = bars[name].array.codes if bars[name].dtype == "category" else bars[name].to_numpy()
        earlier = values[rows - 1]
        later = values[rows]
        differs = (earlier != later) & ~(np.isnan(earlier) & np.isnan(later))
        if not differs.any():
            continue
        if name in ROLES or name.startswith("feature_"):
            raise report.error(_describe_conflict(bars, rows[differs], name, report))
        # A row counter or a percentage change may differ between two downloads of the same bar.
        report.note(f"rows that repeat a bar disagree on {name!r}; the first of each is kept.")
    report.note_rows("dropped {rows}, as duplicates of earlier rows.", bars, is_duplicate)
    return bars[~is_duplicate]


def _describe_conflict(bars: pd.DataFrame, rows: np.ndarray, name: str, report: ReadReport) -> str:
    """Return the error message for these rows, which repeat the previous row's time and differ in the named column."""
    pair = bars.iloc[rows[0] - 1 : rows[0] + 1]
    first_place, second_place = map(report.where, pair.index)
    symbol = f" for {pair['symbol'].iloc[0]}" if len(bars["symbol"].cat.categories) > 1 else ""
    time = format_time(pair["timestamp"].iloc[0], report.zone)
    message = (
        f"{first_place} and {second_place} have a duplicate time{symbol}, {time}, but {name} differs: "
        f"{pair[name].iloc[0]} and {pair[name].iloc[1]}. "
    )
    left_out = report.layout.get("left_out")
    if left_out:
        message += f"If {format_list(left_out, 6)} can tell two instruments apart, make that part of the symbol. "
    if len(rows) / len(bars) > MANY_CONFLICTS and len(rows) > 2:
        return message + (
            f"{len(rows):,} rows conflict so. If a column holds the symbol or the time of day, "
            "name it with --columns symbol=NAME or --columns time=NAME."
        )
    more = f", and of each of the {len(rows) - 1:,} other such pairs" if len(rows) > 1 else ""
    return message + f"Remove one of them{more}. If the clocks went back at that hour, give the zone with --timezone."
