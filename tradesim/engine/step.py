"""One bar of trading: the stages that a leg goes through, and `advance`, for an account with one leg.

Training, backtests, paper trading and both devices all come through here. `portfolio/` takes many legs through the
same stages.
"""

from typing import NamedTuple

from tradesim.compiler.jit import row_reader, rule
from tradesim.engine import execution, orders
from tradesim.engine.events import overnight
from tradesim.engine.exits import after_order, best_price, entry_prices, exit_due, gapped, past_limit
from tradesim.engine.legs import (
    Leg,
    Reason,
    flat,
    has_event,
    holding,
    is_locked,
    is_on,
    no_fill,
    ordered,
    rules_of,
    worth,
)
from tradesim.engine.reward import DEFAULT_SQUARE, Step, at_close, ended_segments, flows_of, note_terms
from tradesim.engine.types import LEDGER_FIELDS, Account, Array, Bar, Event, Group, Market, Position, Rules, Variant


class Receipt(NamedTuple):
    terminated: bool
    shortfall: float  # what ruin left unpaid


@rule
def advance(
    variant: Variant, market: Market, account: Account, leg: Leg, last: bool, terms: Array
) -> tuple[Account, Leg, Receipt]:
    """Act on the leg's decision, and run to the next close. `last` ends the episode there.

    The reward's terms are noted in `terms`, for `pay`. No stage may read past the bar after the decision.
    """
    rules, row = rules_of(market, leg), leg.decision.row
    cash, leg = overnight(variant, market, leg, account.cash)
    if is_on(Group.TERMS, variant, rules):
        value = worth(0.0, leg.position.units, market.bars[row].close, rules)
        cash += orders.interest(market.extras[row + 1].interest, cash + value, value, rules)
    cash, leg = pay_carry(variant, market, leg, cash, max(-cash, 0.0))
    cash, leg = fill_order(variant, market, leg, cash)
    cash, leg = pay_funding(variant, market, leg, cash, cash)
    cash, leg = force_exit(variant, market, leg, cash, cash, account.peak)
    exited = leg.exit.reason != Reason.NONE
    if exited:
        cash = 0.0 if leg.exit.reason == Reason.RUIN else max(cash, 0.0)  # rounding must not leave a crumb after ruin
    equity, leg = mark(variant, market, leg, cash)

    vol, flows = market.bars[row].vol, flows_of(market, leg, equity - cash, True)
    marked = at_close(variant, account, cash, equity, vol)
    receipt = Receipt(exited and past_limit(equity, account.peak, rules), max(0.0, -leg.exit.cash))
    segments = ended_segments(leg, 0.0, equity, vol, last, rules)
    step = Step(account, marked, segments, vol, last, receipt.terminated, flows, leg.position.target)
    note_terms(variant, market, step, terms)
    return marked, holding(leg, restarted(leg.position, equity)) if last else leg, receipt


@rule
def pay_carry(variant: Variant, market: Market, leg: Leg, cash: float, debt: float) -> tuple[float, Leg]:
    rules, row = rules_of(market, leg), leg.decision.row
    carry = orders.carry(market, rules, row, debt, leg.position.units) if is_on(Group.EXTRAS, variant, rules) else 0.0
    return cash - carry, Leg(leg.decision, leg.position, leg.event, carry, leg.order, leg.funding, leg.exit)


@rule
def fill_order(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """A target that is repeated places no order, unless its position has drifted too far."""
    (_, row, target), rules, position = leg.decision, rules_of(market, leg), leg.position
    changes = orders.changes_target(target, position.target, rules.no_trade_band)
    if not (changes or is_on(Group.RESIZES, variant, rules)):  # hard to predict, so it must not wait for the price
        return cash, leg
    if waits(variant, market, rules, row):
        return cash, leg
    price, levered = execution.sizing_price(variant, market, leg), orders.leverage(variant, market, rules, row)
    equity = worth(cash, position.units, price, rules)
    if not min(equity, worth(cash, position.units, market.bars[row + 1].open, rules)) > 0.0:
        return cash, leg
    target = target if changes else position.target
    wanted = orders.wanted_units(variant, market, leg, target, levered, equity, price)
    units = orders.tradable_units(variant, market, leg, wanted, price)
    trades = changes or (units != position.units and orders.has_drifted(position.units, wanted, equity, price, rules))
    if not trades or overtaken(variant, market, leg, target, cash):
        return cash, leg
    deal = execution.deal(variant, market, leg, units, changes, cash, cash)
    if deal.unfilled > 0.0:  # the target that it has reached, so that the next decision orders the rest
        target = (
            target * deal.units / units
            if deal.units * units > 0.0
            else position.target * deal.units / (position.units or 1.0)
        )
    return trade(variant, market, leg, cash, Reason.ORDER if changes else Reason.RESIZE, target, deal)


@rule
def overtaken(variant: Variant, market: Market, leg: Leg, target: float, backing: float) -> bool:
    """Whether an exit at the open comes before anything that would keep the position."""
    rules, bar = rules_of(market, leg), market.bars[leg.decision.row + 1]
    return is_on(Group.EXITS, variant, rules) and gapped(backing, leg.position, target, bar, rules)


@rule
def trade(
    variant: Variant, market: Market, leg: Leg, cash: float, reason: Reason, target: float, deal: orders.Deal
) -> tuple[float, Leg]:
    held, rules = leg.position, rules_of(market, leg)
    if deal.unfilled == 1.0:
        return cash, ordered(leg, leg.decision.target, held, no_fill(1.0))
    order = orders.fill(variant, market, leg, reason, cash, deal)
    entry, best, atr = order.price, order.price, 0.0
    if is_on(Group.EXITS, variant, rules):
        atr = market.extras[leg.decision.row].atr if is_on(Group.TERMS, variant, rules) else 0.0
        entry, best, atr = entry_prices(held, deal.units, order.price, atr)
    start, bars_held = (
        (max(order.boundary, 0.0), 0.0) if reason == Reason.ORDER else (held.start_equity, held.bars_held)
    )
    return order.cash, ordered(leg, target, Position(target, deal.units, start, bars_held, entry, best, atr), order)


@rule
def pay_funding(variant: Variant, market: Market, leg: Leg, cash: float, backing: float) -> tuple[float, Leg]:
    """Here and below, `backing` is the cash that stands between the leg and its margin call."""
    rules, row, position, funding = rules_of(market, leg), leg.decision.row, leg.position, 0.0
    if is_on(Group.EXTRAS, variant, rules) and (
        leg.order.inside
        or cannot_exit(variant, market, leg)
        or not gapped(backing, position, position.units, market.bars[row + 1], rules)
    ):
        funding = orders.funding(market, rules, row, leg.order.closed.units if leg.order.inside else position.units)
    return cash - funding, Leg(leg.decision, position, leg.event, leg.carry, leg.order, funding, leg.exit)


@rule
def _bar_met(market: Market, leg: Leg) -> Bar:
    bar = market.bars[leg.decision.row + 1]
    return after_order(Bar(bar.open, bar.high, bar.low, bar.close, bar.vol, bar.scale), leg.order)


@rule
def force_exit(
    variant: Variant, market: Market, leg: Leg, cash: float, backing: float, peak: float
) -> tuple[float, Leg]:
    rules, row, units, bar = rules_of(market, leg), leg.decision.row, leg.position.units, _bar_met(market, leg)
    solvent = min(worth(backing, units, bar.low, rules), worth(backing, units, bar.high, rules)) > 0.0
    closes = units != 0.0 and has_event(Event.LAST, variant, market, leg)
    closes = closes and not is_locked(variant, market, rules, row + 1, -units)
    if solvent and not closes and not is_on(Group.EXITS, variant, rules):
        return cash, leg
    reason, quote = exit_due(backing, leg.position, peak, bar, rules)
    if quote != bar.open and is_on(Group.EXTRAS, variant, rules) and market.extras[row + 1].events & Event.DELISTING:
        quote = bar.close
    # Exits wait out a halt or a locked price too, unless the account has meanwhile been used up.
    halted = cannot_exit(variant, market, leg) and worth(backing, units, bar.close, rules) > 0.0
    if reason == Reason.NONE or halted:
        if not closes:
            return cash, leg
        reason, quote = Reason.SESSION_END, bar.close
    return close_out(variant, market, leg, cash, reason, quote)


@rule
def close_out(
    variant: Variant, market: Market, leg: Leg, cash: float, reason: Reason, quote: float
) -> tuple[float, Leg]:
    exit_ = orders.fill(variant, market, leg, reason, cash, orders.at_market(0.0, quote))
    return exit_.cash, Leg(leg.decision, flat(), leg.event, leg.carry, leg.order, leg.funding, exit_)


@rule
def mark(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """Adds the leg's value at the close to the cash."""
    rules, held = rules_of(market, leg), leg.position
    bar, bars_held = _bar_met(market, leg), (held.bars_held + 1.0) * (held.target != 0.0)
    best = best_price(held, bar) if is_on(Group.EXITS, variant, rules) else held.best_price
    position = Position(held.target, held.units, held.start_equity, bars_held, held.entry_price, best, held.entry_atr)
    return worth(cash, held.units, bar.close, rules), holding(leg, position)


@rule
def restarted(held: Position, equity: float) -> Position:
    """An episode's last step has scored the segment. Begun anew, it cannot be counted twice by bootstrapping."""
    return Position(held.target, held.units, equity, 0.0, held.entry_price, held.best_price, held.entry_atr)


@rule
def is_halted(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    return is_on(Group.HALTS, variant, rules) and market.halted[row]


@rule
def cannot_exit(variant: Variant, market: Market, leg: Leg) -> bool:
    """Return whether the bar after the decision is halted, or locked against closing the position."""
    rules = rules_of(market, leg)
    row = leg.decision.row + 1
    return is_halted(variant, market, rules, row) or is_locked(variant, market, rules, row, -leg.position.units)


@rule
def waits(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Whether an order decided at this row cannot be filled, or sized. The position then keeps its target, so the next
    decision places the order again, or replaces it."""
    return is_halted(variant, market, rules, row + 1) or orders.leverage(variant, market, rules, row) == 0.0


@rule
def opening_account(cash: float) -> Account:
    return Account(cash, cash, cash, 0.0, 0.0, DEFAULT_SQUARE)


_ACCOUNT = len(Account._fields)
_RARE = sum(2 ** LEDGER_FIELDS.index(name) for name in ("mean_move", "mean_square", "entry_atr"))
read_account, read_position = row_reader(_ACCOUNT), row_reader(len(Position._fields))


@rule
def load(ledger: Array, env: int) -> tuple[Account, Position]:
    return Account(*read_account(ledger[env], 0)), Position(*read_position(ledger[env], _ACCOUNT))


@rule
def store(account: Account, position: Position, ledger: Array, env: int) -> None:
    for column, value in enumerate(account[:] + position[:]):
        ledger[env, column] = value


@rule
def store_followed(variant: Variant, account: Account, position: Position, ledger: Array, env: int) -> None:
    """Over what was stored before. A kernel without the rarer rules leaves their columns as they are."""
    for column, value in enumerate(account[:] + position[:]):
        if variant.groups or not _RARE >> column & 1:
            ledger[env, column] = value
