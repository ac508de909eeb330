"""Refuses a job that cannot fit in memory before it starts, since Linux may grant the memory and kill it later."""

from collections.abc import Iterator
from contextlib import contextmanager

from tradesim.errors import InputError


@contextmanager
def memory_limit(size: int, what: str, cure: str) -> Iterator[None]:
    """Raise an InputError if the `with` block, which allocates about `size` bytes, cannot fit in memory.

    The message names the allocation as `what`, and ends with the advice in `cure`.
    """
    import psutil

    error = InputError(f"{what} would need {size / 2**30:,.1f} GB, which is more memory than there is. {cure}")
    if size > psutil.virtual_memory().total:
        raise error
    try:
        yield
    except MemoryError:
        raise error from None
