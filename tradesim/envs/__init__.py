"""The Gymnasium envs. Only the torch and Stable-Baselines3 adapters load torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
