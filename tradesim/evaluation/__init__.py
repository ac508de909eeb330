"""What users call: `backtest` and its result, `signal`, `compare` and a report's tables. Nothing here loads torch."""

from typing import TYPE_CHECKING

from tradesim.lazy import exports

if TYPE_CHECKING:
    from tradesim.policies.loading import load_policy

__all__ = ["load_policy"]
__getattr__, __dir__ = exports(__name__, {"load_policy": "tradesim.policies.loading"})
