"""What the tests of live trading share. The keys of `tests.support.venues.ENVIRONMENT` must be in the environment.

bars = market_bars("binance", 100)
with venue_for("binance", bars) as venue, live(venue, policy, folder) as follower:
    trade_bars(follower, venue, 20)
"""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pandas as pd

import tradesim
from tests.support.venues import ENVIRONMENT, Alpaca, Binance, Bybit
from tradesim.config import merge
from tradesim.engine.settings import MarketSettings
from tradesim.market.features import Layout, Scaling
from tradesim.policies.models import Perceptron
from tradesim.policies.policy import Policy
from tradesim.strategies import Strategy
from tradesim_agents.online.live import session
from tradesim_agents.online.live.opening import open_live
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.session import BackOff
from tradesim_agents.online.live.types import Mode

SERVERS = {"alpaca": Alpaca, "binance": Binance, "bybit": Bybit}
COINS = ["AAA/USDT:USDT", "BBB/USDT:USDT", "CCC/USDT:USDT"]
SYMBOLS = {"alpaca": ["AAA", "BBB", "CCC"], "binance": COINS, "bybit": COINS}
FIRST_LIVE_BAR = 70  # the bar that is forming when a venue starts
SECONDS_INTO_BAR = 40


def market_bars(name, count, symbols=3, every=None, seed=0):
    """Return random bars with gaps at the opens: daily ones of stocks, or hourly ones of coins, with funding."""
    if name == "alpaca":
        times = pd.bdate_range("2023-12-01", periods=count, tz="America/New_York").tz_convert("UTC")
    else:
        times = pd.date_range("2024-03-01", periods=count, freq=every or "1h", tz="UTC")
    tables = []
    for index, symbol in enumerate(SYMBOLS[name][:symbols]):
        random = np.random.default_rng([seed, index])
        opens, closes = (100 * np.exp(random.normal(0, [0.003, 0.01], (count, 2)).cumsum())).round(2).reshape(-1, 2).T
        prices = {"open": opens, "high": np.maximum(opens, closes) + 0.2, "low": np.minimum(opens, closes) - 0.2}
        table = pd.DataFrame({"timestamp": times, "symbol": symbol, **prices, "close": closes})
        table["volume"] = random.integers(10**6, 10**7, count).astype(float)
        if name != "alpaca":
            table["funding_rate"] = np.where(times.hour % 8 == 0, random.normal(0, 2e-5, count).round(8), np.nan)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


@contextmanager
def venue_for(name, bars, **terms):
    """Yield a loopback venue whose bar `FIRST_LIVE_BAR` has just opened."""
    with SERVERS[name](bars, **terms) as venue:
        venue.name = name
        open_bar(venue, FIRST_LIVE_BAR)
        yield venue


def open_bar(venue, row):
    """Set the venue's clock to just after the open of this bar."""
    venue.row = row
    opens_ms = max((listing.opens for listing in venue.listings.values()), key=len)[row]
    venue.clock.set(pd.Timestamp(opens_ms + 1000 * SECONDS_INTO_BAR, unit="ms"))


def live(venue, policy, folder, given=None, *, mode=Mode.DEMO, **options):
    """Open live trading of all the venue's symbols, frozen unless the settings in `given` say otherwise."""
    settings = merge({"symbol": list(venue.listings), "frozen": True}, given or {})
    if isinstance(policy, Strategy):
        options.setdefault("every", "1d" if venue.name == "alpaca" else "1h")
    options = LiveOptions(venue.name, mode, venue.url, **{"history_bars": 200} | options)
    return open_live(options, settings, policy, folder, clock=venue.clock)


def settle(follower, venue, steps=40):
    """Take steps, with the pauses that they ask for, until the desk is at rest. Return whether it came to rest."""
    back_off = BackOff()
    for _ in range(steps):
        seconds = back_off.attempt(follower.step)
        if not follower.is_busy:
            return True
        venue.clock.sleep(seconds)
    return False


def trade_bars(follower, venue, count):
    """Trade at the open of the forming bar, and at those of the next `count` - 1."""
    for row in range(venue.row, venue.row + count):
        if row > venue.row:
            open_bar(venue, row)
        assert settle(follower, venue)


def close(venue, folder):
    """Close the positions as another process would, which has the keys that a runner takes out of its environment."""
    with mock.patch.dict(os.environ, ENVIRONMENT):
        return session.halt(folder, True, venue.url, venue.clock)


def positions(venue):
    """Return the positions in the venue's own books."""
    venue.account.settle()
    return {symbol: float(units) for symbol, units in venue.account.positions.items() if units}


def momentum_policy(path, bar_ns=3600 * 10**9, side=1.0, **market):
    """Save a network that is long after a bar that rose by much, short after one that fell, and otherwise holds."""
    weight = np.float32([[-side, 0, 0, 0], [0, 0, 0, 0], [side, 0, 0, 0]])
    layout = Layout(("return_1",), 1, None, bar_ns, Scaling(np.float32([0]), np.float32([1])))
    model = Perceptron([(weight, np.float32([0, -0.3, 0]))], 0.6)
    Policy(model, layout, MarketSettings.parse(market), "ppo", (), {}).save(path)
    return path


def scripted(*weights):
    """Return a strategy that wants these weights of one symbol at the first live opens, and then the last."""

    def script(bars):
        close = bars["close"]
        rows = np.clip(np.arange(len(close)) - (FIRST_LIVE_BAR - 1), 0, len(weights) - 1)
        return close * 0 + np.array(weights, float)[rows]

    return Strategy(script)


def flat_bars(name, symbols=1, opens=(), count=80):
    """Return bars near 100, whose first live bars open and close at `opens`, and then stay at the last of those."""
    bars = market_bars(name, count, symbols).drop(columns="funding_rate", errors="ignore")
    prices = np.full(count, 100.0)
    for row, price in enumerate(opens, FIRST_LIVE_BAR):
        prices[row:] = price
    prices = np.tile(prices, symbols)
    return bars.assign(open=prices, high=prices + 1, low=prices - 1, close=prices)


def reversal(bars):
    """Return weights that are larger for the symbols that have just done worse than the others."""
    change = bars.pivot(index="timestamp", columns="symbol", values="close").pct_change()
    return -20 * change.sub(change.mean(axis=1), axis=0) + 0.2


def fills_beside_backtest(venue, bars, policy, lot, **settings):
    """Return the units that the venue and a backtest filled, by bar and symbol, with NaN where one filled none."""
    times = bars["timestamp"].unique()
    period = {"start": times[FIRST_LIVE_BAR - 1], "end": times[venue.row]}
    simulated = tradesim.backtest(bars, policy, lot_size=lot, **period, **settings).fills.astype({"symbol": str})
    real = pd.DataFrame(
        {
            "timestamp": times[times.searchsorted(pd.Timestamp(fill.time_ms, unit="ms", tz="UTC")) - 1],
            "symbol": fill.symbol,
            "units": float(fill.units),
        }
        for fill in venue.account.fills
    )
    tables = {"real": real, "backtest": simulated}
    return pd.DataFrame({name: fills.groupby(["timestamp", "symbol"])["units"].sum() for name, fills in tables.items()})


def sent(venue):
    """Return the signed units of each order that the venue has accepted."""
    return [float(order.units) for order in venue.account.orders]
