"""Upgrades what earlier releases of the simulator stored to the current formats.

Each function takes and returns plain dicts and arrays, and leaves data that is already current as it is.
So the code that opens a file needs to know only the current format.
"""

from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Policies


def upgrade_policy(arrays: Arrays, description: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """Return a stored policy's arrays and description in the current format.

    Format 1 did not record the kind of model, since every policy then was an MLP without a return forecast.
    Formats 1 and 2 had no trading rate, since every policy then traded all the way to its band's edge.
    Their portfolios did not allow for correlations.
    """
    # A checkpoint's policies have no version of their own, so the format is told from the content.
    has_rate = "rate" in description or "forecast.rate" in arrays
    if "forecast.band" in arrays:
        arrays = {"forecast.rate": np.array(1.0), "forecast.correlation_kept": np.array(0.0)} | arrays
    if description.get("algo") == "direct" and not has_rate and "learner.weights" in arrays:
        arrays = arrays | {"learner.weights": widen_direct_weights(arrays["learner.weights"])}
    return arrays, {"kind": "mlp", "rule_weight": 0.0, "rate": 1.0} | description


def widen_direct_weights(weights: np.ndarray) -> np.ndarray:
    """Return the flat weights of release 0.2.0's `direct` learner, with zeros for the two parameters that it lacked.

    They change the band's trading rate and its size, and follow the first weight, which changes its width.
    """
    return np.insert(weights, 1, [0.0, 0.0])
