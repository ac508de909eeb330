"""One bar of trading: the stages that a leg goes through, and `advance`, for an account with one leg.

Training, backtests, paper trading and both devices all come through here. `portfolio/` takes many legs through the
same stages.
"""

from typing import NamedTuple

from tradesim.compiling import row_reader, rule
from tradesim.engine import orders
from tradesim.engine.exits import best_price, entry_prices, exit_due, gapped, past_limit
from tradesim.engine.legs import Leg, Reason, flat, holding, is_on, rules_of, worth
from tradesim.engine.reward import USUAL_SQUARE, Step, at_close, ended_segments, flows_of, note_terms
from tradesim.engine.tables import Account, Array, Group, Market, Position, Rules, Variant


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
    cash, leg = pay_carry(variant, market, leg, account.cash, max(-account.cash, 0.0))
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
    segments = ended_segments(leg, leg.order.boundary, equity, vol, last, rules)
    step = Step(account, marked, segments, vol, last, receipt.terminated, flows, leg.position.target)
    note_terms(variant, market, step, terms)
    return marked, holding(leg, restarted(leg.position, equity)) if last else leg, receipt


@rule
def pay_carry(variant: Variant, market: Market, leg: Leg, cash: float, debt: float) -> tuple[float, Leg]:
    rules, row = rules_of(market, leg), leg.decision.row
    carry = orders.carry(market, rules, row, debt, leg.position.units) if is_on(Group.EXTRAS, variant, rules) else 0.0
    return cash - carry, Leg(leg.decision, leg.position, carry, leg.order, leg.funding, leg.exit)


@rule
def fill_order(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """A target that is repeated places no order, unless its position has drifted too far."""
    (_, row, target), rules, position = leg.decision, rules_of(market, leg), leg.position
    # The agent has seen this row's close, so the next open is the first price it could get.
    price = market.bars[row + 1].open
    equity, levered = worth(cash, position.units, price, rules), orders.leverage(variant, market, rules, row)
    changes = orders.changes_target(target, position.target, rules.no_trade_band)
    if not (changes or is_on(Group.RESIZES, variant, rules)) or equity <= 0.0:
        return cash, leg
    target = target if changes else position.target
    wanted = orders.wanted_units(variant, rules, target, levered, equity, price)
    trades = changes or orders.has_drifted(position.units, wanted, equity, price, rules)
    if not trades or waits(variant, market, rules, row) or overtaken(variant, market, leg, target, cash):
        return cash, leg
    reason = Reason.ORDER if changes else Reason.RESIZE
    return trade(variant, market, leg, cash, reason, target, orders.in_lots(wanted, rules))


@rule
def overtaken(variant: Variant, market: Market, leg: Leg, target: float, backing: float) -> bool:
    """Whether an exit at the open comes before anything that would keep the position."""
    rules, bar = rules_of(market, leg), market.bars[leg.decision.row + 1]
    return is_on(Group.EXITS, variant, rules) and gapped(backing, leg.position, target, bar, rules)


@rule
def trade(
    variant: Variant, market: Market, leg: Leg, cash: float, reason: Reason, target: float, units: float
) -> tuple[float, Leg]:
    """Go to these units at the open."""
    held, exits = leg.position, is_on(Group.EXITS, variant, rules_of(market, leg))
    order = orders.fill(variant, market, leg, reason, cash, units, market.bars[leg.decision.row + 1].open)
    entry, best = entry_prices(held, units, order.price) if exits else (order.price, order.price)
    start, bars_held = (
        (max(order.boundary, 0.0), 0.0) if reason == Reason.ORDER else (held.start_equity, held.bars_held)
    )
    position = Position(target, units, start, bars_held, entry, best)
    return order.cash, Leg(leg.decision, position, leg.carry, order, leg.funding, leg.exit)


@rule
def pay_funding(variant: Variant, market: Market, leg: Leg, cash: float, backing: float) -> tuple[float, Leg]:
    """Here and below, `backing` is the cash that stands between the leg and its margin call."""
    rules, row, position, funding = rules_of(market, leg), leg.decision.row, leg.position, 0.0
    if is_on(Group.EXTRAS, variant, rules) and (
        is_halted(variant, market, rules, row + 1)
        or not gapped(backing, position, position.units, market.bars[row + 1], rules)
    ):
        funding = orders.funding(market, rules, row, position.units)
    return cash - funding, Leg(leg.decision, position, leg.carry, leg.order, funding, leg.exit)


@rule
def force_exit(
    variant: Variant, market: Market, leg: Leg, cash: float, backing: float, peak: float
) -> tuple[float, Leg]:
    rules, row, units = rules_of(market, leg), leg.decision.row, leg.position.units
    bar = market.bars[row + 1]
    solvent = min(worth(backing, units, bar.low, rules), worth(backing, units, bar.high, rules)) > 0.0
    if solvent and not is_on(Group.EXITS, variant, rules):
        return cash, leg
    reason, quote = exit_due(backing, leg.position, peak, bar, rules)
    # Exits wait out a halt too, unless carry has meanwhile used the account up.
    halted = is_halted(variant, market, rules, row + 1) and worth(backing, units, bar.close, rules) > 0.0
    if reason == Reason.NONE or halted:
        return cash, leg
    return close_out(variant, market, leg, cash, reason, quote)


@rule
def close_out(
    variant: Variant, market: Market, leg: Leg, cash: float, reason: Reason, quote: float
) -> tuple[float, Leg]:
    exit_ = orders.fill(variant, market, leg, reason, cash, 0.0, quote)
    return exit_.cash, Leg(leg.decision, flat(), leg.carry, leg.order, leg.funding, exit_)


@rule
def mark(variant: Variant, market: Market, leg: Leg, cash: float) -> tuple[float, Leg]:
    """Adds the leg's value at the close to the cash."""
    rules, held = rules_of(market, leg), leg.position
    bar, bars_held = market.bars[leg.decision.row + 1], (held.bars_held + 1.0) * (held.target != 0.0)
    best = best_price(held, bar) if is_on(Group.EXITS, variant, rules) else held.best_price
    position = Position(held.target, held.units, held.start_equity, bars_held, held.entry_price, best)
    return worth(cash, held.units, bar.close, rules), holding(leg, position)


@rule
def restarted(held: Position, equity: float) -> Position:
    """An episode's last step has scored the segment. Begun anew, it cannot be counted twice by bootstrapping."""
    return Position(held.target, held.units, equity, 0.0, held.entry_price, held.best_price)


@rule
def is_halted(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    return is_on(Group.HALTS, variant, rules) and market.halted[row]


@rule
def waits(variant: Variant, market: Market, rules: Rules, row: int) -> bool:
    """Whether an order decided at this row cannot be filled, or sized. The position then keeps its target, so the next
    decision places the order again, or replaces it."""
    return is_halted(variant, market, rules, row + 1) or orders.leverage(variant, market, rules, row) == 0.0


@rule
def opening_account(cash: float) -> Account:
    return Account(cash, cash, cash, 0.0, 0.0, USUAL_SQUARE)


_ACCOUNT = len(Account._fields)
read_account, read_position = row_reader(_ACCOUNT), row_reader(len(Position._fields))


@rule
def load(ledger: Array, env: int) -> tuple[Account, Position]:
    return Account(*read_account(ledger[env], 0)), Position(*read_position(ledger[env], _ACCOUNT))


@rule
def store(account: Account, position: Position, ledger: Array, env: int) -> None:
    for column, value in enumerate(account[:] + position[:]):
        ledger[env, column] = value
