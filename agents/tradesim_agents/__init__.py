"""Agents for tradesim, and the experiments that judge any model. Importing this package does not load torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
