"""Upgrades what earlier releases stored, so that their runs, studies and registries open and resume.

An upgrade restores the meaning of stored work. It does not repeat an earlier release's behaviour: stopped work
finishes under today's rules and defaults.
"""

from contextlib import suppress
from typing import Any, get_args

import numpy as np

from tradesim.config import merge
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel, Source
from tradesim.market.settings import ReadSettings, Trusted

# Settings


def predates_forecast(config: dict[str, Any]) -> bool:
    """Return whether 0.1.0 stored these training settings. It had no forecast, and other defaults than today's."""
    return "forecast" not in config


def upgrade_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return stored training settings in today's form, in which 0.1.0's lack of a forecast is `forecast.mode=off`."""
    return merge({"forecast.mode": "off"}, config)


# Bars


def read_stored_bars(source: Source, settings: ReadSettings, digest: str, release: str) -> Panel:
    """Read the bars that stored work began on, given their stored `digest` and the `release` that began it.

    Releases before 0.3 took some bars as written that today's reader repairs or refuses. Their work resumes on the
    bars as written, if those have the stored digest. The caller must still check the digest of what is returned.
    """
    if not release.startswith(("0.1.", "0.2.")):
        return Panel.read(source, settings)
    with suppress(InputError):
        panel = Panel.read(source, settings)
        if panel.digest == digest:
            return panel

    without_repairs = {"trust": get_args(Trusted), "stamps": settings.stamps or "open"}
    panel = Panel.read(source, settings.model_copy(update=without_repairs))
    if panel.digest != digest:
        return Panel.read(source, settings)  # these are other bars, which get the reader's usual checks
    notify(
        "The bars are taken as written, as they were when this work began. A new run would repair or refuse "
        "them, so its results may be wrong. Start it anew to see why."
    )
    return panel


# Checkpoints

# The columns of an account's ledger that 0.1.0 did not store. Under its trading rules they were always 0.
LEDGER_FIELDS_ADDED_IN_0_2 = ("mean_move", "mean_square", "entry_atr")


def upgrade_checkpoint(
    arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]
) -> None:
    """Bring a checkpoint's arrays, and the stored layout that describes them, to the current layout, in place."""
    _widen_ledgers(arrays, stored_layout, current_layout)


def _widen_ledgers(
    arrays: dict[str, np.ndarray], stored_layout: dict[str, Any], current_layout: dict[str, Any]
) -> None:
    """Give the envs' ledgers in a checkpoint of 0.1.0 the columns that they lack, filled with zeros."""
    fields = list(current_layout.get("envs.ledger", ()))
    old_fields = [name for name in fields if name not in LEDGER_FIELDS_ADDED_IN_0_2]
    if stored_layout.get("envs.ledger") != old_fields:
        return
    stored_layout["envs.ledger"] = fields
    old_columns = [fields.index(name) for name in old_fields]
    for name, narrow in arrays.items():
        if name.endswith(".envs.ledger"):
            wide = np.zeros((len(narrow), len(fields)))
            wide[:, old_columns] = narrow
            arrays[name] = wide


# Results


def upgrade_result(result: dict[str, Any]) -> dict[str, Any]:
    """Return a stored result, with a verdict of `edge` made `inconclusive` if it predates some of today's tests."""
    if "timing" in result:
        return result
    release = "0.2.0" if "artefacts" in result else "0.1.0"
    notify(f"This result is from tradesim {release}, whose verdict had fewer tests. CHANGELOG.md says what to rerun.")
    if result.get("verdict", "edge") != "edge":
        return result
    summary = "Inconclusive: this result has not passed all of today's tests. Run it again, or backtest its policy."
    return {"reasons": [], **result, "verdict": "inconclusive", "summary": summary}
