"""Adjusts prices for dividends, splits and futures rolls, and keeps the unadjusted close beside them."""

import numpy as np
import pandas as pd

from tradesim.errors import InputError, notify
from tradesim.market.settings import CONTRACT_ID, DIVIDEND, PRICES, SPLIT, UNADJUSTED_CLOSE

# A feed's column that corrects a vendor's adjusted prices. It multiplies the prices of its bar and of all later ones.
CORRECTION = " correction"
EVENT_COLUMNS = (DIVIDEND, SPLIT, CONTRACT_ID, CORRECTION)
MIN_ADJUSTED_PART = 0.1  # prices that allow for less than this part of a dividend are not adjusted for it


def rolls(bars: pd.DataFrame) -> np.ndarray:
    """Return whether each bar is the first of a new futures contract. A blank contract ID means no change."""
    if CONTRACT_ID not in bars:
        return np.zeros(len(bars), bool)
    symbols = bars["symbol"].array.codes
    contracts = bars[CONTRACT_ID].groupby(symbols).ffill()
    return (contracts.groupby(symbols).diff().abs() > 0).to_numpy()


def warn_of_standing_events(bars: pd.DataFrame) -> None:
    """Warn that `adjust=False` leaves these bars' events in force, because they are in tradesim's own columns."""
    events = bars.reindex(columns=[DIVIDEND, SPLIT]).fillna({DIVIDEND: 0, SPLIT: 1})
    if events[DIVIDEND].any() or (events[SPLIT] != 1).any() or rolls(bars).any():
        notify(
            "The dividends, splits or rolls in the bars' event_ columns still count, even with --no-adjust. To trade "
            "the bare prices, drop those columns."
        )


def adjusted_prices(bars: pd.DataFrame, firsts: np.ndarray | None = None, backward: bool = False) -> pd.DataFrame:
    """Return sorted bars with their prices and volumes adjusted for their dividends, splits and futures rolls.

    Prices are adjusted forward, so that no bar depends on a later one. Each symbol starts at its unadjusted price,
    times its initial adjustment factor in `firsts`. With `backward` it ends at its unadjusted price, as a vendor's
    adjusted prices do. Rows that have an unadjusted close were adjusted by the vendor, and get only the corrections
    that were recorded while reading a live feed.
    """
    if not any(name in bars for name in EVENT_COLUMNS):
        return bars
    is_adjusted = UNADJUSTED_CLOSE in bars and bars[UNADJUSTED_CLOSE].notna().all()
    starts_at_one = firsts is None or (firsts == 1).all()
    if is_adjusted and starts_at_one and (_adjusted_price_changes(bars) == 1).all():
        return _without_corrections(bars)

    symbols = bars["symbol"].array.codes
    changes_by_symbol = np.split(factor_changes(bars), np.flatnonzero(np.diff(symbols)) + 1)
    factors_by_symbol = []
    for symbol, changes in enumerate(changes_by_symbol):
        first_factor = 1.0 if firsts is None else firsts[symbol]
        factors_by_symbol.append(np.r_[first_factor, changes[1:]].cumprod())
    factors = np.concatenate(factors_by_symbol)
    if backward:
        factors /= pd.Series(factors).groupby(symbols).transform("last").to_numpy()

    columns = {name: bars[name] * factors for name in (*PRICES, DIVIDEND) if name in bars}
    columns["volume"] = bars["volume"] / factors
    columns[UNADJUSTED_CLOSE] = (
        bars[UNADJUSTED_CLOSE].fillna(bars["close"]) if UNADJUSTED_CLOSE in bars else bars["close"]
    )
    return _without_corrections(bars.assign(**columns))


def factor_changes(bars: pd.DataFrame) -> np.ndarray:
    """Return the ratio of each bar's price adjustment factor to the previous bar's, such as 2 at a 2-for-1 split.

    It is 1 for a bar with no split, dividend, futures roll or price correction.
    """
    events = bars.reindex(columns=[DIVIDEND, SPLIT, UNADJUSTED_CLOSE])
    splits = events[SPLIT].fillna(1).to_numpy()
    dividends = events[DIVIDEND].fillna(0).to_numpy()
    previous_close = np.roll(bars["close"].to_numpy(), 1)
    is_roll = rolls(bars)
    with np.errstate(all="ignore"):
        changes = np.where(dividends != 0, previous_close / (previous_close / splits - dividends), splits)
        changes = np.where(is_roll, previous_close / bars["open"].to_numpy(), changes)

    is_adjusted = events[UNADJUSTED_CLOSE].notna().to_numpy()
    begins_symbol = np.diff(bars["symbol"].array.codes, prepend=-1) != 0
    changes = np.where(is_adjusted, _adjusted_price_changes(bars), changes)
    changes[begins_symbol] = 1

    impossible = np.flatnonzero(~np.isfinite(changes) | (changes <= 0))
    if len(impossible):
        bar = bars.iloc[impossible[0]]
        if is_roll[impossible[0]]:
            cause = "The price is 0, or changes its sign, at the roll"
        else:
            cause = "The dividend is as large as the price"
        raise InputError(
            f"{cause} in the bar of {bar['symbol']} at {bar['timestamp']:%Y-%m-%d %H:%M} UTC. Correct it, or use the "
            "prices as they are with --no-adjust, and without any event_ columns."
        )
    return changes


def is_dividend_unadjusted(log_factor_changes: np.ndarray, yields: np.ndarray) -> np.ndarray:
    """Return whether a vendor's adjusted prices fail to account for each dividend.

    `yields` holds each dividend over the previous close. `log_factor_changes` holds the change in log(adjusted close /
    unadjusted close) on its ex-date, excluding splits. A change far smaller than the yield means it was left out.
    """
    return np.abs(log_factor_changes) < MIN_ADJUSTED_PART * yields


def price_corrections(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's multiplier for fixing an error in a live feed's adjusted prices, or 1 where there is no error.

    A multiplier applies to its own bar and to all the symbol's later bars.
    """
    return bars[CORRECTION].fillna(1).to_numpy(copy=True) if CORRECTION in bars else np.ones(len(bars))


def _without_corrections(bars: pd.DataFrame) -> pd.DataFrame:
    """Return the bars without their column of price-correction multipliers, so that those are not applied twice."""
    return bars.drop(columns=CORRECTION) if CORRECTION in bars else bars


def _adjusted_price_changes(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's multiplier that fixes errors in a vendor's adjusted prices, such as a dividend left out.

    A multiplier applies from its bar onward, since a live feed's earlier prices have been traded and cannot change.
    """
    changes = price_corrections(bars)
    if DIVIDEND not in bars or UNADJUSTED_CLOSE not in bars:
        return changes
    symbols = bars["symbol"].array.codes
    dividends = bars[DIVIDEND].to_numpy()
    rows = np.flatnonzero(dividends[1:] > 0) + 1
    rows = rows[symbols[rows] == symbols[rows - 1]]
    close = bars["close"].to_numpy()
    real_close = bars[UNADJUSTED_CLOSE].fillna(bars["close"]).to_numpy()
    splits = bars[SPLIT].iloc[rows].fillna(1).to_numpy() if SPLIT in bars else 1.0
    with np.errstate(all="ignore"):
        factors = close[rows] / real_close[rows]
        previous_factors = close[rows - 1] / real_close[rows - 1]
        vendor_changes = factors / previous_factors / splits * changes[rows]
        yields = dividends[rows] / factors * splits / real_close[rows - 1]
        is_left_out = is_dividend_unadjusted(np.log(vendor_changes), yields)
        changes[rows] *= np.where(is_left_out, 1 / (1 - yields) / vendor_changes, 1)
    return changes
