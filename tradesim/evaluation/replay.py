"""One unbroken episode over one symbol's bars, with a record of everything that happened."""

import math
from enum import IntEnum
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np

from tradesim.compiling import compiled, index, rule
from tradesim.engine.legs import Fill, Reason, flat, is_on, leg_of, ordered_target
from tradesim.engine.observation import decode, observe
from tradesim.engine.reward import TERMS, pay
from tradesim.engine.simulation import Simulation
from tradesim.engine.step import advance, load, opening_account, store
from tradesim.engine.tables import LEDGER_FIELDS, Array, Group, Market, Variant, record_type
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor, Course, Situation, Targets
from tradesim.policies.network import act

MOST_EQUITY = 1e290  # past this, sums and products of money overflow a float


class Entry(NamedTuple):
    """A fill as the tape keeps it. Each but a resize ends one segment and starts the next."""

    step: int  # the bar that it happened in, counted from the episode's first
    reason: int
    units: float
    price: float
    fee: float
    slippage: float
    closing_cost: float
    boundary: float
    target: float  # afterwards
    held: float  # units afterwards


class Tally(IntEnum):
    FILLS = 0  # so far
    ENDED = 1  # the bar at which the episode ended early, or 0
    SHORTFALL = 2
    UNDECIDED = 3  # 1 if it ended because the network's scores were not finite


class Tape(NamedTuple):
    equity: Array  # (bars,) at each close
    decisions: Array  # (bars − 1,) the target asked for at each close; 0 once the episode has ended
    terms: Array  # (2, terms, bars − 1): of each decision's reward, as the step notes them
    financing: Array  # (bars, 2): paid before each bar's order, and after it
    entries: Array  # Entry: room for two a bar, until the episode is over
    totals: Array  # (Tally,)
    ledger: Array  # (1, LEDGER_FIELDS)


@rule
def enter(fill: Fill, step: int, target: float, entry: Any) -> None:
    entry.step, entry.reason, entry.target, entry.held = step, fill.reason, target, fill.held
    entry.units, entry.price, entry.fee, entry.slippage = fill.units, fill.price, fill.fee, fill.slippage
    entry.closing_cost, entry.boundary = fill.closing_cost, fill.boundary


@rule
def _note(fill: Fill, step: int, target: float, tape: Tape) -> None:
    if fill.reason != Reason.NONE:
        enter(fill, step, target, tape.entries[int(tape.totals[Tally.FILLS])])
        tape.totals[Tally.FILLS] += 1


@compiled(_nrt=False)
def _pay(market: Market, terms: Array, rewards: Array) -> None:
    pay(market, terms, 0, rewards.size, rewards)


@cache
def _kernels(variant: Variant) -> tuple[Any, Any]:
    @compiled(variant, _nrt=False)
    def play(
        market: Market, symbol: int, first: int, steps: tuple[int, int], course: Course, scratch: Array, tape: Tape
    ) -> None:
        rules, (account, position) = market.rules[symbol], load(tape.ledger, 0)
        for count in range(steps[1] - steps[0]):
            step, row = index(steps[0] + count), index(first + steps[0] + count)
            if course.targets.size:
                target = course.targets[count]
            else:
                action = act(variant, market, rules, row, account, position, course.network, scratch)
                if math.isnan(action):
                    tape.totals[Tally.ENDED], tape.totals[Tally.UNDECIDED] = step, 1
                    break
                target = decode(market, rules, action)
            last, leg = step + 1 == tape.decisions.size, leg_of(index(symbol), row, target, position)
            account, (leg,), receipt = advance(variant, market, account, (leg,), last, tape.terms[:, :, step])
            position, tape.equity[step + 1], tape.decisions[step] = leg.position, account.equity, target
            if is_on(Group.EXTRAS, variant, rules):
                tape.financing[step + 1, 0], tape.financing[step + 1, 1] = leg.carry, leg.funding
            _note(leg.order, step + 1, ordered_target(leg), tape)
            _note(leg.exit, step + 1, 0.0, tape)
            if receipt.terminated or not account.equity < MOST_EQUITY:
                tape.totals[Tally.ENDED], tape.totals[Tally.SHORTFALL] = step + 1, receipt.shortfall
                tape.equity[step + 1 :] = account.equity
                break
        store(account, position, tape.ledger, 0)

    @compiled(variant, _nrt=False)
    def look(market: Market, symbol: int, row: int, ledger: Array, out: Array) -> None:
        account, position = load(ledger, 0)
        observe(variant, market, market.rules[symbol], row, account, position, out)

    return play, look


class Replay:
    """`run` an actor over it to the end, and read its tape."""

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        self.simulation, self.symbol, self.rows = simulation, symbol, rows
        self.rules = simulation.market.rules[symbol]
        self.in_sample = False  # whether what decides has learned from these dates
        self.script: str | None = None  # the name of the user's targets, if it follows any
        self.actor: Actor | None = None  # the last to decide
        bars = len(rows)
        self.tape = Tape(
            np.empty(bars),
            np.zeros(bars - 1),
            np.zeros((2, len(TERMS), bars - 1)),
            np.zeros((bars, 2)),
            np.empty(2 * bars, record_type(Entry)),
            np.zeros(len(Tally)),
            np.zeros((1, len(LEDGER_FIELDS))),
        )
        store(opening_account(self.rules.cash), flat(), self.tape.ledger, 0)
        self.tape.equity[0] = self.rules.cash

    @property
    def name(self) -> str:
        return self.simulation.pool.symbols[self.symbol]

    @property
    def times(self) -> np.ndarray:
        return self.simulation.pool.times[self.rows.start : self.rows.stop]

    @property
    def period(self) -> Period:
        return Period(int(self.times[0]), int(self.times[-1]), self.simulation.pool.zones[self.symbol])

    @property
    def bars(self) -> np.ndarray:
        return self.simulation.market.bars[self.rows.start : self.rows.stop]

    @property
    def entries(self) -> np.ndarray:
        return self.tape.entries[: int(self.tape.totals[Tally.FILLS])]

    @property
    def ended(self) -> int:
        """The bar at which ruin or the drawdown limit ended the episode, or 0."""
        return int(self.tape.totals[Tally.ENDED])

    @cached_property
    def rewards(self) -> np.ndarray:
        """Of each decision, once the episode is over."""
        _pay(self.simulation.market, self.tape.terms, rewards := np.empty(len(self.rows) - 1))
        return rewards

    def run(self, actor: Actor, start: int = 0, stop: int | None = None) -> Self:
        """Let it decide at the closes of the episode's bars from `start` to before `stop`, or else to the end."""
        stop, zone = len(self.rows) - 1 if stop is None else stop, self.period.zone
        decided = Period(int(self.times[start]), int(self.times[stop]), zone)
        self.in_sample, self.script = self.in_sample or any(map(decided.overlaps, actor.seen)), actor.script
        self.actor = actor
        while start < stop and not self.ended:
            rows = self.rows[start:stop]
            course = actor.course(Situation(self.simulation, self.symbol, rows, partial(self._look, rows[0])))
            begun, start = start, min(start + (len(course.targets) or len(rows)), stop)
            self._play(begun, start, course)
        return self

    def follow(self, targets: np.ndarray) -> Self:
        """`targets[t]` is decided at the close of the episode's bar t."""
        return self.run(Targets(targets, first=self.rows.start))

    def per_bar(self, field: str) -> np.ndarray:
        """What an entry's `target` or `held` stood at, at each close."""
        entries = self.entries
        return np.repeat(np.r_[0.0, entries[field]], np.diff(entries["step"], prepend=0, append=len(self.rows)))

    def _look(self, row: int) -> np.ndarray:
        simulation, observation = self.simulation, np.empty(self.simulation.observation_size, np.float32)
        _kernels(simulation.variant)[1](simulation.market, self.symbol, row, self.tape.ledger, observation)
        return observation

    def _play(self, start: int, stop: int, course: Course) -> None:
        targets = np.ascontiguousarray(course.targets, np.float64).view()
        targets.flags.writeable = False
        simulation, course = self.simulation, Course(targets, course.network)
        play, _ = _kernels(simulation.variant)
        play(simulation.market, self.symbol, self.rows[0], (start, stop), course, course.network.scratch(), self.tape)
        if self.tape.totals[Tally.UNDECIDED]:
            where = simulation.pool.describe_row(self.rows[self.ended])
            raise InputError(f"The policy's scores are not finite for {where}. Its weights have blown up: train anew.")
        if self.ended or stop + 1 == len(self.rows):
            self.tape = self.tape._replace(entries=self.entries.copy())
        if self.ended and not self.tape.equity[self.ended] < MOST_EQUITY:
            raise InputError(
                f"Equity passes {MOST_EQUITY:g} in {simulation.pool.describe_row(self.rows[self.ended])}, beyond "
                "what a float can add up. Backtest shorter periods, with --start and --end."
            )
