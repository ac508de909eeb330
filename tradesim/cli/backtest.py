"""`tradesim backtest`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.evaluation.settings import BacktestSettings

if TYPE_CHECKING:
    from tradesim.evaluation.result import BacktestResult


def _show(result: framework.Result) -> None:
    symbols = result["symbols"]
    tables.say(f"{result['policy']}: {result['start'][:10]} to {result['end'][:10]}, {result['bars']:,} bars")
    if "gross_exposure" in result:
        tables.metrics_table([("portfolio", result)])
        tables.say()
        tables.legs_table(symbols)
    else:
        tables.metrics_table([*symbols.items(), *[("equal-weight total", result)] * (len(symbols) > 1)])
    if result["unfilled_orders"] or result["partial_fills"]:
        tables.say(
            f"{result['unfilled_orders']:,} orders did not fill, and {result['partial_fills']:,} filled in part."
        )
    tables.say()
    tables.verdict(result)
    if result["out"]:
        tables.say(f"Written to {result['out']}")


@framework.command(_show, BacktestSettings, without=("episode_bars", "random_start"))
def command(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    policy: Annotated[
        str,
        typer.Option(
            help="A run folder, an .onnx file, flat, buy-and-hold, momentum, trend, random or column:NAME; "
            "for a portfolio also equal-weight and inverse-volatility."
        ),
    ] = "buy-and-hold",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the tables and report.html here.")] = None,
) -> framework.Result:
    """Run a policy over bars, after costs. A run brings its own market settings, which flags override."""
    from tradesim.evaluation.backtest import backtest_with

    result = backtest_with(bars, policy, given) if out is None else _saved(bars, policy, given, out.expanduser())
    return {"policy": policy, **result.metrics, **result.assessment, "out": out and str(out)}


def _saved(bars: str | None, policy: str, given: dict[str, Any], out: Path) -> "BacktestResult":
    from tradesim.errors import collecting_notices
    from tradesim.evaluation.backtest import backtest_with
    from tradesim.evaluation.comparison import Comparison
    from tradesim.evaluation.reporting import build_report, source_name
    from tradesim.evaluation.result import check_not_a_run, write_result
    from tradesim.report import render

    check_not_a_run(out)
    said: list[str] = []
    with collecting_notices(said):
        result = backtest_with(bars, policy, given)
    comparison, name = Comparison([result]), policy
    if comparison.simulation.layout is not None:  # only a saved policy observes features
        name = Path(policy).resolve().name
    report = build_report(comparison, name, f"Backtest of {name} on {source_name(bars or 'sample')}")
    write_result(result, out, render(replace(report, warnings=said)))
    return result
