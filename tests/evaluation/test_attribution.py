"""What a report says that a policy has learned."""

import numpy as np
import pytest

import tradesim_agents
from tradesim import backtest
from tradesim.evaluation import attribution
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.reporting import build_report
from tradesim.market.synthetic import planted_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(10_000, 0.3, seed=0)


def report(policy, **settings):
    return build_report(Comparison([backtest(BARS, policy, **settings)]), "mine", "")


@pytest.mark.slow
def test_the_feature_that_decides_is_named_with_its_direction(tmp_path):
    run = tradesim_agents.train(BARS, algo="forecast", out=tmp_path, tensorboard=False)
    contrary = report(lambda seen: 2 * (seen[1] < 0), features=["gap", "feature_signal", "range"])
    for found, method, side in ((report(run), attribution.SHUFFLED, 1), (contrary, attribution.ASSOCIATED, -1)):
        assert (found.dependence.idxmax(), found.dependence.name) == ("feature_signal", method)
        assert found.dependence.max() > 0.8 > 0.2 > found.dependence.drop("feature_signal").max()
        assert list(found.responses["feature_signal"].iloc[[0, -1]]) == pytest.approx([-side, side], abs=0.05)


@pytest.mark.slow
def test_a_policy_that_is_in_effect_a_baseline_is_told_so():
    following = backtest(BARS, "momentum").history["decision"].to_numpy()
    assert "in effect buy-and-hold" in report(np.arange(len(BARS)) % 500 > 0).remarks[0]
    assert "in effect the momentum baseline" in report(following / 2).remarks[0]
    assert report(-following).remarks == []


def test_years_and_sides_add_up_to_the_whole():
    result = backtest(BARS, "momentum")
    years = attribution.by_year(Comparison([result]))
    sides = attribution.by_side(result)
    assert list(years[""]) == ["2000", "2001"]
    assert (1 + years["total_return"]).prod() - 1 == pytest.approx(result.metrics["total_return"])
    assert list(sides[""]) == ["long", "short"]
    assert sides["profit"].sum() == pytest.approx(result.equity.iloc[-1] - result.equity.iloc[0])
