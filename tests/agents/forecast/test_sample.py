"""The returns that a forecast is fitted to."""

import pytest

from tests.support.learners import make_problem
from tradesim.market.synthetic import planted_signal
from tradesim_agents.forecast.sample import HORIZONS, Sample


def test_no_return_reaches_across_a_folds_end():
    problem, _ = make_problem(planted_signal(3000, 0.1, seed=1, phi=0.93, volatility=0.003))
    sample = Sample.of(problem.simulation, problem.train_ranges)
    for stop in sample.fold_bounds[1:]:
        assert sample.returns[:, stop - 1] * HORIZONS == pytest.approx([sample.returns[0, stop - 1]] * 4, abs=1e-6)
    assert sample.returns[2, 0] == pytest.approx(sample.returns[0, :16].mean(), abs=1e-6)
