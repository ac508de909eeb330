"""The signal bus: one small float32 array with named slots, on the envs' device."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
import torch

from tradesim.envs.tensors import as_tensor
from tradesim.errors import InputError, suggest
from tradesim_agents.control.rules import SLOTS


class Bus:
    """`bus["entropy_coef"]` is the value as of the last update; assigning to it steers the run from the next."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._array = device.put(np.zeros(len(SLOTS), np.float32))
        self.tensor = as_tensor(device, self._array)
        self._seen = dict.fromkeys(SLOTS, 0.0)

    def __getitem__(self, name: str) -> float:
        return self._seen[SLOTS[_index(name)]]

    def __setitem__(self, name: str, value: float) -> None:
        is_number = isinstance(value, SupportsFloat) and not isinstance(value, bool | np.bool_)
        if not (is_number and 0 <= value <= np.finfo(np.float32).max.item()):
            raise InputError(f"The bus slot {name} takes a finite number, 0 or more, not {value!r}.")
        self.slot(name).fill_(value)
        self._seen[name] = float(np.float32(value))

    def slot(self, name: str) -> torch.Tensor:
        """A live view, to read or write on the device without waiting for it."""
        return self.tensor[_index(name)]

    def apply(self, controller: Callable[[Any], None]) -> None:
        self._device.run_once(controller, self._array)

    def read(self, statistics: dict[str, torch.Tensor]) -> dict[str, float]:
        """The one copy to the host that an update makes: the whole bus, and these statistics with it."""
        values = torch.cat([self.tensor, *(value.float().reshape(1) for value in statistics.values())]).tolist()
        self._seen = dict(zip(SLOTS, values, strict=False))
        return dict(zip(statistics, values[len(SLOTS) :], strict=True))


def _index(name: str) -> int:
    if name not in SLOTS:
        raise InputError(f"The bus has no slot {name!r}.{suggest(name, SLOTS)}")
    return SLOTS.index(name)
