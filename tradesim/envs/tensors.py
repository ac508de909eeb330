"""Passes actions into a vector env's arrays, and its observations and rewards out, as torch tensors."""

from typing import Any

import numpy as np
import torch

from tradesim.engine.batch import Batch, Device
from tradesim.engine.cpu import Cpu
from tradesim.engine.types import Array
from tradesim.envs.arrays import NumpyAdapter


class TorchAdapter(NumpyAdapter):
    """Writes the caller's actions into a batch of envs, and reads its results out as torch tensors.

    The tensors stay on the envs' device. Unless `copy` is set, they share memory with the batch's buffers.
    """

    def __init__(self, batch: Batch, copy: bool, with_final: bool) -> None:
        super().__init__(batch, copy, with_final)
        self._actions = self._fetch(batch.actions)

    @staticmethod
    def open_device(name: str) -> Device:
        """Return the device, "cpu" or "cuda", in a form whose arrays torch can use without copying them."""
        if name == "cpu":
            return Cpu()
        from tradesim.envs.torch_cuda import TorchCuda

        return TorchCuda()

    def write_actions(self, actions: Any) -> None:
        """Check the shape and type of the caller's actions, a tensor or an array, and copy them into the batch."""
        if not isinstance(actions, torch.Tensor):
            super().write_actions(actions)
            return
        self._check_actions(tuple(actions.shape), actions.dtype, is_numeric=not actions.is_complex())
        self._actions.copy_(actions.detach().reshape(self._actions.shape))

    @property
    def _shares_memory(self) -> bool:
        return True

    def _fetch(self, array: Array) -> torch.Tensor:
        return as_tensor(self.batch.device, array)

    def _copy_if_needed(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone() if self.copy else array

    def _all_true(self) -> torch.Tensor:
        return torch.ones(self.batch.envs, dtype=torch.bool, device=self._actions.device)


def as_tensor(device: Any, array: Array) -> torch.Tensor:
    """Return a torch tensor that shares memory with `array`: a NumPy array, or a GPU array that `device` allocated."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else device.tensor_of(array)
