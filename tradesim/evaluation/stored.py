"""Reads the saved test-period equity and history from the folder of a finished run or experiment."""

from pathlib import Path

import pandas as pd

from tradesim import runs
from tradesim.errors import InputError
from tradesim.storage import damaged

EQUITY = "equity.parquet"


def stored_history(folder: Path) -> pd.DataFrame:
    """Read the bar-by-bar equity and positions of a finished run's or experiment's test-period backtests.

    A `seed` column gives the training seed of each row's policy.
    """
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
    """Return one column of a saved backtest history as a table of times by training seeds.

    If the history has rows for the total over all symbols, only those are used. Equity stands in for a missing column,
    because a backtest without a risk-free rate has no column of equity in excess of that rate.
    """
    total_rows = history[history["close"].isna()]
    account = total_rows if len(total_rows) else history
    return account.pivot(index="timestamp", columns="seed", values=column if column in history else "equity")


def stored_equity(folder: Path) -> pd.DataFrame:
    """Return the equity of a run's or experiment's test backtests, as a table of times by seeds."""
    return equity_by_seed(stored_history(folder))
