"""Policies that need no training, as a target for each bar."""

import zlib
from collections.abc import Callable

import numpy as np

from tradesim.engine.simulation import Simulation

MOMENTUM_BARS = 20


def _long(simulation: Simulation) -> float:
    """Fully invested, without leverage. Units have no such size, so the largest on offer stands in."""
    settings = simulation.settings
    return 1.0 if settings.sizing == "equity" or max(settings.positions) <= 0 else max(settings.positions)


def flat(simulation: Simulation, symbol: int, rows: range, seed: int) -> np.ndarray:
    return np.zeros(len(rows))


def buy_and_hold(simulation: Simulation, symbol: int, rows: range, seed: int) -> np.ndarray:
    return np.full(len(rows), _long(simulation))


def momentum(simulation: Simulation, symbol: int, rows: range, seed: int) -> np.ndarray:
    """Long after a rise over the last 20 bars and short after a fall, at the extremes of `positions`."""
    close, now = simulation.pool.column("close"), np.arange(rows.start, rows.stop)
    then = np.where(now - MOMENTUM_BARS >= simulation.pool.bounds[symbol], now - MOMENTUM_BARS, now)
    reach = (0.0, *simulation.settings.positions)
    return np.array([min(reach), 0.0, max(reach)])[np.sign(close[now] - close[then]).astype(int) + 1]


def random(simulation: Simulation, symbol: int, rows: range, seed: int) -> np.ndarray:
    """A fresh draw from `positions` at every bar."""
    generator = np.random.default_rng([seed, zlib.crc32(simulation.pool.symbols[symbol].encode())])
    return generator.choice(simulation.settings.positions, len(rows))


BASELINES: dict[str, Callable[[Simulation, int, range, int], np.ndarray]] = {
    "flat": flat,
    "buy-and-hold": buy_and_hold,
    "momentum": momentum,
    "random": random,
}
