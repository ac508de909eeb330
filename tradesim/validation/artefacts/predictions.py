"""Estimates the part of each return that the latest prices predict, by a regression for each symbol."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from tradesim.engine.simulation import Simulation
from tradesim.market.panel import Panel
from tradesim.validation.artefacts.common import moves_into, relative_change

LAGS = 8  # An error in one close takes several returns to show in full.
LONG_LAGS = (16, 32)  # Earlier returns are summed over these many bars.
MAX_PEERS = 24  # series of other symbols' prices. With more symbols than this, each series is a group's mean.
BARS_PER_PREDICTOR = 20  # so that overfitting takes at most a twentieth of a true signal


class Peer(NamedTuple):
    """The cumulative return of another symbol, or of a group of symbols, for use as a predictor."""

    times: np.ndarray  # when each bar opened
    levels: np.ndarray  # 0, and then the sum up to each bar's close

    def move_before(self, times: np.ndarray) -> np.ndarray:
        """Return, for each of `times`, this series' return over its bars that opened since the previous of `times`.

        Bars that have opened but not yet closed are included on purpose, to detect symbols whose bars overlap in time.
        """
        levels = self.levels[self.times.searchsorted(times)]
        return np.diff(levels, prepend=levels[0])


class Predictions(NamedTuple):
    """Each bar's open-to-next-open return as a regression on recent price moves predicts it, less its mean.

    One array uses only the symbol's own prices, and the other uses those of all the symbols.
    """

    from_own_prices: np.ndarray
    from_all_prices: np.ndarray

    @classmethod
    def fit(cls, simulation: Simulation, symbol_rows: dict[int, slice]) -> Self:
        """Return in-sample predictions of each symbol's next open-to-open return, from two linear regressions.

        One uses the symbol's own recent price moves, and the other adds those of the other symbols. `symbol_rows` has
        the rows to fit for each symbol.
        """
        panel = simulation.panel
        peers = _peers(panel)
        predictions = cls(np.zeros(len(panel)), np.zeros(len(panel)))
        for rows in symbol_rows.values():
            bars = simulation.market.bars[rows]
            returns = np.r_[moves_into(bars["open"])[1:], 0.0]
            max_predictors = len(bars) // BARS_PER_PREDICTOR
            other_prices = _peer_predictors(peers, panel.times[rows], max_predictors // 2)
            own_prices = list(islice(_own_predictors(bars), max(max_predictors - len(other_prices), 2)))

            predicted = _regress(returns, own_prices)
            predictions.from_own_prices[rows] = predicted
            predictions.from_all_prices[rows] = _regress(returns, own_prices + other_prices) if peers else predicted
        return predictions


def _own_predictors(bars: np.ndarray) -> Iterator[np.ndarray]:
    """Yield regressors for a symbol's next return that are known at each open, such as past returns and the opening
    gap.

    The most informative come first, so that a short series can use only the first few.
    """
    moves = moves_into(bars["close"])
    last_move = _lagged(moves, 1)
    yield last_move
    yield np.r_[0.0, relative_change(bars["close"][:-1], bars["open"][1:])]
    yield _lagged(moves, 2)
    for price in ("open", "high", "low"):
        yield _lagged(relative_change(bars[price], bars["close"]), 1)
    # These two let small and large moves have effects of their own.
    yield np.sign(last_move)
    yield last_move.clip(-2 * moves.std(), 2 * moves.std())
    for lag in range(3, LAGS + 1):
        yield _lagged(moves, lag)
    total = last_move.cumsum()
    for length in LONG_LAGS:
        yield total - _lagged(total, length)


def _peer_predictors(peers: list[Peer], times: np.ndarray, max_predictors: int) -> list[np.ndarray]:
    """Return up to `max_predictors` regressors at these times, made from the returns of the `peers` symbols.

    They are the peers' mean latest return, each peer's own if there is room for them all, and lags of the mean.
    """
    if not peers:
        return []
    moves = [peer.move_before(times) for peer in peers]
    market = np.mean(moves, axis=0)
    predictors = [market]
    if len(moves) < max_predictors:
        predictors += moves
    predictors += [_lagged(market, lag) for lag in range(1, LAGS)]
    return predictors[: max(max_predictors, 1)]


def _lagged(values: np.ndarray, bars: int) -> np.ndarray:
    return np.concatenate([np.zeros(bars), values])[: len(values)]


def _regress(values: np.ndarray, predictors: list[np.ndarray]) -> np.ndarray:
    """Return the fitted values of a least-squares regression on the predictors, less their mean."""
    table = np.array(predictors)
    table -= table.mean(axis=1, keepdims=True)
    products = table @ table.T
    sizes = np.sqrt(products.diagonal()).clip(min=1e-12)
    coefficients = np.linalg.lstsq(products / np.outer(sizes, sizes), table @ values / sizes, rcond=1e-10)[0]
    return coefficients / sizes @ table


def _peers(panel: Panel) -> list[Peer]:
    """Return a cumulative return for each symbol or, if there are many, for each of a few groups of them."""
    if len(panel.symbols) == 1:
        return []
    close = panel.column("close")
    moves = np.concatenate([moves_into(close[rows]) for rows in panel.slices()])
    slices = list(panel.slices())
    if len(slices) <= MAX_PEERS:
        return [_mean_of(panel, moves, [rows]) for rows in slices]

    # Symbols whose prices are the freshest foretell the market's next move, so they are grouped by how well they do.
    market = _mean_of(panel, moves, slices)
    next_market_move = np.r_[np.diff(market.levels)[1:], 0.0]
    leads = [np.mean(moves[rows] * next_market_move[market.times.searchsorted(panel.times[rows])]) for rows in slices]
    groups = np.array_split(np.argsort(leads), MAX_PEERS)
    return [_mean_of(panel, moves, [slices[symbol] for symbol in group]) for group in groups]


def _mean_of(panel: Panel, moves: np.ndarray, members: list[slice]) -> Peer:
    times, places = np.unique(np.concatenate([panel.times[rows] for rows in members]), return_inverse=True)
    sums = np.bincount(places, np.concatenate([moves[rows] for rows in members]))
    return Peer(times, np.r_[0.0, sums.cumsum() / len(members)])
