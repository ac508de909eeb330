"""The registry: one SQLite file, and each version's weights in a file named after their hash."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.engine.reward import CUSTOM_TERM, TERMS
from tradesim.errors import InputError
from tradesim.files import atomic, storable, write_bytes
from tradesim.market.feature_names import FEATURES_VERSION
from tradesim.market.periods import Period, stamp
from tradesim.policies.loading import read_policy
from tradesim.policies.policy import Policy
from tradesim.policies.versions import DATABASE, VERSIONS, connect
from tradesim.storage import check_version, damaged
from tradesim_agents.online.book.state import LoopState

FORMATS = {"registry": 1, "log": 1, "state": 2}
REWARD_COLUMNS = [f"reward_{term}" for term in TERMS if term != TERMS[CUSTOM_TERM]]

# Times are nanoseconds since 1970 UTC. The log's `seat` numbers the sleeve, and it ends with `REWARD_COLUMNS`.
_SCHEMA = """
CREATE TABLE formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE state (id INTEGER PRIMARY KEY, content TEXT NOT NULL, sha256 TEXT NOT NULL);
CREATE TABLE versions (version INTEGER PRIMARY KEY, sha256 TEXT NOT NULL UNIQUE, parent INTEGER, about TEXT NOT NULL);
CREATE TRIGGER no_edit BEFORE UPDATE ON versions BEGIN SELECT RAISE(ABORT, 'versions are immutable'); END;
CREATE TRIGGER no_loss BEFORE DELETE ON versions BEGIN SELECT RAISE(ABORT, 'versions are immutable'); END;
CREATE TABLE events (id INTEGER PRIMARY KEY, time INTEGER, kind TEXT, version INTEGER, reason TEXT, details TEXT);
CREATE TABLE allocation (id INTEGER PRIMARY KEY, time INTEGER, holder TEXT, share REAL);
CREATE TABLE exclusions (id INTEGER PRIMARY KEY, start INTEGER, end INTEGER, reason TEXT);
CREATE TABLE ledger (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, bar BLOB, target REAL, earned REAL, equity REAL, units REAL);
CREATE TABLE fills (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, reason TEXT, target REAL, units REAL, price REAL, fee REAL,
    slippage REAL);
CREATE TABLE log (
    time INTEGER, symbol TEXT, seat INTEGER, version INTEGER, role TEXT, share REAL, open REAL, high REAL, low REAL,
    close REAL, volume REAL, observation BLOB, action REAL, probability REAL, guard TEXT, target REAL, equity REAL,
    fill_units REAL, fill_price REAL, cost REAL, log_return REAL, PRIMARY KEY (time, symbol, seat)) WITHOUT ROWID;
"""


class Corrupt(InputError):
    pass


class Registry:
    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder, self.sql = folder, connection

    @contextmanager
    def transaction(self, state: LoopState) -> Iterator[None]:
        """Whatever the block writes, and the state as the block leaves it, are kept together or not at all."""
        with self.sql:
            self.sql.execute("BEGIN IMMEDIATE")
            yield
            content = json.dumps(state.plain())
            self.sql.execute("REPLACE INTO state VALUES (1, ?, ?)", (content, _hash(content.encode())))
            self.sql.execute("UPDATE formats SET version = ? WHERE name = 'state'", (FORMATS["state"],))

    def state(self) -> LoopState | None:
        row = self.sql.execute("SELECT content, sha256 FROM state").fetchone()
        if row and _hash(row[0].encode()) != row[1]:
            raise damaged(self.folder / DATABASE, "its state does not match its hash")
        if not row and self.sql.execute("SELECT 1 FROM ledger").fetchone():
            raise damaged(self.folder / DATABASE, "it has traded, but its state is gone")
        if not row:
            return None
        saved = json.loads(row[0])
        check_version(self.folder / DATABASE, saved.get("features_version"), FEATURES_VERSION)
        return LoopState.from_plain(saved)

    def holds(self, policy: Policy) -> bool:
        """By its weights, since its bytes change whenever tradesim gains a setting."""
        return policy.weights_hash() in {entry["weights_sha256"] for entry in self.versions()}

    def add(self, policy: Policy, parent: int | None, about: dict[str, Any], chosen_on: Sequence[Period] = ()) -> int:
        """The file comes first. If the row is never committed, the file is merely unused.

        The row's `seen` has the dates that the policy came with. The file's also has `chosen_on`, so that a copy
        of the file still knows those.
        """
        content = policy.having_seen(chosen_on).to_bytes()
        write_bytes(self.path(_hash(content)), content)
        about = about | {"algo": policy.algo, "seen": [period.plain() for period in policy.seen]}
        about["weights_sha256"] = policy.weights_hash()
        self.sql.execute(
            "INSERT OR IGNORE INTO versions VALUES (NULL, ?, ?, ?)", (_hash(content), parent, json.dumps(about))
        )
        return int(self.sql.execute("SELECT version FROM versions WHERE sha256 = ?", (_hash(content),)).fetchone()[0])

    def path(self, sha256: str) -> Path:
        return self.folder / VERSIONS / f"{sha256}.safetensors"

    def versions(self) -> list[dict[str, Any]]:
        return [
            {"version": version, "sha256": sha256, "parent": parent, **json.loads(about)}
            for version, sha256, parent, about in self.sql.execute("SELECT * FROM versions ORDER BY version")
        ]

    def intact(self, sha256: str) -> bool:
        try:
            return _hash(self.path(sha256).read_bytes()) == sha256
        except OSError:
            return False

    def load(self, version: int) -> Policy:
        """Return a version as it was added. Its `seen` leaves out the dates on which this registry chose it."""
        sha256, about = self.sql.execute("SELECT sha256, about FROM versions WHERE version = ?", (version,)).fetchone()
        if not self.intact(sha256):
            raise Corrupt(
                f"Version {version} is corrupt: {self.path(sha256)} is missing or does not match its hash. "
                "Restore it from a copy."
            )
        seen = tuple(Period.parse(**period) for period in json.loads(about)["seen"])
        return replace(read_policy(self.path(sha256)), seen=seen)

    def record(self, time: int | None, kind: str, version: int | None, reason: str, **details: Any) -> None:
        row = (time, kind, version, storable(reason), json.dumps(details, allow_nan=False))
        self.sql.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def events(self, after: int = 0) -> list[dict[str, Any]]:
        """All but the first `after`."""
        rows = self.sql.execute("SELECT * FROM events WHERE id > ? ORDER BY id", (after,))
        return [
            {"timestamp": None if time is None else stamp(time).isoformat(), "kind": kind, "version": version}
            | {"reason": reason, **json.loads(details)}
            for _, time, kind, version, reason, details in rows
        ]

    def exclusions(self) -> list[tuple[Period, str]]:
        rows = self.sql.execute("SELECT start, end, reason FROM exclusions ORDER BY start, id")
        return [(Period(start, end), reason) for start, end, reason in rows]


@contextmanager
def opened(folder: Path, write: bool = False, create: bool = False) -> Iterator[Registry]:
    """Readers may come at any time, and see one moment. There is one writer at most."""
    path = folder / DATABASE
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --registry a folder.")
    if (folder / runs.MANIFEST).exists():
        raise InputError(f"{folder} is a run folder. Give --registry a folder of its own.")
    # Checked before SQLite sees it, which would take it for a new database and delete its write-ahead log.
    if path.is_file() and not path.stat().st_size:
        raise damaged(path, "it is empty")
    if not path.exists() and any(re.fullmatch("[0-9a-f]{64}", file.stem) for file in folder.glob("versions/*")):
        raise damaged(path, "it is missing, though its versions are there")
    if not create and not path.is_file():
        raise absent(folder)
    had_folder = folder.exists()
    with ExitStack() as stack:
        last = stack.enter_context(ExitStack())  # once the lock is free
        if write:
            stack.enter_context(runs.sole_writer(folder))
        try:
            if made := not path.exists():
                _create(path)
            sql = stack.enter_context(closing(connect(path, write)))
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
                if made and not sql.execute("SELECT 1 FROM ledger").fetchone():
                    _discard(registry)
                    if not had_folder:
                        last.callback(_remove_if_empty, folder)
                raise
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR"):
                raise damaged(path, error) from None
            raise InputError(f"Cannot use {path}: {error}. Check its disk's space and permissions.") from None


def _create(path: Path) -> None:
    """Whole or not at all, so that a database without its tables is always a damaged one."""
    with atomic(path) as scratch, closing(sqlite3.connect(scratch)) as sql:
        sql.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
        sql.executemany("INSERT INTO formats VALUES (?, ?)", FORMATS.items())
        sql.commit()
        sql.execute("PRAGMA journal_mode = WAL")


def _add_reward_columns(sql: sqlite3.Connection) -> None:
    """Rows from before a term existed have no value for it."""
    present = {name for (name,) in sql.execute("SELECT name FROM pragma_table_info('log')")}
    for name in REWARD_COLUMNS:
        if name not in present:
            sql.execute(f"ALTER TABLE log ADD COLUMN {name} REAL")


def _discard(registry: Registry) -> None:
    """A start that failed before its first bar must not bind the next attempt."""
    files = [registry.path(entry["sha256"]) for entry in registry.versions()]
    registry.sql.close()
    for file in (*files, registry.folder / DATABASE):
        file.unlink(missing_ok=True)
    _remove_if_empty(registry.folder / VERSIONS)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        (folder / ".lock").unlink(missing_ok=True)
        folder.rmdir()


def absent(folder: Path) -> InputError:
    return InputError(f"There is no registry in {folder}. `tradesim online --policy RUN --registry DIR` makes one.")


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
