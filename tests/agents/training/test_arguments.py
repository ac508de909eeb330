"""Settings that would be ignored or misread, and run folders that hold links."""

import numpy as np
import pytest
import tomli_w

import tradesim_agents
from tests.support import commands
from tests.support.experiments import carry_out, written
from tradesim import InputError
from tradesim.errors import collecting_notices
from tradesim.evaluation.result import check_not_a_run
from tradesim.market.synthetic import planted_signal
from tradesim_agents.experiments.settings import SweepSettings
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.unused import check_unused

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(1000, 0.3, seed=0)
RULE = {"algo": "forecast", "features": ["feature_signal"], "tensorboard": False}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rollout": {"fixed_steps": 512, "first_steps": 256}}, "fixed_steps .* rollout.first_steps would do nothing"),
        ({"rollout": {"fixed_steps": 512, "target": 2}}, "fixed_steps .* rollout.target would do nothing"),
        ({"patience": True}, "patience = True: this setting is not a switch"),
        ({"fee_bps": np.False_}, "fee_bps = .*False.*: this setting is not a switch"),
        ({"positions": [False, True]}, "positions = .* not a switch"),
        ({"per_symbol": {"A": {"fee_bps": True}}}, "per_symbol.A.fee_bps = True"),
        ({"on_update": "print"}, "on_update = 'print': input should be callable"),
        ({"init_from": True}, "init_from = True"),
        ({"overwrite": "never"}, "overwrite = 'never'"),
    ],
)
def test_train_names_a_setting_that_it_would_ignore_or_misread(given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tradesim_agents.train(BARS, out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", [SweepSettings, OnlineSettings])
def test_no_setting_takes_a_boolean_for_a_number(kind):
    base = {"search": {"steps": [1, 2]}} if kind is SweepSettings else {}
    for name, field in kind.leaves():
        if "bool" not in str(field.annotation) and name != "symbol":  # TRUE is a ticker
            with pytest.raises(InputError, match=f"Bad setting {name} = True"):
                kind.parse(base, {name: True})


def test_a_search_takes_no_boolean_for_a_number():
    with pytest.raises(InputError, match="patience = True"):
        SweepSettings.parse({"search": {"patience": [True, False]}})


@pytest.mark.parametrize(
    ("given", "more", "expected"),
    [
        ({"dqn.tau": 0.5, "ppo.clip": 0.1}, {}, "Since algo is ppo, these settings have no effect: dqn.tau."),
        ({"ppo.memory": 8}, {}, "Since network is not gru, these settings have no effect: ppo.memory."),
        ({}, {"search": {"dqn.tau": [0.1, 0.2]}}, "have no effect: dqn.tau."),
        ({"algo": "dqn", "fee_bps": 1}, {"has_fit": True}, "own agent, these settings have no effect: algo."),
        ({"entropy.baseline": 0.05}, {}, "entropy.baseline = 0.05 is never reached"),
        ({"dqn.tau": 0.5}, {"search": {"algo": ["ppo", "dqn"]}}, None),
        (TrainSettings().resolved("cpu", 20).plain(), {}, None),
    ],
)
def test_a_setting_that_nothing_reads_is_pointed_out(given, more, expected):
    with collecting_notices(said := [], repeat=False):
        check_unused(TrainSettings.parse(given), **more)
    assert [expected in each for each in said] == [True] * bool(expected)


@pytest.mark.slow
def test_a_stored_first_length_gives_way_to_a_fixed_one(tmp_path):
    (tmp_path / "manifest.json").touch()
    (tmp_path / "config.toml").write_text(tomli_w.dumps(RULE | {"rollout": {"first_steps": 256}}))
    flags = "--config", tmp_path / "config.toml", "--set", "rollout.fixed_steps=512", "--out", tmp_path / "next"
    commands.tradesim("train", written(BARS, tmp_path / "bars.parquet"), *flags)
    assert "[rollout]\nfixed_steps = 512\n\n" in (tmp_path / "next" / "config.toml").read_text()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("how", ["overwrite", "resume"])
def test_a_run_writes_nothing_through_a_link(how, tmp_path):
    run, outside = tradesim_agents.train(BARS, out=tmp_path / "run", **RULE).path, tmp_path / "outside"
    (run / "test").rename(outside)
    for name in ("metrics.json", "events.out.tfevents.1"):
        (outside / name).write_text("mine")
    for name, target in {"test": outside, "tensorboard": outside, ".lock": outside / "metrics.json"}.items():
        (run / name).unlink(missing_ok=True)
        (run / name).symlink_to(target)
    (run / "manifest.json").write_text((run / "manifest.json").read_text().replace('"finished"', '"training"'))

    before = contents(outside)
    tradesim_agents.train(BARS, out=run, **RULE | {how: True, "tensorboard": True})
    assert contents(outside) == before
    assert (run / "test" / "fills.parquet").is_file()

    (tmp_path / "link").symlink_to(run / "test")
    with pytest.raises(InputError, match="belongs to a run"):
        check_not_a_run(tmp_path / "link")


@pytest.mark.slow
def test_overwriting_a_study_leaves_linked_policies_alone(tmp_path):
    bars, study, outside = written(BARS, tmp_path / "bars.parquet"), tmp_path / "study", tmp_path / "outside"
    carry_out("walk-forward", bars, study, folds=2, seeds=1, algo="forecast")
    (study / "policies").rename(outside)
    (study / "policies").symlink_to(outside)
    before = contents(outside)
    carry_out("walk-forward", bars, study, folds=1, seeds=1, algo="forecast", overwrite=True)
    assert contents(outside) == before
    assert list(contents(study / "policies")) == ["fold-1-seed-0.safetensors"]
