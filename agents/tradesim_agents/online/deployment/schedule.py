"""Rounds of learning: train candidates on the bars up to now, wait for later bars, and let those test the candidates.

A replay trains when the wait is over. In follow mode another process trains during the wait, and the gate is held
after a batch's decisions are out, so that neither holds up a decision.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tradesim.errors import InputError, notify
from tradesim.market import Period
from tradesim.policies import Policy
from tradesim_agents.online import journal
from tradesim_agents.online.deployment import retraining
from tradesim_agents.online.deployment.background import BackgroundTraining
from tradesim_agents.online.deployment.canary import Deployment
from tradesim_agents.online.deployment.gate import OfflineGate
from tradesim_agents.online.history import History
from tradesim_agents.online.registry import CorruptVersion
from tradesim_agents.online.types import Role

STEPS_PER_ENV = 2048
MIN_ENVS = 32
MAX_ENVS = 2048
POLL_SECONDS = 0.1


class RetrainingSchedule:
    """Starts each round of retraining and holds its offline gate. `policies` has the deployed versions, by number."""

    def __init__(self, deployment: Deployment, history: History, policies: Mapping[int, Policy]) -> None:
        self.deployment = deployment
        self.history = history
        self.policies = policies
        self.registry = deployment.registry
        self.state = deployment.state
        self.settings = deployment.settings
        waiting_recipe = self.state.recipe and self.state.recipe | {"excluded": self._excluded()}
        self.background = BackgroundTraining(self.registry.folder / ".retraining", waiting_recipe)

    def next_due(self) -> int:
        """Return the count of bars at which this round's gate is held, or else the next round starts."""
        wait = self.settings.gate.bars if self.state.recipe else self.settings.retrain.every_bars
        return self.state.retrained + (wait or 0)

    @property
    def is_due(self) -> bool:
        """Return whether to `advance` now, before the next decision. In follow mode a gate never is."""
        waits_for_background = self.settings.follow and self.state.recipe is not None
        return self.state.bars >= self.next_due() and not waits_for_background

    def is_background_gate_due(self) -> bool:
        """Return whether, in follow mode, the background training has ended and its gate has had enough bars."""
        return self.settings.follow and self.background.has_ended() and self.state.bars >= self.next_due()

    def advance(self) -> None:
        """Hold the gate of the round that is waiting, and start a new round if one is due. Use it in a transaction."""
        if self.state.recipe is not None:
            self._hold_gate(self.state.recipe)
            self.state.recipe = None
        if self.is_due:
            self.state.recipe = self._new_recipe()
            self.state.retrained = self.state.bars

    def start_background(self) -> None:
        """In follow mode, start the training that a round is waiting for, unless it has already been started."""
        if self.settings.follow and self.state.recipe is not None and not self.background.has_started:
            self.background.start(self._job(self.state.recipe))

    def wait(self, received: list[int]) -> None:
        """Wait for the background training, unless a signal is `received`, so that short runs still learn."""
        if not self.background.has_started or self.background.has_ended() or received:
            return
        notify("Waiting for the retraining to finish, for the next run to judge. Ctrl-C gives it up.")
        while not self.background.has_ended() and not received:
            time.sleep(POLL_SECONDS)

    @property
    def _now(self) -> int:
        assert self.state.time is not None
        return self.state.time

    def _new_recipe(self) -> dict[str, Any]:
        """Return the plain description of a training on the bars up to now, from which it can be repeated."""
        state = self.state
        retrain = self.settings.retrain
        seed = int(np.random.SeedSequence([self.settings.seed, state.bars]).generate_state(1)[0])
        # A short run on the CPU spends its time on overheads unless it has more envs than a long run would choose.
        legs = min(max(retrain.steps // STEPS_PER_ENV // MIN_ENVS * MIN_ENVS, MIN_ENVS), MAX_ENVS)
        legs_per_env = len(state.decided_bars) or 1
        sizes = {"steps": retrain.steps, "num_envs": -(-legs // legs_per_env), "device": "cpu", "seed": seed}
        return {
            "since": int(self.history.last_times(self._now, retrain.window_bars)[0]),
            "until": self._now,
            "excluded": self._excluded(),
            "parent": self.deployment.version(Role.PRODUCTION),
            "hard_weight": retrain.hard_weight,
            "features": state.features,
            "features_version": state.features_version,
            "bar_ns": state.bar_ns,
            "settings": state.training | self.settings.market().plain() | sizes,
        }

    def _excluded(self) -> list[list[int]]:
        return [[period.start, period.end] for period, _ in self.registry.exclusions()]

    def _job(self, recipe: dict[str, Any]) -> retraining.Job:
        recipe["excluded"] = self._excluded()  # more dates may have been excluded during the wait
        parent = None
        if recipe["parent"]:
            with suppress(CorruptVersion):
                parent = self.registry.load(recipe["parent"])
        return retraining.Job.from_journal(recipe, self.registry, self.history, parent)

    def _hold_gate(self, recipe: dict[str, Any]) -> None:
        """Store and test a round's candidates. The best that passes becomes the canary, if there is none."""
        candidates = self._collect_candidates(recipe)
        if not candidates:
            return
        period = Period(recipe["until"], self._now)
        production = self.deployment.version(Role.PRODUCTION)
        gate = OfflineGate(
            self.history.during(period),
            period,
            excluded=[excluded for excluded, _ in self.registry.exclusions()],
            production=None if production is None else self.policies[production],
            explorer_log=journal.read_log(self.registry, period, "explorer"),
            state=self.state,
            settings=self.settings,
        )
        # A gate that has waited for the training judges more bars. Only its event has those, so that a candidate's
        # file is the same however long the training took.
        overdue_bars = self.state.bars - self.next_due()
        planned_period = Period(period.start, int(self.history.last_times(self._now, 1 + overdue_bars)[0]))

        passed = {}
        for policy, about in candidates:
            parent = recipe["parent"] if about["origin"] == "tuned" else None
            chosen_on = [planned_period, *self.registry.selection_periods(parent, self._now)]
            about["recipe"]["chosen_on"] = [each.plain() for each in chosen_on]
            version = self.registry.add(policy, parent, about, chosen_on)
            result = gate.evaluate(policy, about["origin"])
            kind = "passed" if result.passed else "rejected"
            self.registry.record_event(self._now, kind, version, result.reason, **result.details)
            if result.passed:
                passed[version] = result.details["return_bps"]
        if passed and self.deployment.version(Role.CANARY) is None:
            best = max(passed, key=passed.__getitem__)
            self.deployment.deploy(best, self.settings.stage.caps[0], "It passed the offline gate.")

    def _collect_candidates(self, recipe: dict[str, Any]) -> list[retraining.Candidate]:
        """Return the background training's candidates, or train them now. A failure is recorded, and gives none."""
        try:
            if self.background.has_started:
                candidates = self.background.candidates()
            else:
                candidates = retraining.train_candidates(self._job(recipe))
        except InputError as error:
            reason = f"Retraining gave no candidate. {error}"
            self.registry.record_event(self._now, "skipped", None, reason)
            notify(reason)
            return []
        finally:
            self.background.discard()
        for origin in candidates[0].about["diverged"]:
            reason = f"The {origin} candidate's loss stopped being finite."
            self.registry.record_event(self._now, "skipped", None, reason)
        return candidates
