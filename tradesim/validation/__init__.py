"""Decides whether a backtest shows an edge: its statistics, stress tests and checks for artefacts."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
