"""Reads the saved test-period equity and history from the folder of a finished run or experiment."""

from pathlib import Path

import pandas as pd

from tradesim import runs
from tradesim.errors import InputError
from tradesim.storage import damaged

EQUITY = "equity.parquet"


def stored_history(folder: Path) -> pd.DataFrame:
    """Return the `history` table of a run's or experiment's test backtests, with a `seed` column."""
    manifest = runs.read_manifest(folder)
    if manifest.get("status") != "finished":
        raise InputError(f"{folder} has not finished, so it has no test result. Go on with it, with --resume.")
    is_experiment = "command" in manifest
    path = folder / EQUITY if is_experiment else folder / runs.TEST / EQUITY
    try:
        with path.open("rb") as file:
            history = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    return history if "seed" in history else history.assign(seed=manifest.get("seed", 0))


def equity_by_seed(history: pd.DataFrame, column: str = "equity") -> pd.DataFrame:
    """Return the whole account's equity, or another column of a stored history, as a table of times by seeds.

    A backtest without `risk_free` has no column of excess equity, so equity stands in for a column that is missing.
    """
    total_rows = history[history["close"].isna()]
    account = total_rows if len(total_rows) else history
    return account.pivot(index="timestamp", columns="seed", values=column if column in history else "equity")


def stored_equity(folder: Path) -> pd.DataFrame:
    """Return the equity of a run's or experiment's test backtests, as a table of times by seeds."""
    return equity_by_seed(stored_history(folder))
