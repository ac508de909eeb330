"""One bar of a portfolio: every leg goes through the step's stages, and one account pays for them all.

Stops act on each leg. Margin and ruin act on the account at the open and the close, since the legs' lows do not happen
together.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine import step
from tradesim.engine.exits import past_limit
from tradesim.engine.legs import Leg, Reason, aged, holding, is_on, leg_of, rules_of, worth
from tradesim.engine.portfolio.headroom import Headroom, deal_within, headroom_for_purchases
from tradesim.engine.portfolio.ledger import load_account, load_leg, store_account, store_leg
from tradesim.engine.portfolio.opening import BACKED, Opening, call_at, ordering, survey, to_the_open, value_at, wanted
from tradesim.engine.reward import V6_BOUND, Flows, Step, at_close, ended_segments, flows_of, note_terms, squash
from tradesim.engine.step import Receipt, cannot_exit, close_out, is_halted, restarted
from tradesim.engine.types import Array, Group, Holding, Market, Variant


class Outcome(NamedTuple):
    """Of one leg, up to its latest close. Its fills' `cash` and `boundary` count from 0."""

    leg: Leg
    cash: float  # that it brought the account
    value: float
    profit: float
    score: float  # of the segments that it ended, for the v6 term


@rule
def _rebalance(
    variant: Variant, market: Market, leg: Leg, cash: float, opening: Opening, headroom: Headroom, band: float
) -> tuple[float, Leg]:
    """Only a change of side ends a segment."""
    held = leg.position.units
    units, weight, chosen = wanted(variant, market, leg, opening.sizing, band)
    deal = deal_within(variant, market, leg, units, chosen, opening, headroom)
    if deal.units == held and deal.unfilled == 0.0:
        return cash, leg
    if deal.unfilled > 0.0:
        weight = worth(0.0, deal.units, deal.quote, rules_of(market, leg)) / opening.sizing
    reason, weight = Reason.RESIZE if deal.units * held > 0.0 else Reason.ORDER, weight if deal.units != 0.0 else 0.0
    cash, leg = step.trade(variant, market, leg, cash, reason, weight, deal)
    begins = leg.order.reason == Reason.ORDER
    return cash, holding(leg, restarted(leg.position, opening.equity - leg.order.closing_cost)) if begins else leg


@rule
def _run(
    variant: Variant, market: Market, leg: Leg, opening: Opening, headroom: Headroom, band: float
) -> tuple[float, Leg]:
    """Through the next bar, which the leg has."""
    row, rules = leg.decision.row, rules_of(market, leg)
    cash, leg = to_the_open(variant, market, leg, opening.debt)
    if not is_halted(variant, market, rules, row + 1):
        if opening.call == Reason.NONE:
            cash, leg = _rebalance(variant, market, leg, cash, opening, headroom, band)
        elif leg.position.units != 0.0 and not cannot_exit(variant, market, leg):
            cash, leg = close_out(variant, market, leg, cash, opening.call, market.bars[row + 1].open)
    cash, leg = step.pay_funding(variant, market, leg, cash, BACKED)
    if is_on(Group.EXITS, variant, rules) or is_on(Group.EVENTS, variant, rules):
        cash, leg = step.force_exit(variant, market, leg, cash, BACKED, 0.0)
    return cash, step.mark(variant, market, leg, 0.0)[1]


@rule
def _settle(
    market: Market, leg: Leg, cash: float, before: float, held: Holding, equity: float, last: bool, ledger: Array
) -> Outcome:
    """Store a leg that was worth `before`, and has brought in `cash`. A new segment starts from this `equity`."""
    row, own = leg.decision.row, held.cash
    if leg.order.reason == Reason.ORDER:
        own = equity - leg.order.closing_cost - leg.order.boundary
    value = value_at(market, leg, row + 1)
    first, score = ended_segments(leg, held.cash, own + cash + value, market.bars[row].vol, last, rules_of(market, leg))
    if last:
        store_leg(restarted(leg.position, equity), Holding(equity - value, held.order), ledger, leg.decision.symbol)
    else:
        store_leg(leg.position, Holding(own + cash, held.order), ledger, leg.decision.symbol)
    return Outcome(leg, cash, value, cash + value - before, score + (squash(first, V6_BOUND) if first != 0.0 else 0.0))


@rule
def _move(
    variant: Variant,
    market: Market,
    slot: int,
    symbol: int,
    target: float,
    opening: Opening,
    headroom: Headroom,
    ledger: Array,
) -> Outcome:
    """A leg with no next bar keeps its units and its mark, and its order waits, as it does in a halt or if it has
    not all filled."""
    (leg, band), (position, held) = (
        ordering(variant, market, slot, symbol, target, opening, ledger),
        load_leg(ledger, symbol),
    )
    (_, row, order), cash = leg.decision, 0.0
    before = value_at(market, leg, row)
    if market.rows[slot + 1, symbol] > row:
        cash, leg = _run(variant, market, leg, opening, headroom, band)
        waits = is_halted(variant, market, market.rules[symbol], row + 1) or leg.order.unfilled > 0.0
        order = order if waits else math.nan
        if leg.exit.reason == Reason.SESSION_END and math.isnan(order):  # it is bought back, rebalance or not
            order = leg.exit.closed.target
    else:
        leg = leg_of(symbol, row - 1, order, position)  # so that the bar which it is priced in is its latest
        if market.rows[slot + 1, symbol] < 0 and position.units != 0.0:
            cash, leg = close_out(variant, market, leg, cash, Reason.DELISTED, market.bars[row].close)
    return _settle(market, leg, cash, before, Holding(held.cash, order), opening.equity, False, ledger)


@rule
def _close(
    variant: Variant, market: Market, slot: int, symbol: int, call: Reason, equity: float, last: bool, ledger: Array
) -> Outcome:
    """What a call on the account, or the episode's end, does to a leg at the close. Only ruin waits for no price."""
    row, (position, held) = market.rows[slot + 1, symbol], load_leg(ledger, symbol)
    cash, leg = 0.0, leg_of(symbol, row - 1, math.nan, position)
    before, trades = value_at(market, leg, row), row > market.rows[slot, symbol]
    if call != Reason.NONE:
        held = Holding(held.cash, math.nan)
        if position.units != 0.0 and (call == Reason.RUIN or (trades and not cannot_exit(variant, market, leg))):
            unmarked = aged(position, position.bars_held - trades)  # as for any exit in this bar
            cash, leg = close_out(variant, market, holding(leg, unmarked), cash, call, market.bars[row].close)
    return _settle(market, leg, cash, before, held, equity, last, ledger)


@rule
def _added(a: Flows, b: Flows, share: float) -> Flows:
    """With this `share` of the second's market return."""
    market = a.market_return + share * b.market_return
    return Flows(market, a.costs + b.costs, a.traded + b.traded, a.gross + b.gross, a.held + b.held)


@rule
def _sold(market: Market, closed: Outcome) -> Flows:
    """What a call at the close changes, of the flows that its leg was counted with."""
    flows, was = flows_of(market, closed.leg, 0.0, False), closed.cash - closed.profit
    return Flows(0.0, flows.costs, flows.traded, -abs(was), -abs(was) * (closed.leg.exit.closed.bars_held + 1.0))


def advancing(note: Callable[[Market, Outcome, Any], None]) -> Callable[..., tuple[Receipt, float]]:
    """The step, for a caller that wants to `note` each `Outcome`. A leg can have two in one step."""

    @rule
    def advance(
        variant: Variant,
        market: Market,
        slot: int,
        targets: Array,
        decides: bool,
        last: bool,
        ledger: Array,
        terms: Array,
        notes: Any,
    ) -> tuple[Receipt, float]:
        """Act on the `targets` if it `decides` in this slot, and run to the next slot's close. NaN keeps a leg.

        Beside the receipt comes the factor by which the weights were scaled back.
        """
        before, opening = load_account(ledger), survey(variant, market, slot, targets, decides, ledger)
        headroom = headroom_for_purchases(variant, market, slot, targets, decides, opening, ledger)
        cash, value, margin, score = before.cash + opening.interest, 0.0, 0.0, 0.0
        flows, share = Flows(0.0, 0.0, 0.0, 0.0, 0.0), 1.0 / market.slots[slot].listed
        for symbol in range(market.rules.size):
            if market.rows[slot, symbol] >= 0:
                target = targets[symbol] if decides else math.nan
                moved = _move(variant, market, slot, symbol, target, opening, headroom, ledger)
                note(market, moved, notes)
                cash, value, score = cash + moved.cash, value + moved.value, score + moved.score
                margin += market.rules[symbol].maintenance_margin * abs(moved.value)
                if variant.own:
                    has_bar = market.rows[slot + 1, symbol] > market.rows[slot, symbol]
                    flows = _added(flows, flows_of(market, moved.leg, moved.value, has_bar), share)

        equity, limits = cash + value, market.rules[0]
        call = Reason.RUIN if opening.call == Reason.RUIN else call_at(equity, margin)
        if call == Reason.MARGIN and opening.staggered:  # one market may have shut before another's close made the call
            call = Reason.NONE
        if call != Reason.RUIN and past_limit(equity, before.peak, limits):
            call = Reason.MAX_DRAWDOWN
        if call != Reason.NONE or last:
            for symbol in range(market.rules.size):
                if market.rows[slot + 1, symbol] >= 0:
                    closed = _close(variant, market, slot, symbol, call, equity, last, ledger)
                    note(market, closed, notes)
                    cash, value, score = cash + closed.cash, value + closed.profit - closed.cash, score + closed.score
                    if variant.own and closed.leg.exit.reason != Reason.NONE:
                        flows = _added(flows, _sold(market, closed), 0.0)
        equity = cash + value
        ruined = call == Reason.RUIN or equity <= 0.0
        after = at_close(variant, before, 0.0 if ruined else cash, 0.0 if ruined else equity, opening.vol)
        store_account(after, ledger)
        terminated = past_limit(after.equity, before.peak, limits)
        net = 0.0 if ruined else value / equity
        note_terms(variant, market, Step(before, after, (0.0, score), opening.vol, last, terminated, flows, net), terms)
        return Receipt(terminated, max(0.0, -equity)), opening.scale

    return advance
