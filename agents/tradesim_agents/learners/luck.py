"""Takes out of a learner's rewards the part of each return that the forecast did not expect.

On few bars that part is all but noise, which an agent would learn by heart. Without it, the agent is paid what its
positions were worth and charged what they cost, and so can learn when to wait, size and exit. The more bars there are,
the more is left in, for it to find what the forecast has missed.
"""

import numpy as np
import torch
from torch import Tensor

from tradesim.engine.batch import Batch
from tradesim.engine.reward import PNL_SCALE
from tradesim.engine.tables import Cursor
from tradesim.envs.tensors import as_tensor
from tradesim_agents.learners.forecast.sample import decision_rows, next_moves
from tradesim_agents.learners.problem import Problem

HALF_BARS = 200_000  # of training, at which half is left in


def share_left(problem: Problem) -> float:
    rows = len(decision_rows(problem.pieces))
    return rows / (HALF_BARS + rows)


def surprises(problem: Problem) -> np.ndarray:
    """For each row, what is taken out of the reward of a target of 1."""
    assert problem.fitted is not None
    simulation, settings, market = problem.simulation, problem.simulation.settings, problem.simulation.market
    rows = decision_rows(problem.pieces)
    moves = next_moves(simulation, rows) - problem.fitted.slope * market.forecast[rows]
    if settings.sizing == "units":
        multipliers = market.rules["multiplier"][np.searchsorted(simulation.pool.bounds, rows, "right") - 1]
        moves *= np.abs(market.bars["close"][rows]) * multipliers / settings.cash
    by_row = np.zeros(len(simulation.pool), np.float32)
    by_row[rows] = moves * PNL_SCALE * settings.reward.pnl * (1 - share_left(problem))
    return by_row


class Luck:
    def __init__(self, problem: Problem, batch: Batch) -> None:
        settings = problem.simulation.settings
        self.rows = as_tensor(batch.device, batch.state.cursor)[:, Cursor.ROW]
        self.by_row = torch.from_numpy(surprises(problem)).to(self.rows.device)
        self.targets = self.by_row.new_tensor(settings.positions) if settings.action_type == "discrete" else None

    def of(self, actions: Tensor) -> Tensor:
        """In the reward for the step that the envs are about to take.

        It goes by the target and not by what is then held, since a stop's exit depends on the very surprise.
        """
        return self.by_row[self.rows] * (actions if self.targets is None else self.targets[actions])
