"""`backtest`: any kind of policy, through the same step as training."""

from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from tradesim.engine.packing import note_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, notify, suggest
from tradesim.evaluation.baselines import BASELINES, Baseline
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.result import BacktestResult
from tradesim.evaluation.settings import BacktestSettings
from tradesim.evaluation.targets import from_array, from_column
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.pool import Pool, Source
from tradesim.market.resample import show_length
from tradesim.policies.actor import Actor, Function, Targets
from tradesim.policies.policy import Policy, load_policy

LARGE_ORDER = 0.1  # of the bar's volume
LARGE_LEVERAGE = 10
TINY_POSITION = 0.05  # of equity


def backtest(bars: Source = None, policy: Any = "buy-and-hold", **settings: Any) -> BacktestResult:
    """Run a policy over bars (a path or a DataFrame; the sample by default), one unbroken episode a symbol.

    `policy` is a run folder, "flat", "buy-and-hold", "momentum", "trend", "random", "column:NAME", an array with
    one target for each bar, or a function from an observation to an action. A saved policy brings its own market
    settings, which `settings` override. `start` and `end` limit the dates traded; earlier bars warm features up.
    """
    return backtest_with(bars, policy, settings)


def backtest_with(bars: Source, policy: Any, settings: dict[str, Any]) -> BacktestResult:
    named = policy if isinstance(policy, str) else ""
    if isinstance(policy, str | PathLike) and named not in BASELINES and not named.startswith("column:"):
        policy = _open(fspath(policy))
    saved = policy.defaults_under(settings) if isinstance(policy, Policy) else {}
    chosen = BacktestSettings.parse(saved, settings)
    period = Period.of(chosen)

    actor: Actor
    if named in BASELINES:
        simulation, actor = Simulation.build(Pool.read(bars, chosen), chosen, None), Baseline(named, chosen.seed)
    elif isinstance(policy, Policy):
        policy.check_fits(chosen)
        simulation, actor = Simulation.build(Pool.read(bars, chosen), chosen, policy.layout), policy
    elif callable(policy):
        simulation, actor = Simulation.observed(Pool.read(bars, chosen), chosen), Function(policy)
    else:
        pool, targets = from_column(bars, chosen, named[7:]) if named else from_array(bars, chosen, policy)
        simulation, actor = Simulation.build(pool, chosen, None), Targets(targets, named[7:] or "targets")

    usable = simulation.require(period)
    note_default_fee(simulation.pool, chosen)
    simulation.note_halts(usable)
    if isinstance(policy, Policy):
        warn_of_misuse(policy, simulation.pool, usable)
    return evaluate(simulation, usable, actor)


def evaluate(simulation: Simulation, usable: dict[int, range], actor: Actor, quiet: bool = False) -> BacktestResult:
    replays = [Replay(simulation, symbol, rows).run(actor) for symbol, rows in usable.items()]
    return BacktestResult(replays) if quiet else result_with_warnings(replays)


def result_with_warnings(replays: list[Replay]) -> BacktestResult:
    for replay in replays:
        _warn_of_trouble(replay)
    _warn_of_forecasts(replays)
    return BacktestResult(replays)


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


def _warn_of_trouble(replay: Replay) -> None:
    if replay.ended:
        cause = "was ruined" if replay.tape.equity[-1] == 0 else "reached max_drawdown"
        notify(f"The account {cause} in {replay.simulation.pool.describe_row(replay.rows[replay.ended])}.")
    entries = replay.entries
    if replay.rules.impact:
        shares = (
            np.abs(entries["units"]) / replay.simulation.market.extras["volume"][replay.rows[0] + entries["step"] - 1]
        )
        if large := np.count_nonzero(shares > LARGE_ORDER):
            notify(
                f"{large:,} of {len(shares):,} orders in {replay.name} exceed {LARGE_ORDER:.0%} of the bar's volume "
                f"(the largest is {shares.max():,.0%}). The square-root impact model is a guess at that size."
            )
    settings, largest = replay.simulation.settings, np.abs(entries["target"]).max(initial=0)
    if settings.sizing == "equity" and largest > max(settings.largest_position, LARGE_LEVERAGE):
        notify(f"Targets in {replay.name} reach {largest:,.4g} times equity. If they count units, use --sizing units.")
    if len(entries) and not entries["units"].any() and replay.rules.lot_size:
        notify(f"Every order in {replay.name} was smaller than lot_size, so nothing was traded. Raise cash.")


def _warn_of_forecasts(replays: list[Replay]) -> None:
    """A predicted return is a small number that changes at every bar."""
    if replays[0].script is None or replays[0].simulation.settings.sizing != "equity":
        return
    sizes = np.abs(np.concatenate([replay.tape.decisions[-1000:] for replay in replays[:20]]))
    sizes = sizes[sizes > 0]
    if len(np.unique(sizes)) > max(len(sizes) / 20, 3) and np.quantile(sizes, 0.9) < TINY_POSITION:
        notify(
            f"The targets are tiny: the usual position is {np.median(sizes):.2%} of equity. A target is a position, "
            "not a forecast. Trade a forecast's sign, or scale it so that 1 is fully invested."
        )


def _open(policy: str) -> Policy:
    if not Path(policy).expanduser().exists():
        raise InputError(
            f"There is no policy {policy!r}.{suggest(policy, BASELINES)} "
            f"Give a run folder, {', '.join(BASELINES)} or column:NAME."
        )
    return load_policy(policy)
