"""Lets several GPU threads, called a team, share the symbols of one portfolio while they all run the same rules.

Each thread passes over its `own_symbols`, and the team then combines what its threads added up:

    gross = 0.0
    for symbol in own_symbols(symbols):
        gross += abs(weights[symbol])
    gross = team_sum(gross)

So every thread gets the same account-wide values, and takes the same branches. A thread may touch only its own symbols'
state, and every thread of a team must reach each of the calls below.

On a CPU, a team is one thread. So the functions here do nothing, and compile to nothing. `cuda_team.py` has the GPU's.
"""

from typing import Any

from tradesim.compiler.jit import rule, rule_by_types


def _on_cpu(function: Any) -> Any:
    """Let CPU kernels call the function, and leave its GPU version to be defined apart."""
    rule_by_types(function)(lambda *_: function)
    return function


@_on_cpu
def own_symbols(symbols: int) -> range:
    """Return those of a portfolio's `symbols` symbols that the calling thread works on."""
    return range(symbols)


@_on_cpu
def leads_team() -> bool:
    """Return True in exactly one thread of a team, which does whatever must be done only once."""
    return True


@_on_cpu
def wait_for_team() -> None:
    """Wait until all the team's threads have come this far. Call it before changing a value that they all read."""


@_on_cpu
def team_sum(value: Any) -> Any:
    """Return the sum of the values that the team's threads give."""
    return value


@_on_cpu
def team_max(value: Any) -> Any:
    """Return the greatest of the values that the team's threads give. None may be NaN."""
    return value


@_on_cpu
def team_bits(bits: int) -> int:
    """Return the bits that are set in any of the integers that the team's threads give."""
    return bits


@rule
def team_any(flag: bool) -> bool:
    """Return whether any of the team's threads gives True."""
    return team_bits(1 if flag else 0) != 0


@rule
def counted_once(value: float) -> float:
    """Return the value in one thread of a team, and 0 in the others, as the start of a sum that `team_sum` will end."""
    return value if leads_team() else 0.0
