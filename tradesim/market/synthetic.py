"""Synthetic markets with a planted signal, in which the best policy is known."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.compiler.jit import compiled
from tradesim.errors import InputError

MAX_BARS = 2_200_000  # Hourly timestamps from 2000 must end before 2262, the last year of a nanosecond clock.
MAX_DAYS = 60_000
MAX_PANEL_ROWS = 50_000_000

FIRST_PRICE = 100.0
EIGHT_FEATURES = tuple(f"feature_{number}" for number in range(1, 9))
WIDE_SPREAD_BPS = 40.0  # in the `costs` shape
COMMON_FEATURE = 3.0  # the standard deviation of the part of a panel's feature that its symbols share; their own is 1

# The market with factors.
SECTORS = 4
FACTOR_VOLATILITIES = (0.005, 0.025)  # the range of the symbols' daily volatilities
FACTOR_LOADINGS = (0.35, 0.65)  # the range of a symbol's correlation with the market's factor, and with its sector's
SECTOR_SIGNAL = 0.3  # the share of the signal's variance that a sector's symbols have in common

# The `impact` shape follows Gârleanu and Pedersen (2013), with one signal that fades quickly and one that fades slowly.
FAST_WEIGHT = 3 / math.sqrt(10)
SLOW_WEIGHT = 1 / math.sqrt(10)
SLOW_PHI = 0.98
TRADED_VALUE = 10_000.0  # in each bar. It equals the default starting cash, so `impact_bps` is the cost of trading that


@dataclass(frozen=True)
class Shape:
    """A kind of synthetic market: its feature columns, the signal that they make, and its usual parameters."""

    features: tuple[str, ...]
    signal: Callable[[np.ndarray], np.ndarray]  # from (features, bars) to (bars,), with unit variance
    strength: float = 0.15
    phi: float = 0.95
    volatility: float = 0.005
    costs: Mapping[str, float] = field(default_factory=dict)  # the settings that the market is meant to be traded with

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments of `planted_signal` that `tradesim data synth` uses for this shape unless others are given."""
        return {"strength": self.strength, "phi": self.phi, "volatility": self.volatility}


SHAPES = {
    "single": Shape(("feature_signal",), lambda features: features[0]),
    "one": Shape(EIGHT_FEATURES, lambda features: features[0]),
    "many": Shape(EIGHT_FEATURES, lambda features: features.sum(axis=0) / math.sqrt(len(features))),
    "product": Shape(EIGHT_FEATURES, lambda features: features[0] * features[1]),
    "costs": Shape(EIGHT_FEATURES, lambda features: features[0]),
    "impact": Shape(
        ("feature_fast", "feature_slow"),
        lambda features: FAST_WEIGHT * features[0] + SLOW_WEIGHT * features[1],
        strength=0.158,
        phi=0.7,
        volatility=0.0005,
        costs={"fee_bps": 0.0, "impact_bps": 3.0},
    ),
    "fees": Shape(
        ("feature_signal",),
        lambda features: features[0],
        phi=0.9,
        volatility=0.0005,
        costs={"fee_bps": 0.5, "fee_fixed": 1.5},
    ),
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
    """Return hourly bars of one symbol, whose next return is `volatility × (strength × signal + noise)` plus a drift.

    The feature columns are AR(1) series with autocorrelation `phi`. `shape` names one of `SHAPES`, which says how the
    signal depends on them. With "costs", a bar has a wide bid-ask spread if the second feature was positive in the bar
    before. With "impact", the second feature fades slowly whatever `phi` is, and every bar trades the same value. The
    signal's effect changes sign after the fraction `flip_at` of the bars.
    """
    kind = shape_named(shape)
    _check_settings(MAX_BARS, bars, strength, seed, flip_at, phi, volatility)
    random = np.random.default_rng(seed)
    features = random.standard_normal((len(kind.features), bars))
    noise = random.standard_normal(bars)
    for name, feature in zip(kind.features, features, strict=True):
        _autoregress(SLOW_PHI if name == "feature_slow" else float(phi), feature)

    signal = kind.signal(features)
    returns = volatility * (strength * _lagged_signal(signal, flip_at) + noise) + drift_bps * 1e-4
    columns = {
        "timestamp": pd.date_range("2000-01-01", periods=bars, freq="h", tz="UTC", unit="ns"),
        "symbol": pd.Categorical.from_codes(np.zeros(bars, np.int8), ["synthetic"]),
        **_ohlcv(returns, volatility, random),
        **dict(zip(kind.features, features, strict=True)),
    }
    if shape == "costs":
        columns["spread_bps"] = np.r_[0, WIDE_SPREAD_BPS * (features[1, :-1] > 0)]
    if shape == "impact":
        columns["volume"] = TRADED_VALUE / columns["close"]
    return pd.DataFrame(columns)


def shape_named(name: str) -> Shape:
    """Return the kind of synthetic market with this name, or raise InputError with the names that exist."""
    if name not in SHAPES:
        raise InputError(f"Bad setting shape = {name!r}: choose from {', '.join(SHAPES)}, or relative for a panel.")
    return SHAPES[name]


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
    """Return synthetic daily bars of several symbols, with a feature that predicts which will beat the others.

    The next return is `volatility × (strength × signal + noise + common noise)`. The signal is the column
    `feature_signal`, an AR(1) series with autocorrelation `phi`, less its mean over the symbols. Most of that feature
    is common to them all and predicts nothing, so one symbol's bars say little. The signal's effect changes sign after
    the fraction `flip_at` of the bars.
    """
    _check_settings(MAX_DAYS, bars, strength, seed, flip_at, phi, volatility)
    _check_symbols(symbols, bars)
    random = np.random.default_rng(seed)
    specific_features = random.standard_normal((symbols, bars))
    common_feature, common_noise = random.standard_normal((2, bars))
    for series in (*specific_features, common_feature):
        _autoregress(float(phi), series)

    signal = specific_features - specific_features.mean(axis=0)
    noise = random.standard_normal((symbols, bars)) + common_noise
    returns = volatility * (strength * _lagged_signal(signal, flip_at) + noise)
    return _daily_panel(returns, volatility, specific_features + COMMON_FEATURE * common_feature, random)


class FactorMarket(NamedTuple):
    """Synthetic bars whose returns have known factors, with the true means and covariance of those returns."""

    bars: pd.DataFrame
    expected: np.ndarray  # (bars, symbols): the next bar's expected return
    covariance: np.ndarray  # (symbols, symbols) of one bar's returns

    @property
    def best_weights(self) -> pd.DataFrame:
        """The weights with the highest Sharpe ratio before costs, by time and symbol, at a gross of at most 1."""
        weights = np.linalg.solve(self.covariance, self.expected.T).T
        weights /= np.abs(weights).sum(axis=1).max() or 1
        return pd.DataFrame(weights, self.bars["timestamp"].unique(), list(self.bars["symbol"].cat.categories))


def factor_market(symbols: int, bars: int, strength: float, seed: int, *, phi: float = 0.95) -> FactorMarket:
    """Return synthetic daily bars of symbols that differ in volatility, and move with the market and with their sector.

    The next return is the symbol's volatility times `strength × feature_signal + noise`. The feature is an AR(1) series
    with autocorrelation `phi`, and the symbols of a sector share part of it. So a portfolio that ignores the
    correlations bets mostly on a few sectors.
    """
    _check_settings(MAX_DAYS, bars, strength, seed, None, phi, FACTOR_VOLATILITIES[0])
    _check_symbols(symbols, bars)
    random = np.random.default_rng(seed)
    low, high = np.log(FACTOR_VOLATILITIES)
    volatility = np.exp(random.uniform(low, high, (symbols, 1)))
    in_sector = np.eye(SECTORS)[np.arange(symbols) % SECTORS]
    market_loadings, sector_loadings = random.uniform(*FACTOR_LOADINGS, (2, symbols, 1))
    loadings = np.hstack([market_loadings, sector_loadings * in_sector])
    specific = 1 - np.square(loadings).sum(axis=1, keepdims=True)

    own_signals = random.standard_normal((symbols, bars))
    sector_signals = random.standard_normal((SECTORS, bars))
    for series in (*own_signals, *sector_signals):
        _autoregress(float(phi), series)
    signal = math.sqrt(1 - SECTOR_SIGNAL) * own_signals + math.sqrt(SECTOR_SIGNAL) * in_sector @ sector_signals

    factor_noise = loadings @ random.standard_normal((1 + SECTORS, bars))
    noise = factor_noise + np.sqrt(specific) * random.standard_normal((symbols, bars))
    returns = volatility * (strength * _lagged_signal(signal, None) + noise)
    covariance = (loadings @ loadings.T + np.diagflat(specific)) * volatility * volatility.T
    return FactorMarket(
        _daily_panel(returns, volatility, signal, random), (volatility * strength * signal).T, covariance
    )


def _daily_panel(
    returns: np.ndarray, volatility: float | np.ndarray, feature: np.ndarray, random: np.random.Generator
) -> pd.DataFrame:
    """Return a table of daily bars with these (symbols, bars) returns, and these values of `feature_signal`."""
    symbols, bars = returns.shape
    dates = pd.bdate_range("2000-01-03", periods=bars, tz="UTC", unit="ns")
    digits = len(str(symbols))
    names = [f"S{number:0{digits}}" for number in range(1, symbols + 1)]
    return pd.DataFrame(
        {
            "timestamp": dates[np.tile(range(bars), symbols)],
            "symbol": pd.Categorical.from_codes(np.arange(symbols).repeat(bars), names),
            **{name: values.ravel() for name, values in _ohlcv(returns, volatility, random).items()},
            "feature_signal": feature.ravel(),
        }
    )


def true_signal(bars: pd.DataFrame, shape: str) -> np.ndarray:
    """Return the signal that predicts each next return in synthetic bars, recomputed from their feature columns.

    `shape` names the formula from features to signal that the bars were generated with, such as "single".
    """
    kind = SHAPES[shape]
    return kind.signal(bars[list(kind.features)].to_numpy().T)


def band_rule(signal: np.ndarray, threshold: float) -> np.ndarray:
    """Return targets that go long above the threshold, go short below its negative, and otherwise hold.

    With the right threshold, this is the best policy on a planted signal.
    """
    side = np.where(np.abs(signal) > threshold, np.sign(signal), np.nan)
    return pd.Series(side).ffill().fillna(0).to_numpy()


def _check_settings(
    max_bars: int, bars: int, strength: float, seed: int, flip_at: float | None, phi: float, volatility: float
) -> None:
    for name, value, low, high in (
        ("bars", bars, 2, max_bars),
        ("strength", strength, -2, 2),
        ("seed", seed, 0, 2**63),
        ("flip_at", flip_at or 0, 0, 1),
        ("phi", phi, 0, 0.9999),
        ("volatility", volatility, 1e-6, 0.05),
    ):
        if not low <= value <= high:
            raise InputError(f"Bad setting {name} = {value}: it must be from {low:,} to {high:,}.")


def _check_symbols(symbols: int, bars: int) -> None:
    if not 2 <= symbols <= MAX_PANEL_ROWS // bars:
        raise InputError(f"Bad setting symbols = {symbols}: it must be from 2 to {MAX_PANEL_ROWS // bars:,}.")


def _lagged_signal(signal: np.ndarray, flip_at: float | None) -> np.ndarray:
    """Return the signal delayed one bar along the last axis, and negated after the fraction `flip_at` of the bars."""
    bars = signal.shape[-1]
    flip_bar = bars if flip_at is None else flip_at * bars
    signs = np.where(np.arange(bars) >= flip_bar, -1.0, 1.0)
    return np.insert((signs * signal)[..., :-1], 0, 0.0, axis=-1)


def _ohlcv(returns: np.ndarray, volatility: float | np.ndarray, random: np.random.Generator) -> dict[str, np.ndarray]:
    """Return bars whose closes have these returns. Each opens at the previous close, with a random range and volume."""
    with np.errstate(over="ignore", under="ignore"):
        close = FIRST_PRICE * np.cumprod(1 + returns, axis=-1)
    if not 1e-250 < close.min() <= close.max() < 1e250:
        raise InputError("These prices would leave the range of a float. Ask for fewer bars or less volatility.")
    open_ = np.insert(close[..., :-1], 0, FIRST_PRICE, axis=-1)
    upper_wick, lower_wick = np.abs(random.normal(0, volatility / 2, (2, *returns.shape)))
    return {
        "open": open_,
        "high": np.maximum(open_, close) * (1 + upper_wick),
        "low": np.minimum(open_, close) * (1 - lower_wick),
        "close": close,
        "volume": random.lognormal(8, 0.5, returns.shape),
    }
