"""Refuses a job that cannot fit, before the system is asked for it. Linux may promise the memory, and kill later."""

from collections.abc import Iterator
from contextlib import contextmanager

from tradesim.errors import InputError


@contextmanager
def memory_limit(size: int, what: str, cure: str) -> Iterator[None]:
    """For a block that allocates about `size` bytes."""
    import psutil

    problem = InputError(f"{what} would need {size / 2**30:,.1f} GB, which is more memory than there is. {cure}")
    if size > psutil.virtual_memory().total:
        raise problem
    try:
        yield
    except MemoryError:
        raise problem from None
