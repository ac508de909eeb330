"""Checks for look-ahead in a policy's features, in user-supplied targets, or in state kept between symbols."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.weights import WeightsFunction
from tradesim.policies.actor import FunctionActor
from tradesim.validation.artefacts.common import Artefact
from tradesim.validation.evidence import Backtests
from tradesim.validation.leaks.columns import LeakCheck, leak_advice, observed_leaks, user_features
from tradesim.validation.leaks.detectors import NEVER_PLAUSIBLE, Prediction, period_of
from tradesim.validation.leaks.sample import MAX_ROWS

ASKED_AGAIN = 1000  # the bars on which a function is run a second time
MAX_CHANGED = 0.1  # the share of those bars in which a filter may still be settling
EXCESS_LOSS = 0.4  # the share of the gain from timing that a delay may take, beyond what is expected
MAX_SOURCES = 32  # feature columns that may explain why the targets changed


def in_features(backtests: Backtests, columns: Sequence[str]) -> list[Artefact]:
    """Return an artefact for each of the policy's `feature_*` columns, and of `columns`, that seems to know the future.

    Each is tested on the traded bars, and again with all the earlier history included. Both are needed, since a short
    period has little power, and a long history can dilute a recent leak.
    """
    simulation = backtests.simulation
    if not columns and (simulation.layout is None or not user_features(simulation.layout.sources)):
        return []
    legs = _first_seed(backtests)
    traded = _most_profitable(legs)
    known = {leg.symbol: range(simulation.ready[leg.symbol], leg.rows.stop) for leg in legs}
    predictions = observed_leaks(simulation, traded, columns)
    if known != traded:
        predictions = observed_leaks(simulation, known, columns) | predictions
    return [_as_artefact(name, prediction) for name, prediction in predictions.items()]


def in_targets(backtests: Backtests, only_if_certain: bool) -> list[Artefact]:
    """Return a warning (an `Artefact`) for each sign that the user's target positions use future data.

    The leak may be in the targets themselves, or in a feature that they follow. With `only_if_certain`, only
    correlations with future returns that no honest signal could have are reported.
    """
    record = backtests.records[0]
    panel = backtests.simulation.panel
    vouched = backtests.vouched
    # A function can read anything, besides its observation.
    name = "targets" if isinstance(record.actor, FunctionActor | WeightsFunction) else record.targets_name
    if name is None or name in vouched:
        return []

    subject = (record.causality.name if record.causality else None) or name  # A strategy goes by its own name.
    legs = _first_seed(backtests)
    targets = np.full(len(panel), np.nan)
    for leg in legs:
        targets[leg.rows.start : leg.rows.stop - 1] = leg.decisions
    check = LeakCheck(panel, _most_profitable(legs).values(), backtests.simulation.settings.portfolio)

    sources = {column: check.measure(panel.column(column)) for column in check.features_followed_by(targets)}
    predictions = {column: prediction for column, prediction in sources.items() if prediction.too_good}
    if not predictions:
        features = [column for column in user_features(panel.frame.columns) if column != name][:MAX_SOURCES]
        predictions = {name: check.measure(targets, [*map(panel.column, features)])}
    min_correlation = NEVER_PLAUSIBLE if only_if_certain else 0
    leaks = {
        column: prediction
        for column, prediction in predictions.items()
        if prediction.too_good and abs(prediction.correlation) >= min_correlation and column not in vouched
    }
    if leaks or only_if_certain:
        return [_as_artefact(column, leak, subject if column == name else None) for column, leak in leaks.items()]
    return _in_schedule(backtests, name, subject)


def _in_schedule(backtests: Backtests, name: str, subject: str) -> list[Artefact]:
    """Return a look-ahead artefact if targets that change at regular intervals lose too much profit when delayed.

    Without look-ahead, the share of profit lost should be about one minus the targets' autocorrelation at that delay.
    """
    decisions = backtests.records[0].decisions
    decisions = decisions.reshape(len(decisions), -1)
    if np.isnan(decisions).any():
        decisions = pd.DataFrame(decisions).ffill().fillna(0).to_numpy()
    period = period_of(np.flatnonzero((decisions[1:] != decisions[:-1]).any(axis=1)))
    if not period:
        return []

    low, high = backtests.evidence.timing["interval_bps"]
    relative_error = (high - low) / 4 / backtests.gross_timing_bps
    variance = decisions.var(axis=0).sum()
    for delay in sorted({period // 8, period // 4, period} - {0}):
        expected_loss = np.square(decisions[delay:] - decisions[:-delay]).mean(axis=0).sum() / (2 * variance)
        chance = 3 * relative_error * np.sqrt(2 * expected_loss)
        loss = backtests.share_lost(backtests.delayed_by(delay))
        if loss - expected_loss > max(EXCESS_LOSS, chance):
            reason = (
                f"{subject} probably looks ahead: it changes every {period} bars, and a delay of {delay} takes "
                f"{loss:.0%} of the gain where {expected_loss:.0%} would be expected, as if those bars were already "
                f"known. Was it resampled? {leak_advice(name)}"
            )
            return [Artefact(name, "look-ahead", reason, f"{subject} probably looks ahead")]
    return []


def in_memory(backtests: Backtests) -> list[Artefact]:
    """Return an artefact if the user's policy function decides differently when rerun on its first symbol.

    That suggests that it keeps state, which could leak one symbol's later prices into the next symbol's backtest.
    """
    first = backtests.records[0]
    if len(backtests.seeds[0]) < 2 or not isinstance(first.actor, FunctionActor):
        return []
    if "memory" in backtests.vouched:
        return []
    again = run_actor(first.span.part(stop=ASKED_AGAIN), first.actor).decisions
    if np.mean(again != first.decisions[: len(again)]) < MAX_CHANGED:
        return []
    reason = (
        "Asked about the same bars again, the policy decides otherwise. If it has a memory, what it kept of one symbol "
        "was the next one's future: backtest each symbol alone. If it is only random, use --vouch memory."
    )
    return [Artefact("memory", "memory", reason, "the policy may carry one symbol's future into the next")]


def _first_seed(backtests: Backtests) -> list[LegRecord]:
    return [leg for record in backtests.seeds[0] for leg in record.legs]


def _most_profitable(legs: Sequence[LegRecord]) -> dict[int, range]:
    """Return the range of traded bars, by symbol index, of the most profitable symbols, to test for look-ahead.

    Symbols are taken while their bars total at most 65,536, and the most profitable is always included.
    """
    best = sorted(legs, key=lambda leg: -leg.equity[-1])
    count = np.cumsum([len(leg.rows) for leg in best]).searchsorted(MAX_ROWS, "right")
    return {leg.symbol: leg.rows for leg in best[: max(int(count), 1)]}


def _as_artefact(name: str, prediction: Prediction, subject: str | None = None) -> Artefact:
    """Return the artefact that `vouch` knows by this name. Its words call it `subject`, if that is given."""
    subject = subject or name
    reason = f"{prediction.finding(subject)} {leak_advice(name)}"
    return Artefact(name, "look-ahead", reason, f"{subject} probably looks ahead")
