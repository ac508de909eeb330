"""The simulator's data types: the read-only `Market`, and the accounts, positions, orders and fills that change.

`Bar`, `BarExtras`, `CalendarTime`, `Rules` and `Span` describe the rows of NumPy record arrays, which keep a row's
values together in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler.enums import IntEnum

Array = Any  # a NumPy array on the CPU, a device array on the GPU


def record_type(fields: Any) -> np.dtype:
    """Return the NumPy record dtype that has the same fields as a `NamedTuple` class."""
    return np.dtype((np.record, list(fields.__annotations__.items())), align=True)


class Bar(NamedTuple):
    """One bar's adjusted prices, and its volatility (ATR over close), by which rewards and features are scaled."""

    open: float
    high: float
    low: float
    close: float
    vol: float  # the volatility unit for the reward: ATR(14) over the close, times any leverage from `vol_target`
    scale: float  # the volatility unit for the observation: over a fixed window, so that old bars cannot affect it


class BarExtras(NamedTuple):
    """Optional per-bar data, such as spread and funding, kept out of `Bar` to keep simple markets fast."""

    days: float  # calendar days since the previous bar's open
    half_spread: float  # as a fraction of the price
    funding_rate: float  # as a fraction of the position's value; longs pay when it is positive
    leverage: float  # the value of a target of 1, as a multiple of equity; 0 until `vol_target` has an estimate
    atr: float  # in price, for ATR stops
    volume_cap: float  # the most units that an order may fill in this bar
    interest: float  # the return on cash since the previous bar, as a fraction
    factor: float  # adjusted over unadjusted price, which is also unadjusted over adjusted units
    units_kept: float  # the share of the units held that remains after this bar's dividend or roll; the rest is cash
    events: int  # `Event` bits
    locked: int  # 1 if the price stands at its upper limit for the whole bar, −1 at its lower limit, otherwise 0
    moment: int  # equal for those bars of one time index whose orders fill at the same instant


class Event(IntEnum):
    """Bit flags for the events at a bar: a dividend, a futures roll, a session's start or end, or a delisting."""

    DIVIDEND = 1
    ROLL = 2  # the bar is a new futures contract's first
    SESSION_END = 4  # by the clock, the bar is the last of a session that must end flat
    NEW_SESSION = 8  # the bar before was in a session that must end flat, and this bar is not in that session
    DELISTING = 16  # the bar's close is what shareholders were paid, and no stop can get out ahead of it


class CalendarTime(NamedTuple):
    """A portfolio's data for one timestamp: how many symbols are listed, any scheduled rebalance, and interest."""

    listed: int  # the number of symbols that can be held and are in the universe, or 1 if there are none
    scheduled: int  # 1 if `rebalance` names a calendar period, and that period's rebalance falls here
    interest: float  # the return on cash since the previous time, as a fraction


class Group(IntEnum):
    """Bit flags for groups of optional trading rules, such as stops or halts, which are switched on together."""

    EXITS = 1  # stops, take-profit, margin and the drawdown limit
    EXTRAS = 2  # every rule that reads `BarExtras`
    HALTS = 4
    RESIZES = 8  # vol_target and max_leverage
    EVENTS = 16  # each `Event`, and unadjusted prices
    BROKER = 32  # limit orders, the volume cap, ATR stops, the minimum fee, ticks, cash accounts and interest
    FLAT_FEES = 64  # a fixed or minimum fee, which a small order is not worth


class Variant(NamedTuple):
    """A kernel's compile options: which trading rules, reward terms and account features it includes.

    They are compile-time constants, so the code for anything that is off is eliminated.
    """

    groups: int  # `Group` bits
    terms: int  # a bit for each reward term, in the order of `reward.TERMS`
    features: int  # a bit for each account feature, in the order of `ACCOUNT_FEATURES`
    portfolio: int = 0  # 1 if all symbols share one account
    custom_reward: int = 0  # the fingerprint of the `reward_fn`, or 0. A subclass then holds the function


class Rules(NamedTuple):
    """One symbol's settings, in the form that kernels read. Rates are fractions, and flags are 0 or 1."""

    cash: float  # the starting equity
    fee_rate: float
    fee_per_unit: float
    fee_fixed: float
    fee_min: float  # minus infinity if there is no minimum, since a rebate makes the fee negative
    maker_rate: float  # the fee rate for limit orders
    half_spread: float
    slippage: float
    slippage_points: float  # in points of the unadjusted price
    impact: float  # for an order as large as a bar's volume
    borrow_rate: float  # per day
    interest_rate: float  # per day
    multiplier: float
    lot_size: float  # 0 when off
    tick_size: float  # 0 when off
    no_trade_band: float
    stop_loss: float  # 0 when off
    take_profit: float  # 0 when off
    trailing_stop: float  # 0 when off
    stop_atr: float  # 0 when off
    take_profit_atr: float  # 0 when off
    limit_offset: float  # a limit order's distance from the decision's close, as a fraction of it
    strict_tick: float  # one tick as a fraction of the price, under `strict_limits`
    maintenance_margin: float
    min_equity_share: float  # the episode ends when equity falls to this share of its peak
    max_leverage: float  # infinite when off
    resize_band: float  # how far a position may drift from the size that `vol_target` wants; infinite when off
    max_gross: float
    min_weight: float  # minus infinity when off
    max_weight: float  # infinite when off
    loss_aversion: float
    position_scale: float  # brings the largest target to 1 in the observation
    groups: int  # the `Group` bits that are on for this symbol
    uses_limits: int  # whether the policy's orders are limit orders
    strict_limits: int  # whether a limit order fills only if the price trades well through it
    cash_account: int
    funded: int  # whether a long position ties up cash, which a future does not
    sized_in_units: int
    sized_by_risk: int
    rebalance_bars: int  # 0 if the calendar decides when to rebalance
    continuous: int  # whether an action is a target, and not an index into the positions
    window: int
    episode_bars: int


class LimitRules(NamedTuple):
    """The limits on a portfolio as a whole, in the form that kernels read."""

    portfolio_vol: float  # 0 when off
    max_net: float  # infinite when off
    max_beta: float  # infinite when off
    max_turnover: float  # infinite when off
    no_trade_band: float  # read only under `max_turnover`, when that of each symbol's `Rules` is 0


class Limits(NamedTuple):
    """The read-only arrays that the limits on a whole portfolio need."""

    rules: Array  # (1,) LimitRules
    members: Array  # (times, symbols) bool: whether the symbol can be held and is in the universe
    betas: Array  # (times, symbols) float32: each symbol's beta to the benchmark; needed only for `max_beta`
    years: Array  # (times,) float64: the time since the previous close


class Limit(IntEnum):
    """Bit flags for the limits that changed a portfolio's weights at one decision, and for the aims that it missed."""

    UNIVERSE = 1
    MAX_WEIGHT = 2
    MIN_WEIGHT = 4  # or `long_only`
    PORTFOLIO_VOL = 8
    MAX_NET = 16
    MAX_BETA = 32
    MAX_GROSS = 64
    MAX_TURNOVER = 128
    BELOW_PORTFOLIO_VOL = 256  # the other limits left no room to reach it
    ABOVE_MAX_TURNOVER = 512  # the other limits forced more trading than it allows
    LEFT_FLAT = 1024  # `max_net` or `max_beta` could be met only by holding nothing
    ABOVE_MAX_BETA = 2048  # meeting it within `max_net` would have taken more trading than `max_turnover` allows


class Worksheet(NamedTuple):
    """The arrays, each with a weight for every symbol, in which one portfolio's limits are worked out."""

    wanted: Array  # before the limits, and in the end after them; NaN for a symbol that gets no order
    fixed: Array  # the part that no limit can cut: a position that is left alone, or a positive `min_weight`
    free: Array  # the rest of the new weight
    held: Array  # before trading
    start: Array  # the free part of the weight held, once it is cut to the limits


class Span(NamedTuple):
    """A range of bars that episodes may be sampled from: one symbol's rows, or indices into a portfolio's timeline."""

    symbol: int
    first: int
    starts: int  # how many rows, from `first` on, an episode may start at
    last: int


class Market(NamedTuple):
    """The read-only arrays of bars, features and settings that the simulator reads. Unused ones hold a dummy row."""

    bars: Array  # (rows,) Bar
    extras: Array  # (rows,) BarExtras; needed only if a symbol has `Group.EXTRAS`
    halted: Array  # (rows,) bool, also true outside the session; read only for a symbol that has `Group.HALTS`
    volume: Array  # (rows,) the latest volume above zero, or infinity before it; read only under market impact
    features: Array  # (rows, features) float32
    forecast: Array  # (rows,) float32; needed only if a forecast is observed
    rules: Array  # (symbols,) Rules
    positions: Array  # (actions,) float64: the target of each discrete action, or the two bounds of a continuous one
    # A `Batch` swaps in buffers of its own for these two, so that `set_reward` can change them.
    reward_weights: Array  # (terms,) float64
    reward_terms: Array  # (1,) int64: a bit for each term that has a weight, which is quicker to test than the weights
    rows: Array  # (times, symbols) int32, for a portfolio: each symbol's latest row, or −1 while it cannot be held
    calendar: Array  # (times,) CalendarTime, for a portfolio
    # Where these two do not apply they are empty tuples, which add nothing to a kernel.
    risk: Any  # a portfolio's `RiskModel`
    limits: Any  # the `Limits` on a portfolio as a whole, if any is on


def map_arrays(function: Callable[[Array], Array], arrays: Any) -> Any:
    """Return a copy of a named tuple, such as a `Market`, with the function applied to its arrays at every depth."""
    if not isinstance(arrays, tuple):
        return function(arrays)
    return type(arrays)(*(map_arrays(function, each) for each in arrays))


class Account(NamedTuple):
    """An account's cash and equity at a bar's close, in the quote currency, with its drawdown and return statistics."""

    cash: float
    equity: float
    peak: float  # the highest equity at any close so far
    worst_drawdown: float  # so far, as a fraction of the peak
    mean_move: float  # the exponential mean of bar returns, in volatility units; kept only for the `sharpe` term
    mean_square: float  # the exponential mean of their squares; kept only for the `sharpe` term


class Position(NamedTuple):
    """What an account holds of one symbol."""

    target: float  # the target that the position stands for
    units: float  # negative when short
    start_equity: float  # when the open segment (the time for which this target has been held) began
    bars_held: float  # closes since the open segment began
    entry_price: float  # the mean over the orders that built the position; kept only with `Group.EXITS`
    best_price: float  # the most favourable since the position was opened; kept only with `Group.EXITS`
    entry_atr: float  # the mean ATR at those orders' decisions; kept only with `Group.EXITS`


class Reason(IntEnum):
    """Why an order or a fill happened: the policy's decision, a dividend or roll, or a forced exit such as a stop."""

    NONE = 0
    ORDER = 1  # the policy's decision, which ends one segment and starts the next
    # These keep the segment open.
    DIVIDEND = 2
    ROLL = 3
    RESIZE = 4
    # These are forced exits, which close the position.
    STOP_LOSS = 5
    TRAILING_STOP = 6
    TAKE_PROFIT = 7
    MARGIN = 8
    RUIN = 9
    MAX_DRAWDOWN = 10
    DELISTED = 11
    SESSION_END = 12


REASONS = tuple(reason.name.lower() for reason in Reason)


class Order(NamedTuple):
    """A request to change a position, as a target exposure and, once it is sized, as a number of units.

    A policy gives only the target, and `sizing.py` adds the units. A backtest sizes at the next bar's open, whereas a
    live order must be sized before that price is known.
    """

    reason: Reason  # NONE if there is nothing to trade
    target: float
    units: float  # the position to hold once it has filled; NaN until the order is sized
    price: float  # at which it was sized or, for a forced exit, triggered; NaN until the order is sized


class Fill(NamedTuple):
    """An order's execution report: the units traded, their price, and the costs.

    It holds nothing about the account's cash or equity, so a real broker's report could take a simulated one's place.
    """

    reason: Reason
    units: float  # bought, or sold when negative
    price: float  # paid or received for each unit
    quote: float  # the market's price before spread, slippage and impact
    fee: float  # in money
    slippage: float  # spread, slippage, impact and tick rounding, in money
    units_after: float  # the position afterwards. Adding `units` to the old one could leave a rounding error
    after_open: bool  # whether it is a limit order that filled later than the bar's open
    unfilled: float  # the share of the order that did not fill


class Transaction(NamedTuple):
    """A fill, with the position before it and the cash after it. The fill's reason is NONE if nothing was traded."""

    fill: Fill
    target: float  # the position's target afterwards
    closing_cost: float  # the part of the fee and slippage that belongs to the segment being closed
    boundary: float  # equity once that part is paid, at which one segment ends and the next starts
    cash: float  # afterwards
    before: Position  # the position before the fill


class Leg(NamedTuple):
    """One symbol's working state during one simulation step: its order, its position, and what it traded and paid.

    The last five fields start empty, and are filled in, in order, as the step proceeds.
    """

    symbol: int
    row: int  # the bar at whose close the decision was made
    order: Order  # the policy's decision
    position: Position
    event: Transaction  # at the decision's close: a dividend, a roll, or the end of a session whose bars stopped early
    carry: float  # borrow fees and interest paid
    trade: Transaction  # the policy's order, or a resize
    funding: float  # funding paid
    exit: Transaction  # a forced exit


class StepResult(NamedTuple):
    """Whether a step terminated the episode, by bankruptcy or the drawdown limit, and any debt left unpaid."""

    terminated: bool  # by ruin or the drawdown limit
    shortfall: float  # the money that ruin left unpaid
