"""Measures what reinforcement learning added to the rule that trades the same forecast, and says so in words.

It gives the gain in Sharpe ratio and the gain in yearly return, because the two can disagree. Under market impact, the
smallest positions have the best ratio, and larger ones earn more.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tradesim.backtesting.metrics import (
    additive_returns,
    format_percent,
    has_yearly_return,
    simple_returns,
    yearly_return,
)
from tradesim.validation.statistics import MIN_BLOCKS, Bootstrap, interquartile_mean, interval, resampled_sharpe

DECIMALS = 12  # Averaging seeds that are all equal leaves a rounding error beyond these.

# The keys are the `clear_sign` of the gain in Sharpe ratio, and then that of the gain in return.
CONCLUSIONS = {
    (1, 1): "Both gains are more than luck would give.",
    (1, 0): "The gain in Sharpe ratio is more than luck would give.",
    (0, 1): "The gain in return is more than luck would give.",
    (0, 0): "That cannot be told from luck.",
    (1, -1): "So the agent earns less than the rule, but more for each unit of risk.",
    (-1, 1): "So the agent earns more than the rule, but less for each unit of risk.",
    (0, -1): "The rule alone earned more, by more than luck. Use --algo forecast to trade it.",
    (-1, 0): "The rule alone had the better Sharpe ratio, by more than luck. Use --algo forecast to trade it.",
    (-1, -1): "The rule alone did better, by more than luck. Use --algo forecast to trade it.",
}


class Gain(NamedTuple):
    """One of the agent's figures less the same figure of its forecast's rule, with a 95% confidence interval."""

    value: float
    interval: list[float] | None  # None if there are too few bars to give one

    @property
    def clear_sign(self) -> int:
        """1 if the whole interval is above zero, −1 if it is below, and otherwise 0."""
        low, high = self.interval or (0, 0)
        return (low > 0) - (high < 0)


class RlAdded(NamedTuple):
    """What an agent gained over its forecast's rule, on the same bars."""

    sharpe: Gain  # in the yearly Sharpe ratio
    yearly_return: Gain  # as a fraction
    is_yearly: bool = True  # Under a day of bars, `yearly_return` is the gain over those bars, and not over a year.

    @classmethod
    def measure(
        cls, agent_seeds: Sequence[np.ndarray], rule: np.ndarray, periods_per_year: float, fixed_size: bool = False
    ) -> "RlAdded":
        """Return the gains, given the rule's equity curve and one for each of the agent's seeds.

        All are resampled at the same bars, so the market's noise that they share does not widen the intervals. A policy
        that stays flat counts as a Sharpe ratio of 0. `fixed_size` says that the positions do not compound.
        """
        bars = len(rule) - 1
        bootstrap = Bootstrap(bars)
        is_yearly = has_yearly_return(bars, periods_per_year)
        bars_compounded = periods_per_year if is_yearly else bars

        def sharpe_ratios(curves: Sequence[np.ndarray]) -> np.ndarray:
            per_bar = resampled_sharpe([simple_returns(curve, fixed_size) for curve in curves], bootstrap)
            return per_bar * math.sqrt(periods_per_year * (bars - 1) / bars)  # The metrics use the sample deviation.

        def yearly_returns(curves: Sequence[np.ndarray]) -> np.ndarray:
            means = interquartile_mean([bootstrap.means(additive_returns(curve, fixed_size)) for curve in curves])
            return np.array([yearly_return(1e4 * mean, bars_compounded, fixed_size) for mean in means])

        def gain(differences: np.ndarray) -> Gain:
            differences = differences.round(DECIMALS)
            has_interval = bootstrap.blocks >= MIN_BLOCKS
            ends = interval(differences, bootstrap.blocks).tolist() if has_interval else None
            return Gain(float(differences[0]), ends)

        in_sharpe = gain(sharpe_ratios(agent_seeds) - sharpe_ratios([rule]))
        in_return = gain(yearly_returns(agent_seeds) - yearly_returns([rule]))
        return cls(in_sharpe, in_return, is_yearly)

    def describe(self) -> str:
        """Return the sentences that state the gains, to stand beside the verdict."""
        if self.sharpe == self.yearly_return == Gain(0, [0, 0]):
            return "RL added nothing: on these bars the policy trades exactly as its forecast's rule does."
        in_sharpe = f"{self.sharpe.value:+z.2f} to the Sharpe ratio of the forecast's rule"
        which_return = "yearly return" if self.is_yearly else "return on these bars"
        in_return = f"{format_percent(self.yearly_return.value)} to its {which_return}"
        if self.sharpe.interval is None or self.yearly_return.interval is None:
            return f"RL added {in_sharpe}, and {in_return}. There are too few bars to tell that from luck."
        sharpe_ends = " to ".join(f"{end:+z.2f}" for end in self.sharpe.interval)
        return_ends = " to ".join(map(format_percent, self.yearly_return.interval))
        conclusion = CONCLUSIONS[self.sharpe.clear_sign, self.yearly_return.clear_sign]
        return f"RL added {in_sharpe} (95% interval {sharpe_ends}), and {in_return} ({return_ends}). {conclusion}"


def with_rl_added(verdict: dict[str, Any], added: RlAdded | None) -> dict[str, Any]:
    """Return the verdict with the entries `rl_added` and `rl_added_return`, which are None without a forecast.

    The last of the verdict's reasons states them in words.
    """
    if added is None:
        return verdict | {"rl_added": None, "rl_added_return": None}
    yearly, ends = added.yearly_return if added.is_yearly else (None, None)
    return verdict | {
        "rl_added": {"sharpe": added.sharpe.value, "interval": added.sharpe.interval},
        "rl_added_return": {"yearly": yearly, "interval": ends},
        "reasons": [*verdict["reasons"], added.describe()],
    }
