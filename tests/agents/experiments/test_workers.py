import multiprocessing
import os
import signal
import sys

import pytest

from tests.support.experiments import carry_out, policies, written
from tradesim import InputError, Notice
from tradesim.market.synthetic import planted_signal, relative_signal
from tradesim_agents import walk_forward
from tradesim_agents.workers import cluster

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
SETTINGS = {"algo": "ppo", "folds": 3, "ppo.hold_bias": 0}


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    return written(planted_signal(3000, 0.5, seed=0), tmp_path_factory.mktemp("bars") / "bars.parquet")


@pytest.fixture(scope="module")
def expected(bars, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected")
    result = carry_out("walk-forward", bars, out, **SETTINGS)
    assert result["metrics"]["trades"] > 10
    return result, policies(out)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    safely = {"host": "127.0.0.1", "protocol": "tcp://", "processes": True, "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **safely) as local,
        distributed.Client(local) as client,
    ):
        yield client


@pytest.mark.slow
def test_a_cluster_gives_the_local_result(bars, expected, client, tmp_path):
    result = carry_out("walk-forward", bars, tmp_path, scheduler=client.scheduler.address, **SETTINGS)
    assert (result, policies(tmp_path)) == expected
    assert "scheduler" not in (tmp_path / "config.toml").read_text()


@pytest.mark.slow
def test_so_it_does_for_a_portfolio(client, tmp_path):
    panel = written(relative_signal(6, 900, 0.2, seed=0), tmp_path / "panel.parquet")
    settings = {"portfolio": True, "algo": "direct", "folds": 2, "forecast.mode": "off"}
    there = carry_out("walk-forward", panel, tmp_path / "there", scheduler=client.scheduler.address, **settings)
    assert there == carry_out("walk-forward", panel, tmp_path / "here", **settings)
    assert policies(tmp_path / "there") == policies(tmp_path / "here")


@pytest.mark.slow
def test_the_users_own_code_runs_there_and_its_errors_come_back(bars, client, tmp_path):
    given = {"folds": 2, "seeds": 1, "features": "feature_signal", "scheduler": client.scheduler.address}
    study = walk_forward(bars, fit=lambda fold: lambda seen: 2 * (seen[0] > 0), out=tmp_path / "good", **given)
    assert study.metrics["total_return"] > 1
    with pytest.raises(FileNotFoundError, match="absent") as raised:
        walk_forward(bars, fit=lambda fold: (tmp_path / "absent").read_text(), out=tmp_path / "bad", **given)
    assert "<lambda>" in [entry.name for entry in raised.traceback]


@pytest.mark.slow
def test_so_does_a_cluster_that_loses_a_busy_worker(bars, expected, client, tmp_path):
    pids, killed = client.run(os.getpid), []

    def kill_one(done, *_):
        busy = [worker for worker, tasks in client.processing().items() if tasks]
        if done and busy and not killed:
            killed.append(pids[busy[0]])
            os.kill(killed[0], signal.SIGKILL)

    result = carry_out("walk-forward", bars, tmp_path, kill_one, scheduler=client.scheduler.address, **SETTINGS)
    assert killed
    assert (result, policies(tmp_path)) == expected


@pytest.mark.slow
def test_a_jobs_own_failure_comes_back_from_the_cluster(bars, client, tmp_path):
    search = {"features": [["feature_signal"], ["feature_absent"]]}
    result = carry_out("sweep", bars, tmp_path, scheduler=client.scheduler.address, trials=2, steps=1, search=search)
    assert sorted("feature_absent" in str(trial["error"]) for trial in result["trials"]) == [False, True]


@pytest.mark.slow
def test_a_worker_with_another_version_is_refused(bars, client, tmp_path, monkeypatch):
    monkeypatch.setattr("tradesim.__version__", "99")
    with pytest.raises(InputError, match="Install tradesim 99"):
        carry_out("walk-forward", bars, tmp_path, scheduler=client.scheduler.address)


@pytest.mark.slow
def test_local_processes_give_it_too_when_one_is_killed(bars, expected, tmp_path):
    others, killed = set(multiprocessing.active_children()), []

    def kill_one(*_):
        if not killed and (ours := set(multiprocessing.active_children()) - others):
            killed.append(ours.pop())
            os.kill(killed[0].pid, signal.SIGKILL)

    with pytest.warns(Notice, match="A worker died"):
        result = carry_out("walk-forward", bars, tmp_path, kill_one, workers=2, **SETTINGS)
    assert (result, policies(tmp_path)) == expected
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.slow
def test_a_job_that_keeps_killing_its_worker_ends_the_command(bars, tmp_path):
    others = set(multiprocessing.active_children())

    def kill_ours(*_):
        for process in set(multiprocessing.active_children()) - others:
            os.kill(process.pid, signal.SIGKILL)

    with pytest.raises(InputError, match=r"kept dying while running fold-1-seed-0.*--resume"):
        carry_out("walk-forward", bars, tmp_path, kill_ours, workers=1)


def test_a_missing_dask_or_scheduler_is_explained(bars, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")

    def refuse(*_, **__):
        raise OSError("timed out")

    monkeypatch.setattr(distributed, "Client", refuse)
    with pytest.raises(InputError, match="No Dask scheduler answers"):
        carry_out("walk-forward", bars, tmp_path / "out", scheduler="tcp://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="cluster extra"):
        cluster.ClusterWorkers(None, "tcp://127.0.0.1:1")
    assert not (tmp_path / "out").exists()
