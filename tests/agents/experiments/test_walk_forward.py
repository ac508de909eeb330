import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support.bars import WARM_UP, random_bars
from tests.support.commands import json_result
from tests.support.experiments import QUICK, InProcess, carry_out, policies, stamps, written
from tradesim import InputError, Notice, backtest, load_bars, runs
from tradesim.engine import devices
from tradesim.engine.simulation import Simulation
from tradesim.evaluation import load_policy
from tradesim.market.panel import Panel
from tradesim.market.synthetic import planted_signal
from tradesim_agents import signals
from tradesim_agents.experiments.settings import WalkForwardSettings
from tradesim_agents.experiments.walk_forward import plan_folds

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    return written(planted_signal(3000, 0.5, seed=0), tmp_path_factory.mktemp("bars") / "bars.parquet")


@pytest.fixture(scope="module")
def finished(bars, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, carry_out("walk-forward", bars, out, folds=2)


def simulated(bars, **given):
    settings = WalkForwardSettings.parse(given)
    return Simulation.observed(Panel(load_bars(bars)), settings), settings


@pytest.mark.parametrize(("rolling", "starts"), [(False, [0, 0, 0]), (True, [0, 33, 66])])
def test_folds_by_hand(rolling, starts):
    given = {"folds": 3, "rolling": rolling, "split.gap_bars": 5}
    simulation, settings = simulated(random_bars(WARM_UP + 210), **given)
    times = simulation.panel.times[WARM_UP:]
    folds = [[times.searchsorted([p.start, p.end]).tolist() for p in fold] for fold in plan_folds(simulation, settings)]
    assert folds == [
        [[starts[0], 79], [85, 104], [110, 142]],
        [[starts[1], 112], [118, 137], [143, 175]],
        [[starts[2], 145], [151, 170], [176, 209]],
    ]


@pytest.mark.slow
def test_it_finds_a_planted_signal_and_its_figures_add_up(bars, finished):
    out, result = finished
    assert result["verdict"] == "edge"
    assert list(result["baselines"]) == ["flat", "buy-and-hold", "momentum", "trend", "forecast", "matched-random"]
    growths = [1 + seed["total_return"] for seed in result["seeds"]]
    assert 1 + result["metrics"]["total_return"] == pytest.approx(np.prod(growths) ** 0.5)
    by_fold = [[1 + run["total_return"] for run in fold["runs"]] for fold in result["folds"]]
    assert np.prod(by_fold, axis=0) == pytest.approx(growths)

    equity = pd.read_parquet(out / "equity.parquet").query("seed == 1")["equity"].to_numpy()
    first = backtest(bars, out / "policies/fold-1-seed-1.safetensors", **result["folds"][0]["test"]).equity
    assert np.array_equal(equity[: len(first)], first)
    assert equity[-1] == pytest.approx(10_000 * growths[1])
    page = (out / "report.html").read_text()
    assert "Spread over seeds and folds" in page
    assert "<dd>tradesim walk-forward " in page or "<dd>tradesim_agents.walk_forward(" in page


@pytest.mark.slow
def test_folds_that_found_nothing_in_few_updates_say_so(bars, tmp_path):
    result = carry_out("walk-forward", bars, tmp_path, folds=2, fee_bps=500, steps=8192)
    assert any("updates, which may be too few" in warning for warning in result["warnings"])


@pytest.mark.slow
def test_a_fold_learns_only_from_its_own_past(bars, finished, tmp_path):
    out, result = finished
    frame, fold = pd.read_parquet(bars), result["folds"][0]
    training = frame["timestamp"].between(fold["train"]["start"], fold["train"]["end"])
    scaling = load_policy(out / "policies/fold-1-seed-0.safetensors").layout.scaling
    assert scaling.mean == pytest.approx([frame["feature_signal"][training].mean()], abs=1e-6)

    frame.loc[frame["timestamp"] > fold["validation"]["end"], "feature_signal"] *= -3
    carry_out("walk-forward", written(frame, tmp_path / "other.parquet"), tmp_path / "out", folds=2, seeds=1)
    before, after = policies(out), policies(tmp_path / "out")
    assert [after[name] == before[name] for name in ("fold-1-seed-0", "fold-2-seed-0")] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_and_it_goes_on_from_there(bars, finished, tmp_path, number):
    with pytest.raises(signals.Interrupted, match="2 of 4 runs are done") as stop:
        carry_out("walk-forward", bars, tmp_path, lambda done, *_: done and os.kill(os.getpid(), number), folds=2)
    assert stop.value.exit_status == 128 + number
    before = stamps(tmp_path)
    with pytest.raises(InputError, match="started with steps = 8192, not 9"):
        carry_out("walk-forward", bars, tmp_path, folds=2, steps=9)
    with pytest.raises(InputError, match="not the bars"):
        carry_out("walk-forward", written(planted_signal(3000, 0.5, 1), tmp_path / "b.parquet"), tmp_path, folds=2)
    assert carry_out("walk-forward", None, tmp_path, resume=True) == finished[1]
    assert before.items() < stamps(tmp_path).items()


@pytest.mark.parametrize(("first", "later"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_auto_resumes_on_the_device_that_it_began_on_whichever_is_faster_by_then(
    bars, tmp_path, monkeypatch, first, later
):
    def device_of_the_jobs(faster, **given):
        def stop(workers, name, job, user_code):
            raise InputError(job.settings.device)

        monkeypatch.setattr(devices, "_faster_device", lambda *_: devices.DeviceChoice(faster, "it was timed"))
        monkeypatch.setattr(InProcess, "submit", stop)
        with pytest.raises(InputError) as stopped:
            carry_out("walk-forward", bars, tmp_path, **given)
        return str(stopped.value)

    monkeypatch.setattr(devices, "_gpu_problem", lambda: None)
    monkeypatch.setattr(devices, "_torch_problem", lambda: None)
    monkeypatch.setattr(devices, "_gpu_name", lambda: "a GPU")
    assert device_of_the_jobs(first, folds=2, device="auto", num_envs=1024) == first
    assert device_of_the_jobs(later, resume=True) == first
    assert device_of_the_jobs(first, resume=True, device=later) == later


@pytest.mark.slow
def test_after_kill_9_no_worker_is_left_and_the_same_command_finishes(bars, finished, tmp_path):
    script = f"""if True:
        import os, pathlib
        from tests.support.experiments import carry_out
        die = lambda done, *_: done == 2 and os.kill(os.getpid(), 9)
        carry_out("walk-forward", {str(bars)!r}, pathlib.Path({str(tmp_path)!r}), die, folds=2, workers=1)
    """
    # This returns only once the worker, which shares the output pipes, has ended too.
    killed = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=Path(__file__).parents[3])
    assert (killed.returncode, len(before := stamps(tmp_path))) == (-9, 2)

    flags = [f"--set={name}={json.dumps(value)}" for name, value in QUICK.items()]
    with pytest.raises(InputError, match="started with folds = 2"):
        carry_out("walk-forward", bars, tmp_path)
    result = json_result("walk-forward", bars, "--out", tmp_path, "--folds", 2, "--workers", 1, *flags)
    assert result.items() >= finished[1].items()
    assert before.items() < stamps(tmp_path).items()


@pytest.mark.slow
def test_finished_work_is_replaced_only_when_asked(bars, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        carry_out("walk-forward", bars, out, folds=2)
    with pytest.raises(InputError, match="holds no sweep"):
        carry_out("sweep", bars, out, resume=True)
    with pytest.raises(InputError, match="Too few bars: 1,000 folds"):
        carry_out("walk-forward", bars, out, overwrite=True, folds=1000)
    with runs.sole_writer(out), pytest.raises(InputError, match="Another process"):
        carry_out("walk-forward", bars, out, overwrite=True)
    (out / "config.toml").write_text((out / "config.toml").read_text().replace("folds = 2", "folds = 3"))
    with pytest.raises(InputError, match="has changed since"):
        carry_out("walk-forward", bars, out, resume=True)
    assert policies(out) == policies(finished[0])

    (out / "policies/notes.txt").write_text("mine too")
    carry_out("walk-forward", bars, out, overwrite=True, folds=1, seeds=1, seed=7, steps=1)
    (out / "policies/notes.txt").unlink()  # fails if it is gone
    with pytest.raises(InputError, match="Give one file of"):
        load_policy(out)
    assert list(policies(out)) == ["fold-1-seed-7"]
    assert (out / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_left_alone(bars, tmp_path):
    (tmp_path / "policies").mkdir()
    with pytest.raises(InputError, match="would replace"):
        carry_out("walk-forward", bars, tmp_path, overwrite=True)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"folds": 0}, "Bad setting folds"),
        ({"fold": 2}, "Did you mean 'folds'"),
        ({"init_from": "run"}, "may have seen"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({"end": "2000-01-04"}, "Too few bars"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(bars, tmp_path, given, words):
    with pytest.raises(InputError, match=words):
        carry_out("walk-forward", bars, tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("command", "expected"), [("walk-forward", 0.005843), ("sweep", 0.051837)])
def test_work_stored_in_format_1_still_resumes(tmp_path, command, expected):
    out = shutil.copytree(STORED / command, tmp_path / "out")
    before = stamps(out)
    result = carry_out(command, STORED / "bars.csv", out, resume=True)
    assert result["metrics"]["total_return"] == pytest.approx(expected, abs=1e-6)
    assert stamps(out) == before

    (path := next((out / "policies").iterdir())).write_bytes(path.read_bytes()[:-1])
    shutil.copy(STORED / command / "manifest.json", out)
    with pytest.raises(InputError, match="damaged"):
        carry_out(command, STORED / "bars.csv", out, resume=True)


@pytest.mark.slow
def test_the_forecast_baseline_is_the_walk_forward_of_the_forecast(bars, finished, tmp_path):
    result = carry_out("walk-forward", bars, tmp_path, folds=2, algo="forecast", seeds=1, final=True)
    assert result["metrics"] == result["baselines"]["forecast"] == finished[1]["baselines"]["forecast"]
    assert result["rl_added"] == {"sharpe": 0, "interval": [0, 0]}
    gain_in_sharpe = finished[1]["metrics"]["sharpe"] - result["metrics"]["sharpe"]
    assert finished[1]["rl_added"]["sharpe"] == pytest.approx(gain_in_sharpe, abs=1e-9)
    with pytest.warns(Notice, match="not out of sample"):
        last = backtest(bars, tmp_path / result["final"], start=result["folds"][-1]["test"]["start"])
    assert "has seen these bars" in last.assessment["summary"]
