# The names that this package offers to the agents. Each is imported when it is first used.
# Of these, only `load_policy` is public.

from .backtest import evaluate as evaluate
from .backtest import prepare as prepare
from .backtest import warn_of_misuse as warn_of_misuse
from .comparison import Comparison as Comparison
from .comparison import mean_curve as mean_curve
from .counting import record_sweep_trial as record_sweep_trial
from .counting import record_try as record_try
from .folds import FoldPolicies as FoldPolicies
from .folds import backtest_folds as backtest_folds
from .folds import fold_returns as fold_returns
from .loading import ForeignOnnxFile as ForeignOnnxFile
from .loading import load_policy as load_policy
from .loading import read_policy as read_policy
from .provenance import Provenance as Provenance
from .reporting import build_report as build_report
from .result import BacktestResult as BacktestResult
from .result import build_result as build_result
from .result import check_not_a_run as check_not_a_run
from .result import write_result as write_result
from .settings import BacktestSettings as BacktestSettings
from .stored import stored_equity as stored_equity
from .stored import stored_history as stored_history
from .sweep_scores import TrialScores as TrialScores
