"""DQN where costs vary, the spread that it observes there, and PPO's start from its policy."""

import numpy as np
import pytest
import torch

import tradesim_agents
from tests.support.learners import WITH_FORECAST, make_problem, make_trainer
from tradesim import storage
from tradesim.backtesting.scoring import score_policy
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.synthetic import planted_signal
from tradesim_agents.learners.teacher import teacher_steps
from tradesim_agents.training.forecasting import with_forecast


def varying_spread(bars, seed):
    """Return bars on which only the spread itself shows whether the next one will be wide."""
    frame = planted_signal(bars, 0.15, seed, shape="costs", phi=0.95, volatility=0.003)
    wide = np.repeat(np.random.default_rng(seed).random(bars // 10) < 0.5, 10)
    return frame.assign(spread_bps=60.0 * wide)


def test_the_spread_feature_is_the_bars_own_spread_or_else_the_setting():
    bars = planted_signal(100, 0, seed=1).assign(spread_bps=[4, np.nan] * 50)
    settings = MarketSettings.parse({"features": ["spread"], "spread_bps": 9})
    with_column = Simulation.observed(Panel(bars), settings).market.features
    without = Simulation.observed(Panel(bars.drop(columns="spread_bps")), settings).market.features
    assert with_column[:2, 0] == pytest.approx(np.log([5, 10]))
    assert without[:2, 0] == pytest.approx(np.log([10, 10]))


@pytest.mark.slow
def test_training_observes_a_spread_that_varies_unless_it_resumes_a_run_that_did_not(tmp_path):
    problem, settings = make_problem(varying_spread(1000, seed=1), **WITH_FORECAST)
    assert with_forecast(problem, settings).simulation.layout.columns[-1] == "spread"

    steady = with_forecast(*make_problem(varying_spread(1000, seed=1).assign(spread_bps=2.0), **WITH_FORECAST))
    assert "spread" not in steady.simulation.layout.columns
    steady.fitted.save(path := tmp_path / "forecast.safetensors")
    arrays, description = storage.read(path, 2)
    del description["format_version"]
    storage.write(path, arrays, description, 1)
    assert with_forecast(problem, settings, stored=path).simulation.layout.names == steady.simulation.layout.names


@pytest.mark.slow
def test_dqn_is_tried_first_only_where_costs_are_uneven_and_the_budget_allows():
    def steps(**given):
        trainer = make_trainer(planted_signal(1000, 0.3, seed=1), **WITH_FORECAST | {"fee_fixed": 1} | given)
        return teacher_steps(trainer.problem, trainer.settings)

    assert steps() == 500_000
    assert steps(steps=400_000) == 100_000
    assert steps(steps=100_000) == 0
    assert steps(fee_fixed=0) == 0
    assert steps(**{"forecast.mode": "off"}) == 0


@pytest.mark.slow
def test_ppo_starts_from_a_dqn_that_waits_out_a_wide_spread():
    trainer = make_trainer(varying_spread(20_000, seed=1), fee_bps=3, steps=600_000, **WITH_FORECAST)
    line = trainer.advance()
    assert line["step"] > trainer.best.step >= 150_000
    assert trainer.best.validation["from_dqn"]
    assert line["kl"] < 0.01  # from the imitated policy, and not from the rule

    best = trainer.best.policy
    fresh = Simulation.build(Panel(varying_spread(100_000, seed=99)), best.settings, best.layout)
    rule, dqn, ppo = (
        score_policy(policy, fresh, Period())["return_bps"] for policy in (best.forecast_rule, best, trainer.policy())
    )
    assert min(dqn, ppo) > 1.04 * rule > 0
    assert torch.equal(torch.tensor(best.learner_state["weights"][:10]), trainer.learner.checkpointed["reference"][:10])


@pytest.mark.slow
def test_a_run_shows_progress_while_dqn_trains(tmp_path, monkeypatch, capsys):
    def stop(update):
        raise StopIteration

    monkeypatch.setattr("tradesim_agents.training.run.QUIET_FIT_SECONDS", -1)
    monkeypatch.setattr("tradesim_agents.learners.teacher.MIN_STEPS", 1)
    given = {"fee_fixed": 1, "fee_bps": 0, "steps": 80_000, "device": "cpu", "progress": True, "on_update": stop}
    with pytest.raises(StopIteration):
        tradesim_agents.train(planted_signal(1000, 0.3, seed=1), out=tmp_path, **given)
    lines = capsys.readouterr().err.splitlines()
    shares = [int(line.split("%")[0]) for line in lines if line.endswith("training DQN for PPO to start from")]
    assert any(line.endswith("fitting the forecast") for line in lines)
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 100
