"""The `tradesim backtest` command."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim import runs
from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim.evaluation import text
from tradesim.evaluation.settings import BacktestSettings


def _show(result: framework.Result) -> None:
    print(text.backtest_summary(result["policy"], metrics=result, assessment=result, risk=result["risk"]))
    if result["out"]:
        tables.report_path(result["out"])


def _refuse_saved_result(bars: str) -> None:
    """Raise InputError if the folder of a run or a backtest is given as the bars, and say what was probably meant."""
    folder = Path(bars).expanduser()
    if (folder / runs.MANIFEST).is_file() and (folder / runs.CONFIG).is_file():
        raise InputError(f"{bars} holds a run, not bars. To backtest it, give --policy {shlex.quote(bars)}.")
    if (folder / runs.PROVENANCE).is_file() and (folder / runs.METRICS).is_file():
        raise InputError(
            f"{bars} holds a saved backtest, not bars. "
            f'The command that repeats it is under "repeat" in {Path(bars, runs.PROVENANCE)}.'
        )


@framework.command(_show, BacktestSettings, without=("episode_bars", "random_start"))
def command(
    given: dict[str, Any],
    bars: framework.OptionalBars = None,
    policy: Annotated[
        str,
        typer.Option(
            help="A run folder, a strategy as file.py:name, an .onnx file, flat, buy-and-hold, momentum, trend, random "
            "or column:NAME; for a portfolio also equal-weight, inverse-volatility, minimum-variance, "
            "risk-parity, or fixed weights such as SPY=0.6,TLT=0.4."
        ),
    ] = "buy-and-hold",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the tables, the settings and report.html here.")
    ] = None,
) -> framework.Result:
    """Backtest a policy on bars, after costs. A trained run's market settings apply, unless flags override them."""
    from tradesim.evaluation.backtest import backtest_with
    from tradesim.evaluation.result import check_not_a_run, shown_risk

    if bars is not None:
        _refuse_saved_result(bars)
    if out is not None:
        check_not_a_run(out.expanduser())  # before the work, which may take long
    result = backtest_with(bars, policy, given)
    if out is not None:
        result.save(out)
    risk = shown_risk(result)
    return {
        "policy": policy,
        **result.metrics,
        **result.assessment,
        "risk": risk and risk.summary,
        "out": out and str(out),
    }
