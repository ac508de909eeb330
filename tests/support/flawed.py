"""Bars that are made from a martingale in flawed ways, and simple rules to trade them with.

No trader could earn anything in these markets, beyond interest. Each function in `FLAWS` takes a random generator.
"""

import numpy as np
import pandas as pd

BARS = 3000
SYMBOLS = 4
TICKS = 24  # in a bar
VOLATILITY = 0.01  # of a bar
RATE = 0.04 / 365  # of interest, a day


def true_prices(random, symbols=SYMBOLS, bars=BARS, volatility=VOLATILITY):
    """Return (symbols, bars, ticks) of martingales that share half of their variance."""
    shocks = random.standard_normal((symbols, bars * TICKS)) + random.standard_normal(bars * TICKS)
    return 100 * np.cumprod(1 + volatility / np.sqrt(2 * TICKS) * shocks, axis=1).reshape(symbols, bars, TICKS)


def previous(close):
    return np.c_[close[:, :1], close[:, :-1]]


def table(close, open_=None, high=None, low=None, every="D", **columns):
    """Return daily bars from arrays of (symbols, bars). Unless told otherwise, each opens at the close before."""
    open_ = previous(close) if open_ is None else open_
    top, bottom = np.maximum(open_, close), np.minimum(open_, close)
    values = {
        "open": open_,
        "high": top if high is None else np.maximum(high, top),
        "low": bottom if low is None else np.minimum(low, bottom),
        "close": close,
        "volume": np.full(close.shape, 1000.0),
    }
    symbols, bars = close.shape
    return pd.DataFrame(
        {
            "timestamp": pd.date_range("2001-01-01", periods=bars, freq=every, tz="UTC")[np.tile(range(bars), symbols)],
            "symbol": np.repeat([f"S{number:02}" for number in range(symbols)], bars),
            **{name: array.ravel() for name, array in (values | columns).items()},
        }
    )


def true_bars(ticks, **changes):
    return table(**{"close": ticks[..., -1], "high": ticks.max(axis=2), "low": ticks.min(axis=2)} | changes)


def averaged(random):
    return table(true_prices(random).mean(axis=2))


def typical_price(random):
    ticks = true_prices(random)
    return table((ticks.max(axis=2) + ticks.min(axis=2) + ticks[..., -1]) / 3)


def moving_average(random, bars=5):
    return table(pd.DataFrame(true_prices(random)[..., -1].T).rolling(bars, min_periods=1).mean().to_numpy().T)


def appraised(random):
    """Each close moves a fifth of the way to the true price, as a private fund's does."""
    return table(pd.DataFrame(true_prices(random)[..., -1].T).ewm(alpha=0.2).mean().to_numpy().T)


def heikin_ashi(random):
    close = true_prices(random)[..., -1]
    return table(close, previous(pd.DataFrame(close.T).ewm(alpha=0.5).mean().to_numpy().T))


def opens_lag(random):
    close = true_prices(random)[..., -1]
    return table(close, previous(previous(close)))


def stale(random):
    """Half of the symbols repeat their last close in half of the bars."""
    close = true_prices(random)[..., -1]
    is_stale = random.random(close.shape) < 0.5
    is_stale[: SYMBOLS // 2] = is_stale[:, 0] = False
    return table(pd.DataFrame(close.T).mask(is_stale.T).ffill().to_numpy().T)


def last_trade_is_old(random):
    """Half of the symbols close at their last trade, which comes at a random moment in the bar."""
    ticks = true_prices(random)
    moments = random.integers(TICKS, size=ticks.shape[:2])
    moments[: SYMBOLS // 2] = TICKS - 1
    return table(np.take_along_axis(ticks, moments[..., None], 2)[..., 0])


def interpolated(random):
    close = true_prices(random)[..., -1]
    is_missing = random.random(close.shape) < 0.3
    is_missing[:, [0, -1]] = False
    return table(pd.DataFrame(close.T).mask(is_missing.T).interpolate().to_numpy().T)


def bounced(random):
    close = true_prices(random)[..., -1]
    return table(close * (1 + 0.004 * random.choice([-1, 1], close.shape)))


def rounded(random):
    """The tick is about as large as a bar's move."""
    return table(np.exp(np.round(np.log(true_prices(random)[..., -1]) / 0.015) * 0.015))


def offset_in_time(random, symbols=SYMBOLS):
    """Half of the symbols close two thirds of a day earlier than the others, under the same stamp."""
    ticks = true_prices(random, symbols)
    return table(np.r_[ticks[: symbols // 2, :, -1], ticks[symbols // 2 :, :, TICKS // 3 - 1]])


def one_bar_late(random):
    close = true_prices(random)[..., -1]
    return table(np.r_[close[: SYMBOLS // 2], previous(close[SYMBOLS // 2 :])])


def bad_closes(random):
    close = true_prices(random)[..., -1]
    return table(close * (1 + 0.05 * random.choice([-1, 0, 1], close.shape, p=[0.005, 0.99, 0.005])))


def bad_lows(random):
    ticks = true_prices(random, volatility=VOLATILITY / 2)  # so that few true lows reach a distant limit
    return true_bars(ticks, low=ticks.min(axis=2) * np.where(random.random(ticks.shape[:2]) < 0.005, 0.95, 1))


def widened_ranges(random):
    """The highs are of the ask and the lows of the bid, while the closes are mid prices."""
    ticks = true_prices(random)
    return true_bars(ticks, high=ticks.max(axis=2) * 1.003, low=ticks.min(axis=2) / 1.003)


def with_bills(random, rates=RATE):
    """Everything earns interest, and the last symbol is a fund of bills."""
    close = true_prices(random)[..., -1]
    close[-1] = 100 * np.cumprod(1 + random.normal(0, 5e-5, BARS))
    return table(close * np.cumprod(1 + np.broadcast_to(rates, BARS)))


def with_changing_rates(random):
    return with_bills(random, RATE * np.maximum(2 * np.sin(np.arange(BARS) / 200), -0.2))


def survivors(random):
    """Each price may go to zero on any day, and its bars then just stop. Most of the risk is in the first half."""
    ticks = true_prices(random, 24, BARS // 3)
    hazards = np.repeat([0.002, 0.0001], 12)[:, None]
    bars = table(ticks[..., -1] / (1 - hazards) ** np.arange(BARS // 3))
    lifetimes = 10 + random.geometric(hazards)
    return bars[(np.arange(BARS // 3) < lifetimes).ravel()]


FLAWS = {
    make.__name__: make
    for make in (
        *(averaged, typical_price, moving_average, appraised, heikin_ashi, opens_lag),
        *(stale, last_trade_is_old, interpolated, bounced, rounded, offset_in_time, one_bar_late),
        *(bad_closes, bad_lows, widened_ranges, with_bills, with_changing_rates, survivors),
    )
}


def rules(bars):
    """Yield the name, the policy and the settings of each simple rule. All use only past bars."""
    close, open_ = (bars.pivot(index="timestamp", columns="symbol", values=name) for name in ("close", "open"))
    moves = close.pct_change(fill_method=None)
    market = moves.mean(axis=1)
    signals = {
        "momentum of 1 bar": np.sign(moves),
        "momentum of 10 bars": np.sign(close.diff(10)),
        "momentum of 100 bars": np.sign(close.diff(100)),
        "reversal": -np.sign(moves),
        "reversal of large moves": -np.sign(moves) * (moves.abs() > 3 * VOLATILITY),
        "the last bar's body": np.sign(close - open_),
        "catching up with the market": np.sign(moves.rsub(market, axis=0)),
    }
    for name, signal in signals.items():
        targets = signal.fillna(0).where(close.notna())
        if name in ("momentum of 10 bars", "reversal", "catching up with the market"):
            yield name, targets / len(close.columns), {"portfolio": True}
        else:
            yield name, targets.stack().dropna(), {}

    yield "inverse volatility", "inverse-volatility", {"portfolio": True}
    yield "the winners", (close.pct_change(50, fill_method=None) > 0) / len(close.columns), {"portfolio": True}
    yield "buying dips", np.ones(len(bars)), {"limit_bps": 300, "take_profit": 0.01}
    yield "making a market", "random", {"limit_bps": 30}
    yield "taking small profits", "random", {"take_profit": 0.003}
