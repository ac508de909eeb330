"""`backtest`: any kind of policy, through the same step as training."""

from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from tradesim.engine.packing import note_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify, suggest
from tradesim.evaluation.accounts import baseline, episodes
from tradesim.evaluation.baselines import BASELINES
from tradesim.evaluation.portfolio.baselines import ALLOCATIONS
from tradesim.evaluation.portfolio.weights import Weights, WeightsFunction, is_by_symbol, is_weights, table_of
from tradesim.evaluation.result import BacktestResult, result_of
from tradesim.evaluation.settings import BacktestSettings
from tradesim.evaluation.targets import from_array, from_column
from tradesim.evaluation.trouble import warn_of_trouble
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.pool import Pool, Source
from tradesim.market.resample import show_length
from tradesim.policies.actor import Actor, Function, Targets
from tradesim.policies.policy import Policy, load_policy


def backtest(bars: Source = None, policy: Any = "buy-and-hold", **settings: Any) -> BacktestResult:
    """Run a policy over bars (a path or a DataFrame; the sample by default), one unbroken episode a symbol.

    `policy` is a run folder, "flat", "buy-and-hold", "momentum", "trend", "random", "column:NAME", an array with
    one target for each bar, or a function from an observation to an action. A saved policy brings its own market
    settings, which `settings` override. `start` and `end` limit the dates traded; earlier bars warm features up.

    With `portfolio=True`, one account trades all the symbols, and targets are weights. `policy` may then also be
    a table of times by symbols, a dict of fixed weights, "equal-weight" or "inverse-volatility".
    """
    return backtest_with(bars, policy, settings)


def backtest_with(bars: Source, policy: Any, settings: dict[str, Any]) -> BacktestResult:
    named = policy if isinstance(policy, str) else ""
    if isinstance(policy, str | PathLike) and named not in ALLOCATIONS and not named.startswith("column:"):
        policy = _open(fspath(policy))
    saved = policy.defaults_under(settings) if isinstance(policy, Policy) else {}
    chosen = BacktestSettings.parse(saved, settings)
    period = Period.of(chosen)
    if not chosen.portfolio and (is_by_symbol(policy) or named in ALLOCATIONS.keys() - BASELINES):
        raise InputError(f"{named or 'A weight for each symbol'} makes a portfolio. Add --portfolio (portfolio=True).")

    simulation, actor = _prepared(bars, policy, chosen)
    usable = simulation.require(period)
    note_default_fee(simulation.pool, chosen)
    simulation.note_halts(usable)
    if isinstance(policy, Policy):
        warn_of_misuse(policy, simulation.pool, usable)
    return evaluate(simulation, usable, actor)


def _prepared(bars: Source, policy: Any, settings: BacktestSettings) -> tuple[Simulation, Actor]:
    named = policy if isinstance(policy, str) else ""
    if named in ALLOCATIONS:
        simulation = Simulation.build(Pool.read(bars, settings), settings, None)
        return simulation, baseline(simulation, named, settings.seed)
    if isinstance(policy, Policy):
        policy.check_fits(settings)
        return Simulation.build(Pool.read(bars, settings), settings, policy.layout), policy
    if callable(policy):
        function = (WeightsFunction if settings.portfolio else Function)(policy)
        return Simulation.observed(Pool.read(bars, settings), settings), function
    if settings.portfolio and is_weights(policy):
        pool = Pool.read(bars, settings)
        return Simulation.build(pool, settings, None), Weights(table_of(pool, policy, settings.timezone), "targets")
    pool, targets = from_column(bars, settings, named[7:]) if named else from_array(bars, settings, policy)
    simulation, script = Simulation.build(pool, settings, None), named[7:] or "targets"
    return simulation, Weights(pool.calendar.table(pool, targets), script) if settings.portfolio else Targets(
        targets, script
    )


def evaluate(simulation: Simulation, usable: dict[int, range], actor: Actor, quiet: bool = False) -> BacktestResult:
    replays = [replay.run(actor) for replay in episodes(simulation, usable)]
    if not quiet:
        warn_of_trouble(replays)
    return result_of(replays)


def warn_of_misuse(policy: Policy, pool: Pool, usable: dict[int, range]) -> None:
    traded = [Period(int(pool.times[rows[0]]), int(pool.times[rows[-1]])) for rows in usable.values()]
    if seen := [str(replace(period, zone=pool.zone)) for period in policy.seen if any(map(period.overlaps, traded))]:
        after = stamp(max(period.end for period in policy.seen) + DAY_NS, pool.zone)
        notify(
            f"These bars overlap the policy's training or validation dates ({'; '.join(seen)}), so the result is "
            f"not out of sample. Use --start {after:%Y-%m-%d} or later."
        )
    if not 0.8 < pool.bar_ns / policy.layout.bar_ns < 1.25:
        learned, given = map(show_length, (policy.layout.bar_ns, pool.bar_ns))
        notify(f"The policy was trained on bars of {learned}, and these are bars of {given}.")


def _open(policy: str) -> Policy:
    if not Path(policy).expanduser().exists():
        raise InputError(
            f"There is no policy {policy!r}.{suggest(policy, ALLOCATIONS)} "
            f"Give a run folder, {', '.join(ALLOCATIONS)} or column:NAME."
        )
    return load_policy(policy)
