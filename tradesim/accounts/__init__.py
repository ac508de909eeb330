"""Works with a real account: the orders that a policy wants in it, and how its fills differ from a simulation's."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach_stub(__name__, __file__)
