"""Bybit's linear perpetuals in a unified account, by version 5 of its API. Its errors come with HTTP 200."""

import re
from decimal import Decimal

from tests.support.venues.market import DAY_MS
from tests.support.venues.perpetuals import Perpetuals, coin, market_id
from tests.support.venues.server import KEY, Refusal, Reply, route, signature, text

ORDER_ERRORS = {
    "forbidden": (10005, "Permission denied, please check your API key permissions."),
    "mode": (10001, "position idx not match position mode"),
    "lot": (10001, "Qty invalid"),
    "size": (10001, "The number of contracts exceeds maximum limit allowed"),
    "reduce": (110017, "Reduce-only rule not satisfied"),
    "notional": (110094, "Order does not meet minimum order value"),
    "margin": (110007, "ab not enough for new order"),
}


def side(units):
    return "Buy" if units > 0 else "Sell" if units < 0 else ""


class Bybit(Perpetuals):
    name = "bybit"
    default_fee_bps = 5.5

    def wrap(self, result, code=0, message="OK"):
        return {"retCode": code, "retMsg": message, "result": result, "retExtInfo": {}, "time": self.clock.ms}

    def error(self, code, message):
        return Refusal(self.wrap({}, code, message), 200)

    def unknown_symbol(self):
        return self.error(10001, "params error: symbol invalid")

    def fault_reply(self, fault):
        if fault == "throttle":
            return self.error(10006, "Too many visits. Exceeded the API Rate Limit.").reply
        if fault in ("ban", "blocked"):
            return Reply("<html><body>403 Forbidden</body></html>", 403)
        if fault == "unknown_outcome":
            return self.error(10000, "Server Timeout").reply
        return super().fault_reply(fault)

    def authenticate(self, request):
        headers = request.headers
        if headers.get("X-BAPI-API-KEY") != KEY:
            raise self.error(10003, "API key is invalid.")
        window = headers.get("X-BAPI-RECV-WINDOW", "")
        payload = headers["X-BAPI-TIMESTAMP"] + KEY + window + (request.body or request.query)
        if headers.get("X-BAPI-SIGN") != signature(payload):
            # The reply repeats what was signed, which holds the key.
            raise self.error(10004, f"error sign! origin_string[{payload}]")
        if not -1000 < self.clock.ms - int(headers["X-BAPI-TIMESTAMP"]) <= int(window or 5000):
            raise self.error(10002, "invalid request, please check your server timestamp or recv_window param")

    def _page(self, request, items, default_limit):
        """Return the page of a list that a request's cursor and limit select."""
        start = int(request.params.get("cursor", 0))
        end = start + int(request.params.get("limit", default_limit))
        cursor = str(end) if end < len(items) else ""
        return {"category": request.params["category"], "list": items[start:end], "nextPageCursor": cursor}

    # Market data

    @route("GET", "/v5/market/time")
    def time(self, request):
        return {"timeSecond": str(self.clock.ms // 1000), "timeNano": str(self.clock.ms * 10**6)}

    @route("GET", "/v5/market/instruments-info")
    def markets(self, request):
        is_listed = request.params["category"] == "linear" and request.params.get("status", "Trading") == "Trading"
        return self._page(request, [self._market(symbol) for symbol in self.listings if is_listed], 500)

    def _market(self, symbol):
        listing = self.listings[symbol]
        return {
            "symbol": market_id(symbol),
            "contractType": "LinearPerpetual",
            "status": "Trading",
            "baseCoin": coin(symbol),
            "quoteCoin": "USDT",
            "settleCoin": "USDT",
            "launchTime": str(listing.times[0]),
            "deliveryTime": "0",
            "fundingInterval": 480,
            "unifiedMarginTrade": True,
            "leverageFilter": {"minLeverage": "1", "maxLeverage": "100.00", "leverageStep": "0.01"},
            "priceFilter": {"minPrice": "0.0001", "maxPrice": "9000000", "tickSize": "0.0001"},
            "lotSizeFilter": {
                "minOrderQty": text(listing.lot),
                "qtyStep": text(listing.lot),
                "maxOrderQty": text(listing.max_units),
                "maxMktOrderQty": text(listing.max_units),
                "minNotionalValue": text(listing.min_notional),
            },
        }

    @route("GET", "/v5/market/kline")
    def candles(self, request):
        """A page is a window of time, newest first. So it is empty before the listing and in a gap."""
        params = request.params
        listing = self.listings[self.symbol_for(request)]
        if (DAY_MS if params["interval"] == "D" else 60_000 * int(params["interval"])) != self.length_ms:
            raise self.error(10001, "Invalid period!")
        limit = min(int(params.get("limit", 200)), 1000)
        start_ms = int(params.get("start", 0))
        end_ms = start_ms + limit * self.length_ms - 1 if "start" in params else self.clock.ms
        rows = self.faults.page(listing.rows(start_ms, int(params.get("end", end_ms)))[::-1][:limit], request)
        candles = [[str(listing.times[row]), *map(str, listing.bar(row)), "0"] for row in rows]
        return {"category": "linear", "symbol": params["symbol"], "list": candles}

    @route("GET", "/v5/market/funding/history")
    def funding_rates(self, request):
        """A page holds the newest payments of the range."""
        params = request.params
        if "startTime" in params and "endTime" not in params:
            raise self.error(10001, "params error: Time Is Invalid")
        listing = self.listings[self.symbol_for(request)]
        payments = listing.funding_between(int(params.get("startTime", 0)), int(params.get("endTime", 2**62)))
        page = self.faults.page(payments[::-1][: min(int(params.get("limit", 200)), 200)], request)
        rates = [
            {"symbol": params["symbol"], "fundingRate": text(rate), "fundingRateTimestamp": str(at)}
            for at, rate in page
        ]
        return {"category": "linear", "list": rates}

    @route("GET", "/v5/market/tickers")
    def tickers(self, request):
        names = ["lastPrice", "markPrice", "bid1Price", "ask1Price"]
        tickers = [
            {"symbol": market_id(symbol), **dict.fromkeys(names, text(self.listings[symbol].price()))}
            for symbol in self.symbols_for(request)
        ]
        return {"category": "linear", "list": tickers}

    # The account

    @route("GET", "/v5/user/query-api", signed=True)
    def key_info(self, request):
        permissions = {"ContractTrade": ["Order", "Position"]}
        return {
            "apiKey": KEY,
            "readOnly": int(not self.account.can_trade),
            "permissions": permissions,
            "unified": 0,
            "uta": 1,
        }

    @route("GET", "/v5/account/info", signed=True)
    def account_info(self, request):
        account = self.account
        mode = "PORTFOLIO" if account.multi_asset else "ISOLATED" if account.isolated else "REGULAR"
        return {"marginMode": f"{mode}_MARGIN", "unifiedMarginStatus": 5, "updatedTime": "0"}

    @route("GET", "/v5/account/wallet-balance", signed=True)
    def balance(self, request):
        account = self.account
        equity = text(account.equity())
        wallet = text(account.equity() - account.unrealised())
        margin = text(account.gross() / account.leverage)
        usdt = {
            "coin": "USDT",
            "equity": equity,
            "usdValue": equity,
            "walletBalance": wallet,
            "unrealisedPnl": text(account.unrealised()),
            "totalPositionIM": margin,
            "totalOrderIM": "0",
            "locked": "0",
            "borrowAmount": "0",
            "accruedInterest": "0",
            "bonus": "0",
            "availableToWithdraw": "",
        }
        totals = {"totalEquity": equity, "totalMarginBalance": equity, "totalWalletBalance": wallet}
        totals |= {"totalInitialMargin": margin, "totalAvailableBalance": text(account.free_margin())}
        return {"list": [{"accountType": "UNIFIED", **totals, "coin": [usdt]}]}

    @route("GET", "/v5/position/list", signed=True)
    def positions(self, request):
        """A request for one symbol lists it even if it is flat. In hedge mode it has a row for each side."""
        if "symbol" not in request.params and "settleCoin" not in request.params:
            raise self.error(10001, "Missing some parameters that must be filled in, symbol or settleCoin")
        positions = []
        for symbol in self.symbols_for(request):
            units = self.account.shown_position(symbol)
            sides = {1: max(units, 0), 2: min(units, 0)} if self.account.hedge_mode else {0: units}
            positions += [
                self._position(symbol, index, held)
                for index, held in sides.items()
                if held or "symbol" in request.params
            ]
        return self._page(request, positions, 20)

    def _position(self, symbol, index, units):
        account = self.account
        value = abs(float(units)) * account.entry_prices[symbol]
        return {
            "symbol": market_id(symbol),
            "positionIdx": index,
            "side": side(units),
            "size": text(abs(units)),
            "avgPrice": text(account.entry_prices[symbol]),
            "positionValue": text(value),
            "markPrice": text(self.listings[symbol].price()),
            "unrealisedPnl": text(account.unrealised(symbol)),
            "leverage": "" if account.multi_asset else str(account.leverage),
            "tradeMode": 0,
            "positionStatus": "Normal",
            "positionIM": text(value / account.leverage),
            "positionMM": text(value * 0.005),
            "liqPrice": "",
            "bustPrice": "",
            "createdTime": str(self.clock.ms),
            "updatedTime": str(self.clock.ms),
        }

    # Orders

    @route("POST", "/v5/order/create", signed=True)
    def place_order(self, request):
        """The reply only acknowledges the order."""
        params = request.params
        symbol = self.symbol_for(request)
        units = Decimal(params["qty"]) * (1 if params["side"] == "Buy" else -1)
        reduce_only = params.get("reduceOnly") is True
        client_id = params.get("orderLinkId")
        if params["orderType"] != "Market" or (client_id and not re.fullmatch(r"[\w-]{1,36}", client_id, re.ASCII)):
            raise self.error(10001, "Request parameter error.")
        if client_id and self.account.find(client_id=client_id):
            raise self.error(110072, "OrderLinkedID is duplicate")
        if fault := self.fault_in_order(symbol, units, reduce_only):
            raise self.error(*ORDER_ERRORS[fault])
        order = self.account.place(symbol, units, client_id, reduce_only, self.faults, request)
        return {"orderId": str(order.id), "orderLinkId": order.client_id}

    @route("POST", "/v5/order/cancel", signed=True)
    def cancel_order(self, request):
        order = self.account.find(request.params.get("orderId"), request.params.get("orderLinkId"))
        if order is None or not order.is_open:
            raise self.error(110001, "order not exists or too late to cancel")
        self.account.cancel(order)
        return {"orderId": str(order.id), "orderLinkId": order.client_id}

    @route("GET", "/v5/order/realtime", "/v5/order/history", signed=True)
    def orders(self, request):
        """An order is found by either id, whatever its state. An unknown id gives an empty list."""
        params = request.params
        if "orderId" in params or "orderLinkId" in params:
            orders = list(filter(None, [self.account.find(params.get("orderId"), params.get("orderLinkId"))]))
        else:
            symbols = self.symbols_for(request)
            wants_open = request.path.endswith("realtime")
            orders = [order for order in self.account.orders if order.symbol in symbols and order.is_open == wants_open]
        return self._page(request, [self._order(order) for order in reversed(orders)], 20)

    def _order(self, order):
        return {
            "orderId": str(order.id),
            "orderLinkId": order.client_id,
            "symbol": market_id(order.symbol),
            "orderStatus": "New" if order.is_open else "Filled" if order.filled == order.units else "Cancelled",
            "side": side(order.units),
            "positionIdx": 0,
            "orderType": "Market",
            "timeInForce": "IOC",
            "reduceOnly": order.reduce_only,
            "price": "0",
            "avgPrice": text(order.price) if order.filled else "",
            "qty": text(abs(order.units)),
            "leavesQty": text(abs(order.units) if order.is_open else 0),
            "cumExecQty": text(abs(order.filled)),
            "cumExecValue": text(abs(float(order.filled)) * order.price),
            "cumExecFee": text(order.fee),
            "cumFeeDetail": {"USDT": text(order.fee)} if order.filled else {},
            "createdTime": str(order.created_ms),
            "updatedTime": str(int(order.due_ms) if order.filled else order.created_ms),
        }

    @route("GET", "/v5/execution/list", signed=True)
    def executions(self, request):
        """Funding is listed among the fills, as a fee. A request covers 7 days at most."""
        params = request.params
        end_ms = int(params.get("endTime", self.clock.ms))
        start_ms = int(params.get("startTime", end_ms - 7 * DAY_MS))
        if "endTime" in params and end_ms - start_ms > 7 * DAY_MS:
            raise self.error(10001, "The time range between startTime and endTime cannot exceed 7 days.")
        executions = []
        for fill in self.history(self.account.fills, request):
            ids = {"orderId": str(fill.order.id), "orderLinkId": fill.order.client_id}
            executions.append(self._execution(fill, "Trade", fill.fee, self.account.fee_bps / 1e4) | ids)
        for payment in self.history(self.account.payments, request):
            executions.append(self._execution(payment, "Funding", -payment.amount, payment.rate))
        wanted = {name: params[name] for name in ("execType", "orderId", "orderLinkId") if name in params}
        executions = [
            execution
            for execution in executions
            if wanted.items() <= execution.items() and 0 <= int(execution["execTime"]) - start_ms <= 7 * DAY_MS
        ]
        return self._page(request, sorted(executions, key=lambda execution: -int(execution["execTime"])), 50)

    def _execution(self, record, kind, fee, rate):
        return {
            "execId": str(record.id),
            "execType": kind,
            "orderId": "",
            "orderLinkId": "",
            "symbol": market_id(record.symbol),
            "side": side(record.units),
            "orderType": "Market" if kind == "Trade" else "UNKNOWN",
            "execPrice": text(record.price),
            "execQty": text(abs(record.units)),
            "execValue": text(abs(float(record.units)) * record.price),
            "execFee": text(fee),
            "feeRate": text(rate),
            "feeCurrency": "USDT",
            "isMaker": False,
            "execTime": str(record.time_ms),
        }
