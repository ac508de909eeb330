"""Marks the bars that end a listing, and tells a close of 0 that is a total loss from one that is a missing price."""

import numpy as np
import pandas as pd

from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import any_in_symbol, delisted_rows, nanoseconds, price_arrays, symbol_codes
from tradesim.market.settings import DELISTED

_EARLIEST_NS = np.iinfo(np.int64).min


def mark_delistings(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with a `delisted` column that is true in the last bar of each symbol that was delisted.

    A symbol is delisted if the file flags it, or if its close falls to 0 for good. If none is, the column is left out.
    The bars need not be sorted.
    """
    has_zeros = not bars["close"].to_numpy().all()
    if not has_zeros and DELISTED not in bars:
        return bars
    is_delisted = delisted_rows(bars)
    if is_delisted.any():
        # Some files flag every row of a symbol that is delisted in the end.
        is_last = nanoseconds(bars) == _latest_time(bars, np.ones(len(bars), bool))
        is_delisted = is_delisted & is_last
    if has_zeros:
        is_delisted = is_delisted | _total_losses(bars, is_delisted, report)
        bars = bars.assign(low=bars["low"].mask(is_delisted & (bars["close"] == 0), 0))
    if not is_delisted.any():
        return bars.drop(columns=DELISTED, errors="ignore")
    return bars.assign(**{DELISTED: is_delisted})


def final_zeros(bars: pd.DataFrame) -> np.ndarray:
    """Return a mask of the closes of 0 that come after their symbol's last positive close.

    For a symbol that trades below zero, 0 is an ordinary price, and is not marked.
    """
    _, _, low, close = price_arrays(bars)
    if close.all() or not close.any():
        return np.zeros(len(bars), bool)
    trades_below_zero = any_in_symbol(bars, (low < 0) | (close < 0))
    return (close == 0) & ~trades_below_zero & (nanoseconds(bars) > _latest_time(bars, close > 0))


def _latest_time(bars: pd.DataFrame, marked: np.ndarray) -> np.ndarray:
    """Return, for each row, the time of its symbol's latest marked row, or the earliest possible time if none is."""
    times = pd.Series(np.where(marked, nanoseconds(bars), _EARLIEST_NS))
    return times.groupby(symbol_codes(bars)).transform("max").to_numpy()


def _total_losses(bars: pd.DataFrame, already_delisted: np.ndarray, report: ReadReport) -> np.ndarray:
    """Return a mask of the bars in which a symbol becomes worthless: the first close of 0 after its last price.

    A 0 that is plainly a vendor's placeholder is not marked, and one that could be either raises an InputError.
    """
    open_, _, low, close = price_arrays(bars)
    times = nanoseconds(bars)
    codes = symbol_codes(bars)
    has_price = close > 0
    # For a symbol that trades below zero, 0 is a price like any other.
    is_exempt = any_in_symbol(bars, already_delisted | (low < 0) | (close < 0))
    is_zero = (close == 0) & any_in_symbol(bars, has_price) & ~is_exempt
    is_trailing = is_zero & (times > _latest_time(bars, has_price))
    first_trailing_time = pd.Series(np.where(is_trailing, times, times.max())).groupby(codes).transform("min")
    is_first_trailing = is_trailing & (times == first_trailing_time.to_numpy())
    if "zeros" in report.trusted:
        return is_first_trailing

    has_volume = bars["volume"].to_numpy() > 0
    fell_to_zero = is_first_trailing & (open_ > 0) & (low == 0)
    others_still_trade = times <= times[has_price].max(initial=_EARLIEST_NS)
    zeros_reach_the_end = any_in_symbol(bars, is_trailing & (times == times.max()))
    has_several_trailing = any_in_symbol(bars, is_trailing & ~is_first_trailing)
    has_earlier_zeros = any_in_symbol(bars, is_zero & ~is_trailing)
    symbols_ending_at_zero = np.unique(codes[is_first_trailing & ~others_still_trade])
    several_stop_together = ~others_still_trade & (len(symbols_ending_at_zero) > 1)
    lacks_usual_volume = ~has_volume & any_in_symbol(bars, has_volume)

    # A file that writes 0 for holidays may end on one, or on a day whose prices are not yet known.
    is_holiday = has_earlier_zeros & zeros_reach_the_end & ~(has_several_trailing & others_still_trade)
    is_placeholder = is_holiday | (several_stop_together & ~has_volume)
    may_be_unfinished = ~others_still_trade & (lacks_usual_volume | (low > 0) | several_stop_together)
    is_candidate = is_first_trailing & ~fell_to_zero & ~is_placeholder
    report.refuse_rows(
        "close is 0 at the end of a symbol in {rows}, which could be a total loss or a missing price. "
        "If it is a loss, give --trust zeros. If not, remove those rows.",
        bars,
        is_candidate & (has_several_trailing | has_earlier_zeros | may_be_unfinished),
    )
    report.note_rows("a symbol's last close is 0 in {rows}, and is read as a total loss.", bars, is_candidate)
    return is_candidate | fell_to_zero
