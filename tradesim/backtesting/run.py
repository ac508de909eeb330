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
    """Return a new record from backtesting `decisions` over the bars of `record`, optionally in another simulation."""
    return follow(record.span.under(simulation or record.simulation), decisions)


def replay_equity(record: Record, decisions: np.ndarray, simulation: Simulation, excess: bool = False) -> np.ndarray:
    """Return the equity that these decisions would have made over a record's bars, without keeping any fills.

    With `excess`, what cash would have earned at the risk-free rate is taken out.
    """
    episode = new_episode(record.span.under(simulation), keep_fills=False).follow(decisions)
    return episode.excess if excess else episode.equity


def decide(span: AccountSpan, actor: Actor, due: np.ndarray | None = None) -> tuple[Record, np.ndarray]:
    """Backtest an actor, and return the record and the target that it chooses at the last close, for the next bar.

    `due` is a boolean mask of the bars at which a portfolio rebalances, which overrides the schedule in the settings.
    """
    episode = new_episode(span, due=due)
    decision = episode.decide(actor)
    return episode.finish(), decision


def run_in_turns(usable: dict[int, range], turns: Iterable[Turn]) -> list[list[Record]]:
    """Run continuous backtests whose policy changes from period to period, and return each backtest's records.

    Each turn is a period, its simulation, and one actor for each backtest (for example, one per seed). A new actor
    inherits the open position, and pays the costs of changing it. The turns must cover the `usable` rows in order. They
    are consumed one at a time, so a generator need not keep every simulation in memory.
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
