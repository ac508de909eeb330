"""Schedules retraining: train candidate policies on the bars so far, wait for later bars, and backtest on those.

When a file is replayed, the training runs at the end of the wait. With a live feed (`--follow`), another process trains
during the wait, and the backtest runs after a batch's decisions are printed, so that neither delays a decision.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from tradesim.engine import MarketSettings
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
    """Starts each round of retraining, and later backtests its candidate policies on unseen bars (the offline gate).

    `policies` maps each deployed version's number to its policy.
    """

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
        """Return the bar count at which pending candidate policies are tested, or else the next retraining starts."""
        wait = self.settings.gate.bars if self.state.recipe else self.settings.retrain.every_bars
        return self.state.retrained + (wait or 0)

    @property
    def is_due(self) -> bool:
        """Return whether it is time to start retraining, or to backtest retrained policies, before trading another bar.

        With a live feed it is False while a retraining is pending, since that runs in the background and must not delay
        a decision.
        """
        waits_for_background = self.settings.follow and self.state.recipe is not None
        return self.state.bars >= self.next_due() and not waits_for_background

    def is_background_gate_due(self) -> bool:
        """Return whether policies retrained in the background of a live feed are ready for their out-of-sample test.

        They are once the training process has ended and enough later bars have arrived to backtest them on.
        """
        return self.settings.follow and self.background.has_ended() and self.state.bars >= self.next_due()

    def advance(self) -> None:
        """Backtest any pending candidate policies, and then start a new round of retraining if one is due.

        Call this inside a registry transaction.
        """
        if self.state.recipe is not None:
            self._hold_gate(self.state.recipe)
            self.state.recipe = None
        if self.is_due:
            self.state.recipe = self._new_recipe()
            self.state.retrained = self.state.bars

    def start_background(self) -> None:
        """With a live feed, start the pending retraining in a background process, unless already started."""
        if self.settings.follow and self.state.recipe is not None and not self.background.has_started:
            self.background.start(self._job(self.state.recipe))

    def wait(self, received: list[int]) -> None:
        """Block until the background training ends, or a signal such as SIGINT appears in the list `received`.

        Without this wait, sessions that are shorter than a training would never produce a new policy.
        """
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
        """Return the dates, features and settings for retraining on the latest bars, as a JSON-ready dict."""
        state = self.state
        retrain = self.settings.retrain
        seed = int(np.random.SeedSequence([self.settings.seed, state.bars]).generate_state(1)[0])
        # A short run on the CPU spends its time on overheads unless it has more envs than a long run would choose.
        legs = min(max(retrain.steps // STEPS_PER_ENV // MIN_ENVS * MIN_ENVS, MIN_ENVS), MAX_ENVS)
        legs_per_env = self._portfolio_symbols_so_far() or 1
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
            "side_delay": self.settings.side_delay,
            "settings": state.training | MarketSettings.take(self.settings.remembered()) | sizes,
        }

    def _portfolio_symbols_so_far(self) -> int:
        """Return how many of a portfolio's symbols have had a bar by now, or 0 if each symbol has its own account.

        The state and the history already hold the rest of the batch, whose later listings must not affect a training.
        """
        first_times = [self.history.series[name].times[0] for name in self.state.decided_bars]
        return sum(int(first_time) <= self._now for first_time in first_times)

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
        """Store newly retrained policies in the registry, and backtest each on the bars that arrived after its data.

        `recipe` holds the dates and settings of the retraining. Of the policies that pass, the one with the highest
        return goes on trial as the canary, unless there is a canary already.
        """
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
        """Return the candidate policies from the background training, or train them now if none was started.

        If the training failed, record that as an event and return an empty list.
        """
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
