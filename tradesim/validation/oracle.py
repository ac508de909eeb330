"""An oracle benchmark for learners on synthetic data: the best threshold strategy that knows the true signal."""

from collections.abc import Iterable

import numpy as np

from tradesim.backtesting.scoring import score_policy
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import band_rule, true_signal
from tradesim.policies.actor import Targets


def best_band_bps(panel: Panel, settings: MarketSettings, thresholds: Iterable[float], shape: str = "single") -> float:
    """Return the net log return, in basis points per bar, of the best threshold rule on a synthetic market's signal.

    The rule takes the largest long or short of `positions` when the true signal passes a threshold, and holds it until
    the signal passes the opposite one. The best of `thresholds` is chosen with hindsight. `shape` is the kind of signal
    that the market was generated with.
    """
    simulation = Simulation.build(panel, settings, None)
    signal = true_signal(panel.frame, shape)
    short_flat_long = np.array([min(settings.positions), 0, max(settings.positions)])

    def return_bps(threshold: float) -> float:
        sides = band_rule(signal, threshold).astype(int)
        return score_policy(Targets(short_flat_long[sides + 1]), simulation, Period())["return_bps"]

    return max(map(return_bps, thresholds))
