"""Some new bars made ready for the kernel, and what the kernel wrote about them."""

import math
import time
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tradesim.backtesting.fills import FILL_DTYPE
from tradesim.engine.batch import GOLDEN, split_mix
from tradesim.engine.packing import rule_table
from tradesim.engine.reward import TERMS
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Group, Market, record_type
from tradesim.engine.variants import variant_of
from tradesim.errors import Notice
from tradesim.market.features import Layout
from tradesim.market.panel import Panel
from tradesim.market.periods import Period, stamps
from tradesim.policies.policy import Policy
from tradesim_agents.online.book.history import History
from tradesim_agents.online.book.records import BOOK, GUARDS, ROLES, SLEEVES, Arrival, Blotter, LogRow
from tradesim_agents.online.book.staleness import stale
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.settings import OnlineSettings


def simulate(panel: Panel, market: MarketSettings, layout: Layout | None, open_ended: bool = False) -> Simulation:
    """Of a slice of the history. Its notices would be repeated for every slice."""
    with warnings.catch_warnings(action="ignore", category=Notice):
        return Simulation.build(panel, market, layout, math.inf if open_ended else 0)


def book_settings(market: MarketSettings) -> MarketSettings:
    """The no-trade band has already acted on each policy's target, and must not swallow a small share's."""
    return market.model_copy(update={"no_trade_band": 0.0})


def choices(market: MarketSettings) -> np.ndarray:
    """The actions that an explorer draws from."""
    positions = np.array(market.positions, float)
    return positions if market.action_type == "continuous" else np.arange(len(positions), dtype=float)


class BarBatch:
    """`new` holds the rows just added to the history, by symbol in sorted order."""

    def __init__(
        self,
        history: History,
        new: dict[str, range],
        state: LoopState,
        settings: OnlineSettings,
        market: MarketSettings,
    ) -> None:
        self.panel, self.values = history.panel(new.items())
        self.new, self._markets = new, dict[Policy, Market]()
        self.offsets = [stop - rows.stop for stop, rows in zip(self.panel.bounds[1:], new.values(), strict=True)]
        self.written = 0  # arrivals that are in the registry

        arrivals = np.zeros(0, record_type(Arrival))
        # While a feature has yet to get its first value, every symbol is still warming up.
        if not any(np.isnan(self.panel.column(name)).all() for name in history.user_features):
            self.simulation = simulate(self.panel, market, history.layout)
            arrivals = np.concatenate([self._arrivals(history, at, state, settings) for at in range(len(new))])
        self.book_rules = rule_table(self.panel, book_settings(market))
        self.blotter = Blotter(
            arrivals[np.argsort(arrivals["time"], kind="stable")],
            variant_of(self.book_rules, history.layout.account, market),
            choices(market),
            np.zeros((len(self.panel), SLEEVES + 1), record_type(LogRow)),
            np.zeros((SLEEVES + 1, 2, len(TERMS), len(self.panel))),
            np.zeros((SLEEVES + 1, len(self.panel))),
            np.zeros((len(self.panel), SLEEVES, len(history.layout.account)), np.float32),
            np.zeros((len(arrivals), 3), FILL_DTYPE),
        )

    def market(self, policy: Policy | None) -> Market:
        """As this policy sees it, with its own scaling, trend features and forecast."""
        simulation = self.simulation
        if policy is None or policy.layout.scaling is None:
            return simulation.market
        if policy not in self._markets:
            assert simulation.layout is not None
            if policy.layout.names != simulation.layout.names:
                simulation = simulate(
                    self.panel, simulation.settings, replace(policy.layout, scaling=None, forecast=None)
                )
            policy.layout.scaling.apply(features := simulation.market.features.copy())
            self._markets[policy] = simulation.market._replace(
                features=features, forecast=policy.layout.forecasts(features)
            )
        return self._markets[policy]

    def traded(self) -> dict[int, range]:
        """The panel's rows that are decided on, by symbol."""
        arrivals = self.blotter.arrivals
        rows = {int(symbol): arrivals["row"][arrivals["symbol"] == symbol] for symbol in np.unique(arrivals["symbol"])}
        return {symbol: range(symbol_rows[0], symbol_rows[-1] + 1) for symbol, symbol_rows in rows.items()}

    def names(self, rows: np.ndarray) -> list[str]:
        return [self.panel.symbols[at] for at in (np.searchsorted(self.panel.bounds, rows, "right") - 1).tolist()]

    def factors(self, rows: np.ndarray) -> np.ndarray:
        """As `Simulation.factors`. The symbols of a feed all have the same columns."""
        return self.panel.factors[rows] if (self.book_rules["groups"] & Group.EVENTS).any() else np.ones(len(rows))

    def observations(self, rows: np.ndarray, sleeves: np.ndarray) -> np.ndarray:
        """Before a policy's own scaling, as an env gives them."""
        features, window = self.simulation.market.features, self.simulation.settings.window
        seen = features[rows[:, None] + np.arange(1 - window, 1)].reshape(len(rows), window * features.shape[1])
        return np.c_[seen, self.blotter.accounts[rows, sleeves]].astype("<f4")

    def decisions(self) -> Iterator[dict[str, Any]]:
        """What a broker bridge reads."""
        rows = self.blotter.arrivals["row"]
        book, sleeves = self.blotter.steps[rows, BOOK], self.blotter.steps[rows, :SLEEVES]
        for when, name, close, (target, guard, units, equity), policies in zip(
            stamps(self.panel.times[rows]),
            self.names(rows),
            (self.panel.column("close")[rows] / self.factors(rows)).tolist(),
            book[["target", "guard", "units", "equity"]].tolist(),
            sleeves[["version", "role", "share", "target"]].tolist(),
            strict=True,
        ):
            yield {
                "timestamp": when.isoformat(),
                "symbol": name,
                "target": target,
                "guard": GUARDS[guard] or None,
                "close": close,
                "units": units,
                "equity": equity,
                "policies": [
                    {"version": version, "role": ROLES[role], "share": share, "target": wish}
                    for version, role, share, wish in policies
                    if role
                ],
            }

    def _arrivals(self, history: History, symbol: int, state: LoopState, settings: OnlineSettings) -> np.ndarray:
        name = self.panel.symbols[symbol]
        series, new, bar_ns = history.series[name], self.new[name], state.bar_ns
        arrivals, times = np.zeros(len(new), record_type(Arrival)), series.times[new.start : new.stop]
        arrivals["time"], arrivals["row"] = times, np.array(new) + self.offsets[symbol]
        arrivals["symbol"], arrivals["account"] = symbol, state.symbols.index(name)
        arrivals["draw"] = _uniform(times, zlib.crc32(f"{settings.seed} {name}".encode()))
        others = (other.times[0] for other in history.series.values() if other is not series)
        arrivals["alone"] = times <= min(others, default=Period.end)

        doubtful = stale(series, new, bar_ns, settings.guard.stale_bars)
        if settings.follow and settings.guard.max_delay_seconds:
            doubtful |= time.time() - (times + bar_ns) / 1e9 > settings.guard.max_delay_seconds
        if not settings.frozen:
            # The gates have already seen other symbols' later bars.
            doubtful |= times < state.clock["time"]
        arrivals["stale"] = doubtful
        start = Period.from_settings(settings).local(self.panel.zones[symbol]).start
        return arrivals[(arrivals["row"] >= self.simulation.ready[symbol]) & (times >= start)]


def _uniform(times: np.ndarray, key: int) -> np.ndarray:
    """From each bar's time, so that a draw depends on no draw before it."""
    return (split_mix(times.astype(np.uint64) + np.uint64(key * GOLDEN % 2**64)) >> 11) / 2.0**53
