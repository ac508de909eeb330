"""Does a column know later returns too well to be true? No test can prove that one does not: these find the gross."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.errors import notify
from tradesim.market.cross_section import compared, hedged
from tradesim.market.feature_names import RELATIVE, USER_PREFIX
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, period_numbers, wall_clock

PLAUSIBLE = 0.3  # a rank correlation of 0.1 with the next bar is already a superb real signal
PLAUSIBLE_WHEN_RARE = 0.6  # a column that seldom speaks or changes does so when a signal is at its strongest
# The correlation that a column's changes may have with a later return, when `_slope_ratio` is under each value.
# That ratio is 2 for an honest signal that lasts one bar, and near 0 for a slow indicator that is shifted early.
PLAUSIBLE_WHEN_FRESH = {0.3: 0.06, 1.0: PLAUSIBLE}
FRESH_BARS = 16  # Leaks that reach further are found among `REACHES`.
FRESH_RUNS = (5, 23)  # the rest of a day, in bars of four hours and of one
PLAUSIBLE_EXCESS = 0.1  # of a correlation as periods begin over the usual one, both as Fisher's z
BEYOND_ANY = 0.85
HORIZONS = (5, 10, 20, 40, 100)
PLAUSIBLE_SHARE = 0.22  # of a column's news, that later returns explain; that signal's is 0.01
REACHES = (8, 32, 128, 512)  # bars ahead
MAX_ROWS, PIECE_ROWS, BLOCK_ROWS = 2**16, 2**13, 2**10
MIN_ROWS = 20
NEXT_BAR = "the next bar's return"

Outcomes = dict[tuple[str, int], np.ndarray]  # later returns, under their description and the bars that they span


@dataclass(frozen=True)
class Prediction:
    outcome: str  # the later returns that the column knows best
    correlation: float
    too_good: bool

    def finding(self, name: str) -> str:
        return (
            f"{name} probably looks ahead: a correlation of {self.correlation:+.2f} with {self.outcome} is implausible."
        )


class Future:
    """What followed each bar, in unbroken pieces from all over these rows of a panel. A `relative` one is of prices
    and columns beside the other symbols', since a strong common move hides what is known of the rest."""

    def __init__(self, panel: Panel, stretches: Iterable[range], relative: bool = False) -> None:
        self.panel, self.relative = panel, relative
        pieces = [rows[at : at + PIECE_ROWS] for rows in stretches for at in range(0, len(rows), PIECE_ROWS)]
        pieces = pieces[:: math.ceil(sum(map(len, pieces)) / MAX_ROWS)]
        self.rows = np.concatenate([np.arange(piece.start, piece.stop) for piece in pieces])
        self.pieces = np.repeat(np.arange(len(pieces)), list(map(len, pieces)))
        # A leak may be in one symbol, or in one stretch of time, so each piece and block is also judged alone.
        blocks = np.concatenate([np.arange(len(piece)) // BLOCK_ROWS for piece in pieces]) + PIECE_ROWS * self.pieces
        self.groupings = [np.zeros_like(self.pieces), self.pieces, pd.factorize(blocks)[0]]
        self._ties: dict[tuple[str, int], list[np.ndarray]] = {}
        times, self.ticks = np.unique(panel.aligned_times[self.rows], return_inverse=True)
        self.times = len(times)  # symbols move together, so they add little evidence
        prices = hedged(panel, "open", "close") if relative else map(panel.column, ("open", "close"))
        open_, self.close = (pd.Series(price[self.rows]) for price in prices)
        self.price = self.close.abs().where(self.close != 0)

        later = {ahead: self._shifted(self.close, -ahead) for ahead in (1, 2, *HORIZONS)}
        moves = {
            (NEXT_BAR, 1): later[1] - self.close,
            ("the next bar's move from open to close", 1): later[1] - self._shifted(open_, -1),
            ("the return of the bar after next", 1): later[2] - later[1],
            **{(f"the next {bars} bars' return", bars): later[bars] - self.close for bars in HORIZONS},
        }
        self.ranks = {outcome: (move / self.price).rank() for outcome, move in moves.items()}
        past = {bars: (self.close - self._shifted(self.close, bars)) / self.price for bars in (1, *HORIZONS)}
        self.past = {bars: returns.rank() for bars, returns in past.items()}
        move = self.close - self._shifted(self.close, 1)
        self.moves = [move, move / self._shifted(self.price, 1)]  # in the two scales that a column may have
        trends = [self._scores(self._shifted(past[bars], 1)) for bars in (1, 5, 20)]
        returns = self._scores(self.moves[1])
        self.surprises = self._news(returns, trends)
        self.next_returns = _next_few(returns)

    def known_to(self, column: np.ndarray, sources: Iterable[np.ndarray] = ()) -> Prediction:
        """`column` has a value for each row of the panel. `sources` are other columns that it may be made from."""
        next_surprises = self._next_surprises(sources)
        predictions = [Prediction(NEXT_BAR, 0.0, False)]
        for form in self.forms(column):
            ranks = form.rank()
            views = [(ranks, groups, PLAUSIBLE) for groups in self.groupings]
            # A week's figure written on each of its days knows most on the first.
            if (fresh := ranks.where(ranks != self._shifted(ranks, 1))).count() < ranks.count() / 2:
                views += [(fresh, groups, PLAUSIBLE_WHEN_RARE) for groups in self.groupings[:2]]
            predictions += [self._predicts(*view, *outcome) for view in views for outcome in self.ranks]
            predictions += [*self._predicts_when_it_speaks(form), *self._knows_its_period(form)]
            predictions += self._knows_calendar_periods(ranks)
            predictions += self._is_too_fresh(form, next_surprises)
            predictions += [*self._made_of_later_returns(form, 1), *self._made_of_later_returns(form, 2)]
        best = _best(predictions)
        return replace(best, outcome=f"{best.outcome}, hedged with the other symbols,") if self.relative else best

    def forms(self, column: np.ndarray) -> list[pd.Series]:
        """A later price predicts nothing as a level, and everything once the present price is taken from it."""
        values, close = pd.Series(column[self.rows]), self.panel.column("close")
        like_a_price = 0.5 < (values / close[self.rows]).median() < 2 if values.any() else False
        with np.errstate(all="ignore"):
            forms = (
                [column, np.where(close != 0, (column - close) / np.abs(close), np.nan)] if like_a_price else [column]
            )
        return [
            pd.Series((compared(RELATIVE, self.panel, form) if self.relative else form)[self.rows]) for form in forms
        ]

    def _predicts(self, ranks: pd.Series, groups: np.ndarray, plausible: float, outcome: str, bars: int) -> Prediction:
        """A true signal that lasts, or that undoes past moves, ties later returns to earlier ones, and a leak does not.
        So as far as they are tied, what a column shares with the earlier ones is to its credit."""
        later, earlier = self.ranks[outcome, bars], self.past[bars]
        values, counts = correlations(ranks, later, groups)
        shared = correlations(ranks, earlier, groups)[0]
        if (key := (outcome, groups[-1])) not in self._ties:  # in each group, and over all since a small one is noisy
            self._ties[key] = [correlations(earlier, later, grouping)[0] for grouping in (groups, self.groupings[0])]
        within, overall = (tie * np.sign(values * shared) for tie in self._ties[key])
        ties = 1.5 * np.maximum(within, overall) / np.abs(values).clip(min=PLAUSIBLE)
        # Overlapping returns are fewer samples, and the luckiest of many groups is luckier.
        samples = np.minimum(counts, np.minimum(np.bincount(groups), self.times) / bars).clip(min=1e-9)
        chance = np.sqrt((9 + 3 * math.log(len(values))) / samples)
        excess = np.abs(values) - np.minimum(plausible + ties.clip(0, np.abs(shared)), BEYOND_ANY) - chance
        too_good = bool(excess.max() > 0)
        return Prediction(outcome, float(values[excess.argmax()]) if too_good or len(values) == 1 else 0.0, too_good)

    def _predicts_when_it_speaks(self, form: pd.Series) -> Iterator[Prediction]:
        """Over all rows, a column that mostly keeps one value correlates with nothing, even if it is never wrong."""
        sides = np.sign(form - form.median()) if form.notna().any() else form
        if not MIN_ROWS <= (sides := sides[sides.abs() > 0]).size < form.count() / 2:
            return
        for (outcome, bars), ranks in self.ranks.items():
            scores = (ranks - ranks.mean()) / (ranks.std() or 1)
            value = float((sides * scores[sides.index]).fillna(0).mean())
            if bars == 1 and abs(value) > PLAUSIBLE_WHEN_RARE + 3 / math.sqrt(min(len(sides), self.times)):
                yield Prediction(outcome, min(max(value, -1), 1), True)

    def _knows_its_period(self, form: pd.Series) -> Iterator[Prediction]:
        """A figure for a day or a month that is stamped on its first bar, as `resample` does, changes with what that
        period will bring, though its level may say little."""
        changes = self._changes(form)
        change_times = np.unique(self.ticks[changes.notna()])
        if not (bars := period_of(change_times)):
            return
        later = ((self._shifted(self.close, -bars) - self.close) / self.price).rank()
        (value,), (count,) = correlations(changes.rank(), later, self.groupings[0])
        if abs(value) > PLAUSIBLE + 3 / math.sqrt(max(count, 1) if self.relative else len(change_times)):
            outcome = f"the next {bars} bars' return after each change (was it resampled?)"
            yield Prediction(outcome, float(value), True)

    def _knows_calendar_periods(self, ranks: pd.Series) -> Iterator[Prediction]:
        """Find a column that knows far more as a day, a week or a month begins than it does at other times.

        One that is made from its period's mean, as by `transform`, does. It may change at every bar.
        """
        everything = self.groupings[0]
        for name, is_first, later in self._calendar_periods:
            (usual,), _ = correlations(ranks, later, everything)
            (at_start,), (count,) = correlations(ranks.where(is_first), later, everything)
            samples = count if self.relative else min(count, len(np.unique(self.ticks[is_first])))
            excess = np.arctanh(0.999 * abs(at_start)) - np.arctanh(0.999 * abs(usual))
            if excess > PLAUSIBLE_EXCESS + 3.5 / math.sqrt(max(samples, 1)):
                outcome = f"the return of each {name} that it begins (was it made from the whole {name}?)"
                yield Prediction(outcome, float(at_start), True)

    @cached_property
    def _calendar_periods(self) -> list[tuple[str, np.ndarray, pd.Series]]:
        """For each kind of period: its name, the rows that begin one, and each row's return over most of that long."""
        days = wall_clock(self.panel.times[self.rows], self.panel.zone) // DAY_NS
        months = period_numbers(days, 30 * DAY_NS)
        kinds = {"day": days, "week": period_numbers(days, 7 * DAY_NS), "month": months}
        kinds |= {"quarter": months // 3, "year": months // 12}
        periods = []
        for name, numbers in kinds.items():
            is_first = np.r_[False, (np.diff(numbers) != 0) & (np.diff(self.pieces) == 0)]
            count = np.count_nonzero(is_first)
            if MIN_ROWS <= count <= len(self.rows) / 4:
                bars = round(2 / 3 * len(self.rows) / count)  # A period's mean says most about this much of it.
                periods.append((name, is_first, ((self._shifted(self.close, -bars) - self.close) / self.price).rank()))
        return periods

    def _is_too_fresh(self, form: pd.Series, next_surprises: Outcomes) -> Iterator[Prediction]:
        """Find a slow column whose changes foretell one later return, while its level says little.

        An honest signal's latest value holds all that it knows, so its previous value adds nothing.
        A slow indicator that is shifted early has changes that are made of a return still to come.
        In a regression of that return on both values, the previous one then cancels the latest.
        Smoothing an honest fast signal does that too, so returns that a visible source explains are not counted.
        """
        previous = self._shifted(form, 1)
        change = self._changes(form)
        if change.count() < MIN_ROWS:
            return
        levels = np.nan_to_num(form - form.groupby(self.pieces).transform("mean"))
        steps = np.nan_to_num(change)
        known_moves = [self._shifted(self.moves[1], lag) for lag in range(3)]

        # The direction of a change says more than its size, when the column is a rank or takes only a few values.
        for news in (self._news(change, [previous, *known_moves]), self._scores(np.sign(change))):
            rows = np.flatnonzero(news)
            # Symbols that change together are one sample, unless their common move is hedged away.
            samples = len(rows) if self.relative else len(np.unique(self.ticks[rows]))
            span = len(self.rows) if self.relative else self.times
            for (outcome, bars), later in next_surprises.items():
                chance = 4 / math.sqrt(max(min(samples, span / bars), 1))  # Runs that overlap are fewer samples too.
                # Changes come in wild times, so the returns are measured against their size on those very rows.
                products = news[rows] * later[rows]
                correlation = float(products.sum() / (np.linalg.norm(products) * math.sqrt(len(rows)) or 1))
                ratio = _slope_ratio(levels, steps, self.next_returns[outcome, bars])
                limits = [limit for max_ratio, limit in PLAUSIBLE_WHEN_FRESH.items() if ratio < max_ratio]
                if limits and abs(correlation) > min(limits) + chance:
                    yield Prediction(f"{outcome} after each change (was it shifted or resampled?)", correlation, True)

    def _next_surprises(self, sources: Iterable[np.ndarray]) -> Outcomes:
        """Return the part of each of the next few returns, and of a few runs of them, that nothing honest foresaw.

        That is what neither earlier returns nor the `sources` explain. A source that knows too much is not used.
        """
        outcomes = _next_few(self.surprises)
        scores = (self._scores(self.forms(column)[0]) for column in sources)
        honest = np.array([each for each in scores if abs(np.mean(each * outcomes[NEXT_BAR, 1])) < PLAUSIBLE_WHEN_RARE])
        if not len(honest):
            return outcomes
        fit = np.linalg.pinv(honest @ honest.T) @ honest
        return {outcome: later - (fit @ later) @ honest for outcome, later in outcomes.items()}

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
        excesses = [(reach, shares[:reach].sum() - shares[reach : 2 * reach].sum(), 4 * reach) for reach in REACHES]
        excesses.append((int(shares.argmax()) + 1, shares.max(), 40))
        for reach, share, chance in excesses:
            if share > PLAUSIBLE_SHARE + chance / samples:
                yield Prediction(f"returns up to {reach} bars later", min(float(share), 1) ** 0.5, True)

    def _news(self, values: Any, causes: list[Any]) -> np.ndarray:
        """What a regression on the causes leaves unexplained, as scores."""
        table = np.column_stack([values, *causes])
        known, left = np.isfinite(table).all(axis=1), np.full(len(table), np.nan)
        if known.sum() >= MIN_ROWS:
            table = table[known] / np.maximum(np.abs(table[known]).max(axis=0), 1e-300)
            table -= table.mean(axis=0)
            residuals = table[:, 0] - table[:, 1:] @ np.linalg.lstsq(table[:, 1:], table[:, 0], None)[0]
            left[known] = residuals if residuals.std() > 1e-9 else np.nan  # or nothing but rounding is left
        return self._scores(pd.Series(left))

    def _changes(self, form: pd.Series) -> pd.Series:
        """Return each change of value, and NaN where there is none beyond rounding."""
        changes = form - self._shifted(form, 1)
        return changes.where(changes.abs() > 1e-9 * form.abs())

    def _shifted(self, values: pd.Series, bars: int) -> pd.Series:
        return values.groupby(self.pieces).shift(bars)

    def _scores(self, values: pd.Series) -> np.ndarray:
        """Of mean 0 and deviation 1 in each piece, with no single bar counting for much. 0 where missing."""
        for _ in range(2):
            pieces = values.groupby(self.pieces)
            values = ((values - pieces.transform("mean")) / pieces.transform("std")).clip(-6, 6)
        return values.fillna(0).to_numpy()


def futures(panel: Panel, stretches: Iterable[range], portfolio: bool) -> list[Future]:
    stretches = list(stretches)
    return [
        Future(panel, stretches, relative) for relative in (False, True)[: 1 + (portfolio and len(panel.symbols) > 1)]
    ]


def known_to(views: Iterable[Future], column: np.ndarray, sources: Sequence[np.ndarray] = ()) -> Prediction:
    return _best(future.known_to(column, sources) for future in views)


def period_of(change_bars: np.ndarray) -> int:
    """Return the bars between changes that keep to a schedule of two bars or more. Otherwise return 0."""
    gaps = np.diff(change_bars)
    if len(gaps) < MIN_ROWS:
        return 0
    period = int(np.quantile(gaps, 0.1, method="higher"))
    is_on_schedule = (period <= gaps) & (gaps <= 1.25 * period)
    # Changes at random times are often two or three bars apart too, so a short period must fit nearly all of them.
    fits = np.mean(gaps % period == 0) >= 0.9 if period < 4 else is_on_schedule.mean() >= 0.25
    return period if period > 1 and fits else 0


def _next_few(returns: np.ndarray) -> Outcomes:
    """Return each of the next few returns, and the sums of a few runs of them."""
    padded = np.r_[returns, np.zeros(max(FRESH_BARS, *FRESH_RUNS))]
    ahead = np.lib.stride_tricks.sliding_window_view(padded, len(returns))
    singles = {(f"the return {bars} bars later", 1): ahead[bars] for bars in range(2, FRESH_BARS + 1)}
    runs = {(f"the next {bars} bars' return", bars): ahead[1 : bars + 1].sum(axis=0) for bars in FRESH_RUNS}
    return {(NEXT_BAR, 1): ahead[1]} | singles | runs


def _slope_ratio(levels: np.ndarray, steps: np.ndarray, returns: np.ndarray) -> float:
    """Return the slope of the returns on a column's level, over their slope on its latest change."""
    level_slope = abs(levels @ returns) / (levels @ levels or 1)
    step_slope = abs(steps @ returns) / (steps @ steps or 1)
    return float(level_slope / step_slope) if step_slope else math.inf


def _best(predictions: Iterable[Prediction]) -> Prediction:
    return max(predictions, key=lambda candidate: (candidate.too_good, abs(candidate.correlation)))


def correlations(one: pd.Series, other: pd.Series, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlation of two series of ranks in each group, and the number of rows that both have there.

    The groups are runs of rows, numbered from 0. The correlation is 0 where either series is constant.
    """
    firsts = groups.searchsorted(np.arange(groups[-1] + 1))
    known = ~np.isnan(one.to_numpy() + other.to_numpy())
    x = np.where(known, one.to_numpy(), 0)
    y = np.where(known, other.to_numpy(), 0)
    counts = np.add.reduceat(known, firsts, dtype=int)
    sum_x, sum_y, sum_xy, sum_xx, sum_yy = (np.add.reduceat(each, firsts) for each in (x, y, x * y, x * x, y * y))

    covariance = counts * sum_xy - sum_x * sum_y
    variance_x = counts * sum_xx - sum_x**2
    variance_y = counts * sum_yy - sum_y**2
    varies = (variance_x > 1e-12 * sum_x**2) & (variance_y > 1e-12 * sum_y**2) & (counts >= MIN_ROWS)
    spread = np.sqrt(np.abs(variance_x * variance_y))
    return np.divide(covariance, spread, out=np.zeros(len(firsts)), where=varies), counts


def user_features(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(USER_PREFIX)]


def measure(
    panel: Panel, names: Iterable[str] | None = None, rows: Iterable[range] = (), portfolio: bool = False
) -> dict[str, Prediction]:
    """By default, of every feature column over all the bars."""
    if not (names := user_features(panel.frame.columns if names is None else names)):
        return {}
    views = futures(panel, list(rows) or map(range, panel.bounds[:-1], panel.bounds[1:]), portfolio)
    return {name: known_to(views, panel.column(name)) for name in names}


def observed_leaks(simulation: Simulation, usable: Mapping[int, range]) -> dict[str, Prediction]:
    """The columns that a policy is shown, that nobody vouches for, and that look ahead in these rows."""
    names = simulation.layout.sources if simulation.layout else ()
    doubted = [name for name in names if name not in (simulation.settings.vouch or ())]
    measured = measure(simulation.panel, doubted, usable.values(), simulation.settings.portfolio)
    return {name: prediction for name, prediction in measured.items() if prediction.too_good}


def advice(name: str) -> str:
    words = f"A row may use only its own bar and earlier ones. If it does, say so with --vouch {name}."
    if name.startswith(USER_PREFIX):
        return words
    return f"{words} If the targets smooth an honest signal, add that signal to the bars as a feature_* column."


def warn_of_leaks(simulation: Simulation, usable: Mapping[int, range]) -> None:
    """Before time is spent on training."""
    for name, prediction in observed_leaks(simulation, usable).items():
        notify(f"{prediction.finding(name)} No policy that sees it can get the verdict edge. {advice(name)}")
