"""Market data: reads and checks price bars, computes features, makes train/test splits and synthetic markets."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
