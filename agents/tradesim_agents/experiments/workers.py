"""Local worker processes. Each has its own pipe, so one that dies takes only its own job with it."""

import math
import os
import pkgutil
import signal
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import psutil
from loky.backend import get_context

from tradesim.errors import notify
from tradesim_agents.experiments import serialisation

if TYPE_CHECKING:
    from tradesim_agents.experiments.jobs import Job

ATTEMPTS = 3
WAIT_SECONDS = 0.2
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Outcome = tuple[str, bytes | BaseException]  # a job's name, and its file or what went wrong


class Workers(Protocol):
    def submit(self, name: str, job: "Job") -> None: ...

    def collect(self) -> list[Outcome]:
        """What has finished, after a short wait."""

    def close(self) -> None:
        """Drop whatever is still running."""


class Lost(Exception):
    """The workers failed, not the job: it is worth trying again later."""

    @classmethod
    def by(cls, name: str) -> "Lost":
        return cls(f"Workers kept dying while running {name}, perhaps for lack of memory. Use fewer workers.")


def default_count(device: str, legs: int) -> int:
    from tradesim.engine import devices

    if devices.choose(device, True, legs).device == "cuda":
        import torch

        return max(torch.cuda.device_count(), 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may be allowed fewer cores than it sees
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class LocalWorkers:
    def __init__(self, bars: Any, count: int) -> None:
        self.bars, self.count = bars, count
        self.processes: dict[Connection, Any] = {}
        self.running: dict[Connection, tuple[str, bytes]] = {}
        self._waiting: deque[tuple[str, bytes]] = deque()
        self._deaths: Counter[str] = Counter()

    def submit(self, name: str, job: "Job") -> None:
        self._waiting.append((name, serialisation.pack(job)))

    def collect(self) -> list[Outcome]:
        self._dispatch()
        finished: list[Outcome] = []
        for pipe in cast(list[Connection], wait(list(self.running), WAIT_SECONDS)):  # on Windows, of a sister class
            name, job = self.running.pop(pipe)
            try:
                finished.append((name, serialisation.unpack(pipe.recv())))
            except (EOFError, OSError):
                self._end(pipe)
                self._deaths[name] += 1
                if self._deaths[name] == ATTEMPTS:
                    finished.append((name, Lost.by(name)))
                else:
                    notify(f"A worker died while running {name}, which starts again.")
                    self._waiting.appendleft((name, job))
        return finished

    def close(self) -> None:
        for pipe in list(self.processes):
            self._end(pipe)

    def _dispatch(self) -> None:
        wanted = min(self.count, len(self.running) + len(self._waiting))
        # All start before any is sent its bars, so that they load their libraries side by side.
        fresh = [self._start() for _ in range(wanted - len(self.processes))]
        for pipe in self.processes:
            if pipe not in self.running and self._waiting:
                self.running[pipe] = self._waiting.popleft()
                with suppress(OSError):  # it is dead, as `collect` will find
                    pipe.send((self.bars if pipe in fresh else None, self.running[pipe][1]))

    def _start(self) -> Connection:
        # A forked child dies in numba's parallel loops, and a spawned one would run the user's script again.
        context = get_context("loky")
        ours, theirs = context.Pipe()
        self.processes[ours] = context.Process(target=_serve, args=(theirs, os.getpid()), env=ONE_THREAD)
        self.processes[ours].start()
        theirs.close()
        return ours

    def _end(self, pipe: Connection) -> None:
        process = self.processes.pop(pipe)
        with suppress(psutil.Error):
            for each in ((worker := psutil.Process(process.pid)), *worker.children(recursive=True)):
                each.kill()
        process.join()
        pipe.close()


def _serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent deals with it
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    pkgutil.resolve_name("tradesim_agents.experiments.jobs")  # while the others start
    bars = None
    with suppress(EOFError, OSError):
        while True:
            sent, job = pipe.recv()
            bars = bars if sent is None else sent
            pipe.send(serialisation.attempt(bars, job))


def _end_with(parent: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(WAIT_SECONDS)
    os._exit(1)
