"""The records that the trading loop keeps between bars. Each class but `Accounts` describes a row of a NumPy array.

Up to four policies are deployed at once. Each trades a notional account as if it had all the capital, which supplies
the policy's observations and the returns that it is judged by. The capital itself is in the book, which
holds the policies' positions weighted by their shares. A `holder` is an index that selects one of these accounts: 0 to
3 for the deployed policies, and `BOOK` for the book.
"""

from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler import IntEnum

MAX_POLICIES = 4
BOOK = MAX_POLICIES  # the holder index of the book, which is the account that holds the capital
HOLDERS = MAX_POLICIES + 1
NEVER = int(np.iinfo(np.int64).min)  # a time before every bar, for compiled code, which has no None

Array = Any  # a NumPy array
Row = Any  # one row of a record array


class Role(IntEnum):
    """A deployed policy's role: production, its exploring copy, a canary on trial, or the previous production."""

    VACANT = 0
    PRODUCTION = 1
    EXPLORER = 2
    CANARY = 3
    FALLBACK = 4


class Guard(IntEnum):
    """The safeguard, such as the position limit or the daily loss limit, that overruled a policy's target position.

    If several did, the member with the highest number is reported.
    """

    NONE = 0
    MAX_POSITION = 1
    STALE = 2
    DAILY_LOSS = 3
    ENDED = 4
    UNDECIDED = 5


class Gate(IntEnum):
    """A check on drawdown, return or cost that a deployed policy must pass at every bar, or else be rolled back."""

    NONE = 0
    RISK = 1
    RETURN = 2
    RETURN_AGAINST_PRODUCTION = 3
    CAPITAL = 4
    COST = 5


ROLE_NAMES = tuple(role.name.lower() if role else "" for role in Role)
GUARD_NAMES = tuple(guard.name.lower() if guard else "" for guard in Guard)


class Clock(NamedTuple):
    """The trading loop's progress: the latest timestamp, the bar count, and the market's recent volatility."""

    time: int  # of the latest bar, in nanoseconds
    is_open: int  # 1 while more symbols' bars may come for that time
    bars: int  # the number of times that are finished
    review_at: int  # the loop pauses when `bars` reaches this
    volatility: float  # the market's mean true range, as a fraction of equity at the largest position


class DeployedPolicy(NamedTuple):
    """A deployed policy version's role, its share of the capital, and the running metrics that it is judged by.

    Returns are log returns, net of costs, averaged over the accounts, and summed since the version was deployed.
    """

    version: int
    role: int
    share: float  # of the capital
    cap: float  # the largest share in a canary's stage
    stage_start: int  # the clock's `bars` when that stage began
    bars: int
    log_return: float
    peak: float  # the highest `log_return` so far
    cost: float  # as a fraction of equity
    lead: float  # its log return less production's
    capital_loss: float  # what its share has cost the whole capital in this stage, against production
    recent_bars: float  # the four `recent` sums decay exponentially, over the length of a stage
    recent_return: float
    recent_lead: float
    recent_squared_lead: float
    volatility: float  # the mean bar range of a portfolio policy's own weights; 0 where the market's applies
    failed_gate: int  # the `Gate` that it has just failed
    failed_value: float
    failed_threshold: float


class AccountStatus(NamedTuple):
    """The trading loop's flags and running totals for one account, which is a deployed policy's or the book.

    The account's cash and positions are in the engine's ledger instead.
    """

    started: int  # 1 once the account has been opened
    ended: int  # 1 once ruin or `max_drawdown` has ended it
    time: int  # of the last bar that it was marked at
    day: int  # the UTC day of that bar, counted from 1970
    day_equity: float  # before that day's first bar
    halted: int  # 1 if the daily loss limit has stopped it for the rest of the day
    must_decide: int  # 1 if a portfolio's next decision counts even between rebalances
    final_reward: float  # of the latest bar, if the episode ended there and so scored the open segment
    log_return: float  # since the last finished time
    cost: float  # since the last finished time, as a fraction of equity
    volatility: float  # measured at the latest bar, and reset once it has gone into the moving average


class LegStatus(NamedTuple):
    """The trading loop's record of one symbol in one account (a leg), chiefly its latest target position."""

    target: float  # decided at the last close. In a portfolio, NaN keeps the position
    blend: float  # in the book's account of one symbol: the policies' blended target at its last order
    cash: float  # in a portfolio: all the cash that the leg has brought the account
    opened: int  # in a portfolio: 1 if the leg's ledger has been stored


class Limits(NamedTuple):
    """The guardrails' settings, the exploration rate and the rollback thresholds, as a record for compiled code."""

    max_position: float  # infinite when off
    daily_loss: float  # 0 when off
    explore_rate: float
    has_gates: int  # 0 in a frozen run, which never pauses for a review
    stage_bars: int
    drawdown: float  # in multiples of the volatility in `Clock` or `DeployedPolicy`
    shortfall: float  # in multiples of the volatility times the square root of the number of bars
    cost: float  # in multiples of the volatility, per bar


class Accounts(NamedTuple):
    """The mutable state of paper trading: cash, positions, policy metrics and recurrent networks' hidden states.

    There is an account for each symbol, or one for a whole portfolio.
    """

    clock: Array  # (1,) Clock
    policies: Array  # (MAX_POLICIES,) DeployedPolicy
    statuses: Array  # (accounts, HOLDERS) AccountStatus
    legs: Array  # (symbols, HOLDERS) LegStatus
    ledgers: Array  # (accounts, HOLDERS, fields) float64: the engine's ledger of each account
    memories: Array  # (accounts, MAX_POLICIES, width) float32, for recurrent networks
