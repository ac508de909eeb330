import json
from dataclasses import replace

import numpy as np
import pytest

from tests.support.bars import EVERY_RULE, bars_of, random_bars, repriced, several, trade, with_broker_columns
from tests.support.paper import band_policy
from tradesim import Notice, backtest
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.loading import load_policy
from tradesim.market.periods import Period
from tradesim.market.synthetic import band_rule, planted_signal
from tradesim.validation.statistics import Bootstrap


def compared(bars, *seeds, seen=(), **settings):
    return Comparison([backtest(bars, targets, **settings) for targets in seeds], seen)


def banded(count, strength, seed=0, **settings):
    bars = planted_signal(count, strength, seed)
    return compared(bars, band_rule(bars["feature_signal"].to_numpy(), 0.3), **settings)


def test_a_planted_signal_is_an_edge_unless_the_bars_were_learned_from():
    found = banded(8000, 0.15).verdict
    assert found["verdict"] == "edge"
    assert found["net_return"]["interval_bps"][0] < 5.4 < found["net_return"]["interval_bps"][1]
    assert banded(8000, 0.15, seen=[Period.parse("2000-03-01", "2000-03-02")]).verdict["verdict"] == "inconclusive"
    assert banded(8000, 0.15, seen=[Period.parse("1999", "1999")]).verdict["verdict"] == "edge"


def test_costs_can_take_the_edge_away():
    assert banded(8000, 0.15, fee_bps=100).verdict["verdict"] == "no-edge"


def test_a_few_bars_prove_nothing():
    assert banded(90, 2).verdict["verdict"] == "inconclusive"


@pytest.mark.parametrize("settings", [{}, {"take_profit": 0.002, "fee_bps": 1}, {"sizing": "units", "cash": 50}])
def test_being_long_a_rising_market_is_no_edge(settings):
    bars = planted_signal(3000, 0, seed=3, drift_bps=10)
    found = compared(bars, 1.0 * (bars["feature_signal"] > -1.5), **settings).verdict
    assert found["net_return"]["p_value"] < 0.01 < found["alpha"]["p_value"]
    assert found["verdict"] != "edge"


@pytest.mark.slow
def test_scripted_policies_rarely_pass_on_noise():
    edges = 0
    for seed in range(40):
        bars = planted_signal(2000, 0, seed, drift_bps=2 * (seed % 2))
        signal = bars["feature_signal"].to_numpy()
        for targets in (band_rule(signal, 0.3), 1.0 * (signal > -1.3)):
            edges += compared(bars, targets, fee_bps=0).verdict["verdict"] == "edge"
    assert edges <= 2


def test_more_seeds_are_not_more_evidence():
    bars = planted_signal(2000, 0.03, seed=1)
    targets = band_rule(bars["feature_signal"].to_numpy(), 0.3)
    one, many = compared(bars, targets).summary, compared(bars, *[targets] * 8).summary
    for name in ("net_return", "alpha"):
        assert many[name]["p_value"] == pytest.approx(one[name]["p_value"])
    for name in ("return_interval", "sharpe_interval", "probabilistic_sharpe"):
        assert many["metrics"][name] == pytest.approx(one["metrics"][name])


def test_one_lucky_seed_does_not_carry_the_rest():
    bars = planted_signal(3000, 0.3, seed=0)
    skilled = band_rule(bars["feature_signal"].to_numpy(), 0.3)
    summary = compared(bars, skilled, *["flat"] * 3).summary
    assert (summary["verdict"], summary["metrics"]["total_return"]) == ("no-edge", 0)


def test_alpha_and_beta_agree_with_empyrical():
    empyrical = pytest.importorskip("empyrical")
    bars = random_bars(500)
    own, held = backtest(bars, "momentum"), backtest(bars, "buy-and-hold", fee_bps=0)
    alpha, beta = empyrical.alpha_beta(own.equity.pct_change(), held.equity.pct_change(), annualization=1)
    found = Comparison([own]).verdict["alpha"]
    assert (found["bps"], found["beta"]) == pytest.approx((1e4 * alpha, beta))


@pytest.mark.parametrize(("policy", "words"), [("flat", "stayed flat"), ("buy-and-hold", "never changes its position")])
def test_a_constant_policy_is_called_so(policy, words):
    summary = compared(planted_signal(500, 0, 0, drift_bps=20), policy).summary
    assert summary["verdict"] == "no-edge"
    assert words in summary["summary"]
    assert (summary["metrics"]["sharpe"] is None) == (policy == "flat")


@pytest.mark.filterwarnings("ignore::tradesim.Notice")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("bars", "settings"),
    [
        (bars_of(100, 101), {}),
        (bars_of(*[100] * 200), {}),
        (random_bars(300, volatility=0.1), {"positions": (-20, 20)}),
        (repriced(random_bars(300), shift=-100), {"sizing": "units"}),
        (several(a=random_bars(300), b=random_bars(50, start="2020-01-05")), {}),
        (with_broker_columns(random_bars(300)), EVERY_RULE),
    ],
    ids=["two bars", "no moves", "ruin", "negative prices", "late symbol", "every rule"],
)
def test_awkward_markets_give_a_finite_summary_whose_stress_starts_from_the_result(bars, settings):
    summary = compared(bars, "random", **settings).summary
    json.dumps(summary, allow_nan=False)
    assert summary["verdict"] != "edge"
    assert summary["stress"]["costs"][1]["total_return"] == pytest.approx(summary["metrics"]["total_return"], abs=2e-6)


def test_the_random_baseline_trades_as_much_and_earns_nothing():
    summary = banded(8000, 0.15).summary
    own, random = summary["metrics"], summary["baselines"]["matched-random"]
    assert random["turnover"] == pytest.approx(own["turnover"], rel=0.03)
    assert random["sharpe"] < 1 < 5 < own["sharpe"]


def test_stress_by_hand():
    # Buys 10 at 100 and sells at 110, paying 1 + 1.10 in fees; a bar later, it buys at 104 and sells at 108.
    result = trade(bars_of(100, 100, 104, 110, 108), [10, 10, 0, 0, 0], fee_bps=10, cash=1000)
    stress = Comparison([result]).summary["stress"]
    returns = {row["multiple"]: row["total_return"] for row in stress["costs"]}
    assert returns == pytest.approx({0: 0.1, 1: 0.0979, 2: 0.0958, 4: 0.0916})
    assert stress["delayed_return"] == pytest.approx((40 - 1.04 - 1.08) / 1000)
    assert stress["break_even_fee_bps"] == pytest.approx(1e4 * 100 / 2100, rel=1e-3)


def test_stress_scales_the_spread_column_and_each_symbols_costs():
    bars = bars_of(100, 100, 100, spread_bps=20.0, symbol="a")
    result = trade(bars, [10, 0, 0], cash=1000, per_symbol={"a": {"fee_fixed": 3}})
    stress = Comparison([result]).summary["stress"]
    assert [row["total_return"] for row in stress["costs"]] == pytest.approx([0, -0.008, -0.016, -0.032])
    assert stress["break_even_fee_bps"] is None


def test_a_decision_counts_though_a_stop_undoes_it_within_the_bar():
    result = trade(bars_of(100, (100, 100, 90, 99), 99, 99), [1, 0, -1, 0], stop_loss=0.05)
    assert np.array_equal(result.history["decision"][:-1], [1, 0, -1])


def test_bars_that_a_policy_has_seen_never_give_edge(tmp_path):
    bars = planted_signal(6000, 0.15, seed=0)
    policy = load_policy(band_policy(tmp_path / "band"))
    policy = replace(policy, seen=(Period.parse("2000-01-01", "2000-01-10"),))
    with pytest.warns(Notice, match="not out of sample"):
        assert "has seen these bars" in backtest(bars, policy).assessment["summary"]
    assert backtest(bars, policy, start="2000-01-11").verdict == "edge"


@pytest.mark.parametrize("bars", [100, 2000])
def test_the_sharpe_ratio_that_the_bars_could_show_is_found_four_times_in_five(bars):
    told = backtest(planted_signal(bars + 1, 0, seed=0), "flat").assessment
    assert f"Sharpe ratio of {told['detectable_sharpe']:.1f} or more" in told["reasons"][-1]
    bootstrap, mean = Bootstrap(bars), told["detectable_sharpe"] / (24 * 365.25) ** 0.5
    histories = np.random.default_rng(0).normal(mean, 1, (400, bars))
    found = np.mean([bootstrap.p_value(bootstrap.means(own)) <= 0.01 for own in histories])
    assert found == pytest.approx(0.8, abs=0.06)


def test_too_few_bars_could_show_nothing():
    told = backtest(random_bars(50), "random").assessment
    assert told["detectable_sharpe"] is None
    assert "cannot show an edge" in told["reasons"][-1]


def test_buying_late_and_holding_is_called_buy_and_hold():
    bars = several(a=random_bars(500), b=random_bars(500, seed=1))
    assert any(
        "than buy-and-hold" in reason for reason in backtest(bars, 1.0 * (bars.index % 500 > 20)).assessment["reasons"]
    )
    assert not any("than buy-and-hold" in reason for reason in backtest(bars, "momentum").assessment["reasons"])
