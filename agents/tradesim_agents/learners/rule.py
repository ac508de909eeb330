"""`--algo forecast`: the forecast's band rule, with nothing left to learn."""

from typing import Any

from torch import Tensor

from tradesim.policies.models import Model, band_rule
from tradesim_agents.learners.learner import Arrays, LearnerContext


class Rule:
    def __init__(self, context: LearnerContext) -> None:
        simulation, self.zero = context.problem.simulation, context.bus.tensor.new_zeros(())
        assert simulation.layout is not None
        self.model = band_rule(simulation.layout, simulation.settings)

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        return 0, dict.fromkeys(("loss", "reward", "return_bps"), self.zero)

    def export(self) -> tuple[Model, Arrays]:
        return self.model, {}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        return {}, {}

    def restore(self, arrays: Arrays) -> None:
        pass
