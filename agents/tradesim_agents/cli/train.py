"""`tradesim train`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import frame, tables
from tradesim_agents.training.settings import TrainSettings


def _show(result: frame.Result) -> None:
    if not result["beats_flat"]:
        tables.say(result["findings"][0])
    dates = {name: f"{period['start'][:10]} to {period['end'][:10]}" for name, period in result["splits"].items()}
    tables.say(
        f"Trained {result['algo']} on {result['bars']}, {dates['train']}: {result['steps']:,} steps "
        f"at {result['steps_per_second']:,.0f} a second, on {result['device']}."
    )
    returned = tables.figure(result["validation"]["return"], "+,.2%")
    fitted = f"{tables.figure(result['training']['return'], '+,.2%')} in training and " if "training" in result else ""
    tables.say(
        f"Kept step {result['best_step']:,}, which returned {fitted}{returned} in validation, {dates['validation']}."
    )
    tables.say(f"\n{'Out of sample' if result['out_of_sample'] else 'Test period'}, {dates['test']}:")
    tables.metrics_table([(result["algo"], result["test"]), *result["baselines"].items()])
    tables.say()
    tables.verdict(result)
    tables.say(f"\nSaved in {result['out']}")


@frame.command(_show, TrainSettings)
def command(
    given: dict[str, Any],
    bars: frame.OptionalBars = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder; default: a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
) -> frame.Result:
    """Train an agent, keep its best checkpoint on validation, and backtest that out of sample."""
    from tradesim_agents.cli.progress import progress_bar
    from tradesim_agents.training.run import Update, train_with

    validation, leads = "not yet", os.environ.get("RANK", "0") == "0"

    def on_update(update: Update) -> None:
        nonlocal validation
        line = update.log
        if "validation_return" in line:
            validation = tables.figure(line["validation_return"], "+,.2%")
        rate = line["step"] / max(line["seconds"], 1e-3)
        report(line["step"], update.steps, f"{rate:,.0f} steps/s  validation {validation}")

    with progress_bar() as report:
        run = train_with(bars, given, out, resume, overwrite, on_update if leads else None)
    if not leads:
        sys.exit()
    return {**run.summary, "out": str(run.path)}
