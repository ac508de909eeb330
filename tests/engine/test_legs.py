"""The step over several legs, and the reward's terms."""

import numba
import numpy as np
import pytest

from tests.bars import EVERY_RULE, bars_of, random_bars, several
from tradesim import backtest, load_bars
from tradesim.engine.legs import flat, leg_of
from tradesim.engine.reward import TERMS
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.step import advance, opening_account
from tradesim.market.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def two_legs(variant, market, terms):
    legs = leg_of(0, 0, 0.5, flat()), leg_of(1, 2, -0.25, flat())
    account, (first, second), _ = advance(variant, market, opening_account(1000.0), legs, False, terms)
    return first.position.units, second.position.units, account.cash, account.equity


@pytest.mark.parametrize("step", [two_legs, numba.njit(two_legs)], ids=["python", "compiled"])
def test_two_legs_are_sized_by_one_equity_and_paid_from_one_cash(step):
    bars = several(A=bars_of(100, (100, 110, 100, 110)), B=bars_of(50, (50, 50, 40, 40)))
    simulation = Simulation.build(Pool(load_bars(bars)), MarketSettings(fee_bps=10), None)
    cash = 1000 - 500 + 250 - 0.75
    expected = (5, -5, cash, cash + 5 * 110 - 5 * 40)
    assert step(simulation.variant, simulation.market, np.zeros((2, len(TERMS)))) == pytest.approx(expected)


def test_a_reward_is_the_weighted_sum_of_its_terms():
    bars, targets = random_bars(), np.random.default_rng(0).choice([-1, 0, 1], 200)

    def rewards(weights):
        return backtest(bars, targets, reward=dict.fromkeys(TERMS, 0) | weights).rewards

    weights = EVERY_RULE["reward"]
    terms = {term: rewards({term: 1}) for term in TERMS}
    assert all(terms[term].any() for term in ("v6", "pnl", "drawdown"))
    np.testing.assert_allclose(rewards(weights), sum(weights[term] * terms[term] for term in weights), atol=1e-9)
