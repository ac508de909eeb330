"""Prints results for people."""

from collections.abc import Iterable, Sequence
from typing import Any

from tradesim.cli.framework import printable

_COLUMNS = (
    ("total_return", "return", "+,.2%"),
    ("cagr", "CAGR", "+,.2%"),
    ("sharpe", "Sharpe", ".2f"),
    ("max_drawdown", "drawdown", ".2%"),
    ("trades", "trades", ","),
    ("exposure", "exposure", ".0%"),
    ("max_leverage", "leverage", ",.2f"),
    ("costs", "costs", ",.2f"),
    ("final_equity", "equity", ",.2f"),
)
_LEG_COLUMNS = (
    ("profit", "profit", "+,.2f"),
    ("costs", "costs", ",.2f"),
    ("mean_weight", "mean weight", "+.1%"),
    ("turnover", "turnover", ",.1f"),
    ("trades", "trades", ","),
)
MAX_LEGS = 20


def say(text: str = "") -> None:
    print(printable(text))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut to the terminal's width, which would hide digits."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def figure(value: float | None, style: str) -> str:
    if value is None:
        return "n/a"
    if abs(value) < 1e10:
        return format(value, style)
    return f"{100 * value:+.3g}%" if style.endswith("%") else f"{value:.3g}"


def verdict(result: dict[str, Any]) -> None:
    say("\n  ".join([result["summary"], *result["reasons"]]))


def metrics_table(
    rows: Iterable[tuple[str, dict[str, Any]]], columns: Sequence[tuple[str, str, str]] = _COLUMNS
) -> None:
    table(
        ["", *(title for _, title, _ in columns)],
        ([name, *(figure(metrics.get(key), style) for key, _, style in columns)] for name, metrics in rows),
    )


def legs_table(symbols: dict[str, dict[str, Any]]) -> None:
    rows, half = sorted(symbols.items(), key=lambda row: -row[1]["profit"]), MAX_LEGS // 2
    metrics_table(rows if len(rows) <= MAX_LEGS else rows[:half] + rows[-half:], _LEG_COLUMNS)
    if len(rows) > MAX_LEGS:
        say(f"These are the {half} best and the {half} worst of {len(rows):,} symbols. --json has them all.")
