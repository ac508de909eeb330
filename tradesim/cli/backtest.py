"""`tradesim backtest`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import frame, tables
from tradesim.evaluation.settings import BacktestSettings


def _show(result: frame.Result) -> None:
    symbols = result["symbols"]
    tables.say(f"{result['policy']}: {result['start'][:10]} to {result['end'][:10]}, {result['bars']:,} bars")
    tables.metrics_table([*symbols.items(), *[("equal-weight total", result)] * (len(symbols) > 1)])
    if result["out"]:
        tables.say(f"Written to {result['out']}")


@frame.command(_show, BacktestSettings, without=("episode_bars", "random_start"))
def command(
    given: dict[str, Any],
    bars: frame.OptionalBars = None,
    policy: Annotated[
        str, typer.Option(help="A run folder, flat, buy-and-hold, momentum, random or column:NAME.")
    ] = "buy-and-hold",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the equity, trades and metrics here.")] = None,
) -> frame.Result:
    """Run a policy over bars, after costs. A run brings its own market settings, which flags override."""
    from tradesim.evaluation.backtest import backtest_with
    from tradesim.evaluation.result import check_not_a_run

    if out is not None:
        check_not_a_run(out)
    result = backtest_with(bars, policy, given)
    if out is not None:
        result.save(out)
    return {"policy": policy, **result.metrics, "out": out and str(out)}
