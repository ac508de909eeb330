"""Divides the capital among the deployed policies: their roles, the staged rollout of a canary, and rollbacks."""

import math
from typing import Any

import numpy as np

from tradesim_agents.online.registry import Registry
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.types import BOOK, Gate, Role, Row

THOMPSON_DRAWS = 16  # a single draw would swing the share between nothing and the cap
REVIEWS_PER_STAGE = 10
PRODUCTION_CAP = 1.0  # the stage that makes a version production

_FAILURES = {
    Gate.RISK: "its drawdown is {}",
    Gate.RETURN: "it lost {}",
    Gate.RETURN_AGAINST_PRODUCTION: "it trails production by {}",
    Gate.CAPITAL: "its share has cost the capital {} in this stage",
    Gate.COST: "it paid {} in costs",
}


class Deployment:
    """Assigns policy versions their roles and shares of the capital, and records each change in the registry.

    The roles are production, canary, explorer and fallback. Call the methods that change anything inside one of the
    registry's transactions.
    """

    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings) -> None:
        self.registry = registry
        self.state = state
        self.settings = settings
        self._stage_bars = int(settings.stage.bars or 0)
        self._review_bars = max(self._stage_bars // REVIEWS_PER_STAGE, 1)
        self._recorded_shares = self.shares() if registry.has_allocation() else {}

    def policy(self, role: Role) -> Row | None:
        """Return the version, capital share and running metrics of the policy in this role, if there is one."""
        return next((policy for policy in self.state.accounts.policies if policy["role"] == role), None)

    def version(self, role: Role) -> int | None:
        """Return the version number of the policy in this role, such as production, or None if there is none."""
        policy = self.policy(role)
        return None if policy is None else int(policy["version"])

    def share_of(self, version: int) -> float:
        """Return the fraction of the capital that a policy version trades, including through its exploring copy."""
        policies = self.state.accounts.policies
        return float(policies["share"][policies["version"] == version].sum())

    def shares(self) -> dict[str, float]:
        """Return the fraction of the trading capital that each deployed policy holds, by name.

        A name is a policy version such as "v2", "explorer" (a copy of the production policy that sometimes acts at
        random), or "flat" (cash, when no policy is in production).
        """
        shares = {}
        for policy in self.state.accounts.policies:
            if policy["share"]:
                name = "explorer" if policy["role"] == Role.EXPLORER else f"v{policy['version']}"
                shares[name] = float(policy["share"])
        if self.version(Role.PRODUCTION) is None:
            shares["flat"] = 1 - sum(shares.values())
        return shares

    def deploy(self, version: int, cap: float, reason: str, event: str = "promotion") -> None:
        """Make a policy version the canary, with at most `cap` of the capital, and retire any other canary.

        A cap of 1 makes the version the production policy instead, which is recorded as an event of the kind `event`.
        """
        if self.version(Role.FALLBACK) == version:
            self._remove(Role.FALLBACK)
        if self.version(Role.CANARY) != version:
            self.retire_canary(f"Version {version} took its place.")
            self._add(version, Role.CANARY)
        canary = self._required(Role.CANARY)
        canary["cap"] = cap
        canary["stage_start"] = self.state.bars
        canary["capital_loss"] = 0
        if cap < PRODUCTION_CAP:
            stage = f"the stage of up to {100 * cap:g}% of the capital" if cap else "the shadow stage"
            self._record("stage", version, f"{reason} It enters {stage}.", cap=cap)
        else:
            predecessor = self.policy(Role.PRODUCTION)
            if predecessor is not None:
                self._remove(Role.FALLBACK)
                predecessor["role"] = Role.FALLBACK
            canary["role"] = Role.PRODUCTION
            self._record(event, version, f"{reason} It is now production.")
        self.allocate(resample=True)

    def retire_canary(self, reason: str) -> None:
        """Remove the canary policy, if there is one, and record that as a retirement rather than a rollback."""
        version = self.version(Role.CANARY)
        if version is not None:
            self._record("retired", version, reason)
            self._remove(Role.CANARY)

    def roll_back(self, role: Role, reason: str, by_hand: bool = False, **details: Any) -> None:
        """Take the capital away from the policy that has this role, and record the reason and the `details`.

        If that is the production policy, the previous one (the fallback) takes over, provided that its recent return is
        positive or the user asked for the rollback (`by_hand`). Otherwise production's share of the capital stays in
        cash.
        """
        version = self.version(role)
        self._remove(role)
        if role == Role.PRODUCTION:
            fallback = self.policy(Role.FALLBACK)
            if fallback is not None and (by_hand or fallback["recent_return"] > 0):
                fallback["role"] = Role.PRODUCTION
                reason += f" Version {fallback['version']} takes over."
            else:
                self._remove(Role.FALLBACK)
                reason += " No policy is fit to trade, so the capital goes flat."
        self._record("retired" if role == Role.FALLBACK else "rollback", version, reason, **details)
        self.allocate(resample=True)

    def review(self) -> None:
        """Roll back each policy that has breached a limit on risk, return or cost, and then review the canary.

        When due, the canary moves to the next stage of its rollout, or has its share of the capital resampled.
        """
        for role in (Role.FALLBACK, Role.CANARY, Role.PRODUCTION):
            policy = self.policy(role)
            if policy is not None and policy["failed_gate"]:
                self._roll_back_failed(role, policy)
        canary = self.policy(Role.CANARY)
        if canary is None:
            return
        bars_in_stage = self.state.bars - canary["stage_start"]
        if bars_in_stage >= self._stage_bars:
            self.deploy(int(canary["version"]), self.next_cap(), f"It did no harm in {canary['bars']:,} bars.")
        elif bars_in_stage % self._review_bars == 0:
            self.allocate(resample=True)

    def next_cap(self) -> float:
        """Return the largest fraction of capital that the canary policy may trade in the next stage of its rollout.

        It is 1 after the last stage, when the canary would become the production policy.
        """
        cap = self._required(Role.CANARY)["cap"]
        return next((higher for higher in self.settings.stage.caps if higher > cap), PRODUCTION_CAP)

    def next_review(self) -> float:
        """Return the bar count at which the canary, the policy on trial, next has its share of capital reconsidered.

        Return infinity if there is no canary.
        """
        canary = self.policy(Role.CANARY)
        if canary is None:
            return math.inf
        stage_start = int(canary["stage_start"])
        reviews_done = (self.state.bars - stage_start) // self._review_bars
        return stage_start + min((reviews_done + 1) * self._review_bars, self._stage_bars)

    def allocate(self, resample: bool = False) -> None:
        """Set every deployed policy's share of the capital, and record the shares that change.

        The explorer, a copy of the production policy that sometimes acts at random, is replaced if production has
        changed. With `resample`, the canary's share is drawn anew by Thompson sampling.
        """
        explored = self.version(Role.PRODUCTION) if self.settings.explores else None
        if self.version(Role.EXPLORER) != explored:
            self._remove(Role.EXPLORER)
            if explored is not None:
                self._add(explored, Role.EXPLORER)

        canary = self.policy(Role.CANARY)
        if canary is not None and resample:
            canary["share"] = canary["cap"] * self._chance_of_leading(canary)
        remaining = 1 if canary is None else 1 - canary["share"]
        exploring = 0 if explored is None else min(self.settings.explore_share, remaining)
        for role, share in ((Role.EXPLORER, exploring), (Role.PRODUCTION, remaining - exploring), (Role.FALLBACK, 0)):
            policy = self.policy(role)
            if policy is not None:
                policy["share"] = share
        self._record_shares()

    def _record_shares(self) -> None:
        """Record the changed shares of the capital in the registry, and make the book rebalance to them."""
        shares = self.shares()
        with_former_holders = dict.fromkeys(self._recorded_shares, 0.0) | shares
        changed = {
            name: share for name, share in with_former_holders.items() if self._recorded_shares.get(name) != share
        }
        if changed:
            self.registry.record_allocation(self.state.time, changed)
            book = self.state.accounts.statuses[:, BOOK]
            book["must_decide"] = book["started"]
        self._recorded_shares = shares

    def _roll_back_failed(self, role: Role, policy: Row) -> None:
        gate = Gate(policy["failed_gate"])
        name = gate.name.lower().replace("_", " ")
        value = float(policy["failed_value"])
        threshold = float(policy["failed_threshold"])
        failure = _FAILURES[gate].format(_as_percent(gate, value))
        reason = f"It failed the {name} gate: {failure}, and the limit is {_as_percent(gate, threshold)}."
        self.roll_back(role, reason, gate=name, value=value, threshold=threshold)

    def _chance_of_leading(self, canary: Row) -> float:
        """Estimate the probability that the canary policy's mean net return per bar exceeds the production policy's.

        It is the positive fraction of draws from a normal distribution with the mean and standard error of their recent
        difference, as in Thompson sampling.
        """
        bars = max(canary["recent_bars"], 1.0)
        mean_lead = canary["recent_lead"] / bars
        standard_error = math.sqrt(canary["recent_squared_lead"]) / bars or 1.0
        random = np.random.default_rng([self.settings.seed, self.state.bars])
        return float((random.normal(mean_lead, standard_error, THOMPSON_DRAWS) > 0).mean())

    def _required(self, role: Role) -> Row:
        policy = self.policy(role)
        assert policy is not None
        return policy

    def _add(self, version: int, role: Role) -> None:
        vacant = self._required(Role.VACANT)
        vacant["version"] = version
        vacant["role"] = role

    def _remove(self, role: Role) -> None:
        for holder in np.flatnonzero(self.state.accounts.policies["role"] == role):
            self.state.clear_holder(int(holder))

    def _record(self, event: str, version: int | None, reason: str, **details: Any) -> None:
        self.registry.record_event(self.state.time, event, version, reason, **details)


def _as_percent(gate: Gate, value: float) -> str:
    """Format a rollback check's value or threshold as a percentage of equity.

    `value` is a fraction of equity for `Gate.COST`, and a loss in log return for every other check.
    """
    fraction = value if gate == Gate.COST else -math.expm1(-value)
    return f"{fraction:.2%}"
