"""The command `tradesim live`, which trades a broker's account, and the commands that halt it and let it go on."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim_agents.cli import online, registry
from tradesim_agents.online.settings import OnlineSettings

if TYPE_CHECKING:
    from tradesim_agents.online.live.types import Order

Url = Annotated[str | None, typer.Option(metavar="BASE", help="Send every request to this address, such as a mock's.")]

# A venue's bars need no help in reading, and a feed is always followed.
_NOT_FOR_LIVE = (
    *("episode_bars", "random_start", "follow", "day_first", "columns", "decimal", "encoding", "adjust"),
    *("dividends_in_prices", "returns", "stamps", "funding_hours", "trust", "lot_size"),
)
_MODES = {"dry": "Dry run", "demo": "Demo account", "real": "REAL account"}
_HALTS = {
    "keep": "Trading is halted, and the positions are kept, without any limit on losses.",
    "close": "Trading is halted, and any position gets closed.",
}


def _show_account(account: framework.Result) -> None:
    """Print the real account's money, positions and pending orders, and whatever stops it from trading."""
    positions = ", ".join(f"{units:g} {symbol}" for symbol, units in account["positions"].items()) or "none"
    money = f"{account['equity']:,.2f}, from a capital of {account['capital']:,.2f}"
    tables.say(f"{_MODES[account['mode']]} at {account['broker']}: {money}. Open positions: {positions}.")
    if account["pending_orders"]:
        tables.say(f"The outcome of these orders is not yet known: {', '.join(account['pending_orders'])}.")
        tables.say("Unless `tradesim live` is running, check at the venue that none of them is still open.")
    if account["halt"]:
        halt = _HALTS[account["halt"]] if account["positions"] else "Trading is halted."
        tables.say(f"{halt} `tradesim registry resume` lifts the halt.")
    if account["stop"]:
        tables.say(f"The limit {account['stop']} keeps the account flat.")


def _show_start(account: framework.Result) -> None:
    """Print to stderr which account is about to be traded, and how to stop."""
    with redirect_stdout(sys.stderr):
        _show_account(account)
        tables.say("Orders follow each new bar while the market is open. Ctrl-C stops, and leaves the positions open.")


def _show_summary(result: framework.Result) -> None:
    """Print the closing summary to stderr: that of the simulated account, and then the real account's state."""
    print("The simulated account, or book:", file=sys.stderr)
    online.show_summary(result)
    with redirect_stdout(sys.stderr):
        _show_account(result["account"])


def _print_order(order: "Order") -> None:
    """Print a JSON line for an order whose outcome has become known."""
    from tradesim.market import stamp

    names = ("symbol", "units", "price", "reason", "status", "filled", "fill_price", "fee", "message", "id")
    line = {"timestamp": stamp(order.sent_at).isoformat()} | {name: getattr(order, name) for name in names}
    print(json.dumps(line), flush=True)


@framework.command(_show_summary, OnlineSettings, without=_NOT_FOR_LIVE)
def command(
    given: dict[str, Any],
    broker: Annotated[
        str,
        typer.Option(metavar="NAME", help="alpaca for US stocks, or binance or bybit for perpetual futures."),
    ],
    folder: Annotated[
        Path,
        typer.Option("--registry", metavar="DIR", help="The folder that keeps the policies, the bars and the orders."),
    ],
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="The trained run whose policy is traded at the start, or a strategy as file.py:name."
        ),
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Send the orders to the venue's demo account.")] = False,
    real_money: Annotated[
        bool, typer.Option("--real-money", help="Send the orders to a real account. This needs --max-capital.")
    ] = False,
    max_capital: Annotated[
        float | None, typer.Option(metavar="MONEY", help="The most money that positions are sized from.")
    ] = None,
    max_order: Annotated[
        float | None,
        typer.Option(metavar="MONEY", help="The most that one order may be worth, and that a position grows in a bar."),
    ] = None,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Let the policy trade whatever the account now holds of its symbols.")
    ] = False,
    every: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="The length of a strategy's bars, such as 1h or 1d.")
    ] = None,
    feed: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Alpaca's feed of bars: sip, the default, for all US exchanges, or iex."),
    ] = None,
    history: Annotated[
        int, typer.Option(metavar="BARS", min=1, max=10**6, help="About how many past bars a new registry downloads.")
    ] = 2000,
    url: Url = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the simulated account's results and report to this folder."),
    ] = None,
) -> framework.Result:
    """Trade a broker's account. This is a dry run without --demo or --real-money. Prints each order as a JSON line."""
    from tradesim_agents.online.live import session
    from tradesim_agents.online.live.options import LiveOptions
    from tradesim_agents.online.live.types import Mode

    if demo and real_money:
        raise InputError("Give --demo or --real-money, and not both.")
    mode = Mode.REAL if real_money else Mode.DEMO if demo else Mode.DRY
    options = LiveOptions(broker, mode, url, max_capital, max_order, every, feed, history, adopt)
    if "--json" in sys.argv:
        return session.run(options, given, policy, folder, out, on_start=_show_start)
    return session.run(options, given, policy, folder, out, _print_order, on_start=_show_start)


@framework.command(_show_account)
def halt(
    folder: registry.Folder,
    close: Annotated[bool, typer.Option("--close", help="Also close all the registry's positions.")] = False,
    url: Url = None,
) -> framework.Result:
    """Stop the orders of `tradesim live`, whether or not it is running, and with --close close its positions."""
    from tradesim_agents.online.live import session

    if "--json" in sys.argv:
        return session.halt(folder, close, url)
    return session.halt(folder, close, url, on_order=_print_order)


@framework.command(_show_account)
def resume(folder: registry.Folder) -> framework.Result:
    """Let `tradesim live` send orders again after a halt."""
    from tradesim_agents.online.live import session

    return session.resume(folder)


def add_commands(app: typer.Typer) -> None:
    """Add `live` to the command line, and `halt` and `resume` to the `registry` group."""
    app.command("live")(command)
    registry.app.command("halt")(halt)
    registry.app.command("resume")(resume)
