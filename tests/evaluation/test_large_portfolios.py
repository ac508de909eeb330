"""A large portfolio is backtested in blocks, in parts and on threads. None of that may change a result."""

import json
import threading
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.panels import ragged
from tradesim.backtesting import blocks, episode, episode_kinds, run
from tradesim.compiler import threads
from tradesim.evaluation import result as results

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")


def treat_as_large(monkeypatch):
    monkeypatch.setattr(threads, "_thread_count", lambda: 2)
    monkeypatch.setattr(episode, "MAX_PORTFOLIO_FILLS", 10)
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 50)
    monkeypatch.setattr(blocks, "BLOCK_COLUMNS", 2)
    monkeypatch.setattr(results, "ROWS_PER_PART", 1)
    monkeypatch.setattr(run, "MIN_THREADED_DECISIONS", 0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"risk_free": 0.03, "borrow_bps_per_day": 1, "stop_loss": 0.02}])
def test_a_portfolio_that_is_treated_as_large_saves_the_same_files(settings, tmp_path, monkeypatch):
    usual = tradesim.backtest(ragged(), "random", portfolio=True, **settings)
    usual.save(tmp_path / "usual")
    treat_as_large(monkeypatch)
    tradesim.backtest(ragged(), "random", portfolio=True, **settings).save(tmp_path / "large")

    for name, table in {"equity": usual.history, "trades": usual.trades, "fills": usual.fills}.items():
        saved = pd.read_parquet(tmp_path / "large" / f"{name}.parquet")
        pd.testing.assert_frame_equal(saved, table, check_exact=True)
        assert saved.attrs == {"format_version": 1}
    assert json.loads((tmp_path / "large/metrics.json").read_text())["trades"] > 100
    for name in ("metrics.json", "report.html"):
        assert (tmp_path / "large" / name).read_bytes() == (tmp_path / "usual" / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("max_gross", [1, 300], ids=["solvent", "ruined"])
def test_the_kernel_without_rewards_replays_the_same_equity_and_fills(max_gross, monkeypatch):
    (usual,) = tradesim.backtest(ragged(), "random", portfolio=True, max_gross=max_gross, maintenance_margin=0).records
    decisions = max_gross * usual.decisions
    expected = run.follow(usual.span, decisions)
    monkeypatch.setattr(episode_kinds, "MIN_LEAN_DECISIONS", 0)
    replayed = run.replay(usual, decisions)

    assert bool(expected.ended) == (max_gross > 1)
    np.testing.assert_array_equal(replayed.equity, expected.equity)
    np.testing.assert_array_equal(replayed.decisions, expected.decisions)
    assert replayed.fills.tolist() == expected.fills.tolist()


def test_jobs_inside_jobs_share_the_limit_on_running_jobs(monkeypatch):
    records = tradesim.backtest(ragged(), "flat", portfolio=True).records
    treat_as_large(monkeypatch)
    monkeypatch.setattr(run, "MAX_RUNNING_JOBS", 2)
    running = set()

    def count_running():
        running.add(threading.get_ident())
        time.sleep(0.005)
        count = len(running)
        running.remove(threading.get_ident())
        return count

    counts = run.run_jobs([partial(run.run_jobs, [count_running] * 3, records)] * 3, records)
    assert np.shape(counts) == (3, 3)
    assert np.max(counts) <= 2


def test_a_large_portfolio_holds_no_fills_until_they_are_read(monkeypatch):
    (usual,) = tradesim.backtest(ragged(), "random", portfolio=True).records
    treat_as_large(monkeypatch)
    result = tradesim.backtest(ragged(), "random", portfolio=True)
    (record,) = result.records

    assert result.metrics["trades"] > 0
    assert result.verdict == "no-edge"
    assert "fills" not in vars(record)
    assert record.fill_count == len(usual.fills)
    assert record.fills.tolist() == usual.fills[usual.fills["leg"].argsort(kind="stable")].tolist()
