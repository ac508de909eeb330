"""Refuses bars whose values are wrong, and repairs those whose meaning is plain. Every repair is reported."""

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.order import sort_bars
from tradesim.market.reading.bars.ranges import BLOCK_ROWS, keep_only_adjusted_closes, refuse_values, widen_ranges
from tradesim.market.reading.bars.units import convert_to_one_unit
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import any_in_symbol, delisted_rows, price_arrays
from tradesim.market.settings import OPEN_UNKNOWN, OPTIONAL, PRICES


def check_bars(bars: pd.DataFrame, report: ReadReport, sort: bool = False) -> pd.DataFrame:
    """Return the bars with vendors' placeholder prices, such as 0, repaired, and each high-low range made consistent.

    Raise an InputError for values that cannot be repaired, such as a NaN price. With `sort` the bars are also sorted by
    symbol and time, which lets prices in another unit, such as pence among pounds, be found and converted.
    """
    all_valid = _all_prices_valid(bars)
    if not all_valid:
        for name, prices in zip(PRICES, price_arrays(bars), strict=True):
            refuse_values(f"{name} is missing (NaN)", bars, np.isnan(prices), report)
            refuse_values(f"{name} is infinite", bars, np.isinf(prices), report)
        bars = _replace_zero_prices(_drop_placeholder_rows(bars, report), report)
    if sort:
        bars = convert_to_one_unit(sort_bars(bars, report), report, all_valid)
    if not all_valid:
        bars = widen_ranges(keep_only_adjusted_closes(bars, report), report)
    _check_optional_columns(bars, report)
    return _check_volume(bars, report)


def _all_prices_valid(bars: pd.DataFrame) -> bool:
    """Return whether every price is finite, above zero, and between its bar's low and high. This test is quick."""
    columns = price_arrays(bars)
    for start in range(0, len(bars), BLOCK_ROWS):
        open_, high, low, close = (column[start : start + BLOCK_ROWS] for column in columns)
        in_range = (low <= open_) & (open_ <= high) & (low <= close) & (close <= high)  # false for a NaN
        if not (in_range.all() and low.min() > 0 and high.max() < np.inf):
            return False
    return True


def _check_optional_columns(bars: pd.DataFrame, report: ReadReport) -> None:
    """Raise an InputError if a feature or an optional column is infinite, or if a spread is negative."""
    for name in bars.columns:
        if name.startswith("feature_") or name in OPTIONAL:
            refuse_values(f"{name} is infinite", bars, np.isinf(bars[name].to_numpy()), report)
    if "spread_bps" in bars:
        refuse_values("spread_bps is negative", bars, bars["spread_bps"].to_numpy() < 0, report)


def _check_volume(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with 0 for each missing volume. Raise an InputError if a volume is infinite or negative."""
    volume = bars["volume"].to_numpy()
    if volume.min() >= 0 and volume.max() < np.inf:
        return bars
    is_missing = np.isnan(volume) | (volume == -1)  # brokers write -1 for quotes, which have no volume
    refuse_values("volume is infinite", bars, np.isinf(volume), report)
    refuse_values("volume is negative", bars, (volume < 0) & ~is_missing, report)
    report.note_rows("volume is missing in {rows}; it is taken as 0.", bars, is_missing)
    return bars.assign(volume=np.where(is_missing, 0.0, volume))


def _drop_placeholder_rows(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars without the rows that vendors fill with 0, or a mark such as −0.001, on a day without trading."""
    open_, high, low, close = price_arrays(bars)
    has_volume = bars["volume"].to_numpy() > 0
    looks_filled = (open_ == high) & (high == low) & (low <= 0) & ((close == 0) | (close == low))
    # Where prices do go below zero, such a row is a bar like any other, unless its close contradicts its range.
    is_real_negative = ((low < 0) | (close < 0)) & (has_volume | ~looks_filled)
    trades_below_zero = any_in_symbol(bars, is_real_negative)
    is_negative_mark = ~has_volume & ((close == 0) | (any_in_symbol(bars, has_volume) & ~trades_below_zero))
    is_placeholder = looks_filled & np.where(low == 0, ~trades_below_zero, is_negative_mark) & ~delisted_rows(bars)
    if is_placeholder.all():
        raise report.error("every price is 0. If other columns hold the prices, name them with --columns.")
    report.note_rows("dropped {rows}, where every price is 0 or a placeholder.", bars, is_placeholder)
    return bars[~is_placeholder] if is_placeholder.any() else bars


def _replace_zero_prices(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with each open, high or low of 0 filled in from the bar's other prices.

    Vendors write 0 for a price that they lack. It is a true price only for a symbol that also trades below zero.
    """
    open_, high, low, close = price_arrays(bars)
    if all(prices.all() for prices in (open_, high, low, close)):
        return bars
    trades_below_zero = any_in_symbol(bars, (low < 0) | (close < 0))
    lacks_range = (high == 0) & (low == 0) & (close != 0)
    lacks_high = lacks_range | ((high == 0) & (close > 0))
    lacks_low = lacks_range | ((low == 0) & np.where(trades_below_zero, close < 0, close > 0))
    zero_is_impossible = ~trades_below_zero | lacks_range | (low > 0) | (high < 0)
    is_total_loss = delisted_rows(bars) & (close == 0)
    lacks_open = (open_ == 0) & zero_is_impossible & ~is_total_loss
    refuse_values("close is 0, below the bar's low,", bars, (close == 0) & (low > 0) & ~trades_below_zero, report)

    # The close is the first price known to trade after a decision; the previous close was gone by then.
    open_ = np.where(lacks_open, close, open_)
    high = np.where(lacks_high, np.maximum(open_, close), high)
    low = np.where(lacks_low, np.minimum(open_, close), low)
    report.note_rows("open is 0, a placeholder, in {rows}; orders there fill at that bar's close.", bars, lacks_open)
    report.note_rows(
        "high or low is 0, a placeholder, in {rows}; open and close bound those bars.", bars, lacks_high | lacks_low
    )
    bars = bars.assign(open=open_, high=high, low=low)
    return bars.assign(**{OPEN_UNKNOWN: lacks_open}) if (lacks_open & (high > low)).any() else bars
