"""Lets the CUDA kernels share memory and streams with torch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tradesim.engine import cuda
from tradesim.engine.types import Array


class TorchCuda(cuda.Cuda):
    """A CUDA device on which torch allocates the arrays, and kernels run on torch's current stream."""

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        super().__init__()
        self._tensors: dict[int, torch.Tensor] = {}  # by the id of the kernel's view of the tensor
        self._views: list[Array] = []  # kept alive, so that no other object takes one's id

    def stream(self) -> int:
        """Return the handle of torch's current CUDA stream.

        It is looked up at every kernel launch, so that kernels stay ordered with torch's work if the caller switches
        streams.
        """
        return torch.cuda.current_stream(self.torch_device).cuda_stream

    def put(self, array: np.ndarray) -> Array:
        """Copy a host array into a new tensor on the GPU, and return a view of it that kernels can use."""
        if array.dtype.names:  # torch has no record type, and never needs these arrays
            return super().put(array)
        tensor = torch.tensor(array, device=self.torch_device)
        view = self._for_kernels(tensor)
        self._tensors[id(view)] = tensor
        self._views.append(view)
        return view

    def tensor_of(self, array: Array) -> torch.Tensor:
        """Return the torch tensor that owns the memory of `array`, a GPU array that this device allocated."""
        return self._tensors[id(array)]

    def get(self, array: Array) -> np.ndarray:
        """Return a copy of a device array on the host."""
        return self.tensor_of(array).to("cpu", copy=True).numpy()

    def write(self, values: np.ndarray, array: Array) -> None:
        """Copy values from the host into a device array."""
        if values.dtype.names:
            super().write(values, array)
        else:
            self.tensor_of(array).copy_(torch.tensor(values))

    def launcher(self, kernel: Any, teams: int, *buffers: Any, team_size: int = 1) -> Callable[[], None]:
        """Return a function that launches the kernel on these buffers, which may be tensors or tuples of them."""
        return super().launcher(kernel, teams, *self._for_kernels(buffers), team_size=team_size)

    def _for_kernels(self, value: Any) -> Any:
        """Return the value with each tensor in it replaced by a view that a kernel can take."""
        if isinstance(value, torch.Tensor):
            with self.card.current():
                return cuda.borrow(value.detach())
        if isinstance(value, tuple):
            rebuild = getattr(value, "_make", tuple)  # a named tuple keeps its class
            return rebuild(map(self._for_kernels, value))
        return value
