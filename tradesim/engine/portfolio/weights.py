"""When a portfolio's decision counts, and the weight that each of its targets stands for."""

from typing import Any

import numpy as np

from tradesim.compiler.jit import rule
from tradesim.engine import orders
from tradesim.engine.types import Market, Rules, Variant

ROUNDING = 1e-12  # of a weight: a difference this small is no order, and pays no fixed fee


@rule
def is_due(rules: Any, elapsed: Any, scheduled: Any) -> Any:
    """Whether a decision counts, this many slots into its episode. It also takes arrays of slots."""
    return (elapsed % rules.rebalance_bars == 0) | (scheduled != 0)


@rule
def equal_share(rules: Any, listed: Any) -> Any:
    """Of `vol_target` if there is one, and otherwise of `max_gross`."""
    return (1.0 if rules.sized_by_risk else rules.max_gross) / listed


@rule
def target_of_share(rules: Any, listed: Any) -> Any:
    """The target that asks for one equal share."""
    return 1.0 if rules.sized_by_risk else equal_share(rules, listed)


@rule
def weight_of_target(variant: Variant, market: Market, rules: Rules, slot: int, row: int) -> float:
    """Of a target of 1."""
    if not rules.sized_by_risk:
        return 1.0
    return equal_share(rules, market.slots[slot].listed) * orders.leverage(variant, market, rules, row)


@rule
def limited(weight: float, rules: Rules) -> float:
    return min(max(weight, rules.least_weight), rules.most_weight)


@rule
def fitting(asked: float, kept: float, rules: Rules) -> float:
    """The factor that brings the gross weight `asked` for within `max_gross`, beside that of the legs `kept`."""
    headroom = max(rules.max_gross - kept, 0.0)
    return headroom / asked if asked > headroom + ROUNDING else 1.0


def weights_of(variant: Variant, market: Market, slot: int, targets: np.ndarray) -> np.ndarray:
    """What the step will order, if no leg that it keeps holds anything."""
    weights = np.zeros(len(targets))
    for symbol in np.flatnonzero(market.rows[slot] >= 0):
        rules, row = market.rules[symbol], market.rows[slot, symbol]
        weights[symbol] = limited(targets[symbol] * weight_of_target(variant, market, rules, slot, row), rules)
    return weights * fitting(np.nansum(np.abs(weights)), 0.0, market.rules[0])
