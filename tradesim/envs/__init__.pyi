# The names that this package offers to the agents. Each is imported when it is first used.

from .episodes import Episodes as Episodes
from .exploits import run_scripts as run_scripts
from .exploits import safe_pnl_weight as safe_pnl_weight
from .sb3 import TradingVecEnv as TradingVecEnv
from .tensors import TorchAdapter as TorchAdapter
from .tensors import as_tensor as as_tensor
from .vector import TradingVectorEnv as TradingVectorEnv
