"""How the GPU threads that step one env, its team, work together. A block's x axis runs over a team's threads."""

from numba import cuda

from tradesim.compiler.jit import rule


@rule
def team_number() -> int:
    """Return the number of the calling thread's team, which says which env or row it works on."""
    return cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
