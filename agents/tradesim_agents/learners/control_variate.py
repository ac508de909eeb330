"""A control variate that takes the forecast's residual, the part of each return that it missed, out of the rewards.

On few bars the residual is almost all noise, which an agent would learn by heart. Without it, the agent is paid what
its positions were expected to earn and charged what they cost, and so can learn when to wait, size and exit. The more
bars there are, the more of the residual is kept, for the agent to find what the forecast has missed. In a portfolio,
the move that the symbols have in common is taken out too.
"""

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import PNL_SCALE
from tradesim_agents.forecast.sample import next_returns, tradable_rows
from tradesim_agents.learners.problem import Problem

HALF_KEPT_BARS = 200_000  # with this many training bars, half of the residual is kept


def residual_share_kept(problem: Problem) -> float:
    """Return the share of the forecast's residual that stays in the rewards, which grows with the training bars."""
    if not problem.forecast:
        return 1.0
    bar_count = len(tradable_rows(problem.simulation, problem.train_ranges))
    return bar_count / (HALF_KEPT_BARS + bar_count)


def removed_residuals(problem: Problem) -> np.ndarray:
    """Return, for each row of the panel, the part of the next return that is taken out, in volatility units."""
    simulation = problem.simulation
    rows = tradable_rows(simulation, problem.train_ranges)
    residuals = next_returns(simulation, rows)
    if problem.fitted and problem.forecast:
        residuals -= problem.fitted.slope * simulation.market.forecast[rows]

    kept = residual_share_kept(problem)
    removed = np.zeros(len(simulation.panel))
    removed[rows] = (1 - kept) * residuals
    if simulation.settings.portfolio:
        removed[rows] += kept * _common_component(residuals, simulation.panel.calendar.time_indices[rows])
    return removed


def _common_component(residuals: np.ndarray, time_indices: np.ndarray) -> np.ndarray:
    """Return the part of each residual that the other symbols' mean residual at the same time explains.

    However many symbols share a move, it is one sample. So it is shrunk by the number of times, and not of rows.
    """
    counts = np.bincount(time_indices)
    sums = np.bincount(time_indices, residuals)
    others_mean = (sums[time_indices] - residuals) / (counts[time_indices] - 1).clip(min=1)
    explained = others_mean * (others_mean @ residuals) / (others_mean @ others_mean or 1)
    return explained * HALF_KEPT_BARS / (HALF_KEPT_BARS + np.count_nonzero(counts))


def reward_residuals(problem: Problem) -> np.ndarray:
    """Return, for each row of the panel, what the control variate takes out of the reward for a target of 1."""
    simulation = problem.simulation
    settings = simulation.settings
    residuals = removed_residuals(problem)
    if settings.sizing == "units":  # a target of 1 is then one unit, which is worth this share of the equity
        market = simulation.market
        multipliers = market.rules["multiplier"].repeat(np.diff(simulation.panel.bounds))
        residuals *= np.abs(market.bars["close"]) / simulation.panel.factors * multipliers / settings.cash
    return (residuals * PNL_SCALE * settings.reward.pnl).astype(np.float32)


class ControlVariate:
    """Works out, on the device, how much of a single symbol's rewards is due to the forecast's residual."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        settings = problem.simulation.settings
        self._residuals = torch.from_numpy(reward_residuals(problem)).to(device)
        is_discrete = settings.action_type == "discrete"
        self._positions = self._residuals.new_tensor(settings.positions) if is_discrete else None

    def rewards(self, rows: Tensor, actions: Tensor) -> Tensor:
        """Return the amount to subtract from the reward for each action, which was chosen at that row of the panel.

        It goes by the target and not by what is then held, since a stop's exit depends on that very residual.
        """
        targets = actions if self._positions is None else self._positions[actions.long()]
        return self._residuals[rows] * targets
