"""Portfolios that need no training. Each gives (slots, symbols) of equal shares, from its symbols' latest rows."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from tradesim.backtesting.baselines import TREND_BARS
from tradesim.engine.simulation import Simulation
from tradesim.market.volatility import volatilities
from tradesim.policies.actor import Actor, DecisionContext, TargetPlan

MOMENTUM_BARS = 128


def _listed(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    return 1.0 * (latest >= 0)


def _flat(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    return np.zeros(latest.shape)


def _buy_and_hold(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    """Under `vol_target` there is no size to buy at first, and holding means being resized."""
    shares = _listed(simulation, latest, seed)
    shares[len(shares) if simulation.settings.vol_target else 1 :] = np.nan
    return shares


def _inverse_volatility(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    if simulation.settings.vol_target:  # which divides by it already
        return _listed(simulation, latest, seed)
    volatility = volatilities(simulation.panel)
    return _filling(np.divide(1, volatility, out=np.zeros(len(volatility)), where=volatility > 0)[latest], latest)


def _returns(simulation: Simulation, latest: np.ndarray, bars: int) -> np.ndarray:
    """NaN without that many bars."""
    close, known = simulation.panel.column("close"), latest - bars >= simulation.panel.bounds[:-1]
    earlier = np.where(known, close[np.where(known, latest - bars, latest)], np.nan)
    return close[latest] / earlier - 1


def _momentum(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    """Long the symbols that have done better than the middle one, and short the rest, in proportion to their rank."""
    ranks = pd.DataFrame(_returns(simulation, latest, MOMENTUM_BARS)).rank(axis=1)
    centred = ranks.sub(ranks.mean(axis=1), axis=0).fillna(0).to_numpy()
    return _filling(centred.clip(min=0) if simulation.settings.long_only else centred, latest)


def _trend(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    return np.nan_to_num(np.sign(_returns(simulation, latest, TREND_BARS)))


def _random(simulation: Simulation, latest: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).choice([-1.0, 0.0, 1.0], latest.shape)


def _filling(sizes: np.ndarray, latest: np.ndarray) -> np.ndarray:
    """Scaled to as many shares as there are symbols."""
    sizes, count = sizes * (latest >= 0), np.count_nonzero(latest >= 0, axis=1, keepdims=True)
    total = np.abs(sizes).sum(axis=1, keepdims=True)
    return sizes * np.divide(count, total, out=np.zeros(total.shape), where=total > 0)


ALLOCATIONS: dict[str, Callable[[Simulation, np.ndarray, int], np.ndarray]] = {
    "flat": _flat,
    "buy-and-hold": _buy_and_hold,
    "equal-weight": _listed,
    "inverse-volatility": _inverse_volatility,
    "momentum": _momentum,
    "trend": _trend,
    "random": _random,
}


class Allocation(Actor):
    """It is fully invested, without leverage. Under `vol_target` a share is a target of 1."""

    def __init__(self, name: str, seed: int = 0) -> None:
        self.shares, self.seed = ALLOCATIONS[name], seed

    def plan(self, now: DecisionContext) -> TargetPlan:
        market, slots = now.simulation.market, slice(now.rows.start, now.rows.stop)
        targets = self.shares(now.simulation, market.rows[slots], self.seed)
        if not now.simulation.settings.vol_target:
            targets /= market.slots["listed"][slots, None]
        return TargetPlan(np.where(now.due[:, None], targets, np.nan))
