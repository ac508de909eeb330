"""The risk model: what it may know, how well it estimates, and its arithmetic against plain dense matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import eigh
from scipy.optimize import nnls

from tests.support.panels import factor_returns, from_returns, ragged, wide
from tradesim.market import Panel, ReadSettings, risk_model
from tradesim.market.risk import estimate
from tradesim.market.risk.correlation import fit_factors
from tradesim.market.risk.portfolios import minimum_variance_weights, risk_parity_weights

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.errors.Notice", "error::RuntimeWarning")


def model_of(bars):
    return risk_model(Panel.read(bars, ReadSettings()))


def correlation(model, time=-1):
    volatility = model.volatility[time].astype(float)
    return model.covariance(time) / np.outer(volatility, volatility)


def gappy(every, count, symbols=6, seed=0):
    """Return bars of correlated symbols that list late, end early and miss bars at random."""
    random = np.random.default_rng(seed)
    bars = from_returns(factor_returns(count, symbols, seed)[0], every)
    steps = bars.groupby("symbol").cumcount()
    first, last = (bars["symbol"].map(dict(zip(bars["symbol"].unique(), ends, strict=True))) for ends in (
        np.r_[0, random.integers(0, count * 2 // 3, symbols - 1)],
        np.r_[count, random.integers(count * 3 // 4, 2 * count, symbols - 1)],
    ))  # fmt: skip
    return bars[(steps >= first) & (steps < last) & ((random.random(len(bars)) > 0.05) | (first == 0))]


PANELS = {
    "halts": lambda: ragged(300),
    "daily": lambda: gappy("B", 400),
    "more symbols than returns": lambda: gappy("B", 150, symbols=45),
    "weekly": lambda: gappy("W", 150),
    "4-hourly": lambda: gappy("4h", 500),
    "5-minute": lambda: gappy("5min", 1500),
}


@pytest.mark.parametrize("kind", PANELS)
@pytest.mark.parametrize("large_window", [estimate.LARGE_WINDOW, 100])
def test_later_bars_change_nothing_earlier(kind, large_window, monkeypatch):
    monkeypatch.setattr(estimate, "LARGE_WINDOW", large_window)
    bars = PANELS[kind]()
    whole = model_of(bars)
    closes = wide(bars)
    for cut in np.random.default_rng(0).integers(10, len(closes), 3):
        earlier = bars[bars["timestamp"] <= closes.index[cut]]
        symbols = closes.columns.get_indexer(sorted(earlier["symbol"].unique()))
        part = model_of(earlier)
        assert_array_equal(part.volatility, whole.volatility[: cut + 1, symbols])
        for time in (cut // 2, cut):
            assert_allclose(part.covariance(time), whole.covariance(time)[np.ix_(symbols, symbols)], rtol=1e-12)


@pytest.mark.parametrize("kind", PANELS)
def test_the_order_of_the_symbols_changes_nothing(kind):
    bars = PANELS[kind]()
    names = sorted(bars["symbol"].unique())
    order = np.random.default_rng(1).permutation(len(names))
    model = model_of(bars)
    shuffled = model_of(
        bars.assign(symbol=bars["symbol"].map({old: names[new] for old, new in zip(names, order, strict=True)}))
    )
    assert_allclose(shuffled.volatility[:, order], model.volatility, rtol=1e-6)
    assert_allclose(shuffled.loadings[:, order], model.loadings, atol=1e-6)
    assert_allclose(shuffled.specific[:, order], model.specific, atol=1e-6)


def awkward_returns():
    """Return returns with a twin, a mirror image, a price that never moves, one that stops, and a bad price."""
    returns = factor_returns(300, 7)[0]
    returns[:, 1] = returns[:, 0]
    returns[:, 2] = -returns[:, 0]
    returns[:, 3] = 0
    returns[100:, 4] = 0
    returns[150:152, 5] = (0.9, 1 / 1.9 - 1)
    return returns


@pytest.mark.parametrize(
    "returns",
    [awkward_returns(), awkward_returns()[:, :1], awkward_returns()[:, :2], np.zeros((90, 2)), np.full((3, 2), 0.01)],
    ids=["awkward", "one symbol", "twins", "still", "three bars"],
)
def test_any_bars_give_a_valid_model(returns):
    model = model_of(from_returns(returns))
    assert np.isfinite(model.volatility).all()
    assert model.volatility.min() > 0
    assert model.specific.min() > 0
    assert_allclose(np.square(model.loadings).sum(axis=2) + model.specific, 1, rtol=1e-5)


def test_it_recovers_a_known_covariance():
    returns, truth = factor_returns(1000, 30)
    model = model_of(from_returns(returns))
    deviations = np.sqrt(np.diag(truth))
    assert_allclose(model.volatility[500:].mean(axis=0), deviations * np.sqrt(261), rtol=0.15)
    true_correlation = truth / np.outer(deviations, deviations)
    assert np.abs(correlation(model) - true_correlation).mean() < 0.05


@pytest.mark.parametrize("symbols", [15, 120])
def test_the_risk_of_an_optimised_portfolio_is_not_understated(symbols):
    returns, truth = factor_returns(500, symbols)
    model = model_of(from_returns(returns))
    times = range(250, 500)
    forecasts = np.random.default_rng(0).normal(size=(len(times), symbols))
    weights = np.array([np.linalg.solve(correlation(model, time), forecasts[row]) for row, time in enumerate(times)])
    weights /= model.volatility[times]
    true_volatility = np.sqrt(261 * np.einsum("ti,ij,tj->t", weights, truth, weights))
    assert np.mean(true_volatility / model.volatility_of(weights, times)) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("blocks", [16, 24, 30, 40])
def test_about_as_many_returns_as_symbols_leave_no_portfolio_looking_safe(blocks):
    returns, truth = factor_returns(blocks, 30)
    deviations = np.sqrt(np.diag(truth))
    loadings, specific = fit_factors(returns.T, np.ones(blocks))
    predicted = loadings @ loadings.T + np.diag(specific)
    worst_variance_ratio = eigh(truth / np.outer(deviations, deviations), predicted, eigvals_only=True).max()
    assert np.sqrt(worst_variance_ratio) < 2.5


def test_markets_that_close_at_different_times_are_still_correlated():
    news = np.random.default_rng(0).normal(0, 0.007, 2001)
    early = news[:-1].reshape(-1, 2).sum(axis=1)
    late = news[1:].reshape(-1, 2).sum(axis=1)  # the same price, half a day later
    assert np.corrcoef(early, late)[0, 1] < 0.55
    assert correlation(model_of(from_returns(np.column_stack([early, late]))))[0, 1] > 0.72


def test_first_bars_and_a_new_symbol_get_cautious_guesses():
    random = np.random.default_rng(0)
    bars = from_returns(random.normal(0, 0.01, (700, 1)) + random.normal(0, 0.005, (700, 6)))
    model = model_of(bars[(bars["symbol"] != "S000") | (bars.groupby("symbol").cumcount() >= 600)])
    assert (model.volatility[:20] == 1).all()
    assert model.volatility[605, 0] > 1.2 * model.volatility[605, 1:].mean()
    assert model.volatility[-1, 0] == pytest.approx(model.volatility[-1, 1:].mean(), rel=0.25)
    for time in (605, 660, 699):  # The truth is 0.8, and counting its missing returns as 0 would give about 0.3.
        assert correlation(model, time)[0, 1:].mean() == pytest.approx(0.8, abs=0.12)


def test_a_halt_does_not_look_calm_or_uncorrelated():
    random = np.random.default_rng(0)
    returns = random.normal(0, 0.01, (600, 1)) + random.normal(0, 0.005, (600, 6))
    returns[450:590, 0] = 0
    model = model_of(from_returns(returns))
    for time in (520, 599):
        assert model.volatility[time, 0] == pytest.approx(0.18, rel=0.3)
        assert correlation(model, time)[0, 1:].mean() == pytest.approx(0.8, abs=0.1)


@pytest.fixture(scope="module")
def model():
    return model_of(from_returns(factor_returns(200, 25)[0]))


TIMES = np.array([0, 120, 121, 122, 199])


@pytest.fixture
def tradable():
    tradable = np.random.default_rng(0).random((len(TIMES), 25)) < 0.7
    tradable[2] = tradable[1]
    return tradable


def test_volatility_and_betas_are_those_of_the_dense_matrix(model):
    weights, benchmark = np.random.default_rng(0).normal(size=(2, len(TIMES), 25))
    weights[:, 3] = np.nan
    for row, time in enumerate(TIMES):
        covariance = model.covariance(time)
        held = np.nan_to_num(weights[row])
        variance = held @ covariance @ held
        assert model.volatility_of(weights, TIMES)[row] == pytest.approx(np.sqrt(variance))
        assert_allclose(model.times_covariance(weights, TIMES)[row], covariance @ held)
        with_benchmark = covariance @ benchmark[row]
        assert_allclose(model.betas(benchmark, TIMES)[row], with_benchmark / (benchmark[row] @ with_benchmark))
    assert not model.betas(np.zeros(weights.shape), TIMES).any()


def test_minimum_variance_is_the_exact_optimum_at_its_refresh(model, tradable):
    weights = minimum_variance_weights(model, tradable, TIMES)
    assert not weights[~tradable].any()
    for row, (time, kept) in enumerate(zip(TIMES, tradable, strict=True)):
        refresh_time = np.flatnonzero(model.refresh == model.refresh[time])[0]
        root = np.linalg.cholesky(model.covariance(refresh_time)[np.ix_(kept, kept)])
        best, _ = nnls(root.T, np.linalg.solve(root, np.ones(kept.sum())))
        assert_allclose(weights[row, kept], best / best.sum(), atol=1e-6)


def test_risk_parity_gives_each_tradable_symbol_the_same_share(model, tradable):
    weights = risk_parity_weights(model, tradable, TIMES)
    assert_allclose(weights.sum(axis=1), 1)
    shares = weights * model.betas(weights, TIMES)
    assert_allclose(shares, tradable / tradable.sum(axis=1, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("optimise", [minimum_variance_weights, risk_parity_weights])
def test_nothing_is_held_when_nothing_is_tradable(model, optimise):
    assert not optimise(model, np.zeros((len(TIMES), 25), bool), TIMES).any()
