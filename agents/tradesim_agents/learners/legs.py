"""Presents each portfolio env to a learner as one env per symbol (a leg), so that each is rewarded for its own result.

If every symbol were paid the whole portfolio's return, the learner could not tell which choice had earned it.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import PNL_SCALE, TERMS, Cursor, scale_column
from tradesim.envs import TradingVectorEnv, as_tensor
from tradesim.policies import Allocation, NoTradeBand, ObservationReader, count_listed, shares_to_targets
from tradesim_agents.learners.control_variate import reward_residuals
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.risk import INVERT_BY_DEVICE

DEFAULT_BAND = NoTradeBand(signal_gain=0.0, half_width=0.3)  # in equal shares, for when no forecast gives one
DEFAULT_RATE = 0.5  # that band's trading rate under market impact
# These reward terms belong to the whole account, so every leg gets them in full.
ACCOUNT_TERMS = [TERMS.index(term) for term in ("drawdown", "ruin", "sharpe", "fn")]


class LegSteps(NamedTuple):
    """What the legs' rewards are computed from. For several steps, each field has one more axis in front."""

    observations: Tensor  # (envs, symbols, values) before the step, with or without the risk model
    time_indices: Tensor  # (envs,) before the step
    allocation: Allocation
    shares: Tensor  # (envs, symbols): the positions that were asked for
    leg_rewards: Tensor  # (envs, symbols), as the simulator gave them
    reward_terms: Tensor  # (terms, envs), of the whole account
    scale_before: Tensor | None  # as `Legs.volatility_scale` gave it
    scale_after: Tensor | None

    def applied_scale(self) -> Tensor | float:
        """Return the factors by which `portfolio_vol` scaled the positions that were held through the step."""
        if self.scale_before is None or self.scale_after is None:
            return 1.0
        earlier = torch.where(self.scale_before > 0, self.scale_before, 1.0)
        return torch.where(self.scale_after > 0, self.scale_after, earlier)


class Legs:
    """Wraps a vector env of portfolios as a vector env with one sub-env for each symbol (leg) of each portfolio.

    A leg observes its portfolio's mean observation and its own. Its action is a score that is added to its scaled
    return forecast. An `Allocation` turns those sums into positions, as it does for a saved policy.
    """

    def __init__(self, envs: TradingVectorEnv, problem: Problem) -> None:
        self.envs = envs
        self.batch = envs.batch
        self.device = envs.device
        self.simulation = problem.simulation
        self.settings = problem.simulation.settings

        layout = problem.simulation.layout
        assert layout is not None
        names = layout.network_inputs
        self.observation_names = (*(f"mean_{name}" for name in names), *names)
        self.reader = ObservationReader.of(layout)
        # These come before the risk model, so they are at the same place in an observation and in a leg's own inputs.
        self._position_index = names.index("position")
        self._listed_index = names.index("listed")
        self._rebalances_index = names.index("rebalances")

        # Views of the envs' own buffers, which every step updates.
        self._time_indices = as_tensor(self.batch.device, self.batch.state.cursor)[:, Cursor.ROW]
        self.reward_terms = as_tensor(self.batch.device, self.batch.out.terms)[0]
        self._account_terms = torch.tensor(ACCOUNT_TERMS, device=self.reward_terms.device)
        self._ledgers = as_tensor(self.batch.device, self.batch.state.ledger)
        self.input_columns = torch.from_numpy(self.reader.inputs).to(self._time_indices.device)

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
        # The step overwrites the observations and the time indices, so copy what is needed after it.
        observations = self._observations.clone()
        time_indices = self._time_indices.clone()
        scale = self.volatility_scale()

        positions = observations[..., self._position_index]
        forecasts = observations[..., -1]
        allocation = self.reader.allocation(self.settings, observations, INVERT_BY_DEVICE[self.device])
        shares = allocation.next_shares(self.band, scores.view_as(positions), positions, forecasts)
        targets = shares_to_targets(self.settings, shares, allocation.listed)
        self._observations, _, terminated, truncated, info = self.envs.step(targets)

        taken = LegSteps(
            observations=observations,
            time_indices=time_indices,
            allocation=allocation,
            shares=shares,
            leg_rewards=info["leg_reward"],
            reward_terms=self.reward_terms,
            scale_before=scale,
            scale_after=self.volatility_scale(),
        )
        rewards = self.rewards(taken)
        truncated = truncated[:, None] | (self._observations[..., self._listed_index] == 0)
        leg_info = {"equity": self._for_each_leg(info["equity"])}
        return self._inputs(), rewards.flatten(), self._for_each_leg(terminated), truncated.flatten(), leg_info

    def rewards(self, taken: LegSteps) -> Tensor:
        """Return the learner's (..., envs, symbols) rewards for these steps."""
        allocation = taken.allocation
        positions = taken.observations[..., self._position_index]
        forecasts = taken.observations[..., -1]
        rebalances = taken.observations[..., self._rebalances_index] > 0

        # Positions and profits are measured in units of risk, so that calm and volatile symbols count alike.
        listed_count = count_listed(allocation.listed)
        unit = torch.where(allocation.listed > 0, allocation.unit, 1.0)
        held = torch.where(rebalances, self._within_max_gross(taken.shares, listed_count), positions) / unit
        unit_weight = self.simulation.equal_share(listed_count) * unit * taken.applied_scale()

        account_rewards = taken.reward_terms.index_select(-2, self._account_terms).sum(-2)[..., None]
        rewards = taken.leg_rewards / unit_weight + account_rewards - held * self._residuals[taken.time_indices]
        if self._risk_penalty:
            rewards = rewards - self._risk_penalty * self._risk_added(allocation, held, unit, forecasts)
        return rewards

    def volatility_scale(self) -> Tensor | None:
        """Return the (envs, 1) factors that `portfolio_vol` last applied, or None if it is not set.

        A factor is 0 where the episode has had none yet.
        """
        if not self.settings.portfolio_vol:
            return None
        return self._ledgers[:, scale_column(self._observations.shape[1]), None].float()

    def decides(self, inputs: Tensor) -> Tensor:
        """Return 1 for each observation at which the portfolio rebalances, and 0 where actions are ignored."""
        return inputs[..., self._rebalances_index - len(self.input_columns)]

    def _risk_added(self, allocation: Allocation, held: Tensor, unit: Tensor, forecasts: Tensor) -> Tensor:
        """Return what each leg's position adds to the portfolio's variance, if the others follow the forecast's rule.

        The rule holds less of a symbol, or more, by just its covariance with the others. Without that term, every leg
        would learn to undo the rule's hedges.
        """
        signals = self.band.signal_gain * forecasts
        covariances = signals - allocation.centres(signals) / unit
        return held * (held + 2 * covariances)

    def _within_max_gross(self, shares: Tensor, listed_count: Tensor) -> Tensor:
        """Return the positions scaled down, as the simulator would, wherever a portfolio's gross exceeds `max_gross`.

        `shares` are positions in multiples of an equal allocation, which is `max_gross / listed_count`.
        """
        if self.settings.vol_target or self.settings.portfolio_vol:
            return shares  # they are then shares of the risk, and not of `max_gross`
        return shares * (listed_count / shares.abs().sum(-1, keepdim=True)).clamp_max(1)

    def _inputs(self) -> Tensor:
        """Return each symbol's network input: the mean observation of its portfolio's listed symbols, then its own."""
        observations = self._observations.index_select(2, self.input_columns)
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
