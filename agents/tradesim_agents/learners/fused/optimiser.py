"""The optimiser's step as one compiled CPU kernel. On a small network, torch's calls take ten times as long."""

import math

import numpy as np
from torch import Tensor, nn

from tradesim.compiler import compiled
from tradesim.engine import Array
from tradesim_agents.learners.optimiser import BETA1, BETA2, EPSILON, Optimiser
from tradesim_agents.ranks import Ranks

NEGLIGIBLE = 1e-30  # A moment under this becomes 0, since a CPU is very slow at the smallest floats (subnormals).


class FusedOptimiser(Optimiser):
    """An `Optimiser` for a model on the CPU, which takes the same steps without calling torch."""

    def __init__(self, model: nn.Module, max_grad_norm: float, ranks: Ranks, weight_decay: float = 0.0) -> None:
        super().__init__(model, max_grad_norm, ranks, weight_decay)
        state = (self.weights, self.gradient, self.first_moment, self.second_moment)
        self._state = tuple(tensor.numpy() for tensor in state)
        self._step_count = self.step_count.numpy()
        self._learning_rate = self.learning_rate.numpy()

    def step(self, skip: Tensor | None = None) -> None:
        """Take one step down the gradient that has accumulated in the parameters, and then clear the gradient."""
        if skip is not None:
            super().step(skip)
            return
        self.ranks.mean(self.gradient)
        count = self._step_count.item() + 1
        self._step_count[()] = count
        learning_rate = self._learning_rate.item()
        step_size = learning_rate / (1 - BETA1**count)
        kept = 1 - learning_rate * self.weight_decay
        _take_step(self._state, float(self.max_grad_norm), step_size, math.sqrt(1 - BETA2**count), kept)


@compiled(_nrt=False, fastmath={"reassoc"})
def _take_step(
    state: tuple[Array, ...],
    max_norm: float,
    step_size: float,
    correction: float,
    kept: float,
) -> None:
    """Clip the gradient, add it to Adam's moments, move the weights, and clear the gradient.

    `correction` undoes the early bias of the second moment's root. `kept` is the share of a weight that decay leaves.
    """
    weights, gradient, first_moment, second_moment = state
    squares = 0.0
    for at in range(len(gradient)):
        squares += gradient[at] * gradient[at]
    norm = math.sqrt(squares)
    scale = np.float32(1.0 if norm <= max_norm else max_norm / norm)

    for at in range(len(gradient)):
        clipped = scale * gradient[at]
        mean = np.float32(BETA1) * first_moment[at] + np.float32(1 - BETA1) * clipped
        square = np.float32(BETA2) * second_moment[at] + np.float32(1 - BETA2) * clipped * clipped
        divisor = math.sqrt(square) / np.float32(correction) + np.float32(EPSILON)
        weights[at] = np.float32(kept) * weights[at] - np.float32(step_size) * mean / divisor
        first_moment[at] = mean * (abs(mean) > np.float32(NEGLIGIBLE))
        second_moment[at] = square * (square > np.float32(NEGLIGIBLE))
        gradient[at] = 0
