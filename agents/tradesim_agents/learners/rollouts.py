"""A learner's envs, and the rollouts that it collects from them."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tradesim.backtesting import RUIN_FLOOR
from tradesim.engine import LEDGER_FIELDS, Cursor
from tradesim.envs import TradingVectorEnv, as_tensor
from tradesim.storage import prefixed, under
from tradesim_agents.control.controllers import Controllers, clamp_rollout_steps, in_whole_chunks, steps_per_env
from tradesim_agents.control.settings import MAX_ROLLOUT_STEPS
from tradesim_agents.control.slots import SLOT_NAMES
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.control_variate import ControlVariate
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.legs import Legs
from tradesim_agents.learners.networks import to_numpy
from tradesim_agents.learners.optimiser import load_parent_weights, restore_generator
from tradesim_agents.learners.settings import LEARNERS


class Rollout(NamedTuple):
    """The observations, actions and rewards of some consecutive steps in every env.

    Envs reset in the step after an episode ends (Gymnasium's next-step autoreset). So the observation after an ending
    is that episode's last one, ready to bootstrap from. The reset step that follows is not a transition, and `valid`
    masks it out.
    """

    observations: Tensor  # (steps + 1, envs, size)
    actions: Tensor  # (steps, envs) float32
    rewards: Tensor  # (steps, envs)
    terminated: Tensor  # (steps, envs) bool: whether the step ruined the account
    ended: Tensor  # (steps + 1, envs) bool: whether each observation is the last of an episode
    equity: Tensor  # (steps + 1, envs) float64
    rows: Tensor  # (steps, envs) int64: the row of the panel at which each action was chosen

    @property
    def valid(self) -> Tensor:
        """Return a (steps, envs) mask that is False for the steps in which an env only reset after an episode."""
        return ~self.ended[:-1]

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of (steps, envs) values, leaving out the steps in which an env only auto-reset."""
        valid = self.valid
        return values.where(valid, 0).sum() / valid.count_nonzero().clamp_min(1)

    def first(self, steps: int) -> "Rollout":
        """Return a view of the first `steps` steps."""
        dropped = len(self.actions) - steps
        return Rollout(*(buffer[: len(buffer) - dropped] for buffer in self))


class Collector:
    """Collects a learner's rollouts. It owns and checkpoints the envs, buffers and hyperparameter controllers.

    In a portfolio, each symbol counts as one env.
    """

    def __init__(self, context: LearnerContext, generator: torch.Generator, has_entropy: bool) -> None:
        """Start the envs. `has_entropy` says whether the learner's loss has an entropy bonus to be tuned."""
        problem = context.problem
        settings = context.settings
        assert settings.num_envs is not None
        self.problem = problem
        self.settings = settings
        self.ranks = context.ranks
        self.bus = context.bus
        self.generator = generator
        self.num_envs = settings.num_envs * math.prod(problem.simulation.symbols_shape)
        self.device = self.bus.tensor.device

        # Whether a KL penalty holds the policy near where it started: at its parent, or at the forecast's rule.
        starts_as_rule = bool(problem.parent or problem.forecast)
        has_anchor = problem.has_trained_parent or (starts_as_rule and LEARNERS[settings.algo].stays_near_rule)
        self.has_reference = has_anchor and settings.kl.coef > 0
        self.controllers = Controllers(settings, self.bus, self.ranks, self.has_reference, has_entropy)

        envs = TradingVectorEnv(
            settings.num_envs,
            problem.episodes,
            device=context.device,
            output="torch",
            copy=False,
            first_env=self.ranks.rank * settings.num_envs,
        )
        self.envs: TradingVectorEnv | Legs
        if settings.portfolio:  # legs need no diversity bonus, and apply the control variate themselves
            self.envs = Legs(envs, problem)
            self._bonus_scale = 0.0
        else:
            self.envs = envs
            # Rewards shrink with the position's share of equity. A bonus that did not would drown them.
            self._bonus_scale = min(problem.exposure, 1.0)
        self._current_rows = as_tensor(envs.batch.device, envs.batch.state.cursor)[:, Cursor.ROW]
        self._reward_scale = torch.zeros((), device=self.device)  # 0 until a rollout has earned a reward

        observations, info = self.envs.reset(seed=settings.seed, options={"stagger": True})
        self.observation_size = observations.shape[1]
        budget_per_env = math.ceil(settings.steps / self.num_envs)
        self.max_steps = min(steps_per_env(MAX_ROLLOUT_STEPS, self.num_envs), budget_per_env)
        self.buffers = self._allocate_buffers()
        self.buffers.observations[0] = observations
        self.buffers.equity[0] = info["equity"]
        # Indexing a tuple of views is faster than indexing a tensor at each step.
        self._buffers_by_step: Any = Rollout._make(buffer.unbind() for buffer in self.buffers)

    def _allocate_buffers(self) -> Rollout:
        """Allocate tensors for the longest possible rollout. Only `ended` is initialised, to False."""
        steps = (self.max_steps, self.num_envs)
        states = (self.max_steps + 1, self.num_envs)
        return Rollout(
            observations=torch.empty((*states, self.observation_size), dtype=torch.float32, device=self.device),
            actions=torch.empty(steps, dtype=torch.float32, device=self.device),
            rewards=torch.empty(steps, dtype=torch.float32, device=self.device),
            terminated=torch.empty(steps, dtype=torch.bool, device=self.device),
            ended=torch.zeros(states, dtype=torch.bool, device=self.device),
            equity=torch.empty(states, dtype=torch.float64, device=self.device),
            rows=torch.empty(steps, dtype=torch.int64, device=self.device),
        )

    @cached_property
    def _control_variate(self) -> ControlVariate | None:
        """The control variate that reduces the noise in single symbols' rewards. It is fitted when first needed."""
        if self.settings.portfolio or self.problem.expected_returns is None:
            return None
        return ControlVariate(self.problem, self.device)

    @property
    def reward_unit(self) -> Tensor:
        """Return the scale that rewards are divided by: their root mean square in the first rollout that had any."""
        return torch.where(self._reward_scale > 0, self._reward_scale, 1)

    def band_rule(self, weight: float, encoded_size: int = 0) -> BandRule:
        """Return the fixed rule that trades the return forecast through a no-trade band, as a prior over actions.

        `weight` multiplies the rule's score for each action. `encoded_size` is the number of encoder outputs that come
        before the observation in the network's inputs.
        """
        position_index = encoded_size + self.envs.observation_names.index("position")
        return BandRule.of(self.settings, self.problem.forecast, weight, position_index, self.device)

    def next_length(self, step: int) -> int:
        """Return how many steps each env takes in the next rollout, after `step` env steps of training in all.

        The last rollout is shortened to stop at the `steps` setting. On a GPU, the controller chooses only a number of
        chunks, so that updates come in few shapes. A CUDA graph can replay only the shapes that it recorded.
        """
        remaining = math.ceil((self.settings.steps - step) / (self.num_envs * self.ranks.size))
        length = steps_per_env(self.bus["rollout_steps"], self.num_envs)
        if self.envs.device != "cpu" and self.settings.rollout.fixed_steps is None:
            length = min(in_whole_chunks(length, self.num_envs), self.max_steps)
        return min(length, remaining)

    def synchronise_groups(self, group_size: int) -> None:
        """Copy the state of the first of every `group_size` consecutive envs to the rest of its group, as GRPO needs.

        They then share the same bar, the same account state and the same later episodes.
        """
        batch = self.envs.batch
        leaders = torch.arange(self.num_envs, device=self.device) // group_size * group_size
        env_state = [as_tensor(batch.device, array) for array in batch.state]
        for tensor in (*env_state, *self._starting_state().values()):
            tensor.copy_(tensor[leaders])

    @torch.no_grad()
    def collect(
        self,
        steps: int,
        act: Callable[[int, Tensor], Tensor],
        to_env_actions: Callable[[Tensor], Tensor] = lambda actions: actions,
    ) -> Rollout:
        """Step every env `steps` times, choosing actions by `act(step, observations)`, and return the rollout.

        The rollout is a view of `buffers`, so the next one overwrites it.
        """
        observations, actions, rewards, terminated, ended, equity, rows = self._buffers_by_step
        for step in range(steps):
            actions[step].copy_(act(step, observations[step]))
            rows[step].view(len(self._current_rows), -1).copy_(self._current_rows[:, None])
            next_observations, step_rewards, ruined, truncated, info = self.envs.step(to_env_actions(actions[step]))
            observations[step + 1].copy_(next_observations)
            rewards[step].copy_(step_rewards)
            terminated[step].copy_(ruined)
            torch.logical_or(ruined, truncated, out=ended[step + 1])
            equity[step + 1].copy_(info["equity"])

        rollout = self.buffers.first(steps)
        self.adjust_rewards(rollout, to_env_actions)
        return rollout

    def adjust_rewards(
        self, rollout: Rollout, to_env_actions: Callable[[Tensor], Tensor] = lambda actions: actions
    ) -> None:
        """Subtract position × unforecast return from a new rollout's rewards, in place, to reduce their variance.

        `to_env_actions` converts the stored actions to those that the envs took. If the scale for normalising rewards
        is not set yet, it is first set to the root mean square of the raw rewards.
        """
        if self.envs.device != "cpu" or not self._reward_scale:  # On a GPU, looking would make the host wait.
            root_mean_square = self.ranks.mean(rollout.mean(rollout.rewards.square())).sqrt()
            self._reward_scale.copy_(torch.where(self._reward_scale > 0, self._reward_scale, root_mean_square))
        if self._control_variate:
            residuals = self._control_variate.rewards(rollout.rows, to_env_actions(rollout.actions))
            rollout.rewards.sub_(residuals * rollout.valid)

    def diversity_bonus(self, rollout: Rollout, action_bins: Tensor) -> Tensor:
        """Return a reward bonus for each of the settings' `positions`, larger the less often this rollout chose it.

        `action_bins` holds each of the rollout's actions as an index into those positions.
        """
        counts = rollout.rewards.new_zeros(len(self.settings.positions))
        counts.scatter_add_(0, action_bins.flatten(), rollout.valid.flatten().float())
        return self._bonus_scale * self.controllers.after_rollout(counts)

    def finish_update(
        self, step: int, rollout: Rollout, statistics: dict[str, Tensor], weights: Tensor
    ) -> tuple[int, dict[str, Tensor]]:
        """Make this rollout's last state the start of the next, and return the update's step count and statistics.

        The count is of env steps over all training processes. The statistics are the learner's `statistics`, plus the
        rollout's mean reward, mean return and length.
        """
        log_returns = (rollout.equity[1:] / rollout.equity[:-1]).clamp_min(RUIN_FLOOR).log()
        statistics = statistics | {
            # This makes the loss NaN if any weight is not finite, so that the trainer notices.
            "loss": statistics["loss"] + 0 * weights.sum(),
            "reward": rollout.mean(rollout.rewards),
            "return_bps": 1e4 * rollout.mean(log_returns),
            # The host's copy of the bus still has the length that this update used.
            "rollout_steps": weights.new_full((), clamp_rollout_steps(self.bus["rollout_steps"])),
        }

        length = len(rollout.actions)
        by_step = self._buffers_by_step
        for views in (by_step.observations, by_step.ended, by_step.equity):
            views[0].copy_(views[length])
        steps_taken = rollout.actions.numel() * self.ranks.size
        self.controllers.anneal_noise_target(step / self.settings.steps, (step + steps_taken) / self.settings.steps)
        return steps_taken, statistics

    def parent_state(self, weights: Tensor) -> Arrays:
        """Return the weights and the reward scale, which a saved policy stores for warm-starting a later run."""
        return {"weights": to_numpy(weights), "reward_scale": to_numpy(self._reward_scale)}

    def load_parent(self, weights: Tensor, upgrade: Callable[[np.ndarray], np.ndarray] = lambda stored: stored) -> None:
        """Overwrite `weights` and the reward scale with those of the warm-start (`init_from`) policy, if it has any.

        `upgrade` brings weights that an earlier release stored to the present network's shape.
        """
        parent = self.problem.parent
        if parent and parent.learner_state:
            load_parent_weights(weights, upgrade(parent.learner_state["weights"]))
            self._reward_scale.copy_(torch.tensor(parent.learner_state["reward_scale"]))

    def state(self, tensors: dict[str, Tensor], shapes: dict[str, list[int]]) -> tuple[Arrays, dict[str, Any]]:
        """Return a checkpoint's arrays: the learner's `tensors`, and the state of the envs, controllers and RNG.

        The second result describes the packed arrays: the weights' `shapes`, and the names of hyperparameters and
        account fields.
        """
        arrays = {name: to_numpy(tensor) for name, tensor in (tensors | self._checkpointed()).items()}
        arrays["generator"] = self.generator.get_state().numpy()
        arrays |= prefixed("envs", self.envs.batch.save())
        return arrays, {"weights": shapes, "bus": SLOT_NAMES, "envs.ledger": LEDGER_FIELDS}

    def restore(self, arrays: Arrays, tensors: dict[str, Tensor]) -> None:
        """Load a checkpoint into the learner's `tensors`, the envs, the tuned hyperparameters and the RNG."""
        for name, tensor in (tensors | self._checkpointed()).items():
            tensor.copy_(torch.tensor(arrays[name]))
        restore_generator(self.generator, arrays["generator"], seed=int(arrays["envs.cursor"].sum()))
        self.envs.batch.restore(under("envs", arrays))
        self.bus.read({})

    def _starting_state(self) -> dict[str, Tensor]:
        """Return views of the observations, episode endings and equity that the next rollout starts from."""
        return {
            "latest.observations": self.buffers.observations[0],
            "latest.ended": self.buffers.ended[0],
            "latest.equity": self.buffers.equity[0],
        }

    def _checkpointed(self) -> dict[str, Tensor]:
        """Return the tensors to checkpoint: the next rollout's first state, hyperparameters and reward scale."""
        return self._starting_state() | {"bus": self.bus.tensor, "reward_scale": self._reward_scale}
