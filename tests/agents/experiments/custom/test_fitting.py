"""`walk_forward` and `sweep` from Python, with the user's own models."""

import traceback

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from lightgbm import LGBMRegressor
from sklearn.linear_model import LogisticRegression, Ridge

import tradesim
import tradesim_agents
from tests.support import commands
from tests.support.bars import several
from tests.support.experiments import run_jobs_in_process
from tradesim import InputError, Notice
from tradesim.evaluation.compare_runs import compare
from tradesim.market.synthetic import planted_signal, relative_signal

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS, NOISE = planted_signal(8000, 0.15, seed=0), planted_signal(8000, 0, seed=0)
ONE = {"features": ["feature_signal"]}


@pytest.fixture
def here(monkeypatch):
    """Without worker processes."""
    run_jobs_in_process(monkeypatch)


@pytest.fixture
def walk(tmp_path):
    def walk(fit, bars=BARS, out="wf", **settings):
        given = {"folds": 2, "seeds": 1, "fee_bps": 2} | settings
        return tradesim_agents.walk_forward(bars, fit=fit, out=tmp_path / out, **given)

    return walk


def sign(fold):
    return lambda observation: 2 * (observation[0] > 0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Ridge(), LGBMRegressor(n_estimators=30, num_leaves=4, verbose=-1)], ids=type)
def test_a_regressor_finds_a_planted_signal_and_nothing_in_noise(here, walk, model):
    study = walk(model, polars.from_pandas(BARS))
    assert study.verdict == "edge"
    assert study.equity.iloc[-1] / study.equity.iloc[0] - 1 == pytest.approx(study.metrics["total_return"])
    assert list(study.folds["fold"]) == [1, 2]
    assert "buy-and-hold" in study.baselines.index
    assert "What it learned" in study.report.read_text()
    assert walk(model, NOISE, "noise").verdict != "edge"
    assert not hasattr(model, "n_features_in_")


@pytest.mark.slow
def test_a_regressor_is_given_column_names_that_lightgbm_accepts(here, walk):
    model = LGBMRegressor(n_estimators=10, num_leaves=4, verbose=-1)
    bars = BARS[:2000].assign(feature_a=1.0, feature_b=2.0)
    odd = {"feature_signal": "feature_MACD(12,26)", "feature_a": "feature_MACD(12_26)", "feature_b": 'feature_["a": b]'}
    plain = walk(model, bars, "plain")
    assert plain.metrics["trades"]
    assert walk(model, bars.rename(columns=odd)).metrics == plain.metrics


@pytest.mark.slow
def test_a_regressor_finds_a_relative_signal_for_a_portfolio(here, walk):
    study = walk(Ridge(), relative_signal(12, 1500, 0.1, seed=0), portfolio=True, rebalance=3)
    assert study.verdict == "edge"
    assert study.folds["forecast.relative"].all()


@pytest.mark.slow
def test_later_bars_change_no_earlier_decision(here, walk):
    changed = pd.concat([BARS[:7000], BARS[7000:].assign(feature_signal=lambda bars: -9 * bars["feature_signal"])])
    one, other = (
        walk(Ridge(), bars, name).history.set_index("timestamp") for name, bars in (("a", BARS), ("b", changed))
    )
    last = BARS["timestamp"][7000]
    pd.testing.assert_frame_equal(one[:last].drop(columns="reward"), other[:last].drop(columns="reward"))
    assert not one.equals(other)


def test_a_fold_holds_no_test_bar(here, walk):
    folds = []
    study = walk(lambda fold: folds.append(fold) or "momentum", seed=7)
    for fold, about in zip(sorted(folds, key=lambda fold: len(fold.train)), study.summary["folds"], strict=True):
        assert fold.seed == 7
        for part in ("train", "validation"):
            times = getattr(fold, part)["timestamp"]
            assert [time.isoformat() for time in times.iloc[[0, -1]]] == [about[part]["start"], about[part]["end"]]
            simulation = fold.make_vec(2, part).batch.simulation
            assert simulation.panel.times.max() == times.iloc[-1].value
        assert fold._bars["timestamp"].max() < pd.Timestamp(about["test"]["start"])


@pytest.mark.slow
@pytest.mark.parametrize("portfolio", [False, True])
def test_the_joined_folds_equal_one_backtest_of_the_same_rule(here, walk, portfolio):
    bars, settings = (relative_signal(4, 900, 0.1, 0), {"portfolio": True, "rebalance": 7}) if portfolio else (BARS, {})
    rule = (lambda seen: np.sign(seen[:, 0]) / 4) if portfolio else sign(None)
    study = walk(lambda fold: rule, bars, folds=3, **ONE, **settings)
    expected = tradesim.backtest(bars, rule, start=study.summary["start"], fee_bps=2, **ONE, **settings)
    np.testing.assert_allclose(study.equity, expected.equity, rtol=1e-12)


@pytest.mark.slow
def test_a_torch_module_and_a_run_are_policies(here, walk, tmp_path):
    module = torch.nn.Linear(4, 3, bias=False)
    module.weight.data = torch.tensor([[-1.0, 0, 0, 0], [0, 0, 0, 0], [1, 0, 0, 0]])
    assert walk(lambda fold: module, **ONE).metrics == walk(sign, out="rule", **ONE).metrics

    def trained(fold):
        return tradesim_agents.train(fold.train, algo="forecast", out=tmp_path / f"run-{len(fold.train)}")

    assert walk(trained, out="runs").verdict == "edge"


@pytest.mark.slow
def test_a_policy_that_was_given_the_future_is_no_edge(here, walk):
    peeking = BARS.assign(oracle=np.sign(BARS["close"].diff().shift(-1)).fillna(0))
    assert walk(lambda fold: "column:oracle", peeking).summary["artefacts"][0]["kind"] == "look-ahead"


class Standardising(Ridge):
    def predict(self, inputs):
        return super().predict(inputs - inputs.mean())


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (Ridge, r"an instance, such as Ridge\(\)"),
        (LogisticRegression(), "not a classifier"),
        ("model.py:fit", "from Python"),
        (lambda fold: None, "fit returned None"),
        (lambda fold: np.ones(8000), "fit returned a ndarray"),
        (lambda fold: Ridge(), "Give it unfitted"),
        (lambda fold: fold.make_vec(2, "test"), "no 'test'"),
        (lambda fold: fold.make(window=3), "Give window to walk_forward"),
        (Standardising(), "could look ahead"),
    ],
)
def test_what_cannot_be_judged_is_refused(here, walk, fit, message):
    with pytest.raises(InputError, match=message):
        walk(fit)


@pytest.mark.slow
def test_an_error_comes_back_with_its_traceback_and_mended_code_keeps_the_finished_folds(walk, tmp_path):
    def fit(fold):
        return sign(fold) if len(fold.train) < 4000 else {}["no such key"]

    with pytest.raises(KeyError, match="no such key") as raised:
        walk(fit, workers=1, **ONE)
    assert '{}["no such key"]' in "".join(traceback.format_exception(raised.value))
    (kept,) = (tmp_path / "wf" / "policies").iterdir()
    written = kept.stat().st_mtime_ns
    with pytest.raises(InputError, match="Code is never stored"):
        tradesim_agents.walk_forward(BARS, out=tmp_path / "wf", resume=True)
    with pytest.raises(InputError, match="only what your own model decided"):
        tradesim.backtest(BARS, kept)

    def fit(fold):
        return sign(fold)

    with pytest.raises(InputError, match="fit has changed"):
        walk(fit, **ONE)
    with pytest.warns(Notice, match="fit was changed"):
        assert walk(fit, workers=1, resume=True, **ONE).verdict == "edge"
    assert kept.stat().st_mtime_ns == written
    assert tradesim_agents.walk_forward(BARS, out=tmp_path / "wf", resume=True).verdict == "edge"


@pytest.mark.slow
def test_a_sweep_searches_a_models_own_parameters(here, tmp_path):
    def rule(fold):
        return lambda observation: 2 * (fold.params["side"] * observation[0] > 0)

    study = tradesim_agents.sweep(BARS, fit=rule, search={"fit.side": [-1, 1]}, trials=2, out=tmp_path / "a", **ONE)
    assert study.summary["best"]["values"] == {"fit.side": 1}
    assert list(study.trials.sort_values("fit.side")["return_bps"] > 0) == [False, True]
    with pytest.raises(InputError, match=r"fit\.alfa, and Ridge has no such"):
        tradesim_agents.sweep(BARS, fit=Ridge(), search={"fit": {"alfa": [1, 2]}}, trials=2, out=tmp_path / "b")


@pytest.mark.slow
def test_compare_gives_an_interval_for_each_difference_on_the_common_bars(here, walk, tmp_path):
    good, twin, held = (
        str(walk(fit, out=name, **ONE).path) for name, fit in (("a", sign), ("b", sign), ("c", lambda _: "flat"))
    )
    run = tradesim_agents.train(BARS, algo="forecast", out=tmp_path / "run", fee_bps=3)
    with pytest.warns(Notice, match="differ in fee_bps"):
        result = compare([good, twin, held, str(run.path)], None, {})
    assert (result["start"], result["bars"]) == (run.metrics["start"], run.metrics["bars"])
    assert result["runs"][str(run.path)]["sharpe"] == pytest.approx(run.metrics["sharpe"], rel=1e-3)
    same, better = result["differences"][:2]
    assert same["sharpe_interval"] == same["return_bps_interval"] == [0, 0]
    assert 0 < better["return_bps_interval"][0] < better["return_bps"] < better["return_bps_interval"][1]
    assert "a − c" in commands.tradesim("compare", "a", "c", cwd=tmp_path).stdout

    with pytest.raises(InputError, match="have seen bars up to"):
        compare([str(run.path), str(run.path / "policy.safetensors")], BARS, {"start": "2000-02-01"})
    again = compare([str(run.path), str(run.path / "policy.safetensors")], BARS, {"fee_bps": 0})
    assert pd.Timestamp(again["start"]) == pd.Timestamp(run.summary["splits"]["validation"]["end"]) + pd.Timedelta("1h")


def recalling(fold):
    """An honest rule: do what would have paid the last time that the second feature had this value."""
    paid, last = {}, [None]

    def decide(observation):
        paid[last[0]], last[0] = observation[0], observation[1]
        return 1 + int(np.sign(paid.get(observation[1], 0)))

    return decide


@pytest.mark.slow
def test_a_policy_with_a_memory_does_not_learn_one_symbols_future_from_another(here, walk):
    bars = several(**dict.fromkeys("ABC", planted_signal(1500, 0, seed=0).drop(columns="symbol")))
    given = {"features": ["return_1", "feature_signal"], "vouch": ["targets", "bounce"]}
    assert walk(recalling, bars, **given).metrics["trades"] == 0
    assessment = tradesim.backtest(bars, recalling(None), **given).assessment
    assert (assessment["verdict"], assessment["artefacts"][0]["name"]) == ("inconclusive", "memory")
