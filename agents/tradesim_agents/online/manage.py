"""What `tradesim registry` does."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.files import atomic, storable, to_csv, to_parquet
from tradesim.market.periods import Period
from tradesim.policies.loading import load_policy
from tradesim.policies.versions import selection_periods
from tradesim_agents.online import opening
from tradesim_agents.online.book.records import ROLES, Role
from tradesim_agents.online.deployment.router import Router
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store import journal
from tradesim_agents.online.store.registry import FORMATS, Registry, absent, opened

_STATUS = {"rollback": "rolled back"}


def listing(folder: Path) -> dict[str, Any]:
    with _routed(folder) as router:
        versions = _versions(router)
        brief = ("version", "sha256", "parent", "origin", "status", "share", "seen_excluded")
        return {
            "versions": [{name: version[name] for name in brief} for version in versions],
            "holders": router.holders(),
            "exclusions": _exclusions(router.registry),
        }


def show(folder: Path, name: str) -> dict[str, Any]:
    with _routed(folder) as router:
        registry, number = router.registry, _find(router.registry, name)
        version = next(entry for entry in _versions(router) if entry["version"] == number)
        events = [event for event in registry.events() if event["version"] == number]
        chosen_on = [period.plain() for period in selection_periods(registry.sql, number)]
        return version | {"file": str(registry.path(version["sha256"])), "chosen_on": chosen_on, "events": events}


def promote(folder: Path, name: str, stage: str | None, reason: str) -> dict[str, Any]:
    """`name` is a version, or a run to add as one. Without `stage`, it goes one stage further."""
    with _routed(folder, write=True, doing="promote a version") as router:
        registry, run = router.registry, Path(name).expanduser()
        if run.exists() and not name.isdecimal():
            opening.check_joins(policy := load_policy(run), router.state)
            version = registry.add(policy, None, opening.about_run(run))
        else:
            registry.load(version := _find(registry, name))
        if version == router.version(Role.PRODUCTION):
            raise InputError(f"Version {version} is already production.")
        following = router.next_cap() if version == router.version(Role.CANARY) else router.settings.stage.caps[0]
        canary = router.version(Role.CANARY)
        router.place(version, following if stage is None else _cap(stage), _by_hand("Promoted", reason))
        if canary not in (None, version):
            notify(f"Version {canary} was the canary, and is retired.")
        return _change(router)


def rollback(folder: Path, name: str | None, reason: str) -> dict[str, Any]:
    """Without a name: the canary if there is one, and otherwise production."""
    with _routed(folder, write=True, doing="roll back") as router:
        wanted = name and _find(router.registry, name)
        roles = (Role.CANARY, Role.PRODUCTION)
        trading = [role for role in roles if (held := router.version(role)) and held == (wanted or held)]
        if not trading:
            who = f"Version {wanted} is neither production nor the canary" if wanted else "The capital is already flat"
            raise InputError(f"{who}, so there is nothing to roll back. See `tradesim registry list`.")
        router.roll_back(trading[0], _by_hand("Rolled back", reason), by_hand=True)
        return _change(router)


def exclude(folder: Path, start: str, end: str, reason: str) -> dict[str, Any]:
    with _routed(folder, write=True) as router:
        period = Period.parse(start, end, router.settings.timezone or next(iter(router.state.zones.values()), None))
        row = (period.start, period.end, storable(reason))
        router.registry.sql.execute("INSERT INTO exclusions VALUES (NULL, ?, ?, ?)", row)
        return _exclusion(router.registry, period, row[2])


def export_log(folder: Path, out: Path, overwrite: bool = False) -> dict[str, Any]:
    """The event log, with a column for each value of the observation."""
    if out.suffix.lower() not in (".parquet", ".csv") or out.is_dir():
        raise InputError(f"Give the log a file name that ends in .parquet or .csv, not {out}.")
    if (out := out.expanduser()).exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")
    with _routed(folder, doing="keep a log") as router:
        log, layout = journal.read_log(router.registry, Period()), router.state.layout
    lags = [f"_lag{lag}" if lag else "" for lag in reversed(range(layout.window))]
    names = [f"obs_{name}" for name in (*(name + lag for lag in lags for name in layout.columns), *layout.account)]
    observed = np.array(log.pop("observation").to_list(), np.float32).reshape(len(log), len(names))
    log = pd.concat([log, pd.DataFrame(observed, columns=names)], axis=1)
    log.attrs["format_version"] = FORMATS["log"]  # kept in a parquet file's metadata
    with atomic(out) as scratch:
        if out.suffix.lower() == ".csv":
            to_csv(log, scratch)
        else:
            to_parquet(log, scratch)
    return {"rows": len(log), "out": str(out)}


@contextmanager
def _routed(folder: Path, write: bool = False, doing: str = "") -> Iterator[Router]:
    """`doing` names what a portfolio's registry cannot do."""
    with opened(folder.expanduser(), write) as registry:
        if (state := registry.state()) is None:
            raise absent(folder)
        router = Router(registry, state, OnlineSettings.parse(state.settings))
        if doing and router.settings.portfolio:
            raise InputError(f"{folder} trades a portfolio with one frozen policy, and cannot {doing} yet.")
        with registry.transaction(state) if write else nullcontext():
            yield router


def _versions(router: Router) -> list[dict[str, Any]]:
    registry, exclusions = router.registry, _exclusions(router.registry)
    status = {event["version"]: _STATUS.get(event["kind"], event["kind"]) for event in registry.events()}
    status = {version: "retired" if kind in ("start", "promotion") else kind for version, kind in status.items()}
    status |= {router.version(role): ROLES[role] for role in (Role.PRODUCTION, Role.CANARY, Role.FALLBACK)}
    return [
        entry
        | {
            "status": status[entry["version"]] if registry.intact(entry["sha256"]) else "corrupt",
            "share": float(router.sleeves["share"][router.sleeves["version"] == entry["version"]].sum()),
            "seen_excluded": any(entry["version"] in exclusion["seen_by"] for exclusion in exclusions),
        }
        for entry in registry.versions()
    ]


def _exclusions(registry: Registry) -> list[dict[str, Any]]:
    return [_exclusion(registry, period, reason) for period, reason in registry.exclusions()]


def _exclusion(registry: Registry, period: Period, reason: str) -> dict[str, Any]:
    seen_by = [
        entry["version"]
        for entry in registry.versions()
        if any(period.overlaps(Period.parse(**seen)) for seen in entry["seen"])
    ]
    return period.plain() | {"reason": reason, "seen_by": seen_by}


def _find(registry: Registry, name: str) -> int:
    """By its number, with or without a v, or by the start of its hash."""
    versions = registry.versions()
    matches = [entry["version"] for entry in versions if name.removeprefix("v") == str(entry["version"])]
    matches = matches or [entry["version"] for entry in versions if len(name) >= 6 and entry["sha256"].startswith(name)]
    if len(matches) != 1:
        raise InputError(f"There is no version {name!r}. {registry.folder} holds versions 1 to {len(versions)}.")
    return matches[0]


def _cap(stage: str) -> float:
    try:
        cap = {"shadow": 0.0, "production": 1.0}.get(stage)
        cap = cap if cap is not None else float(stage[:-1]) / 100 if stage.endswith("%") else float(stage)
    except ValueError:
        cap = -1.0
    if not 0 <= cap <= 1:
        raise InputError(f"--stage takes shadow, production, or a share of the capital such as 5%, not {stage!r}.")
    return cap


def _by_hand(action: str, reason: str) -> str:
    return f"{action} by hand: {reason.rstrip('.')}." if reason else f"{action} by hand."


def _change(router: Router) -> dict[str, Any]:
    return router.registry.events()[-1] | {"holders": router.holders()}
