"""Measures of an equity curve. A measure that is undefined is None."""

import math
from typing import Any

import numpy as np

from tradesim.market.periods import DAY_NS, YEAR_NS, stamp
from tradesim.percentages import huge_percent

RUIN_FLOOR = 1e-6  # the share of its equity that a ruined account is taken to keep, so that its log return is finite
MAX_LOG_GROWTH = 700  # The exponential of much more overflows a float.
MIN_YEARS = 0.95 * DAY_NS / YEAR_NS  # Under about a day, a return says nothing as a yearly rate, and none is given.
MIN_DEVIATION = 1e-14  # A steady return has a smaller one, which is only rounding error.
MIN_BARS_PER_CYCLE = 1.5  # Bars are counted over whole weeks or days only if one of those holds more than this many.


def periods_per_year(times_ns: np.ndarray) -> float:
    """Return the number of bars per year, estimated from the bars' timestamps, for annualising.

    Bars are counted over whole weeks or days where possible, so that a partial week or day does not bias the rate.
    """
    first = int(times_ns[0])
    elapsed = int(times_ns[-1]) - first
    steps = len(times_ns) - 1
    for cycle in (7 * DAY_NS, DAY_NS):
        if elapsed >= cycle > MIN_BARS_PER_CYCLE * elapsed / steps:
            whole_cycles = elapsed - elapsed % cycle
            return int(times_ns.searchsorted(first + whole_cycles)) * YEAR_NS / whole_cycles
    return steps * YEAR_NS / elapsed


def simple_returns(equity: np.ndarray, fixed_size: bool = False) -> np.ndarray:
    """Return each bar's simple return from an equity curve. Returns are 0 once equity has reached zero.

    With `fixed_size`, positions do not compound, so each change in equity is divided by the starting equity. Dividing
    by the current equity would let a small recovery from near zero outweigh the larger loss before it.
    """
    if fixed_size:
        return np.diff(equity) / equity[0]
    returns = np.divide(equity[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0)
    returns -= 1
    return returns


def log_growth(ratio: np.ndarray) -> np.ndarray:
    """Return the log of a ratio of equity to its starting value, with a floor that keeps ruin finite."""
    return np.log(np.maximum(ratio, RUIN_FLOOR))


def log_returns(equity: np.ndarray) -> np.ndarray:
    """Return each bar's log return, with a floor on equity that keeps ruin finite."""
    return np.diff(log_growth(equity / equity[0]))


def additive_returns(equity: np.ndarray, fixed_size: bool) -> np.ndarray:
    """Return per-bar returns that can be summed: log returns or, with `fixed_size`, profit divided by starting equity.

    Their sum is positive exactly when the final equity is above the starting equity.
    """
    return simple_returns(equity, fixed_size) if fixed_size else log_returns(equity)


def drawdown(equity: np.ndarray) -> np.ndarray:
    """Return how far equity is below its peak so far at each bar, as a fraction that is 0 or negative."""
    return equity / np.maximum.accumulate(equity) - 1


def sharpe(returns: np.ndarray) -> float | None:
    """Return the mean return over its sample standard deviation, not annualised, or None if returns do not vary."""
    deviation = returns.std(ddof=1) if len(returns) > 1 else 0.0
    return float(returns.mean() / deviation) if deviation > MIN_DEVIATION else None


def sortino(returns: np.ndarray) -> float | None:
    """Return the mean return over its downside deviation, not annualised, or None if nothing was ever lost."""
    downside = math.sqrt(np.square(np.minimum(returns, 0)).mean())
    return float(returns.mean() / downside) if downside > MIN_DEVIATION and len(returns) > 1 else None


def cagr(growth: float, years: float) -> float | None:
    """Return the compound annual growth rate, as a fraction, of equity that is multiplied by `growth` over `years`.

    Return None if the time is shorter than a day, or if the rate is too large for a float.
    """
    if years < MIN_YEARS:
        return None
    try:
        return math.pow(growth, 1 / years) - 1
    except OverflowError:
        return None


def yearly_return(bps: float, bars_per_year: float, fixed_size: bool = False) -> float:
    """Return what a mean return of `bps` basis points a bar comes to in a year, as a fraction.

    It is compounded, so a mean log return gives the CAGR. With `fixed_size`, gains do not compound and are added up.
    """
    total = bps / 1e4 * bars_per_year
    return float(total) if fixed_size else math.expm1(min(total, MAX_LOG_GROWTH))


def has_yearly_return(bars: float, bars_per_year: float) -> bool:
    """Return whether this many bars last long enough, about a day, for their return to be given as a yearly rate."""
    return bars / bars_per_year >= MIN_YEARS


def describe_return(bps: float, bars_per_year: float, bars: float = math.inf) -> str:
    """Return a mean return in words, as in "+9.1% a year (+3.46 bp a bar)". Too few `bars` get no yearly rate."""
    for_a_bar = f"{bps:+z.2f} bp a bar"
    if not has_yearly_return(bars, bars_per_year):
        return for_a_bar
    return f"{format_percent(yearly_return(bps, bars_per_year))} a year ({for_a_bar})"


def format_percent(fraction: float, decimals: int = 1) -> str:
    """Format a fraction as a percentage with its sign. A huge one is written as "over +1,000,000%"."""
    return huge_percent(fraction) or f"{fraction:+z,.{decimals}%}"


def curve_metrics(
    equity: np.ndarray, times_ns: np.ndarray, fixed_size: bool, zone: str | None, excess: np.ndarray | None = None
) -> dict[str, Any]:
    """Return the metrics that depend only on an equity curve, such as its return, Sharpe ratio and drawdown.

    With `fixed_size`, positions do not compound, so each bar's return is a fraction of the starting equity. `zone` is
    the time zone of the reported dates. `excess` is the equity net of the risk-free rate. If it is given, the Sharpe
    and Sortino ratios are measured on it.
    """
    bars_per_year = periods_per_year(times_ns)
    years = (int(times_ns[-1]) - int(times_ns[0])) / YEAR_NS
    growth = float(equity[-1] / equity[0])
    returns = simple_returns(equity, fixed_size)[: np.count_nonzero(equity)]  # Bars after ruin do not count.
    excess_returns = returns
    if excess is not None and excess is not equity:
        excess_returns = simple_returns(excess, fixed_size)[: len(returns)]

    def annualised_ratio(ratio: float | None) -> float | None:
        # Huge gains before ruin can leave the mean return positive, which says nothing about the account.
        if ratio is None or (growth == 0 and ratio > 0):
            return None
        return ratio * math.sqrt(bars_per_year)

    return {
        "total_return": growth - 1,
        "cagr": cagr(growth, years),
        "sharpe": annualised_ratio(sharpe(excess_returns)),
        "sortino": annualised_ratio(sortino(excess_returns)),
        "volatility": float(returns.std(ddof=1)) * math.sqrt(bars_per_year) if len(returns) > 1 else None,
        "max_drawdown": float(drawdown(equity).min()),
        "final_equity": float(equity[-1]),
        "periods_per_year": bars_per_year,
        "bars": len(equity),
        "start": stamp(times_ns[0], zone).isoformat(),
        "end": stamp(times_ns[-1], zone).isoformat(),
    }
