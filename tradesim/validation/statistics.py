"""How much of a result may be luck. Sharpe ratios here are for one bar, and kurtosis is 3 for a normal sample."""

import math
from itertools import combinations
from statistics import NormalDist
from typing import Any

import numpy as np

DRAWS = 4000
MAX_BLOCKS = 250
MIN_STARTS_IN_BLOCK = 100
NORMAL = NormalDist()


def interquartile_mean(values: Any) -> Any:
    """The mean of the middle half, along the first axis. Of fewer than four values, none is dropped."""
    ordered = np.sort(values, axis=0)
    cut = len(ordered) // 4
    return ordered[cut : len(ordered) - cut].mean(axis=0)


def t_statistic(values: np.ndarray) -> float:
    """Return the sum, in standard errors of a sum of values that could as well have the other sign."""
    return float(values.sum() / (np.linalg.norm(values) or 1))


def shape(returns: np.ndarray) -> tuple[float, float]:
    """Skew and kurtosis."""
    scores = (returns - returns.mean()) / returns.std()
    squares = np.square(scores)
    return float((squares * scores).mean()), float(np.square(squares).mean())


def probabilistic_sharpe(sharpe: float, bars: int, skew: float, kurtosis: float, threshold: float = 0.0) -> float:
    """The probability that the true Sharpe ratio is above `threshold` (Bailey and López de Prado)."""
    variance = max(1 - skew * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1e-12) / (bars - 1)
    return NORMAL.cdf((sharpe - threshold) / math.sqrt(variance))


def expected_max_sharpe(trials: int, variance: float) -> float:
    """The best Sharpe ratio to expect from this many trials without skill, whose ratios have this variance."""
    if trials < 2:
        return 0.0
    low, high = NORMAL.inv_cdf(1 - 1 / trials), NORMAL.inv_cdf(1 - 1 / (trials * math.e))
    return math.sqrt(variance) * ((1 - np.euler_gamma) * low + np.euler_gamma * high)


def deflated_sharpe(sharpe: float, bars: int, skew: float, kurtosis: float, trials: int, variance: float) -> float:
    """The probability that the best of several trials is better than the luckiest of them would be."""
    return probabilistic_sharpe(sharpe, bars, skew, kurtosis, expected_max_sharpe(trials, variance))


def sharpe_of_moments(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """0 where nothing varied."""
    deviation = np.sqrt(np.maximum(mean_square - np.square(mean), 0))
    return np.divide(mean, deviation, out=np.zeros_like(mean), where=deviation > 1e-14)


def overfitting_probability(returns: np.ndarray, blocks: int = 12) -> float:
    """How often the trial that earns most on half of the blocks is below the median on the other half.

    `returns` is (trials, bars), in logs. Every choice of half is tried. A trial at the median exactly counts a half.
    """
    earned = np.array([part.sum(1) for part in np.array_split(returns, blocks, axis=1)])
    halves = np.array([np.isin(range(blocks), half) for half in combinations(range(blocks), blocks // 2)])
    inside, outside = ((chosen @ earned).round(10) for chosen in (halves, ~halves))  # or rounding would break ties
    winners = np.take_along_axis(outside, inside.argmax(1)[:, None], 1)
    return float((1 + np.sign(np.sign(outside - winners).sum(1))).mean() / 2)


class Bootstrap:
    """Histories made of blocks of consecutive bars, drawn round a circle, so that short-range dependence stays.

    Every series is resampled at the same bars: seeds and the market they traded share one history.
    """

    def __init__(self, bars: int) -> None:
        self.blocks = min(math.isqrt(bars), MAX_BLOCKS)
        self.length = bars // self.blocks
        # Long blocks begin only at every so many bars. That changes little, and keeps the sums in the CPU's cache.
        self._stride = max(self.length // MIN_STARTS_IN_BLOCK, 1)
        self._starts = np.random.default_rng(0).integers(bars // self._stride, size=(DRAWS, self.blocks))

    def means(self, series: np.ndarray) -> np.ndarray:
        """(1 + DRAWS,): the series' own mean, then its mean in each resampled history."""
        firsts = self._stride * np.arange(len(series) // self._stride)
        cells = np.add.reduceat(series, firsts)
        cells_in_block = self.length // self._stride
        running = np.r_[0.0, cells, cells[:cells_in_block]].cumsum()
        block_sums = running[cells_in_block:] - running[:-cells_in_block]
        bars_in_block = cells_in_block * len(series) / len(cells)
        return np.r_[series.mean(), block_sums.take(self._starts).mean(1) / bars_in_block]

    def p_value(self, estimates: np.ndarray) -> float:
        """One-sided, against zero or less, for a statistic laid out as `means` gives it.

        The worse of two tests: Student's t allows for few blocks, and the share of draws for a long losing tail.
        """
        from scipy.special import stdtr

        value, draws = estimates[0], estimates[1:]
        if self.blocks < 2 or not draws.std() > 1e-15:  # nothing varied but rounding
            return 1.0
        return float(max(stdtr(self.blocks - 1, -value / draws.std()), (1 + (draws <= 0).sum()) / (1 + DRAWS)))

    def detectable_sharpe(self, level: float, power: float) -> float:
        """The true Sharpe ratio at which `p_value` is at or under `level` with this probability."""
        from scipy.special import nctdtrinc, stdtrit

        critical = stdtrit(self.blocks - 1, 1 - level)
        return float(nctdtrinc(self.blocks - 1, 1 - power, critical)) / math.sqrt(self.blocks * self.length)


def interval(estimates: np.ndarray, blocks: int = MAX_BLOCKS) -> np.ndarray:
    """The middle 95% of the draws, widened as Student's t is: few blocks give a spread that is low and unsure."""
    from scipy.special import stdtrit

    widening = stdtrit(max(blocks - 1, 1), 0.975) / NORMAL.inv_cdf(0.975)
    return estimates[0] + widening * (np.quantile(estimates[1:], [0.025, 0.975]) - estimates[0])
