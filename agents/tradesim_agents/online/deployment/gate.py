"""The offline gate: a candidate's replay over later bars, against production's and against staying flat."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.metrics import log_returns, sharpe
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.spans import account_span
from tradesim.engine.settings import MarketSettings
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.policies.policy import Policy
from tradesim.validation import off_policy
from tradesim_agents.online.book.batch import choices, simulate
from tradesim_agents.online.deployment.retrain import within
from tradesim_agents.online.settings import OnlineSettings

MIN_LOGGED = 20
_WORDS = {
    "unseen bars": "{value:.0f} of the periods that it learned from overlap these bars, and none may",
    "risk": "its drawdown is {value:.2%}, and the limit is {threshold:.2%}",
    "beats flat": "its lead over staying flat is {value:+.2f} standard errors, and it needs {threshold:g}",
    "beats production": "its lead over production is {value:+.2f} standard errors, and it needs {threshold:g}",
    "cost": "it paid {value:.2%} of the account in costs, and the limit is {threshold:.2%}",
}


class Performance(NamedTuple):
    """For each time, as a mean over the symbols."""

    returns: np.ndarray  # logs, net of costs
    costs: np.ndarray  # fractions of equity


def replayed(
    policy: Policy, panel: Panel, market: MarketSettings, period: Period, excluded: list[Period]
) -> Performance:
    simulation = simulate(panel, market, policy.layout)
    usable, times = simulation.usable(period), np.unique(panel.aligned_times[within(panel.times, [period])])[1:]
    returns, costs = np.zeros((2, len(times)))
    for symbol, rows in usable.items():
        replay = run_actor(account_span(simulation, symbol, rows), policy)
        at = times.searchsorted(panel.aligned_times[rows.start + 1 : rows.stop])
        returns += np.bincount(at, log_returns(replay.excess), len(times)) / len(usable)
        costs += np.bincount(at, replay.cost_shares(), len(times)) / len(usable)
    kept = ~within(times, excluded)  # choosing a policy by these bars would be learning from them
    return Performance(returns[kept], costs[kept])


def checks(
    candidate: Performance, production: Performance | None, seen: int, move: float, settings: OnlineSettings
) -> list[dict]:
    """Each has its gate, value, threshold, verdict and words. `seen` counts learned periods that overlap these."""
    growth, stage, gate = np.r_[0, candidate.returns.cumsum()], settings.stage, settings.gate
    results = [
        _check("unseen bars", seen, 0, above=False),
        _check("risk", (np.maximum.accumulate(growth) - growth).max(), stage.drawdown * move, above=False),
        _check("beats flat", _t(candidate.returns), gate.t_flat, above=True),
    ]
    if production is not None:
        results.append(
            _check("beats production", _t(candidate.returns - production.returns), gate.t_production, above=True)
        )
    return [*results, _check("cost", candidate.costs.sum(), stage.cost * move * len(candidate.costs), above=False)]


def from_log(policy: Policy, log: pd.DataFrame, market: MarketSettings) -> dict[str, Any] | None:
    """Estimates of the policy's net return in basis points a bar, from an explorer's rows of the event log."""
    log = log[log["log_return"].notna() & (log["guard"] == "")]
    if len(log) < MIN_LOGGED:
        return None
    observations, offered = np.stack(log["observation"].to_list()), choices(market)
    taken, wanted = (
        np.abs(actions.reshape(-1, 1) - offered).argmin(axis=1)
        for actions in (log["action"].to_numpy(), policy(observations))
    )
    rewards = 1e4 * log["log_return"].to_numpy()
    model = off_policy.reward_model(observations, taken, rewards, len(offered))
    estimates = off_policy.estimates(taken, rewards, log["probability"].to_numpy(), np.eye(len(offered))[wanted], model)
    return {"rows": len(log), **estimates}


def _t(returns: np.ndarray) -> float:
    """The mean in standard errors."""
    return (sharpe(returns) or 0.0) * math.sqrt(len(returns))


def _check(gate: str, value: float, threshold: float, above: bool) -> dict[str, Any]:
    passed = bool(value > threshold if above else value <= threshold)
    # A drawdown is kept as a log, and told as the share of the account that it took.
    told = [-math.expm1(-figure) if gate == "risk" else figure for figure in (value, threshold)]
    words = _WORDS[gate].format(value=told[0], threshold=told[1])
    return {"gate": gate, "value": float(value), "threshold": float(threshold), "passed": passed, "words": words}
