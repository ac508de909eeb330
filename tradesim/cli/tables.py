"""Prints text and tables of results to the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Column(NamedTuple):
    """How to print one metric in a table: its key in the dict of metrics, its heading and its number format."""

    key: str  # in the metrics
    title: str
    style: str  # a format specification


ACCOUNT_COLUMNS = (
    Column("total_return", "return", "+,.2%"),
    Column("cagr", "CAGR", "+,.2%"),
    Column("sharpe", "Sharpe", ".2f"),
    Column("max_drawdown", "drawdown", ".2%"),
    Column("trades", "trades", ","),
    Column("exposure", "exposure", ".0%"),
    Column("max_leverage", "leverage", ",.2f"),
    Column("costs", "costs", ",.2f"),
    Column("final_equity", "equity", ",.2f"),
)
LEG_COLUMNS = (
    Column("profit", "profit", "+,.2f"),
    Column("costs", "costs", ",.2f"),
    Column("mean_weight", "mean weight", "+.1%"),
    Column("turnover", "turnover", ",.1f"),
    Column("trades", "trades", ","),
)
MAX_LEGS = 20  # rows in the table of a portfolio's symbols
MAX_PLAIN_FIGURE = 1e10  # Larger figures are written with an exponent.


def printable(text: str) -> str:
    """Escape control characters, so that a symbol or a file name cannot send control codes to the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def say(text: str = "") -> None:
    """Print a line, with any control characters escaped."""
    print(printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table with aligned columns. It is never wrapped or cut to the terminal, which would hide digits."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    label_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for label, *values in cells:
        aligned = [label.ljust(label_width), *map(str.rjust, values, widths)]
        print("  ".join(aligned).rstrip())


def figure(value: float | None, style: str) -> str:
    """Format a number by a format spec such as ".1%". None becomes "n/a", and a huge number gets an exponent."""
    if value is None:
        return "n/a"
    if abs(value) < MAX_PLAIN_FIGURE:
        return format(value, style)
    return f"{100 * value:+.3g}%" if style.endswith("%") else f"{value:.3g}"


def to_the_minute(timestamp: str) -> str:
    """Shorten an ISO 8601 timestamp to its date, hour and minute."""
    return timestamp[: len("2024-01-31T14:30")].replace("T", " ")


def verdict(result: dict[str, Any]) -> None:
    """Print the one-line verdict on a backtest's performance, with its reasons indented below it."""
    say("\n  ".join([result["summary"], *result["reasons"]]))


def metrics_table(rows: Iterable[tuple[str, dict[str, Any]]], columns: Sequence[Column] = ACCOUNT_COLUMNS) -> None:
    """Print a table with a row for each pair of a name and its metrics."""
    header = ["", *(column.title for column in columns)]
    lines = []
    for name, metrics in rows:
        lines.append([name, *(figure(metrics.get(column.key), column.style) for column in columns)])
    table(header, lines)


def legs_table(symbols: dict[str, dict[str, Any]]) -> None:
    """Print each symbol's result within a portfolio, by profit. Of many symbols, only the best and worst are shown."""
    rows = sorted(symbols.items(), key=lambda row: -row[1]["profit"])
    if len(rows) <= MAX_LEGS:
        metrics_table(rows, LEG_COLUMNS)
        return
    half = MAX_LEGS // 2
    metrics_table(rows[:half] + rows[-half:], LEG_COLUMNS)
    say(f"These are the {half} best and the {half} worst of {len(rows):,} symbols. --json has them all.")
