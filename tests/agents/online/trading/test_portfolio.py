"""A portfolio's policy, traded on paper."""

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import BROKERS, random_bars, several, with_broker_columns, with_events, with_halts
from tests.support.panels import EVERY_LIMIT, WITH_RISK, portfolio, ragged, random_network, with_members
from tests.support.paper import assert_same_registry, hand_over, in_time_order, online, runner_at
from tradesim import InputError, Notice
from tradesim.evaluation import load_policy
from tradesim_agents.online import manage, session

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS, FROZEN = ragged(130, ends=False), {"frozen": True}


@pytest.fixture
def policy(tmp_path):
    random_network(BARS, rebalance=3, window=2).save(tmp_path / "policy.safetensors")
    return tmp_path / "policy.safetensors"


def fed(folder, policy, bars, sizes):
    with runner_at(folder, policy, FROZEN) as runner:
        return hand_over(runner, bars, sizes)


def _pair(count, decorate):
    return several(**{name: decorate(random_bars(count, seed, 0.002)) for seed, name in enumerate("AB")})


CASES = {
    "ragged": (lambda: ragged(130), {"rebalance": 3}),
    "weekly": (lambda: ragged(130), {"rebalance": "1w", "no_trade_band": 0.02, "max_weight": 0.2, "window": 2}),
    "limits": (lambda: with_members(ragged(130, ends=False)), EVERY_LIMIT | {"rebalance": 2}),
    "risk model": (lambda: ragged(130), WITH_RISK),
    "risk model and limits": (lambda: with_members(ragged(130, ends=False)), EVERY_LIMIT | WITH_RISK),
    "exits": (lambda: ragged(130), {"stop_loss": 0.02, "max_gross": 3, "maintenance_margin": 0.3, "max_drawdown": 0.1}),
    "carry": (lambda: _pair(200, with_broker_columns), {"borrow_bps_per_day": 2, "max_gross": 2, "impact_bps": 3}),
    "vol_target": (lambda: _pair(1500, pd.DataFrame.copy), {"vol_target": 0.2, "max_gross": 3, "rebalance": 8}),
    **{name: (lambda: _pair(400, with_events), terms) for name, terms in BROKERS.items()},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_frozen_portfolios_tables_and_metrics_are_its_backtests(case, tmp_path):
    make, market = CASES[case]
    bars = make()
    random_network(bars, **market).save(policy := tmp_path / "policy")
    expected = portfolio(bars, policy)
    summary = online(bars, policy, None, FROZEN, out=tmp_path / "paper")
    assert len(expected.fills) > 0
    assert {name: summary[name] for name in expected.metrics} == expected.metrics
    assert summary["verdict"] == expected.verdict
    expected.save(tmp_path / "backtest")
    for name in ("equity", "trades", "fills"):
        ours, theirs = (pd.read_parquet(tmp_path / side / f"{name}.parquet") for side in ("paper", "backtest"))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.slow
def test_a_replay_equals_the_backtest(policy, tmp_path):
    bars, decisions = ragged(130), []
    summary = session.run(
        bars, FROZEN, policy, None, tmp_path / "out", lambda batch: decisions.extend(batch.decisions())
    )
    expected = portfolio(bars, policy)
    assert (summary["final_equity"], summary["verdict"]) == (expected.equity.iloc[-1], expected.verdict)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out" / "fills.parquet"), expected.fills)
    targets = [line["target"] for line in decisions if line["symbol"] == "A"]
    assert set(targets[1::3]) == {None}
    np.testing.assert_allclose(np.trim_zeros(targets[:-1:3]), expected.fills.query("symbol == 'A'")["target"])


@pytest.mark.slow
def test_decisions_do_not_depend_on_how_the_bars_come_or_on_restarts(policy, tmp_path):
    bars = in_time_order(BARS)
    whole = fed(tmp_path / "whole", policy, bars, [len(bars)])
    parts = [
        line
        for part in (bars[:400], bars[400:503], bars[503:])
        for line in fed(tmp_path / "parts", policy, part, [2, 31, 7])
    ]
    assert parts == whole
    assert_same_registry(tmp_path / "parts", tmp_path / "whole")
    assert whole[-1]["equity"] == portfolio(BARS, policy).equity.iloc[-1]
    assert online(BARS, None, tmp_path / "parts", FROZEN)["final_equity"] == whole[-1]["equity"]


@pytest.mark.slow
def test_limits_do_not_depend_on_how_a_feed_comes_or_on_restarts(policy, tmp_path):
    bars = with_members(BARS)
    random_network(bars, **EVERY_LIMIT).save(policy)
    feed = in_time_order(bars.assign(member=np.where(bars["member"], "yes", "no")))
    parts = [
        line for part in (feed[:400], feed[400:]) for line in fed(tmp_path / "registry", policy, part, [2, 31, 70])
    ]
    assert parts[-1]["equity"] == portfolio(bars, policy).equity.iloc[-1] != 10_000
    with pytest.raises(InputError, match="universe names 'member'"):
        fed(tmp_path / "other", policy, feed.drop(columns="member"), [1000])


@pytest.mark.slow
def test_no_limit_undoes_or_slows_a_guardrail(policy, tmp_path):
    bars = BARS[BARS["symbol"].isin(["A", "D"])]
    random_network(bars, portfolio_vol=0.5, max_gross=4).save(policy)
    online(bars, policy, None, FROZEN, {"guard.max_position": 0.1}, out=tmp_path / "capped")
    assert pd.read_parquet(tmp_path / "capped" / "fills.parquet")["target"].abs().max() == pytest.approx(0.1)

    random_network(bars, portfolio_vol=0.5, max_gross=4, max_turnover=0.1).save(policy)
    online(bars, policy, None, FROZEN, {"guard.daily_loss": 0.015}, out=tmp_path / "halted")
    fills = pd.read_parquet(tmp_path / "halted" / "fills.parquet")
    closing = fills[fills["target"] == 0]
    assert (closing["units"] * closing["price"]).abs().max() > 2000


@pytest.mark.slow
def test_a_feed_is_checked_against_the_limits(policy, tmp_path):
    random_network(BARS, min_weight=0.4).save(policy)
    with pytest.raises(InputError, match="min_weight adds up to 2, which is above max_gross = 1"):
        fed(tmp_path / "floors", policy, in_time_order(BARS), [1000])
    random_network(BARS, universe_top=2).save(policy)
    with pytest.warns(Notice, match="The universe is empty at the latest bar.*volume"):
        fed(tmp_path / "empty", policy, in_time_order(BARS.assign(volume=0)), [1000])


def test_a_bar_that_comes_after_its_decision_is_skipped(policy, tmp_path):
    bars = in_time_order(BARS)
    late = (bars["symbol"] == "A") & (bars["timestamp"] > bars["timestamp"].iloc[-20])
    fed(tmp_path / "registry", policy, bars[~late], [1000])
    with pytest.warns(Notice, match="bars of A from .*: the portfolio had decided"):
        fed(tmp_path / "registry", policy, bars[late], [1000])


@pytest.mark.slow
def test_a_feed_cannot_say_that_a_symbol_has_ended(policy, tmp_path):
    with pytest.warns(Notice, match="No bars have come lately for E"):
        online(ragged(130), policy, tmp_path / "registry", FROZEN)


@pytest.mark.slow
def test_a_symbol_that_comes_late_or_comes_back_is_waited_for_again(policy, tmp_path):
    bars = BARS[BARS["symbol"].isin(["A", "B", "E"])]
    bars = in_time_order(bars[(bars["symbol"] != "E") | ~bars["timestamp"].between("2020-03-10", "2020-03-25")])
    lines = pd.DataFrame(fed(tmp_path / "registry", policy, bars, [1]))
    assert lines.groupby("symbol")["close"].last().to_dict() == bars.groupby("symbol")["close"].last().to_dict()


@pytest.mark.slow
def test_a_feed_is_told_of_a_delisting_by_its_last_bar(policy, tmp_path):
    bars = ragged(130)
    bars["delisting_return"] = np.where(bars.index == bars.index[-1], -0.6, np.nan)
    online(bars[bars["timestamp"] < "2020-05-01"], policy, tmp_path / "registry", FROZEN)
    summary, expected = online(bars, None, tmp_path / "registry", FROZEN), portfolio(bars, policy)
    assert "delisted" in set(expected.fills["reason"])
    assert summary["final_equity"] == pytest.approx(expected.equity.iloc[-1], rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"rebalance": "month-end"}, {"vol_target": 0.2}], ids=str)
def test_a_feed_keeps_enough_bars_for_month_ends_and_long_halts(settings, policy, tmp_path):
    every, start = ("5min", "2020-01-20") if "rebalance" in settings else ("4h", "2020-01-01")
    a, b = (random_bars(4000, seed, 0.001, every, start) for seed in range(2))
    bars = in_time_order(several(A=a, B=with_halts(b, b.index.to_series().between(2000, 3490))))
    random_network(bars, **settings).save(policy)
    assert fed(tmp_path / "parts", policy, bars, [6900, 30, 60, 2000]) == fed(tmp_path / "whole", policy, bars, [8000])


@pytest.mark.slow
def test_a_long_silence_changes_no_decision(policy, tmp_path):
    bars = in_time_order(several(A=random_bars(1400), B=random_bars(1400, 1), C=random_bars(100, 2)))
    random_network(bars).save(policy)
    assert fed(tmp_path / "parts", policy, bars, [400]) == fed(tmp_path / "whole", policy, bars, [len(bars)])


def test_the_log_has_what_the_policy_observed_and_what_came_of_it(policy, folder, tmp_path):
    online(BARS, policy, folder, FROZEN)
    manage.export_log(folder, tmp_path / "log.parquet")
    log = pd.read_parquet(tmp_path / "log.parquet")
    first = log[log["timestamp"] == log["timestamp"].iloc[0]]
    assert load_policy(policy)(first.filter(like="obs_").to_numpy()) == pytest.approx(first["action"].to_numpy())

    expected = portfolio(BARS, policy)
    assert log["cost"].sum() == pytest.approx(expected.metrics["costs"])
    filled = log[log["fill_units"].abs() > 0].sort_values("symbol", kind="stable")
    assert filled["fill_units"].tolist() == expected.fills["units"].tolist()
    returns = log.groupby("timestamp")["log_return"].first().to_numpy()[:-1]
    assert returns == pytest.approx(np.diff(np.log(expected.equity)))
