"""Packs what a broker's terms need of each bar: its events, its real price, and the interest that cash earns."""

import numpy as np
import pandas as pd

from tradesim.engine.settings import MOST_RATE, ContractSettings, MarketSettings
from tradesim.engine.tables import Event
from tradesim.errors import InputError, suggest
from tradesim.market.calendar import check_daily_overlap, delisting_rows
from tradesim.market.periods import DAY_NS, YEAR_NS, wall_clock
from tradesim.market.pool import Pool
from tradesim.market.restating import EVENTS, rolls
from tradesim.market.settings import CONTRACT_ID, DIVIDEND, OPEN_UNKNOWN, REAL_CLOSE

LIMIT_ROUNDING = 0.05  # of `price_limit`: an exchange rounds the limit price to a tick, so a move can fall just short


def has_events(pool: Pool, settings: MarketSettings, contract: ContractSettings) -> bool:
    """With only an adjusted close, and nothing that counts units, adjusted prices serve as well as real ones."""
    counts = contract.fee_per_unit or contract.lot_size or contract.tick_size or settings.sizing == "units"
    stated = any(name in pool.frame for name in EVENTS)
    return bool(settings.flat_overnight or stated or (counts and REAL_CLOSE in pool.frame))


def has_terms(pool: Pool, settings: MarketSettings, contract: ContractSettings) -> bool:
    own = contract.fee_min, contract.slippage_ticks, contract.stop_atr, contract.take_profit_atr, contract.price_limit
    shared = settings.limit_bps is not None, settings.max_volume_share, settings.cash_account, earns(pool, settings)
    return any(own + shared)


def earns(pool: Pool, settings: MarketSettings) -> bool:
    return bool(settings.risk_free) or settings.rate_column in pool.frame


def is_future(pool: Pool, contract: ContractSettings, rows: slice) -> bool:
    if contract.futures is not None:
        return contract.futures
    marks = (name for name in (CONTRACT_ID, "funding_rate") if name in pool.frame)
    return contract.multiplier != 1 or any(pool.frame[name].iloc[rows].notna().any() for name in marks)


def _without_a_price(pool: Pool) -> np.ndarray:
    """Return the delistings' rows in which orders would fill at a price of 0."""
    rows = delisting_rows(pool)
    prices = pool.column("open")[rows]
    if OPEN_UNKNOWN in pool.frame:
        prices = np.where(pool.frame[OPEN_UNKNOWN].iloc[rows] > 0, pool.column("close")[rows], prices)
    return rows[prices == 0]


def locks(pool: Pool, contract: ContractSettings, rows: slice, zone: str | None) -> np.ndarray:
    """Return 1 for each of a symbol's bars that stands at its upper limit, −1 at its lower, and otherwise 0.

    The limits are measured from the last close of the day before, which for daily bars is the bar before.
    """
    assert contract.price_limit
    high, low, close = (pool.column(name)[rows] for name in ("high", "low", "close"))
    days = np.arange(len(close)) if pool.is_daily else wall_clock(pool.times[rows], zone) // DAY_NS
    before = np.maximum.accumulate(days).searchsorted(days) - 1
    reference = np.where(before >= 0, close[before], np.nan)
    limit = contract.price_limit * np.abs(reference)
    rounding = np.clip((contract.tick_size or 0) * pool.factors[rows], LIMIT_ROUNDING * limit, limit / 2)
    has_one_price = high == low
    if OPEN_UNKNOWN in pool.frame:  # orders fill at the close
        has_one_price |= pool.frame[OPEN_UNKNOWN].iloc[rows].to_numpy() > 0
    move = close - reference
    return np.where(has_one_price & (np.abs(move) > limit - rounding), np.sign(move), 0)


def closed(pool: Pool, settings: MarketSettings) -> np.ndarray:
    """The rows in which nothing fills."""
    halted = pool.halted if settings.halts else np.zeros(len(pool), bool)
    if settings.sizing == "equity" and len(worthless := _without_a_price(pool)):
        halted = halted.copy()
        halted[worthless] = True
    return halted | pool.sessions(settings).outside if settings.has_hours else halted


def pack_events(pool: Pool, settings: MarketSettings, extras: np.ndarray) -> None:
    rolled, factors = rolls(pool.frame), pool.factors
    dividends = np.nan_to_num(pool.column(DIVIDEND)) if DIVIDEND in pool.frame else np.zeros(len(pool))
    shares = np.divide(dividends, np.roll(pool.column("close"), 1), out=np.zeros(len(pool)), where=dividends != 0)
    extras["factor"], extras["kept"] = factors, np.where(rolled, np.roll(factors, 1) / factors, 1 / (1 + shares))
    extras["events"] = Event.DIVIDEND * (dividends != 0) + Event.ROLL * rolled
    if settings.flat_overnight:
        sessions = pool.sessions(settings)
        extras["events"] += Event.LAST * (~sessions.outside & (pool.times + pool.bar_ns >= sessions.ends))
        extras["events"] += Event.NEW_SESSION * (sessions.ends != np.roll(sessions.ends, 1))


def yearly_rates(pool: Pool, settings: MarketSettings) -> pd.Series:
    """At each row, and NaN where the column has yet to give one."""
    if (name := settings.rate_column) not in pool.frame:
        return pd.Series(np.nan, range(len(pool)))
    rates = pd.Series(pool.column(name))
    if (wrong := rates.abs() >= MOST_RATE).any():
        raise InputError(
            f"{name} is {rates[wrong.idxmax()]:g} in {pool.describe_row(int(wrong.idxmax()))}. Give the yearly rate "
            "as a fraction: 0.05 is 5%."
        )
    return rates.groupby(pool.frame["symbol"].array.codes).ffill()


def interest(rates: pd.Series, times: np.ndarray, settings: MarketSettings) -> np.ndarray:
    """Earned into each time, at the rate known at the one before."""
    rates = rates.ffill().fillna(0 if isinstance(settings.risk_free, str) else settings.risk_free or 0)
    return np.r_[0, np.expm1(np.log1p(rates.to_numpy()[:-1]) * np.diff(times) / YEAR_NS)]


def check_bars(pool: Pool, settings: MarketSettings) -> None:
    """What only all the bars can show, and a feed's latest few cannot."""
    if isinstance(name := settings.risk_free, str) and name not in pool.frame:
        raise InputError(
            f"risk_free names the column {name!r}, which these bars lack.{suggest(name, pool.frame.columns)}"
        )
    if settings.portfolio and pool.is_daily:
        check_daily_overlap(pool)
    if settings.has_hours and pool.is_daily:
        given = "session" if settings.session else "calendar"
        raise InputError(f"{given} needs bars shorter than a day, and these are daily or slower.")
    if settings.has_hours and pool.sessions(settings).outside.all():
        raise InputError("No bar opens within the session. Check its hours, and their timezone.")
