"""Takes out of a learner's rewards the part of each return that the forecast did not expect.

On few bars that part is all but noise, which an agent would learn by heart. Without it, the agent is paid what its
positions were worth and charged what they cost, and so can learn when to wait, size and exit. The more bars there are,
the more is left in, for it to find what the forecast has missed. A portfolio's common move goes too.
"""

import numpy as np
import torch
from torch import Tensor

from tradesim.engine.reward import PNL_SCALE
from tradesim_agents.forecast.sample import next_returns, tradable_rows
from tradesim_agents.learners.problem import Problem

HALF_BARS = 200_000  # of training, at which half is left in


def residual_share_kept(problem: Problem) -> float:
    rows = len(tradable_rows(problem.simulation, problem.train_ranges))
    return rows / (HALF_BARS + rows) if problem.forecast else 1.0


def removed_residuals(problem: Problem) -> np.ndarray:
    """For each row, what is taken out of the next return, in ordinary moves."""
    simulation, rows, left = (
        problem.simulation,
        tradable_rows(problem.simulation, problem.train_ranges),
        residual_share_kept(problem),
    )
    moves = next_returns(simulation, rows)
    if problem.fitted and problem.forecast:
        moves -= problem.fitted.slope * simulation.market.forecast[rows]
    by_row = np.zeros(len(simulation.panel))
    by_row[rows] = (1 - left) * moves
    if simulation.settings.portfolio:
        by_row[rows] += left * _common(moves, simulation.panel.calendar.time_indices[rows])
    return by_row


def _common(moves: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """What the other symbols' moves explain of each. However many symbols share it, there is one sample a time."""
    counts = np.bincount(slots)
    others = (np.bincount(slots, moves)[slots] - moves) / (counts[slots] - 1).clip(min=1)
    return others * (others @ moves) / (others @ others or 1) * HALF_BARS / (HALF_BARS + np.count_nonzero(counts))


def reward_residuals(problem: Problem) -> np.ndarray:
    """For each row, what is taken out of the reward of a target of 1."""
    simulation, moves = problem.simulation, removed_residuals(problem)
    settings, market = simulation.settings, simulation.market
    if settings.sizing == "units":
        multipliers = market.rules["multiplier"].repeat(np.diff(simulation.panel.bounds))
        moves *= np.abs(market.bars["close"]) / simulation.panel.factors * multipliers / settings.cash
    return (moves * PNL_SCALE * settings.reward.pnl).astype(np.float32)


class ControlVariate:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        settings = problem.simulation.settings
        self.by_row = torch.from_numpy(reward_residuals(problem)).to(device)
        self.targets = self.by_row.new_tensor(settings.positions) if settings.action_type == "discrete" else None

    def of(self, rows: Tensor, actions: Tensor) -> Tensor:
        """In the rewards for the actions that were chosen at these rows.

        It goes by the target and not by what is then held, since a stop's exit depends on the very surprise.
        """
        return self.by_row[rows] * (actions if self.targets is None else self.targets[actions.long()])
