"""Workers on a Dask cluster. The bars travel to them and the results travel back, so they need no shared disk."""

import importlib.metadata
import logging
import queue
import warnings
from collections.abc import Iterable
from concurrent.futures import CancelledError
from typing import Any

import pandas as pd

import tradesim
from tradesim.errors import InputError, notify
from tradesim_agents.workers.pool import POLL_SECONDS, Outcome, WorkerLost
from tradesim_agents.workers.serialisation import Task, pack_task, run_packed_task

CONNECT_SECONDS = 10


class ClusterWorkers:
    """Runs tasks on the Dask cluster whose scheduler is at `address`.

    Each task is called with the price data `bars`, which is sent to the cluster only once.
    """

    def __init__(self, bars: pd.DataFrame, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask. Install tradesim with its cluster extra.") from None
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, and give the "
                "address that it prints."
            ) from None
        self._task_names: dict[Any, str] = {}  # by future
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            self._check_workers()
        except BaseException:
            self.close()
            raise
        with warnings.catch_warnings():
            # The scheduler keeps a task's arguments, so bars sent as a task, and not scattered, outlive lost workers.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._bars = self._client.submit(pd.DataFrame, bars, pure=False)

    def submit(self, name: str, task: Task, user_code: Iterable[object] = ()) -> None:
        """Queue a picklable callable to run on the cluster. Its outcome is later reported under `name`.

        `user_code` lists the user's functions in the task, which are pickled by value since a worker cannot import
        them.
        """
        future = self._client.submit(run_packed_task, pack_task(task, user_code), self._bars, pure=False)
        self._task_names[future] = name
        future.add_done_callback(self._finished.put)

    def collect(self, timeout: float = POLL_SECONDS) -> list[Outcome]:
        """Wait up to `timeout` seconds for a task to end, and return a list of its outcome, or an empty list."""
        from distributed import KilledWorker

        disconnected = WorkerLost("The connection to the Dask scheduler was lost.")
        try:
            future = self._finished.get(timeout=timeout)
        except queue.Empty:
            return [] if self._client.status == "running" else [Outcome("", error=disconnected)]
        name = self._task_names.pop(future)
        try:
            return [Outcome.from_reply(name, future.result())]
        except KilledWorker:
            return [Outcome(name, error=WorkerLost.while_running(name))]
        except (CancelledError, OSError):
            return [Outcome(name, error=disconnected)]
        finally:
            future.release()

    def close(self) -> None:
        """Disconnect from the scheduler, which abandons all unfinished tasks."""
        if self._client.status != "running":  # it would log a traceback for its unfinished attempt to reconnect
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._client.close()

    def _check_workers(self) -> None:
        """Refuse a cluster with another version of tradesim, and warn of one with no workers or with idle threads."""
        versions = self._client.run(importlib.metadata.version, "tradesim-rl", on_error="return")
        for worker, version in versions.items():
            if isinstance(version, importlib.metadata.PackageNotFoundError | str) and version != tradesim.__version__:
                installed = f"tradesim {version}" if isinstance(version, str) else "no tradesim"
                raise InputError(
                    f"The worker at {worker} has {installed}. Install tradesim {tradesim.__version__} on it."
                )
        if not versions:
            notify("The cluster has no workers yet. The runs wait for them.")
        if any(threads > 1 for threads in self._client.nthreads().values()):
            notify("A worker does one run at a time, however many threads it has. Start workers with --nthreads 1.")
