"""Defines the interface between the trainer and a learning algorithm."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tradesim.policies import Model
from tradesim_agents.control.bus import Bus
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LearnerSettings
from tradesim_agents.ranks import Ranks

Arrays = dict[str, np.ndarray]


class LearnerContext(NamedTuple):
    """Everything that the trainer gives a learner when it builds one."""

    problem: Problem
    settings: LearnerSettings  # with the unset values filled in by `LearnerSettings.resolved`
    device: str  # "cpu" or "cuda"
    ranks: Ranks  # the processes that train this policy together
    bus: Bus  # the trainer logs it, and the user may write to it

    def generators(self) -> tuple[torch.Generator, torch.Generator]:
        """Return two seeded random generators: one for the initial weights, and one for everything else.

        The first is on the CPU, and is the same in every process of a distributed run. The second is on the training
        device, and differs between the processes.
        """
        seeds = np.random.SeedSequence([self.settings.seed, 1]).generate_state(self.ranks.size + 1).tolist()
        weights_seed, *rank_seeds = seeds
        weights_generator = torch.Generator().manual_seed(weights_seed)
        rank_generator = torch.Generator(self.bus.tensor.device).manual_seed(rank_seeds[self.ranks.rank])
        return weights_generator, rank_generator


class Learner(Protocol):
    """A learning algorithm, which the trainer updates again and again, validates and checkpoints."""

    def __init__(self, context: LearnerContext) -> None:
        """Build the networks, starting from the weights of the warm-start policy `context.problem.parent`, if any."""

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Collect some experience and learn from it, given that `step` env steps of the budget are already spent.

        Return the env steps that all ranks took together, and statistics for the log: `loss`, `reward`, `return_bps`
        and any others. They are scalar tensors that stay on the device, so that the trainer can read them all at once.
        """

    def export(self) -> tuple[Model, Arrays]:
        """Return the current policy as a model that trades, and the arrays needed to warm-start a later run from it."""

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays that a checkpoint must hold, and a description of their layout, which resuming checks."""

    def restore(self, arrays: Arrays) -> None:
        """Load a checkpoint's arrays, such as weights and optimiser state, to resume training where it stopped."""
