"""What PPO and DQN share: their envs, gathering a rollout from them, and the state that a checkpoint holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.engine.tables import Account, Position
from tradesim.envs.vector import TradingVectorEnv
from tradesim.errors import InputError
from tradesim.evaluation.metrics import RUIN
from tradesim.storage import prefixed, under
from tradesim_agents.control.controllers import Controllers, steps_per_env
from tradesim_agents.control.rules import SLOTS
from tradesim_agents.control.settings import MOST_ROLLOUT_STEPS
from tradesim_agents.learners.networks import to_numpy, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser
from tradesim_agents.ranks import Team
from tradesim_agents.training.problem import Problem
from tradesim_agents.training.settings import TrainSettings

Arrays = dict[str, np.ndarray]


class Rollout(NamedTuple):
    """Envs restart in the step after an episode ends. So the observation after an ending is that episode's own
    last one, ready to bootstrap from, and the step that follows is no transition at all: it is not `real`."""

    observations: Tensor  # (steps + 1, envs, size)
    actions: Tensor  # (steps, envs) float32
    rewards: Tensor  # (steps, envs)
    terminated: Tensor  # (steps, envs) bool
    ended: Tensor  # (steps + 1, envs) bool: whether each observation ends an episode
    equity: Tensor  # (steps + 1, envs)

    @property
    def real(self) -> Tensor:
        return ~self.ended[:-1]

    def mean(self, values: Tensor) -> Tensor:
        """Over the real transitions."""
        return values.where(self.real, 0).sum() / self.real.sum().clamp_min(1)

    def first(self, steps: int) -> "Rollout":
        spare = len(self.actions) - steps
        return Rollout(*(buffer[: len(buffer) - spare] for buffer in self))


class Learner(ABC):
    model: nn.Module
    optimiser: Optimiser

    def __init__(self, problem: Problem, settings: TrainSettings, device: str, team: Team) -> None:
        assert settings.num_envs is not None
        anchored = problem.parent is not None and settings.kl.coef > 0  # held near the parent by a KL penalty
        # Rewards shrink with the position's share of equity. A bonus that did not would drown them.
        self.bonus_scale = min(problem.exposure, 1.0)
        self.settings, self.team, self.anchored, self.num_envs = settings, team, anchored, settings.num_envs
        # glibc hands freed memory back to the system, and pays to fault it in again, until it has seen a block this
        # large come and go. After that, an update's temporaries are recycled.
        np.empty(30 << 20, np.uint8)
        self.envs = TradingVectorEnv(
            self.num_envs,
            problem.episodes,
            device=device,
            output="torch",
            copy=False,
            first_env=team.rank * self.num_envs,
        )
        observations, info = self.envs.reset(seed=settings.seed, options={"stagger": True})
        self.device, self.size = observations.device, observations.shape[1]
        self.controllers = Controllers(settings, self.envs.batch.device, team, anchored)
        self.bus = self.controllers.bus
        seeds = np.random.SeedSequence([settings.seed, 1]).generate_state(team.size + 1).tolist()
        self.weights_generator = torch.Generator().manual_seed(seeds[0])  # the same on every rank
        self.generator = torch.Generator(self.device).manual_seed(seeds[1 + team.rank])
        # The networks work in standard deviations of reward, measured on the first rollout that has any.
        self.reward_scale = torch.zeros((), device=self.device)

        self.most_steps = most = min(
            steps_per_env(MOST_ROLLOUT_STEPS, self.num_envs), -(-settings.steps // self.num_envs)
        )
        self.buffers = Rollout(
            observations.new_empty(most + 1, self.num_envs, self.size),
            observations.new_empty(most, self.num_envs),
            observations.new_empty(most, self.num_envs),
            observations.new_empty(most, self.num_envs, dtype=torch.bool),
            observations.new_zeros(most + 1, self.num_envs, dtype=torch.bool),
            observations.new_empty(most + 1, self.num_envs, dtype=torch.float64),
        )
        self._rows = [buffer.unbind() for buffer in self.buffers]
        self.buffers.observations[0], self.buffers.equity[0] = observations, info["equity"]

    @abstractmethod
    def gather(self, steps: int, progress: float) -> Rollout:
        """Take this many steps of each env. `progress` runs from 0 to 1 over the run."""

    @abstractmethod
    def learn(self, rollout: Rollout, progress: float) -> dict[str, Tensor]:
        """Update the networks and the controllers. Returns statistics, among them `loss`."""

    @abstractmethod
    def greedy(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], float]:
        """The layers and the hold bias that choose the best action."""

    @abstractmethod
    def own_tensors(self) -> dict[str, Tensor]:
        """State of this learner's own that a checkpoint must hold."""

    @abstractmethod
    def weights_changed(self) -> None:
        """Bring copies of the network into line with weights set from outside."""

    def update(self, steps: int, progress: float) -> dict[str, Tensor]:
        with torch.no_grad():
            rollout = self.gather(steps, progress)
            spread = self.team.mean(rollout.mean(rollout.rewards.square())).sqrt()
            self.reward_scale.copy_(torch.where(self.reward_scale > 0, self.reward_scale, spread))
        statistics = self.learn(rollout, progress)
        returns = (rollout.equity[1:] / rollout.equity[:-1]).clamp_min(RUIN).log()
        statistics |= {"reward": rollout.mean(rollout.rewards), "return_bps": 1e4 * rollout.mean(returns)}
        statistics["loss"] = statistics["loss"] + 0 * self.optimiser.weights.sum()  # NaN if any weight is not finite
        for buffer in (rollout.observations, rollout.ended, rollout.equity):
            buffer[0] = buffer[-1]
        return statistics

    def collect(self, steps: int, act: Callable[[int, Tensor], tuple[Tensor, Tensor]]) -> Rollout:
        """`act(step, observations)` gives the actions as the learner records them, and as the envs take them."""
        observations, actions, rewards, terminated, ended, equity = self._rows
        for step in range(steps):
            recorded, taken = act(step, observations[step])
            seen, reward, ruined, truncated, info = self.envs.step(taken)
            actions[step].copy_(recorded)
            observations[step + 1].copy_(seen)
            rewards[step].copy_(reward)
            terminated[step].copy_(ruined)
            torch.logical_or(ruined, truncated, out=ended[step + 1])
            equity[step + 1].copy_(info["equity"])
        return self.buffers.first(steps)

    def diversity_bonus(self, rollout: Rollout, kinds: Tensor) -> Tensor:
        """For each kind of action, from how often this rollout took it."""
        counts = rollout.rewards.new_zeros(len(self.settings.positions))
        counts.scatter_add_(0, kinds.flatten(), rollout.real.flatten().float())
        return self.bonus_scale * self.controllers.after_rollout(counts)

    @property
    def unit(self) -> Tensor:
        return torch.where(self.reward_scale > 0, self.reward_scale, 1)

    def trained_state(self) -> Arrays:
        """What a saved policy carries so that a later run can start from it."""
        return {"weights": to_numpy(self.optimiser.weights), "reward_scale": to_numpy(self.reward_scale)}

    def start_from(self, state: Arrays) -> None:
        if state["weights"].shape != self.optimiser.weights.shape:
            raise InputError("The init_from policy's network has another shape. Leave `hidden` unset to take its own.")
        self.optimiser.weights.copy_(torch.tensor(state["weights"]))
        self.reward_scale.copy_(torch.tensor(state["reward_scale"]))
        self.weights_changed()

    def layout(self) -> dict[str, Any]:
        """What the saved arrays' positions mean, for a later version that orders them otherwise."""
        return {
            "weights": weight_shapes(self.model),
            "bus": SLOTS,
            "envs.ledger": Account._fields + Position._fields,
        }

    def save(self) -> Arrays:
        arrays = {name: to_numpy(tensor) for name, tensor in self._tensors().items()}
        arrays["generator"] = self.generator.get_state().numpy()
        return arrays | prefixed("envs", self.envs.batch.save())

    def restore(self, arrays: Arrays) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(torch.tensor(arrays[name]))
        # A generator's state suits one kind of device. A run moved to the other kind draws afresh from it.
        if len(arrays["generator"]) == len(self.generator.get_state()):
            self.generator.set_state(torch.tensor(arrays["generator"]))
        else:
            self.generator.manual_seed(int(arrays["envs.cursor"].sum()) % 2**63)
        self.envs.batch.restore(under("envs", arrays))
        self.bus.read({})

    def _tensors(self) -> dict[str, Tensor]:
        latest = {f"latest.{name}": getattr(self.buffers, name)[0] for name in ("observations", "ended", "equity")}
        shared = {"bus": self.bus.tensor, "reward_scale": self.reward_scale}
        return self.optimiser.tensors() | latest | shared | self.own_tensors()
