"""`RiskModel`: a panel's volatilities and correlations at every time, and what they predict for a portfolio."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

Times = slice | range | np.ndarray  # indices into the panel's calendar
ALL_TIMES = slice(None)
FACTOR_GROUP = 4  # Kernels read this many factors at a time, so the number of factors is a multiple of it.


class RiskModel(NamedTuple):
    """The volatilities and correlations of a panel's symbols, as they were known at each close of its calendar.

    Volatilities change at every time, and correlations at each refresh. The correlation matrix is stored in factor
    form, as `loadings @ loadings.T + diag(specific)`, and has ones on its diagonal.

    The methods take tables of shape (times, symbols), with a row for each of the time indices in `times`. A NaN in such
    a table counts as 0.
    """

    volatility: np.ndarray  # (times, symbols) float32, yearly; always finite and above 0
    refresh: np.ndarray  # (times,) int32: the index, into the next two arrays, of the correlations in force
    loadings: np.ndarray  # (refreshes, symbols, factors) float32, the strongest factor first
    specific: np.ndarray  # (refreshes, symbols) float32: the share of each variance that no factor explains; above 0

    @classmethod
    def unused(cls) -> Self:
        """Return placeholder arrays of the right types, for a kernel that will not read them."""
        ones = np.ones((1, 1), np.float32)
        return cls(ones, np.zeros(1, np.int32), np.zeros((1, 1, FACTOR_GROUP), np.float32), ones)

    def covariance(self, time_index: int) -> np.ndarray:
        """Return the yearly covariance matrix at one time. Its size grows with the square of the number of symbols."""
        loadings, specific = self.factors(self.refresh[time_index])
        volatility = self.volatility[time_index].astype(float)
        return (loadings @ loadings.T + np.diag(specific)) * np.outer(volatility, volatility)

    def factors(self, refresh: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the loadings and the specific variances of one refresh, as float64."""
        return self.loadings[refresh].astype(float), self.specific[refresh].astype(float)

    def times_covariance(self, weights: np.ndarray, times: Times = ALL_TIMES) -> np.ndarray:
        """Return each symbol's yearly covariance with the portfolio that has these weights, as (times, symbols)."""
        indices = self._indices(times)
        covariances = np.empty(weights.shape)
        for rows, refresh in self.stretches(indices):
            loadings, specific = self.factors(refresh)
            volatility = self.volatility[indices[rows]]
            risks = _without_nans(weights[rows]) * volatility
            covariances[rows] = (risks @ loadings @ loadings.T + risks * specific) * volatility
        return covariances

    def volatility_of(self, weights: np.ndarray, times: Times = ALL_TIMES) -> np.ndarray:
        """Return the yearly volatility that is predicted for the weights at each time."""
        indices = self._indices(times)
        variances = np.empty(len(weights))
        for rows, refresh in self.stretches(indices):
            risks = _without_nans(weights[rows]) * self.volatility[indices[rows]]
            variances[rows] = portfolio_variance(risks, *self.factors(refresh))
        return np.sqrt(variances)

    def betas(self, benchmark: np.ndarray, times: Times = ALL_TIMES) -> np.ndarray:
        """Return each symbol's predicted beta to the portfolio whose weights are `benchmark`, as (times, symbols).

        The betas are 0 at a time when the benchmark holds nothing.
        """
        covariances = self.times_covariance(benchmark, times)
        variances = np.einsum("ts,ts->t", _without_nans(benchmark), covariances)
        covariances /= np.where(variances > 0, variances, 1)[:, None]
        return covariances

    def stretches(self, times: Times, tradable: np.ndarray | None = None) -> Iterator[tuple[slice, int]]:
        """Split `times` wherever the correlations, or the `tradable` symbols, change.

        Yield each part as a slice of `times`, with the index of its refresh.
        """
        refreshes = self.refresh[self._indices(times)]
        is_first = np.diff(refreshes, prepend=-1) != 0
        if tradable is not None:
            is_first[1:] |= (tradable[1:] != tradable[:-1]).any(axis=1)
        for start, stop in pairwise([*np.flatnonzero(is_first), len(refreshes)]):
            yield slice(start, stop), int(refreshes[start])

    def _indices(self, times: Times) -> np.ndarray:
        if isinstance(times, slice):
            times = range(len(self.refresh))[times]
        return np.arange(times.start, times.stop, times.step) if isinstance(times, range) else np.asarray(times)


def portfolio_variance(risks: Any, loadings: Any, specific: Any) -> Any:
    """Return the variance of each portfolio whose weights times volatilities are the (..., symbols) `risks`.

    The correlations are in factor form. The arguments may be NumPy arrays or torch tensors. The compiled step has its
    own loop, in `engine/portfolio/limits/volatility.py`, because it cannot allocate arrays.
    """
    factor_risks = (risks[..., None, :] @ loadings)[..., 0, :]
    return (factor_risks**2).sum(-1) + (risks**2 * specific).sum(-1)


def _without_nans(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0, values).astype(float, copy=False)
