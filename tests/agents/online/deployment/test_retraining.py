"""Retraining and the offline gate."""

import hashlib
import random
import shutil
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w

import tradesim
import tradesim_agents
from tests.support import paper
from tests.support.bars import several
from tests.support.commands import SCRIPT
from tests.support.paper import hand_over, online, runner_at, table
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import Notice
from tradesim.evaluation.loading import load_policy
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal
from tradesim.policies.export import to_onnx
from tradesim_agents.learners import rollouts
from tradesim_agents.online import manage
from tradesim_agents.online.deployment import gate, retraining
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.training.settings import TrainSettings

BARS = planted_signal(2400, 1.0, 0, flip_at=0.3)
GIVEN = {
    "retrain": {"every_bars": 600, "window_bars": 600, "steps": 12_000},
    "gate": {"bars": 200},
    "stage": {"bars": 40},
}


def first_run(folder, **settings):
    bars = planted_signal(2000, 1.0, 99)
    bars["timestamp"] -= pd.Timedelta(days=100)
    settings = {"steps": 12_000, "hidden": 16, "features": "feature_signal,return_1", "validations": 3} | settings
    settings["ppo"] = {"hold_bias": 0, "learning_rate": 0.02}
    return tradesim_agents.train(bars, out=folder / "run", device="cpu", tensorboard=False, **settings).path


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    home = tmp_path_factory.mktemp("learned")
    run = first_run(home)
    with warnings.catch_warnings(action="ignore", category=Notice):
        return run, home / "registry", online(BARS, run, home / "registry", GIVEN)


@pytest.mark.slow
def test_the_loop_recovers_from_a_reversal_with_fresh_weights(learned):
    _, folder, summary = learned
    assert summary["rollbacks"] >= 1
    assert summary["promotions"] >= 1
    versions = manage.list_versions(folder)["versions"]
    assert [(own["origin"], own["parent"]) for own in versions[:3]] == [("run", None), ("tuned", 1), ("fresh", None)]
    assert [own["status"] for own in versions[:3]] == ["rolled back", "rejected", "rejected"]
    production = manage.show(folder, str(summary["production"]))
    ancestor = production
    while ancestor["parent"]:
        ancestor = versions[ancestor["parent"] - 1]
    assert ancestor["origin"] == "fresh"
    judged = production["events"][0]
    assert all(check["passed"] for check in judged["checks"])
    assert max(period["end"] for period in production["seen"]) <= judged["period"]["start"]
    equity = table(folder, "statements")["equity"]
    assert equity.iloc[-1] > 2 * equity.iloc[-500]


@pytest.mark.slow
def test_estimates_from_the_log_are_reported(learned):
    found = manage.show(learned[1], "2")["events"][0]["off_policy"]
    assert 0 < found["effective_sample_size"] <= found["rows"] <= 200
    assert np.isfinite([found["ips"], found["doubly_robust"]]).all()


@pytest.mark.slow
def test_a_version_can_be_made_again_from_its_record(learned):
    run, folder, _ = learned
    record = manage.show(folder, "2")
    with runner_at(folder, run, {}) as runner:
        parent = runner.registry.load(record["parent"])
        job = retraining.Job.from_journal(record["recipe"], runner.registry, runner.history, parent)
    tuned, _ = retraining.train_candidates(job)
    assert hashlib.sha256(tuned.policy.to_bytes()).hexdigest() == record["sha256"]


def has_seen(policy, period):
    return any(Period.parse(**period).overlaps(seen) for seen in load_policy(policy).seen)


@pytest.mark.slow
def test_a_version_has_seen_the_bars_of_its_gate_wherever_it_is_taken(learned, tmp_path):
    _, folder, summary = learned
    record = manage.show(folder, str(summary["production"]))
    period = record["events"][0]["period"]
    gated = {"start": (pd.Timestamp(period["start"]) + pd.Timedelta("1h")).isoformat(), "end": period["end"]}
    copy = shutil.copy(record["file"], tmp_path / "copy.safetensors")
    (exported := tmp_path / "policy.onnx").write_bytes(to_onnx(load_policy(record["file"])))
    for policy in (record["file"], copy, exported):
        with pytest.warns(Notice, match="not out of sample"):
            result = tradesim.backtest(BARS, policy, **gated)
        assert result.metrics["total_return"] > 0
        assert result.assessment["verdict"] == "inconclusive"
        assert "has seen these bars" in result.assessment["summary"]

    promoted = next(event["timestamp"] for event in record["events"] if event["kind"] == "promotion")
    later = (pd.Timestamp(promoted) + pd.Timedelta("1h")).isoformat()
    assert has_seen(exported, {"start": promoted, "end": promoted})
    assert not has_seen(record["file"], {"start": later})
    assert not has_seen(manage.show(folder, "1")["file"], period)

    tuned = tradesim_agents.train(BARS[:1000], init_from=record["file"], steps=1000, out=tmp_path / "tuned")
    assert has_seen(tuned, {"start": promoted, "end": promoted})


@pytest.mark.slow
def test_a_version_that_an_earlier_release_stored_has_seen_its_gate(tmp_path):
    old = shutil.copytree(Path(__file__).parents[3] / "fixtures/registry-v1-learning", tmp_path / "old")
    record = manage.show(old, "3")
    end = record["events"][0]["period"]["end"]
    assert has_seen(record["file"], {"start": end, "end": end})
    assert record["chosen_on"][0] == record["events"][0]["period"]


@pytest.mark.slow
def test_later_bars_and_the_size_of_batches_change_nothing(learned, folder):
    run, whole, _ = learned
    with runner_at(folder, run, GIVEN) as runner:
        hand_over(runner, BARS[:1700], [1, 1, 61])
    for name in ("ledger", "statements", "fills", "events", "versions"):
        ours = table(folder, name)
        pd.testing.assert_frame_equal(ours, table(whole, name)[: len(ours)], check_exact=True)


@pytest.mark.slow
def test_in_follow_mode_trading_goes_on_while_another_process_trains(learned, folder):
    run, whole, _ = learned
    with runner_at(folder, run, GIVEN | {"follow": True}) as runner:
        hand_over(runner, BARS[:700], [700])
        runner.learn()
        assert len(hand_over(runner, BARS[700:710], [1])) == 10
        runner.retraining.wait([])
        assert len(runner.retraining.background.candidates()) == 2
        hand_over(runner, BARS[710:865], [50])
        assert len(table(folder, "versions")) == 1  # the gate is due, and has not held up a decision
        runner.learn()
        hand_over(runner, BARS[865:1300], [50])
        # The bars now outrun the training, and the gate waits for it.
        assert len(hand_over(runner, BARS[1300:1600], [50])) == 300
        assert runner.state.recipe is not None
    pd.testing.assert_frame_equal(table(folder, "versions"), table(whole, "versions")[:3])
    ours, theirs = (table(each, "statements")[: 1400 - paper.WARM_UP] for each in (folder, whole))
    pd.testing.assert_frame_equal(ours, theirs, check_exact=True)


@pytest.mark.slow
def test_follow_runs_shorter_than_a_training_still_learn(learned, folder, tmp_path):
    run, whole, _ = learned
    for stop in (700, 900):
        BARS[:stop].to_parquet(path := tmp_path / "bars.parquet")
        online(path, run, folder, GIVEN, follow=True, idle_seconds=0.01)
    pd.testing.assert_frame_equal(table(folder, "versions"), table(whole, "versions")[:3])
    assert "was rejected: its " in manage.show(folder, "2")["events"][0]["reason"]


@pytest.mark.slow
def test_kills_at_random_moments_end_in_the_ledger_of_an_unbroken_run(learned, folder, tmp_path):
    run, whole, _ = learned
    BARS.to_parquet(path := tmp_path / "bars.parquet")
    # Small batches make many commits, and so many moments at which one can be cut short.
    script = (
        "from tradesim_agents import cli; from tradesim_agents.online.trading import symbols; "
        "symbols.BATCH_BARS = 8; cli.main()"
    )
    (config := tmp_path / "config.toml").write_text(tomli_w.dumps(GIVEN))
    command = [SCRIPT[0], "-c", script, "online", path, "--policy", run, "--registry", folder, "--config", config]
    chance, printed = random.Random(0), []
    for lines in (1, 300, 480, 200, 400):
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            printed += [process.stdout.readline() for _ in range(lines)]
            time.sleep(chance.uniform(0, 0.05))
            process.kill()
        assert process.returncode == -9
    assert len(set(printed)) == len(printed)
    assert len(table(folder, "ledger")) < len(BARS)
    online(path, run, folder, GIVEN)
    paper.assert_same_registry(folder, whole)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"algo": "dqn"}, {"action_type": "continuous", "no_trade_band": 0.2}])
def test_other_learners_and_several_symbols(settings, tmp_path, folder):
    own = {name: planted_signal(500, 1.0, seed).drop(columns="symbol") for seed, name in enumerate("AB")}
    given = {"retrain": {"every_bars": 300, "steps": 4000}, "gate.bars": 100, "stage.drawdown": 500}
    online(several(**own), first_run(tmp_path, steps=4000, **settings), folder, given)
    for version in "23":
        record = manage.show(folder, version)
        assert (record["algo"], record["data"]["symbols"]) == (settings.get("algo", "ppo"), ["A", "B"])
        assert record["events"][0]["off_policy"]["rows"] == 200


@pytest.mark.slow
def test_excluded_dates_are_not_learned_from(learned, tmp_path):
    run, hashes = learned[0], []
    marked = BARS["timestamp"].between("2000-01-10", "2000-01-12 23:00", inclusive="both")
    for name, volume in (("one", BARS["volume"]), ("other", BARS["volume"].mask(marked, 7.0))):
        bars = BARS.assign(volume=volume)
        online(bars[:100], run, tmp_path / name, GIVEN)
        manage.exclude(tmp_path / name, "2000-01-10", "2000-01-12", "")
        online(bars[:900], run, tmp_path / name)
        hashes.append([manage.show(tmp_path / name, version)["data"]["sha256"] for version in "23"])
    assert hashes[0] == hashes[1]
    assert manage.list_versions(tmp_path / "one")["exclusions"][0]["seen_by"] == []
    assert manage.exclude(tmp_path / "one", "2000-01-14", "2000-01-14", "")["seen_by"] == [2, 3]
    assert manage.exclude(tmp_path / "one", "1999-10-01", "1999-10-02", "")["seen_by"] == [1, 2]
    gate = manage.show(tmp_path / "one", "3")["chosen_on"][-1]
    assert 3 in manage.exclude(tmp_path / "one", gate["end"], gate["end"], "")["seen_by"]


@pytest.mark.slow
def test_a_tuned_candidate_that_diverges_does_not_cost_the_fresh_one(learned, folder, monkeypatch):
    monkeypatch.setattr(rollouts, "load_parent_weights", lambda weights, parent_weights: weights.fill_(np.nan))
    online(BARS[:900], learned[0], folder, GIVEN)
    assert [own["origin"] for own in manage.list_versions(folder)["versions"]] == ["run", "fresh"]
    assert "The tuned candidate's loss stopped being finite." in table(folder, "events")["reason"].tolist()


@pytest.mark.slow
def test_a_record_holds_every_setting_even_if_the_first_policy_brought_none(band, folder):
    online(BARS[:400], band, folder, {"retrain": {"every_bars": 200, "steps": 2000}, "gate.bars": 50})
    assert manage.show(folder, "2")["recipe"]["settings"]["ppo"] == TrainSettings.parse().ppo.plain()


@pytest.mark.slow
def test_a_first_format_registry_goes_on_in_the_middle_of_a_round(tmp_path):
    old = shutil.copytree(Path(__file__).parents[3] / "fixtures/registry-v1-learning", tmp_path / "old")
    assert manage.show(old, "3")["events"][0]["off_policy"]["rows"] > 0
    assert online(BARS[:440], None, old)["bars"] == 440 - 64
    assert [own["origin"] for own in manage.list_versions(old)["versions"]] == ["run", *["tuned", "fresh"] * 2]


@pytest.mark.slow
def test_too_few_bars_skip_a_round(band, folder):
    summary = online(BARS[:120], band, folder, {"retrain.every_bars": 20, "gate.bars": 10})
    assert summary["production"] == 1
    assert table(folder, "events")["kind"].tolist() == ["start", "skipped", "skipped"]


def test_the_periods_where_production_did_worst_are_drawn_more_often():
    panel = Panel(planted_signal(401, 0, 0))
    earned = np.where((np.arange(401) > 100) & (np.arange(401) <= 200), -1.0, 1.0)
    spans = retraining.weighted_spans(Simulation.build(panel, MarketSettings.parse(), None), [Period()], earned, 3)
    assert np.bincount(spans["first"] // 100).tolist() == [10, 30, 10, 10]
    assert (set(spans["starts"]), set(spans["last"])) == ({10}, {400})


@pytest.mark.parametrize(
    ("mean", "rival", "cost", "seen", "failed"),
    [
        (0.002, 0.001, 0, 0, []),
        (0.002, None, 0, 1, ["unseen bars"]),
        (0.0005, -0.002, 0, 0, ["beats flat"]),
        (0.002, 0.0018, 0, 0, ["beats production"]),
        (-0.002, None, 0, 0, ["risk", "beats flat"]),
        (0.002, None, 0.0006, 0, ["cost"]),
    ],
)
def test_the_offline_gate(mean, rival, cost, seen, failed):
    noise = np.resize([0.01, -0.01], 400)  # a standard error of 0.0005
    production = rival and gate.Performance(np.full(400, rival), np.zeros(400))
    checks = gate.run_checks(
        gate.Performance(mean + noise, np.full(400, cost)), production, seen, 0.01, OnlineSettings.parse()
    )
    assert [check["gate"] for check in checks if not check["passed"]] == failed
