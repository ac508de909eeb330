"""A frozen policy trades as in a backtest, however the bars come, until a guardrail trips."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support import paper
from tests.support.bars import (
    BROKERS,
    EVERY_RULE,
    random_bars,
    random_policy,
    several,
    with_broker_columns,
    with_events,
    with_halts,
)
from tests.support.paper import band_policy, hand_over, in_time_order, online, scripted_bars, table, trader_at
from tradesim.evaluation import load_policy
from tradesim.market.reading import sample_path
from tradesim.market.synthetic import planted_signal
from tradesim_agents import train
from tradesim_agents.online import manage
from tradesim_agents.online.opening import about_run


def _gappy():
    """Its feature and volume are last known long before the bars that are kept for warming up."""
    bars = random_bars(1500, feature_x=np.nan)
    bars.loc[[80, 1450], "feature_x"], bars.loc[100:1400, "volume"] = (2.0, -1.0), 0.0
    return bars


CASES = {
    "plain": (lambda: random_bars(1400), {}),
    "continuous": (lambda: random_bars(200), {"action_type": "continuous", "no_trade_band": 0.2, "window": 3}),
    "every rule": (lambda: with_broker_columns(random_bars(200, volatility=0.002)), EVERY_RULE),
    "halts": (lambda: with_halts(random_bars(300), np.arange(300) % 7 > 3), {"stop_loss": 0.01}),
    "no opens": (lambda: random_bars(200).assign(open=0.0), {"take_profit": 0.005}),
    "drawdown": (lambda: random_bars(200), {"max_drawdown": 0.05}),
    "vol_target": (lambda: random_bars(3200), {"vol_target": 0.5, "max_leverage": 0.6}),
    "units": (lambda: random_bars(200), {"sizing": "units", "lot_size": 1, "positions": (-3, 0, 3)}),
    "slow bars": (lambda: random_bars(2200), {"slow_timeframe": "1d", "window": 2}),
    **{name: (lambda: with_events(random_bars(1500, volatility=0.002)), terms) for name, terms in BROKERS.items()},
    "gaps": (_gappy, {"impact_bps": 5}),
    "symbols": (lambda: several(B=random_bars(150, 1), A=random_bars(100, 2, start="2020-01-02")), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_frozen_equals_the_backtest(case, tmp_path):
    make, market = CASES[case]
    bars, policy = make(), tmp_path / "policy"
    random_policy(bars, **market).save(policy)
    expected = tradesim.backtest(bars, policy)
    summary = online(bars, policy, tmp_path / "whole", frozen=True)
    assert {name: summary[name] for name in expected.metrics} == expected.metrics
    paper.assert_fills(tmp_path / "whole", expected.fills)

    arriving = in_time_order(bars)
    with trader_at(tmp_path / "single", policy, {"frozen": True}) as trader:
        hand_over(trader, arriving[:-150], [1, 2, 300])
        hand_over(trader, arriving[-150:], [1])
    paper.assert_same_registry(tmp_path / "whole", tmp_path / "single")

    log = table(tmp_path / "single", "log").sort_values("symbol", kind="stable")
    history = expected.history.query("symbol != '(total)'")
    # The log is of what was known then, and a day's early end is known only later.
    known = ~history["timestamp"].isin(expected.fills.query("reason == 'session_end'")["timestamp"]).to_numpy()
    assert log["equity"][known].tolist() == history["equity"][known].tolist()
    # A backtest scores the open segment at its last bar, and paper trading has no last bar.
    inner = (log.groupby("symbol").cumcount(ascending=False) > 1).to_numpy()
    assert log.filter(like="reward_").sum(axis=1)[inner].to_numpy() == pytest.approx(history["reward"][inner], abs=1e-9)


@pytest.mark.parametrize("market", [{}, {"window": 2, "action_type": "continuous"}], ids=str)
def test_a_forecast_and_its_trend_features_trade_as_in_the_backtest(market, tmp_path):
    bars = planted_signal(2000, 0.4, seed=1, shape="product")
    run = train(bars, out=tmp_path / "run", algo="forecast", **market)
    assert "return_256" in load_policy(run).layout.names
    with trader_at(tmp_path / "paper", run.path, {"frozen": True}) as trader:
        hand_over(trader, in_time_order(bars), [1, 2, 300])
    paper.assert_fills(tmp_path / "paper", tradesim.backtest(bars, run).fills)


def test_a_registry_tells_two_rules_apart_and_knows_a_final_fits_settings(tmp_path):
    bars = planted_signal(2000, 0.4, seed=1)
    cheap, dear = (train(bars, out=tmp_path / str(fee), algo="forecast", fee_bps=fee, final=True) for fee in (1, 15))
    online(bars[:200], cheap.path, tmp_path / "registry", frozen=True)
    with pytest.raises(tradesim.InputError, match="another policy"):
        online(bars[:300], dear.path, tmp_path / "registry", frozen=True)
    assert about_run(dear.path / "final.safetensors")["settings"]["fee_bps"] == 15


def test_a_policy_with_trend_features_joins_a_registry_that_began_without_them(tmp_path):
    bars = planted_signal(2000, 0.4, seed=1)
    run = train(bars, out=tmp_path / "run", algo="forecast")
    random_policy(bars).save(first := tmp_path / "first")
    online(bars[:1500], first, tmp_path / "registry", frozen=True)
    manage.promote(tmp_path / "registry", str(run.path), "production", "")
    online(bars, None, tmp_path / "registry", frozen=True)
    manage.export_log(tmp_path / "registry", tmp_path / "log.parquet")
    targets = pd.read_parquet(tmp_path / "log.parquet").query("version == 2")["target"]
    assert targets.iloc[-400:-1].tolist() == tradesim.backtest(bars, run).history["decision"].iloc[-400:-1].tolist()


def test_the_sample_from_a_date_writes_a_backtests_files_without_torch(tmp_path):
    random_policy(sample_path()).save(policy := tmp_path / "policy")
    script = "import sys; from tradesim_agents.cli import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    arguments = ["online", "--policy", policy, "--frozen", "--start", "2012-01-01", "--out", tmp_path / "paper"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    expected = tradesim.backtest(None, policy, start="2012-01-01")
    expected.save(tmp_path / "backtest")
    for name in ("equity", "trades", "fills"):
        ours, theirs = (pd.read_parquet(tmp_path / side / f"{name}.parquet") for side in ("paper", "backtest"))
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    assert json.loads((tmp_path / "paper" / "metrics.json").read_text()) == expected.metrics
    decisions = pd.DataFrame(map(json.loads, done.stdout.splitlines())).sort_values("symbol", kind="stable")
    assert decisions["equity"].tolist() == expected.history.query("symbol != '(total)'")["equity"].tolist()


def test_the_log_holds_the_observation_that_was_acted_on(tmp_path, folder):
    bars = random_bars(100)
    (policy := random_policy(bars, window=2)).save(tmp_path / "policy")
    seen = []
    tradesim.backtest(bars, lambda observation: seen.append(observation) or policy(observation), **policy.env_settings)
    online(bars, tmp_path / "policy", folder, frozen=True)
    log = table(folder, "log")[:-1]
    assert np.array_equal([np.frombuffer(blob, "<f4") for blob in log["observation"]], seen)
    assert log["action"].tolist() == policy(seen).tolist()


def _targets(bars, policy, folder, **guard):
    with trader_at(folder, policy, {"frozen": True, "guard": guard}) as trader:
        decisions = hand_over(trader, in_time_order(bars), [70, 1, 1, 1000])
    return [(decision["target"], decision["guard"]) for decision in decisions]


def test_the_position_cap(band, folder):
    found = _targets(scripted_bars([100] * 2, [1, -1]), band, folder, max_position=0.25)
    assert found == [(0.25, "max_position"), (-0.25, "max_position")]
    assert table(folder, "fills")["units"].tolist() == [25]


def test_the_daily_loss_limit_holds_until_the_next_day(band, folder):
    closes = [100, 99, 97, *[100] * 23]
    found = _targets(scripted_bars(closes), band, folder, daily_loss=0.02)
    assert found == [(1, None)] * 2 + [(0, "daily_loss")] * 22 + [(1, None)] * 2


def test_a_stuck_feed_can_close_a_position_but_not_open_one(band, folder):
    bars = scripted_bars([100] * 9, [1] * 6 + [-1] * 3)
    bars.loc[64:71, "volume"] = 5.0
    assert _targets(bars, band, folder) == [(1, None)] * 5 + [(1, "stale"), (0, "stale"), (0, "stale"), (-1, None)]


def test_nights_weekends_holidays_and_summer_time_are_not_staleness_but_an_outage_is(band, folder):
    times = pd.date_range("2023-02-01", "2023-04-30", freq="15min", tz="America/New_York")
    times = times[times.indexer_between_time("09:30", "15:45")]
    times = times[(times.day_of_week < 5) & ~times.strftime("%m-%d").isin(["02-20", "04-07"])]
    times = times[(times < "2023-04-12 11:00-04:00") | (times >= "2023-04-12 14:00-04:00")]
    bars = random_bars(len(times), feature_signal=1.0).assign(timestamp=times)
    random_policy(bars).save(band)
    guards = [guard for _, guard in _targets(bars, band, folder)]
    assert times[64:][np.array(guards) == "stale"].tolist() == [pd.Timestamp("2023-04-12 14:00-04:00")]


def test_a_bar_that_arrives_long_after_its_close_is_stale_when_asked(band, folder):
    with trader_at(folder, band, {"frozen": True, "follow": True, "guard.max_delay_seconds": 9000}) as trader:
        start = pd.Timestamp.now("UTC").tz_localize(None) - pd.Timedelta(hours=5)
        decisions = hand_over(trader, in_time_order(scripted_bars([100] * 4, start=start)), [100])
    assert [decision["target"] for decision in decisions] == [0, 0, 1, 1]


def test_a_ruined_book_stops_trading(tmp_path, folder):
    policy = band_policy(tmp_path / "short", fee_bps=0)
    assert _targets(scripted_bars([100, 250, 100], -1), policy, folder) == [(-1, None), (0, "ended"), (0, "ended")]
    assert table(folder, "ledger")["equity"].dropna().tolist() == [10_000, 0, 0]
