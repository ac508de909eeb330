"""Checks that bars and settings fit each other, and packs them into the arrays that the step reads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from tradesim.compiler.jit import compiled, rule
from tradesim.engine import broker
from tradesim.engine.custom_reward import variant_paying
from tradesim.engine.legs import Plain
from tradesim.engine.reward import OWN, TERMS
from tradesim.engine.settings import DEFAULT_CAP, STOPS, VOUCHABLE, ContractSettings, MarketSettings
from tradesim.engine.types import Array, Bar, Event, Extra, Group, Rules, Slot, Variant, record_type
from tradesim.errors import InputError, notify, suggest
from tradesim.market.calendar import delisting_rows
from tradesim.market.feature_names import ACCOUNT_FEATURES
from tradesim.market.indicators import price_fraction, true_range
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS
from tradesim.market.schedule import rebalances
from tradesim.market.schedule_settings import Schedule
from tradesim.market.settings import DELISTED, OPEN_UNKNOWN
from tradesim.market.volatility import volatilities

BPS = 1e-4
ATR_BARS = 14
RESIZE_BAND = 0.2  # of the size that `vol_target` wants
BROKERS = Group.EVENTS | Group.TERMS
COMMON_TERMS = ("v6", "pnl")


def check_prices(panel: Panel, settings: MarketSettings, traded: range) -> None:
    low = panel.column("low")[traded.start : traded.stop]
    if traded.stop in panel.bounds and low[-1] == 0 and panel.column("close")[traded[-1]] == 0:
        low = low[:-1]  # a delisting that paid nothing
    if settings.sizing == "equity" and low.min() <= 0:
        row = int((low <= 0).argmax())
        cure = f"Use --sizing units (sizing='units'){' and no vol_target' * bool(settings.vol_target)}."
        raise InputError(
            f"The price falls to {low[row]:g} in {panel.describe_row(traded[row])}, so a position cannot be sized as "
            f"a share of equity. {'Leave that symbol or those dates out.' if settings.portfolio else cure}"
        )


def check_market(panel: Panel, settings: MarketSettings) -> None:
    for symbol in sorted(settings.per_symbol.keys() - set(panel.symbols)):
        # Not an error: one config, or one saved policy, may serve several files.
        lone = f" Their one symbol is {panel.symbols[0]!r}: use that name, or give the settings without per_symbol."
        hint = lone if len(panel.symbols) == 1 else suggest(symbol, panel.symbols)
        notify(f"per_symbol names {symbol!r}, which these bars lack, so its settings are not used.{hint}")
    known = (*VOUCHABLE, *panel.frame.columns)
    for name in sorted(set(settings.vouch or ()) - set(known)):
        notify(f"vouch names {name!r}, which is no check and no column, so it does nothing.{suggest(name, known)}")
    for symbol, rows in zip(panel.symbols, panel.slices(), strict=True):
        contract = settings.contract(symbol)
        if (contract.impact_bps or settings.max_volume_share) and not panel.column("volume")[rows].any():
            cure = (
                ("impact_bps", "Use slippage_bps instead.")
                if contract.impact_bps
                else ("max_volume_share", "Leave it out.")
            )
            raise InputError(f"{cure[0]} needs volume, and {symbol} has none. {cure[1]}")
        if contract.slippage_ticks and not contract.tick_size:
            raise InputError(f"slippage_ticks needs a tick_size, and {symbol} has none.")


def note_default_fee(panel: Panel, settings: MarketSettings) -> None:
    """`settings` must be as parsed from the user's own, since a copy no longer knows which of them were given."""
    if "fee_bps" in settings.model_fields_set:
        return
    for symbol, rows in zip(panel.symbols, panel.slices(), strict=True):
        contract = settings.contract(symbol)
        if (contract.fee_per_unit or contract.fee_fixed) and "fee_bps" not in settings.per_symbol.get(symbol, {}):
            name, price = "fee_per_unit" if contract.fee_per_unit else "fee_fixed", abs(panel.column("close")[rows][-1])
            notify(
                f"The default fee_bps of {contract.fee_bps:g} is charged on top of {name}: "
                f"{contract.fee_bps * BPS * price * contract.multiplier:,.2f} more for a unit of {symbol} "
                f"at {price:,g}. Use --fee-bps 0 if {name} is the whole fee."
            )
            return


def bar_table(panel: Panel) -> np.ndarray:
    bars = np.empty(len(panel), record_type(Bar))
    open_, high, low, close = (panel.column(name) for name in ("open", "high", "low", "close"))
    for rows in panel.slices():
        _pack(open_[rows], high[rows], low[rows], close[rows], bars[rows])
    # An order in a bar without an open fills at its close, and no exit may then use the range that came before.
    if OPEN_UNKNOWN in panel.frame:
        unknown = panel.column(OPEN_UNKNOWN) > 0
        bars["open"][unknown] = bars["high"][unknown] = bars["low"][unknown] = close[unknown]
    delistings = delisting_rows(panel)
    for name in ("vol", "scale"):  # against a close at or near 0, any range is immense
        bars[name][delistings] = bars[name][delistings - 1]
    return bars


def extra_table(panel: Panel, settings: MarketSettings) -> np.ndarray:
    contracts = [settings.contract(symbol) for symbol in panel.symbols]
    if not any(_has_extras(panel, settings, contract) for contract in contracts):
        return np.zeros(1, record_type(Extra))
    extras = np.zeros(len(panel), record_type(Extra))
    optional = panel.frame.reindex(columns=["spread_bps", "funding_rate"])
    extras["funding_rate"], rates = optional["funding_rate"].fillna(0), broker.yearly_rates(panel, settings)
    extras["room"] = settings.max_volume_share * panel.column("volume") if settings.max_volume_share else np.inf
    if any(broker.has_events(panel, settings, contract) for contract in contracts):
        broker.pack_events(panel, settings, extras)
    extras["events"][delisting_rows(panel)] |= Event.DELISTING
    extras["leverage"] = _leverage(volatilities(panel), settings) if settings.vol_target else 1
    if settings.portfolio and panel.calendar.fill_groups is not None:
        extras["moment"] = panel.calendar.fill_groups
    for contract, rows, zone in zip(contracts, panel.slices(), panel.zones, strict=True):
        extra, times, volume = extras[rows], panel.times[rows], pd.Series(panel.column("volume")[rows])
        extra["days"] = np.diff(times, prepend=times[0]) / DAY_NS
        extra["half_spread"] = optional["spread_bps"].iloc[rows].fillna(contract.spread_bps) * BPS / 2
        extra["volume"] = volume.where(volume > 0).ffill().fillna(np.inf)
        if broker.earns(panel, settings):
            extra["interest"] = broker.interest(rates.iloc[rows], times, settings)
        if contract.stop_atr or contract.take_profit_atr:
            high, low, close = (panel.column(name)[rows] for name in ("high", "low", "close"))
            _average_ranges(high, low, close, panel.halted[rows], extra)
        if contract.price_limit:
            extra["locked"] = broker.locks(panel, contract, rows, zone)
    return extras


def _leverage(volatility: np.ndarray, settings: MarketSettings) -> np.ndarray:
    """Prices that have stood still would want any size, and get the cap."""
    with np.errstate(divide="ignore"):
        leverage = np.nan_to_num(settings.vol_target / volatility, posinf=1e12)
    # In a portfolio the cap is on each share, or such a symbol would crowd the others out of `max_gross`.
    return leverage.clip(max=max(settings.leverage_cap, DEFAULT_CAP)) if settings.portfolio else leverage


def scale_by_leverage(bars: np.ndarray, extras: np.ndarray, settings: MarketSettings) -> None:
    """Rewards and the account's features count in ordinary moves of the position, which `vol_target` evens out."""
    leverage = np.minimum(
        extras["leverage"], math.inf if settings.portfolio else settings.leverage_cap * settings.position_scale
    )
    for name in ("vol", "scale"):
        bars[name] *= np.where(leverage > 0, leverage, 1)


def calendar_tables(
    panel: Panel, settings: MarketSettings, ready: list[int], patience: float
) -> tuple[np.ndarray, np.ndarray]:
    """`Market.rows` and `Market.slots`. Symbols can be held from the rows at which they are `ready`."""
    if not settings.portfolio:
        return np.zeros((1, 1), np.int32), np.zeros(1, record_type(Slot))
    rows = panel.calendar.latest_rows(panel, ready, patience)
    return rows, slot_table(panel, settings, rows)


def slot_table(panel: Panel, settings: MarketSettings, rows: np.ndarray) -> np.ndarray:
    """Return a portfolio's `Market.slots`, given its `Market.rows`."""
    slots = np.zeros(len(rows), record_type(Slot))
    slots["listed"] = np.count_nonzero(rows >= 0, axis=1).clip(min=1)
    if isinstance(settings.rebalance, str):
        slots["scheduled"] = rebalances(panel, Schedule.parse(settings.rebalance))
    if broker.earns(panel, settings):
        rates = broker.yearly_rates(panel, settings).groupby(panel.calendar.time_indices).mean()
        slots["interest"] = broker.interest(rates, panel.calendar.times, settings)
    return slots


def action_table(settings: MarketSettings) -> np.ndarray:
    positions = settings.positions
    return np.array(positions if settings.action_type == "discrete" else (min(positions), max(positions)))


def weight_table(settings: MarketSettings) -> np.ndarray:
    weights = settings.reward.plain() | {TERMS[OWN]: settings.own_reward is not None}
    return np.array([weights[term] for term in TERMS], np.float64)


def variant_of(rules: np.ndarray, account_features: Sequence[str], settings: MarketSettings) -> Variant:
    """The kernel for what is on. Each takes seconds to compile, so the rarer rules and terms come all together: with
    any of them on, the others are built in too, and cost a test of their bit. A broker's come together apart."""
    groups, terms = (int(np.bitwise_or.reduce(rules[name])) for name in ("groups", "terms"))
    common, own = _bits(term in COMMON_TERMS for term in TERMS) | terms & 2**OWN, settings.own_reward
    every = sum(Group) - BROKERS * (not groups & BROKERS)
    groups, terms = (every, 2 ** len(TERMS) - 1) if groups or terms & ~common else (0, common)
    features = _bits(name in account_features for name in ACCOUNT_FEATURES)
    kind = variant_paying(own) if own else Variant if groups else Plain
    return kind(groups, terms, features, int(settings.portfolio), 1 + int(own[-8:], 16) if own else 0)


def _bits(flags: Iterable[Any]) -> int:
    return sum(2**at for at, flag in enumerate(flags) if flag)


def rule_table(panel: Panel, settings: MarketSettings) -> np.ndarray:
    halts = np.logical_or.reduceat(broker.closed(panel, settings), panel.bounds[:-1])
    symbols = zip(map(settings.contract, panel.symbols), panel.slices(), halts, strict=True)
    return np.array([_rules(panel, settings, *symbol) for symbol in symbols], record_type(Rules))


def _has_extras(panel: Panel, settings: MarketSettings, contract: ContractSettings) -> bool:
    columns = "spread_bps" in panel.frame or "funding_rate" in panel.frame or settings.vol_target is not None
    costs = bool(contract.impact_bps or contract.borrow_bps_per_day or contract.interest_bps_per_day)
    staggered = settings.portfolio and panel.calendar.fill_groups is not None
    stops_at_delistings = DELISTED in panel.frame and _has_exits(contract)
    brokers = broker.has_events(panel, settings, contract) or broker.has_terms(panel, settings, contract)
    return columns or costs or staggered or stops_at_delistings or brokers


def _has_exits(contract: ContractSettings) -> bool:
    return any(getattr(contract, name) for name in (*STOPS, "maintenance_margin"))


def _rules(panel: Panel, settings: MarketSettings, contract: ContractSettings, rows: slice, has_halts: bool) -> Rules:
    groups = {
        Group.EXITS: _has_exits(contract) or settings.max_drawdown,
        Group.EXTRAS: _has_extras(panel, settings, contract),
        Group.HALTS: has_halts,
        Group.RESIZES: settings.leverage_cap < math.inf,
        Group.EVENTS: broker.has_events(panel, settings, contract),
        Group.TERMS: broker.has_terms(panel, settings, contract),
        Group.FLAT_FEES: contract.fee_fixed or contract.fee_min,
    }
    most_weight = min(settings.max_weight or math.inf, settings.leverage_cap)
    return Rules(
        cash=settings.cash,
        fee_rate=contract.fee_bps * BPS,
        fee_per_unit=contract.fee_per_unit,
        fee_fixed=contract.fee_fixed,
        fee_min=contract.fee_min or -math.inf,
        maker_rate=(contract.fee_bps if contract.maker_fee_bps is None else contract.maker_fee_bps) * BPS,
        half_spread=contract.spread_bps * BPS / 2,
        slippage=contract.slippage_bps * BPS,
        slippage_points=contract.slippage_ticks * (contract.tick_size or 0.0),
        impact=contract.impact_bps * BPS,
        borrow_rate=contract.borrow_bps_per_day * BPS,
        interest_rate=contract.interest_bps_per_day * BPS,
        multiplier=contract.multiplier,
        lot_size=contract.lot_size or 0.0,
        tick_size=contract.tick_size or 0.0,
        no_trade_band=settings.no_trade_band,
        stop_loss=contract.stop_loss or 0.0,
        take_profit=contract.take_profit or 0.0,
        trailing_stop=contract.trailing_stop or 0.0,
        stop_atr=contract.stop_atr or 0.0,
        take_profit_atr=contract.take_profit_atr or 0.0,
        limit=-1.0 if settings.limit_bps is None else settings.limit_bps * BPS,
        strict_tick=-1.0,
        maintenance_margin=contract.maintenance_margin,
        lowest_share=1 - settings.max_drawdown + 1e-12 if settings.max_drawdown else 0.0,
        max_leverage=settings.leverage_cap,
        resize_band=RESIZE_BAND if settings.vol_target and not settings.portfolio else math.inf,
        max_gross=settings.max_gross,
        least_weight=0.0 if settings.long_only else -most_weight,
        most_weight=most_weight,
        loss_aversion=settings.loss_aversion,
        position_scale=settings.position_scale,
        groups=sum(group for group, on in groups.items() if on),
        terms=_bits(weight_table(settings) != 0),
        cash_account=settings.cash_account,
        funded=settings.cash_account or not (broker.earns(panel, settings) and broker.is_future(panel, contract, rows)),
        sized_in_units=settings.sizing == "units",
        sized_by_risk=settings.sized_by_risk,
        rebalance_bars=2**62 if isinstance(settings.rebalance, str) else settings.rebalance,
        continuous=settings.action_type == "continuous",
        window=settings.window,
        episode_bars=settings.episode_bars,
    )


@rule
def _next_atr(atr: float, count: int, t: int, high: Array, low: Array, close: Array) -> float:
    """Return the ATR at bar `t`, from the ATR over `count` bars before it."""
    share = 1.0 / ATR_BARS if count >= ATR_BARS else 1.0 / (count + 1)  # a plain mean, then Wilder's smoothing
    return atr * (1.0 - share) + true_range(high[t], low[t], close[max(t - 1, 0)]) * share


@compiled(_nrt=False)
def _average_ranges(high: Array, low: Array, close: Array, halted: Array, extras: Array) -> None:
    """Write the ATR that stops are set by. Halts are left out, or a long one would shrink the stops to nothing."""
    atr = 0.0
    count = 0
    for t in range(close.size):
        if not halted[t]:
            atr = _next_atr(atr, count, t, high, low, close)
            count += 1
        extras[t].atr = atr


@compiled(_nrt=False)
def _pack(open_: Array, high: Array, low: Array, close: Array, bars: Array) -> None:
    atr = 0.0
    for t in range(close.size):
        atr, bar = _next_atr(atr, t, t, high, low, close), bars[t]
        bar.open, bar.high, bar.low, bar.close = open_[t], high[t], low[t], close[t]
        bar.vol = bar.scale = price_fraction(atr, close[t])
