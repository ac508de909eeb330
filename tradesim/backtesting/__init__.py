"""Runs a policy over bars, and records its equity, holdings and fills. Nothing here loads torch.

`run` steps an `Episode` over an `AccountSpan`, which gives a `Record`. Every table and metric is read from that record.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
