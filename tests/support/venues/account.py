"""An account at a venue: its cash, positions, orders and fills. Units are Decimals, and are negative for a sale."""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

ZERO = Decimal(0)


@dataclass
class Order:
    id: int
    client_id: str
    symbol: str
    units: Decimal
    reduce_only: bool
    created_ms: int
    due_ms: float | None  # when it will trade, or None if the bars end first
    will_fill: Decimal
    lag_ms: float
    is_stuck: bool
    filled: Decimal = ZERO
    price: float = 0.0
    fee: float = 0.0
    is_open: bool = True
    cancelled_ms: int | None = None


@dataclass
class Fill:
    id: int
    order: Order
    symbol: str
    time_ms: int
    units: Decimal
    price: float
    fee: float
    realised: float
    position: Decimal  # after the fill


@dataclass
class Payment:
    id: int
    kind: str  # "funding" or "dividend"
    symbol: str
    time_ms: int
    amount: float  # received by the account
    rate: float
    units: Decimal
    price: float


class Account:
    """Market orders fill at the open of the forming bar, or at the next open, made worse by `slippage_bps`."""

    def __init__(self, listings, clock, cash, fee_bps, slippage_bps):
        self.listings = listings
        self.clock = clock
        self.cash = cash  # as if every position had been paid for in full
        self.fee_bps = fee_bps
        self.slippage_bps = slippage_bps
        self.positions = defaultdict(Decimal)
        self.entry_prices = defaultdict(float)
        self.orders = []
        self.fills = []
        self.payments = []

        self.hedge_mode = False
        self.isolated = False
        self.multi_asset = False  # Binance's multi-assets mode, and Bybit's portfolio margin
        self.leverage = 10
        self.can_trade = True
        self.can_short = True
        self._settled_ms = clock.ms

    def hold(self, symbol, units):
        """Give the account a position, as if it had been bought just now at no cost."""
        self.settle()
        price = self.listings[symbol].price()
        self._move(symbol, Decimal(str(units)), price)

    def equity(self):
        self.settle()
        return self.cash + sum(self.value(symbol) for symbol in self.positions)

    def value(self, symbol):
        return float(self.positions[symbol]) * self.listings[symbol].price()

    def unrealised(self, symbol=None):
        symbols = list(self.positions) if symbol is None else [symbol]
        return sum(self.value(name) - float(self.positions[name]) * self.entry_prices[name] for name in symbols)

    def gross(self):
        return sum(abs(self.value(symbol)) for symbol in self.positions)

    def free_margin(self):
        return self.equity() - self.gross() / self.leverage

    def can_afford(self, symbol, units):
        held = self.positions[symbol]
        added = float(abs(held + units) - abs(held)) * self.listings[symbol].price()
        return added <= 0 or added / self.leverage <= self.free_margin()

    def shown_position(self, symbol):
        """Return a position as the venue reports it, which is without the fills that it still lags behind."""
        now_ms = self.clock.ms
        unseen = (fill for fill in self.fills if fill.symbol == symbol and now_ms < fill.time_ms + fill.order.lag_ms)
        return self.positions[symbol] - sum(fill.units for fill in unseen)

    def find(self, order_id=None, client_id=None):
        """Return the latest order that has this id or this client id, or None."""
        matches = (
            order for order in reversed(self.orders) if str(order.id) == order_id or order.client_id == client_id
        )
        return next(matches, None)

    def open_orders(self, symbol=None):
        return [order for order in self.orders if order.is_open and symbol in (None, order.symbol)]

    def place(self, symbol, units, client_id, reduce_only, faults, request):
        """Accept a market order that has passed the venue's checks, and return it."""
        listing = self.listings[symbol]
        is_stuck = bool(faults.draw(["stuck_order"], request))
        will_fill = ZERO if is_stuck else units
        if faults.draw(["partial_fill"], request):
            will_fill = int(float(units / listing.lot) * faults.random.uniform(0.1, 0.9)) * listing.lot
        order_id = 1000 + len(self.orders)
        now_ms = self.clock.ms
        due_ms = listing.next_trading_ms(now_ms + faults.delay_ms("slow_fill", request))
        lag_ms = faults.delay_ms("lagging_position", request)
        client_id = client_id or f"venue-{order_id}"
        order = Order(order_id, client_id, symbol, units, reduce_only, now_ms, due_ms, will_fill, lag_ms, is_stuck)
        self.orders.append(order)
        self.settle()
        return order

    def cancel(self, order):
        order.is_open = False
        order.cancelled_ms = self.clock.ms

    def settle(self):
        """Apply, in order of time, the splits, payments and fills that have come due since the last call."""
        since_ms = self._settled_ms
        now_ms = self._settled_ms = self.clock.ms
        due = []  # At one moment a split comes first, then payments, and then fills.
        for symbol, listing in self.listings.items():
            events = [(0, self._split, listing.splits), (1, self._pay_dividend, listing.dividends)]
            events.append((1, self._pay_funding, listing.funding_between(since_ms, now_ms)))
            for rank, apply, listed in events:
                due += [(at, rank, apply, (symbol, at, value)) for at, value in listed if since_ms < at <= now_ms]
        for order in self.open_orders():
            if order.due_ms is not None and order.due_ms <= now_ms and not order.filled:
                due.append((order.due_ms, 2, self._fill, (order,)))
        for _, _, apply, arguments in sorted(due, key=lambda event: event[:2]):
            apply(*arguments)

    def _split(self, symbol, time_ms, ratio):
        self.positions[symbol] *= Decimal(str(ratio))
        self.entry_prices[symbol] /= ratio

    def _pay_dividend(self, symbol, time_ms, amount):
        self._pay("dividend", symbol, time_ms, amount, amount)

    def _pay_funding(self, symbol, time_ms, rate):
        self._pay("funding", symbol, time_ms, rate, -rate * self.listings[symbol].price(time_ms))

    def _pay(self, kind, symbol, time_ms, rate, per_unit):
        units = self.positions[symbol]
        if units:
            amount = float(units) * per_unit
            price = self.listings[symbol].price(time_ms)
            self.cash += amount
            self.payments.append(Payment(9000 + len(self.payments), kind, symbol, time_ms, amount, rate, units, price))

    def _fill(self, order):
        order.is_open = order.is_stuck
        units = order.will_fill
        held = self.positions[order.symbol]
        if order.reduce_only:
            units = min(abs(units), abs(held)).copy_sign(units) if units * held < 0 else ZERO
        if not units:
            return
        slippage = self.slippage_bps / 1e4 * (1 if units > 0 else -1)
        order.filled = units
        order.price = self.listings[order.symbol].price(order.due_ms) * (1 + slippage)
        order.fee = abs(float(units)) * order.price * self.fee_bps / 1e4
        realised = self._move(order.symbol, units, order.price)
        self.cash -= order.fee
        fill_id = 5000 + len(self.fills)
        time_ms = int(order.due_ms)
        self.fills.append(
            Fill(fill_id, order, order.symbol, time_ms, units, order.price, order.fee, realised, held + units)
        )

    def _move(self, symbol, units, price):
        """Trade units at a price, and return the profit that this realises."""
        held = self.positions[symbol]
        entry = self.entry_prices[symbol]
        closed = min(abs(units), abs(held)).copy_sign(held) if units * held < 0 else ZERO
        position = held + units
        if not closed:
            self.entry_prices[symbol] = (float(held) * entry + float(units) * price) / float(position)
        elif position * held <= 0:
            self.entry_prices[symbol] = price if position else 0.0
        self.positions[symbol] = position
        self.cash -= float(units) * price
        return float(closed) * (price - entry)
