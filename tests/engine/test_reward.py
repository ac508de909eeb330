"""The reward's terms."""

import numpy as np
import pytest

from tests.bars import EVERY_RULE, random_bars
from tradesim import backtest
from tradesim.engine.reward import TERMS

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_a_reward_is_the_weighted_sum_of_its_terms():
    bars, targets = random_bars(), np.random.default_rng(0).choice([-1, 0, 1], 200)

    def rewards(weights):
        return backtest(bars, targets, reward=dict.fromkeys(TERMS, 0) | weights).rewards

    weights = EVERY_RULE["reward"]
    terms = {term: rewards({term: 1}) for term in TERMS}
    assert all(terms[term].any() for term in ("v6", "pnl", "drawdown"))
    np.testing.assert_allclose(rewards(weights), sum(weights[term] * terms[term] for term in weights), atol=1e-9)
