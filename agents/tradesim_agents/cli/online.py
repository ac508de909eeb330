"""The command `tradesim online`, which paper-trades a policy and prints each decision."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim_agents.cli import registry
from tradesim_agents.online.settings import OnlineSettings

if TYPE_CHECKING:
    from tradesim_agents.online.trading.batch import Batch


def show_summary(result: framework.Result) -> None:
    """Print paper trading's closing summary to stderr: metrics, verdict, and the policies that hold the capital."""
    with redirect_stdout(sys.stderr):  # stdout holds decisions and nothing else
        if result["bars"]:
            tables.say(f"{result['start'][:10]} to {result['end'][:10]}, {result['bars']:,} bars")
            tables.metrics_table([("book", result)])
            tables.risk_and_limits(result)
            tables.verdict(result)
        changes = f"Promotions: {result['promotions']}. Rollbacks: {result['rollbacks']}."
        tables.say(f"{changes} {registry.describe_holders(result)}")
        if result["out"]:
            tables.say(f"Written to {result['out']}")
            tables.report_path(result["out"])


def _print_decisions(batch: "Batch") -> None:
    """Print a JSON line for each trading decision on a batch of new bars, and flush so that a pipe gets them now."""
    sys.stdout.write("".join(json.dumps(decision) + "\n" for decision in batch.decisions()))
    sys.stdout.flush()


@framework.command(show_summary, OnlineSettings, without=("episode_bars", "random_start"))
def command(
    given: dict[str, Any],
    bars: Annotated[
        str | None,
        typer.Argument(
            metavar="BARS",
            help="A file, folder or glob of bars, or - for stdin. "
            "The default is the sample bars, or stdin with --follow.",
        ),
    ] = None,
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="RUN", help="The trained run whose policy is traded at the start, or a strategy as file.py:name."
        ),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option(
            "--registry",
            metavar="DIR",
            help="The folder that keeps the policies, the account and the log, so that you can stop and go on later.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the results and report.html to this folder.")
    ] = None,
) -> framework.Result:
    """Trade on paper, retrain, and give new policies capital by stages. Prints each decision as a JSON line."""
    from tradesim_agents.online.session import run

    on_batch = None if "--json" in sys.argv else _print_decisions
    return run(bars, given, policy, folder, out, on_batch)


def add_commands(app: typer.Typer) -> None:
    """Add `online` and the `registry` group to the command line."""
    app.command("online")(command)
    app.add_typer(registry.app, name="registry")
