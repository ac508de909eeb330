"""Train, validation and test periods, and what may be learned from which."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tradesim
from tests.support.bars import random_bars
from tradesim import InputError
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.splits import split


def test_periods_are_in_order_with_gaps_between_them():
    assert split(np.arange(110), 0.2, 0.1, gap_bars=5) == (Period(0, 69), Period(75, 94), Period(100, 109))
    assert split(np.arange(100), 0.2, 0.1, gap_bars=0) == (Period(0, 69), Period(70, 89), Period(90, 99))


def test_too_few_bars_names_the_period():
    with pytest.raises(InputError, match="the test period would get 5, and it needs 10"):
        split(np.arange(100), 0.2, 0.05, gap_bars=0)


@pytest.mark.parametrize(
    ("end", "last"),
    [
        ("2020-02-03", "2020-02-03T23:59:59"),
        ("2020-02", "2020-02-29T23:59:59"),
        ("2020-02-03T10:00", "2020-02-03T10:00:00"),
    ],
)
def test_an_end_takes_in_all_of_what_it_names(end, last):
    assert Period.parse("2020-01-01", end).plain()["end"].startswith(last)


def test_scaling_comes_from_the_training_period_alone():
    def scaled(later):
        panel = Panel(tradesim.load_bars(random_bars(70, feature_a=[99] * 64 + [1, 2, 3] + [later] * 3)))
        simulation = Simulation.observed(panel, MarketSettings(features=("feature_a",)))
        return simulation.scaled_on(Period(end=int(panel.times[66]))).market.features[64:68, 0]

    assert list(scaled(10)) == pytest.approx([-1.2247, 0, 1.2247, 9.798], abs=1e-3)
    assert_array_equal(scaled(10)[:3], scaled(-500)[:3])
