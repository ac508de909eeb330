"""`backtest`: any kind of policy, through the same step as training."""

from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Unpack

from tradesim.backtesting.accounts import baseline, episodes
from tradesim.backtesting.baselines import BASELINES
from tradesim.backtesting.notices import warn_of_problems
from tradesim.backtesting.portfolio.baselines import ALLOCATIONS
from tradesim.backtesting.portfolio.weights import Weights, WeightsFunction, is_by_symbol, is_weights, table_of
from tradesim.backtesting.targets import from_array, from_column
from tradesim.config import shows_settings
from tradesim.engine.packing import note_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify, suggest
from tradesim.evaluation.result import BacktestResult, build_result
from tradesim.evaluation.settings import BacktestSettings
from tradesim.keywords import BacktestKeywords
from tradesim.market.intervals import show_length
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.reading import as_pandas
from tradesim.policies.actor import Actor, FunctionActor, Targets
from tradesim.policies.foreign import as_function
from tradesim.policies.loading import ForeignOnnxFile, load_policy
from tradesim.policies.policy import Policy


@shows_settings(BacktestSettings)
def backtest(bars: Source = None, policy: Any = "buy-and-hold", **settings: Unpack[BacktestKeywords]) -> BacktestResult:
    """Run a policy over bars (a path or a DataFrame; the sample by default), one unbroken episode a symbol.

    `policy` is a run folder, an .onnx file, "flat", "buy-and-hold", "momentum", "trend", "random", "column:NAME", an
    array with one target for each bar, a function from an observation to an action, a torch module or a
    Stable-Baselines3 model. A saved policy brings its own market settings, which `settings` override. `start` and
    `end` limit the dates traded; earlier bars warm features up.

    With `portfolio=True`, one account trades all the symbols, and targets are weights. `policy` may then also be
    a table of times by symbols, a dict of fixed weights, "equal-weight" or "inverse-volatility".
    """
    return backtest_with(bars, policy, dict(settings))


def backtest_with(bars: Source, policy: Any, settings: dict[str, Any]) -> BacktestResult:
    simulation, actor, period = prepare(bars, policy, settings)
    usable = simulation.require(period)
    note_default_fee(simulation.panel, simulation.settings)
    simulation.note_halts(usable)
    if isinstance(actor, Policy):
        warn_of_misuse(actor, simulation.panel, usable)
    return evaluate(simulation, usable, actor)


def prepare(bars: Source, policy: Any, settings: dict[str, Any]) -> tuple[Simulation, Actor, Period]:
    bars, named = as_pandas(bars), policy if isinstance(policy, str) else ""
    if (table := as_pandas(policy)) is not policy:  # it has no index, so its times are a column
        times = table.select_dtypes(["datetime", "datetimetz"]).columns
        policy = table.set_index(times[0]) if len(times) else table
    if isinstance(policy, str | PathLike) and named not in ALLOCATIONS and not named.startswith("column:"):
        policy = _open(fspath(policy))
    saved = policy.default_settings(settings) if isinstance(policy, Policy) else {}
    chosen = BacktestSettings.parse(saved, settings)
    period = Period.from_settings(chosen)
    if not chosen.portfolio and (is_by_symbol(policy) or named in ALLOCATIONS.keys() - BASELINES):
        raise InputError(f"{named or 'A weight for each symbol'} makes a portfolio. Add --portfolio (portfolio=True).")
    return *_matched(bars, policy, chosen), period


def _matched(bars: Source, policy: Any, settings: BacktestSettings) -> tuple[Simulation, Actor]:
    named = policy if isinstance(policy, str) else ""
    if named in ALLOCATIONS:
        simulation = Simulation.build(Panel.read(bars, settings), settings, None)
        return simulation, baseline(simulation, named, settings.seed)
    if isinstance(policy, ForeignOnnxFile):
        policy = policy.policy(panel := Panel.read(bars, settings), settings)
        return Simulation.build(panel, settings, policy.layout), policy
    if isinstance(policy, Policy):
        policy.check_fits(settings)
        return Simulation.build(Panel.read(bars, settings), settings, policy.layout), policy
    if function := as_function(policy, settings):
        actor = (WeightsFunction if settings.portfolio else FunctionActor)(function)
        return Simulation.observed(Panel.read(bars, settings), settings), actor
    if settings.portfolio and is_weights(policy):
        panel = Panel.read(bars, settings)
        return Simulation.build(panel, settings, None), Weights(table_of(panel, policy, settings), "targets")
    panel, targets = from_column(bars, settings, named[7:]) if named else from_array(bars, settings, policy)
    simulation, script = Simulation.build(panel, settings, None), named[7:] or "targets"
    if settings.portfolio:
        return simulation, Weights(panel.calendar.table(panel, targets), script)
    return simulation, Targets(targets, script)


def evaluate(simulation: Simulation, usable: dict[int, range], actor: Actor, quiet: bool = False) -> BacktestResult:
    replays = [replay.run(actor) for replay in episodes(simulation, usable)]
    if not quiet:
        warn_of_problems(replays)
    return build_result(replays)


def warn_of_misuse(policy: Policy, panel: Panel, usable: dict[int, range]) -> None:
    traded = [Period(int(panel.times[rows[0]]), int(panel.times[rows[-1]])) for rows in usable.values()]
    if seen := [str(replace(period, zone=panel.zone)) for period in policy.seen if any(map(period.overlaps, traded))]:
        after = stamp(max(period.end for period in policy.seen) + DAY_NS, panel.zone)
        notify(
            f"These bars overlap the dates that the policy was trained on or chosen by ({'; '.join(seen)}), so the "
            f"result is not out of sample. Use --start {after:%Y-%m-%d} or later."
        )
    if not 0.8 < panel.bar_ns / policy.layout.bar_ns < 1.25:
        learned, given = map(show_length, (policy.layout.bar_ns, panel.bar_ns))
        notify(f"The policy was trained on bars of {learned}, and these are bars of {given}.")


def _open(policy: str) -> Policy | ForeignOnnxFile:
    if not Path(policy).expanduser().exists():
        raise InputError(
            f"There is no policy {policy!r}.{suggest(policy, ALLOCATIONS)} "
            f"Give a run folder, {', '.join(ALLOCATIONS)} or column:NAME."
        )
    try:
        return load_policy(policy)
    except ForeignOnnxFile as file:
        return file
