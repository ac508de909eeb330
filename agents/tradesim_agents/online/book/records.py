"""What the kernel reads and writes. `Clock` to `LogRow` describe the rows of NumPy record arrays."""

from typing import Any, NamedTuple

from tradesim.compiler.enums import IntEnum
from tradesim.engine.types import Array, Variant

SLEEVES = BOOK = 4  # the book's row comes after the sleeves'
Record = Any  # a row of one of the arrays below


class Role(IntEnum):
    VACANT, PRODUCTION, EXPLORER, CANARY, FALLBACK = range(5)


class Guard(IntEnum):
    """What overruled a target."""

    NONE, MAX_POSITION, STALE, DAILY_LOSS, ENDED, UNDECIDED = range(6)


class Gate(IntEnum):
    NONE, RISK, RETURN, RETURN_AGAINST_PRODUCTION, CAPITAL, COST = range(6)


ROLES, GUARDS = (tuple(member.name.lower() if member else "" for member in kind) for kind in (Role, Guard))


class Clock(NamedTuple):
    time: int  # of the latest bar
    open: int  # whether more symbols' bars may yet come for that time
    ticks: int  # times finished
    due: int  # the kernel stops when `ticks` gets here
    move: float  # an ordinary bar's move, as a fraction of an account at its largest position


class Sleeve(NamedTuple):
    """Returns are logs, net of costs, averaged over the symbols, and counted since the sleeve was taken."""

    version: int
    role: int
    share: float
    cap: float  # a canary's stage
    staged: int  # the tick at which that stage began
    bars: int
    growth: float
    peak: float
    cost: float
    lead: float  # over production
    harm: float  # what its share has cost the whole capital in this stage, against production
    recent_weight: float  # this and the next three are sums that fade over the length of a stage
    recent_growth: float
    recent_lead: float
    recent_square: float  # of the lead
    breach: int  # the gate just failed
    value: float
    threshold: float


class Holding(NamedTuple):
    """What the engine's ledger does not hold of one account in one symbol."""

    started: int
    ended: int  # by ruin or max_drawdown
    time: int  # of the last bar marked
    target: float  # decided at its close
    blend: float  # the book's: the sleeves' targets by their shares, at its last order
    day: int
    day_equity: float  # before that day's first bar
    halted: int  # for the rest of the day
    gain: float  # this and the next two gather until the tick is finished
    cost: float
    move: float


class Limits(NamedTuple):
    max_position: float
    daily_loss: float  # 0 is off
    explore_rate: float
    gated: int
    stage_bars: int
    drawdown: float
    shortfall: float
    cost: float


class Arrival(NamedTuple):
    """A bar to trade."""

    time: int
    row: int  # in the market
    symbol: int  # in the market
    account: int  # in the state
    stale: int
    alone: int  # no other symbol is known, so this bar finishes its tick
    draw: float  # uniform, for the explorer


class LogRow(NamedTuple):
    """A decision at a bar's close, and what came of it in the next bar."""

    decided: int
    version: int
    role: int
    share: float
    action: float
    probability: float
    guard: int
    target: float
    equity: float
    units: float
    earned: float  # in the book's record: production's return in this bar
    settled: int
    fill_units: float
    fill_price: float
    cost: float
    gain: float


class Books(NamedTuple):
    clock: Array  # (1,) Clock
    sleeves: Array  # (SLEEVES,) Sleeve
    holdings: Array  # (symbols, SLEEVES + 1) Holding
    ledgers: Array  # (symbols, SLEEVES + 1, len(LEDGER_FIELDS))
    memories: Array  # (symbols, SLEEVES, the widest so far) float32, of networks that have one


class Blotter(NamedTuple):
    arrivals: Array  # (arrivals,) Arrival, in time order
    variant: Variant
    choices: Array  # the actions that an explorer draws from
    steps: Array  # (rows, SLEEVES + 1) LogRow
    terms: Array  # (SLEEVES + 1, 2, terms, rows), as the step notes them and `pay` leaves them
    rewards: Array  # (SLEEVES + 1, rows), their sums
    accounts: Array  # (rows, SLEEVES, account features) float32: as observed
    trades: Array  # (arrivals, 3) Entry: the book's event, order and forced exit
