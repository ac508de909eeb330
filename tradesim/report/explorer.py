"""Gathers the data of the explorer: the charts that share one time axis, and the list of fills below them.

The page holds every bar and every fill if they fit. Otherwise it holds a choice of true bars, each with all its fills.
A "time index" counts all the account's bars, and a "row" counts only those that the page holds.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.periods import wall_clock
from tradesim.report.contents import Report, nanoseconds
from tradesim.report.drawdowns import worst_drawdowns, worst_loser
from tradesim.report.packing import EXACT, MONEY, RATIO, Packer
from tradesim.report.panes import Pane, account_panes, position_format
from tradesim.report.selection import Selection, joined, select, select_all
from tradesim.report.tables import show_time

BYTES_PER_VALUE = 2.2  # once packed, which is a guess for the first attempt to fill the room
TARGET_SHARE = 0.98  # of the room, at which a later attempt aims
ENOUGH_SHARE = 0.9  # An attempt that fills this much of the room is the last.
MAX_ATTEMPTS = 3  # after which the next one that fits is taken
RANKED_SYMBOLS = 10  # The best and the worst of this many come first in the menu, and keep more of their bars.
NS_PER_MS = 1_000_000

REASONS = {
    "order": "the policy's order",
    "resize": "resized to its target",
    "dividend": "dividend",
    "roll": "futures roll",
    "stop_loss": "stop loss",
    "take_profit": "take profit",
    "margin": "margin call",
    "max_drawdown": "drawdown limit",
    "session_end": "end of the session",
}
UNFORCED_REASONS = ("order", "resize", "dividend", "roll")


class Explorer(NamedTuple):
    """What the page needs to show the explorer."""

    panes: list[Pane]
    menu: dict[str, list[str]]  # the symbols that can be chosen, in named groups
    data: dict[str, Any]  # for the script, with references in place of its arrays
    packed: str  # those arrays
    note: str  # says which bars were left out, if any were


def build_explorer(report: Report, equity: pd.Series, room: Callable[[Explorer], int]) -> Explorer:
    """Return the explorer for a report whose main curve is `equity`, with as many bars as fit in the file.

    `room` is given an explorer that holds one bar, and returns how many bytes the file has left for the others.
    """
    panes = account_panes(report, equity)
    times = nanoseconds(equity.index)
    whole = select_all(report, times)
    drawdowns = worst_drawdowns(equity.to_numpy())
    featured = {*report.ranking[:RANKED_SYMBOLS], *report.ranking[-RANKED_SYMBOLS:]}
    worst = {}
    if drawdowns:
        ends = times[[drawdowns[0].peak, drawdowns[0].trough]] / NS_PER_MS
        loser = worst_loser(report, equity, drawdowns[0])
        worst["worst"] = {"times": ends.tolist(), "symbol": loser}
        featured.add(loser)

    def holding(kept: Selection) -> Explorer:
        packer = Packer()
        data = _account_data(report, times, kept.indices, panes, packer) | _symbols_data(report, times, kept, packer)
        return Explorer(panes, _menu(report), data | worst, packer.text(), _thinning_note(kept, whole))

    nothing = np.zeros(0, np.int64)
    max_bytes = room(holding(Selection(whole.indices[:1], [symbol.only(nothing) for symbol in whole.symbols])))
    wanted = whole.value_count(panes)
    max_values = max(int(max_bytes / BYTES_PER_VALUE), 0)
    attempts = 0
    while True:
        explorer = holding(select(whole, panes, drawdowns, featured, max_values))
        attempts += 1
        size = len(explorer.packed)
        is_enough = max_values >= wanted or size >= ENOUGH_SHARE * max_bytes or attempts >= MAX_ATTEMPTS
        if (size <= max_bytes and is_enough) or max_values == 0:
            return explorer
        max_values = int(min(max_values, wanted) * TARGET_SHARE * max_bytes / size)


def _account_data(
    report: Report, times: np.ndarray, indices: np.ndarray, panes: Sequence[Pane], packer: Packer
) -> dict[str, Any]:
    """Return the script's data for the time axis and the account's panes, with their arrays added to `packer`."""

    def pane_data(pane: Pane) -> dict[str, Any]:
        bits = pane.fraction_bits
        lines = [line._asdict() | {"values": packer.add(line.values[indices], bits)} for line in pane.lines]
        return pane._asdict() | {"lines": lines}

    periods = []
    if report.periods is not None:
        ends = (wall_clock(nanoseconds(report.periods[end]), report.zone) / NS_PER_MS for end in ("start", "end"))
        periods = [list(period) for period in zip(report.periods["name"], *ends, strict=True)]
    events = []
    if report.events is not None:
        rows = times[indices].searchsorted(nanoseconds(report.events["timestamp"])).clip(max=len(indices) - 1)
        for row, event in zip(rows.tolist(), report.events.itertuples(), strict=True):
            when = show_time(event.timestamp, report.clock)
            events.append({"row": row, "kind": event.kind, "text": f"{when}, {event.version}: {event.reason}"})

    kept_times = times[indices]
    return {
        "number": packer.add_rising(indices),
        "time": packer.add_rising(kept_times / NS_PER_MS),
        "offset": packer.add((wall_clock(kept_times, report.zone) - kept_times) // NS_PER_MS, EXACT),
        "panes": [pane_data(pane) for pane in panes],
        "periods": periods,
        "events": events,
    }


def _symbols_data(report: Report, times: np.ndarray, kept: Selection, packer: Packer) -> dict[str, Any]:
    """Return the script's data for the symbols' bars and fills, with their arrays added to `packer`.

    In each array, the symbols follow each other in order, and `barCounts` and `fillCounts` say how long each part is.
    """
    if not report.symbols:
        return {"symbols": None}
    indices, symbols = kept
    bar_indices = joined(symbol.bar_indices for symbol in symbols)
    fill_indices = joined(symbol.fill_indices for symbol in symbols)
    shown = [symbol for symbol in symbols if len(symbol.bars)] or symbols[:1]
    bars = _joined_columns([symbol.rows.history(symbol.bars) for symbol in shown])
    fills = _joined_columns([symbol.rows.fills(symbol.fills) for symbol in shown])
    reason_codes, reason_numbers = pd.factorize(fills["reason"])
    reasons = [report.symbols[0].reason_names[number] for number in reason_numbers]
    return {
        "symbols": {
            "names": [symbol.name for symbol in symbols],
            "positionFormat": position_format(report),
            "barCounts": [len(symbol.bars) for symbol in symbols],
            "fillCounts": [len(symbol.fills) for symbol in symbols],
            "reasons": [
                {"text": REASONS.get(reason, reason.replace("_", " ")), "isForced": reason not in UNFORCED_REASONS}
                for reason in reasons
            ],
            "bars": {
                "row": packer.add_rising(indices.searchsorted(bar_indices)),
                "shift": packer.add(_clock_shifts(report, bars, times[bar_indices]), EXACT),
                "number": packer.add_rising(joined(symbol.numbers for symbol in symbols)),
                "close": packer.add(bars["close"], MONEY),
                "units": packer.add(bars["units"], MONEY),
                "position": packer.add(bars["position"], RATIO),
                "decision": packer.add(bars["decision"], RATIO),
            },
            "fills": {
                "row": packer.add_rising(indices.searchsorted(fill_indices)),
                "shift": packer.add(_clock_shifts(report, fills, times[fill_indices]), EXACT),
                "reason": packer.add(reason_codes, EXACT),
                "units": packer.add(fills["units"], MONEY),
                "price": packer.add(fills["price"], MONEY),
                "costs": packer.add(fills["fee"] + fills["slippage"], MONEY),
                "target": packer.add(fills["target"], RATIO),
            },
        }
    }


def _joined_columns(parts: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Return the columns of several symbols, with each symbol's rows after the last one's."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _clock_shifts(report: Report, table: Mapping[str, np.ndarray], account_times: np.ndarray) -> np.ndarray:
    """Return the milliseconds on the clock from each of the account's times to that of the table's row."""
    own_times = table["timestamp"]
    return (wall_clock(own_times, report.zone) - wall_clock(account_times, report.zone)) / NS_PER_MS


def _menu(report: Report) -> dict[str, list[str]]:
    """Return the symbols that the reader can choose, in named groups, with the best and the worst first."""
    names = dict.fromkeys(symbol.name for symbol in report.symbols)
    ranking = [name for name in report.ranking if name in names] or list(names)
    if len(ranking) <= 2 * RANKED_SYMBOLS:
        return {"From best to worst": ranking} if ranking else {}
    return {
        "Best": ranking[:RANKED_SYMBOLS],
        "Worst": ranking[: -RANKED_SYMBOLS - 1 : -1],
        "The others, by name": sorted(ranking[RANKED_SYMBOLS:-RANKED_SYMBOLS]),
    }


def _thinning_note(kept: Selection, whole: Selection) -> str:
    """Return the sentences that say how many bars and fills the page holds, or "" if it holds them all."""
    counts = {
        "bars of the account": (len(kept.indices), len(whole.indices)),
        "fills": (
            sum(len(symbol.fills) for symbol in kept.symbols),
            sum(len(symbol.fills) for symbol in whole.symbols),
        ),
    }
    if len(whole.symbols) > 1:
        kept_bars = sum(len(symbol.bars) for symbol in kept.symbols)
        counts["bars of single symbols"] = (kept_bars, sum(len(symbol.bars) for symbol in whole.symbols))
    parts = [f"{held:,} of the {count:,} {name}" for name, (held, count) in counts.items() if held < count]
    if not parts:
        return ""
    return (
        f"To stay small, this file holds {' and '.join(parts)}. Each is a true bar or fill, and none is an average. "
        "They are densest around the worst drawdown, and a line breaks where you zoom in on bars that were left out."
    )
