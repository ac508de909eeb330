"""PPO with a GRU, and with the user's own network."""

import numpy as np
import pytest
import torch

import tradesim
from tests.agents.training.test_resume import QUICK, Crash, assert_same_run, crash_at
from tradesim import InputError
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents import train

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS, PLAIN = planted_signal(6000, 0.4, seed=3), QUICK | {"forecast": {"mode": "off"}, "validations": 3}


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.LazyLinear(8), torch.nn.Tanh())


def test_a_gru_trades_on_a_signal_that_only_an_average_shows(tmp_path):
    def blurred(count, seed):
        bars = planted_signal(count, 0.3, seed, phi=0.98)
        return bars.assign(feature_signal=bars["feature_signal"] + np.random.default_rng(9).normal(0, 4, count))

    given = PLAIN | {"features": ["feature_signal"], "steps": 150_000, "fee_bps": 3, "checkpoint_seconds": 60}
    runs = (train(blurred(50_000, 0), network=kind, out=tmp_path / kind, **given) for kind in ("gru", "mlp"))
    gru, plain = (np.log1p(tradesim.backtest(blurred(20_000, 1), run).metrics["total_return"]) for run in runs)
    assert gru > 1.5 * max(plain, 1)


def test_the_users_module_learns_and_is_stored_as_onnx(tmp_path):
    run = train(BARS, network=(mine := module()), out=tmp_path / "whole", **PLAIN)
    assert run.verdict == "edge"
    assert mine[0].has_uninitialized_params()
    exported = tradesim.backtest(BARS, run.path / "policy.onnx", start=run.metrics["start"])
    assert exported.metrics["total_return"] == pytest.approx(run.metrics["total_return"])

    with pytest.raises(Crash):
        train(BARS, network=module(), out=tmp_path / "broken", on_update=crash_at(3), **PLAIN)
    with pytest.raises(InputError, match="network"):
        train(BARS, out=tmp_path / "broken", resume=True)
    train(BARS, network=module(), out=tmp_path / "broken", resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_it_serves_a_portfolio_too(tmp_path):
    bars = relative_signal(4, 600, 0.3, seed=0)
    run = train(bars, portfolio=True, network=module(), out=tmp_path, **PLAIN | {"steps": 8000})
    exported = tradesim.backtest(bars, run.path / "policy.onnx", start=run.metrics["start"])
    assert exported.metrics["total_return"] == pytest.approx(run.metrics["total_return"], abs=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"network": torch.nn.Linear(3, 3)}, "must take rows of 20 values.*LazyLinear"),
        ({"network": torch.nn.GRU(20, 3)}, "must return one tensor"),
        ({"network": torch.nn.Softmax(0)}, "each row alone"),
        ({"network": "gru", "algo": "dqn"}, "ppo"),
        ({"network": "gru", "portfolio": True}, "portfolio"),
        ({"network": "lstm"}, "gru"),
    ],
    ids=["size", "pair", "mixing", "dqn", "portfolio", "name"],
)
def test_a_network_that_does_not_fit_is_refused(given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(BARS, out=tmp_path, **PLAIN, **given)
