"""Takes bars into a registry's history, for either kind of trader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.reading.schema import zones_by_symbol
from tradesim_agents.online.book.history import History, Series
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.deployment.router import Router
from tradesim_agents.online.feed.admission import Admission
from tradesim_agents.online.feed.checks import FeedChecks
from tradesim_agents.online.feed.faults import Faults
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store import journal
from tradesim_agents.online.store.registry import Registry


class Decided(Protocol):
    """Some bars that have just been decided on."""

    @property
    def panel(self) -> Panel: ...

    def traded(self) -> dict[int, range]:
        """The panel's rows, by symbol."""

    def decisions(self) -> Iterator[dict[str, Any]]:
        """What a broker bridge reads."""


class Admitted(NamedTuple):
    times: np.ndarray
    values: np.ndarray


class Intake(ABC):
    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings) -> None:
        self.registry, self.state, self.settings, self.market = registry, state, settings, settings.market()
        self.history = History(state.layout, state.zones, settings.sized_by_risk, settings.rate_column)
        self.faults = Faults()
        self.router, self.period = Router(registry, state, settings), Period.from_settings(settings)
        self.admissions: dict[str, Admission] = {}
        self.finished: set[str] = set()  # symbols that have had a sound bar after the end
        journal.restore(registry, self.history)
        self.checks: FeedChecks | None = None  # a file that is replayed has been through the reader's own

    def check_as_feed(self) -> FeedChecks:
        """From now on, put the bars through the checks that the reader gives a whole file."""
        self.checks = FeedChecks(self.history, self.state.bar_ns, self.settings, self.faults)
        return self.checks

    @property
    def past_end(self) -> bool:
        return bool(self.finished) and self.finished >= self.admissions.keys() | self.history.series.keys()

    @abstractmethod
    def take(self, bars: pd.DataFrame) -> Iterator[Decided]:
        """Trade read bars, given in the order of their arrival. Each batch is yielded once it is committed."""

    def admit(self, bars: pd.DataFrame) -> dict[str, Admitted]:
        """Those that may be traded, by symbol in sorted order."""
        self.state.zones |= zones_by_symbol(bars)
        if self.checks:
            bars = self.checks.arrived(bars)
        names, codes = bars["symbol"].cat.categories, bars["symbol"].array.codes
        times, values = bars["timestamp"].array.asi8, self.history.values_of(bars)
        present = sorted((names[code], code) for code in np.unique(codes))
        admitted = {name: self._admit(name, times[codes == code], values[codes == code]) for name, code in present}
        if self.checks:
            admitted = {name: Admitted(*self.checks.admitted(name, *new)) for name, new in admitted.items()}
            self.checks.refuse_final_zeros()
        return admitted

    def _admit(self, name: str, times: np.ndarray, values: np.ndarray) -> Admitted:
        if name not in self.admissions:
            self.admissions[name] = Admission(name, self.state.bar_ns, self.settings, self.faults)
        known = self.history.series.get(name) or Series(values.shape[1])
        times, values = self.admissions[name].admit(known, times, values)
        if (late := times > self.period.local(self.state.zones[name]).end).any():
            self.finished.add(name)
        return Admitted(times[~late], values[~late])
