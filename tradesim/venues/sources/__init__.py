"""The sources of bars: Yahoo, Alpaca and ccxt's exchanges. Each gives only final bars, at the prices that traded."""

import time
from typing import Any

from tradesim.errors import InputError
from tradesim.market.intervals import parse_interval
from tradesim.market.periods import DAY_NS
from tradesim.venues.clients import alpaca_data_client, ccxt_client, yahoo_session
from tradesim.venues.clock import Clock
from tradesim.venues.extras import import_extra
from tradesim.venues.keys import Keys, keys_from_environment
from tradesim.venues.sources.alpaca import AlpacaSource
from tradesim.venues.sources.base import Source
from tradesim.venues.sources.exchange import ExchangeSource
from tradesim.venues.sources.yahoo import YahooSource


def open_source(
    name: str,
    every: str,
    *,
    url: str | None = None,
    feed: str | None = None,
    keys: Keys | None = None,
    client: Any = None,
    clock: Clock = time,
    patient: bool = True,
) -> Source:
    """Return the source of bars with this name, without contacting it yet.

    Args:
        name: "yahoo", "alpaca", or an exchange's id in ccxt.
        every: The length of a bar, such as "1h".
        url: A base URL to which every request is sent, in place of the source's own hosts.
        feed: Alpaca's feed, "sip" (the default) or "iex".
        keys: Alpaca's keys. By default they come from the environment. The other sources need none.
        client: The ccxt client to use for an exchange, in place of a new one.
        clock: What the source waits by.
        patient: Whether to keep trying for some minutes when the source is down, or throttles us.
    """
    length_ns = parse_interval(every).length_ns
    if not 0 < length_ns <= DAY_NS:
        raise InputError(f"Bars of {every} cannot be fetched. Fetch 1d, then use tradesim data convert --resample.")
    if feed is not None and name != "alpaca":
        raise InputError("--feed chooses between Alpaca's feeds. Leave it out for any other source.")

    if name == "yahoo":
        return YahooSource(name, yahoo_session(url=url), length_ns, clock, patient)
    if name == "alpaca":
        import_extra("alpaca")  # A missing library is reported before missing keys.
        client = alpaca_data_client(keys or keys_from_environment(name), url=url)
        return AlpacaSource(name, client, length_ns, clock, patient, feed or "sip")
    return ExchangeSource(name, client or ccxt_client(name, url=url, clock=clock), length_ns, clock, patient)
