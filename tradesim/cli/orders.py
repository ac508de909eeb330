"""The `tradesim orders` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim.evaluation.settings import BacktestSettings

_UNUSED_SETTINGS = ("cash", "episode_bars", "random_start", "reward_fn", "factors")


def _show(result: framework.Result) -> None:
    orders = result["orders"]
    equity, cash = result["equity"], result["cash"]
    tables.say(f"The account is worth {equity:,.2f}: cash of {cash:,.2f} and holdings of {equity - cash:z,.2f}.")
    if orders:
        header = ["", "order", "units", "price", "value", "costs", "held", "held after"]
        tables.table(header, map(_row, orders))
        costs = sum(order["fee"] + order["slippage"] for order in orders)
        tables.say(f"Place them in this order. The costs are estimated at {costs:,.2f} in all.")
    else:
        tables.say("There is nothing to trade.")
    if result["out"]:
        tables.say(f"Wrote {result['out']}")


def _row(order: dict[str, Any]) -> list[str]:
    side = "buy" if order["units"] > 0 else "sell"
    digits = 7 if order["type"] == "market" else 10  # The last close is only a guide, but a limit must be exact.
    return [
        order["symbol"],
        side if order["type"] == "market" else f"{side} limit",
        f"{abs(order['units']):,.12g}",
        f"{order['price']:,.{digits}g}",
        f"{abs(order['value']):,.2f}",
        f"{order['fee'] + order['slippage']:,.2f}",
        f"{order['held']:z,.12g}",
        f"{order['held_after']:z,.12g}",
    ]


@framework.command(_show, BacktestSettings, without=_UNUSED_SETTINGS)
def command(
    given: dict[str, Any],
    bars: framework.Bars,
    policy: Annotated[
        str,
        typer.Option(
            metavar="RUN",
            help="A run's folder, a strategy as file.py:name, an .onnx file, a built-in policy such as momentum, "
            "or fixed weights such as SPY=0.6,TLT=0.4.",
        ),
    ],
    holdings: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="A table with the columns symbol and units, or none if the account holds only cash."
        ),
    ],
    cash: Annotated[
        float,
        typer.Option(metavar="N", help="The account's cash, apart from its holdings. It is negative if borrowed."),
    ],
    out: Annotated[Path | None, typer.Option(metavar="FILE.csv", help="Also write the orders to this file.")] = None,
) -> framework.Result:
    """Print the orders that take your real holdings to what a policy wants at the last close. Nothing is sent."""
    from tradesim.accounts.orders import orders_with
    from tradesim.files import atomic, to_csv

    if out is not None:
        _check_replaceable(out)
    table, equity = orders_with(bars, policy, {} if holdings.lower() == "none" else holdings, given | {"cash": cash})
    table["timestamp"] = [time.isoformat() for time in table["timestamp"]]
    if out is not None:
        with atomic(out.expanduser()) as scratch:
            to_csv(table, scratch)
    return {"orders": table.to_dict("records"), "equity": equity, "cash": cash, "out": out and str(out)}


def _check_replaceable(out: Path) -> None:
    """Raise an InputError unless the path is a new CSV file, or one that holds this command's earlier orders."""
    path = out.expanduser()
    if path.suffix.lower() != ".csv" or path.is_dir():
        raise InputError(f"Give --out a file name that ends in .csv, not {out}.")
    if path.exists():
        with path.open("rb") as file:
            holds_orders = file.readline(100).startswith(b"symbol,units,price,value,fee,")
        if not holds_orders:
            raise InputError(f"{out} already exists, and does not hold earlier orders. Choose another name.")
