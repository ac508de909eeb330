"""Takes bars into a registry's history, for either kind of trader."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Protocol

import pandas as pd

from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.reading.feed import BarValidator, FeedFaults
from tradesim_agents.online.book.history import History
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.deployment.router import Router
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


class Intake(ABC):
    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings) -> None:
        self.registry, self.state, self.settings, self.market = registry, state, settings, settings.market()
        self.history = History(state.layout, state.zones, settings.sized_by_risk, settings.rate_column)
        self.faults = FeedFaults()
        self.router, self.period = Router(registry, state, settings), Period.from_settings(settings)
        journal.restore(registry, self.history)
        self.validate_as(streamed=False)

    def validate_as(self, streamed: bool) -> None:
        """Choose how bars are validated. Streamed ones also get the checks that the reader gives a whole file."""
        self.streamed = streamed
        self.validator = BarValidator(
            self.history,
            self.settings,
            self.faults,
            bar_ns=self.state.bar_ns,
            streamed=streamed,
            follow=self.settings.follow,
            jump_ranges=self.settings.guard.jump_ranges,
            positive_prices=self.settings.sizing != "units",
        )

    @abstractmethod
    def take(self, bars: pd.DataFrame) -> Iterator[Decided]:
        """Trade read bars, given in the order of their arrival. Each batch is yielded once it is committed."""
