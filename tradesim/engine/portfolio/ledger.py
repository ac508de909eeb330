"""A portfolio's ledger is one row: the `Account`, and then each symbol's `LEG_FIELDS`."""

import math

from tradesim.compiler.jit import index, rule
from tradesim.engine.legs import flat
from tradesim.engine.step import read_account, read_position
from tradesim.engine.types import LEG_FIELDS, Account, Array, Holding, Position

_ACCOUNT, _POSITION, _LEG = len(Account._fields), len(Position._fields), len(LEG_FIELDS)


def ledger_width(symbols: int) -> int:
    return _ACCOUNT + symbols * _LEG


def legs_of(ledger: Array) -> Array:
    """A (symbols, LEG_FIELDS) view, for the host."""
    return ledger[_ACCOUNT:].reshape(-1, _LEG)


@rule
def load_account(ledger: Array) -> Account:
    return Account(*read_account(ledger, 0))


@rule
def load_leg(ledger: Array, symbol: int) -> tuple[Position, Holding]:
    at = index(_ACCOUNT + symbol * _LEG)
    return Position(*read_position(ledger, at)), Holding(ledger[at + _POSITION], ledger[at + _POSITION + 1])


@rule
def store_account(account: Account, ledger: Array) -> None:
    for column, value in enumerate(account[:]):
        ledger[column] = value


@rule
def store_leg(position: Position, held: Holding, ledger: Array, symbol: int) -> None:
    at = index(_ACCOUNT + symbol * _LEG)
    for column, value in enumerate(position[:] + held[:]):
        ledger[index(at + column)] = value


@rule
def open_ledger(account: Account, ledger: Array) -> None:
    store_account(account, ledger)
    for symbol in range((ledger.size - _ACCOUNT) // _LEG):
        store_leg(flat(), Holding(0.0, math.nan), ledger, symbol)
