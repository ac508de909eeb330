"""Builds small training problems and trainers, and reads what a learner would do."""

import numpy as np
import torch

from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners.dqn import Dqn
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.forecasting import with_forecast
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import Trainer

WITH_FORECAST = {"forecast.mode": "auto"}


def make_problem(bars, parent=None, **given):
    """Return a problem on these bars and its settings, which are for a CPU and no forecast unless `given` differs."""
    settings = TrainSettings.parse({"device": "cpu", "validations": 4, "forecast.mode": "off"}, given)
    simulation = prepare_simulation(Panel(bars), settings, parent)
    splits = split_periods(simulation, settings)
    return Problem.of(simulation, splits.train, splits.validation, parent), settings


def make_trainer(bars=None, parent=None, **given):
    """Return a trainer on these bars, or else on 2,000 bars of noise. Any forecast has been fitted."""
    bars = planted_signal(2000, 0, seed=1) if bars is None else bars
    problem, settings = make_problem(bars, parent, **given)
    return Trainer(with_forecast(problem, settings), settings)


@torch.no_grad()
def greedy_actions(learner, observations):
    """Return the best action for each scaled observation, according to the torch network that the learner exports."""
    if isinstance(learner, Dqn):
        return learner.target(observations).argmax(-1)
    return learner.actor.to_env_actions(learner.actor(observations).mode())


def recent_observations(trainer):
    """Return some of the latest rollout's observations, as the learner saw them and as a saved policy is given them."""
    scaled = trainer.learner.collector.buffers.observations[1:9].flatten(0, 1)
    layout = trainer.problem.simulation.layout
    mean, deviation = (np.tile(part, layout.window) for part in layout.scaling)
    features = scaled[:, : len(mean)].numpy() * deviation + mean
    return scaled, np.c_[features, scaled[:, len(mean) :]]
