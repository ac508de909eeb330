"""Launches the step on a GPU, one thread to an env. Every call into numba-cuda is in this file."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numba import config, cuda

from tradesim.engine.kinds import episodes_of
from tradesim.engine.reward import pay
from tradesim.engine.tables import Array, Market, Output, State, Value, Variant

SIMULATED = bool(config.ENABLE_CUDASIM)
BLOCK = 128


@cache
def kernels(variant: Variant) -> tuple[Any, Any]:
    step_env, reset_env, _ = episodes_of(variant)

    @cuda.jit
    def step_cuda(market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
        env = cuda.grid(1)
        if env < len(actions):
            step_env(variant, env, market, spans, autoreset, actions, state, out)
            pay(market, out.terms, env, env + 1, out.values[Value.REWARD])

    @cuda.jit
    def reset_cuda(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
        env = cuda.grid(1)
        if env < requests.size:
            reset_env(variant, env, market, spans, requests, state, out)

    return step_cuda, reset_cuda


@cache
def one_thread_kernel(rule: Callable[..., None]) -> Any:
    """A rule over a few numbers, run where they live so that the host need not wait for them."""
    return cuda.jit(rule)


def missing_gpu() -> str | None:
    """Why numba-cuda sees no GPU, or None when it sees one."""
    if cuda.is_available():
        return None
    # Without an error from the driver, what is missing is the compiler.
    return " ".join(str(cuda.cuda_error() or "NVVM is missing; install tradesim with its cuda extra").split()[:16])


def gpu_name() -> str:
    name = "CUDA simulator" if SIMULATED else cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else name


def select_gpu(index: int) -> None:
    if not SIMULATED:
        cuda.select_device(index)


def borrow(tensor: Any) -> Array:
    """A kernel's view of a torch tensor, with no copy. The simulator's memory is the host's."""
    return tensor.numpy() if SIMULATED else cuda.as_cuda_array(tensor, sync=False)


@cache
def foreign_stream(handle: int) -> Any:
    return cuda.external_stream(handle) if handle else 0  # 0 is the default stream in both libraries


class Cuda:
    """The market, the state and the outputs stay on the GPU."""

    name = "cuda"
    state_order: Literal["C", "F"] = "F"  # neighbouring threads read neighbouring addresses

    def stream(self) -> Any:
        return 0

    def put(self, array: np.ndarray) -> Array:
        # Given a stream, the array would remember it, and use it for later copies meant for the default stream.
        on_device = cuda.to_device(array)
        self.wait()  # later work may be on another stream
        return on_device

    def mailbox(self, size: int) -> Array:
        """Host memory that kernels can write, so that the host can look at it without waiting for them."""
        box = np.empty(size, np.int64) if SIMULATED else cuda.mapped_array(size, np.int64)
        box[:] = 0
        return box

    def get(self, array: Array) -> np.ndarray:
        self.wait()
        return array.copy_to_host()

    def write(self, values: np.ndarray, array: Array) -> None:
        array.copy_to_device(values, stream=self.stream())

    def wait(self) -> None:
        cuda.synchronize()

    def launch(self, kernel: Any, threads: int, *buffers: Any) -> None:
        block = min(threads, BLOCK)
        kernel[-(-threads // block), block, self.stream()](*buffers)

    def run_once(self, rule: Callable[[Array], None], array: Array) -> None:
        self.launch(one_thread_kernel(rule), 1, array)

    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        # Fixed to these buffers' types, which would otherwise be worked out again at each launch.
        return partial(self.launch, kernels(variant)[0].specialize(*buffers), envs, *buffers)

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        return partial(self.launch, kernels(variant)[1], envs, *buffers)


# Small batches and the one-thread kernels are small on purpose.
config.CUDA_LOW_OCCUPANCY_WARNINGS = False
