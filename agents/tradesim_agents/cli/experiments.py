"""`tradesim walk-forward` and `tradesim sweep`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim_agents.cli.train import show_final
from tradesim_agents.experiments.settings import UNUSED, SweepSettings, WalkForwardSettings

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder for it all; default: a new one in runs/.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the work in --out, under its own settings.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the work in --out.")]


def add_commands(app: typer.Typer) -> None:
    app.command("walk-forward")(walk_forward)
    app.command("sweep")(sweep)


def _show_test(result: framework.Result) -> None:
    from tradesim.validation.stress import describe

    def cells(row: dict[str, Any]) -> list[str]:
        span = " to ".join(tables.figure(end, "+,.1%") for end in row["return_interval"] or ())
        styles = {"sharpe": ".2f", "probabilistic_sharpe": ".0%", "max_drawdown": ".1%", "turnover": ",.0f"}
        rest = (tables.figure(row[name], style) for name, style in styles.items())
        return [tables.figure(row["total_return"], "+,.1%"), span or "n/a", *rest]

    tables.verdict(result)
    seeds = f", interquartile mean of {count} seeds" if (count := len(result["seeds"])) > 1 else ""
    tables.say(f"\nOut of sample, {result['start'][:10]} to {result['end'][:10]}, {result['bars']:,} bars{seeds}:")
    rows = {result["algo"]: result["metrics"], **result["baselines"]}
    header = ["", "return", "95% interval", "Sharpe", "P(Sharpe > 0)", "drawdown", "turnover"]
    tables.table(header, ([name, *cells(row)] for name, row in rows.items()))
    if seeds:
        tables.say("Each seed: " + ", ".join(tables.figure(seed["total_return"], "+,.1%") for seed in result["seeds"]))
    if result["metrics"]["trades"]:
        tables.say()
        stress = describe(result["stress"])
        tables.table(
            ["The same decisions", "return"], ([name, tables.figure(value, "+,.1%")] for name, value in stress)
        )
    tables.say(f"\nThe report is {Path(result['out'], 'report.html')}")
    show_final(result)


def _show_sweep(result: framework.Result) -> None:
    best = result["best"]
    values = ", ".join(f"{name} = {value:{'.4g' * isinstance(value, float)}}" for name, value in best["values"].items())
    outcome = "won" if best["return_bps"] > 0 else "did best, though none beat staying flat"
    tables.say(f"Trial {best['trial']} of {len(result['trials'])} {outcome}: {values}")
    sharpe, deflated, overfitting = (
        tables.figure(best[name], ".2f") for name in ("sharpe", "deflated_sharpe", "overfitting_probability")
    )
    tables.say(f"  In validation it made {best['return_bps']:+.2f} bp a bar, at a Sharpe ratio of {sharpe}.")
    tables.say(f"  Deflated Sharpe ratio {deflated}; probability of backtest overfitting {overfitting}.")
    tables.say(f"  Its settings are in {Path(result['out'], 'best.toml')}\n")
    _show_test(result)


def _carry_out(*arguments: Any) -> framework.Result:
    from tradesim_agents.experiments.api import carry_out

    study = carry_out(*arguments, progress=True)  # type: ignore[misc]
    return {**study.summary, "out": str(study.path)}


@framework.command(_show_test, WalkForwardSettings, without=(*UNUSED, "fit"))
def walk_forward(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Is the edge real? Train on each fold's past with several seeds, and judge the joined test periods."""
    return _carry_out("walk-forward", bars, given, out, resume, overwrite)


@framework.command(_show_sweep, SweepSettings, without=(*UNUSED, "fit"))
def sweep(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Search the settings in --config's [search] table on validation bars, and test the winner once."""
    return _carry_out("sweep", bars, given, out, resume, overwrite)
