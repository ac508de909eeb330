"""Upgrades the files that earlier releases stored, so that their runs, studies and registries open and resume.

Only the stored formats are converted. An earlier release's behaviour is not reproduced: interrupted work finishes under
the current release's rules and defaults.
"""

import math
import sqlite3
from contextlib import suppress
from itertools import combinations
from typing import Any, get_args

import numpy as np
import pandas as pd

from tradesim.config import merge
from tradesim.errors import InputError, notify
from tradesim.market import Panel, ReadSettings, Source, Trusted
from tradesim.migrations import widen_direct_weights

MAX_FLAG_COLUMNS = 6  # Every set of this many columns of true and false is tried, to match a stored hash.

# Settings


def had_other_defaults(config: dict[str, Any], manifest: dict[str, Any]) -> bool:
    """Return whether repeating the command that stored these training settings would give other settings today.

    Release 0.1.0 had no `forecast` settings. Release 0.2.0 did not refine the default positions under market impact.
    """
    contracts = [config, *config.get("per_symbol", {}).values()]
    has_impact = any(contract.get("impact_bps") for contract in contracts)
    is_from_0_2 = str(manifest["versions"]["tradesim"]).startswith("0.2.")
    return "forecast" not in config or (is_from_0_2 and has_impact)


def predates_added_features(forecast_description: dict[str, Any]) -> bool:
    """Return whether this stored forecast is of release 0.2.0, whose runs observed no spread and no risk model."""
    return forecast_description["format_version"] < 2


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return stored training settings in the current format. Those of release 0.1.0 get `forecast.mode=off`."""
    return merge({"forecast.mode": "off"}, config)


# Bars


def read_stored_bars(source: Source, settings: ReadSettings, digest: str, release: str) -> Panel:
    """Read the bars for a resumed run or study, in the way that the `release` which started it read them.

    Releases before 0.3 accepted some bad bars that are now repaired or refused. For those releases, the bars are
    returned unrepaired if that reproduces `digest`, the stored hash of the original bars. The caller must still compare
    the result's hash with `digest`.
    """
    if not release.startswith(("0.1.", "0.2.")):
        return Panel.read(source, settings)
    with suppress(InputError):
        panel = _without_new_flags(Panel.read(source, settings), digest)
        if panel.digest == digest:
            return panel

    without_repairs = {"trust": get_args(Trusted), "stamps": settings.stamps or "open"}
    panel = _without_new_flags(Panel.read(source, settings.model_copy(update=without_repairs)), digest)
    if panel.digest != digest:
        return Panel.read(source, settings)  # these are other bars, which get the reader's usual checks
    notify(
        "The bars are taken as written, as they were when this work began. A new run would repair or refuse "
        "them, so its results may be wrong. Start it anew to see why."
    )
    return panel


def _without_new_flags(panel: Panel, digest: str) -> Panel:
    """Return the panel without its columns of yes and no, which releases before 0.3 left out, if that gives `digest`.

    Once read, they look like columns of true and false, which were kept. So each set of such columns is tried.
    """
    bars = panel.as_read
    others = bars.select_dtypes(["bool", "float"]).drop(columns=["open", "high", "low", "close", "volume"])
    flags = [name for name in others if others[name].dropna().isin((0, 1)).all()][-MAX_FLAG_COLUMNS:]
    for count in range(len(flags) + 1):
        for names in combinations(flags, count):
            candidate = Panel(bars.drop(columns=list(names)), panel.last_visible) if names else panel
            if candidate.digest == digest:
                return candidate
    return panel


# Forecasts


def upgrade_forecast(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return a stored forecast's arrays in the current format. Format 1 traded at once, and ignored correlations."""
    return {"rate": np.array(1.0), "correlation_kept": np.array(0.0)} | arrays


# Checkpoints

# The columns of an account's ledger that 0.1.0 did not store. Under its trading rules they were always 0.
LEDGER_FIELDS_ADDED_IN_0_2 = ("mean_move", "mean_square", "entry_atr")


def upgrade_checkpoint(
    arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]
) -> None:
    """Upgrade an earlier release's training checkpoint in place, by adding zeros for newer fields and parameters.

    The layouts describe the arrays as they were saved and as this release expects them. `stored_layout` is updated too.
    """
    _widen_ledgers(arrays, stored_layout, current_layout)
    _widen_direct_learner(arrays, stored_layout)
    _lengthen_bus(arrays, stored_layout, current_layout)
    if "replay.table" in current_layout and "replay.table" not in stored_layout:
        _upgrade_dqn(arrays, stored_layout, current_layout)


def _lengthen_bus(arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]) -> None:
    """Append zeros to a checkpoint's array of controller values, for the slots that later releases added at its end."""
    stored_slots = list(stored_layout.get("bus", ()))
    slots = list(current_layout.get("bus", ()))
    if not stored_slots or stored_slots != slots[: len(stored_slots)]:
        return
    stored_layout["bus"] = slots
    for name, values in arrays.items():
        if name.endswith(".bus"):
            arrays[name] = np.pad(values, (0, len(slots) - len(stored_slots)))


def _widen_direct_learner(arrays: dict[str, np.ndarray], stored_layout: dict[str, Any]) -> None:
    """Add the band's trading rate and size to a checkpoint of release 0.2.0's `direct` learner, which lacked them."""
    shapes = stored_layout.get("weights", {})
    if "widening" not in shapes or "log_slowness" in shapes:
        return
    stored_layout["weights"] = {"widening": [1], "log_slowness": [1], "log_size": [1]} | shapes
    for name, values in arrays.items():
        rank, _, part = name.partition(".")
        if rank.startswith("rank") and part in ("weights", "adam.mean", "adam.square"):
            arrays[name] = widen_direct_weights(values)


def upgrade_dqn_weights(weights: np.ndarray, shapes: dict[str, list[int]]) -> np.ndarray:
    """Return a DQN's flat weights from before release 0.3, with zeros for the outputs that score an order's size.

    `shapes` has the present shape of each layer's weight and bias. Weights of any other size are returned unchanged.
    """
    *hidden_shapes, (outputs, inputs), _ = shapes.values()
    hidden_size = sum(math.prod(shape) for shape in hidden_shapes)
    added = outputs // 2 - 1
    kept = outputs - added
    if len(weights) != hidden_size + kept * (inputs + 1):
        return weights
    return np.concatenate([np.pad(weights[:-kept], (0, added * inputs)), np.pad(weights[-kept:], (0, added))])


def _upgrade_dqn(arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]) -> None:
    """Widen the networks in a DQN checkpoint from before release 0.3, and empty its replay of single actions."""
    for name, array in arrays.items():
        owner, _, field = name.partition(".")
        if not owner.startswith("rank"):
            continue
        if field in ("weights", "target", "reference", "adam.mean", "adam.square"):
            arrays[name] = upgrade_dqn_weights(array, current_layout["weights"])
        elif field == "replay.table":
            arrays[name] = np.zeros((0, sum(current_layout["replay.table"].values())), np.float32)
        elif field == "replay.priorities":
            arrays[name] = array[:0]
        elif field == "replay.added":
            arrays[name] = np.zeros_like(array)
    stored_layout |= {part: current_layout[part] for part in ("weights", "replay.table")}


def _widen_ledgers(
    arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]
) -> None:
    """Add zero-filled columns for newer fields to the envs' account-state arrays in a checkpoint of release 0.1.0."""
    fields = list(current_layout.get("envs.ledger", ()))
    old_fields = [name for name in fields if name not in LEDGER_FIELDS_ADDED_IN_0_2]
    if stored_layout.get("envs.ledger") != old_fields:
        return
    stored_layout["envs.ledger"] = fields
    old_columns = [fields.index(name) for name in old_fields]
    for name, narrow in arrays.items():
        if name.endswith(".envs.ledger"):
            wide = np.zeros((len(narrow), len(fields)))
            wide[:, old_columns] = narrow
            arrays[name] = wide


# Results


def upgrade_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return a stored result, with an `edge` verdict downgraded to `inconclusive` if an old release gave it.

    Old releases ran fewer statistical checks before declaring an edge.
    """
    if "timing" in result:
        return result
    release = "0.2.0" if "artefacts" in result else "0.1.0"
    notify(f"This result is from tradesim {release}, whose verdict had fewer tests. CHANGELOG.md says what to rerun.")
    if result.get("verdict", "edge") != "edge":
        return result
    summary = "Inconclusive: this result has not passed all of today's tests. Run it again, or backtest its policy."
    return {"reasons": [], **result, "verdict": "inconclusive", "summary": summary}


# Registries

_NEVER = int(np.iinfo(np.int64).min)
_HOLDERS = 5  # four deployed policies, and then the broker's account
# The stored names of format 3, by those of formats 1 and 2, where they differ.
_CLOCK_NAMES = {"open": "is_open", "ticks": "bars", "due": "review_at", "move": "volatility"}
_STATUS_NAMES = {"gain": "log_return", "move": "volatility"}
_POLICY_NAMES = {
    "staged": "stage_start",
    "growth": "log_return",
    "harm": "capital_loss",
    "recent_weight": "recent_bars",
    "recent_growth": "recent_return",
    "recent_square": "recent_squared_lead",
    "breach": "failed_gate",
    "value": "failed_value",
    "threshold": "failed_threshold",
}
_LEG_LEDGER_FIELDS = (
    *("target", "units", "start_equity", "bars_held", "entry_price", "best_price", "entry_atr"),
    *("segment_cash", "pending_weight"),
)


def upgrade_registry_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a paper-trading registry's saved state, converted from format 1 or 2 to format 3.

    A portfolio's accounts are zeroed, and must be rebuilt by replaying the registry's journal.
    """
    if "books" not in saved:
        return saved
    books = saved["books"]
    rows = len(saved["symbols"]) * _HOLDERS
    clock = _renamed(books["clock"], _CLOCK_NAMES)
    policies = _renamed(books["seats"], _POLICY_NAMES)
    policies["volatility"] = [0.0] * len(policies["version"])
    ledgers = {name: [0.0] * rows for name in LEDGER_FIELDS_ADDED_IN_0_2} | books["ledgers"]

    statuses = _renamed(books["holdings"], _STATUS_NAMES)
    statuses.update(must_decide=[0] * rows, final_reward=[0.0] * rows)
    legs = {
        "target": statuses.pop("target"),
        "blend": statuses.pop("blend"),
        "cash": [0.0] * rows,
        "opened": [0] * rows,
    }
    last_bars = statuses["time"][_HOLDERS - 1 :: _HOLDERS]  # only the broker's account kept its time
    statuses["time"] = [last_bars[row // _HOLDERS] if started else 0 for row, started in enumerate(statuses["started"])]

    memories = books.get("memories", [])
    leg_rows = 0
    if saved["settings"].get("portfolio"):
        clock["time"] = [_NEVER]
        statuses = {name: [0] * _HOLDERS for name in statuses}
        ledgers = {name: [0.0] * _HOLDERS for name in ledgers}
        memories = []
        leg_rows = rows

    upgraded = {name: value for name, value in saved.items() if name != "books"}
    upgraded.setdefault("old_rules", dict(zip(saved["symbols"], last_bars, strict=True)))  # format 1 is 0.1.0's
    upgraded["memories"] = memories
    upgraded["tables"] = {
        "clock": clock,
        "policies": policies,
        "statuses": statuses,
        "legs": legs,
        "ledgers": ledgers,
        "leg_ledgers": {name: [0.0] * leg_rows for name in _LEG_LEDGER_FIELDS},
    }
    return upgraded


def _renamed(columns: dict[str, Any], new_names: dict[str, str]) -> dict[str, Any]:
    return {new_names.get(name, name): values for name, values in columns.items()}


_REGISTRY_FORMAT_2 = """
ALTER TABLE ledger RENAME TO old_ledger;
CREATE TABLE ledger (id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, bar BLOB);
INSERT INTO ledger SELECT id, time, symbol, bar FROM old_ledger;
DROP TABLE old_ledger;
DROP TABLE fills;
CREATE TABLE statements (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, target REAL, equity REAL, units REAL, earned REAL, reward REAL,
    carry REAL, funding REAL, unfilled REAL, ended INTEGER, shortfall REAL, limits_acted INTEGER DEFAULT 0);
CREATE TABLE fills (
    id INTEGER PRIMARY KEY, time INTEGER, symbol TEXT, reason TEXT, target REAL, units REAL, price REAL, fee REAL,
    slippage REAL, adjusted_units REAL, adjusted_price REAL, held REAL, boundary REAL, known_at INTEGER,
    restated_equity REAL);
UPDATE formats SET version = 2 WHERE name = 'registry'
"""


def upgrade_registry_tables(sql: sqlite3.Connection) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Upgrade a paper-trading registry's SQLite tables from format 1 to 2, and return the old statements and fills.

    The new tables of account statements and of fills are left empty. The caller must add the missing columns to the
    returned rows and insert them, in the same transaction.
    """
    query = "SELECT time, symbol, target, equity, units, earned FROM ledger WHERE target IS NOT NULL ORDER BY id"
    statements = pd.read_sql_query(query, sql)
    fills = pd.read_sql_query("SELECT * FROM fills ORDER BY id", sql).drop(columns="id")
    for command in _REGISTRY_FORMAT_2.split(";"):  # `executescript` would commit the transaction
        sql.execute(command)
    return statements, fills


def derive_journal(
    statements: pd.DataFrame,
    fills: pd.DataFrame,
    *,
    closes: np.ndarray,
    factors: np.ndarray,
    funding_per_unit: np.ndarray,
    multiplier: float,
    has_ended: bool,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return one symbol's format 1 account statements and fills, with the columns of format 2 reconstructed.

    `closes` holds the adjusted close at each statement, and `factors` the ratio of adjusted to unadjusted price. Any
    change in cash that fills and funding do not explain is booked as carry (borrow fees and interest). Rewards cannot
    be reconstructed, so they are NaN.
    """
    equity = statements["equity"].to_numpy()
    held_at_close = statements["units"].to_numpy() / factors
    cash_at_close = equity - held_at_close * multiplier * closes
    steps = statements["time"].to_numpy().searchsorted(fills["time"].to_numpy(np.int64))
    units = fills["units"].to_numpy(float) / factors[steps]
    prices = fills["price"].to_numpy(float) * factors[steps]
    fees = fills["fee"].to_numpy(float)
    slippage = fills["slippage"].to_numpy(float)
    spent = units * multiplier * prices + fees

    def later_in_bar(amounts: np.ndarray) -> np.ndarray:
        from_each_on = pd.Series(amounts[::-1]).groupby(steps[::-1]).cumsum().to_numpy()[::-1]
        return from_each_on - amounts

    # Funding is paid after a bar's order, and before any forced exit.
    is_order = fills["reason"].isin(["order", "resize"]).to_numpy()
    funding = (held_at_close - np.bincount(steps, units * ~is_order, len(equity))) * funding_per_unit

    # Each fill is found by undoing the later ones of its bar, from the account at that bar's close.
    held = np.where(fills["target"] == 0, 0.0, held_at_close[steps] - later_in_bar(units))
    cash = cash_at_close[steps] + later_in_bar(spent) + funding[steps] * is_order
    divisors = np.where(units == 0, np.inf, units)
    quotes = prices - slippage / (divisors * multiplier)
    closing_shares = np.clip((units - held) / divisors, 0, 1)
    boundaries = cash + held * multiplier * quotes + (1 - closing_shares) * (fees + slippage)

    unexplained = -np.diff(cash_at_close, prepend=cash_at_close[0]) - np.bincount(steps, spent, len(equity)) - funding
    unexplained[np.abs(unexplained) < 1e-9 * equity[0]] = 0.0  # rounding
    is_ruined = equity <= 0
    ended = np.zeros(len(equity), int)
    if has_ended and len(steps):
        ended[steps[-1]] = 1
    statements = statements.assign(
        reward=np.nan,
        carry=np.where(is_ruined, 0.0, unexplained),
        funding=funding,
        unfilled=0.0,
        ended=ended,
        shortfall=np.where(is_ruined, np.maximum(-unexplained, 0), 0.0),
        limits_acted=0,
    )
    fills = fills.assign(
        adjusted_units=units,
        adjusted_price=prices,
        held=held,
        boundary=boundaries,
        known_at=fills["time"],
        restated_equity=np.nan,
    )
    return statements, fills
