"""The signal bus: a small float32 array on the training device, of tuned hyperparameters and training measurements."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
import torch

from tradesim.envs import as_tensor
from tradesim.errors import InputError, suggest
from tradesim_agents.control.slots import SLOT_NAMES

MAX_VALUE = np.finfo(np.float32).max.item()


class Bus:
    """The hyperparameters that controllers tune during training, and the measurements that they tune them by.

    The values live on the device, so that tuning them never makes the host wait for a GPU. `bus["entropy_coef"]` gives
    the host's copy, as of the last update. Assigning to it steers the run from the next update on.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._array = device.put(np.zeros(len(SLOT_NAMES), np.float32))
        self.tensor = as_tensor(device, self._array)
        self._slots = dict(zip(SLOT_NAMES, self.tensor.unbind(), strict=True))
        self._host_copy = dict.fromkeys(SLOT_NAMES, 0.0)

    def __getitem__(self, name: str) -> float:
        _check_name(name)
        return self._host_copy[name]

    def __setitem__(self, name: str, value: float) -> None:
        is_number = isinstance(value, SupportsFloat) and not isinstance(value, bool | np.bool_)
        if not (is_number and 0 <= value <= MAX_VALUE):
            raise InputError(f"The bus slot {name} takes a finite number, 0 or more, not {value!r}.")
        self.slot(name).fill_(value)
        self._host_copy[name] = float(np.float32(value))

    def slot(self, name: str) -> torch.Tensor:
        """Return a scalar tensor view of the named hyperparameter or measurement, for use without a GPU sync."""
        _check_name(name)
        return self._slots[name]

    def apply(self, controller: Callable[[Any], None]) -> None:
        """Run `controller`, a function that adjusts the hyperparameter array in place, on the array's CPU or GPU."""
        self._device.run_once(controller, self._array)

    def read(self, statistics: dict[str, torch.Tensor]) -> dict[str, float]:
        """Copy the bus's hyperparameters and measurements to the host, and return `statistics` as floats.

        Both come in one transfer, which is the only time in a training update that the host waits for a GPU.
        """
        scalars = [value.float().reshape(1) for value in statistics.values()]
        values = torch.cat([self.tensor, *scalars]).tolist()
        self._host_copy = dict(zip(SLOT_NAMES, values[: len(SLOT_NAMES)], strict=True))
        return dict(zip(statistics, values[len(SLOT_NAMES) :], strict=True))


def _check_name(name: str) -> None:
    """Raise an InputError, suggesting the nearest match, unless `name` is a tuned hyperparameter or a measurement."""
    if name not in SLOT_NAMES:
        raise InputError(f"The bus has no slot {name!r}.{suggest(name, SLOT_NAMES)}")
