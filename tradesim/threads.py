"""Numba's threads. Under OpenMP they are torch's too, and each library disturbs the other."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numba


@cache
def start() -> None:
    """As numba starts its threads it resets OpenMP's count of them, which is torch's too. So put that back."""
    torch = sys.modules.get("torch")
    before = torch and torch.get_num_threads()
    numba.get_num_threads()
    if torch and torch.get_num_threads() != before:
        torch.set_num_threads(before)


@contextmanager
def limited(count: int) -> Iterator[None]:
    """Use no more threads than this. GNU OpenMP ends and starts threads whenever two users' counts alternate."""
    start()
    before = numba.get_num_threads()
    numba.set_num_threads(min(count, before))
    try:
        yield
    finally:
        numba.set_num_threads(before)
