"""The few figures by which training chooses among policies, over any number of bars."""

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.evaluation.metrics import RUIN
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.trades import cost_shares
from tradesim.market.periods import Period
from tradesim.policies.actor import Actor

PIECE_BARS = 100_000  # a good policy's equity would overflow over a much longer stretch


def judge(actor: Actor, simulation: Simulation, period: Period) -> dict[str, float]:
    """Mean log return, cost and reward a bar over a period, and the symbols' mean total return."""
    usable = simulation.usable(period)
    growth, costs, rewards, orders = np.zeros(len(usable)), 0.0, 0.0, 0
    for index, (symbol, rows) in enumerate(usable.items()):
        for start in range(0, len(rows) - 1, PIECE_BARS):
            replay = Replay(simulation, symbol, rows[start : start + PIECE_BARS + 1]).run(actor)
            equity, entries = replay.tape.equity, replay.entries
            growth[index] += np.log(equity[-1] / equity[0] or RUIN)
            costs += cost_shares(replay).sum()
            rewards, orders = rewards + replay.rewards.sum(), orders + len(entries)
    steps = sum(len(rows) - 1 for rows in usable.values())
    return {
        "return": float(np.expm1(growth.clip(max=700)).mean()),
        "return_bps": float(1e4 * growth.sum() / steps),
        "cost_bps": float(1e4 * costs / steps),
        "reward": float(rewards / steps),
        "orders": orders,
    }
