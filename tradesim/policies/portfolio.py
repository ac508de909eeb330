"""Computes portfolio targets by applying one shared network to each symbol.

The network's input is the mean observation across symbols, concatenated with that symbol's own observation.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler.jit import compiled
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Array
from tradesim.market.features import Layout
from tradesim.policies.allocation import Allocation, Invert, RiskAllocation, invert_with_numpy
from tradesim.policies.band import Values, shares_to_targets
from tradesim.policies.network import Network
from tradesim.policies.trunk import Trunk, run_trunk, score_row


class ObservationReader(NamedTuple):
    """Finds what a portfolio's policy needs in an observation. Its first fields index one symbol's values."""

    inputs: np.ndarray  # the values that the network sees
    listed: int
    risk: slice | None  # the volatility, and then the factor loadings
    correlation_kept: float

    @classmethod
    def of(cls, layout: Layout) -> Self:
        """Return the reader of observations with this layout."""
        index = {name: column for column, name in enumerate(layout.observed)}
        risk = slice(index[layout.risk[0]], index[layout.risk[-1]] + 1) if layout.risk else None
        inputs = np.array([index[name] for name in layout.network_inputs])
        return cls(inputs, index["listed"], risk, layout.correlation_kept)

    def allocation(
        self, settings: MarketSettings, observation: Values, invert: Invert = invert_with_numpy
    ) -> Allocation:
        """Return the allocation for a (..., symbols, values) observation, which may hold a risk model."""
        listed = observation[..., self.listed]
        if self.risk is None:
            return Allocation(settings, listed)
        volatility = observation[..., self.risk.start]
        loadings = observation[..., self.risk.start + 1 : self.risk.stop]
        return RiskAllocation(settings, listed, volatility, loadings, self.correlation_kept, invert)


def portfolio_targets(
    network: Network, reader: ObservationReader, settings: MarketSettings, observation: Array
) -> Array:
    """Return each symbol's target for a scaled (symbols, values) observation, with NaN if a score is not finite.

    A symbol that cannot be held gets a target of 0.
    """
    trunk, head = network
    inputs = observation.take(reader.inputs, axis=1)
    scores = np.zeros(len(inputs))
    means = np.zeros(inputs.shape[1])
    is_listed = observation[:, reader.listed] != 0
    _score_symbols(trunk, inputs, is_listed, means, network.scratch(), network.blank_memory(), scores)

    observed = observation.astype(np.float64)
    allocation = reader.allocation(settings, observed)
    positions = observed[:, head.position_index]
    shares = allocation.next_shares(head.band, scores, positions, observed[:, head.forecast_index])
    # Positions are observed in float32. Rounded alike, a share that is kept asks for the same target again.
    shares = shares.astype(np.float32).astype(np.float64)
    return shares_to_targets(settings, shares, allocation.listed) + 0.0  # the sum turns an unlisted symbol's −0 into 0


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
