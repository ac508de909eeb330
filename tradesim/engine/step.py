"""One bar of trading. Training, backtests and both devices all come through `advance`."""

from typing import NamedTuple

from tradesim.compiling import rule
from tradesim.engine.orders import ORDER, RUIN, Fill, fill, no_fill, wanted_units
from tradesim.engine.reward import per_bar, score
from tradesim.engine.tables import Account, Array, Market, Position, Rules


class Receipt(NamedTuple):
    reward: float
    terminated: bool
    order: Fill  # the trader's, at the open
    exit: Fill  # a forced one, after it
    shortfall: float  # what ruin left unpaid


@rule
def opening_account(rules: Rules) -> Account:
    return Account(rules.cash, rules.cash)


@rule
def flat() -> Position:
    return Position(0.0, 0.0, 0.0, 0.0)


@rule
def advance(
    market: Market, rules: Rules, row: int, target: float, last: bool, account: Account, position: Position
) -> tuple[Account, Position, Receipt]:
    """Act on the target decided at the close of `row`, and run to the next close. `last` ends the episode there."""
    # The agent has seen this row's close, so the next open is the first price it could get.
    vol, bar = market.bars[row].vol, market.bars[row + 1]
    cash, v6, order, exit_ = account.cash, 0.0, no_fill(), no_fill()

    at_open = cash + position.units * bar.open
    if target != position.target and at_open > 0.0:
        units = wanted_units(target, at_open, bar.open, rules)
        order = fill(ORDER, cash, position.units, units, bar.open, rules)
        v6 += score(position, order.boundary, vol, rules.loss_aversion)
        cash, position = order.cash, Position(target, units, order.boundary, 0.0)

    units = position.units
    if cash + min(units * bar.low, units * bar.high) <= 0.0:
        quote = bar.open if cash + units * bar.open <= 0.0 else -cash / units
        exit_ = fill(RUIN, cash, units, 0.0, quote, rules)
        v6 += score(position, 0.0, vol, rules.loss_aversion)
        cash, position = exit_.cash, flat()

    terminated = exit_.reason == RUIN
    shortfall = max(-cash, 0.0) if terminated else 0.0
    cash = 0.0 if terminated else cash
    equity = cash + position.units * bar.close
    bars_held = position.bars_held + 1.0 if position.target != 0.0 else 0.0
    position = Position(position.target, position.units, position.start_equity, bars_held)
    if last:
        # Scored now, so that holding cannot hide a loss; begun anew, so that bootstrapping cannot count it twice.
        v6 += score(position, equity, vol, rules.loss_aversion)
        position = Position(position.target, position.units, equity, 0.0)

    reward = rules.v6_weight * v6
    if rules.pnl_weight != 0.0:
        reward += rules.pnl_weight * per_bar(equity / account.equity - 1.0, vol)
    return Account(cash, equity), position, Receipt(reward, terminated, order, exit_, shortfall)


@rule
def load(ledger: Array, env: int) -> tuple[Account, Position]:
    return (
        Account(ledger[env, 0], ledger[env, 1]),
        Position(ledger[env, 2], ledger[env, 3], ledger[env, 4], ledger[env, 5]),
    )


@rule
def store(account: Account, position: Position, ledger: Array, env: int) -> None:
    ledger[env, 0], ledger[env, 1] = account
    ledger[env, 2], ledger[env, 3], ledger[env, 4], ledger[env, 5] = position
