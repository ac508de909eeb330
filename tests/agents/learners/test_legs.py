"""A portfolio's legs, as PPO steps them."""

import pytest
import torch

from tests.support.bars import random_bars, several
from tests.support.learners import make_trainer
from tradesim import load_bars

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_training_limits_each_target_as_the_saved_policy_does():
    bars = several(A=random_bars(600, volatility=1e-4), B=random_bars(600, seed=1, volatility=1e-4))
    legs = make_trainer(load_bars(bars), portfolio=True, algo="ppo").learner.collector.envs
    inputs, _ = legs.reset(seed=0)
    # These ask for 3 shares and 1, which are weights of 1.5 and 0.5. The first is cut to `max_gross`, and then both are
    # scaled down to fit it.
    scores = torch.tensor([9.0, 1.0 + legs.band.half_width]).repeat(len(inputs) // 2)
    inputs, *_ = legs.step(scores)
    first, second = inputs[:2, legs.observation_names.index("position")].tolist()
    assert first / second == pytest.approx(2, rel=0.01)
