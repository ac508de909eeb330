"""One bar of trading. Training, backtests, paper trading and both devices all come through `advance`."""

from typing import NamedTuple

from tradesim.compiling import row_reader, rule
from tradesim.engine import orders
from tradesim.engine.exits import best_price, entry_prices, exit_due, gapped, past_limit
from tradesim.engine.legs import Leg, Legs, Reason, flat, holding, is_on, rules_of, stage, worth, worth_at_open
from tradesim.engine.reward import Step, note_terms
from tradesim.engine.tables import Account, Array, Group, Market, Position, Rules, Variant


class Receipt(NamedTuple):
    terminated: bool
    shortfall: float  # what ruin left unpaid


@rule
def advance(
    variant: Variant, market: Market, account: Account, legs: Legs, last: bool, terms: Array
) -> tuple[Account, Legs, Receipt]:
    """Act on the legs' decisions, and run to the next close. `last` ends the episode there.

    The reward's terms are noted in `terms`, for `pay`. No stage may read past the bar after its leg's decision.
    """
    cash, legs = pay_carry(variant, market, legs, account.cash, max(-account.cash, 0.0) / len(legs))
    cash, legs = fill_orders(variant, market, legs, cash, worth_at_open(market, cash, legs))
    cash, legs = pay_funding(variant, market, legs, cash, 0.0)
    cash, legs = force_exits(variant, market, legs, cash, account.peak)
    equity, legs = mark(variant, market, legs, cash, 0.0)

    marked = Account(cash, equity, max(account.peak, equity), max(account.deepest, 1.0 - equity / account.peak))
    vol, shortfall, terminated = 0.0, 0.0, False
    for leg in legs:
        vol += market.bars[leg.decision.row].vol / len(legs)
        if leg.exit.reason != Reason.NONE:
            shortfall = max(shortfall, -leg.exit.cash)
            terminated = terminated or past_limit(equity, account.peak, rules_of(market, leg))
    note_terms(variant, Step(market, account, marked, legs, vol, last, terminated), terms)
    if last:
        legs = restart_segments(variant, market, legs, cash, equity)[1]
    return marked, legs, Receipt(terminated, shortfall)


@stage
def pay_carry(variant: Variant, market: Market, leg: Leg, cash: float, debt: float) -> tuple[float, Leg]:
    rules, row = rules_of(market, leg), leg.decision.row
    carry = orders.carry(market, rules, row, debt, leg.position.units) if is_on(Group.EXTRAS, variant, rules) else 0.0
    return cash - carry, Leg(leg.decision, leg.position, carry, leg.order, leg.funding, leg.exit)


@stage
def fill_orders(variant: Variant, market: Market, leg: Leg, cash: float, equity: float) -> tuple[float, Leg]:
    """Every leg is sized by the `equity` at the open, before any order's costs."""
    (_, row, target), rules, position = leg.decision, rules_of(market, leg), leg.position
    # The agent has seen this row's close, so the next open is the first price it could get.
    bar, exits = market.bars[row + 1], is_on(Group.EXITS, variant, rules)
    changes = orders.changes_target(target, position.target, rules)
    if not (changes or is_on(Group.RESIZES, variant, rules)) or equity <= 0.0:
        return cash, leg
    target = target if changes else position.target
    wanted = orders.wanted_units(variant, market, leg, target, equity, bar.open)
    trades = changes or orders.has_drifted(position.units, wanted, equity, bar.open, rules)
    if not trades or waits(variant, market, rules, row) or (exits and gapped(cash, position, target, bar, rules)):
        return cash, leg
    units = orders.in_lots(wanted, rules)
    order = orders.fill(variant, market, leg, Reason.ORDER if changes else Reason.RESIZE, cash, units, bar.open)
    entry, best = entry_prices(position, units, order.price) if exits else (order.price, order.price)
    start, bars_held = (max(order.boundary, 0.0), 0.0) if changes else (position.start_equity, position.bars_held)
    position = Position(target, units, start, bars_held, entry, best)
    return order.cash, Leg(leg.decision, position, leg.carry, order, leg.funding, leg.exit)


@stage
def pay_funding(variant: Variant, market: Market, leg: Leg, cash: float, _: float) -> tuple[float, Leg]:
    rules, row, position, funding = rules_of(market, leg), leg.decision.row, leg.position, 0.0
    if is_on(Group.EXTRAS, variant, rules) and (
        is_halted(variant, market, rules, row + 1)
        or not gapped(cash, position, position.units, market.bars[row + 1], rules)
    ):
        funding = orders.funding(market, rules, row, position.units)
    return cash - funding, Leg(leg.decision, position, leg.carry, leg.order, funding, leg.exit)


@stage
def force_exits(variant: Variant, market: Market, leg: Leg, cash: float, peak: float) -> tuple[float, Leg]:
    rules, row, units = rules_of(market, leg), leg.decision.row, leg.position.units
    bar = market.bars[row + 1]
    solvent = min(worth(cash, units, bar.low, rules), worth(cash, units, bar.high, rules)) > 0.0
    if solvent and not is_on(Group.EXITS, variant, rules):
        return cash, leg
    reason, quote = exit_due(cash, leg.position, peak, bar, rules)
    # Exits wait out a halt too, unless carry has meanwhile used the account up.
    halted = is_halted(variant, market, rules, row + 1) and worth(cash, units, bar.close, rules) > 0.0
    if reason == Reason.NONE or halted:
        return cash, leg
    exit_ = orders.fill(variant, market, leg, reason, cash, 0.0, quote)
    cash = 0.0 if reason == Reason.RUIN else max(exit_.cash, 0.0)  # rounding must not leave a ruined account a crumb
    return cash, Leg(leg.decision, flat(), leg.carry, leg.order, leg.funding, exit_)


@stage
def mark(variant: Variant, market: Market, leg: Leg, cash: float, _: float) -> tuple[float, Leg]:
    """Adds each leg's value at the close to the cash, which makes it the equity."""
    rules, held = rules_of(market, leg), leg.position
    bar, bars_held = market.bars[leg.decision.row + 1], (held.bars_held + 1.0) * (held.target != 0.0)
    best = best_price(held, bar) if is_on(Group.EXITS, variant, rules) else held.best_price
    position = Position(held.target, held.units, held.start_equity, bars_held, held.entry_price, best)
    return worth(cash, held.units, bar.close, rules), holding(leg, position)


@stage
def restart_segments(variant: Variant, market: Market, leg: Leg, cash: float, equity: float) -> tuple[float, Leg]:
    """An episode's last step has scored them. Begun anew, they cannot be counted twice by bootstrapping."""
    held = leg.position
    return cash, holding(leg, Position(held.target, held.units, equity, 0.0, held.entry_price, held.best_price))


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
    return Account(cash, cash, cash, 0.0)


_ACCOUNT = len(Account._fields)
_read_account, _read_position = row_reader(_ACCOUNT), row_reader(len(Position._fields))


@rule
def load(ledger: Array, env: int) -> tuple[Account, Position]:
    return Account(*_read_account(ledger[env], 0)), Position(*_read_position(ledger[env], _ACCOUNT))


@rule
def store(account: Account, position: Position, ledger: Array, env: int) -> None:
    for column, value in enumerate(account[:] + position[:]):
        ledger[env, column] = value
