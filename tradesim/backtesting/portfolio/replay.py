"""One unbroken episode of a portfolio, over the calendar that its symbols share."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.episode import Episode, Tally
from tradesim.backtesting.portfolio.tape import Sums, Tape, kernels
from tradesim.backtesting.track import Entry, Track
from tradesim.engine.legs import Reason
from tradesim.engine.portfolio.ledger import ledger_width, legs_of, load_account, open_ledger, store_account
from tradesim.engine.portfolio.weights import is_due
from tradesim.engine.reward import TERMS, planes
from tradesim.engine.simulation import Simulation
from tradesim.engine.step import opening_account
from tradesim.engine.types import Array, record_type
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, TargetPlan


class PortfolioReplay(Episode):
    """Its `rows` are slots of the calendar."""

    tape: Tape

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        super().__init__(simulation, symbol, rows)
        slots, symbols = len(rows), len(simulation.panel.symbols)
        self.tape = Tape(
            np.empty(slots),
            np.full((slots - 1, symbols), np.nan),
            np.zeros((planes(simulation.variant), len(TERMS), slots - 1)),
            np.zeros((slots, symbols)),
            np.zeros(slots),
            np.zeros(slots),
            np.zeros(symbols, record_type(Sums)),
            np.zeros(len(Tally)),
            np.zeros(ledger_width(symbols)),
            np.zeros(0, record_type(Entry)),
            np.zeros(symbols, np.int64),
            np.zeros((0, 2)),
        )
        self.elapsed = 0  # slots of the episode before these
        open_ledger(opening_account(self.rules.cash), self.tape.ledger)
        self.tape.equity[0] = self.rules.cash

    @property
    def times(self) -> np.ndarray:
        return self.simulation.panel.calendar.times[self.rows.start : self.rows.stop]

    @property
    def period(self) -> Period:
        return Period(int(self.times[0]), int(self.times[-1]), self.simulation.panel.zone)

    @property
    def latest(self) -> np.ndarray:
        """(slots, symbols): each symbol's latest row, or −1 while it cannot be held."""
        return self.simulation.market.rows[self.rows.start : self.rows.stop]

    @cached_property
    def due(self) -> np.ndarray:
        scheduled = self.simulation.market.slots["scheduled"][self.rows.start : self.rows.stop]
        return is_due(self.rules, self.elapsed + np.arange(len(self.rows)), scheduled)

    @property
    def is_constant(self) -> bool:
        return not (np.fmax.reduce(self.tape.decisions) > np.fmin.reduce(self.tape.decisions)).any()

    @cached_property
    def legs(self) -> list["LegTrack"]:
        fills, detailed = self.tape.sums["fills"], self.again()
        entries, firsts = np.empty(fills.sum(), record_type(Entry)), fills.cumsum() - fills
        financing = np.zeros((len(self.simulation.panel), 2))
        detailed.tape = detailed.tape._replace(entries=entries, firsts=firsts, financing=financing)
        detailed.follow(self.tape.decisions)
        legs, standing = [], pd.DataFrame(self.tape.decisions).ffill().fillna(0).to_numpy()
        for symbol, latest in enumerate(self.latest.T):
            if len(rows := latest[latest >= 0]) and rows[-1] > rows[0]:
                own = entries[firsts[symbol] : firsts[symbol] + fills[symbol]]
                legs.append(LegTrack(self, symbol, range(rows[0], rows[-1] + 1), own, financing, standing[:, symbol]))
        return legs

    def go_on(self, actor: Actor, earlier: "PortfolioReplay | None") -> np.ndarray:
        """Run as one stretch of an episode that has no end yet, from the last slot of an `earlier` one. Returns the
        decisions, with the one at the last close, which is still to be carried out."""
        ledger = self.tape.ledger
        if earlier is not None:
            self.elapsed, self.tape.equity[:] = earlier.elapsed + len(earlier.rows) - 1, earlier.tape.equity[-1]
            self.tape.totals[Tally.ENDED] = bool(earlier.ended)
            store_account(load_account(earlier.tape.ledger), ledger)
            places = pd.Index(self.simulation.panel.symbols).get_indexer(earlier.simulation.panel.symbols)
            legs_of(ledger)[places] = legs_of(earlier.tape.ledger)
        latest = self.decide(actor)
        return np.r_[self.tape.decisions, latest[None]]

    def values(self) -> np.ndarray:
        """(slots, symbols): what each leg is worth at each close."""
        market = self.simulation.market
        return self.tape.units * market.rules["multiplier"] * market.bars["close"][self.latest]

    def weights(self) -> np.ndarray:
        equity = self.tape.equity[:, None]
        return np.divide(self.values(), equity, out=np.zeros(self.tape.units.shape), where=equity > 0)

    def costs(self) -> np.ndarray:
        return self.tape.paid

    def over_legs(self, amounts: Callable[[Track], np.ndarray]) -> np.ndarray:
        return np.sum([np.bincount(leg.steps, amounts(leg), len(self.rows)) for leg in self.legs], axis=0)

    def steps(self, period: Period) -> range:
        return range(self.times.searchsorted(period.start), self.times.searchsorted(period.end, "right"))

    def describe(self, step: int) -> str:
        return self.simulation.panel.describe_time(self.rows[step])

    def _look(self, step: int) -> np.ndarray:
        simulation, symbols = self.simulation, len(self.simulation.panel.symbols)
        out, look = np.empty((symbols, simulation.observation_size), np.float32), kernels(simulation.variant)[0]
        look(simulation.market, self.rows[step], self.due[step], self.tape.ledger, out, np.empty(symbols))
        return out

    def _play(self, start: int, stop: int, course: TargetPlan) -> None:
        play, market = kernels(self.simulation.variant)[1], self.simulation.market
        play(market, self.rows[0], (start, stop, self.final), course.targets, self.tape)


class LegTape(NamedTuple):
    equity: Array  # the account's starting cash, plus this leg's profit
    decisions: Array  # the latest at each close
    financing: Array
    entries: Array


class LegTrack(Track):
    def __init__(
        self, replay: PortfolioReplay, symbol: int, rows: range, entries: Array, financing: Array, standing: Array
    ) -> None:
        self.simulation, self.symbol, self.rows, self.script = replay.simulation, symbol, rows, replay.script
        self.rules, slots = self.simulation.market.rules[symbol], self.simulation.panel.calendar.time_indices
        # Of each of its bars, in the portfolio's episode. The first may be from before that began.
        self.steps = np.maximum(slots[rows.start : rows.stop] - replay.rows.start, 0)
        self.capital = replay.tape.equity[self.steps]
        entries["step"] -= rows.start
        entries["boundary"] += self.rules.cash
        financing = financing[rows.start : rows.stop]
        self.tape = LegTape(None, standing[self.steps[:-1]], financing, entries)
        spent = np.diff(entries["held"], prepend=0) * entries["price"] * self.rules.multiplier + entries["fee"]
        spent += entries["slippage"] * (entries["reason"] == Reason.ROLL)  # which is in no one price
        cash = self.rules.cash - (np.bincount(entries["step"], spent, len(rows)) + financing.sum(axis=1)).cumsum()
        self.tape = self.tape._replace(equity=cash + self.values)

    @property
    def values(self) -> np.ndarray:
        return self.per_bar("held") * self.rules.multiplier * self.bars["close"]

    @property
    def orders(self) -> np.ndarray:
        return self.entries[np.isin(self.entries["reason"], (Reason.ORDER, Reason.RESIZE))]

    def profits(self, first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return last - first

    def stakes(self, first: np.ndarray) -> np.ndarray:
        return self.capital[first["step"] - 1]
