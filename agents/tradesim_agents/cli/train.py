"""The `tradesim train` command."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.cli.precompiling import precompiling
from tradesim_agents.training.settings import RunOptions, TrainSettings

Out = Annotated[
    Path | None, typer.Option(metavar="RUN", help="The run's folder. By default, a new one is made in runs/.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the unfinished run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the run in --out.")]

FORECAST_RULE = "the forecast's band rule"


def _show_run(result: framework.Result) -> None:
    """Print a finished run: how it trained, which policy it kept, its test beside the baselines, and the verdict."""
    dates = {name: _format_period(period) for name, period in result["splits"].items()}
    if not result["beats_flat"]:
        tables.say(result["findings"][0])
    if result["steps"]:
        early_stop = " It had stopped improving, so it ended early." if result.get("stalled") else ""
        tables.say(
            f"Trained {result['algo']} on {result['bars']}, {dates['train']}: {result['steps']:,} steps "
            f"at {result['steps_per_second']:,.0f} a second, on {result['device']}.{early_stop}"
        )
    if _fitted_a_forecast(result):
        forecast = result["forecast"]
        tables.say(
            f"The forecast of returns has a horizon of {forecast['horizon']} bars, "
            f"and comes mostly from the {forecast['model']} model. On training dates that were left out of its fit, "
            f"the best model's return before costs has a t statistic of {forecast['t']:.1f}."
        )

    returns = f"{tables.figure(result['validation']['return'], '+,.2%')} in validation"
    if "training" in result:
        returns = f"{tables.figure(result['training']['return'], '+,.2%')} in training and {returns}"
    kept = _describe_kept_policy(result)
    why = " No checkpoint of training beat it by more than luck." if kept == FORECAST_RULE and result["steps"] else ""
    tables.say(f"Kept {kept}, which returned {returns}, {dates['validation']}.{why}")

    heading = "Out of sample" if result["out_of_sample"] else "Test period"
    tables.say(f"\n{heading}, {dates['test']}:")
    baselines = [(name, metrics) for name, metrics in result["baselines"].items() if name != result["algo"]]
    tables.metrics_table([(result["algo"], result["test"]), *baselines])
    tables.risk_and_limits(result["test"])
    tables.say()
    tables.verdict(result)
    tables.say(f"\nSaved in {result['out']}")
    tables.report_path(result["out"])
    show_final_policy(result)


def _format_period(period: dict[str, str]) -> str:
    """Return a period's start and end as text that --start and --end accept: a date, plus the time if it has one."""

    def format_time(iso_time: str) -> str:
        to_the_minute = iso_time[: len("2020-01-01T00:00")]
        return to_the_minute.replace("T", " ").removesuffix(" 00:00")

    return f"{format_time(period['start'])} to {format_time(period['end'])}"


def _fitted_a_forecast(result: framework.Result) -> bool:
    """Return whether the run fitted its own return forecast, as opposed to having none or using `init_from`'s."""
    forecast = result.get("forecast")
    return forecast is not None and forecast["model"] not in ("nothing", "inherited")


def _describe_kept_policy(result: framework.Result) -> str:
    """Return a few words that say which policy the run kept, such as "step 40,000"."""
    if result["validation"].get("from_dqn"):
        return "the DQN policy that PPO started from"
    if result["best_step"]:
        averaged = result["validation"].get("checkpoints")
        return f"the mean of {averaged} checkpoints" if averaged else f"step {result['best_step']:,}"
    if _fitted_a_forecast(result):
        return FORECAST_RULE
    return "the policy that it started as" if result["test"]["exposure"] else "the flat policy"


def show_final_policy(result: framework.Result) -> None:
    """Print the path of the policy that --final fitted to all the bars, if there is one."""
    if "final" in result:
        tables.say(f"The policy fitted to all the bars, and tested on none, is {Path(result['out'], result['final'])}")


@framework.command(_show_run, TrainSettings)
def command(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Train an agent, keep its best checkpoint on validation, and backtest that out of sample."""
    is_leader = os.environ.get("RANK", "0") == "0"  # under torchrun, only the first process prints
    with precompiling(given) as has_helper:
        from tradesim_agents.training.run import run_training

        options = RunOptions(resume=resume, overwrite=overwrite, progress=is_leader)
        run = run_training(bars, given, out, options, compile_ahead=has_helper)
    if not is_leader:
        sys.exit()
    return {**run.summary, "out": str(run.path)}
