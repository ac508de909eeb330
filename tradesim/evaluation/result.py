"""What a backtest returns. Each table is built from its records when it is first asked for."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting.account_metrics import portfolio_metrics, separate_accounts_metrics
from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.record import Record
from tradesim.backtesting.tables import fills_table, history_table, trades_table
from tradesim.errors import InputError, notify
from tradesim.files import as_json, to_parquet, together
from tradesim.market.periods import stamps
from tradesim.validation.verdict import assess

FORMAT_VERSION = 1
TOTAL = "(total)"  # the symbol under which the history lists the whole account
EXCESS = "excess_equity"  # the history's column of equity divided by the growth of cash


class BacktestResult:
    """The equity, tables, metrics and verdict of a backtest in which each symbol trades its own account of `cash`.

    With several symbols, the headline figures are those of the accounts' mean.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self._combined = CombinedAccounts(records)

    @property
    def verdict(self) -> str:
        """Whether the result shows skill: "edge", "no-edge" or "inconclusive"."""
        return str(self.assessment["verdict"])

    @cached_property
    def assessment(self) -> dict[str, Any]:
        """The verdict on whether the backtest shows skill, with its reasons and significance tests, as a JSON-ready
        dict.
        """
        return assess([self.records])

    @cached_property
    def equity(self) -> pd.Series:
        """The equity at each close. A symbol waits in cash before its first bar, and keeps its last value after."""
        return pd.Series(self._combined.equity(self.records), stamps(self._combined.times), name="equity", copy=False)

    @cached_property
    def excess_equity(self) -> np.ndarray:
        """The equity at each close, divided by the growth of cash at the risk-free rate."""
        if not self._earns_interest:
            return self.equity.to_numpy()
        return self._combined.level(record.excess for record in self.records)

    @property
    def has_fixed_size(self) -> bool:
        """Whether positions are a fixed number of units and not a fraction of equity, so that gains do not compound."""
        return self.records[0].has_fixed_size

    @cached_property
    def rewards(self) -> pd.Series:
        """The reward for the decision at each close. The last bar has none."""
        values = self._combined.flow(record.rewards for record in self.records)
        return pd.Series(values, stamps(self._combined.times[:-1]), name="reward", copy=False)

    @cached_property
    def trades(self) -> pd.DataFrame:
        """A row for each position that was held, with its times, prices, profit, costs and reason for ending."""
        return trades_table(self.records)

    @cached_property
    def fills(self) -> pd.DataFrame:
        """A row for each order, resize and forced exit, with its units, price and costs."""
        return fills_table(self.records)

    @cached_property
    def history(self) -> pd.DataFrame:
        """A DataFrame of equity, position, close, reward and decision, with a row for each symbol and bar.

        With several symbols or a portfolio, rows for the overall equity follow, under the symbol "(total)".
        """
        table = history_table(self.records)
        excess = {EXCESS: self.excess_equity} if self._earns_interest else {}
        if not self._has_total:
            return table.assign(**excess)
        total = self.equity.reset_index().assign(
            symbol=self._total_name(), reward=np.r_[self.rewards, np.nan], **excess
        )
        return pd.concat([table, total], ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The return, risk, trading and cost figures, with each symbol's own under `symbols`."""
        return separate_accounts_metrics(self.records, self._combined)

    def save(self, folder: str | Path) -> None:
        """Write equity.parquet, trades.parquet, fills.parquet and metrics.json into a folder."""
        folder = Path(folder).expanduser()
        check_not_a_run(folder)
        write_result(self, folder)

    @property
    def _earns_interest(self) -> bool:
        return self.records[0].span.earns_interest

    @property
    def _has_total(self) -> bool:
        """Whether `history` needs extra rows for the overall equity, because no single symbol's rows show it."""
        return len(self.records) > 1

    def _total_name(self) -> str:
        """Return the label for the overall equity's rows in `history`, changed if a real symbol has that name."""
        name = TOTAL
        while name in self.records[0].simulation.panel.symbols:
            name = f"({name})"
        if name != TOTAL:
            notify(f"A symbol is named {TOTAL}, so the history lists the total as {name}.")
        return name

    def _repr_html_(self) -> str:
        from tradesim.report.summary import summary_html

        return summary_html(self.assessment, {"policy": self.metrics}, self.equity)

    def __repr__(self) -> str:
        return f"<BacktestResult: {len(self._combined.times):,} bars, equity {self.equity.iloc[-1]:,.2f}>"


class PortfolioResult(BacktestResult):
    """The result of a backtest in which one account of `cash` trades all the symbols."""

    @cached_property
    def weights(self) -> pd.DataFrame:
        """Each position's value over equity at each close, as a table of times by symbols."""
        (record,) = self.records
        symbols = pd.Index(record.simulation.panel.symbols, name="symbol")
        return pd.DataFrame(record.weights(), self.equity.index, symbols, copy=False)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The return, risk, trading and cost figures, with each symbol's profit and costs under `symbols`."""
        (record,) = self.records
        return portfolio_metrics(record)

    @property
    def _has_total(self) -> bool:
        return True


def build_result(records: Sequence[Record]) -> BacktestResult:
    """Wrap raw backtest records in the object that gives the user their tables, metrics and verdict.

    There is one record for each symbol's account, or a single one for a portfolio.
    """
    kind = PortfolioResult if records[0].simulation.settings.portfolio else BacktestResult
    return kind(records)


def write_result(result: BacktestResult, folder: Path, report: bytes | None = None) -> None:
    """Write a result's tables, its metrics and any report into a folder.

    An earlier backtest there, with its report, is replaced only once all of this one is written.
    """
    # The metrics come first, as they mark the folder as a backtest's.
    with together(folder, [*runs.BACKTEST, runs.REPORT]) as (metrics_path, *table_paths, report_path):
        metrics_path.write_bytes(as_json(result.metrics))
        for table, path in zip((result.history, result.trades, result.fills), table_paths, strict=True):
            table.attrs["format_version"] = FORMAT_VERSION  # It is kept in the file's metadata.
            to_parquet(table, path)
        if report is not None:
            report_path.write_bytes(report)


def check_not_a_run(folder: Path) -> None:
    """Raise `InputError` if writing a backtest into this folder would replace anything but an earlier backtest."""
    possible_runs = (path.parent if path.name == runs.TEST else path for path in (folder, folder.resolve()))
    if any((run / runs.MANIFEST).exists() for run in possible_runs):
        raise InputError(f"{folder} belongs to a run, whose own results would be replaced. Choose another --out.")
    taken = [name for name in (*runs.BACKTEST, runs.REPORT) if (folder / name).exists()]
    if taken and not _holds_backtest(folder):
        raise InputError(f"{folder / taken[0]} is not from a backtest, and would be replaced. Choose another --out.")


def _holds_backtest(folder: Path) -> bool:
    """Return whether the folder has a metrics.json that a backtest wrote."""
    try:
        return {"periods_per_year", "symbols"} <= json.loads((folder / runs.METRICS).read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False
