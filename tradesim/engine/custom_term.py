"""Calls the user's reward function, `reward_fn`, from inside the simulator's compiled step.

`custom_reward.py` prepares the function for that.
"""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import overload

from tradesim.compiler.jit import RULE_OPTIONS
from tradesim.engine.types import Variant


class RewardStep(NamedTuple):
    """The argument of a user's `reward_fn`, which describes one step of the account.

    Every field is a float. Costs, turnover and exposure are fractions of the equity at the start of the step.
    """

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
    """Return a `reward_fn`'s result as a pair: a part to be bounded by tanh, and a part to be added unchanged.

    A single number becomes `(0, value)`.
    """
    return value if isinstance(value, tuple) else (0.0, value)


@overload(as_parts, jit_options=RULE_OPTIONS, strict=False)
def _compile_as_parts(value: Any) -> Any:
    if isinstance(value, types.BaseTuple):
        return lambda value: (1.0 * value[0], 1.0 * value[1])
    return lambda value: (0.0, 1.0 * value)


def call_reward_fn(variant: Variant, step: RewardStep) -> tuple[float, float]:
    """Call the user's `reward_fn`, and return its reward as a part to be bounded by tanh and a part to add as is.

    The second part is NaN if the function raises. Only compiled code can call this, through the CPU overload below or
    the GPU overload in `cuda.py`.
    """
    raise NotImplementedError


@overload(call_reward_fn, jit_options=RULE_OPTIONS, strict=False, target="cpu")
def _compile_call_for_cpu(variant: Any, step: Any) -> Any:
    """Return the CPU implementation of `call_reward_fn`, which calls the user's reward function.

    An exception becomes a NaN reward. If it were not caught, a worker thread would silently skip its remaining envs.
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
