"""Converts a file's columns of splits and futures contracts into standard columns of split ratios and contract IDs."""

import zlib

import numpy as np
import pandas as pd

from tradesim.market.adjustment import rolls
from tradesim.market.reading.bars.gaps import DECISIVE_LOG_ODDS, drop_log_odds, log_gaps, product_of_later
from tradesim.market.reading.notation.names import matches_role, role_rank
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL, any_in_symbol, symbol_codes
from tradesim.market.settings import CONTRACT, CONTRACT_ID, PRICES, SPLIT, UNADJUSTED_CLOSE

CONTINUOUS_SYMBOL = r"\.[cnv]\.\d+$"  # Databento's names for continuous futures, such as NQ.v.0
MIN_CONTRACT_DAYS = 15  # on average, between the rolls of a future
MIN_DAYS_BETWEEN_EVENTS = 25  # an equal value this long after the last is a new event, such as a monthly dividend
MAX_COPIED_DAYS = 0.99  # an event may be copied to all the bars of one day, and no further
_DAY = pd.Timedelta(days=1)


def column_for(bars: pd.DataFrame, role: str) -> str | None:
    """Return the name of the numeric column that holds `role`, such as "dividend", going by its name, or else None."""
    names = [name for name in bars if matches_role(name, role) and bars[name].dtype.kind in "fiu"]
    return min(names, key=lambda name: role_rank(name, role) or 0, default=None)


def read_amounts(bars: pd.DataFrame, name: str | None, report: ReadReport) -> np.ndarray:
    """Return the named column of dividends or split ratios as an array, with 0 for each blank.

    If `name` is None, return all zeros. Raise an InputError at a negative or infinite value.
    """
    if name is None:
        return np.zeros(len(bars))
    amounts = bars[name].to_numpy(np.float64)
    is_invalid = (amounts < 0) | np.isinf(amounts)
    report.refuse_rows(f"{name} is negative or infinite in {{rows}}. Correct it.", bars, is_invalid)
    return np.nan_to_num(amounts)


def add_contract_ids(bars: pd.DataFrame, report: ReadReport) -> pd.DataFrame:
    """Return the bars with a numeric ID of each one's futures contract, if the file names it. A new ID is a roll."""
    contracts = None if CONTRACT_ID in bars else _contract_labels(bars)
    if contracts is None:
        return bars
    codes, labels = pd.factorize(contracts)
    # A hash gives a contract the same number in every file, and in every chunk of a feed.
    ids = [zlib.crc32(str(label).removesuffix(".0").encode(errors="replace")) for label in labels]
    row_ids = np.array([*ids, np.nan])[codes]  # a blank has the code -1, and so picks the NaN
    filled_ids = pd.Series(row_ids).groupby(symbol_codes(bars)).ffill()
    bars = bars.assign(**{CONTRACT_ID: filled_ids.to_numpy()})
    report.note_rows("the contract rolls in {rows}. Each gap is no profit, and costs a round trip.", bars, rolls(bars))
    return bars


def _contract_labels(bars: pd.DataFrame) -> pd.Series | None:
    """Return the column that says which futures contract each bar belongs to, or None if there is none.

    An `instrument_id` column is used only for a continuous future, since a stock's ID can change daily without any
    roll.
    """
    if CONTRACT in bars:
        return bars[CONTRACT]
    name = column_for(bars, "instrument_id")
    if name is None:
        return None
    symbols = bars["symbol"].cat.categories
    if list(symbols) == [UNNAMED_SYMBOL]:
        changes = (bars[name].diff().abs() > 0).sum()
        days = (bars["timestamp"].max() - bars["timestamp"].min()) / _DAY
        return bars[name] if 0 < changes <= days / MIN_CONTRACT_DAYS else None
    is_continuous = symbols.str.contains(CONTINUOUS_SYMBOL)
    return bars[name].where(is_continuous[symbol_codes(bars)]) if is_continuous.any() else None


def distinct_events(bars: pd.DataFrame, name: str, has_value: np.ndarray, kind: str, report: ReadReport) -> np.ndarray:
    """Return a mask of the rows where the named column records a new dividend or split, and not a repeat of one.

    Only rows in `has_value` count. A value that is copied to all of a day's bars counts once. A value that repeats for
    days is something else, such as a yearly figure, so none of that symbol's rows count. `kind` is the word for the
    notice, such as "dividends".
    """
    codes = symbol_codes(bars)
    days_since_previous = bars["timestamp"].groupby(codes).diff() / _DAY
    equals_previous = (bars[name] == bars[name].groupby(codes).shift()).to_numpy()
    is_copy = has_value & equals_previous & (days_since_previous < MIN_DAYS_BETWEEN_EVENTS).to_numpy()
    run_numbers = np.cumsum(~is_copy)
    run_days = days_since_previous.where(is_copy, 0).groupby(run_numbers).transform("sum").to_numpy()
    is_not_events = any_in_symbol(bars, run_days > MAX_COPIED_DAYS)
    message = f"{name} repeats from day to day, so it is not taken for {kind} in {{rows}}."
    report.note_rows(message, bars, is_not_events & has_value)
    return has_value & ~is_not_events & ~is_copy


def add_splits(bars: pd.DataFrame, report: ReadReport, live: bool) -> pd.DataFrame:
    """Return the bars with a standard column of split ratios (new shares per old share), if the file lists splits.

    If the opening gaps show that the prices were already adjusted for a split, that is undone, to recover the prices as
    traded. With `live`, earlier bars have been traded and cannot be changed, so such a split is ignored.
    """
    name = None if SPLIT in bars else column_for(bars, "split")
    if name is None:
        return bars
    written = read_amounts(bars, name, report)
    has_value = (written > 0) & (written != 1)
    if not live and not has_value.any():
        return bars

    is_split = distinct_events(bars, name, has_value, "splits", report)
    ratios = np.where(is_split, written, 1)
    gaps = log_gaps(bars)
    odds = drop_log_odds(bars, gaps, np.log(ratios))
    # Some vendors write a 4-for-1 split as 0.25.
    inverse_odds = drop_log_odds(bars, gaps, -np.log(ratios))
    is_inverted = inverse_odds > np.maximum(odds, DECISIVE_LOG_ODDS)
    ratios = ratios ** np.where(is_inverted, -1, 1)
    odds = np.maximum(odds, np.where(inverse_odds > DECISIVE_LOG_ODDS, inverse_odds, 0))
    # A split whose own gap does not decide follows all the splits together.
    odds = np.where(np.abs(odds) > DECISIVE_LOG_ODDS, odds, odds.sum())
    already_adjusted = is_split & (odds <= 0) & np.isfinite(gaps)

    report.note_rows(f"allowed for the splits of {name}, in {{rows}}.", bars, is_split & ~already_adjusted)
    report.note_rows(f"the prices already hold the splits of {name}, in {{rows}}.", bars, already_adjusted)
    if live:
        return bars.assign(**{SPLIT: np.where(already_adjusted, 1, ratios)})
    return _undo_splits(bars, np.where(already_adjusted, ratios, 1)).assign(**{SPLIT: ratios})


def _undo_splits(bars: pd.DataFrame, ratios: np.ndarray) -> pd.DataFrame:
    """Return the bars with the vendor's adjustment for these splits removed from earlier prices, volumes and dividends.

    Rows that have a separate unadjusted close keep their prices and volume, and that close is restated instead.
    """
    factors = product_of_later(bars, ratios)
    price_factors = np.where(bars[UNADJUSTED_CLOSE].isna(), factors, 1) if UNADJUSTED_CLOSE in bars else factors
    columns = {name: bars[name] * price_factors for name in PRICES}
    columns["volume"] = bars["volume"] / price_factors
    for name in (UNADJUSTED_CLOSE, column_for(bars, "dividend"), column_for(bars, "capital_gain")):
        if name is not None and name in bars:
            columns[name] = bars[name] * factors
    return bars.assign(**columns)
