"""Fits a forecast: cross-validates every candidate model, and blends the best by what they earn after costs."""

import numpy as np
from threadpoolctl import threadpool_limits

from tradesim.compiler import threads
from tradesim.engine import Simulation
from tradesim.market import USER_PREFIX, Forecast, Layout, Terms, source_of
from tradesim_agents.forecast.band import RuleSearch
from tradesim_agents.forecast.fitted import FittedForecast, decay_time
from tradesim_agents.forecast.models import Candidate, fit_candidates
from tradesim_agents.forecast.moments import Moments, normalise_weights
from tradesim_agents.forecast.next_bar import fit_stepwise
from tradesim_agents.forecast.sample import MIN_ROWS, Progress, Sample, leave_each_fold_out, tradable_rows
from tradesim_agents.forecast.terms import concatenate_terms, screen_nonlinear_terms, single_features

# Some model's t statistic must reach this after its complexity penalty. Noise does so in about one market in twenty.
MIN_EVIDENCE = 2.6
BLEND_TEMPERATURE = 0.4  # of the softmax over the models' scores, in units of t
MIN_BLEND_SHARE = 0.05  # a model with less than this share of the best one's weight is left out of the blend
# The shares of the time that the two passes over the sample take, for reporting progress.
SCREEN_WORK = 0.5
MOMENTS_WORK = 0.4


@threadpool_limits.wrap(limits=1, user_api="blas")  # so that its bits do not depend on the number of cores
def fit(
    simulation: Simulation,
    ranges: list[range],
    exposure: float,
    progress: Progress,
    relative: bool = False,
    names: list[str] | None = None,
) -> FittedForecast:
    """Fit a return forecast to these ranges of bars, or return an empty one if no model is significant and profitable.

    The simulation's features must be scaled already. `exposure` is the largest position's typical value over the
    equity. A `relative` forecast predicts returns less their mean over the symbols, from the cross-sectional features
    only. Any other forecast uses the remaining features. `names` can choose other features.
    """
    layout = simulation.layout
    assert layout is not None
    if len(tradable_rows(simulation, ranges)) < MIN_ROWS:
        return FittedForecast.nothing(too_few=True)
    if names is None:
        names = input_features(layout, relative)
    if not names:
        return FittedForecast.nothing()
    sample = Sample.of(simulation, ranges, relative)
    if not np.diff(sample.fold_bounds).all():  # a fold is empty, as with many symbols on a few dates
        return FittedForecast.nothing(too_few=True)

    terms, moments, candidates, weights = _cross_validate(simulation, sample, names, progress)
    slopes, t_statistics = moments.out_of_fold_regression(weights)
    t_statistics = t_statistics.clip(min=0)
    penalties = np.array([candidate.penalty for candidate in candidates])
    evidence = np.sqrt(np.maximum(t_statistics**2 - 2 * penalties, 0))  # half of t squared is a log likelihood
    if evidence.max() < MIN_EVIDENCE:
        progress(1)
        return FittedForecast.nothing(float(t_statistics.max()))

    search = RuleSearch.of(simulation, sample.rows, exposure)
    term_values = terms.values(simulation.market.features, layout.starts(search.rows))
    expected = _expected_returns(moments, term_values) if search.has_impact else None
    shares_kept = _shares_kept(search, moments.raw_weights(weights[-1]) @ term_values, slopes, expected)
    progress(1)
    is_credible = (evidence >= MIN_EVIDENCE) & (shares_kept > 0)
    if not is_credible.any():
        return FittedForecast.nothing(float(t_statistics.max()))

    shares = _blend_shares(evidence * shares_kept / shares_kept[is_credible].max())
    blend = normalise_weights(shares[None] @ weights, leave_each_fold_out(moments.grams))
    [slope], _ = moments.out_of_fold_regression(blend)
    raw_weights = moments.raw_weights(blend[:, 0])
    values = raw_weights[-1] @ term_values
    used = np.flatnonzero(raw_weights.any(axis=0))
    best = candidates[int(shares.argmax())]
    return FittedForecast(
        Forecast(terms.take(used), raw_weights[-1, used], search.best_rule(values, float(slope), expected).rule),
        fold_weights=raw_weights[:-1, used],
        fold_starts=sample.fold_starts,
        slope=float(slope),
        horizon=max(best.horizon, decay_time(values)),
        t=float(t_statistics[is_credible].max()),
        model=f"relative {best.kind.name}" if relative else best.kind.name,
    )


def _expected_returns(moments: Moments, term_values: np.ndarray) -> np.ndarray | None:
    """Return the forecast of the next bar's return for these values of the terms, or None if no term is significant.

    A gradual rule's position rests on many past forecasts. Valued by its own forecast, a slow one would seem to last
    longer than the returns do, and so would win the blend.
    """
    weights = moments.raw_weights(fit_stepwise(moments)[-1])
    return weights @ term_values if weights.any() else None


def input_features(layout: Layout, relative: bool) -> list[str]:
    """Return the names of the cross-sectional features if `relative`, or else of all others, custom ones first."""
    names = [name for name in layout.columns if (name != source_of(name)) == relative]
    return sorted(names, key=lambda name: not source_of(name).startswith(USER_PREFIX))


def _cross_validate(
    simulation: Simulation, sample: Sample, names: list[str], progress: Progress
) -> tuple[Terms, Moments, list[Candidate], np.ndarray]:
    """Build regression terms from the named features, and fit every candidate model with each fold left out in turn.

    Return the terms, their sums of products, the candidates, and their (FOLDS + 1, candidates, terms) weights.
    """
    layout = simulation.layout
    assert layout is not None
    features = simulation.market.features
    starts = layout.starts(sample.rows)
    inputs = np.array([layout.observed.index(name) for name in names])
    nonlinear, screened = screen_nonlinear_terms(
        sample, inputs, features, starts, lambda share: progress(SCREEN_WORK * share)
    )
    terms = concatenate_terms(Terms.constants(1), single_features(inputs), nonlinear)
    moments = Moments.of(
        sample,
        lambda chunk: terms.values(features, starts[chunk]),
        lambda share: progress(SCREEN_WORK + MOMENTS_WORK * share),
    )
    return terms, moments, *fit_candidates(moments, [source_of(name) for name in names], screened)


def _shares_kept(
    search: RuleSearch, forecasts: np.ndarray, slopes: np.ndarray, expected: np.ndarray | None
) -> np.ndarray:
    """Return the share of each candidate's return that is left after costs, when it trades through its best band.

    `forecasts` is (candidates, rows), at the rows of the search.
    """

    def share_kept(candidate: int) -> float:
        return search.best_rule(forecasts[candidate], float(slopes[candidate]), expected).share_kept

    return np.array(threads.for_each(share_kept, range(len(forecasts))), float)


def _blend_shares(scores: np.ndarray) -> np.ndarray:
    """Return each candidate model's weight in the blended forecast: a softmax of their scores, which is 1 for the best.

    A model's score is its evidence, which is its t statistic after a complexity penalty, scaled down for its costs.
    """
    shares = np.exp((scores - scores.max()) / BLEND_TEMPERATURE)
    shares[shares < MIN_BLEND_SHARE] = 0
    return shares
