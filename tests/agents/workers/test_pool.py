import os
import signal
import sys
import time
from contextlib import closing
from functools import partial
from operator import truediv

import psutil
import pytest

from tradesim_agents.workers.pool import WorkerLost, WorkerPool

pytestmark = pytest.mark.slow


def outcomes_of(pool, **tasks):
    for name, task in tasks.items():
        pool.submit(name, task)
    outcomes = {}
    while len(outcomes) < len(tasks):
        outcomes |= {outcome.name: outcome for outcome in pool.collect()}
    return outcomes


def test_tasks_get_the_shared_arguments_and_their_values_and_errors_come_back():
    with closing(WorkerPool(1, shared=(4,))) as pool:
        outcomes = outcomes_of(pool, good=partial(truediv, 2), bad=lambda number: number / 0)
    assert (outcomes["good"].value, outcomes["good"].error) == (0.5, None)
    assert isinstance(outcomes["bad"].error, ZeroDivisionError)


def test_a_task_that_kills_its_worker_is_lost_and_the_next_one_runs():
    with closing(WorkerPool(1, shared=(4,), attempts=1)) as pool:
        outcomes = outcomes_of(pool, fatal=os._exit, later=abs)
    assert isinstance(outcomes["fatal"].error, WorkerLost)
    assert outcomes["later"].value == 4


@pytest.mark.skipif(sys.platform == "win32", reason="it has neither niceness nor SIGINT")
def test_a_background_worker_yields_the_cpu_survives_ctrl_c_and_ends_when_closed():
    with closing(WorkerPool(1, niceness=19, attempts=1)) as pool:
        worker = psutil.Process(outcomes_of(pool, pid=os.getpid)["pid"].value)
        assert worker.nice() == 19
        worker.send_signal(signal.SIGINT)
        assert outcomes_of(pool, pid=os.getpid)["pid"].value == worker.pid
        pool.submit("long", partial(time.sleep, 600))
        assert pool.collect(timeout=0) == []
    assert not worker.is_running()


def test_a_file_in_the_working_folder_does_not_replace_a_standard_module(tmp_path, monkeypatch):
    (tmp_path / "signal.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    with closing(WorkerPool(1, attempts=1)) as pool:
        outcome = outcomes_of(pool, task=partial(os.getenv, "PYTHONSAFEPATH", "unset"))["task"]
    assert outcome.value == "unset"
    assert "PYTHONSAFEPATH" not in os.environ
