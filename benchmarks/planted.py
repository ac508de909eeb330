"""Train on a planted-signal market, and judge on fresh bars beside the best band rule."""

from functools import cache

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.evaluation.scoring import judge
from tradesim.market.periods import Period
from tradesim.market.pool import Pool
from tradesim.market.synthetic import planted_signal
from tradesim_agents.experiments.yardstick import best_band_bps
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import divide, observed
from tradesim_agents.training.settings import TrainSettings

TRAINING_BARS = FRESH_BARS = 1_000_000
FRESH_SEED = 2026  # defaults were tuned on other seeds than this one and those that train here
STEPS = {"ppo": 10_000_000, "dqn": 3_000_000}
# Name: (the market, its fee).
MARKETS = {
    "0.15": ({"strength": 0.15}, 5),
    "0.05": ({"strength": 0.05}, 5),
    "fast": ({"strength": 0.15, "phi": 0.9, "volatility": 0.01}, 10),
    "noise": ({"strength": 0}, 5),
}


@cache
def fresh(market):
    """Bars that no run trains on, and the best band rule's mean log return on them, in basis points."""
    shape, fee_bps = MARKETS[market]
    pool = Pool(planted_signal(FRESH_BARS, seed=FRESH_SEED, **shape))
    return pool, best_band_bps(pool, MarketSettings.parse({"fee_bps": fee_bps}), np.arange(0, 1.21, 0.05))


def prepare(market, algo, seed, parent=None, **changes):
    """Each seed has its own bars, enough for the default split to leave a million for training."""
    shape, fee_bps = MARKETS[market]
    settings = TrainSettings.parse({"algo": algo, "seed": seed, "steps": STEPS[algo], "fee_bps": fee_bps}, changes)
    simulation = observed(Pool(planted_signal(int(TRAINING_BARS / 0.7) + 84, seed=seed, **shape)), settings, parent)
    splits = divide(simulation, settings)
    return Problem.of(simulation, splits.train, splits.validation, parent), settings


def score(market, policy):
    pool, band_bps = fresh(market)
    result = judge(policy, Simulation.build(pool, policy.settings, policy.layout), Period())
    return {**result, "band_bps": band_bps, "share": result["return_bps"] / band_bps if band_bps > 0.5 else None}
