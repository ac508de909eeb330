"""The learners' risk model in torch, against a dense covariance matrix."""

import numpy as np
import pytest
import torch

from tests.support.panels import factor_returns, from_returns
from tradesim.market import Panel, ReadSettings, risk_model
from tradesim_agents.learners.risk import RiskHistory

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def test_the_volatility_in_torch_is_that_of_the_dense_matrix():
    model = risk_model(Panel.read(from_returns(factor_returns(150, 6)[0]), ReadSettings()))
    times = [90, 120, 149]
    weights = np.random.default_rng(0).normal(size=(3, 6)).astype(np.float32)
    found = RiskHistory(model, torch.device("cpu")).at(torch.tensor(times)).volatility_of(torch.from_numpy(weights))
    expected = [np.sqrt(row @ model.covariance(time) @ row) for row, time in zip(weights, times, strict=True)]
    assert found[:, 0].tolist() == pytest.approx(expected, rel=1e-5)
