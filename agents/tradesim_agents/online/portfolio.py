"""Paper-trades a portfolio's policy, frozen. The registry keeps the bars, and the account follows from them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.episode import PortfolioEpisode
from tradesim.backtesting.record import Record
from tradesim.backtesting.spans import PortfolioSpan
from tradesim.engine.portfolio.weights import weights_of
from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, period_numbers, stamp, trading_days
from tradesim.market.reading.feed import BarArrays
from tradesim.market.schedule import PATTERN_WEEKS, WEEK_NS
from tradesim.market.schedule_settings import MONTHS_TO_END
from tradesim_agents.online.book.batch import simulate
from tradesim_agents.online.book.history import total_losses
from tradesim_agents.online.book.records import ROLES, Role
from tradesim_agents.online.book.state import NEVER, LoopState
from tradesim_agents.online.intake import Intake
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store import journal
from tradesim_agents.online.store.registry import Registry

PATIENCE = 10  # times without a bar, after which a symbol is no longer waited for
RECENT_BARS = 250  # that tell which date a stamp stands for


class Rebalances(NamedTuple):
    replay: Record
    targets: np.ndarray  # (slots, symbols), at the last close too
    first: int  # of the slots that are new
    version: int

    @property
    def panel(self) -> Panel:
        return self.replay.simulation.panel

    def traded(self) -> dict[int, range]:
        latest = enumerate(self.replay.simulation.market.rows[self.replay.rows[self.first :]].T)
        return {symbol: range(rows[0], rows[-1] + 1) for symbol, all_ in latest if len(rows := all_[all_ >= 0])}

    def decisions(self) -> Iterator[dict[str, Any]]:
        """A target is the weight to hold from the next open, within the limits. It is null between rebalances."""
        replay, simulation = self.replay, self.replay.simulation
        for step in range(self.first, len(replay.rows)):
            weights = weights_of(simulation.variant, simulation.market, replay.rows[step], self.targets[step])
            for symbol in np.flatnonzero(simulation.market.rows[replay.rows[step]] >= 0):
                target = None if np.isnan(weights[symbol]) else float(weights[symbol])
                row = simulation.market.rows[replay.rows[step], symbol]
                (factor,) = simulation.price_factors(int(symbol), np.array([row]))
                yield {
                    "timestamp": stamp(replay.times[step]).isoformat(),
                    "symbol": self.panel.symbols[symbol],
                    "target": target,
                    "guard": None,
                    "close": float(simulation.market.bars["close"][row] / factor),
                    "units": float(replay.holdings[step, symbol] * factor),
                    "equity": float(replay.equity[step]),
                    "policies": [
                        {"version": self.version, "role": ROLES[Role.PRODUCTION], "share": 1.0, "target": target}
                    ],
                }


class PortfolioTrader(Intake):
    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings, open_ended: bool) -> None:
        """Unless it is `open_ended`, the bars that it is given are all that there will ever be."""
        super().__init__(registry, state, settings)
        self.open_ended, self.version = open_ended, int(self.router.version(Role.PRODUCTION) or 0)
        self.policy = registry.load(self.version)
        self.replay: PortfolioEpisode | None = None  # the latest stretch of the one episode
        self.closed, self.decided = NEVER, dict[str, int]()  # the last key decided on, and each symbol's bars up to it
        self.elapsed = 0  # steps of the episode so far
        self.heard: dict[str, int] = {}  # each symbol's latest key among the bars that came too late
        if self.history.series:
            self._decide()

    def take(self, bars: pd.DataFrame) -> Iterator[Rebalances]:
        admitted = {name: self._timely(name, new) for name, new in self.validator.validate(bars).items()}
        if admitted := {name: new for name, new in admitted.items() if len(new.times)}:
            with self.registry.transaction(self.state):
                for name, new in admitted.items():
                    self.state.admit(name)
                    self.history.extend(name, *new)
                    journal.add_bars(self.registry, name, *new)
                rebalances = self._decide()
            yield from filter(None, [rebalances])

    def whole(self) -> Simulation:
        """Of all the bars that have been decided on."""
        return self._simulate({name: range(count) for name, count in self.decided.items()})

    def _simulate(self, rows: dict[str, range]) -> Simulation:
        return simulate(self.history.panel(sorted(rows.items()))[0], self.market, self.policy.layout, self.open_ended)

    def _keys(self, name: str, times: np.ndarray) -> np.ndarray:
        """Equal for the bars that meet."""
        if self.state.bar_ns < 0.9 * DAY_NS:
            return times
        known = self.history.series[name].times[-RECENT_BARS:] if name in self.history.series else times[:0]
        return period_numbers(
            trading_days(np.r_[known, times], self.state.zones[name])[len(known) :], self.state.bar_ns
        )

    def _timely(self, name: str, new: BarArrays) -> BarArrays:
        """A decision that has been made cannot learn of another bar."""
        keys = self._keys(name, new.times)
        if total_losses(new.values).any() and keys[-1] <= self.closed:  # a loss counts however late it is known
            return BarArrays(np.array([self.state.clock["time"] + self.state.bar_ns]), new.values[-1:])
        if late := np.count_nonzero(keys <= self.closed):
            self.heard[name] = keys[late - 1]  # so that its next bar is waited for
            message = f"Skipped {late:,} bars of {name} from {stamp(new.times[0])}: the portfolio had decided (late)."
            self.faults.skip("late", int(late), message)
        return BarArrays(new.times[late:], new.values[late:])

    def _decide(self) -> Rebalances | None:
        """On every time whose bars are all there, or that a later bar has followed."""
        starts = {name: max(self.decided.get(name, 0) - PATIENCE, 0) for name in self.history.series}
        keys = {name: self._keys(name, series.times[starts[name] :]) for name, series in self.history.series.items()}
        recent = np.unique(np.concatenate(list(keys.values())))[-PATIENCE:]
        latest = self.heard | {name: max(each[-1], self.heard.get(name, NEVER)) for name, each in keys.items()}
        lost = {name for name, series in self.history.series.items() if total_losses(series.values[-1:]).any()}
        waits = self.open_ended and any(recent[0] <= latest[name] < recent[-1] for name in latest.keys() - lost)
        if (closed := recent[-2] if waits else recent[-1]) <= self.closed:
            return None
        stops = {name: starts[name] + int(each.searchsorted(closed, "right")) for name, each in keys.items()}
        rows = {name: range(self._first_needed(name), stop) for name, stop in stops.items()}
        if any(np.isnan(self.history.panel(rows.items())[0].column(name)).all() for name in self.history.user_features):
            return None
        simulation, earlier = self._simulate(rows), self.replay
        if earlier:
            self._keep_features(earlier.span.simulation, simulation, stops)
        times, listed = simulation.panel.calendar.times, (simulation.market.rows >= 0).any(axis=1)
        begun = listed & (
            times >= (earlier.span.times[-1] if earlier else self.period.local(simulation.panel.zone).start)
        )
        if not begun.any():
            return None

        span = PortfolioSpan(simulation, 0, range(int(begun.argmax()), len(times)))
        self.replay = episode = PortfolioEpisode(span, True, span.due(self.elapsed))
        self.elapsed += len(span.rows) - 1
        if earlier:
            episode.take_over(earlier)
        latest_decision = episode.decide(self.policy)
        record = episode.finish()
        self.closed, self.decided, self.state.clock["time"] = closed, stops, times[-1]
        return Rebalances(
            record, np.r_[record.decisions, latest_decision[None]], int(earlier is not None), self.version
        )

    def _first_needed(self, name: str) -> int:
        """Return the symbol's last row that was decided on, or an earlier one if the schedule goes by past weeks."""
        row = max(self.decided.get(name, 0) - 1, 0)
        if self.market.rebalance not in MONTHS_TO_END:
            return row
        times = self.history.series[name].times
        return int(times.searchsorted(times[row] - (PATTERN_WEEKS + 1) * WEEK_NS))

    def _keep_features(self, old: Simulation, new: Simulation, stops: dict[str, int]) -> None:
        """A symbol that has long been silent was compared with bars that the others' slices no longer reach."""
        for name, stop in zip(old.panel.symbols, old.panel.bounds[1:], strict=True):
            until = new.panel.bounds[new.panel.symbols.index(name) + 1] - (stops[name] - self.decided[name])
            count = min(self.market.window, self.decided[name])
            new.market.features[until - count : until] = old.market.features[stop - count : stop]
        new.market.forecast[:] = self.policy.layout.forecasts(new.market.features)
