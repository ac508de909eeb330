"""The `tradesim backtest` command."""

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
    is_portfolio = "gross_exposure" in result
    if is_portfolio:
        tables.metrics_table([("portfolio", result)])
        tables.say()
        tables.legs_table(symbols)
    else:
        rows = list(symbols.items())
        if len(symbols) > 1:
            rows.append(("equal-weight total", result))
        tables.metrics_table(rows)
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
    """Backtest a policy on bars, after costs. A trained run's market settings apply, unless flags override them."""
    from tradesim.evaluation.backtest import backtest_with

    result = backtest_with(bars, policy, given) if out is None else _run_and_save(bars, policy, given, out.expanduser())
    return {"policy": policy, **result.metrics, **result.assessment, "out": out and str(out)}


def _run_and_save(bars: str | None, policy: str, given: dict[str, Any], out: Path) -> "BacktestResult":
    """Run the backtest, and write its tables and its report into the folder `out`."""
    from tradesim.errors import collecting_notices
    from tradesim.evaluation.backtest import backtest_with
    from tradesim.evaluation.comparison import Comparison
    from tradesim.evaluation.reporting import build_report, source_name
    from tradesim.evaluation.result import check_not_a_run, write_result
    from tradesim.report import render

    check_not_a_run(out)
    notices: list[str] = []
    with collecting_notices(notices):
        result = backtest_with(bars, policy, given)
    comparison = Comparison([result])
    is_saved_policy = comparison.simulation.layout is not None  # No other kind observes features.
    name = Path(policy).resolve().name if is_saved_policy else policy
    report = build_report(comparison, name, f"Backtest of {name} on {source_name(bars or 'sample')}")
    write_result(result, out, render(replace(report, warnings=notices)))
    return result
