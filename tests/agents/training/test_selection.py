"""Which policy a run keeps, and the fit on all bars."""

import numpy as np
import pytest

import tradesim
from tests.support.commands import in_process
from tests.support.commands import tradesim as command
from tests.support.learners import WITH_FORECAST, make_trainer
from tradesim import InputError, Notice, runs
from tradesim.backtesting import backtest_period
from tradesim.evaluation import load_policy
from tradesim.market.synthetic import planted_signal
from tradesim.policies.actor import Targets
from tradesim.policies.policy import Policy
from tradesim_agents import train
from tradesim_agents.training import plan
from tradesim_agents.training.forecasting import with_forecast
from tradesim_agents.training.paired_test import Gain, PairedTest
from tradesim_agents.training.selection import CheckpointSelector

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
SIGNAL, NOISE = planted_signal(3000, 0.3, seed=1), planted_signal(3000, 0, seed=1)
QUICK = {"steps": 20_000, "device": "cpu", "tensorboard": False}


@pytest.mark.slow
@pytest.mark.parametrize("market", [{}, {"action_type": "continuous", "positions": (-0.5, 1)}])
def test_on_noise_it_stays_flat_and_says_why(tmp_path, market):
    run = train(NOISE, out=tmp_path / "run", **QUICK, **market)
    assert (run.summary["forecast"]["model"], run.metrics["costs"], run.verdict) == ("nothing", 0, "no-edge")
    assert run.summary["findings"][0].startswith("No forecast held up")
    child = train(NOISE, out=tmp_path / "next", init_from=run, **QUICK)
    assert (child.summary["best_step"], child.metrics["costs"]) == (0, 0)


@pytest.mark.slow
def test_with_no_flat_position_it_does_not_claim_to_be_flat(tmp_path):
    run = train(NOISE, out=tmp_path, algo="forecast", positions=(-1, 1))
    assert "positions, which has no 0" in run.summary["findings"][0]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("ppo", "ppo"), ("forecast", "dqn")])
def test_a_parent_keeps_its_forecast_and_is_the_policy_to_beat(tmp_path, first, then):
    parent = train(SIGNAL, out=tmp_path / "parent", algo=first, **QUICK)
    child = train(planted_signal(3000, 0.3, seed=2), out=tmp_path / "child", algo=then, init_from=parent, **QUICK)
    assert child.summary["forecast"]["model"] == "inherited"
    assert child.summary["forecast"]["horizon"] == pytest.approx(parent.summary["forecast"]["horizon"], rel=0.3)
    assert child.summary["validation"]["gain_bps"] >= 0
    assert (load_policy(child).layout.forecast.weights == load_policy(parent).layout.forecast.weights).all()


@pytest.mark.slow
def test_algo_forecast_is_the_baseline_of_the_others(tmp_path):
    rule, ppo = (train(SIGNAL, out=tmp_path / algo, algo=algo, **QUICK) for algo in ("forecast", "ppo"))
    assert rule.metrics == ppo.summary["baselines"]["forecast"]
    assert (rule.verdict, rule.summary["steps"]) == ("edge", 0)
    assert rule.summary["rl_added"] == {"sharpe": 0, "interval": [0, 0]}
    assert ppo.summary["rl_added"]["sharpe"] == pytest.approx(ppo.metrics["sharpe"] - rule.metrics["sharpe"], abs=1e-9)
    assert "RL added" in ppo.summary["reasons"][-1]
    assert "RL added" in (ppo.path / runs.REPORT).read_text()
    without_forecast = train(SIGNAL, out=tmp_path / "off", forecast={"mode": "off"}, **QUICK).summary
    assert "forecast" not in without_forecast["baselines"]
    assert without_forecast["rl_added"] is None
    with pytest.raises(InputError, match=r"forecast\.mode = off"):
        train(SIGNAL, out=tmp_path / "neither", algo="forecast", forecast={"mode": "off"})


@pytest.mark.slow
def test_a_checkpoint_that_wins_only_on_the_validation_bars_is_not_kept():
    """Trading happens to be free in validation, so a policy that trades at every turn of the signal does well there."""
    bars = planted_signal(6000, 0.3, seed=1, phi=0.8)
    bars["spread_bps"] = np.where(bars.index < 4200, 30.0, 0.0)
    chosen = plan.new(bars, {"fee_bps": 0, "device": "cpu"})
    problem = with_forecast(chosen.problem, chosen.settings)
    simulation = problem.simulation
    rule = Policy.from_forecast(simulation.layout, simulation.settings, "ppo")
    restless = Targets(np.sign(bars["feature_signal"].to_numpy()))

    def records(actor):
        return backtest_period(actor, simulation, problem.validation)

    assert PairedTest(problem, problem.validation, records(rule)).gain(records(restless)).total_bps > 0
    selector = CheckpointSelector(problem, rule, average=False)
    assert not selector.offer(restless, step=1).is_better
    assert selector.best.step == 0


def test_plain_rl_on_few_bars_keeps_the_mean_of_its_checkpoints(tmp_path, monkeypatch):
    offered, offer = [], CheckpointSelector.offer
    monkeypatch.setattr(
        CheckpointSelector, "offer", lambda self, policy, *rest: offered.append(policy) or offer(self, policy, *rest)
    )
    run = train(NOISE, out=tmp_path, forecast={"mode": "off"}, **QUICK)
    assert run.summary["validation"]["checkpoints"] == len(offered) > 3
    mean = np.mean([policy.network.trunk.weights for policy in offered], axis=0)
    assert load_policy(run).network.trunk.weights == pytest.approx(mean, abs=1e-6)


@pytest.mark.slow
def test_the_command_says_why_it_kept_the_forecasts_rule(tmp_path):
    SIGNAL.to_parquet(bars := tmp_path / "bars.parquet")
    printed = in_process(f"train '{bars}' --steps 4096 --out '{tmp_path / 'run'}'")
    assert "Kept the forecast's band rule" in printed
    assert "No checkpoint of training beat it by more than luck." in printed


@pytest.mark.slow
def test_the_final_fit_learns_from_the_test_bars_and_is_never_out_of_sample(tmp_path):
    SIGNAL.to_parquet(bars := tmp_path / "bars.parquet")
    done = command("train", bars, "--algo", "forecast", "--final", "--out", tmp_path / "run")
    assert str(final := tmp_path / "run" / runs.FINAL) in done.stdout
    assert "the forecast's band rule" in done.stdout
    assert "No checkpoint" not in done.stdout  # There was no training.
    tested = runs.read_manifest(tmp_path / "run")["result"]
    assert (tested["verdict"], tested["out_of_sample"]) == ("edge", True)
    assert load_policy(final).to_bytes() != load_policy(tmp_path / "run").to_bytes()
    with pytest.warns(Notice, match="not out of sample"):
        assert tradesim.backtest(bars, final, **tested["splits"]["test"]).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("bars", [150, 400])
def test_short_files_still_train(tmp_path, bars):
    run = train(SIGNAL[:bars], out=tmp_path, final=True, **QUICK)
    assert run.metrics["bars"] >= 10
    assert any("too few bars" in finding for finding in run.summary["findings"]) == (bars == 150)


@pytest.mark.slow
def test_awkward_features_do_not_stop_the_fit(tmp_path):
    signal = SIGNAL["feature_signal"]
    awkward = {
        "feature_copy": signal,
        "feature_flag": 1.0 * (signal > 0),
        "feature_still": 7.0,
        "feature_huge": 1e30 * signal,
    }
    assert train(SIGNAL.assign(**awkward), out=tmp_path, algo="forecast").verdict == "edge"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_final_dqn", "is_behind", "in_training", "is_kept"),
    [
        (True, False, Gain(0.1, 0.0), True),
        (False, False, Gain(0.1, 0.0), False),
        (True, True, Gain(0.1, 0.0), False),
        (True, False, Gain(-0.1, 0.3), False),
        (True, False, Gain(0.1, -0.2), False),  # it pleases the forecast, and loses in the real returns
    ],
)
def test_dqns_last_policy_goes_by_the_training_bars_unless_it_is_behind_in_validation(
    is_final_dqn, is_behind, in_training, is_kept, monkeypatch
):
    trainer = make_trainer(planted_signal(220, 0, seed=1), **WITH_FORECAST)
    monkeypatch.setattr("tradesim_agents.training.paired_test.MIN_BARS_TO_TRUST_FORECAST", 10)
    gains = iter([Gain(-0.05, 0.0, is_behind), in_training])
    monkeypatch.setattr(PairedTest, "gain", lambda *_: next(gains))
    assert trainer.selector.offer(trainer.policy(), 1, is_final_dqn).is_better == is_kept


@pytest.mark.slow
def test_on_few_bars_dqns_last_policy_must_win_in_validation_like_any_other(monkeypatch):
    trainer = make_trainer(planted_signal(220, 0, seed=1), **WITH_FORECAST)
    gains = iter([Gain(-0.05, 0.0), Gain(0.1, 0.0)])
    monkeypatch.setattr(PairedTest, "gain", lambda *_: next(gains))
    assert not trainer.selector.offer(trainer.policy(), 1, is_final_dqn=True).is_better
