import errno
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import tradesim
from tests.support import commands
from tests.support.resuming import QUICK, Crash, assert_same_run, crash_at
from tradesim import InputError, runs, storage
from tradesim.evaluation import load_policy
from tradesim.market.synthetic import planted_signal
from tradesim_agents import train
from tradesim_agents.training import forecasting

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(3000, 0.4, seed=3)
FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.slow
@pytest.mark.parametrize(
    "given",
    [
        {"diversity": {"mode": "lagrangian"}},
        {"action_type": "continuous"},
        {"hidden": (256, 256)},  # too wide for the fused kernels
        {"algo": "dqn", "dqn": {"prioritised": True, "replay_size": 9000, "batch_size": 300}},
        {"algo": "dqn", "init_from": True},
        {"init_from": True},
        {"algo": "grpo", "max_drawdown": 0.05},
        {"forecast": {"mode": "off"}},
        {"network": "gru", "ppo": {"memory": 4}},
    ],
    ids=str,
)
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, given):
    if given.get("init_from"):
        given = given | {"init_from": train(BARS, out=tmp_path / "parent", steps=4096, algo=given.get("algo", "ppo"))}
    train(BARS, out=tmp_path / "whole", **QUICK | given)
    with pytest.raises(Crash):
        train(BARS, out=tmp_path / "broken", on_update=crash_at(3), **QUICK | given)
    shutil.rmtree(tmp_path / "parent", ignore_errors=True)
    with pytest.raises(Crash):
        train(BARS, out=tmp_path / "broken", resume=True, on_update=crash_at(9))
    train(BARS, out=tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_signals_and_kill_lose_nothing(tmp_path, algo):
    BARS.to_parquet(path := tmp_path / "bars.parquet")
    flags, out = (
        ["--algo", algo, "--steps", "150000", "--checkpoint-seconds", "0.2", "--device", "cpu"],
        tmp_path / "run",
    )
    train(path, out=tmp_path / "whole", algo=algo, steps=150_000, device="cpu")
    stops = [signal.SIGKILL, signal.SIGINT] if algo == "ppo" else [signal.SIGTERM, signal.SIGKILL]
    for round_, stop in enumerate(stops, 1):
        start = [path, *flags] if round_ == 1 else ["--resume"]
        with subprocess.Popen([*commands.SCRIPT, "train", *start, "--out", out], stderr=subprocess.PIPE) as process:
            while len(runs.read_log(out)) < 15 * round_ and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(stop)
            message = process.communicate()[1]
        assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
        if stop != signal.SIGKILL:
            assert b"--resume" in message
            assert storage.read(out / runs.STATE, 2)[1]["updates"] == len(runs.read_log(out))
    train(out=out, resume=True)
    assert_same_run(tmp_path / "whole", out)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_disk(update):
        if update.log["update"] == 4:
            monkeypatch.setattr(os, "fsync", no_space)

    train(BARS, out=tmp_path / "whole", **QUICK)
    with pytest.raises(InputError, match="No space left"):
        train(BARS, out=tmp_path / "full", on_update=fill_disk, **QUICK)
    monkeypatch.undo()
    assert storage.read(tmp_path / "full" / runs.STATE, 2)[1]["updates"] == 3
    with (tmp_path / "full" / runs.LOG).open("a") as log:
        log.write('{"step": 1')
    train(BARS, out=tmp_path / "full", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "full")


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"algo": "dqn"}, {"action_type": "continuous"}], ids=str)
def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_state(tmp_path, given):
    def poison(update):
        if update.log["update"] == 3:
            update.bus.slot("diversity_baseline").fill_(float("nan"))

    with pytest.raises(InputError, match=r"finite in update 4.*last good state"):
        train(BARS, out=tmp_path, on_update=poison, checkpoint_seconds=1e9, steps=30_000, **given)
    arrays, about = storage.read(tmp_path / runs.STATE, 2)
    assert about["updates"] == 1
    assert all(np.isfinite(array).all() for array in arrays.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strength", "mode", "updates", "description"),
    [
        (0.4, "auto", 1, "the forecast's band rule, which uses no RL"),
        (0, "auto", 1, "It has found no signal to trade so far"),
        (0.4, "off", 5, "This is its best policy so far"),
    ],
)
def test_an_unfinished_run_says_what_its_policy_is(tmp_path, strength, mode, updates, description):
    bars = planted_signal(3000, strength, seed=3)
    with pytest.raises(Crash):
        train(bars, out=tmp_path, forecast={"mode": mode}, on_update=crash_at(updates), **QUICK)
    with pytest.warns(tradesim.Notice, match=f"has not finished training.*{description}"):
        load_policy(tmp_path)


@pytest.mark.slow
def test_ctrl_c_during_the_forecasts_fit_is_answered_at_once_and_the_run_is_then_saved(tmp_path, monkeypatch, capfd):
    fit_forecast = forecasting.fit_forecast

    def interrupted_fit(*arguments):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)  # as make passes it on
        assert capfd.readouterr().err.count("Stopping as soon as the run can be saved") == 1
        return fit_forecast(*arguments)

    monkeypatch.setattr(forecasting, "fit_forecast", interrupted_fit)
    with pytest.raises(KeyboardInterrupt, match="Stopped and saved"):
        train(BARS, out=tmp_path, **QUICK)
    assert (tmp_path / runs.STATE).exists()


@pytest.mark.slow
def test_a_run_that_diverges_at_once_offers_nothing_that_it_lacks(tmp_path):
    given = {"forecast": {"mode": "off"}, "rollout": {"first_steps": 2048}}  # A forecast's rule would be a policy.
    with pytest.raises(InputError, match=r"in update 1.*Nothing was learned.*--overwrite"):
        train(BARS, out=tmp_path, algo="dqn", dqn={"learning_rate": 1e6}, **given, **QUICK)
    with pytest.raises(InputError, match=r"start a new run\.$"):
        train(BARS, out=tmp_path, resume=True, dqn={"learning_rate": 1e-3})
    with pytest.raises(InputError, match="not trained far enough to have a policy"):
        load_policy(tmp_path)


@pytest.mark.slow
def test_a_run_that_diverges_at_once_keeps_the_forecasts_rule_and_not_its_own_weights(tmp_path):
    given = {"algo": "dqn", "dqn": {"learning_rate": 1e6}, "rollout": {"first_steps": 2048}}
    with pytest.raises(InputError, match=r"in update 1.*Nothing was learned"):
        train(BARS, out=tmp_path, **given, **QUICK)
    with pytest.warns(tradesim.Notice, match="has not finished training.*the forecast's band rule"):
        result = tradesim.backtest(BARS, policy=tmp_path)
    assert result.metrics["trades"] > 0
    assert result.equity.equals(result.forecast_result.equity)


@pytest.mark.slow
def test_a_run_resumes_on_bars_that_a_new_run_is_refused(tmp_path, monkeypatch):
    BARS.assign(funding_rate=1e-6).to_parquet(path := tmp_path / "bars.parquet")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(tradesim, "__version__", "0.2.0")
        earlier_release.setattr("tradesim.market.reading.bars.refuse_filled_funding", lambda *_: None)
        train(path, out=tmp_path / "whole", **QUICK)
        with pytest.raises(Crash):
            train(path, out=tmp_path / "broken", on_update=crash_at(3), **QUICK)
    with pytest.raises(InputError, match="--funding-hours"):
        train(path, out=tmp_path / "new", **QUICK)
    with pytest.warns(tradesim.Notice, match="taken as written"):
        train(out=tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.slow
def test_resuming_needs_the_same_bars_and_an_undamaged_state(tmp_path):
    with pytest.raises(InputError, match=r"no manifest\.json"):
        train(BARS, out=tmp_path, resume=True)
    with pytest.raises(Crash):
        train(BARS, out=tmp_path, on_update=crash_at(2), **QUICK)
    with pytest.raises(InputError, match="DataFrame"):
        train(out=tmp_path, resume=True)
    with pytest.raises(InputError, match="not the bars"):
        train(BARS[1:], out=tmp_path, resume=True)
    config = (tmp_path / runs.CONFIG).read_text()
    (tmp_path / runs.CONFIG).write_text(config.replace("fee_bps = 5.0", "fee_bps = 0.0"))
    with pytest.raises(InputError, match=r"config\.toml has changed"):
        train(BARS, out=tmp_path, resume=True)
    (tmp_path / runs.CONFIG).write_text(config)
    state = bytearray((tmp_path / runs.STATE).read_bytes())
    state[-9] ^= 1
    (tmp_path / runs.STATE).write_bytes(state)
    with pytest.raises(InputError, match=r"state\.safetensors is damaged"):
        train(BARS, out=tmp_path, resume=True)


@pytest.mark.parametrize(("algo", "final_equity"), [("ppo", 10_590.42), ("dqn", 9_510.93)])
def test_runs_of_format_1_open_and_resume(tmp_path, algo, final_equity):
    """Each was stopped after two of its three updates, on the sample's IBM."""
    folder = Path(shutil.copytree(FIXTURES / f"run-v1-{algo}", tmp_path / "run"))
    assert load_policy(folder).algo == algo
    result = tradesim.backtest(policy=folder, symbol="IBM", start="2012")
    assert result.metrics["final_equity"] == pytest.approx(final_equity, abs=0.01)
    before = runs.read_log(folder)[:2]
    assert train(out=folder, resume=True).summary["updates"] == 3
    assert runs.read_log(folder)[:2] == before
    stored, written = (storage.read(run / runs.STATE, 2)[1]["layout"] for run in (FIXTURES / f"run-v1-{algo}", folder))
    widened = {"weight1": [6, 4], "bias1": [6]} if algo == "dqn" else {}
    assert list(written["weights"].items()) == list((stored["weights"] | widened).items())


@pytest.mark.slow
@pytest.mark.parametrize("part", ["bus", "envs.ledger"])
def test_a_checkpoint_of_another_layout_is_refused(part, tmp_path):
    with pytest.raises(Crash):
        train(BARS, out=tmp_path, on_update=crash_at(3), **QUICK)
    arrays, about = storage.read(tmp_path / runs.STATE, 2)
    about["layout"][part].reverse()
    storage.write(tmp_path / runs.STATE, arrays, about, 2)
    with pytest.raises(InputError, match=f"another layout of {part}"):
        train(BARS, out=tmp_path, resume=True)
