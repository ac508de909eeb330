"""`--algo forecast`: trades the fitted return forecast through a no-trade band, with no reinforcement learning."""

from typing import Any

from torch import Tensor

from tradesim.policies import Model, band_rule
from tradesim_agents.learners.learner import Arrays, LearnerContext


class Rule:
    """A `Learner` that does no training. Its policy trades the fitted return forecast through a no-trade band."""

    def __init__(self, context: LearnerContext) -> None:
        simulation = context.problem.simulation
        assert simulation.layout is not None
        self.model = band_rule(simulation.layout, simulation.settings)
        self.zero = context.bus.tensor.new_zeros(())

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Do no training, and return 0 env steps and statistics that are all zero."""
        return 0, dict.fromkeys(("loss", "reward", "return_bps"), self.zero)

    def export(self) -> tuple[Model, Arrays]:
        """Return the model that trades the forecast through a no-trade band, and an empty dict of warm-start arrays."""
        return self.model, {}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return an empty checkpoint, since the rule has no state to resume."""
        return {}, {}

    def restore(self, arrays: Arrays) -> None:
        """Do nothing, since the rule has no state to resume."""
