"""Settles what a run will be, new or resumed, before anything is written."""

import hashlib
import importlib.metadata
import json
import platform
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import tradesim
from tradesim import runs
from tradesim.backtesting.baselines import Baseline
from tradesim.backtesting.notices import warn_of_problems
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.spans import account_spans
from tradesim.config import read_toml
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import Period
from tradesim.market.reading import describe_source
from tradesim.market.splits import Splits
from tradesim.policies.actor import Targets
from tradesim.policies.loading import load_policy
from tradesim.policies.policy import Policy
from tradesim.storage import damaged
from tradesim_agents import migrations
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import note_doubts, prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings, learner_settings_of
from tradesim_agents.training.unused import check_unused

# These do not alter what is learned, so a resumed run may change them.
FREE_ON_RESUME = ("device", "checkpoint_seconds", "tensorboard")


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    problem: Problem
    splits: Splits
    manifest: dict[str, Any]


def unused_folder(name: str) -> Path:
    stem = f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}"
    return next(path for n in count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())


def inherit(given: dict[str, Any]) -> tuple[TrainSettings, Policy | None]:
    """With `init_from`, the parent policy's market, learner and network are the defaults."""
    if not given.get("init_from"):
        return TrainSettings.parse(given), None
    TrainSettings.parse({"init_from": given["init_from"]})  # refuses what is not a path
    parent = load_policy(given["init_from"])
    # A band rule has no network to hand on, so any learner can start from it.
    inherited = learner_settings_of(parent) if parent.learner_state else {}
    return TrainSettings.parse(parent.default_settings(given), inherited, given), parent


def new(bars: Source, given: dict[str, Any]) -> Plan:
    settings, parent = inherit(given)
    check_unused(settings)
    panel = Panel.read(bars, settings)
    problem, splits = _problem(panel, settings, parent, None)
    libraries = ("numpy", "numba", "pandas", "gymnasium", "torch")
    manifest = {
        "status": "training",
        "algo": settings.algo,
        "seed": settings.seed,
        "data": {"source": describe_source(bars), "sha256": panel.digest, "rows": len(panel), "symbols": panel.symbols},
        "splits": splits.plain(),
        "versions": {"tradesim": tradesim.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in libraries},
    }
    return Plan(settings, problem, splits, manifest)


def fingerprint(config: dict[str, Any]) -> str:
    fixed = {name: value for name, value in config.items() if name not in FREE_ON_RESUME}
    return hashlib.sha256(json.dumps(fixed, sort_keys=True, default=str).encode()).hexdigest()


def stored_settings(folder: Path, given: dict[str, Any]) -> TrainSettings:
    stored = read_toml(folder / runs.CONFIG)
    anew = f"start a new run with --init-from {folder}" if (folder / runs.POLICY).exists() else "start a new run"
    if fingerprint(stored) != runs.read_manifest(folder).get("config_sha256"):
        raise InputError(f"{folder / runs.CONFIG} has changed since the run began. Put it back, or {anew}.")
    before, after = (
        TrainSettings.parse(migrations.upgrade_config(stored)),
        TrainSettings.parse(migrations.upgrade_config(stored), given),
    )
    for name, _ in TrainSettings.leaves():
        if name not in FREE_ON_RESUME and (old := before.lookup(name)) != (asked := after.lookup(name)):
            raise InputError(
                f"{folder} was started with {name} = {old}, so it cannot resume with {asked}. "
                f"To go on under other settings, {anew}."
            )
    return after


def resumed(folder: Path, bars: Source, given: dict[str, Any]) -> Plan:
    manifest, settings = runs.read_manifest(folder), stored_settings(folder, given)
    try:
        source, digest = manifest["data"]["source"], manifest["data"]["sha256"]
        splits = Splits(**{name: Period.parse(**period) for name, period in manifest["splits"].items()})
    except (KeyError, TypeError) as error:
        raise damaged(folder / runs.MANIFEST, error) from None
    if bars is None and source == "DataFrame":
        raise InputError(f"{folder} was trained on a DataFrame. Give the same bars again to resume it.")
    try:
        wanted = source if bars is None and source != "sample" else bars
        panel = migrations.read_stored_bars(wanted, settings, digest, str(manifest["versions"]["tradesim"]))
    except InputError as error:
        raise InputError(f"{error} If the run's bars have moved, give their new path with --resume.") from None
    if panel.digest != digest:
        raise InputError(f"These are not the bars that {folder} was started on ({source}). Resume with the same bars.")
    parent = load_policy(folder / runs.PARENT) if settings.init_from else None
    return Plan(settings, *_problem(panel, settings, parent, splits.shown_in(panel.zone)), manifest)


def _problem(
    panel: Panel, settings: TrainSettings, parent: Policy | None, splits: Splits | None
) -> tuple[Problem, Splits]:
    simulation = prepare_simulation(panel, settings, parent)
    splits = splits or split_periods(simulation, settings)
    note_doubts(simulation, settings)
    for name in ("validation", "test"):
        if parent is not None and any(getattr(splits, name).overlaps(seen) for seen in parent.seen):
            notify(f"The init_from policy has seen dates of the {name} period, so its result is not out of sample.")
    # One order in each symbol, so that lots too large for the cash are told now and not taken for "no edge".
    usable = simulation.usable(splits.train)
    if settings.portfolio and usable:
        first_orders = [
            run_actor(span.part(-2), Baseline("equal-weight")) for span in account_spans(simulation, usable)
        ]
    else:
        largest = Targets(np.broadcast_to(max(settings.positions, key=abs), len(panel)))
        first_orders = [run_actor(span.part(0, 2), largest) for span in account_spans(simulation, usable)]
    for order in first_orders:
        warn_of_problems([order])
    return Problem.of(simulation, splits.train, splits.validation, parent), splits
