"""The fast arithmetic of the forecast's fit, against plain arithmetic and against scikit-learn."""

from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import lars_path_gram

from tests.support.learners import make_problem
from tradesim.compiler import threads
from tradesim.market.forecast import Terms
from tradesim.market.synthetic import planted_signal
from tradesim_agents.forecast.choice import fit
from tradesim_agents.forecast.lasso import lasso_paths
from tradesim_agents.forecast.moments import Moments
from tradesim_agents.forecast.sample import FOLDS, Sample
from tradesim_agents.forecast.terms import TERMS_KEPT, Candidates, screen_nonlinear_terms


@cache
def problem():
    return make_problem(planted_signal(13_000, 0.1, seed=1, phi=0.93, volatility=0.003))[0]


def test_lasso_paths_are_scikit_learns():
    random = np.random.default_rng(1)
    tables = random.normal(size=(20, 60, 4)) @ random.normal(size=(20, 4, 12)) + random.normal(size=(20, 60, 12))
    grams = tables.transpose(0, 2, 1) @ tables
    targets = np.einsum("prt,pr->pt", tables, random.normal(size=(20, 60)))
    paths = lasso_paths(grams, targets, max_terms=12)

    lengths = []
    for number, (gram, target) in enumerate(zip(grams, targets, strict=True)):
        expected = lars_path_gram(target, gram, n_samples=1, method="lasso")[-1].T
        assert paths[: len(expected), number] == pytest.approx(expected, abs=1e-9)
        assert paths[-1, number] == pytest.approx(np.linalg.solve(gram, target))
        lengths.append(len(expected))
    assert max(lengths) > 13, "some term must leave a path"


def test_copies_of_a_term_enter_a_lasso_one_at_a_time_and_no_signal_gives_no_weights():
    grams = np.array([np.ones((2, 2)) + 0.01 * np.eye(2)] * 2)
    paths = lasso_paths(grams, np.array([[0.5, 0.5], [0.0, 0.0]]), max_terms=2)
    assert np.count_nonzero(paths[:, 0], axis=1).tolist() == [0, 1, 2]
    assert paths[-1, 0] == pytest.approx([0.5 / 2.01] * 2)
    assert not paths[:, 1].any()


def test_terms_are_products_of_clipped_features():
    random = np.random.default_rng(1)
    features = random.normal(size=(50, 6)).astype(np.float32)
    low = random.uniform(-2, 0, (9, 3)).astype(np.float32)
    terms = Terms(random.integers(6, size=(9, 3)), low, low + 2)
    factors = features[:, terms.inputs].clip(terms.low, terms.high)
    assert (factors[..., 0] * factors[..., 1] * factors[..., 2] == terms.values(features, 6 * np.arange(50)).T).all()


def test_the_screen_keeps_the_terms_that_correlate_most_without_each_fold():
    simulation = problem().simulation
    sample = Sample.of(simulation, problem().train_ranges)
    features, starts = simulation.market.features, simulation.layout.starts(sample.rows)
    inputs = np.array([0, 1, 2, 16])
    kept, screened = screen_nonlinear_terms(sample, inputs, features, starts, lambda share: None)

    candidates = Candidates.of(inputs)
    assert len(candidates.triples) == 4 * 22 + 36 + 20  # curves, pairs and triples
    every_term = candidates.terms(np.arange(len(candidates.triples)))
    others = slice(sample.fold_bounds[1], None)

    def strengths(terms, horizon):
        values = terms.values(features, starts[others]).astype(float)
        returns = sample.returns[horizon, others] - sample.returns[horizon, others].mean()
        return np.sort(np.abs(values @ returns) / np.sqrt(values.var(axis=1) + 1e-4 * np.square(values).mean(axis=1)))

    for horizon in range(4):
        best = strengths(every_term, horizon)[-TERMS_KEPT:]
        assert strengths(kept.take(screened[0, horizon]), horizon) == pytest.approx(best, rel=1e-3)


def test_moments_keep_a_small_variance_beside_a_large_mean_and_drop_a_constant():
    sample = Sample.of(problem().simulation, problem().train_ranges)
    noise = np.random.default_rng(1).normal(size=len(sample.rows))
    table = np.array([1 + 0 * noise, 1.4 + 0 * noise, 4 + 1e-3 * noise, noise**2], np.float32)
    moments = Moments.of(sample, lambda chunk: table[:, chunk].copy())

    standardised = moments.standardiser @ table
    assert standardised.std(axis=1) == pytest.approx([0, 0, 1, 1], abs=1e-5)
    assert moments.grams.sum(axis=0) == pytest.approx(standardised @ standardised.T, abs=0.01)
    running = np.c_[np.zeros(4), (standardised * sample.returns[0]).cumsum(axis=1)]
    by_block = np.diff(running[:, sample.block_bounds]).T.reshape(FOLDS, -1, 4)
    assert moments.block_products == pytest.approx(by_block, abs=1e-4)


@pytest.mark.slow
def test_the_fit_has_the_same_bits_on_any_number_of_threads(monkeypatch):
    fits = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "_thread_count", lambda count=count: count)
        fits.append(fit(problem().simulation, problem().forecast_ranges, 1.0, lambda share: None))
    assert fits[0].fold_weights.any()
    assert (fits[0].fold_weights == fits[1].fold_weights).all()
    assert fits[0].summary() == fits[1].summary()
