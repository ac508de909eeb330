"""Collects a portfolio's rollout on a GPU with a few launches for each step, where torch would take over a hundred.

Only what depends on the last step's positions is computed in the loop over steps. The allocation is tabulated for all
times before training, and the rewards are computed for all steps at the end.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tradesim.engine import MAX_TEAM, Simulation, team_size_for
from tradesim.envs import as_tensor
from tradesim.market import FEATURE_LIMIT
from tradesim.policies import NoTradeBand, RiskAllocation
from tradesim_agents.learners.fused.gpu import portfolio_kernels
from tradesim_agents.learners.fused.gpu.kernels import ActorArguments, Head
from tradesim_agents.learners.fused.gpu.portfolio_kernels import AllocationFields, Sizing, TargetSettings
from tradesim_agents.learners.legs import Legs, LegSteps
from tradesim_agents.learners.risk import RiskHistory, invert_on_gpu
from tradesim_agents.learners.rollouts import Collector, Rollout

MAX_TABLE_BYTES = 2**30  # of the allocations at all times
MAX_HEDGES = 2  # one for the net weight, and one for beta


class PortfolioRollouts:
    """Collects the rollouts that `Collector.collect` would for a portfolio's legs, apart from rounding."""

    @staticmethod
    def covers(simulation: Simulation) -> bool:
        """Return whether the policy sees a risk model, each symbol can have a thread, and the tables are small."""
        assert simulation.layout is not None
        times, symbols = simulation.members.shape
        if not simulation.layout.risk or symbols > MAX_TEAM:
            return False
        factors = simulation.market.risk.loadings.shape[-1]
        floats_per_thread = factors + len(AllocationFields._fields) + 2 * MAX_HEDGES
        return 4 * times * (team_size_for(symbols) * floats_per_thread + factors**2) <= MAX_TABLE_BYTES

    def __init__(self, collector: Collector, head: Head, actor: ActorArguments) -> None:
        legs = collector.envs
        assert isinstance(legs, Legs)
        self.collector = collector
        self.legs = legs
        simulation = legs.simulation
        self._listed = torch.tensor(simulation.members, dtype=torch.float32, device=collector.device)
        self._risk = RiskHistory(simulation.market.risk, collector.device)

        batch = legs.batch
        times, symbols = self._listed.shape
        steps = collector.max_steps
        zeros = self._listed.new_zeros
        self._current_step = zeros(1, dtype=torch.int64)
        self._noise = zeros(steps, collector.num_envs, head.outputs)
        self._log_probs = zeros(steps, collector.num_envs)
        self._shares = zeros(steps, batch.envs, symbols)
        self._leg_rewards = zeros(steps, batch.envs, symbols, dtype=torch.float64)
        self._reward_terms = zeros(steps, *legs.reward_terms.shape, dtype=torch.float64)
        self._scales = zeros(steps + 1, batch.envs, 1)

        team_size = team_size_for(symbols)
        settings = simulation.settings
        lowest, highest = settings.weight_range
        sizing = Sizing(
            allocations=_as_tables(self._allocation_at(torch.arange(times, device=collector.device)), team_size),
            band=NoTradeBand(*map(float, legs.band)),
            settings=TargetSettings((float(lowest), float(highest)), settings.sized_by_risk, float(settings.max_gross)),
            position_index=legs.observation_names.index("position"),
        )
        gpu: Any = batch.device
        targets = as_tensor(gpu, batch.actions).view(-1)
        self._decide = gpu.launcher(
            portfolio_kernels.decide_kernel(head),
            batch.envs,
            *(self._current_step, actor, sizing, self._noise, self._log_probs),
            *(batch.state.cursor, targets, self._shares, collector.buffers),
            team_size=team_size,
        )
        self._record = gpu.launcher(
            portfolio_kernels.record_kernel(),
            batch.envs,
            *(self._current_step, legs.input_columns, legs.reader.listed),
            *(batch.out, self._leg_rewards, collector.buffers),
            team_size=team_size,
        )

    def collect(self, noise: Tensor) -> tuple[Rollout, Tensor]:
        """Take a step for each row of the actor's noise. Return the rollout, and its actions' log probabilities."""
        steps = len(noise)
        self._noise[:steps] = noise
        self._record_scale(0)
        for step in range(steps):
            self._current_step.fill_(step)
            self._decide()
            self.legs.batch.step()
            self._record()
            self._reward_terms[step] = self.legs.reward_terms
            self._record_scale(step + 1)

        rollout = self.collector.buffers.first(steps)
        rollout.rewards.copy_(self._rewards(rollout).flatten(1))
        self.collector.adjust_rewards(rollout)
        return rollout, self._log_probs[:steps]

    def _record_scale(self, row: int) -> None:
        """Keep the factors that `portfolio_vol` last applied, if it is set."""
        scale = self.legs.volatility_scale()
        if scale is not None:
            self._scales[row] = scale

    def _rewards(self, rollout: Rollout) -> Tensor:
        """Return the (steps, envs, symbols) rewards of the steps that have just been taken."""
        steps = len(rollout.actions)
        shares = self._shares[:steps]
        _, own_inputs = rollout.observations[:-1].view(*shares.shape, -1).chunk(2, -1)
        time_indices = rollout.rows.view_as(shares)[..., 0]
        is_scaled = bool(self.legs.settings.portfolio_vol)
        taken = LegSteps(
            observations=own_inputs,
            time_indices=time_indices,
            allocation=self._allocation_at(time_indices),
            shares=shares,
            leg_rewards=self._leg_rewards[:steps],
            reward_terms=self._reward_terms[:steps],
            scale_before=self._scales[:steps] if is_scaled else None,
            scale_after=self._scales[1 : steps + 1] if is_scaled else None,
        )
        return self.legs.rewards(taken)

    def _allocation_at(self, time_indices: Tensor) -> RiskAllocation:
        """Return the allocation that the portfolio's observations at these times would give."""
        risk = self._risk.at(time_indices)
        volatility = risk.volatility.clamp_max(FEATURE_LIMIT)
        listed = self._listed[time_indices]
        kept = self.legs.reader.correlation_kept
        return RiskAllocation(self.legs.settings, listed, volatility, risk.loadings, kept, invert_on_gpu)


def _as_tables(allocation: RiskAllocation, team_size: int) -> AllocationFields:
    """Return the attributes of a (times, symbols) allocation, with zeros for a team's threads that have no symbol."""
    times, symbols = allocation.listed.shape
    hedges = allocation.listed.new_zeros(times, symbols, MAX_HEDGES, 2)
    for number, pair in enumerate(allocation.hedges):
        hedges[:, :, number] = torch.stack(pair, -1)

    def padded(table: Tensor) -> Tensor:
        later_axes = (0, 0) * (table.ndim - 2)
        return pad(table, (*later_axes, 0, team_size - symbols)).contiguous()

    by_symbol = {name: getattr(allocation, name) for name in AllocationFields._fields if name != "inverse"}
    by_thread = {name: padded(table) for name, table in (by_symbol | {"hedges": hedges}).items()}
    return AllocationFields(**by_thread, inverse=allocation.inverse.contiguous())
