"""Policies that need no training, as a target for each bar."""

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan

MOMENTUM_BARS, TREND_BARS = 20, 256


def _long(simulation: Simulation) -> float:
    """Fully invested, without leverage. Units have no such size, so the largest on offer stands in."""
    settings = simulation.settings
    return 1.0 if settings.sizing == "equity" or max(settings.positions) <= 0 else max(settings.positions)


def flat(now: DecisionContext, seed: int) -> np.ndarray:
    return np.zeros(len(now.rows))


def buy_and_hold(now: DecisionContext, seed: int) -> np.ndarray:
    return np.full(len(now.rows), _long(now.simulation))


def _following(bars: int, now: DecisionContext, seed: int) -> np.ndarray:
    """Long after a rise over the last bars and short after a fall, at the extremes of `positions`."""
    close, rows = now.simulation.panel.column("close"), np.arange(now.rows.start, now.rows.stop)
    then = np.where(rows - bars >= now.simulation.panel.bounds[now.symbol], rows - bars, rows)
    reach = (0.0, *now.simulation.settings.positions)
    return np.array([min(reach), 0.0, max(reach)])[np.sign(close[rows] - close[then]).astype(int) + 1]


def random(now: DecisionContext, seed: int) -> np.ndarray:
    """A fresh draw from `positions` at every bar."""
    generator = np.random.default_rng([seed, zlib.crc32(now.simulation.panel.symbols[now.symbol].encode())])
    return generator.choice(now.simulation.settings.positions, len(now.rows))


BASELINES: dict[str, Callable[[DecisionContext, int], np.ndarray]] = {
    "flat": flat,
    "buy-and-hold": buy_and_hold,
    "momentum": partial(_following, MOMENTUM_BARS),
    "trend": partial(_following, TREND_BARS),
    "random": random,
}


class Baseline(Actor):
    def __init__(self, name: str, seed: int = 0) -> None:
        self.targets, self.seed = BASELINES[name], seed

    def plan(self, now: DecisionContext) -> TargetPlan:
        return TargetPlan(self.targets(now, self.seed))
