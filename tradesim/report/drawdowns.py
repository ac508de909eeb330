"""Finds the worst drawdowns of an equity curve, and which symbols lost most in each."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.report.contents import Exhibit, Report, nanoseconds

DRAWDOWNS_LISTED = 5
LOSERS_NAMED = 3


class Drawdown(NamedTuple):
    """One fall of an equity curve from a peak. Its times are indices into the curve."""

    depth: float  # a negative fraction of the peak
    peak: int
    trough: int
    recovery: int | None  # the first close back at the peak, or None if there is none


def depths(equity: np.ndarray) -> np.ndarray:
    """Return how far each close is below the highest close so far, as a fraction that is 0 or negative."""
    return equity / np.maximum.accumulate(equity) - 1


def worst_drawdowns(equity: np.ndarray) -> list[Drawdown]:
    """Return the deepest few drawdowns, the worst first. They do not overlap."""
    depth = depths(equity)
    peaks = np.flatnonzero(depth == 0)
    lowest = np.minimum.reduceat(depth, peaks)
    found = []
    for number in np.argsort(lowest, kind="stable")[:DRAWDOWNS_LISTED]:
        if lowest[number] < 0:
            peak = int(peaks[number])
            recovery = int(peaks[number + 1]) if number + 1 < len(peaks) else None
            trough = peak + int(depth[peak:recovery].argmin())
            found.append(Drawdown(float(lowest[number]), peak, trough, recovery))
    return found


def drawdowns_exhibit(report: Report, equity: pd.Series) -> Exhibit:
    """Return the table of the worst drawdowns, with their dates and the symbols that lost most in each."""
    drawdowns = worst_drawdowns(equity.to_numpy())
    times = equity.index
    rows = [
        {
            "depth": drawdown.depth,
            "peak": times[drawdown.peak],
            "trough": times[drawdown.trough],
            "recovered": "not yet" if drawdown.recovery is None else times[drawdown.recovery],
            "falling": drawdown.trough - drawdown.peak,
            "under_water": (drawdown.recovery or len(times) - 1) - drawdown.peak,
        }
        for drawdown in drawdowns
    ]
    table = pd.DataFrame(rows)
    note = "A drawdown runs from a peak of equity until a close is back at that peak."
    if report.seeds:
        note += " These are of the mean curve, which is smoother than any one seed's."
    elif drawdowns and len(report.symbols) > 1:
        losses = _changes_by_symbol(report, equity, drawdowns)
        table["symbol"] = [_name_worst_loser(loss) for loss in losses]
        table["loss"] = [loss[loss < 0].min() for loss in losses]
        table["others"] = [_name_next_losers(loss) for loss in losses]
        note += " Each symbol's loss is from the peak to the trough, as a share of the whole equity at the peak."
    formats = {
        "depth": ("Depth", ".2%"),
        "falling": ("Bars falling", ","),
        "under_water": ("Bars below the peak", ","),
        "symbol": ("Lost most", ""),
        "loss": ("Its loss", ".2%"),
        "others": ("Next largest losses", ""),
    }
    return Exhibit("Worst drawdowns", table, note, formats=formats, zoom=("peak", "trough"))


def worst_loser(report: Report, equity: pd.Series, drawdown: Drawdown) -> str:
    """Return the symbol that the table of drawdowns names for this one, or "" if it names none."""
    if report.seeds or len(report.symbols) < 2:
        return ""
    return _name_worst_loser(*_changes_by_symbol(report, equity, [drawdown]))


def _changes_by_symbol(report: Report, equity: pd.Series, drawdowns: list[Drawdown]) -> list[pd.Series]:
    """Return, for each drawdown, what each symbol gained from peak to trough, as a fraction of equity at the peak."""
    ends = np.array([(drawdown.peak, drawdown.trough) for drawdown in drawdowns])
    end_times = nanoseconds(equity.index)[ends]
    gains = {}
    for symbol in report.symbols:
        latest = np.maximum(symbol.times.searchsorted(end_times, "right") - 1, 0)
        at_peak, at_trough = symbol.equity[latest].T
        gains[symbol.name] = at_trough - at_peak
    whole_equity = report.accounts * equity.to_numpy()[ends[:, 0]]
    return [shares for _, shares in pd.DataFrame(gains).div(whole_equity, axis=0).iterrows()]


def _name_worst_loser(changes: pd.Series) -> str:
    """Return the symbol that lost most, or "" if none lost, as when interest alone made the drawdown."""
    return str(changes.idxmin()) if changes.min() < 0 else ""


def _name_next_losers(changes: pd.Series) -> str:
    """Return the losses that follow the largest, as text, such as "IBM -4.1%, AAPL -2.0%"."""
    losses = changes[changes < 0].nsmallest(LOSERS_NAMED).iloc[1:]
    return ", ".join(f"{symbol}\N{NO-BREAK SPACE}{loss:.2%}" for symbol, loss in losses.items())
