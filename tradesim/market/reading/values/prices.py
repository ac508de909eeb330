"""The prices as numbers, and the rows that have none: blank, null, a repeated header, a footer, a cut line."""

import re

import numpy as np
import pandas as pd

from tradesim.market.reading.columns import LabelledTable
from tradesim.market.reading.notation.names import fits, key
from tradesim.market.reading.notation.numbers import looks_like_number, parse_numbers
from tradesim.market.reading.notation.times import looks_like_time
from tradesim.market.reading.report import NoRows, ReadReport
from tradesim.market.reading.schema import BAR_RETURN, GROWTH_ONLY
from tradesim.market.reading.tables.last_line import MIN_ROWS, ROWS_ABOVE
from tradesim.market.settings import PRICES, RETURNS

FIXED_POINT = 1e9  # Databento's raw prices count billionths
SHRUNK = 5  # a price that loses a digit is about a tenth of its neighbours


def read_prices(
    table: LabelledTable, returns: dict[str, pd.Series], mark: str, report: ReadReport
) -> dict[str, pd.Series]:
    """Return the prices with any `returns` beside them, and drop from the table the rows that have neither."""
    origin, sure = table.origin, table.roles.sure
    times = sure["timestamp"].cells
    readings = {name: parse_numbers(sure[name].cells, mark) for name in PRICES if name in sure}
    if only_returns := sure.get(RETURNS) is sure["close"]:
        # Until the returns are compounded, the close is each bar's growth, by which files can be told apart.
        readings = {"close": (1 + returns[RETURNS], np.zeros(len(times), bool))}
    prices = {name: numbers for name, (numbers, _) in readings.items()}
    if fits(sure["close"].name, "crsp_price"):  # a minus sign marks a quote, and 0 means no price
        prices["close"] = prices["close"].abs().replace(0, np.nan)
    if (empty := np.isnan(prices["close"].to_numpy())).any():
        empty &= np.logical_and.reduce([np.isnan(numbers.to_numpy()) for numbers in (prices | returns).values()])
    rows = table.wide_rows or len(times)
    footer = np.resize(_footer(times.iloc[:rows], empty[:rows]), len(times)) & ~empty
    dropped = empty | footer
    for name, (_, unreadable) in readings.items():
        if unreadable.any():
            cells, wrong = sure[name].cells, unreadable & ~dropped
            # Among rows with no price, only a dated one with digits for its close is a bar gone wrong.
            for row in np.flatnonzero(unreadable & empty)[:1_000] if name == "close" else ():
                wrong[row] = bool(re.search(r"\d", str(cells.iloc[row]))) and looks_like_time(str(times.iloc[row]))
            refuse_text(cells, wrong, name, report)
    if empty.all():
        raise NoRows(f"{origin.name} has no rows with prices. If other columns hold them, name those with --columns.")

    last = next((sure[name] for name in prices if sure[name].position == origin.last_field), None)
    if last and not only_returns and not dropped[-1] and _price_is_cut(last.cells, prices):
        report.note_cut((origin.first_line or 0) + len(times) - 1, origin.name)
        dropped[-1] = True
    report.count("dropped {rows}, for having no prices.", times, empty & (not table.wide_rows))
    report.count("dropped {rows}, as a summary below the bars.", times, footer)
    for column in {sure[name] for name in prices} - {*table.roles.volumes, *map(sure.get, sure.keys() - PRICES)}:
        column.cells = prices["close"]  # frees its text
    if dropped.any():
        prices = {name: numbers[~dropped] for name, numbers in prices.items()}
        returns = {name: numbers[~dropped] for name, numbers in returns.items()}
        for column in table.columns:
            column.cells = column.cells[~dropped].set_axis(prices["close"].index)
    if key(sure["timestamp"].name) == "tsevent" and _in_billionths(prices["close"].to_numpy()):
        report.note("prices are whole numbers beside ts_event, as Databento writes them, so they are divided by 1e9.")
        prices = {name: numbers.where(numbers < 2.0**63) / FIXED_POINT for name, numbers in prices.items()}
    if len(prices) == 1:
        report.note("there are closes only, so open, high and low equal the close and orders fill at the next close.")
    returns = {BAR_RETURN if role == RETURNS else role: numbers for role, numbers in returns.items()}
    if only_returns:
        returns[GROWTH_ONLY] = pd.Series(1.0, prices["close"].index)
    return {name: prices.get(name, prices["close"]).copy(deep=False) for name in PRICES} | returns


def refuse_text(cells: pd.Series, marked: np.ndarray, name: str, report: ReadReport) -> None:
    if marked.any():
        others = f", nor in {marked.sum() - 1:,} more rows" if marked.sum() > 1 else ""
        mistaken = looks_like_number(str(cells.iloc[marked.argmax()])[:60])
        marks = " If the decimal mark was mistaken, give it with --decimal." if mistaken else ""
        raise report.error(
            f"{name} is {report.quote(cells, marked.argmax())}, which is not a number{others}. "
            f"Correct it, or name the columns with --columns.{marks}"
        )


def _footer(times: pd.Series, empty: np.ndarray) -> np.ndarray:
    """The last rows, when a word such as Total stands in place of their time."""
    marked = np.zeros(len(times), bool)
    for row in range(len(times) - 1, max(len(times) - 20, 0), -1):
        text = times.iloc[row]
        marked[row] = isinstance(text, str) and bool(re.fullmatch(r"\s*[^\W\d]{3}\D*", text))
        if not empty[row] and not marked[row]:
            break
    return marked


def _price_is_cut(cells: pd.Series, prices: dict[str, pd.Series]) -> bool:
    """Whether the last field, a price, is shorter than usual and does not fit. A volume may be of any size."""
    if len(prices) < 4:
        *above, last = prices["close"].iloc[-MIN_ROWS - 1 :]
        misfit = len(above) == MIN_ROWS and SHRUNK * abs(last) < min(above)
    else:
        open_, high, low, close = (numbers.iloc[-1] for numbers in prices.values())
        misfit = min(open_, close) < low or max(open_, close) > high
    lengths = cells.iloc[-ROWS_ABOVE:].dropna().str.len().to_numpy()
    return bool(misfit and len(lengths) > 1 and lengths[-1] < np.median(lengths[:-1]))


def _in_billionths(close: np.ndarray) -> bool:
    return bool(np.nanmedian(np.abs(close)) >= 1e6 and not np.nansum(close % 1))
