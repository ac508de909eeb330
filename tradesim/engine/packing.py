"""Converts bars and settings into the arrays of a `Market`, which the compiled simulator reads."""

import math
from collections.abc import Iterable

import numpy as np

from tradesim.compiler.jit import compiled, rule
from tradesim.engine import broker_terms
from tradesim.engine.contract_settings import STOPS, ContractSettings
from tradesim.engine.reward import CUSTOM_TERM, TERMS
from tradesim.engine.settings import BPS, DEFAULT_CAP, MarketSettings
from tradesim.engine.types import Array, Bar, BarExtras, CalendarTime, Event, Group, Rules, record_type
from tradesim.market.calendar import delisting_rows
from tradesim.market.indicators import price_fraction, true_range
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS
from tradesim.market.schedule import rebalances
from tradesim.market.schedule_settings import Schedule
from tradesim.market.settings import DELISTED, OPEN_UNKNOWN
from tradesim.market.volatility import volatilities

ATR_BARS = 14
RESIZE_BAND = 0.2  # as a share of the size that `vol_target` wants
MAX_WANTED_LEVERAGE = 1e12  # keeps the arithmetic finite for prices that stand still, until `max_leverage` cuts it
DRAWDOWN_TOLERANCE = 1e-12  # so that a drawdown of exactly `max_drawdown` counts, despite rounding


def bar_table(panel: Panel) -> np.ndarray:
    """Return a structured array with the open, high, low, close and volatility of each of the panel's bars."""
    bars = np.empty(len(panel), record_type(Bar))
    open_, high, low, close = (panel.column(name) for name in ("open", "high", "low", "close"))
    for rows in panel.slices():
        _pack_bars(open_[rows], high[rows], low[rows], close[rows], bars[rows])
    # An order in a bar without an open fills at its close, and no exit may then use the range that came before.
    if OPEN_UNKNOWN in panel.frame:
        unknown = panel.column(OPEN_UNKNOWN) > 0
        for name in ("open", "high", "low"):
            bars[name][unknown] = close[unknown]
    delistings = delisting_rows(panel)
    for name in ("vol", "scale"):  # against a close at or near 0, any range is immense
        bars[name][delistings] = bars[name][delistings - 1]
    return bars


def extra_table(panel: Panel, settings: MarketSettings) -> np.ndarray:
    """Return a `BarExtras` record (spread, funding and so on) for each bar, or one dummy if none is needed."""
    contracts = [settings.contract(symbol) for symbol in panel.symbols]
    distinct = {id(contract): contract for contract in contracts}.values()  # Most symbols share one.
    if not any(_has_extras(panel, settings, contract) for contract in distinct):
        return np.zeros(1, record_type(BarExtras))

    extras = np.zeros(len(panel), record_type(BarExtras))
    rates = broker_terms.yearly_rates(panel, settings) if broker_terms.earns_interest(panel, settings) else None
    spreads_bps = panel.column("spread_bps") if "spread_bps" in panel.frame else np.broadcast_to(np.nan, len(panel))
    if "funding_rate" in panel.frame:
        extras["funding_rate"] = panel.frame["funding_rate"].fillna(0)
    extras["volume_cap"] = settings.max_volume_share * panel.column("volume") if settings.max_volume_share else np.inf
    if settings.limit_bps is not None:  # A resting order cannot fill more than the bar's whole volume.
        extras["volume_cap"] = np.minimum(extras["volume_cap"], _latest_volumes(panel))
    if any(broker_terms.has_events(panel, settings, contract) for contract in distinct):
        broker_terms.pack_events(panel, settings, extras)
    extras["events"][delisting_rows(panel)] |= Event.DELISTING
    extras["leverage"] = _target_leverage(volatilities(panel), settings) if settings.vol_target else 1
    if _is_staggered(panel, settings):
        extras["moment"] = panel.calendar.fill_groups

    for contract, rows, zone in zip(contracts, panel.slices(), panel.zones, strict=True):
        symbol_extras = extras[rows]
        times = panel.times[rows]
        spread_bps = np.where(np.isnan(spreads_bps[rows]), contract.spread_bps, spreads_bps[rows])
        symbol_extras["days"] = np.diff(times, prepend=times[0]) / DAY_NS
        symbol_extras["half_spread"] = spread_bps * BPS / 2
        if rates is not None:
            symbol_extras["interest"] = broker_terms.interest_per_bar(rates.iloc[rows], times, settings)
        if contract.stop_atr or contract.take_profit_atr:
            high, low, close = (panel.column(name)[rows] for name in ("high", "low", "close"))
            _pack_stop_atr(high, low, close, panel.halted[rows], symbol_extras)
        if contract.price_limit:
            symbol_extras["locked"] = broker_terms.price_locks(panel, contract, rows, zone)
    return extras


def volume_table(panel: Panel, settings: MarketSettings) -> np.ndarray:
    """Return the volume by which market impact is measured at each bar, or one dummy if no symbol has impact."""
    return _latest_volumes(panel) if settings.has_impact else np.full(1, np.inf)


def _latest_volumes(panel: Panel) -> np.ndarray:
    """Return each bar's volume or, if it has none, its symbol's latest volume. That is infinite before there is one."""
    volume = panel.column("volume")
    latest = np.where(volume > 0, volume, np.inf)
    for rows in panel.slices():
        has_volume = volume[rows] > 0
        if not has_volume.all():
            latest[rows] = latest[rows][np.maximum.accumulate(np.arange(len(has_volume)) * has_volume)]
    return latest


def _target_leverage(volatility: np.ndarray, settings: MarketSettings) -> np.ndarray:
    """Return the leverage that brings each yearly volatility to `vol_target`, or 0 where there is no estimate yet."""
    with np.errstate(divide="ignore"):
        leverage = np.nan_to_num(settings.vol_target / volatility, posinf=MAX_WANTED_LEVERAGE)
    # In a portfolio the cap is on each share, or a very calm symbol would crowd the others out of `max_gross`.
    return leverage.clip(max=max(settings.leverage_cap, DEFAULT_CAP)) if settings.portfolio else leverage


def scale_by_leverage(bars: np.ndarray, extras: np.ndarray, settings: MarketSettings) -> None:
    """Multiply each bar's volatility (ATR over close) by the leverage that `vol_target` applies, in place.

    Rewards and account features are divided by this volatility, so it must be that of the leveraged position, and not
    that of the price.
    """
    cap = math.inf if settings.portfolio else settings.leverage_cap * settings.position_scale
    leverage = np.minimum(extras["leverage"], cap)
    for name in ("vol", "scale"):
        bars[name] *= np.where(leverage > 0, leverage, 1)


def latest_rows(panel: Panel, settings: MarketSettings, ready: list[int], patience: float) -> np.ndarray:
    """Return a portfolio's (times, symbols) table of each symbol's latest bar, or a dummy without a portfolio.

    A symbol can be held from its row in `ready`, and counts as delisted once its data ends more than `patience` bars
    early. The table has −1 while it cannot be held.
    """
    return panel.calendar.latest_rows(panel, ready, patience) if settings.portfolio else np.zeros((1, 1), np.int32)


def calendar_table(panel: Panel, settings: MarketSettings, members: np.ndarray) -> np.ndarray:
    """Return the number of listed symbols, the rebalance flag and the interest at each of a portfolio's timestamps.

    `members` says which symbols can be held at each timestamp. Without a portfolio, the result is a dummy.
    """
    calendar = np.zeros(len(members), record_type(CalendarTime))
    if not settings.portfolio:
        return calendar
    calendar["listed"] = np.count_nonzero(members, axis=1).clip(min=1)
    if isinstance(settings.rebalance, str):
        calendar["scheduled"] = rebalances(panel, Schedule.parse(settings.rebalance))
    if broker_terms.earns_interest(panel, settings):
        rates = broker_terms.yearly_rates(panel, settings).groupby(panel.calendar.time_indices).mean()
        calendar["interest"] = broker_terms.interest_per_bar(rates, panel.calendar.times, settings)
    return calendar


def action_table(settings: MarketSettings) -> np.ndarray:
    """Return the target position of each discrete action, or the lowest and highest target of a continuous one."""
    positions = settings.positions
    return np.array(positions if settings.action_type == "discrete" else (min(positions), max(positions)))


def reward_tables(settings: MarketSettings) -> dict[str, np.ndarray]:
    """Return a dict of the reward terms' weights (`reward_weights`) and a bitmask of nonzero ones (`reward_terms`).

    The user's `reward_fn`, if there is one, has a weight of 1.
    """
    by_name = settings.reward.plain() | {TERMS[CUSTOM_TERM]: settings.custom_reward is not None}
    weights = np.array([by_name[term] for term in TERMS], np.float64)
    return {"reward_weights": weights, "reward_terms": np.array([bits(weights != 0)], np.int64)}


def bits(flags: Iterable[object]) -> int:
    """Return the integer that has a bit set for each true flag, starting from the lowest bit."""
    return sum(2**bit for bit, flag in enumerate(flags) if flag)


def rule_table(panel: Panel, settings: MarketSettings) -> np.ndarray:
    """Return each symbol's trading settings, such as fees, stops and limits, as an array of `Rules` records."""
    halts = np.logical_or.reduceat(broker_terms.untradable_rows(panel, settings), panel.bounds[:-1])
    earns_interest = broker_terms.earns_interest(panel, settings)
    rules: list[Rules] = []
    places: dict[tuple[str | None, bool, bool], int] = {}  # Symbols that are alike share one place in `rules`.
    chosen = []
    for symbol, rows, has_halts in zip(panel.symbols, panel.slices(), halts.tolist(), strict=True):
        contract = settings.contract(symbol)
        leaves_cash_free = earns_interest and broker_terms.is_future(panel, contract, rows)
        kind = (None if contract is settings else symbol, has_halts, leaves_cash_free)
        if kind not in places:
            places[kind] = len(rules)
            rules.append(_symbol_rules(panel, settings, contract, has_halts, leaves_cash_free))
        chosen.append(places[kind])
    return np.array(rules, record_type(Rules))[chosen]


def _is_staggered(panel: Panel, settings: MarketSettings) -> bool:
    """Return whether this is a portfolio whose symbols' orders do not all fill at the same moment."""
    return settings.portfolio and panel.calendar.fill_groups is not None


def _has_extras(panel: Panel, settings: MarketSettings, contract: ContractSettings) -> bool:
    """Return whether a symbol needs the optional per-bar data in `BarExtras`, such as spreads or funding."""
    return bool(
        "spread_bps" in panel.frame
        or "funding_rate" in panel.frame
        or settings.vol_target
        or contract.borrow_bps_per_day
        or contract.interest_bps_per_day
        or _is_staggered(panel, settings)
        or (DELISTED in panel.frame and _has_exits(contract))
        or broker_terms.has_events(panel, settings, contract)
        or broker_terms.has_broker_terms(panel, settings, contract)
    )


def _has_exits(contract: ContractSettings) -> bool:
    return any(getattr(contract, name) for name in (*STOPS, "maintenance_margin"))


def _groups(panel: Panel, settings: MarketSettings, contract: ContractSettings, has_halts: bool) -> int:
    """Return a bitmask of the optional features that one symbol uses, such as stops, trading halts or fixed fees."""
    is_on = {
        Group.EXITS: _has_exits(contract) or settings.max_drawdown,
        Group.EXTRAS: _has_extras(panel, settings, contract),
        Group.HALTS: has_halts,
        Group.RESIZES: settings.leverage_cap < math.inf,
        Group.EVENTS: broker_terms.has_events(panel, settings, contract),
        Group.BROKER: broker_terms.has_broker_terms(panel, settings, contract),
        Group.FLAT_FEES: contract.fee_fixed or contract.fee_min,
    }
    return sum(group for group, on in is_on.items() if on)


def _symbol_rules(
    panel: Panel, settings: MarketSettings, contract: ContractSettings, has_halts: bool, leaves_cash_free: bool
) -> Rules:
    """Return one symbol's fees, stops and position limits as a record of plain numbers, for the compiled simulator."""
    min_weight, max_weight = settings.weight_bounds(contract)
    maker_fee_bps = contract.fee_bps if contract.maker_fee_bps is None else contract.maker_fee_bps
    return Rules(
        cash=settings.cash,
        fee_rate=contract.fee_bps * BPS,
        fee_per_unit=contract.fee_per_unit,
        fee_fixed=contract.fee_fixed,
        fee_min=contract.fee_min or -math.inf,
        maker_rate=maker_fee_bps * BPS,
        half_spread=contract.spread_bps * BPS / 2,
        slippage=contract.slippage_bps * BPS,
        slippage_points=contract.slippage_ticks * (contract.tick_size or 0.0),
        impact=contract.impact_bps * BPS,
        borrow_rate=contract.borrow_bps_per_day * BPS,
        interest_rate=contract.interest_bps_per_day * BPS,
        multiplier=contract.multiplier,
        lot_size=contract.lot_size or 0.0,
        tick_size=contract.tick_size or 0.0,
        no_trade_band=0.0 if settings.max_turnover else settings.no_trade_band,  # That limit applies the band itself.
        stop_loss=contract.stop_loss or 0.0,
        take_profit=contract.take_profit or 0.0,
        trailing_stop=contract.trailing_stop or 0.0,
        stop_atr=contract.stop_atr or 0.0,
        take_profit_atr=contract.take_profit_atr or 0.0,
        limit_offset=(settings.limit_bps or 0.0) * BPS,
        strict_tick=0.0,
        maintenance_margin=contract.maintenance_margin,
        min_equity_share=1 - settings.max_drawdown + DRAWDOWN_TOLERANCE if settings.max_drawdown else 0.0,
        max_leverage=settings.leverage_cap,
        resize_band=RESIZE_BAND if settings.vol_target and not settings.portfolio else math.inf,
        max_gross=settings.max_gross,
        min_weight=min_weight,
        max_weight=max_weight,
        loss_aversion=settings.loss_aversion,
        position_scale=settings.position_scale,
        groups=_groups(panel, settings, contract, has_halts),
        uses_limits=settings.limit_bps is not None,
        strict_limits=False,
        cash_account=settings.cash_account,
        funded=settings.cash_account or not leaves_cash_free,
        sized_in_units=settings.sizing == "units",
        sized_by_risk=settings.sized_by_risk,
        rebalance_bars=0 if isinstance(settings.rebalance, str) else settings.rebalance,
        continuous=settings.action_type == "continuous",
        window=settings.window,
        episode_bars=settings.episode_bars,
    )


@rule
def _next_atr(atr: float, count: int, row: int, high: Array, low: Array, close: Array) -> float:
    """Return the average true range at this row, given the average over the `count` bars before it."""
    share = 1.0 / ATR_BARS if count >= ATR_BARS else 1.0 / (count + 1)  # a plain mean, then Wilder's smoothing
    return atr * (1.0 - share) + true_range(high[row], low[row], close[max(row - 1, 0)]) * share


@compiled(_nrt=False)
def _pack_stop_atr(high: Array, low: Array, close: Array, halted: Array, extras: Array) -> None:
    """Write into `extras` each bar's ATR for ATR-based stops. Halted bars are skipped, as they would shrink it to 0."""
    atr = 0.0
    count = 0
    for row in range(close.size):
        if not halted[row]:
            atr = _next_atr(atr, count, row, high, low, close)
            count += 1
        extras[row].atr = atr


@compiled(_nrt=False)
def _pack_bars(open_: Array, high: Array, low: Array, close: Array, bars: Array) -> None:
    """Write one symbol's prices, and its volatility (ATR over close), into its `Bar` records."""
    atr = 0.0
    for row in range(close.size):
        atr = _next_atr(atr, row, row, high, low, close)
        bar = bars[row]
        bar.open = open_[row]
        bar.high = high[row]
        bar.low = low[row]
        bar.close = close[row]
        bar.vol = bar.scale = price_fraction(atr, close[row])
