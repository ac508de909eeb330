"""Panels for the portfolio tests, and a plain share ledger that shares no code with tradesim."""

import math

import numpy as np
import pandas as pd

import tradesim
from tests.support.bars import random_bars, several, with_halts
from tradesim.engine.settings import MarketSettings
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.panel import Panel
from tradesim.policies.models import BandedPerceptron
from tradesim.policies.policy import Policy

WITH_RISK = {"features": ["return_1", "trend", "rank_return_4", "risk"]}
ENV_ID = "tradesim:tradesim/Portfolio-v0"
PRICES = ("open", "high", "low", "close")
EVERY_LIMIT = {
    "portfolio_vol": 0.15,
    "max_gross": 2,
    "max_weight": 0.5,
    "max_net": 0.1,
    "max_beta": 0.05,
    "max_turnover": 0.4,
    "universe": "member",
    "universe_top": 4,
}


def ragged(count=160, ends=True, **columns):
    """Return daily bars of five symbols: A is whole, B lists late, C misses bars, D halts, and E ends early."""
    a, b, c, d, e = (random_bars(count, seed, 0.02, every="D", **columns) for seed in range(5))
    is_missing = np.random.default_rng(0).random(count) < 0.2
    is_missing[[0, -1]] = False
    return several(
        A=a,
        B=b[count // 8 :],
        C=c[~is_missing],
        D=with_halts(d, pd.Series(is_missing[::-1])),
        E=e[: -count // 8] if ends else e,
    )


def with_members(bars, seed=0):
    """Return the bars with a column `member`, which is false for about one stretch of ten rows in six."""
    is_member = np.random.default_rng(seed).random(len(bars) // 10 + 1) > 1 / 6
    return bars.assign(member=is_member.repeat(10)[: len(bars)])


def with_closes_only(bars, symbol):
    """Return the bars with every price of this symbol set to its close."""
    return bars.assign(**{name: bars[name].mask(bars["symbol"] == symbol, bars["close"]) for name in PRICES})


def with_worthless_end(bars, symbol):
    """Return the bars with every price of this symbol's last bar set to 0."""
    last = bars.index == bars.index[bars["symbol"] == symbol][-1]
    return bars.assign(**{name: bars[name].mask(last, 0.0) for name in PRICES})


def wide(bars, column="close"):
    """Return a column of the bars as a table of times by symbols."""
    return bars.pivot(index="timestamp", columns="symbol", values=column)


def random_weights(bars, seed=0, size=0.6, keeping=0.3):
    """Return random weights for the bars, with NaN in the share `keeping` of the rows."""
    random = np.random.default_rng(seed)
    closes = wide(bars)
    weights = pd.DataFrame(random.normal(0.2 * size, size, closes.shape), closes.index, closes.columns)
    weights[random.random(len(weights)) < keeping] = np.nan
    return weights


def following(bars):
    """Return weights in proportion to how far each symbol's `feature_signal` is from the mean of them all."""
    feature = wide(bars, "feature_signal")
    return feature.sub(feature.mean(axis=1), axis=0) / feature.shape[1]


def portfolio(bars, policy, **settings):
    return tradesim.backtest(bars, policy, portfolio=True, **settings)


def random_network(bars, seed=0, rate=1.0, **given):
    """Return an untrained portfolio policy for the bars, under the `given` settings."""
    random = np.random.default_rng(seed)
    settings = MarketSettings.parse(given, {"portfolio": True})
    layout = Layout.choose(Panel(tradesim.load_bars(bars)), settings.features, settings.window, None, portfolio=True)
    width = len(layout.columns)
    inputs = 2 * len(layout.network_inputs)
    scaling = Scaling(np.float32(random.normal(0, 0.2, width)), np.float32(random.uniform(0.5, 2, width)))
    layers = [(np.float32(random.normal(0, 0.3, shape)), np.zeros(shape[0], "f4")) for shape in ((9, inputs), (1, 9))]
    return Policy(BandedPerceptron(layers, 0.0, 0.2, rate), layout.scaled(scaling), settings, "direct")


def share_ledger(bars, weights, fee_bps, max_gross, slippage_bps=0, cash=10_000.0):
    """Return the equity at each close of an account that trades to these weights, worked out share by share."""
    opens, closes, volumes = (wide(bars, name).to_dict("records") for name in ("open", "close", "volume"))
    ends = wide(bars).reset_index(drop=True).apply(pd.Series.last_valid_index)
    shares, marks, orders, curve = {}, {}, {}, []

    def buy(name, count, quote):
        price = quote * (1 + math.copysign(slippage_bps / 1e4, count))
        shares[name] = shares.get(name, 0) + count
        return count * price + abs(count) * price * fee_bps / 1e4

    for at, decided in enumerate(weights.to_dict("records")):
        quotes = {name: price for name, price in opens[at].items() if price > 0}
        equity = cash + sum(count * quotes.get(name, marks[name]) for name, count in shares.items())
        for name in [name for name in marks if at > ends[name]]:
            cash -= buy(name, -shares.get(name, 0), marks[name])
            del marks[name], shares[name]
            orders.pop(name, None)
        ready = [name for name in orders if name in quotes and (volumes[at][name] or closes[at][name] != marks[name])]
        sizes = {name: abs(shares.get(name, 0) * quotes.get(name, marks[name])) / equity for name in marks}
        growth = {name: max(abs(orders[name]) - sizes[name], 0) for name in ready}
        unsold = sum(max(sizes[name] - abs(orders[name]), 0) for name in orders if name not in ready)
        excess = min(unsold, sum(abs(orders[name]) if name in ready else sizes[name] for name in marks) - max_gross)
        for name in ready:
            if excess > 1e-12 and growth[name]:
                cut = excess / sum(growth.values())
                size = abs(orders[name]) - growth[name] * (1 if cut > 0.99 else cut)
                weight = math.copysign(size, orders[name])
            else:
                weight = orders.pop(name)
            cash -= buy(name, weight * equity / quotes[name] - shares.get(name, 0), quotes[name])
        marks |= {name: closes[at][name] for name in quotes}
        curve.append(cash + sum(count * marks[name] for name, count in shares.items()))
        if wanted := {name: decided[name] for name in marks if not math.isnan(decided[name])}:
            scale = min(1, max_gross / sum(map(abs, wanted.values())))
            orders = {name: scale * weight for name, weight in wanted.items()}
    return np.array(curve)


def factor_returns(count, symbols, seed=0):
    """Return (count, symbols) returns that have a market and two other factors, and their true covariance."""
    random = np.random.default_rng(seed)
    loadings = random.normal((0.008, 0, 0), (0.002, 0.004, 0.003), (symbols, 3))
    specific = random.uniform(0.005, 0.015, symbols)
    returns = random.normal(size=(count, 3)) @ loadings.T + random.normal(size=(count, symbols)) * specific
    return returns, loadings @ loadings.T + np.diag(specific**2)


def from_returns(returns, every="B"):
    """Return closes that have these (times, symbols) returns, for symbols named S000, S001 and so on."""
    times = pd.date_range("2015-01-01", periods=len(returns), freq=every, tz="UTC", name="timestamp")
    names = pd.Index([f"S{number:03}" for number in range(returns.shape[1])], name="symbol")
    return pd.DataFrame(100 * np.cumprod(1 + returns, axis=0), times, names).unstack().reset_index(name="close")
