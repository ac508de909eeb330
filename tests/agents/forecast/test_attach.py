"""Fitting a forecast to a small market, and attaching it to that market and to another."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.learners import WITH_FORECAST, make_problem
from tradesim.engine.simulation import Simulation
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents.forecast.attach import with_added_features
from tradesim_agents.training.forecasting import with_forecast

BARS = planted_signal(1000, 0.3, seed=1, phi=0.9)
SETTINGS = WITH_FORECAST | {"features": ["return_1", "feature_signal"]}


@pytest.fixture(scope="module")
def fitted_problem():
    return with_forecast(*make_problem(BARS, **SETTINGS))


def test_the_forecast_follows_a_planted_signal(fitted_problem):
    observed = fitted_problem.simulation.market.forecast
    assert np.corrcoef(observed[100:], BARS["feature_signal"][100:])[0, 1] > 0.9
    assert fitted_problem.simulation.layout.observed[-1] == "forecast"


def test_a_stored_forecast_is_observed_as_the_fitted_one_was(fitted_problem, tmp_path):
    fitted_problem.fitted.save(tmp_path / "forecast.safetensors")
    resumed = with_forecast(*make_problem(BARS, **SETTINGS), stored=tmp_path / "forecast.safetensors")
    assert_array_equal(resumed.simulation.market.forecast, fitted_problem.simulation.market.forecast)
    assert resumed.fitted.summary() == fitted_problem.fitted.summary()
    assert resumed.forecast.rule == fitted_problem.forecast.rule


def test_too_few_bars_give_a_forecast_of_nothing():
    problem = with_forecast(*make_problem(BARS[:220], **SETTINGS))
    assert problem.fitted.too_few
    assert problem.fitted.forecast.is_nothing
    assert not problem.simulation.market.forecast.any()


@pytest.mark.parametrize("given", [{}, {"portfolio": True, "window": 2, "slow_timeframe": "1w"}])
@pytest.mark.filterwarnings("ignore:feature_signal starts late")
def test_added_features_are_those_that_a_fresh_simulation_computes(given):
    bars = relative_signal(3, 2500, 0.1, seed=1)
    bars.loc[:199, "feature_signal"] = np.nan  # one symbol warms up late
    problem, _ = make_problem(bars, **given)
    added = with_added_features(problem.simulation, problem.train)
    assert "return_256" in added.layout.names

    unscaled = replace(added.layout, scaling=None)
    fresh = Simulation.build(added.panel, added.settings, unscaled).scaled_on(problem.train)
    assert (added.market.features == fresh.market.features).all()
    assert np.array_equal(added.layout.scaling, fresh.layout.scaling)
    assert added.ready == fresh.ready
