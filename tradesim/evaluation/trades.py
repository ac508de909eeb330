"""Turns a replay's fills into trades, and totals what they cost. A trade is one segment: one target held."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine.orders import ORDER, REASONS
from tradesim.evaluation.replay import SHORTFALL, Replay
from tradesim.market.pool import stamps


def fill_table(replay: Replay) -> pd.DataFrame:
    entries = replay.entries[replay.entries["units"] != 0]
    return pd.DataFrame(
        {
            "timestamp": stamps(replay.times[entries["step"]]),
            "symbol": replay.name,
            "reason": np.array(REASONS)[entries["reason"]],
            **{name: entries[name] for name in ("target", "units", "price", "fee", "slippage")},
        }
    )


def trade_table(replay: Replay) -> pd.DataFrame:
    tape, entries = replay.tape, replay.entries
    # The last position is marked, not sold: a closing entry at no cost stands for that mark.
    mark = np.zeros(1, entries.dtype)
    mark["step"], mark["boundary"] = len(replay.rows) - 1, tape.equity[-1]
    mark["price"] = replay.simulation.market.bars[replay.rows[-1]].close
    entries = np.concatenate([entries, mark])
    opening = np.flatnonzero(entries["held"] != 0)
    first, last = entries[opening], entries[opening + 1]
    still_open = opening + 2 == len(entries)

    # Financing before a bar's order belongs to the old segment, and what comes after it to the new.
    paid = tape.financing.ravel().cumsum()
    financing = paid[2 * last["step"] + (last["reason"] != ORDER)] - paid[2 * first["step"]]
    pnl = np.maximum(last["boundary"], 0) - np.maximum(first["boundary"], 0)
    return pd.DataFrame(
        {
            "symbol": replay.name,
            "entry_time": stamps(replay.times[first["step"]]),
            "exit_time": stamps(replay.times[last["step"]]).where(~still_open),
            "side": np.where(first["held"] > 0, "long", "short"),
            "target": first["target"],
            "units": first["held"],
            "entry_price": first["price"],
            "exit_price": last["price"],
            "bars_held": last["step"] - first["step"] + still_open,
            "pnl": pnl,
            "return": np.divide(pnl, first["boundary"], out=np.zeros(len(pnl)), where=first["boundary"] > 0),
            "costs": first["fee"] + first["slippage"] - first["closing_cost"] + last["closing_cost"] + financing,
            "exit_reason": np.where(still_open, "open", np.array(REASONS)[last["reason"]]),
            "open": still_open,
        }
    )


def trading_totals(replay: Replay) -> dict[str, Any]:
    """Measures that an equal-weight total averages over its symbols."""
    entries, tape = replay.entries, replay.tape
    fees, slippage, financing = entries["fee"].sum(), entries["slippage"].sum(), tape.financing.sum()
    traded = np.abs(entries["units"] * entries["price"]) * replay.rules.multiplier
    invested = replay.per_bar("held") != 0
    invested[entries["step"][(entries["reason"] != ORDER) & (entries["units"] != 0)]] = True
    totals = {
        "turnover": (traded / tape.equity[entries["step"] - 1]).sum(),
        "exposure": invested[1:].mean(),
        "costs": fees + slippage + financing,
        "fees": fees,
        "slippage": slippage,
        "financing": financing,
        "shortfall": tape.totals[SHORTFALL],
    }
    return {name: float(value) for name, value in totals.items()}


def trade_counts(trades: pd.DataFrame) -> dict[str, Any]:
    closed = trades["pnl"][~trades["open"]]
    return {"trades": len(trades), "win_rate": float((closed > 0).mean()) if len(closed) else None}
