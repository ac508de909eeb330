# The names that this package offers to the agents. Each is imported when it is first used.

from .enums import IntEnum as IntEnum
from .jit import RULE_OPTIONS as RULE_OPTIONS
from .jit import compiled as compiled
from .jit import index as index
from .jit import rule as rule
from .jit import rule_by_types as rule_by_types
from .jit import subroutine as subroutine
