"""The user-facing evaluation API: `backtest` and its result, `signal`, `compare` and the tables of a report.

Nothing here imports torch.
"""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["load_policy"]
