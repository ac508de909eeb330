"""`tradesim signal`, `export` and `compare`: what to do with a policy once it is trained."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError
from tradesim.evaluation.settings import BacktestSettings

_OF_ENVS = ("episode_bars", "random_start", "reward_fn")


def _show_signal(result: framework.Result) -> None:
    columns = {"held": "held", "target": "targets"}
    columns |= (
        {"share of equity": "exposures"}
        if set(result["exposures"].values()) - {None, *result["targets"].values()}
        else {}
    )
    rows = (
        [name, time[:16].replace("T", " "), *(_size(result[key][name]) for key in columns.values())]
        for name, time in result["times"].items()
    )
    tables.table(["", "last bar", *columns], rows)


def _size(value: float | None) -> str:
    return "keep" if value is None else f"{value:+z.4g}"


@framework.command(_show_signal, BacktestSettings, without=_OF_ENVS)
def signal(
    given: dict[str, Any],
    bars: framework.Bars,
    policy: Annotated[str, typer.Option(metavar="RUN", help="A run folder, an .onnx file or a baseline.")],
) -> framework.Result:
    """Each symbol's target for the next open, as a backtest of these bars would decide it at their last close."""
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
    """Write a policy as ONNX, from the env's observation to its action."""
    from tradesim.files import write_bytes
    from tradesim.policies.export import input_names, to_onnx
    from tradesim.policies.loading import load_policy

    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} must end in .onnx, by which tradesim knows it as a policy.")
    content, path = to_onnx(policy := load_policy(run)), out.expanduser()
    if path.is_file() and not overwrite and path.read_bytes() != content:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")
    write_bytes(path, content)
    return {"out": str(out), "inputs": input_names(policy)}


def _show_comparison(result: framework.Result) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        spans = {key: (row[key], *row[f"{key}_interval"]) for key in ("return_bps", "sharpe")}
        return [
            text for value, low, high in spans.values() for text in (f"{value:+z.2f}", f"{low:+z.2f} to {high:+z.2f}")
        ]

    header = ["bp a bar", "95% interval", "Sharpe", "95% interval"]
    tables.say(f"On {result['bars']:,} bars that none has seen, {result['start'][:10]} to {result['end'][:10]}:")
    rows = (
        [name, tables.figure(row["total_return"], "+,.2%"), f"{row['max_drawdown']:.2%}", *cells(row)]
        for name, row in result["runs"].items()
    )
    tables.table(["", "return", "drawdown", *header], rows)
    tables.say()
    tables.table(
        ["difference", *header], ([f"{row['run']} − {row['less']}", *cells(row)] for row in result["differences"])
    )
    tables.say("\nA difference whose interval spans 0 could be luck. Among many, one in twenty will seem real.")


@framework.command(_show_comparison, BacktestSettings, without=_OF_ENVS)
def compare(
    given: dict[str, Any],
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Folders of runs, walk-forwards or sweeps.")],
    bars: Annotated[
        str | None,
        typer.Option("--bars", metavar="BARS", help="Backtest the policies on these, after all that they saw."),
    ] = None,
) -> framework.Result:
    """Set runs side by side on their common unseen bars, with an interval for each difference."""
    from tradesim.evaluation.compare_runs import compare

    return compare(runs, bars, given)
