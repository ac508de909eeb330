"""A compiled trading simulator: `load_bars`, `backtest` and Gymnasium envs of one symbol or a portfolio."""

import os
from typing import TYPE_CHECKING

# OpenMP reads these once, when numba or torch loads it. Its long default spin-wait makes a parallel call
# a thousand times slower on busy cores; a short one still bridges the Python between two kernels.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "15000")

import gymnasium
import lazy_loader

from tradesim.errors import InputError, Notice

if TYPE_CHECKING:
    from tradesim.accounts.orders import orders
    from tradesim.evaluation.backtest import backtest
    from tradesim.market.reading import load_bars
    from tradesim.strategies.strategy import Strategy

__all__ = ["InputError", "Notice", "Strategy", "backtest", "load_bars", "orders"]
__version__ = "0.3.0"

# These load pandas and Numba, so they are imported when they are first used.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "accounts.orders": ["orders"],
        "evaluation.backtest": ["backtest"],
        "market.reading": ["load_bars"],
        "strategies.strategy": ["Strategy"],
    },
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


gymnasium.register(
    "tradesim/Trading-v0",
    entry_point="tradesim.envs.single:TradingEnv",
    vector_entry_point="tradesim.envs.vector:TradingVectorEnv",
)
gymnasium.register(
    "tradesim/Portfolio-v0",
    entry_point="tradesim.envs.single:PortfolioEnv",
    vector_entry_point="tradesim.envs.vector:PortfolioVectorEnv",
)
