"""Side data in training, studies, signals and paper trading."""

import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import tradesim
import tradesim_agents
from tests.support import paper
from tests.support.experiments import run_jobs_in_process
from tests.support.tries import command
from tradesim import InputError
from tradesim.evaluation import load_policy
from tradesim.market.reading.feed import open_feed, sources
from tradesim.market.synthetic import planted_signal
from tradesim_agents.online import manage

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tradesim.Notice")]

# The signal is taken out of the bars, and published 20 minutes into each bar.
JOINED = planted_signal(900, 0.4, seed=0)
BARS = JOINED.drop(columns="feature_signal")
SIDE = pd.DataFrame({"date": JOINED["timestamp"], "signal": JOINED["feature_signal"]})
DELAY = {"side_delay": "20min"}
SMALL = {"features": ["feature_signal"], "device": "cpu"}


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    BARS.to_csv("bars.csv", index=False)
    SIDE.to_csv("side.csv", index=False)


def stop(update):
    raise RuntimeError("stopped")


def test_a_run_resumes_only_on_the_same_side_data_wherever_it_is():
    settings = SMALL | {"algo": "dqn", "steps": 4096, "hidden": [16], "forecast": {"mode": "off"}}
    with pytest.raises(RuntimeError, match="stopped"):
        tradesim_agents.train("bars.csv", out="run", on_update=stop, side_data=SIDE, **DELAY, **settings)
    with pytest.raises(InputError, match="side_data was a DataFrame"):
        tradesim_agents.train(out="run", resume=True)
    with pytest.raises(InputError, match=r"not the bars .* with the same side data"):
        tradesim_agents.train(out="run", resume=True, side_data=SIDE.assign(signal=-SIDE["signal"]))
    run = tradesim_agents.train(out="run", resume=True, side_data=SIDE[::-1])

    with pytest.raises(InputError, match="give the same side_data"):
        command("signal", "bars.csv", "--policy", run.path)
    signal = command("signal", "bars.csv", "--policy", run.path, "--side-data", "side.csv", "--side-delay", "20min")
    JOINED.to_csv("joined.csv", index=False)
    assert signal["targets"] == command("signal", "joined.csv", "--policy", run.path)["targets"]


def test_a_saved_policy_refuses_a_shorter_delay_than_it_was_trained_with(tmp_path):
    run = tradesim_agents.train(BARS, out="run", algo="forecast", side_data="side.csv", **DELAY, **SMALL)
    refusal = "trained with side_delay = 20min, so with 0d it could see values before"
    with pytest.raises(InputError, match=refusal):
        tradesim.backtest(BARS, run, side_data=SIDE, side_delay="0d")
    for allowed in ({"side_delay": "1200s"}, {"side_delay": "1mo"}, {"side_delay": "0d", "vouch": "side-delay"}):
        assert tradesim.backtest(BARS, run, side_data=SIDE, **allowed).metrics["bars"] > 50

    paper.online(BARS[:100], run.path, tmp_path / "registry", DELAY, side_data="side.csv", frozen=True)
    with pytest.raises(InputError, match=refusal):
        paper.online(BARS, None, tmp_path / "registry", {"side_delay": "0d"}, side_data="side.csv", frozen=True)


def test_a_registry_never_shows_a_promoted_policy_its_side_data_sooner_than_in_training(tmp_path):
    folder = tmp_path / "registry"
    first = paper.band_policy(tmp_path / "first")
    policy = load_policy(paper.band_policy(tmp_path / "second", -1))
    replace(policy, layout=replace(policy.layout, side_delay="20min")).save(tmp_path / "second")
    given = {"side_data": "side.csv", "frozen": True}
    refusal = "trained with side_delay = 20min"

    paper.online(BARS[:100], first, folder, given, side_delay="10min")
    with pytest.raises(InputError, match=f"{refusal}.*the registry will remember it"):
        manage.promote(folder, str(tmp_path / "second"), "production", "")
    paper.online(BARS[:100], None, folder, given, DELAY)
    manage.promote(folder, str(tmp_path / "second"), "production", "")
    with pytest.raises(InputError, match=refusal):
        paper.online(BARS, None, folder, given, side_delay="10min")


def test_a_studys_workers_need_only_the_joined_bars(monkeypatch):
    run_jobs_in_process(monkeypatch)
    seen = []

    def fit(fold):
        shutil.rmtree("side", ignore_errors=True)  # A cluster's machines do not have the file.
        seen.append(fold.train)
        return tradesim.Strategy(lambda bars: 1.0 * (bars["feature_signal"] > 0), cuts=3)

    Path("side").mkdir()
    SIDE.to_parquet("side/signal.parquet")
    study = tradesim_agents.walk_forward(BARS, fit=fit, folds=2, seeds=1, side_data="side", **DELAY, **SMALL)
    assert study.equity.equals(tradesim_agents.walk_forward(JOINED, fit=fit, folds=2, seeds=1, **SMALL).equity)
    assert seen[0].equals(seen[2])


def test_paper_trading_a_file_fills_as_a_backtest_does(tmp_path):
    policy = paper.band_policy(tmp_path / "policy.safetensors")
    paper.online(BARS[:500], policy, tmp_path / "registry", DELAY, side_data="side.csv", frozen=True)
    paper.online(BARS, None, tmp_path / "registry", frozen=True)  # The registry remembers the side data.
    paper.assert_fills(tmp_path / "registry", tradesim.backtest(JOINED, policy=policy).fills)


def test_a_feed_reads_its_side_data_again_as_it_grows(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "POLL_SECONDS", 0)
    policy = paper.band_policy(tmp_path / "policy.safetensors")
    given = DELAY | {"frozen": True, "follow": True, "side_data": "side.csv"}
    SIDE[:1].to_csv("side.csv", index=False)
    with (
        paper.runner_at(tmp_path / "registry", policy, given, streamed=True) as runner,
        warnings.catch_warnings(record=True, action="always") as notices,
    ):
        feed = open_feed("bars.csv", runner.settings, runner.state.bar_ns, runner.faults, runner.state)
        for count in (70, 71, 72, 90, 120):
            BARS[:count].to_csv("bars.csv", index=False)
            if count == 72:  # It is being rewritten, so the values that were read before must do.
                (tmp_path / "side.csv").write_text("")
            else:
                SIDE[: count + 1].to_csv("side.csv", index=False)
            list(runner.trade(feed.poll()))
    assert sum("side data that was read before" in str(notice.message) for notice in notices) == 1
    paper.assert_fills(tmp_path / "registry", tradesim.backtest(JOINED[:120], policy=policy).fills)


def test_paper_trading_knows_which_columns_are_side_data(tmp_path):
    strategy = tradesim.Strategy(lambda bars: bars["feature_signal"] / 10, cuts=8)
    assert (
        paper.online(BARS[:200], strategy, tmp_path / "registry", DELAY, side_data="side.csv")["causality"]
        == "verified"
    )
