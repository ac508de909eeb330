"""Stores the real account in `orders.sqlite`, beside the registry's own database.

It has a database and a lock of its own, so that another process can close the positions whatever the runner is doing.

- `account` has the current `Account`.
- `orders` has each `Order`, which is committed before it is sent.
- `targets` has a row for each symbol and each decision that the real account has followed.
- `payments` has whatever else changed its cash or its units.
- `halt` has a row while the user has halted trading.
"""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from filelock import FileLock, Timeout

from tradesim.errors import InputError
from tradesim.files import atomic
from tradesim.policies import connect_to_registry
from tradesim.storage import check_version, damaged
from tradesim_agents.online.live.types import Account, Halt, Holding, Order, Status, exact
from tradesim_agents.online.registry import ORDERS, explaining_errors

FORMAT = 1
LOCK = ".orders.lock"
LOCK_SECONDS = 300  # The lock is held for one round of requests, each of which has a timeout.
LOCK_POLL_SECONDS = 0.01

_SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE account (id INTEGER PRIMARY KEY, content TEXT NOT NULL);
CREATE TABLE halt (id INTEGER PRIMARY KEY, kind TEXT NOT NULL);
CREATE TABLE orders (
    id TEXT PRIMARY KEY, time INTEGER, symbol TEXT, reason TEXT, close REAL, price REAL, wanted REAL, held REAL,
    units REAL, sent_at INTEGER, status TEXT, filled REAL, fill_price REAL, fee REAL, filled_at INTEGER,
    missing_since INTEGER, message TEXT);
CREATE INDEX orders_by_status ON orders (status);
CREATE TABLE targets (
    time INTEGER, symbol TEXT, close REAL, sized_at INTEGER, price REAL, simulated REAL, scale REAL, wanted REAL,
    held REAL, equity REAL, account_equity REAL, PRIMARY KEY (time, symbol));
CREATE TABLE payments (id TEXT PRIMARY KEY, time INTEGER, symbol TEXT, kind TEXT, amount REAL, units REAL);
"""


class Records:
    """The open database of a real account. Change the account only while `locked`, and inside a `transaction`."""

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder = folder
        self.sql = connection
        self._lock = FileLock(folder / LOCK, timeout=LOCK_SECONDS)

    @contextmanager
    def locked(self) -> Iterator[Account]:
        """Wait until no other process is reading the venue's account or sending orders, and yield the account."""
        try:
            self._lock.acquire(poll_interval=LOCK_POLL_SECONDS)
        except Timeout:
            raise InputError(f"Another process is stuck sending the orders of {self.folder}. Stop it.") from None
        try:
            yield self.read_account()
        finally:
            self._lock.release()

    @contextmanager
    def transaction(self, account: Account) -> Iterator[None]:
        """Run the `with` block as one SQLite transaction, which also saves `account` as the block leaves it."""
        with self.sql:
            self.sql.execute("BEGIN IMMEDIATE")
            yield
            self.sql.execute("REPLACE INTO account VALUES (1, ?)", (_as_json(account),))

    def read_account(self) -> Account:
        """Return the account as it was last saved."""
        (content,) = self.sql.execute("SELECT content FROM account").fetchone()
        saved = json.loads(content)
        saved["holdings"] = {symbol: Holding(**holding) for symbol, holding in saved["holdings"].items()}
        return Account(**saved)

    def write(self, table: str, row: Mapping[str, Any]) -> None:
        """Add a row to the named table, in place of any row that has the same key."""
        query = f"REPLACE INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        self.sql.execute(query, tuple(row.values()))

    def pending_orders(self) -> list[Order]:
        """Return the orders whose outcome is not yet known."""
        rows = self.sql.execute("SELECT * FROM orders WHERE status IN (?, ?)", (Status.UNKNOWN, Status.OPEN))
        return [Order(*row) for row in rows]

    def has_orders(self) -> bool:
        """Return whether any order has ever been recorded."""
        return self.sql.execute("SELECT 1 FROM orders").fetchone() is not None

    def has_payment(self, payment_id: str) -> bool:
        """Return whether the payment with this id has been booked."""
        return self.sql.execute("SELECT 1 FROM payments WHERE id = ?", (payment_id,)).fetchone() is not None

    def units_gained(self, symbol: str, since: int) -> float:
        """Return the change in a symbol's position that has come from the orders sent, and the payments made, since."""
        ordered = "SELECT total(filled) FROM orders WHERE symbol = ?1 AND sent_at >= ?2"
        paid = "SELECT total(units) FROM payments WHERE symbol = ?1 AND time > ?2"
        (units,) = self.sql.execute(f"SELECT ({ordered}) + ({paid})", (symbol, since)).fetchone()
        return exact(units)

    def read_halt(self) -> Halt | None:
        """Return the halt that the user has asked for, or None if trading may go on."""
        row = self.sql.execute("SELECT kind FROM halt").fetchone()
        return None if row is None else Halt(row[0])

    def set_halt(self, halt: Halt | None) -> None:
        """Halt trading, or with None let it go on. This needs no lock, and takes effect before the next order."""
        if halt is None:
            self.sql.execute("DELETE FROM halt")
        else:
            self.write("halt", {"id": 1, "kind": halt})


class LiveRecords(NamedTuple):
    """All that a registry has stored of its real account. The manual's page on live trading lists the columns."""

    account: dict[str, Any]
    targets: pd.DataFrame
    orders: pd.DataFrame
    payments: pd.DataFrame


def create_records(folder: Path, account: Account) -> None:
    """Create the database of a new real account atomically."""
    with atomic(folder / ORDERS) as scratch, closing(sqlite3.connect(scratch)) as sql:
        sql.executescript("PRAGMA journal_mode = OFF;" + _SCHEMA)
        sql.execute("INSERT INTO account VALUES (1, ?)", (_as_json(account),))
        sql.commit()
        sql.execute("PRAGMA journal_mode = WAL")


@contextmanager
def open_records(folder: Path, write: bool = True) -> Iterator[Records]:
    """Open the database of the real account of the registry in this folder."""
    path = folder / ORDERS
    if not path.is_file():
        raise InputError(f"{folder} is not a registry of `tradesim live`: it has no {ORDERS}.")
    if not path.stat().st_size:  # SQLite would take it for a new database.
        raise damaged(path, "it is empty")
    with explaining_errors(path), closing(connect_to_registry(path, write)) as sql:
        sql.execute("PRAGMA synchronous = FULL" if write else "BEGIN")
        (version,) = sql.execute("PRAGMA user_version").fetchone()
        check_version(path, version, FORMAT)
        yield Records(folder, sql)


def read_live(folder: Path) -> LiveRecords:
    """Return a registry's real account, and its targets, orders and payments in time order. A runner may be running."""
    with open_records(folder, write=False) as records:
        return LiveRecords(
            asdict(records.read_account()),
            pd.read_sql_query("SELECT * FROM targets ORDER BY time, symbol", records.sql),
            pd.read_sql_query("SELECT * FROM orders ORDER BY sent_at, rowid", records.sql, dtype=_NULLABLE_COLUMNS),
            pd.read_sql_query("SELECT * FROM payments ORDER BY time, rowid", records.sql),
        )


_NULLABLE_COLUMNS: Any = {"time": "Int64", "filled_at": "Int64", "missing_since": "Int64", "fill_price": float}


def _as_json(account: Account) -> str:
    return json.dumps(account, default=vars, allow_nan=False)
