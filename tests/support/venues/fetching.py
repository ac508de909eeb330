"""Bars for the loopback venues, and a way to fetch from one in this process."""

import json
import warnings

import numpy as np
import pandas as pd

from tests.support.bars import random_bars
from tests.support.venues.server import KEY, SECRET
from tradesim.errors import Notice
from tradesim.venues import Keys, open_source
from tradesim.venues.fetching import fetch_bars

BTC = "BTC/USDT:USDT"
OHLCV = ["open", "high", "low", "close", "volume"]


def coin_bars(count, symbol=BTC, start="2020-01-01", seed=0):
    """Hourly bars, with funding every 8 hours."""
    bars = random_bars(count, seed, volatility=0.002, start=start, symbol=symbol)
    rates = np.random.default_rng(seed).normal(1e-4, 1e-4, count).round(8)
    return bars.assign(funding_rate=np.where((bars["timestamp"].dt.hour % 8 == 0) & (rates != 0), rates, np.nan))


def stock_bars(days, symbol="AAA", start="2024-01-02", hourly=False, seed=0, splits=(), dividends=()):
    """Bars of weekdays in New York, as traded. `splits` and `dividends` map dates to amounts."""
    times = pd.bdate_range(start, periods=days)
    if hourly:
        times = pd.DatetimeIndex([day + pd.Timedelta(hours=9.5 + hour) for day in times for hour in range(7)])
    bars = random_bars(len(times), seed, volatility=0.004, symbol=symbol, dividend=0.0, split=1.0)
    bars["timestamp"] = times.tz_localize("America/New_York")
    bars["volume"] = 40_000.0
    for date, ratio in dict(splits).items():
        row = times.searchsorted(date)
        bars.loc[row, "split"] = ratio
        bars.loc[row:, OHLCV[:4]] /= ratio
        bars.loc[row:, "volume"] *= ratio
    for date, amount in dict(dividends).items():
        bars.loc[times.searchsorted(date), "dividend"] = amount
    return bars


def source_for(venue, every, **options):
    return open_source(venue.name, every, url=venue.url, clock=venue.clock, keys=Keys(KEY, SECRET), **options)


def fetch(venue, out, *symbols, every="1h", start="2020-01-01", end=None, **options):
    """Return the summary of each symbol, and the text of the notices."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = fetch_bars(source_for(venue, every, **options), symbols or list(venue.listings), out, start, end)
    return result["symbols"], " ".join(str(warning.message) for warning in caught if warning.category is Notice)


def stored(out):
    return pd.concat(map(pd.read_parquet, sorted(out.glob("*.parquet"))), ignore_index=True)


def record(out, symbol):
    return json.loads((out / "_fetched.json").read_text())["symbols"][symbol]


def assert_holds(out, bars, rtol=1e-12):
    """Check that a folder holds exactly these bars and events."""
    found = stored(out).rename(columns={"event_dividend": "dividend", "event_split": "split"})
    assert list(found["timestamp"]) == list(bars["timestamp"])
    assert list(found["symbol"]) == list(bars["symbol"])
    names = found.columns[2:]
    assert set(names) == set(bars.columns) - {"timestamp", "symbol"}
    np.testing.assert_allclose(found[names], bars[names], rtol=rtol)
