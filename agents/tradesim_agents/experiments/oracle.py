"""The yardstick on a planted-signal market: what the best band rule earns there."""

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
    """Mean log return a bar, at the threshold that proves best, trading the extremes of `positions`."""
    simulation, signal = Simulation.build(panel, settings, None), true_signal(panel.frame, shape)
    levels = np.array([min(settings.positions), 0, max(settings.positions)])
    rules = (Targets(levels[band_rule(signal, threshold).astype(int) + 1]) for threshold in thresholds)
    return max(score_policy(rule, simulation, Period())["return_bps"] for rule in rules)
