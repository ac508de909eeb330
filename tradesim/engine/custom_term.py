"""Calls the user's `reward_fn` from inside a kernel. `custom_reward.py` prepares the function for that."""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import overload

from tradesim.compiler.jit import RULE_OPTIONS
from tradesim.engine.types import Variant


class RewardStep(NamedTuple):
    """The step that a `reward_fn` is given. Each field is a float, and money is a fraction of the decision's equity."""

    bar_return: float  # of the account, after costs
    market_return: float  # from close to close; in a portfolio, the symbols' mean
    volatility: float  # the volatility unit (ATR over close), as known at the decision
    costs: float  # fees, slippage, borrowing and funding
    turnover: float  # the value traded
    position: float  # the target held at the close; in a portfolio, the net weight
    exposure: float  # the value held at the close, long or short
    holding_time: float  # bars since the position was taken; in a portfolio, the mean weighted by value
    drawdown: float  # from the episode's peak: 0.1 is 10% below it
    worst_drawdown: float  # of the episode so far
    equity: float  # in money
    done: float  # 1 in an episode's last step


def as_parts(value: Any) -> tuple[float, float]:
    """Return a `reward_fn`'s result as a term's two parts: one to be squashed, and one to be paid as it is."""
    return value if isinstance(value, tuple) else (0.0, value)


@overload(as_parts, jit_options=RULE_OPTIONS, strict=False)
def _compile_as_parts(value: Any) -> Any:
    if isinstance(value, types.BaseTuple):
        return lambda value: (1.0 * value[0], 1.0 * value[1])
    return lambda value: (0.0, 1.0 * value)


def call_reward_fn(variant: Variant, step: RewardStep) -> tuple[float, float]:
    """Return the two parts of the user's reward for a step. The second is NaN if the function raises.

    This body runs only in the CUDA simulator. The CPU's version is below, and the GPU's is in `cuda.py`.
    """
    try:
        return as_parts(vars(type(variant))["reward_fn"](step))
    except Exception:
        return 0.0, math.nan


@overload(call_reward_fn, jit_options=RULE_OPTIONS, strict=False, target="cpu")
def _compile_call_for_cpu(variant: Any, step: Any) -> Any:
    """Return the CPU's version of `call_reward_fn`.

    It catches exceptions, since one on a worker thread would be lost, with the rest of that thread's envs.
    """
    reward_fn: Any = getattr(variant.instance_class, "reward_fn", None)
    if reward_fn is None:
        return lambda variant, step: (0.0, 0.0)

    def parts_or_nan(variant: Variant, step: RewardStep) -> tuple[float, float]:
        try:
            return as_parts(reward_fn(step))
        except Exception:
            return 0.0, math.nan

    return parts_or_nan
