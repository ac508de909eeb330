"""The step from signals to a portfolio's positions, against dense linear algebra."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from tradesim.engine.settings import MarketSettings
from tradesim.policies import NoTradeBand, RiskAllocation
from tradesim_agents.learners.risk import invert_on_gpu, invert_with_torch

RANDOM = np.random.default_rng(0)
SYMBOLS = 12
LISTED = (np.arange(SYMBOLS) % 5 != 0).astype(float)
VOLATILITY = RANDOM.uniform(0.1, 0.4, SYMBOLS)
LOADINGS = RANDOM.uniform((0.4, -0.4, -0.4), (0.7, 0.4, 0.4), (SYMBOLS, 3))
SIGNALS = RANDOM.normal(0.3, 0.5, SYMBOLS)
BAND = NoTradeBand(signal_gain=1.0, half_width=0.2, rate=0.5)


def allocation(kept=0.5, listed=LISTED, volatility=VOLATILITY, loadings=LOADINGS, **given):
    return RiskAllocation(MarketSettings.parse(given, {"portfolio": True}), listed, volatility, loadings, kept)


def covariance(kept):
    correlation = kept * LOADINGS @ LOADINGS.T
    np.fill_diagonal(correlation, 1)
    return (correlation * np.outer(VOLATILITY, VOLATILITY))[np.ix_(LISTED > 0, LISTED > 0)]


def assert_proportional(actual, expected):
    assert_allclose(actual / np.abs(actual).sum(), expected / np.abs(expected).sum(), atol=1e-7)


@pytest.mark.parametrize("kept", [0.0, 0.5, 0.95])
def test_the_positions_are_those_with_the_highest_sharpe_ratio(kept):
    centres = allocation(kept).centres(SIGNALS)
    assert_proportional(centres[LISTED > 0], np.linalg.solve(covariance(kept), (SIGNALS * VOLATILITY)[LISTED > 0]))
    assert not centres[LISTED == 0].any()


@pytest.mark.parametrize("limits", [["max_net"], ["max_beta"], ["max_net", "max_beta"]], ids=str)
def test_neutral_positions_are_the_best_that_have_no_exposure(limits):
    ones = np.ones(int(LISTED.sum()))
    exposures = np.array([{"max_net": ones, "max_beta": covariance(1) @ ones}[name] for name in limits])
    system = np.block([[covariance(0.5), exposures.T], [exposures, np.zeros((len(limits), len(limits)))]])
    best = np.linalg.solve(system, np.r_[(SIGNALS * VOLATILITY)[LISTED > 0], np.zeros(len(limits))])[: len(ones)]
    assert_proportional(allocation(**dict.fromkeys(limits, 0)).centres(SIGNALS)[LISTED > 0], best)


def test_under_vol_target_the_sizing_by_volatility_is_left_to_the_simulator():
    by_risk = allocation(vol_target=0.1).centres(SIGNALS)
    assert_proportional(by_risk / VOLATILITY, allocation().centres(SIGNALS))


def test_the_size_does_not_depend_on_how_many_symbols_move_together():
    for count in (3, 300):
        alike = allocation(listed=np.ones(count), volatility=np.full(count, 0.2), loadings=np.full((count, 1), 0.7))
        assert_allclose(alike.centres(np.full(count, 0.8)), 0.8, rtol=1e-6)


def test_a_calm_symbol_has_a_wider_band_for_its_risk():
    two = allocation(listed=np.ones(2), volatility=np.array([0.02, 0.16]), loadings=np.zeros((2, 1)))
    lower, upper = two.edges(np.zeros(2), 0.1)
    calm, volatile = (upper - lower) / two.unit
    assert calm / volatile == pytest.approx(2)


def test_a_price_that_stands_still_does_not_take_the_whole_account():
    volatility = np.r_[1e-6, np.full(99, 0.2)]
    centres = allocation(listed=np.ones(100), volatility=volatility, loadings=np.zeros((100, 1))).centres(np.ones(100))
    assert centres[0] / centres[1] == pytest.approx(20, rel=0.02)


def test_long_only_positions_are_never_short_and_no_signal_means_flat():
    zeros = np.zeros(SYMBOLS)
    shares = allocation(long_only=True).next_shares(BAND, zeros, zeros, SIGNALS)
    assert shares.min() == 0 < shares.max()
    assert not allocation(max_net=0).next_shares(BAND, zeros, zeros, zeros).any()
    assert not allocation(listed=zeros, max_beta=0).next_shares(BAND, zeros, zeros, SIGNALS).any()


def test_the_symbols_order_changes_nothing():
    order = RANDOM.permutation(SYMBOLS)
    shuffled = allocation(0.5, LISTED[order], VOLATILITY[order], LOADINGS[order]).centres(SIGNALS[order])
    assert_allclose(shuffled, allocation().centres(SIGNALS)[order], atol=1e-12)


@pytest.mark.parametrize("invert", [invert_with_torch, invert_on_gpu])
def test_torch_gives_the_same_positions_with_a_gradient(invert):
    settings = MarketSettings.parse({"portfolio": True, "max_net": 0, "max_beta": 0})
    positions = RANDOM.normal(size=SYMBOLS)
    arrays = (LISTED, VOLATILITY, LOADINGS, positions, SIGNALS)
    listed, volatility, loadings, held, signals = (torch.tensor(np.array([each, each])) for each in arrays)
    scores = torch.zeros_like(signals, requires_grad=True)
    in_torch = RiskAllocation(settings, listed, volatility, loadings, 0.5, invert)
    shares = in_torch.next_shares(BAND, scores, held, signals)
    expected = allocation(max_net=0, max_beta=0).next_shares(BAND, 0.0, positions, SIGNALS)
    assert_allclose(shares.detach(), [expected, expected], atol=1e-12)
    [gradient] = torch.autograd.grad(shares.square().sum(), scores)
    assert gradient.isfinite().all()
    assert gradient.any()
