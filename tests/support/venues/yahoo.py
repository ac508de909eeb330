"""Yahoo Finance's charts, with the cookie and the crumb that yfinance asks for first."""

from datetime import datetime, time
from itertools import groupby
from math import prod
from zoneinfo import ZoneInfo

import numpy as np

from tests.support.venues.market import DAY_MS, HOUR_MS, NEW_YORK
from tests.support.venues.server import Refusal, Reply, Venue, route

UNIT_MS = {"m": 60_000, "h": HOUR_MS, "d": DAY_MS}
KEPT_DAYS = {"1m": 30, "1h": 730, "60m": 730}  # Other bars shorter than a day are kept for 60 days.
MAX_DAYS_OF_MINUTES = 8  # in one request


def error(code, description, status):
    return Refusal({"chart": {"result": None, "error": {"code": code, "description": description}}}, status)


class Yahoo(Venue):
    """Prices, volumes and dividends are adjusted for every split so far, and prices have single precision.

    Yahoo does not always adjust: `adjusts_intraday` and `adjusts_daily` switch that off for prices and volumes.
    """

    name = "yahoo"
    zone = NEW_YORK
    adjusts_intraday = True
    adjusts_daily = True

    @route("GET", "/")
    def cookie(self, request):
        return Reply("<html></html>", 404, (("Set-Cookie", "A3=cookie; Path=/"),))

    @route("GET", "/consent")
    def consent(self, request):
        return Reply("<html></html>")

    @route("GET", "/v1/test/getcrumb")
    def crumb(self, request):
        return Reply("crumb")

    @route("GET", "/v7/finance/quote")
    def quote(self, request):
        return {"quoteResponse": {"result": [], "error": None}}

    @route("GET", "/v8/finance/chart/*")
    def chart(self, request, symbol):
        if symbol not in self.listings:
            raise error("Not Found", "No data found, symbol may be delisted", 404)
        listing = self.listings[symbol]
        interval = request.params["interval"]
        start_ms = 1000 * int(request.params.get("period1", self.clock.ms // 1000 - 5 * 86400))
        end_ms = min(1000 * int(request.params.get("period2", 2**40)), self.clock.ms + 1)
        self._check_range(listing, interval, start_ms, end_ms, "period1" in request.params)

        rows = [row for row in listing.rows(start_ms - DAY_MS, end_ms) if start_ms <= listing.opens[row] < end_ms]
        rows = rows if self.faults.draw(["empty_page"], request) is None else []
        days = [list(day) for _, day in groupby(rows, lambda row: self._local(listing.opens[row]).date())]
        groups = days if interval == "1d" else [[row] for row in rows]
        result = {"meta": self._meta(symbol, interval), "indicators": {"quote": [{}]}}
        if groups:
            bars = [self._bar(listing, group, interval) for group in groups]
            quote = dict(zip(["open", "high", "low", "close", "volume"], zip(*bars, strict=True), strict=True))
            result["timestamp"] = [listing.opens[group[0]] // 1000 for group in groups]
            result["indicators"] = {"quote": [quote]}
            result["events"] = self._events(listing, start_ms, end_ms)
            if interval == "1d":
                result["indicators"]["adjclose"] = [{"adjclose": quote["close"]}]
            else:
                result["meta"]["tradingPeriods"] = [[self._session(listing.opens[day[0]])] for day in days]
        return {"chart": {"result": [result], "error": None}}

    def _check_range(self, listing, interval, start_ms, end_ms, has_dates):
        span = f"startTime={start_ms // 1000} and endTime={end_ms // 1000}"
        if interval != "1d":
            assert int(interval[:-1]) * UNIT_MS[interval[-1]] == self.length_ms
            days = KEPT_DAYS.get(interval, 60)
            if start_ms <= self.clock.ms - days * DAY_MS:
                reason = f"The requested range must be within the last {days} days."
                raise error("Unprocessable Entity", f"{interval} data not available for {span}. {reason}", 422)
            if interval == "1m" and end_ms - start_ms > MAX_DAYS_OF_MINUTES * DAY_MS:
                reason = "Only 8 days worth of 1m granularity data are allowed to be fetched per request."
                raise error("Unprocessable Entity", f"1m data not available for {span}. {reason}", 422)
        if has_dates and end_ms <= listing.opens[0]:
            reason = f"Data doesn't exist for startDate = {start_ms // 1000}, endDate = {end_ms // 1000}"
            raise error("Bad Request", reason, 400)

    def _later_splits(self, listing, time_ms):
        return prod(ratio for at, ratio in listing.splits if time_ms < at <= self.clock.ms)

    def _bar(self, listing, rows, interval):
        opens, highs, lows, closes, volumes = zip(*map(listing.bar, rows), strict=True)
        adjusts = self.adjusts_daily if interval == "1d" else self.adjusts_intraday
        factor = self._later_splits(listing, listing.opens[rows[0]]) if adjusts else 1
        prices = (opens[0], max(highs), min(lows), closes[-1])
        return [*(float(np.float32(price / factor)) for price in prices), round(sum(volumes) * factor)]

    def _events(self, listing, start_ms, end_ms):
        events = {}
        for kind, payments in (("dividends", listing.dividends), ("capitalGains", listing.capital_gains)):
            for at, amount in payments:
                if start_ms <= at < end_ms:
                    adjusted = round(amount / self._later_splits(listing, at), 6)
                    events.setdefault(kind, {})[str(at // 1000)] = {"amount": adjusted, "date": at // 1000}
        for at, ratio in listing.splits:
            if start_ms <= at < end_ms:
                new, old = (ratio, 1) if ratio > 1 else (1, 1 / ratio)
                split = {"date": at // 1000, "numerator": new, "denominator": old, "splitRatio": f"{new:g}:{old:g}"}
                events.setdefault("splits", {})[str(at // 1000)] = split
        return events

    def _local(self, time_ms):
        return datetime.fromtimestamp(time_ms / 1000, ZoneInfo(self.zone))

    def _session(self, time_ms, start=time(9, 30), end=time(16)):
        moment = self._local(time_ms)
        first, last = (int(datetime.combine(moment.date(), clock, moment.tzinfo).timestamp()) for clock in (start, end))
        offset_s = int(moment.utcoffset().total_seconds())
        return {"timezone": moment.tzname(), "start": first, "end": last, "gmtoffset": offset_s}

    def _meta(self, symbol, interval):
        listing = self.listings[symbol]
        now_ms = self.clock.ms
        regular = self._session(now_ms)
        return {
            "currency": "USD",
            "symbol": symbol,
            "exchangeName": "NYQ",
            "instrumentType": "ETF" if listing.capital_gains else "EQUITY",
            "firstTradeDate": listing.opens[0] // 1000,
            "regularMarketTime": min(now_ms, listing.closes[max(listing.begun() - 1, 0)]) // 1000,
            "regularMarketPrice": listing.price(),
            "gmtoffset": regular["gmtoffset"],
            "timezone": regular["timezone"],
            "exchangeTimezoneName": self.zone,
            "priceHint": 2,
            "currentTradingPeriod": {
                "pre": self._session(now_ms, time(4), time(9, 30)),
                "regular": regular,
                "post": self._session(now_ms, time(16), time(20)),
            },
            "dataGranularity": interval,
            "range": "",
            "validRanges": ["1d", "5d", "1mo", "3mo", "6mo", "1y", "2y", "5y", "10y", "ytd", "max"],
        }
