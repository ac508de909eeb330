"""The ways to run a backtest: with one strategy, with targets given in advance, or with several policies in turn."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TypeVar

import numpy as np

from tradesim.backtesting.baselines import Baseline
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.episode_kinds import lean_episode, new_episode
from tradesim.backtesting.record import Record
from tradesim.backtesting.spans import AccountSpan, account_spans
from tradesim.compiler import threads
from tradesim.engine.simulation import Simulation
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor

# One period of a walk-forward backtest, the simulation that its actors observe, and an actor for each backtest.
Turn = tuple[Period, Simulation, Sequence[Actor]]

Answer = TypeVar("Answer")

MIN_THREADED_DECISIONS = 200_000  # in one account. A shorter backtest spends most of its time in Python.
MAX_RUNNING_JOBS = 4  # Each holds a few tables of times by symbols.

# This semaphore limits how many jobs run at once. A job that starts jobs of its own finds it here, and shares it.
_job_slots: ContextVar[threading.Semaphore | None] = ContextVar("job_slots", default=None)


def run_jobs(jobs: Sequence[Callable[[], Answer]], records: Sequence[Record]) -> list[Answer]:
    """Return the answers of jobs that each work on the bars of `records`, on several cores if those are many.

    A job may call this too. It then lends its core to the inner jobs, so no more than `MAX_RUNNING_JOBS` ever run.
    """
    if records[0].decisions.size < MIN_THREADED_DECISIONS:
        return [job() for job in jobs]
    outer_slots = _job_slots.get()
    slots = outer_slots or threading.Semaphore(min(threads.available(), MAX_RUNNING_JOBS))

    def run(job: Callable[[], Answer]) -> Answer:
        token = _job_slots.set(slots)
        try:
            with slots:
                return job()
        finally:
            _job_slots.reset(token)

    if outer_slots:
        slots.release()
    try:
        return threads.for_each(run, jobs, MAX_RUNNING_JOBS)
    finally:
        if outer_slots:
            slots.acquire()


def run_backtest(simulation: Simulation, usable: dict[int, range], actor: Actor) -> list[Record]:
    """Backtest a strategy (`actor`), and return a record of the equity, decisions and fills of each account.

    `usable` maps each symbol's index to the rows to trade. Each symbol has its own account, except in a portfolio.
    """
    return [run_actor(span, actor) for span in account_spans(simulation, usable)]


def run_actor(span: AccountSpan, actor: Actor) -> Record:
    """Backtest a strategy (`actor`) on one account's bars from a flat start, and return its equity and fills."""
    return new_episode(span).run(actor).finish()


def run_baseline(span: AccountSpan, name: str) -> Record:
    """Backtest the named baseline on one account's bars, and return its equity and fills, without rewards."""
    return lean_episode(span).run(Baseline(name)).finish()


def follow(span: AccountSpan, decisions: np.ndarray) -> Record:
    """Backtest target positions given in advance on one account's bars, and return the record of equity and fills.

    `decisions[i]` is treated as if it had been chosen at the close of bar `i` of `span`.
    """
    return new_episode(span).follow(decisions).finish()


def replay(record: Record, decisions: np.ndarray, simulation: Simulation | None = None) -> Record:
    """Rerun the backtest in `record` with the target positions `decisions`, and return a record without rewards.

    It covers the same bars. Pass `simulation` to trade them under other settings, such as higher fees.
    """
    span = record.span.under(simulation or record.simulation)
    return lean_episode(span).follow(decisions).finish()


def replay_equity(record: Record, decisions: np.ndarray, simulation: Simulation, excess: bool = False) -> np.ndarray:
    """Return the equity that these decisions would have made over a record's bars, without keeping any fills.

    With `excess`, what cash would have earned at the risk-free rate is taken out.
    """
    if record.is_replayable and decisions is record.decisions and simulation is record.simulation:
        return record.excess if excess else record.equity
    episode = lean_episode(record.span.under(simulation), keep_fills=False).follow(decisions)
    return episode.excess if excess else episode.equity


def decide(
    span: AccountSpan, actor: Actor, due: np.ndarray | None = None, restate: Callable[[np.ndarray], None] | None = None
) -> tuple[Record, np.ndarray]:
    """Backtest a strategy (`actor`), and return its record of equity and fills, and its target for the next bar.

    That target is chosen at the last close. `due` is a boolean mask of the bars at which a portfolio rebalances, which
    overrides the schedule in the settings. `restate` may change the account's ledger before that last decision.
    """
    episode = new_episode(span, due=due)
    decision = episode.decide(actor, restate)
    return episode.finish(), decision


def run_in_turns(usable: dict[int, range], turns: Iterable[Turn]) -> list[list[Record]]:
    """Run continuous backtests whose policy changes from period to period, and return each backtest's records.

    Each turn is a period, its simulation, and one policy for each backtest (for example, one per seed). A new policy
    inherits the open position, and pays the costs of changing it. `usable` maps each symbol's index to the rows to
    trade, which the turns must cover in order. They are consumed one at a time, so a generator need not keep every
    simulation in memory.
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
