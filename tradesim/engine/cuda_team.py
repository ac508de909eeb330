"""The GPU's versions of the functions in `team.py`, by which the threads that step one env work together.

A block's x axis runs over the threads of a team, and its y axis over teams. A team's size is a power of two. A team
that fits in a warp exchanges values through registers. A larger one has a block to itself, and uses its shared memory.
"""

import operator
from collections.abc import Callable
from typing import Any

from numba import cuda, types
from numba.extending import overload

from tradesim.compiler.jit import RULE_OPTIONS, rule
from tradesim.engine import team

WARP = 32  # threads
MAX_TEAM = 256  # threads. A block has enough registers for this many, whatever the kernel
# numba-cuda cannot link a function with a shared array of fixed size if two other functions call it.
_SIZED_AT_LAUNCH = 0


def team_size_for(symbols: int) -> int:
    """Return the size of the smallest team with a thread for each of these symbols, up to `MAX_TEAM`."""
    return min(1 << (symbols - 1).bit_length(), MAX_TEAM)


def shared_bytes_for(team_size: int) -> int:
    """Return the shared memory that a block needs for a team of this size, which is one 64-bit value for each warp."""
    return 8 * (team_size // WARP)


@rule
def team_number() -> int:
    """Return the number of the calling thread's team, which says which env or row it works on."""
    return cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y


@rule
def place_in_team() -> int:
    """Return the calling thread's number within its team, from 0."""
    return cuda.threadIdx.x


@rule
def _team_lanes() -> int:
    """Return a mask with a bit for each thread of the caller's warp that is in its team."""
    lanes = min(cuda.blockDim.x, WARP)
    first_lane = cuda.threadIdx.y * lanes % WARP
    return ((1 << lanes) - 1) << first_lane


def _on_gpu(function: Callable[..., Any]) -> Callable[[Any], Any]:
    """Return a decorator that registers the GPU's version of `function`, as Numba's `overload` does."""
    return overload(function, RULE_OPTIONS, strict=False, target="cuda")


@_on_gpu(team.own_symbols)
def _own_symbols(symbols: Any) -> Any:
    return lambda symbols: range(cuda.threadIdx.x, symbols, cuda.blockDim.x)


@_on_gpu(team.leads_team)
def _leads_team() -> Any:
    return lambda: cuda.threadIdx.x == 0


@_on_gpu(team.wait_for_team)
def _wait_for_team() -> Any:
    def wait() -> None:
        if cuda.blockDim.x > WARP:
            cuda.syncthreads()
        elif cuda.blockDim.x > 1:
            cuda.syncwarp(_team_lanes())

    return wait


def _reduction(combine: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    """Return the overload that combines a value from each thread of a team, and gives them all the same result."""

    def implementation(value: Any) -> Any:
        value_type = types.float64 if isinstance(value, types.Float) else types.int64

        def reduce(value: Any) -> Any:
            # In each round, pairs of threads swap values. `combine` commutes, so both get the very same bits.
            result = value_type(value)
            distance = 1
            while distance < min(cuda.blockDim.x, WARP):
                result = combine(result, cuda.shfl_xor_sync(_team_lanes(), result, distance))
                distance *= 2

            if cuda.blockDim.x > WARP:
                by_warp = cuda.shared.array(_SIZED_AT_LAUNCH, value_type)
                cuda.syncthreads()  # until every thread has read the last reduction's values
                if cuda.threadIdx.x % WARP == 0:
                    by_warp[cuda.threadIdx.x // WARP] = result
                cuda.syncthreads()
                result = by_warp[0]
                for warp in range(1, cuda.blockDim.x // WARP):
                    result = combine(result, by_warp[warp])
            return result

        return reduce

    return implementation


_on_gpu(team.team_sum)(_reduction(operator.add))
_on_gpu(team.team_max)(_reduction(max))
_on_gpu(team.team_bits)(_reduction(operator.or_))
