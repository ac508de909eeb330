from dataclasses import replace

import numpy as np
import pytest

from tests.support.bars import WARM_UP, bars_of, random_bars, random_policy, several
from tradesim import backtest, load_bars
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.evaluation.folds import FoldPolicies, backtest_folds
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.policies.models import Perceptron

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def simulated(bars, **settings):
    return Simulation.observed(Panel(load_bars(bars)), MarketSettings.parse(settings))


def joined(simulation, folds):
    def simulation_for(policy):
        return Simulation.build(simulation.panel, simulation.settings, policy.layout)

    [result] = backtest_folds(simulation_for, simulation.usable(), folds).policy.results
    return result


def test_a_seam_costs_what_the_change_of_position_costs():
    bars = bars_of(*[100] * (WARM_UP + 9))
    simulation = simulated(bars, sizing="units", positions=(-10, 0, 10), fee_bps=10)

    def always(action):
        policy = random_policy(bars, hold_bias=0, positions=(-10, 0, 10))
        return replace(policy, model=Perceptron([(np.zeros((3, simulation.observation_size)), np.eye(3)[action])]))

    times = simulation.panel.times[WARM_UP:]
    actions = {0: 2, 3: 2, 6: 0}  # by each fold's first step
    folds = [FoldPolicies(Period(times[first], times[first + 2]), [always(actions[first])]) for first in actions]
    # Long, still long at no cost, then one reversal at the open after the third fold's first close.
    assert (10_000 - joined(simulation, folds).equity).tolist() == pytest.approx([0, 1, 1, 1, 1, 1, 1, 3, 3])


def test_one_policy_through_every_fold_is_its_backtest_whenever_symbols_come_and_go():
    bars = several(early=random_bars(200), late=random_bars(200, 1, start="2020-01-05"), whole=random_bars(300, 2))
    policy = random_policy(bars, stop_loss=0.01)
    simulation = simulated(bars, stop_loss=0.01)
    times = np.unique(simulation.panel.times)[WARM_UP:]
    folds = [FoldPolicies(Period(part[0], part[-1]), [policy]) for part in np.array_split(times, 5)]
    result = joined(simulation, folds)
    alone = backtest(bars, policy)
    assert len(result.fills) > 100
    assert result.fills.equals(alone.fills)
    assert result.equity.equals(alone.equity)
