"""Measures of an equity curve. One that is undefined is None."""

import math
from typing import Any

import numpy as np

from tradesim.market.periods import DAY_NS, YEAR_NS, stamp

# What is left of a ruined account, so that its log return is finite.
RUIN_FLOOR = 1e-6


def periods_per_year(times_ns: np.ndarray) -> float:
    """Counted over whole weeks (or days) where there are any, so that nights and weekends have their due share."""
    span, steps = int(times_ns[-1]) - int(times_ns[0]), len(times_ns) - 1
    for cycle in (7 * DAY_NS, DAY_NS):
        if span >= cycle > 1.5 * span / steps:
            span -= span % cycle
            return int(times_ns.searchsorted(int(times_ns[0]) + span)) * YEAR_NS / span
    return steps * YEAR_NS / span


def simple_returns(equity: np.ndarray, fixed: bool = False) -> np.ndarray:
    """Each bar's simple return. A ruined account returns nothing from then on.

    `fixed` sizes do not compound, so they are judged on money gained over starting cash. Over what was left, a
    recovery from near nothing would outweigh the larger loss before it.
    """
    if fixed:
        return np.diff(equity) / equity[0]
    return np.divide(equity[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0) - 1


def log_growth(ratio: np.ndarray) -> np.ndarray:
    """The log of equity over its starting value."""
    return np.log(np.maximum(ratio, RUIN_FLOOR))


def log_returns(equity: np.ndarray) -> np.ndarray:
    return np.diff(log_growth(equity / equity[0]))


def additive_returns(equity: np.ndarray, fixed: bool) -> np.ndarray:
    """Each bar's share of the whole gain or loss, so that their sum has its sign."""
    return simple_returns(equity, fixed) if fixed else log_returns(equity)


def drawdown(equity: np.ndarray) -> np.ndarray:
    return equity / np.maximum.accumulate(equity) - 1


def sharpe(returns: np.ndarray) -> float | None:
    """For one bar, with the sample deviation."""
    deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
    # A steady return has a deviation of rounding error alone.
    return float(returns.mean() / deviation) if deviation > 1e-14 else None


def sortino(returns: np.ndarray) -> float | None:
    downside = math.sqrt(np.square(np.minimum(returns, 0)).mean())
    return float(returns.mean() / downside) if downside > 1e-14 and len(returns) > 1 else None


def cagr(growth: float, years: float) -> float | None:
    try:
        return math.pow(growth, 1 / years) - 1
    except OverflowError:
        return None


def curve_metrics(
    equity: np.ndarray, times_ns: np.ndarray, fixed: bool, zone: str | None, excess: np.ndarray | None = None
) -> dict[str, Any]:
    """`excess` is the equity less what cash would have earned."""
    per_year, growth = periods_per_year(times_ns), float(equity[-1] / equity[0])
    returns = simple_returns(equity, fixed)[: np.count_nonzero(equity)]
    beyond = returns if excess is None or excess is equity else simple_returns(excess, fixed)[: len(returns)]

    def yearly(per_bar: float | None) -> float | None:
        return None if per_bar is None else per_bar * math.sqrt(per_year)

    def earned(ratio: float | None) -> float | None:
        """Huge gains before ruin can leave the mean return positive, which says nothing of the account."""
        return None if growth == 0 and (ratio or 0) > 0 else yearly(ratio)

    return {
        "total_return": growth - 1,
        "cagr": cagr(growth, (int(times_ns[-1]) - int(times_ns[0])) / YEAR_NS),
        "sharpe": earned(sharpe(beyond)),
        "sortino": earned(sortino(beyond)),
        "volatility": yearly(float(returns.std(ddof=1)) if len(returns) > 1 else None),
        "max_drawdown": float(drawdown(equity).min()),
        "final_equity": float(equity[-1]),
        "periods_per_year": per_year,
        "bars": len(equity),
        "start": stamp(times_ns[0], zone).isoformat(),
        "end": stamp(times_ns[-1], zone).isoformat(),
    }
