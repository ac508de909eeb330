"""What befalls a position between a close and the next open: a dividend, a roll, or the end of its session.

Prices are adjusted, so none of these leaves a gap in them. A dividend or a roll changes how many adjusted units the
same real ones make, and the difference is settled in cash at the close.
"""

from tradesim.compiler.jit import rule
from tradesim.engine import orders
from tradesim.engine.legs import Fill, Leg, Reason, flat, has_event, is_locked, is_on, leg_of, rules_of, worth
from tradesim.engine.types import Event, Group, Market, Position, Variant


@rule
def _after(leg: Leg, position: Position, event: Fill) -> tuple[float, Leg]:
    return event.cash, Leg(leg.decision, position, event, leg.carry, leg.order, leg.funding, leg.exit)


@rule
def overnight(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    (symbol, row, target), rules, held = leg.decision, rules_of(market, leg), leg.position
    if not is_on(Group.EVENTS, variant, rules) or held.units == 0.0:
        return cash, leg
    ends, rolls = has_event(Event.NEW_SESSION, variant, market, leg), has_event(Event.ROLL, variant, market, leg)
    ends = ends and not is_locked(variant, market, rules, row, -held.units)
    close, units, fee, slippage = market.bars[row].close, held.units * market.extras[row + 1].kept, 0.0, 0.0
    if ends or rolls:
        before = leg_of(symbol, row - 1, target, held)  # so that the sale is priced in the decision's own bar
        sale = orders.fill(variant, market, before, Reason.SESSION_END, cash, orders.at_market(0.0, close))
        if ends:  # nothing said that this close would be its last, so nothing has been decided on that knowledge
            return _after(leg, flat(), sale)
        price = orders.market_price(variant, market, leg, units, close)
        fee = sale.fee + orders.fee_of(variant, market, leg, abs(units), price, False)
        slippage = sale.slippage + abs(units * (price - close)) * rules.multiplier
    elif not has_event(Event.DIVIDEND, variant, market, leg):
        return cash, leg
    cash, reason = (
        worth(cash - fee - slippage, held.units - units, close, rules),
        Reason.ROLL if rolls else Reason.DIVIDEND,
    )
    event = Fill(
        reason, 0.0, close, fee, slippage, 0.0, worth(cash, units, close, rules), cash, units, held, False, 0.0
    )
    return _after(
        leg,
        Position(
            held.target, units, held.start_equity, held.bars_held, held.entry_price, held.best_price, held.entry_atr
        ),
        event,
    )
