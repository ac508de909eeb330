"""Presents each portfolio env to a learner as one env per symbol (a leg), so that each is rewarded for its own result.

If every symbol were paid the whole portfolio's return, the learner could not tell which choice had earned it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import PNL_SCALE, TERMS, Cursor
from tradesim.envs import TradingVectorEnv, as_tensor
from tradesim.policies import NoTradeBand, count_listed, scores_to_shares, shares_to_targets
from tradesim_agents.learners.control_variate import reward_residuals
from tradesim_agents.learners.problem import Problem

DEFAULT_BAND = NoTradeBand(signal_gain=0.0, half_width=0.3)  # in equal shares, for when no forecast gives one
DEFAULT_RATE = 0.5  # that band's trading rate under market impact
# These reward terms belong to the whole account, so every leg gets them in full.
ACCOUNT_TERMS = [TERMS.index(term) for term in ("drawdown", "ruin", "sharpe", "fn")]


class Legs:
    """Wraps a vector env of portfolios as a vector env with one sub-env for each symbol (leg) of each portfolio.

    A leg observes its portfolio's mean observation and its own. Its action is a score that, added to the scaled return
    forecast, gives the centre of a no-trade band for its position, as in `BandedPerceptron`.
    """

    def __init__(self, envs: TradingVectorEnv, problem: Problem) -> None:
        self.envs = envs
        self.batch = envs.batch
        self.device = envs.device
        self.simulation = problem.simulation
        self.settings = problem.simulation.settings

        names = envs.observation_names
        self.observation_names = (*(f"mean_{name}" for name in names), *names)
        self._position_index = names.index("position")
        self._listed_index = names.index("listed")
        self._rebalances_index = names.index("rebalances")

        # Views of the envs' own buffers, which every step updates.
        self._time_indices = as_tensor(self.batch.device, self.batch.state.cursor)[:, Cursor.ROW]
        self._reward_terms = as_tensor(self.batch.device, self.batch.out.terms)[0]
        self._account_terms = torch.tensor(ACCOUNT_TERMS, device=self._reward_terms.device)

        self.band = DEFAULT_BAND._replace(rate=DEFAULT_RATE) if problem.trades_gradually else DEFAULT_BAND
        self._risk_penalty = 0.0  # taken from the reward, times the square of a leg's position
        rule = problem.forecast.rule if problem.forecast else None
        if problem.fitted and rule:
            self.band = NoTradeBand.from_rule(rule)
            # Without the rule's own charge for risk, every leg would do best at its largest position.
            self._risk_penalty = PNL_SCALE * self.settings.reward.pnl * problem.fitted.slope * rule.risk_aversion
        self._residuals = torch.from_numpy(_residuals_by_time(problem)).to(self._time_indices.device)

    def reset(self, **arguments: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Reset the portfolios, and return an observation for each of their symbols, and info with their equity."""
        self._observations, info = self.envs.reset(**arguments)
        return self._inputs(), {"equity": self._for_each_leg(info["equity"])}

    def step(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Tensor]]:
        """Turn the symbols' scores into positions, step the portfolios, and return Gymnasium's 5-tuple per symbol.

        A symbol that is not listed, and so cannot be held, counts as truncated, so that nothing is learned from it.
        """
        settings = self.settings
        # The step overwrites the observations and the time indices, so copy what is needed after it.
        positions = self._observations[..., self._position_index].clone()
        listed = self._observations[..., self._listed_index].clone()
        rebalances = self._observations[..., self._rebalances_index] > 0
        residuals = self._residuals[self._time_indices]

        forecasts = self._observations[..., -1]
        shares = scores_to_shares(self.band, settings, scores.view_as(positions), positions, forecasts, listed)
        self._observations, _, terminated, truncated, info = self.envs.step(shares_to_targets(settings, shares, listed))

        listed_count = count_listed(listed)
        held = torch.where(rebalances, self._within_max_gross(shares, listed_count), positions)
        account_rewards = self._reward_terms.index_select(0, self._account_terms).sum(0)[:, None]
        rewards = info["leg_reward"] / self.simulation.equal_share(listed_count) + account_rewards
        rewards = rewards - held * residuals - self._risk_penalty * held.square()

        truncated = truncated[:, None] | (self._observations[..., self._listed_index] == 0)
        leg_info = {"equity": self._for_each_leg(info["equity"])}
        return self._inputs(), rewards.flatten(), self._for_each_leg(terminated), truncated.flatten(), leg_info

    def decides(self, inputs: Tensor) -> Tensor:
        """Return 1 for each observation at which the portfolio rebalances, and 0 where actions are ignored."""
        return inputs[..., self._rebalances_index - len(self.envs.observation_names)]

    def _within_max_gross(self, shares: Tensor, listed_count: Tensor) -> Tensor:
        """Return the positions scaled down, as the simulator would, wherever a portfolio's gross exceeds `max_gross`.

        `shares` are positions in multiples of an equal allocation, which is `max_gross / listed_count`.
        """
        if self.settings.vol_target:  # they are then shares of the risk, and not of `max_gross`
            return shares
        return shares * (listed_count / shares.abs().sum(1, keepdim=True)).clamp_max(1)

    def _inputs(self) -> Tensor:
        """Return each symbol's network input: the mean observation of its portfolio's listed symbols, then its own."""
        observations = self._observations
        listed_count = count_listed(observations[..., self._listed_index])
        means = observations.sum(1, keepdim=True) / listed_count[..., None]
        return torch.cat([means.expand_as(observations), observations], 2).flatten(0, 1)

    def _for_each_leg(self, values: Tensor) -> Tensor:
        """Return each portfolio's value repeated once for each of its symbols."""
        return values.repeat_interleave(self._observations.shape[1])


def _residuals_by_time(problem: Problem) -> np.ndarray:
    """Return the (times, symbols) part of each next return that was not forecast, in units of reward.

    Multiplied by the position, it is subtracted from the reward to reduce variance. A position of 1 is a symbol's
    allocation in an equally weighted portfolio.
    """
    latest_rows = problem.simulation.market.rows
    # A symbol with no bar at the next time has not moved yet. Its residual is taken out when that bar comes.
    has_next_bar = np.diff(latest_rows, axis=0, append=latest_rows[-1:]) > 0
    return reward_residuals(problem)[latest_rows] * has_next_bar
