"""Trades bars as they are handed over, a batch to a transaction."""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tradesim.engine.types import record_type
from tradesim.errors import format_list, notify
from tradesim.market.indicators import WARM_UP
from tradesim.market.periods import Period
from tradesim.policies.network import Network
from tradesim.policies.policy import Policy
from tradesim_agents.online.book import kernel
from tradesim_agents.online.book.batch import BarBatch, simulate
from tradesim_agents.online.book.records import Limits, Role
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.deployment.schedule import Schedule
from tradesim_agents.online.intake import Intake
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store import corrections, journal
from tradesim_agents.online.store.registry import Corrupt, Registry

BATCH_BARS = 2048


class Trader(Intake):
    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings) -> None:
        super().__init__(registry, state, settings)
        self.policies: dict[int, Policy] = {}
        self.schedule, self.limits = Schedule(self.router, self.history, self.policies), _limits(settings)
        self.logged: deque[int] = deque(maxlen=settings.log_bars)  # the times that the log keeps
        if self.history.series:
            self.logged.extend(self.history.ticks(Period.end, settings.log_bars).tolist())
        if state.old_rules:
            books = simulate(self.history.during(Period())[0], self.market, None)
            if message := corrections.notice(books, state):
                self.faults.notify(message)
        self.announced = len(registry.events())
        if state.frozen and not settings.frozen:
            notify(f"{registry.folder} last ran frozen, and will now explore and retrain. Give --frozen to keep it so.")
        with registry.transaction(state):
            state.frozen = settings.frozen
            if settings.frozen:
                self.router.withdraw("The loop was restarted frozen.")
            self.router.allocate()
            self._load_policies()
        self._announce()

    def take(self, bars: pd.DataFrame) -> Iterator[BarBatch]:
        bars = corrections.as_named(bars, self.state)
        self._note_newcomers(bars)
        if not (admitted := self.validator.validate(bars)):
            return
        names, codes = list(admitted), np.repeat(range(len(admitted)), [len(new.times) for new in admitted.values()])
        times, values = map(np.concatenate, zip(*admitted.values(), strict=True))
        order = np.argsort(times, kind="stable")
        size = BATCH_BARS * math.ceil(len(names) / 8) // math.ceil(self.settings.window / 16)
        for start in range(0, len(order), size):
            chosen, new = order[start : start + size], {}
            for code in np.unique(codes[chosen]):
                rows = chosen[codes[chosen] == code]
                self.state.admit(names[code])
                self.history.extend(names[code], times[rows], values[rows])
                count = self.history.series[names[code]].count
                new[names[code]] = range(count - len(rows), count)
            batch = BarBatch(self.history, dict(sorted(new.items())), self.state, self.settings, self.market)
            with self.registry.transaction(self.state):
                self._trade(batch)
            self._announce()
            yield batch

    def learn(self) -> None:
        """Follow mode's share of a round of learning. Call it once the decisions are out."""
        if self.settings.frozen:
            return
        if self.schedule.trained:
            with self.registry.transaction(self.state):
                self.schedule.act()
                self._load_policies()
            self._announce()
        self.schedule.launch()

    def _announce(self) -> None:
        for event in self.registry.events(self.announced):
            self.announced += 1
            if done := {"promotion": "promoted", "rollback": "rolled back", "retired": "retired"}.get(event["kind"]):
                when = f" at {event['timestamp']}" if event["timestamp"] else ""
                notify(f"Version {event['version']} was {done}{when}. {event['reason']}")

    def _note_newcomers(self, bars: pd.DataFrame) -> None:
        """A feed that renames a symbol leaves the old name's position open, and nothing else would tell."""
        times = bars["timestamp"].array.asi8
        firsts = pd.Series(times).groupby(bars["symbol"].array, observed=True).min().to_dict()
        going_on = self.settings.follow or self.state.time is not None
        if going_on and (new := firsts.keys() - self.validator.symbols):
            begun = np.unique(times)[: WARM_UP + 1][-1] if self.state.time is None else Period.start
            if late := sorted(repr(name) for name in new if firsts[name] > begun):
                self.faults.notify(
                    f"New since trading began: {format_list(late, 4)}. A new symbol has its own account, "
                    "and no decisions "
                    "until its features have warmed up. If it renames another, that one's position stays open."
                )

    def _trade(self, batch: BarBatch) -> None:
        at, state, blotter, keep_log = 0, self.state, batch.blotter, self.settings.log_bars > 0
        while at < len(blotter.arrivals):
            trading = [self.policies.get(version) for version in state.books.sleeves["version"].tolist()]
            networks = tuple(Network.absent() if policy is None else policy.network for policy in trading)
            scratch = max((network.scratch() for network in networks), key=np.size)
            state.make_room(max(network.memory_size for network in networks))
            state.clock["due"] = min(self.router.due(), self.schedule.due())
            markets = (*map(batch.market, trading), batch.simulation.market._replace(rules=batch.book_rules))
            at = kernel.trade(markets, networks, scratch, self.limits, blotter, at, state.books)
            if at < len(blotter.arrivals):
                self.router.review()
                if self.schedule.ready:
                    journal.catch_up(self.registry, self.history, batch, at, keep_log)
                    self.schedule.act()
                self._load_policies()
        journal.catch_up(self.registry, self.history, batch, at, keep_log)
        times = np.unique(blotter.arrivals["time"])
        self.logged.extend(times[times > (self.logged[-1] if self.logged else Period.start)].tolist())
        journal.close(self.registry, batch, self.logged[0] if self.logged else Period.end)

    def _load_policies(self) -> None:
        """Load what has newly been given a sleeve. A version that fails its hash loses it before it can decide."""
        for role in (Role.FALLBACK, Role.CANARY, Role.PRODUCTION):
            if (version := self.router.version(role)) and version not in self.policies:
                try:
                    self.policies[version] = self.registry.load(version)
                except Corrupt as error:
                    if self.settings.frozen and role == Role.PRODUCTION:
                        raise
                    notify(str(error))
                    self.router.roll_back(role, "Its file does not match its hash.", gate="hash")
        for version in self.policies.keys() - set(self.state.books.sleeves["version"].tolist()):
            del self.policies[version]


def _limits(settings: OnlineSettings) -> np.record:
    guard, stage = settings.guard, settings.stage
    reach = min((guard.max_position or math.inf) / settings.largest_position, 1)  # smaller positions move less
    limits = Limits(
        max_position=guard.max_position or math.inf,
        daily_loss=guard.daily_loss or 0.0,
        explore_rate=settings.explore_rate,
        gated=not settings.frozen,
        stage_bars=stage.bars or 0,
        drawdown=reach * stage.drawdown,
        shortfall=reach * stage.shortfall,
        cost=reach * stage.cost,
    )
    return np.array([limits], record_type(Limits))[0]
