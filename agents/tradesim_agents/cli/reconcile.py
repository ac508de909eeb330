"""The `tradesim reconcile` command, which compares a real account with its simulation."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim.evaluation import BacktestSettings

_CAUSES = {
    "delay": "delay",
    "slippage": "slippage",
    "fees": "fees",
    "funding": "funding",
    "rounding": "rounding and sizing",
    "missed": "missed or extra orders",
    "other": "other",
}


def _show(result: framework.Result) -> None:
    dates = f"{result['start'][:10]} to {result['end'][:10]}"
    tables.say(
        f"{result['fills']:,} fills worth {result['traded']:,.0f}, {dates}, on a capital of {result['cash']:,.0f}"
    )
    amounts = [
        ("simulated profit", result["simulated_profit"]),
        *((f"  {label}", result["gap"][cause]) for cause, label in _CAUSES.items()),
        ("real profit", result["real_profit"]),
    ]
    rows = [[label, f"{amount:+z,.2f}", f"{amount / result['cash']:+z.2%}"] for label, amount in amounts]
    tables.table(["", "money", "of the capital"], rows)

    tables.say()
    tables.table(["real cost", "bp of value traded", "95% interval"], map(_cost_row, result["costs"].items()))
    settings = ", ".join(f"{name} = {value:g}" for name, value in result["settings"].items() if value)
    tables.say(f"The true costs are {settings or 'nothing'}.")
    if result["out"]:
        tables.say(f"Wrote them to {result['out']}. Give that file as --config to any command that simulates.")
    if result["backtests"]:
        _show_backtests(result["backtests"])


def _cost_row(item: tuple[str, dict[str, Any]]) -> list[str]:
    name, rate = item
    interval = " to ".join(f"{end:z.2f}" for end in rate["interval"] or ())
    return [name, f"{rate['bps']:z.2f}", interval]


def _show_backtests(backtests: dict[str, Any]) -> None:
    rows = [
        [f"{name} costs", f"{row['total_return']:+z,.2%}", tables.figure(row["sharpe"], "z.2f"), row["verdict"]]
        for name, row in backtests.items()
    ]
    true = backtests["true"]
    tables.say(f"\nThe policy's backtest, {true['start'][:10]} to {true['end'][:10]}:")
    tables.table(["", "return", "Sharpe", "verdict"], rows)
    tables.verdict(true)


@framework.command(_show, BacktestSettings, without=("episode_bars", "random_start", "reward_fn"))
def command(
    given: dict[str, Any],
    history: Annotated[
        str | None,
        typer.Argument(
            metavar="BARS",
            help="A file, folder or glob of bars. With --registry, they are only for the verdict, and the default is "
            "the registry's own.",
        ),
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="The policy that the account followed, as `backtest` takes it."),
    ] = None,
    fills: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The broker's fills, with a time, symbol, side, units, price and fee."),
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--registry", metavar="DIR", help="The registry of `tradesim live`.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Write the true costs to this config file.")
    ] = None,
) -> framework.Result:
    """Explain the gap between a real account and its simulation, and give the verdict again at the true costs."""
    if folder is not None and fills is None:
        from tradesim_agents.online.live.reconciling import reconcile_registry

        return reconcile_registry(folder, history, policy, given, out)
    if folder is not None or history is None or policy is None or fills is None:
        raise InputError("Give either --registry DIR, or BARS with --policy and --fills FILE.")
    from tradesim.accounts import reconcile_file

    return reconcile_file(history, policy, fills, given, out)
