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
    """Return whether this event, such as a dividend, occurs in the symbol's next bar, `leg.row + 1`."""
    return is_on(Group.EVENTS, variant, rules_of(market, leg)) and market.extras[leg.row + 1].events & event != 0


@rule
def is_locked(variant: Variant, market: Market, rules: Rules, row: int, units: float) -> bool:
    """Return whether a daily price limit blocks this trade: limit-up for a buy, or limit-down if `units` < 0."""
    return is_on(Group.BROKER, variant, rules) and market.extras[row].locked * units > 0.0


class BasicVariant(Variant):
    """Kernel compile options with all optional trading rules off, so that their code is skipped and compiles sooner."""

    ALWAYS_FALSE = (is_on, has_event, is_locked)


@rule
def is_halted(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Return whether nothing can fill in this bar, because trading is halted or the session is closed."""
    return is_on(Group.HALTS, variant, rules) and market.halted[row]


@rule
def cannot_exit(variant: Variant, market: Market, leg: Leg) -> bool:
    """Return whether a halt or a daily price limit prevents closing this symbol's position in the next bar."""
    rules = rules_of(market, leg)
    row = leg.row + 1
    return is_halted(variant, market, rules, row) or is_locked(variant, market, rules, row, -leg.position.units)


@rule
def uses_limits(variant: Variant, rules: Rules) -> bool:
    """Return whether the policy's orders are limit orders."""
    return is_on(Group.BROKER, variant, rules) and rules.uses_limits != 0


@rule
def price_factor(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    """Return the ratio of adjusted to unadjusted price at this bar.

    Lot sizes, tick sizes and per-unit fees are defined in unadjusted terms, and are converted with this ratio.
    """
    return market.extras[row].factor if is_on(Group.EVENTS, variant, rules) else 1.0


@rule
def leverage(variant: Variant, market: Market, rules: Rules, row: int) -> float:
    """Return the leverage that volatility targeting applies to a position chosen at this bar, or 1 if it is off."""
    return market.extras[row].leverage if is_on(Group.EXTRAS, variant, rules) else 1.0


@rule
def must_wait(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Return whether an order placed at this bar's close cannot execute in the next bar.

    That is so if the next bar is halted, or if `vol_target` has no volatility estimate yet to size the order with. The
    position is then left unchanged, and the policy's next decision can order again.
    """
    return is_halted(variant, market, rules, row + 1) or leverage(variant, market, rules, row) == 0.0
