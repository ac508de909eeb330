"""A control variate that reduces reward noise by subtracting the forecast's residual (realised less forecast return).

With few training bars the residual is almost all noise, which an agent would memorise. Once it is subtracted, the agent
is paid its positions' expected return less their costs, and so can learn when to wait, how to size and when to exit.
With more bars, more of the residual is left in the rewards, so that the agent can find what the forecast missed. In a
portfolio, the residual move that the symbols have in common is subtracted too.
"""

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import PNL_SCALE
from tradesim_agents.forecast.sample import next_returns, tradable_rows, variance_drag
from tradesim_agents.learners.problem import Problem

HALF_KEPT_BARS = 200_000  # with this many training bars, half of the residual is kept


def residual_share_kept(problem: Problem) -> float:
    """Return how much of each bar's unpredictable return stays in the rewards that the agent trains on, from 0 to 1.

    A regression fitted before training forecasts each return. The agent is paid that forecast plus this fraction of the
    rest, which lowers the noise when there are few bars. The fraction grows towards 1 with the number of training bars,
    and is 1 if no forecast was fitted.
    """
    if problem.expected_returns is None:
        return 1.0
    bar_count = len(tradable_rows(problem.simulation, problem.train_ranges))
    return bar_count / (HALF_KEPT_BARS + bar_count)


def removed_residuals(problem: Problem, kept: float | None = None) -> np.ndarray:
    """Return, for each bar, the unforecast part of its next return that training subtracts from rewards as noise.

    The values are in units of ATR over the close, and are 0 outside the training period. The share `kept` stays in
    the rewards, which by default is `residual_share_kept`.
    """
    simulation = problem.simulation
    rows = tradable_rows(simulation, problem.train_ranges)
    residuals = next_returns(simulation, rows)
    if problem.expected_returns is not None:
        residuals -= problem.expected_returns[rows]

    if kept is None:
        kept = residual_share_kept(problem)
    removed = np.zeros(len(simulation.panel))
    removed[rows] = (1 - kept) * residuals
    if simulation.settings.portfolio:
        removed[rows] += kept * _common_component(residuals, simulation.panel.calendar.time_indices[rows])
    return removed


def _common_component(residuals: np.ndarray, time_indices: np.ndarray) -> np.ndarray:
    """Return each residual's market-wide part: its fitted value from a regression on the other symbols' mean residual.

    The result is shrunk towards 0 as the training data grows. The data is counted in distinct timestamps and not in
    bars, since a move that many symbols share is still only one observation.
    """
    counts = np.bincount(time_indices)
    sums = np.bincount(time_indices, residuals)
    others_mean = (sums[time_indices] - residuals) / (counts[time_indices] - 1).clip(min=1)
    explained = others_mean * (others_mean @ residuals) / (others_mean @ others_mean or 1)
    return explained * HALF_KEPT_BARS / (HALF_KEPT_BARS + np.count_nonzero(counts))


def reward_residuals(problem: Problem) -> np.ndarray:
    """Return, for each bar, the forecast residual in reward units, to subtract from the reward per unit of position."""
    rewards = removed_residuals(problem) * _equity_shares(problem) * PNL_SCALE * problem.simulation.settings.reward.pnl
    return rewards.astype(np.float32)


def _equity_shares(problem: Problem) -> np.ndarray | float:
    """Return the share of the equity that a target of 1 is worth at each bar. It is 1 unless targets count units."""
    simulation = problem.simulation
    if simulation.settings.sizing != "units":
        return 1.0
    market = simulation.market
    multipliers = market.rules["multiplier"].repeat(np.diff(simulation.panel.bounds))
    return np.abs(market.bars["close"]) / simulation.panel.factors * multipliers / simulation.settings.cash


class ControlVariate:
    """Computes the part of each reward that is unforecast return noise, to subtract in single-symbol training."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        settings = problem.simulation.settings
        self._residuals = torch.from_numpy(reward_residuals(problem)).to(device)
        is_discrete = settings.action_type == "discrete"
        self._positions = self._residuals.new_tensor(settings.positions) if is_discrete else None

    def rewards(self, rows: Tensor, actions: Tensor) -> Tensor:
        """Return the noise to subtract from each action's reward: its target position times the forecast residual.

        `rows` holds the index of the bar at which each action was chosen. The target is used and not the position
        actually held, because a stop-loss makes the held position depend on the residual, which would bias the rewards.
        """
        targets = actions if self._positions is None else self._positions[actions.long()]
        return self._residuals[rows] * targets


class AllActionRewards:
    """Turns the rewards that the envs would pay for every action into those that DQN learns from.

    It subtracts the forecast's residual, as `ControlVariate` does. The price gap before the next order can fill is paid
    to the action that chose to hold through it, and not one step later. With a forecast, a position also pays what its
    variance takes from growth, since rewards without their noise no longer show any risk.
    """

    def __init__(self, problem: Problem, device: torch.device) -> None:
        simulation = problem.simulation
        settings = simulation.settings
        bars = simulation.raw_bars
        rows = tradable_rows(simulation, problem.train_ranges)
        volatility_in_price = np.abs(bars["close"]) * bars["vol"]
        returns = next_returns(simulation, rows)
        gaps = returns - next_returns(simulation, rows, until_close=True)

        # No KL penalty holds DQN back from fitting noise, so it is shown less of the residual than PPO is.
        kept = residual_share_kept(problem) ** 2

        # These three are in units of ATR over the close, for a position as large as the equity.
        per_target = removed_residuals(problem, kept)
        per_target[rows] -= gaps
        per_held = np.zeros(len(bars))
        next_volatility = volatility_in_price[rows + 1]
        per_held[rows + 1] = gaps * volatility_in_price[rows] / np.where(next_volatility > 0, next_volatility, np.inf)
        per_squared_target = np.zeros(len(bars))
        if problem.expected_returns is not None:
            per_squared_target = variance_drag(simulation.market.bars["vol"], returns)

        shares = _equity_shares(problem)
        columns = [per_target * shares, per_held * shares * settings.largest_position, per_squared_target * shares**2]
        deductions = np.stack(columns, axis=-1) * PNL_SCALE * settings.reward.pnl
        self._deductions = torch.from_numpy(deductions.astype(np.float32)).to(device)
        self._targets = self._deductions.new_tensor(settings.positions)

    def of(self, rewards: Tensor, rows: Tensor, held: Tensor) -> Tensor:
        """Return the (..., actions) rewards to learn from, given the envs' own.

        `rows` holds the index of the bar at which each decision is made, and `held` the position observed there.
        """
        per_target, per_held, per_squared_target = self._deductions[rows].split(1, dim=-1)
        return rewards - self._targets * (per_target + per_squared_target * self._targets) - held[..., None] * per_held
