"""One network for all of a portfolio's symbols. It sees the mean of their observations, and then one symbol's own."""

import numpy as np

from tradesim.compiler.jit import compiled
from tradesim.engine.portfolio.weights import target_of_share
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Array
from tradesim.policies.network import Network, choose


@compiled(_nrt=False)
def _decide(network: Network, means: Array, rows: Array, scratch: Array, memory: Array, shares: Array) -> None:
    for symbol, row in enumerate(rows):
        for at in range(row.size):
            scratch[0, at], scratch[0, row.size + at] = means[at], row[at]
        shares[symbol] = choose(network, scratch, memory)


def best_targets(network: Network, settings: MarketSettings, observation: np.ndarray) -> np.ndarray:
    """For (symbols, size) of scaled values. NaN where a score is not finite."""
    listed, targets = observation[:, network.listed_at] != 0, np.zeros(len(observation))
    if len(rows := observation[listed]):
        means, shares = rows.mean(axis=0, dtype=np.float64), np.empty(len(rows))  # wide, so order leaves no trace
        _decide(network, means, rows, network.scratch(), network.blank_memory(), shares)
        targets[listed] = shares * target_of_share(settings, len(rows))
    return targets.clip(*settings.weight_range)
