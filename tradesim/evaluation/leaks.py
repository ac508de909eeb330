"""Does a column know later returns too well to be true? No test can prove that one does not: these find the gross."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.errors import notify
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.pool import Pool

PLAUSIBLE = 0.3  # a rank correlation of 0.1 with the next bar is already a superb real signal
BEYOND_ANY = 0.85
HORIZONS = (5, 20, 100)
PLAUSIBLE_SHARE = 0.22  # of a column's news, that later returns explain; that signal's is 0.01
REACHES = (8, 32, 128, 512)  # bars ahead
MOST_ROWS, PIECE_ROWS = 2**16, 2**13
FEWEST_ROWS = 20


@dataclass(frozen=True)
class Prediction:
    outcome: str  # the later returns that the column knows best
    correlation: float
    too_good: bool

    def finding(self, name: str) -> str:
        return f"{name} looks ahead: a correlation of {self.correlation:+.2f} with {self.outcome} is implausible."


class Future:
    """What followed each bar, in unbroken pieces from all over these rows of a pool."""

    def __init__(self, pool: Pool, stretches: Iterable[range]) -> None:
        pieces = [rows[at : at + PIECE_ROWS] for rows in stretches for at in range(0, len(rows), PIECE_ROWS)]
        pieces = pieces[:: math.ceil(sum(map(len, pieces)) / MOST_ROWS)]
        self.rows = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        self.pieces = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
        self.times = len(np.unique(pool.clock[self.rows]))  # symbols move together, so they add little evidence
        open_, self.close = (pd.Series(pool.column(name)[self.rows]) for name in ("open", "close"))
        self.price = self.close.abs().where(self.close != 0)

        later = {ahead: self._shifted(self.close, -ahead) for ahead in (1, 2, *HORIZONS)}
        moves = {
            ("the next bar's return", 1): later[1] - self.close,
            ("the next bar's move from open to close", 1): later[1] - self._shifted(open_, -1),
            ("the return of the bar after next", 1): later[2] - later[1],
            **{(f"the next {bars} bars' return", bars): later[bars] - self.close for bars in HORIZONS},
        }
        self.ranks = {outcome: (move / self.price).rank() for outcome, move in moves.items()}
        past = {bars: (self.close - self._shifted(self.close, bars)) / self.price for bars in (1, *HORIZONS)}
        self.past = {bars: returns.rank() for bars, returns in past.items()}
        move = self.close - self._shifted(self.close, 1)
        self.moves = [move, move / self._shifted(self.price, 1)]  # in the two scales that a column may have
        trends = [self._scores(self._shifted(past[bars], 1)) for bars in (1, *HORIZONS[:2])]
        self.surprises = self._news(self._scores(self.moves[1]), trends)

    def known_to(self, column: np.ndarray) -> Prediction:
        """`column` has a value for each row of the pool."""
        found = [Prediction("the next bar's return", 0.0, False)]
        for form in self.forms(column):
            ranks = form.rank()
            found += [self._predicts(ranks, *outcome) for outcome in self.ranks]
            found += [*self._made_of_later_returns(form, 1), *self._made_of_later_returns(form, 2)]
        return max(found, key=lambda candidate: (candidate.too_good, abs(candidate.correlation)))

    def forms(self, column: np.ndarray) -> list[pd.Series]:
        """A later price predicts nothing as a level, and everything once the present price is taken from it."""
        values = pd.Series(column[self.rows])
        like_a_price = 0.5 < (values / self.close).median() < 2 if values.any() else False
        return [values, (values - self.close) / self.price] if like_a_price else [values]

    def _predicts(self, ranks: pd.Series, outcome: str, bars: int) -> Prediction:
        """A signal that lasts was already at work in the bars before, so only what it knows beyond those counts."""
        value, count = correlation(ranks, self.ranks[outcome, bars])
        lasting = max(math.copysign(1, value) * correlation(ranks, self.past[bars])[0], 0)
        chance = 3 * math.sqrt(bars / max(min(count, self.times), 1))  # overlapping returns are fewer samples
        return Prediction(outcome, value, abs(value) > min(PLAUSIBLE + lasting, BEYOND_ANY) + chance)

    def _made_of_later_returns(self, form: pd.Series, memory: int) -> Iterator[Prediction]:
        """A wide centred window says little of any one return, but half of each change in it comes from later ones.

        Its news is what its last `memory` values and as many moves leave unexplained. Returns' surprises do not
        correlate with each other, so the squared correlations with each add up to the share that they explain together.
        """
        causes = [self._shifted(move, lag) for lag in range(memory) for move in (self._shifted(form, 1), *self.moves)]
        news = self._news(form, causes)
        if not (count := np.count_nonzero(news)):
            return
        size, samples = 1 << (len(news) + 2 * max(REACHES)).bit_length(), min(int(count), self.times)
        spectra = np.fft.rfft([news, self.surprises], size)
        shares = np.square(np.fft.irfft(spectra[0].conj() * spectra[1], size) / count)[1 : 2 * max(REACHES) + 1]
        # The bars beyond each reach show what chance and the seasons explain.
        found = [(reach, shares[:reach].sum() - shares[reach : 2 * reach].sum(), 4 * reach) for reach in REACHES]
        found.append((int(shares.argmax()) + 1, shares.max(), 40))
        for reach, share, chance in found:
            if share > PLAUSIBLE_SHARE + chance / samples:
                yield Prediction(f"returns up to {reach} bars later", min(float(share), 1) ** 0.5, True)

    def _news(self, values: Any, causes: list[Any]) -> np.ndarray:
        """What a regression on the causes leaves unexplained, as scores."""
        table = np.column_stack([values, *causes])
        known, left = np.isfinite(table).all(axis=1), np.full(len(table), np.nan)
        if known.sum() >= FEWEST_ROWS:
            table = table[known] / np.maximum(np.abs(table[known]).max(axis=0), 1e-300)
            table -= table.mean(axis=0)
            residuals = table[:, 0] - table[:, 1:] @ np.linalg.lstsq(table[:, 1:], table[:, 0])[0]
            left[known] = residuals if residuals.std() > 1e-9 else np.nan  # or nothing but rounding is left
        return self._scores(pd.Series(left))

    def _shifted(self, values: pd.Series, bars: int) -> pd.Series:
        return values.groupby(self.pieces).shift(bars)

    def _scores(self, values: pd.Series) -> np.ndarray:
        """Of mean 0 and deviation 1 in each piece, with no single bar counting for much. 0 where missing."""
        for _ in range(2):
            pieces = values.groupby(self.pieces)
            values = ((values - pieces.transform("mean")) / pieces.transform("std")).clip(-6, 6)
        return values.fillna(0).to_numpy()


def correlation(one: pd.Series, other: pd.Series) -> tuple[float, int]:
    """Over the rows that both have, and how many those are. 0 if either is constant."""
    pair = np.array([one, other])
    pair = pair[:, ~np.isnan(pair).any(axis=0)]
    varied = pair.shape[1] >= FEWEST_ROWS and np.ptp(pair, axis=1).all()
    return float(np.corrcoef(pair)[0, 1]) if varied else 0.0, pair.shape[1]


def user_features(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(USER_PREFIX)]


def measure(pool: Pool, names: Iterable[str] | None = None, rows: Iterable[range] = ()) -> dict[str, Prediction]:
    """By default, of every feature column over all the bars."""
    if not (names := user_features(pool.frame.columns if names is None else names)):
        return {}
    future = Future(pool, list(rows) or map(range, pool.bounds[:-1], pool.bounds[1:]))
    return {name: future.known_to(pool.column(name)) for name in names}


def observed_leaks(simulation: Simulation, usable: Mapping[int, range]) -> dict[str, Prediction]:
    """The columns that a policy is shown, that nobody vouches for, and that look ahead in these rows."""
    names = simulation.layout.names if simulation.layout else ()
    names = tuple(name for name in names if name not in (simulation.settings.vouch or ()))
    return {name: own for name, own in measure(simulation.pool, names, usable.values()).items() if own.too_good}


def advice(name: str) -> str:
    return f"A row may use only its own bar and earlier ones. If it does, say so with --vouch {name}."


def note_leaks(simulation: Simulation, usable: Mapping[int, range]) -> None:
    """Before time is spent on training."""
    for name, prediction in observed_leaks(simulation, usable).items():
        notify(f"{prediction.finding(name)} No policy that sees it can get the verdict edge. {advice(name)}")
