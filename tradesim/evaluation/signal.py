"""What a policy wants to hold from the next open: the decision that a backtest would make at the last close."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tradesim.backtesting.record import Record
from tradesim.backtesting.run import decide
from tradesim.backtesting.spans import AccountSpan, account_spans
from tradesim.engine.checks import check_universe, warn_of_blank_membership
from tradesim.engine.conditions import leverage
from tradesim.engine.notices import warn_of_empty_universe
from tradesim.engine.previews import limited_weights
from tradesim.engine.simulation import Simulation
from tradesim.engine.sizing import changes_target
from tradesim.errors import InputError, format_list, notify
from tradesim.evaluation.backtest import prepare, warn_of_misuse
from tradesim.market.calendar import delisting_rows
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import DAY_NS, Period, parse_time, period_numbers, stamp, trading_days
from tradesim.market.schedule import rebalances_every
from tradesim.policies.actor import Actor
from tradesim.policies.policy import Policy

MAX_MISSING_BARS = 10  # of a portfolio's last times, that a symbol may lack and still be held
WEEKEND_NS = 3 * DAY_NS  # with a holiday: how much later than its length the next daily bar may close
MIN_WEEKLY_NS = 6 * DAY_NS
DAYS_IN_WEEK = 7
MAX_DAYS_TO_NEXT_BAR = 31
MAX_NAMES = 8  # of symbols in one notice


class Signal(NamedTuple):
    """What to hold of one symbol from the next open."""

    target: float | None  # None between a portfolio's rebalances, when what is held is kept
    exposure: float | None  # the share of equity that the target stands for; None if it counts units
    held: float  # the target, or in a portfolio the weight, that is held at the last close


@dataclass(frozen=True)
class LatestBars:
    """A policy, and the bars up to the last close at which it is to decide."""

    simulation: Simulation
    actor: Actor
    period: Period
    usable: dict[int, range]  # the rows of each symbol that has enough bars

    @classmethod
    def read(cls, bars: Source, policy: Any, settings: dict[str, Any]) -> Self:
        """Read the arguments of `backtest`, leaving out any bar that has not closed."""
        simulation, actor, period = prepare(bars, policy, settings)
        simulation = simulation.with_patience(MAX_MISSING_BARS)
        panel = simulation.panel
        usable = _usable_rows(simulation, period)
        check_universe(panel, simulation.settings)
        simulation.check_limits()
        warn_of_blank_membership(panel, simulation.settings)
        if isinstance(actor, Policy):
            warn_of_misuse(actor, panel, {})
        lacking = [name for symbol, name in enumerate(panel.symbols) if symbol not in usable]
        if lacking:
            notify(f"There is no signal for {format_list(lacking, MAX_NAMES)}: too few bars.")
        return cls(simulation, actor, period, usable)

    @property
    def delisted(self) -> list[int]:
        """The symbols whose last bar is their delisting, so that they can no longer be held."""
        panel = self.simulation.panel
        symbols = (np.searchsorted(panel.bounds, delisting_rows(panel), "right") - 1).tolist()
        return [each for each in symbols if each in self.usable and self.usable[each].stop == panel.bounds[each + 1]]

    @property
    def last_times(self) -> dict[int, int]:
        """The time of each symbol's last bar, in nanoseconds."""
        return {symbol: int(self.simulation.panel.times[rows[-1]]) for symbol, rows in self.usable.items()}

    def due(self, span: AccountSpan) -> np.ndarray:
        """Return a boolean mask of the bars at which the account rebalances."""
        return _due(span, self.actor, self.period)

    def limited_weights(self, record: Record, decision: np.ndarray, held: np.ndarray) -> np.ndarray:
        """Return the weights that the decision at a record's last close orders. NaN keeps what is `held`."""
        if np.isnan(decision).all():
            rebalance = self.simulation.settings.rebalance
            notify(f"The last bar is no rebalance (rebalance = {rebalance}), so nothing is to be traded.")
        warn_of_empty_universe(self.simulation, record.rows[-1])
        return limited_weights(self.simulation, record.rows[-1], decision, held, state=record.vol_state).weights

    def stale_symbols(self) -> list[str]:
        """Return the symbols whose bars are out of date, and warn of them."""
        panel = self.simulation.panel
        return _stale_symbols(panel, {panel.symbols[symbol]: time for symbol, time in self.last_times.items()})


def signal(bars: Source, policy: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return what a policy wants to hold of each symbol from the next open, as a dict that JSON can hold.

    Four entries are dicts by symbol: `targets` (the wanted position), `exposures` (that position as a share of equity),
    `held` (the position at the last close) and `times` (the last bar's time). `stale` lists the symbols whose bars are
    out of date.
    """
    latest = LatestBars.read(bars, policy, settings)
    panel = latest.simulation.panel
    usable = latest.usable
    signals = _signals(latest)
    for symbol in latest.delisted:
        signals[symbol] = signals[symbol]._replace(target=0.0, exposure=0.0)

    def by_name(values: Iterable[Any]) -> dict[str, Any]:
        return dict(zip((panel.symbols[symbol] for symbol in usable), values, strict=True))

    return {
        "targets": by_name(signals[symbol].target for symbol in usable),
        "exposures": by_name(signals[symbol].exposure for symbol in usable),
        "held": by_name(signals[symbol].held for symbol in usable),
        "times": by_name(stamp(time, panel.zones[symbol]).isoformat() for symbol, time in latest.last_times.items()),
        "stale": latest.stale_symbols(),
    }


def _usable_rows(simulation: Simulation, period: Period) -> dict[int, range]:
    """Return each symbol's range of completed bars in the period, after the features' warm-up.

    A single bar is enough for a signal. Raise `InputError` if no symbol has one.
    """
    usable = {}
    for symbol, closed in _closed_rows(simulation, period).items():
        rows = range(max(closed.start, simulation.ready[symbol]), closed.stop)
        if rows:
            usable[symbol] = rows
    if not usable:
        simulation.require(period)  # It gives the cause, if the bars are too few in any case.
        raise InputError("Too few bars have closed to give a signal.")
    return usable


def _signals(latest: LatestBars) -> dict[int, Signal]:
    """Backtest the policy up to the last close, and return what it wants to hold next of each symbol."""
    signals: dict[int, Signal] = {}
    endings = []
    for span in account_spans(latest.simulation, latest.usable):
        record, decision = decide(span, latest.actor, latest.due(span))
        if latest.simulation.settings.portfolio:
            signals |= _portfolio_signals(latest, record, decision)
        else:
            signals |= _symbol_signal(record, decision)
        if record.ended:
            endings.append(span.describe(record.ended))
    if endings:
        notify(
            f"The account was ruined or reached max_drawdown in {endings[0]}, so it stays flat. Give a later --start."
        )
    return signals


def _due(span: AccountSpan, actor: Actor, period: Period) -> np.ndarray:
    """Return a boolean mask of the bars at which the account rebalances.

    An every-N-bars schedule is counted from a fixed date, such as the period's start. Counting from the first bar, as a
    backtest does, would move the schedule every day on a rolling window of data.
    """
    panel = span.simulation.panel
    bars_apart = span.simulation.settings.rebalance
    if not isinstance(bars_apart, int) or bars_apart <= 1:
        return span.due()
    first_rebalance = period.local(panel.zone).start
    if first_rebalance == Period.start:  # The user gave no start.
        first_rebalance = min((seen.start for seen in actor.seen), default=0)
    due = rebalances_every(panel, first_rebalance, bars_apart)
    return np.r_[True, due[span.rows.start + 1 : span.rows.stop]]


def _closed_rows(simulation: Simulation, period: Period) -> dict[int, range]:
    """Return each symbol's rows in the period, without a last bar that is still forming."""
    panel = simulation.panel
    now = time.time_ns()
    all_rows = {symbol: panel.rows(symbol, period) for symbol in range(len(panel.symbols))}
    if panel.is_daily and period.local(panel.zone).end <= now:  # The user says that the market had closed by then.
        return all_rows
    forming = [symbol for symbol, rows in all_rows.items() if rows and now < _closing_time(simulation, symbol, rows)]
    if not forming:
        return all_rows

    names = format_list([panel.symbols[symbol] for symbol in forming], MAX_NAMES)
    cure = " If the market has closed for the day, give its closing time as --end." if panel.is_daily else ""
    notify(f"The last bar of {names} has not closed yet, so it is left out.{cure}")
    if not simulation.settings.portfolio:
        return all_rows | {symbol: all_rows[symbol][:-1] for symbol in forming}

    # A portfolio decides only once all its symbols have closed.
    time_indices = panel.calendar.time_indices
    first_forming = min(time_indices[all_rows[symbol][-1]] for symbol in forming)
    return {
        symbol: rows[: time_indices[rows.start : rows.stop].searchsorted(first_forming)]
        for symbol, rows in all_rows.items()
    }


def _closing_time(simulation: Simulation, symbol: int, rows: range) -> int:
    """Return the latest time, in nanoseconds, at which the last of a symbol's bars in these rows can close."""
    panel = simulation.panel
    settings = simulation.settings
    full_length_end = int(panel.times[rows[-1]]) + panel.bar_ns
    if not panel.is_daily:
        session_end = int(panel.sessions(settings).ends[rows[-1]]) if settings.has_hours else 0
        return min(full_length_end, session_end) if session_end else full_length_end

    zone = panel.zones[symbol]
    days = trading_days(panel.times[rows.start : rows.stop], zone)
    trades_at_weekends = not np.is_busday(days[-DAYS_IN_WEEK:].astype("M8[D]")).all()
    if panel.bar_ns < MIN_WEEKLY_NS and trades_at_weekends:  # Such a market trades round the clock.
        return full_length_end
    coming_days = days[-1] + np.arange(MAX_DAYS_TO_NEXT_BAR + 1)
    periods = period_numbers(coming_days, panel.bar_ns)
    next_bar_day = coming_days[(periods > periods[0]).argmax()]
    return parse_time(np.datetime64(int(next_bar_day), "D"), "a date", zone)


def _symbol_signal(record: Record, decision: np.ndarray) -> dict[int, Signal]:
    """Return a single-symbol account's signal, keyed by symbol index.

    If the new decision is within `no_trade_band` of the current target, the signal keeps the current target.
    """
    simulation = record.simulation
    rules = record.rules
    held = float(record.fills["target"][-1]) if len(record.fills) else 0.0
    target = float(decision) if changes_target(float(decision), held, rules.no_trade_band) else held
    exposure = None
    if not rules.sized_in_units:
        size = target * leverage(simulation.variant, simulation.market, rules, record.rows[-1])
        exposure = float(np.clip(size, -rules.max_leverage, rules.max_leverage))
    return {record.symbol: Signal(target, exposure, held)}


def _portfolio_signals(latest: LatestBars, record: Record, decision: np.ndarray) -> dict[int, Signal]:
    """Return each portfolio symbol's signal, keyed by symbol index, with weights cut to the position limits."""
    held = record.weights()[-1].tolist()
    weights = latest.limited_weights(record, decision, np.array(held)).tolist()
    targets = [None if np.isnan(weight) else weight for weight in weights]
    return {symbol: Signal(target, target, held[symbol]) for symbol, target in enumerate(targets)}


def _stale_symbols(panel: Panel, last_times: dict[str, int]) -> list[str]:
    """Return the symbols whose last bar is so old that another should have closed since, and warn of them."""
    now = time.time_ns()
    max_age = 2 * panel.bar_ns + (WEEKEND_NS if panel.is_daily else 0)
    stale = [name for name, last_time in last_times.items() if now - last_time > max_age]
    if stale:
        newest = max(last_times[name] for name in stale)
        days = (now - newest) / DAY_NS
        age = f"{days:,.0f} days" if days >= 2 else f"{24 * days:.1f} hours"
        notify(
            f"The signal of {format_list(stale, MAX_NAMES)} is stale: it rests on the bar at "
            f"{stamp(newest, panel.zone):%Y-%m-%d %H:%M}, {age} ago. Unless the market has been shut since, "
            "the open that it is for has passed."
        )
    return stale
