"""With an account per symbol, a frozen policy trades as in a backtest, however the bars come."""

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
from tests.support.paper import hand_over, in_time_order, online, runner_at, table
from tradesim.evaluation import load_policy
from tradesim.market.reading import sample_path
from tradesim.market.synthetic import planted_signal
from tradesim_agents import train
from tradesim_agents.online import manage
from tradesim_agents.online.opening import describe_run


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


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_frozen_equals_the_backtest(case, tmp_path):
    make, market = CASES[case]
    bars, policy = make(), tmp_path / "policy"
    random_policy(bars, **market).save(policy)
    expected = tradesim.backtest(bars, policy)
    summary = online(bars, policy, tmp_path / "whole", frozen=True)
    assert summary["verdict"] == expected.verdict
    assert {name: summary[name] for name in expected.metrics} == expected.metrics
    paper.assert_fills(tmp_path / "whole", expected.fills)

    arriving = in_time_order(bars)
    with runner_at(tmp_path / "single", policy, {"frozen": True}) as runner:
        hand_over(runner, arriving[:-150], [1, 2, 300])
        hand_over(runner, arriving[-150:], [1])
    paper.assert_same_registry(tmp_path / "whole", tmp_path / "single")

    log = table(tmp_path / "single", "log").sort_values("symbol", kind="stable")
    history = expected.history.query("symbol != '(total)'")
    # The log is of what was known then, and a day's early end is known only later.
    known = ~history["timestamp"].isin(expected.fills.query("reason == 'session_end'")["timestamp"]).to_numpy()
    assert log["equity"][known].tolist() == history["equity"][known].tolist()
    # A backtest scores the open segment at its last bar, and paper trading has no last bar.
    inner = (log.groupby("symbol").cumcount(ascending=False) > 1).to_numpy()
    assert log.filter(like="reward_").sum(axis=1)[inner].to_numpy() == pytest.approx(history["reward"][inner], abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("market", [{}, {"window": 2, "action_type": "continuous"}], ids=str)
def test_a_forecast_and_its_trend_features_trade_as_in_the_backtest(market, tmp_path):
    bars = planted_signal(2000, 0.4, seed=1, shape="product")
    run = train(bars, out=tmp_path / "run", algo="forecast", **market)
    assert "return_256" in load_policy(run).layout.names
    with runner_at(tmp_path / "paper", run.path, {"frozen": True}) as runner:
        hand_over(runner, in_time_order(bars), [1, 2, 300])
    paper.assert_fills(tmp_path / "paper", tradesim.backtest(bars, run).fills)


@pytest.mark.slow
def test_a_registry_tells_two_rules_apart_and_knows_a_final_fits_settings(tmp_path):
    bars = planted_signal(2000, 0.4, seed=1)
    cheap, dear = (train(bars, out=tmp_path / str(fee), algo="forecast", fee_bps=fee, final=True) for fee in (1, 15))
    online(bars[:200], cheap.path, tmp_path / "registry", frozen=True)
    with pytest.raises(tradesim.InputError, match="another policy"):
        online(bars[:300], dear.path, tmp_path / "registry", frozen=True)
    assert describe_run(dear.path / "final.safetensors")["settings"]["fee_bps"] == 15


@pytest.mark.slow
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


@pytest.mark.slow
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
