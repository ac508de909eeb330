"""Formats results as plain text, for the terminal and for `print`. It loads nothing heavy, as `--help` reads it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tradesim.percentages import huge_percent


class Column(NamedTuple):
    """How to print one metric in a table: its key in the dict of metrics, its heading and its number format."""

    key: str  # in the metrics
    title: str
    style: str  # a format specification


ACCOUNT_COLUMNS = (
    Column("total_return", "return", "+z,.2%"),
    Column("cagr", "a year", "+z,.2%"),
    Column("sharpe", "Sharpe", "z.2f"),
    Column("max_drawdown", "drawdown", ".2%"),
    Column("trades", "trades", ","),
    Column("exposure", "exposure", ".0%"),
    Column("max_leverage", "leverage", ",.2f"),
    Column("costs", "costs", ",.2f"),
    Column("final_equity", "equity", ",.2f"),
)
LEG_COLUMNS = (
    Column("profit", "profit", "+z,.2f"),
    Column("costs", "costs", ",.2f"),
    Column("mean_weight", "mean weight", "+z.2%"),
    Column("risk_share", "share of risk", "z.1%"),
    Column("turnover", "turnover", ",.1f"),
    Column("trades", "trades", ","),
)
# The keys of a portfolio's `limits` that count conflicts, each with what happened. The other keys name a limit.
CONFLICTS = {
    "below_portfolio_vol": "the volatility was below portfolio_vol",
    "above_max_turnover": "more than max_turnover was traded",
    "above_max_beta": "max_turnover left the beta above max_beta",
    "left_flat": "max_net or max_beta left nothing to hold",
}
MAX_LEGS = 20  # rows in the table of a portfolio's symbols
MAX_PLAIN_FIGURE = 1e10  # A larger figure is written with an exponent.


def printable(text: str) -> str:
    """Escape control characters, so that a symbol or a file name cannot send control codes to the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def figure(value: float | None, style: str) -> str:
    """Format a number by a format spec such as ".1%". None becomes "n/a", and a huge number is shortened."""
    if value is None:
        return "n/a"
    if style.endswith("%"):
        return huge_percent(value) or format(value, style)
    if abs(value) < MAX_PLAIN_FIGURE:
        return format(value, style)
    return f"{value:.3g}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table with aligned columns. It is never wrapped or cut to the terminal, which would hide digits."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    label_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = []
    for label, *values in cells:
        aligned = [label.ljust(label_width), *map(str.rjust, values, widths)]
        lines.append("  ".join(aligned).rstrip())
    return "\n".join(lines)


def metrics_table(rows: Iterable[tuple[str, Mapping[str, Any]]], columns: Sequence[Column] = ACCOUNT_COLUMNS) -> str:
    """Return a table with a row for each pair of a name and its metrics."""
    header = ["", *(column.title for column in columns)]
    lines = []
    for name, metrics in rows:
        lines.append([name, *(figure(metrics.get(column.key), column.style) for column in columns)])
    return table(header, lines)


def verdict(assessment: Mapping[str, Any]) -> str:
    """Return the one-line verdict on a backtest, with its reasons indented below it."""
    return "\n  ".join([assessment["summary"], *assessment["reasons"]])


def backtest_summary(
    policy: str, metrics: Mapping[str, Any], assessment: Mapping[str, Any], risk: Mapping[str, Any] | None
) -> str:
    """Return a backtest's dates, its tables of metrics, a portfolio's `risk` if that was measured, and the verdict."""
    symbols = metrics["symbols"]
    lines = [f"{policy}: {metrics['start'][:10]} to {metrics['end'][:10]}, {metrics['bars']:,} bars"]
    is_portfolio = "gross_exposure" in metrics
    if is_portfolio:
        lines += [metrics_table([("portfolio", metrics)]), *_describe_risk(risk), "", _legs_table(symbols, risk)]
    else:
        total = [("equal-weight total", metrics)] if len(symbols) > 1 else []
        lines.append(metrics_table([*symbols.items(), *total]))
    if metrics["unfilled_orders"] or metrics["partial_fills"]:
        lines.append(
            f"{metrics['unfilled_orders']:,} orders did not fill, and {metrics['partial_fills']:,} filled in part."
        )
    return printable("\n".join([*lines, *describe_limits(metrics), "", verdict(assessment)]))


def describe_limits(metrics: Mapping[str, Any]) -> list[str]:
    """Return the line that says how often each of a portfolio's limits acted, if any did."""
    counts = metrics.get("limits") or {}
    acted = [f"{name} {count:,}" for name, count in counts.items() if count and name not in CONFLICTS]
    if not acted:
        return []
    return [f"Decisions that each limit changed: {', '.join(acted)}."]


def market_name(risk: Mapping[str, Any]) -> str:
    """Return the words for what a portfolio's beta is measured against, such as "SPY", given its summary of risk."""
    beta_to = risk["beta_to"]
    if isinstance(beta_to, str):
        return "the equal-weight portfolio" if beta_to == "equal-weight" else beta_to
    return ",".join(f"{symbol}={weight:g}" for symbol, weight in beta_to.items())


def _describe_risk(risk: Mapping[str, Any] | None) -> list[str]:
    """Return the line that compares a portfolio's realised volatility and beta with the predictions, if it has any."""
    if not risk or not risk["predicted_volatility"]:
        return []
    volatility = f"{figure(risk['realised_volatility'], '.1%')} a year (predicted {risk['predicted_volatility']:.1%})"
    beta = f"{figure(risk['realised_beta'], 'z.2f')} (predicted {figure(risk['predicted_beta'], 'z.2f')})"
    return [f"Its volatility was {volatility}, and its beta to {market_name(risk)} {beta}."]


def _legs_table(symbols: Mapping[str, Mapping[str, Any]], risk: Mapping[str, Any] | None) -> str:
    """Return each symbol's result within a portfolio, by profit. Of many symbols, only the best and worst are shown."""
    columns = [column for column in LEG_COLUMNS if risk or column.key != "risk_share"]
    if risk:
        symbols = {name: {**metrics, "risk_share": risk["shares"][name]} for name, metrics in symbols.items()}
    rows = sorted(symbols.items(), key=lambda row: -row[1]["profit"])
    if len(rows) <= MAX_LEGS:
        return metrics_table(rows, columns)
    half = MAX_LEGS // 2
    note = (
        f"These are the {half} best and the {half} worst of {len(rows):,} symbols. "
        '--json, or metrics["symbols"] in Python, has them all.'
    )
    return f"{metrics_table(rows[:half] + rows[-half:], columns)}\n{note}"
