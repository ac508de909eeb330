"""A round of learning: train on the bars up to now, wait for later ones, and let those judge the candidates.

A replay trains when the wait is over. In follow mode another process trains during the wait, and the gate is held after
a batch's decisions are out, so that neither holds one up.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import numpy as np

from tradesim.errors import InputError, notify
from tradesim.files import remove_link
from tradesim.market.periods import Period
from tradesim.policies.policy import Policy
from tradesim.policies.versions import selection_periods
from tradesim_agents.online.book.history import History
from tradesim_agents.online.book.records import Role
from tradesim_agents.online.deployment import gate, retrain
from tradesim_agents.online.deployment.router import Router
from tradesim_agents.online.store import journal
from tradesim_agents.online.store.registry import Corrupt

STEPS_PER_ENV = 2048
# A worker that ran to its end leaves this file, for a later run to find. Renumber it when the folder's layout changes:
# the training is then done again, from the recipe in the registry.
ENDED = "ended-v1"


class Schedule:
    def __init__(self, router: Router, history: History, policies: dict[int, Policy]) -> None:
        """`policies` holds the versions that have a sleeve."""
        self.router, self.history, self.policies = router, history, policies
        self.registry, self.state, self.settings = router.registry, router.state, router.settings
        self.folder = self.registry.folder / ".retraining"
        self.worker: subprocess.Popen[bytes] | None = None
        self.kept = self._left_by_last_run()  # whether the folder holds this round's training, ended

    def due(self) -> int:
        """The tick at which the next round starts, or this one's gate is held."""
        wait = self.settings.gate.bars if self.state.recipe else self.settings.retrain.every_bars
        return self.state.retrained + (wait or 0)

    @property
    def ready(self) -> bool:
        """Whether to `act` now, before the next decision."""
        return self.state.clock["ticks"] >= self.due() and not (self.settings.follow and self.state.recipe)

    @property
    def trained(self) -> bool:
        """Whether a gate is due on what a worker has left."""
        ended = self.kept or (self.worker is not None and self.worker.poll() is not None)
        return self.settings.follow and ended and self.state.clock["ticks"] >= self.due()

    def act(self) -> None:
        if self.state.recipe is not None:
            self._hold_gate(self.state.recipe)
            self.state.recipe = None
        if self.ready:
            self.state.recipe, self.state.retrained = self._recipe(), int(self.state.clock["ticks"])

    def launch(self) -> None:
        """In follow mode, start the training that a round is waiting for."""
        if self.settings.follow and self.state.recipe is not None and self.worker is None and not self.kept:
            self._clear()
            self._job(self.state.recipe).save(self.folder)
            with (self.folder / "stderr.txt").open("wb") as errors:
                self.worker = subprocess.Popen(
                    [sys.executable, "-P", "-m", retrain.__name__, os.fspath(self.folder)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    start_new_session=True,
                )
            with suppress(AttributeError, OSError):
                os.setpriority(os.PRIO_PROCESS, self.worker.pid, 10)

    def finish(self, received: list[int]) -> None:
        """Wait for the worker, unless a signal comes. Runs shorter than a training would otherwise never learn."""
        if self.worker is not None and self.worker.poll() is None and not received:
            notify("Waiting for the retraining to finish, for the next run to judge. Ctrl-C gives it up.")
            while self.worker.poll() is None and not received:
                time.sleep(0.1)

    def stop(self) -> None:
        if self.worker is not None and self.worker.poll() is not None and self.worker.returncode >= 0:
            with self.worker:
                (self.folder / ENDED).touch()
        elif not self.kept:
            self._clear()

    def _clear(self) -> None:
        if self.worker is not None:
            with self.worker as worker:
                worker.kill()
        self.worker, self.kept = None, False
        remove_link(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _left_by_last_run(self) -> bool:
        if self.state.recipe is None or not (self.folder / ENDED).exists():
            return False
        try:
            trained = json.loads((self.folder / "recipe.json").read_bytes())
        except (OSError, ValueError):
            return False
        return bool(trained == self.state.recipe | {"excluded": self._excluded()})

    def _recipe(self) -> dict[str, Any]:
        state, settings, now = self.state, self.settings, int(self.state.clock["time"])
        seed = int(np.random.SeedSequence([settings.seed, int(state.clock["ticks"])]).generate_state(1)[0])
        # A short run on the CPU spends its time on overheads unless it has more envs than a long run would choose.
        envs = min(max(settings.retrain.steps // STEPS_PER_ENV // 32 * 32, 32), 2048)
        sizes = {"steps": settings.retrain.steps, "num_envs": envs, "device": "cpu", "seed": seed}
        return {
            "since": int(self.history.ticks(now, settings.retrain.window_bars)[0]),
            "until": now,
            "excluded": self._excluded(),
            "parent": self.router.version(Role.PRODUCTION),
            "hard_weight": settings.retrain.hard_weight,
            "features": state.features,
            "features_version": state.features_version,
            "bar_ns": state.bar_ns,
            "settings": state.training | settings.market().plain() | sizes,
        }

    def _excluded(self) -> list[list[int]]:
        return [[period.start, period.end] for period, _ in self.registry.exclusions()]

    def _job(self, recipe: dict[str, Any]) -> retrain.Retraining:
        recipe["excluded"], parent = self._excluded(), None  # a range may have been marked during the wait
        with suppress(Corrupt):
            parent = self.registry.load(recipe["parent"]) if recipe["parent"] else None
        return retrain.Retraining.of(recipe, self.history, parent)

    def _hold_gate(self, recipe: dict[str, Any]) -> None:
        now, market = int(self.state.clock["time"]), self.settings.market()
        try:
            candidates = retrain.collect(self.folder) if self.worker or self.kept else retrain.train(self._job(recipe))
        except InputError as error:
            self.registry.record(now, "skipped", None, f"Retraining gave no candidate. {error}")
            notify(f"Retraining gave no candidate. {error}")
            return
        finally:
            self._clear()

        for origin in candidates[0].about["diverged"]:
            self.registry.record(now, "skipped", None, f"The {origin} candidate's loss stopped being finite.")
        period, excluded = Period(recipe["until"], now), [period for period, _ in self.registry.exclusions()]
        panel, log = self.history.during(period)[0], journal.read_log(self.registry, period, "explorer")
        production = self.router.version(Role.PRODUCTION)
        rival = gate.replayed(self.policies[production], panel, market, period, excluded) if production else None
        # A gate that has waited for the training judges more bars. Only its event has those, so that a candidate's
        # file is the same however long the training took.
        overdue = int(self.state.clock["ticks"]) - self.due()
        planned = Period(period.start, int(self.history.ticks(now, 1 + overdue)[0]))
        passed = {}
        for policy, about in candidates:
            parent = recipe["parent"] if about["origin"] == "tuned" else None
            chosen_on = [planned, *selection_periods(self.registry.sql, parent, now)]
            about["recipe"]["chosen_on"] = [each.plain() for each in chosen_on]
            version = self.registry.add(policy, parent, about, chosen_on)
            performance = gate.replayed(policy, panel, market, period, excluded)
            seen = sum(learned.overlaps(Period(period.start + 1, now)) for learned in policy.seen)
            checks = gate.checks(performance, rival, seen, float(self.state.clock["move"]), self.settings)
            failed = next((check for check in checks if not check["passed"]), None)
            bars = len(performance.returns)
            earned = 1e4 * float(performance.returns.sum()) / max(bars, 1)
            reason = f"The {about['origin']} candidate earned {earned:+.2f} bp a bar in {bars:,} later bars"
            if failed:
                reason += f", and was rejected: {failed['words']}"
            else:
                passed[version] = earned
            details = {"period": period.plain(), "return_bps": earned, "checks": checks}
            logged = list(policy.layout.names) == self.state.features and not policy.model.remembers  # all that it sees
            details["off_policy"] = gate.from_log(policy, log, market) if logged else None
            self.registry.record(now, "rejected" if failed else "passed", version, f"{reason}.", **details)
        if passed and self.router.version(Role.CANARY) is None:
            best = max(passed, key=passed.__getitem__)
            self.router.place(best, self.settings.stage.caps[0], "It passed the offline gate.")
