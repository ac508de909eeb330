"""Steps and resets a batch of envs on a GPU. The files named `cuda*.py` hold all the simulator's numba-cuda calls.

A step has one thread for each env of a single symbol, and a team with a thread for each symbol of a portfolio.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numba import cuda, types
from numba.cuda.extending import typeof_impl
from numba.extending import intrinsic, overload

from tradesim.compiler import enums
from tradesim.compiler.jit import RULE_OPTIONS, cached, rule
from tradesim.engine.all_actions import Outcomes, try_action
from tradesim.engine.buffers import Output, State, Value
from tradesim.engine.cuda_launch import Card, Launch
from tradesim.engine.cuda_team import team_number, team_size_for
from tradesim.engine.custom_reward import not_compiled_for_gpu
from tradesim.engine.custom_term import as_parts, call_reward_fn
from tradesim.engine.kinds import env_rules
from tradesim.engine.reward import sum_rewards
from tradesim.engine.team import leads_team, wait_for_team
from tradesim.engine.types import Array, Market, Variant

MAX_ERROR_WORDS = 16  # that are quoted from the driver's message

enums.register_types(typeof_impl)


@overload(call_reward_fn, jit_options=RULE_OPTIONS, strict=False, target="cuda")
def _compile_call_for_gpu(variant: Any, step: Any) -> Any:
    """Return the GPU implementation of `call_reward_fn`, which calls the user's reward function.

    An exception in that function becomes a NaN reward, as on the CPU. If it were not caught, it would silently abort
    the env's step.
    """
    reward_fn: Any = getattr(variant.instance_class, "reward_fn", None)
    if reward_fn is None:
        return lambda variant, step: (0.0, 0.0)

    @intrinsic
    def parts_or_nan(typing: Any, step: Any = None) -> Any:
        """Call the user's `reward_fn`, giving NaN if it raises. CUDA has no `try`, so the call's status is checked."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            callee = context.compile_subroutine(builder, lambda step: as_parts(reward_fn(step)), signature)
            status, parts = context.call_internal_no_propagate(builder, callee.fndesc, signature, arguments)
            return builder.select(status.is_error, parts.type([0.0, math.nan]), parts)

        return types.UniTuple(types.float64, 2)(step), generate

    return lambda variant, step: parts_or_nan(step)


def cuda_kernel(function: Any, variant: Sequence[object] = ()) -> Any:
    """Return the function as a CUDA kernel that is cached on disk. `variant` is as for `compiled`."""
    return cached(cuda.jit, function, variant)


@cache
def cuda_env_step(variant: Variant) -> Callable[..., None]:
    """Return the function by which a CUDA kernel steps one env. It takes the env's index and `Batch.step_arguments`."""
    step_env = env_rules(variant).step

    @rule
    def step(env: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
        step_env(variant, env, market, spans, autoreset, actions, state, out)
        wait_for_team()
        if leads_team():
            sum_rewards(market, out.terms, env, env + 1, out.values[Value.REWARD])

    return step


class Kernels(NamedTuple):
    """The CUDA kernels that step and reset a batch of envs, and that find the result of every action."""

    step: Any
    reset: Any
    try_actions: Any


@cache
def kernels(variant: Variant) -> Kernels:
    """Return the CUDA kernels for these compile options. Each is compiled when it is first used."""
    step_env = cuda_env_step(variant)
    reset_env = env_rules(variant).reset

    def step_cuda(market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
        env = team_number()
        if env < len(actions):
            step_env(env, market, spans, autoreset, actions, state, out)

    def reset_cuda(market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
        env = team_number()
        if env < requests.size:
            reset_env(variant, env, market, spans, requests, state, out)

    def try_actions_cuda(market: Market, state: State, out: Outcomes) -> None:
        outcome = team_number()
        if outcome < out.rewards.size:
            try_action(variant, outcome, market, state, out)
            sum_rewards(market, out.terms, outcome, outcome + 1, out.rewards)

    return Kernels(*(cuda_kernel(function, variant) for function in (step_cuda, reset_cuda, try_actions_cuda)))


@cache
def one_thread_kernel(function: Callable[..., None]) -> Any:
    """Return the function as a CUDA kernel, to update a small device array without a host synchronisation."""
    return cuda_kernel(function)


def missing_gpu() -> str | None:
    """Return why numba-cuda sees no GPU, or None if it sees one."""
    if cuda.is_available():
        return None
    # Without an error from the driver, what is missing is the compiler.
    error = cuda.cuda_error() or "NVVM is missing; install tradesim with its cuda extra"
    return " ".join(str(error).split()[:MAX_ERROR_WORDS])


def gpu_name() -> str:
    """Return the model name of the GPU in use."""
    with Card().current():
        name = cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else name


def borrow(tensor: Any) -> Array:
    """Return a view of a torch tensor's memory that a CUDA kernel can take."""
    return cuda.as_cuda_array(tensor, sync=False)


@cache
def _foreign_stream(handle: int) -> Any:
    """Return numba-cuda's object for the stream that has this driver handle."""
    return cuda.external_stream(handle) if handle else 0


class Cuda:
    """The GPU backend of a batch of envs, which allocates their arrays and launches their kernels.

    The market data, the envs' state and their outputs all stay in GPU memory.
    """

    name = "cuda"
    state_order: Literal["C", "F"] = "F"  # neighbouring threads read neighbouring addresses

    def __init__(self) -> None:
        self.card = Card()  # whichever thread calls this device later, its work goes to this card
        self._launches: dict[tuple[Any, int], Callable[[], None]] = {}

    def stream(self) -> int:
        """Return the driver's handle of the stream that kernels are launched on. 0 is the default stream."""
        return 0

    def put(self, array: np.ndarray) -> Array:
        with self.card.current():
            # Given a stream, the array would remember it, and use it for later copies meant for the default stream.
            on_device = cuda.to_device(array)
        self.wait()  # later work may be on another stream
        return on_device

    def mailbox(self, size: int) -> Array:
        with self.card.current():
            box = cuda.mapped_array(size, np.int64)
        box[:] = 0
        return box

    def get(self, array: Array) -> np.ndarray:
        self.wait()
        with self.card.current():
            return array.copy_to_host()

    def write(self, values: np.ndarray, array: Array) -> None:
        with self.card.current():
            array.copy_to_device(values, stream=_foreign_stream(self.stream()))

    def wait(self) -> None:
        with self.card.current():
            cuda.synchronize()

    def launcher(self, kernel: Any, teams: int, *buffers: Any, team_size: int = 1) -> Callable[[], None]:
        """Return a function that launches the kernel on these buffers, with at least this many teams of threads."""
        return Launch(self.card, kernel, teams, team_size, buffers, lambda: self.stream())

    def run_once(self, rule: Callable[[Array], None], array: Array) -> None:
        key = (rule, id(array))  # the launch keeps the array alive, so its id is never reused
        if key not in self._launches:
            self._launches[key] = self.launcher(one_thread_kernel(rule), 1, array)
        self._launches[key]()

    def stepper(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        market, *_ = buffers
        team_size = team_size_for(market.rules.size) if variant.portfolio else 1
        try:
            return self.launcher(kernels(variant).step, envs, *buffers, team_size=team_size)
        except Exception as error:
            refusal = not_compiled_for_gpu(variant, error)
            if refusal:
                raise refusal from None
            raise

    def resetter(self, variant: Variant, envs: int, *buffers: Any) -> Callable[[], None]:
        return self.launcher(kernels(variant).reset, envs, *buffers)

    def action_trier(self, variant: Variant, outcomes: int, *buffers: Any) -> Callable[[], None]:
        return self.launcher(kernels(variant).try_actions, outcomes, *buffers)
