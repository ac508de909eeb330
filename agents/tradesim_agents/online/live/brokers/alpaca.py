"""The adapter for US stocks at Alpaca, in whole shares and in the regular session."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote

import pandas as pd

from tradesim.errors import InputError
from tradesim.market import DAY_NS, Period, stamp
from tradesim.venues import AlpacaSource, Clock, VenueError, retrying, venue_errors
from tradesim_agents.online.live.brokers.base import Balance, Broker, Instrument, Needs, Outcome, Payment, size_as_text
from tradesim_agents.online.live.types import Order

NAME = "alpaca"
ZONE = "America/New_York"
WHOLE_SHARES = Instrument(lot=1.0, min_units=1.0, max_units=math.inf, min_value=1.0)
CALENDAR_NS = 14 * DAY_NS  # longer than any closing of the market
NOT_FOUND = 404
NOT_CANCELABLE = 422
_REFUSALS = (400, 401, 403, 404, 422, 429)
_FINAL = ("filled", "canceled", "expired", "rejected", "replaced")


class Alpaca(Broker):
    """Alpaca's trading API, through alpaca-py's `TradingClient`. `source` gives prices and corporate actions."""

    def __init__(self, client: Any, source: AlpacaSource, symbols: Sequence[str], clock: Clock) -> None:
        self._client = client
        self._source = source
        self._symbols = symbols
        self._sessions: dict[int, list[Period]] = {}  # those known on the latest UTC day
        self._actions: dict[str, tuple[Period, list[Payment]]] = {}  # each symbol's, and the period that they cover
        self.instruments = {
            symbol: WHOLE_SHARES for symbol in symbols if retrying(NAME, partial(self._is_traded, symbol), clock)
        }

    @venue_errors(NAME)
    def now(self) -> int:
        return pd.Timestamp(self._get("/clock")["timestamp"]).as_unit("ns").value

    @venue_errors(NAME)
    def sessions(self, now: int) -> list[Period]:
        today = now // DAY_NS
        if today not in self._sessions:
            days = self._get("/calendar", start=f"{stamp(now - CALENDAR_NS):%Y-%m-%d}", end=f"{stamp(now):%Y-%m-%d}")
            sessions = [Period(_local(day["date"], day["open"]), _local(day["date"], day["close"])) for day in days]
            self._sessions = {today: sessions}
        return self._sessions[today]

    @venue_errors(NAME)
    def prices(self, since: int) -> dict[str, float]:
        reply = self._source.client.get("/stocks/trades/latest", {"symbols": ",".join(self._symbols), "feed": "iex"})
        return {
            symbol: float(trade["p"])
            for symbol, trade in reply["trades"].items()
            if trade["p"] > 0 and pd.Timestamp(trade["t"]) >= stamp(since)
        }

    @venue_errors(NAME)
    def balance(self) -> Balance:
        equity = float(self._get("/account")["equity"])
        positions = {
            row["symbol"]: math.copysign(float(row["qty"]), -1 if row["side"] == "short" else 1)
            for row in self._get("/positions")
            if row["symbol"] in self._symbols
        }
        return Balance(equity, positions)

    @venue_errors(NAME)
    def check_account(self, needs: Needs) -> None:
        account = self._get("/account")
        blocks = ("trading_blocked", "account_blocked", "trade_suspended_by_user")
        if account["status"] != "ACTIVE" or any(account.get(block) for block in blocks):
            raise InputError("Alpaca does not allow this account to trade. Its dashboard says why.")
        if needs.shorts and not account["shorting_enabled"]:
            raise InputError(
                "The policy may sell short, and this Alpaca account cannot. Use a policy that was trained or "
                "backtested with --cash-account, or allow short sales at Alpaca."
            )
        if float(account["multiplier"]) < needs.leverage:
            raise InputError(
                f"The Alpaca account allows a leverage of {account['multiplier']}, and the policy may need "
                f"{needs.leverage:g}. Give a lower --max-leverage, or for a portfolio a lower --max-gross."
            )

    def send(self, order: Order) -> None:
        request = {
            "symbol": order.symbol,
            "side": "buy" if order.units > 0 else "sell",
            "type": "market",
            "time_in_force": "day",
            "qty": size_as_text(order),
            "client_order_id": order.id,
        }
        with venue_errors(NAME):
            self._client.post("/orders", request)

    def is_refusal(self, error: VenueError) -> bool:
        # An id that is in use shows that the order has arrived, perhaps twice through a proxy.
        return error.status in _REFUSALS and "client_order_id" not in str(error)

    @venue_errors(NAME)
    def look_up(self, order: Order) -> Outcome | None:
        found = self._find("/orders:by_client_order_id", client_order_id=order.id)
        if found is None:
            return None
        size = float(found["filled_qty"])
        if found["status"] not in _FINAL or not size:
            return Outcome(found["status"] in _FINAL, message=found["status"])
        time = pd.Timestamp(found["filled_at"] or found["updated_at"]).as_unit("ns").value
        return Outcome(True, size, float(found["filled_avg_price"]), 0.0, time, found["status"])

    @venue_errors(NAME)
    def cancel(self, order: Order) -> None:
        found = self._get("/orders:by_client_order_id", client_order_id=order.id)  # Only Alpaca's own id can cancel it.
        try:
            with venue_errors(NAME):
                self._client.delete(f"/orders/{quote(found['id'], safe='')}")
        except VenueError as error:
            if error.status != NOT_CANCELABLE:
                raise

    @venue_errors(NAME)
    def corporate_actions(self, period: Period) -> list[Payment]:
        actions = []
        for symbol in self.instruments:
            covered, _ = self._actions.get(symbol, (None, []))
            if covered is None or period.start < covered.start or period.end > covered.end:
                # One request for each symbol serves the rest of the UTC day.
                covered = Period(period.start - CALENDAR_NS, (period.end // DAY_NS + 1) * DAY_NS)
                self._actions[symbol] = (covered, self._download_actions(symbol, covered))
            actions += self._actions[symbol][1]
        return [action for action in actions if period.start <= action.time <= period.end]

    def _download_actions(self, symbol: str, period: Period) -> list[Payment]:
        """Return a symbol's splits and dividends in a period, with at most one of each kind for a date."""
        events = self._source.events(symbol, stamp(period.start), stamp(period.end))
        actions = []
        for time in sorted({event.time_ns for event in events}):
            split = math.prod(event.split for event in events if event.time_ns == time)
            dividend = sum(event.dividend for event in events if event.time_ns == time)
            if split != 1:
                actions.append(Payment(f"{symbol} split {time}", time, symbol, "split", split))
            if dividend:
                actions.append(Payment(f"{symbol} dividend {time}", time, symbol, "dividend", dividend))
        return actions

    def _is_traded(self, symbol: str) -> bool:
        """Return whether Alpaca trades a stock under exactly this name."""
        asset = self._find(f"/assets/{quote(symbol, safe='')}")
        return bool(asset and asset["tradable"] and asset["class"] == "us_equity" and asset["symbol"] == symbol)

    def _get(self, path: str, **query: str) -> Any:
        """Return the trading API's reply to one request."""
        with venue_errors(NAME):
            return self._client.get(path, query)

    def _find(self, path: str, **query: str) -> Any:
        """Return the trading API's reply to one request, or None if Alpaca itself says that there is no such thing."""
        try:
            return self._get(path, **query)
        except VenueError as error:
            if error.status == NOT_FOUND and error.code is not None:
                return None
            raise


def _local(date: str, time: str) -> int:
    """Return a time in New York as nanoseconds since 1970 UTC."""
    return pd.Timestamp(f"{date} {time}", tz=ZONE).as_unit("ns").value
