"""Stores an account between steps as a ledger, which is one row of floats.

A ledger has the `Account`, and then each leg's `Position` and `LegState`. A single-symbol account needs no `LegState`,
so its ledger ends after its one `Position`.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import index, row_reader, rule
from tradesim.engine.legs import flat_position
from tradesim.engine.types import Account, Array, Position, Variant


class LegState(NamedTuple):
    """What a portfolio keeps of a leg between steps, beside its `Position`."""

    segment_cash: float  # plus the position's value, this is the equity as the segment began plus the leg's profit
    pending_weight: float  # the weight of an order that waits for the symbol's next open; NaN if there is none


# The columns of a single-symbol ledger, by the names that checkpoints and registries store them under.
_STORED_NAMES = {"worst_drawdown": "deepest"}
LEDGER_FIELDS = tuple(_STORED_NAMES.get(name, name) for name in Account._fields + Position._fields)
LEG_FIELDS = Position._fields + LegState._fields  # the columns of each leg in a portfolio's ledger

_ACCOUNT_WIDTH = len(Account._fields)
_POSITION_WIDTH = len(Position._fields)
_LEG_WIDTH = len(LEG_FIELDS)
# A bit for each column that a kernel without optional rules never changes.
_OPTIONAL_COLUMNS = sum(2 ** LEDGER_FIELDS.index(name) for name in ("mean_move", "mean_square", "entry_atr"))
_read_account = row_reader(_ACCOUNT_WIDTH)
_read_position = row_reader(_POSITION_WIDTH)


def ledger_width(symbols: int | None = None) -> int:
    """Return the length of the ledger of a portfolio of so many symbols or, given none, of a single-symbol account."""
    return len(LEDGER_FIELDS) if symbols is None else _ACCOUNT_WIDTH + symbols * _LEG_WIDTH


def legs_of(ledger: Array) -> Array:
    """Return a view of a portfolio's ledger that has a row of `LEG_FIELDS` for each leg."""
    return ledger[_ACCOUNT_WIDTH:].reshape(-1, _LEG_WIDTH)


@rule
def open_ledger(account: Account, ledger: Array) -> None:
    """Write this account into a ledger of either kind, with no positions and no pending orders."""
    store_account(account, ledger)
    for column in range(_ACCOUNT_WIDTH, ledger.size):
        ledger[index(column)] = 0.0
    for symbol in range((ledger.size - _ACCOUNT_WIDTH) // _LEG_WIDTH):
        store_leg(flat_position(), LegState(0.0, math.nan), ledger, symbol)


@rule
def load_account(ledger: Array) -> Account:
    """Return the account in a ledger of either kind."""
    return Account(*_read_account(ledger, 0))


@rule
def store_account(account: Account, ledger: Array) -> None:
    """Write the account into a ledger of either kind, and leave its positions as they are."""
    for column, value in enumerate(account[:]):
        ledger[column] = value


@rule
def load_position(ledger: Array, leg: int) -> Position:
    """Return the position of one of a ledger's legs. A single-symbol account has only leg 0."""
    return Position(*_read_position(ledger, index(_ACCOUNT_WIDTH + leg * _LEG_WIDTH)))


@rule
def load_leg_state(ledger: Array, symbol: int) -> LegState:
    """Return what a portfolio's ledger keeps of a symbol beside its position."""
    start = index(_ACCOUNT_WIDTH + symbol * _LEG_WIDTH) + _POSITION_WIDTH
    return LegState(ledger[start], ledger[start + 1])


@rule
def store_leg(position: Position, state: LegState, ledger: Array, symbol: int) -> None:
    """Write a symbol's position and state into a portfolio's ledger."""
    start = index(_ACCOUNT_WIDTH + symbol * _LEG_WIDTH)
    for column, value in enumerate(position[:] + state[:]):
        ledger[index(start + column)] = value


@rule
def load_single(ledgers: Array, row: int) -> tuple[Account, Position]:
    """Return the account and the position in one row of a table of single-symbol ledgers."""
    return load_account(ledgers[row]), load_position(ledgers[row], 0)


@rule
def store_single(account: Account, position: Position, ledgers: Array, row: int) -> None:
    """Write an account and its position into one row of a table of single-symbol ledgers."""
    for column, value in enumerate(account[:] + position[:]):
        ledgers[row, column] = value


@rule
def update_single(variant: Variant, account: Account, position: Position, ledgers: Array, row: int) -> None:
    """Overwrite one row of a table of single-symbol ledgers, but skip the columns that this kernel never changes."""
    for column, value in enumerate(account[:] + position[:]):
        if variant.groups or not _OPTIONAL_COLUMNS >> column & 1:
            ledgers[row, column] = value
