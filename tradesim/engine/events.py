"""Makes the fills for events between a close and the next open: a dividend, a futures roll, or a session's end.

Prices are back-adjusted, so dividends and rolls leave no gap in them. Instead, they change the number of adjusted units
that a holding amounts to, and the difference is settled in cash at the close.
"""

from tradesim.compiler.jit import rule
from tradesim.engine.conditions import has_event, is_locked
from tradesim.engine.costs import market_order_price, order_fee
from tradesim.engine.execution import execute_exit
from tradesim.engine.legs import exit_order, new_leg, no_fill, rules_of
from tradesim.engine.types import Event, Fill, Leg, Market, Reason, Variant


@rule
def event_fill(variant: Variant, market: Market, leg: Leg) -> Fill:
    """Return the fill that a dividend, a futures roll or a session's end causes in a position before the next open.

    The fill is priced at the current close. Its reason is `Reason.NONE` if there is no such event.
    """
    rules = rules_of(market, leg)
    held = leg.position.units
    close = market.bars[leg.row].close
    units_after = held * market.extras[leg.row + 1].units_kept
    session_ended = has_event(Event.NEW_SESSION, variant, market, leg)
    must_sell = session_ended and not is_locked(variant, market, rules, leg.row, -held)

    if must_sell or has_event(Event.ROLL, variant, market, leg):
        # A leg trades in the bar after its row, so this one trades in the decision's own bar.
        earlier_leg = new_leg(leg.symbol, leg.row - 1, leg.order.target, leg.position)
        sale = execute_exit(variant, market, earlier_leg, exit_order(Reason.SESSION_END, close))
        if must_sell:  # this close was not known to be the last, so no decision has used that knowledge
            return sale
        # A roll pays to close the old contract and to open the new one.
        price = market_order_price(variant, market, leg, units_after, close)
        fee = sale.fee + order_fee(variant, market, leg, abs(units_after), price, False)
        slippage = sale.slippage + abs(units_after * (price - close)) * rules.multiplier
        return Fill(Reason.ROLL, 0.0, close, close, fee, slippage, units_after, False, 0.0)

    if has_event(Event.DIVIDEND, variant, market, leg):
        return Fill(Reason.DIVIDEND, 0.0, close, close, 0.0, 0.0, units_after, False, 0.0)
    return no_fill(0.0)
