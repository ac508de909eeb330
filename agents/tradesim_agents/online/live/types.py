"""The real account as tradesim keeps it, and its orders. Times are the venue's, in nanoseconds since 1970 UTC."""

from dataclasses import dataclass, field
from enum import StrEnum

POLICY = "policy"  # the reason for an order that follows the book
UNIT_DECIMALS = 9  # Units are rounded to this many decimals, so that 0.3 − 0.1 is 0.2.


def exact(units: float) -> float:
    """Return a number of units without the rounding error that adding floats leaves."""
    return round(units, UNIT_DECIMALS) + 0.0


class Mode(StrEnum):
    """Where orders go: nowhere, to the venue's demo account, or to a real account."""

    DRY = "dry"
    DEMO = "demo"
    REAL = "real"


class Halt(StrEnum):
    """What the user has asked for in place of trading: no orders at all, or only those that close positions."""

    KEEP = "keep"
    CLOSE = "close"


class Status(StrEnum):
    """What is known of an order. One that is `UNKNOWN` or `OPEN` is pending, and freezes its symbol."""

    UNKNOWN = "unknown"  # It has been recorded, and may or may not have reached the venue.
    OPEN = "open"  # The venue has it, and may fill more of it.
    DONE = "done"  # The venue has finished with it, whether it filled wholly, partly or not at all.
    REFUSED = "refused"
    LOST = "lost"  # It never reached the venue.


@dataclass
class Order:
    """A market order, why it was sent, and what became of it. Units are signed, and negative for a sale."""

    id: str  # by which the venue knows it too
    time: int | None  # of the bar whose decision it carries out
    symbol: str
    reason: str  # policy, daily_loss, max_drawdown or close
    close: float  # of that bar
    price: float  # the venue's last price when the order was sent
    wanted: float
    held: float
    units: float
    sent_at: int
    status: str = Status.UNKNOWN
    filled: float = 0.0
    fill_price: float | None = None
    fee: float = 0.0
    filled_at: int | None = None
    missing_since: int | None = None  # when the venue first said that it has no such order
    message: str = ""

    @property
    def reduces(self) -> bool:
        """Whether the order makes the position smaller. No order takes a position through zero."""
        return self.units * self.held < 0


@dataclass
class Holding:
    """The real account's position in one symbol by tradesim's own fills, and the position that is wanted."""

    units: float = 0.0
    cash: float = 0.0  # all the money that the symbol has brought in, after fees and funding
    price: float = 0.0  # the latest that was seen
    priced_at: int = 0

    wanted: float = 0.0  # not yet rounded to lots
    bar_time: int | None = None  # of the decision that `wanted` stands for
    close: float = 0.0  # of that bar
    sized_at: int = 0  # when `wanted` was last worked out
    scale: float = 1.0  # the real money over the book's, at that time
    simulated: float = 0.0  # the units that the book was expected to hold after that decision
    simulated_orders: int | None = None  # how many orders the book would have made by then. None asks for resizing
    added: float = 0.0  # the value of the fills that have enlarged the position since that decision

    changed_at: int = 0  # when the last change of `units` was learned of
    failures: int = 0  # the orders in a row that filled nothing
    failed_units: float = 0.0  # of the last of them
    next_order_at: int = 0  # for an order on the same side as that one

    @property
    def profit(self) -> float:
        """All that the symbol has earned, with the position valued at its latest price."""
        return self.cash + self.units * self.price


@dataclass
class Account:
    """The part of a venue's account that one registry trades: its money, its limits and its positions."""

    broker: str
    mode: str
    has_url: bool  # whether `--url` stands in for the venue
    bar_ns: int
    is_portfolio: bool
    capital: float  # the money that it began with
    started_at: int
    max_capital: float | None = None
    max_order: float | None = None
    feed: str | None = None  # of Alpaca's bars
    daily_loss: float | None = None
    max_drawdown: float | None = None

    equity: float = 0.0  # at the last reading: `own_equity`, or the venue's figure for the whole account if lower
    checked_equity: float = 0.0  # at the last check of the limits on losses, which are made while the market is open
    peak: float = 0.0  # at any check
    day: int = 0  # the UTC day of the last check, counted from 1970
    day_equity: float = 0.0  # at the last check before that day
    stop: str | None = None  # the name of the loss limit that keeps the account flat
    payments_read_at: int = 0
    holdings: dict[str, Holding] = field(default_factory=dict)

    @property
    def own_equity(self) -> float:
        """The capital plus all that the registry's symbols have earned."""
        return self.capital + sum(holding.profit for holding in self.holdings.values())
