"""A study never resumes with a `fit` that reads other data, and always does with the same."""

import json
import os
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars
import pytest
import torch
from lightgbm import LGBMRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import tradesim_agents
from tests.support.experiments import run_jobs_in_process, stamps
from tradesim import InputError, Notice
from tradesim.errors import suggest
from tradesim.market.synthetic import planted_signal
from tradesim_agents.experiments.custom.fingerprint import fingerprint_fit, fingerprint_network

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS, ROWS = planted_signal(1500, 0.3, seed=0), np.arange(100.0).reshape(50, 2)


def linear(side):
    module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.LazyLinear(2))
    torch.nn.init.constant_(module[0].weight, side)
    return module


class Holder:
    def __init__(self, side):
        self.table = pd.Series([side])

    def __call__(self, fold):
        return self.table

    def fit(self, fold):
        return self.table


DATA = {
    "series": lambda side: pd.Series([1.0] * 500 + [side] + [1.0] * 500),
    "index": lambda side: pd.Series(1, pd.date_range("2020", periods=2, tz="UTC").shift(side)),
    "frame": lambda side: pd.DataFrame({"a": [side], "b": "text"}),
    "columns": lambda side: pd.DataFrame([[1, 2]], columns=["a", "b"][::side]),
    "polars": lambda side: polars.DataFrame({"a": [side]}),
    "shape": lambda side: np.zeros((2, 3)[::side]),
    "objects": lambda side: np.array([side, "a"], object),
    "tensor": lambda side: torch.tensor(side, dtype=torch.bfloat16),
    "module": linear,
    "unfitted": lambda side: Ridge(alpha=2 + side),
    "forest": lambda side: RandomForestRegressor(2, random_state=0).fit(ROWS, side * ROWS[:, 0]),
    "lightgbm": lambda side: LGBMRegressor(n_estimators=2, verbose=-1).fit(ROWS, side * ROWS[:, 0]),
    "set": lambda side: {"AAPL", "IBM", "MSFT", side},
    "nested": lambda side: {"a": [SimpleNamespace(b=pd.Series([side]))]},
    "generator": lambda side: np.random.default_rng(1 + side),
}


def reading(data):
    return lambda fold: data


def in_globals(data):
    exec("def helper(): return data\ndef fit(fold): return helper()", scope := {"data": data})
    return scope["fit"]


ROUTES = {
    "global": lambda side: in_globals(pd.Series([side])),
    "default": lambda side: lambda fold, data=pd.Series([side]): data,  # noqa: B008
    "partial": lambda side: partial(lambda fold, data: data, data=pd.Series([side])),
    "callable": Holder,
    "method": lambda side: Holder(side).fit,
    "decorated": lambda side: torch.no_grad()(reading(pd.Series([side]))),
    "regressor": lambda side: make_pipeline(FunctionTransformer(reading(pd.Series([side]))), Ridge()),
}
FITS = ROUTES | {name: lambda side, make=make: reading(make(side)) for name, make in DATA.items()}


@pytest.mark.parametrize("name", FITS)
def test_other_data_gives_another_fingerprint(name):
    first, again, other = (fingerprint_fit(FITS[name](side)) for side in (1, 1, -1))
    assert first == again
    assert other.changed_since(first)


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprints():
    script = f"from {__name__} import *; print(json.dumps([fingerprint_fit(make(1)) for make in FITS.values()]))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, env=environment).stdout
    assert json.loads(printed) == [list(fingerprint_fit(make(1))) for make in FITS.values()]


def test_a_network_is_known_by_all_but_the_weights_that_it_trains():
    def network(frozen):
        recurrent = torch.nn.LSTM(2, 2)
        return torch.nn.Sequential(linear(frozen)[0].requires_grad_(False), torch.nn.LazyLinear(2), recurrent)

    assert fingerprint_network(network(1)) == fingerprint_network(network(1)) != fingerprint_network(network(2))


def following(side):
    sides = pd.Series([side])

    def fit(fold):
        return lambda observation: 2 * (sides[0] * observation[0] > 0)

    return fit


@pytest.fixture
def walk(tmp_path, monkeypatch):
    run_jobs_in_process(monkeypatch)
    return partial(tradesim_agents.walk_forward, BARS, out=tmp_path, folds=2, seeds=1, features=["feature_signal"])


def edit_stored_study(folder, finished, has_fingerprint):
    manifest = json.loads((folder / "manifest.json").read_text())
    if not has_fingerprint:
        del manifest["captured"]
    if not finished:
        del manifest["result"]
        manifest["status"] = "running"
        (folder / "policies" / "fold-2-seed-0.safetensors").unlink()
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize("finished", [True, False])
def test_a_study_resumes_only_with_the_data_that_it_began_with(walk, tmp_path, finished):
    expected = walk(fit=following(1)).metrics
    edit_stored_study(tmp_path, finished, has_fingerprint=True)
    before = stamps(tmp_path)

    with pytest.raises(InputError, match="other data in sides"):
        walk(fit=following(-1), resume=True)
    assert stamps(tmp_path) == before
    assert walk(fit=following(1), resume=True).metrics == expected
    assert stamps(tmp_path).items() >= before.items()
    with pytest.raises(InputError, match="other data in sides"):
        walk(fit=following(-1), resume=True)
    assert walk(fit=following(-1), overwrite=True).metrics["total_return"] < 0 < expected["total_return"]


@pytest.mark.slow
@pytest.mark.parametrize("finished", [True, False])
def test_a_study_without_a_fingerprint_resumes_and_says_that_its_data_is_unchecked(walk, tmp_path, finished):
    expected = walk(fit=following(1)).metrics
    edit_stored_study(tmp_path, finished, has_fingerprint=False)
    before = stamps(tmp_path)
    with pytest.warns(Notice, match="no fingerprint .* cannot be detected"):
        assert walk(fit=following(1), resume=True).metrics == expected
    assert stamps(tmp_path).items() >= before.items()


@pytest.mark.slow
@pytest.mark.parametrize("has_fingerprint", [True, False], ids=["today", "0.2.0"])
def test_an_upgrade_of_tradesim_does_not_change_a_function_that_calls_it(walk, tmp_path, monkeypatch, has_fingerprint):
    def fit(fold):
        return "momentum" if suggest("", []) == "" else "flat"

    expected = walk(fit=fit).metrics
    edit_stored_study(tmp_path, finished=True, has_fingerprint=has_fingerprint)
    monkeypatch.setattr(suggest, "__code__", (lambda name, known: "").__code__)
    assert walk(fit=fit, resume=True).metrics == expected


def test_a_finished_study_is_refused_to_an_object_whose_code_has_changed(walk):
    def model(answer):
        exec(f"class Model:\n def __call__(self, fold): return {answer!r}", scope := {"__name__": __name__})
        return scope["Model"]()

    walk(fit=model("momentum"))
    with pytest.raises(InputError, match="its code has changed"):
        walk(fit=model("flat"), resume=True)
