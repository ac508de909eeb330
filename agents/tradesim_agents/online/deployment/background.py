"""Trains candidate policies in a background process, which leaves them in a folder where a restart can find them."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tradesim.errors import InputError
from tradesim.evaluation import load_policy
from tradesim.files import remove_link, write_json
from tradesim_agents.online.deployment.retraining import Candidate, Job, train_candidates
from tradesim_agents.workers.pool import WorkerLost, WorkerPool

NICENESS = 10  # the trading comes first
RECIPE = "recipe.json"
BARS = "bars.parquet"
PARENT = "parent.safetensors"
# A training that ran to its end writes this file last. Renumber it when the folder's layout changes: a stored training
# is then done again, from the recipe in the registry.
RESULT = "result-v2.json"


class BackgroundTraining:
    """Runs one retraining job at a time in a worker process, which keeps its files in `folder`.

    `waiting_recipe` describes the job whose candidate policies are awaited, if any. If an earlier run left that job's
    finished result in the folder, the result is reused.
    """

    def __init__(self, folder: Path, waiting_recipe: dict[str, Any] | None) -> None:
        self.folder = folder
        self.has_started = self._holds_result_of(waiting_recipe)
        self._is_running = False
        self._pool = WorkerPool(1, niceness=NICENESS, attempts=1)

    def start(self, job: Job) -> None:
        """Start training new candidate policies in a background process, discarding any earlier job."""
        self.discard()
        write_json(self.folder / RECIPE, job.recipe)
        job.bars.to_parquet(self.folder / BARS)
        if job.parent is not None:
            job.parent.save(self.folder / PARENT)
        self._pool.submit("retraining", partial(_train_from_folder, self.folder.absolute()))
        self.has_started = True
        self._is_running = True
        self.has_ended()  # the pool starts its worker when it is first polled

    def has_ended(self) -> bool:
        """Return whether a training was started and has since succeeded or failed. This call never blocks."""
        if self._is_running:
            for outcome in self._pool.collect(timeout=0):
                self._is_running = False
                self._pool.close()
                if outcome.error is not None and not isinstance(outcome.error, WorkerLost):
                    write_json(self.folder / RESULT, {"error": str(outcome.error) or repr(outcome.error)})
        return self.has_started and not self._is_running

    def candidates(self) -> list[Candidate]:
        """Return the policies that the finished retraining job saved, or raise `InputError` if the job failed."""
        path = self.folder / RESULT
        result: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {"error": "it was killed."}
        if "error" in result:
            raise InputError(f"The retraining process failed: {result['error']}")
        return [Candidate(load_policy(_candidate_path(self.folder, about)), about) for about in result["candidates"]]

    def close(self) -> None:
        """Keep a finished retraining job's files for the next run, or else stop the job and delete its files."""
        if not (self.has_ended() and (self.folder / RESULT).exists()):
            self.discard()

    def discard(self) -> None:
        """Stop the retraining process, and delete its working folder with any policies that it has trained."""
        self._pool.close()
        self.has_started = False
        self._is_running = False
        remove_link(self.folder)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _holds_result_of(self, recipe: dict[str, Any] | None) -> bool:
        if recipe is None or not (self.folder / RESULT).exists():
            return False
        try:
            return bool(json.loads((self.folder / RECIPE).read_bytes()) == recipe)
        except (OSError, ValueError):
            return False


def _train_from_folder(folder: Path) -> None:
    """Train candidate policies from the bars and settings saved in `folder`, and save the policies there.

    This runs in the background process.
    """
    parent = load_policy(folder / PARENT) if (folder / PARENT).exists() else None
    job = Job(json.loads((folder / RECIPE).read_bytes()), pd.read_parquet(folder / BARS), parent)
    candidates = train_candidates(job)
    for policy, about in candidates:
        policy.save(_candidate_path(folder, about))
    write_json(folder / RESULT, {"candidates": [about for _, about in candidates]})


def _candidate_path(folder: Path, about: dict[str, Any]) -> Path:
    return folder / f"{about['origin']}.safetensors"
