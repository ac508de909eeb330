"""Train on a planted-signal market, and judge on fresh bars beside the best band rule."""

from functools import cache

import numpy as np

from tradesim.backtesting.scoring import score_policy
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal
from tradesim.validation.oracle import best_band_bps
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings

FRESH_BARS, FRESH_SEED = 1_000_000, 2026  # defaults were tuned on other seeds than this one and those that train here
MILLION = int(1_000_000 / 0.7) + 84  # enough for the default split to leave a million for training
FEW = {"strength": 0.1, "phi": 0.93, "volatility": 0.003}
# Name: (the market, its fee, its bars).
MARKETS = {
    "one": (FEW | {"shape": "one"}, 3, 3000),
    "many": (FEW | {"shape": "many"}, 3, 5000),
    "product": (FEW | {"shape": "product"}, 3, 10_000),
    "costs": (FEW | {"shape": "costs"}, 3, 100_000),
    "short noise": (FEW | {"shape": "one", "strength": 0}, 3, 3000),
    "300,000": ({"strength": 0.15}, 5, 300_000),
    "0.15": ({"strength": 0.15}, 5, MILLION),
    "0.05": ({"strength": 0.05}, 5, MILLION),
    "fast": ({"strength": 0.15, "phi": 0.9, "volatility": 0.01}, 10, MILLION),
    "noise": ({"strength": 0}, 5, MILLION),
}
MILLION_STEPS = {"ppo": 10_000_000, "dqn": 3_000_000}


@cache
def fresh(market, bars=FRESH_BARS):
    """Bars that no run trains on, and the best band rule's mean log return on them, in basis points."""
    kind, fee_bps, _ = MARKETS[market]
    panel, settings = Panel(planted_signal(bars, seed=FRESH_SEED, **kind)), MarketSettings(fee_bps=fee_bps)
    return panel, best_band_bps(panel, settings, np.arange(0, 1.51, 0.05), kind.get("shape", "single"))


def prepare(market, algo, seed, parent=None, **changes):
    """Each seed has its own bars."""
    kind, fee_bps, bars = MARKETS[market]
    steps = {"steps": MILLION_STEPS[algo]} if bars == MILLION and algo in MILLION_STEPS else {}
    settings = TrainSettings.parse({"algo": algo, "seed": seed, "fee_bps": fee_bps}, steps, changes)
    simulation = prepare_simulation(Panel(planted_signal(bars, seed=seed, **kind)), settings, parent)
    splits = split_periods(simulation, settings)
    return Problem.of(simulation, splits.train, splits.validation, parent), settings


def score(market, policy):
    panel, band_bps = fresh(market)
    result = score_policy(policy, Simulation.build(panel, policy.settings, policy.layout), Period())
    return {**result, "band_bps": band_bps, "share": result["return_bps"] / band_bps if band_bps > 0.5 else None}
