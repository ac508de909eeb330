"""Sends the orders that take the real account to the positions that are wanted, and applies its limits on losses.

Three rules keep an order from being doubled, whenever a request fails or the process dies:

1. An order is committed before it is sent, and is sent once.
2. A symbol gets no other order until the venue has said what became of that one.
3. Nor does it get one until the venue's position agrees with the fills.

An order that is still open when the desk would no longer send it is cancelled. That changes nothing in the records: the
order stays pending until the venue says that it has ended, and whatever it filled is booked then.

The desk keeps nothing in memory between rounds, so any process that has the lock can do the next.
"""

import math
import uuid
from collections.abc import Callable, Collection, Mapping

from tradesim.errors import InputError, format_list, notify
from tradesim.market import DAY_NS, MINUTE_NS, Period
from tradesim.venues import VenueError
from tradesim_agents.online.live import sizing
from tradesim_agents.online.live.bookkeeping import SETTLING_NS, Bookkeeper, Reading, postponing
from tradesim_agents.online.live.brokers.base import Broker, forbids_requests
from tradesim_agents.online.live.records import Records
from tradesim_agents.online.live.sizing import Target
from tradesim_agents.online.live.types import POLICY, Account, Halt, Order, Status, exact


class Desk:
    """Trades the real account in rounds. `on_order` is called with each order once its outcome is known."""

    def __init__(self, broker: Broker, records: Records, on_order: Callable[[Order], None] = lambda _: None) -> None:
        self.broker = broker
        self.records = records
        self.books = Bookkeeper(broker, records, on_order)

    def trade(self, targets: Mapping[str, Target], fresh: Collection[str]) -> bool:
        """Read the account, take up any new targets, cancel outdated orders, and send at most one for each symbol.

        Only the `fresh` symbols, whose latest target is for the market's latest bar, follow the policy. Any symbol can
        be closed. Return whether there is more to do within a minute. After a `VenueError`, this can be called again.
        """
        with self.records.locked() as account:
            reading = self.books.read(account)
            if not reading.is_open:
                for order in self.records.pending_orders():
                    self._cancel(order, "the market has closed")
                return False
            with self.records.transaction(account):
                _check_losses(account, reading.now)
                for symbol, target in targets.items():
                    self._take_up(account, reading, symbol, target)

            halt = self.records.read_halt()
            for order in self.records.pending_orders():
                if cause := _why_outdated(order, account, fresh, halt):
                    self._cancel(order, cause)
            orders = [] if halt == Halt.KEEP else self._needed_orders(account, reading, fresh, halt)
            is_busy = bool(reading.unsettled)
            for order in _sales_first(orders, account, reading):
                follows_policy = order.reason == POLICY
                if order.symbol in reading.unsettled or (follows_policy and order.symbol in reading.altered):
                    continue
                if follows_policy and order.symbol not in reading.prices:  # Closing needs no price.
                    is_busy = True
                    continue
                holding = account.holdings[order.symbol]
                wait_ns = holding.next_order_at - reading.now if order.units * holding.failed_units > 0 else 0
                is_busy |= wait_ns < MINUTE_NS
                if wait_ns <= 0 and self.records.read_halt() == halt:
                    self._send(account, order)
            return is_busy

    def cancel_policy_orders(self, cause: str) -> None:
        """Cancel the policy's open orders, and book those that then end. An order to go flat stays open.

        `cause` tells the user why, and follows the word "because".
        """
        with self.records.locked() as account:
            if self.records.pending_orders():
                with postponing("The account could not be read."):  # Cancelling needs no balance.
                    self.books.read(account)
            for order in self.records.pending_orders():
                if order.reason == POLICY:
                    self._cancel(order, cause)
            if self.records.pending_orders():
                self.books.read(account)

    def adopt_positions(self) -> None:
        """Take the venue's positions in the symbols as the registry's own, whatever its fills come to.

        This is refused while a position may still be changing, since the difference would then be traded twice.
        """
        with self.records.locked() as account:
            reading = self.books.read(account)
            now = reading.now
            for order in self.records.pending_orders():
                if order.missing_since is None or now - order.missing_since < SETTLING_NS:
                    raise InputError(f"An order for {order.symbol} is still pending. Give --adopt in a few minutes.")
                self.books.finish(account, order, Status.LOST, now)
            unbooked = Period(max(account.payments_read_at, account.started_at) + 1, now)
            for action in self.broker.corporate_actions(unbooked):
                if action.kind == "split":  # Its shares would be adopted now, and booked again at the open.
                    raise InputError(f"{action.symbol} has just been split. Give --adopt after the market opens.")
            prices = reading.prices or self.broker.prices(since=0)
            with self.records.transaction(account):
                for symbol, holding in account.holdings.items():
                    units = exact(reading.balance.positions.get(symbol, 0.0))
                    if units == holding.units:
                        continue
                    if now - holding.changed_at < SETTLING_NS:
                        raise InputError(f"{symbol} has only just been traded. Give --adopt in a few minutes.")
                    holding.price = prices.get(symbol, holding.price)
                    if not holding.price:
                        raise InputError(f"{symbol} has no price yet. Give --adopt when it has traded.")
                    holding.simulated_orders = None  # It is sized again, from the money that is left.
                    self.books.adopt(account, symbol, units, now)
                    notify(f"The policy now trades the account's {units:g} of {symbol}.")

    def _take_up(self, account: Account, reading: Reading, symbol: str, target: Target) -> None:
        """Make a symbol's new target the one to trade to, and record it with the account's state."""
        sizing.follow(account, symbol, target, reading.now)
        holding = account.holdings[symbol]
        holding.price = holding.price or target.price
        row = {
            "time": target.time,
            "symbol": symbol,
            "close": target.close,
            "sized_at": reading.now,
            "price": target.price,
            "simulated": target.units,
            "scale": holding.scale,
            "wanted": holding.wanted,
            "held": holding.units,
            "equity": account.equity,
            "account_equity": reading.balance.equity,
        }
        self.records.write("targets", row)

    def _cancel(self, order: Order, cause: str) -> None:
        """Ask the venue to cancel a pending order, if it has said that the order is open."""
        if order.status == Status.OPEN and order.missing_since is None:
            notify(f"An order for {order.symbol} is still open, and is being cancelled because {cause}.")
            with postponing(f"The order for {order.symbol} could not be cancelled yet."):
                self.broker.cancel(order)

    def _needed_orders(
        self, account: Account, reading: Reading, fresh: Collection[str], halt: Halt | None
    ) -> list[Order]:
        """Return the next order of each symbol that is not where it should be, whether or not it can be sent yet."""
        reason = halt or account.stop or POLICY
        orders = []
        for symbol, instrument in self.broker.instruments.items():
            holding = account.holdings[symbol]
            held = holding.units
            if not holding.price or (reason == POLICY and symbol not in fresh):
                continue
            if symbol in reading.altered:  # Only what is both the registry's and still there may be closed.
                reported = reading.balance.positions.get(symbol, 0.0)
                held = min(max(held, min(reported, 0.0)), max(reported, 0.0))

            wanted = holding.wanted if reason == POLICY else 0.0
            max_value = account.max_order or math.inf
            if wanted * held >= 0 and abs(wanted) > abs(held):  # so that a run of orders cannot get round the limit
                max_value = max(max_value - holding.added, 0.0)
                if abs(wanted - held) * holding.price > max_value:
                    notify(f"--max-order has cut an order for {symbol}. The rest is left for later bars.")
            units = sizing.next_order(wanted, held, holding.price, instrument, max_value)
            if units:
                order = Order(
                    id=uuid.uuid4().hex,
                    time=holding.bar_time,
                    symbol=symbol,
                    reason=reason,
                    close=holding.close,
                    price=holding.price,
                    wanted=wanted,
                    held=held,
                    units=units,
                    sent_at=reading.now,
                )
                orders.append(order)
            elif not held and 0 < abs(wanted) * holding.price <= max_value:
                notify(f"The policy wants less of {symbol} than the venue's smallest order, so none is held.")
        return orders

    def _send(self, account: Account, order: Order) -> None:
        """Commit an order and then send it. Unless the venue refuses it, a later round finds out what became of it."""
        self.books.save(account, order)
        try:
            self.broker.send(order)
        except VenueError as error:
            order.message = str(error)
            if not self.broker.is_refusal(error):
                self.books.save(account, order)
                raise
            self.books.finish(account, order, Status.REFUSED, order.sent_at)
            if forbids_requests(error):
                raise
            notify(f"An order for {order.symbol} was refused, and will be tried again. {error}")


def _why_outdated(order: Order, account: Account, fresh: Collection[str], halt: Halt | None) -> str | None:
    """Return why a pending order is no longer wanted, or None if it is. An order to go flat may outlast its bar."""
    if halt == Halt.KEEP:
        return "trading is halted"
    is_going_flat = halt == Halt.CLOSE or account.stop is not None
    if order.reason != POLICY:
        return None if is_going_flat else "the policy may trade again"
    if is_going_flat:
        return "the positions are being closed"
    is_latest = order.symbol in fresh and order.time == account.holdings[order.symbol].bar_time
    return None if is_latest else "its decision is no longer current"


def _sales_first(orders: list[Order], account: Account, reading: Reading) -> list[Order]:
    """Return the orders that shrink a position, or all the orders if none does. Sales pay for the purchases."""
    sales = [order for order in orders if order.reduces]
    stuck = [sale.symbol for sale in sales if sale.symbol in reading.altered or account.holdings[sale.symbol].failures]
    if stuck and len(sales) < len(orders):
        notify(f"Nothing is bought until {format_list(stuck)} has been sold, since that pays for the purchases.")
    return sales or orders


def _check_losses(account: Account, now: int) -> None:
    """Stop the account if its real equity has passed a limit on losses, and lift a daily stop on a new UTC day."""
    day = now // DAY_NS
    if day > account.day:
        account.day = day
        account.day_equity = account.checked_equity
        if account.stop == "daily_loss":
            account.stop = None
    account.checked_equity = account.equity
    account.peak = max(account.peak, account.equity)

    stop = None
    if account.max_drawdown and account.equity <= account.peak * (1 - account.max_drawdown):
        stop = "max_drawdown"
    elif account.daily_loss and account.equity <= account.day_equity * (1 - account.daily_loss):
        stop = "daily_loss"
    if stop is not None and account.stop not in (stop, "max_drawdown"):
        account.stop = stop
        until = "for good" if stop == "max_drawdown" else "until the next UTC day"
        notify(f"The real account has fallen to {account.equity:,.2f}, which passes {stop}. It goes flat {until}.")
