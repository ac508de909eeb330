"""The band that suits a forecast, and what the rule can then expect to keep of it."""

from typing import NamedTuple

import numpy as np

from tradesim.compiling import compiled
from tradesim.policies.network import rule_score

BANDS = (0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)


class Frictions(NamedTuple):
    """What the largest position loses, in ordinary moves."""

    cost: float  # to an order
    drag: float  # to each bar's variance, in growth


class Band(NamedTuple):
    width: float  # this and the next are as `Forecast` has them
    risk: float
    kept: float  # the share of what the forecast would earn without frictions


@compiled(_nrt=False)
def _follow(forecast: np.ndarray, targets: np.ndarray, band: float, risk: float) -> tuple[float, float]:
    """What the rule is forecast to earn less its risk, and how much it trades."""
    position, earned, traded = 0.0, 0.0, 0.0
    for value in forecast:
        best, top = position, -np.inf
        for target in targets:
            score = rule_score(target, position, value, band, risk)
            if score > top:
                best, top = target, score
        earned += best * (value - risk * best)
        traded += abs(best - position)
        position = best
    return earned, traded


def best_band(forecast: np.ndarray, slope: float, frictions: Frictions, targets: np.ndarray) -> Band:
    """For the forecast of consecutive bars, each unit of which is worth `slope` a bar. The largest target is 1.

    Positions are valued by the forecast and not by the returns, whose noise would choose the band.
    """
    free = slope * np.maximum(targets.min() * forecast, targets.max() * forecast).sum()
    if slope <= 0 or free <= 0:
        return Band(1.0, 1.0, 0.0)
    risk = max(frictions.drag / slope, 1e-6)
    nets = np.array([_follow(forecast, targets, band, risk) for band in BANDS]) @ (slope, -frictions.cost)
    return Band(BANDS[nets.argmax()], risk, max(nets.max(), 0) / free)
