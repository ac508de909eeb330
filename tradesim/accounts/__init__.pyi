# The names that this package offers to the agents. Each is imported when it is first used.

from .reconciling import Retest as Retest
from .reconciling import reconcile as reconcile
from .reconciling import reconcile_file as reconcile_file
from .shortfall import RealTrading as RealTrading
