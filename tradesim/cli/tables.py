"""Prints text and tables of results to the terminal."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.evaluation import text
from tradesim.evaluation.text import figure as figure
from tradesim.evaluation.text import printable


def say(line: str = "") -> None:
    """Print a line, with any control characters escaped."""
    print(printable(line))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table with aligned columns."""
    print(text.table(header, rows))


def metrics_table(rows: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Print a table with a row for each pair of an account's name and its metrics."""
    print(text.metrics_table(rows))


def risk_and_limits(metrics: dict[str, Any]) -> None:
    """Print a portfolio's volatility, and how often each of its limits acted. Separate accounts print nothing."""
    if "gross_exposure" in metrics:
        say(f"The portfolio's volatility was {figure(metrics['volatility'], '.1%')} a year.")
    for line in text.describe_limits(metrics):
        say(line)


def verdict(result: dict[str, Any]) -> None:
    """Print the one-line verdict on a backtest's performance, with its reasons indented below it."""
    say(text.verdict(result))


def report_path(folder: str) -> None:
    """Print the path of the report in a result's folder, if it has one."""
    report = Path(folder, runs.REPORT)
    if report.expanduser().exists():
        say(f"The report is {report}")


def to_the_minute(timestamp: str) -> str:
    """Shorten an ISO 8601 timestamp to its date, hour and minute."""
    return timestamp[: len("2024-01-31T14:30")].replace("T", " ")
