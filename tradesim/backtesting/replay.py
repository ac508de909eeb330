"""One unbroken episode over one symbol's bars, with a record of everything that happened."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from tradesim.backtesting.episode import MAX_EQUITY, Episode, Tally, tally_unfilled
from tradesim.backtesting.track import Entry, Track, enter
from tradesim.compiler.jit import compiled, index, rule
from tradesim.engine.legs import Fill, Reason, flat, is_on, keeps_segment, leg_of
from tradesim.engine.observation import Standing, decode, observe
from tradesim.engine.reward import TERMS, planes
from tradesim.engine.simulation import Simulation
from tradesim.engine.step import advance, load, opening_account, store
from tradesim.engine.types import LEDGER_FIELDS, Array, Group, Market, Variant, record_type
from tradesim.market.periods import Period
from tradesim.policies.actor import TargetPlan
from tradesim.policies.network import act


class Tape(NamedTuple):
    equity: Array  # (bars,) at each close
    decisions: Array  # (bars − 1,) the target asked for at each close; 0 once the episode has ended
    terms: Array  # (planes, terms, bars − 1): of each decision's reward, as the step notes them
    financing: Array  # (bars, 2): paid before each bar's order, and after it
    entries: Array  # Entry: room for three a bar, until the episode is over
    totals: Array  # (Tally,)
    ledger: Array  # (1, LEDGER_FIELDS)


@rule
def _note(fill: Fill, step: int, target: float, tape: Tape) -> None:
    if fill.reason != Reason.NONE:
        enter(fill, step, target, tape.entries[int(tape.totals[Tally.FILLS])])
        tape.totals[Tally.FILLS] += 1


@cache
def _kernels(variant: Variant) -> tuple[Any, Any]:
    @compiled(variant, _nrt=False)
    def play(
        market: Market, symbol: int, first: int, steps: tuple[int, ...], course: TargetPlan, room: Any, tape: Tape
    ) -> None:
        """`steps` has where to start and stop, and where the episode ends. `room` is the scratch and the memory."""
        rules, (account, position) = market.rules[symbol], load(tape.ledger, 0)
        for count in range(steps[1] - steps[0]):
            step, row = index(steps[0] + count), index(first + steps[0] + count)
            if course.targets.size:
                target = course.targets[count]
            else:
                action = act(variant, market, rules, row, account, position, course.network, room[0], room[1])
                if math.isnan(action):
                    tape.totals[Tally.ENDED], tape.totals[Tally.UNDECIDED] = step, 1
                    break
                target = decode(market, rules, action)
            last, leg = step + 1 == steps[2], leg_of(index(symbol), row, target, position)
            account, leg, receipt = advance(variant, market, account, leg, last, tape.terms[:, :, step])
            position, tape.equity[step + 1], tape.decisions[step] = leg.position, account.equity, target
            if is_on(Group.EXTRAS, variant, rules):
                tape.financing[step + 1, 0], tape.financing[step + 1, 1] = leg.carry, leg.funding
            if leg.event.reason == Reason.SESSION_END:  # it was at the last close, though only now is that known
                _note(leg.event, step, 0.0, tape)
                tape.equity[step] = leg.event.cash if leg.event.cash > 0.0 else tape.equity[step]
            else:
                _note(leg.event, step + 1, leg.event.closed.target, tape)
            tally_unfilled(leg.order, tape.totals)
            _note(leg.order, step + 1, leg.decision.target, tape)
            _note(leg.exit, step + 1, 0.0, tape)
            if receipt.terminated or not account.equity < MAX_EQUITY:
                tape.totals[Tally.ENDED], tape.totals[Tally.SHORTFALL] = step + 1, receipt.shortfall
                tape.equity[step + 1 :] = account.equity
                break
        store(account, position, tape.ledger, 0)

    @compiled(variant, _nrt=False)
    def look(market: Market, symbol: int, row: int, ledger: Array, out: Array) -> None:
        account, position = load(ledger, 0)
        observe(variant, market, row, Standing(account, position, market.rules[symbol], market.bars[row], True), out)

    return play, look


class Replay(Track, Episode):
    tape: Tape

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        super().__init__(simulation, symbol, rows)
        bars = len(rows)
        self.tape = Tape(
            np.empty(bars),
            np.zeros(bars - 1),
            np.zeros((planes(simulation.variant), len(TERMS), bars - 1)),
            np.zeros((bars, 2)),
            np.empty(3 * bars, record_type(Entry)),
            np.zeros(len(Tally)),
            np.zeros((1, len(LEDGER_FIELDS))),
        )
        store(opening_account(self.rules.cash), flat(), self.tape.ledger, 0)
        self.tape.equity[0] = self.rules.cash

    @property
    def period(self) -> Period:
        return Period(int(self.times[0]), int(self.times[-1]), self.simulation.panel.zones[self.symbol])

    @property
    def entries(self) -> np.ndarray:
        return self.tape.entries[: int(self.tape.totals[Tally.FILLS])]

    @property
    def legs(self) -> list[Self]:
        return [self]

    @property
    def is_constant(self) -> bool:
        """Taking up the first decision's position is not changing it, and nor is resizing that. Under a broker's terms,
        the same decision may take many orders."""
        entries, settings = self.entries, self.simulation.settings
        starts = np.flatnonzero(~keeps_segment(entries["reason"]))
        if settings.has_hours or settings.max_volume_share:
            reasons = set(entries["reason"][starts])
            return not np.ptp(self.tape.decisions) and reasons <= {Reason.ORDER, Reason.SESSION_END}
        return len(starts) <= 1 and all(self.tape.decisions[0] == entries["target"][starts])

    def costs(self) -> np.ndarray:
        entries = self.entries
        paid = np.bincount(entries["step"], entries["fee"] + entries["slippage"], len(self.rows))
        return self.tape.financing.sum(axis=1) + paid

    def over_legs(self, amounts: Callable[[Track], np.ndarray]) -> np.ndarray:
        return amounts(self)

    def steps(self, period: Period) -> range:
        rows, first = self.simulation.panel.rows(self.symbol, period), self.rows.start
        return range(max(rows.start - first, 0), min(rows.stop, self.rows.stop) - first)

    def describe(self, step: int) -> str:
        return self.simulation.panel.describe_row(self.rows[step])

    def _look(self, step: int) -> np.ndarray:
        simulation, observation = self.simulation, np.empty(self.simulation.observation_size, np.float32)
        _kernels(simulation.variant)[1](simulation.market, self.symbol, self.rows[step], self.tape.ledger, observation)
        return observation

    def _play(self, start: int, stop: int, course: TargetPlan) -> None:
        market, play = self.simulation.market, _kernels(self.simulation.variant)[0]
        room = course.network.scratch(), self.memory
        play(market, self.symbol, self.rows[0], (start, stop, self.final), course, room, self.tape)
        # Pages that were never written take no memory, but a small array shares its pages.
        if (self.ended or stop + 1 == len(self.rows)) and self.tape.entries.nbytes < 2**25:
            self.tape = self.tape._replace(entries=self.entries.copy())
