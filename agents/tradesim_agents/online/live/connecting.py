"""Makes the clients for a broker and a mode. Only `Mode.REAL` gets one that can address a real account."""

from collections.abc import Sequence

from tradesim.market import show_length
from tradesim.venues import (
    PERPETUALS_ONLY,
    AlpacaSource,
    Clock,
    Source,
    alpaca_trading_client,
    ccxt_client,
    import_extra,
    keys_from_environment,
    open_source,
    retrying,
)
from tradesim_agents.online.live.brokers.alpaca import Alpaca
from tradesim_agents.online.live.brokers.base import Broker
from tradesim_agents.online.live.brokers.perpetuals import Binance, Bybit
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.types import Mode


def connect(options: LiveOptions, symbols: Sequence[str], bar_ns: int, clock: Clock) -> tuple[Broker, Source]:
    """Return the broker for these symbols, and the source of their bars.

    A dry run on an exchange has no keys. One on Alpaca, whose data needs keys, has a demo account's.
    """
    name = options.broker
    every = show_length(bar_ns)
    if name == "alpaca":
        import_extra("alpaca")  # A missing library is reported before missing keys.
        keys = keys_from_environment(name)
        source = open_source(name, every, url=options.url, feed=options.feed, keys=keys, clock=clock, patient=False)
        assert isinstance(source, AlpacaSource)
        client = alpaca_trading_client(keys, demo=options.mode != Mode.REAL, url=options.url)
        return Alpaca(client, source, symbols, clock), source

    import_extra("ccxt")
    exchange = ccxt_client(
        name,
        url=options.url,
        keys=None if options.mode == Mode.DRY else keys_from_environment(name),
        demo=options.mode == Mode.DEMO,
        options=PERPETUALS_ONLY,
        clock=clock,
    )
    source = open_source(name, every, client=exchange, feed=options.feed, clock=clock, patient=False)
    adapter = Binance if name == "binance" else Bybit
    return retrying(name, lambda: adapter(exchange, symbols), clock), source
