"""Control markets, where the right answer is known."""

import math
from collections.abc import Callable

import numpy as np
import pandas as pd

from tradesim.compiler.jit import compiled
from tradesim.errors import InputError

MAX_BARS = 2_200_000  # hourly timestamps from 2000 must end before 2262, the last year of a nanosecond clock
MAX_DAYS, MAX_PANEL_ROWS = 60_000, 50_000_000
COMMON_FEATURE = 3.0  # the deviation of a panel's feature in common, beside 1 for each symbol's own

FEATURES, WIDE_SPREAD_BPS = 8, 40.0
# What the next return follows, with unit variance, from (features, bars).
SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "single": lambda features: features[0],
    "one": lambda features: features[0],
    "many": lambda features: features.sum(axis=0) / math.sqrt(FEATURES),
    "product": lambda features: features[0] * features[1],
    "costs": lambda features: features[0],
}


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
    shape: str = "single",
    flip_at: float | None = None,
    phi: float = 0.95,
    volatility: float = 0.005,
    drift_bps: float = 0.0,
) -> pd.DataFrame:
    """Hourly bars whose next return is `volatility × (strength × signal + noise)`.

    The `single` shape has one feature, which is the signal. The others have eight. In `costs`, an order pays half of a
    wide spread if the second feature was above zero when it was decided.
    From the fraction `flip_at` of the bars onward, the signal means the opposite.
    """
    _check(MAX_BARS, bars, strength, seed, flip_at, phi, volatility)
    if shape not in SHAPES:
        raise InputError(f"Bad setting shape = {shape!r}: choose from {', '.join(SHAPES)}, or relative for a panel.")
    random, names = np.random.default_rng(seed), _names(shape)
    features, noise = random.standard_normal((len(names), bars)), random.standard_normal(bars)
    for feature in features:
        _autoregress(float(phi), feature)
    signal = SHAPES[shape](features)
    returns = volatility * (strength * _followed(signal, flip_at) + noise) + drift_bps * 1e-4
    return pd.DataFrame(
        {
            "timestamp": pd.date_range("2000-01-01", periods=bars, freq="h", tz="UTC", unit="ns"),
            "symbol": pd.Categorical.from_codes(np.zeros(bars, np.int8), ["synthetic"]),
            **_prices(returns, volatility, random),
            **dict(zip(names, features, strict=True)),
            **({"spread_bps": np.r_[0, WIDE_SPREAD_BPS * (features[1, :-1] > 0)]} if shape == "costs" else {}),
        }
    )


def relative_signal(
    symbols: int,
    bars: int,
    strength: float,
    seed: int,
    *,
    flip_at: float | None = None,
    phi: float = 0.95,
    volatility: float = 0.012,
) -> pd.DataFrame:
    """Daily bars of several symbols, whose next return is `volatility × (strength × signal + noise + common noise)`.

    The signal is `feature_signal` less its mean over the symbols. Most of that feature is common to them all and
    predicts nothing, so one symbol's bars say little.
    """
    _check(MAX_DAYS, bars, strength, seed, flip_at, phi, volatility)
    if not 2 <= symbols <= MAX_PANEL_ROWS // bars:
        raise InputError(f"Bad setting symbols = {symbols}: it must be from 2 to {MAX_PANEL_ROWS // bars:,}.")
    random = np.random.default_rng(seed)
    own, common = random.standard_normal((symbols, bars)), random.standard_normal((2, bars))
    for series in (*own, common[0]):
        _autoregress(float(phi), series)
    names = [f"S{number:0{len(str(symbols))}}" for number in range(1, symbols + 1)]
    noise = random.standard_normal((symbols, bars)) + common[1]
    prices = _prices(volatility * (strength * _followed(own - own.mean(axis=0), flip_at) + noise), volatility, random)
    return pd.DataFrame(
        {
            "timestamp": pd.bdate_range("2000-01-03", periods=bars, tz="UTC", unit="ns")[np.tile(range(bars), symbols)],
            "symbol": pd.Categorical.from_codes(np.arange(symbols).repeat(bars), names),
            **{name: values.ravel() for name, values in prices.items()},
            "feature_signal": (own + COMMON_FEATURE * common[0]).ravel(),
        }
    )


def _check(
    most_bars: int, bars: int, strength: float, seed: int, flip_at: float | None, phi: float, volatility: float
) -> None:
    for name, value, low, high in (
        ("bars", bars, 2, most_bars),
        ("strength", strength, -2, 2),
        ("seed", seed, 0, 2**63),
        ("flip_at", flip_at or 0, 0, 1),
        ("phi", phi, 0, 0.9999),
        ("volatility", volatility, 1e-6, 0.05),
    ):
        if not low <= value <= high:
            raise InputError(f"Bad setting {name} = {value}: it must be from {low:,} to {high:,}.")


def _followed(signal: np.ndarray, flip_at: float | None) -> np.ndarray:
    """A bar later, along the last axis."""
    bars = signal.shape[-1]
    meaning = np.where(np.arange(bars) >= (bars if flip_at is None else flip_at * bars), -1.0, 1.0)
    return np.insert((meaning * signal)[..., :-1], 0, 0.0, axis=-1)


def _prices(returns: np.ndarray, volatility: float, random: np.random.Generator) -> dict[str, np.ndarray]:
    with np.errstate(over="ignore", under="ignore"):
        close = 100 * np.cumprod(1 + returns, axis=-1)
    if not 1e-250 < close.min() <= close.max() < 1e250:
        raise InputError("These prices would leave the range of a float. Ask for fewer bars or less volatility.")
    open_ = np.insert(close[..., :-1], 0, 100.0, axis=-1)
    wicks = np.abs(random.normal(0, volatility / 2, (2, *returns.shape)))
    high, low = np.maximum(open_, close) * (1 + wicks[0]), np.minimum(open_, close) * (1 - wicks[1])
    return {"open": open_, "high": high, "low": low, "close": close, "volume": random.lognormal(8, 0.5, returns.shape)}


def true_signal(bars: pd.DataFrame, shape: str) -> np.ndarray:
    return SHAPES[shape](bars[_names(shape)].to_numpy().T)


def _names(shape: str) -> list[str]:
    return ["feature_signal"] if shape == "single" else [f"feature_{number + 1}" for number in range(FEATURES)]


def band_rule(signal: np.ndarray, threshold: float) -> np.ndarray:
    """The planted market's best kind of policy: long above the threshold, short below its negative, else hold."""
    side = np.where(np.abs(signal) > threshold, np.sign(signal), np.nan)
    return pd.Series(side).ffill().fillna(0).to_numpy()
