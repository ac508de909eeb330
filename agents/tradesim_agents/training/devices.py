"""Chooses the device to train on. With `device="auto"`, it times a few updates of the run's learner on each."""

import math
import os
from collections.abc import Callable
from functools import partial

from tradesim.engine import DeviceChoice, Simulation, Trial, select_device
from tradesim.errors import InputError
from tradesim.market import Period
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS, RolloutSettings
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.settings import TrainSettings

SETTINGS_OF_SPEED = ("algo", "network", "hidden", "action_type", "positions")


def choose_device(settings: TrainSettings, simulation: Simulation, began_on: str | None = None) -> DeviceChoice:
    """Return the device to train on, "cpu" or "cuda", with the reason for the choice.

    `began_on` is the device on which a resumed run began. `auto` keeps to it if it can, since the devices draw
    different random numbers, and the run would otherwise not end as it would have without the stop.
    """
    if settings.device == "auto" and began_on:
        try:
            return DeviceChoice(select_device(began_on, needs_torch=True).device, "the run began on it")
        except InputError:
            return select_device("auto", needs_torch=True)  # which says why the GPU cannot be used

    legs = settings.parallel_legs(len(simulation.panel.symbols))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:  # the ranks must all choose alike, and their timings might not
        return select_device(settings.device, needs_torch=True, legs=legs)
    details = {name: str(getattr(settings, name)) for name in SETTINGS_OF_SPEED}
    details["passes"] = str((settings.ppo.epochs, settings.grpo.epochs, settings.dqn.replay_ratio))
    details["num_envs"] = "given" if settings.num_envs else "the device's default"
    trial = Trial(simulation, details, partial(_prepare_update, settings, simulation))
    return select_device(settings.device, needs_torch=True, legs=legs, trial=trial)


def _prepare_update(settings: TrainSettings, simulation: Simulation, device: str) -> Callable[[], int]:
    """Return a function that makes one update of a learner which is then thrown away, and returns the steps taken."""
    # These load torch, which a study's first process needs only if there is a GPU to time.
    from tradesim.envs import TorchAdapter
    from tradesim_agents.control.bus import Bus
    from tradesim_agents.learners.factory import make_learner
    from tradesim_agents.learners.learner import LearnerContext
    from tradesim_agents.ranks import Ranks
    from tradesim_agents.training.modes import torch_defaults

    rollout = RolloutSettings.parse({"fixed_steps": settings.rollout.fixed_steps or DEFAULT_ROLLOUT_STEPS})
    settings = settings.model_copy(update={"rollout": rollout})
    settings = settings.resolved(device, simulation.observation_size, legs=math.prod(simulation.symbols_shape))
    problem = Problem(simulation, Period(), Period(), simulation.spans(simulation.usable()), parent=None)
    with torch_defaults():
        bus = Bus(TorchAdapter.open_device(device))
        learner = make_learner(LearnerContext(problem, settings, device, Ranks(), bus))

    @torch_defaults()
    def update() -> int:
        steps, statistics = learner.update(0)
        bus.read(statistics)  # which waits for a GPU
        return steps

    return update
