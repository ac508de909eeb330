"""The broker of a dry run, which has a venue's prices but an imaginary account."""

import math

from tradesim.market import Period
from tradesim.venues import VenueError
from tradesim_agents.online.live.brokers.base import Balance, Broker, Needs, Outcome, Payment
from tradesim_agents.online.live.records import Records
from tradesim_agents.online.live.types import Order


class DryRun(Broker):
    """Fills every order at the venue's last price, with no fee. It sends no order, and reads no account."""

    def __init__(self, venue: Broker, records: Records) -> None:
        self.instruments = venue.instruments
        self._venue = venue
        self._records = records

    def now(self) -> int:
        return self._venue.now()

    def sessions(self, now: int) -> list[Period]:
        return self._venue.sessions(now)

    def prices(self, since: int) -> dict[str, float]:
        return self._venue.prices(since)

    def corporate_actions(self, period: Period) -> list[Payment]:
        return self._venue.corporate_actions(period)

    def balance(self) -> Balance:
        account = self._records.read_account()
        return Balance(math.inf, {symbol: holding.units for symbol, holding in account.holdings.items()})

    def check_account(self, needs: Needs) -> None:
        """Accept any policy."""

    def send(self, order: Order) -> None:
        """Send nothing."""

    def is_refusal(self, error: VenueError) -> bool:
        return True

    def look_up(self, order: Order) -> Outcome:
        return Outcome(True, abs(order.units), order.price, time=order.sent_at, message="dry run")

    def cancel(self, order: Order) -> None:
        """Cancel nothing, since no order stays open."""
