"""Turns a signal for each symbol into a portfolio's positions, allowing for volatilities, correlations and costs.

A signal is a symbol's forecast return per unit of its own volatility, plus any correction from a network. The portfolio
with the highest Sharpe ratio holds risk in proportion to the signals times the inverse of the correlation matrix.

Like `band.py`, this uses only arithmetic, sums and matrix products. So one implementation serves every learner, on
NumPy arrays, on torch tensors with gradients, and on the nodes of an ONNX graph.

Arrays are (..., symbols), and positions are in equal shares, as they are observed.
"""

import math
from collections.abc import Callable

import numpy as np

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
        width = half_width * self.band_unit
        return centres - width, centres + width

    def next_shares(self, band: NoTradeBand, scores: Values, positions: Values, forecasts: Values) -> Values:
        """Return each symbol's next position under the no-trade band, given the network's scores and the forecasts."""
        centres = self.centres(band_centre(band, scores, forecasts))
        nearest = nearest_in_band(positions, *self.edges(centres, band.half_width))
        return clip(trade_toward(positions, nearest, band.rate), self.lowest, self.highest) * self.listed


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
        calmness = listed / clip(_ratio(volatility * count, _total(volatility)), MIN_RELATIVE_VOLATILITY, math.inf)
        capital = _ratio(calmness * count, _total(calmness))  # that a unit of risk takes; its mean is 1

        self.unit = listed if settings.sized_by_risk else capital  # under `vol_target`, the simulator sizes by risk
        self.band_unit = self.unit * capital**BAND_EXPONENT
        shorts_allowed = self.lowest / self.highest
        self.highest = clip(self.highest * self.unit, 0.0, FEATURE_LIMIT)  # a larger position could not be observed
        self.lowest = shorts_allowed * self.highest

        # The shrunk correlation matrix is a diagonal plus a few factors, so the Woodbury identity inverts it.
        explained = (loadings * loadings).sum(-1)
        self._precision = listed / (1 - correlation_kept * explained)
        self._weighted_loadings = loadings * self._precision[..., None]
        overlaps = loadings.swapaxes(-1, -2) @ self._weighted_loadings
        self._inverse = correlation_kept * invert(correlation_kept * overlaps)

        self._hedges: list[tuple[Values, Values]] = []
        if settings.is_neutral("max_net"):
            self._keep_neutral_to(capital)
        if settings.is_neutral("max_beta"):
            factor_exposures = _times(loadings.swapaxes(-1, -2), volatility)  # of an equally weighted portfolio
            covariances = _times(loadings, factor_exposures) + (1 - explained) * volatility
            self._keep_neutral_to(_ratio(covariances * listed, _total(volatility)))

    def centres(self, signals: Values) -> Values:
        """Return the positions that would be held if trading were free.

        Correlations change how the risk is divided, and not how large the positions are in all. So a policy's size does
        not depend on how many symbols it trades.
        """
        signals = self._neutral(signals * self.listed)
        risks = self._solve(signals)
        return risks * _ratio(_total(abs(signals)), _total(abs(risks))) * self.unit

    def risks(self, signals: Values) -> Values:
        """Return each symbol's risk in the best portfolio for these signals, on a scale that is linear in them."""
        return self._solve(self._neutral(signals))

    def _solve(self, values: Values) -> Values:
        """Return the values multiplied by the inverse of the listed symbols' shrunk correlation matrix."""
        factor_values = _times(self._inverse, _times(self._weighted_loadings.swapaxes(-1, -2), values))
        return values * self._precision - _times(self._weighted_loadings, factor_values)

    def _neutral(self, signals: Values) -> Values:
        """Return the signals without the parts that would give the portfolio an exposure that it must not have."""
        for exposures, hedge in self._hedges:
            signals = signals - exposures * _total(hedge * signals)
        return signals

    def _keep_neutral_to(self, exposures: Values) -> None:
        """Make the sum of each symbol's risk times its entry in `exposures` 0, at the least loss of Sharpe ratio."""
        exposures = self._neutral(exposures)
        hedge = self._solve(exposures)
        self._hedges.append((exposures, _ratio(hedge, _total(hedge * exposures))))


def _times(matrices: Values, vectors: Values) -> Values:
    """Return the product of (..., rows, columns) matrices and (..., columns) vectors."""
    return (matrices @ vectors[..., None]).sum(-1)


def _total(values: Values) -> Values:
    """Return the sum over the symbols, keeping that axis."""
    return values.sum(-1, keepdims=True)


def _ratio(values: Values, total: Values) -> Values:
    """Return `values` divided by `total`, which is not negative, and is 0 only if they are all 0."""
    return values / (total + NEGLIGIBLE)
