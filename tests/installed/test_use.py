"""The package as a user meets it: in scripts, a notebook and an editor. `oldest.sh` runs these on the wheel."""

import inspect
import os
import runpy
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from packaging.requirements import Requirement
from packaging.version import Version

import tradesim
import tradesim_agents
from tradesim.evaluation import load_policy

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
EXAMPLES = Path(__file__).parents[2] / "examples"
CELLS = [
    "import polars, tradesim, tradesim_agents\n"
    "from tradesim.market.synthetic import planted_signal\n"
    "bars = polars.from_pandas(planted_signal(4000, 0.3, seed=0))",
    "tradesim.backtest(bars, 'momentum')",
    "tradesim_agents.train(bars, steps=20_000, out='run')",
    "def fit(fold):\n"
    "    assert len(fold.train) < len(bars) / 2\n"
    "    return lambda observation: 2 * (observation[0] > 0)\n"
    "given = dict(folds=1, seeds=1, features=['feature_signal'])\n"
    "tradesim_agents.walk_forward(bars, fit=fit, out='study', **given)",
]


def run_example(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def test_the_examples_feature_and_reward_reach_their_runs(tmp_path, monkeypatch):
    assert "feature_stretch" in load_policy(run_example("own_features", tmp_path, monkeypatch)["run"]).layout.names
    assert load_policy(run_example("own_reward", tmp_path, monkeypatch)["run"]).settings.reward_fn.name == "careful"


def test_the_examples_models_find_the_planted_signal(tmp_path, monkeypatch, capsys):
    run_example("own_model", tmp_path, monkeypatch)
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["ridge", "edge"], ["ppo", "edge"]]


def test_the_examples_portfolio_holds_two_symbols(tmp_path, monkeypatch):
    weights = run_example("portfolio", tmp_path, monkeypatch)["result"].weights
    assert set((weights > 0).sum(axis=1)) == {0, 2}


def test_a_notebook_shows_results_and_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    book, shown = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)]), []

    class Watched(NotebookClient):
        def process_message(self, message, cell, index):
            shown.append((index, message["content"].get("data", {}).get("text/html", "")))
            return super().process_message(message, cell, index)

    Watched(book, timeout=600).execute(cwd=str(tmp_path))
    backtest, run, study = (cell.outputs[-1]["data"]["text/html"] for cell in book.cells[1:])
    assert all("<svg" in page and "Sharpe" in page and "<script" not in page for page in (backtest, run, study))
    assert "Edge: it made money" in study
    assert {index for index, page in shown if "<progress" in page} == {2, 3}


@pytest.mark.parametrize("name", ["load_bars", "backtest", "train", "walk_forward", "sweep"])
def test_a_function_lists_its_settings(name):
    parameters = inspect.signature(getattr(tradesim, name, None) or getattr(tradesim_agents, name)).parameters
    assert parameters["timezone"].default is None
    assert name == "load_bars" or parameters["fee_bps"].default == 5


@pytest.mark.skipif("TRADESIM_OLDEST" not in os.environ, reason="is for oldest.sh")
def test_it_is_the_wheel_with_the_oldest_versions():
    for package in (tradesim, tradesim_agents):
        assert Path(package.__file__).is_relative_to(sys.prefix)
        assert (Path(package.__file__).parent / "py.typed").exists()
    for needed in map(Requirement, metadata.requires("tradesim-rl")):
        if needed.marker is None and needed.specifier:
            (floor,) = (bound for bound in needed.specifier if bound.operator != "<")
            assert Version(metadata.version(needed.name)) == Version(floor.version), needed
