"""The simulator's core: the step that moves an account by one bar, and the launchers that run it on either device."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
