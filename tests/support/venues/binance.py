"""Binance's USDⓈ-M perpetual futures: market data, the account and market orders."""

import re
from decimal import Decimal

from tests.support.venues.market import DAY_MS, HOUR_MS
from tests.support.venues.perpetuals import Perpetuals, coin, market_id
from tests.support.venues.server import KEY, Refusal, Reply, route, signature, text

UNIT_MS = {"m": 60_000, "h": HOUR_MS, "d": DAY_MS}
NEVER_MS = 4133404800000  # a perpetual's delivery date
ORDER_ERRORS = {
    "forbidden": (-2015, "Invalid API-key, IP, or permissions for action.", 401),
    "mode": (-4061, "Order's position side does not match user's setting."),
    "lot": (-1111, "Precision is over the maximum defined for this asset."),
    "size": (-4005, "Quantity greater than max quantity."),
    "reduce": (-2022, "ReduceOnly Order is rejected."),
    "notional": (-4164, "Order's notional must be no smaller than the minimum (unless you choose reduce only)."),
    "margin": (-2019, "Margin is insufficient."),
}


def error(code, message, status=400, headers=()):
    return Refusal({"code": code, "msg": message}, status, headers)


class Binance(Perpetuals):
    name = "binance"

    def unknown_symbol(self):
        return error(-1121, "Invalid symbol.")

    def fault_reply(self, fault):
        """A client that does not wait after a 429 is banned."""
        wait_s = self.faults.retry_after_s
        if fault == "throttle":
            self.throttled_until_ms = self.clock.ms + 1000 * wait_s
            return error(-1003, "Too many requests.", 429, (("Retry-After", wait_s),)).reply
        if fault == "ban":
            return error(-1003, "Way too many requests; IP banned.", 418, (("Retry-After", 120),)).reply
        if fault == "blocked":
            return error(0, "Service unavailable from a restricted location.", 451).reply
        if fault == "unknown_outcome":
            return error(-1006, "An unexpected response was received. Execution status unknown.").reply
        if fault == "error_after_success":
            return Reply("Unknown error, please check your request or try again later.", 503)
        return super().fault_reply(fault)

    def authenticate(self, request):
        if request.headers.get("X-MBX-APIKEY") != KEY:
            raise error(-2015, "Invalid API-key, IP, or permissions for action.", 401)
        payload, _, given = (request.query + request.body).rpartition("&signature=")
        if given != signature(payload):
            raise error(-1022, "Signature for this request is not valid.")
        age_ms = self.clock.ms - int(request.params["timestamp"])
        if age_ms <= -1000:
            raise error(-1021, "Timestamp for this request was 1000ms ahead of the server's time.")
        if age_ms > int(request.params.get("recvWindow", 5000)):
            raise error(-1021, "Timestamp for this request is outside of the recvWindow.")

    # Market data

    @route("GET", "/fapi/v1/time", "/api/v3/time")
    def time(self, request):
        return {"serverTime": self.clock.ms}

    @route("GET", "/api/v3/exchangeInfo", "/dapi/v1/exchangeInfo")
    def other_markets(self, request):
        return {"timezone": "UTC", "serverTime": self.clock.ms, "symbols": []}

    @route("GET", "/fapi/v1/exchangeInfo")
    def markets(self, request):
        return self.other_markets(request) | {"symbols": [self._market(symbol) for symbol in self.listings]}

    def _market(self, symbol):
        listing = self.listings[symbol]
        sizes = {"minQty": text(listing.lot), "maxQty": text(listing.max_units), "stepSize": text(listing.lot)}
        return {
            "symbol": market_id(symbol),
            "pair": market_id(symbol),
            "contractType": "PERPETUAL",
            "deliveryDate": NEVER_MS,
            "onboardDate": listing.times[0],
            "status": "TRADING",
            "baseAsset": coin(symbol),
            "quoteAsset": "USDT",
            "marginAsset": "USDT",
            "pricePrecision": 8,
            "quantityPrecision": max(-listing.lot.as_tuple().exponent, 0),
            "baseAssetPrecision": 8,
            "quotePrecision": 8,
            "filters": [
                {"filterType": "PRICE_FILTER", "minPrice": "0.0001", "maxPrice": "9000000", "tickSize": "0.0001"},
                {"filterType": "LOT_SIZE", **sizes},
                {"filterType": "MARKET_LOT_SIZE", **sizes},
                {"filterType": "MIN_NOTIONAL", "notional": text(listing.min_notional)},
            ],
            "orderTypes": ["LIMIT", "MARKET"],
            "timeInForce": ["GTC", "IOC", "FOK", "GTX"],
        }

    @route("GET", "/fapi/v1/klines")
    def candles(self, request):
        """With a startTime, a page starts at the first bar from then on, however much later that is."""
        params = request.params
        listing = self.listings[self.symbol_for(request)]
        if int(params["interval"][:-1]) * UNIT_MS[params["interval"][-1]] != self.length_ms:
            raise error(-1120, "Invalid interval.")
        rows = listing.rows(int(params.get("startTime", 0)), int(params.get("endTime", 2**62)))
        limit = min(int(params.get("limit", 500)), 1500)
        candles = []
        for row in self.faults.page(rows[:limit] if "startTime" in params else rows[-limit:], request):
            values = map(str, listing.bar(row))
            candles.append([listing.times[row], *values, listing.closes[row] - 1, "0", 1, "0", "0", "0"])
        return candles

    @route("GET", "/fapi/v1/fundingRate")
    def funding_rates(self, request):
        """A payment's time is often a few milliseconds after the hour."""
        params = request.params
        listing = self.listings[self.symbol_for(request)]
        start_ms = int(params.get("startTime", 0))
        end_ms = int(params.get("endTime", 2**62))
        payments = [(at + at // HOUR_MS % 7, rate) for at, rate in listing.funding_between(start_ms - 7, end_ms)]
        payments = [(at, rate) for at, rate in payments if start_ms <= at <= end_ms]
        page = self.faults.page(payments[: min(int(params.get("limit", 100)), 1000)], request)
        return [{"symbol": params["symbol"], "fundingTime": at, "fundingRate": text(rate)} for at, rate in page]

    @route("GET", "/fapi/v1/ticker/24hr", "/fapi/v2/ticker/price", "/fapi/v1/premiumIndex")
    def ticker(self, request):
        tickers = []
        for symbol in self.symbols_for(request):
            prices = dict.fromkeys(["lastPrice", "price", "markPrice"], text(self.listings[symbol].price()))
            tickers.append({"symbol": market_id(symbol), "time": self.clock.ms, "closeTime": self.clock.ms, **prices})
        return tickers[0] if "symbol" in request.params else tickers

    # The account

    @route("GET", "/fapi/v1/positionSide/dual", signed=True)
    def position_mode(self, request):
        return {"dualSidePosition": self.account.hedge_mode}

    @route("GET", "/fapi/v1/multiAssetsMargin", signed=True)
    def asset_mode(self, request):
        return {"multiAssetsMargin": self.account.multi_asset}

    @route("GET", "/fapi/v1/accountConfig", signed=True)
    def account_config(self, request):
        return (
            {"feeTier": 0, "canTrade": self.account.can_trade} | self.position_mode(request) | self.asset_mode(request)
        )

    @route("GET", "/fapi/v1/symbolConfig", signed=True)
    def symbol_config(self, request):
        config = {"marginType": "ISOLATED" if self.account.isolated else "CROSSED", "leverage": self.account.leverage}
        return [{"symbol": market_id(symbol), **config} for symbol in self.symbols_for(request)]

    @route("GET", "/fapi/v1/leverageBracket", signed=True)
    def leverage_brackets(self, request):
        bracket = {"bracket": 1, "initialLeverage": 125, "notionalFloor": 0, "notionalCap": 10**9}
        bracket |= {"maintMarginRatio": 0.004, "cum": 0}
        return [{"symbol": market_id(symbol), "brackets": [bracket]} for symbol in self.symbols_for(request)]

    @route("GET", "/fapi/v3/account", signed=True)
    def balance(self, request):
        account = self.account
        amounts = {
            "walletBalance": text(account.equity() - account.unrealised()),
            "unrealizedProfit": text(account.unrealised()),
            "marginBalance": text(account.equity()),
            "initialMargin": text(account.gross() / account.leverage),
        }
        totals = {f"total{name[0].upper()}{name[1:]}": amount for name, amount in amounts.items()}
        available = {"availableBalance": text(account.free_margin())}
        asset = {"asset": "USDT", **amounts, **available, "updateTime": self.clock.ms}
        return {**totals, **available, "assets": [asset], "positions": self.positions(request)}

    @route("GET", "/fapi/v3/positionRisk", signed=True)
    def positions(self, request):
        account = self.account
        positions = []
        for symbol in self.symbols_for(request):
            units = account.shown_position(symbol)
            price = self.listings[symbol].price()
            notional = float(units) * price
            margin = abs(notional) / account.leverage
            position = {
                "symbol": market_id(symbol),
                "positionSide": ("LONG" if units > 0 else "SHORT") if account.hedge_mode else "BOTH",
                "positionAmt": text(units),
                "entryPrice": text(account.entry_prices[symbol]),
                "markPrice": text(price),
                "unRealizedProfit": text(account.unrealised(symbol)),
                "liquidationPrice": "0",
                "isolatedMargin": text(margin if account.isolated else 0),
                "notional": text(notional),
                "marginAsset": "USDT",
                "initialMargin": text(margin),
                "maintMargin": text(0.004 * abs(notional)),
                "updateTime": self.clock.ms,
            }
            if units:
                positions.append(position)
        return positions

    # Orders

    @route("POST", "/fapi/v1/order", signed=True)
    def place_order(self, request):
        """A client id is refused only while an earlier order that has it is still open."""
        params = request.params
        symbol = self.symbol_for(request)
        units = Decimal(params["quantity"]) * (1 if params["side"] == "BUY" else -1)
        reduce_only = params.get("reduceOnly") == "true"
        client_id = params.get("newClientOrderId")
        if params["type"] != "MARKET":
            raise error(-1116, "Invalid orderType.")
        if client_id and not re.fullmatch(r"[.A-Z:/a-z0-9_-]{1,36}", client_id):
            raise error(-4015, "Client order id is not valid.")
        if any(order.client_id == client_id for order in self.account.open_orders()):
            raise error(-4116, "ClientOrderId is duplicated.")
        if fault := self.fault_in_order(symbol, units, reduce_only):
            raise error(*ORDER_ERRORS[fault])
        order = self._order(self.account.place(symbol, units, client_id, reduce_only, self.faults, request))
        if params.get("newOrderRespType") == "RESULT":
            return order
        return order | {"status": "NEW", "executedQty": "0", "cumQuote": "0", "avgPrice": "0"}

    def _find(self, request):
        order = self.account.find(request.params.get("orderId"), request.params.get("origClientOrderId"))
        return order if order and order.symbol == self.symbol_for(request) else None

    @route("GET", "/fapi/v1/order", signed=True)
    def order(self, request):
        order = self._find(request)
        if order is None:
            raise error(-2013, "Order does not exist.")
        return self._order(order)

    @route("DELETE", "/fapi/v1/order", signed=True)
    def cancel_order(self, request):
        order = self._find(request)
        if order is None or not order.is_open:
            raise error(-2011, "Unknown order sent.")
        self.account.cancel(order)
        return self._order(order) | {"status": "CANCELED"}

    @route("GET", "/fapi/v1/openOrders", signed=True)
    def open_orders(self, request):
        return [self._order(order) for order in self.account.open_orders(self.symbol_for(request))]

    def _order(self, order):
        return {
            "orderId": order.id,
            "clientOrderId": order.client_id,
            "symbol": market_id(order.symbol),
            "status": "NEW" if order.is_open else "FILLED" if order.filled == order.units else "EXPIRED",
            "side": "BUY" if order.units > 0 else "SELL",
            "positionSide": "BOTH",
            "type": "MARKET",
            "timeInForce": "GTC",
            "reduceOnly": order.reduce_only,
            "price": "0",
            "avgPrice": text(order.price),
            "origQty": text(abs(order.units)),
            "executedQty": text(abs(order.filled)),
            "cumQuote": text(abs(float(order.filled)) * order.price),
            "time": order.created_ms,
            "updateTime": int(order.due_ms) if order.filled else order.created_ms,
        }

    @route("GET", "/fapi/v1/userTrades", signed=True)
    def trades(self, request):
        fills = self.history(self.account.fills, request)
        fills = [fill for fill in fills if request.params.get("orderId") in (None, str(fill.order.id))]
        return [
            {
                "id": fill.id,
                "orderId": fill.order.id,
                "symbol": market_id(fill.symbol),
                "side": "BUY" if fill.units > 0 else "SELL",
                "positionSide": "BOTH",
                "buyer": fill.units > 0,
                "maker": False,
                "price": text(fill.price),
                "qty": text(abs(fill.units)),
                "quoteQty": text(abs(float(fill.units)) * fill.price),
                "realizedPnl": text(fill.realised),
                "commission": text(fill.fee),
                "commissionAsset": "USDT",
                "time": fill.time_ms,
            }
            for fill in fills[: int(request.params.get("limit", 500))]
        ]

    @route("GET", "/fapi/v1/income", signed=True)
    def funding_payments(self, request):
        payments = self.history(self.account.payments, request)
        return [
            {
                "symbol": market_id(payment.symbol),
                "incomeType": "FUNDING_FEE",
                "income": text(payment.amount),
                "asset": "USDT",
                "time": payment.time_ms,
                "tranId": payment.id,
                "tradeId": "",
            }
            for payment in payments[: int(request.params.get("limit", 100))]
        ]
