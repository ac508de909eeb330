"""What an agent is asked to learn: a scaled market, the period to train on, and the period to be judged on."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from tradesim.engine.packing import note_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.envs.common import Episodes
from tradesim.errors import InputError
from tradesim.evaluation.backtest import Player, trained
from tradesim.evaluation.leaks import note_leaks
from tradesim.evaluation.metrics import RUIN
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.trades import cost_shares
from tradesim.market.features import note_unobserved
from tradesim.market.periods import Period, parse_time
from tradesim.market.pool import Pool
from tradesim.market.splits import Splits, split, split_at
from tradesim.policies.policy import Policy
from tradesim_agents.training.settings import TrainSettings

PIECE_BARS = 100_000  # a good policy's equity would overflow over a much longer stretch


@dataclass(frozen=True)
class Problem:
    simulation: Simulation
    train: Period
    validation: Period
    spans: np.ndarray  # that training episodes are drawn from
    parent: Policy | None  # the policy to start from

    @classmethod
    def of(cls, simulation: Simulation, train: Period, validation: Period, parent: Policy | None = None) -> Self:
        """Takes over an `observed` simulation. A parent's scaling is kept, since its weights depend on it."""
        spans = simulation.spans(simulation.require(train, "training"))
        simulation.require(validation, "validation", quiet=True)
        return cls(simulation if parent else simulation.scaled_on(train), train, validation, spans, parent)

    @property
    def episodes(self) -> Episodes:
        return Episodes(self.simulation, self.spans)

    @property
    def exposure(self) -> float:
        """The largest position's usual value, in multiples of the starting equity."""
        settings, market = self.simulation.settings, self.simulation.market
        if settings.sizing == "equity":
            return settings.largest_position
        prices = [np.abs(market.bars["close"][span.first : span.last]).mean() for span in self.spans]
        unit_value = float(np.median(prices * market.rules["multiplier"][self.spans["symbol"]]))
        return settings.largest_position * unit_value / settings.cash

    @property
    def seen(self) -> tuple[Period, ...]:
        return tuple(dict.fromkeys((*(self.parent.seen if self.parent else ()), self.train, self.validation)))


def observed(pool: Pool, settings: TrainSettings, parent: Policy | None = None) -> Simulation:
    if parent is None:
        return Simulation.observed(pool, settings.market())
    parent.check_fits(settings)
    if parent.algo != settings.algo:
        raise InputError(f"The init_from policy is {parent.algo}, so algo cannot be {settings.algo}.")
    return Simulation.build(pool, settings.market(), parent.layout)


def note_doubts(simulation: Simulation, settings: TrainSettings) -> None:
    """What the user should hear about these bars before time is spent on them."""
    usable = simulation.require(Period.of(settings), quiet=True)
    note_default_fee(simulation.pool, settings)
    simulation.note_halts(usable)
    if settings.features is None and not settings.init_from:
        note_unobserved(simulation.pool)
    note_leaks(simulation, usable)


def tradable_times(simulation: Simulation, settings: TrainSettings) -> np.ndarray:
    """The sorted, distinct times at which some symbol can be traded, within `start` and `end`."""
    usable = simulation.require(Period.of(settings), quiet=True)
    times = [simulation.pool.times[rows.start : rows.stop] for rows in usable.values()]
    return times[0] if len(times) == 1 else np.unique(np.concatenate(times))


def divide(simulation: Simulation, settings: TrainSettings) -> Splits:
    times, given, zone = tradable_times(simulation, settings), settings.split, simulation.pool.zone
    if not (given.validation_start or given.test_start):
        return split(times, given.validation, given.test, given.gap_bars).shown_in(zone)

    def first_row(name: str, otherwise: int) -> int:
        date = getattr(given, name)
        return (
            int(times.searchsorted(parse_time(date, f"split.{name}", settings.timezone or zone))) if date else otherwise
        )

    test_from = first_row("test_start", len(times) - round(len(times) * given.test))
    validation_from = first_row("validation_start", test_from - given.gap_bars - round(len(times) * given.validation))
    return split_at(times, validation_from, test_from, given.gap_bars).shown_in(zone)


def judge(policy: Policy, simulation: Simulation, period: Period) -> dict[str, float]:
    return measure(trained(policy), simulation, period)


def measure(play: Player, simulation: Simulation, period: Period) -> dict[str, float]:
    """Mean log return, cost and reward a bar over a period, and the symbols' mean total return."""
    usable = simulation.usable(period)
    growth, costs, rewards, orders = np.zeros(len(usable)), 0.0, 0.0, 0
    for index, (symbol, rows) in enumerate(usable.items()):
        for start in range(0, len(rows) - 1, PIECE_BARS):
            replay = play(Replay(simulation, symbol, rows[start : start + PIECE_BARS + 1]))
            equity, entries = replay.tape.equity, replay.entries
            growth[index] += np.log(equity[-1] / equity[0] or RUIN)
            costs += cost_shares(replay).sum()
            rewards, orders = rewards + replay.tape.rewards.sum(), orders + len(entries)
    steps = sum(len(rows) - 1 for rows in usable.values())
    return {
        "return": float(np.expm1(growth.clip(max=700)).mean()),
        "return_bps": float(1e4 * growth.sum() / steps),
        "cost_bps": float(1e4 * costs / steps),
        "reward": float(rewards / steps),
        "orders": orders,
    }
