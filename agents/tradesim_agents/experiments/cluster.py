"""Workers on a Dask cluster. The bars travel to them and the results travel back, so they need no shared disk."""

import importlib.metadata
import logging
import queue
import warnings
from concurrent.futures import CancelledError
from typing import Any

import pandas as pd

import tradesim
from tradesim.errors import InputError, notify
from tradesim_agents.experiments import serialisation
from tradesim_agents.experiments.jobs import Job
from tradesim_agents.experiments.workers import WAIT_SECONDS, Lost, Outcome

CONNECT_SECONDS = 10


class ClusterWorkers:
    def __init__(self, bars: pd.DataFrame, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("--scheduler needs Dask. Install tradesim with its cluster extra.") from None
        try:
            self.client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, and give the "
                "address that it prints."
            ) from None
        self._names: dict[Any, str] = {}
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            self._check_workers()
        except BaseException:
            self.close()
            raise
        with warnings.catch_warnings():
            # As a task and not scattered, the scheduler keeps the bars, and they outlive any loss of workers.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._bars = self.client.submit(pd.DataFrame, bars, pure=False)

    def submit(self, name: str, job: Job) -> None:
        future = self.client.submit(serialisation.attempt, self._bars, serialisation.pack(job), pure=False)
        self._names[future] = name
        future.add_done_callback(self._finished.put)

    def collect(self) -> list[Outcome]:
        from distributed import KilledWorker

        gone = Lost("The connection to the Dask scheduler was lost.")
        try:
            future = self._finished.get(timeout=WAIT_SECONDS)
        except queue.Empty:
            return [] if self.client.status == "running" else [("", gone)]
        name = self._names.pop(future)
        try:
            return [(name, serialisation.unpack(future.result()))]
        except KilledWorker:
            return [(name, Lost.by(name))]
        except (CancelledError, OSError):
            return [(name, gone)]
        finally:
            future.release()

    def close(self) -> None:
        if self.client.status != "running":  # it would log a traceback for its unfinished attempt to reconnect
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self.client.close()

    def _check_workers(self) -> None:
        versions = self.client.run(importlib.metadata.version, "tradesim-rl", on_error="return")
        for worker, version in versions.items():
            if isinstance(version, importlib.metadata.PackageNotFoundError | str) and version != tradesim.__version__:
                installed = f"tradesim {version}" if isinstance(version, str) else "no tradesim"
                raise InputError(
                    f"The worker at {worker} has {installed}. Install tradesim {tradesim.__version__} on it."
                )
        if not versions:
            notify("The cluster has no workers yet. The runs wait for them.")
        if any(threads > 1 for threads in self.client.nthreads().values()):
            notify("A worker does one run at a time, however many threads it has. Start workers with --nthreads 1.")
