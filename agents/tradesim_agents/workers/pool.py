"""A pool of worker processes on this machine. Each has a pipe of its own, so one that dies loses only its task."""

import importlib
import math
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, cast

import psutil
from loky.backend import get_context

from tradesim.errors import notify
from tradesim_agents.workers.serialisation import Failure, Task, pack_task, run_packed_task

DEFAULT_ATTEMPTS = 3
POLL_SECONDS = 0.2
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
SAFE_PATH = "PYTHONSAFEPATH"


class WorkerLost(Exception):
    """A worker process died or became unreachable. The task itself did not raise, so it is worth retrying later."""

    @classmethod
    def while_running(cls, name: str) -> Self:
        """Return the error for a task whose worker died at every attempt."""
        return cls(f"Workers kept dying while running {name}, perhaps for lack of memory. Use fewer workers.")


class Outcome(NamedTuple):
    """How a task ended: with the value that it returned, or with an error."""

    name: str
    value: Any = None
    error: Exception | None = None  # what the task raised, or `WorkerLost`

    @classmethod
    def from_reply(cls, name: str, reply: Any) -> Self:
        """Return the outcome of the named task, given what its worker sent back."""
        if isinstance(reply, Failure):
            return cls(name, error=reply.error())
        return cls(name, reply)


class Workers(Protocol):
    """Whatever runs tasks in other processes: a `WorkerPool`, or a Dask cluster."""

    def submit(self, name: str, task: Task, user_code: Iterable[object] = ()) -> None:
        """Queue a picklable callable to run in a worker. Its outcome will be reported under `name`.

        `user_code` lists the user's own functions and objects in the task. They are pickled by value, since a worker
        may be unable to import them.
        """

    def collect(self, timeout: float = POLL_SECONDS) -> list[Outcome]:
        """Start queued tasks, wait up to `timeout` seconds for one to end, and return the outcomes of any that have."""

    def close(self) -> None:
        """Abandon all unfinished tasks and release the workers."""


def available_cores() -> int:
    """Return the number of CPU cores that this process may use, within any container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no quota
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class _PackedTask(NamedTuple):
    name: str
    content: bytes


class WorkerPool:
    """A pool of up to `size` single-threaded worker processes, started on demand.

    Workers ignore Ctrl-C, and exit when the parent process does. Each task is called with the `shared` arguments, which
    are sent to a worker only once. A worker imports the module `preload` as it starts, and lowers its priority by
    `niceness`. A task whose worker dies is tried `attempts` times.
    """

    def __init__(
        self,
        size: int,
        shared: tuple[Any, ...] = (),
        *,
        preload: str | None = None,
        niceness: int = 0,
        attempts: int = DEFAULT_ATTEMPTS,
    ) -> None:
        self._size = size
        self._shared = shared
        self._preload = preload
        self._niceness = niceness
        self._attempts = attempts
        self._processes: dict[Connection, Any] = {}
        self._running: dict[Connection, _PackedTask] = {}
        self._queued: deque[_PackedTask] = deque()
        self._deaths: Counter[str] = Counter()

    def submit(self, name: str, task: Task, user_code: Iterable[object] = ()) -> None:
        """Queue a picklable callable, to start when results are next collected. Its outcome is reported under `name`.

        `user_code` lists the user's own functions and objects in the task. They are pickled by value, since a worker
        may be unable to import them.
        """
        self._queued.append(_PackedTask(name, pack_task(task, user_code)))

    def collect(self, timeout: float = POLL_SECONDS) -> list[Outcome]:
        """Start queued tasks, wait up to `timeout` seconds for one to end, and return the outcomes of finished tasks.

        If a pickled task is larger than the pipe's buffer, this also blocks until its worker has started. To avoid
        that, keep tasks small, for example by passing a file's path in place of its data.
        """
        self._dispatch()
        outcomes = []
        ready = cast(list[Connection], wait(list(self._running), timeout))  # on Windows, pipes are of another class
        for pipe in ready:
            task = self._running.pop(pipe)
            try:
                outcomes.append(Outcome.from_reply(task.name, pipe.recv()))
            except (EOFError, OSError):
                self._stop_worker(pipe)
                self._deaths[task.name] += 1
                if self._deaths[task.name] >= self._attempts:
                    outcomes.append(Outcome(task.name, error=WorkerLost.while_running(task.name)))
                else:
                    notify(f"A worker died while running {task.name}, which starts again.")
                    self._queued.appendleft(task)
        return outcomes

    def close(self) -> None:
        """Kill every worker, and abandon all unfinished tasks."""
        for pipe in list(self._processes):
            self._stop_worker(pipe)
        self._running.clear()
        self._queued.clear()

    def _dispatch(self) -> None:
        """Start as many workers as there is work for, and send a queued task to each that is idle."""
        wanted = min(self._size, len(self._running) + len(self._queued))
        # All start before any is sent its task, so that they load their libraries side by side.
        new_workers = [self._start_worker() for _ in range(wanted - len(self._processes))]
        for pipe in self._processes:
            if pipe in self._running or not self._queued:
                continue
            task = self._queued.popleft()
            self._running[pipe] = task
            with suppress(OSError):  # it is dead, as `collect` will find
                if pipe in new_workers:
                    pipe.send(self._shared)
                pipe.send(task.content)

    def _start_worker(self) -> Connection:
        """Start a worker process, and return this process's end of its pipe."""
        # A forked child dies in Numba's parallel loops, and a spawned one would run the user's script again.
        context = get_context("loky")
        our_end, their_end = context.Pipe()
        arguments = (their_end, os.getpid(), self._preload, SAFE_PATH in os.environ)
        process = context.Process(target=_serve, args=arguments, env=ONE_THREAD)
        with _safe_import_path():
            process.start()
        self._processes[our_end] = process
        their_end.close()
        if self._niceness:
            with suppress(AttributeError, OSError):  # Windows has no such call
                os.setpriority(os.PRIO_PROCESS, process.pid, self._niceness)
        return our_end

    def _stop_worker(self, pipe: Connection) -> None:
        """Kill the worker at the other end of this pipe, and any processes that it has started."""
        process = self._processes.pop(pipe)
        with suppress(psutil.Error):
            worker = psutil.Process(process.pid)
            for each in (worker, *worker.children(recursive=True)):
                each.kill()
        process.join()
        pipe.close()


@contextmanager
def _safe_import_path() -> Iterator[None]:
    """Keep the working directory off the import path of Python processes that are started in this block.

    Otherwise a user's file, such as signal.py, could shadow a module of the standard library.
    """
    if SAFE_PATH in os.environ:
        yield
        return
    os.environ[SAFE_PATH] = "1"
    try:
        yield
    finally:
        os.environ.pop(SAFE_PATH, None)


def _serve(pipe: Connection, parent_pid: int, preload: str | None, user_set_safe_path: bool) -> None:
    """Run a worker process: receive the arguments common to all tasks, then run each task and send back its result.

    The module `preload` is imported first. Unless `user_set_safe_path`, the PYTHONSAFEPATH variable that the worker was
    started with is removed, so that scripts which a task runs can import their neighbours.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent deals with it
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    if not user_set_safe_path:
        os.environ.pop(SAFE_PATH, None)  # a script that the user's code runs must still find its neighbours
    if preload is not None:
        importlib.import_module(preload)
    with suppress(EOFError, OSError):  # the parent has closed the pipe
        shared = pipe.recv()
        while True:
            pipe.send(run_packed_task(pipe.recv(), *shared))


def _exit_with_parent(parent_pid: int) -> None:
    """Wait for the parent process to end, even by `kill -9`, and then end this one."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(POLL_SECONDS)
    os._exit(1)
