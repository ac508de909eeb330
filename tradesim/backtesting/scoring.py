"""The few figures by which training chooses among policies, over any number of bars."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from tradesim.backtesting.accounts import episode_over
from tradesim.backtesting.episode import Episode, Tally
from tradesim.backtesting.metrics import RUIN_FLOOR
from tradesim.engine.simulation import Simulation
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor

MAX_EPISODE_BARS = 100_000  # a good policy's equity would overflow over a much longer stretch


def score_policy(actor: Actor, simulation: Simulation, period: Period) -> dict[str, float]:
    return score_records(backtest_period(actor, simulation, period))


def backtest_period(actor: Actor, simulation: Simulation, period: Period) -> Iterator[Episode]:
    for symbol, rows in simulation.accounts(simulation.usable(period)).items():
        for start in range(0, len(rows) - 1, MAX_EPISODE_BARS):
            yield episode_over(simulation, symbol, rows[start : start + MAX_EPISODE_BARS + 1]).run(actor)


def score_records(replays: Iterable[Episode]) -> dict[str, float]:
    """Mean log return over cash's, cost and reward a bar, and the accounts' mean total return."""
    by_symbol, costs, rewards, orders, steps = defaultdict[int, float](float), 0.0, 0.0, 0, 0
    for replay in replays:
        by_symbol[replay.symbol] += np.log(replay.excess[-1] / replay.tape.equity[0] or RUIN_FLOOR)
        costs, rewards = costs + replay.cost_shares().sum(), rewards + replay.rewards.sum()
        orders, steps = orders + int(replay.tape.totals[Tally.FILLS]), steps + len(replay.rows) - 1
    growth = np.array(list(by_symbol.values()))
    return {
        "return": float(np.expm1(growth.clip(max=700)).mean()),
        "return_bps": float(1e4 * growth.sum() / steps),
        "cost_bps": float(1e4 * costs / steps),
        "reward": float(rewards / steps),
        "orders": orders,
    }
