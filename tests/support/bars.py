"""Builders of bars, envs and policies that the tests share."""

from itertools import pairwise

import gymnasium
import numpy as np
import pandas as pd

import tradesim
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import layout_for
from tradesim.market.feature_tables import Scaling
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.policies.models import Perceptron
from tradesim.policies.policy import Policy

ENV_ID = "tradesim:tradesim/Trading-v0"
WARM_UP = 64  # the first bar at which an env decides
EVERY_RULE = {
    "positions": (-4, -1, 0, 0.5, 4),
    "fee_bps": 3,
    "fee_per_unit": 0.01,
    "fee_fixed": 0.5,
    "spread_bps": 2,
    "slippage_bps": 1,
    "impact_bps": 20,
    "borrow_bps_per_day": 3,
    "interest_bps_per_day": 2,
    "multiplier": 2,
    "lot_size": 0.5,
    "tick_size": 0.01,
    "maintenance_margin": 0.23,
    "stop_loss": 0.03,
    "take_profit": 0.03,
    "trailing_stop": 0.035,
    "max_drawdown": 0.15,
    "no_trade_band": 0.6,
    "reward": {"v6": 1, "pnl": 2, "drawdown": 0.5, "ruin": 7, "sharpe": 0.3},
}

HOURS = {"session": "03:00-21:00", "flat_overnight": True}
BROKERS = {  # each goes with `with_events`
    "limits": HOURS | {"limit_bps": 20, "maker_fee_bps": -1, "max_volume_share": 0.01, "take_profit_atr": 1.5},
    "cash": {"cash_account": True, "fee_min": 6, "lot_size": 1, "tick_size": 0.01, "slippage_ticks": 2, "stop_atr": 1},
}


def bars_of(*rows, every="D", start="2020-01-01", **columns):
    """Each row is (open, high, low, close), or one price for a bar that does not move."""
    prices = [row if isinstance(row, tuple) else (row,) * 4 for row in rows]
    frame = pd.DataFrame(prices, columns=["open", "high", "low", "close"], dtype=float)
    frame.insert(0, "timestamp", pd.date_range(start, periods=len(rows), freq=every, tz="UTC"))
    return frame.assign(**{"volume": 1000.0} | columns)


def random_bars(count=200, seed=0, volatility=0.01, every="h", start="2020-01-01", **columns):
    """A random walk from 100, with gaps between closes and opens."""
    random = np.random.default_rng(seed)
    path = 100 * np.exp(random.normal(0, volatility, 2 * count).cumsum())
    open_, close, wicks = path[::2], path[1::2], np.exp(np.abs(random.normal(0, volatility, (2, count))))
    rows = zip(open_, np.maximum(open_, close) * wicks[0], np.minimum(open_, close) / wicks[1], close, strict=True)
    return bars_of(*rows, every=every, start=start, **{"volume": random.lognormal(9, 1, count)} | columns)


def with_broker_columns(bars, seed=0):
    """Adds `spread_bps` and `funding_rate`, each with blanks."""
    random, count = np.random.default_rng(seed), len(bars)
    spread = np.where(random.random(count) < 0.3, np.nan, random.uniform(0, 30, count))
    funding = np.where(random.random(count) < 0.5, np.nan, random.normal(0, 1e-3, count))
    return bars.assign(spread_bps=spread, funding_rate=funding)


def with_events(bars):
    """As traded, with dividends, splits and rolls, a risk-free rate that has blanks, and days that stop early."""
    rows = bars.groupby(bars.get("symbol", np.zeros(len(bars)))).cumcount().to_numpy()
    paid, split = rows % 11 == 5, np.where(rows % 40 == 30, 1.25, 1)
    factor = 0.99 ** ((rows + 6) // 11) * 0.8 ** ((rows + 10) // 40) * 1.03 ** (rows // 17)
    columns = {
        "dividend": paid * bars["close"] * factor / 99,
        "split": split,
        "contract": [f"C{n}" for n in rows // 17],
    }
    rates = np.where(rows % 9 == 0, 0.15 + 0.03 * np.sin(rows), np.nan)
    return repriced(bars, factor).assign(**columns, risk_free=rates)[rows % 48 < 42].reset_index(drop=True)


def repriced(bars, factor=1.0, shift=0.0):
    return bars.assign(**{name: bars[name] * factor + shift for name in ("open", "high", "low", "close")})


def several(**symbols):
    return pd.concat([bars.assign(symbol=name) for name, bars in symbols.items()], ignore_index=True)


def trade(bars, targets, **settings):
    """A backtest in units and without fees, unless told otherwise."""
    return tradesim.backtest(bars, targets, **{"sizing": "units", "fee_bps": 0} | settings)


def make_env(bars=None, **settings):
    return gymnasium.make(ENV_ID, bars=random_bars() if bars is None else bars, **settings)


def make_envs(num_envs=4, bars=None, device="cpu", **settings):
    return gymnasium.make_vec(ENV_ID, num_envs, bars=random_bars() if bars is None else bars, device=device, **settings)


def observations(bars, action=2, **settings):
    """What a policy that always takes one action is shown, bar by bar."""
    seen = []
    tradesim.backtest(bars, lambda observation: seen.append(observation) or action, **settings)
    return np.array(seen)


def random_policy(bars, hidden=(13, 6), seed=0, hold_bias=0.1, seen=None, **given):
    """A policy with random weights and scaling, which changes its mind often."""
    random, settings = np.random.default_rng(seed), MarketSettings.parse(given)
    layout = layout_for(Panel(tradesim.load_bars(bars)), settings)
    width = len(layout.columns)
    scaling = Scaling(np.float32(random.normal(0, 0.2, width)), np.float32(random.uniform(0.5, 2, width)))
    outputs = len(settings.positions) if settings.action_type == "discrete" else 1
    sizes = (settings.window * width + 3, *hidden, outputs)
    layers = [
        (np.float32(random.normal(0, (2 / wide) ** 0.5, (tall, wide))), np.float32(random.normal(0, 0.05, tall)))
        for wide, tall in pairwise(sizes)
    ]
    trained_on = (Period.parse(*seen or ("2010-01-01", "2010-12-31")),)
    return Policy(Perceptron(layers, hold_bias), layout.scaled(scaling), settings, "ppo", trained_on, {})


def from_closes(close, **columns):
    """Hourly bars that open at the last close, and have no wicks."""
    open_ = np.r_[close[0], close[:-1]]
    rows = zip(open_, np.maximum(open_, close), np.minimum(open_, close), close, strict=True)
    return bars_of(*rows, every="h", **columns)


def with_halts(bars, halted, volume=0.0):
    """Those rows stand at the last real close."""
    last = bars["close"].mask(halted).ffill()
    prices = {name: bars[name].mask(halted, last) for name in ("open", "high", "low", "close")}
    return bars.assign(**prices, volume=bars["volume"].mask(halted, volume))
