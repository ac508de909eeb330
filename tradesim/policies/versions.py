"""Reads the dates on which a registry chose one of its versions.

A version's file never changes, but the rollout goes on judging the version after the file is written. So those dates
are in the registry's events, and whoever opens the file must look there.
"""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from tradesim.errors import InputError
from tradesim.market.periods import Period

DATABASE = "registry.sqlite"
VERSIONS = "versions"  # the folder beside it, in which each file is named after its hash


def connect(path: Path, write: bool) -> sqlite3.Connection:
    """A reader needs to make files beside the database, unless it is told that no writer can come."""
    at_rest = not write and not path.with_name(f"{DATABASE}-wal").exists()
    sealed = at_rest and not (os.access(path.parent, os.W_OK) and os.access(path, os.W_OK))
    return sqlite3.connect(path.absolute().as_uri() + "?immutable=1" * sealed, uri=True, isolation_level=None)


def selection_periods_of_file(path: Path) -> list[Period]:
    """Return the selection periods of a policy file that lies in a registry, and none for any other file."""
    path = path.resolve()
    database = path.parent.parent / DATABASE
    # SQLite would take an empty file for a new database, and delete its write-ahead log.
    if path.parent.name != VERSIONS or not database.is_file() or not database.stat().st_size:
        return []
    try:
        with closing(connect(database, write=False)) as sql:
            sql.execute("BEGIN")
            row = sql.execute("SELECT version FROM versions WHERE sha256 = ?", (path.stem,)).fetchone()
            return selection_periods(sql, row and row[0])
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"Cannot read {database}, which says on which dates {path.name} was chosen: {error}. "
            "Restore it from a copy, or copy the policy to another folder."
        ) from None


def selection_periods(sql: sqlite3.Connection, version: int | None, now: int | None = None) -> list[Period]:
    """Return the periods of the gates and stages that judged this version, and those that judged its ancestors.

    A stage that is still going on ends `now`, which by default is the ledger's last bar.
    A running loop must give that time, since it writes the ledger only after each batch of bars.
    """
    first_bar, last_bar = sql.execute("SELECT min(time), max(time) FROM ledger").fetchone()
    periods = []
    while version is not None:
        periods += _own_periods(sql, version, first_bar, last_bar if now is None else now)
        (version,) = sql.execute("SELECT parent FROM versions WHERE version = ?", (version,)).fetchone()
    return periods


def _own_periods(sql: sqlite3.Connection, version: int, first_bar: int | None, now: int | None) -> list[Period]:
    gates = []
    stages: list[list[Any]] = []  # An event that came before the first bar has no time.
    is_staged = False
    for time, kind, details in sql.execute(
        "SELECT time, kind, details FROM events WHERE version = ? ORDER BY id", (version,)
    ).fetchall():
        if kind in ("passed", "rejected"):
            gates.append(Period.parse(**json.loads(details)["period"]))
        elif kind == "stage" and not is_staged:
            stages.append([first_bar if time is None else time, now])
            is_staged = True
        elif kind != "stage" and is_staged:  # it was promoted, rolled back or retired
            stages[-1][1] = time
            is_staged = False
    return gates + [Period(start, end) for start, end in stages if None not in (start, end) and start < end]
