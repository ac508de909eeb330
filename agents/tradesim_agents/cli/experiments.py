"""The `tradesim walk-forward` and `tradesim sweep` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim import runs
from tradesim.cli import framework, tables
from tradesim_agents.cli.train import show_final_policy
from tradesim_agents.experiments.settings import TRAIN_ONLY, SweepSettings, WalkForwardSettings, fit_parameters
from tradesim_agents.training.settings import RunOptions

UNUSED_SETTINGS = (*TRAIN_ONLY, "fit")  # On the command line, `fit` is a strategy, and is given as --policy.
TEST_HEADER = (
    "",
    "return",
    "95% interval",
    "a year",
    "Sharpe",
    "95% interval",
    "P(Sharpe > 0)",
    "drawdown",
    "turnover",
)

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The folder to write. By default, a new one is made in runs/.")
]
Resume = Annotated[
    bool,
    typer.Option("--resume", help="Go on with the unfinished work in --out, using the settings that it began with."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the work in --out.")]
StrategyReference = Annotated[
    str | None, typer.Option("--policy", metavar="FILE.py:NAME", help="Test this strategy, in place of an agent.")
]


def add_commands(app: typer.Typer) -> None:
    """Add `walk-forward` and `sweep` to the command-line app."""
    app.command("walk-forward")(walk_forward)
    app.command("sweep")(sweep)


def _format_return(value: float | None) -> str:
    return tables.figure(value, "+,.1%")


def _format_interval(interval: list[float] | None, style: str) -> str:
    return " to ".join(tables.figure(end, style) for end in interval) if interval else "n/a"


def _test_row(name: str, metrics: dict[str, Any]) -> list[str]:
    """Return one policy's row of the table whose columns `TEST_HEADER` names."""
    return [
        name,
        _format_return(metrics["total_return"]),
        _format_interval(metrics["return_interval"], "+,.1%"),
        _format_return(metrics["cagr"]),
        tables.figure(metrics["sharpe"], ".2f"),
        _format_interval(metrics["sharpe_interval"], ".2f"),
        tables.figure(metrics["probabilistic_sharpe"], ".0%"),
        tables.figure(metrics["max_drawdown"], ".1%"),
        tables.figure(metrics["turnover"], ",.0f"),
    ]


def _show_test(result: framework.Result) -> None:
    """Print a walk-forward's or a sweep's verdict, out-of-sample results beside the baselines', and stress tests."""
    from tradesim.validation import describe_stress

    tables.verdict(result)
    seeds = result["seeds"]
    first_day, last_day = (result[end].partition("T")[0] for end in ("start", "end"))
    averaging = f", interquartile mean of {len(seeds)} seeds" if len(seeds) > 1 else ""
    tables.say(f"\nOut of sample, {first_day} to {last_day}, {result['bars']:,} bars{averaging}:")
    policies = {result["algo"]: result["metrics"], **result["baselines"]}
    tables.table(TEST_HEADER, [_test_row(name, metrics) for name, metrics in policies.items()])
    if len(seeds) > 1:
        tables.say("Each seed: " + ", ".join(_format_return(seed["total_return"]) for seed in seeds))
    if result["metrics"]["trades"]:
        stress_rows = [[name, _format_return(value)] for name, value in describe_stress(result["stress"])]
        tables.say()
        tables.table(["The same decisions", "return"], stress_rows)
    tables.say(f"\nThe report is {Path(result['out'], runs.REPORT)}")
    show_final_policy(result)


def _show_sweep(result: framework.Result) -> None:
    """Print a sweep's best settings, their deflated Sharpe ratio and overfitting risk, and their test results."""
    best = result["best"]
    values = ", ".join(
        f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        for name, value in best["values"].items()
    )
    outcome = "won" if best["return_bps"] > 0 else "did best, though none beat staying flat"
    sharpe = tables.figure(best["sharpe"], ".2f")
    deflated = tables.figure(best["deflated_sharpe"], ".2f")
    overfitting = tables.figure(best["overfitting_probability"], ".2f")
    tables.say(f"Trial {best['trial']} of {len(result['trials'])} {outcome}: {values}")
    earned = f"{best['return_bps']:+.2f} bp a bar"
    if best.get("yearly_return") is not None:  # Very short sweeps lack it, as do those of releases before 0.3.0.
        earned = f"{_format_return(best['yearly_return'])} a year ({earned})"
    tables.say(f"  In validation it made {earned}, at a Sharpe ratio of {sharpe}.")
    tables.say(f"  Deflated Sharpe ratio {deflated}; probability of backtest overfitting {overfitting}.")
    tables.say(f"  Its settings are in {Path(result['out'], runs.BEST_SETTINGS)}")
    parameters = ", ".join(f"{name}={value!r}" for name, value in fit_parameters(best["values"]).items())
    if parameters:
        tables.say(
            f'  That file lacks the parameters. Give those with the strategy: --policy "FILE.py:NAME({parameters})"'
        )
    tables.say()
    _show_test(result)


def _run_study(
    command: str,
    bars: str | None,
    policy: str | None,
    given: dict[str, Any],
    out: Path | None,
    resume: bool,
    overwrite: bool,
) -> framework.Result:
    """Run a walk-forward or a sweep with a progress bar, and return its summary with the path of its folder."""
    from tradesim.strategies import Strategy
    from tradesim_agents.experiments.api import run_study

    if policy is not None:
        given = given | {"fit": Strategy.load(policy)}
    study = run_study(command, bars, given, out, RunOptions(resume=resume, overwrite=overwrite, progress=True))
    return {**study.summary, "out": str(study.path)}


@framework.command(_show_test, WalkForwardSettings, without=UNUSED_SETTINGS)
def walk_forward(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    policy: StrategyReference = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Is the edge real? Retrain before each of several test periods, with several seeds, and judge them together."""
    return _run_study("walk-forward", bars, policy, given, out, resume, overwrite)


@framework.command(_show_sweep, SweepSettings, without=UNUSED_SETTINGS)
def sweep(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    policy: StrategyReference = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Search the settings in --config's [search] table on validation bars, and test the winner once."""
    return _run_study("sweep", bars, policy, given, out, resume, overwrite)
