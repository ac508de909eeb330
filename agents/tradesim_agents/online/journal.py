"""The registry's tables that grow with every bar. Every result of paper trading is read from them.

- `ledger` has each bar as it was received.
- `statements` has the book at each close, in a row for each symbol. `earned` is the production policy's
  log return.
- `fills` has the book's fills, in unadjusted units and prices, and also adjusted for dividends and splits.
- `log`, the event log, has each policy's decisions, and their outcomes in the next bar. `seat` is the policy's index
  among the deployed policies.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting import FILL_DTYPE, AccountSpan, Record
from tradesim.engine import REASONS, Reason
from tradesim.market import OHLCV, Panel, Period, stamps
from tradesim.policies import Actor
from tradesim_agents.online.broker import EVENT, TRADE
from tradesim_agents.online.history import IS_DELISTED, OPTIONAL_COLUMNS, History
from tradesim_agents.online.registry import REWARD_COLUMNS, Registry
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState
from tradesim_agents.online.trading.batch import Batch
from tradesim_agents.online.types import BOOK, GUARD_NAMES, ROLE_NAMES

Columns = Mapping[str, Any]  # an array or a list for each column of a table. SQLite stores NaN as NULL

ROWS_PER_READ = 100_000
_BLANK = np.array(np.nan, "<f8").tobytes()


# Bars


def add_bars(registry: Registry, history: History, stored: dict[str, range]) -> None:
    """Append the `stored` rows of each symbol's history to the `ledger` table of received bars, in time order."""
    if not stored:
        return
    series = [(history.series[name], slice(rows.start, rows.stop)) for name, rows in stored.items()]
    times = np.concatenate([each.times[rows] for each, rows in series])
    values = np.concatenate([each.values[rows] for each, rows in series])
    symbols = np.repeat(np.array(list(stored), object), [len(rows) for rows in stored.values()])
    order = np.argsort(times, kind="stable")
    insert(registry, "ledger", {"time": times[order], "symbol": symbols[order], "bar": _packed_bars(values[order])})


def _packed_bars(values: np.ndarray) -> list[bytes]:
    """Return each row of `values` as little-endian float64 bytes, without the trailing NaNs of its optional columns."""
    last_columns = values[:, : IS_DELISTED - len(OPTIONAL_COLUMNS) : -1]
    blanks = np.isnan(last_columns).cumprod(axis=1).sum(axis=1)
    sizes = (values.shape[1] - blanks) * len(_BLANK)
    return [row.tobytes()[:size] for row, size in zip(values.astype("<f8"), sizes.tolist(), strict=True)]


def read_history(registry: Registry, state: LoopState, settings: OnlineSettings) -> History:
    """Return a `History` of all the bars that the registry has stored."""
    history = History(state.layout, state.zones, settings, state.input_columns or ())
    blank_bar = _BLANK * len(history.columns)
    cursor = registry.sql.execute("SELECT symbol, time, bar FROM ledger ORDER BY id")
    while rows := cursor.fetchmany(ROWS_PER_READ):
        symbols, times, bars = zip(*rows, strict=True)
        padded = b"".join(bar + blank_bar[len(bar) :] for bar in bars)
        values = np.frombuffer(padded, "<f8").reshape(len(rows), -1)
        all_times = np.array(times)
        codes, names = pd.factorize(np.array(symbols, object))
        for code, name in enumerate(names):
            history.extend(name, all_times[codes == code], values[codes == code])
    return history


def has_fills(registry: Registry) -> bool:
    """Return whether the book has ever traded."""
    return not registry.has_old_tables and registry.sql.execute("SELECT 1 FROM fills").fetchone() is not None


# Writing a batch


def add_batch(registry: Registry, batch: Batch, stop: int, keeps_log: bool) -> None:
    """Write the account statements and fills of a batch's bars before index `stop`, skipping those already written.

    With `keeps_log`, also write the policies' new decisions and their outcomes to the event log.
    """
    bars = np.arange(batch.journalled, stop)
    batch.journalled = stop
    insert(registry, "statements", statement_columns(batch, bars))
    insert(registry, "fills", fill_columns(batch, bars))
    if keeps_log:
        _add_log(registry, batch)


def insert(registry: Registry, table: str, columns: Columns) -> None:
    """Insert rows into the named table of the registry's SQL database. `columns` maps column names to their values."""
    query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
    registry.sql.executemany(query, _rows(columns))


def _rows(columns: Columns) -> Any:
    return zip(*(column if isinstance(column, list) else column.tolist() for column in columns.values()), strict=True)


def statement_columns(batch: Batch, bars: np.ndarray) -> Columns:
    """Return the `statements` table's rows, by column, for the bars at these indices of a batch.

    Each row has the book at one close, for one symbol.
    """
    arrays = batch.arrays
    has_row = batch.rows[bars] >= 0
    has_row[:, 0] |= ~has_row.any(axis=1)  # the equity is kept even while no symbol can be held
    chosen, legs = np.nonzero(has_row)
    bars = bars[chosen]
    decisions = arrays.decisions[bars, BOOK, legs]
    entries = arrays.entries[bars, BOOK]
    results = arrays.statements.account[bars, BOOK, 0]
    costs = arrays.statements.legs[bars, BOOK, legs]
    return {
        "time": arrays.bars["time"][bars],
        "symbol": batch.symbols(bars, legs),
        "target": decisions["target"],
        "equity": entries["equity"],
        "units": decisions["units"] * batch.market.price_factors[batch.rows[bars, legs]],
        "earned": entries["earned"],
        "reward": results["reward"],
        "carry": costs["carry"],
        "funding": costs["funding"],
        "unfilled": costs["unfilled"],
        "ended": results["ended"],
        "shortfall": results["shortfall"],
        "limits_acted": results["limits_acted"],
    }


def fill_columns(batch: Batch, bars: np.ndarray) -> Columns:
    """Return the `fills` table's rows, by column, for the book's fills in the bars at these indices of a batch.

    A position that must be closed at the end of a trading session is closed in retrospect if the session ends early.
    That fill's `time` is the session's last bar, and its `known_at` is the later bar that revealed the early end.
    """
    statements = batch.arrays.statements
    chosen, legs, places = np.nonzero(statements.fills["reason"][bars, BOOK] != Reason.NONE)
    bars = bars[chosen]
    fills = statements.fills[bars, BOOK, legs, places]
    times = batch.arrays.bars["time"][bars]
    is_backdated = (places == EVENT) & (fills["reason"] == Reason.SESSION_END)
    rows = batch.rows[bars, legs]
    rows_before = batch.rows_before[bars, legs]
    factors = batch.market.price_factors[np.where(is_backdated | (rows < 0), rows_before, rows)]
    return {
        "time": np.where(is_backdated, batch.market.trading_times(rows_before), times),
        "symbol": batch.symbols(bars, legs),
        "reason": np.array(REASONS)[fills["reason"]],
        "target": fills["target"],
        "units": fills["units"] * factors,
        "price": fills["price"] / factors,
        "fee": fills["fee"],
        "slippage": fills["slippage"],
        "adjusted_units": fills["units"],
        "adjusted_price": fills["price"],
        "held": fills["held"],
        "boundary": fills["boundary"],
        "known_at": times,
        "restated_equity": np.where(is_backdated, statements.legs["restated_equity"][bars, BOOK, legs], np.nan),
    }


# The event log


def _add_log(registry: Registry, batch: Batch) -> None:
    """Write the batch's new policy decisions and their outcomes to the event log, and mark them as written."""
    arrays = batch.arrays
    entries = arrays.entries[:, :BOOK]
    next_bars = _next_bars(arrays.bars["account"])
    decided_bars, decided_holders = np.nonzero(entries["decided"])
    chosen, legs = np.nonzero(batch.rows[decided_bars] >= 0)
    bars = decided_bars[chosen]
    holders = decided_holders[chosen]

    # A decision whose next bar is in this batch is written together with its outcome.
    outcome_bars = next_bars[bars]
    has_outcome = (outcome_bars >= 0) & (entries["settled"][outcome_bars, holders] == 1)
    outcomes = _outcome_columns(batch, outcome_bars, holders, legs)
    outcomes = {name: np.where(has_outcome, column, np.nan) for name, column in outcomes.items()}
    insert(registry, "log", {**_decision_columns(batch, bars, holders, legs), **outcomes})
    entries["settled"][outcome_bars[has_outcome], holders[has_outcome]] = 0

    # The other outcomes belong to decisions that are already in the log.
    is_settled = np.broadcast_to(entries["settled"][:, :, None], (*entries.shape, batch.rows.shape[1]))
    bars, holders, legs = np.nonzero(is_settled)
    outcomes = _outcome_columns(batch, bars, holders, legs)
    keys = {"time": entries["decided_at"][bars, holders], "symbol": batch.symbols(bars, legs), "seat": holders}
    query = f"UPDATE log SET {' = ?, '.join(outcomes)} = ? WHERE {' = ? AND '.join(keys)} = ?"
    registry.sql.executemany(query, _rows({**outcomes, **keys}))
    entries["decided"] = 0
    entries["settled"] = 0


def _next_bars(accounts: np.ndarray) -> np.ndarray:
    """Return, for each bar, the index of the next bar of the same account, or −1 if there is none.

    `accounts` holds the account number of each bar in a batch. For example, [0, 1, 0] gives [2, −1, −1].
    """
    by_account = np.argsort(accounts, kind="stable")
    is_followed = accounts[by_account[1:]] == accounts[by_account[:-1]]
    next_bars = np.full(len(accounts), -1)
    next_bars[by_account[:-1][is_followed]] = by_account[1:][is_followed]
    return next_bars


def _decision_columns(batch: Batch, bars: np.ndarray, holders: np.ndarray, legs: np.ndarray) -> Columns:
    """Return the event log's columns for what the policies observed and decided at a bar's close.

    The three arrays give each row's bar in the batch, deployed policy (`holders`) and symbol (`legs`), as indices.
    """
    entries = batch.arrays.entries[bars, holders]
    decisions = batch.arrays.decisions[bars, holders, legs]
    return {
        "time": batch.arrays.bars["time"][bars],
        "symbol": batch.symbols(bars, legs),
        "seat": holders,
        "version": entries["version"],
        "role": np.array(ROLE_NAMES)[entries["role"]],
        "share": entries["share"],
        **dict(zip(OHLCV, batch.market.received_bars[batch.rows[bars, legs]].T, strict=True)),
        "observation": [row.tobytes() for row in batch.observations(bars, holders, legs)],
        "action": decisions["action"],
        "probability": decisions["probability"],
        "guard": np.array(GUARD_NAMES)[decisions["guard"]],
        "target": decisions["shown_target"],
        "equity": entries["equity"],
    }


def _outcome_columns(batch: Batch, bars: np.ndarray, holders: np.ndarray, legs: np.ndarray) -> dict[str, np.ndarray]:
    """Return the event log's columns for the fills, costs, returns and rewards of the policies' notional accounts.

    The three arrays give each row's bar in the batch, deployed policy (`holders`) and symbol (`legs`), as indices.
    """
    statements = batch.arrays.statements
    units = statements.fills["units"][bars, holders, legs, TRADE]
    prices = statements.fills["price"][bars, holders, legs, TRADE]
    factors = batch.market.price_factors[batch.rows[bars, legs]]
    weighted_terms = statements.reward_terms[bars, holders, 0, :, 0]
    return {
        "fill_units": units * factors,
        "fill_price": np.where(units != 0, prices / factors, np.nan),
        "cost": statements.legs["cost"][bars, holders, legs],
        "log_return": batch.arrays.entries["log_return"][bars, holders],
        **{name: weighted_terms[:, term] for term, name in REWARD_COLUMNS.items()},
    }


def logged_times(registry: Registry) -> list[int]:
    """Return the distinct times of the logged policy decisions, in nanoseconds since 1970, earliest first."""
    return [time for (time,) in registry.sql.execute("SELECT DISTINCT time FROM log ORDER BY time")]


def trim_log(registry: Registry, oldest: int) -> None:
    """Delete the logged policy decisions whose time is before `oldest`, in nanoseconds since 1970."""
    registry.sql.execute("DELETE FROM log WHERE time < ?", (oldest,))


def read_log(registry: Registry, period: Period, role: str | None = None) -> pd.DataFrame:
    """Return the logged decisions in a period, of the policy with this `role` or of all the policies.

    A row's fill, return and reward are the outcome of its decision, and so come from the following bar.
    """
    query = "SELECT * FROM log WHERE time BETWEEN ? AND ? AND role = coalesce(?, role) ORDER BY time, symbol, seat"
    log = pd.read_sql_query(query, registry.sql, params=(int(period.start), int(period.end), role))
    log.insert(0, "timestamp", stamps(log.pop("time").to_numpy(np.int64)))
    log["observation"] = [np.frombuffer(blob, "<f4") for blob in log["observation"]]
    may_be_null = ["action", "target", *log.columns[log.columns.get_loc("fill_units") :]]
    return log.drop(columns="seat").astype(dict.fromkeys(may_be_null, float))


# Reading results


def read_production_returns(registry: Registry, panel: Panel) -> np.ndarray:
    """Return the production policy's log return in each row of a panel, or 0 where no policy was in production."""
    query = "SELECT symbol, time, earned FROM statements WHERE time >= ? ORDER BY id"
    statements = pd.read_sql_query(query, registry.sql, params=[int(panel.times.min())])
    by_symbol = dict(list(statements.groupby("symbol")))
    returns = np.zeros(len(panel))
    for name, rows in zip(panel.symbols, panel.slices(), strict=True):
        if name in by_symbol:
            # A portfolio's statement has the time of its latest symbol's bar, so it is never before this one's.
            places = by_symbol[name]["time"].to_numpy().searchsorted(panel.times[rows])
            returns[rows] = np.r_[by_symbol[name]["earned"].to_numpy(float), 0.0][places]
    return returns


def traded_periods(registry: Registry) -> dict[str, Period]:
    """Return the period from each symbol's first decision to its last. A symbol that has had none is left out."""
    rows = registry.sql.execute("SELECT symbol, min(time), max(time) FROM statements GROUP BY symbol")
    return {symbol: Period(first, last) for symbol, first, last in rows}


def read_records(registry: Registry, state: LoopState, spans: list[AccountSpan], actor: Actor | None) -> list[Record]:
    """Return a backtest `Record` of each of the book's accounts, rebuilt from the stored statements and fills.

    `spans` has the bars that each account has traded. `actor` is the policy that made all the decisions, if just one
    did.
    """
    symbols = spans[0].simulation.panel.symbols
    legs = len(spans[0].multipliers)
    statements = _read_by_account(registry, "statements", symbols, legs)
    fills = _read_by_account(registry, "fills", symbols, legs)
    records = []
    for span in spans:
        account = state.symbols.index(symbols[span.symbol]) if len(state.accounts.statuses) > 1 else 0
        final_reward = state.accounts.statuses["final_reward"][account, BOOK]
        records.append(_record(span, statements[span.symbol], fills[span.symbol], final_reward, actor))
    return records


def _read_by_account(registry: Registry, table: str, symbols: Sequence[str], legs: int) -> list[dict[str, np.ndarray]]:
    """Read a table, and return its rows split by account, each account's as a dict of column arrays.

    Each account trades `legs` consecutive `symbols`. An added `leg` column has the symbol's index within its account.
    """
    frame = pd.read_sql_query(f"SELECT * FROM {table} ORDER BY id", registry.sql)
    accounts, leg_numbers = np.divmod(pd.Index(symbols).get_indexer(frame.pop("symbol")), legs)
    columns = {"leg": leg_numbers}
    for name in frame:
        if name == "reason":
            columns[name] = pd.Index(REASONS).get_indexer(frame[name])
        else:
            columns[name] = frame[name].to_numpy(np.int64 if name in ("time", "known_at") else float)
    by_account = np.argsort(accounts, kind="stable")
    bounds = accounts[by_account].searchsorted(np.arange(len(symbols) // legs + 1))
    parts = np.split(by_account, bounds)[1:-1]
    return [{name: column[rows] for name, column in columns.items()} for rows in parts]


def _record(span: AccountSpan, statements: Columns, fills: Columns, final_reward: float, actor: Actor | None) -> Record:
    """Return one account's backtest `Record`, built from its rows of the `statements` and `fills` tables."""
    times = span.times
    shape = (len(times), len(span.multipliers))
    steps = times.searchsorted(statements["time"])

    def by_step(name: str) -> np.ndarray:
        values = np.zeros(len(times))
        values[steps] = statements[name]
        return values

    def by_leg(name: str, blank: float) -> np.ndarray:
        values = np.full(shape, blank)
        values[steps, statements["leg"]] = statements[name]
        return values

    # A symbol that cannot be held has no row. Its target is 0 whenever the others have one.
    has_row = np.zeros(shape, bool)
    has_row[steps, statements["leg"]] = True
    decisions = by_leg("target", np.nan)
    decisions[~has_row & ~np.isnan(decisions).all(axis=1, keepdims=True)] = 0.0

    ended = int(by_step("ended").argmax())
    rewards = by_step("reward")[1:]
    if not ended:
        rewards[-1] = final_reward
    financing = np.stack([by_leg("carry", 0.0), by_leg("funding", 0.0)], axis=2)
    unfilled = statements["unfilled"]
    return Record(
        span,
        _restated(by_step("equity"), times, fills),
        decisions[:-1].reshape(-1, *span.simulation.symbols_shape),
        _fill_records(times, fills),
        financing if financing.any() else None,
        rewards=rewards,
        ended=ended,
        shortfall=float(by_step("shortfall")[ended]),
        unfilled_orders=int(np.count_nonzero(unfilled == 1)),
        partial_fills=int(np.count_nonzero((unfilled > 0) & (unfilled < 1))),
        limits_acted=by_step("limits_acted")[1:].astype(np.uint16),
        actor=actor,
        causality=actor.causality if actor else None,
    )


def _fill_records(times: np.ndarray, fills: Columns) -> np.ndarray:
    """Convert an account's rows of the `fills` table to a `FILL_DTYPE` array. `times` has the account's bar times."""
    records = np.zeros(len(fills["time"]), FILL_DTYPE)
    records["step"] = times.searchsorted(fills["time"])
    records["units"] = fills["adjusted_units"]
    records["price"] = fills["adjusted_price"]
    for name in ("leg", "reason", "fee", "slippage", "boundary", "target", "held"):
        records[name] = fills[name]
    return records


def _restated(equity: np.ndarray, times: np.ndarray, fills: Columns) -> np.ndarray:
    """Deduct the costs of backdated fills from the equity curve, in place, and return the curve.

    A fill is backdated when a trading session turns out to have ended early, after its last equity was already stored.
    """
    for fill in np.flatnonzero(fills["known_at"] > fills["time"]):
        steps = slice(*times.searchsorted([fills["time"][fill], fills["known_at"][fill]]))
        if np.isnan(fills["restated_equity"][fill]):
            equity[steps] -= fills["fee"][fill] + fills["slippage"][fill]
        else:
            equity[steps] = fills["restated_equity"][fill]
    return equity
