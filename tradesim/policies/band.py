"""The no-trade band, and the conversion of a network's outputs into portfolio weights.

Under proportional costs, the best policy leaves a position alone while it is inside a band around the ideal one, and
otherwise trades to the band's nearer edge (Imaki et al., 2021). Where an order's cost grows faster than its size, as
with market impact, it trades only part of the way there at each decision (Gârleanu and Pedersen, 2013). That part is
the trading rate.

These functions use only arithmetic, `abs`, `clip` and `sum`, so this one implementation runs on scalars in compiled
kernels, on NumPy arrays, on torch tensors with gradients, and on the nodes of an ONNX graph.

Positions are scaled as in the observation: 1 is the largest of `positions` or, in a portfolio, the equal weight.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from tradesim.compiler.jit import rule, rule_by_types
from tradesim.engine.portfolio.weights import target_of_share
from tradesim.engine.settings import MarketSettings
from tradesim.market.forecast import ForecastRule

Values = Any  # a scalar in a kernel, a NumPy array, a torch tensor or an ONNX node


class NoTradeBand(NamedTuple):
    """The parameters of a no-trade band: the range around the ideal position within which a policy does not trade."""

    signal_gain: Values  # how far a forecast of 1 moves the band's centre
    half_width: Values  # how far the position may be from the centre without trading
    rate: Values = 1.0  # the fraction of the way to the band's edge that one decision trades: above 0, and up to 1

    @classmethod
    def from_rule(cls, forecast_rule: ForecastRule | None) -> Self:
        """Return the no-trade band implied by a forecast's trading threshold, risk aversion and trading rate.

        Trading to this band maximises `action_score`. For None, the band has zero width and ignores the forecast.
        """
        if forecast_rule is None:
            return cls(signal_gain=0.0, half_width=0.0)
        threshold, risk_aversion, rate = forecast_rule
        return cls(signal_gain=1 / (2 * risk_aversion), half_width=threshold / (2 * risk_aversion), rate=rate)

    @property
    def bars_to_trade(self) -> float:
        """Return about how many decisions the band takes to reach the position that a forecast of 1 asks for."""
        # Where the centre lies beyond the largest position, a small rate still makes large orders.
        return 1 / min(self.rate * max(self.signal_gain, 1.0), 1.0)


def clip(values: Values, low: Values, high: Values) -> Values:
    """Return the values limited to the range from `low` to `high`. Kernels can call this on scalars."""
    if isinstance(values, np.ndarray):  # on the small arrays of one decision, `ndarray.clip` is three times as slow
        return np.minimum(np.maximum(values, low), high)
    return values.clip(low, high)


@rule_by_types(clip)
def _clip_scalar(*_types: Any) -> Any:
    """Return the scalar implementation of `clip` that Numba compiles into kernels."""
    return lambda values, low, high: min(max(values, low), high)


@rule
def band_centre(band: NoTradeBand, score: Values, forecast: Values) -> Values:
    """Return the position that would be held if trading were free, which is the centre of the no-trade band.

    It is `score`, the policy network's output, plus the return forecast times the band's gain.
    """
    return score + band.signal_gain * forecast


@rule
def band_edges(band: NoTradeBand, centre: Values) -> tuple[Values, Values]:
    """Return the lowest and the highest position that are close enough to the centre to be left alone."""
    return centre - band.half_width, centre + band.half_width


@rule
def nearest_in_band(position: Values, lower: Values, upper: Values) -> Values:
    """Return `position` itself if it is between the band's edges, and otherwise the nearer edge."""
    return clip(position, lower, upper)


@rule
def trade_toward(position: Values, target: Values, rate: Values) -> Values:
    """Return the position after trading the fraction `rate` of the way to `target`."""
    # In this form, a rate of 1 gives exactly the target, and a position that equals its target stays exactly as it is.
    return target + (1 - rate) * (position - target)


@rule
def next_position(band: NoTradeBand, position: Values, score: Values, forecast: Values) -> Values:
    """Return `position` unchanged if it is inside the no-trade band, and otherwise move it toward the nearer edge.

    The band is centred on `score`, the policy network's output, plus the scaled return forecast.
    """
    lower, upper = band_edges(band, band_centre(band, score, forecast))
    return trade_toward(position, nearest_in_band(position, lower, upper), band.rate)


@rule
def rule_position(band: NoTradeBand, position: Values, forecast: Values, low: float, high: float) -> Values:
    """Return the next position under a no-trade band centred on the forecast alone, clipped to `low` and `high`."""
    return clip(next_position(band, position, 0.0, forecast), low, high)


@rule
def action_score(
    target: Values, position: Values, forecast: Values, threshold: float, risk_aversion: float, rate: float
) -> Values:
    """Return the mean-variance utility, net of trading costs, of moving from `position` to `target`.

    It is the target's forecast return, less a quadratic risk penalty and the cost of the order. An order of size d
    costs `threshold` × d, plus the multiple of d² under which it is best to trade at `rate`. The utility is divided by
    the cost of trading a position of 1.
    """
    quadratic_cost = risk_aversion * (1 - rate) / rate
    unit_cost = threshold + quadratic_cost
    quadratic_share = quadratic_cost / unit_cost
    size = abs(target - position)
    order_cost = size * ((1 - quadratic_share) + quadratic_share * size)
    return target * (forecast - risk_aversion * target) / unit_cost - order_cost


def shares_to_targets(settings: MarketSettings, shares: Values, listed: Values) -> Values:
    """Convert (..., symbols) positions from multiples of the equal weight to the target weights that an env takes.

    `listed` is 1 for each symbol that can be held, and else 0. Each target is clipped to the settings' weight limits.
    """
    low, high = settings.weight_range
    return clip(shares * target_of_share(settings, count_listed(listed)), low, high)


def count_listed(listed: Values) -> Values:
    """Return the number of tradable symbols, as (..., 1), with a minimum of 1 to avoid division by zero."""
    return clip(listed.sum(-1, keepdims=True), 1.0, math.inf)
