"""Launches the step on a GPU, one thread to an env. Every call into numba-cuda is in this file."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from numba import config, cuda, types
from numba.cuda.extending import typeof_impl
from numba.extending import intrinsic, overload

from tradesim.compiler import enums
from tradesim.compiler.jit import RULE_OPTIONS, cached
from tradesim.engine.custom_reward import not_compiled_for_gpu
from tradesim.engine.kinds import episodes_of
from tradesim.engine.reward import _as_parts, own_reward, pay
from tradesim.engine.types import Array, Market, Output, State, Value, Variant

SIMULATED = bool(config.ENABLE_CUDASIM)
BLOCK = 128

enums.register_types(typeof_impl)


@overload(own_reward, jit_options=RULE_OPTIONS, strict=False, target="cuda")
def _compile_own_reward(variant: Any, step: Any) -> Any:
    """An exception in the `reward_fn` gives NaN, as on the CPU. Uncaught, it would end the env's step unnoticed."""
    function: Any = getattr(variant.instance_class, "reward_fn", None)
    if function is None:
        return lambda variant, step: (0.0, 0.0)

    @intrinsic
    def parts_or_nan(typing: Any, step: Any = None) -> Any:
        """CUDA code has no `try`, but each call returns a status that says whether it raised."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            callee = context.compile_subroutine(builder, lambda step: _as_parts(function(step)), signature)
            status, parts = context.call_internal_no_propagate(builder, callee.fndesc, signature, arguments)
            return builder.select(status.is_error, parts.type([0.0, math.nan]), parts)

        return types.UniTuple(types.float64, 2)(step), generate

    return lambda variant, step: parts_or_nan(step)


def _kernel(function: Any, variant: Sequence[int] = ()) -> Any:
    return cuda.jit(function) if SIMULATED else cached(cuda.jit, function, variant)


@cache
def kernels(variant: Variant) -> tuple[Any, Any]:
    step_env, reset_env, _ = episodes_of(variant)

    def step_cuda(market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
        env = cuda.grid(1)
        if env < len(actions):
            step_env(variant, env, market, spans, autoreset, actions, state, out)
            pay(market, out.terms, env, env + 1, out.values[Value.REWARD])

    def reset_cuda(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
        env = cuda.grid(1)
        if env < requests.size:
            reset_env(variant, env, market, spans, requests, state, out)

    return _kernel(step_cuda, variant), _kernel(reset_cuda, variant)


@cache
def one_thread_kernel(rule: Callable[..., None]) -> Any:
    """A rule over a few numbers, run where they live so that the host need not wait for them."""
    return _kernel(rule)


def missing_gpu() -> str | None:
    """Why numba-cuda sees no GPU, or None when it sees one."""
    if cuda.is_available():
        return None
    # Without an error from the driver, what is missing is the compiler.
    return " ".join(str(cuda.cuda_error() or "NVVM is missing; install tradesim with its cuda extra").split()[:16])


def gpu_name() -> str:
    name = "CUDA simulator" if SIMULATED else cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else name


def _own_context() -> Any:
    """That of torch's current card, which is how workers and ranks choose theirs. Left alone, numba-cuda would take
    the first card for a thread that has no context yet, and refuse to change."""
    torch = sys.modules.get("torch")
    return cuda.current_context(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else None)


class Launch:
    """A kernel with its arguments laid out once. numba-cuda does that at each launch, in far more time than a step."""

    def __init__(self, kernel: Any, blocks: int, block: int, buffers: Sequence[Any], stream: Callable[[], int]) -> None:
        from cuda.bindings import driver

        self._driver, self._context, self._stream = driver, _own_context().handle, stream
        compiled, parameters = kernel.compile(tuple(map(kernel.typeof_pyval, buffers))), list[Any]()
        for kind, buffer in zip(compiled.argument_types, buffers, strict=True):
            compiled._prepare_args(kind, buffer, 0, [], parameters)
        # Each is an address, a size or an integer, in 64 bits.
        self.values, self._buffers = np.array([getattr(each, "value", each) for each in parameters], np.int64), buffers
        self._addresses = self.values.ctypes.data + 8 * np.arange(len(self.values))
        self._function = compiled.library.get_cufunc()
        self._shape = driver.CUfunction(int(self._function.handle)), blocks, 1, 1, block, 1, 1, 0
        self._parameters = self._addresses.ctypes.data

    def __call__(self) -> None:
        driver = self._driver
        if elsewhere := int(driver.cuCtxGetCurrent()[1]) != int(self._context):  # as in another thread
            driver.cuCtxPushCurrent(self._context)
        (status,) = driver.cuLaunchKernel(*self._shape, self._stream(), self._parameters, 0)
        if elsewhere:
            driver.cuCtxPopCurrent()
        if status:
            raise RuntimeError(f"The launch of a CUDA kernel failed: {status.name}.")


def borrow(tensor: Any) -> Array:
    """A kernel's view of a torch tensor, with no copy. The simulator's memory is the host's."""
    return tensor.numpy() if SIMULATED else cuda.as_cuda_array(tensor, sync=False)


@cache
def _foreign_stream(handle: int) -> Any:
    return cuda.external_stream(handle) if handle else 0


class Cuda:
    """The market, the state and the outputs stay on the GPU."""

    name = "cuda"
    state_order: Literal["C", "F"] = "F"  # neighbouring threads read neighbouring addresses

    def __init__(self) -> None:
        self._launches: dict[tuple[Any, int], Callable[[], None]] = {}
        if not SIMULATED:
            _own_context()

    def stream(self) -> int:
        """The driver's handle. 0 is the default stream."""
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
        array.copy_to_device(values, stream=_foreign_stream(self.stream()))

    def wait(self) -> None:
        cuda.synchronize()

    def launcher(self, kernel: Any, threads: int, *buffers: Any) -> Callable[[], None]:
        blocks = -(-threads // (block := min(threads, BLOCK)))
        if SIMULATED:
            return partial(self.simulate, kernel, blocks, block, buffers)
        return Launch(kernel, blocks, block, buffers, lambda: self.stream())

    def simulate(self, kernel: Any, blocks: int, block: int, buffers: Sequence[Any]) -> None:
        kernel[blocks, block, self.stream()](*buffers)

    def run_once(self, rule: Callable[[Array], None], array: Array) -> None:
        if (key := (rule, id(array))) not in self._launches:  # which keeps the array, and so its id
            self._launches[key] = self.launcher(one_thread_kernel(rule), 1, array)
        self._launches[key]()

    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        try:
            return self.launcher(kernels(variant)[0], envs, *buffers)
        except Exception as error:
            if refusal := not_compiled_for_gpu(variant, error):
                raise refusal from None
            raise

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        return self.launcher(kernels(variant)[1], envs, *buffers)
