"""Numba's threads. Under OpenMP they are torch's too, and each library disturbs the other."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba

_started = threading.Event()
_one_at_a_time = threading.Lock()


def parallel(build: Callable[[], Callable[..., None]]) -> Callable[..., None]:
    """The parallel kernel that `build` compiles or loads, safe to call from any Python thread."""
    _start()  # before compiling or loading starts them
    kernel = build()
    if numba.threading_layer() != "workqueue":
        return kernel

    def in_turn(*arguments: Any) -> None:
        with _one_at_a_time:  # Numba's fallback, where there is no OpenMP, ends the process if two calls overlap
            kernel(*arguments)

    return in_turn


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Use no more threads than this. GNU OpenMP ends and starts threads whenever two users' counts alternate."""
    if not _started.is_set():  # asking would start them, and a child forked after that could not use them
        yield
        return
    before = numba.get_num_threads()
    numba.set_num_threads(min(count, before))
    try:
        yield
    finally:
        numba.set_num_threads(before)


def _start() -> None:
    """As numba starts its threads it resets OpenMP's count of them, which is torch's too. So put that back."""
    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch and torch.get_num_threads() != before:
        torch.set_num_threads(before)
    _started.set()
