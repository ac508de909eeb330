"""Tell a close of 0 that is a total loss from one that stands for a missing price."""

import numpy as np
import pandas as pd

from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import in_symbol_with, nanoseconds, price_arrays, symbol_codes
from tradesim.market.settings import DELISTED

NEVER = np.iinfo(np.int64).min


def with_delistings(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars, in any order, with `delisted` true in each last bar that ends a listing, if there is one."""
    has_zeros = not bars["close"].to_numpy().all()
    if not has_zeros and DELISTED not in bars:
        return bars
    delisted = np.zeros(len(bars), bool)
    if DELISTED in bars:
        # Some files flag every row of a symbol that is delisted in the end.
        is_last = nanoseconds(bars) == _latest(bars, np.ones(len(bars), bool))
        delisted = (bars[DELISTED] == 1).to_numpy() & is_last
    if has_zeros:
        delisted = delisted | _total_losses(bars, delisted, report)
        bars = bars.assign(low=bars["low"].mask(delisted & (bars["close"] == 0), 0))
    return bars.assign(**{DELISTED: delisted}) if delisted.any() else bars.drop(columns=DELISTED, errors="ignore")


def final_zeros(bars: pd.DataFrame) -> np.ndarray:
    """Mark the closes of 0 that follow a symbol's last price. For a symbol that goes below zero, 0 is a price."""
    _, _, low, close = price_arrays(bars)
    if close.all() or not close.any():
        return np.zeros(len(bars), bool)
    is_signed = in_symbol_with(bars, (low < 0) | (close < 0))
    return (close == 0) & ~is_signed & (nanoseconds(bars) > _latest(bars, close > 0))


def _latest(bars: pd.DataFrame, marked: np.ndarray) -> np.ndarray:
    """Return, for each row, the time of its symbol's latest marked row."""
    times = pd.Series(np.where(marked, nanoseconds(bars), NEVER))
    return times.groupby(symbol_codes(bars)).transform("max").to_numpy()


def _total_losses(bars: pd.DataFrame, known: np.ndarray, report: ReadReport) -> np.ndarray:
    """Mark the first close of 0 after a symbol's last price, unless it is a placeholder. Refuse doubtful ones."""
    open_, _, low, close = price_arrays(bars)
    times = nanoseconds(bars)
    traded = bars["volume"].to_numpy() > 0
    has_price = close > 0
    # For a symbol that goes below zero, 0 is a price like any other.
    zero = (close == 0) & in_symbol_with(bars, has_price) & ~in_symbol_with(bars, known | (low < 0) | (close < 0))
    trailing = zero & (times > _latest(bars, has_price))
    first_time = pd.Series(np.where(trailing, times, times.max())).groupby(symbol_codes(bars)).transform("min")
    first = trailing & (times == first_time.to_numpy())
    if "zeros" in report.trusted:
        return first

    fell_to_zero = first & (open_ > 0) & (low == 0)
    others_go_on = times <= times[has_price].max(initial=NEVER)
    reaches_the_end = in_symbol_with(bars, trailing & (times == times.max()))
    is_repeated = in_symbol_with(bars, trailing & ~first)
    zeros_elsewhere = in_symbol_with(bars, zero & ~trailing)
    all_stop_together = ~others_go_on & (len(np.unique(symbol_codes(bars)[first & ~others_go_on])) > 1)
    untraded = ~traded & in_symbol_with(bars, traded)

    # A file that writes 0 for holidays may end on one, or on a day whose prices are not yet known.
    holiday = zeros_elsewhere & reaches_the_end & ~(is_repeated & others_go_on)
    placeholder = holiday | (all_stop_together & ~traded)
    unfinished = ~others_go_on & (untraded | (low > 0) | all_stop_together)
    candidate = first & ~fell_to_zero & ~placeholder
    report.refuse(
        "close is 0 at the end of a symbol in {rows}, which could be a total loss or a missing price. "
        "If it is a loss, give --trust zeros. If not, remove those rows.",
        bars,
        candidate & (is_repeated | zeros_elsewhere | unfinished),
    )
    report.count("a symbol's last close is 0 in {rows}, and is read as a total loss.", bars, candidate)
    return candidate | fell_to_zero
