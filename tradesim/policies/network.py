"""The compiled forward pass, by which backtests, validation and paper trading decide without torch."""

import math
from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler.jit import compiled, rule
from tradesim.engine.observation import Snapshot, observe
from tradesim.engine.types import Account, Array, Market, Position, Rules, Variant
from tradesim.policies.head import Head, HeadKind, run_head
from tradesim.policies.trunk import Trunk, TrunkKind, run_callback, run_trunk, score_row


class Network(NamedTuple):
    """A model in the form that kernels run: a trunk that computes scores, and a head that turns them into an action.

    Every network is the same Numba type, so that a kernel that takes one compiles only once. For the same reason,
    kinds are stored as plain integers.
    """

    trunk: Trunk
    head: Head

    @classmethod
    def absent(cls) -> Self:
        """Return a placeholder, to pass to a kernel that will not run a network."""
        return cls(Trunk(TrunkKind.ABSENT.value, sizes=np.zeros(0, np.int64)), Head(HeadKind.ABSENT.value))

    @property
    def memory_size(self) -> int:
        """Return the number of values in one episode's memory, such as the width of a GRU."""
        return self.trunk.memory_size

    def scratch(self) -> Array:
        """Allocate the working buffer for this network's forward pass. A smaller network can reuse it."""
        return self.trunk.scratch()

    def blank_memory(self, *shape: int) -> Array:
        """Return the all-zero recurrent state with which an episode starts, as a (*shape, memory size) array."""
        return np.zeros((*shape, self.memory_size), np.float32)

    def action(self, observation: Array, memory: Array) -> float:
        """Return the action for one scaled observation, or NaN if the model fails or its output is not finite.

        The recurrent state `memory` is updated in place.
        """
        return float(self.actions(observation[None], memory[None])[0])

    def actions(self, observations: Array, memories: Array) -> Array:
        """Return the action for each row of scaled observations, or NaN where the model fails or is not finite.

        Each row's recurrent state in `memories` is updated in place.
        """
        scratch = self.scratch()
        if observations.shape[1] > scratch.shape[1] or memories.shape != (len(observations), self.memory_size):
            raise ValueError("The observations or memories do not fit this network.")  # the kernel checks no bounds
        actions = np.empty(len(observations))
        _choose_each(self, np.ascontiguousarray(observations, np.float32), scratch, memories, actions)
        return actions

    def is_finite(self) -> bool:
        """Return whether all of the network's weights and parameters are finite."""
        return all(np.isfinite(part).all() for part in (*self.trunk, *self.head))


@rule
def act(
    variant: Variant,
    market: Market,
    rules: Rules,
    row: int,
    account: Account,
    position: Position,
    network: Network,
    scratch: Array,
    memory: Array,
) -> float:
    """Build the observation at the close of bar `row`, and return the network's action for it.

    The action is NaN if the model fails or its output is not finite. `scratch` is working space, and the recurrent
    state `memory` is updated in place.
    """
    observe(variant, market, row, Snapshot(account, position, rules, market.bars[row], True), scratch[0])
    return _choose(network, scratch, memory)


@rule
def _choose(network: Network, scratch: Array, memory: Array) -> float:
    """Run the network on the observation in `scratch[0]`, and return its action: a discrete index or a target position.

    The recurrent state `memory` is updated in place. The action is NaN if an ONNX model fails or an output of the
    network is not finite, since no choice would then mean anything.
    """
    trunk, head = network
    if trunk.kind == TrunkKind.ONNX:
        return run_callback(trunk, scratch, memory)
    # Read these first, because the trunk overwrites the observation.
    position = scratch[0, head.position_index]
    forecast = scratch[0, head.forecast_index]
    if not run_trunk(trunk, scratch, memory):
        return math.nan
    return run_head(head, scratch[score_row(trunk)], position, forecast)


@compiled(_nrt=False)
def _choose_each(network: Network, observations: Array, scratch: Array, memories: Array, actions: Array) -> None:
    """Write the action for each row of observations into `actions`."""
    for row in range(len(observations)):
        for column in range(observations.shape[1]):
            scratch[0, column] = observations[row, column]
        actions[row] = _choose(network, scratch, memories[row])
