"""One bar of trading. Training, backtests and both devices all come through `advance`."""

from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine import orders
from tradesim.engine.exits import best_price, entry_prices, forced_exit
from tradesim.engine.orders import MAX_DRAWDOWN, NONE, ORDER, RUIN, Fill, fill, no_fill, worth
from tradesim.engine.reward import Terms, per_bar, segment_move, total, v6
from tradesim.engine.tables import Account, Array, Bar, Market, Position, Rules


class Receipt(NamedTuple):
    reward: float
    terms: Terms  # that make up the reward
    terminated: bool
    order: Fill  # the trader's, at the open
    exit: Fill  # a forced one, after it
    carry: float  # borrow and interest, paid before the order
    funding: float  # paid after it
    shortfall: float  # what ruin left unpaid


@rule
def opening_account(rules: Rules) -> Account:
    return Account(rules.cash, rules.cash, rules.cash, 0.0)


@rule
def flat() -> Position:
    return Position(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


@rule
def _gapped(cash: float, position: Position, target: float, bar: Bar, rules: Rules) -> bool:
    """Whether an exit at the open closes a position that `target` would keep, at this size or another."""
    return position.units * target > 0.0 and forced_exit(cash, position, bar, True, rules)[0] != NONE


@rule
def _exit_due(cash: float, position: Position, peak: float, bar: Bar, rules: Rules) -> tuple[int, float]:
    reason, quote = NONE, bar.open
    if position.units != 0.0:
        reason, quote = forced_exit(cash, position, bar, False, rules)
    if reason != NONE and worth(cash, position.units, quote, rules) <= 0.0:
        return RUIN, quote  # a gap past a stop can also be past everything
    if reason == NONE and _past_limit(worth(cash, position.units, bar.close, rules), peak, rules):
        # Costs alone can ruin an account that holds nothing.
        return (RUIN if position.units == 0.0 and cash <= 0.0 else MAX_DRAWDOWN), bar.close
    return reason, quote


@rule
def _past_limit(equity: float, peak: float, rules: Rules) -> bool:
    return equity <= peak * rules.lowest_share


@rule
def is_halted(market: Market, rules: Rules, row: int) -> bool:
    return rules.has_halts != 0 and market.halted[row]


@rule
def advance(
    market: Market, rules: Rules, row: int, target: float, last: bool, account: Account, position: Position
) -> tuple[Account, Position, Receipt]:
    """Act on the target decided at the close of `row`, and run to the next close. `last` ends the episode there."""
    # The agent has seen this row's close, so the next open is the first price it could get.
    vol, bar = market.bars[row].vol, market.bars[row + 1]
    closed_move, rest, order, exit_ = 0.0, 0.0, no_fill(), no_fill()
    carry = orders.carry(market, rules, row, account.cash, position.units) if rules.has_extras else 0.0
    cash = account.cash - carry

    # In a halt the position keeps its target, so the next decision places the order again, or replaces it.
    halted, at_open = is_halted(market, rules, row + 1), worth(cash, position.units, bar.open, rules)
    trades = orders.changes_target(target, position.target, rules) and at_open > 0.0 and not halted
    if trades and not (rules.has_exits and _gapped(cash, position, target, bar, rules)):
        units = orders.wanted_units(target, at_open, bar.open, rules)
        order = fill(market, rules, row, ORDER, cash, position.units, units, bar.open)
        closed_move = segment_move(position, order.boundary, vol)
        entry, best = entry_prices(position, units, order.price) if rules.has_exits else (order.price, order.price)
        cash, position = order.cash, Position(target, units, max(order.boundary, 0.0), 0.0, entry, best)
    funding = 0.0
    if rules.has_extras and (halted or not _gapped(cash, position, position.units, bar, rules)):
        funding = orders.funding(market, rules, row, position.units)
    cash -= funding

    units, shortfall, terminated = position.units, 0.0, False
    if rules.has_exits or min(worth(cash, units, bar.low, rules), worth(cash, units, bar.high, rules)) <= 0.0:
        reason, quote = _exit_due(cash, position, account.peak, bar, rules)
        # Exits wait out a halt too, unless carry has meanwhile used the account up.
        if reason != NONE and (not halted or worth(cash, units, bar.close, rules) <= 0.0):
            exit_ = fill(market, rules, row, reason, cash, units, 0.0, quote)
            shortfall = max(-exit_.cash, 0.0)
            cash = 0.0 if reason == RUIN else max(exit_.cash, 0.0)  # rounding must not leave a ruined account a crumb
            rest += rules.v6_weight * v6(segment_move(position, cash, vol), rules)
            position, terminated = flat(), _past_limit(cash, account.peak, rules)

    equity = worth(cash, position.units, bar.close, rules)
    bars_held = (position.bars_held + 1.0) * (position.target != 0.0)
    best = best_price(position, bar) if rules.has_exits else position.best_price
    position = Position(position.target, position.units, position.start_equity, bars_held, position.entry_price, best)
    if last:
        # Scored now, so that holding cannot hide a loss; begun anew, so that bootstrapping cannot count it twice.
        rest += rules.v6_weight * v6(segment_move(position, equity, vol), rules)
        position = Position(position.target, position.units, equity, 0.0, position.entry_price, best)

    deepest = max(account.deepest, 1.0 - equity / account.peak)
    if rules.drawdown_weight != 0.0:
        # Only a new low for the episode counts: a penalty on every falling bar would just be loss aversion again.
        rest -= rules.drawdown_weight * per_bar((deepest - account.deepest) / vol)
    if terminated and equity == 0.0:
        rest -= rules.ruin_weight
    terms = Terms(closed_move, (equity - account.equity) / (account.equity * vol), rest)
    account = Account(cash, equity, max(account.peak, equity), deepest)
    return account, position, Receipt(total(terms, rules), terms, terminated, order, exit_, carry, funding, shortfall)


@rule
def load(ledger: Array, env: int) -> tuple[Account, Position]:
    row = ledger[env]
    return Account(row[0], row[1], row[2], row[3]), Position(row[4], row[5], row[6], row[7], row[8], row[9])


@rule
def store(account: Account, position: Position, ledger: Array, env: int) -> None:
    row = ledger[env]
    row[0], row[1], row[2], row[3] = account
    row[4], row[5], row[6], row[7], row[8], row[9] = position
