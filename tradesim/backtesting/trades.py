"""Turns replays into tables, and totals what they cost. A trade is one segment: one target held."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.episode import Tally
from tradesim.backtesting.replay import Replay
from tradesim.backtesting.track import Track
from tradesim.engine.legs import REASONS, Reason, keeps_segment
from tradesim.market.periods import stamps

Columns = dict[str, np.ndarray]  # times are nanoseconds, and reasons are numbers


def table(replays: Sequence[Track], columns: Callable[[Any], Columns]) -> pd.DataFrame:
    """All the symbols' rows. Built once, since a DataFrame for each of thousands would take longer than their steps."""
    parts = list(map(columns, replays))
    joined: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    words = {"symbol": replays[0].simulation.panel.symbols, "side": ("short", "long")}
    words |= dict.fromkeys(("reason", "exit_reason"), (*REASONS, "open"))
    for name, values in joined.items():
        if name in words:
            joined[name] = pd.array(words[name], "str").take(values)
        elif name == "timestamp" or name.endswith("_time"):
            joined[name] = stamps(values)
    return pd.DataFrame(joined, copy=False)


def holdings(track: Track) -> Columns:
    return {"units": track.per_bar("held") * (factors := track.factors()), "close": track.bars["close"] / factors}


def history_columns(replay: Replay) -> Columns:
    return {
        "timestamp": replay.times,
        "symbol": np.full(len(replay.rows), replay.symbol),
        "equity": replay.tape.equity,
        "position": replay.per_bar("target"),
        **holdings(replay),
        "reward": np.r_[replay.rewards, np.nan],
        "decision": np.r_[replay.tape.decisions, np.nan],
    }


def _real(track: Track, entries: np.ndarray) -> np.ndarray:
    """In place."""
    factors = track.factors(entries["step"])
    entries["units"], entries["held"] = entries["units"] * factors, entries["held"] * factors
    entries["price"] /= factors
    return entries


def fill_columns(replay: Track) -> Columns:
    """A roll is one row, of no units, with both its orders' costs."""
    entries = _real(replay, replay.entries[(replay.entries["units"] != 0) | (replay.entries["reason"] == Reason.ROLL)])
    return {
        "timestamp": replay.times[entries["step"]],
        "symbol": np.full(len(entries), replay.symbol),
        **{name: entries[name] for name in ("reason", "target", "units", "price", "fee", "slippage")},
    }


def _segments(entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The entry that starts each segment, then one past the last entry; and which segments hold anything."""
    edges = np.flatnonzero(np.r_[~keeps_segment(entries["reason"]), True])
    return edges, np.flatnonzero(np.logical_or.reduceat(np.r_[entries["held"] != 0, False], edges))


def trade_columns(replay: Track) -> Columns:
    tape, entries = replay.tape, replay.entries
    edges, opening = _segments(entries)
    # The last position is marked, not sold: a closing entry at no cost stands for that mark.
    mark = np.zeros(1, entries.dtype)
    mark["step"], mark["boundary"], mark["price"] = len(replay.rows) - 1, tape.equity[-1], replay.bars["close"][-1]
    entries = _real(replay, np.concatenate([entries, mark]))
    resizes = keeps_segment(entries["reason"])
    first, last = entries[edges[opening]], entries[edges[opening + 1]]
    still_open = opening + 2 == len(edges)
    resizing = np.add.reduceat((entries["fee"] + entries["slippage"]) * resizes, edges)[opening]

    # Financing before a bar's order belongs to the old segment, and what comes after it to the new.
    paid = tape.financing.ravel().cumsum()
    financing = paid[2 * last["step"] + (last["reason"] != Reason.ORDER)] - paid[2 * first["step"]]
    pnl, equity = replay.profits(first["boundary"], last["boundary"]), replay.stakes(first)
    return {
        "symbol": np.full(len(first), replay.symbol),
        "entry_time": replay.times[first["step"]],
        "exit_time": np.where(still_open, pd.NaT.value, replay.times[last["step"]]),
        "side": (first["target"] > 0).astype(int),
        "target": first["target"],
        "units": first["held"],
        "entry_price": first["price"],
        "exit_price": last["price"],
        "bars_held": last["step"] - first["step"] + still_open,
        "pnl": pnl,
        "return": np.divide(pnl, equity, out=np.zeros(len(pnl)), where=equity > 0),
        "costs": first["fee"] + first["slippage"] - first["closing_cost"] + last["closing_cost"] + financing + resizing,
        "exit_reason": np.where(still_open, len(REASONS), last["reason"]),
        "open": still_open,
    }


def trading_totals(replay: Replay) -> dict[str, Any]:
    """Measures that an equal-weight total averages over its symbols."""
    entries, tape = replay.entries, replay.tape
    fees, slippage, financing = entries["fee"].sum(), entries["slippage"].sum(), tape.financing.sum()
    traded = np.abs(entries["units"] * entries["price"]) * replay.rules.multiplier
    invested = replay.per_bar("held") != 0
    invested[entries["step"][(entries["reason"] > Reason.RESIZE) & (entries["units"] != 0)]] = True
    totals = {
        "turnover": (traded / tape.equity[entries["step"] - 1]).sum(),
        "exposure": invested[1:].mean(),
        "costs": fees + slippage + financing,
        "fees": fees,
        "slippage": slippage,
        "financing": financing,
        "shortfall": tape.totals[Tally.SHORTFALL],
    }
    return {name: float(value) for name, value in totals.items()}


def outcomes(replay: Replay) -> np.ndarray:
    """How many trades there were, how many are closed, and how many of those made money."""
    (edges, opening), boundaries = _segments(replay.entries), replay.entries["boundary"]
    closed = opening[opening + 2 < len(edges)]
    profits = replay.profits(boundaries[edges[closed]], boundaries[edges[closed + 1]])
    return np.array([len(opening), len(closed), np.count_nonzero(profits > 0)])


def trade_counts(trades: int, closed: int, won: int) -> dict[str, Any]:
    return {"trades": int(trades), "win_rate": float(won / closed) if closed else None}


def greatest_leverage(replay: Replay) -> float:
    """The position's value over equity, at closes. A position that is held drifts from its target."""
    value, equity = np.abs(replay.per_bar("held") * replay.bars["close"]), replay.tape.equity
    return float(replay.rules.multiplier * np.divide(value, equity, out=np.zeros(len(value)), where=equity > 0).max())
