"""The `tradesim signal`, `export` and `compare` commands, which work on trained policies."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim.evaluation.settings import BacktestSettings

_UNUSED_SETTINGS = ("episode_bars", "random_start", "reward_fn", "benchmark", "factors")


def _show_signal(result: framework.Result) -> None:
    keys_by_title = {"held": "held", "target": "targets"}
    exposures_differ = set(result["exposures"].values()) - {None, *result["targets"].values()}
    if exposures_differ:
        keys_by_title["share of equity"] = "exposures"
    rows = []
    for symbol, time in result["times"].items():
        sizes = [_format_position(result[key][symbol]) for key in keys_by_title.values()]
        rows.append([symbol, tables.to_the_minute(time), *sizes])
    tables.table(["", "last bar", *keys_by_title], rows)


def _format_position(value: float | None) -> str:
    return "keep" if value is None else f"{value:+z.4g}"


@framework.command(_show_signal, BacktestSettings, without=_UNUSED_SETTINGS)
def signal(
    given: dict[str, Any],
    bars: framework.Bars,
    policy: Annotated[
        str,
        typer.Option(
            metavar="RUN",
            help="A run's folder, a strategy as file.py:name, an .onnx file, or a built-in policy such as momentum.",
        ),
    ],
) -> framework.Result:
    """Print each symbol's target position for the next open, as a backtest of these bars would decide it."""
    from tradesim.evaluation.signal import signal

    return signal(bars, policy, given)


def _show_export(result: framework.Result) -> None:
    tables.say(
        f"Wrote {result['out']}. Its observation has {len(result['inputs'])} values: {', '.join(result['inputs'])}"
    )


@framework.command(_show_export)
def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder or a policy file.")],
    out: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> framework.Result:
    """Write a policy as an ONNX model that maps the env's observation to an action."""
    from tradesim.evaluation.loading import load_policy
    from tradesim.files import write_bytes
    from tradesim.policies.export import to_onnx

    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} must end in .onnx, by which tradesim knows it as a policy.")
    policy = load_policy(run)
    content = to_onnx(policy)
    path = out.expanduser()
    if path.is_file() and not overwrite and path.read_bytes() != content:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")
    write_bytes(path, content)
    return {"out": str(out), "inputs": list(policy.input_names)}


def _estimates(row: dict[str, Any]) -> list[str]:
    """Return the table cells for a row's return a year and a bar, and for its Sharpe ratio, with 95% intervals."""

    def with_interval(key: str, style: str) -> list[str]:
        ends = (tables.figure(end, style) for end in row[f"{key}_interval"] or [None])
        return [tables.figure(row[key], style), " to ".join(ends)]

    return [*with_interval("yearly_return", "+z,.1%"), f"{row['return_bps']:+z.2f}", *with_interval("sharpe", "+z.2f")]


def _show_comparison(result: framework.Result) -> None:
    header = ["a year", "95% interval", "bp a bar", "Sharpe", "95% interval"]
    runs = [
        [name, tables.figure(row["total_return"], "+,.2%"), f"{row['max_drawdown']:.2%}", *_estimates(row)]
        for name, row in result["runs"].items()
    ]
    differences = [[f"{row['run']} − {row['less']}", *_estimates(row)] for row in result["differences"]]

    dates = f"{result['start'][:10]} to {result['end'][:10]}"
    tables.say(f"On the {result['bars']:,} bars that they share and that none was trained on, {dates}:")
    tables.table(["", "return", "drawdown", *header], runs)
    tables.say()
    tables.table(["difference", *header], differences)
    tables.say("\nA difference whose interval spans 0 could be luck. Among many, one in twenty will seem real.")


@framework.command(_show_comparison, BacktestSettings, without=_UNUSED_SETTINGS)
def compare(
    given: dict[str, Any],
    runs: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...", help="Folders of runs, walk-forwards, sweeps or backtests. With --bars, also strategies."
        ),
    ],
    bars: Annotated[
        str | None,
        typer.Option(
            "--bars",
            metavar="BARS",
            help="Compare by backtesting the policies on these bars, from after the last date "
            "that any of them has seen.",
        ),
    ] = None,
) -> framework.Result:
    """Compare runs or saved backtests on bars that none of them has seen, with a 95% interval for each difference."""
    from tradesim.evaluation.compare_runs import compare

    return compare(runs, bars, given)
