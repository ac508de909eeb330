"""The observation and action spaces of one env."""

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from tradesim.engine.simulation import Simulation
from tradesim.market.features import limit_of


def observation_names(simulation: Simulation) -> tuple[str, ...]:
    """Return the name of each value in an observation, or in one symbol's row of a portfolio's observation."""
    assert simulation.layout is not None
    return simulation.layout.observed


def observation_space(simulation: Simulation) -> Box:
    """Return the space of one env's observations, of shape (values,) or, in a portfolio, (symbols, values)."""
    limits = np.array([limit_of(name) for name in observation_names(simulation)], np.float32)
    high = np.tile(limits, (*simulation.symbols_shape, 1))
    return Box(-high, high)


def action_space(simulation: Simulation) -> Space:
    """Return the space of one env's actions, which is discrete or continuous as the settings say.

    A discrete action is an index into the `positions` setting, the list of allowed target positions. A continuous one
    is a target position or, in a portfolio, a weight for each symbol.
    """
    settings = simulation.settings
    if settings.action_type == "discrete":
        return Discrete(len(settings.positions))
    shape = simulation.symbols_shape
    low, high = settings.weight_range if shape else settings.target_range
    return Box(np.float32(low), np.float32(high), shape or (1,))
