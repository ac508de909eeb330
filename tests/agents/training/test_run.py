import json
import tomllib

import gymnasium
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tradesim
from tradesim import InputError, Notice, runs
from tradesim.evaluation import load_policy
from tradesim.market.synthetic import planted_signal
from tradesim_agents import train
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(6000, 0.4, seed=3)
QUICK = {"steps": 40_000, "validations": 5, "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(BARS, out=tmp_path_factory.mktemp("run"), fee_bps=2, **QUICK)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_the_folder_holds_the_settings_the_log_and_the_test_backtest(run):
    config, manifest = tomllib.loads((run.path / "config.toml").read_text()), runs.read_manifest(run.path)
    assert (config["fee_bps"], config["num_envs"], config["reward"]["pnl"]) == (2, 32, 8)
    assert TrainSettings.parse(config).plain() == config
    assert (manifest["format_version"], manifest["seed"], len(manifest["data"]["sha256"])) == (1, 0, 64)
    log = runs.read_log(run.path)
    assert (log[0]["step"], log[0]["rollout_steps"], log[-1]["step"]) == (256, 256, 40_000)
    assert json.loads((run.path / "test" / "metrics.json").read_text()) == run.metrics
    curves = EventAccumulator(str(run.path / "tensorboard")).Reload()
    for name in ("rollout_steps", "entropy_coef", "diversity", "diversity_weight", "kl_coef"):
        assert [point.value for point in curves.Scalars(name)] == pytest.approx([line[name] for line in log])


@pytest.mark.slow
def test_the_forecasts_rule_is_saved_before_the_first_update(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "advance", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(BARS, out=tmp_path, fee_bps=2, **QUICK)
    assert tradesim.backtest(planted_signal(2000, 0.4, seed=4), policy=tmp_path).metrics["sharpe"] > 0


def test_periods_are_in_order_with_gaps(run):
    train_, validation, test = (
        {k: pd.Timestamp(v) for k, v in dates.items()} for dates in run.summary["splits"].values()
    )
    assert validation["start"] - train_["end"] == test["start"] - validation["end"] == pd.Timedelta(hours=11)
    assert (train_["start"], test["end"]) == (BARS["timestamp"].iloc[64], BARS["timestamp"].iloc[-1])


@pytest.mark.slow
def test_the_saved_policy_is_the_best_on_validation_and_gives_the_reported_results(tmp_path):
    run = train(BARS, out=tmp_path, forecast={"mode": "off"}, average=False, **QUICK)
    best = max(line.get("validation_return", -1) for line in runs.read_log(run.path))
    with pytest.warns(Notice, match="overlap"):
        validation = tradesim.backtest(BARS, policy=run, **run.summary["splits"]["validation"])
    assert validation.metrics["total_return"] == pytest.approx(best)
    assert tradesim.backtest(BARS, policy=run, **run.summary["splits"]["test"]).metrics == run.metrics


def test_the_policy_trades_alike_through_the_env_and_the_backtest(run):
    policy, period = load_policy(run), run.summary["splits"]["test"]
    settings = policy.env_settings | period | {"random_start": False, "episode_bars": 10**6}
    env = gymnasium.make("tradesim/Trading-v0", bars=BARS, **settings)
    (observation, info), done = env.reset(seed=0), False
    equity = [info["equity"]]
    while not done:
        observation, _, _, done, info = env.step(policy(observation))
        equity.append(info["equity"])
    assert run.metrics["trades"] > 5
    assert equity == tradesim.backtest(BARS, policy=run, **period).equity.tolist()


@pytest.mark.slow
def test_test_bars_have_no_say_in_the_policy(run, tmp_path):
    other, late = BARS.copy(), BARS["timestamp"] > run.summary["splits"]["validation"]["end"]
    other.loc[late, ["open", "high", "low", "close", "feature_signal"]] *= 7
    changed = train(other, out=tmp_path, fee_bps=2, **QUICK)
    assert (tmp_path / runs.POLICY).read_bytes() == (run.path / runs.POLICY).read_bytes()
    assert changed.metrics != run.metrics


@pytest.mark.slow
def test_split_dates_can_be_given(tmp_path):
    split = {"validation_start": "2000-05-01", "test_start": "2000-07-01", "gap_bars": 24}
    splits = train(BARS, out=tmp_path, steps=2048, split=split, end="2000-08-01").summary["splits"]
    assert [splits[name]["end"][:13] for name in splits] == ["2000-04-29T23", "2000-06-29T23", "2000-08-01T23"]


def test_a_finished_run_is_never_overwritten_unasked(run):
    before = contents(run.path)
    with pytest.raises(InputError, match="--overwrite"):
        train(BARS, out=run.path, **QUICK)
    with pytest.raises(InputError, match="Too few bars"):
        train(BARS[:80], out=run.path, overwrite=True, **QUICK)
    with pytest.raises(InputError, match="fee_bps = 2"):
        train(out=run.path, resume=True, fee_bps=3)
    with pytest.warns(Notice, match="already finished"):
        assert train(out=run.path, resume=True).metrics == run.metrics
    assert contents(run.path) == before


@pytest.mark.slow
def test_overwriting_spares_the_users_own_files(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        train(BARS, out=tmp_path, overwrite=True)
    (tmp_path / "config.toml").rename(tmp_path / "notes.txt")
    train(BARS, out=tmp_path, steps=4096, seed=1)
    (tmp_path / "test/mine.py").touch()
    train(BARS, out=tmp_path, steps=256, seed=2, overwrite=True)
    assert (tmp_path / "test/mine.py").exists()
    assert (runs.read_manifest(tmp_path)["seed"], len(runs.read_log(tmp_path))) == (2, 1)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_another_programs_manifest_does_not_make_a_run(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 1, "name": "my app"}')
    with pytest.raises(InputError, match="not written by tradesim"):
        train(BARS, out=tmp_path, overwrite=True)
    assert "my app" in (tmp_path / "manifest.json").read_text()


@pytest.mark.slow
def test_a_cost_given_for_all_symbols_beats_the_runs_own_for_one(tmp_path):
    run = train(BARS, out=tmp_path, steps=2048, ppo={"hold_bias": 0}, per_symbol={"synthetic": {"fee_bps": 1}})
    assert tradesim.backtest(BARS, policy=run).metrics["costs"] > 0
    assert tradesim.backtest(BARS, policy=run, fee_bps=0).metrics["costs"] == 0


@pytest.mark.slow
def test_lots_too_large_for_the_cash_are_told_before_training(tmp_path):
    with pytest.warns(Notice, match="smaller than lot_size"):
        train(BARS, out=tmp_path, steps=32, lot_size=1, multiplier=1000)


@pytest.mark.slow
def test_a_second_writer_is_refused(tmp_path):
    with runs.sole_writer(tmp_path), pytest.raises(InputError, match="Another process"):
        train(BARS, out=tmp_path, steps=2048)


@pytest.mark.slow
def test_a_run_that_never_beats_flat_says_so_first(tmp_path):
    with pytest.warns(Notice, match="No checkpoint beat staying flat"):
        run = train(BARS, out=tmp_path, fee_bps=500, forecast={"mode": "off"}, average=False, **QUICK)
    assert [finding.split(":")[0][:22] for finding in run.summary["findings"]] == [
        "No checkpoint beat sta",
        "The policy is constant",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("num_envs", "advised"), [(1000, True), (16, False)])
def test_finding_nothing_in_few_updates_is_not_passed_off_as_no_edge(tmp_path, num_envs, advised):
    run = train(BARS, out=tmp_path, fee_bps=500, num_envs=num_envs, steps=50_000, rollout={"fixed_steps": 2048})
    assert ("only 1 update, which may be too few" in run.summary["findings"][0]) == advised
    assert ("too few" in run.summary["findings"][0]) == advised


@pytest.mark.slow
def test_the_bus_can_be_changed_while_training(tmp_path):
    def steer(update):
        update.bus["rollout_steps"], update.bus["diversity_minimum"] = 512, 0.3

    train(BARS, out=tmp_path, steps=1280, on_update=steer)
    log = runs.read_log(tmp_path)
    assert [line["step"] for line in log] == [256, 768, 1280]
    assert log[1]["diversity_weight"] == pytest.approx(0.3)


@pytest.mark.slow
def test_init_from_keeps_the_parents_scaling_market_and_dates(run, tmp_path):
    later = planted_signal(12_000, 0.4, seed=4)[7000:].assign(feature_signal=lambda bars: 3 * bars["feature_signal"])
    child, parent = load_policy(train(later, out=tmp_path, init_from=run, steps=4096)), load_policy(run)
    np.testing.assert_array_equal(child.layout.scaling, parent.layout.scaling)
    assert (child.settings.fee_bps, child.seen[:2]) == (2, parent.seen)
    assert runs.read_log(tmp_path)[-1]["kl"] > 0
    with pytest.warns(Notice, match="seen dates of the validation period"):
        train(BARS, out=tmp_path / "early", init_from=run, steps=32)
    for change in ({"algo": "dqn"}, {"window": 2}, {"hidden": 8}):
        with pytest.raises(InputError, match=next(iter(change))):
            train(later, out=tmp_path / "other", init_from=run, **change)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "sac"}, "'ppo', 'dqn'"),
        ({"steps": 0}, "steps"),
        ({"ppo": {"gama": 1}}, "Did you mean 'ppo.gamma'"),
        ({"algo": "dqn", "action_type": "continuous"}, "discrete"),
        ({"split": {"test": 0.9}}, "less than 1"),
        ({"split": {"test_start": "2031-01-01"}}, "test period"),
        ({"diversity": {"minimum": 1}}, "minimum"),
        ({"reward": {"v6": 0, "pnl": 0}}, "nothing to learn"),
        ({"init_from": "nowhere"}, "nowhere"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(BARS, out=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


REAL = [
    "btcusdt_1h",
    "shibusdt_1h",
    "eurusd_1h",
    "nq_front_1h",
    "nq_front_1m",
    "spx_1d",
    "wti_1d_negative",
    "etf20_1d_long",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_bars_train_and_backtest(real_data, tmp_path, name):
    path, settings = real_data / "bars" / f"{name}.parquet", {"steps": 8192, "validations": 1}
    if name == "nq_front_1m":  # a forecast for its 1.4 million bars would take a minute
        settings["forecast"] = {"mode": "off"}
    dates = {"end": "2025-11-14"} if name == "etf20_1d_long" else {}  # after which it has unadjusted splits
    if "negative" in name:
        with pytest.raises(InputError, match="--sizing units"):
            train(path, out=tmp_path, **settings)
        settings["sizing"] = "units"
    run = train(path, out=tmp_path, **settings, **dates, ppo={"hold_bias": 0})
    result = tradesim.backtest(path, policy=run, start=run.summary["splits"]["validation"]["start"], **dates)
    assert np.isfinite(result.equity).all()
    assert np.isfinite(result.rewards).all()
    assert run.summary["baselines"]["buy-and-hold"]["trades"] == len(run.metrics["symbols"])
