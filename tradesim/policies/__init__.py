"""Decision makers: the `Actor` interface, the no-trade band, the compiled network and saved policies.

Nothing here loads torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
