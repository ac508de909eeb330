"""A portfolio's forecast: how its parts are mixed, and how its rule uses the risk model."""

import numpy as np
import pytest

import tradesim
from tests.support.learners import WITH_FORECAST, make_problem
from tests.support.panels import from_returns
from tradesim.market.synthetic import factor_market
from tradesim.policies import Policy
from tradesim_agents.forecast.symbol_sample import SymbolSample
from tradesim_agents.training.forecasting import with_forecast

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tradesim.Notice")]
PLANTED = factor_market(16, 1500, 0.08, seed=1)
ONE_FEATURE = {"features": ["feature_signal"]}


def rule_for(bars, **given):
    simulation = with_forecast(*make_problem(bars, portfolio=True, **WITH_FORECAST | given)).simulation
    return Policy.from_forecast(simulation.layout, simulation.settings)


def test_the_rule_comes_close_to_the_best_portfolio_of_a_market_with_factors():
    rule = rule_for(PLANTED.bars, fee_bps=0, **ONE_FEATURE)
    other = factor_market(24, 1500, 0.08, seed=2)
    given = {"portfolio": True, "fee_bps": 0, "start": "2001-06-01"}

    def sharpe(policy):
        return tradesim.backtest(other.bars, policy, **given).metrics["sharpe"]

    without_risk_model = other.best_weights * 0 + other.expected / np.diag(other.covariance) / 1000
    assert sharpe(without_risk_model) < 0.7 * sharpe(other.best_weights)
    assert sharpe(rule) > 0.88 * sharpe(other.best_weights)
    assert rule.layout.correlation_kept > 0.5
    assert Policy.from_parts(*rule.parts()).layout.correlation_kept == rule.layout.correlation_kept


def with_signal(returns, signal):
    return tradesim.load_bars(from_returns(returns).assign(feature_signal=signal.T.ravel()))


def slow_series(random, bars, symbols):
    """Return unit-variance series that change every 250 bars."""
    return random.normal(size=(-(-bars // 250), symbols)).repeat(250, axis=0)[:bars]


@pytest.mark.parametrize(
    ("given", "least", "most"), [({}, 0.4, 1.0), ({"max_net": 1}, 0.4, 1.0), ({"max_net": 0}, -0.1, 0.1)], ids=str
)
def test_the_forecast_has_the_markets_drift_unless_the_book_is_neutral(given, least, most):
    random = np.random.default_rng(0)
    signal = slow_series(random, 2500, 10)
    signal -= signal.mean(axis=1, keepdims=True)
    bars = with_signal(0.01 * (0.08 * signal + 0.08 + random.normal(size=signal.shape)), signal)
    problem = with_forecast(
        *make_problem(bars, portfolio=True, features=["relative_feature_signal"], **WITH_FORECAST | given)
    )
    assert least < problem.simulation.market.forecast.mean() < most


def test_a_slow_signal_is_found_under_a_noisy_feature_and_traded_gradually():
    random = np.random.default_rng(0)
    signal = slow_series(random, 2000, 12)
    noisy = signal + 4 * random.normal(size=signal.shape)
    bars = with_signal(0.01 * (0.15 * signal + random.normal(size=signal.shape)), noisy)
    simulation = with_forecast(*make_problem(bars, portfolio=True, **WITH_FORECAST)).simulation
    assert np.corrcoef(simulation.market.forecast, signal.T.ravel())[0, 1] > 0.7
    assert simulation.layout.forecast.rule.rate < 1


def test_a_least_order_size_keeps_the_rule_from_trading_in_small_steps():
    bars = factor_market(8, 1500, 0.15, seed=1, phi=0.995).bars
    assert rule_for(bars, **ONE_FEATURE).layout.forecast.rule.rate < 1
    assert rule_for(bars, no_trade_band=0.005, **ONE_FEATURE).layout.forecast.rule.rate == 1


def test_symbols_that_list_later_do_not_change_the_costs_that_the_rule_expects():
    bars = PLANTED.bars
    is_late = bars["symbol"].cat.codes >= 4
    given = {"portfolio": True, "portfolio_vol": 0.1, "max_gross": 10, "impact_bps": 20} | WITH_FORECAST | ONE_FEATURE

    def expected_costs(bars):
        problem, _ = make_problem(tradesim.load_bars(bars), **given)
        sample = SymbolSample.of(problem.simulation, problem.train_ranges)
        return sample.search(np.ones(len(sample.rows))).order_costs

    lists_at = bars["timestamp"].quantile(0.9)
    with_late = expected_costs(bars[~is_late | (bars["timestamp"] > lists_at)])
    np.testing.assert_allclose(with_late, expected_costs(bars[~is_late]))


def test_a_neutral_book_on_a_changing_universe_keeps_its_edge_and_its_volatility():
    bars = PLANTED.bars
    is_member = (bars["symbol"].cat.codes + bars["timestamp"].dt.quarter) % 4 > 0
    bars = bars.assign(member=is_member)
    given = {"universe": "member", "max_net": 0, "portfolio_vol": 0.1, "max_gross": 10}
    result = tradesim.backtest(bars, rule_for(bars, **given | ONE_FEATURE), start="2001-06-01")
    assert result.metrics["sharpe"] > 3
    assert result.metrics["volatility"] == pytest.approx(0.1, rel=0.15)
