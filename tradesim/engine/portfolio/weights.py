"""Decides when a portfolio rebalances, and converts a policy's per-symbol targets into portfolio weights."""

from typing import Any

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import leverage
from tradesim.engine.types import Limit, Market, Rules, Variant

ROUNDING = 1e-12  # a change of weight this small is no order, and pays no fixed fee
MAX_TARGET = 1e100  # past this, a sum of weights could overflow


@rule
def is_due(rules: Any, elapsed: Any, scheduled: Any) -> Any:
    """Return whether a portfolio rebalances `elapsed` bars into its episode. It also works on arrays.

    `scheduled` is nonzero if a calendar schedule, such as month-end, falls on this bar. An episode's first bar always
    rebalances.
    """
    since_rebalance = elapsed % rules.rebalance_bars if rules.rebalance_bars else elapsed
    return (since_rebalance == 0) | (scheduled != 0)


@rule
def equal_share(rules: Any, listed: Any) -> Any:
    """Return one symbol's allocation if a portfolio is split equally among `listed` symbols.

    It is the gross exposure limit divided by `listed` or, with volatility targeting, `1 / listed` of the volatility
    target.
    """
    return (1.0 if rules.sized_by_risk else rules.max_gross) / listed


@rule
def target_of_share(rules: Any, listed: Any) -> Any:
    """Return the action that a policy gives each of `listed` symbols to hold an equally weighted portfolio.

    It is the gross exposure limit divided by `listed`. With volatility targeting it is 1, since the simulator then
    divides the risk among the symbols itself.
    """
    return 1.0 if rules.sized_by_risk else equal_share(rules, listed)


@rule
def weight_of_target(variant: Variant, market: Market, rules: Rules, time_index: int, row: int) -> float:
    """Return the factor that converts a policy's target for one symbol into a portfolio weight.

    It is 1, except with `vol_target`, where it is the weight that gives the symbol an equal share of the volatility
    target.
    """
    if not rules.sized_by_risk:
        return 1.0
    return equal_share(rules, market.calendar[time_index].listed) * leverage(variant, market, rules, row)


@rule
def clip_weight(weight: float, rules: Rules) -> float:
    """Return the weight cut to the limits that `max_weight`, `min_weight`, `max_leverage` and `long_only` set."""
    return min(max(weight, rules.min_weight), rules.max_weight)


@rule
def bound_reached(weight: float, rules: Rules) -> int:
    """Return the `Limit` bit of the bound to which `clip_weight` moves this weight, or 0 if it leaves it alone."""
    if weight < rules.min_weight - ROUNDING:
        return 0 | (Limit.MAX_WEIGHT if rules.min_weight == -rules.max_weight else Limit.MIN_WEIGHT)
    return Limit.MAX_WEIGHT * (weight > rules.max_weight + ROUNDING)


@rule
def gross_scale(asked: float, kept: float, rules: Rules) -> float:
    """Return the factor, at most 1, that scales new orders' weights so that gross exposure stays within `max_gross`.

    `asked` is the gross weight of the new orders, and `kept` that of the positions which are not being traded.
    """
    headroom = max(rules.max_gross - kept, 0.0)
    return headroom / asked if asked > headroom + ROUNDING else 1.0
