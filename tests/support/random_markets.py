"""Draws bars and settings at random, for tests that cover many combinations of the market's rules.

Nothing here uses tradesim. Every draw comes from NumPy's `RandomState`, whose stream is the same in every version.
The recording in tests/regression depends on these draws, so changing one means recording again.
"""

import zlib

import numpy as np
import pandas as pd

SYMBOLS = ("AAA", "BBB", "CCC", "DDD")
PRICE_LIMIT = 0.05  # the move at which `lock_prices` locks a bar
PRICES = ["open", "high", "low", "close"]


class Dice:
    """A stream of random draws that is fixed by its name."""

    def __init__(self, name):
        self.state = np.random.RandomState(zlib.crc32(name.encode()))

    def chance(self, probability):
        return bool(self.state.random_sample() < probability)

    def pick(self, *options):
        return options[self.state.randint(len(options))]

    def rows(self, count, probability):
        """Return a mask of some of `count` rows, never the first two or the last."""
        mask = self.state.random_sample(count) < probability
        mask[[0, 1, -1]] = False
        return mask

    def some(self, options, probability):
        """Return some of the named settings, each with one of its values."""
        return {name: self.pick(*values) for name, values in options.items() if self.chance(probability)}


def draw_bars(dice, times, symbols, flaws=(), volatility=0.015):
    """Return random walks with gaps at the open. Each of `flaws` is a function below, applied to every symbol."""
    frames = []
    for symbol in symbols:
        bars = _random_walk(dice, times, volatility)
        bars.insert(1, "symbol", symbol)
        for flaw in flaws:
            bars = flaw(dice, bars).reset_index(drop=True)
        frames.append(bars)
    return pd.concat(frames, ignore_index=True)


def _random_walk(dice, times, volatility):
    count = len(times)
    normal = dice.state.standard_normal
    gaps = 0.4 * volatility * normal(count)
    gaps *= np.where(dice.rows(count, 0.04), 6, 1)
    moves = volatility * normal(count)
    closes = dice.pick(23.0, 61.0, 148.0) * np.cumprod((1 + gaps) * (1 + moves))
    opens = closes / (1 + moves)
    highs = np.maximum(opens, closes) * (1 + 0.5 * volatility * np.abs(normal(count)))
    lows = np.minimum(opens, closes) * (1 - 0.5 * volatility * np.abs(normal(count)))
    bars = pd.DataFrame({"timestamp": times, "open": opens, "high": highs, "low": lows, "close": closes}).round(
        dict.fromkeys(PRICES, 4)
    )
    bars["volume"] = dice.state.randint(200, 4000, count).astype(float)
    bars["feature_signal"] = normal(count).round(2)
    return bars


def _scale_from(bars, row, factor):
    bars.loc[row:, PRICES] = (bars.loc[row:, PRICES] * factor).round(4)


def _is_first_symbol(bars):
    return bars["symbol"].iloc[0] == SYMBOLS[0]


def halt(dice, bars):
    """Make a few runs of bars stand at the last close without volume."""
    for start in np.flatnonzero(dice.rows(len(bars), 0.04)):
        end = min(start + dice.pick(0, 0, 2), len(bars) - 2)
        bars.loc[start:end, PRICES] = bars.loc[start - 1, "close"]
        bars.loc[start:end, "volume"] = 0.0
    return bars


def shock(dice, bars):
    """Add one move that is large enough to ruin a leveraged account, at an open or inside a bar."""
    row = dice.state.randint(len(bars) // 2, len(bars) - 2)
    opening = bars.loc[row, "open"]
    _scale_from(bars, row, dice.pick(0.58, 1.41))
    if dice.chance(0.5):
        bars.loc[row, "open"] = opening
        bars.loc[row, "high"] = max(bars.loc[row, "high"], opening)
        bars.loc[row, "low"] = min(bars.loc[row, "low"], opening)
    return bars


def drop_bars(dice, bars):
    """Leave some bars out of every symbol but the first."""
    if _is_first_symbol(bars):
        return bars
    return bars[~dice.rows(len(bars), 0.06)]


def list_late(dice, bars):
    """Make some symbols start after the first one."""
    if _is_first_symbol(bars) or dice.chance(0.4):
        return bars
    return bars.iloc[dice.state.randint(3, len(bars) // 5) :]


def end_early(dice, bars):
    """Make some symbols end before the first one."""
    if _is_first_symbol(bars) or dice.chance(0.4):
        return bars
    return bars.iloc[: -dice.state.randint(3, len(bars) // 5)]


def delist(dice, bars):
    """Make some symbols end early, with a payment to their holders."""
    shortened = end_early(dice, bars).assign(delisting_return=np.nan)
    if len(shortened) < len(bars):
        shortened.loc[len(shortened) - 1, "delisting_return"] = dice.pick(-1.0, -0.3, 0.2)
    return shortened


def lose_opens(dice, bars):
    """Write some opens as 0, as vendors do when they lack one."""
    bars.loc[dice.rows(len(bars), 0.05), "open"] = 0.0
    return bars


def lock_prices(dice, bars):
    """Lock some daily bars at `PRICE_LIMIT` above or below the last close."""
    for row in np.flatnonzero(dice.rows(len(bars), 0.08)):
        locked = round(bars.loc[row - 1, "close"] * (1 + dice.pick(-1, 1) * PRICE_LIMIT), 4)
        _scale_from(bars, row, locked / bars.loc[row, "close"])
        bars.loc[row, PRICES] = locked
    return bars


def add_funding(dice, bars):
    rates = (0.001 * dice.state.standard_normal(len(bars))).round(6)
    return bars.assign(funding_rate=np.where(dice.rows(len(bars), 0.3), rates, 0.0))


def add_spreads(dice, bars):
    spreads = dice.state.randint(1, 30, len(bars))
    return bars.assign(spread_bps=np.where(dice.rows(len(bars), 0.8), spreads, np.nan))


def add_interest_rates(dice, bars):
    return bars.assign(risk_free=0.01 * bars["timestamp"].dt.month)


def pay_dividends(dice, bars):
    bars["dividend"] = 0.0
    for row in np.flatnonzero(dice.rows(len(bars), 0.04)):
        bars.loc[row, "dividend"] = round(0.02 * bars.loc[row - 1, "close"], 2)
        _scale_from(bars, row, 0.98)
    return bars


def split_shares(dice, bars):
    row = dice.state.randint(len(bars) // 4, len(bars) - 2)
    ratio = dice.pick(2.0, 3.0, 1.5, 0.25)
    bars["split"] = 1.0
    bars.loc[row, "split"] = ratio
    _scale_from(bars, row, 1 / ratio)
    bars.loc[row:, "volume"] *= ratio
    return bars


def roll_contracts(dice, bars):
    rolls = dice.rows(len(bars), 0.03)
    for row in np.flatnonzero(rolls):
        _scale_from(bars, row, dice.pick(0.97, 1.02))
    return bars.assign(contract=[f"C{number}" for number in np.cumsum(rolls)])
