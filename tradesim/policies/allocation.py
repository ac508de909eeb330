"""Turns a signal for each symbol into a portfolio's positions, allowing for volatilities, correlations and costs.

A signal is a symbol's forecast return per unit of its own volatility, plus any correction from a network. The portfolio
with the highest Sharpe ratio holds risk in proportion to the signals times the inverse of the correlation matrix.

Like `band.py`, this uses only arithmetic, sums and matrix products. So one implementation serves every learner, on
NumPy arrays, on torch tensors with gradients, and on the nodes of an ONNX graph. The functions that are marked `@rule`
also run in a CUDA kernel, on one symbol's values in each thread. It has its own `sum_over_symbols` and
`through_factors`.

Arrays are (..., symbols), and positions are in equal shares, as they are observed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tradesim.compiler.jit import rule
from tradesim.engine.settings import MarketSettings
from tradesim.market.indicators import FEATURE_LIMIT
from tradesim.policies.band import NoTradeBand, Values, band_centre, clip, count_listed, nearest_in_band, trade_toward

MIN_RELATIVE_VOLATILITY = 0.05  # of the symbols' mean. A calmer symbol is sized as if it had this much
BAND_EXPONENT = 1 / 3  # The best no-trade band widens with the cube root of the cost per unit of risk.
NEGLIGIBLE = 1e-9  # keeps divisors above 0

Invert = Callable[[Values], Values]  # from (..., factors, factors) matrices M to the inverses of I + M


class Allocation:
    """Gives each listed symbol a position in proportion to its signal. It serves policies that observe no risk model.

    `listed` is 1 for a symbol that can be held, and 0 for any other.
    """

    def __init__(self, settings: MarketSettings, listed: Values) -> None:
        self.listed = listed
        self.unit: Values = 1.0  # the position that a signal of 1 asks for, before correlations are allowed for
        self.band_unit: Values = 1.0  # the same for the half-width of the no-trade band
        self.lowest: Values = settings.target_range[0] * settings.position_scale
        self.highest: Values = settings.target_range[1] * settings.position_scale

    def centres(self, signals: Values) -> Values:
        """Return the positions that would be held if trading were free."""
        return signals

    def edges(self, centres: Values, half_width: Values) -> tuple[Values, Values]:
        """Return the lowest and the highest positions that are close enough to the centres to be left alone."""
        return _edges(self, centres, half_width)

    def next_shares(self, band: NoTradeBand, scores: Values, positions: Values, forecasts: Values) -> Values:
        """Return each symbol's next position under the no-trade band, given the network's scores and the forecasts."""
        return shares_toward(self, band, self.centres(band_centre(band, scores, forecasts)), positions)


@rule
def _edges(allocation: Any, centres: Values, half_width: Values) -> tuple[Values, Values]:
    width = half_width * allocation.band_unit
    return centres - width, centres + width


@rule
def shares_toward(allocation: Any, band: NoTradeBand, centres: Values, positions: Values) -> Values:
    """Return each symbol's next position under a no-trade band with these centres, within the allocation's bounds."""
    lower, upper = _edges(allocation, centres, band.half_width)
    nearest = nearest_in_band(positions, lower, upper)
    return clip(trade_toward(positions, nearest, band.rate), allocation.lowest, allocation.highest) * allocation.listed


def invert_with_numpy(matrices: np.ndarray) -> np.ndarray:
    """Return the inverse of I + M for each matrix M."""
    return np.linalg.inv(np.eye(matrices.shape[-1]) + matrices)


class RiskAllocation(Allocation):
    """Sizes each position by its symbol's volatility, and spreads the risk by the symbols' correlations.

    `volatility` is (..., symbols), and `loadings` is the risk model's (..., symbols, factors) correlation loadings.
    Every correlation is first multiplied by `correlation_kept`.
    """

    def __init__(
        self,
        settings: MarketSettings,
        listed: Values,
        volatility: Values,
        loadings: Values,
        correlation_kept: float,
        invert: Invert = invert_with_numpy,
    ) -> None:
        super().__init__(settings, listed)
        count = count_listed(listed)
        volatility = volatility * listed
        relative_volatility = _ratio(volatility * count, sum_over_symbols(volatility))
        calmness = listed / clip(relative_volatility, MIN_RELATIVE_VOLATILITY, math.inf)
        capital = _ratio(calmness * count, sum_over_symbols(calmness))  # that a unit of risk takes; its mean is 1

        self.unit = listed if settings.sized_by_risk else capital  # under `vol_target`, the simulator sizes by risk
        self.band_unit = self.unit * capital**BAND_EXPONENT
        shorts_allowed = self.lowest / self.highest
        self.highest = clip(self.highest * self.unit, 0.0, FEATURE_LIMIT)  # a larger position could not be observed
        self.lowest = shorts_allowed * self.highest

        # The shrunk correlation matrix is a diagonal plus a few factors, so the Woodbury identity inverts it.
        explained = (loadings * loadings).sum(-1)
        self.precision = listed / (1 - correlation_kept * explained)
        self.weighted_loadings = loadings * self.precision[..., None]
        overlaps = loadings.swapaxes(-1, -2) @ self.weighted_loadings
        self.inverse = correlation_kept * invert(correlation_kept * overlaps)

        self.hedges: list[tuple[Values, Values]] = []
        if settings.is_neutral("max_net"):
            self._keep_neutral_to(capital)
        if settings.is_neutral("max_beta"):
            factor_exposures = _times(loadings.swapaxes(-1, -2), volatility)  # of an equally weighted portfolio
            covariances = _times(loadings, factor_exposures) + (1 - explained) * volatility
            self._keep_neutral_to(_ratio(covariances * listed, sum_over_symbols(volatility)))

    def centres(self, signals: Values) -> Values:
        """Return the positions that would be held if trading were free."""
        return risk_centres(self, signals)

    def risks(self, signals: Values) -> Values:
        """Return each symbol's risk in the best portfolio for these signals, on a scale that is linear in them."""
        return _solve(self, _neutral(self, signals))

    def _keep_neutral_to(self, exposures: Values) -> None:
        """Make the sum of each symbol's risk times its entry in `exposures` 0, at the least loss of Sharpe ratio."""
        exposures = _neutral(self, exposures)
        hedge = _solve(self, exposures)
        self.hedges.append((exposures, _ratio(hedge, sum_over_symbols(hedge * exposures))))


@rule
def risk_centres(allocation: Any, signals: Values) -> Values:
    """Return the positions that a `RiskAllocation` would hold for these signals if trading were free.

    Correlations change how the risk is divided, and not how large the positions are in all. So a policy's size does not
    depend on how many symbols it trades.
    """
    signals = _neutral(allocation, signals * allocation.listed)
    risks = _solve(allocation, signals)
    return risks * _ratio(sum_over_symbols(abs(signals)), sum_over_symbols(abs(risks))) * allocation.unit


@rule
def _solve(allocation: Any, values: Values) -> Values:
    """Return the values multiplied by the inverse of the listed symbols' shrunk correlation matrix."""
    shared = through_factors(allocation.weighted_loadings, allocation.inverse, values)
    return values * allocation.precision - shared


@rule
def _neutral(allocation: Any, signals: Values) -> Values:
    """Return the signals less the parts that would give the portfolio a forbidden exposure, such as net or beta."""
    for exposures, hedge in allocation.hedges:
        signals = signals - exposures * sum_over_symbols(hedge * signals)
    return signals


def through_factors(loadings: Values, matrix: Values, values: Values) -> Values:
    """Return L M Lᵀ v, for (..., symbols, factors) loadings L, a (..., factors, factors) matrix M and the values v."""
    factor_values = _times(loadings.swapaxes(-1, -2), values)
    return _times(loadings, _times(matrix, factor_values))


def _times(matrices: Values, vectors: Values) -> Values:
    """Return the product of (..., rows, columns) matrices and (..., columns) vectors."""
    return (matrices @ vectors[..., None]).sum(-1)


def sum_over_symbols(values: Values) -> Values:
    """Return the sum over the symbols, keeping that axis."""
    return values.sum(-1, keepdims=True)


@rule
def _ratio(values: Values, total: Values) -> Values:
    """Return `values` divided by `total`, which is not negative, and is 0 only if they are all 0."""
    return values / (total + NEGLIGIBLE)
