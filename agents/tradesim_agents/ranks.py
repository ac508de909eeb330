"""The processes that train one policy together. Under `torchrun` there are several; otherwise one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """The leader alone validates and writes the run."""
        return self.rank == 0

    def mean(self, tensor: Tensor) -> Tensor:
        """Average over the ranks, in place. Every rank gets the same bits, so all take the same decisions."""
        if self.size > 1:
            dist.all_reduce(tensor)
            tensor /= self.size
        return tensor

    def gather(self, value: object) -> list:
        """Every rank's value, in rank order, for the leader; nothing for the others."""
        if self.size == 1:
            return [value]
        values = [None] * self.size * self.is_leader
        dist.gather_object(value, values or None, dst=0)
        return values


def take_own_gpu() -> None:
    """Under `torchrun`, each rank uses the GPU of its local rank."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield Ranks()
        return
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device == "cuda" and torch.cuda.is_available() else "gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
