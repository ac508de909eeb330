"""Looks up the trading conditions at a bar: which rules are on, events, halts, locked prices and leverage."""

from tradesim.compiler.jit import rule
from tradesim.engine.legs import rules_of
from tradesim.engine.types import Event, Group, Leg, Market, Rules, Variant


@rule
def is_on(group: Group, variant: Variant, rules: Rules) -> bool:
    """Return whether a group of trading rules is both compiled into the kernel and switched on for the symbol."""
    return variant.groups & rules.groups & group != 0


@rule
def has_event(event: Event, variant: Variant, market: Market, leg: Leg) -> bool:
    """Return whether the bar after the leg's decision has this event."""
    return is_on(Group.EVENTS, variant, rules_of(market, leg)) and market.extras[leg.row + 1].events & event != 0


@rule
def is_locked(variant: Variant, market: Market, rules: Rules, row: int, units: float) -> bool:
    """Return whether the price is locked at its daily limit against buying these units, or selling them if negative."""
    return is_on(Group.BROKER, variant, rules) and market.extras[row].locked * units > 0.0


class BasicVariant(Variant):
    """A variant with no group of optional rules. It compiles sooner, because the compiler never reads those rules."""

    ALWAYS_FALSE = (is_on, has_event, is_locked)


@rule
def is_halted(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Return whether nothing can fill in this bar, because trading is halted or the session is closed."""
    return is_on(Group.HALTS, variant, rules) and market.halted[row]


@rule
def cannot_exit(variant: Variant, market: Market, leg: Leg) -> bool:
    """Return whether the bar after the leg's decision is halted, or locked against closing the position."""
    rules = rules_of(market, leg)
    row = leg.row + 1
    return is_halted(variant, market, rules, row) or is_locked(variant, market, rules, row, -leg.position.units)


@rule
def uses_limits(variant: Variant, rules: Rules) -> bool:
    """Return whether the policy's orders are limit orders."""
    return is_on(Group.BROKER, variant, rules) and rules.uses_limits != 0


@rule
def price_factor(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    """Return the adjusted price over the real price at this row. Lots, ticks and per-unit fees apply to real ones."""
    return market.extras[row].factor if is_on(Group.EVENTS, variant, rules) else 1.0


@rule
def leverage(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    """Return the value of a target of 1 decided at this row, as a multiple of equity. It is 1 without `vol_target`."""
    return market.extras[row].leverage if is_on(Group.EXTRAS, variant, rules) else 1.0


@rule
def must_wait(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Return whether an order decided at this row meets a halt, or cannot be sized for want of a volatility estimate.

    The position then keeps its old target, so the next decision places the order again or replaces it.
    """
    return is_halted(variant, market, rules, row + 1) or leverage(variant, market, rules, row) == 0.0
