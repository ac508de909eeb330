"""When a portfolio rebalances, and the weight that each of its targets stands for."""

from typing import Any

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import leverage
from tradesim.engine.types import Market, Rules, Variant

ROUNDING = 1e-12  # a change of weight this small is no order, and pays no fixed fee
MAX_TARGET = 1e100  # past this, a sum of weights could overflow


@rule
def is_due(rules: Any, elapsed: Any, scheduled: Any) -> Any:
    """Return whether a portfolio rebalances `elapsed` time indices into its episode. It also works on arrays.

    `scheduled` is the calendar's flag for that time. An episode's first decision always counts.
    """
    since_rebalance = elapsed % rules.rebalance_bars if rules.rebalance_bars else elapsed
    return (since_rebalance == 0) | (scheduled != 0)


@rule
def equal_share(rules: Any, listed: Any) -> Any:
    """Return one symbol's equal share among those `listed`: of `vol_target` if it is set, and else of `max_gross`."""
    return (1.0 if rules.sized_by_risk else rules.max_gross) / listed


@rule
def target_of_share(rules: Any, listed: Any) -> Any:
    """Return the target that asks for one equal share of a portfolio with this many listed symbols."""
    return 1.0 if rules.sized_by_risk else equal_share(rules, listed)


@rule
def weight_of_target(variant: Variant, market: Market, rules: Rules, time_index: int, row: int) -> float:
    """Return the weight that a target of 1 stands for: 1, or under `vol_target` an equal share of the risk."""
    if not rules.sized_by_risk:
        return 1.0
    return equal_share(rules, market.calendar[time_index].listed) * leverage(variant, market, rules, row)


@rule
def clip_weight(weight: float, rules: Rules) -> float:
    """Return the weight cut to the limits that `max_weight`, `max_leverage` and `long_only` set for one symbol."""
    return min(max(weight, rules.min_weight), rules.max_weight)


@rule
def gross_scale(asked: float, kept: float, rules: Rules) -> float:
    """Return the factor that fits the gross weight `asked` for into what the legs `kept` leave of `max_gross`."""
    headroom = max(rules.max_gross - kept, 0.0)
    return headroom / asked if asked > headroom + ROUNDING else 1.0
