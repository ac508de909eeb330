"""The processes that train one policy together. Under `torchrun` there are several; otherwise there is one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's rank in distributed training, with collective operations across all the processes."""

    rank: int = 0
    size: int = 1  # the number of processes

    @property
    def is_leader(self) -> bool:
        """Whether this is the first process, which alone validates checkpoints and writes the run folder."""
        return self.rank == 0

    def mean(self, tensor: Tensor) -> Tensor:
        """Average a tensor across the processes, in place. Every process gets a bit-identical result."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def gather(self, value: object) -> list:
        """Collect `value` from every process. Rank 0 gets the list in rank order, and the others an empty list."""
        if self.size == 1:
            return [value]
        values = [None] * self.size if self.is_leader else None
        dist.gather_object(value, values, dst=0)
        return values or []


def select_local_gpu() -> None:
    """Under `torchrun`, make the GPU with this process's local rank its current device."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextmanager
def process_group(device: str) -> Iterator[Ranks]:
    """Join the other processes that `torchrun` started, if there are any, and yield this one's `Ranks`."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    belongs_to_caller = dist.is_initialized()
    if not belongs_to_caller:
        dist.init_process_group("nccl" if device == "cuda" and torch.cuda.is_available() else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        if not belongs_to_caller:
            dist.destroy_process_group()
