"""Repairs or refuses bars whose four prices are inconsistent, as when a close is below the low."""

from itertools import permutations

import numpy as np
import pandas as pd

from tradesim.market.reading.columns.column import fraction_outside_range
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import price_arrays, symbol_codes, symbol_starts
from tradesim.market.settings import PRICES

ROUNDING = 1e-6  # as a fraction of the price: wider than float32's error, and narrower than a tick
BLOCK_ROWS = 32_768  # a block of this many rows of every column stays in the CPU's cache while it is checked

# An open or close outside its bar's range. Settlement prices and quotes can be, so a few are tolerated.
MIN_SUSPECT_ROWS = 8  # swapped columns are suspected from this many such bars,
MIN_SUSPECT_FRACTION = 0.25  # if they are also over this fraction of all the bars
MAX_QUOTE_FRACTION = 0.8  # of the bars may open or close at a quote outside their range
MAX_QUOTE_DISTANCE = 0.05  # the median distance of such quotes from the range, as a fraction of the price
SWAP_IMPROVEMENT = 4  # columns are swapped if another order of them leaves this many times fewer such bars
FAR_FRACTION = 0.25  # no settlement lies outside by over this fraction of the price,
FAR_RANGES = 5  # and also by over this many times the range

# A close that is adjusted while the other prices are not.
MIN_ADJUSTED_FRACTION = 0.05  # of a symbol's bars must close below their low
MIN_BELOW_RATIO = 10  # and that must be this many times as common as any other inconsistency
MAX_RATIO_STEP = 0.1  # the usual change, from bar to bar, in the log of such a close over the open

# An open and a close that are swapped.
MIN_SAMPLE_BARS = 29  # of each symbol are needed to show it
MAX_SAMPLE_BARS = 500
SWAPPED_GAP_RATIO = 4  # a bar looks swapped if swapping would make its opening gap this many times smaller
MIN_SWAPPED_FRACTION = 0.6  # of the sampled bars must look so

_SWAPPED_CURE = "Are the columns swapped? Name them with --columns."


def refuse_values(fault: str, bars: pd.DataFrame, marked: np.ndarray, report: ReadReport) -> None:
    """Raise an InputError if any row is marked, which states the `fault` and asks the user to correct those rows."""
    pronoun = "it" if np.count_nonzero(marked) == 1 else "them"
    report.refuse_rows(f"{fault} in {{rows}}. Correct or remove {pronoun}.", bars, marked)


def widen_ranges(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with each high and low widened to include the open and the close.

    Raise an InputError instead if a price is far outside its range, or if so many are that the columns seem swapped.
    """
    open_, high, low, close = price_arrays(bars)
    is_odd = (open_ > high) | (open_ < low) | (close > high) | (close < low)
    if not is_odd.any():
        return bars
    odd_bars = bars.loc[is_odd, ["timestamp", *PRICES]]
    odd_prices = odd_bars[list(PRICES)].to_numpy()
    odd_high = high[is_odd]
    odd_low = low[is_odd]
    level = np.abs(odd_prices).max(axis=1)
    tolerance = ROUNDING * level
    _refuse_inverted(odd_bars, odd_low - odd_high > tolerance, len(bars), report)

    highest = odd_prices.max(axis=1)
    lowest = odd_prices.min(axis=1)
    excess = np.maximum(highest - odd_high, odd_low - lowest)
    # In a row that lacks a field, the later ones move left, and the volume lands among the prices.
    is_shifted = np.isnan(bars["volume"].to_numpy()[is_odd]) & (excess > np.abs(odd_high) / 2)
    fault = "a field seems to be missing, as a price is far out and there is no volume,"
    refuse_values(fault, odd_bars, is_shifted, report)

    is_outside = excess > tolerance
    count = is_outside.sum()
    is_common = count >= MIN_SUSPECT_ROWS and count > MIN_SUSPECT_FRACTION * len(bars)
    if is_common and not _could_be_quotes(bars, (excess / level)[is_outside]):
        raise report.error(
            f"open or close is outside the range from low to high in {count:,} of {len(bars):,} rows, "
            f"first at {report.where_first(odd_bars, is_outside)}. {_SWAPPED_CURE} "
            "If only the close is adjusted, leave the others out: - stands for a column to skip."
        )
    is_far = excess > FAR_FRACTION * np.maximum(np.abs(odd_high), np.abs(odd_low))
    if is_far.any():
        # A bar with a single trade has no range, so the usual range stands in for it.
        is_far &= excess > FAR_RANGES * np.maximum(odd_high - odd_low, np.median(high - low))
        refuse_values("open or close is far outside the range from low to high", odd_bars, is_far, report)

    message = "open or close is outside high–low in {rows}; the range is widened to hold them."
    report.note_rows(message, odd_bars, is_outside)
    report.note_rows("high–low is off by rounding in {rows}; the range is widened.", odd_bars, ~is_outside)
    high = high.copy()
    low = low.copy()
    high[is_odd] = highest
    low[is_odd] = lowest
    return bars.assign(high=high, low=low)


def _refuse_inverted(bars: pd.DataFrame, is_inverted: np.ndarray, total_rows: int, report: ReadReport) -> None:
    """Raise an InputError if any bar is marked as having its high below its low, and suggest swapped columns."""
    count = is_inverted.sum()
    cure = _SWAPPED_CURE if count > 1 else f"Correct or remove that row. {_SWAPPED_CURE}"
    message = f"high is below low in {count:,} of {total_rows:,} rows, first at {{first}}. {cure}"
    report.refuse_rows(message, bars, is_inverted)


def _could_be_quotes(bars: pd.DataFrame, distances: np.ndarray) -> bool:
    """Return whether opens and closes outside their bars' low-high ranges are plausibly bid or ask quotes.

    Thinly traded shares can open or close at a quote outside the day's trades. `distances` holds how far outside each
    such price is, as a fraction. The answer is False if they are many or far, or if swapping columns fits much better.
    """
    fraction = len(distances) / len(bars)
    if fraction > MAX_QUOTE_FRACTION or np.median(distances) > MAX_QUOTE_DISTANCE:
        return False
    stride = len(bars) // BLOCK_ROWS + 1
    sample = [prices[::stride] for prices in price_arrays(bars)]
    best_fraction = min(fraction_outside_range(*order) for order in permutations(sample))
    return best_fraction > fraction / SWAP_IMPROVEMENT


def keep_only_adjusted_closes(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with open, high and low set to the close, in symbols where only the close is adjusted.

    Those symbols are recognised by closes that lie below the low, yet move in step with the open.
    """
    open_, high, low, close = price_arrays(bars)
    codes = symbol_codes(bars)
    tolerance = ROUNDING * np.abs(high)
    has_other_fault = (open_ > high + tolerance) | (open_ < low - tolerance) | (low <= 0) | (close <= 0)
    # Counts for each symbol.
    rows = np.bincount(codes)
    closes_below = np.bincount(codes, close < low - tolerance)
    other_faults = np.bincount(codes, close > high + tolerance) + np.bincount(codes, has_other_fault)
    is_often_below = closes_below >= np.maximum(MIN_SUSPECT_ROWS, MIN_ADJUSTED_FRACTION * rows)
    is_mostly_below = closes_below > np.maximum(rows / 2, 2)  # which can show in a very short file
    is_suspect = ((is_often_below | is_mostly_below) & (closes_below >= MIN_BELOW_RATIO * other_faults))[codes]
    if not is_suspect.any():
        return bars

    close_over_open = np.divide(close, open_, out=np.full(len(bars), np.nan), where=is_suspect & ~has_other_fault)
    ratio_steps = pd.Series(np.log(close_over_open)).groupby(codes).diff().abs()
    is_adjusted = (ratio_steps.groupby(codes).transform("median") < MAX_RATIO_STEP).to_numpy()
    if not is_adjusted.any():
        return bars
    report.note_rows(
        "the close is adjusted for splits or dividends, but open, high and low are not, so only the closes are read in "
        "{rows}. Orders there fill at the next close. To use whole bars, give the raw close as well as Adj Close.",
        bars,
        is_adjusted,
    )
    return bars.assign(**{name: np.where(is_adjusted, close, bars[name]) for name in PRICES})


def unswap_open_and_close(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return sorted bars with the open and the close exchanged, in each symbol that has them the wrong way round.

    The swap is recognised by each bar's close matching the previous bar's open, since no check of the range can show
    it.
    """
    starts = symbol_starts(bars)
    lengths = np.diff(starts, append=len(bars))
    # The sample holds each symbol's first bars, from its second on.
    sample_sizes = np.minimum(lengths - 1, MAX_SAMPLE_BARS)
    sample_starts = sample_sizes.cumsum() - sample_sizes
    sample_symbols = np.repeat(np.arange(len(starts)), sample_sizes)
    rows = np.arange(sample_sizes.sum()) + (starts + 1 - sample_starts)[sample_symbols]

    open_, _, _, close = price_arrays(bars)
    gap_as_written = np.abs(open_[rows] - close[rows - 1])
    gap_if_swapped = np.abs(close[rows] - open_[rows - 1])
    votes = np.bincount(sample_symbols, SWAPPED_GAP_RATIO * gap_if_swapped < gap_as_written, len(starts))
    symbol_is_swapped = (sample_sizes >= MIN_SAMPLE_BARS) & (votes > MIN_SWAPPED_FRACTION * sample_sizes)
    if not symbol_is_swapped.any():
        return bars
    is_swapped = np.repeat(symbol_is_swapped, lengths)
    report.note_rows(
        "each bar closes where the one before it opened, which shows a wrong open and close. They are swapped back "
        "in {rows}. To read them as they are, name them with --columns.",
        bars,
        is_swapped,
    )
    return bars.assign(open=np.where(is_swapped, close, open_), close=np.where(is_swapped, open_, close))
