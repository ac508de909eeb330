"""Checks the user's columns for look-ahead, and words the warnings.

No statistical test can prove that a column does not look ahead. These find the gross leaks.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from tradesim.engine.simulation import Simulation
from tradesim.errors import grouping_notices, notify
from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.panel import Panel
from tradesim.validation.leaks.detectors import Prediction, run_detectors, strongest
from tradesim.validation.leaks.sample import Sample, correlations

MIN_FOLLOWING_CORRELATION = 0.3  # Above this rank correlation, targets count as made from a column.


class LeakCheck:
    """Tests data columns for look-ahead over given ranges of bars.

    For a portfolio, each column is also tested against returns relative to the other symbols.
    """

    def __init__(self, panel: Panel, ranges: Iterable[range], portfolio: bool) -> None:
        ranges = list(ranges)
        self._samples = [Sample(panel, ranges)]
        if portfolio and len(panel.symbols) > 1:
            self._samples.append(Sample(panel, ranges, hedged=True))

    def measure(self, column: np.ndarray, sources: Sequence[np.ndarray] = ()) -> Prediction:
        """Return a column's strongest correlation with future returns, and whether it suggests look-ahead.

        `sources` are other columns from which this one may legitimately be derived.
        """
        return strongest(run_detectors(sample, column, sources) for sample in self._samples)

    def features_followed_by(self, targets: np.ndarray) -> list[str]:
        """Return the `feature_*` columns that these targets seem to be made from, going by their rank correlation."""
        sample = self._samples[0]
        target_ranks = pd.Series(targets[sample.rows]).rank()
        followed = []
        for name in user_features(sample.panel.frame.columns):
            for values in sample.forms(sample.panel.column(name)):
                by_segment, _ = correlations(target_ranks, values.rank(), sample.segments)
                if np.abs(by_segment).max() > MIN_FOLLOWING_CORRELATION:
                    followed.append(name)
                    break
        return followed


def user_features(names: Iterable[str]) -> list[str]:
    """Return those of the names that are the user's `feature_*` columns."""
    return [name for name in names if name.startswith(USER_PREFIX)]


def measure_features(
    panel: Panel, names: Iterable[str] | None = None, rows: Iterable[range] = (), portfolio: bool = False
) -> dict[str, Prediction]:
    """Test the `feature_*` columns for look-ahead, and return each one's strongest correlation with future returns.

    `names` and `rows` limit the test to some columns and ranges of bars. With `portfolio`, returns relative to the
    other symbols are tested too.
    """
    features = user_features(panel.frame.columns if names is None else names)
    if not features:
        return {}
    ranges = list(rows) or list(map(range, panel.bounds[:-1], panel.bounds[1:]))
    check = LeakCheck(panel, ranges, portfolio)
    return {name: check.measure(panel.column(name)) for name in features}


def observed_leaks(
    simulation: Simulation, usable: Mapping[int, range], columns: Sequence[str] = ()
) -> dict[str, Prediction]:
    """Return the policy's `feature_*` columns that seem to look ahead in these rows, each with its test result.

    Any further `columns` are tested too. Those that the user has exempted with `vouch` are skipped.
    """
    observed = simulation.layout.sources if simulation.layout else ()
    vouched = simulation.settings.vouch or ()
    present = [name for name in columns if name in simulation.panel.frame]
    names = [name for name in dict.fromkeys([*user_features(observed), *present]) if name not in vouched]
    if not names:
        return {}
    check = LeakCheck(simulation.panel, usable.values(), simulation.settings.portfolio)
    predictions = {name: check.measure(simulation.panel.column(name)) for name in names}
    return {name: prediction for name, prediction in predictions.items() if prediction.too_good}


def leak_advice(name: str) -> str:
    """Return the sentences that tell the user what to do about a column or targets that seem to look ahead."""
    advice = f"A row may use only its own bar and earlier ones. If it does, say so with --vouch {name}."
    if name.startswith(USER_PREFIX):
        return advice
    return f"{advice} If the targets smooth an honest signal, add that signal to the bars as a feature_* column."


@grouping_notices()
def warn_of_leaks(simulation: Simulation, usable: Mapping[int, range]) -> None:
    """Warn of each observed feature or universe column that looks ahead, so that no time is spent training on it."""
    for name, prediction in observed_leaks(simulation, usable, simulation.settings.universe_columns).items():
        message = f"{prediction.finding(name)} No policy that sees it can get the verdict edge. {leak_advice(name)}"
        notify(message, kind="leak", about=name)
