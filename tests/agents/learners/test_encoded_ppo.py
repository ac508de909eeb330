"""PPO with a GRU, and with a custom network."""

import numpy as np
import onnxruntime
import pytest
import torch

import tradesim
from tests.support.resuming import QUICK, Crash, assert_same_run, crash_at
from tradesim import InputError
from tradesim.evaluation import load_policy
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents import train
from tradesim_agents.learners.encoders import ModuleEncoder

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(6000, 0.4, seed=3)
PLAIN = QUICK | {"forecast": {"mode": "off"}, "validations": 3}


def module():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.LazyLinear(8), torch.nn.Tanh())


@pytest.mark.slow
def test_a_gru_trades_on_a_signal_that_only_an_average_shows(tmp_path):
    def blurred(count, seed):
        bars = planted_signal(count, 0.3, seed, phi=0.98)
        return bars.assign(feature_signal=bars["feature_signal"] + np.random.default_rng(9).normal(0, 4, count))

    given = PLAIN | {"features": ["feature_signal"], "steps": 150_000, "fee_bps": 3, "checkpoint_seconds": 60}
    runs = (train(blurred(50_000, 0), network=kind, out=tmp_path / kind, **given) for kind in ("gru", "mlp"))
    gru, plain = (np.log1p(tradesim.backtest(blurred(20_000, 1), run).metrics["total_return"]) for run in runs)
    assert gru > 1.5 * max(plain, 1)


@pytest.mark.slow
def test_the_users_module_learns_and_is_stored_as_onnx(tmp_path):
    mine = module()
    run = train(BARS, network=mine, out=tmp_path / "whole", **PLAIN)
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


@pytest.mark.slow
def test_it_serves_a_portfolio_too(tmp_path):
    bars = relative_signal(4, 600, 0.3, seed=0)
    run = train(bars, portfolio=True, network=module(), out=tmp_path, **PLAIN | {"steps": 8000})
    exported = tradesim.backtest(bars, run.path / "policy.onnx", start=run.metrics["start"])
    assert exported.metrics["total_return"] == pytest.approx(run.metrics["total_return"], abs=1e-4)


class Recurrent(torch.nn.Module):
    """Reads a row as a sequence of five pieces."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 6, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(len(x), 5, -1))[0][:, -1]


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula = formula

    def forward(self, x):
        return self.formula(x)


@pytest.mark.slow
def test_a_network_with_an_lstm_and_len_trains_and_its_export_takes_any_number_of_rows(tmp_path):
    run = train(BARS, network=Recurrent(), out=tmp_path, **PLAIN | {"steps": 2000, "action_type": "continuous"})
    session = onnxruntime.InferenceSession(run.path / "policy.onnx")
    policy = load_policy(run)
    for count in (1, 2, 7):
        rows = np.float32(np.random.default_rng(count).normal(size=(count, 20)))
        np.testing.assert_allclose(session.run(None, {"observation": rows})[0], policy(rows), atol=1e-5)


def test_an_lstm_is_in_the_mode_that_cudnn_trains_in_and_drops_nothing():
    encoder = ModuleEncoder(20, Recurrent())
    rows = torch.randn(3, 20)
    encoder.export()
    assert encoder.module.lstm.training
    assert torch.equal(encoder.module(rows), encoder.module(rows))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x.reshape(len(x), -1, 2).sum(2),
        lambda x: x + torch.ones(len(x), 1),
        lambda x: torch.stack([row[:3] * row[3] for row in x]),
        lambda x: x[:, None].squeeze(),
    ],
    ids=["reshape", "ones", "loop", "squeeze"],
)
def test_the_stored_graph_gives_what_the_network_does(formula):
    row = torch.linspace(-1, 1, 20)[None]
    stored = ModuleEncoder(20, Formula(formula)).export().graph(row.numpy())[0]
    np.testing.assert_allclose(stored, formula(row.repeat(3, 1))[:1], atol=1e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"network": torch.nn.Linear(3, 3)}, "must take rows of 20 values.*LazyLinear"),
        ({"network": torch.nn.GRU(20, 3)}, "must return one tensor"),
        ({"network": torch.nn.Softmax(0)}, "each row alone"),
        ({"network": Formula(lambda x: x / len(x))}, "other values once it is stored"),
        ({"network": Formula(lambda x: torch.stack([r if r[0] > 0 else -r for r in x]))}, "torch.where"),
        ({"network": "gru", "algo": "dqn"}, "ppo"),
        ({"network": "gru", "portfolio": True}, "portfolio"),
        ({"network": "lstm"}, "gru"),
    ],
    ids=["size", "pair", "mixing", "counting", "branching", "dqn", "portfolio", "name"],
)
def test_a_network_that_does_not_fit_is_refused(given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(BARS, out=tmp_path, **PLAIN, **given)
