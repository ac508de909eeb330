"""`tradesim train`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim_agents.training.settings import TrainSettings


def _time(stamp: str) -> str:
    """As --start and --end take it: a period may begin within a day."""
    return stamp[:16].replace("T", " ").removesuffix(" 00:00")


def _show(result: framework.Result) -> None:
    if not result["beats_flat"]:
        tables.say(result["findings"][0])
    dates = {name: f"{_time(period['start'])} to {_time(period['end'])}" for name, period in result["splits"].items()}
    if result["steps"]:
        tables.say(
            f"Trained {result['algo']} on {result['bars']}, {dates['train']}: {result['steps']:,} steps "
            f"at {result['steps_per_second']:,.0f} a second, on {result['device']}."
            + " It was not learning, so it stopped early."
            * result.get("stalled", False)
        )
    averaged = result["validation"].get("checkpoints")
    kept = f"the mean of {averaged} checkpoints" if averaged else f"step {result['best_step']:,}"
    if (forecast := result.get("forecast")) and forecast["model"] not in ("nothing", "inherited"):
        tables.say(
            f"The forecast is mostly a {forecast['model']}, with a horizon of {forecast['horizon']} bars. "
            f"The best model's t out of fold is {forecast['t']:.1f}."
        )
        kept = kept if result["best_step"] else "the forecast's band rule"
    elif not result["best_step"]:
        kept = "the policy that it started as" if result["test"]["exposure"] else "the flat policy"
    returned = tables.figure(result["validation"]["return"], "+,.2%")
    fitted = f"{tables.figure(result['training']['return'], '+,.2%')} in training and " if "training" in result else ""
    tables.say(f"Kept {kept}, which returned {fitted}{returned} in validation, {dates['validation']}.")
    tables.say(f"\n{'Out of sample' if result['out_of_sample'] else 'Test period'}, {dates['test']}:")
    baselines = (row for row in result["baselines"].items() if row[0] != result["algo"])
    tables.metrics_table([(result["algo"], result["test"]), *baselines])
    tables.say()
    tables.verdict(result)
    tables.say(f"\nSaved in {result['out']}")
    show_final(result)


def show_final(result: framework.Result) -> None:
    if "final" in result:
        tables.say(f"The policy fitted to all the bars, and tested on none, is {Path(result['out'], result['final'])}")


@framework.command(_show, TrainSettings)
def command(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="The run folder; default: a new one in runs/.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")] = False,
) -> framework.Result:
    """Train an agent, keep its best checkpoint on validation, and backtest that out of sample."""
    from tradesim_agents.training.run import train_watched

    leads = os.environ.get("RANK", "0") == "0"
    run = train_watched(bars, given, out, resume, overwrite, None, leads)
    if not leads:
        sys.exit()
    return {**run.summary, "out": str(run.path)}
