"""The training loop, in memory: update, validate now and then, and keep the best policy."""

import math
import time
from typing import Any

import torch

from tradesim.compiler import threads
from tradesim.engine import devices
from tradesim.envs.tensors import Tensors
from tradesim.errors import InputError
from tradesim.policies.policy import Policy
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.controllers import LOGGED_SLOTS
from tradesim_agents.learners.factory import make_learner
from tradesim_agents.learners.learner import Learner, LearnerContext
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.ranks import Ranks
from tradesim_agents.training.forecasting import with_forecast
from tradesim_agents.training.modes import torch_defaults
from tradesim_agents.training.selection import Best, CheckpointSelector
from tradesim_agents.training.settings import TrainSettings

ALONE = Ranks()
LOOSENING = 1.5
PATIENT_VALIDATIONS = 5


class Diverged(InputError):
    pass


def choose_device(settings: TrainSettings, problem: Problem) -> devices.Choice:
    return devices.choose(settings.device, True, settings.parallel_legs(len(problem.simulation.panel.symbols)))


class Trainer:
    def __init__(self, problem: Problem, settings: TrainSettings, ranks: Ranks = ALONE) -> None:
        self.device = choose_device(settings, problem).device
        self.problem, self.ranks = problem, ranks
        horizon = problem.fitted.horizon if problem.fitted else 1
        simulation, legs = problem.simulation, math.prod(problem.simulation.symbols_shape)
        horizon = max(horizon, 2 * settings.rebalance_bars(simulation.panel.bar_ns))
        self.settings = settings.resolved(
            self.device, simulation.observation_size, ranks.size, horizon, legs, bool(problem.parent)
        )
        self.bus = Bus(Tensors.open_device(self.device))
        context = LearnerContext(problem, self.settings, self.device, ranks, self.bus)
        self.learner: Learner = make_learner(context)
        self.step, self.updates, self.seconds = 0, 0, 0.0
        self.improved_at = 0  # the step of the last checkpoint that was better, or earned more, than all before it
        self.keeper = CheckpointSelector(problem, self.policy(), settings.average and settings.network == "mlp")
        self.votes: dict[str, bool] = {}

    @property
    def best(self) -> Best | None:
        return self.keeper.best

    @property
    def stalled(self) -> bool:
        """Whether, as of the latest validation, it has stopped learning with steps to spare."""
        settings, due = self.settings, self._validations_due(self.step)
        if self.step >= settings.steps or self.keeper.settles or self.keeper.averages:
            return False
        explored = int(settings.dqn.explore_share * settings.steps) if settings.algo == "dqn" else 0
        since = max(self.improved_at, explored)
        waited = due**2 * settings.steps // settings.validations**2 - since
        return 0 < settings.patience <= waited and due - self._validations_due(since) >= PATIENT_VALIDATIONS

    @property
    def finished(self) -> bool:
        if not LEARNERS[self.settings.algo].takes_steps:
            return self.updates > 0
        return self.step >= self.settings.steps or self.stalled

    def advance(self, **wishes: bool) -> dict[str, Any]:
        """One update; returns its line of the log. Afterwards `votes` says which `wishes` any rank had."""
        began, settings = time.perf_counter(), self.settings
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

        validated = self._validations_due(self.step)
        self.step, self.updates = self.step + steps, self.updates + 1
        line: dict[str, Any] = {
            "step": self.step,
            "update": self.updates,
            **{name: self.bus[name] for name in LOGGED_SLOTS},
        }
        line |= measured
        if self._validations_due(self.step) > validated:
            line |= {f"validation_{name}": value for name, value in self._validate().items()}
        if self.stalled:
            line["stalled"] = 1
        self.seconds += time.perf_counter() - began
        return line | {"seconds": round(self.seconds, 3)}

    def policy(self) -> Policy:
        """As the weights stand now."""
        simulation = self.problem.simulation
        assert simulation.layout is not None
        model, state = self.learner.export()
        return Policy(model, simulation.layout, simulation.settings, self.settings.algo, self.problem.seen, state)

    def _validations_due(self, step: int) -> int:
        """They come thickest early on: with few bars the best policy is an early one, before it has learned noise."""
        return math.isqrt(min(step, self.settings.steps) * self.settings.validations**2 // self.settings.steps)

    def _validate(self) -> dict[str, float]:
        """Only the leader judges, and the other ranks hear whether the checkpoint was better."""
        result, *news = self.keeper.offer(self.policy(), self.step) if self.ranks.is_leader else ({}, False, False)
        better, rising = self.ranks.mean(self.bus.tensor.new_tensor(news)).tolist()
        if better or rising:
            self.improved_at = self.step
        if better and self.problem.forecast:  # leaving the rule has paid, so the KL controller may let it go further
            self.bus.slot("kl_target").mul_(LOOSENING)
        if self.finished:
            self.keeper.conclude(self.step)
        return result


@torch_defaults()
def fit(problem: Problem, settings: TrainSettings) -> tuple[Best, list[dict[str, Any]]]:
    """Train to the end with no run folder. Returns the best checkpoint and the log."""
    trainer, log = Trainer(with_forecast(problem, settings), settings), []
    while not trainer.finished:
        log.append(trainer.advance())
    assert trainer.best is not None
    return trainer.best, log
