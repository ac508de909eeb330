"""The training loop, in memory: update, validate now and then, and keep the best policy."""

import math
import pkgutil
import time
from dataclasses import dataclass
from typing import Any

import torch

from tradesim import threads
from tradesim.engine import devices
from tradesim.envs.tensors import Tensors
from tradesim.errors import InputError
from tradesim.evaluation.scoring import judge
from tradesim.policies.policy import Policy
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.controllers import LOGGED
from tradesim_agents.learners.learner import Learner, Setup
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.ranks import Ranks
from tradesim_agents.training.modes import torch_defaults
from tradesim_agents.training.settings import TrainSettings

ALONE = Ranks()


class Diverged(InputError):
    pass


@dataclass(frozen=True)
class Best:
    policy: Policy
    step: int
    validation: dict[str, float]  # as `judge` gives it

    @property
    def beats_flat(self) -> bool:
        return self.validation["return_bps"] > 0


class Trainer:
    def __init__(self, problem: Problem, settings: TrainSettings, ranks: Ranks = ALONE) -> None:
        self.device = devices.choose(settings.device, needs_torch=True).device
        self.problem, self.ranks = problem, ranks
        self.settings = settings.resolved(self.device, problem.simulation.observation_size, ranks.size)
        self.bus = Bus(Tensors.open_device(self.device))
        setup = Setup(problem, self.settings, self.device, ranks, self.bus)
        self.learner: Learner = pkgutil.resolve_name(LEARNERS[settings.algo].learner)(setup)
        self.step, self.updates, self.seconds = 0, 0, 0.0
        self.best: Best | None = None
        self.votes: dict[str, bool] = {}

    @property
    def finished(self) -> bool:
        return self.step >= self.settings.steps

    def advance(self, **wishes: bool) -> dict[str, Any]:
        """One update; returns its line of the log. Afterwards `votes` says which `wishes` any rank had."""
        began, settings, rollout_steps = time.perf_counter(), self.settings, self.bus["rollout_steps"]
        with threads.limited(torch.get_num_threads()):
            steps, statistics = self.learner.update(self.step)
        statistics |= {name: self.bus.tensor.new_full((), wish) for name, wish in wishes.items()}
        agreed = self.ranks.mean(torch.stack([value.float() for value in statistics.values()]))
        measured = self.bus.read(dict(zip(statistics, agreed, strict=True)))
        self.votes = {name: measured.pop(name) > 0 for name in wishes}
        if not all(map(math.isfinite, measured.values())):
            raise Diverged(
                f"The loss stopped being finite in update {self.updates + 1}, after {self.step:,} steps. "
                f"Lower {settings.algo}.learning_rate or the reward weights."
            )

        validated = self._validations_due()
        self.step, self.updates = self.step + steps, self.updates + 1
        line: dict[str, Any] = {"step": self.step, "update": self.updates, **{name: self.bus[name] for name in LOGGED}}
        line |= {"rollout_steps": rollout_steps, **measured}  # the length that this update used
        if self._validations_due() > validated and self.ranks.leads:
            line |= {f"validation_{name}": value for name, value in self._validate().items()}
        self.seconds += time.perf_counter() - began
        return line | {"seconds": round(self.seconds, 3)}

    def policy(self) -> Policy:
        """As the weights stand now."""
        simulation = self.problem.simulation
        assert simulation.layout is not None
        model, state = self.learner.actor()
        return Policy(model, simulation.layout, simulation.settings, self.settings.algo, self.problem.seen, state)

    def _validations_due(self) -> int:
        """They come thickest early on: with few bars the best policy is an early one, before it has learned noise."""
        return math.isqrt(min(self.step, self.settings.steps) * self.settings.validations**2 // self.settings.steps)

    def _validate(self) -> dict[str, float]:
        # By equity and never by reward, which can be earned while losing money.
        policy = self.policy()
        result = judge(policy, self.problem.simulation, self.problem.validation)
        if self.best is None or result["return_bps"] >= self.best.validation["return_bps"]:
            self.best = Best(policy, self.step, result)
        return result


@torch_defaults()
def fit(problem: Problem, settings: TrainSettings) -> tuple[Best, list[dict[str, Any]]]:
    """Train to the end with no run folder. Returns the best checkpoint and the log."""
    trainer, log = Trainer(problem, settings), []
    while not trainer.finished:
        log.append(trainer.advance())
    assert trainer.best is not None
    return trainer.best, log
