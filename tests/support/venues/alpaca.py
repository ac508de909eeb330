"""Alpaca's US stocks: bars, corporate actions, the account and market orders."""

import uuid
from bisect import bisect_right
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from tests.support.venues.clock import to_ms
from tests.support.venues.market import DAY_MS, HOUR_MS, NEW_YORK
from tests.support.venues.server import KEY, SECRET, Refusal, Reply, Venue, route, text

UNIT_MS = {"Min": 60_000, "Hour": HOUR_MS, "Day": DAY_MS}
SIP_DELAY_MS = 15 * 60_000  # without a subscription
IEX_SHARE = 0.025  # of the volume
FORBIDDEN = 40310000


def error(code, message, status):
    return Refusal({"code": code, "message": message}, status)


def iso(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, UTC).isoformat().replace("+00:00", "Z")


def local(time_ms):
    return datetime.fromtimestamp(time_ms / 1000, ZoneInfo(NEW_YORK))


def as_uuid(number):
    return str(uuid.UUID(int=number))


class Alpaca(Venue):
    """The market is open while a bar is forming. An order that comes while it is closed fills at the next open."""

    name = "alpaca"
    zone = NEW_YORK
    default_lot = "0.000000001"
    default_min_notional = 1.0
    default_fee_bps = 0.0
    has_subscription = False

    def reset(self, seed=0, now=None):
        super().reset(seed, now)
        self.account.leverage = 2
        self.other_actions = {}  # corporate actions by kind, such as "spin_offs", to list besides the bars' own

    def fault_reply(self, fault):
        if fault == "throttle":
            reset_s = self.clock.ms // 1000 + self.faults.retry_after_s
            return Reply({"message": "too many requests."}, 429, (("X-RateLimit-Reset", reset_s),))
        if fault == "unknown_outcome":
            return error(50010000, "internal server error occurred", 500).reply
        return super().fault_reply(fault)

    def authenticate(self, request):
        if (request.headers.get("APCA-API-KEY-ID"), request.headers.get("APCA-API-SECRET-KEY")) != (KEY, SECRET):
            raise Refusal({"message": "unauthorized."}, 401)

    # Market data

    @route("GET", "/v2/stocks/meta/exchanges", signed=True)
    def exchanges(self, request):
        return {"N": "New York Stock Exchange", "V": "IEX"}

    @route("GET", "/v2/stocks/bars", signed=True)
    def bars(self, request):
        """A symbol that is unknown, or has no bars in the range, is left out of the reply."""
        params = request.params
        feed = params.get("feed", "sip")
        unit = params["timeframe"].lstrip("0123456789")
        if int(params["timeframe"].removesuffix(unit)) * UNIT_MS[unit] != self.length_ms:
            raise Refusal({"message": "invalid timeframe"}, 400)
        assert params.get("adjustment", "raw") == "raw"
        newest_ms = self.clock.ms - (SIP_DELAY_MS if feed == "sip" and not self.has_subscription else 0)
        end_ms = to_ms(params["end"]) if "end" in params else newest_ms
        if newest_ms < self.clock.ms and end_ms > newest_ms:
            raise Refusal({"message": "subscription does not permit querying recent SIP data"}, 403)

        symbols = sorted(set(params["symbols"].split(",")) & set(self.listings))
        start_ms = to_ms(params["start"])
        found = [(symbol, row) for symbol in symbols for row in self.listings[symbol].rows(start_ms, end_ms)]
        first = int(params.get("page_token", 0))
        page = self.faults.page(found[first : first + min(int(params.get("limit", 1000)), 10_000)], request)
        bars = {}
        for symbol, row in page:
            listing = self.listings[symbol]
            bar = dict(zip("ohlcv", listing.bar(row), strict=True))
            bar["v"] = round(bar["v"] * (IEX_SHARE if feed == "iex" else 1))
            bars.setdefault(symbol, []).append({"t": iso(listing.times[row]), **bar, "n": 1, "vw": bar["c"]})
        following = first + len(page)
        return {"bars": bars, "next_page_token": str(following) if following < len(found) else None}

    @route("GET", "/v2/stocks/trades/latest", signed=True)
    def latest_trades(self, request):
        symbols = set(request.params["symbols"].split(",")) & set(self.listings)
        trade = {"t": iso(self.clock.ms), "x": "V", "s": 100, "c": ["@"], "i": 1, "z": "C"}
        return {"trades": {symbol: trade | {"p": self.listings[symbol].price()} for symbol in symbols}}

    @route("GET", "/v1/corporate-actions", signed=True)
    def corporate_actions(self, request):
        """The range selects by the date of processing. For a dividend that is its payment, weeks after its ex-date."""
        params = request.params
        actions = {kind: list(listed) for kind, listed in self.other_actions.items()}
        for symbol in set(params["symbols"].split(",")) & set(self.listings):
            listing = self.listings[symbol]
            for at, amount in listing.dividends:
                dates = {"ex_date": str(local(at).date()), "process_date": str(local(at).date() + timedelta(days=21))}
                dividend = {"symbol": symbol, "rate": amount, "special": False, "foreign": False, **dates}
                actions.setdefault("cash_dividends", []).append(dividend)
            for at, ratio in listing.splits:
                dates = dict.fromkeys(["ex_date", "process_date"], str(local(at).date()))
                rates = {"new_rate": ratio, "old_rate": 1} if ratio > 1 else {"new_rate": 1, "old_rate": 1 / ratio}
                kind = "forward_splits" if ratio > 1 else "reverse_splits"
                actions.setdefault(kind, []).append({"symbol": symbol, **rates, **dates})
        actions = {
            kind: [action for action in listed if params["start"] <= action["process_date"] <= params["end"]]
            for kind, listed in actions.items()
        }
        return {"corporate_actions": {kind: found for kind, found in actions.items() if found}, "next_page_token": None}

    # The account

    def _sessions(self):
        """Return the open and the close of each day on which any symbol trades."""
        days = {}
        for listing in self.listings.values():
            for opens, closes in zip(listing.opens, listing.closes, strict=True):
                first, last = days.get(day := local(opens).date(), (opens, closes))
                days[day] = (min(first, opens), max(last, closes))
        return sorted(days.values())

    def list_bars(self, bars):
        super().list_bars(bars)
        self.sessions = self._sessions()

    @route("GET", "/v2/clock", signed=True)
    def market_clock(self, request):
        now_ms = self.clock.ms
        begun = bisect_right(self.sessions, (now_ms, 2**62))
        is_open = begun > 0 and now_ms < self.sessions[begun - 1][1]
        following = self.sessions[begun] if begun < len(self.sessions) else (now_ms + DAY_MS, now_ms + 2 * DAY_MS)
        return {
            "timestamp": local(now_ms).isoformat(),
            "is_open": is_open,
            "next_open": local(following[0]).isoformat(),
            "next_close": local(self.sessions[begun - 1][1] if is_open else following[1]).isoformat(),
        }

    @route("GET", "/v2/calendar", signed=True)
    def calendar(self, request):
        days = [
            {"date": str(local(opens).date()), "open": f"{local(opens):%H:%M}", "close": f"{local(closes):%H:%M}"}
            for opens, closes in self.sessions
        ]
        return [day for day in days if request.params.get("start", "") <= day["date"] <= request.params.get("end", "9")]

    @route("GET", "/v2/account", signed=True)
    def account_info(self, request):
        account = self.account
        values = [account.value(symbol) for symbol in self.listings]
        return {
            "id": as_uuid(1),
            "account_number": "PA0000000001",
            "status": "ACTIVE",
            "currency": "USD",
            "cash": text(account.cash),
            "equity": text(account.equity()),
            "portfolio_value": text(account.equity()),
            "long_market_value": text(sum(value for value in values if value > 0)),
            "short_market_value": text(sum(value for value in values if value < 0)),
            "buying_power": text(max(account.free_margin() * account.leverage, 0)),
            "multiplier": str(account.leverage),
            "shorting_enabled": account.can_short,
            "trading_blocked": not account.can_trade,
            "account_blocked": False,
            "trade_suspended_by_user": False,
            "pattern_day_trader": False,
        }

    @route("GET", "/v2/account/configurations", signed=True)
    def account_config(self, request):
        multiplier = str(self.account.leverage)
        return {
            "no_shorting": False,
            "suspend_trade": False,
            "fractional_trading": True,
            "max_margin_multiplier": multiplier,
        }

    @route("GET", "/v2/assets/*", signed=True)
    def asset(self, request, symbol):
        if symbol not in self.listings:
            raise error(40410000, f"asset not found for {symbol}", 404)
        listing = self.listings[symbol]
        return {
            "id": as_uuid(2 + list(self.listings).index(symbol)),
            "class": "us_equity",
            "exchange": "NYSE",
            "symbol": symbol,
            "status": "active",
            "tradable": True,
            "marginable": True,
            "shortable": listing.shortable,
            "easy_to_borrow": listing.shortable,
            "fractionable": listing.fractionable,
        }

    @route("GET", "/v2/positions", signed=True)
    def positions(self, request):
        return [self.position(request, symbol) for symbol in self.listings if self.account.shown_position(symbol)]

    @route("GET", "/v2/positions/*", signed=True)
    def position(self, request, symbol):
        units = self.account.shown_position(symbol) if symbol in self.listings else 0
        if not units:
            raise error(40410000, "position does not exist", 404)
        price = self.listings[symbol].price()
        return {
            "asset_id": self.asset(request, symbol)["id"],
            "symbol": symbol,
            "exchange": "NYSE",
            "asset_class": "us_equity",
            "side": "long" if units > 0 else "short",
            "qty": text(units),
            "qty_available": text(units),
            "avg_entry_price": text(self.account.entry_prices[symbol]),
            "cost_basis": text(float(units) * self.account.entry_prices[symbol]),
            "current_price": text(price),
            "market_value": text(float(units) * price),
        }

    # Orders

    @route("POST", "/v2/orders", signed=True)
    def place_order(self, request):
        """The reply only acknowledges the order."""
        params = request.params
        symbol = params["symbol"]
        units = Decimal(str(params["qty"])) * (1 if params["side"] == "buy" else -1)
        client_id = params.get("client_order_id")
        if symbol not in self.listings:
            raise error(42210000, f'asset "{symbol}" not found', 422)
        if params["type"] != "market" or len(client_id or "") > 128:
            raise error(40010001, "invalid order", 422)
        if client_id and self.account.find(client_id=client_id):
            raise error(40010001, "client_order_id must be unique", 422)
        self._check_order(symbol, units, params["time_in_force"])
        order = self.account.place(symbol, units, client_id, False, self.faults, request)
        return self._order(order) | {
            "status": "accepted",
            "filled_qty": "0",
            "filled_avg_price": None,
            "filled_at": None,
        }

    def _check_order(self, symbol, units, time_in_force):
        account = self.account
        listing = self.listings[symbol]
        pending = account.open_orders(symbol)
        held = account.positions[symbol]
        available = held + sum(order.units for order in pending)
        is_closing = units * held < 0
        is_shorting = units < 0 and not is_closing
        is_fractional = units % 1 != 0
        if not account.can_trade:
            raise error(FORBIDDEN, "account is not authorized to trade", 403)
        if not units or units % listing.lot:
            raise error(40010001, "qty must be > 0, with at most 9 decimal places", 422)
        if is_fractional and not listing.fractionable:
            raise error(FORBIDDEN, f'asset "{symbol}" is not fractionable', 403)
        if is_fractional and time_in_force != "day":
            raise error(42210000, "fractional orders must be DAY orders", 422)
        if any(order.units * units < 0 for order in pending):
            raise error(FORBIDDEN, "potential wash trade detected. use complex orders", 403)
        if is_closing and abs(units) > abs(available):
            message = f"insufficient qty available for order (requested: {abs(units)}, available: {abs(available)})"
            raise error(FORBIDDEN, message, 403)
        if is_shorting and not account.can_short:
            raise error(FORBIDDEN, "account is not allowed to short", 403)
        if is_shorting and not listing.shortable:
            raise error(42210000, f'asset "{symbol}" cannot be sold short', 422)
        if is_shorting and is_fractional:
            raise error(42210000, "fractional orders cannot be sold short", 422)
        if not is_closing and abs(float(units)) * listing.price() < listing.min_notional:
            raise error(FORBIDDEN, "cost basis must be >= minimal amount of order 1", 403)
        if not account.can_afford(symbol, units):
            raise error(FORBIDDEN, "insufficient buying power", 403)

    def _find(self, order_id=None, client_id=None):
        order = self.account.find(order_id and str(uuid.UUID(order_id).int), client_id)
        if order is None:
            raise error(40410000, "order not found", 404)
        return order

    @route("GET", "/v2/orders/*", signed=True)
    def order(self, request, order_id):
        return self._order(self._find(order_id))

    @route("GET", "/v2/orders:by_client_order_id", signed=True)
    def order_by_client_id(self, request):
        return self._order(self._find(client_id=request.params["client_order_id"]))

    @route("DELETE", "/v2/orders/*", signed=True)
    def cancel_order(self, request, order_id):
        order = self._find(order_id)
        if not order.is_open:
            raise error(42210000, "order is not cancelable", 422)
        self.account.cancel(order)
        return Reply("", 204)

    @route("GET", "/v2/orders", signed=True)
    def orders(self, request):
        states = {"open": [True], "closed": [False], "all": [True, False]}[request.params.get("status", "open")]
        symbols = request.params["symbols"].split(",") if "symbols" in request.params else self.listings
        orders = [
            order for order in reversed(self.account.orders) if order.is_open in states and order.symbol in symbols
        ]
        return [self._order(order) for order in orders[: int(request.params.get("limit", 50))]]

    def _order(self, order):
        return {
            "id": as_uuid(order.id),
            "client_order_id": order.client_id,
            "symbol": order.symbol,
            "asset_class": "us_equity",
            "status": "new" if order.is_open else "filled" if order.filled == order.units else "canceled",
            "side": "buy" if order.units > 0 else "sell",
            "type": "market",
            "order_type": "market",
            "order_class": "simple",
            "time_in_force": "day",
            "extended_hours": False,
            "qty": text(abs(order.units)),
            "filled_qty": text(abs(order.filled)),
            "filled_avg_price": text(order.price) if order.filled else None,
            "filled_at": iso(order.due_ms) if order.filled else None,
            **dict.fromkeys(["created_at", "submitted_at", "updated_at"], iso(order.created_ms)),
        }
