"""What a policy wants to hold from the next open: the decision that a backtest would make at the last close."""

import time
from dataclasses import replace
from typing import Any

import numpy as np

from tradesim.backtesting.accounts import episode_over
from tradesim.backtesting.episode import Episode
from tradesim.backtesting.portfolio.replay import PortfolioReplay
from tradesim.backtesting.replay import Replay
from tradesim.engine.orders import changes_target, leverage
from tradesim.engine.packing import calendar_tables
from tradesim.engine.portfolio.weights import weights_of
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, format_list, notify
from tradesim.evaluation.backtest import prepare, warn_of_misuse
from tradesim.market.calendar import delisting_rows
from tradesim.market.panel import Source
from tradesim.market.periods import DAY_NS, Period, parse_time, period_numbers, stamp, trading_days
from tradesim.market.schedule import counted_from
from tradesim.policies.actor import Actor
from tradesim.policies.policy import Policy

PATIENCE = 10  # of a portfolio's last times, that a symbol may lack and still be held
WEEKEND_NS = 3 * DAY_NS  # with a holiday: how much later than its length the next daily bar may close

Signal = tuple[float | None, float | None, float]  # the target, the share of equity that it means, and what is held


def signal(bars: Source, policy: Any, settings: dict[str, Any]) -> dict[str, Any]:
    simulation, actor, period = prepare(bars, policy, settings)
    if simulation.settings.portfolio:  # a holiday or a late feed is no delisting
        latest, slots = calendar_tables(simulation.panel, simulation.settings, simulation.ready, PATIENCE)
        simulation = replace(simulation, market=simulation.market._replace(rows=latest, slots=slots))
    panel, signals, ended = simulation.panel, dict[int, Signal](), []
    ends = _closed_rows(simulation, period)
    usable = {
        s: rows for s, every in ends.items() if (rows := range(max(every.start, simulation.ready[s]), every.stop))
    }
    if not usable:
        simulation.require(period)
        raise InputError("Too few bars have closed to give a signal.")
    if isinstance(actor, Policy):
        warn_of_misuse(actor, panel, {})
    for account, rows in simulation.accounts(usable).items():
        episode = episode_over(simulation, account, rows)
        if isinstance(bars_apart := simulation.settings.rebalance, int) and bars_apart > 1:
            due = counted_from(panel, _first_rebalance(simulation, actor, period), bars_apart)
            episode.due = np.r_[True, due[rows.start + 1 : rows.stop]]
        decision = episode.decide(actor)
        signals |= _weights(episode, decision) if isinstance(episode, PortfolioReplay) else _target(episode, decision)
        ended += [episode.describe(episode.ended)] * bool(episode.ended)
    if ended:
        notify(f"The account was ruined or reached max_drawdown in {ended[0]}, so it stays flat. Give a later --start.")
    if lacking := [name for symbol, name in enumerate(panel.symbols) if symbol not in usable]:
        notify(f"There is no signal for {format_list(lacking, 8)}: too few bars.")

    for symbol in np.searchsorted(panel.bounds, delisting_rows(panel), "right") - 1:
        if symbol in usable and usable[symbol].stop == panel.bounds[symbol + 1]:  # it can no longer be held
            signals[symbol] = 0.0, 0.0, signals[symbol][-1]

    def each(values: Any) -> dict[str, Any]:
        return dict(zip((panel.symbols[symbol] for symbol in usable), values, strict=True))

    targets, exposures, held = zip(*(signals[symbol] for symbol in usable), strict=True)
    times = each(int(panel.times[rows[-1]]) for rows in usable.values())
    return {
        "targets": each(targets),
        "exposures": each(exposures),
        "held": each(held),
        "times": each(stamp(panel.times[rows[-1]], panel.zones[s]).isoformat() for s, rows in usable.items()),
        "stale": _stale(simulation, times),
    }


def _first_rebalance(simulation: Simulation, actor: Actor, period: Period) -> int:
    """Return the time that a number of bars between rebalances is counted from. It must not be the first bar's, which
    changes every day in a sliding window."""
    panel = simulation.panel
    start = period.local(panel.zone).start
    return min((seen.start for seen in actor.seen), default=0) if start == Period.start else start


def _closed_rows(simulation: Simulation, period: Period) -> dict[int, range]:
    """Return each symbol's rows in the period, without a last bar that is still forming."""
    panel, now = simulation.panel, time.time_ns()
    every = {symbol: panel.rows(symbol, period) for symbol in range(len(panel.symbols))}
    if panel.is_daily and period.local(panel.zone).end <= now:  # the user says that the market had closed by then
        return every
    forming = [symbol for symbol, rows in every.items() if rows and now < _closing_time(simulation, symbol, rows)]
    if not forming:
        return every
    cure = " If the market has closed for the day, give its closing time as --end." * panel.is_daily
    names = format_list([panel.symbols[symbol] for symbol in forming], 8)
    notify(f"The last bar of {names} has not closed yet, so it is left out.{cure}")
    if not simulation.settings.portfolio:
        return every | {symbol: every[symbol][:-1] for symbol in forming}
    slots = panel.calendar.time_indices  # a portfolio decides only once all its symbols have closed
    first_open = min(slots[every[symbol][-1]] for symbol in forming)
    return {symbol: rows[: slots[rows.start : rows.stop].searchsorted(first_open)] for symbol, rows in every.items()}


def _closing_time(simulation: Simulation, symbol: int, rows: range) -> int:
    """Return the latest time at which the last of these bars can close."""
    panel, settings = simulation.panel, simulation.settings
    opened = int(panel.times[rows[-1]])
    if not panel.is_daily:
        session_end = int(panel.sessions(settings).ends[rows[-1]]) if settings.has_hours else 0
        return min(opened + panel.bar_ns, session_end or Period.end)
    zone = panel.zones[symbol]
    days = trading_days(panel.times[rows.start : rows.stop], zone)
    if panel.bar_ns < 6 * DAY_NS and not np.is_busday(days[-7:].astype("M8[D]")).all():  # it trades round the clock
        return opened + panel.bar_ns
    later = days[-1] + np.arange(32)
    slots = period_numbers(later, panel.bar_ns)
    next_bar = later[(slots > slots[0]).argmax()]
    return parse_time(np.datetime64(int(next_bar), "D"), "a date", zone)


def _target(episode: Episode, decision: np.ndarray) -> dict[int, Signal]:
    assert isinstance(episode, Replay)
    simulation, rules, held = episode.simulation, episode.rules, float(episode.per_bar("target")[-1])
    target = float(decision) if changes_target(float(decision), held, rules.no_trade_band) else held
    size = target * leverage(simulation.variant, simulation.market, rules, episode.rows[-1])
    exposure = None if rules.sized_in_units else float(np.clip(size, -rules.max_leverage, rules.max_leverage))
    return {episode.symbol: (target, exposure, held)}


def _weights(episode: PortfolioReplay, decision: np.ndarray) -> dict[int, Signal]:
    """Between rebalances there is no target, and what is held is kept."""
    simulation, held = episode.simulation, episode.weights()[-1].tolist()
    weights = weights_of(simulation.variant, simulation.market, episode.rows[-1], decision).tolist()
    if np.isnan(decision).all():
        notify(
            f"The last bar is no rebalance (rebalance = {simulation.settings.rebalance}), so nothing is to be traded."
        )
    wanted = [None if np.isnan(weight) else weight for weight in weights]
    return {symbol: (weight, weight, held[symbol]) for symbol, weight in enumerate(wanted)}


def _stale(simulation: Simulation, times: dict[str, int]) -> list[str]:
    panel, now = simulation.panel, time.time_ns()
    if stale := [name for name, last in times.items() if now > last + 2 * panel.bar_ns + WEEKEND_NS * panel.is_daily]:
        newest = max(times[name] for name in stale)
        when, days = stamp(newest, panel.zone), (now - newest) / DAY_NS
        age = f"{days:,.0f} days" if days >= 2 else f"{24 * days:.1f} hours"
        notify(
            f"The signal of {format_list(stale, 8)} is stale: it rests on the bar at {when:%Y-%m-%d %H:%M}, "
            f"{age} ago. Unless the market has been shut since, the open that it is for has passed."
        )
    return stale
