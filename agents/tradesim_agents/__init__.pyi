# The public names. Each is imported when it is first used.

from .experiments.api import sweep as sweep
from .experiments.api import walk_forward as walk_forward
from .training.run import train as train
