"""Shares a machine's GPUs among its workers, which need not know of each other, through lock files."""

import getpass
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout


class GpuClaim(NamedTuple):
    """A GPU, and the lock that keeps other workers off it for as long as this object lives."""

    device_index: int
    lock: BaseFileLock | None  # None if every GPU was taken, so that this one is shared


def claim_gpu(gpu_names: list[str], lock_folder: Path) -> GpuClaim:
    """Claim the first of these GPUs that no other worker on this machine holds.

    A worker that replaces a dead one thus gets the GPU that fell free. With more workers than GPUs, they share.
    """
    for index, name in enumerate(gpu_names):
        lock = FileLock(lock_folder / f"tradesim-{getpass.getuser()}-{name}.lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        return GpuClaim(index, lock)
    return GpuClaim(os.getpid() % len(gpu_names), None)


@cache
def gpu_of_this_process() -> GpuClaim:
    """Return this worker's GPU, which it claims at the first call and holds until it ends."""
    import torch

    names = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    return claim_gpu(names, Path(tempfile.gettempdir()))
