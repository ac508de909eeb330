"""Is it an edge? Only if both the net return and the alpha over buy-and-hold are too large to be luck."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tradesim.evaluation.metrics import log_returns, returns_of
from tradesim.evaluation.statistics import Bootstrap, interquartile_mean, interval

LEVEL = 0.01  # one-sided
FEWEST_BARS = 100
ROUNDING_BPS = 1e-8


def assess(
    curves: Sequence[np.ndarray], market: np.ndarray, constant: bool = False, in_sample: bool = False
) -> dict[str, Any]:
    """`curves` has each seed's equity, and `market` that of buy-and-hold over the same bars.

    Seeds are folded into one statistic, their interquartile mean, and only time is resampled: a thousand seeds
    that all bought the same rally are one piece of evidence.
    """
    bars, moves = len(market) - 1, returns_of(market)
    bootstrap = Bootstrap(bars)
    drift = bootstrap.means(moves)
    variance = bootstrap.means(np.square(moves)) - np.square(drift)
    growths, alphas, betas = [], [], []
    for curve in curves:
        returns = returns_of(curve)
        mean = bootstrap.means(returns)
        covariance = bootstrap.means(returns * moves) - mean * drift
        beta = np.divide(covariance, variance, out=np.zeros_like(mean), where=variance > 1e-24)
        growths.append(bootstrap.means(log_returns(curve)))
        alphas.append(mean - beta * drift)
        betas.append(beta[0])

    net, alpha = (_evidence(bootstrap, interquartile_mean(values)) for values in (growths, alphas))
    alpha["beta"] = float(interquartile_mean(betas))
    idle = all(np.ptp(curve) == 0 for curve in curves)
    verdict, summary = _decide(net, alpha, bars, idle, constant, in_sample)
    reasons = [
        f"The net return is {_tell(net)}",
        f"The alpha over buy-and-hold, at a beta of {alpha['beta']:z.2f}, is {_tell(alpha)}",
    ]
    if idle:
        reasons = ["A flat policy earns nothing, and its Sharpe ratio is undefined."]
    return {"verdict": verdict, "summary": summary, "reasons": reasons, "net_return": net, "alpha": alpha}


def _evidence(bootstrap: Bootstrap, estimates: np.ndarray) -> dict[str, Any]:
    return {
        "bps": float(1e4 * estimates[0]),
        "interval_bps": (1e4 * interval(estimates)).tolist(),
        "p_value": bootstrap.p_value(estimates),
    }


def _decide(
    net: dict[str, Any], alpha: dict[str, Any], bars: int, idle: bool, constant: bool, in_sample: bool
) -> tuple[str, str]:
    if idle:
        return "no-edge", "No edge: the policy stayed flat."
    if constant:
        return "no-edge", "No edge: the policy never changes its position."
    if bars < FEWEST_BARS:
        return "inconclusive", f"Inconclusive: {bars} bars are too few to tell. A verdict needs {FEWEST_BARS}."
    if net["bps"] <= ROUNDING_BPS:
        return "no-edge", "No edge: it made no money after costs."
    if alpha["bps"] <= ROUNDING_BPS:
        return "no-edge", "No edge: it made money, but no more than its exposure to the market explains."
    if in_sample:
        return "inconclusive", "Inconclusive: the policy has seen these bars, so its profit proves nothing."
    if net["p_value"] > LEVEL:
        return "inconclusive", "Inconclusive: it made money, but that could be luck."
    if alpha["p_value"] > LEVEL:
        return "inconclusive", "Inconclusive: it made money, but that could be its exposure to the market."
    return "edge", "Edge: it made money after costs, beyond what luck or holding the market explains."


def _tell(evidence: dict[str, Any]) -> str:
    (low, high), p_value = evidence["interval_bps"], evidence["p_value"]
    digits = min(max(1 - math.floor(math.log10(max(high - low, 1e-6))), 2), 5)
    value, low, high = (f"{figure:+z.{digits}f}" for figure in (evidence["bps"], low, high))
    odds = "p<0.001" if p_value < 0.001 else f"p={p_value:.3f}"
    outcome = "passes" if p_value <= LEVEL else "fails"
    return f"{value} bp a bar (95% interval {low} to {high}). It {outcome} the one-sided {LEVEL:.0%} test: {odds}."
