"""Checks for a profit that vanishes with one bar of delay, and that is predictable from the most recent prices.

Such a profit is indistinguishable from a flaw in the data. Averaged closes, bid-ask bounce, stale opens and overlapping
bars all make the next return predictable from the last few. One test covers all these flaws, and the likeliest is
identified only to suggest a fix.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.legs import LegRecord
from tradesim.validation.artefacts.common import (
    DECISIVE_SHARE,
    Artefact,
    blame,
    moves_into,
    relative_change,
    symbol_names,
    units_after_order,
)
from tradesim.validation.artefacts.predictions import LAGS, Predictions
from tradesim.validation.evidence import Backtests, Evidence
from tradesim.validation.statistics import t_statistic

MATERIAL_SHARE_LOST = 0.25  # of the gross gain from timing. Losing this much counts, if what is left is no edge.
LONGER_DELAYS = (2, 4)  # bars. Trades can keep to one side of the spread for that long.
# On average, those delays take this share of the gross gain from a signal with a half-life of two bars.
MIN_SHARE_FADED = 0.6
MAX_LAGGED_CORRELATION = 0.3  # No traded price has returns that correlate more than this with earlier ones.
MIN_SHARE_REVERSED = 0.5  # of the gross gain from timing, that the move before must amount to for a bounce
RUNS = (1, 4, 16)  # bars. Noise hides smoothing from single returns, but not from their sums.
NEARLY_ALL = 0.9  # of the gross gain from timing
FALSE_OPENS = -0.3  # the correlation of a bar's gap with its move from open to close


class Bounce(NamedTuple):
    """A bid-ask bounce that was found: the symbols that show it, and the spread that it implies."""

    symbols: list[int]
    spread_bps: float


def check(backtests: Backtests) -> Artefact | None:
    """Return a warning (an `Artefact`) if a backtest's profit seems to come from flawed price data, and otherwise None.

    The sign is a profit that the last few price moves explain, and that either vanishes when orders are delayed or
    comes from implausibly predictable prices. The warning names the likeliest flaw, such as bid-ask bounce.
    """
    if "last-bar" in backtests.vouched:
        return None
    is_short_lived = _is_gone(backtests, backtests.delayed_by(1)) or _fades_quickly(backtests)
    # A price that is heavily smoothed, or several bars late, stays predictable after a delay.
    suspected = list(backtests.symbol_rows) if is_short_lived else _too_predictable(backtests)
    if not suspected:
        return None

    predictions = Predictions.fit(backtests.simulation, {symbol: backtests.symbol_rows[symbol] for symbol in suspected})
    rest = backtests.without(lambda leg: _money_from(leg, predictions.from_all_prices))
    bounce = _bounce(backtests) if is_short_lived else None
    is_explained = _is_gone(backtests, rest) if is_short_lived else _is_nearly_all_gone(backtests, rest)
    if not bounce and not is_explained:
        return None
    return _diagnose(backtests, predictions, bounce)


def _is_gone(backtests: Backtests, rest: Evidence) -> bool:
    """Return whether an adjustment to a backtest, such as delaying its orders, removes its profit from market timing.

    `rest` holds the significance tests after the adjustment. The profit counts as gone if 75% is lost, or if 25% is
    lost and the tests fail. Timing profit is what the policy earned beyond holding its average positions.
    """
    lost = backtests.share_lost(rest)
    return lost >= DECISIVE_SHARE or (lost >= MATERIAL_SHARE_LOST and not rest.passes)


def _is_nearly_all_gone(backtests: Backtests, rest: Evidence) -> bool:
    """Return whether an adjustment to a backtest removes 90% of its market-timing profit, or 75% and its significance.

    `rest` holds the significance tests after the adjustment. These high thresholds are for profits that survive a
    delay, because past prices also partly predict a strong genuine signal.
    """
    lost = backtests.share_lost(rest)
    return lost >= NEARLY_ALL or (lost >= DECISIVE_SHARE and not rest.passes)


def _fades_quickly(backtests: Backtests) -> bool:
    """Return whether delaying the decisions by a few bars removes most of the profit from market timing."""
    shares_lost = [backtests.share_lost(backtests.delayed_by(bars)) for bars in LONGER_DELAYS]
    return bool(np.mean(shares_lost) >= MIN_SHARE_FADED)


def _too_predictable(backtests: Backtests) -> list[int]:
    """Return the symbols whose returns correlate implausibly with their own earlier ones, or with the market's."""
    moves = _open_moves(backtests)
    market, times = _market_moves(backtests, moves)
    symbols = []
    for symbol, rows in backtests.symbol_rows.items():
        correlations = []
        for bars in RUNS:
            sums = np.add.reduceat(moves[rows], np.arange(0, len(moves[rows]), bars))
            correlations.append(_correlation(np.r_[0.0, sums[:-1]], sums))
        if len(backtests.symbol_rows) > 1:
            correlations += [
                _correlation(market[np.maximum(times[rows] - lag, 0)], moves[rows]) for lag in range(1, LAGS + 1)
            ]
        if max(correlations) > MAX_LAGGED_CORRELATION:
            symbols.append(symbol)
    return symbols


def _open_moves(backtests: Backtests) -> np.ndarray:
    """Return each bar's return from the previous bar's open to its own, or 0 for bars outside the backtest."""
    moves = np.zeros(len(backtests.simulation.panel))
    for rows in backtests.symbol_rows.values():
        moves[rows] = moves_into(backtests.simulation.market.bars["open"][rows])
    return moves


def _market_moves(backtests: Backtests, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean over symbols of the returns `moves` at each time, and each bar's index into those means."""
    panel = backtests.simulation.panel
    if len(panel.symbols) == 1:
        return moves, np.arange(len(panel))
    times, _ = pd.factorize(panel.aligned_times, sort=True)
    return np.bincount(times, moves) / np.bincount(times), times


def _money_from(leg: LegRecord, returns: np.ndarray) -> np.ndarray:
    """Return the profit that one symbol's positions would earn in each bar from these open-to-open returns."""
    value = units_after_order(leg) * leg.rules.multiplier * np.abs(leg.bars["open"])
    return value * returns[leg.rows.start : leg.rows.stop]


def _bps_from(backtests: Backtests, returns: np.ndarray) -> float:
    return backtests.mean_bps(lambda record: record.over_legs(lambda leg: _money_from(leg, returns)))


def _bounce(backtests: Backtests) -> Bounce | None:
    """Return the symbols and the implied spread if the profit comes from bid-ask bounce, and otherwise None.

    The sign of it is positions that bet against the last price move, in prices that then reverse that move. This
    catches even a policy that gets the true price from another source, which a regression on past bars would miss.
    """
    panel = backtests.simulation.panel
    moves = _open_moves(backtests)
    views = [moves]
    if len(backtests.symbol_rows) > 1:  # A move that all the symbols share can hide it.
        market, times = _market_moves(backtests, moves)
        # If some symbols lag the others, the market has momentum, and it is that which reverses their relative moves.
        if t_statistic(market[:-1] * market[1:]) < 3:
            views.append(moves - market[times])

    for view in views:
        # Many short symbols may show together what none does alone, and one may show what the others would hide.
        alone = [leg for leg in backtests.legs if _buys_reversals([leg], view, min_t=3)]
        legs = backtests.legs if _buys_reversals(backtests.legs, view, min_t=2.5) else alone
        symbols = sorted({leg.symbol for leg in legs})
        bouncing = np.zeros(len(panel))
        for symbol in symbols:
            rows = backtests.symbol_rows.get(symbol, slice(0))
            bouncing[rows] = view[rows]
        if symbols and -_bps_from(backtests, bouncing) >= MIN_SHARE_REVERSED * backtests.gross_timing_bps:
            # Roll (1984): the covariance of successive moves is minus the square of half the spread.
            covariance = float(bouncing[1:] @ bouncing[:-1]) / int(np.count_nonzero(bouncing))
            return Bounce(sorted({leg.symbol for leg in alone}) or symbols, 2e4 * np.sqrt(max(-covariance, 0)))
    return None


def _buys_reversals(legs: Iterable[LegRecord], moves: np.ndarray, min_t: float) -> bool:
    """Return whether the policy significantly bets against the last price move, and those moves tend to reverse.

    The reversal needs a t-statistic beyond `min_t`.
    """
    alignments = []
    reversals = []
    times = []
    for leg in legs:
        targets = leg.decisions[:-1] - leg.decisions.mean()
        fills = slice(leg.rows.start + 1, leg.rows.stop - 1)
        move_before = moves[fills]  # into the open at which the decision fills
        move_after = moves[fills.start + 1 : fills.stop + 1]
        alignments.append(targets * move_before)
        reversals.append(np.abs(targets) * move_before * move_after)
        times.append(leg.simulation.panel.aligned_times[fills])

    # Symbols move together, so each time counts as one sample.
    samples = pd.factorize(np.concatenate(times))[0]
    alignment_t = t_statistic(np.bincount(samples, np.concatenate(alignments)))
    reversal_t = t_statistic(np.bincount(samples, np.concatenate(reversals)))
    return alignment_t < -3 and reversal_t < -min_t


def _diagnose(backtests: Backtests, predictions: Predictions, bounce: Bounce | None) -> Artefact:
    """Return a warning that names the likeliest data flaw behind a profit that recent prices predict, and its fix.

    The candidates, in order, are untradable opens, bid-ask bounce, bars that overlap between symbols, and averaged or
    late closes.
    """
    finding = "The latest prices explain the profit, as they do when bars are flawed."
    symbols = _symbols_with_false_opens(backtests)
    if symbols:
        return blame(
            "opens",
            "its opens may not be prices that could be traded",
            f"{finding} The bars{_naming(backtests, symbols)} undo the gap that they open with, so the opens may "
            "not be prices that could be traded, as in Heikin-Ashi bars or a column that lags. "
            "Give the true opens, or only the closes with `columns`.",
        )
    if bounce:
        return blame(
            "bounce",
            "it may be the bounce between bid and ask",
            f"The profit may be the bounce between bid and ask: the closes{_naming(backtests, bounce.symbols)} "
            f"swing as under a spread of {bounce.spread_bps:.3g} bp, and the orders buy at its bottom and sell at "
            "its top. Set spread_bps, or use mid prices.",
        )
    if _bps_from(backtests, predictions.from_own_prices) < _bps_from(backtests, predictions.from_all_prices) / 2:
        return blame(
            "overlap",
            "it may trade on other symbols' bars before they have closed",
            f"{finding} Symbols follow each other's last move, so their bars may overlap in time, or some prices may "
            "be older than their stamps. Use bars that close at the same moment, or shift the targets one bar later.",
        )
    return blame(
        "last-bar",
        "that may come from how the bars were made",
        f"{finding} Closes that are averaged, smoothed or late seem to have momentum, and cannot be traded. "
        "Build each bar from its own trades alone, with the first as its open and the last traded price as its close.",
    )


def _symbols_with_false_opens(backtests: Backtests) -> list[int]:
    """Return the symbols whose bars tend to reverse the gap that they open with."""
    symbols = []
    for symbol, rows in backtests.symbol_rows.items():
        bars = backtests.simulation.market.bars[rows]
        gaps = relative_change(bars["close"][:-1], bars["open"][1:])
        if _correlation(gaps, relative_change(bars["open"], bars["close"])[1:]) < FALSE_OPENS:
            symbols.append(symbol)
    return symbols


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return the correlation, moved three standard errors toward 0. It is 0 if either series is constant."""
    one = one - one.sum() / len(one)
    other = other - other.sum() / len(other)
    value = float(one @ other) / (math.sqrt(one @ one) * math.sqrt(other @ other) or 1)
    return math.copysign(max(abs(value) - 3 / math.sqrt(len(one)), 0), value)


def _naming(backtests: Backtests, symbols: list[int]) -> str:
    """Return a phrase such as " of AAPL, MSFT" for a message, or "" if the data has only one symbol."""
    return f" of {symbol_names(backtests, symbols)}" if len(backtests.simulation.panel.symbols) > 1 else ""
