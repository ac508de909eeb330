"""Fits every model to every horizon without each fold, and blends them by what they earn on it after costs."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from tradesim.engine.simulation import Simulation
from tradesim.market.feature_names import TREND_FEATURES, USER_PREFIX, source_of
from tradesim.market.forecast import Forecast, Terms
from tradesim_agents.forecast.band import Band, Trial
from tradesim_agents.forecast.fitted import FittedForecast, lifetime
from tradesim_agents.forecast.models import Kind, fit_all
from tradesim_agents.forecast.sample import BLOCKS, FOLDS, HORIZONS, Sample, tradable_rows
from tradesim_agents.forecast.terms import Values, constants, factors, joined, leaving_out, screen

MIN_ROWS = 200
EVIDENCE = 2.6  # the t, after its handicap, that some model must reach: noise does in about one market in twenty
HORIZON_HANDICAP = 0.3  # for each doubling: overlapping returns are fewer samples
TEMPERATURE = 0.4  # of the blend, in units of t
LEAST_SHARE = 0.05  # of the best model's, under which another is left out of the blend
SLOW_FEATURES = ("return_16", "return_64", "trend", "channel", *TREND_FEATURES)


class Moments(NamedTuple):
    """Sums over the rows, of terms that are centred and scaled. The first is the constant, and stays 1."""

    grams: np.ndarray  # (FOLDS, terms, terms)
    products: np.ndarray  # (FOLDS, horizons, terms), with the returns
    earnings: np.ndarray  # (FOLDS, BLOCKS, terms), with the next bar's return
    standardise: np.ndarray  # (terms, terms): makes these terms from the plain ones

    def evidence(self, weights: np.ndarray) -> tuple[float, float]:
        """The slope of the next bar's return on a forecast, and its t, from the weights fitted without each fold."""
        earned = self.earnings @ weights[:FOLDS, :, None]
        squares = sum(each @ gram @ each for each, gram in zip(weights, self.grams, strict=False))
        if not squares > 0 or not earned.std() > 0:
            return 0.0, 0.0
        return float(earned.sum() / squares), float(earned.mean() / earned.std() * np.sqrt(earned.size))


class Model(NamedTuple):
    kind: Kind
    horizon: int
    weights: np.ndarray  # (FOLDS + 1, terms): without each fold, and then with all


@threadpool_limits.wrap(limits=1, user_api="blas")  # so that its bits do not depend on the number of cores
def fit(
    simulation: Simulation,
    pieces: list[range],
    exposure: float,
    progress: Callable[[float], None],
    relative: bool = False,
) -> FittedForecast:
    """To these rows of a scaled simulation, whose largest position is usually worth `exposure` times the equity.

    `progress` is told the share of the work that is done. A `relative` forecast is of returns less their mean over
    the symbols, and is made from the features that compare symbols; any other is made from the rest.
    """
    layout, features = simulation.layout, simulation.market.features
    assert layout is not None
    names = [name for name in layout.columns if (name != source_of(name)) == relative]
    names.sort(key=lambda name: not source_of(name).startswith(USER_PREFIX))
    if (too_few := len(tradable_rows(simulation, pieces)) < MIN_ROWS) or not names:
        return FittedForecast.nothing(too_few=too_few)
    sample = Sample.of(simulation, pieces, relative)
    if not np.diff(sample.bounds[::BLOCKS]).all():  # many symbols, on a few dates
        return FittedForecast.nothing(too_few=True)
    starts, count = layout.starts(sample.rows), len(sample.rows)

    def values(terms: Terms, chunk: slice) -> np.ndarray:
        return terms.values(features, starts[chunk])

    inputs = np.array([layout.observed.index(name) for name in names])
    screened, flags = screen(sample, inputs, values, lambda done: progress(0.6 * done / count))
    terms = joined(constants(1), factors(inputs), screened)
    moments = _moments(sample, terms, values, lambda done: progress(0.6 + 0.3 * done / count))
    models = _models(moments, [*map(source_of, names)], flags)

    trial = Trial.of(simulation, sample.rows, exposure)
    tried = terms.values(features, layout.starts(trial.rows))

    def run_of(weights: np.ndarray) -> np.ndarray:
        return (weights[-1] @ moments.standardise).astype("f4") @ tried

    def weigh(weights: np.ndarray) -> tuple[float, float, Band]:
        slope, t = moments.evidence(weights)
        return slope, t, trial.band(run_of(weights), slope)

    ts, kept = np.array([(max(t, 0), band.kept) for _, t, band in (weigh(model.weights) for model in models)]).T
    handicaps = np.array([model.kind.handicap + HORIZON_HANDICAP * np.log2(model.horizon) for model in models])
    evidence = np.sqrt(np.maximum(ts**2 - 2 * handicaps, 0))
    credible = (evidence >= EVIDENCE) & (kept > 0)
    progress(1)
    if not credible.any():
        return FittedForecast.nothing(float(ts.max()))
    merits = evidence * kept / kept[credible].max()
    shares = np.exp((merits - merits.max()) / TEMPERATURE)
    shares *= shares >= LEAST_SHARE
    weights = _unit(np.tensordot(shares, [model.weights for model in models], 1), leaving_out(moments.grams))
    slope, _, band = weigh(weights)

    plain, best = (weights @ moments.standardise).astype("f4"), int(shares.argmax())
    used = np.flatnonzero(plain.any(axis=0))
    horizon = max(models[best].horizon, lifetime(run_of(weights)))
    forecast = Forecast(terms.take(used), plain[-1, used], band.width, band.risk)
    name = f"{'relative ' * relative}{models[best].kind.name}"
    return FittedForecast(forecast, plain[:-1, used], sample.edges, slope, horizon, float(ts[credible].max()), name)


def _moments(sample: Sample, terms: Terms, values: Values, tell: Callable[[int], None]) -> Moments:
    size = len(terms.inputs)
    grams, products = np.zeros((FOLDS, size, size)), np.zeros((FOLDS, len(HORIZONS), size))
    earnings = np.zeros((FOLDS * BLOCKS, size))
    for fold, chunk in sample.chunks():
        table = values(terms, chunk).astype(float)
        grams[fold] += table @ table.T
        products[fold] += sample.returns[:, chunk] @ table.T
        blocks, firsts = np.unique(sample.bounds.searchsorted(np.r_[chunk], "right") - 1, return_index=True)
        earnings[blocks] += np.add.reduceat(table * sample.returns[0, chunk], firsts, axis=1).T
        tell(chunk.stop)
    overall = grams.sum(axis=0) / len(sample.rows)
    means = np.r_[0, overall[0, 1:]]
    variances = overall.diagonal() - means**2
    scales = np.where(variances > 1e-9, 1 / np.sqrt(variances.clip(min=1e-9)), 0)
    standardise = np.diag(scales)
    standardise[:, 0] -= means * scales
    earnings = (earnings @ standardise.T).reshape(FOLDS, BLOCKS, size)
    return Moments(standardise @ grams @ standardise.T, products @ standardise.T, earnings, standardise)


def _models(moments: Moments, names: list[str], flags: np.ndarray) -> list[Model]:
    """The terms are the constant, the features of these `names`, and those screened."""
    grams, products = leaving_out(moments.grams), leaving_out(moments.products)
    linear = np.arange(grams.shape[1]) <= len(names)
    screened = np.pad(flags, ((0, 0), (0, 0), (1 + len(names), 0)))
    users = [at for at, name in enumerate(names, 1) if name.startswith(USER_PREFIX)]
    slow = [at for at, name in enumerate(names, 1) if name in SLOW_FEATURES]
    groups = [np.array(group) for group in (users, [0, *slow], range(len(names) + 1)) if group]
    fits: dict[tuple[int, int, Kind], list[np.ndarray]] = {}
    for at, fold in product(range(len(HORIZONS)), range(FOLDS + 1)):
        rows = grams[fold, 0, 0]
        family = fit_all(grams[fold] / rows, products[fold, at] / rows, groups, linear, screened[fold, at])
        for number, (kind, weights) in enumerate(family):
            fits.setdefault((at, number, kind), []).append(weights)
    return [Model(kind, HORIZONS[at], _unit(np.array(weights), grams)) for (at, _, kind), weights in fits.items()]


def _unit(weights: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Each fold's weights, scaled so that its forecast has a mean square of 1."""
    squares = np.array([each @ gram @ each / gram[0, 0] for each, gram in zip(weights, grams, strict=True)])
    return weights / np.sqrt(np.where(squares > 0, squares, 1))[:, None]
