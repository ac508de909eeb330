"""What each subcommand of `tradesim registry` does. Every function returns what `--json` prints."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.evaluation import load_policy
from tradesim.files import atomic, storable, to_csv, to_parquet
from tradesim.market import Layout, Period
from tradesim_agents.online import journal, opening
from tradesim_agents.online.deployment.canary import PRODUCTION_CAP, Deployment
from tradesim_agents.online.registry import FORMATS, Registry, no_registry_error, open_registry
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.types import ROLE_NAMES, Role
from tradesim_agents.online.upgrade import upgrade_registry

MIN_HASH_PREFIX = 6  # characters that name a version
_LISTED_FIELDS = ("version", "sha256", "parent", "origin", "status", "share", "seen_excluded")
# The status of a version that has no role, by its last event. Any other event's kind is itself the status.
_STATUS_AFTER = {"rollback": "rolled back", "start": "retired", "promotion": "retired"}
_SIDE_DELAY_ADVICE = "Give that to `tradesim online` or `tradesim live` first, and the registry will remember it."
_NAMED_STAGES = {"shadow": 0.0, "production": PRODUCTION_CAP}


def list_versions(folder: Path) -> dict[str, Any]:
    """Return each policy version's status, the shares of the capital, and the dates excluded from retraining."""
    with _open_deployment(folder) as deployment:
        return {
            "versions": [{name: version[name] for name in _LISTED_FIELDS} for version in _versions(deployment)],
            "holders": deployment.shares(),
            "exclusions": _exclusions(deployment.registry),
        }


def show(folder: Path, name: str) -> dict[str, Any]:
    """Return one policy version's metadata, file path and events, and the periods that were used to select it."""
    with _open_deployment(folder) as deployment:
        registry = deployment.registry
        number = _find_version(registry, name)
        version = next(entry for entry in _versions(deployment) if entry["version"] == number)
        return version | {
            "file": str(registry.path(version["sha256"])),
            "chosen_on": [period.plain() for period in registry.selection_periods(number)],
            "events": [event for event in registry.events() if event["version"] == number],
        }


def promote(folder: Path, name: str, stage: str | None, reason: str) -> dict[str, Any]:
    """Give a policy version a larger share of the trading capital, and return the registry's record of the promotion.

    `stage` is "shadow", a share such as "5%", "production", or None for the next stage. `name` is a version's number or
    hash, or the path of a training run whose policy is first added to the registry.
    """
    with _open_deployment(folder, write=True) as deployment:
        version = _find_or_add_version(deployment, name)
        if version == deployment.version(Role.PRODUCTION):
            raise InputError(f"Version {version} is already production.")
        canary = deployment.version(Role.CANARY)
        if stage is not None:
            cap = _parse_stage(stage)
        elif version == canary:
            cap = deployment.next_cap()
        else:
            cap = deployment.settings.stage.caps[0]
        deployment.deploy(version, cap, _by_hand("Promoted", reason))
        if canary not in (None, version):
            notify(f"Version {canary} was the canary, and is retired.")
        return _last_event(deployment)


def rollback(folder: Path, name: str | None, reason: str) -> dict[str, Any]:
    """Stop trading the policy version `name`, and return the registry's record of the rollback.

    Without a name, the canary (the version on trial with a small share of capital) is rolled back, or else the
    production one.
    """
    with _open_deployment(folder, write=True) as deployment:
        wanted = _find_version(deployment.registry, name) if name else None
        for role in (Role.CANARY, Role.PRODUCTION):
            version = deployment.version(role)
            if version is not None and wanted in (None, version):
                deployment.roll_back(role, _by_hand("Rolled back", reason), by_hand=True)
                return _last_event(deployment)
        cause = f"Version {wanted} is neither production nor the canary" if wanted else "The capital is already flat"
        raise InputError(f"{cause}, so there is nothing to roll back. See `tradesim registry list`.")


def exclude(folder: Path, start: str, end: str, reason: str) -> dict[str, Any]:
    """Exclude a date range from retraining and from the testing of candidate policies.

    Return the range, the reason, and the policy versions that have already learned, or been chosen, on those dates.
    """
    with _open_deployment(folder, write=True) as deployment:
        zone = deployment.settings.timezone or next(iter(deployment.state.zones.values()), None)
        period = Period.parse(start, end, zone)
        deployment.registry.exclude(period, reason)
        return _describe_exclusion(deployment.registry, period, storable(reason))


def export_log(folder: Path, out: Path, overwrite: bool = False) -> dict[str, Any]:
    """Write the log of decisions to a parquet or CSV file, and return the number of rows and the file's path.

    Each value of the observation gets a column of its own.
    """
    suffix = out.suffix.lower()
    if suffix not in (".parquet", ".csv") or out.is_dir():
        raise InputError(f"Give the log a file name that ends in .parquet or .csv, not {out}.")
    out = out.expanduser()
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")

    with _open_deployment(folder) as deployment:
        log = journal.read_log(deployment.registry, Period())
        columns = _observation_columns(deployment.state.layout)
    observations = np.array(log.pop("observation").to_list(), np.float32).reshape(len(log), len(columns))
    log = pd.concat([log, pd.DataFrame(observations, columns=columns)], axis=1)
    log.attrs["format_version"] = FORMATS["log"]  # kept in a parquet file's metadata
    with atomic(out) as scratch:
        if suffix == ".csv":
            to_csv(log, scratch)
        else:
            to_parquet(log, scratch)
    return {"rows": len(log), "out": str(out)}


@contextmanager
def _open_deployment(folder: Path, write: bool = False) -> Iterator[Deployment]:
    """Open the policy registry in this folder, and yield the object that promotes and rolls back its versions.

    With `write`, the `with` block is one database transaction.
    """
    with open_registry(folder.expanduser(), write) as registry:
        state = registry.read_state()
        if state is None:
            raise no_registry_error(folder)
        settings = OnlineSettings.parse(state.settings)
        if write:
            upgrade_registry(registry, state)
        with registry.transaction(state) if write else nullcontext():
            yield Deployment(registry, state, settings)


def _observation_columns(layout: Layout) -> list[str]:
    """Return the exported log's name for each value of an observation."""
    lags = [f"_lag{lag}" if lag else "" for lag in reversed(range(layout.window))]
    features = [name + lag for lag in lags for name in layout.columns]
    return [f"obs_{name}" for name in (*features, *layout.account)]


def _versions(deployment: Deployment) -> list[dict[str, Any]]:
    """Return each policy version's metadata, status and share of capital, and whether it saw excluded dates."""
    registry = deployment.registry
    statuses = {event["version"]: _STATUS_AFTER.get(event["kind"], event["kind"]) for event in registry.events()}
    for role in (Role.PRODUCTION, Role.CANARY, Role.FALLBACK):
        statuses[deployment.version(role)] = ROLE_NAMES[role]
    exclusions = _exclusions(registry)

    versions = registry.versions()
    for entry in versions:
        number = entry["version"]
        entry["status"] = statuses[number] if registry.is_intact(entry["sha256"]) else "corrupt"
        entry["share"] = deployment.share_of(number)
        entry["seen_excluded"] = any(number in exclusion["seen_by"] for exclusion in exclusions)
    return versions


def _exclusions(registry: Registry) -> list[dict[str, Any]]:
    return [_describe_exclusion(registry, period, reason) for period, reason in registry.exclusions()]


def _describe_exclusion(registry: Registry, period: Period, reason: str) -> dict[str, Any]:
    """Return an excluded period's dates and reason, and the versions that learned or were chosen on those dates."""
    seen_by = []
    for entry in registry.versions():
        learned_on = [Period.parse(**seen) for seen in entry["seen"]]
        chosen_on = registry.selection_periods(entry["version"])
        if any(map(period.overlaps, [*learned_on, *chosen_on])):
            seen_by.append(entry["version"])
    return period.plain() | {"reason": reason, "seen_by": seen_by}


def _find_version(registry: Registry, name: str) -> int:
    """Return the number of the policy version that `name` refers to: "3", "v3", or a prefix of its file's hash."""
    versions = registry.versions()
    matches = [entry["version"] for entry in versions if name.removeprefix("v") == str(entry["version"])]
    if not matches and len(name) >= MIN_HASH_PREFIX:
        matches = [entry["version"] for entry in versions if entry["sha256"].startswith(name)]
    if len(matches) != 1:
        raise InputError(f"There is no version {name!r}. {registry.folder} holds versions 1 to {len(versions)}.")
    return matches[0]


def _find_or_add_version(deployment: Deployment, name: str) -> int:
    """Return the number of the policy version called `name`, and raise an error if the registry cannot trade it.

    If `name` is the path of a training run, first add that run's policy to the registry as a new version.
    """
    registry = deployment.registry
    run = Path(name).expanduser()
    if run.exists() and not name.isdecimal():
        policy = load_policy(run)
        opening.check_compatible(policy, deployment.state)
        policy.check_side_delay(deployment.settings, _SIDE_DELAY_ADVICE)
        return registry.add(policy, None, opening.describe_run(run))
    version = _find_version(registry, name)
    registry.load(version).check_side_delay(deployment.settings, _SIDE_DELAY_ADVICE)
    return version


def _parse_stage(stage: str) -> float:
    """Return the share of the capital that a value of `--stage` stands for."""
    if stage in _NAMED_STAGES:
        return _NAMED_STAGES[stage]
    try:
        cap = float(stage[:-1]) / 100 if stage.endswith("%") else float(stage)
    except ValueError:
        cap = None
    if cap is None or not 0 <= cap <= 1:
        raise InputError(f"--stage takes shadow, production, or a share of the capital such as 5%, not {stage!r}.")
    return cap


def _by_hand(action: str, reason: str) -> str:
    return f"{action} by hand: {reason.rstrip('.')}." if reason else f"{action} by hand."


def _last_event(deployment: Deployment) -> dict[str, Any]:
    return deployment.registry.events()[-1] | {"holders": deployment.shares()}
