"""Reads the dates on which a registry chose one of its versions.

A version's file never changes, but the rollout goes on judging the version after the file is written. So those dates
are in the registry's events, and whoever opens the file must look there.
"""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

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


def selection_periods(sql: sqlite3.Connection, version: int | None) -> list[Period]:
    """Return the periods of the gates and stages that judged this version, and those that judged its ancestors."""
    periods = []
    while version is not None:
        periods += _own_periods(sql, version)
        (version,) = sql.execute("SELECT parent FROM versions WHERE version = ?", (version,)).fetchone()
    return periods


def _own_periods(sql: sqlite3.Connection, version: int) -> list[Period]:
    periods = []
    staged_at = None
    for time, kind, details in sql.execute(
        "SELECT time, kind, details FROM events WHERE version = ? ORDER BY id", (version,)
    ).fetchall():
        if kind in ("passed", "rejected"):
            periods.append(Period.parse(**json.loads(details)["period"]))
        elif kind == "stage":
            if staged_at is None:
                staged_at = Period.start if time is None else time  # it has no time if it came before the first bar
        elif staged_at is not None:  # it was promoted, rolled back or retired
            periods += _traded(sql, staged_at, Period.start if time is None else time)
            staged_at = None
    if staged_at is not None:
        periods += _traded(sql, staged_at, Period.end)
    return periods


def _traded(sql: sqlite3.Connection, after: int, until: int) -> list[Period]:
    """Return the period of the bars that the registry took between these times, if there were any."""
    query = "SELECT min(time), max(time) FROM ledger WHERE ? < time AND time <= ?"
    first, last = sql.execute(query, (after, until)).fetchone()
    return [] if first is None else [Period(first, last)]
