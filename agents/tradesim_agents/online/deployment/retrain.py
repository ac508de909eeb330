"""Trains the candidates of one round. Run as a module, it does so in a process of its own, from a folder."""

import json
import os
import sys
import threading
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

import tradesim
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Span, record_type
from tradesim.errors import InputError, Notice
from tradesim.files import write_json
from tradesim.market.features import Layout
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.policies.loading import load_policy
from tradesim.policies.policy import Policy
from tradesim_agents import migrations
from tradesim_agents.online.book.history import EARNED, History
from tradesim_agents.training.settings import TrainSettings, learner_settings_of

MIN_BARS = 100  # to learn from
PERIODS = 40  # that the training bars are cut into, to find where production did worst
WORST = 0.25


class Candidate(NamedTuple):
    policy: Policy
    about: dict[str, Any]


@dataclass(frozen=True)
class Retraining:
    """A recipe is plain data. With the registry's ledger, it gives the same candidates again."""

    recipe: dict[str, Any]  # since, until, excluded, parent, hard_weight, settings, and the features' layout
    bars: pd.DataFrame  # with `earned`, production's return in each
    parent: Policy | None

    @classmethod
    def of(cls, recipe: dict[str, Any], history: History, parent: Policy | None) -> Self:
        panel, values = history.during(Period(recipe["since"], recipe["until"]))
        return cls(recipe, panel.frame.assign(earned=np.nan_to_num(values[:, EARNED])), parent)

    def save(self, folder: Path) -> None:
        write_json(folder / "recipe.json", self.recipe)
        self.bars.to_parquet(folder / "bars.parquet")
        if self.parent:
            self.parent.save(folder / "parent.safetensors")

    @classmethod
    def load(cls, folder: Path) -> Self:
        parent = load_policy(path) if (path := folder / "parent.safetensors").exists() else None
        return cls(json.loads((folder / "recipe.json").read_bytes()), pd.read_parquet(folder / "bars.parquet"), parent)


def train(job: Retraining) -> list[Candidate]:
    """One from production's weights, where there is a production, and one from fresh weights."""
    import torch

    from tradesim_agents.training.trainer import Diverged

    # A policy that no learner made has no training to go on from.
    parents = {"tuned": job.parent, "fresh": None} if job.parent and job.parent.learner_state else {"fresh": None}
    threads, candidates, diverged = torch.get_num_threads(), [], []
    torch.set_num_threads(1)  # leaves the other cores to the trading, and makes a recipe repeat whatever their number
    try:
        with warnings.catch_warnings(action="ignore", category=Notice):
            for origin, parent in parents.items():
                try:
                    candidates.append(_candidate(job, parent))
                except Diverged:
                    diverged.append(origin)
                    if len(diverged) == len(parents):
                        raise
    finally:
        torch.set_num_threads(threads)
    return [Candidate(policy, about | {"diverged": diverged}) for policy, about in candidates]


def _candidate(job: Retraining, parent: Policy | None) -> Candidate:
    import torch

    from tradesim_agents.learners.problem import Problem
    from tradesim_agents.training.trainer import fit

    recipe, excluded = job.recipe, [Period(*period) for period in job.recipe["excluded"]]
    inherited = learner_settings_of(parent) if parent else {}
    settings = TrainSettings.parse(migrations.upgrade_config(recipe["settings"]), inherited)
    bars = job.bars[~within(job.bars["timestamp"].array.asi8, excluded)]
    if len(bars) < MIN_BARS:
        raise _too_few()
    panel = Panel(bars.assign(symbol=bars["symbol"].cat.remove_unused_categories()).reset_index(drop=True))
    layout = Layout(tuple(recipe["features"]), settings.window, settings.slow_timeframe, recipe["bar_ns"])
    layout = replace(layout, version=recipe["features_version"])
    simulation = Simulation.build(panel, settings.market(), parent.layout if parent else layout)

    pieces, validation = divide(simulation, Period(recipe["since"], recipe["until"]), excluded, settings)
    problem = Problem.of(simulation, Period(pieces[0].start, pieces[-1].end), validation, parent)
    spans = weighted_spans(simulation, pieces, panel.column("earned"), recipe["hard_weight"])
    best, _ = fit(replace(problem, spans=spans), settings)
    about = {
        "origin": "tuned" if parent else "fresh",
        "data": {"sha256": panel.digest, "rows": len(panel), "symbols": panel.symbols, **panel.span.plain()},
        "splits": {"train": problem.train.plain(), "validation": validation.plain()},
        "validation": best.validation,
        "recipe": recipe | {"settings": settings.plain()},  # all of them, since defaults may change
        "versions": {"tradesim": tradesim.__version__, "numpy": np.__version__, "torch": str(torch.__version__)},
    }
    seen = _joined([*(parent.seen if parent else ()), *pieces, validation])
    chosen_on = [Period.parse(**period) for period in recipe.get("chosen_on", ())]  # in a version's stored recipe
    return Candidate(replace(best.policy, seen=seen).having_seen(chosen_on), about)


def within(times: np.ndarray, periods: list[Period]) -> np.ndarray:
    inside = np.zeros(len(times), bool)
    for period in periods:
        inside |= (period.start <= times) & (times <= period.end)
    return inside


def divide(
    simulation: Simulation, window: Period, excluded: list[Period], settings: TrainSettings
) -> tuple[list[Period], Period]:
    """The unbroken periods to train on, and the later one that chooses the checkpoint. None spans an excluded range."""
    usable = [simulation.panel.times[rows.start : rows.stop] for rows in simulation.usable(window).values()]
    times = np.unique(np.concatenate([np.zeros(0, np.int64), *usable]))
    pieces = np.split(times, np.unique(times.searchsorted([period.start for period in excluded])))
    pieces = [piece for piece in pieces if len(piece) >= MIN_BARS // 5]
    if (count := sum(map(len, pieces))) < MIN_BARS:
        raise _too_few()
    last = pieces.pop()
    held = min(max(round(count * settings.split.validation), 2), len(last))
    pieces = [piece for piece in (*pieces, last[: -held - settings.split.gap_bars]) if len(piece) >= 2]
    if not pieces:
        raise _too_few()
    return [Period(int(piece[0]), int(piece[-1])) for piece in pieces], Period(int(last[-held]), int(last[-1]))


def weighted_spans(simulation: Simulation, pieces: list[Period], earned: np.ndarray, hard_weight: int) -> np.ndarray:
    """Episodes are drawn evenly over spans, so the periods in which production did worst are listed several times."""
    pieces_by_symbol = [item for piece in pieces for item in simulation.usable(piece).items()]
    if not pieces_by_symbol:
        raise _too_few()
    length = max(sum(len(rows) for _, rows in pieces_by_symbol) // (PERIODS * len(simulation.panel.symbols)), 2)
    spans, returns = [], []
    for symbol, rows in pieces_by_symbol:
        for starts in np.array_split(np.array(rows[:-1]), max(len(rows) // length, 1)):
            spans.append(Span(symbol, starts[0], len(starts), rows[-1]))
            returns.append(earned[starts + 1].mean())
    means = np.array(returns)
    hard = (means <= np.quantile(means, WORST)) & (means < means.max())
    return np.repeat(np.array(spans, record_type(Span)), np.where(hard, hard_weight, 1))


def _joined(periods: list[Period]) -> tuple[Period, ...]:
    joined: list[Period] = []
    for period in sorted(periods, key=lambda period: period.start):
        if joined and period.overlaps(joined[-1]):
            period = Period(joined[-1].start, max(joined.pop().end, period.end))
        joined.append(period)
    return tuple(joined)


def _too_few() -> InputError:
    return InputError(f"There are fewer than {MIN_BARS} recent bars that may be learned from.")


def collect(folder: Path) -> list[Candidate]:
    """What a worker left."""
    if not (folder / "done.json").exists():
        said = (folder / "stderr.txt").read_text(errors="replace").strip().splitlines()
        raise InputError(f"The retraining process failed: {said[-1] if said else 'it was killed.'}")
    done = json.loads((folder / "done.json").read_bytes())
    return [Candidate(load_policy(folder / f"{about['origin']}.safetensors"), about) for about in done]


def _exit_with_parent() -> None:
    os.read(0, 1)  # the pipe closes however the trading process ends
    os._exit(1)


def _work(folder: Path) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        candidates = train(Retraining.load(folder))
    except InputError as error:
        sys.exit(str(error))
    for policy, about in candidates:
        policy.save(folder / f"{about['origin']}.safetensors")
    write_json(folder / "done.json", [about for _, about in candidates])


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
