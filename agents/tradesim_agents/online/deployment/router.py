"""Who holds the capital: the sleeves, the stages of a rollout, and rollbacks."""

import math
from typing import Any

import numpy as np

from tradesim_agents.online.book.records import Gate, Role
from tradesim_agents.online.book.state import LoopState
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store.registry import Registry

DRAWS = 16  # of Thompson sampling; a single draw would swing the share between nothing and the cap
REVIEWS = 10  # of the share, in each stage


class Router:
    """Use it inside a transaction of the registry."""

    def __init__(self, registry: Registry, state: LoopState, settings: OnlineSettings) -> None:
        self.registry, self.state, self.settings = registry, state, settings
        self.sleeves, self.stage_bars = state.books.sleeves, int(settings.stage.bars or 0)
        self.recorded = self.holders() if registry.sql.execute("SELECT 1 FROM allocation").fetchone() else {}

    def sleeve(self, role: Role) -> Any:
        """The record of the sleeve with this role, or None."""
        return next((sleeve for sleeve in self.sleeves if sleeve["role"] == role), None)

    def version(self, role: Role) -> int | None:
        return None if (sleeve := self.sleeve(role)) is None else int(sleeve["version"])

    def holders(self) -> dict[str, float]:
        """Each one's share of the capital. What nobody holds is flat."""
        held = {
            "explorer" if sleeve["role"] == Role.EXPLORER else f"v{sleeve['version']}": float(sleeve["share"])
            for sleeve in self.sleeves
            if sleeve["share"]
        }
        return held if self.version(Role.PRODUCTION) else held | {"flat": 1 - sum(held.values())}

    def place(self, version: int, cap: float, reason: str, kind: str = "promotion") -> None:
        """Give a version the stage with this cap. A cap of 1 makes it production."""
        if self.version(Role.FALLBACK) == version:
            self._vacate(Role.FALLBACK)
        if self.version(Role.CANARY) != version:
            self.withdraw(f"Version {version} took its place.")
            self._fill(version, Role.CANARY)
        sleeve = self.sleeve(Role.CANARY)
        sleeve["cap"], sleeve["staged"], sleeve["harm"] = cap, self.state.clock["ticks"], 0
        if cap < 1:
            stage = f"up to {100 * cap:g}% of the capital" if cap else "the shadow stage"
            self._record("stage", version, f"{reason} It enters {'the stage of ' * bool(cap)}{stage}.", cap=cap)
        else:
            if (old := self.sleeve(Role.PRODUCTION)) is not None:
                self._vacate(Role.FALLBACK)
                old["role"] = Role.FALLBACK
            sleeve["role"] = Role.PRODUCTION
            self._record(kind, version, f"{reason} It is now production.")
        self.allocate(sample=True)

    def withdraw(self, reason: str) -> None:
        """End a rollout that has done no harm."""
        if version := self.version(Role.CANARY):
            self._record("retired", version, reason)
            self._vacate(Role.CANARY)

    def roll_back(self, role: Role, reason: str, by_hand: bool = False, **details: Any) -> None:
        version, fallback = self.version(role), self.sleeve(Role.FALLBACK)
        self._vacate(role)
        if role == Role.PRODUCTION:
            if fallback is not None and (by_hand or fallback["recent_growth"] > 0):
                fallback["role"] = Role.PRODUCTION
                reason += f" Version {fallback['version']} takes over."
            else:
                self._vacate(Role.FALLBACK)
                reason += " No policy is fit to trade, so the capital goes flat."
        self._record("retired" if role == Role.FALLBACK else "rollback", version, reason, **details)
        self.allocate(sample=True)

    def review(self) -> None:
        """Act on what the kernel has stopped for."""
        for role in (Role.FALLBACK, Role.CANARY, Role.PRODUCTION):
            if (sleeve := self.sleeve(role)) is not None and sleeve["breach"]:
                gate = Gate(sleeve["breach"]).name.lower().replace("_", " ")
                value, threshold = float(sleeve["value"]), float(sleeve["threshold"])
                reason = f"It failed the {gate} gate: {_harm(gate, value)}, and the limit is {_size(gate, threshold)}."
                self.roll_back(role, reason, gate=gate, value=value, threshold=threshold)
        if (sleeve := self.sleeve(Role.CANARY)) is not None:
            age = self.state.clock["ticks"] - sleeve["staged"]
            if age >= self.stage_bars:
                self.place(int(sleeve["version"]), self.next_cap(), f"It did no harm in {sleeve['bars']:,} bars.")
            elif age % self._interval == 0:
                self.allocate(sample=True)

    def next_cap(self) -> float:
        return next((cap for cap in self.settings.stage.caps if cap > self.sleeve(Role.CANARY)["cap"]), 1.0)

    def due(self) -> float:
        """The tick of the next review."""
        if (sleeve := self.sleeve(Role.CANARY)) is None:
            return math.inf
        age = int(self.state.clock["ticks"] - sleeve["staged"])
        return int(sleeve["staged"]) + min(age + self._interval - age % self._interval, self.stage_bars)

    def allocate(self, sample: bool = False) -> None:
        production, canary = self.version(Role.PRODUCTION), self.sleeve(Role.CANARY)
        explored = production if self.settings.explore_share and not self.settings.frozen else None
        if self.version(Role.EXPLORER) != explored:
            self._vacate(Role.EXPLORER)
            if explored:
                self._fill(explored, Role.EXPLORER)
        if canary is not None and sample:
            canary["share"] = canary["cap"] * self._wins(canary)
        spare = 1 - (0 if canary is None else canary["share"])
        exploring = min(self.settings.explore_share, spare) if explored else 0
        for role, share in ((Role.EXPLORER, exploring), (Role.PRODUCTION, spare - exploring), (Role.FALLBACK, 0)):
            if (sleeve := self.sleeve(role)) is not None:
                sleeve["share"] = share

        holders = self.holders()
        changes = [
            (self.state.time, holder, share)
            for holder, share in (dict.fromkeys(self.recorded, 0.0) | holders).items()
            if self.recorded.get(holder) != share
        ]
        self.registry.sql.executemany("INSERT INTO allocation VALUES (NULL, ?, ?, ?)", changes)
        self.recorded = holders

    @property
    def _interval(self) -> int:
        return max(self.stage_bars // REVIEWS, 1)

    def _wins(self, sleeve: Any) -> float:
        """Thompson sampling: how often a draw of the canary's recent net return beats production's."""
        weight = max(sleeve["recent_weight"], 1.0)
        mean, error = sleeve["recent_lead"] / weight, math.sqrt(sleeve["recent_square"]) / weight or 1.0
        random = np.random.default_rng([self.settings.seed, int(self.state.clock["ticks"])])
        return float((random.normal(mean, error, DRAWS) > 0).mean())

    def _fill(self, version: int, role: Role) -> None:
        sleeve = self.sleeve(Role.VACANT)
        sleeve["version"], sleeve["role"] = version, role

    def _vacate(self, role: Role) -> None:
        taken, books = self.sleeves["role"] == role, self.state.books
        self.sleeves[taken], books.holdings[:, np.r_[taken, False]], books.ledgers[:, np.r_[taken, False]] = 0, 0, 0
        books.memories[:, taken] = 0

    def _record(self, kind: str, version: int | None, reason: str, **details: Any) -> None:
        self.registry.record(self.state.time, kind, version, reason, **details)


def _size(gate: str, value: float) -> str:
    """Losses are kept as logs, and told as the share of the account that they took."""
    return f"{value if gate == 'cost' else -math.expm1(-value):.2%}"


def _harm(gate: str, value: float) -> str:
    words = {"risk": "its drawdown is {}", "return": "it lost {}", "cost": "it paid {} in costs"}
    words["capital"] = "its share has cost the capital {} in this stage"
    return words.get(gate, "it trails production by {}").format(_size(gate, value))
