"""What users call: `backtest` and its result, `signal`, `compare` and a report's tables. Nothing here loads torch."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["load_policy"]
