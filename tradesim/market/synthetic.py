"""Control markets, where the right answer is known."""

import math

import numpy as np
import pandas as pd

from tradesim.compiling import compiled
from tradesim.errors import InputError

MOST_BARS = 2_200_000  # hourly timestamps from 2000 must end before 2262, the last year of a nanosecond clock


@compiled(_nrt=False)
def _autoregress(phi: float, values: np.ndarray) -> None:
    """Turn unit-variance shocks into a unit-variance AR(1) series, in place."""
    for t in range(1, values.size):
        values[t] = phi * values[t - 1] + math.sqrt(1.0 - phi * phi) * values[t]


def planted_signal(
    bars: int,
    strength: float,
    seed: int,
    *,
    flip_at: float | None = None,
    phi: float = 0.95,
    volatility: float = 0.005,
    drift_bps: float = 0.0,
) -> pd.DataFrame:
    """Hourly bars whose next return is `volatility × (strength × feature_signal + noise)`.

    From the fraction `flip_at` of the bars onward, the signal means the opposite.
    """
    for name, value, low, high in (
        ("bars", bars, 2, MOST_BARS),
        ("strength", strength, -2, 2),
        ("seed", seed, 0, 2**63),
        ("flip_at", flip_at or 0, 0, 1),
        ("phi", phi, 0, 0.9999),
        ("volatility", volatility, 1e-6, 0.05),
    ):
        if not low <= value <= high:
            raise InputError(f"Bad setting {name} = {value}: it must be from {low:,} to {high:,}.")
    random = np.random.default_rng(seed)
    signal, noise = random.standard_normal((2, bars))
    _autoregress(float(phi), signal)
    meaning = np.where(np.arange(bars) >= (bars if flip_at is None else flip_at * bars), -1.0, 1.0)
    returns = volatility * (strength * np.r_[0.0, (meaning * signal)[:-1]] + noise) + drift_bps * 1e-4
    with np.errstate(over="ignore", under="ignore"):
        close = 100 * np.cumprod(1 + returns)
    if not 1e-250 < close.min() <= close.max() < 1e250:
        raise InputError("These prices would leave the range of a float. Ask for fewer bars or less volatility.")
    open_ = np.r_[100.0, close[:-1]]
    wicks = np.abs(random.normal(0, volatility / 2, (2, bars)))
    return pd.DataFrame(
        {
            "timestamp": pd.date_range("2000-01-01", periods=bars, freq="h", tz="UTC", unit="ns"),
            "symbol": pd.Categorical.from_codes(np.zeros(bars, np.int8), ["synthetic"]),
            "open": open_,
            "high": np.maximum(open_, close) * (1 + wicks[0]),
            "low": np.minimum(open_, close) * (1 - wicks[1]),
            "close": close,
            "volume": random.lognormal(8, 0.5, bars),
            "feature_signal": signal,
        }
    )


def band_rule(signal: np.ndarray, threshold: float) -> np.ndarray:
    """The planted market's best kind of policy: long above the threshold, short below its negative, else hold."""
    side = np.where(np.abs(signal) > threshold, np.sign(signal), np.nan)
    return pd.Series(side).ffill().fillna(0).to_numpy()
