"""A learner's envs, and the rollouts that it gathers from them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tradesim.backtesting.metrics import RUIN_FLOOR
from tradesim.compiler import threads
from tradesim.engine.buffers import Cursor
from tradesim.engine.cpu import Stepper
from tradesim.engine.ledger import LEDGER_FIELDS
from tradesim.envs.tensors import as_tensor
from tradesim.envs.vector import TradingVectorEnv
from tradesim.storage import prefixed, under
from tradesim_agents.control.controllers import Controllers, steps_per_env, within_bounds
from tradesim_agents.control.rules import SLOTS
from tradesim_agents.control.settings import MAX_ROLLOUT_STEPS
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.control_variate import ControlVariate
from tradesim_agents.learners.fused.passes import ONE_TURN, Turns, as_arrays
from tradesim_agents.learners.fused.rollout import stepping
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.legs import Legs
from tradesim_agents.learners.networks import to_numpy
from tradesim_agents.learners.optimiser import load_parent_weights, restore_generator

# Given some of a rollout's steps × envs, and their observations, it writes their actions.
Choose = Callable[[slice, Tensor, Tensor, Turns], None]


class Rollout(NamedTuple):
    """Envs restart in the step after an episode ends. So the observation after an ending is that episode's own
    last one, ready to bootstrap from, and the step that follows is no transition at all: it is not `real`."""

    observations: Tensor  # (steps + 1, envs, size)
    actions: Tensor  # (steps, envs) float32
    rewards: Tensor  # (steps, envs)
    terminated: Tensor  # (steps, envs) bool
    ended: Tensor  # (steps + 1, envs) bool: whether each observation ends an episode
    equity: Tensor  # (steps + 1, envs)
    rows: Tensor  # (steps, envs) int64: of the market, at which each action was chosen

    @property
    def real(self) -> Tensor:
        return ~self.ended[:-1]

    def mean(self, values: Tensor) -> Tensor:
        """Over the real transitions."""
        return values.where(self.real, 0).sum() / self.real.sum().clamp_min(1)

    def first(self, steps: int) -> "Rollout":
        spare = len(self.actions) - steps
        return Rollout(*(buffer[: len(buffer) - spare] for buffer in self))


class Collector:
    """The envs, the controllers that steer them, and the random stream that explores them."""

    def __init__(self, context: LearnerContext, generator: torch.Generator, has_entropy: bool) -> None:
        problem, settings, device, self.ranks, self.bus = context
        assert settings.num_envs is not None
        self.settings, self.generator = settings, generator
        self.num_envs = settings.num_envs * math.prod(problem.simulation.symbols_shape)  # or legs
        # Whether a KL penalty holds the policy near where it started: at its parent, or at the forecast's rule.
        self.anchored, self.forecast = (
            bool(problem.parent or problem.forecast) and settings.kl.coef > 0,
            problem.forecast,
        )
        self.controllers = Controllers(settings, self.bus, self.ranks, self.anchored, has_entropy)
        # Rewards shrink with the position's share of equity. A bonus that did not would drown them. Legs need none.
        self.bonus_scale = 0.0 if settings.portfolio else min(problem.exposure, 1.0)
        first_env = self.ranks.rank * settings.num_envs
        envs = TradingVectorEnv(
            settings.num_envs, problem.episodes, device=device, output="torch", copy=False, first_env=first_env
        )
        self.envs = Legs(envs, problem) if settings.portfolio else envs
        observations, info = self.envs.reset(seed=settings.seed, options={"stagger": True})
        self.device, self.size = observations.device, observations.shape[1]
        # The networks work in standard deviations of reward, measured on the first rollout that has any.
        self.reward_scale = torch.zeros((), device=self.device)

        self.most_steps = most = min(
            steps_per_env(MAX_ROLLOUT_STEPS, self.num_envs), -(-settings.steps // self.num_envs)
        )
        self.buffers = Rollout(
            observations.new_empty(most + 1, self.num_envs, self.size),
            observations.new_empty(most, self.num_envs),
            observations.new_empty(most, self.num_envs),
            observations.new_empty(most, self.num_envs, dtype=torch.bool),
            observations.new_zeros(most + 1, self.num_envs, dtype=torch.bool),
            observations.new_empty(most + 1, self.num_envs, dtype=torch.float64),
            observations.new_empty(most, self.num_envs, dtype=torch.int64),
        )
        self.luck = ControlVariate(problem, self.device) if problem.forecast and not settings.portfolio else None
        self._cursor = as_tensor(envs.batch.device, envs.batch.state.cursor)[:, Cursor.ROW]
        self._by_step, self._room = [buffer.unbind() for buffer in self.buffers], threads.TaskBuffer()
        self.buffers.observations[0], self.buffers.equity[0] = observations, info["equity"]

    @property
    def unit(self) -> Tensor:
        return torch.where(self.reward_scale > 0, self.reward_scale, 1)

    def band_rule(self, weight: float, before: int = 0) -> BandRule:
        """For inputs that have so many values `before` the observation."""
        position_at = before + self.envs.observation_names.index("position")
        return BandRule.of(self.settings, self.forecast, weight, position_at, self.device)

    def length(self, step: int) -> int:
        """Of the next rollout, in steps of each env."""
        left = -((step - self.settings.steps) // (self.num_envs * self.ranks.size))
        return min(self.controllers.rollout_length(self.num_envs), left)

    def regroup(self, size: int) -> None:
        """Make each run of `size` envs copies of its first: the same bar, account and stream of later starts."""
        batch, leaders = self.envs.batch, torch.arange(self.num_envs, device=self.device) // size * size
        latest = (buffer[0] for buffer in (self.buffers.observations, self.buffers.ended, self.buffers.equity))
        for tensor in (*(as_tensor(batch.device, array) for array in batch.state), *latest):
            tensor.copy_(tensor[leaders])

    @torch.no_grad()
    def collect(
        self, steps: int, choose: Choose, at_once: bool, for_env: Callable[[Tensor], Tensor] = lambda actions: actions
    ) -> Rollout:
        """If `choose` is no more than a network's compiled passes, it may be given all the steps `at_once`."""
        rollout, batch = self.buffers.first(steps), self.envs.batch
        # Only a single symbol's discrete actions go to the step just as they were chosen.
        if at_once and isinstance(batch.stepper, Stepper) and self.settings.action_type == "discrete":
            arguments = batch.stepper.task, batch.actions, batch.state.cursor, batch.out, as_arrays(rollout)
            turns = Turns(steps, stepping(self._room.address, arguments))
            choose(slice(None), rollout.observations[:-1].flatten(0, 1), rollout.actions.flatten(), turns)
            batch.check()
        else:
            self._step_by_step(steps, choose, for_env)
        spread = self.ranks.mean(rollout.mean(rollout.rewards.square())).sqrt()
        self.reward_scale.copy_(torch.where(self.reward_scale > 0, self.reward_scale, spread))
        if self.luck:
            rollout.rewards.sub_(self.luck.of(rollout.rows, for_env(rollout.actions)) * rollout.real)
        return rollout

    def _step_by_step(self, steps: int, choose: Choose, for_env: Callable[[Tensor], Tensor]) -> None:
        observations, actions, rewards, terminated, ended, equity, rows = self._by_step
        for step in range(steps):
            choose(slice(step * self.num_envs, (step + 1) * self.num_envs), observations[step], actions[step], ONE_TURN)
            rows[step].view(len(self._cursor), -1).copy_(self._cursor[:, None])
            seen, reward, ruined, truncated, info = self.envs.step(for_env(actions[step]))
            observations[step + 1].copy_(seen)
            rewards[step].copy_(reward)
            terminated[step].copy_(ruined)
            torch.logical_or(ruined, truncated, out=ended[step + 1])
            equity[step + 1].copy_(info["equity"])

    def diversity_bonus(self, rollout: Rollout, kinds: Tensor) -> Tensor:
        """For each kind of action, from how often this rollout took it."""
        counts = rollout.rewards.new_zeros(len(self.settings.positions))
        counts.scatter_add_(0, kinds.flatten(), rollout.real.flatten().float())
        return self.bonus_scale * self.controllers.after_rollout(counts)

    def finish(
        self, step: int, rollout: Rollout, statistics: dict[str, Tensor], weights: Tensor
    ) -> tuple[int, dict[str, Tensor]]:
        """What `Learner.update` returns, once the rollout has been learned from. The next goes on from its end."""
        returns = (rollout.equity[1:] / rollout.equity[:-1]).clamp_min(RUIN_FLOOR).log()
        statistics |= {"reward": rollout.mean(rollout.rewards), "return_bps": 1e4 * rollout.mean(returns)}
        statistics["loss"] = statistics["loss"] + 0 * weights.sum()  # NaN if any weight is not finite
        # The length that this update used: the bus is yet to be read again.
        statistics["rollout_steps"] = weights.new_full((), within_bounds(self.bus["rollout_steps"]))
        for buffer in (rollout.observations, rollout.ended, rollout.equity):
            buffer[0] = buffer[-1]
        steps = rollout.actions.numel() * self.ranks.size
        self.controllers.after_steps(step / self.settings.steps, (step + steps) / self.settings.steps)
        return steps, statistics

    def bequeath(self, weights: Tensor) -> Arrays:
        """What a saved policy carries so that a later run can start from it."""
        return {"weights": to_numpy(weights), "reward_scale": to_numpy(self.reward_scale)}

    def inherit(self, state: Arrays, weights: Tensor) -> None:
        load_parent_weights(weights, state["weights"])
        self.reward_scale.copy_(torch.tensor(state["reward_scale"]))

    def state(self, tensors: dict[str, Tensor], shapes: dict[str, list[int]]) -> tuple[Arrays, dict[str, Any]]:
        """`Learner.state`, given the learner's own tensors and the shapes of its weights."""
        arrays = {name: to_numpy(tensor) for name, tensor in (tensors | self._tensors()).items()}
        arrays |= {"generator": self.generator.get_state().numpy(), **prefixed("envs", self.envs.batch.save())}
        return arrays, {"weights": shapes, "bus": SLOTS, "envs.ledger": LEDGER_FIELDS}

    def restore(self, arrays: Arrays, tensors: dict[str, Tensor]) -> None:
        for name, tensor in (tensors | self._tensors()).items():
            tensor.copy_(torch.tensor(arrays[name]))
        restore_generator(self.generator, arrays["generator"], int(arrays["envs.cursor"].sum()))
        self.envs.batch.restore(under("envs", arrays))
        self.bus.read({})

    def _tensors(self) -> dict[str, Tensor]:
        latest = {f"latest.{name}": getattr(self.buffers, name)[0] for name in ("observations", "ended", "equity")}
        return latest | {"bus": self.bus.tensor, "reward_scale": self.reward_scale}
