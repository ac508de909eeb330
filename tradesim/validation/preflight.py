"""Warnings about bars and settings that should be heard before time is spent on training."""

import numpy as np

from tradesim.backtesting.baselines import Baseline
from tradesim.backtesting.notices import warn_of_problems
from tradesim.backtesting.run import run_actor
from tradesim.backtesting.spans import account_spans
from tradesim.engine.checks import warn_of_blank_membership, warn_of_default_fee
from tradesim.engine.notices import warn_of_halts
from tradesim.engine.settings import EnvSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import grouping_notices
from tradesim.market.features import warn_of_unobserved_columns
from tradesim.market.periods import Period
from tradesim.policies.actor import Targets
from tradesim.validation.leaks.columns import warn_of_leaks


def warn_of_data_problems(simulation: Simulation, settings: EnvSettings, inherits_features: bool = False) -> None:
    """Warn of a default fee on top of other costs, trading halts, unused numeric columns and look-ahead in features.

    `settings` must be those parsed from the user's input, so that explicit values can be told from defaults. Unused
    columns are not reported if the user set the features, or if the simulation `inherits_features` from a trained
    policy.
    """
    usable = simulation.require(Period.from_settings(settings), quiet=True)
    warn_of_default_fee(simulation.panel, settings)
    warn_of_blank_membership(simulation.panel, settings)
    warn_of_halts(simulation, usable)
    if settings.features is None and settings.feature_fn is None and not inherits_features:
        warn_of_unobserved_columns(simulation.panel, settings.universe)
    warn_of_leaks(simulation, usable)


@grouping_notices()
def warn_of_unplaceable_orders(simulation: Simulation, period: Period) -> None:
    """Try one order in each symbol, and warn if it fails, as when a lot costs more than the cash.

    Otherwise a policy that could never trade would be taken for one that found no edge.
    """
    settings = simulation.settings
    if settings.has_limits:  # The trial's equal weights would be cut to nothing by a neutral book's limits.
        simulation = simulation.with_settings(settings.unhedged())
    largest_position = Targets(np.broadcast_to(max(settings.positions, key=abs), len(simulation.panel)))
    for span in account_spans(simulation, simulation.usable(period)):
        if settings.portfolio:  # at its last bars, so that symbols which list late are included
            record = run_actor(span.part(-2), Baseline("equal-weight"))
        else:
            record = run_actor(span.part(0, 2), largest_position)
        record.limits_acted = None  # They say nothing about the policy's own weights.
        warn_of_problems([record])
