"""Reads the dates on which paper trading tested a policy version, from the registry's SQLite database.

Those dates helped to select the version, so they are not out of sample. The policy's file is written before the tests
and never changes, so only the registry's events record them.
"""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from tradesim.errors import InputError
from tradesim.market.periods import Period

DATABASE = "registry.sqlite"
VERSIONS = "versions"  # the folder beside the database, in which each policy file is named after its hash
GATE_EVENTS = ("passed", "rejected")


def connect_to_registry(path: Path, write: bool) -> sqlite3.Connection:
    """Open the paper-trading registry's SQLite database in autocommit mode, even in a read-only folder.

    SQLite creates side files even when reading, so a read-only database is opened as immutable. That is done only if
    there is no write-ahead log, whose changes would be missed.
    """
    has_log = path.with_name(f"{path.name}-wal").exists()
    is_writable = os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)
    uri = path.absolute().as_uri()
    if not (write or has_log or is_writable):
        uri += "?immutable=1"
    return sqlite3.connect(uri, uri=True, isolation_level=None)


def selection_periods_of_file(path: Path) -> list[Period]:
    """Return the periods on which a registry tested the policy in this file, or none if it is not in a registry."""
    path = path.resolve()
    database = path.parent.parent / DATABASE
    # SQLite would take an empty file for a new database, and delete its write-ahead log.
    if path.parent.name != VERSIONS or not database.is_file() or not database.stat().st_size:
        return []
    try:
        with closing(connect_to_registry(database, write=False)) as sql:
            sql.execute("BEGIN")
            row = sql.execute("SELECT version FROM versions WHERE sha256 = ?", (path.stem,)).fetchone()
            return selection_periods(sql, row[0] if row else None)
    except sqlite3.DatabaseError as error:
        raise InputError(
            f"Cannot read {database}, which says on which dates {path.name} was chosen: {error}. "
            "Restore it from a copy, or copy the policy to another folder."
        ) from None


def selection_periods(sql: sqlite3.Connection, version: int | None, now: int | None = None) -> list[Period]:
    """Return the periods in which this policy version, or one it was trained from, was tested for deployment.

    The tests are approval backtests (gates) and trials with capped capital (stages). A trial still in progress ends at
    `now`, by default the last bar in the `ledger` table. The live trading loop must pass `now`, because that table is
    written only after each batch of bars.
    """
    first_bar, last_bar = sql.execute("SELECT min(time), max(time) FROM ledger").fetchone()
    if now is None:
        now = last_bar
    periods = []
    while version is not None:
        periods += _periods_of_version(sql, version, first_bar, now)
        (version,) = sql.execute("SELECT parent FROM versions WHERE version = ?", (version,)).fetchone()
    return periods


def _periods_of_version(sql: sqlite3.Connection, version: int, first_bar: int | None, now: int | None) -> list[Period]:
    """Return the periods of one policy version's approval backtests (gates) and paper-trading trials (stages)."""
    gates = []
    stages = []
    is_staged = False
    staged_since = None
    events = sql.execute("SELECT time, kind, details FROM events WHERE version = ? ORDER BY id", (version,))
    for time, kind, details in events.fetchall():
        if kind in GATE_EVENTS:
            gates.append(Period.parse(**json.loads(details)["period"]))
        elif kind == "stage" and not is_staged:
            staged_since = first_bar if time is None else time  # an event before the first bar has no time
            is_staged = True
        elif kind != "stage" and is_staged:  # it was promoted, rolled back or retired
            stages.append((staged_since, time))
            is_staged = False
    if is_staged:
        stages.append((staged_since, now))
    return gates + [
        Period(start, end) for start, end in stages if start is not None and end is not None and start < end
    ]
