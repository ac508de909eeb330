"""All that a restart needs besides the bars, and its form in the registry."""

from bisect import bisect_left
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from tradesim.engine.ledger import LEDGER_FIELDS
from tradesim.engine.types import record_type
from tradesim.market.features import Layout
from tradesim_agents.migrations import LEDGER_FIELDS_ADDED_IN_0_2
from tradesim_agents.online.book.records import BOOK, SLEEVES, Books, Clock, Holding, Sleeve

NEVER = int(np.iinfo(np.int64).min)
_LEDGER = np.dtype([(name, float) for name in LEDGER_FIELDS])


def _books(symbols: int = 0, memory: int = 0) -> Books:
    clock = np.zeros(1, record_type(Clock))
    clock["time"] = NEVER
    holdings = np.zeros((symbols, SLEEVES + 1), record_type(Holding))
    ledgers, memories = np.zeros((symbols, SLEEVES + 1, len(LEDGER_FIELDS))), np.zeros((symbols, SLEEVES, memory), "f4")
    return Books(clock, np.zeros(SLEEVES, record_type(Sleeve)), holdings, ledgers, memories)


@dataclass
class LoopState:
    settings: dict[str, Any]
    training: dict[str, Any]  # the first run's learner settings, which candidates are trained with
    features: list[str]  # every version observes these, on bars of `bar_ns`
    bar_ns: int
    features_version: int
    frozen: bool = False  # whether the last run was
    symbols: list[str] = field(default_factory=list)  # sorted; the rows of the books
    retrained: int = 0  # the tick of the last retraining
    recipe: dict[str, Any] | None = None  # of the candidates that are waiting for their gate
    lone_file: str | None = None  # in a followed folder, the files whose bars go unnamed
    zones: dict[str, str | None] = field(default_factory=dict)  # of each symbol's bars
    old_rules: dict[str, int] = field(default_factory=dict)  # each symbol's last bar that 0.1.0 traded
    books: Books = field(default_factory=_books)

    @property
    def clock(self) -> Any:
        return self.books.clock[0]

    @property
    def time(self) -> int | None:
        return None if self.clock["time"] == NEVER else int(self.clock["time"])

    @property
    def layout(self) -> Layout:
        window, slow = self.settings["window"], self.settings.get("slow_timeframe")
        return Layout(tuple(self.features), window, slow, self.bar_ns, version=self.features_version)

    def admit(self, symbol: str) -> None:
        at = bisect_left(self.symbols, symbol)
        if self.symbols[at : at + 1] != [symbol]:
            self.symbols.insert(at, symbol)
            old, new = self.books, _books(len(self.symbols), self.books.memories.shape[2])
            kept = np.arange(len(self.symbols)) != at
            new.holdings[kept], new.ledgers[kept], new.memories[kept] = old.holdings, old.ledgers, old.memories
            self.books = new._replace(clock=old.clock, sleeves=old.sleeves)

    def make_room(self, memory: int) -> None:
        if (more := memory - self.books.memories.shape[2]) > 0:
            self.books = self.books._replace(memories=np.pad(self.books.memories, ((0, 0), (0, 0), (0, more))))

    def plain(self) -> dict[str, Any]:
        """JSON writes a float's shortest exact form, so nothing is rounded."""
        books: dict[str, Any] = {
            part: {name: array[name].ravel().tolist() for name in array.dtype.names}
            for part, array in _records(self.books).items()
        }
        books["memories"] = self.books.memories.tolist()
        return {entry.name: getattr(self, entry.name) for entry in fields(self)} | {"books": books}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Self:
        books = _books(len(saved["symbols"]))
        for part, array in _records(books).items():
            for name in set(array.dtype.names) - (set(LEDGER_FIELDS_ADDED_IN_0_2) - saved["books"][part].keys()):
                array[name] = np.reshape(saved["books"][part][name], array.shape)
        if memories := saved["books"].get("memories"):
            books = books._replace(memories=np.array(memories, np.float32))
        if "old_rules" not in saved:  # format 1
            last = books.holdings["time"][:, BOOK].tolist()
            saved = saved | {"old_rules": dict(zip(saved["symbols"], last, strict=True))}
        return replace(cls(**saved), books=books)


def _records(books: Books) -> dict[str, Any]:
    """By their stored names."""
    return dict(zip(("clock", "seats", "holdings", "ledgers"), (*books[:3], books.ledgers.view(_LEDGER)), strict=True))
