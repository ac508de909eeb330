"""Says whether a backtest's decisions were shown to use only earlier bars."""

from collections.abc import Iterator, Sequence

from tradesim.backtesting.record import Record
from tradesim.backtesting.weights import Weights, WeightsFunction
from tradesim.errors import format_list
from tradesim.market.feature_names import USER_PREFIX
from tradesim.policies.actor import Actor, FunctionActor, Targets
from tradesim.strategies.causality import Causality, worst

BUILT_IN = Causality("verified", "")  # tradesim's own rules and features, of which the verdict need say nothing
UNCHECKED_TARGETS = Causality(
    "unverified",
    "Causality is unverified: tradesim cannot see how these decisions were made, so they may use later bars. To have "
    "that checked, compute them in a function of the bars, and give tradesim.Strategy(function) or file.py:name.",
)
CONSTANT_TARGETS = Causality(
    "verified",
    "The targets are the same at every bar, but tradesim cannot tell whether they were chosen with hindsight.",
)
MAX_NAMES = 4
MAX_COLUMNS_NAMED = 12  # of those on which a function depends


def causality_of(records: Sequence[Record]) -> Causality:
    """Return the worst finding about the code and the columns that these backtests' decisions came from.

    Its `columns` are all those that came with the bars, and on which the universe or a user's function depends.
    """
    findings = [finding for record in records for finding in _findings(record) if finding]
    used_columns = [name for finding in findings for name in finding.columns]
    columns = list(dict.fromkeys([*used_columns, *records[0].simulation.settings.universe_columns]))
    causality = (worst(findings) or BUILT_IN)._replace(columns=columns)
    if causality.status != "verified" or not columns:
        return causality
    names = format_list(columns, MAX_COLUMNS_NAMED)
    subject = "It" if causality.name else "The result"
    caveat = f"{subject} depends on {names}, which came with the bars and could be checked only by statistics."
    return causality._replace(reason=f"{causality.reason} {caveat}".lstrip())


def after_leak_checks(causality: Causality, suspects: Sequence[str]) -> Causality:
    """Return the finding, but no longer as verified if the statistical checks for look-ahead have any `suspects`.

    Each suspect is a phrase such as "feature_x probably looks ahead".
    """
    if causality.status != "verified" or not suspects:
        return causality
    return causality._replace(status="unverified", reason=f"Causality is unverified: {suspects[0]}.")


def _findings(record: Record) -> Iterator[Causality | None]:
    panel = record.simulation.panel
    of_features = _about_ready_made(panel.computed_causality, panel.side_columns)
    made_by_tradesim = (*panel.computed, *panel.side_columns)
    if record.causality is not None:  # A strategy decided, and it may have read any column.
        yield _about_ready_made(record.causality, made_by_tradesim)
        yield of_features
        return
    if record.targets_name or isinstance(record.actor, FunctionActor | WeightsFunction):
        yield CONSTANT_TARGETS if _is_constant(record.actor) else UNCHECKED_TARGETS

    layout = record.simulation.layout
    observed = [name for name in layout.sources if name.startswith(USER_PREFIX)] if layout else []
    given = [name for name in observed if name not in made_by_tradesim]
    if given:
        yield Causality(
            "unverified",
            f"Causality is unverified: tradesim cannot see how {format_list(given, MAX_NAMES)} came to be in the bars. "
            "To have a feature checked for look-ahead, compute it in a feature_fn.",
        )
    if set(observed) & set(panel.computed):
        yield of_features


def _is_constant(actor: Actor | None) -> bool:
    """Return whether the user's weights or targets are the same at every bar."""
    if not isinstance(actor, Weights | Targets):
        return False
    targets = actor.table if isinstance(actor, Weights) else actor.values
    return bool((targets == targets[0]).all())


def _about_ready_made(finding: Causality | None, made_by_tradesim: Sequence[str]) -> Causality | None:
    """Return a function's finding with only the columns that came with the bars. A copy of one is unverified."""
    if finding is None:
        return None
    finding = finding._replace(columns=[name for name in finding.columns if name not in made_by_tradesim])
    copied = [name for name in finding.copied if name not in made_by_tradesim]
    if not copied:
        return finding
    reason = (
        f"Causality is unverified: {finding.name} only hands back {format_list(copied, MAX_NAMES)}, which came with "
        "the bars. To have that checked for look-ahead, compute it inside the function."
    )
    return finding._replace(status="unverified", reason=reason)
