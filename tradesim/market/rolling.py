"""Joins overlapping futures contracts into one continuous series.

Its `contract` column marks the rolls, and its prices are not adjusted.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list, notify
from tradesim.market.periods import DAY_NS, parse_time, wall_clock
from tradesim.market.reading.schema import UNNAMED_SYMBOL, nanoseconds, standard_frame, symbol_codes, zones_of
from tradesim.market.settings import CONTRACT

_DATED_NAME = re.compile(r"(.+?)[ _.-]?(?:[FGHJKMNQUVXZ]\d{1,4}|\d{4,8})")  # such as NQH4 or CL_202403
_NAME_WITH_MONTH = re.compile(r"(.+?)[ _.-]?([FGHJKMNQUVXZ])\d{1,4}")  # a product, a month's code and a year
MIN_MONTHS = 3  # A product needs names for this many months before they are taken for contracts.
REUSED_DAYS = 5 * 365  # A name that returns after so long without a bar is a later decade's contract.
NO_CONTRACT = -1


class RollDay(NamedTuple):
    """The inputs to one day's decision on rolling to the next futures contract. Dates are in days since 1970."""

    day: int
    previous_day: int
    held: int  # the number of the contract that is held
    previous_volumes: pd.Series  # of each contract that can still be held, on the previous day
    last_days: np.ndarray  # (contracts,) the last date on which each has a bar


RollRule = Callable[[RollDay], bool]


def futures_contracts(symbols: Iterable[str]) -> set[str]:
    """Return the symbols that are named as a series of expiring contracts, such as NQH4, NQM4 and NQU4."""
    matches = [match for match in map(_NAME_WITH_MONTH.fullmatch, symbols) if match]
    products_and_months = {match.groups() for match in matches}
    month_counts = Counter(product for product, _ in products_and_months)
    return {match[0] for match in matches if month_counts[match[1]] >= MIN_MONTHS}


def continuous_series(bars: pd.DataFrame, rule: str, zone: str | None) -> pd.DataFrame:
    """Return one continuous series for each product, from bars whose symbols are futures contracts.

    `rule` says when to roll: "volume", a number of days before expiry such as "5d", or a list of dates.
    """
    zone = zone or zones_of(bars)[0]
    products = bars["symbol"].map(_products(bars["symbol"].cat.categories)).astype(object)
    days = wall_clock(nanoseconds(bars), zone) // DAY_NS
    volume = bars["volume"].to_numpy()
    should_roll = _parse_rule(rule, bars)

    is_held = np.zeros(len(bars), bool)
    for rows in products.groupby(products).indices.values():
        is_held[rows] = _is_held_contract(symbol_codes(bars)[rows], days[rows], volume[rows], should_roll)

    series = bars.assign(**{CONTRACT: bars["symbol"], "symbol": products})[is_held]
    series = series.sort_values(["symbol", "timestamp"], ignore_index=True)
    series[CONTRACT] = series[CONTRACT].cat.remove_unused_categories()
    series["symbol"] = series["symbol"].astype("category")
    return standard_frame(dict(series.items()), dict.fromkeys(series["symbol"].cat.categories, zone))


def _products(names: pd.Index) -> dict[str, str]:
    """Return the product of each contract, such as NQ for NQH4. Calendar spreads are left out."""
    spreads = [name for name in names if _is_spread(name)]
    if spreads:
        notify(f"Left out the spreads {format_list(spreads, 4)}.")
    contracts = names.difference(spreads)
    if len(contracts) < 2:
        raise InputError("Rolling needs several contracts. If a column names them, use --columns symbol=NAME.")

    products = {}
    for name in contracts:
        match = _DATED_NAME.fullmatch(name)
        if not match:
            return dict.fromkeys(contracts, UNNAMED_SYMBOL)
        products[name] = match[1]
    return products


def _is_spread(name: str) -> bool:
    """Return whether the name is that of a spread between contracts, such as NQH4-NQM4."""
    legs = re.split("[-:/]", name)
    return len(legs) > 1 and all(map(_DATED_NAME.fullmatch, legs))


def _parse_rule(rule: str, bars: pd.DataFrame) -> RollRule:
    """Turn the user's `--roll` option into a function that says whether to roll on a given day."""
    if rule == "volume":
        if not bars["volume"].any():
            raise InputError(
                "These bars have no volume to roll by. Give --roll a number of days, such as 5d, or dates."
            )
        return _another_traded_more
    if re.fullmatch(r"\d{1,4}d", rule):
        return lambda today: _expires_within(today, int(rule.removesuffix("d")))
    try:
        dates = np.array([parse_time(date.strip(), "roll") // DAY_NS for date in rule.split(",")])
    except InputError:
        raise InputError(
            f"--roll takes volume, days before expiry such as 5d, or dates such as 2024-03-14, not {rule!r}."
        ) from None
    return lambda today: bool(((today.previous_day < dates) & (dates <= today.day)).any())


def _another_traded_more(today: RollDay) -> bool:
    return bool(today.previous_volumes.max() > today.previous_volumes.get(today.held, 0))


def _expires_within(today: RollDay, days: int) -> bool:
    """Return whether the held futures contract's last bar is at most `days` days away.

    It is False for a contract that trades to the end of the data, since its expiry is unknown.
    """
    last_day = today.last_days[today.held]
    return bool(last_day - days <= today.day and last_day < today.last_days.max())


def _is_held_contract(codes: np.ndarray, days: np.ndarray, volume: np.ndarray, should_roll: RollRule) -> np.ndarray:
    """Return whether each of one product's rows belongs to the contract that is held on its day.

    A roll happens between days, to the contract that was traded most on the previous day, and never goes back.
    """
    begins_contract = (np.diff(codes, prepend=-1) != 0) | (np.diff(days, prepend=0) > REUSED_DAYS)
    contracts = np.cumsum(begins_contract) - 1
    table = pd.DataFrame({"day": days, "contract": contracts, "volume": volume})
    last_days = table.groupby("contract")["day"].max().to_numpy()
    daily_volumes = table.groupby(["day", "contract"])["volume"].sum()

    held = NO_CONTRACT
    rolled_out_of: list[int] = []
    held_by_day = {}
    dates = np.unique(days).tolist()
    previous_day = dates[0]  # The first day has no earlier one to go by.
    for day in dates:
        volumes = daily_volumes[previous_day].drop(rolled_out_of, errors="ignore")
        must_roll = held == NO_CONTRACT or last_days[held] < day
        if must_roll or should_roll(RollDay(day, previous_day, held, volumes, last_days)):
            candidates = daily_volumes[day].index.difference([*rolled_out_of, held])
            if len(candidates):
                rolled_out_of.append(held)
                held = min(candidates, key=lambda contract: (-volumes.get(contract, 0), last_days[contract]))
        held_by_day[day] = held
        previous_day = day
    return contracts == table["day"].map(held_by_day).to_numpy()
