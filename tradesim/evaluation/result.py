"""What a backtest returns. Each table is built from its records when it is first asked for."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tradesim import runs
from tradesim.backtesting.account_metrics import portfolio_metrics, separate_accounts_metrics
from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.tables import SymbolTables, table_parts
from tradesim.compiler import threads
from tradesim.errors import InputError, notify
from tradesim.evaluation import text
from tradesim.evaluation.provenance import Provenance
from tradesim.evaluation.risk import PortfolioRisk, is_quick_to_measure
from tradesim.evaluation.rl_added import RlAdded, with_rl_added
from tradesim.evaluation.stored import BacktestFacts, holds_backtest
from tradesim.files import as_json, parts_to_parquet, together
from tradesim.market.periods import stamps
from tradesim.validation.capacity import DEFAULT_IMPACT, capacity_caveats, capacity_table
from tradesim.validation.other_tries import RecordedTry
from tradesim.validation.reference.reference import Reference
from tradesim.validation.verdict import assess

if TYPE_CHECKING:
    from tradesim.evaluation.call import BacktestCall
    from tradesim.report.contents import Report

FORMAT_VERSION = 1
ROWS_PER_PART = 2**18  # A larger table is written in parts, and never held whole.
SAVED_FILES = (*runs.BACKTEST, *runs.RISK, runs.PROVENANCE, runs.REPORT)
TOTAL = "(total)"  # the symbol under which the history lists the whole account
EXCESS = "excess_equity"  # the history's column of equity divided by the growth of cash


class BacktestResult:
    """The equity, tables, metrics and verdict of a backtest in which each symbol trades its own account of `cash`.

    With several symbols, the headline figures are those of the accounts' mean.
    """

    call: "BacktestCall"  # `backtest` sets this. The results that training and studies make for themselves have none.
    recorded: RecordedTry | None = None  # `record_try` sets this, if the result counts as a try.

    def __init__(self, records: Sequence[Record], reference: Reference | None = None) -> None:
        self.records = records
        self.reference = reference  # the user's benchmark and factors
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
        verdict = assess([self.records], recorded=self.recorded, reference=self.reference)
        return with_rl_added(verdict, measure_rl_added([self], self.forecast_result))

    @cached_property
    def forecast_result(self) -> "BacktestResult | None":
        """The backtest of the rule that trades the policy's forecast without RL, or None if it has no forecast.

        The rule trades under all of the policy's settings, stops included, so that the difference is what RL added.
        """
        actor = self.records[0].actor
        rule = actor.forecast_rule if actor else None
        if rule is None:
            return None
        try:
            return build_result([run_actor(record.span, rule) for record in self.records])
        except InputError:  # Its equity overflowed, which must not cost the policy its result.
            return None

    @cached_property
    def equity(self) -> pd.Series:
        """The equity at each close. A symbol waits in cash before its first bar, and keeps its last value after."""
        return pd.Series(self.equity_values, stamps(self.times), name="equity", copy=False)

    @property
    def times(self) -> np.ndarray:
        """The time of each bar of `equity`, in nanoseconds since 1970 UTC."""
        return self._combined.times

    @cached_property
    def equity_values(self) -> np.ndarray:
        """The values of `equity`, as an array."""
        return self._combined.equity(self.records)

    @cached_property
    def excess_equity(self) -> np.ndarray:
        """The equity at each close, divided by the growth of cash at the risk-free rate."""
        if not self._earns_interest:
            return self.equity_values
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
        return next(table_parts(self.records, SymbolTables.trades))

    @cached_property
    def fills(self) -> pd.DataFrame:
        """A row for each order, resize and forced exit, with its units, price and costs."""
        return next(table_parts(self.records, SymbolTables.fills))

    @cached_property
    def history(self) -> pd.DataFrame:
        """A DataFrame of equity, position, close, reward and decision, with a row for each symbol and bar.

        With several symbols or a portfolio, rows for the overall equity follow, under the symbol "(total)".
        """
        return pd.concat(self._history_parts(), ignore_index=True)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The return, risk, trading and cost figures, with each symbol's own under `symbols`."""
        return separate_accounts_metrics(self.records, self._combined) | self._tracking_metrics()

    @cached_property
    def provenance(self) -> Provenance:
        """What produced this result: the bars' hash, the costs and settings, and the command that repeats it."""
        return self.call.provenance(self)

    def capacity(self, cash: Iterable[float] | float | None = None, impact: float = DEFAULT_IMPACT) -> pd.DataFrame:
        """Return how the result changes with the starting cash, once orders move the price against themselves.

        The same decisions are replayed at each amount. An order of q units pays a fraction of its price that is
        `impact` × volatility × √(q / volume), with the symbol's recent volatility over one bar and the last bar's
        volume. That replaces any `impact_bps`, and all the other costs stay.

        Args:
            cash: The amounts to try. By default, they are the backtest's own and each power of ten from 1e4 to 1e10.
            impact: The cost of an order as large as the bar's volume, in volatilities.

        Returns:
            A DataFrame indexed by starting cash, with the columns `sharpe`, `cagr` and `max_drawdown`. If
            `max_volume_share` is set, `cut_orders` counts the orders that did not fill in full.
        """
        table = capacity_table([self.records], cash, impact)
        for caveat in capacity_caveats(table, self.records):
            notify(caveat)
        return table

    def save(self, folder: str | Path) -> None:
        """Write the result into a folder, with its report.html.

        The other files are equity.parquet, trades.parquet, fills.parquet, metrics.json and provenance.json. The last
        holds the settings, the hash of the bars, the verdict and the command that repeats the backtest. A portfolio
        also has risk.parquet and risk_shares.parquet.
        """
        folder = Path(folder).expanduser()
        check_not_a_run(folder)
        report = self.call.report(self)
        actor = self.records[0].actor
        facts = BacktestFacts(self.provenance, self.assessment, actor.seen if actor else (), self.call.notices)
        write_result(self, folder, report, facts)

    @property
    def _earns_interest(self) -> bool:
        return self.records[0].span.earns_interest

    @property
    def _has_total(self) -> bool:
        """Whether `history` needs extra rows for the overall equity, because no single symbol's rows show it."""
        return len(self.records) > 1

    def _history_parts(self, rows_per_part: float = math.inf) -> Iterator[pd.DataFrame]:
        """Yield the rows of `history` in parts of whole symbols, which all have the same columns."""
        excess = {EXCESS: self.excess_equity} if self._earns_interest else {}
        own_excess = dict.fromkeys(excess, np.nan) if self._has_total else excess
        columns: list[str] = []
        for part in table_parts(self.records, SymbolTables.history, rows_per_part):
            columns = [*part.columns, *excess]
            yield part.assign(**own_excess) if own_excess else part
        if self._has_total:
            total = self.equity.reset_index().assign(
                symbol=self._total_name(), reward=np.r_[self.rewards, np.nan], **excess
            )
            yield total.reindex(columns=columns)

    def _tracking_metrics(self) -> dict[str, Any]:
        """Return the tracking error and the information ratio, or {} if there is no benchmark."""
        if self.reference is None or self.reference.benchmark is None:
            return {}
        tracking = self.reference.tracking(self.records)
        return {name: tracking[name] for name in ("tracking_error", "information_ratio")}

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

    def __str__(self) -> str:
        risk = shown_risk(self)
        return text.backtest_summary(self.provenance.policy_name, self.metrics, self.assessment, risk and risk.summary)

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
        return portfolio_metrics(record) | self._tracking_metrics()

    @property
    def risk(self) -> pd.DataFrame:
        """The portfolio's yearly volatility and its beta to the market at each close, predicted and realised.

        The columns are `predicted_volatility`, `predicted_beta`, `realised_volatility` and `realised_beta`. The
        predictions are the risk model's, for the weights held at that close. The realised figures cover the last 60
        bars, or the last 28 days if that is longer.
        """
        return self._risk.by_time

    @property
    def risk_shares(self) -> pd.DataFrame:
        """Each symbol's share of the predicted variance at each close, as a table of times by symbols.

        A row adds up to 1, unless nothing is held. A position that hedges the others has a negative share.
        """
        return self._risk.shares

    @cached_property
    def _risk(self) -> PortfolioRisk:
        return PortfolioRisk.of(self.records[0])

    @property
    def _has_total(self) -> bool:
        return True


def shown_risk(result: BacktestResult) -> PortfolioRisk | None:
    """Return the risk to print, save and report, or None unless this is a portfolio whose risk is quick to measure."""
    return result._risk if isinstance(result, PortfolioResult) and is_quick_to_measure(result.records[0]) else None


def measure_rl_added(agent_seeds: Sequence[BacktestResult], rule: BacktestResult | None) -> RlAdded | None:
    """Return what an agent's backtests gained over that of its forecast's rule, or None if there is no such rule."""
    if rule is None:
        return None
    curves = [result.excess_equity for result in agent_seeds]
    return RlAdded.measure(curves, rule.excess_equity, rule.metrics["periods_per_year"], rule.has_fixed_size)


def build_result(records: Sequence[Record], reference: Reference | None = None) -> BacktestResult:
    """Wrap raw backtest records in the object that gives the user their tables, metrics and verdict.

    There is one record for each symbol's account, or a single one for a portfolio.
    """
    kind = PortfolioResult if records[0].simulation.settings.portfolio else BacktestResult
    return kind(records, reference)


def write_result(
    result: BacktestResult, folder: Path, report: "Report | None" = None, facts: BacktestFacts | None = None
) -> None:
    """Write a result's tables and metrics into a folder, with its report and its provenance.json if they are given.

    An earlier backtest there, with its report, is replaced only once all of this one is written.
    """
    _ = result.rewards  # The page and the history both read these, and they can be computed only once.
    tables: list[Iterable[pd.DataFrame]] = [
        result._history_parts(ROWS_PER_PART),
        [result.trades],
        table_parts(result.records, SymbolTables.fills, ROWS_PER_PART),
    ]
    risk = shown_risk(result)
    if risk is not None:
        tables += [[risk.by_time.reset_index()], [risk.shares_table()]]
    # The metrics come first, as they mark the folder as a backtest's.
    with together(folder, SAVED_FILES) as (metrics_path, *table_paths, facts_path, report_path):
        metrics_path.write_bytes(as_json(result.metrics))
        if facts is not None:
            facts_path.write_bytes(as_json(facts.plain()))
        jobs = [] if report is None else [partial(_write_page, report, report_path)]
        jobs += [partial(_write_table, parts, path) for parts, path in zip(tables, table_paths, strict=False)]
        is_large = sum(record.decisions.size for record in result.records) > ROWS_PER_PART
        threads.for_each(operator.call, jobs, max_threads=None if is_large else 1)


def _write_table(parts: Iterable[pd.DataFrame], path: Path) -> None:
    parts_to_parquet(parts, path, {"format_version": FORMAT_VERSION})


def _write_page(report: "Report", path: Path) -> None:
    from tradesim.report import render

    path.write_bytes(render(report))


def check_not_a_run(folder: Path) -> None:
    """Raise `InputError` if writing a backtest into this folder would replace anything but an earlier backtest."""
    possible_runs = (path.parent if path.name == runs.TEST else path for path in (folder, folder.resolve()))
    if any((run / runs.MANIFEST).exists() for run in possible_runs):
        raise InputError(f"{folder} belongs to a run, whose own results would be replaced. Choose another --out.")
    taken = [name for name in SAVED_FILES if (folder / name).exists()]
    if taken and not holds_backtest(folder):
        raise InputError(f"{folder / taken[0]} is not from a backtest, and would be replaced. Choose another --out.")
