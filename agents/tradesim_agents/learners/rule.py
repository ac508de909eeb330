"""`--algo forecast`: trades the forecast by its band rule, with nothing left to learn."""

from typing import Any

from torch import Tensor

from tradesim.policies import Model, band_rule
from tradesim_agents.learners.learner import Arrays, LearnerContext


class Rule:
    """A `Learner` that takes no steps, and whose model is always the band rule on the problem's forecast."""

    def __init__(self, context: LearnerContext) -> None:
        simulation = context.problem.simulation
        assert simulation.layout is not None
        self.model = band_rule(simulation.layout, simulation.settings)
        self.zero = context.bus.tensor.new_zeros(())

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Return no steps taken, and zeros for the log."""
        return 0, dict.fromkeys(("loss", "reward", "return_bps"), self.zero)

    def export(self) -> tuple[Model, Arrays]:
        """Return the band rule as a model, and no other state for a later run to start from."""
        return self.model, {}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return an empty checkpoint, since the rule has no state to resume."""
        return {}, {}

    def restore(self, arrays: Arrays) -> None:
        """Do nothing, since the rule has no state to resume."""
