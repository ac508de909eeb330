"""`tradesim online`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim_agents.cli import registry
from tradesim_agents.online.settings import OnlineSettings


def _show(result: framework.Result) -> None:
    with redirect_stdout(sys.stderr):  # stdout holds decisions and nothing else
        if result["bars"]:
            tables.say(f"{result['start'][:10]} to {result['end'][:10]}, {result['bars']:,} bars")
            tables.metrics_table([("book", result)])
            tables.verdict(result)
        tables.say(f"Promotions: {result['promotions']}. Rollbacks: {result['rollbacks']}. {registry.holders(result)}")
        if result["out"]:
            tables.say(f"Written to {result['out']}")


def _print_decisions(batch: Any) -> None:
    sys.stdout.write("".join(json.dumps(decision) + "\n" for decision in batch.decisions()))
    sys.stdout.flush()


@framework.command(_show, OnlineSettings, without=("episode_bars", "random_start"))
def command(
    given: dict[str, Any],
    bars: Annotated[
        str | None,
        typer.Argument(metavar="BARS", help="A file, folder or glob, or - for stdin; default: the sample, or stdin."),
    ] = None,
    policy: Annotated[Path | None, typer.Option(metavar="RUN", help="The run that starts as production.")] = None,
    folder: Annotated[
        Path | None, typer.Option("--registry", metavar="DIR", help="Keeps versions, ledger and log, for a restart.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a backtest's files and the report.")] = None,
) -> framework.Result:
    """Trade on paper, retrain, and give new policies capital by stages. Prints each decision as a JSON line."""
    from tradesim_agents.online.session import run

    return run(bars, given, policy, folder, out, None if "--json" in sys.argv else _print_decisions)


def add_commands(app: typer.Typer) -> None:
    app.command("online")(command)
    app.add_typer(registry.app, name="registry")
