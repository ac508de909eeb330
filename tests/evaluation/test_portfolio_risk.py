"""What a portfolio's result says about its risk, and the baselines that are built on the risk model."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tests.support.commands import in_process
from tests.support.panels import factor_returns, from_returns, portfolio, ragged, random_weights
from tradesim import InputError, Notice, backtest
from tradesim.evaluation import risk
from tradesim.market.risk.estimate import has_risk_model

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.errors.Notice", "error::RuntimeWarning")

RETURNS, COVARIANCE = factor_returns(700, 4)
BARS = from_returns(RETURNS)
WITH_LIMITS = {"max_gross": 5, "fee_bps": 0, "max_drawdown": 0.999}  # The last shares the limits' tests' kernel.
MIX = {"S000": 0.6, "S001": 0.3, "S002": -0.1}


def test_predicted_and_realised_risk_are_near_the_truth():
    weights = np.array([*MIX.values(), 0])
    market = np.full(4, 0.25)
    variance = weights @ COVARIANCE @ weights
    result = portfolio(BARS, MIX, fee_bps=0)
    means = result.risk[200:].mean()
    for kind in ("predicted", "realised"):
        assert means[f"{kind}_volatility"] == pytest.approx(np.sqrt(261 * variance), rel=0.1)
        true_beta = weights @ COVARIANCE @ market / (market @ COVARIANCE @ market)
        assert means[f"{kind}_beta"] == pytest.approx(true_beta, abs=0.08)
    assert_allclose(result.risk_shares[200:].mean(), weights * (COVARIANCE @ weights) / variance, atol=0.05)
    assert_allclose(result.risk_shares[1:].sum(axis=1), 1)
    assert result.risk[:20].isna().all(axis=None)


@pytest.mark.slow
def test_later_bars_change_no_earlier_risk():
    bars = ragged(200, ends=False)
    weights = random_weights(bars)
    cut = weights.index[140]
    whole = portfolio(bars, weights)
    part = portfolio(bars[bars["timestamp"] <= cut], weights[:cut])
    pd.testing.assert_frame_equal(part.risk, whole.risk[:cut])
    pd.testing.assert_frame_equal(part.risk_shares, whole.risk_shares[:cut])


@pytest.mark.slow
def test_the_command_prints_saves_and_draws_the_risk(tmp_path):
    BARS.to_parquet(tmp_path / "bars.parquet")
    command = f"backtest {tmp_path / 'bars.parquet'} --portfolio --policy S000=0.6,S001=0.3,S002=-0.1"
    printed = json.loads(in_process(f"{command} --json --out {tmp_path / 'out'}"))
    summary = printed["risk"]
    assert summary["realised_volatility"] == pytest.approx(printed["volatility"])
    assert summary["predicted_volatility"] == pytest.approx(printed["volatility"], rel=0.1)
    assert sum(summary["shares"].values()) == pytest.approx(1)
    assert f"Its volatility was {printed['volatility']:.1%} a year (predicted" in in_process(command)

    saved = pd.read_parquet(tmp_path / "out/risk.parquet").set_index("timestamp")
    pd.testing.assert_frame_equal(saved, portfolio(BARS, MIX).risk)
    shares = pd.read_parquet(tmp_path / "out/risk_shares.parquet").set_index("symbol")
    assert shares["share"].to_dict() == summary["shares"]
    page = (tmp_path / "out/report.html").read_text()
    assert all(text in page for text in ('id="volatility"', 'id="beta"', "Shares of the risk"))

    backtest(BARS, "flat").save(tmp_path / "out")
    assert not list((tmp_path / "out").glob("risk*"))


@pytest.mark.slow
def test_the_risk_of_many_bars_is_measured_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(risk, "MAX_UNASKED_BARS", 100)
    result = portfolio(BARS, MIX)
    result.save(tmp_path)
    assert "share of risk" not in str(result)
    assert not has_risk_model(result.records[0].simulation.panel)
    assert "Read result.risk" in (tmp_path / "report.html").read_text()

    assert len(result.risk) == len(RETURNS)
    result.save(tmp_path)
    assert "share of risk" in str(result)
    assert (tmp_path / "risk.parquet").exists()


@pytest.mark.parametrize(("policy", "count"), [("flat", 100), ("equal-weight", 2), ("equal-weight", 10)])
def test_a_flat_or_very_short_backtest_has_no_prediction_to_print(policy, count):
    result = portfolio(from_returns(RETURNS[:count]), policy)
    assert "Its volatility" not in str(result)
    assert not result.risk["predicted_volatility"].gt(0).any()


@pytest.mark.parametrize("settings", [{}, {"rebalance": "month-end"}, {"vol_target": 0.05}])
def test_risk_parity_shares_the_risk_equally_and_minimum_variance_has_least(settings):
    parity, least, equal = (
        portfolio(BARS, name, start="2016", **settings) for name in ("risk-parity", "minimum-variance", "equal-weight")
    )
    assert_allclose(parity.risk_shares[1:].mean(), 0.25, atol=0.02)
    assert least.weights.min(axis=None) >= 0

    def volatility_when_fully_invested(result):
        return (result.risk["predicted_volatility"] / result.weights.sum(axis=1)).mean()

    assert volatility_when_fully_invested(least) < min(map(volatility_when_fully_invested, (parity, equal)))


def test_vol_target_alone_says_what_the_volatility_was():
    with pytest.warns(Notice, match="give portfolio_vol") as notices:
        result = portfolio(BARS, "equal-weight", vol_target=0.1, fee_bps=1)
    assert any(f"was {result.metrics['volatility']:.1%} a year" in str(notice.message) for notice in notices)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["equal-weight", "momentum", "minimum-variance"])
def test_realised_volatility_is_near_portfolio_vol(policy):
    result = portfolio(BARS, policy, portfolio_vol=0.1, start="2016", **WITH_LIMITS)
    assert result.metrics["volatility"] == pytest.approx(0.1, rel=0.12)
    assert result.risk["predicted_volatility"][1:].mean() == pytest.approx(0.1, rel=0.03)


@pytest.mark.slow
def test_the_beta_shown_is_the_one_that_max_beta_limits():
    result = portfolio(BARS, {"S000": 1, "S001": -0.3}, max_beta=0, benchmark="S002", start="2016", **WITH_LIMITS)
    assert result.weights["S001"].iloc[-1] < 0
    assert result.risk["predicted_beta"].abs().median() < 0.02
    assert "its beta to S002" in str(result)


def test_beta_to_chooses_the_market_without_limiting_anything():
    assert_allclose(portfolio(BARS, {"S002": 0.5}, beta_to="S002").risk["predicted_beta"][20:], 0.5, rtol=0.03)
    with pytest.raises(InputError, match="'SPY', which is no symbol"):
        portfolio(BARS, MIX, beta_to="SPY")
