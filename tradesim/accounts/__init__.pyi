# The names that this package offers to the agents. Each is imported when it is first used.

from .reconciling import reconcile as reconcile
from .reconciling import reconcile_file as reconcile_file
