"""What a backtest gives back. Each table is built when it is first asked for."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting import trades as tables
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.metrics import curve_metrics
from tradesim.backtesting.portfolio import figures
from tradesim.backtesting.totals import CombinedAccounts
from tradesim.errors import InputError, notify
from tradesim.files import as_json, to_parquet, together
from tradesim.market.periods import stamps
from tradesim.validation.verdict import assess

FORMAT_VERSION = 1
TOTAL, EXCESS = "(total)", "excess_equity"


class BacktestResult:
    """Each symbol trades its own account of `cash`. With several, the headline figures are their mean."""

    _history_columns = staticmethod(tables.history_columns)

    def __init__(self, replays: Sequence[Any]) -> None:
        self._replays, self._total = replays, CombinedAccounts(replays)

    @property
    def verdict(self) -> str:
        """One of edge, no-edge and inconclusive."""
        return str(self.assessment["verdict"])

    @cached_property
    def assessment(self) -> dict[str, Any]:
        """The verdict with its reasons and evidence, as `--json` gives them."""
        return assess([self._replays])

    @cached_property
    def equity(self) -> pd.Series:
        """At each bar's close. A symbol waits in cash before its first bar, and keeps its last value after."""
        return pd.Series(self._total.equity(self._replays), stamps(self._total.times), name="equity", copy=False)

    @cached_property
    def rewards(self) -> pd.Series:
        """Of the decision at each bar's close; the last bar has none."""
        values = self._total.flow(replay.rewards for replay in self._replays)
        return pd.Series(values, stamps(self._total.times[:-1]), name="reward", copy=False)

    @cached_property
    def trades(self) -> pd.DataFrame:
        return tables.table(self._legs, tables.trade_columns)

    @cached_property
    def fills(self) -> pd.DataFrame:
        return tables.table(self._legs, tables.fill_columns)

    @cached_property
    def history(self) -> pd.DataFrame:
        """A row for each symbol and bar, then the total's rows unless one symbol is the whole account."""
        table, name = tables.table(self._legs, self._history_columns), TOTAL
        excess = {EXCESS: self._excess} if self._replays[0].earns else {}
        if self._legs == self._replays[:1]:
            return table.assign(**excess)
        while name in self._replays[0].simulation.panel.symbols:
            name = f"({name})"
        if name != TOTAL:
            notify(f"A symbol is named {TOTAL}, so the history lists the total as {name}.")
        total = self.equity.reset_index().assign(symbol=name, reward=np.r_[self.rewards, np.nan], **excess)
        return pd.concat([table, total], ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        replays, simulation = self._replays, self._replays[0].simulation
        fixed = simulation.settings.sizing == "units"
        totals, outcomes = list(map(tables.trading_totals, replays)), list(map(tables.outcomes, replays))
        symbols = {
            replay.name: curve_metrics(replay.tape.equity, replay.times, fixed, replay.period.zone, replay.excess)
            | replay.unfilled()
            | tables.trade_counts(*counts)
            | total
            | {"max_leverage": tables.greatest_leverage(replay)}
            | {"ruined": bool(replay.tape.equity[-1] == 0), "constant": replay.is_constant}
            for replay, counts, total in zip(replays, outcomes, totals, strict=True)
        }
        rows = list(symbols.values())
        if len(rows) == 1:
            return rows[0] | {"symbols": symbols}
        return (
            curve_metrics(self.equity.to_numpy(), self._total.times, fixed, simulation.panel.zone, self._excess)
            | {name: sum(row[name] for row in rows) for name in replays[0].unfilled()}
            | tables.trade_counts(*np.sum(outcomes, axis=0))
            | {name: float(np.mean([total[name] for total in totals])) for name in totals[0]}
            | {"max_leverage": max(row["max_leverage"] for row in rows)}
            | {"ruined": any(row["ruined"] for row in rows), "constant": all(row["constant"] for row in rows)}
            | {"symbols": symbols}
        )

    @cached_property
    def _excess(self) -> np.ndarray:
        """The equity, less what cash would have earned."""
        return (
            self._total.level(replay.excess for replay in self._replays)
            if self._replays[0].earns
            else self.equity.to_numpy()
        )

    @property
    def _legs(self) -> list[Any]:
        return [leg for replay in self._replays for leg in replay.legs]

    def save(self, folder: str | Path) -> None:
        """Write equity.parquet, trades.parquet, fills.parquet and metrics.json."""
        check_not_a_run(folder := Path(folder).expanduser())
        write_result(self, folder)

    def _repr_html_(self) -> str:
        from tradesim.report.summary import summary_html

        return summary_html(self.assessment, {"policy": self.metrics}, self.equity)

    def __repr__(self) -> str:
        return f"<BacktestResult: {len(self._total.times):,} bars, equity {self.equity.iloc[-1]:,.2f}>"


class PortfolioResult(BacktestResult):
    """One account of `cash` trades all the symbols."""

    _history_columns = staticmethod(figures.history_columns)  # type: ignore[assignment]

    @cached_property
    def weights(self) -> pd.DataFrame:
        """Times by symbols: each position's value over equity, at each close."""
        symbols = pd.Index(self._replays[0].simulation.panel.symbols, name="symbol")
        return pd.DataFrame(self._replays[0].weights(), self.equity.index, symbols, copy=False)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return figures.metrics(self._replays[0])


def build_result(replays: Sequence[Episode]) -> BacktestResult:
    return (PortfolioResult if replays[0].simulation.settings.portfolio else BacktestResult)(replays)


def write_result(result: BacktestResult, folder: Path, report: bytes | None = None) -> None:
    """An earlier backtest is replaced, its report too, only once all of this one is written."""
    # The metrics come first, as they mark the folder as a backtest's.
    with together(folder, [*runs.BACKTEST, runs.REPORT]) as (metrics, *scratches, page):
        metrics.write_bytes(as_json(result.metrics))
        for table, scratch in zip((result.history, result.trades, result.fills), scratches, strict=True):
            table.attrs["format_version"] = FORMAT_VERSION  # kept in the file's metadata
            to_parquet(table, scratch)
        if report is not None:
            page.write_bytes(report)


def check_not_a_run(folder: Path) -> None:
    """Refuse a folder where a backtest would replace anything but an earlier backtest."""
    owners = (path.parent if path.name == runs.TEST else path for path in (folder, folder.resolve()))
    if any((run / runs.MANIFEST).exists() for run in owners):
        raise InputError(f"{folder} belongs to a run, whose own results would be replaced. Choose another --out.")
    taken = [name for name in (*runs.BACKTEST, runs.REPORT) if (folder / name).exists()]
    if taken and not _holds_backtest(folder):
        raise InputError(f"{folder / taken[0]} is not from a backtest, and would be replaced. Choose another --out.")


def _holds_backtest(folder: Path) -> bool:
    try:
        return {"periods_per_year", "symbols"} <= json.loads((folder / runs.METRICS).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False
