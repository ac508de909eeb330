"""Servers on 127.0.0.1 that speak the wire formats of Binance, Bybit, Alpaca and Yahoo, for the unpatched libraries.

    with Binance(bars, slippage_bps=7) as venue:
        venue.clock.set("2024-03-01 08:00:05")
        venue.faults.script("lost_reply", path="/order", method="POST")
        client = ccxt_client("binance", url=venue.url, keys=Keys(KEY, SECRET), clock=venue.clock)

They follow the venues' documentation, and have never been compared with a real venue.
"""

from tests.support.venues.alpaca import Alpaca
from tests.support.venues.binance import Binance
from tests.support.venues.bybit import Bybit
from tests.support.venues.server import ENVIRONMENT, GUARDED_SCRIPT, KEY, SECRET
from tests.support.venues.yahoo import Yahoo

__all__ = ["ENVIRONMENT", "GUARDED_SCRIPT", "KEY", "SECRET", "Alpaca", "Binance", "Bybit", "Yahoo"]
