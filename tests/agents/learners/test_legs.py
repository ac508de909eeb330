"""A portfolio's legs, as PPO steps them."""

import numpy as np
import pytest
import torch

from tests.support.bars import random_bars, several
from tests.support.learners import make_trainer
from tradesim import load_bars
from tradesim.policies import ObservationReader, shares_to_targets

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def stepped(scores):
    """Return the positions after one step with these scores, and the weights that a saved policy would ask for."""
    bars = several(A=random_bars(600, volatility=1e-4), B=random_bars(600, seed=1, volatility=2e-4))
    legs = make_trainer(load_bars(bars), portfolio=True, algo="ppo").learner.collector.envs
    observations, _ = legs.envs.reset(seed=0)
    observed = observations[0].double().numpy()
    allocation = ObservationReader.of(legs.simulation.layout).allocation(legs.settings, observed)
    shares = allocation.next_shares(legs.band, np.array(scores), np.zeros(2), np.zeros(2))

    inputs, _ = legs.reset(seed=0)
    inputs, *_ = legs.step(torch.tensor(scores).repeat(len(inputs) // 2))
    held = inputs[:2, legs.observation_names.index("position")].numpy()
    return held, shares_to_targets(legs.settings, shares, allocation.listed)


def test_training_limits_each_target_as_the_saved_policy_does():
    held, targets = stepped([9.0, 1.5])
    assert targets[0] == 1  # it is cut to `max_gross`, and then both are scaled down to fit that
    assert 0 < targets[1] < 1
    assert held[0] / held[1] == pytest.approx(targets[0] / targets[1], rel=0.01)
