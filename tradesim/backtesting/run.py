"""The ways to run a backtest: with an actor, with given decisions, or with several actors in turn."""

from collections.abc import Iterable, Sequence

import numpy as np

from tradesim.backtesting.episode import Episode, new_episode
from tradesim.backtesting.record import Record
from tradesim.backtesting.spans import AccountSpan, account_spans
from tradesim.engine.simulation import Simulation
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor

# One period of a walk-forward backtest, the simulation that its actors observe, and an actor for each backtest.
Turn = tuple[Period, Simulation, Sequence[Actor]]


def run_backtest(simulation: Simulation, usable: dict[int, range], actor: Actor) -> list[Record]:
    """Run an actor over these rows of each symbol, and return a record for each account."""
    return [run_actor(span, actor) for span in account_spans(simulation, usable)]


def run_actor(span: AccountSpan, actor: Actor) -> Record:
    """Run an actor over one account's bars, starting from cash, and return the record."""
    return new_episode(span).run(actor).finish()


def follow(span: AccountSpan, decisions: np.ndarray) -> Record:
    """Carry out `decisions[step]` as if made at the close of each of an account's bars, and return the record."""
    return new_episode(span).follow(decisions).finish()


def replay(record: Record, decisions: np.ndarray, simulation: Simulation | None = None) -> Record:
    """Return what these decisions would have done over a record's bars, in its own simulation or in another."""
    return follow(record.span.under(simulation or record.simulation), decisions)


def replay_equity(record: Record, decisions: np.ndarray, simulation: Simulation, excess: bool = False) -> np.ndarray:
    """Return the equity that these decisions would have made over a record's bars, without keeping any fills.

    With `excess`, what cash would have earned at the risk-free rate is taken out.
    """
    episode = new_episode(record.span.under(simulation), keep_fills=False).follow(decisions)
    return episode.excess if excess else episode.equity


def decide(span: AccountSpan, actor: Actor, due: np.ndarray | None = None) -> tuple[Record, np.ndarray]:
    """Run an actor as if more bars were to come, and return the record and its decision at the last close.

    `due` says at which steps a portfolio's decision counts, in place of the usual schedule.
    """
    episode = new_episode(span, due=due)
    decision = episode.decide(actor)
    return episode.finish(), decision


def run_in_turns(usable: dict[int, range], turns: Iterable[Turn]) -> list[list[Record]]:
    """Run unbroken backtests whose policy changes at each turn, and return each one's records.

    Every turn has an actor for each backtest, such as one a seed. It inherits the position, and pays to change it.
    The turns must cover the `usable` rows in order. They are taken one at a time, so a generator of them need not
    keep every simulation in memory.
    """
    backtests: list[list[Episode]] = []
    for period, simulation, actors in turns:
        if not backtests:
            spans = account_spans(simulation, usable)
            backtests = [[new_episode(span) for span in spans] for _ in actors]
        for episodes, actor in zip(backtests, actors, strict=True):
            for account, episode in enumerate(episodes):
                steps = episode.span.steps_in(period)
                stop = min(steps.stop, len(episode.span.rows) - 1)
                if steps.start < stop:
                    episodes[account] = episode.continued_in(simulation).run(actor, steps.start, stop)
    return [[episode.finish() for episode in episodes] for episodes in backtests]
