"""What live trading needs of a venue. Each adapter translates these calls, and makes no decision of its own."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from tradesim.market import Period
from tradesim.venues import VenueError
from tradesim_agents.online.live.types import Order


class Instrument(NamedTuple):
    """The sizes of order that a venue accepts for one symbol."""

    lot: float  # every order is a multiple of this many units
    min_units: float
    max_units: float
    min_value: float  # of an order that enlarges a position


class Balance(NamedTuple):
    """A venue's account as the venue reports it, which may be before its latest fills."""

    equity: float  # of the whole account
    positions: dict[str, float]  # A symbol that is left out is not held.


class Outcome(NamedTuple):
    """What a venue says of an order that it has received."""

    is_final: bool
    size: float = 0.0  # the units filled, without a sign
    price: float | None = None  # their mean
    fee: float = 0.0
    time: int | None = None
    message: str = ""


class Payment(NamedTuple):
    """A funding payment, a dividend or a split."""

    id: str
    time: int
    symbol: str
    kind: str  # funding, dividend or split
    value: float  # the money received, the dividend for each share, or the new shares for each old one


class Needs(NamedTuple):
    """What a policy needs of an account."""

    leverage: float  # the most that its positions may be worth, as a multiple of its equity
    shorts: bool


class Broker(ABC):
    """A connection to one venue, for some symbols. Any method may raise `VenueError`.

    `instruments` has those of the symbols that the venue trades now.
    """

    instruments: dict[str, Instrument]

    @abstractmethod
    def now(self) -> int:
        """Return the time by the venue's clock."""

    def sessions(self, now: int) -> list[Period]:
        """Return the recent periods in which the market is open, including any that contains `now`."""
        return [Period()]

    @abstractmethod
    def prices(self, since: int) -> dict[str, float]:
        """Return the last price of each symbol. A venue that closes gives only those of trades made `since`."""

    @abstractmethod
    def balance(self) -> Balance:
        """Return the account's equity, and its positions in the symbols."""

    @abstractmethod
    def check_account(self, needs: Needs) -> None:
        """Raise `InputError` if the account is in a mode that is not handled, or lacks what the policy needs."""

    @abstractmethod
    def send(self, order: Order) -> None:
        """Send a market order, in exactly one request."""

    @abstractmethod
    def is_refusal(self, error: VenueError) -> bool:
        """Return whether this error from `send` proves that the order was not accepted."""

    @abstractmethod
    def look_up(self, order: Order) -> Outcome | None:
        """Return what has become of an order, or None if the venue has no order with its id."""

    @abstractmethod
    def cancel(self, order: Order) -> None:
        """Ask the venue to cancel what is left of an order, unless it has ended. Only `look_up` tells the outcome."""

    def funding(self, period: Period) -> list[Payment]:
        """Return the funding that the account received or paid for the symbols in a period."""
        return []

    def corporate_actions(self, period: Period) -> list[Payment]:
        """Return the symbols' splits and dividends that took effect in a period."""
        return []


def forbids_requests(error: VenueError) -> bool:
    """Return whether an error asks for a pause or reports a ban, so that no other request may follow it at once."""
    return error.retry_after_s is not None or error.status in (418, 429, 451) or error.kind == "RateLimitExceeded"


def current_session(sessions: Sequence[Period], now: int) -> Period | None:
    """Return the session that is open at this time, or None if the market is closed."""
    return next((session for session in sessions if session.start <= now < session.end), None)


def size_as_text(order: Order) -> str:
    """Return an order's size in decimal digits, without a sign, an exponent or needless zeros."""
    return format(Decimal(repr(abs(order.units))).normalize(), "f")
