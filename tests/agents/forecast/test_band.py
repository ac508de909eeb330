"""The costs by which a forecast's band rule is chosen."""

import numpy as np
import pytest

from tests.support.learners import make_problem
from tradesim.market.synthetic import planted_signal
from tradesim_agents.forecast import band
from tradesim_agents.forecast.band import RuleSearch, order_costs, trading_cost

BARS = planted_signal(500, 0.1, seed=1, phi=0.93, volatility=0.003)


def test_every_cost_of_an_order_counts():
    def cost(**given):
        problem, _ = make_problem(BARS, **given)
        return trading_cost(problem.simulation, np.arange(100, 300), target=1.0)

    assert cost(fee_bps=0, spread_bps=4, slippage_bps=3, fee_fixed=1) == pytest.approx(2 * cost(fee_bps=3), rel=0.01)


def test_an_orders_impact_grows_as_its_size_to_the_power_of_one_and_a_half():
    problem, _ = make_problem(BARS, fee_bps=0, impact_bps=20)
    costs = order_costs(problem.simulation, np.arange(100, 300), sizes=np.array([0, 0.1, 0.4, 1.6]))
    assert costs / costs[1] == pytest.approx([0, 1, 8, 64], rel=0.01)


def test_a_fixed_fee_is_paid_once_whatever_the_orders_size():
    problem, _ = make_problem(BARS, fee_bps=0, fee_fixed=1)
    costs = order_costs(problem.simulation, np.arange(100, 300), sizes=np.array([0.25, 1, 2]))
    assert costs == pytest.approx(costs[1], rel=0.01)


@pytest.mark.parametrize("given", [{"no_trade_band": 0.1}, {"lot_size": 20}, {"fee_fixed": 200}], ids=str)
def test_an_order_that_is_too_small_to_be_placed_has_no_cost(given):
    problem, _ = make_problem(BARS, impact_bps=20, **given)
    costs = order_costs(problem.simulation, np.arange(100, 300), sizes=np.array([0, 0.05, 1]))
    assert np.isnan(costs).tolist() == [False, True, False]


@pytest.mark.parametrize("targets", [[-1, 0, 1], [0, 1], [-1, -0.15, 0.25, 0.5, 1], np.linspace(-3, 3, 25)], ids=len)
@pytest.mark.parametrize("variance_drag", [None, 0.0, 0.02])
def test_the_shortlist_of_thresholds_holds_the_best(targets, variance_drag, monkeypatch):
    targets = np.array(targets, float)
    signal = planted_signal(4000, 0.1, seed=1)["feature_signal"].to_numpy()
    sizes = np.abs(targets[:, None] - targets)
    searches = [
        RuleSearch(np.arange(4000), targets, cost * sizes, variance_drag, 1, False) for cost in (0, 0.1, 0.5, 9)
    ]

    def choices():
        return [search.best_rule(forecast, 0.1) for search in searches for forecast in (signal, np.sign(signal))]

    shortlisted = choices()
    assert len({choice.rule.threshold for choice in shortlisted}) > 2
    monkeypatch.setattr(band, "SHORTLIST_MARGIN", np.inf)
    assert shortlisted == choices()
