"""Refuse bars that are wrong, and repair those whose meaning is plain. Every repair is counted."""

from itertools import permutations

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.order import sort_bars
from tradesim.market.reading.bars.units import in_one_unit
from tradesim.market.reading.columns.column import share_outside
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import delisted_rows, in_symbol_with, price_arrays, symbol_codes, symbol_starts
from tradesim.market.settings import OPEN_UNKNOWN, OPTIONAL, PRICES

ROUNDING = 1e-6  # of the price: wider than float32's error, narrower than a tick
BLOCK_ROWS = 32_768  # a block of every column stays in the cache while it is checked
# Settlement prices do fall outside a thin day's range, but not in a quarter of the bars.
SWAPPED_SHARE, SWAPPED_ROWS = 0.25, 8
MAX_QUOTED_SHARE = 0.8  # of the bars, whose open or close may be a quote outside the range
MAX_QUOTE_DISTANCE = 0.05  # of the price, as a median
ADJUSTED_SHARE, IN_STEP = 0.05, 0.1  # of a symbol's bars; the usual change of the log of close over open
FAR_SHARE, FAR_RANGES = 0.25, 5  # of the price, and of the range: no settlement is so far from the trading
MIN_SAMPLE_BARS, SAMPLE_BARS = 29, 500  # of each symbol, that show whether its open and close are swapped
SWAPPED = "Are the columns swapped? Name them with --columns."


def checked(bars: pd.DataFrame, report: ReadReport, sort: bool = False) -> pd.DataFrame:
    """Return sound bars. With `sort` they are put in order too, which lets prices in another unit be found."""
    if not (sound := _all_sound(bars)):
        for name, prices in zip(PRICES, price_arrays(bars), strict=True):
            _refuse(np.isnan(prices), f"{name} is missing (NaN)", bars, report)
            _refuse(np.isinf(prices), f"{name} is infinite", bars, report)
        bars = _replace_zeros(_drop_holidays(bars, report), report)
    if sort:
        bars = in_one_unit(sort_bars(bars, report), report, sound)
    if not sound:
        bars = _widen_ranges(_closes_alone_if_adjusted(bars, report), report)
    return _check_others(bars, report)


def _all_sound(bars: pd.DataFrame) -> bool:
    """Whether every price is finite, above zero and in order. A NaN fails each comparison."""
    columns = price_arrays(bars)
    for start in range(0, len(bars), BLOCK_ROWS):
        open_, high, low, close = (column[start : start + BLOCK_ROWS] for column in columns)
        ordered = (low <= open_) & (open_ <= high) & (low <= close) & (close <= high)
        if not (ordered.all() and low.min() > 0 and high.max() < np.inf):
            return False
    return True


def _check_others(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Volume, the user's features and the optional columns."""
    for name in bars.columns:
        if name.startswith("feature_") or name in OPTIONAL:
            _refuse(np.isinf(bars[name].to_numpy()), f"{name} is infinite", bars, report)
    if "spread_bps" in bars:
        _refuse(bars["spread_bps"].to_numpy() < 0, "spread_bps is negative", bars, report)
    volume = bars["volume"].to_numpy()
    if volume.min() >= 0 and volume.max() < np.inf:
        return bars
    missing = np.isnan(volume) | (volume == -1)  # brokers write -1 for quotes, which have no volume
    _refuse(np.isinf(volume), "volume is infinite", bars, report)
    _refuse((volume < 0) & ~missing, "volume is negative", bars, report)
    report.count("volume is missing in {rows}; it is taken as 0.", bars, missing)
    return bars.assign(volume=np.where(missing, 0.0, volume))


def _refuse(marked: np.ndarray, fault: str, bars: pd.DataFrame, report: ReadReport) -> None:
    report.refuse(
        f"{fault} in {{rows}}. Correct or remove {'it' if np.count_nonzero(marked) == 1 else 'them'}.", bars, marked
    )


def _drop_holidays(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Some vendors fill a day without trading with 0 or a negative mark, such as −0.001, in place of its prices."""
    open_, high, low, close = price_arrays(bars)
    traded = bars["volume"].to_numpy() > 0
    marked = (open_ == high) & (high == low) & (low <= 0) & ((close == 0) | (close == low))
    # Where prices do go below zero, such a row is a bar like any other, unless its close contradicts its range.
    signed = in_symbol_with(bars, ((low < 0) | (close < 0)) & (traded | ~marked))
    empty = marked & np.where(low == 0, ~signed, ~traded & ((close == 0) | (in_symbol_with(bars, traded) & ~signed)))
    empty &= ~delisted_rows(bars)
    if empty.all():
        raise report.error("every price is 0. If other columns hold the prices, name them with --columns.")
    report.count("dropped {rows}, where every price is 0 or a placeholder.", bars, empty)
    return bars[~empty] if empty.any() else bars


def with_open_before_close(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Swapped opens and closes pass every range check, but each of the sorted bars ends where the one before began."""
    starts = symbol_starts(bars)
    counts = np.minimum(np.diff(starts, append=len(bars)) - 1, SAMPLE_BARS)
    symbols = np.repeat(np.arange(len(starts)), counts)
    rows = np.arange(counts.sum()) + np.repeat(starts + 1 - (counts.cumsum() - counts), counts)
    open_, _, _, close = price_arrays(bars)
    forward = np.abs(open_[rows] - close[rows - 1])
    backward = np.abs(close[rows] - open_[rows - 1])
    votes = np.bincount(symbols, 4 * backward < forward, len(starts))
    is_swapped = (counts >= MIN_SAMPLE_BARS) & (votes > 0.6 * counts)
    if not is_swapped.any():
        return bars
    swapped = np.repeat(is_swapped, np.diff(starts, append=len(bars)))
    report.count(
        "each bar closes where the one before it opened, which shows a wrong open and close. They are swapped back "
        "in {rows}. To read them as they are, name them with --columns.",
        bars,
        swapped,
    )
    return bars.assign(open=np.where(swapped, close, open_), close=np.where(swapped, open_, close))


def _closes_alone_if_adjusted(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """A close that alone is adjusted lies under its bar's low, and still moves in step with it."""
    open_, high, low, close = price_arrays(bars)
    codes, slack = symbol_codes(bars), ROUNDING * np.abs(high)
    astray = (open_ > high + slack) | (open_ < low - slack) | (low <= 0) | (close <= 0)
    rows, below, above, others = (
        np.bincount(codes, marked) for marked in (None, close < low - slack, close > high + slack, astray)
    )
    many = (below >= np.maximum(SWAPPED_ROWS, ADJUSTED_SHARE * rows)) | (below > np.maximum(rows / 2, 2))
    suspects = (many & (10 * (above + others) <= below))[codes]
    if not suspects.any():
        return bars
    ratios = pd.Series(np.log(np.divide(close, open_, out=np.full(len(bars), np.nan), where=suspects & ~astray)))
    adjusted = (ratios.groupby(codes).diff().abs().groupby(codes).transform("median") < IN_STEP).to_numpy()
    report.count(
        "the close is adjusted for splits or dividends, but open, high and low are not, so only the closes are read in "
        "{rows}. Orders there fill at the next close. To use whole bars, give the raw close as well as Adj Close.",
        bars,
        adjusted,
    )
    return bars.assign(**{name: np.where(adjusted, close, bars[name]) for name in PRICES}) if adjusted.any() else bars


def _replace_zeros(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Vendors write 0 for a price they lack. It is a true price only for symbols that also go below it."""
    open_, high, low, close = price_arrays(bars)
    if all(prices.all() for prices in (open_, high, low, close)):
        return bars
    signed = in_symbol_with(bars, (low < 0) | (close < 0))
    no_range = (high == 0) & (low == 0) & (close != 0)
    no_high = no_range | ((high == 0) & (close > 0))
    no_low = no_range | ((low == 0) & np.where(signed, close < 0, close > 0))
    no_open = (open_ == 0) & (~signed | no_range | (low > 0) | (high < 0))
    no_open &= ~(delisted_rows(bars) & (close == 0))
    _refuse((close == 0) & (low > 0) & ~signed, "close is 0, below the bar's low,", bars, report)

    # The close is the first price known to trade after a decision; the previous close was gone by then.
    open_ = np.where(no_open, close, open_)
    high = np.where(no_high, np.maximum(open_, close), high)
    low = np.where(no_low, np.minimum(open_, close), low)
    report.count("open is 0, a placeholder, in {rows}; orders there fill at that bar's close.", bars, no_open)
    report.count("high or low is 0, a placeholder, in {rows}; open and close bound those bars.", bars, no_high | no_low)
    bars = bars.assign(open=open_, high=high, low=low)
    return bars.assign(**{OPEN_UNKNOWN: no_open}) if (no_open & (high > low)).any() else bars


def _are_quotes(bars: pd.DataFrame, excess: np.ndarray) -> bool:
    """Return whether the opens and closes that lie outside their ranges, by these fractions, can be taken as written.

    Thinly traded shares open and close at a quote, which may be a spread away from all of the day's trades.
    Swapped columns give themselves away, since another order of them fits far better.
    """
    share = len(excess) / len(bars)
    if share > MAX_QUOTED_SHARE or np.median(excess) > MAX_QUOTE_DISTANCE:
        return False
    sample = [prices[:: len(bars) // BLOCK_ROWS + 1] for prices in price_arrays(bars)]
    return min(share_outside(*order) for order in permutations(sample)) > share / 4


def _widen_ranges(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    open_, high, low, close = price_arrays(bars)
    odd = (open_ > high) | (open_ < low) | (close > high) | (close < low)
    if not odd.any():
        return bars
    rows = bars.loc[odd, ["timestamp", *PRICES]]
    prices = rows[list(PRICES)].to_numpy()
    top, bottom = prices.max(axis=1), prices.min(axis=1)
    slack = ROUNDING * np.abs(prices).max(axis=1)

    inverted = low[odd] - high[odd] > slack
    cure = SWAPPED if (count := inverted.sum()) > 1 else f"Correct or remove that row. {SWAPPED}"
    report.refuse(f"high is below low in {count:,} of {len(bars):,} rows, first at {{first}}. {cure}", rows, inverted)
    excess = np.maximum(top - high[odd], low[odd] - bottom)
    # In a row that lacks a field, the later ones move up, and the volume lands among the prices.
    shifted = np.isnan(bars["volume"].to_numpy()[odd]) & (excess > np.abs(high[odd]) / 2)
    _refuse(shifted, "a field seems to be missing, as a price is far out and there is no volume,", rows, report)
    outside = excess > slack
    many = (count := outside.sum()) >= SWAPPED_ROWS and count > SWAPPED_SHARE * len(bars)
    if many and not _are_quotes(bars, (excess / np.abs(prices).max(axis=1))[outside]):
        raise report.error(
            f"open or close is outside the range from low to high in {count:,} of {len(bars):,} rows, "
            f"first at {report.first(rows, outside)}. {SWAPPED} "
            "If only the close is adjusted, leave the others out: - stands for a column to skip."
        )
    far = excess > FAR_SHARE * np.maximum(np.abs(high[odd]), np.abs(low[odd]))
    if far.any():
        # The usual range speaks for a bar of one trade, whose own is 0.
        far &= excess > FAR_RANGES * np.maximum(high[odd] - low[odd], np.median(high - low))
        _refuse(far, "open or close is far outside the range from low to high", rows, report)
    report.count("open or close is outside high–low in {rows}; the range is widened to hold them.", rows, outside)
    report.count("high–low is off by rounding in {rows}; the range is widened.", rows, ~outside)
    high, low = high.copy(), low.copy()
    high[odd], low[odd] = top, bottom
    return bars.assign(high=high, low=low)
