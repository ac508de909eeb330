"""Each kind of policy as ONNX, and ONNX as a policy."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose

import tradesim
from tests.support import commands
from tests.support.bars import random_bars, several
from tests.support.panels import WITH_RISK, ragged, random_network
from tests.support.paper import online
from tradesim import InputError, Notice
from tradesim.engine.settings import MarketSettings
from tradesim.evaluation import load_policy
from tradesim.evaluation.signal import signal
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.forecast import Forecast, ForecastRule, Terms
from tradesim.market.periods import Period
from tradesim.policies.encoders import Gru
from tradesim.policies.export import to_onnx
from tradesim.policies.graph import Graph
from tradesim.policies.imported import OnnxModel
from tradesim.policies.models import BandedPerceptron, Perceptron, QPerceptron, band_rule
from tradesim.policies.policy import Policy
from tradesim_agents.learners.encoders import ModuleEncoder

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = several(A=random_bars(400), B=random_bars(300, 1))
NAMES = ("return_1", "gap", "trend")
BOX = {"action_type": "continuous", "positions": (-0.7, 1.5)}
KINDS = {
    "mlp": {},
    "mlp, continuous": BOX,
    "on a forecast": {"rule_weight": 0.5, "positions": (-1, 0, 0.5, 1)},
    "on a forecast, continuous": BOX | {"rule_weight": 1.0},
    "q": {"model": QPerceptron, "rule_weight": 0.5, "positions": (-1, 0, 0.5, 1)},
    "banded": BOX | {"signal_gain": 0.4},
    "gradual": {"rule_weight": 2.0, "rate": 0.4, "positions": (-1, -0.5, 0, 0.5, 1)},
    "gradual, continuous": BOX | {"rule_weight": 1.0, "rate": 0.4},
    "gradual, banded": BOX | {"signal_gain": 0.4, "rate": 0.4},
    "gru": {"encoder": "gru", "rule_weight": 0.1},
    "gru, continuous": BOX | {"encoder": "gru"},
    "own network": {"encoder": "own"},
}


def made(rule_weight=0.0, signal_gain=None, encoder=None, model=Perceptron, rate=1.0, **market):
    random = np.random.default_rng(0)
    settings = MarketSettings.parse(market, {"window": 2, "features": NAMES})

    def normal(*shape):
        return np.float32(random.normal(0, 0.4, shape))

    terms = Terms(random.integers(6, size=(4, 3)), normal(4, 3) - 1, normal(4, 3) + 1)
    forecast = Forecast(terms, 3 * normal(4), ForecastRule(0.3, 0.4, rate)) if rule_weight or signal_gain else None
    layout = Layout(NAMES, 2, None, 3600 * 10**9, Scaling(normal(3), 1 + normal(3) ** 2), forecast=forecast)
    size = len(layout.observed)
    outputs = 1 if market.get("action_type") else len(settings.positions)
    if model is QPerceptron:
        outputs = 2 * outputs - 1
    if encoder == "own":
        torch.manual_seed(0)
        encoder = ModuleEncoder(size, torch.nn.Sequential(torch.nn.LazyLinear(5), torch.nn.GELU())).export()
    elif encoder:
        encoder = Gru(normal(15, size), normal(15), normal(15, 5), normal(15))
    layers = [(normal(8, size + 5 * bool(encoder)), normal(8)), (normal(outputs, 8), normal(outputs) / 9)]
    model = (
        BandedPerceptron(layers, signal_gain, 0.2, rate)
        if signal_gain
        else model(layers, 0.1, rule_weight, encoder=encoder)
    )
    return Policy(model, layout, settings, "ppo")


def policies():
    nothing = made(rule_weight=1.0)
    layout = replace(nothing.layout, forecast=Forecast.nothing())
    yield from ((name, made(**given), BARS) for name, given in KINDS.items())
    yield "no forecast found", replace(nothing, layout=layout, model=band_rule(layout, nothing.settings)), BARS
    yield "portfolio", random_network(ragged(), max_weight=0.4), ragged()
    yield "portfolio, gradual", random_network(ragged(), rate=0.4), ragged()
    yield "portfolio by risk", random_network(ragged(), vol_target=0.2, rebalance=2), ragged()
    yield "portfolio with a risk model", random_network(ragged(), rate=0.4, window=2, **WITH_RISK), ragged()


@pytest.fixture(scope="module", params=list(policies()), ids=lambda case: case[0])
def case(request, tmp_path_factory):
    _, policy, bars = request.param
    (path := tmp_path_factory.mktemp("onnx") / "policy.onnx").write_bytes(to_onnx(policy))
    policy.save(path.with_suffix(".safetensors"))
    return load_policy(path.with_suffix(".safetensors")), path, bars


def test_onnxruntime_decides_as_the_policy_does(case):
    policy, path, bars = case
    kind = "Portfolio" if policy.layout.portfolio else "Trading"
    session = onnxruntime.InferenceSession(path)
    envs = gymnasium.make_vec(f"tradesim/{kind}-v0", 50, bars=bars, device="cpu", **policy.env_settings)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["inputs"])) == envs.observation_names
    observations, _ = envs.reset(seed=0)
    ours, theirs = [], []
    memory = policy.blank_memory(50)
    carried = [policy.blank_memory(50)] * policy.model.remembers
    for _ in range(60):
        action, *carried = session.run(
            None, dict(zip(("observation", "memory"), (observations, *carried), strict=False))
        )
        ours.append(policy(observations, memory))
        theirs.append(action)
        observations = envs.step(ours[-1])[0]
    assert np.shape(ours) == np.shape(theirs)
    if policy.settings.action_type == "discrete":
        assert np.equal(ours, theirs).mean() >= 0.999
    else:
        assert_allclose(theirs, ours, atol=1e-4, rtol=0)
    assert len(np.unique(ours)) > 1 or policy.layout.forecast.is_nothing


def test_a_neutral_portfolio_of_many_symbols_is_exported_whole():
    policy = random_network(ragged(), max_net=0, max_beta=0, **WITH_RISK)
    random = np.random.default_rng(0)
    names = policy.input_names
    observations = np.float32(random.normal(0, 0.12, (2, 2000, len(names))))
    observations[..., names.index("listed")] = random.random((2, 2000)) < 0.9
    observations[..., names.index("risk_volatility")] = random.uniform(0.1, 0.5, (2, 2000))
    observations[..., names.index("risk_loading_1")] = 0.5
    [exported] = onnxruntime.InferenceSession(to_onnx(policy)).run(None, {"observation": observations})
    assert exported.any()
    assert_allclose(exported, policy(observations), atol=1e-8, rtol=1e-4)


@pytest.mark.slow
def test_the_file_backtests_and_paper_trades_as_the_policy_does(case, tmp_path):
    policy, path, bars = case
    expected = tradesim.backtest(bars, policy)
    assert_allclose(tradesim.backtest(bars, path).equity, expected.equity, rtol=1e-5)
    assert online(bars, path, None, frozen=True)["final_equity"] == pytest.approx(expected.equity.iloc[-1], rel=1e-5)


def test_a_signal_is_the_backtests_decision_at_that_bar(case):
    policy, _, bars = case
    bars = bars[bars["symbol"].isin(["A", "B", "D"])]
    fills = tradesim.backtest(bars, policy).fills
    assert len(fills) or policy.layout.forecast.is_nothing
    for fill in fills[:: 1 + len(fills) // 3].itertuples():
        assert signal(bars[bars["timestamp"] < fill.timestamp], policy, {})["targets"][fill.symbol] == pytest.approx(
            fill.target
        )


@pytest.mark.slow
def test_a_memory_outlasts_a_restart_of_paper_trading(tmp_path):
    (policy := made(encoder="gru")).save(path := tmp_path / "policy.safetensors")
    online(BARS[BARS["timestamp"] < "2020-01-08"], path, tmp_path / "registry", frozen=True)
    summary = online(BARS, None, tmp_path / "registry", frozen=True)
    assert summary["final_equity"] == pytest.approx(tradesim.backtest(BARS, policy).equity.iloc[-1], rel=1e-12)
    with pytest.raises(InputError, match="This policy remembers"):
        policy(np.zeros(9))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_from_elsewhere_takes_the_envs_observation(tmp_path):
    torch.manual_seed(0)
    module, path = torch.nn.Linear(19, 3), tmp_path / "theirs.onnx"
    torch.onnx.export(module, (torch.zeros(1, 19),), path, dynamo=False)
    with pytest.warns(Notice, match="does not say which dates"):
        equity = tradesim.backtest(BARS, path).equity
    assert_allclose(equity, tradesim.backtest(BARS, module).equity)
    assert online(BARS, path, None, frozen=True)["final_equity"] == pytest.approx(equity.iloc[-1])
    with pytest.raises(InputError, match="Give --frozen"):
        online(BARS, path, None)
    with pytest.raises(InputError, match="takes 19 values, and an observation has 4"):
        tradesim.backtest(BARS, path, features="gap")
    with pytest.raises(InputError, match="ONNX policy gave the bad action"):
        tradesim.backtest(BARS, path, positions=(0, 1))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match=r"Cannot read .* as ONNX"):
        tradesim.backtest(BARS, path)


@pytest.mark.parametrize("where", ["initializer", "attribute", "subgraph"])
def test_a_policy_reads_no_other_file(where, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where onnxruntime looks, for a graph that it is given as bytes
    model = onnx.load_from_string(to_onnx(policy := made(encoder="own")))
    if where == "initializer":
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(1, np.float32), "extra"))
    scan = next(node for node in model.graph.node if node.op_type == "Scan")
    tensors = {
        "initializer": model.graph.initializer,
        "attribute": [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"],
        "subgraph": scan.attribute[0].g.initializer,
    }
    (tmp_path / "weights.bin").write_bytes((tensor := tensors[where][0]).raw_data)
    onnx.external_data_helper.set_external_data(tensor, "weights.bin")
    tensor.ClearField("raw_data")

    (tmp_path / "p.onnx").write_bytes(content := model.SerializeToString())
    replace(policy, model=OnnxModel(Graph(content))).save(tmp_path / "p.safetensors")
    for name in ("p.onnx", "p.safetensors"):
        with pytest.raises(InputError, match=rf"{name} .*external data.*reads no other file"):
            tradesim.backtest(BARS, name)


def test_an_export_of_an_export_keeps_the_dates_seen_in_between(tmp_path):
    first, second = Period(0, 10**9), Period(2 * 10**9, 3 * 10**9)
    (path := tmp_path / "p.onnx").write_bytes(to_onnx(made().having_seen([first])))
    path.write_bytes(to_onnx(load_policy(path).having_seen([second])))
    assert load_policy(path).seen == (first, second)


@pytest.mark.slow
def test_the_commands_export_a_policy_and_give_its_signal(tmp_path):
    made().save(tmp_path / "policy.safetensors")
    BARS.to_parquet(tmp_path / "bars.parquet")
    assert "return_1[-1], gap[-1]" in commands.tradesim("export", "policy.safetensors", "p.onnx", cwd=tmp_path).stdout
    told = json.loads(commands.tradesim("signal", "bars.parquet", "--policy", "p.onnx", "--json", cwd=tmp_path).stdout)
    assert told["targets"] == signal(BARS, made(), {})["targets"]
    assert (told["times"]["B"], told["stale"]) == ("2020-01-13T11:00:00+00:00", ["A", "B"])
    assert "is stale" in told["notices"][-1]


def test_a_portfolios_signal_keeps_a_symbol_that_lacks_only_the_last_bar():
    bars = several(A=random_bars(100), B=random_bars(99, 1), gone=random_bars(50, 2))
    assert signal(bars, "equal-weight", {"portfolio": True})["targets"] == {"A": 0.5, "B": 0.5, "gone": 0}
