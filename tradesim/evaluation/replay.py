"""One unbroken episode over one symbol's bars, with a record of everything that happened."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tradesim.compiling import compiled, index, rule
from tradesim.engine.observation import decode, is_action, observe
from tradesim.engine.orders import NONE, Fill
from tradesim.engine.simulation import Simulation
from tradesim.engine.step import advance, flat, load, opening_account, store
from tradesim.engine.tables import LEDGER_COLUMNS, Array, Market, record_type
from tradesim.errors import InputError
from tradesim.market.periods import Period
from tradesim.policies.network import Network, best_action

MOST_EQUITY = 1e290  # past this, sums and products of money overflow a float


class Entry(NamedTuple):
    """A fill as the tape keeps it. Each ends one segment and starts the next."""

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


FILLS, ENDED, SHORTFALL, UNDECIDED = range(4)


class Tape(NamedTuple):
    equity: Array  # (bars,) at each close
    decisions: Array  # (bars − 1,) the target asked for at each close; 0 once the episode has ended
    rewards: Array  # (bars − 1,) of each decision
    financing: Array  # (bars, 2): paid before each bar's order, and after it
    entries: Array  # Entry: room for two a bar, until the episode is over
    totals: Array  # (4,): FILLS so far; the bar at which it ENDED early, or 0; SHORTFALL; 1 if the network is UNDECIDED
    ledger: Array  # (1, LEDGER_COLUMNS)


@rule
def _note(fill: Fill, step: int, target: float, tape: Tape) -> None:
    if fill.reason != NONE:
        entry = tape.entries[int(tape.totals[FILLS])]
        entry.step, entry.reason, entry.target, entry.held = step, fill.reason, target, fill.held
        entry.units, entry.price, entry.fee, entry.slippage = fill.units, fill.price, fill.fee, fill.slippage
        entry.closing_cost, entry.boundary = fill.closing_cost, fill.boundary
        tape.totals[FILLS] += 1


@compiled(_nrt=False)
def _play(
    market: Market,
    symbol: int,
    first: int,
    steps: tuple[int, int],
    targets: Array,
    network: Network,
    scratch: Array,
    tape: Tape,
) -> None:
    """Take these steps, by the network if there is one, or else by `targets`."""
    rules = market.rules[symbol]
    account, position = load(tape.ledger, 0)
    for count in range(steps[1] - steps[0]):
        step, row = index(steps[0] + count), index(first + steps[0] + count)
        if network.sizes.size:
            observe(market, rules, row, account, position, scratch[0])
            action = best_action(network, scratch)
            if math.isnan(action):
                tape.totals[ENDED], tape.totals[UNDECIDED] = step, 1
                break
            target = decode(market, rules, action)
        else:
            target = targets[count]
        account, position, receipt = advance(
            market, rules, row, target, step + 1 == tape.rewards.size, account, position
        )
        tape.equity[step + 1], tape.decisions[step], tape.rewards[step] = account.equity, target, receipt.reward
        if rules.has_extras:
            tape.financing[step + 1, 0], tape.financing[step + 1, 1] = receipt.carry, receipt.funding
        _note(receipt.order, step + 1, target, tape)
        _note(receipt.exit, step + 1, 0.0, tape)
        if receipt.terminated or not account.equity < MOST_EQUITY:
            tape.totals[ENDED], tape.totals[SHORTFALL] = step + 1, receipt.shortfall
            tape.equity[step + 1 :] = account.equity
            break
    store(account, position, tape.ledger, 0)


@compiled(_nrt=False)
def _look(market: Market, symbol: int, row: int, ledger: Array, out: Array) -> None:
    account, position = load(ledger, 0)
    observe(market, market.rules[symbol], row, account, position, out)


class Replay:
    """Play it to the end with `follow`, `run` or `ask`, and read its tape."""

    def __init__(self, simulation: Simulation, symbol: int, rows: range) -> None:
        self.simulation, self.symbol, self.rows = simulation, symbol, rows
        self.rules = simulation.market.rules[symbol]
        self.in_sample = False  # whether what decides has learned from these dates
        self.script: str | None = None  # the name of the user's targets, if it follows any
        bars = len(rows)
        self.tape = Tape(
            np.empty(bars),
            np.zeros(bars - 1),
            np.zeros(bars - 1),
            np.zeros((bars, 2)),
            np.empty(2 * bars, record_type(Entry)),
            np.zeros(4),
            np.zeros((1, LEDGER_COLUMNS)),
        )
        store(opening_account(self.rules), flat(), self.tape.ledger, 0)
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
        return self.tape.entries[: int(self.tape.totals[FILLS])]

    @property
    def ended(self) -> int:
        """The bar at which ruin or the drawdown limit ended the episode, or 0."""
        return int(self.tape.totals[ENDED])

    def follow(self, targets: np.ndarray) -> "Replay":
        """`targets[t]` is decided at the close of the episode's bar t."""
        return self._steps(0, len(self.rows) - 1, targets, _NO_NETWORK)

    def run(self, network: Network, seen: Sequence[Period] = ()) -> "Replay":
        self.in_sample = any(map(self.period.overlaps, seen))
        return self._steps(0, len(self.rows) - 1, np.zeros(0), network)

    def ask(self, function: Callable[[np.ndarray], Any]) -> "Replay":
        market, settings = self.simulation.market, self.simulation.settings
        for step, row in enumerate(self.rows[:-1]):
            observation = np.empty(self.simulation.observation_size, np.float32)
            _look(market, self.symbol, row, self.tape.ledger, observation)
            answer = np.asarray(function(observation))
            if answer.size != 1 or answer.dtype.kind not in "biuf" or not is_action(market, self.rules, answer.item()):
                where = self.simulation.pool.describe_row(row)
                raise InputError(f"The policy gave the bad action {answer!s} for {where}. {settings.action_rule}")
            if self._steps(step, step + 1, np.array([decode(market, self.rules, answer.item())]), _NO_NETWORK).ended:
                break
        return self

    def per_bar(self, field: str) -> np.ndarray:
        """What an entry's `target` or `held` stood at, at each close."""
        entries = self.entries
        return np.repeat(np.r_[0.0, entries[field]], np.diff(entries["step"], prepend=0, append=len(self.rows)))

    def _steps(self, start: int, stop: int, targets: np.ndarray, network: Network) -> "Replay":
        targets = np.ascontiguousarray(targets, np.float64).view()
        targets.flags.writeable = False
        simulation, scratch = self.simulation, network.scratch()
        _play(simulation.market, self.symbol, self.rows.start, (start, stop), targets, network, scratch, self.tape)
        if self.tape.totals[UNDECIDED]:
            where = simulation.pool.describe_row(self.rows[self.ended])
            raise InputError(f"The policy's scores are not finite for {where}. Its weights have blown up: train anew.")
        if self.ended or stop + 1 == len(self.rows):
            self.tape = self.tape._replace(entries=self.entries.copy())
        if self.ended and not self.tape.equity[self.ended] < MOST_EQUITY:
            raise InputError(
                f"Equity passes {MOST_EQUITY:g} in {simulation.pool.describe_row(self.rows[self.ended])}, beyond "
                "what a float can add up. Backtest shorter periods, with --start and --end."
            )
        return self


_NO_NETWORK = Network.absent()
