"""A batch of new bars as arrays for the trading loop, with the arrays in which the loop records its results."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tradesim.engine import MarketSettings, Simulation, record_type
from tradesim.errors import Notice
from tradesim.market import OHLCV, Layout, Panel, stamps
from tradesim.policies import Policy
from tradesim_agents.online.broker import Statement
from tradesim_agents.online.history import History
from tradesim_agents.online.own_code import StrategyWeights
from tradesim_agents.online.types import BOOK, GUARD_NAMES, HOLDERS, MAX_POLICIES, ROLE_NAMES, Array, Role


class HolderEntry(NamedTuple):
    """One account's return and closing equity in one bar, with its policy's version, role and share of capital.

    A holder is a deployed policy, which trades a notional account, or the book, which has the capital.
    """

    settled: int  # 1 if the account traded through the bar, until that is written to the event log
    decided_at: int  # the time of the decision that the bar carried out
    log_return: float  # over cash
    earned: float  # in the book's entry: production's log return
    decided: int  # 1 if it decided at the close, until that is written to the event log
    version: int
    role: int
    share: float
    equity: float  # at the close


class Decision(NamedTuple):
    """The action and target position that a policy, or the book, chose for one symbol at a bar's close."""

    action: float  # the policy's output
    probability: float  # of that action
    guard: int  # the `Guard` that acted
    target: float  # as it is handed to the broker. In a portfolio, NaN keeps the position
    shown_target: float  # as users see it. In a portfolio it is the weight, within the limits on weights
    units: float  # held at the close, adjusted for dividends and splits


class BatchArrays(NamedTuple):
    """The arrays through which the compiled trading loop reads a group of new bars and records its results.

    The results are each account's statements, returns, decisions and observed account features.
    """

    bars: Array  # (bars,) NewBar, in time order
    stale: Array  # (bars, legs) bool
    statements: Statement  # with the leading axes (bars, HOLDERS)
    entries: Array  # (bars, HOLDERS) HolderEntry
    decisions: Array  # (bars, HOLDERS, legs) Decision
    account_features: Array  # (bars, MAX_POLICIES, legs, features) float32, as each policy observed them


def simulate(panel: Panel, market: MarketSettings, layout: Layout | None, open_ended: bool = False) -> Simulation:
    """Build a `Simulation` of a panel of bars, and suppress its notices, which would repeat with every batch.

    `open_ended` says that more bars may come, so a portfolio's symbol whose bars stop is not treated as delisted.
    """
    with warnings.catch_warnings(action="ignore", category=Notice):
        return Simulation.build(panel, market, layout, math.inf if open_ended else 0)


class MarketSlice:
    """A `Simulation` of part of the bar history, which also provides the features as each policy observes them.

    `stops` maps each symbol to the row of its history at which the slice ends (exclusive).
    """

    def __init__(self, simulation: Simulation, history: History, stops: dict[str, int]) -> None:
        self.simulation = simulation
        self.panel = simulation.panel
        self.history = history
        self.stops = stops
        self._offsets = {
            name: stop - stops[name] for name, stop in zip(self.panel.symbols, self.panel.bounds[1:], strict=True)
        }
        self.strategy_targets = np.zeros(0)  # for each row, if a strategy trades each symbol in its own account
        self.strategy_weights: StrategyWeights | None = None  # if a strategy trades a portfolio
        self._views: dict[Policy, Simulation] = {}

    def panel_row(self, symbol: str, history_row: int) -> int:
        """Convert a bar's index in a symbol's full history into its row in this slice's table of all symbols' bars."""
        return self._offsets[symbol] + history_row

    def observed_by(self, policy: Policy | None) -> Simulation:
        """Return the simulation with the features selected and scaled as this policy expects, or unscaled for None."""
        if policy is None:
            return self.simulation
        if policy not in self._views:
            features = self._features(policy.layout)
            if policy.layout.scaling is not None:
                policy.layout.scaling.apply(features)
            self._views[policy] = self.simulation.with_layout(policy.layout).with_features(features)
        return self._views[policy]

    def trading_times(self, rows: np.ndarray) -> np.ndarray:
        """Return the timestamp, in nanoseconds, under which the bar in each of these rows of the price table is traded.

        It is the bar's own time or, in a portfolio, the matching time on the calendar that all the symbols share.
        """
        return self.panel.times[rows]

    @cached_property
    def logged_features(self) -> np.ndarray:
        """Return the unscaled values, as (bars, features), of the market features that are logged with decisions."""
        return self._features(self.history.layout)

    @cached_property
    def received_bars(self) -> np.ndarray:
        """Return each row's open, high, low, close and volume as they were received, before any adjustment."""
        parts = []
        for name, rows in zip(self.panel.symbols, self.panel.slices(), strict=True):
            stop = self.stops[name]
            parts.append(self.history.series[name].values[stop - (rows.stop - rows.start) : stop, : len(OHLCV)])
        return np.concatenate(parts)

    @cached_property
    def price_factors(self) -> np.ndarray:
        """Return, for each row, the price adjusted for dividends, splits and rolls, divided by the unadjusted price."""
        rows = [np.arange(each.start, each.stop) for each in self.panel.slices()]
        return np.concatenate([self.simulation.price_factors(symbol, each) for symbol, each in enumerate(rows)])

    def _features(self, layout: Layout) -> np.ndarray:
        """Return a new (rows, features) array of the unscaled values of the feature columns that `layout` lists."""
        simulation = self.simulation
        assert simulation.layout is not None
        if not set(layout.columns) <= set(simulation.layout.columns):
            unscaled = replace(layout, scaling=None, forecast=None)
            return simulate(self.panel, simulation.settings, unscaled).market.features.copy()
        columns = [simulation.layout.columns.index(name) for name in layout.columns]
        return simulation.market.features.take(columns, axis=1)


class Batch:
    """Bars that are traded in one database transaction, and the resulting decisions and fills.

    Args:
        bars: The `NewBar` records, in time order.
        rows: The panel row of the latest bar of each symbol in the account, as (bars, symbols). It is −1 while the
            symbol cannot be held.
        rows_before: Like `rows`, but as of the account's previous bar.
        stale: Whether each symbol's latest bar is stale: repeated, late, or the first after an outage.
    """

    def __init__(
        self, market: MarketSlice, bars: np.ndarray, rows: np.ndarray, rows_before: np.ndarray, stale: np.ndarray
    ) -> None:
        self.market = market
        self.panel = market.panel
        self.rows = rows
        self.rows_before = rows_before
        self.journalled = 0  # how many of the bars have their statements in the journal
        count, legs = rows.shape
        features = len(market.history.layout.account)
        self.arrays = BatchArrays(
            bars=bars,
            stale=stale,
            statements=Statement.blank(legs, (count, HOLDERS)),
            entries=np.zeros((count, HOLDERS), record_type(HolderEntry)),
            decisions=np.zeros((count, HOLDERS, legs), record_type(Decision)),
            account_features=np.zeros((count, MAX_POLICIES, legs, features), np.float32),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def symbols(self, bars: np.ndarray, legs: np.ndarray) -> np.ndarray:
        """Return the symbol's name for each pair of a bar's index in the batch and a symbol's index in its account."""
        return np.array(self.panel.symbols, object)[self.arrays.bars["symbol"][bars] + legs]

    def traded_rows(self) -> dict[int, range]:
        """Return, by symbol index, the rows of the price table (the panel) at which this batch makes decisions."""
        rows = np.unique(self.rows[self.rows >= 0])
        by_symbol = np.split(rows, rows.searchsorted(self.panel.bounds[1:-1]))
        return {symbol: range(each[0], each[-1] + 1) for symbol, each in enumerate(by_symbol) if len(each)}

    def observations(self, bars: np.ndarray, holders: np.ndarray, legs: np.ndarray) -> np.ndarray:
        """Return the policies' observations as float32 rows, unscaled and laid out as an env returns them.

        The three arrays give each row's bar in the batch, deployed policy (`holders`) and symbol (`legs`), as indices.
        """
        features = self.market.logged_features
        window = self.market.history.layout.window
        windows = features[self.rows[bars, legs][:, None] + np.arange(1 - window, 1)]
        flattened = windows.reshape(len(bars), window * features.shape[1])
        return np.c_[flattened, self.arrays.account_features[bars, holders, legs]].astype("<f4")

    def decisions(self) -> Iterator[dict[str, Any]]:
        """Yield a dict that reports the trading decision for each bar and symbol.

        It has the target position sent to the broker, any guardrail that acted, the close, the units held, the equity,
        and the target that each deployed policy chose.
        """
        bars, legs = np.nonzero(self.rows >= 0)
        rows = self.rows[bars, legs]
        factors = self.market.price_factors[rows]
        entries = self.arrays.entries[bars]
        decisions = self.arrays.decisions[bars, :, legs]
        is_reported = entries["role"] == Role.PRODUCTION
        is_reported[:, BOOK] = True
        targets = decisions["shown_target"].astype(object)
        targets[np.isnan(decisions["shown_target"])] = None
        guards = (decisions["guard"] * is_reported).max(axis=1)

        for timestamp, symbol, holder_targets, guard, close, units, equity, policies in zip(
            stamps(self.arrays.bars["time"][bars]),
            self.symbols(bars, legs),
            targets.tolist(),
            guards.tolist(),
            (self.panel.column("close")[rows] / factors).tolist(),
            (decisions["units"][:, BOOK] * factors).tolist(),
            entries["equity"][:, BOOK].tolist(),
            entries[["version", "role", "share"]][:, :BOOK].tolist(),
            strict=True,
        ):
            yield {
                "timestamp": timestamp.isoformat(),
                "symbol": symbol,
                "target": holder_targets[BOOK],
                "guard": GUARD_NAMES[guard] or None,
                "close": close,
                "units": units,
                "equity": equity,
                "policies": [
                    {"version": version, "role": ROLE_NAMES[role], "share": share, "target": holder_targets[holder]}
                    for holder, (version, role, share) in enumerate(policies)
                    if role != Role.VACANT
                ],
            }
