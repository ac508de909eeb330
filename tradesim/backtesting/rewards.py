"""Sums the reward's components, which a backtest stores at each step, into that step's reward."""

import numpy as np

from tradesim.compiler.jit import compiled
from tradesim.engine.custom_reward import not_finite
from tradesim.engine.reward import sum_rewards
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Array, Market


def rewards_from_terms(simulation: Simulation, terms: np.ndarray) -> np.ndarray:
    """Return each step's reward as the weighted sum of its components in `terms`.

    This overwrites `terms`, so call it only once for each array.
    """
    rewards = np.empty(terms.shape[-1])
    _sum_rewards(simulation.market, terms, rewards)
    if simulation.variant.custom_reward:
        is_finite = np.isfinite(rewards)
        if not is_finite.all():
            raise not_finite(simulation.variant, terms[:, :, is_finite.argmin()])
    return rewards


@compiled(_nrt=False)
def _sum_rewards(market: Market, terms: Array, rewards: Array) -> None:
    """Write the weighted sum of each step's reward components (`terms`) into `rewards`."""
    sum_rewards(market, terms, 0, rewards.size, rewards)
