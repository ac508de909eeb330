"""The offline gate: a backtest on unseen bars in which a new policy must beat both production and staying flat."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting import describe_return, log_returns, periods_per_year, run_backtest, sharpe
from tradesim.engine import MarketSettings
from tradesim.market import Panel, Period
from tradesim.policies import Policy
from tradesim.validation import off_policy_estimates, reward_model
from tradesim_agents.online.deployment.retraining import is_within
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.trading.batch import simulate
from tradesim_agents.online.trading.symbols import explorer_actions

BPS_PER_UNIT = 1e4
MIN_LOGGED_DECISIONS = 20  # for an estimate from the explorer's log
_DESCRIPTIONS = {
    "unseen bars": "{value:.0f} of the periods that it learned from overlap these bars, and none may",
    "risk": "its drawdown is {value:.2%}, and the limit is {threshold:.2%}",
    "beats flat": "its lead over staying flat is {value:+.2f} standard errors, and it needs {threshold:g}",
    "beats production": "its lead over production is {value:+.2f} standard errors, and it needs {threshold:g}",
    "cost": "it paid {value:.2%} of the account in costs, and the limit is {threshold:.2%}",
}


class Performance(NamedTuple):
    """A backtest's log return and trading costs at each timestamp, averaged over its accounts."""

    returns: np.ndarray  # logs, over cash and net of costs
    costs: np.ndarray  # fractions of equity


class GateResult(NamedTuple):
    """Whether a candidate policy passed its out-of-sample backtest, a sentence that says why, and the figures."""

    passed: bool
    reason: str
    details: dict[str, Any]


class OfflineGate:
    """Backtests newly trained policies over one period, to decide whether they may trade a share of the account.

    Paper trading's risk limits do not apply, and bars in the `excluded` periods do not count. `explorer_log` has the
    decisions that an epsilon-greedy copy of the production policy made in the period, for off-policy estimates.
    """

    def __init__(
        self,
        panel: Panel,
        period: Period,
        *,
        excluded: list[Period],
        production: Policy | None,
        explorer_log: pd.DataFrame,
        state: LoopState,
        settings: OnlineSettings,
    ) -> None:
        self._panel = panel
        self._period = period
        self._excluded = excluded
        self._explorer_log = explorer_log
        self._state = state
        self._settings = settings
        self._market = settings.market()
        self._production = None if production is None else self._backtest(production)

    def evaluate(self, candidate: Policy, origin: str) -> GateResult:
        """Backtest a newly trained policy, and return whether it is good enough to deploy, with the reason and figures.

        `origin` is "tuned" if it was fine-tuned from an earlier policy, or "fresh" if it was trained from scratch. It
        only affects the wording of the reason.
        """
        performance = self._backtest(candidate)
        tested = Period(self._period.start + 1, self._period.end)  # the first bar only opens the accounts
        overlaps = sum(seen.overlaps(tested) for seen in candidate.seen)
        volatility = float(self._state.accounts.clock["volatility"][0])
        checks = run_checks(performance, self._production, overlaps, volatility, self._settings)

        bars = len(performance.returns)
        return_bps = BPS_PER_UNIT * float(performance.returns.sum()) / max(bars, 1)
        bars_per_year = periods_per_year(np.unique(self._panel.aligned_times))
        earned = describe_return(return_bps, bars_per_year, bars)
        reason = f"The {origin} candidate earned {earned} in {bars:,} later bars"
        failures = [check["words"] for check in checks if not check["passed"]]
        if failures:
            reason += f", and was rejected: {failures[0]}"
        is_fully_logged = list(candidate.layout.names) == self._state.features and not candidate.model.remembers
        details = {
            "period": self._period.plain(),
            "return_bps": return_bps,
            "bars_per_year": bars_per_year,
            "checks": checks,
            "off_policy": estimate_from_log(candidate, self._explorer_log, self._market) if is_fully_logged else None,
        }
        return GateResult(not failures, f"{reason}.", details)

    def _backtest(self, policy: Policy) -> Performance:
        """Return a policy's returns and costs at each time of the period that is not excluded."""
        panel = self._panel
        simulation = simulate(panel, self._market, policy.layout, open_ended=True)
        records = run_backtest(simulation, simulation.usable(self._period), policy)
        times = np.unique(panel.aligned_times[is_within(panel.times, [self._period])])[1:]
        returns = np.zeros(len(times))
        costs = np.zeros(len(times))
        for record in records:
            step_times = record.times.copy()
            for leg in record.span.leg_spans():
                step_times[leg.steps] = panel.aligned_times[leg.rows.start : leg.rows.stop]
            places = times.searchsorted(step_times[1:]).clip(max=len(times) - 1)
            returns += np.bincount(places, log_returns(record.excess), len(times)) / len(records)
            costs += np.bincount(places, record.cost_shares(), len(times)) / len(records)
        kept = ~is_within(times, self._excluded)  # choosing a policy by these bars would be learning from them
        return Performance(returns[kept], costs[kept])


def run_checks(
    candidate: Performance, production: Performance | None, overlaps: int, volatility: float, settings: OnlineSettings
) -> list[dict[str, Any]]:
    """Check a candidate policy's backtest, and return each check's value, its threshold and whether it passed.

    `overlaps` is the number of the candidate's training periods that overlap the tested bars. The limits on drawdown
    and cost are multiples of `volatility`, the market's mean true range as a fraction of equity at the largest
    position.
    """
    growth = np.r_[0, candidate.returns.cumsum()]
    drawdown = (np.maximum.accumulate(growth) - growth).max()
    checks = [
        _at_most("unseen bars", overlaps, 0),
        _at_most("risk", drawdown, settings.stage.drawdown * volatility),
        _above("beats flat", _t_statistic(candidate.returns), settings.gate.t_flat),
    ]
    if production is not None:
        lead = candidate.returns - production.returns
        checks.append(_above("beats production", _t_statistic(lead), settings.gate.t_production))
    checks.append(_at_most("cost", candidate.costs.sum(), settings.stage.cost * volatility * len(candidate.costs)))
    return checks


def estimate_from_log(policy: Policy, log: pd.DataFrame, market: MarketSettings) -> dict[str, Any] | None:
    """Return off-policy estimates (IPS and doubly robust) of a policy's net return, in basis points a bar.

    `log` has the decisions of an epsilon-greedy copy of the production policy. Decisions with no outcome yet, or that a
    guardrail overruled, are dropped. Return None if too few remain.
    """
    log = log[log["log_return"].notna() & (log["guard"] == "")]
    if len(log) < MIN_LOGGED_DECISIONS:
        return None
    actions = explorer_actions(market)

    def nearest(chosen: np.ndarray) -> np.ndarray:
        return np.abs(chosen.reshape(-1, 1) - actions).argmin(axis=1)

    observations = np.stack(log["observation"].to_list())
    taken = nearest(log["action"].to_numpy())
    policy_probabilities = np.eye(len(actions))[nearest(policy(observations))]
    rewards = BPS_PER_UNIT * log["log_return"].to_numpy()
    model = reward_model(observations, taken, rewards, len(actions))
    estimates = off_policy_estimates(taken, rewards, log["probability"].to_numpy(), policy_probabilities, model)
    return {"rows": len(log), **estimates}


def _t_statistic(returns: np.ndarray) -> float:
    """Return the t-statistic of the mean return: the mean divided by its standard error."""
    return (sharpe(returns) or 0.0) * math.sqrt(len(returns))


def _above(gate: str, value: float, threshold: float) -> dict[str, Any]:
    return _check(gate, value, threshold, passed=value > threshold)


def _at_most(gate: str, value: float, threshold: float) -> dict[str, Any]:
    return _check(gate, value, threshold, passed=value <= threshold)


def _check(gate: str, value: float, threshold: float, passed: bool) -> dict[str, Any]:
    """Return one pass-or-fail check of a candidate policy as a dict for JSON, with a phrase that describes it."""
    shown = {"value": value, "threshold": threshold}
    if gate == "risk":  # a drawdown is kept as a log, and shown as the share of the account that it took
        shown = {name: -math.expm1(-figure) for name, figure in shown.items()}
    words = _DESCRIPTIONS[gate].format(**shown)
    return {"gate": gate, "value": float(value), "threshold": float(threshold), "passed": bool(passed), "words": words}
