import os
import signal

import numpy as np
import pandas as pd
import pytest

from tests.support.commands import tradesim
from tests.support.experiments import carry_out, policies, stamps, written
from tradesim import InputError, backtest
from tradesim.config import read_toml
from tradesim.market.synthetic import planted_signal
from tradesim.validation import statistics
from tradesim_agents import signals
from tradesim_agents.experiments.search import propose
from tradesim_agents.experiments.settings import SweepSettings
from tradesim_agents.training.settings import TrainSettings

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
SEARCH = {"features": [["feature_signal"], ["feature_noise"]], "dqn": {"gamma": {"low": 0.8, "high": 0.9}}}
SWEEP = {"trials": 4, "round_trials": 2, "seeds": 1, "search": SEARCH}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    frame = planted_signal(3000, 0.5, seed=0).assign(feature_noise=np.random.default_rng(5).normal(size=3000))
    return written(frame, tmp_path_factory.mktemp("bars") / "bars.parquet")


@pytest.fixture(scope="module")
def finished(bars, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, carry_out("sweep", bars, out, **SWEEP)


@pytest.mark.slow
def test_the_informed_trial_wins_and_every_trial_is_recorded(finished):
    out, result = finished
    assert result["best"]["values"]["features"] == ["feature_signal"]
    assert result["verdict"] == "edge"
    table = pd.read_parquet(out / "trials.parquet")
    assert table["trial"].tolist() == [1, 2, 3, 4]
    assert table["return_bps"].max() == result["best"]["return_bps"]
    assert TrainSettings.parse(read_toml(out / "best.toml")).dqn.gamma == result["best"]["values"]["dqn.gamma"]
    assert "deflated Sharpe" in (out / "report.html").read_text()


def test_the_winners_figures_follow_from_backtests_of_the_scoring_bars(bars, finished):
    out, result = finished
    best, splits = result["best"], result["splits"]
    assert splits["choosing"]["end"] < splits["scoring"]["start"] < splits["scoring"]["end"] < splits["test"]["start"]
    files = [out / f"policies/trial-{trial}-seed-0.safetensors" for trial in (1, 2, 3, 4)]
    returns = pd.DataFrame({at: backtest(bars, file, **splits["scoring"]).equity for at, file in enumerate(files, 1)})
    returns = returns.pct_change().dropna()
    own, ratios = returns[best["trial"]].to_numpy(), (returns.mean() / returns.std()).fillna(0)
    deflated = statistics.deflated_sharpe(
        ratios[best["trial"]], len(own), *statistics.skew_and_kurtosis(own), 4, ratios.var()
    )
    assert best["return_bps"] == pytest.approx(1e4 * np.log1p(own).mean())
    assert best["deflated_sharpe"] == pytest.approx(deflated)
    assert best["overfitting_probability"] == statistics.overfitting_probability(np.log1p(returns.T.to_numpy()))
    tested = backtest(bars, files[best["trial"] - 1], **splits["test"])
    assert result["metrics"]["total_return"] == pytest.approx(tested.metrics["total_return"])


@pytest.mark.slow
def test_neither_the_test_bars_nor_a_stop_changes_the_search(bars, finished, tmp_path):
    frame, (out, result) = pd.read_parquet(bars), finished
    frame.loc[frame["timestamp"] > result["splits"]["scoring"]["end"], "feature_signal"] *= -1
    flipped, again = written(frame, tmp_path / "flipped.parquet"), tmp_path / "out"
    with pytest.raises(signals.Interrupted):
        carry_out("sweep", flipped, again, lambda done, *_: done == 2 and os.kill(os.getpid(), signal.SIGTERM), **SWEEP)
    before, other = stamps(again), carry_out("sweep", None, again, resume=True)
    assert len(before) == 3
    assert before.items() < stamps(again).items()
    assert (other["trials"], other["best"], policies(again)) == (result["trials"], result["best"], policies(out))
    assert other["verdict"] == "no-edge"


@pytest.mark.slow
def test_failed_trials_are_recorded_and_no_combination_is_tried_twice(bars, tmp_path):
    search = {"action_type": ["discrete", "continuous"], "features": [["feature_signal"], ["feature_absent"]]}
    result = carry_out("sweep", bars, tmp_path, trials=9, steps=1, search=search)
    assert sorted(str(trial["error"])[:9] for trial in result["trials"])[:3] == ["DQN needs", "DQN needs", "None"]
    assert len(result["trials"]) == 4
    assert any("3 of 4 trials failed" in warning for warning in result["warnings"])
    assert result["best"]["overfitting_probability"] is None


def test_the_search_closes_in_and_keeps_each_settings_type():
    search = {"ppo.gae_lambda": {"low": 0, "high": 1}, "ppo.epochs": {"low": 1, "high": 4}}
    settings, trials = SweepSettings.parse({"search": search}), []
    for _ in range(4):
        proposed = propose(settings, trials, 8)
        trials += [{"values": values, "return_bps": -abs(values["ppo.gae_lambda"] - 0.3)} for values in proposed]
    assert {type(trial["values"]["ppo.epochs"]) for trial in trials} == {int}
    assert np.median([trial["return_bps"] for trial in trials[-8:]]) > -0.1


def test_a_portfolios_limits_can_be_searched():
    search = {"max_weight": [0.1, 0.2], "min_weight": [-0.1, 0], "max_net": [0.1, 0.5]}
    assert SweepSettings.parse({"portfolio": True, "search": search}).search == search


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ({}, "nothing to search"),
        ({"fee_bps": [0, 5]}, "cannot be searched"),
        ({"split": {"test": [0.1, 0.2]}}, "cannot be searched"),
        ({"universe_top": [10, 20]}, "cannot be searched"),
        ({"ppo.gama": [0.9]}, "Did you mean 'ppo.gamma'"),
        ({"ppo.gamma": {"low": 0.5, "high": 2}}, "less than 1"),
        ({"ppo.gamma": {"low": 0, "high": 0.9, "log": True}}, "not a range"),
        ({"ppo.gamma": {"low": 0.5}}, "not a range"),
        ({"ppo.gamma": 0.9}, "list of choices"),
        ({"ppo.gamma": []}, "list of choices"),
    ],
)
def test_a_bad_search_is_refused(search, words):
    with pytest.raises(InputError, match=words):
        SweepSettings.parse({"search": search})


@pytest.mark.slow
def test_the_command_shows_the_winner(finished):
    shown = tradesim("sweep", "--resume", "--out", finished[0]).stdout
    assert shown.startswith(f"Trial {finished[1]['best']['trial']} of 4 won: dqn.gamma = 0.8")
    assert f"Deflated Sharpe ratio {finished[1]['best']['deflated_sharpe']:.2f}" in shown
    assert "\nEdge: " in shown
