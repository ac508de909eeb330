"""What a finished run or experiment made on its test bars, as its folder keeps it."""

from pathlib import Path

import pandas as pd

from tradesim import runs
from tradesim.errors import InputError
from tradesim.storage import damaged

EQUITY = "equity.parquet"


def stored_history(folder: Path) -> pd.DataFrame:
    """A backtest's `history`, with a `seed` column."""
    if (manifest := runs.read_manifest(folder)).get("status") != "finished":
        raise InputError(f"{folder} has not finished, so it has no test result. Go on with it, with --resume.")
    path = folder / EQUITY if "command" in manifest else folder / runs.TEST / EQUITY
    try:
        with path.open("rb") as file:
            history = pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise damaged(path, error) from None
    return history if "seed" in history else history.assign(seed=manifest.get("seed", 0))


def equity_by_seed(history: pd.DataFrame, column: str = "equity") -> pd.DataFrame:
    """Times by seeds, of the whole account. Without `risk_free` there is no excess column, and equity stands for it."""
    totals = history[history["close"].isna()]
    return (totals if len(totals) else history).pivot(
        index="timestamp", columns="seed", values=column if column in history else "equity"
    )


def stored_equity(folder: Path) -> pd.DataFrame:
    return equity_by_seed(stored_history(folder))
