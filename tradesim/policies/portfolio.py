"""Computes portfolio targets by applying one shared network to each symbol.

The network's input is the mean observation across symbols, concatenated with that symbol's own observation.
"""

import math

import numpy as np

from tradesim.compiler.jit import compiled
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Array
from tradesim.policies.band import scores_to_shares, shares_to_targets
from tradesim.policies.network import Network
from tradesim.policies.trunk import Trunk, run_trunk, score_row


def portfolio_targets(network: Network, settings: MarketSettings, observation: Array, listed: Array) -> Array:
    """Return each symbol's target for a scaled (symbols, values) observation, or NaN where its score is not finite.

    `listed` is True for the symbols that can be held. The others get a target of 0.
    """
    trunk, head = network
    scores = np.zeros(len(observation))
    means = np.zeros(observation.shape[1])
    _score_symbols(trunk, observation, listed, means, network.scratch(), network.blank_memory(), scores)

    positions = observation[:, head.position_index].astype(np.float64)
    forecasts = observation[:, head.forecast_index].astype(np.float64)
    listed = listed.astype(np.float64)
    shares = scores_to_shares(head.band, settings, scores, positions, forecasts, listed)
    # Positions are observed in float32. Rounded alike, a share that is kept asks for the same target again.
    shares = shares.astype(np.float32).astype(np.float64)
    return shares_to_targets(settings, shares, listed) + 0.0  # the sum turns an unlisted symbol's −0 into 0


@compiled(_nrt=False)
def _score_symbols(
    trunk: Trunk, observation: Array, listed: Array, means: Array, scratch: Array, memory: Array, scores: Array
) -> None:
    """Write the network's score for each tradable (`listed`) symbol into `scores`, or NaN if it is not finite.

    `means` is a zeroed buffer for the mean observation across symbols. It is float64, so that the order of summation
    does not affect the network's float32 input.
    """
    symbols, size = observation.shape
    listed_count = 0
    for symbol in range(symbols):
        if listed[symbol]:
            listed_count += 1
            for column in range(size):
                means[column] += observation[symbol, column]
    for column in range(size):
        means[column] /= max(listed_count, 1)

    for symbol in range(symbols):
        if listed[symbol]:
            for column in range(size):
                scratch[0, column] = means[column]
                scratch[0, size + column] = observation[symbol, column]
            is_finite = run_trunk(trunk, scratch, memory)
            scores[symbol] = scratch[score_row(trunk), 0] if is_finite else math.nan
