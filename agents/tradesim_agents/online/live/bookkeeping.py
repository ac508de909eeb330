"""Brings tradesim's own books of the real account up to date with the venue, and finds where the two disagree."""

import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tradesim.errors import notify
from tradesim.market import DAY_NS, MINUTE_NS, SECOND_NS, Period, stamp
from tradesim.venues import VenueError
from tradesim_agents.online.live.brokers.base import (
    Balance,
    Broker,
    Outcome,
    Payment,
    current_session,
    forbids_requests,
)
from tradesim_agents.online.live.records import Records
from tradesim_agents.online.live.sizing import whole_lots
from tradesim_agents.online.live.types import POLICY, Account, Holding, Order, Status, exact

# The longest that a request is taken to be on its way, and that a venue's reports are taken to lag behind its fills.
SETTLING_NS = 2 * MINUTE_NS
PAYMENTS_EVERY_NS = 10 * MINUTE_NS
PAYMENTS_OVERLAP_NS = 3 * DAY_NS  # A venue may publish a payment late.
MAX_RETRY_SECONDS = 300


class Reading(NamedTuple):
    """What one look at the venue has shown."""

    now: int
    is_open: bool
    balance: Balance
    prices: dict[str, float]  # empty while the market is closed
    unsettled: set[str]  # the symbols that have a pending order, or whose position may still lag behind a fill
    altered: set[str]  # the symbols whose position was changed by something other than the registry's orders


class Bookkeeper:
    """Books the venue's fills and payments. `on_order` is called with each order once its outcome is known."""

    def __init__(self, broker: Broker, records: Records, on_order: Callable[[Order], None]) -> None:
        self.broker = broker
        self.records = records
        self.on_order = on_order

    def read(self, account: Account) -> Reading:
        """Update the account with the outcomes of its orders, its payments and the latest prices."""
        now = self.broker.now()
        session = current_session(self.broker.sessions(now), now)
        missing = []
        for order in self.records.pending_orders():
            with postponing(f"The order for {order.symbol} will be read later."):
                if not self._look_up(account, order, now):
                    missing.append(order)
        prices = {}
        if session is not None:
            if account.payments_read_at < max(now - PAYMENTS_EVERY_NS, session.start):
                with postponing("The account's funding, dividends and splits will be read later."):
                    self._book_payments(account, now)
            with postponing("The prices will be read later."):
                prices = self.broker.prices(session.start)

        # The positions are read last, so that they can include every fill that has just been booked.
        balance = self.broker.balance()
        for order in missing:
            self._wait_for_missing(account, order, balance, now)
        for symbol, price in prices.items():
            assert session is not None
            _note_price(account.holdings[symbol], price, balance.positions.get(symbol, 0.0), session, now)
        reading = Reading(now, session is not None, balance, prices, set(), set())
        reading.unsettled.update(order.symbol for order in self.records.pending_orders())
        with self.records.transaction(account):
            if reading.is_open:  # A broker applies a split some time before the open.
                self._compare_positions(account, reading)
            # The venue's figure covers any loss that the books have missed.
            account.equity = min(account.own_equity, balance.equity)
        return reading

    def finish(self, account: Account, order: Order, status: Status, now: int) -> None:
        """Record that an order has come to this end, and book what it filled."""
        holding = account.holdings[order.symbol]
        order.status = status
        if order.filled:
            assert order.fill_price is not None
            holding.units = exact(holding.units + order.filled)
            holding.cash -= order.filled * order.fill_price + order.fee
            holding.added += 0.0 if order.reduces else abs(order.filled) * order.price
            holding.changed_at = now
            holding.failures = 0
            if order.reason != POLICY:  # Any return to the policy's position is sized from the money that is left.
                holding.simulated_orders = None
        else:
            if order.units * holding.failed_units < 0:
                holding.failures = 0
            holding.next_order_at = now + min(2**holding.failures, MAX_RETRY_SECONDS) * SECOND_NS
            holding.failures += 1
            holding.failed_units = order.units
        self.save(account, order)
        self.on_order(order)

    def save(self, account: Account, order: Order) -> None:
        """Commit an order, together with the account."""
        with self.records.transaction(account):
            self.records.write("orders", vars(order))

    def adopt(self, account: Account, symbol: str, units: float, now: int) -> None:
        """Take the venue's position as the registry's own, as if the difference had been traded at the latest price.

        Call this inside a transaction.
        """
        holding = account.holdings[symbol]
        change = exact(units - holding.units)
        payment = Payment(uuid.uuid4().hex, now, symbol, "adopted", 0.0)
        self._book(account, payment, -change * holding.price, change)

    def _look_up(self, account: Account, order: Order, now: int) -> bool:
        """Ask the venue for a pending order, record the answer, and return whether the venue knows the order."""
        outcome = self.broker.look_up(order)
        if outcome is None:
            return False
        if outcome.is_final:
            _note_outcome(order, outcome, now)
            self.finish(account, order, Status.DONE, now)
        elif order.status != Status.OPEN or order.missing_since is not None:
            order.status = Status.OPEN
            order.missing_since = None
            self.save(account, order)
        return True

    def _wait_for_missing(self, account: Account, order: Order, balance: Balance, now: int) -> None:
        """Give up on an order that the venue has long denied knowing, provided that the position has not moved."""
        if order.missing_since is None:
            order.missing_since = now
            self.save(account, order)
        if now - order.missing_since < SETTLING_NS:
            return
        if exact(balance.positions.get(order.symbol, 0.0)) == account.holdings[order.symbol].units:
            self.finish(account, order, Status.LOST, now)
        else:
            notify(
                f"The venue does not know the order {order.id}, yet the position in {order.symbol} has changed. "
                "That symbol is not traded until you check the account, and start again with --adopt."
            )

    def _compare_positions(self, account: Account, reading: Reading) -> None:
        """Add each symbol whose position at the venue is not the one in the books to `unsettled` or to `altered`."""
        for symbol, holding in account.holdings.items():
            reported = exact(reading.balance.positions.get(symbol, 0.0))
            difference = exact(abs(reported - holding.units))
            if symbol in reading.unsettled or not difference:
                continue
            instrument = self.broker.instruments.get(symbol)
            if reading.now - holding.changed_at < SETTLING_NS:
                reading.unsettled.add(symbol)
            elif instrument is not None and difference < instrument.lot:  # A split's fraction was paid in cash.
                self.adopt(account, symbol, reported, reading.now)
            else:
                reading.altered.add(symbol)
                notify(
                    f"The account holds {reported:g} of {symbol}, and this registry's fills come to {holding.units:g}. "
                    "That symbol is not traded until you check the account, and start again with --adopt."
                )

    def _book_payments(self, account: Account, now: int) -> None:
        """Book the funding, dividends and splits that are new. They wait for any earlier order that is pending."""
        period = Period(max(account.payments_read_at - PAYMENTS_OVERLAP_NS, account.started_at), now)
        payments = self.broker.funding(period) + self.broker.corporate_actions(period)
        pending = self.records.pending_orders()
        with self.records.transaction(account):
            # A dividend is paid on the new shares of a split of the same day.
            for payment in sorted(payments, key=lambda payment: (payment.time, payment.kind != "split")):
                if self.records.has_payment(payment.id):
                    continue
                if payment.kind == "funding":
                    self._book(account, payment, payment.value, 0.0)
                elif any(order.symbol == payment.symbol and order.sent_at < payment.time for order in pending):
                    return
                else:
                    self._book_corporate_action(account, payment, now)
            account.payments_read_at = now

    def _book_corporate_action(self, account: Account, action: Payment, now: int) -> None:
        """Book a dividend or a split, on the units that were held when it took effect."""
        holding = account.holdings[action.symbol]
        held = holding.units - self.records.units_gained(action.symbol, since=action.time)
        if action.kind == "dividend":
            self._book(account, action, held * action.value, 0.0)
            return
        self._book(account, action, 0.0, exact(held * (action.value - 1)))
        holding.changed_at = now
        if holding.priced_at < action.time:
            holding.price /= action.value
        if holding.sized_at < action.time:
            # It is rounded first, or else a part of an old share could become a whole new one, and cause an order.
            holding.wanted = whole_lots(holding.wanted, self.broker.instruments[action.symbol].lot) * action.value
            holding.simulated *= action.value
        if held:
            notify(f"{action.symbol} was split by {action.value:g} to 1 on {stamp(action.time):%Y-%m-%d}.")

    def _book(self, account: Account, payment: Payment, amount: float, units: float) -> None:
        """Record a payment that has brought the account this much money and this many units."""
        holding = account.holdings[payment.symbol]
        holding.cash += amount
        holding.units = exact(holding.units + units)
        row = {"id": payment.id, "time": payment.time, "symbol": payment.symbol, "kind": payment.kind}
        self.records.write("payments", row | {"amount": amount, "units": units})


@contextmanager
def postponing(notice: str) -> Iterator[None]:
    """Leave a request that fails to a later round, so that it keeps no position from being closed in this one."""
    try:
        yield
    except VenueError as error:
        if forbids_requests(error):
            raise
        notify(f"{notice} {error}")


def _note_price(holding: Holding, price: float, reported_units: float, session: Period, now: int) -> None:
    """Value a holding at the latest price.

    If its price and the venue's position have moved by opposite factors overnight, there was a split that is not booked
    yet. The holding then keeps the price of an old share, or else the split would pass for a loss or a profit.
    """
    if holding.priced_at < session.start and reported_units * holding.units * holding.price > 0:
        old_share_price = price * (reported_units / holding.units)
        if abs(math.log(old_share_price / holding.price)) < abs(math.log(price / holding.price)):
            holding.price = old_share_price
            return
    holding.price = price
    holding.priced_at = now


def _note_outcome(order: Order, outcome: Outcome, now: int) -> None:
    """Copy the venue's final report into an order."""
    order.message = outcome.message
    order.missing_since = None
    if outcome.size:
        order.filled = outcome.size if order.units > 0 else -outcome.size
        order.fill_price = outcome.price
        order.fee = outcome.fee
        order.filled_at = outcome.time or now
