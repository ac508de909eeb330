"""Upgrades what earlier releases of the simulator stored to the current formats.

Each function takes and returns plain dicts and arrays, and leaves data that is already current as it is.
So the code that opens a file needs to know only the current format.
"""

from typing import Any

# Policies


def upgrade_policy(description: dict[str, Any]) -> dict[str, Any]:
    """Return a stored policy's description in the current format.

    Format 1 did not record the kind of model, since every policy then was an MLP without a return forecast.
    """
    return {"kind": "mlp", "rule_weight": 0.0} | description
