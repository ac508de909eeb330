"""The `tradesim data fetch` command, which downloads bars into a folder."""

from pathlib import Path
from typing import Annotated

import typer

from tradesim.cli import framework, tables


def _show(result: framework.Result) -> None:
    rows = [
        [
            symbol,
            *(f"{facts[name]:,}" for name in ("bars", "added", "revised", "gaps")),
            tables.to_the_minute(facts["first"]),
            tables.to_the_minute(facts["last"]),
        ]
        for symbol, facts in result["symbols"].items()
    ]
    tables.table(["symbol", "bars", "added", "revised", "gaps", "first (UTC)", "last (UTC)"], rows)
    tables.say(f"\nThe bars are in {result['out']}, and their record is {result['record']}")


@framework.command(_show)
def command(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="yahoo, alpaca, or an exchange's id in ccxt, such as binance.")
    ],
    symbols: Annotated[
        list[str],
        typer.Argument(metavar="SYMBOL...", help="Such as SPY, the pair BTC/USDT, or the perpetual BTC/USDT:USDT."),
    ],
    start: Annotated[str, typer.Option(metavar="DATE", help="The first date to fetch, such as 2020-01-01.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to make, or to bring up to date.")],
    every: Annotated[str, typer.Option(metavar="LENGTH", help="The length of a bar, such as 5min, 1h or 1d.")] = "1d",
    end: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last date to fetch. The default is the present.")
    ] = None,
    feed: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Alpaca's feed: sip for all US exchanges, which is the default, or iex."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="BASE", help="Send every request to this address, such as a proxy's.")
    ] = None,
) -> framework.Result:
    """Download bars, with their dividends, splits and funding. Run it again to add what is new."""
    from tradesim.venues.fetching import fetch_bars
    from tradesim.venues.sources import open_source

    return fetch_bars(open_source(source.lower(), every, url=url, feed=feed), symbols, out, start, end, url)
