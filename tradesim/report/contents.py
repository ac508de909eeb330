"""The data from which a report is drawn. To add a section to the page, add an `Exhibit` to a `Report`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from enum import Enum
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from tradesim.market.settings import find_zone


class Chapter(Enum):
    """The parts of the page that hold tables and small charts, in order, each with its heading."""

    DEPLOYMENT = "Deployment"
    RETURNS = "Returns"
    RISK = "Risk"
    TRADING = "Trading"
    LEARNING = "Learning"


class Headline(NamedTuple):
    """A figure that is shown large below the verdict, such as ("Sharpe ratio", "0.84", "buy-and-hold: 0.61")."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Exhibit:
    """A table with a heading, which becomes one section of the page. An empty table is left out.

    A column named "symbol" links each row to that symbol's price chart.
    """

    heading: str
    table: pd.DataFrame
    note: str = ""  # says how to read the table
    chapter: Chapter = Chapter.RETURNS
    # The title and number format of each column that `tables.COLUMNS` lacks, such as {"beta": ("Beta", ".2f")}.
    formats: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    curve: pd.Series | None = None  # is drawn above the table, and the names of it and its index label the axes
    zoom: tuple[str, str] | None = None  # two columns of times; each row gets a button that zooms to them
    is_ranking: bool = False  # A long ranking shows its first and last rows at first, and any other table its first.


class SymbolRows(Protocol):
    """One symbol's rows of equity.parquet and fills.parquet, which are too many to hold at once in a large portfolio.

    Times are nanoseconds since 1970 UTC.
    """

    @property
    def name(self) -> str:
        """The symbol."""

    @property
    def times(self) -> np.ndarray:
        """The time of each bar."""

    @property
    def equity(self) -> np.ndarray:
        """The starting cash plus the symbol's profit, at each close."""

    @property
    def closes(self) -> np.ndarray:
        """The close of each bar."""

    @property
    def positions(self) -> np.ndarray:
        """The position at each close."""

    @property
    def fill_bars(self) -> np.ndarray:
        """The number of the bar in which each fill was made."""

    @property
    def reason_names(self) -> Sequence[str]:
        """The words for which the numbers in the fills' column `reason` stand."""

    def history(self, rows: np.ndarray) -> Mapping[str, np.ndarray]:
        """Return the columns of these bars, by name."""

    def fills(self, rows: np.ndarray) -> Mapping[str, np.ndarray]:
        """Return the columns of these fills, by name."""


def _as_fraction(bps: float) -> float:
    """Return basis points as a fraction, which is their return a year if a bar lasts a year."""
    return bps / 1e4


@dataclass(frozen=True)
class Report:
    """All the data of one HTML report. Whatever is absent or empty is left off the page.

    Each curve is a Series of equity, indexed by UTC timestamps.
    """

    title: str
    subtitle: str = ""
    verdict: Mapping[str, Any] | None = None  # with the keys verdict, summary and reasons
    headlines: Sequence[Headline] = ()
    warnings: Sequence[str] = ()
    # What produced the result: for each heading, such as "Costs", some labels and their text.
    provenance: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    exhibits: Sequence[Exhibit] = ()

    name: str = "policy"  # the name of the main curve
    metrics: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # of the policy and baselines, by name
    descriptions: Mapping[str, str] = field(default_factory=dict)  # what each of those does, in a line
    metrics_note: str = ""

    zone: str | None = None  # the time zone in which all times are shown; None is UTC
    # It turns basis points a bar into a return a year. It is None if the bars are too few for that.
    yearly_return: Callable[[float], float] | None = _as_fraction
    accounts: int = 1  # the number of separate accounts of which each curve is the mean
    equity: pd.Series | None = None  # the main curve, whose times are the time axis
    baselines: Mapping[str, pd.Series] = field(default_factory=dict)  # at the same times
    seeds: Sequence[pd.Series] = ()  # at the same times; they are drawn faintly behind the main curve
    averaged: Mapping[str, int] = field(default_factory=dict)  # for each curve that is a mean over seeds, their number
    periods: pd.DataFrame | None = None  # name, start, end: the periods that are shaded

    # What one backtest held and traded. With several seeds, it is the first seed's.
    symbols: Sequence[SymbolRows] = ()
    positions_are_weights: bool = False  # as in a portfolio; otherwise a position is the target that is held
    ranking: Sequence[str] = ()  # the symbols, from the most profitable to the least
    exposure: pd.DataFrame | None = None  # gross, net and turnover as fractions of equity, at the main curve's times
    risk: pd.DataFrame | None = None  # as in a portfolio's risk.parquet, at the main curve's times
    positions: pd.DataFrame | None = None  # of the symbols that matter most, at the main curve's times

    # timestamp, holder, share: a policy's share of the capital, from 0 to 1, which lasts until its next row
    allocation: pd.DataFrame | None = None
    events: pd.DataFrame | None = None  # timestamp, kind, version, reason

    in_sample: Mapping[str, pd.Series] = field(default_factory=dict)  # the policy on bars that it learned from
    spread: pd.DataFrame | None = None  # fold, seed, total_return
    log: pd.DataFrame | None = None  # training's log lines; a `run` column tells several runs apart
    remarks: Sequence[str] = ()  # sentences that describe what the policy does
    # How much its decisions depend on each feature, from 0 to 1. The name of the Series says how that was measured.
    dependence: pd.Series | None = None
    responses: Mapping[str, pd.Series] = field(default_factory=dict)  # the mean position, by a feature's level

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, pd.DataFrame | pd.Series) and value.empty:
                object.__setattr__(self, name, None)

    @property
    def clock(self) -> tzinfo:
        """The time zone in which all times are shown."""
        return find_zone(self.zone or "UTC") or UTC


def nanoseconds(times: Any) -> np.ndarray:
    """Return a column or an index of timestamps as nanoseconds since 1970 UTC."""
    return pd.DatetimeIndex(times).as_unit("ns").asi8
