"""The `backtest` function, which runs any kind of policy through the same simulator that training uses."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Unpack

from tradesim.backtesting.baselines import BASELINES, Baseline, is_available
from tradesim.backtesting.notices import warn_of_problems
from tradesim.backtesting.run import run_backtest
from tradesim.backtesting.strategy import StrategyActor
from tradesim.backtesting.targets import targets_from_array, targets_from_column
from tradesim.backtesting.weights import Weights, WeightsFunction, is_by_symbol, is_weights, weights_table
from tradesim.config import shows_settings
from tradesim.engine.checks import warn_of_blank_membership, warn_of_default_fee
from tradesim.engine.limit_settings import split_weights
from tradesim.engine.notices import warn_of_halts
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, grouping_notices, notify, suggest
from tradesim.evaluation.call import BacktestCall
from tradesim.evaluation.counting import record_try
from tradesim.evaluation.loading import ForeignOnnxFile, load_policy
from tradesim.evaluation.result import BacktestResult, build_result
from tradesim.evaluation.settings import BacktestSettings
from tradesim.keywords import BacktestKeywords
from tradesim.market.intervals import show_length
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.reading import as_pandas
from tradesim.policies.actor import Actor, FunctionActor, Targets
from tradesim.policies.foreign import as_function
from tradesim.policies.policy import Policy
from tradesim.strategies.features import read_with_features
from tradesim.strategies.strategy import Strategy, as_strategy
from tradesim.tries import uncounted
from tradesim.validation.reference.reference import Reference

COLUMN_PREFIX = "column:"
UNNAMED_TARGETS = "targets"  # what messages and `vouch` call targets that are no column of the bars
BAR_LENGTH_TOLERANCE = 1.25  # Bars count as of one length if neither is longer than the other by this factor.


@shows_settings(BacktestSettings)
def backtest(bars: Source = None, policy: Any = "buy-and-hold", **settings: Unpack[BacktestKeywords]) -> BacktestResult:
    """Trade a policy over bars, after costs, and return its results and its verdict.

    Each target is decided at a bar's close, and filled at the next bar's open. Each symbol trades an account of its
    own, unless `portfolio=True` makes one account trade them all.

    Args:
        bars: A file, a folder, a glob or a DataFrame. The default is the sample of five US stocks.
        policy: What decides the positions. It is one of these:

            - Your rule: a `Strategy`, or "file.py:name" for a function in a file. It is checked for look-ahead.
            - A baseline's name: "flat", "buy-and-hold", "momentum", "trend" or "random". A portfolio also has
              "equal-weight", "inverse-volatility", "minimum-variance" and "risk-parity".
            - Your targets: an array or a Series with one for each bar, or "column:NAME" for a column of the bars.
              A portfolio also takes a table of weights, of times by symbols, or a dict of fixed weights.
            - A trained policy: a `Run`, its folder, or an .onnx file. It brings the market settings that it was
              trained with.
            - Your model: a function from an observation to an action, a torch module or a Stable-Baselines3 model.
        **settings: Costs, trading rules and dates, such as `fee_bps=2` or `start="2011"`. They override a trained
            policy's own. Bars before `start` are not traded, but they warm up the features.

    Returns:
        A `BacktestResult`, or with `portfolio=True` a `PortfolioResult`.

    Raises:
        InputError: If the bars, the policy or a setting is wrong.

    Example:
        >>> result = tradesim.backtest(policy="momentum", start="2011-04-06", fee_bps=2)
        >>> result.verdict
        'no-edge'
    """
    return backtest_with(bars, policy, dict(settings))


def backtest_with(bars: Source, policy: Any, settings: dict[str, Any]) -> BacktestResult:
    """Run `backtest` with its settings given as a dict, as the command line has them."""
    with grouping_notices() as notices, uncounted():
        simulation, actor, period = prepare(bars, policy, settings)
        usable = simulation.require(period)
        warn_of_default_fee(simulation.panel, simulation.settings)
        warn_of_blank_membership(simulation.panel, simulation.settings)
        warn_of_halts(simulation, usable)
        if isinstance(actor, Policy):
            warn_of_misuse(actor, simulation.panel, usable)
        assert isinstance(simulation.settings, BacktestSettings)
        reference = Reference.read(simulation.settings, simulation.panel, bars)
        if reference is not None:
            reference.check(simulation.panel, usable)
        result = evaluate(simulation, usable, actor, reference=reference)
    result.call = BacktestCall.of(bars, policy, actor, notices)
    record_try([result], result.call.source, lambda: result.call.provenance(result, quick=True))
    return result


def evaluate(
    simulation: Simulation,
    usable: dict[int, range],
    actor: Actor,
    quiet: bool = False,
    reference: Reference | None = None,
) -> BacktestResult:
    """Backtest the strategy `actor`, and return the result.

    `usable` maps each symbol's index to the range of bars to trade. `quiet` suppresses warnings about the backtest.
    `reference` holds any benchmark and factors to measure the result against.
    """
    records = run_backtest(simulation, usable, actor)
    if not quiet:
        warn_of_problems(records)
    return build_result(records, reference)


def prepare(bars: Source, policy: Any, settings: dict[str, Any]) -> tuple[Simulation, Actor, Period]:
    """Resolve the arguments of `backtest` into a simulation, a decision-making actor, and the dates to trade."""
    bars = as_pandas(bars)
    policy = _as_pandas_policy(policy)
    if not _is_column(policy):
        policy = as_strategy(policy) or policy
    if isinstance(policy, str | PathLike) and not _is_baseline(policy) and not _is_column(policy):
        policy = _load(fspath(policy))
    saved_settings = policy.default_settings(settings) if isinstance(policy, Policy) else {}
    parsed = BacktestSettings.parse(saved_settings, settings)
    period = Period.from_settings(parsed)
    simulation, actor = _simulation_and_actor(bars, policy, parsed)
    return simulation, actor, period


def warn_of_misuse(policy: Policy, panel: Panel, usable: dict[int, range]) -> None:
    """Warn if a trained policy is run on dates that it learned from, or on bars of another length."""
    traded = [Period(int(panel.times[rows[0]]), int(panel.times[rows[-1]])) for rows in usable.values()]
    overlapping = [period for period in policy.seen if any(map(period.overlaps, traded))]
    if overlapping:
        dates = "; ".join(str(replace(period, zone=panel.zone)) for period in overlapping)
        first_unseen_day = stamp(max(period.end for period in policy.seen) + DAY_NS, panel.zone)
        notify(
            f"These bars overlap the dates that the policy was trained on or chosen by ({dates}), so the "
            f"result is not out of sample. Use --start {first_unseen_day:%Y-%m-%d} or later."
        )
    if not 1 / BAR_LENGTH_TOLERANCE < panel.bar_ns / policy.layout.bar_ns < BAR_LENGTH_TOLERANCE:
        trained_length = show_length(policy.layout.bar_ns)
        notify(
            f"The policy was trained on bars of {trained_length}, and these are bars of {show_length(panel.bar_ns)}."
        )


def _is_baseline(policy: Any) -> bool:
    return isinstance(policy, str) and policy in BASELINES


def _is_column(policy: Any) -> bool:
    return isinstance(policy, str) and policy.startswith(COLUMN_PREFIX)


def _as_pandas_policy(policy: Any) -> Any:
    """Return a table from another library as a DataFrame indexed by its column of times. Anything else is unchanged."""
    table = as_pandas(policy)
    if table is policy:
        return policy
    time_columns = table.select_dtypes(["datetime", "datetimetz"]).columns
    return table.set_index(time_columns[0]) if len(time_columns) else table


def _load(path: str) -> Policy | ForeignOnnxFile | dict[str, float]:
    """Return the policy saved at a path, or a `ForeignOnnxFile` for an ONNX file that tradesim did not export.

    Text such as "SPY=0.6,TLT=0.4", which names no file, gives a dict of fixed weights.
    """
    if not Path(path).expanduser().exists():
        weights = split_weights(path)
        if weights is not None:
            with suppress(ValueError):
                return {symbol: float(weight) for symbol, weight in weights.items()}
        raise InputError(
            f"There is no policy {path!r}.{suggest(path, BASELINES)} "
            f"Give a run folder, {', '.join(BASELINES)}, column:NAME, file.py:name or weights such as SPY=0.6,TLT=0.4."
        )
    try:
        return load_policy(path)
    except ForeignOnnxFile as file:
        return file


def _simulation_and_actor(bars: Source, policy: Any, settings: BacktestSettings) -> tuple[Simulation, Actor]:
    """Return a simulation of the bars, with features only if the policy observes them, and the policy as an actor."""
    if _is_baseline(policy):
        if not is_available(policy, settings):
            raise _needs_portfolio(policy)
        return Simulation.build(Panel.read(bars, settings), settings, None), Baseline(policy, settings.seed)
    if isinstance(policy, Strategy):
        simulation = Simulation.build(read_with_features(bars, settings), settings, None)
        return simulation, StrategyActor(policy, simulation, Period.from_settings(settings), settings.seed)
    if isinstance(policy, ForeignOnnxFile):
        panel = read_with_features(bars, settings)
        policy = policy.policy(panel, settings)
        return Simulation.build(panel, settings, policy.layout), policy
    if isinstance(policy, Policy):
        policy.check_fits(settings)
        return Simulation.build(read_with_features(bars, settings), settings, policy.layout), policy
    match = _match_weights if settings.portfolio else _match_targets
    return match(bars, policy, settings)


def _match_targets(bars: Source, policy: Any, settings: BacktestSettings) -> tuple[Simulation, Actor]:
    """Read the bars for a backtest with one account per symbol, and return their simulation and `policy` as an `Actor`.

    `policy` is the user's function, which is called on observations, or precomputed target positions, which are aligned
    with the bars.
    """
    if is_by_symbol(policy):
        raise _needs_portfolio("A weight for each symbol")
    function = as_function(policy, settings)
    if function:
        return Simulation.observed(read_with_features(bars, settings), settings), FunctionActor(function)
    panel, targets, name = _targets_by_row(bars, policy, settings, hold_between_rows=True)
    return Simulation.build(panel, settings, None), Targets(targets, name)


def _match_weights(bars: Source, policy: Any, settings: BacktestSettings) -> tuple[Simulation, Actor]:
    """Read the bars for a portfolio backtest, and return their simulation and `policy` wrapped as an `Actor`.

    `policy` is the user's function, which is called on observations, or precomputed weights, which are aligned with the
    bars.
    """
    function = as_function(policy, settings)
    if function:
        return Simulation.observed(read_with_features(bars, settings), settings), WeightsFunction(function)
    if is_weights(policy):
        panel = Panel.read(bars, settings)
        simulation = Simulation.build(panel, settings, None)
        return simulation, Weights(weights_table(panel, policy, settings), UNNAMED_TARGETS)
    # In a portfolio, the NaN of a bar without a row already keeps what is held.
    panel, targets, name = _targets_by_row(bars, policy, settings, hold_between_rows=False)
    simulation = Simulation.build(panel, settings, None)
    return simulation, Weights(panel.calendar.table(panel, targets), name)


def _targets_by_row(
    bars: Source, policy: Any, settings: BacktestSettings, hold_between_rows: bool
) -> tuple[Panel, Any, str]:
    """Read the bars, and return them as a `Panel`, a target position for each bar, and a name for those targets.

    `policy` is "column:NAME", an array or a Series. If a Series is much sparser than the bars, `hold_between_rows`
    repeats each target until the next. Otherwise the bars between them get NaN.
    """
    if _is_column(policy):
        name = policy.removeprefix(COLUMN_PREFIX)
        return *targets_from_column(bars, settings, name), name or UNNAMED_TARGETS
    return *targets_from_array(bars, settings, policy, hold_between_rows), UNNAMED_TARGETS


def _needs_portfolio(subject: str) -> InputError:
    return InputError(f"{subject} makes a portfolio. Add --portfolio (portfolio=True).")
