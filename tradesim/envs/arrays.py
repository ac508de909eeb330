"""Hands a batch's buffers to the caller as NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.engine import devices
from tradesim.engine.batch import Batch, Device
from tradesim.engine.buffers import LegValue, Moment
from tradesim.engine.types import Array
from tradesim.errors import InputError


class Views(NamedTuple):
    observation: Any
    final_observation: Any  # None unless envs restart in the step that ends them
    reward: Any
    equity: Any
    position: Any
    final_equity: Any
    final_position: Any
    shortfall: Any
    terminated: Any
    truncated: Any
    done: Any
    every: Any  # all true: Gymnasium's mask for an `info` entry that every env has
    leg_reward: Any = None  # a portfolio's


class Arrays:
    def __init__(self, batch: Batch, copy: bool, with_final: bool) -> None:
        self.batch, self.copy, self.with_final = batch, copy, with_final
        self._views: Views | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.batch, self.copy, self.with_final)  # a copy of a view would not follow the batch

    @staticmethod
    def open_device(name: str) -> Device:
        return devices.open_device(name)

    def write_actions(self, actions: Any) -> None:
        try:
            actions = np.asarray(actions)
        except (TypeError, ValueError) as error:
            raise InputError(f"The actions are not an array of numbers: {error}") from None
        self._check(actions.shape, actions.dtype.kind in "biuf", actions.dtype)
        if self.batch.device.name != "cpu":
            actions = np.ascontiguousarray(actions, np.float64)
        self.batch.device.write(actions.reshape(self.batch.actions.shape), self.batch.actions)

    def read(self) -> Views:
        if self._views is not None:
            return self._views
        observations, values, flags = map(self._fetch, self.batch.out[:3])
        views = Views(
            self._handed_out(observations[Moment.CURRENT]),
            self._handed_out(observations[Moment.FINAL]) if self.with_final else None,
            *self._handed_out(values),
            *self._handed_out(flags),
            self._ones(),
        )  # type: ignore[call-arg]
        if self.batch.settings.portfolio:
            legs = dict(zip(LegValue, self._handed_out(self._fetch(self.batch.out.legs)), strict=True))
            views = views._replace(
                position=legs[LegValue.WEIGHT],
                final_position=legs[LegValue.FINAL_WEIGHT],
                leg_reward=legs[LegValue.REWARD],
            )
        if not self.copy and self._in_place:
            self._views = views
        return views

    def _check(self, shape: tuple[int, ...], numeric: bool, dtype: Any) -> None:
        envs, wanted = self.batch.envs, tuple(self.batch.actions.shape)
        if self.batch.settings.portfolio:
            if shape != wanted or not numeric:
                raise InputError(
                    f"The actions must be weights of shape {wanted}, envs by symbols, not {dtype} of {shape}."
                )
        elif shape not in ((envs,), (envs, 1)) or not numeric:
            raise InputError(f"The actions must be {envs} numbers, one for each env, not {dtype} of shape {shape}.")

    @property
    def _in_place(self) -> bool:
        """Whether `_fetch` gives the kernel's own memory."""
        return self.batch.device.name == "cpu"

    def _fetch(self, array: Array) -> Any:
        fetched = self.batch.device.get(array)
        if self.batch.out.fault[0]:  # the copy has waited for the kernel, so a fault need not be left for later
            self.batch.check()
        return fetched

    def _handed_out(self, array: Any) -> Any:
        return array.copy() if self.copy and self._in_place else array

    def _ones(self) -> Any:
        return np.ones(self.batch.envs, bool)
