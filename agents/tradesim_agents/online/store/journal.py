"""The registry's tables that grow with every bar: the ledger, the fills and the event log."""

from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine.reward import CUSTOM_TERM
from tradesim.engine.types import REASONS, Reason
from tradesim.market.features import OHLCV
from tradesim.market.periods import Period, stamps
from tradesim_agents.online.book.batch import BarBatch
from tradesim_agents.online.book.history import EARNED, RARE, TARGET, History
from tradesim_agents.online.book.records import BOOK, GUARDS, ROLES, SLEEVES
from tradesim_agents.online.store.registry import REWARD_COLUMNS, Registry

_BLANK = np.array(
    np.nan, "<f8"
).tobytes()  # a bar's rarer columns come last, and are stored up to the last with a value
_OUTCOMES = ["fill_units", "fill_price", "cost", "log_return", *REWARD_COLUMNS]
_LOGGED = [
    *("time", "symbol", "seat", "version", "role", "share", *OHLCV),
    *("observation", "action", "probability", "guard", "target", "equity", *_OUTCOMES),
]
_DECISION = f"INSERT INTO log ({', '.join(_LOGGED)}) VALUES ({', '.join('?' * len(_LOGGED))})"
_OUTCOME = f"UPDATE log SET {' = ?, '.join(_OUTCOMES)} = ? WHERE time = ? AND symbol = ? AND seat = ?"


def restore(registry: Registry, history: History) -> None:
    """Read the ledger back into an empty history."""
    cursor = registry.sql.execute("SELECT symbol, time, bar, target, earned FROM ledger ORDER BY id")
    while rows := cursor.fetchmany(100_000):
        symbols, times, bars, targets, earned = zip(*rows, strict=True)
        blank = _BLANK * len(history.columns)
        values = np.frombuffer(b"".join(bar + blank[len(bar) :] for bar in bars), "<f8").reshape(len(rows), -1)
        values, when = np.c_[values, np.array(targets, float), np.array(earned, float)], np.array(times)
        codes, names = pd.factorize(np.array(symbols, object))
        for code, name in enumerate(names):
            history.extend(name, when[codes == code], values[codes == code])


def catch_up(registry: Registry, history: History, batch: BarBatch, stop: int, keep_log: bool) -> None:
    """Write down the arrivals before `stop`, for the gates and retraining to read."""
    arrivals, trades = batch.blotter.arrivals[batch.written : stop], batch.blotter.trades[batch.written : stop]
    batch.written = stop
    for symbol, name in enumerate(batch.panel.symbols):
        rows = arrivals["row"][arrivals["symbol"] == symbol]
        book, values = batch.blotter.steps[rows, BOOK], history.series[name].values
        kept = rows - batch.offsets[symbol]
        values[kept, TARGET], values[kept, EARNED] = book["target"], book["earned"]

    fills = trades[(trades["units"] != 0) | (trades["reason"] == Reason.ROLL)]
    rows, factors = fills["step"], batch.factors(fills["step"])
    columns = [batch.panel.times[rows], batch.names(rows), np.array(REASONS)[fills["reason"]], fills["target"]]
    columns += [fills["units"] * factors, fills["price"] / factors, fills["fee"], fills["slippage"]]
    registry.sql.executemany("INSERT INTO fills VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", _rows(columns))
    if keep_log and len(batch.blotter.arrivals):
        _write_log(registry, batch)


def close(registry: Registry, batch: BarBatch, oldest: int) -> None:
    """Add the batch's bars to the ledger, and drop what the log has from before `oldest`."""
    rows = np.concatenate(
        [np.array(new) + offset for new, offset in zip(batch.new.values(), batch.offsets, strict=True)]
    )
    rows = rows[np.argsort(batch.panel.times[rows], kind="stable")]
    book = batch.blotter.steps[rows, BOOK]
    columns = [batch.panel.times[rows], batch.names(rows), _bars(batch.values[rows])]
    columns += [np.where(book["decided"], book[name], np.nan) for name in ("target", "earned", "equity", "units")]
    registry.sql.executemany("INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", _rows(columns))
    registry.sql.execute("DELETE FROM log WHERE time < ?", (oldest,))


def add_bars(registry: Registry, symbol: str, times: np.ndarray, values: np.ndarray) -> None:
    """With no decisions beside them."""
    rows = _rows([times, [symbol] * len(times), _bars(values)])
    registry.sql.executemany("INSERT INTO ledger (time, symbol, bar) VALUES (?, ?, ?)", rows)


def read_log(registry: Registry, period: Period, role: str | None = None) -> pd.DataFrame:
    """A row for each bar and policy. The fill, the return and the reward are those of the bar after it."""
    query = "SELECT * FROM log WHERE time BETWEEN ? AND ? AND role = coalesce(?, role) ORDER BY time, symbol, seat"
    log = pd.read_sql_query(query, registry.sql, params=(int(period.start), int(period.end), role))
    log.insert(0, "timestamp", stamps(log.pop("time").to_numpy(np.int64)))
    log["observation"] = [np.frombuffer(blob, "<f4") for blob in log["observation"]]
    outcomes = log.columns[log.columns.get_loc("fill_units") :]
    return log.drop(columns="seat").astype(dict.fromkeys(outcomes, float))


def _write_log(registry: Registry, batch: BarBatch) -> None:
    steps = batch.blotter.steps[:, :SLEEVES]
    rows, sleeves = np.nonzero(steps["settled"] > steps["decided"])  # outcomes of decisions that are already written
    keys = [batch.panel.times[rows], batch.names(rows), sleeves]
    registry.sql.executemany(_OUTCOME, _rows(_outcomes(batch, rows, sleeves) + keys))

    rows, sleeves = np.nonzero(steps["decided"])
    logged = steps[rows, sleeves]
    columns = [batch.panel.times[rows], batch.names(rows), sleeves, logged["version"], np.array(ROLES)[logged["role"]]]
    columns += [logged["share"], *batch.values[rows, : len(OHLCV)].T, _blobs(batch.observations(rows, sleeves))]
    columns += [logged["action"], logged["probability"], np.array(GUARDS)[logged["guard"]]]
    columns += [logged["target"], logged["equity"]]
    registry.sql.executemany(_DECISION, _rows(columns + _outcomes(batch, rows, sleeves)))
    steps["decided"] = steps["settled"] = 0


def _outcomes(batch: BarBatch, rows: np.ndarray, sleeves: np.ndarray) -> list[Any]:
    """SQLite stores NaN as NULL."""
    logged = batch.blotter.steps[rows, sleeves]
    price = np.where(logged["fill_units"] != 0, logged["fill_price"], np.nan)
    terms = np.delete(batch.blotter.terms[sleeves, 0, :, rows].T, CUSTOM_TERM, axis=0)
    columns = [logged["fill_units"], price, logged["cost"], logged["gain"], *terms]
    return [np.where(logged["settled"], column, np.nan) for column in columns]


def _bars(values: np.ndarray) -> list[bytes]:
    blanks = np.isnan(values[:, TARGET - 1 : TARGET - 1 - RARE : -1]).cumprod(axis=1).sum(axis=1)
    bars = zip(_blobs(values[:, :TARGET].astype("<f8")), blanks.tolist(), strict=True)
    return [bar[: len(bar) - count * len(_BLANK)] for bar, count in bars]


def _blobs(values: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in values]


def _rows(columns: list[Any]) -> Any:
    return zip(*(column if isinstance(column, list) else column.tolist() for column in columns), strict=True)
