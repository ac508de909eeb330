"""Evaluates a stored forecast of the next bar's return. The package `tradesim_agents.forecast` fits it.

A forecast is a weighted sum of terms, and each term is the product of up to three clipped features.
"""

from typing import NamedTuple, Self

import numpy as np

from tradesim.compiler.jit import compiled, index, rule
from tradesim.market.indicators import FEATURE_LIMIT

FACTORS_PER_TERM = 3
# With correlations at full strength, a portfolio would turn the forecast's errors into large offsetting positions.
DEFAULT_CORRELATION_KEPT = 0.5
MAX_VALUES_IN_MEMORY = 2**18  # terms × windows that are evaluated at a time


class Terms(NamedTuple):
    """The regressors of a linear return forecast. Each term is the product of three clipped features.

    A term with fewer than three features has its unused factors clipped to exactly 1.
    """

    inputs: np.ndarray  # (terms, 3) int64: each factor's index in the window of scaled features
    low: np.ndarray  # (terms, 3) float32: each factor's lower bound
    high: np.ndarray  # (terms, 3) float32: each factor's upper bound

    @classmethod
    def constants(cls, count: int) -> Self:
        """Return `count` regression terms whose value is always 1, like an intercept's."""
        shape = count, FACTORS_PER_TERM
        return cls(np.zeros(shape, np.int64), np.ones(shape, np.float32), np.ones(shape, np.float32))

    @property
    def size(self) -> int:
        """Return the number of regression terms."""
        return len(self.inputs)

    def take(self, indices: np.ndarray) -> "Terms":
        """Return only the regression terms at these indices."""
        return Terms(self.inputs[indices], self.low[indices], self.high[indices])

    def values(self, features: np.ndarray, starts: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Return each regression term's value in each observation window, as a (terms, windows) float32 array.

        `starts` gives the index at which each window begins in the flattened array of scaled features. If `out` is
        given, the values are written to its first columns, and it is returned.
        """
        if out is None:
            out = np.empty((self.size, len(starts)), np.float32)
        # Numba would compile again for an array of another type, or for one that differs in being read-only.
        flat_features = np.ascontiguousarray(features, np.float32).reshape(-1)
        flat_features.flags.writeable = False
        inputs = np.array(self.inputs, np.int64, order="C")
        bounds = np.array([self.low, self.high], np.float32)

        uses = np.bincount(inputs.ravel())
        columns = np.empty((len(uses), len(starts)), np.float32)
        _fill_terms(flat_features, np.array(starts, np.int64), inputs, bounds, uses, columns, out)
        return out


@compiled(_nrt=False)
def _fill_terms(
    features: np.ndarray,
    starts: np.ndarray,
    inputs: np.ndarray,
    bounds: np.ndarray,
    uses: np.ndarray,
    columns: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write each term's value in each window to a row of `out`. `bounds` holds the terms' `low` and `high`.

    Each input that has any `uses` is first copied to its row of `columns`, so that the terms read consecutive values.
    """
    last = len(features) - 1
    for column in range(len(uses)):
        if uses[column] > 0:
            for window in range(len(starts)):
                columns[column, window] = features[np.uint64(min(starts[window] + column, last))]

    for term in range(len(inputs)):
        first = index(inputs[term, 0]), bounds[0, term, 0], bounds[1, term, 0]
        second = index(inputs[term, 1]), bounds[0, term, 1], bounds[1, term, 1]
        third = index(inputs[term, 2]), bounds[0, term, 2], bounds[1, term, 2]
        for window in range(len(starts)):
            pair = _factor(columns, window, first) * _factor(columns, window, second)
            out[term, window] = pair * _factor(columns, window, third)


@rule
def _factor(columns: np.ndarray, window: int, factor: tuple[int, float, float]) -> float:
    """Return one input's value in a window, clipped. `factor` is the input's index and its two bounds."""
    column, low, high = factor
    value = columns[column, window]
    value = low if value < low else value
    return high if value > high else value


class ForecastRule(NamedTuple):
    """The cost threshold, risk aversion and trading rate that turn a return forecast into positions.

    They define a no-trade band. The first two are measured in standard deviations of the forecast.
    """

    threshold: float  # the forecast gain per unit traded at which an order just pays for its costs
    risk_aversion: float  # the forecast that the largest position needs, to make up for what variance takes from growth
    rate: float = 1.0  # the fraction of the way to the band's edge that one decision trades; below 1 only with impact


# The stored format requires a rule. For a forecast of nothing it holds this one, which never takes a position.
_STORED_FOR_NOTHING = ForecastRule(threshold=1.0, risk_aversion=1e60)


class Forecast(NamedTuple):
    """A fitted forecast of the next bar's return, scaled to a standard deviation of 1, and the rule that trades it."""

    terms: Terms
    weights: np.ndarray  # (terms,) float32
    rule: ForecastRule | None  # None if the fit found nothing worth trading
    correlation_kept: float = DEFAULT_CORRELATION_KEPT  # the share of each correlation that a portfolio allows for

    @classmethod
    def without_terms(cls, rule: ForecastRule | None, correlation_kept: float = DEFAULT_CORRELATION_KEPT) -> Self:
        """Return a forecast with no regressors, which always predicts 0.

        It serves to hold `rule`, which turns predicted returns into positions, when the user's own model makes the
        predictions.
        """
        return cls(Terms.constants(0), np.zeros(0, np.float32), rule, correlation_kept)

    @classmethod
    def nothing(cls) -> Self:
        """Return the forecast of a fit that found nothing worth trading. It is always 0, and its policy stays flat."""
        return cls.without_terms(rule=None)

    @property
    def is_nothing(self) -> bool:
        """Return whether this is the empty forecast, which means that no model of returns was found worth trading."""
        return self.rule is None

    def values(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Return the next bar's predicted return, in standard deviations of the forecast, for each index in `starts`.

        Each index is where one observation's window of bars begins in `features`, the flattened array of scaled
        features.
        """
        values = np.zeros(len(starts), np.float32)
        if not len(self.weights):
            return values
        chunk_size = max(MAX_VALUES_IN_MEMORY // max(len(self.weights), features.shape[-1]), 1)
        for first in range(0, len(starts), chunk_size):
            chunk = slice(first, first + chunk_size)
            term_values = self.terms.values(features, starts[chunk])
            # A matrix product could round a row differently depending on the other rows, so add term by term.
            for weight, term in zip(self.weights, term_values, strict=True):
                values[chunk] += weight * term
        return values.clip(-FEATURE_LIMIT, FEATURE_LIMIT, out=values)

    def parts(self) -> dict[str, np.ndarray]:
        """Return the forecast as named arrays, for storing."""
        rule = self.rule or _STORED_FOR_NOTHING
        return {
            **self.terms._asdict(),
            "weights": self.weights,
            "band": np.array(rule.threshold),
            "risk": np.array(rule.risk_aversion),
            "rate": np.array(rule.rate),
            "correlation_kept": np.array(self.correlation_kept),
        }

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], input_count: int) -> Self:
        """Rebuild a return forecast from the named arrays in which it was saved.

        Raise ValueError if their shapes disagree, a value is invalid, or a regressor reads an input beyond the first
        `input_count`.
        """
        terms = Terms(arrays["inputs"], arrays["low"], arrays["high"])
        weights = arrays["weights"]
        rule = ForecastRule(float(arrays["band"]), float(arrays["risk"]), float(arrays["rate"]))
        shapes_match = {part.shape for part in terms} == {(*weights.shape, FACTORS_PER_TERM)}
        inputs_exist = np.isin(terms.inputs, range(input_count)).all()
        is_finite = all(np.isfinite(part).all() for part in arrays.values())
        correlation_kept = float(arrays["correlation_kept"])
        is_in_range = min(rule) > 0 and rule.rate <= 1 and 0 <= correlation_kept < 1
        if not (shapes_match and inputs_exist and is_finite and is_in_range):
            raise ValueError("its forecast does not fit its features")
        return cls(terms, weights, rule if weights.size else None, correlation_kept)
