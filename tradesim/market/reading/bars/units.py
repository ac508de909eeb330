"""Prices that are in another unit than their neighbours, such as pounds among pence."""

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import delisted_rows, first_rows, last_rows, symbol_codes, symbol_starts
from tradesim.market.settings import CONTRACT, PRICES

POWERS = (2, 3)  # of ten, between two units of one currency
TOLERANCE = 0.1  # in log10: the bar's own move may be up to about 25%
MIN_RATIO = 10 ** (min(POWERS) - TOLERANCE)
RUN_ROWS = 4_096


def unit_steps(ratios: np.ndarray, tolerance: float = TOLERANCE) -> np.ndarray:
    """Return the power of ten of each ratio that is about one between two units, and 0 for any other."""
    with np.errstate(all="ignore"):
        logs = np.log10(ratios)
        powers = np.round(logs)
        return np.where(np.isin(np.abs(powers), POWERS) & (np.abs(logs - powers) <= tolerance), powers, 0)


def in_one_unit(bars: pd.DataFrame, report: ReadReport, sound: bool) -> pd.DataFrame:
    """Return sorted bars with each price that leaves its symbol's unit, and comes back, converted to that unit.

    In `sound` bars every price is known to lie between the low and the high.
    """
    if "jumps" in report.trusted or not len(suspects := _suspect_symbols(bars, sound)):
        return bars
    rows = np.flatnonzero(np.isin(symbol_codes(bars), suspects))
    changed = np.zeros(len(bars), bool)
    converted = {}
    for name, powers in _powers(bars.iloc[rows]).items():
        if powers.any():
            changed[rows] |= powers != 0
            converted[name] = bars[name].to_numpy(copy=True)
            converted[name][rows] /= 10**powers
    report.count(
        "prices are 100 or 1,000 times too high or too low in {rows}, as when pounds stand among pence, and are "
        "converted to their neighbours' unit. --trust jumps leaves them as they are.",
        bars,
        changed,
    )
    return bars.assign(**converted) if converted else bars


def _powers(bars: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return, for each column of prices, the power of ten by which each row is off."""
    powers = {name: _stretch_powers(bars, name) for name in bars.columns.intersection(["close", "adj_close"])}
    close = bars["close"].to_numpy() / 10 ** powers["close"]
    # A price that is far from the close, but near the close before, belongs to a real crash.
    before = np.where(first_rows(bars), close, np.roll(close, 1))
    with np.errstate(all="ignore"):
        for name in PRICES[:3]:
            price = bars[name].to_numpy()
            own = unit_steps(price / close)
            is_off = (own != 0) & (unit_steps(price / before, 2 * TOLERANCE) == own)
            with_close = np.abs(np.log10(price / bars["close"].to_numpy())) < 1
            powers[name] = np.where(is_off, own, powers["close"] * with_close)
    return powers


def _suspect_symbols(bars: pd.DataFrame, sound: bool) -> np.ndarray:
    """Return the codes of the symbols whose prices span two units within a short run of bars. This test is quick."""
    starts = np.union1d(symbol_starts(bars), np.arange(0, len(bars), RUN_ROWS))
    codes = symbol_codes(bars)[starts]
    groups = [(["high"], ["low"]) if sound else (PRICES, PRICES)]
    groups += [(["adj_close"], ["adj_close"])] if "adj_close" in bars else []
    spans_two = np.zeros(len(starts), bool)
    for upper, lower in groups:
        top = np.fmax.reduce([np.fmax.reduceat(bars[name].to_numpy(), starts) for name in upper])
        bottom = np.fmin.reduce([np.fmin.reduceat(bars[name].to_numpy(), starts) for name in lower])
        # The unit may also change just where one run follows another.
        across = np.fmax(top[1:], top[:-1]) > MIN_RATIO * np.fmin(bottom[1:], bottom[:-1])
        spans_two |= top > MIN_RATIO * bottom
        spans_two[1:] |= across & (codes[1:] == codes[:-1])
    return np.unique(codes[spans_two])


def _stretch_powers(bars: pd.DataFrame, name: str) -> np.ndarray:
    """Return the power of ten by which each row's price is off, in symbols that switch between two units."""
    prices = bars[name].to_numpy()
    with np.errstate(all="ignore"):
        steps = unit_steps(prices / np.roll(prices, 1))
    steps[first_rows(bars) | delisted_rows(bars)] = 0
    rows = np.flatnonzero(steps)
    rows = rows[~has_event(bars, rows)]
    powers = np.zeros(len(bars))
    starts = np.flatnonzero(first_rows(bars))
    stops = np.flatnonzero(last_rows(bars)) + 1
    for symbol, switches in pd.Series(rows).groupby(starts.searchsorted(rows, "right") - 1):
        sizes = steps[switches]
        if len(sizes) > 1 and (sizes[1:] == -sizes[:-1]).all():
            own_rows = np.arange(starts[symbol], stops[symbol])
            is_switched = switches.searchsorted(own_rows, "right") % 2 == 1
            # The unit of most bars is the symbol's own.
            powers[own_rows] = sizes[0] * (is_switched - float(is_switched.mean() > 0.5))
    return powers


def has_event(bars: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Return whether the file's own columns show a split or a roll as each of these rows opens."""
    found = np.zeros(len(rows), bool)
    if name := column_for(bars, "split"):
        ratios = bars[name].to_numpy()[rows]
        found |= (ratios > 0) & (ratios != 1)
    if CONTRACT in bars:
        contracts = pd.factorize(bars[CONTRACT])[0]
        found |= (contracts[rows] != contracts[rows - 1]) & (contracts[rows] >= 0)
    if name := column_for(bars, "adj_factor"):
        factors = bars[name].to_numpy()
        found |= factors[rows] != factors[rows - 1]
    return found
