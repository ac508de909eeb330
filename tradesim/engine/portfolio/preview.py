"""Computes, without trading, the portfolio weights that a policy's targets would give after position limits."""

import math
from functools import cache
from typing import Any

from tradesim.compiler.jit import compiled
from tradesim.engine.ledger import VolState
from tradesim.engine.portfolio.limits.stage import limit_weights
from tradesim.engine.portfolio.weights import clip_weight, gross_scale, weight_of_target
from tradesim.engine.types import Array, Market, Variant, Worksheet


@cache
def preview_kernel(variant: Variant) -> Any:
    """Return the kernel that turns a policy's targets into portfolio weights, for these compile options."""

    @compiled(variant, _nrt=False)
    def preview_weights(
        market: Market, time_index: int, targets: Array, kept: Array, per_target: Array, weights: Array
    ) -> None:
        """Convert a policy's `targets` to portfolio weights within the position limits, and write them into `weights`.

        `per_target` gets each symbol's weight for a target of 1, before the limits. A symbol with a NaN target is not
        traded, and its current weight, given in `kept`, uses up part of the gross exposure limit.
        """
        gross_asked = 0.0
        gross_kept = 0.0
        for symbol in range(market.rules.size):
            row = market.rows[time_index, symbol]
            rules = market.rules[symbol]
            if row < 0:
                per_target[symbol] = weights[symbol] = 0.0
                continue
            per_target[symbol] = weight_of_target(variant, market, rules, time_index, row)
            if math.isnan(targets[symbol]):
                weights[symbol] = math.nan
                gross_kept += abs(kept[symbol])
            else:
                weights[symbol] = clip_weight(targets[symbol] * per_target[symbol], rules)
                gross_asked += abs(weights[symbol])
        scale = gross_scale(gross_asked, gross_kept, market.rules[0])
        for symbol in range(market.rules.size):
            weights[symbol] *= scale

    return preview_weights


@cache
def limits_kernel(variant: Variant) -> Any:
    """Return the kernel that turns targets into weights under limits on the whole portfolio, as the step does."""

    @compiled(variant, _nrt=False)
    def preview_limits(market: Market, time_index: int, targets: Array, state: VolState, sheet: Worksheet) -> VolState:
        """Write the weights to order into `sheet.wanted`, and return what `portfolio_vol` would remember."""
        _, new_state = limit_weights(variant, market, time_index, targets, state, sheet)
        return new_state

    return preview_limits
