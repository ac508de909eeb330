"""Launches a CUDA kernel on one card, with arguments that were prepared once."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import cuda

from tradesim.engine.cuda_team import WARP, shared_bytes_for

BLOCK_THREADS = 128  # for teams that fit in a warp


class Card:
    """The GPU that was current when this object was made: torch's choice if it has made one, and else the first."""

    def __init__(self) -> None:
        from cuda.bindings import driver

        self.driver = driver
        # By default, numba-cuda would bind a thread that has no context to the first GPU, and then refuse to switch.
        torch = sys.modules.get("torch")
        number = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None
        self.context = cuda.current_context(number).handle

    def is_current(self) -> bool:
        """Return whether the calling thread's CUDA calls go to this card. Each thread has its own current card."""
        _, current = self.driver.cuCtxGetCurrent()
        return int(current) == int(self.context)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Send the calling thread's CUDA calls to this card inside the `with` block."""
        self.driver.cuCtxPushCurrent(self.context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent()


class Launch:
    """A callable that launches a CUDA kernel with arguments that were marshalled once, in advance.

    numba-cuda's own launcher marshals them on every call, which takes far longer than stepping the envs.
    """

    def __init__(
        self, card: Card, kernel: Any, teams: int, team_size: int, arguments: Sequence[Any], stream: Callable[[], int]
    ) -> None:
        """Compile the kernel, to be run by at least `teams` teams of `team_size` threads on the stream `stream()`."""
        self._card = card
        self._stream = stream
        self._arguments = arguments  # kept alive, since the kernel has only their addresses

        parameters: list[Any] = []
        with card.current():
            compiled = kernel.compile(tuple(map(kernel.typeof_pyval, arguments)))
            for argument_type, argument in zip(compiled.argument_types, arguments, strict=True):
                compiled._prepare_args(argument_type, argument, 0, [], parameters)
            self._function = compiled.library.get_cufunc()
        self._values = np.array([_as_word(parameter) for parameter in parameters], np.int64)
        self._addresses = self._values.ctypes.data + self._values.itemsize * np.arange(len(self._values))
        self._parameters = self._addresses.ctypes.data

        teams_per_block = min(BLOCK_THREADS // team_size, teams) if team_size <= WARP else 1
        grid_shape = (math.ceil(teams / teams_per_block), 1, 1)
        block_shape = (team_size, teams_per_block, 1)
        function = card.driver.CUfunction(int(self._function.handle))
        self._configuration = (function, *grid_shape, *block_shape, shared_bytes_for(team_size))

    def __call__(self) -> None:
        if self._card.is_current():  # making it so would take longer than the launch
            self._launch()
        else:
            with self._card.current():
                self._launch()

    def _launch(self) -> None:
        (status,) = self._card.driver.cuLaunchKernel(*self._configuration, self._stream(), self._parameters, 0)
        if status:
            raise RuntimeError(f"The launch of a CUDA kernel failed: {status.name}.")


def _as_word(parameter: Any) -> int:
    """Return the 64-bit integer whose first bytes in memory are the parameter: an address, an integer or a float."""
    if isinstance(parameter, ctypes.c_float | ctypes.c_double):
        return int.from_bytes(bytes(parameter), "little", signed=True)
    return getattr(parameter, "value", parameter)
