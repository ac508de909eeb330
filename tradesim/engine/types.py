"""What the step reads and writes. `Market` is fixed, `State` changes, and `Output` is what an agent sees.

`Bar`, `Extra`, `Slot`, `Rules` and `Span` describe the rows of NumPy record arrays, which keep a row's values together.
"""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler.enums import IntEnum

Array = Any  # a NumPy array on the CPU, a device array on the GPU


def record_type(fields: Any) -> np.dtype:
    return np.dtype((np.record, [(name, kind) for name, kind in fields.__annotations__.items()]), align=True)


class Bar(NamedTuple):
    open: float
    high: float
    low: float
    close: float
    vol: float  # ATR(14) over the close, times any leverage from `vol_target`, for the reward
    scale: float  # the same over a fixed window, for the observation, which must forget old bars


class Extra(NamedTuple):
    """What only some markets need of a bar, kept apart so that the others never load it."""

    days: float  # since the previous bar's open
    half_spread: float
    volume: float  # the latest above zero; infinite before there is one
    funding_rate: float
    leverage: float  # what a target of 1 is worth, in equities; 0 until `vol_target` has an estimate
    atr: float
    room: float  # the units that an order may fill in this bar
    interest: float  # that cash has earned since the previous bar, as a fraction
    factor: float  # prices here are the real ones times this, and units the real ones over it
    kept: float  # of the units held at the last close: the rest is paid out as a dividend, or at a roll
    events: int  # of `Event`
    locked: int  # 1 if the price stands at its upper limit for the whole bar, and −1 at its lower
    moment: int  # equal for those of a portfolio's bars in one slot whose orders fill at the same time


class Event(IntEnum):
    """Of a bar, as bits."""

    DIVIDEND = 1
    ROLL = 2  # it is a new contract's first
    LAST = 4  # by the clock, of a session that must end flat
    NEW_SESSION = 8  # the bar before was in such a session, and this one is not in the same
    DELISTING = 16  # its close is what holders were paid, which no stop can get out ahead of


class Slot(NamedTuple):
    """A time in a portfolio's calendar."""

    listed: int  # symbols that can be held, or 1 if there are none
    scheduled: int  # 1 if `rebalance` names a period of the calendar, and this is its rebalance
    interest: float  # as an `Extra`'s


class Group(IntEnum):
    """The groups of rules that most markets do without, as bits."""

    EXITS = 1  # stops, take-profit, margin and the drawdown limit
    EXTRAS = 2  # whatever reads an `Extra`
    HALTS = 4
    RESIZES = 8  # vol_target and max_leverage
    EVENTS = 16  # each `Event`, and real prices
    TERMS = 32  # a broker's: limit orders, the cap on volume, ATR stops, the least fee, ticks, cash accounts, interest
    FLAT_FEES = 64  # a fixed or a least fee, which a small order is not worth


class Variant(NamedTuple):
    """What a kernel is built from, each as a set of bits. It is a constant there, so what is off is not compiled."""

    groups: int  # of `Group`
    terms: int  # by their order in `reward.TERMS`
    features: int  # by their order in `ACCOUNT_FEATURES`
    portfolio: int = 0
    own: int = 0  # the fingerprint of the `reward_fn`, if there is one. A subclass then has the function


class Rules(NamedTuple):
    """One symbol's settings, as fractions and flags."""

    cash: float
    fee_rate: float
    fee_per_unit: float
    fee_fixed: float
    fee_min: float  # minus infinity when off
    maker_rate: float
    half_spread: float
    slippage: float
    slippage_points: float  # of the real price
    impact: float
    borrow_rate: float  # a day
    interest_rate: float  # a day
    multiplier: float
    lot_size: float  # here and below, 0 is off
    tick_size: float
    no_trade_band: float
    stop_loss: float
    take_profit: float
    trailing_stop: float
    stop_atr: float
    take_profit_atr: float
    limit: float  # from the close; negative for market orders
    strict_tick: float  # a tick as a fraction of the price, for strict limit fills; negative for the usual fills
    maintenance_margin: float
    lowest_share: float  # of its peak, at which equity ends the episode
    max_leverage: float  # this and the next are infinite when off
    resize_band: float
    max_gross: float
    least_weight: float  # this and the next are infinite when off
    most_weight: float
    loss_aversion: float
    position_scale: float  # brings the largest target to 1 in the observation
    groups: int  # those of `Group` that are on
    terms: int  # the reward terms that have a weight
    cash_account: int
    funded: int  # 1 if a long position ties up cash, as a future does not
    sized_in_units: int
    sized_by_risk: int
    rebalance_bars: int
    continuous: int
    window: int
    episode_bars: int


class Span(NamedTuple):
    """Rows that an episode may be drawn from. A portfolio's are slots."""

    symbol: int
    first: int
    starts: int  # how many rows from `first` an episode may start at
    last: int


class Market(NamedTuple):
    bars: Array  # (rows,) Bar
    extras: Array  # (rows,) Extra; one unread row when no symbol has EXTRAS
    halted: Array  # (rows,) bool, also outside the session; read only for a symbol that has HALTS
    features: Array  # (rows, features) float32
    forecast: Array  # (rows,) float32; one unread row when none is observed
    rules: Array  # (symbols,) Rules
    positions: Array  # (actions,) float64; for a Box, its two bounds
    weights: Array  # (terms,) float64, of the reward
    # For a portfolio; otherwise each has one unread value.
    rows: Array  # (slots, symbols) int32: the symbol's latest row, or −1 while it cannot be held
    slots: Array  # (slots,) Slot


class Account(NamedTuple):
    cash: float  # quote currency
    equity: float  # at the last close
    peak: float  # the highest such equity
    deepest: float  # the worst drawdown so far
    mean_move: float  # this and the next fade, in ordinary moves, and are followed only for the `sharpe` term
    mean_square: float


class Position(NamedTuple):
    target: float
    units: float  # negative when short
    start_equity: float  # when the open segment began
    bars_held: float  # closes marked since then
    entry_price: float  # the mean over the orders that built the position; followed only with EXITS
    best_price: float  # since it was opened, likewise
    entry_atr: float  # at those orders' decisions, likewise


class Holding(NamedTuple):
    """What a portfolio keeps of a leg, beside its `Position`."""

    cash: float  # with the position's value: the account's equity as the segment began, plus the leg's profit since
    order: float  # the weight that waits for an open; NaN if none does


LEDGER_FIELDS = Account._fields + Position._fields  # the columns of `State.ledger`
LEG_FIELDS = Position._fields + Holding._fields  # a portfolio's has its `Account`, and then these for each symbol


class Cursor(IntEnum):
    """The columns of `State.cursor`. An env's random stream is its two keys and the number of draws made."""

    ROW, STOP, SYMBOL, ENDED, KEY_LOW, KEY_HIGH, DRAWS = range(7)
    FIRST = SYMBOL  # a portfolio has every symbol, and keeps its episode's first slot here


class State(NamedTuple):
    ledger: Array  # (envs, LEDGER_FIELDS) float64
    cursor: Array  # (envs, Cursor) int64


class Moment(IntEnum):
    CURRENT, FINAL = range(2)  # FINAL is as the episode that has just ended left it


class Value(IntEnum):
    REWARD, EQUITY, POSITION, FINAL_EQUITY, FINAL_POSITION, SHORTFALL = range(6)


class LegValue(IntEnum):
    WEIGHT, FINAL_WEIGHT, REWARD = range(3)


class Flag(IntEnum):
    TERMINATED, TRUNCATED, DONE = range(3)


class Fault(IntEnum):
    NONE, BAD_ACTION, NEEDS_RESET, BAD_REWARD = range(4)


class Autoreset(IntEnum):
    NEXT_STEP, SAME_STEP, DISABLED = range(3)


class Request(IntEnum):
    """What a reset is asked to do with an env."""

    KEEP, RESTART, RESTART_STAGGERED = range(3)


class Output(NamedTuple):
    observations: Array  # (Moment, envs, size) float32; a portfolio's is (Moment, envs, symbols, size)
    values: Array  # (Value, envs) float64
    flags: Array  # (Flag, envs) bool
    legs: Array  # (LegValue, envs, symbols) float64 for a portfolio; otherwise one unwritten value
    terms: Array  # (planes, terms, envs) float64: first the reward's terms, weighted, as `pay` leaves them
    fault: Array  # (2,) int64: a Fault, and the env that has it
