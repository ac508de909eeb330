"""What the trainer asks of a learning algorithm, and what it gives one to work with."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tradesim.policies.models import Model
from tradesim_agents.control.bus import Bus
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LearnerSettings
from tradesim_agents.ranks import Ranks

Arrays = dict[str, np.ndarray]


class LearnerContext(NamedTuple):
    problem: Problem
    settings: LearnerSettings  # resolved
    device: str
    ranks: Ranks
    bus: Bus  # the trainer logs it, and the user may write to it

    def generators(self) -> tuple[torch.Generator, torch.Generator]:
        """For first weights, the same on every rank; and for all else, on the device and this rank's own."""
        seeds = np.random.SeedSequence([self.settings.seed, 1]).generate_state(self.ranks.size + 1).tolist()
        on_device = torch.Generator(self.bus.tensor.device).manual_seed(seeds[1 + self.ranks.rank])
        return torch.Generator().manual_seed(seeds[0]), on_device


class Learner(Protocol):
    def __init__(self, context: LearnerContext) -> None:
        """It starts from `context.problem.parent`, if there is one."""

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Learn a little, `step` steps into the budget. Returns the steps that all ranks took, and statistics for the
        log: `loss`, `reward`, `return_bps` and any others. They stay on the device, for the trainer to read at once."""

    def export(self) -> tuple[Model, Arrays]:
        """The model that would trade now, and the rest of what a later run needs to start from it."""

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """All that resuming needs, and the arrays' layout, which must be the same then."""

    def restore(self, arrays: Arrays) -> None: ...
