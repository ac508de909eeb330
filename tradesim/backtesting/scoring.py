"""Scores a policy by its backtested return, costs and reward, so that training can choose among checkpoints."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tradesim.backtesting.metrics import MAX_LOG_GROWTH, RUIN_FLOOR
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.spans import account_spans
from tradesim.engine.simulation import Simulation
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor

MAX_EPISODE_BARS = 100_000  # A good policy's equity would overflow over a much longer episode.


def score_policy(actor: Actor, simulation: Simulation, period: Period) -> dict[str, float]:
    """Backtest the policy `actor` over a period, and return its return, costs, reward and number of fills.

    `return` is the accounts' mean total return, net of costs and of the risk-free rate. `return_bps`, `cost_bps` and
    `reward` are means per bar, and `orders` counts the fills.
    """
    return score_records(backtest_period(actor, simulation, period))


def backtest_period(
    actor: Actor, simulation: Simulation, period: Period, episode_bars: int = MAX_EPISODE_BARS
) -> Iterator[Record]:
    """Backtest the policy `actor` over a period, and yield a record of each account's equity, fills and rewards.

    A period longer than `episode_bars` is cut into parts, each with a fresh account and a record of its own.
    """
    for span in account_spans(simulation, simulation.usable(period)):
        for start in range(0, len(span.rows) - 1, episode_bars):
            yield run_actor(span.part(start, start + episode_bars + 1), actor)


def score_records(records: Iterable[Record]) -> dict[str, float]:
    """Return the figures that summarise a policy's records. Returns are net of costs and of the risk-free rate.

    `return` is the accounts' mean total return, and `orders` counts the fills. `return_bps` (a log return), `cost_bps`
    and `reward` are means for one bar.
    """
    growth_by_account = defaultdict[int, float](float)
    costs = 0.0
    rewards = 0.0
    orders = 0
    steps = 0
    for record in records:
        growth_by_account[record.symbol] += np.log(record.excess[-1] / record.equity[0] or RUIN_FLOOR)
        costs += record.cost_shares().sum()
        rewards += record.rewards.sum()
        orders += record.fill_count
        steps += len(record.decisions)

    growth = np.array(list(growth_by_account.values()))
    return {
        "return": float(np.expm1(growth.clip(max=MAX_LOG_GROWTH)).mean()),
        "return_bps": float(1e4 * growth.sum() / steps),
        "cost_bps": float(1e4 * costs / steps),
        "reward": float(rewards / steps),
        "orders": orders,
    }
