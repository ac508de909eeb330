"""The adapters for Binance's and Bybit's perpetual futures that are settled in USDT.

ccxt signs and sends the requests. They name each venue's own endpoints, since ccxt's unified calls cannot find a Bybit
order by its client id, and give funding opposite signs on the two venues.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tradesim.errors import InputError
from tradesim.market import WEEK_NS, Period
from tradesim.venues import VenueError, venue_errors
from tradesim_agents.online.live.brokers.base import Balance, Broker, Instrument, Needs, Outcome, Payment, size_as_text
from tradesim_agents.online.live.types import Order, exact

CURRENCY = "USDT"
MS = 10**6  # in nanoseconds
PAGE_NS = WEEK_NS - MS  # the longest period that one request for an account's history may cover
TIMED_OUT = 408  # Binance's own server did not answer, so the order's fate is unknown.
NEVER_CHANGED = "tradesim never changes an account's settings."

Json = dict[str, Any]


class Perpetuals(Broker):
    """What the two venues share: their symbols and their clocks. `exchange` is ccxt's client."""

    name: str

    def __init__(self, exchange: Any, symbols: Sequence[str]) -> None:
        self.exchange = exchange
        with venue_errors(self.name):
            markets = exchange.load_markets()
        listed = [self._checked(markets[symbol]) for symbol in symbols if symbol in markets]
        self.instruments = {market["symbol"]: _instrument(market) for market in listed if market["active"]}
        self._ids = {market["symbol"]: market["id"] for market in listed}
        self._symbols = {market["id"]: market["symbol"] for market in listed}
        self.now()  # before any signed request

    def now(self) -> int:
        with venue_errors(self.name):
            now_ms = int(self.exchange.fetch_time())
        # Requests are stamped by the venue's clock, and a little behind it, since it refuses any that are ahead.
        self.exchange.options["timeDifference"] = self.exchange.milliseconds() - now_ms
        return now_ms * MS

    def _request(self, endpoint: str, **parameters: Any) -> Any:
        """Return the venue's reply to one request. `endpoint` is ccxt's name for it."""
        with venue_errors(self.name):
            reply = getattr(self.exchange, endpoint)(parameters)
            if not isinstance(reply, dict | list):  # ccxt passes on a proxy's web page as text.
                raise ValueError("the reply is not JSON")
            return reply

    def _checked(self, market: Json) -> Json:
        """Return a market, unless an order in it counts something other than the coins that its bars count."""
        if not (market["swap"] and market["linear"] and market["settle"] == CURRENCY and market["contractSize"] == 1):
            raise InputError(
                f"{market['symbol']} is not a perpetual future that is settled in {CURRENCY} and counted in coins. "
                f"Live trading on {self.name} takes only those, such as BTC/USDT:USDT."
            )
        return market

    def _by_symbol(self, rows: list[Json], field: str) -> dict[str, float]:
        """Return a number from each of the venue's rows that is about one of the symbols, unless the number is 0."""
        numbers = {self._symbols[row["symbol"]]: float(row[field]) for row in rows if row["symbol"] in self._symbols}
        return {symbol: number for symbol, number in numbers.items() if number}

    def _check_leverage(self, symbol_id: str, leverage: float, needs: Needs) -> None:
        """Refuse a symbol whose leverage at the venue is too low for the policy."""
        if leverage < needs.leverage:
            raise InputError(
                f"The account's leverage for {self._symbols[symbol_id]} is {leverage:g}, and the policy may need "
                f"{needs.leverage:g}. Raise it at {self.name}, or give a lower --max-leverage. {NEVER_CHANGED}"
            )

    def _wrong_mode(self, mode: str, needed: str) -> InputError:
        """Return the error for an account in a mode that is not handled."""
        return InputError(f"The {self.name} account is in {mode} mode. Switch it to {needed} mode. {NEVER_CHANGED}")


class Binance(Perpetuals):
    """Binance's USDⓈ-M futures."""

    name = "binance"
    _NO_SUCH_ORDER = "-2013"
    _NOT_CANCELABLE = "-2011"
    # These say that the order's fate is unknown, or that its id is in use.
    _UNCERTAIN = ("-1000", "-1001", "-1006", "-1007", "-4116")
    _FINAL = ("FILLED", "CANCELED", "REJECTED", "EXPIRED", "EXPIRED_IN_MATCH")
    _PAGE_ROWS = 1000

    @venue_errors(name)
    def prices(self, since: int) -> dict[str, float]:
        return self._by_symbol(self._request("fapiPublicV2GetTickerPrice"), "price")

    @venue_errors(name)
    def balance(self) -> Balance:
        account = self._request("fapiPrivateV3GetAccount")
        if any(position["positionSide"] != "BOTH" for position in account["positions"]):
            raise self._wrong_mode("hedge", "one-way")
        return Balance(float(account["totalMarginBalance"]), self._by_symbol(account["positions"], "positionAmt"))

    @venue_errors(name)
    def check_account(self, needs: Needs) -> None:
        account = self._request("fapiPrivateGetAccountConfig")
        if account["dualSidePosition"]:
            raise self._wrong_mode("hedge", "one-way")
        if account["multiAssetsMargin"]:
            raise self._wrong_mode("multi-assets", "single-asset")
        if not account["canTrade"]:
            raise InputError("Binance does not allow this account to trade futures.")
        for config in self._request("fapiPrivateGetSymbolConfig"):
            if config["symbol"] in self._symbols:
                if config["marginType"].upper() != "CROSSED":
                    raise self._wrong_mode("isolated margin", "cross margin")
                self._check_leverage(config["symbol"], float(config["leverage"]), needs)

    def send(self, order: Order) -> None:
        self._request(
            "fapiPrivatePostOrder",
            symbol=self._ids[order.symbol],
            side="BUY" if order.units > 0 else "SELL",
            type="MARKET",
            quantity=size_as_text(order),
            reduceOnly="true" if order.reduces else "false",
            newClientOrderId=order.id,
        )

    def is_refusal(self, error: VenueError) -> bool:
        is_client_error = error.status is not None and 400 <= error.status < 500 and error.status != TIMED_OUT
        return is_client_error and error.code is not None and error.code not in self._UNCERTAIN

    @venue_errors(name)
    def look_up(self, order: Order) -> Outcome | None:
        symbol_id = self._ids[order.symbol]
        try:
            found = self._request("fapiPrivateGetOrder", symbol=symbol_id, origClientOrderId=order.id)
        except VenueError as error:
            if error.code == self._NO_SUCH_ORDER:
                return None
            raise
        size = float(found["executedQty"])
        if found["status"] not in self._FINAL or not size:
            return Outcome(found["status"] in self._FINAL, message=found["status"])

        # Only the order's trades give its fee, and they can be listed later than the order ends.
        query = {"symbol": symbol_id, "orderId": found["orderId"], "startTime": found["time"], "limit": self._PAGE_ROWS}
        trades = self._request("fapiPrivateGetUserTrades", **query)
        if len(trades) < self._PAGE_ROWS and exact(sum(float(trade["qty"]) for trade in trades)) < exact(size):
            return Outcome(False)
        fee = 0.0
        for asset in {trade["commissionAsset"] for trade in trades}:
            paid = sum(float(trade["commission"]) for trade in trades if trade["commissionAsset"] == asset)
            fee += paid * self._price_of(asset)
        return Outcome(True, size, float(found["avgPrice"]), fee, int(found["updateTime"]) * MS, found["status"])

    def cancel(self, order: Order) -> None:
        try:
            self._request("fapiPrivateDeleteOrder", symbol=self._ids[order.symbol], origClientOrderId=order.id)
        except VenueError as error:
            if error.code != self._NOT_CANCELABLE:
                raise

    @venue_errors(name)
    def funding(self, period: Period) -> list[Payment]:
        payments = []
        for start_ms, end_ms in _pages(period):
            query = {"incomeType": "FUNDING_FEE", "startTime": start_ms, "endTime": end_ms, "limit": self._PAGE_ROWS}
            page = 1
            rows = self._request("fapiPrivateGetIncome", **query)
            while len(rows) == page * self._PAGE_ROWS:
                page += 1
                rows += self._request("fapiPrivateGetIncome", **query, page=page)
            for row in rows:
                if symbol := self._symbols.get(row["symbol"]):
                    payment_id = f"{row['symbol']} {row['tranId']}"
                    payments.append(Payment(payment_id, int(row["time"]) * MS, symbol, "funding", float(row["income"])))
        return payments

    def _price_of(self, asset: str) -> float:
        """Return the value of one unit of an asset in which a fee was paid, such as BNB."""
        if asset == CURRENCY:
            return 1.0
        return float(self._request("fapiPublicV2GetTickerPrice", symbol=asset + CURRENCY)["price"])


class Bybit(Perpetuals):
    """Bybit's linear contracts, in a unified trading account."""

    name = "bybit"
    _BAD_REQUESTS = ("10001", "10002", "10003", "10004", "10005", "10006", "10010", "10024", "10027", "10029")
    _ORDER_ERRORS = range(110_000, 111_000)
    _UNCERTAIN = (110_072, 110_079)  # The order's id is in use, or the order is being processed.
    _NOT_CANCELABLE = ("110001", "110008", "110010")  # The order has ended, or has been cancelled already.
    _FINAL = ("Filled", "Cancelled", "PartiallyFilledCanceled", "Rejected", "Deactivated")

    @venue_errors(name)
    def prices(self, since: int) -> dict[str, float]:
        query = {"symbol": min(self._symbols)} if len(self._symbols) == 1 else {}
        return self._by_symbol(self._list("publicGetV5MarketTickers", **query), "lastPrice")

    @venue_errors(name)
    def balance(self) -> Balance:
        (wallet,) = self._request("privateGetV5AccountWalletBalance", accountType="UNIFIED")["result"]["list"]
        rows = self._positions(settleCoin=CURRENCY, limit=200)
        signed = [row | {"size": f"-{row['size']}"} if row["side"] == "Sell" else row for row in rows]
        return Balance(float(wallet["totalEquity"]), self._by_symbol(signed, "size"))

    @venue_errors(name)
    def check_account(self, needs: Needs) -> None:
        mode = self._request("privateGetV5AccountInfo")["result"]["marginMode"]
        if mode != "REGULAR_MARGIN":
            raise self._wrong_mode(mode.lower().replace("_", " "), "cross margin")
        for symbol in self.instruments:
            for position in self._positions(symbol=self._ids[symbol]):
                self._check_leverage(position["symbol"], float(position["leverage"]), needs)

    def send(self, order: Order) -> None:
        self._request(
            "privatePostV5OrderCreate",
            category="linear",
            symbol=self._ids[order.symbol],
            side="Buy" if order.units > 0 else "Sell",
            orderType="Market",
            qty=size_as_text(order),
            reduceOnly=order.reduces,
            positionIdx=0,
            orderLinkId=order.id,
        )

    def is_refusal(self, error: VenueError) -> bool:
        code = int(error.code) if error.code and error.code.isdecimal() else None
        return error.code in self._BAD_REQUESTS or (code in self._ORDER_ERRORS and code not in self._UNCERTAIN)

    @venue_errors(name)
    def look_up(self, order: Order) -> Outcome | None:
        query = {"symbol": self._ids[order.symbol], "orderLinkId": order.id}
        rows = self._list("privateGetV5OrderRealtime", **query)
        # The first list has only recent orders, and the second covers a week.
        start_ms = order.sent_at // MS
        rows = rows or self._list("privateGetV5OrderHistory", **query, startTime=start_ms)
        if not rows:
            return None
        found = rows[0]
        status = found["orderStatus"]
        size = float(found["cumExecQty"] or 0)
        if status not in self._FINAL or not size:
            return Outcome(status in self._FINAL, message=status)
        fee = (found.get("cumFeeDetail") or {}).get(CURRENCY) or found.get("cumExecFee") or 0
        return Outcome(True, size, float(found["avgPrice"]), float(fee), int(found["updatedTime"]) * MS, status)

    def cancel(self, order: Order) -> None:
        symbol_id = self._ids[order.symbol]
        try:
            self._request("privatePostV5OrderCancel", category="linear", symbol=symbol_id, orderLinkId=order.id)
        except VenueError as error:
            if error.code not in self._NOT_CANCELABLE:
                raise

    @venue_errors(name)
    def funding(self, period: Period) -> list[Payment]:
        payments = []
        for start_ms, end_ms in _pages(period):
            query = {"execType": "Funding", "startTime": start_ms, "endTime": end_ms, "limit": 100}
            for row in self._list("privateGetV5ExecutionList", **query):
                if symbol := self._symbols.get(row["symbol"]):
                    received = -float(row["execFee"])
                    payments.append(Payment(row["execId"], int(row["execTime"]) * MS, symbol, "funding", received))
        return payments

    def _positions(self, **query: Any) -> list[Json]:
        """Return the venue's rows for positions in the symbols, and refuse any in hedge mode."""
        rows = [row for row in self._list("privateGetV5PositionList", **query) if row["symbol"] in self._symbols]
        if any(int(row["positionIdx"]) for row in rows):
            raise self._wrong_mode("hedge", "one-way")
        return rows

    def _list(self, endpoint: str, **query: Any) -> list[Json]:
        """Return the rows of all the pages of a list about linear contracts."""
        rows: list[Json] = []
        while True:
            result = self._request(endpoint, category="linear", **query)["result"]
            rows += result["list"]
            # The last page can have a cursor too.
            if not result.get("nextPageCursor") or len(result["list"]) < query.get("limit", math.inf):
                return rows
            query["cursor"] = result["nextPageCursor"]


def _instrument(market: Json) -> Instrument:
    """Return the sizes of market order that ccxt's description of a market allows."""
    lot = float(market["precision"]["amount"])
    limits = market["limits"]
    sizes = limits.get("market") or limits["amount"]
    bybit = market["info"].get("lotSizeFilter", {})  # ccxt does not pass these on.
    return Instrument(
        lot=lot,
        min_units=float(sizes["min"] or lot),
        max_units=float(bybit.get("maxMktOrderQty") or sizes["max"] or math.inf),
        min_value=float(bybit.get("minNotionalValue") or limits["cost"]["min"] or 0),
    )


def _pages(period: Period) -> Iterator[tuple[int, int]]:
    """Yield the first and the last millisecond of each part of a period that one request can cover."""
    for start in range(period.start, period.end + 1, PAGE_NS):
        yield start // MS, min(start + PAGE_NS, period.end) // MS
