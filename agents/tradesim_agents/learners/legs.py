"""Portfolios as a learner meets them: each leg is an env of its own, which is credited with its own result.

Paid the whole account's return, a leg could not tell what its own choice had earned, and all would stay equal.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradesim.engine.buffers import Cursor
from tradesim.engine.portfolio.weights import equal_share, target_of_share
from tradesim.engine.reward import PNL_SCALE, TERMS
from tradesim.envs.tensors import as_tensor
from tradesim.envs.vector import TradingVectorEnv
from tradesim_agents.learners.control_variate import reward_residuals
from tradesim_agents.learners.problem import Problem

DEFAULT_WIDTH = 0.3  # of the band, in equal shares, where no forecast gives one
SHARED_TERMS = [TERMS.index(term) for term in ("drawdown", "ruin", "sharpe", "fn")]  # every leg gets the account's


class Legs:
    """An action is the score of a `BandedPerceptron` model, and an observation is that model's input."""

    def __init__(self, envs: TradingVectorEnv, problem: Problem) -> None:
        self.envs, self.batch, self.device, self.settings = envs, envs.batch, envs.device, problem.simulation.settings
        self.observation_names = (*(f"mean_{name}" for name in envs.observation_names), *envs.observation_names)
        self.at = {name: envs.observation_names.index(name) for name in ("position", "listed", "rebalances")}
        self.slots = as_tensor(self.batch.device, self.batch.state.cursor)[:, Cursor.ROW]
        self.terms = as_tensor(self.batch.device, self.batch.out.terms)[0]
        self.lean, self.width, self.risk, rows = 0.0, DEFAULT_WIDTH, 0.0, problem.simulation.market.rows
        if problem.fitted and (forecast := problem.forecast):
            self.lean, self.width = forecast.lean_and_width
            # Without the rule's own charge for risk, the best of every leg would be its largest position.
            self.risk = PNL_SCALE * self.settings.reward.pnl * problem.fitted.slope * forecast.risk
        moves = np.diff(rows, axis=0, append=rows[-1:]) > 0  # without a next bar, the surprise is still to come
        self.luck = torch.from_numpy(reward_residuals(problem)[rows] * moves).to(self.slots.device)

    def reset(self, **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
        self.seen, info = self.envs.reset(**arguments)
        return self._inputs(), {"equity": self._for_each_leg(info["equity"])}

    def step(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """A leg that cannot be held counts as truncated, so that nothing is learned from it."""
        position, listed, due = (self.seen[..., at].clone() for at in self.at.values())
        aims, count = scores.view_as(position) + self.lean * self.seen[..., -1], listed.sum(1, True).clamp_min(1)
        shares = position.clamp(aims - self.width, aims + self.width).clamp(*self.settings.target_range) * listed
        luck = self.luck[self.slots]
        self.seen, _, ruined, truncated, info = self.envs.step(shares * target_of_share(self.settings, count))

        fitting = 1.0 if self.settings.vol_target else (count / shares.abs().sum(1, True)).clamp_max(1)
        held = torch.where(due > 0, shares * fitting, position)
        rewards = info["leg_reward"] / equal_share(self.settings, count) + self.terms[SHARED_TERMS].sum(0)[:, None]
        rewards = rewards - held * luck - self.risk * held.square()
        truncated = truncated[:, None] | (self.seen[..., self.at["listed"]] == 0)
        info = {"equity": self._for_each_leg(info["equity"])}
        return self._inputs(), rewards.flatten(), self._for_each_leg(ruined), truncated.flatten(), info

    def decides(self, inputs: Tensor) -> Tensor:
        """1 where an action counts."""
        return inputs[..., self.at["rebalances"] - len(self.envs.observation_names)]

    def _inputs(self) -> Tensor:
        means = self.seen.sum(1, True) / self.seen[..., self.at["listed"], None].sum(1, True).clamp_min(1)
        return torch.cat([means.expand_as(self.seen), self.seen], 2).flatten(0, 1)

    def _for_each_leg(self, values: Tensor) -> Tensor:
        return values.repeat_interleave(self.seen.shape[1])
