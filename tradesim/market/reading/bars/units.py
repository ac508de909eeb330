"""Converts prices that are in another unit than their neighbours, such as pounds among pence."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import delisted_rows, first_rows, last_rows, symbol_codes, symbol_starts
from tradesim.market.settings import CONTRACT, PRICES

UNIT_POWERS = (2, 3)  # two units of one currency differ by 100 or 1,000 times
TOLERANCE = 0.1  # in log10: the bar's own move may be up to about 25%
MIN_UNIT_RATIO = 10 ** (min(UNIT_POWERS) - TOLERANCE)
RUN_ROWS = 4_096  # the quick test compares the highest and lowest price in runs of this many bars


def unit_powers(ratios: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
    """Return the power of ten (±2 or ±3) of each price ratio near 100, 1,000 or their inverses, and 0 for any other.

    Such a ratio suggests a change of unit, as from pounds to pence. `tolerance` is the allowed error in log10.
    """
    with np.errstate(all="ignore"):
        logs = np.log10(ratios)
        powers = np.round(logs)
        is_unit_ratio = np.isin(np.abs(powers), UNIT_POWERS) & (np.abs(logs - powers) <= tolerance)
    return np.where(is_unit_ratio, powers, 0)


def convert_to_one_unit(bars: pd.DataFrame, report: ReadReport, ranges_are_valid: bool) -> pd.DataFrame:
    """Return sorted bars with prices that are temporarily in another unit, such as pounds among pence, converted back.

    `ranges_are_valid` says that every open and close lies between its low and high, which makes the search quicker.
    """
    if "jumps" in report.trusted:
        return bars
    suspects = _suspect_symbols(bars, ranges_are_valid)
    if not len(suspects):
        return bars
    rows = np.flatnonzero(np.isin(symbol_codes(bars), suspects))
    is_converted = np.zeros(len(bars), bool)
    columns = {}
    for name, powers in _powers_by_column(bars.iloc[rows]).items():
        if powers.any():
            is_converted[rows] |= powers != 0
            columns[name] = bars[name].to_numpy(copy=True)
            columns[name][rows] /= 10**powers
    report.note_rows(
        "prices are 100 or 1,000 times too high or too low in {rows}, as when pounds stand among pence, and are "
        "converted to their neighbours' unit. --trust jumps leaves them as they are.",
        bars,
        is_converted,
    )
    return bars.assign(**columns) if columns else bars


def has_split_or_roll(bars: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Return whether the bars' columns show a stock split, a futures roll or a new adjustment factor at `rows`."""
    found = np.zeros(len(rows), bool)
    if name := column_for(bars, "split"):
        ratios = bars[name].to_numpy()[rows]
        found |= (ratios > 0) & (ratios != 1)
    if CONTRACT in bars:
        contracts, _ = pd.factorize(bars[CONTRACT])  # -1 for a blank
        found |= (contracts[rows] != contracts[rows - 1]) & (contracts[rows] >= 0)
    if name := column_for(bars, "adj_factor"):
        factors = bars[name].to_numpy()
        found |= factors[rows] != factors[rows - 1]
    return found


def _suspect_symbols(bars: pd.DataFrame, ranges_are_valid: bool) -> np.ndarray:
    """Return the codes of the symbols that may mix price units, since nearby prices differ about 100-fold or more."""
    run_starts = np.union1d(symbol_starts(bars), np.arange(0, len(bars), RUN_ROWS))
    if ranges_are_valid:
        is_suspect = _runs_spanning_units(bars, run_starts, ["high"], ["low"])
    else:
        is_suspect = _runs_spanning_units(bars, run_starts, PRICES, PRICES)
    if "adj_close" in bars:
        is_suspect |= _runs_spanning_units(bars, run_starts, ["adj_close"], ["adj_close"])
    return np.unique(symbol_codes(bars)[run_starts[is_suspect]])


def _runs_spanning_units(
    bars: pd.DataFrame, run_starts: np.ndarray, high_columns: Sequence[str], low_columns: Sequence[str]
) -> np.ndarray:
    """Return whether each block of consecutive bars has prices that differ about 100-fold or more, as mixed units do.

    Blocks begin at `run_starts`. Each is examined together with the same symbol's previous block.
    """
    highest = np.fmax.reduce([np.fmax.reduceat(bars[name].to_numpy(), run_starts) for name in high_columns])
    lowest = np.fmin.reduce([np.fmin.reduceat(bars[name].to_numpy(), run_starts) for name in low_columns])
    spans_units = highest > MIN_UNIT_RATIO * lowest
    # The unit may also change just where one run of a symbol follows another.
    codes = symbol_codes(bars)[run_starts]
    pair_spans_units = np.fmax(highest[1:], highest[:-1]) > MIN_UNIT_RATIO * np.fmin(lowest[1:], lowest[:-1])
    spans_units[1:] |= pair_spans_units & (codes[1:] == codes[:-1])
    return spans_units


def _powers_by_column(bars: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, for each column of prices, the power of ten by which each row is too high. It is 0 in a sound row."""
    powers = {name: _switched_powers(bars, name) for name in bars.columns.intersection(["close", "adj_close"])}
    written_close = bars["close"].to_numpy()
    close = written_close / 10 ** powers["close"]
    previous_close = np.where(first_rows(bars), close, np.roll(close, 1))
    with np.errstate(all="ignore"):
        for name in ("open", "high", "low"):
            price = bars[name].to_numpy()
            power = unit_powers(price / close)
            # A price that is far from the close, but near the previous close, belongs to a real crash.
            is_off = (power != 0) & (unit_powers(price / previous_close, 2 * TOLERANCE) == power)
            is_in_unit_of_close = np.abs(np.log10(price / written_close)) < 1
            powers[name] = np.where(is_off, power, powers["close"] * is_in_unit_of_close)
    return powers


def _switched_powers(bars: pd.DataFrame, name: str) -> np.ndarray:
    """Return the power of ten by which each price in a column is too high, where a symbol switches between two units.

    The unit that most of a symbol's bars are in is taken to be the right one.
    """
    prices = bars[name].to_numpy()
    with np.errstate(all="ignore"):
        steps = unit_powers(prices / np.roll(prices, 1))
    steps[first_rows(bars) | delisted_rows(bars)] = 0
    switch_rows = np.flatnonzero(steps)
    switch_rows = switch_rows[~has_split_or_roll(bars, switch_rows)]

    powers = np.zeros(len(bars))
    starts = symbol_starts(bars)
    stops = np.flatnonzero(last_rows(bars)) + 1
    for symbol, switches in pd.Series(switch_rows).groupby(starts.searchsorted(switch_rows, "right") - 1):
        sizes = steps[switches]
        goes_back_and_forth = len(sizes) > 1 and (sizes[1:] == -sizes[:-1]).all()
        if goes_back_and_forth:
            rows = np.arange(starts[symbol], stops[symbol])
            in_second_unit = switches.searchsorted(rows, "right") % 2 == 1
            second_unit_is_right = in_second_unit.mean() > 0.5
            powers[rows] = sizes[0] * (in_second_unit - float(second_unit_is_right))
    return powers
