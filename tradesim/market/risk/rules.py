"""The risk model's arithmetic for kernels, on the CPU and on CUDA."""

import math
from typing import Any

from tradesim.compiler.jit import rule


@rule
def predicted_variance(weights: Any, volatility: Any, loadings: Any, specific: Any) -> float:
    """Return the yearly variance that the risk model predicts for a portfolio's weights. A NaN weight counts as 0.

    The last three arguments are the `RiskModel`'s arrays at one time, with the symbols along their first axis.
    """
    variance = 0.0
    for symbol in range(len(weights)):
        risk = _own_risk(weights[symbol], volatility[symbol])
        variance += risk * risk * specific[symbol]

    # A rule cannot allocate an array of exposures, so it adds up four factors at a time.
    for factor in range(0, loadings.shape[1], 4):
        first = second = third = fourth = 0.0
        for symbol in range(len(weights)):
            risk = _own_risk(weights[symbol], volatility[symbol])
            first += risk * loadings[symbol, factor]
            second += risk * loadings[symbol, factor + 1]
            third += risk * loadings[symbol, factor + 2]
            fourth += risk * loadings[symbol, factor + 3]
        variance += first * first + second * second + third * third + fourth * fourth
    return variance


@rule
def _own_risk(weight: float, volatility: float) -> float:
    """Return the yearly volatility that one position would have alone, with the sign of its weight."""
    return 0.0 if math.isnan(weight) else weight * volatility
