"""Checks the arguments that Gymnasium defines: seeds, reset options and the autoreset mode."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from tradesim.errors import InputError, suggest


def check_reset_options(options: dict[str, Any] | None, known: tuple[str, ...]) -> dict[str, Any]:
    """Return the options of a `reset` call as a dict, and raise `InputError` if one of them is not `known`."""
    for name in options or {}:
        if name not in known:
            hint = suggest(str(name), known) or f" It takes {' and '.join(known)}."
            raise InputError(f"reset has no option {name!r}.{hint} Settings are given when the env is made.")
    return options or {}


def parse_seeds(seed: Any, num_envs: int) -> int | list[int | None] | None:
    """Return a vector env's `seed` as None, one integer, or a list with an entry for each env. Refuse anything else."""
    if isinstance(seed, list | tuple) or np.ndim(seed) == 1:
        if len(seed) == num_envs and all(map(_is_seed, seed)):
            return [_as_int(each) for each in seed]
    elif _is_seed(seed):
        return _as_int(seed)
    raise InputError(f"Bad seed {seed!r:.80}: give a whole number, 0 or more, or a list of one for each env.")


def _is_seed(seed: Any) -> bool:
    """Return whether the value is None or a whole number of 0 or more."""
    if seed is None:
        return True
    return isinstance(seed, int | np.integer) and not isinstance(seed, bool) and bool(seed >= 0)


def _as_int(seed: Any) -> int | None:
    return None if seed is None else int(seed)


def parse_autoreset_mode(given: AutoresetMode | str) -> AutoresetMode:
    """Return Gymnasium's autoreset mode, given as its enum member or by a name such as "SameStep" or "same_step"."""
    name = str(given).replace("_", "").lower()
    for mode in AutoresetMode:
        if given == mode or name == mode.value.lower():
            return mode
    raise InputError(f"Bad setting autoreset_mode = {given!r}: choose NextStep, SameStep or Disabled.")
