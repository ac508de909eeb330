"""The costs by which a forecast's band rule is chosen."""

import numpy as np
import pytest

from tests.support.learners import make_problem
from tradesim.market.synthetic import planted_signal
from tradesim_agents.forecast.band import trading_cost

BARS = planted_signal(500, 0.1, seed=1, phi=0.93, volatility=0.003)


def test_every_cost_of_an_order_counts():
    def cost(**given):
        problem, _ = make_problem(BARS, **given)
        return trading_cost(problem.simulation, np.arange(100, 300), target=1.0)

    assert cost(fee_bps=0, spread_bps=4, slippage_bps=3, fee_fixed=1) == pytest.approx(2 * cost(fee_bps=3), rel=0.01)
