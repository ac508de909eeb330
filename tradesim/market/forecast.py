"""A fitted forecast of the next return: a weighted sum of terms, each the product of three clipped features."""

from typing import NamedTuple, Self

import numpy as np

from tradesim.market.indicators import FEATURE_LIMIT

CELLS = 2**20  # of terms' values, held at a time


class Terms(NamedTuple):
    """Each is (terms, 3). A factor that is not needed has both bounds at 1."""

    inputs: np.ndarray  # int64: where in the window of scaled features
    low: np.ndarray  # float32
    high: np.ndarray

    def take(self, chosen: np.ndarray) -> "Terms":
        return Terms(*(part[chosen] for part in self))

    def values(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """(terms, windows), for the windows that begin at `starts` in the flattened features."""
        places = (used := np.unique(self.inputs)).searchsorted(self.inputs)
        inputs, values = features.take(used[:, None] + starts, mode="clip"), np.ones((len(places), len(starts)), "f4")
        for slot in range(3):
            needed = (self.low[:, slot] != 1) | (self.high[:, slot] != 1)
            low, high = self.low[needed, slot, None], self.high[needed, slot, None]
            values[needed] *= inputs[places[needed, slot]].clip(low, high)
        return values


class Forecast(NamedTuple):
    """In its own standard deviations. With no terms it says "nothing here"."""

    terms: Terms
    weights: np.ndarray  # (terms,) float32
    band: float  # how much of it a change of position must gain, to pay for its costs
    risk: float  # how much of it the largest position needs, to make up for what its variance takes from growth

    @property
    def is_nothing(self) -> bool:
        return not self.weights.size

    @property
    def lean_and_width(self) -> tuple[float, float]:
        """The band rule among continuous targets: its aim for a forecast of 1, and how far from that it may stay."""
        return 1 / (2 * self.risk), self.band / (2 * self.risk)

    def values(self, features: np.ndarray, starts: np.ndarray) -> np.ndarray:
        values, size = np.zeros(len(starts), np.float32), max(CELLS // max(len(self.weights), 1), 1)
        for at in range(0, len(starts), size):
            # Term by term, so that a row's bits depend on no other row.
            for weight, term in zip(self.weights, self.terms.values(features, starts[at : at + size]), strict=True):
                values[at : at + size] += weight * term
        return values.clip(-FEATURE_LIMIT, FEATURE_LIMIT)

    @classmethod
    def nothing(cls) -> Self:
        """Its risk is so great that the band rule holds no position, to the last bit of a float32."""
        bounds = np.zeros((0, 3), np.float32)
        return cls(Terms(np.zeros((0, 3), np.int64), bounds, bounds), np.zeros(0, np.float32), 1.0, 1e60)

    def parts(self) -> dict[str, np.ndarray]:
        return {
            **self.terms._asdict(),
            "weights": self.weights,
            "band": np.array(self.band),
            "risk": np.array(self.risk),
        }

    @classmethod
    def from_parts(cls, arrays: dict[str, np.ndarray], inputs: int) -> Self:
        terms, weights = Terms(*(arrays[name] for name in Terms._fields)), arrays["weights"]
        fits = {part.shape for part in terms} == {(*weights.shape, 3)} and np.isin(terms.inputs, range(inputs)).all()
        band, risk = float(arrays["band"]), float(arrays["risk"])
        if not fits or not all(np.isfinite(part).all() for part in arrays.values()) or min(band, risk) <= 0:
            raise ValueError("its forecast does not fit its features")
        return cls(terms, weights, band, risk)
