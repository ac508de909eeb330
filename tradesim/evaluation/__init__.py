"""Saved runs and policies, backtests and their statistics. Nothing here loads torch."""

from typing import TYPE_CHECKING

from tradesim.lazy import exports

if TYPE_CHECKING:
    from tradesim.evaluation.policy import load_policy

__all__ = ["load_policy"]
__getattr__ = exports(__name__, {"load_policy": "policy"})
