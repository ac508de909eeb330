"""The training loop, in memory: update, validate now and then, and keep the best policy."""

import math
import time
from dataclasses import replace
from typing import Any

import torch

from tradesim.compiler import threads
from tradesim.envs import TorchAdapter
from tradesim.errors import InputError
from tradesim.policies import Policy
from tradesim_agents.control.bus import Bus
from tradesim_agents.control.controllers import LOGGED_SLOTS
from tradesim_agents.learners import teacher
from tradesim_agents.learners.factory import make_learner
from tradesim_agents.learners.hyperparameters import DqnSettings
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.ppo import Ppo
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.settings import LEARNERS
from tradesim_agents.ranks import Ranks
from tradesim_agents.training.devices import choose_device
from tradesim_agents.training.forecasting import FitProgress, ignore_progress, with_forecast
from tradesim_agents.training.modes import torch_defaults
from tradesim_agents.training.selection import BestCheckpoint, CheckpointSelector, Validation
from tradesim_agents.training.settings import TrainSettings

SINGLE_PROCESS = Ranks()
KL_TARGET_GROWTH = 1.5  # each time that a checkpoint beats the best so far, in a run with a forecast
MIN_VALIDATIONS_TO_STALL = 5
TEACHER_STAGE = "training DQN for PPO to start from"


class Diverged(InputError):
    """Training cannot go on, because its loss is no longer finite."""


class Trainer:
    """Trains a learner one update at a time, validates its checkpoints, and knows when to stop. It writes no file."""

    def __init__(
        self,
        problem: Problem,
        settings: TrainSettings,
        ranks: Ranks = SINGLE_PROCESS,
        progress: FitProgress = ignore_progress,
    ) -> None:
        """Make the learner. `progress` is told how far any DQN that is trained before the first update has come."""
        self._progress = progress
        self.problem = problem
        self.ranks = ranks
        self.device = choose_device(settings, problem.simulation).device
        self.settings = _resolve(settings, problem, self.device, ranks)
        self.bus = Bus(TorchAdapter.open_device(self.device))
        self._context = LearnerContext(problem, self.settings, self.device, ranks, self.bus)
        self.learner = make_learner(self._context)
        self.selector = CheckpointSelector(problem, self.policy(), settings.average and settings.network == "mlp")

        self.step = 0  # env steps taken, by all ranks together
        self.updates = 0
        self.seconds = 0.0
        self.improved_at = 0  # the step of the last checkpoint that was better, or earned more, than all before it
        self.requests: dict[str, bool] = {}  # which of the last `advance`'s requests any rank made

    @property
    def best(self) -> BestCheckpoint | None:
        """The checkpoint that has done best on the validation period so far.

        It is None before the first validation, unless the run starts from a policy that trades a fitted return
        forecast.
        """
        return self.selector.best

    @property
    def best_policy(self) -> Policy:
        """The policy of the best checkpoint, which must exist."""
        assert self.best is not None
        return self.best.policy

    @property
    def stalled(self) -> bool:
        """Whether training should stop early, because validations have shown no improvement for `patience` steps."""
        settings = self.settings
        uses_every_step = settings.patience == 0 or self.selector.keeps_last or self.selector.averages
        if uses_every_step or self.step >= settings.steps:
            return False
        exploring_steps = int(settings.dqn.explore_share * settings.steps) if settings.algo == "dqn" else 0
        waiting_since = max(self.improved_at, exploring_steps)
        validations = self._validations_due(self.step)
        steps_waited = self._step_of_validation(validations) - waiting_since
        validations_waited = validations - self._validations_due(waiting_since)
        return steps_waited >= settings.patience and validations_waited >= MIN_VALIDATIONS_TO_STALL

    @property
    def finished(self) -> bool:
        """Whether training is over, because the step budget is spent or validation results have stopped improving."""
        if not LEARNERS[self.settings.algo].takes_steps:
            return self.updates > 0
        return self.step >= self.settings.steps or self.stalled

    def advance(self, **requests: bool) -> dict[str, Any]:
        """Make one learner update, validate if that is due, and return the update's line for the log.

        `requests` are flags, such as `stop=True`, to share among the `torchrun` processes. Afterwards, `self.requests`
        holds True for each flag that any process set.
        """
        began = time.perf_counter()
        with threads.limited(torch.get_num_threads()):
            if self.updates == 0:
                self._start_from_best_policy()
            steps_taken, device_statistics = self.learner.update(self.step)
        statistics = self._read_statistics(device_statistics, requests)
        if not all(map(math.isfinite, statistics.values())):
            raise Diverged(
                f"The loss stopped being finite in update {self.updates + 1}, after {self.step:,} steps. "
                f"Lower {self.settings.algo}.learning_rate or the reward weights."
            )

        validations_done = self._validations_due(self.step)
        self.step += steps_taken
        self.updates += 1
        line: dict[str, Any] = {"step": self.step, "update": self.updates}
        line |= {name: self.bus[name] for name in LOGGED_SLOTS}
        line |= statistics
        if self._validations_due(self.step) > validations_done:
            line |= {f"validation_{name}": value for name, value in self._validate().items()}
        if self.stalled:
            line["stalled"] = 1
        self.seconds += time.perf_counter() - began
        line["seconds"] = round(self.seconds, 3)
        return line

    def policy(self) -> Policy:
        """Return a policy with a copy of the learner's present weights."""
        simulation = self.problem.simulation
        assert simulation.layout is not None
        model, state = self.learner.export()
        return Policy(model, simulation.layout, simulation.settings, self.settings.algo, self.problem.seen, state)

    def _start_from_best_policy(self) -> None:
        """Train DQN first where it may beat the forecast's rule, and make PPO start from it if it does.

        DQN's policy then also stands as the best checkpoint, until one of PPO's beats it.
        """
        budget = teacher.teacher_steps(self.problem, self.settings)
        if not budget:
            return
        assert isinstance(self.learner, Ppo)
        dqn, self.step = teacher.train_teacher(
            self._context, budget, lambda share: self._progress(share, TEACHER_STAGE)
        )
        model, _ = dqn.export()
        if not self._offer(replace(self.policy(), model=model), is_final_dqn=True).is_better:
            return
        teacher.imitate(self.learner, dqn)
        if self.ranks.is_leader:  # a later run that starts from this policy needs PPO's weights, and not DQN's
            self.selector.set_learner_state(self.policy().learner_state)

    def _read_statistics(self, statistics: dict[str, torch.Tensor], requests: dict[str, bool]) -> dict[str, float]:
        """Return an update's statistics as floats, averaged over the processes of a distributed run.

        `requests` are flags such as `stop`, and `self.requests` gets True for each that any process set. All go through
        one tensor, so that an update waits once for the other processes and once for a GPU.
        """
        tensors = statistics | {name: self.bus.tensor.new_full((), wanted) for name, wanted in requests.items()}
        means = self.ranks.mean(torch.stack([value.float() for value in tensors.values()]))
        values = self.bus.read(dict(zip(tensors, means, strict=True)))
        self.requests = {name: values.pop(name) > 0 for name in requests}
        return values

    def _validations_due(self, step: int) -> int:
        """Return how many validations should have been made by this step.

        The count grows as the square root of the steps, so they come most often early on. With few bars the best
        policy is an early one, before it has learned noise.
        """
        budget = self.settings.steps
        return math.isqrt(min(step, budget) * self.settings.validations**2 // budget)

    def _step_of_validation(self, number: int) -> int:
        """Return the step at which this validation, counted from 1, falls due."""
        return number**2 * self.settings.steps // self.settings.validations**2

    def _validate(self) -> dict[str, float]:
        """Backtest the current policy on the validation period, keep it if it is the best, and return its scores."""
        is_sparse_dqn = self.settings.algo == "dqn" and self.settings.dqn.sparsity >= DqnSettings().sparsity
        validation = self._offer(self.policy(), is_final_dqn=is_sparse_dqn and self.step >= self.settings.steps)
        if validation.is_better and self.problem.forecast:  # leaving the rule has paid, so the policy may go further
            self.bus.slot("kl_target").mul_(KL_TARGET_GROWTH)
        if self.finished:
            self.selector.finish(self.step)
        return validation.scores

    def _offer(self, policy: Policy, is_final_dqn: bool) -> Validation:
        """Offer a policy to the checkpoint selector, and note whether it is an improvement.

        Under `torchrun`, only rank 0 backtests. The other processes are told whether it improved, and get no scores.
        """
        if self.ranks.is_leader:
            validation = self.selector.offer(policy, self.step, is_final_dqn)
        else:
            validation = Validation({}, is_better=False, is_highest=False)
        flags = self.bus.tensor.new_tensor([validation.is_better, validation.is_highest])
        is_better, is_highest = (self.ranks.mean(flags) > 0).tolist()
        if is_better or is_highest:
            self.improved_at = self.step
        return Validation(validation.scores, is_better, is_highest)


def _resolve(settings: TrainSettings, problem: Problem, device: str, ranks: Ranks) -> TrainSettings:
    """Return the settings with unset values, such as batch sizes and discount factors, chosen for this market."""
    simulation = problem.simulation
    forecast_horizon = problem.fitted.horizon if problem.fitted else 1
    horizon = max(forecast_horizon, 2 * settings.rebalance_bars(simulation.panel.bar_ns))
    legs = math.prod(simulation.symbols_shape)
    return settings.resolved(device, simulation.observation_size, ranks.size, horizon, legs, bool(problem.parent))


@torch_defaults()
def fit(problem: Problem, settings: TrainSettings) -> tuple[BestCheckpoint, list[dict[str, Any]]]:
    """Fit any return forecast, then train an agent to the end, all in memory and without writing files.

    Return the checkpoint that did best in validation, and a log with a dict of statistics for each update.
    """
    trainer = Trainer(with_forecast(problem, settings), settings)
    log = []
    while not trainer.finished:
        log.append(trainer.advance())
    assert trainer.best is not None
    return trainer.best, log
