"""What a backtest gives back. Each table is built when it is first asked for."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.evaluation import runs
from tradesim.evaluation.metrics import curve_metrics
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.trades import fill_table, trade_counts, trade_table, trading_totals
from tradesim.files import atomic, write_json
from tradesim.market.pool import stamps

FORMAT_VERSION = 1
TOTAL = "(total)"


class BacktestResult:
    """Each symbol trades its own account of `cash`. With several, the headline figures are their mean."""

    def __init__(self, replays: list[Replay]) -> None:
        self._replays = replays

    @cached_property
    def equity(self) -> pd.Series:
        """At each bar's close. A symbol waits in cash before its first bar, and keeps its last value after."""
        values = self._mean(lambda r: r.tape.equity[np.maximum(r.times.searchsorted(self._times, "right") - 1, 0)])
        values = self._replays[0].tape.equity if values is None else values
        return pd.Series(values, stamps(self._times), name="equity", copy=False)

    @cached_property
    def rewards(self) -> pd.Series:
        """Of the decision at each bar's close; the last bar has none."""

        def spread(replay: Replay) -> np.ndarray:
            return np.bincount(self._times.searchsorted(replay.times[:-1]), replay.tape.rewards, len(self._times) - 1)

        values = self._mean(spread)
        values = self._replays[0].tape.rewards if values is None else values
        return pd.Series(values, stamps(self._times[:-1]), name="reward", copy=False)

    @cached_property
    def trades(self) -> pd.DataFrame:
        return pd.concat(self._trades, ignore_index=True)

    @cached_property
    def fills(self) -> pd.DataFrame:
        return pd.concat(map(fill_table, self._replays), ignore_index=True)

    @cached_property
    def history(self) -> pd.DataFrame:
        """A row for each symbol and bar, then the total's rows when there are several symbols."""
        tables = [
            pd.DataFrame(
                {
                    "timestamp": stamps(replay.times),
                    "symbol": replay.name,
                    "equity": replay.tape.equity,
                    "position": replay.per_bar("target"),
                    "units": replay.per_bar("held"),
                    "close": replay.simulation.market.bars["close"][replay.rows.start : replay.rows.stop],
                    "reward": np.r_[replay.tape.rewards, np.nan],
                }
            )
            for replay in self._replays
        ]
        if len(tables) > 1:
            tables.append(self.equity.reset_index().assign(symbol=TOTAL, reward=np.r_[self.rewards, np.nan]))
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        totals = [trading_totals(replay) for replay in self._replays]
        symbols = {
            replay.name: curve_metrics(replay.tape.equity, replay.times)
            | trade_counts(trades)
            | own
            | {"ruined": bool(replay.tape.equity[-1] == 0), "constant": len(replay.entries) <= _opening_orders(replay)}
            for replay, trades, own in zip(self._replays, self._trades, totals, strict=True)
        }
        rows = list(symbols.values())
        if len(rows) == 1:
            return rows[0] | {"symbols": symbols}
        return (
            curve_metrics(self.equity.to_numpy(), self._times)
            | trade_counts(self.trades)
            | {name: float(np.mean([own[name] for own in totals])) for name in totals[0]}
            | {"ruined": any(row["ruined"] for row in rows), "constant": all(row["constant"] for row in rows)}
            | {"symbols": symbols}
        )

    def save(self, folder: str | Path) -> None:
        """Write equity.parquet, trades.parquet, fills.parquet and metrics.json."""
        check_not_a_run(folder := Path(folder).expanduser())
        write_result(self, folder)

    def __repr__(self) -> str:
        return f"<BacktestResult: {len(self._times):,} bars, equity {self.equity.iloc[-1]:,.2f}>"

    @cached_property
    def _times(self) -> np.ndarray:
        times = [replay.times for replay in self._replays]
        return times[0] if len(times) == 1 else np.unique(np.concatenate(times))

    @cached_property
    def _trades(self) -> list[pd.DataFrame]:
        return [trade_table(replay) for replay in self._replays]

    def _mean(self, values: Callable[[Replay], np.ndarray]) -> np.ndarray | None:
        """Over the symbols; None for a lone symbol, whose own arrays serve."""
        count = len(self._replays)
        return np.divide(sum(map(values, self._replays)), count) if count > 1 else None


def write_result(result: BacktestResult, folder: Path) -> None:
    write_json(folder / runs.METRICS, result.metrics)  # first, as it marks the folder as a backtest's
    for name, table in {"equity": result.history, "trades": result.trades, "fills": result.fills}.items():
        table.attrs["format_version"] = FORMAT_VERSION  # kept in the file's metadata
        with atomic(folder / f"{name}.parquet") as scratch:
            table.to_parquet(scratch, index=False)


def check_not_a_run(folder: Path) -> None:
    """Refuse a folder where a backtest would replace anything but an earlier backtest."""
    run = folder.parent if folder.name == runs.TEST else folder
    if (run / runs.MANIFEST).exists():
        raise InputError(f"{folder} belongs to a run, whose own results would be replaced. Choose another --out.")
    taken = [name for name in (*runs.BACKTEST, runs.REPORT) if (folder / name).exists()]
    if taken and not _holds_backtest(folder):
        raise InputError(f"{folder / taken[0]} is not from a backtest, and would be replaced. Choose another --out.")


def _holds_backtest(folder: Path) -> bool:
    try:
        return {"periods_per_year", "symbols"} <= json.loads((folder / runs.METRICS).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


def _opening_orders(replay: Replay) -> int:
    """1 if the very first decision placed an order, since taking up a position is not changing it."""
    return int(len(replay.entries) > 0 and replay.entries[0]["step"] == 1)
