"""Statistical tests that find a column which predicts later returns too well to be honest.

Each test looks for one way in which users leak the future into a column, and allows for chance.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tradesim.compiler import threads
from tradesim.validation.leaks.sample import (
    MIN_ROWS,
    NEXT_BAR,
    Outcome,
    Sample,
    correlations,
    group_bounds,
    near_outcomes,
    ranks_of,
)

# These are the highest rank correlations with later returns that an honest column is believed to have.
PLAUSIBLE = 0.3  # A correlation of 0.1 with the next bar is already a superb real signal.
PLAUSIBLE_WHEN_RARE = 0.6  # A column that seldom changes does so when its signal is at its strongest.
NEVER_PLAUSIBLE = 0.85  # even where returns are autocorrelated
# For a column's changes, the limit depends on `_slope_ratio`: each applies where that ratio is under its key.
# The ratio is 2 for an honest signal that lasts one bar, and near 0 for a slow indicator that is shifted early.
PLAUSIBLE_FOR_CHANGES = {0.3: 0.06, 1.0: PLAUSIBLE}
PLAUSIBLE_EXCESS = 0.1  # of the correlation as periods begin over that at all times, both as Fisher's z
PLAUSIBLE_SHARE = 0.22  # of the variance of a column's changes that later returns explain. A superb signal has 0.01.
REACHES = (8, 32, 128, 512)  # the bars ahead over which that share is added up
FFT_STEP = 2**13  # A Fourier transform is fast when its length is a small multiple of this.


@dataclass(frozen=True)
class Prediction:
    """A look-ahead test's result: a column's correlation with one future return, and whether it is implausibly high."""

    outcome: str  # that return, in words
    correlation: float
    too_good: bool  # whether the column probably looks ahead

    def finding(self, name: str) -> str:
        """Return the sentence that tells the user that the column of this name looks ahead."""
        return (
            f"{name} probably looks ahead: a correlation of {self.correlation:+.2f} with {self.outcome} is implausible."
        )


def strongest(predictions: Iterable[Prediction]) -> Prediction:
    """Return the test result with the largest absolute correlation, preferring any that is flagged as look-ahead."""
    return max(predictions, key=lambda prediction: (prediction.too_good, abs(prediction.correlation)))


def run_detectors(sample: Sample, column: np.ndarray, sources: Iterable[np.ndarray] = ()) -> Prediction:
    """Run every look-ahead test on a column, and return the strongest result.

    `column` has a value for each row of the panel. `sources` are other columns that it may honestly be made from.
    """
    unexplained_returns = _unexplained_returns(sample, sources)
    predictions = [Prediction(NEXT_BAR.description, 0.0, False)]
    for values in sample.forms(column):
        ranks = ranks_of(values)
        tests = [
            _test_level(sample, ranks),
            _test_rare_values(sample, values),
            _test_scheduled_changes(sample, values),
            _test_calendar_starts(sample, ranks),
            _test_changes(sample, values, unexplained_returns),
            _test_centred_window(sample, values, lags=1),
            _test_centred_window(sample, values, lags=2),
        ]
        predictions += _run_together(tests)
    best = strongest(predictions)
    if sample.hedged:
        return replace(best, outcome=f"{best.outcome}, hedged with the other symbols,")
    return best


def _run_together(tests: list[Iterator[Prediction]]) -> list[Prediction]:
    """Run these tests on all the cores, and return their results in the order of the tests."""
    return [prediction for results in threads.for_each(list, tests) for prediction in results]


def _test_level(sample: Sample, ranks: pd.Series) -> Iterator[Prediction]:
    """Yield look-ahead tests of whether a column's `ranks` correlate implausibly well with each future return.

    Both the whole sample and shorter stretches are tested. A column that mostly repeats its last value is also tested
    on only the bars at which it changes.
    """
    for groups in (sample.whole, sample.segments, sample.blocks):
        for outcome in sample.later_ranks:
            yield _correlate(sample, ranks, outcome, groups, PLAUSIBLE)

    # A week's figure that is written on each of its days knows most on the first.
    new_ranks = ranks.where(ranks != sample.shifted(ranks, 1))
    if new_ranks.count() < ranks.count() / 2:
        for groups in (sample.whole, sample.segments):
            for outcome in sample.later_ranks:
                yield _correlate(sample, new_ranks, outcome, groups, PLAUSIBLE_WHEN_RARE)


def _correlate(sample: Sample, ranks: pd.Series, outcome: Outcome, groups: np.ndarray, plausible: float) -> Prediction:
    """Test whether a column's rank correlation with one future return is implausibly high in any group of rows.

    The limit starts at `plausible`. It is raised when returns are autocorrelated and the column correlates with past
    returns, since an honest momentum or reversal signal shows that pattern and a leak does not.
    """
    with_later, counts = correlations(ranks, sample.later_ranks[outcome], groups)
    with_earlier, _ = correlations(ranks, sample.earlier_ranks[outcome.bars], groups)

    # A small group's autocorrelation is noisy, so that of all the rows counts too.
    expected_sign = np.sign(with_later * with_earlier)
    autocorrelation = np.maximum(
        sample.autocorrelations(outcome, groups) * expected_sign,
        sample.autocorrelations(outcome, sample.whole) * expected_sign,
    )
    credit = 1.5 * autocorrelation / np.abs(with_later).clip(min=PLAUSIBLE)
    limit = np.minimum(plausible + credit.clip(0, np.abs(with_earlier)), NEVER_PLAUSIBLE)

    # Overlapping returns are fewer samples, and the luckiest of many groups is luckier.
    independent_returns = np.minimum(np.diff(group_bounds(groups)), sample.time_count) / outcome.bars
    samples = np.minimum(counts, independent_returns).clip(min=1e-9)
    chance = np.sqrt((9 + 3 * math.log(len(with_later))) / samples)

    excess = np.abs(with_later) - limit - chance
    too_good = bool(excess.max() > 0)
    is_worth_reporting = too_good or len(with_later) == 1
    correlation = float(with_later[excess.argmax()]) if is_worth_reporting else 0.0
    return Prediction(outcome.description, correlation, too_good)


def _test_rare_values(sample: Sample, values: pd.Series) -> Iterator[Prediction]:
    """Yield a leak if a mostly constant column predicts the next bars implausibly well whenever it deviates.

    A correlation over all rows would miss such a column.
    """
    if values.isna().all():
        return
    sides = np.sign(values - values.median())
    sides = sides[sides.abs() > 0]
    if not MIN_ROWS <= sides.size < values.count() / 2:
        return
    chance = 3 / math.sqrt(min(len(sides), sample.time_count))
    for outcome, ranks in sample.later_ranks.items():
        if outcome.bars > 1:
            continue
        scores = (ranks - ranks.mean()) / (ranks.std() or 1)
        agreement = float((sides * scores[sides.index]).fillna(0).mean())
        if abs(agreement) > PLAUSIBLE_WHEN_RARE + chance:
            yield Prediction(outcome.description, min(max(agreement, -1), 1), True)


def _test_scheduled_changes(sample: Sample, values: pd.Series) -> Iterator[Prediction]:
    """Yield a leak if a column changes at regular intervals, and each change predicts the coming interval's return.

    This happens when a daily or monthly value is stamped on its period's first bar, as pandas' `resample` can do.
    """
    changes = sample.changes(values)
    change_times = np.flatnonzero(np.bincount(sample.time_indices[changes.notna()]))
    bars = period_of(change_times)
    if not bars:
        return
    (correlation,), (count,) = correlations(ranks_of(changes), sample.later_return_ranks(bars), sample.whole)
    samples = max(count, 1) if sample.hedged else len(change_times)
    if abs(correlation) > PLAUSIBLE + 3 / math.sqrt(samples):
        outcome = f"the next {bars} bars' return after each change (was it resampled?)"
        yield Prediction(outcome, float(correlation), True)


def period_of(change_bars: np.ndarray) -> int:
    """Return the regular interval, in bars, at which a column is updated, given the bars at which its value changes.

    Return 0 if the changes are irregular, too few to tell, or come at nearly every bar.
    """
    gaps = np.diff(change_bars)
    if len(gaps) < MIN_ROWS:
        return 0
    period = int(np.quantile(gaps, 0.1, method="higher"))
    if period <= 1:
        return 0
    if period < 4:
        # Changes at random times are often two or three bars apart too, so a short period must fit nearly all of them.
        is_regular = np.mean(gaps % period == 0) >= 0.9
    else:
        is_regular = np.mean((period <= gaps) & (gaps <= 1.25 * period)) >= 0.25
    return period if is_regular else 0


def _test_calendar_starts(sample: Sample, ranks: pd.Series) -> Iterator[Prediction]:
    """Yield a leak if a column predicts returns far better at the start of a day, week or month than at other times.

    This happens when the column uses a mean over its whole period, as from pandas' `groupby(...).transform("mean")`.
    """
    for period in sample.calendar_periods:
        (overall,), _ = correlations(ranks, period.later_ranks, sample.whole)
        (at_start,), (count,) = correlations(ranks.where(period.is_first), period.later_ranks, sample.whole)
        samples = count if sample.hedged else min(count, sample.count_times(period.is_first))
        excess = np.arctanh(0.999 * abs(at_start)) - np.arctanh(0.999 * abs(overall))
        if excess > PLAUSIBLE_EXCESS + 3.5 / math.sqrt(max(samples, 1)):
            outcome = f"the return of each {period.name} that it begins (was it made from the whole {period.name}?)"
            yield Prediction(outcome, float(at_start), True)


def _test_changes(
    sample: Sample, values: pd.Series, unexplained_returns: dict[Outcome, np.ndarray]
) -> Iterator[Prediction]:
    """Yield a leak if a slow-moving column's changes predict a future return much better than its level does.

    That is the mark of a slow indicator shifted earlier in time, whose changes contain a return still to come. An
    honest signal's level already holds all its information. Smoothing an honest fast signal gives the same pattern, so
    the test uses `unexplained_returns`, from which the effect of known source columns has been removed.
    """
    changes = sample.changes(values)
    if changes.count() < MIN_ROWS:
        return
    levels = np.nan_to_num(values - values.groupby(sample.segments).transform("mean"))
    steps = np.nan_to_num(changes)
    known_returns = [sample.shifted(sample.returns, lag) for lag in range(3)]
    unexpected_changes = sample.residuals(changes, [sample.shifted(values, 1), *known_returns])
    # The direction of a change says more than its size, when the column is a rank or takes only a few values.
    directions = sample.z_scores(np.sign(changes))

    for scores in (unexpected_changes, directions):
        rows = np.flatnonzero(scores)
        # Symbols that change together are one sample, unless their common move is hedged away.
        change_count = len(rows) if sample.hedged else sample.count_times(rows)
        bar_count = len(sample.rows) if sample.hedged else sample.time_count
        for outcome, later in unexplained_returns.items():
            samples = min(change_count, bar_count / outcome.bars)  # Returns that overlap are fewer samples too.
            chance = 4 / math.sqrt(max(samples, 1))
            # Changes come in volatile times, so the returns are measured against their size on those very rows.
            products = scores * later
            correlation = float(products.sum() / (np.linalg.norm(products) * math.sqrt(len(rows)) or 1))
            if abs(correlation) <= min(PLAUSIBLE_FOR_CHANGES.values()) + chance:
                continue
            ratio = _slope_ratio(levels, steps, sample.near_returns[outcome])
            limits = [limit for max_ratio, limit in PLAUSIBLE_FOR_CHANGES.items() if ratio < max_ratio]
            if limits and abs(correlation) > min(limits) + chance:
                description = f"{outcome.description} after each change (was it shifted or resampled?)"
                yield Prediction(description, correlation, True)


def _slope_ratio(levels: np.ndarray, steps: np.ndarray, returns: np.ndarray) -> float:
    """Return the absolute regression slope of `returns` on a feature's `levels`, over that on its changes (`steps`).

    It is infinite if the second slope is 0.
    """
    level_slope = abs(levels @ returns) / (levels @ levels or 1)
    step_slope = abs(steps @ returns) / (steps @ steps or 1)
    return float(level_slope / step_slope) if step_slope else math.inf


def _unexplained_returns(sample: Sample, sources: Iterable[np.ndarray]) -> dict[Outcome, np.ndarray]:
    """Return the part of each of the next few returns that neither earlier returns nor the `sources` columns predict.

    A source that itself predicts the next return too well is not used.
    """
    outcomes = near_outcomes(sample.return_residuals)
    honest_sources = []
    for source in sources:
        scores = sample.z_scores(sample.forms(source)[0])
        if abs(np.mean(scores * outcomes[NEXT_BAR])) < PLAUSIBLE_WHEN_RARE:
            honest_sources.append(scores)
    if not honest_sources:
        return outcomes
    regressors = np.array(honest_sources)
    projection = np.linalg.pinv(regressors @ regressors.T) @ regressors
    return {outcome: later - (projection @ later) @ regressors for outcome, later in outcomes.items()}


def _test_centred_window(sample: Sample, values: pd.Series, lags: int) -> Iterator[Prediction]:
    """Yield a leak if many future returns together explain a column's changes, as with a centred moving average.

    The column is first regressed on `lags` lags of itself and of the price moves. The residual's squared correlations
    with each future return are then summed, which gives an R² because those returns are nearly uncorrelated.
    """
    known = (sample.shifted(values, 1), sample.price_changes, sample.returns)
    innovations = sample.residuals(values, [sample.shifted(series, lag) for lag in range(lags) for series in known])
    count = int(np.count_nonzero(innovations))
    if not count:
        return
    samples = min(count, sample.time_count)

    max_lead = 2 * max(REACHES)
    fft_size = FFT_STEP * math.ceil((len(innovations) + max_lead) / FFT_STEP)
    innovation_spectrum, return_spectrum = np.fft.rfft([innovations, sample.return_residuals], fft_size)
    cross_correlation = np.fft.irfft(innovation_spectrum.conj() * return_spectrum, fft_size) / count
    shares = np.square(cross_correlation[1 : max_lead + 1])

    def prediction(reach: int, share: float) -> Prediction:
        return Prediction(f"returns up to {reach} bars later", min(float(share), 1) ** 0.5, True)

    for reach in REACHES:
        # The bars beyond the reach show what chance and the seasons explain.
        share = shares[:reach].sum() - shares[reach : 2 * reach].sum()
        if share > PLAUSIBLE_SHARE + 4 * reach / samples:
            yield prediction(reach, share)
    if shares.max() > PLAUSIBLE_SHARE + 40 / samples:
        yield prediction(int(shares.argmax()) + 1, shares.max())
