"""Hands a batch's buffers to the caller as torch tensors on the envs' own device, with no copy."""

from typing import Any

import numpy as np
import torch

from tradesim.engine.batch import Batch, Device
from tradesim.engine.cpu import Cpu
from tradesim.engine.types import Array
from tradesim.envs.arrays import Arrays


class Tensors(Arrays):
    def __init__(self, batch: Batch, copy: bool, with_final: bool) -> None:
        super().__init__(batch, copy, with_final)
        self._actions = self._fetch(batch.actions)

    @staticmethod
    def open_device(name: str) -> Device:
        if name == "cpu":
            return Cpu()
        from tradesim.envs.torch_cuda import TorchCuda

        return TorchCuda()

    def write_actions(self, actions: Any) -> None:
        if not isinstance(actions, torch.Tensor):
            return super().write_actions(actions)
        self._check(tuple(actions.shape), not actions.is_complex(), actions.dtype)
        self._actions.copy_(actions.detach().reshape(self._actions.shape))

    @property
    def _in_place(self) -> bool:
        return True

    def _fetch(self, array: Array) -> torch.Tensor:
        return as_tensor(self.batch.device, array)

    def _handed_out(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone() if self.copy else array

    def _ones(self) -> torch.Tensor:
        return torch.ones(self.batch.envs, dtype=torch.bool, device=self._actions.device)


def as_tensor(device: Any, array: Array) -> torch.Tensor:
    """The same memory as an array that `device.put` returned."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else device.tensors[id(array)][1]
