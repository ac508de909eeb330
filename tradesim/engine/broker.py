"""Packs what a broker's terms need of each bar: its events, its real price, and the interest that cash earns."""

import numpy as np
import pandas as pd

from tradesim.engine.settings import MAX_RATE, ContractSettings, MarketSettings
from tradesim.engine.types import Event
from tradesim.errors import InputError, suggest
from tradesim.market.adjustment import EVENT_COLUMNS, rolls
from tradesim.market.calendar import check_daily_overlap, delisting_rows
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, YEAR_NS, wall_clock
from tradesim.market.settings import CONTRACT_ID, DIVIDEND, OPEN_UNKNOWN, REAL_CLOSE

LIMIT_ROUNDING = 0.05  # of `price_limit`: an exchange rounds the limit price to a tick, so a move can fall just short


def has_events(panel: Panel, settings: MarketSettings, contract: ContractSettings) -> bool:
    """With only an adjusted close, and nothing that counts units, adjusted prices serve as well as real ones."""
    counts = contract.fee_per_unit or contract.lot_size or contract.tick_size or settings.sizing == "units"
    stated = any(name in panel.frame for name in EVENT_COLUMNS)
    return bool(settings.flat_overnight or stated or (counts and REAL_CLOSE in panel.frame))


def has_terms(panel: Panel, settings: MarketSettings, contract: ContractSettings) -> bool:
    own = contract.fee_min, contract.slippage_ticks, contract.stop_atr, contract.take_profit_atr, contract.price_limit
    shared = settings.limit_bps is not None, settings.max_volume_share, settings.cash_account, earns(panel, settings)
    return any(own + shared)


def earns(panel: Panel, settings: MarketSettings) -> bool:
    return bool(settings.risk_free) or settings.rate_column in panel.frame


def is_future(panel: Panel, contract: ContractSettings, rows: slice) -> bool:
    if contract.futures is not None:
        return contract.futures
    marks = (name for name in (CONTRACT_ID, "funding_rate") if name in panel.frame)
    return contract.multiplier != 1 or any(panel.frame[name].iloc[rows].notna().any() for name in marks)


def _without_a_price(panel: Panel) -> np.ndarray:
    """Return the delistings' rows in which orders would fill at a price of 0."""
    rows = delisting_rows(panel)
    prices = panel.column("open")[rows]
    if OPEN_UNKNOWN in panel.frame:
        prices = np.where(panel.frame[OPEN_UNKNOWN].iloc[rows] > 0, panel.column("close")[rows], prices)
    return rows[prices == 0]


def locks(panel: Panel, contract: ContractSettings, rows: slice, zone: str | None) -> np.ndarray:
    """Return 1 for each of a symbol's bars that stands at its upper limit, −1 at its lower, and otherwise 0.

    The limits are measured from the last close of the day before, which for daily bars is the bar before.
    """
    assert contract.price_limit
    high, low, close = (panel.column(name)[rows] for name in ("high", "low", "close"))
    days = np.arange(len(close)) if panel.is_daily else wall_clock(panel.times[rows], zone) // DAY_NS
    before = np.maximum.accumulate(days).searchsorted(days) - 1
    reference = np.where(before >= 0, close[before], np.nan)
    limit = contract.price_limit * np.abs(reference)
    rounding = np.clip((contract.tick_size or 0) * panel.factors[rows], LIMIT_ROUNDING * limit, limit / 2)
    has_one_price = high == low
    if OPEN_UNKNOWN in panel.frame:  # orders fill at the close
        has_one_price |= panel.frame[OPEN_UNKNOWN].iloc[rows].to_numpy() > 0
    move = close - reference
    return np.where(has_one_price & (np.abs(move) > limit - rounding), np.sign(move), 0)


def closed(panel: Panel, settings: MarketSettings) -> np.ndarray:
    """The rows in which nothing fills."""
    halted = panel.halted if settings.halts else np.zeros(len(panel), bool)
    if settings.sizing == "equity" and len(worthless := _without_a_price(panel)):
        halted = halted.copy()
        halted[worthless] = True
    return halted | panel.sessions(settings).outside if settings.has_hours else halted


def pack_events(panel: Panel, settings: MarketSettings, extras: np.ndarray) -> None:
    rolled, factors = rolls(panel.frame), panel.factors
    dividends = np.nan_to_num(panel.column(DIVIDEND)) if DIVIDEND in panel.frame else np.zeros(len(panel))
    shares = np.divide(dividends, np.roll(panel.column("close"), 1), out=np.zeros(len(panel)), where=dividends != 0)
    extras["factor"], extras["kept"] = factors, np.where(rolled, np.roll(factors, 1) / factors, 1 / (1 + shares))
    extras["events"] = Event.DIVIDEND * (dividends != 0) + Event.ROLL * rolled
    if settings.flat_overnight:
        sessions = panel.sessions(settings)
        extras["events"] += Event.LAST * (~sessions.outside & (panel.times + panel.bar_ns >= sessions.ends))
        extras["events"] += Event.NEW_SESSION * (sessions.ends != np.roll(sessions.ends, 1))


def yearly_rates(panel: Panel, settings: MarketSettings) -> pd.Series:
    """At each row, and NaN where the column has yet to give one."""
    if (name := settings.rate_column) not in panel.frame:
        return pd.Series(np.nan, range(len(panel)))
    rates = pd.Series(panel.column(name))
    if (wrong := rates.abs() >= MAX_RATE).any():
        raise InputError(
            f"{name} is {rates[wrong.idxmax()]:g} in {panel.describe_row(int(wrong.idxmax()))}. Give the yearly rate "
            "as a fraction: 0.05 is 5%."
        )
    return rates.groupby(panel.frame["symbol"].array.codes).ffill()


def interest(rates: pd.Series, times: np.ndarray, settings: MarketSettings) -> np.ndarray:
    """Earned into each time, at the rate known at the one before."""
    rates = rates.ffill().fillna(0 if isinstance(settings.risk_free, str) else settings.risk_free or 0)
    return np.r_[0, np.expm1(np.log1p(rates.to_numpy()[:-1]) * np.diff(times) / YEAR_NS)]


def check_bars(panel: Panel, settings: MarketSettings) -> None:
    """What only all the bars can show, and a feed's latest few cannot."""
    if isinstance(name := settings.risk_free, str) and name not in panel.frame:
        raise InputError(
            f"risk_free names the column {name!r}, which these bars lack.{suggest(name, panel.frame.columns)}"
        )
    if settings.portfolio and panel.is_daily:
        check_daily_overlap(panel)
    if settings.has_hours and panel.is_daily:
        given = "session" if settings.session else "calendar"
        raise InputError(f"{given} needs bars shorter than a day, and these are daily or slower.")
    if settings.has_hours and panel.sessions(settings).outside.all():
        raise InputError("No bar opens within the session. Check its hours, and their timezone.")
