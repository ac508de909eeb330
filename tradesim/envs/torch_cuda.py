"""The GPU as torch sees it: torch allocates, and kernels run on torch's current stream."""

import numpy as np
import torch

from tradesim.engine import cuda
from tradesim.engine.types import Array


class TorchCuda(cuda.Cuda):
    def __init__(self) -> None:
        self.where = torch.device("cpu") if cuda.SIMULATED else torch.device("cuda", torch.cuda.current_device())
        super().__init__()
        # By the id of the kernel's view, which is kept here too so that the id stays its own.
        self.tensors: dict[int, tuple[Array, torch.Tensor]] = {}

    def stream(self) -> int:
        # Looked up at each launch: the caller may have switched streams, and nothing else orders them.
        return 0 if cuda.SIMULATED else torch.cuda.current_stream(self.where).cuda_stream

    def put(self, array: np.ndarray) -> Array:
        if array.dtype.names:  # torch has no record type, and no use for these
            return super().put(array)
        tensor = torch.from_numpy(array).to(self.where, copy=True)
        view = cuda.borrow(tensor)
        self.tensors[id(view)] = view, tensor
        return view

    def get(self, array: Array) -> np.ndarray:
        return self.tensors[id(array)][1].to("cpu", copy=True).numpy()

    def write(self, values: np.ndarray, array: Array) -> None:
        if values.dtype.names:
            super().write(values, array)
        else:
            self.tensors[id(array)][1].copy_(torch.tensor(values))
