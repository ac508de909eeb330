"""Each deployed policy's running returns and costs, and the checks at every bar that can get it rolled back."""

import math

from tradesim.compiler import compiled, rule
from tradesim_agents.online.types import BOOK, MAX_POLICIES, Accounts, Gate, Role, Row

VOLATILITY_BARS = 250  # over which the volatility unit is averaged
# A share that rose after a lucky start makes a fall cost more than the policy's lag behind production shows.
CAPITAL_MARGIN = 1.25


@compiled(_nrt=False)
def finish_time(accounts: Accounts, limits: Row) -> bool:
    """Close the current timestamp: add its returns and costs to each policy's metrics, and check the rollback limits.

    Return whether the trading loop must pause, because a policy has breached a limit or a scheduled review is due. The
    accounts are summed in a fixed order, so the order in which symbols' bars arrive does not change the result.
    """
    clock = accounts.clock[0]
    clock.is_open = 0
    clock.bars += 1
    _update_volatilities(accounts)

    open_accounts = 0
    for statuses in accounts.statuses:
        open_accounts += statuses[BOOK].started
    production_return = 0.0
    production_volatility = 0.0
    for holder in range(MAX_POLICIES):
        if accounts.policies[holder].role == Role.PRODUCTION:
            production_return, _ = _totals(accounts, holder)
            production_volatility = accounts.policies[holder].volatility

    must_pause = clock.bars >= clock.review_at
    for holder in range(MAX_POLICIES):
        policy = accounts.policies[holder]
        if policy.role == Role.VACANT or policy.role == Role.EXPLORER or open_accounts == 0:
            continue
        log_return, cost = _totals(accounts, holder)
        lead = (log_return - production_return) / open_accounts
        _add_bar(policy, log_return / open_accounts, cost / open_accounts, lead, limits.stage_bars)
        if limits.has_gates:
            volatility = policy.volatility if policy.volatility > 0.0 else clock.volatility
            _check_gates(policy, volatility, max(volatility, production_volatility), limits)
        must_pause = must_pause or policy.failed_gate != Gate.NONE

    for statuses in accounts.statuses:
        for status in statuses:
            status.log_return = 0.0
            status.cost = 0.0
            status.volatility = 0.0
    return must_pause and limits.has_gates != 0


@rule
def _totals(accounts: Accounts, holder: int) -> tuple[float, float]:
    """Return one policy's log return and trading costs at the current timestamp, each summed over its accounts.

    `holder` is the policy's index among those deployed. Costs are fractions of equity.
    """
    log_return = 0.0
    cost = 0.0
    for statuses in accounts.statuses:
        log_return += statuses[holder].log_return
        cost += statuses[holder].cost
    return log_return, cost


@rule
def _update_volatilities(accounts: Accounts) -> None:
    """Update the moving averages of volatility with the latest bars: the market's, and each portfolio policy's own."""
    clock = accounts.clock[0]
    clock.volatility = _averaged_volatility(clock.volatility, clock.bars - 1, accounts, BOOK)
    for holder in range(MAX_POLICIES):
        policy = accounts.policies[holder]
        policy.volatility = _averaged_volatility(policy.volatility, policy.bars, accounts, holder)


@rule
def _averaged_volatility(average: float, bars: int, accounts: Accounts, holder: int) -> float:
    """Return the moving `average` of volatility, updated with the latest bar. `bars` is the number of bars so far.

    `holder` is a deployed policy's index, or `BOOK` for the market's volatility. The new value is the mean over the
    accounts that have a bar at this timestamp, since a missing bar does not mean that the price stood still.
    """
    total = 0.0
    measured = 0
    for statuses in accounts.statuses:
        total += statuses[holder].volatility
        measured += statuses[holder].volatility > 0.0
    if measured == 0:
        return average
    span = min(max(bars, 1), VOLATILITY_BARS) if average > 0.0 else 1
    return average + (total / measured - average) / span


@rule
def _add_bar(policy: Row, log_return: float, cost: float, lead: float, stage_bars: int) -> None:
    """Add one bar's log return, cost and `lead` (log return minus the production policy's) to a policy's metrics.

    `cost` is a fraction of equity. The metrics of recent performance decay exponentially over `stage_bars` bars.
    """
    policy.bars += 1
    policy.log_return += log_return
    policy.peak = max(policy.peak, policy.log_return)
    policy.cost += cost
    policy.lead += lead
    policy.capital_loss -= policy.share * lead

    decay = 1.0 - 1.0 / stage_bars
    policy.recent_bars = decay * policy.recent_bars + 1.0
    policy.recent_return = decay * policy.recent_return + log_return
    policy.recent_lead = decay * policy.recent_lead + lead
    policy.recent_squared_lead = decay * policy.recent_squared_lead + lead * lead


@rule
def _check_gates(policy: Row, volatility: float, lead_volatility: float, limits: Row) -> None:
    """Record in `policy` the first rollback limit that it breaches, checking drawdown, then returns, then costs.

    The drawdown limit applies to every policy, and the others only to a canary. Limits are multiples of `volatility`.
    Those on trailing the production policy are multiples of `lead_volatility`, the larger of the two policies'
    volatilities, since the more volatile policy causes most of the noise in their difference.
    """
    bars = max(policy.bars, limits.stage_bars)
    max_loss = limits.shortfall * volatility * math.sqrt(bars)
    max_lag = limits.shortfall * lead_volatility * math.sqrt(bars)
    for gate, value, threshold in (
        (Gate.RISK, policy.peak - policy.log_return, limits.drawdown * volatility),
        (Gate.RETURN, -policy.log_return, max_loss),
        (Gate.RETURN_AGAINST_PRODUCTION, -policy.lead, math.sqrt(2.0) * max_lag),  # two policies' variances add up
        (Gate.CAPITAL, policy.capital_loss, CAPITAL_MARGIN * max_lag * policy.cap),
        (Gate.COST, policy.cost, limits.cost * volatility * bars),
    ):
        applies = gate == Gate.RISK or policy.role == Role.CANARY
        if applies and value > threshold:
            policy.failed_gate = gate
            policy.failed_value = value
            policy.failed_threshold = threshold
            break
