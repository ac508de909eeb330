"""The reward's terms for a single symbol."""

import math
from dataclasses import dataclass

DEFAULT_WEIGHTS = {"v6": 1.0, "pnl": 0.0, "drawdown": 0.0, "ruin": 0.0, "sharpe": 0.0}
SHARPE_BARS = 64  # over which the differential Sharpe ratio's moments fade


def v6(segment_return, vol, bars_held, loss_aversion=1.5):
    score = 10 * segment_return / (vol * math.sqrt(max(bars_held, 1)))
    if score < 0:
        score *= loss_aversion
    return 10 * math.tanh(score / 10)


def squash(change):
    return 100 * math.tanh(10 * change / 100)


@dataclass
class Segment:
    """The time for which one target is held."""

    starting_equity: float
    bars_held: int = 0


class Rewards:
    """Follows an episode's segments and equity, and gives each step's reward."""

    def __init__(self, rules):
        self.weights = DEFAULT_WEIGHTS | rules.reward
        self.loss_aversion = rules.loss_aversion
        self.segment = None
        self.worst_drawdown = 0.0
        self.mean = 0.0  # of the bars' returns in units of volatility
        self.mean_square = 0.5

    def begin_step(self, vol):
        self.vol = vol
        self.v6_term = 0.0

    def open_segment(self, equity):
        self.segment = Segment(equity)

    def close_segment(self, equity):
        if self.segment:
            gain = max(equity, 0.0) / self.segment.starting_equity - 1
            self.v6_term += v6(gain, self.vol, self.segment.bars_held, self.loss_aversion)
        self.segment = None

    def end_step(self, equity_before, equity, peak, ruined, last):
        """Return the step's reward. In an episode's `last` step, the open segment is scored at the mark."""
        if self.segment:
            self.segment.bars_held += 1
        if last:
            self.close_segment(equity)
        scaled_return = (equity / equity_before - 1) / self.vol
        deepening = max(1 - equity / peak - self.worst_drawdown, 0.0)
        self.worst_drawdown += deepening
        terms = {
            "v6": self.v6_term,
            "pnl": squash(scaled_return),
            "drawdown": -squash(deepening / self.vol),
            "sharpe": squash(self._differential_sharpe(max(min(scaled_return, 100), -100))),
            "ruin": -float(ruined),
        }
        return sum(self.weights[name] * term for name, term in terms.items())

    def _differential_sharpe(self, scaled_return):
        """Return Moody and Saffell's term for this return, and then update the moments."""
        mean = self.mean
        mean_square = self.mean_square + 0.01
        numerator = mean_square * (scaled_return - mean) - mean * (scaled_return**2 - mean_square) / 2
        self.mean += (scaled_return - self.mean) / SHARPE_BARS
        self.mean_square += (scaled_return**2 - self.mean_square) / SHARPE_BARS
        return numerator / (mean_square - mean**2) ** 1.5
