"""Stores an account's state between steps as one row of floats, called a ledger.

A portfolio's ledger holds the `Account` fields, and then each symbol's `Position` and `LegState`. A single-symbol
account's ledger holds the `Account` and one `Position`.

Under limits on the whole portfolio, the ledger goes on with a `VolState`, and then a `Worksheet`, whose values mean
nothing between steps.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import index, row_reader, rule
from tradesim.engine.legs import flat_position
from tradesim.engine.types import Account, Array, Position, Variant, Worksheet


class LegState(NamedTuple):
    """A portfolio's per-symbol state besides the `Position`: the open trade's cash balance, and any pending order."""

    segment_cash: float  # the equity when the open trade began, plus its profit, less the position's value
    pending_weight: float  # the weight of an order that waits for the symbol's next open; NaN if there is none


class VolState(NamedTuple):
    """What `portfolio_vol` remembers of an account. Every field starts at 0."""

    scale: float  # the factor that it last applied to the targets
    aim: float  # the yearly volatility that it then aimed at
    surprises: float  # the fading sum of the squared returns, each over the yearly variance that was aimed at
    years: float  # the fading sum of those returns' lengths, which `surprises` would equal if the aim were met


NO_VOL_STATE = VolState(0.0, 0.0, 0.0, 0.0)
VOL_STATE_WIDTH = len(VolState._fields)

# The columns of a single-symbol ledger, by the names that checkpoints and registries store them under.
_STORED_NAMES = {"worst_drawdown": "deepest"}
LEDGER_FIELDS = tuple(_STORED_NAMES.get(name, name) for name in Account._fields + Position._fields)
LEG_FIELDS = Position._fields + LegState._fields  # the columns of each leg in a portfolio's ledger

ACCOUNT_WIDTH = len(Account._fields)
_POSITION_WIDTH = len(Position._fields)
_LEG_WIDTH = len(LEG_FIELDS)
# A bit for each column that a kernel without optional rules never changes.
_OPTIONAL_COLUMNS = sum(2 ** LEDGER_FIELDS.index(name) for name in ("mean_move", "mean_square", "entry_atr"))
_read_account = row_reader(ACCOUNT_WIDTH)
_read_position = row_reader(_POSITION_WIDTH)


def ledger_width(symbols: int | None = None, has_limits: bool = False) -> int:
    """Return how many floats store an account: a portfolio of `symbols` symbols, or a single-symbol one if None."""
    if symbols is None:
        return len(LEDGER_FIELDS)
    return scale_column(symbols) + (VOL_STATE_WIDTH + len(Worksheet._fields) * symbols if has_limits else 0)


def legs_of(ledger: Array, symbols: int) -> Array:
    """Return the per-symbol part of a portfolio's state array, as a view of shape (symbols, len(LEG_FIELDS))."""
    return ledger[ACCOUNT_WIDTH : scale_column(symbols)].reshape(-1, _LEG_WIDTH)


@rule
def scale_column(symbols: int) -> int:
    """Return where a portfolio with limits stores its `VolState`, whose first field is the scale."""
    return ACCOUNT_WIDTH + symbols * _LEG_WIDTH


@rule
def load_vol_state(ledger: Array, symbols: int) -> VolState:
    """Return the `VolState` from the state array of a portfolio with limits."""
    start = index(scale_column(symbols))
    return VolState(ledger[start], ledger[start + 1], ledger[start + 2], ledger[start + 3])


@rule
def store_vol_state(state: VolState, ledger: Array, symbols: int) -> None:
    """Write the `VolState` into the state array of a portfolio with limits."""
    for column, value in enumerate(state[:]):
        ledger[index(scale_column(symbols) + column)] = value


@rule
def worksheet_of(ledger: Array, symbols: int) -> Worksheet:
    """Return views of the working space in the state array of a portfolio with limits."""
    space = ledger[scale_column(symbols) + VOL_STATE_WIDTH :]
    return Worksheet(
        space[:symbols],
        space[symbols : 2 * symbols],
        space[2 * symbols : 3 * symbols],
        space[3 * symbols : 4 * symbols],
        space[4 * symbols :],
    )


@rule
def open_ledger(account: Account, ledger: Array) -> None:
    """Initialise an account's state array (`ledger`) with this account, no positions and no pending orders."""
    store_account(account, ledger)
    for column in range(ACCOUNT_WIDTH, ledger.size):
        ledger[index(column)] = 0.0
    for symbol in range((ledger.size - ACCOUNT_WIDTH) // _LEG_WIDTH):  # This may run on into a worksheet, harmlessly.
        store_leg(flat_position(), LegState(0.0, math.nan), ledger, symbol)


@rule
def load_account(ledger: Array) -> Account:
    """Return the `Account` (cash, equity and their statistics) that is stored in an account's state array."""
    return Account(*_read_account(ledger, 0))


@rule
def store_account(account: Account, ledger: Array) -> None:
    """Write an account's cash, equity and statistics into its state array `ledger`, leaving the positions unchanged."""
    for column, value in enumerate(account[:]):
        ledger[column] = value


@rule
def load_position(ledger: Array, leg: int) -> Position:
    """Return the `Position` of symbol number `leg` from an account's state array. Use 0 for a single-symbol account."""
    return Position(*_read_position(ledger, index(ACCOUNT_WIDTH + leg * _LEG_WIDTH)))


@rule
def load_leg_state(ledger: Array, symbol: int) -> LegState:
    """Return a symbol's `LegState` (its open trade's cash and its pending order) from a portfolio's state array."""
    start = index(ACCOUNT_WIDTH + symbol * _LEG_WIDTH) + _POSITION_WIDTH
    return LegState(ledger[start], ledger[start + 1])


@rule
def store_leg(position: Position, state: LegState, ledger: Array, symbol: int) -> None:
    """Write one symbol's position, its open trade's cash and its pending order into a portfolio's state array."""
    start = index(ACCOUNT_WIDTH + symbol * _LEG_WIDTH)
    for column, value in enumerate(position[:] + state[:]):
        ledger[index(start + column)] = value


@rule
def store_pending_weight(weight: float, ledger: Array, symbol: int) -> None:
    """Write the weight of one symbol's waiting order into a portfolio's state array. NaN cancels any order."""
    ledger[index(ACCOUNT_WIDTH + symbol * _LEG_WIDTH) + _POSITION_WIDTH + 1] = weight


@rule
def load_single(ledgers: Array, row: int) -> tuple[Account, Position]:
    """Return the `Account` and `Position` stored in `ledgers[row]`, the state of one single-symbol account."""
    return load_account(ledgers[row]), load_position(ledgers[row], 0)


@rule
def store_single(account: Account, position: Position, ledgers: Array, row: int) -> None:
    """Write an `Account` and its `Position` into `ledgers[row]`, the state of one single-symbol account."""
    for column, value in enumerate(account[:] + position[:]):
        ledgers[row, column] = value


@rule
def update_single(variant: Variant, account: Account, position: Position, ledgers: Array, row: int) -> None:
    """Write a single-symbol account and its position into `ledgers[row]`, skipping columns that cannot have changed.

    Those are the columns that only optional rules use, when `variant` has no such rules compiled in.
    """
    for column, value in enumerate(account[:] + position[:]):
        if variant.groups or not _OPTIONAL_COLUMNS >> column & 1:
            ledgers[row, column] = value
