"""Passes actions and results between a vector env's caller and its batch's buffers, as NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np

from tradesim.engine import devices
from tradesim.engine.batch import Batch, Device
from tradesim.engine.buffers import Flag, LegValue, Moment, Value
from tradesim.engine.types import Array
from tradesim.errors import InputError

NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, integers and floats


class Results(NamedTuple):
    """What the latest step or reset gave, as NumPy arrays or torch tensors whose first axis is the env.

    The `final_` fields belong to an episode that has just ended, and are valid only where `done` is true.
    """

    observation: Any  # (envs, values) float32; a portfolio's is (envs, symbols, values)
    final_observation: Any  # None unless envs restart in the step that ends them
    reward: Any  # (envs,)
    leg_reward: Any  # (envs, symbols) in a portfolio, and otherwise None
    equity: Any  # (envs,)
    final_equity: Any  # (envs,)
    position: Any  # (envs,) targets; a portfolio's is (envs, symbols) weights
    final_position: Any  # the same shape as `position`
    shortfall: Any  # (envs,) money that a ruined account could not pay
    terminated: Any  # (envs,) bool
    truncated: Any  # (envs,) bool
    done: Any  # (envs,) bool: terminated or truncated
    all_envs: Any  # (envs,) bool, all true: Gymnasium's mask for an `info` entry that every env has


class NumpyAdapter:
    """Writes the caller's actions into a batch of envs, and reads its results out as NumPy arrays.

    Unless `copy` is set, results on the CPU are views of the batch's buffers, which the next step overwrites.
    """

    def __init__(self, batch: Batch, copy: bool, with_final: bool) -> None:
        self.batch = batch
        self.copy = copy
        self.with_final = with_final  # whether results include the last observation of an episode that has ended
        self._cached_results: Results | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or copy the adapter without its cached array views, which would lose their link to the batch."""
        return type(self), (self.batch, self.copy, self.with_final)

    @staticmethod
    def open_device(name: str) -> Device:
        """Return the device named "cpu" or "cuda", on which to allocate and step the envs that this adapter reads."""
        return devices.open_device(name)

    def write_actions(self, actions: Any) -> None:
        """Check the shape and type of the actions, and copy them to the array that the envs' next step reads."""
        try:
            actions = np.asarray(actions)
        except (TypeError, ValueError) as error:
            raise InputError(f"The actions are not an array of numbers: {error}") from None
        self._check_actions(actions.shape, actions.dtype, is_numeric=actions.dtype.kind in NUMERIC_KINDS)
        if self.batch.device.name != "cpu":
            actions = np.ascontiguousarray(actions, np.float64)
        self.batch.device.write(actions.reshape(self.batch.actions.shape), self.batch.actions)

    def read(self) -> Results:
        """Return the results of the batch's latest step or reset."""
        if self._cached_results is not None:
            return self._cached_results
        results = self._collect()
        if not self.copy and self._shares_memory:
            self._cached_results = results
        return results

    def _collect(self) -> Results:
        """Fetch the batch's output buffers, and split them into named arrays."""
        out = self.batch.out
        observations = self._fetch(out.observations)
        values = self._copy_if_needed(self._fetch(out.values))
        flags = self._copy_if_needed(self._fetch(out.flags))
        if self.batch.actions.ndim == 1:
            position = values[Value.POSITION]
            final_position = values[Value.FINAL_POSITION]
            leg_reward = None
        else:
            legs = self._copy_if_needed(self._fetch(out.legs))
            position = legs[LegValue.WEIGHT]
            final_position = legs[LegValue.FINAL_WEIGHT]
            leg_reward = legs[LegValue.REWARD]
        return Results(
            observation=self._copy_if_needed(observations[Moment.CURRENT]),
            final_observation=self._copy_if_needed(observations[Moment.FINAL]) if self.with_final else None,
            reward=values[Value.REWARD],
            leg_reward=leg_reward,
            equity=values[Value.EQUITY],
            final_equity=values[Value.FINAL_EQUITY],
            position=position,
            final_position=final_position,
            shortfall=values[Value.SHORTFALL],
            terminated=flags[Flag.TERMINATED],
            truncated=flags[Flag.TRUNCATED],
            done=flags[Flag.DONE],
            all_envs=self._all_true(),
        )

    def _check_actions(self, shape: tuple[int, ...], dtype: Any, is_numeric: bool) -> None:
        """Raise `InputError` unless the actions are numbers: one per env or, in a portfolio, per env and symbol."""
        envs = self.batch.envs
        expected = tuple(self.batch.actions.shape)
        if len(expected) == 1:
            if not is_numeric or shape not in (expected, (envs, 1)):
                raise InputError(f"The actions must be {envs} numbers, one for each env, not {dtype} of shape {shape}.")
        elif not is_numeric or shape != expected:
            raise InputError(
                f"The actions must be weights of shape {expected}, envs by symbols, not {dtype} of shape {shape}."
            )

    @property
    def _shares_memory(self) -> bool:
        """Return whether the envs run on the CPU, where outputs are read uncopied and each step overwrites them."""
        return self.batch.device.name == "cpu"

    def _fetch(self, array: Array) -> Any:
        """Return an output array of the vectorised envs in CPU memory, copying it from the GPU if it is there.

        Compiled code cannot raise, so any error that it flagged while stepping the envs is raised here.
        """
        fetched = self.batch.device.get(array)
        if self.batch.out.fault[0]:  # the copy has waited for the kernel, so a fault need not be left for later
            self.batch.check()
        return fetched

    def _copy_if_needed(self, array: Any) -> Any:
        """Return the fetched array, copied if the caller asked for results that later steps will not overwrite."""
        return array.copy() if self.copy and self._shares_memory else array

    def _all_true(self) -> Any:
        return np.ones(self.batch.envs, bool)
