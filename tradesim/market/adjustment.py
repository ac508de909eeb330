"""Prices that run on unbroken through dividends, splits and rolls, with the real close kept beside them."""

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.settings import CONTRACT_ID, DIVIDEND, PRICES, REAL_CLOSE, SPLIT

EVENT_COLUMNS = (DIVIDEND, SPLIT, CONTRACT_ID)


def rolls(bars: pd.DataFrame) -> np.ndarray:
    """Whether each bar is a new contract's first. A blank belongs to the contract before it."""
    if CONTRACT_ID not in bars:
        return np.zeros(len(bars), bool)
    symbols = bars["symbol"].array.codes
    return (bars[CONTRACT_ID].groupby(symbols).ffill().groupby(symbols).diff().abs() > 0).to_numpy()


def adjusted_prices(bars: pd.DataFrame, firsts: np.ndarray | None = None, backward: bool = False) -> pd.DataFrame:
    """Of sorted bars. Rows that have a real close are adjusted already.

    Each symbol's first price is its real one, times its number in `firsts`, so that no bar depends on a later one.
    With `backward` its last is real, as in a vendor's adjusted prices.
    """
    if not any(name in bars for name in EVENT_COLUMNS) or (REAL_CLOSE in bars and bars[REAL_CLOSE].notna().all()):
        return bars
    steps, symbols = factor_changes(bars), bars["symbol"].array.codes
    factors = np.concatenate(
        [
            np.r_[1.0 if firsts is None else firsts[at], each[1:]].cumprod()
            for at, each in enumerate(np.split(steps, np.flatnonzero(np.diff(symbols)) + 1))
        ]
    )
    factors /= pd.Series(factors).groupby(symbols).transform("last").to_numpy() if backward else 1
    real = bars[REAL_CLOSE].fillna(bars["close"]) if REAL_CLOSE in bars else bars["close"]
    scaled = {name: bars[name] * factors for name in (*PRICES, DIVIDEND) if name in bars}
    return bars.assign(**scaled, **{"volume": bars["volume"] / factors, REAL_CLOSE: real})


def factor_changes(bars: pd.DataFrame) -> np.ndarray:
    """How much each bar's events raise the factor that adjusts it."""
    events = bars.reindex(columns=[DIVIDEND, SPLIT, REAL_CLOSE])
    before, rolled = np.roll(bars["close"].to_numpy(), 1), rolls(bars)
    split, dividend = events[SPLIT].fillna(1).to_numpy(), events[DIVIDEND].fillna(0).to_numpy()
    with np.errstate(all="ignore"):
        paid = np.where(dividend != 0, before / (before / split - dividend), split)
        steps = np.where(rolled, before / bars["open"].to_numpy(), paid)
    steps[events[REAL_CLOSE].notna().to_numpy() | (np.diff(bars["symbol"].array.codes, prepend=-1) != 0)] = 1
    if len(wrong := np.flatnonzero(~np.isfinite(steps) | (steps <= 0))):
        bar, cause = bars.iloc[wrong[0]], "The dividend is as large as the price"
        cause = "The price is 0, or changes its sign, at the roll" if rolled[wrong[0]] else cause
        raise InputError(
            f"{cause} in the bar of {bar['symbol']} at {bar['timestamp']:%Y-%m-%d %H:%M} UTC. Correct it, or use the "
            "prices as they are with --no-adjust."
        )
    return steps
