"""What a user is told when a portfolio's limits do not do what they probably expected."""

import numpy as np
import pandas as pd
import pytest

from tests.support.panels import factor_returns, from_returns, portfolio, wide
from tradesim import InputError
from tradesim.cli import tables
from tradesim.errors import collecting_notices
from tradesim.evaluation import Comparison

pytestmark = [pytest.mark.filterwarnings("ignore::tradesim.Notice"), pytest.mark.slow]
BARS = from_returns(factor_returns(200, 8)[0])
CLOSES = wide(BARS)
WEIGHTS = pd.DataFrame(np.random.default_rng(0).normal(0, 0.1, CLOSES.shape), CLOSES.index, CLOSES.columns)
FREE = {"fee_bps": 0, "max_drawdown": 0.999}  # The drawdown limit never acts. It shares the limits' tests' kernel.


def notices(policy, bars=BARS, **settings):
    shown = []
    with collecting_notices(shown):
        portfolio(bars, policy, **FREE | settings)
    return " ".join(shown)


def test_a_neutral_book_that_is_too_calm_is_not_told_to_give_up_neutrality():
    said = notices(WEIGHTS, portfolio_vol=0.1, max_gross=9, max_net=0, max_beta=0, max_weight=0.15)
    assert "could not reach portfolio_vol = 0.1. Raise max_weight." in said


def test_a_turnover_limit_that_keeps_the_volatility_low_is_named():
    limits = {"portfolio_vol": 0.1, "max_gross": 9, "max_turnover": 0.05}
    assert "max_turnover = 0.05 kept the portfolio from reaching portfolio_vol = 0.1" in notices(WEIGHTS, **limits)
    assert "portfolio_vol" not in notices("equal-weight", **limits)
    assert "portfolio_vol" not in notices("equal-weight", start=CLOSES.index[-10], **limits)  # It is still buying.


def test_a_long_only_book_is_not_told_to_ask_for_shorts():
    assert "long_only forbids the shorts" in notices("equal-weight", max_beta=0, long_only=True)
    assert "Subtracting the weights' mean" in notices("equal-weight", max_beta=0)


def test_a_book_with_both_sides_that_cannot_be_neutral_is_told_to_raise_max_beta():
    assert "Raise max_beta, or add symbols" in notices({"S000": 0.5, "S001": -0.5}, max_net=0, max_beta=0)


def test_a_universe_that_is_marked_only_on_some_dates_gets_a_notice():
    is_marked = BARS["timestamp"].isin(CLOSES.index[::50])
    marked = BARS.assign(member=np.where(is_marked, 1, np.nan))
    assert "The universe is empty at 195 of 199 closes" in notices("equal-weight", marked, universe="member")
    assert "universe" not in notices("equal-weight", BARS.assign(member=True), universe="member")


@pytest.mark.parametrize("name", ["max_weight", "max_net", "max_turnover"])
def test_a_limit_in_percent_gets_a_notice(name):
    assert "For 5%, give 0.05." in notices("equal-weight", **{name: 5})
    assert "For 5%" not in notices("equal-weight", max_gross=5, **{name: 5})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_weight": {"S000": 0.1}}, "Bad setting max_weight: .*per_symbol"),
        ({"universe": ["S000", "S001"]}, "For a fixed list of symbols, use symbol"),
        ({"universe": "S000,S001"}, "fixed list of symbols, use the setting symbol"),
        ({"universe": "member"}, "replace any other text in it"),
    ],
)
def test_a_limit_in_the_wrong_form_is_pointed_to_the_right_one(settings, message):
    with pytest.raises(InputError, match=message):
        portfolio(BARS.assign(member="x"), "equal-weight", **settings)


def test_a_neutral_books_summary_and_report_explain_its_limits(tmp_path, capsys):
    result = portfolio(BARS, WEIGHTS, portfolio_vol=0.2, max_net=0, **FREE)
    counts = result.metrics["limits"]
    assert counts["below_portfolio_vol"]
    assert "below_portfolio_vol" not in str(result)
    assert "alpha over the equal-weight portfolio scaled to portfolio_vol" in str(result)
    tables.risk_and_limits(result.metrics)
    printed = capsys.readouterr().out
    assert f"{result.metrics['volatility']:.1%} a year" in printed
    assert f"max_net {counts['max_net']}" in printed

    assert Comparison([result]).summary["baselines"]["inverse-volatility"]["net_exposure"] > 0.1
    result.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "max_net changed the weights" in page
    assert "the volatility was below portfolio_vol" in page
    assert "The target, portfolio_vol, is 20%" in page
    assert "scaled toward a volatility of 20%" in page
