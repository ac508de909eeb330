"""A compiled trading simulator: `load_bars`, `backtest` and Gymnasium envs of one symbol or a portfolio."""

import os
from typing import TYPE_CHECKING

# OpenMP reads these once, when numba or torch loads it. Its long default spin-wait makes a parallel call
# a thousand times slower on busy cores; a short one still bridges the Python between two kernels.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "15000")

import gymnasium

from tradesim.errors import InputError, Notice
from tradesim.lazy import exports

if TYPE_CHECKING:
    from tradesim.evaluation.backtest import backtest
    from tradesim.market.reading import load_bars

__all__ = ["InputError", "Notice", "backtest", "load_bars"]
__version__ = "0.3.0.dev0"
__getattr__, __dir__ = exports(
    __name__, {"backtest": "tradesim.evaluation.backtest", "load_bars": "tradesim.market.reading"}
)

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
