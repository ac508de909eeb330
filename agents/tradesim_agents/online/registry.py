"""Stores paper trading on disk: its history and state in SQLite, and each policy in a file named by its hash."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from tradesim import runs
from tradesim.engine import CUSTOM_TERM, TERMS
from tradesim.errors import InputError
from tradesim.evaluation import read_policy
from tradesim.files import atomic, storable, write_bytes
from tradesim.market import FEATURES_VERSION, Period, stamp
from tradesim.policies import DATABASE, VERSIONS, Policy, connect_to_registry, selection_periods
from tradesim.storage import check_version, damaged
from tradesim_agents import migrations
from tradesim_agents.online.state import LoopState
from tradesim_agents.run_folder import check_is_not_a_file

FORMATS = {"registry": 2, "log": 1, "state": 3}
ORDERS = "orders.sqlite"  # the database of a real account, which only a registry of `tradesim live` has
# The log's column for each reward term, by the term's index. Paper trading takes no custom reward.
REWARD_COLUMNS = {index: f"reward_{term}" for index, term in enumerate(TERMS) if index != CUSTOM_TERM}

# Times are nanoseconds since 1970 UTC. `journal.py` describes the last four tables.
_SCHEMA = """
CREATE TABLE formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE state (id INTEGER PRIMARY KEY, content TEXT NOT NULL, sha256 TEXT NOT NULL);
CREATE TABLE versions (version INTEGER PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, parent INTEGER, about TEXT NOT NULL);
CREATE TRIGGER no_edit BEFORE UPDATE ON versions BEGIN SELECT RAISE(ABORT, 'versions are immutable'); END;
CREATE TRIGGER no_loss BEFORE DELETE ON versions BEGIN SELECT RAISE(ABORT, 'versions are immutable'); END;
CREATE TABLE events (id INTEGER PRIMARY KEY, time INTEGER, kind TEXT, version INTEGER, reason TEXT, details TEXT);
CREATE TABLE allocation (id INTEGER PRIMARY KEY, time INTEGER, holder TEXT, share REAL);
CREATE TABLE exclusions (id INTEGER PRIMARY KEY, start INTEGER, end INTEGER, reason TEXT);
CREATE TABLE ledger (id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, bar BLOB);
CREATE TABLE statements (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, target REAL, equity REAL, units REAL, earned REAL, reward REAL,
    carry REAL, funding REAL, unfilled REAL, ended INTEGER, shortfall REAL, limits_acted INTEGER DEFAULT 0);
CREATE TABLE fills (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, reason TEXT, target REAL, units REAL, price REAL, fee REAL,
    slippage REAL, adjusted_units REAL, adjusted_price REAL, held REAL, boundary REAL, known_at INTEGER,
    restated_equity REAL);
CREATE TABLE log (
    time INTEGER, symbol TEXT, seat INTEGER, version INTEGER, role TEXT, share REAL, open REAL, high REAL, low REAL,
    close REAL, volume REAL, observation BLOB, action REAL, probability REAL, guard TEXT, target REAL, equity REAL,
    fill_units REAL, fill_price REAL, cost REAL, log_return REAL, PRIMARY KEY (time, symbol, seat)) WITHOUT ROWID;
"""
_DAMAGE_ERRORS = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR")


class CorruptVersion(InputError):
    """The error raised when a stored policy's file is missing, or does not match its recorded hash."""


class Registry:
    """The store of one paper-trading deployment: an open SQLite database of its history, and its policies' files.

    Get one from `open_registry`, and write to it only inside a `transaction`.
    """

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder = folder
        self.sql = connection

    @contextmanager
    def transaction(self, state: LoopState) -> Iterator[None]:
        """Run the `with` block as one SQLite transaction, which also saves `state` as the block leaves it."""
        with self.sql:
            self.sql.execute("BEGIN IMMEDIATE")
            yield
            content = json.dumps(state.plain())
            self.sql.execute("REPLACE INTO state VALUES (1, ?, ?)", (content, _sha256(content.encode())))
            self.sql.execute("UPDATE formats SET version = ? WHERE name = 'state'", (FORMATS["state"],))

    @property
    def has_old_tables(self) -> bool:
        """Return whether the SQLite tables have an earlier release's schema, and need an upgrade before any write."""
        (version,) = self.sql.execute("SELECT version FROM formats WHERE name = 'registry'").fetchone()
        return bool(version < FORMATS["registry"])

    def has_bars(self) -> bool:
        """Return whether any bar has been stored."""
        return self.sql.execute("SELECT 1 FROM ledger").fetchone() is not None

    def read_state(self) -> LoopState | None:
        """Return the saved settings, accounts and progress from which paper trading resumes, or None if none is saved.

        A state that an earlier release saved is upgraded. One that is lost or damaged raises an error.
        """
        path = self.folder / DATABASE
        row = self.sql.execute("SELECT content, sha256 FROM state").fetchone()
        if row is None:
            if self.has_bars():
                raise damaged(path, "it has traded, but its state is gone")
            return None
        content, sha256 = row
        if _sha256(content.encode()) != sha256:
            raise damaged(path, "its state does not match its hash")
        saved = json.loads(content)
        check_version(path, saved.get("features_version"), FEATURES_VERSION)
        return LoopState.from_plain(migrations.upgrade_registry_state(saved))

    def contains(self, policy: Policy) -> bool:
        """Return whether some stored version has this policy's weights.

        Weights are compared rather than files, since a policy's file changes whenever tradesim gains a setting.
        """
        return policy.weights_hash() in {entry["weights_sha256"] for entry in self.versions()}

    def add(self, policy: Policy, parent: int | None, about: dict[str, Any], chosen_on: Sequence[Period] = ()) -> int:
        """Store a policy under a version number, with the metadata in `about`, and return that number.

        `parent` is the version that it was fine-tuned from. `chosen_on` has the periods whose results were used to
        select it. They are marked as in-sample in the policy's file, so that a copy of the file carries them, but not
        in its database row.
        """
        content = policy.having_seen(chosen_on).to_bytes()
        sha256 = _sha256(content)
        # The file is written first: if the row is never committed, the file is merely unused.
        write_bytes(self.path(sha256), content)
        about = about | {
            "algo": policy.algo,
            "seen": [period.plain() for period in policy.seen],
            "weights_sha256": policy.weights_hash(),
        }
        self.sql.execute("INSERT OR IGNORE INTO versions VALUES (NULL, ?, ?, ?)", (sha256, parent, json.dumps(about)))
        (version,) = self.sql.execute("SELECT version FROM versions WHERE sha256 = ?", (sha256,)).fetchone()
        return int(version)

    def path(self, sha256: str) -> Path:
        """Return the path of the policy file that has this hash."""
        return self.folder / VERSIONS / f"{sha256}.safetensors"

    def versions(self) -> list[dict[str, Any]]:
        """Return each policy version's number, file hash, metadata and the version it was tuned from, oldest first."""
        return [
            {"version": version, "sha256": sha256, "parent": parent, **json.loads(about)}
            for version, sha256, parent, about in self.sql.execute("SELECT * FROM versions ORDER BY version")
        ]

    def is_intact(self, sha256: str) -> bool:
        """Return whether the policy file that is named after this hash exists and still has that hash."""
        try:
            return _sha256(self.path(sha256).read_bytes()) == sha256
        except OSError:
            return False

    def load(self, version: int) -> Policy:
        """Return the policy that has this version number, or raise `CorruptVersion` if its file is missing or altered.

        Its in-sample periods (`seen`) are those that it had before it was stored. They leave out the periods on which
        this registry tested it to decide whether to deploy it.
        """
        sha256, about = self.sql.execute("SELECT sha256, about FROM versions WHERE version = ?", (version,)).fetchone()
        if not self.is_intact(sha256):
            raise CorruptVersion(
                f"Version {version} is corrupt: {self.path(sha256)} is missing or does not match its hash. "
                "Restore it from a copy."
            )
        seen = tuple(Period.parse(**period) for period in json.loads(about)["seen"])
        return replace(read_policy(self.path(sha256)), seen=seen)

    def selection_periods(self, version: int | None, now: int | None = None) -> list[Period]:
        """Return the periods whose results were used to select a policy version, or the versions it was tuned from.

        They are the periods of its out-of-sample backtest and of its staged rollout, up to the time `now`.
        """
        return selection_periods(self.sql, version, now)

    def record_event(self, time: int | None, kind: str, version: int | None, reason: str, **details: Any) -> None:
        """Add an event, such as a promotion or a gate's result, to the timeline. Before any bar, `time` is None."""
        row = (time, kind, version, storable(reason), json.dumps(details, allow_nan=False))
        self.sql.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def events(self, skip: int = 0) -> list[dict[str, Any]]:
        """Return the recorded deployment events, such as rollbacks, oldest first, without the first `skip`."""
        events = []
        query = "SELECT time, kind, version, reason, details FROM events WHERE id > ? ORDER BY id"
        for time, kind, version, reason, details in self.sql.execute(query, (skip,)):
            timestamp = None if time is None else stamp(time).isoformat()
            event = {"timestamp": timestamp, "kind": kind, "version": version, "reason": reason}
            events.append(event | json.loads(details))
        return events

    def has_allocation(self) -> bool:
        """Return whether any division of the capital among the policies has been recorded."""
        return self.sql.execute("SELECT 1 FROM allocation").fetchone() is not None

    def record_allocation(self, time: int | None, shares: dict[str, float]) -> None:
        """Record the fractions of the trading capital that apply from `time` on, which is None before the first bar.

        The keys of `shares` are a policy version such as "v2", "explorer" (the production policy's exploring copy) or
        "flat" (cash).
        """
        rows = [(time, holder, share) for holder, share in shares.items()]
        self.sql.executemany("INSERT INTO allocation VALUES (NULL, ?, ?, ?)", rows)

    def allocation(self, first_time: int) -> pd.DataFrame:
        """Return every change in the division of the capital, as rows of `time`, `holder` (such as "v2") and `share`.

        Changes that were made before the first bar are dated `first_time`.
        """
        query = "SELECT coalesce(time, ?) AS time, holder, share FROM allocation ORDER BY id"
        return pd.read_sql_query(query, self.sql, params=[first_time])

    def exclude(self, period: Period, reason: str) -> None:
        """Record that a period's bars must not be used to retrain or to test candidate policies."""
        row = (period.start, period.end, storable(reason))
        self.sql.execute("INSERT INTO exclusions VALUES (NULL, ?, ?, ?)", row)

    def exclusions(self) -> list[tuple[Period, str]]:
        """Return the periods that must not be learned from, each with its reason, earliest first."""
        rows = self.sql.execute("SELECT start, end, reason FROM exclusions ORDER BY start, id")
        return [(Period(start, end), reason) for start, end, reason in rows]


@contextmanager
def open_registry(folder: Path, write: bool = False, create: bool = False) -> Iterator[Registry]:
    """Open the registry in a folder, and with `create` make one if there is none.

    Only one process may write at a time. Readers may open it at any time, and see a consistent snapshot. A new registry
    is deleted if the `with` block fails before a bar is stored, so that the next attempt may use other settings.
    """
    _check_folder(folder, create)
    path = folder / DATABASE
    had_folder = folder.exists()
    with ExitStack() as after_unlocking, ExitStack() as stack, explaining_errors(path):
        if write:
            stack.enter_context(runs.sole_writer(folder))
        is_new = not path.exists()
        if is_new:
            _create_database(path)
        sql = stack.enter_context(closing(connect_to_registry(path, write)))
        sql.execute("PRAGMA synchronous = FULL" if write else "BEGIN")
        formats = dict(sql.execute("SELECT name, version FROM formats"))
        for name, newest in FORMATS.items():
            check_version(path, formats.get(name), newest)
        if write:
            _add_reward_columns(sql)

        registry = Registry(folder, sql)
        try:
            yield registry
        except Exception:
            if is_new and not registry.has_bars():
                _discard(registry)
                if not had_folder:
                    after_unlocking.callback(_remove_if_empty, folder)
            raise


def no_registry_error(folder: Path) -> InputError:
    """Return an error which says that `folder` holds no paper-trading database, and which command creates one."""
    return InputError(f"There is no registry in {folder}. `tradesim online --policy RUN --registry DIR` makes one.")


def _check_folder(folder: Path, may_be_new: bool) -> None:
    """Refuse a path that cannot be a registry, or whose database has been lost."""
    path = folder / DATABASE
    check_is_not_a_file(folder, "--registry")
    if (folder / runs.MANIFEST).exists():
        raise InputError(f"{folder} is a run folder. Give --registry a folder of its own.")
    # SQLite would take an empty file for a new database, and delete its write-ahead log.
    if path.is_file() and not path.stat().st_size:
        raise damaged(path, "it is empty")
    if not path.exists() and any(re.fullmatch("[0-9a-f]{64}", file.stem) for file in folder.glob(f"{VERSIONS}/*")):
        raise damaged(path, "it is missing, though its versions are there")
    if not may_be_new and not path.is_file():
        raise no_registry_error(folder)


@contextmanager
def explaining_errors(path: Path) -> Iterator[None]:
    """Turn SQLite's errors about the database at this path into messages that say what to do."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "") in _DAMAGE_ERRORS:
            raise damaged(path, error) from None
        raise InputError(f"Cannot use {path}: {error}. Check its disk's space and permissions.") from None


def _create_database(path: Path) -> None:
    """Create the database and its tables atomically, so that a database without tables can only be a damaged one."""
    with atomic(path) as scratch, closing(sqlite3.connect(scratch)) as sql:
        sql.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
        sql.executemany("INSERT INTO formats VALUES (?, ?)", FORMATS.items())
        sql.commit()
        sql.execute("PRAGMA journal_mode = WAL")


def _add_reward_columns(sql: sqlite3.Connection) -> None:
    """Add a column to the `log` table for each reward component that has none yet. Existing rows get NULL."""
    present = {name for (name,) in sql.execute("SELECT name FROM pragma_table_info('log')")}
    for name in REWARD_COLUMNS.values():
        if name not in present:
            sql.execute(f"ALTER TABLE log ADD COLUMN {name} REAL")


def _discard(registry: Registry) -> None:
    """Close a paper-trading registry, and delete its SQLite database and its stored policy files."""
    files = [registry.path(entry["sha256"]) for entry in registry.versions()]
    registry.sql.close()
    for file in (*files, registry.folder / DATABASE):
        file.unlink(missing_ok=True)
    _remove_if_empty(registry.folder / VERSIONS)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
