"""One series from overlapping futures contracts. Its `contract` column marks the rolls, and its prices stay real."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from tradesim.errors import InputError, format_list, notify
from tradesim.market.periods import DAY_NS, parse_time, wall_clock
from tradesim.market.reading.schema import UNNAMED_SYMBOL, nanoseconds, standard_frame, symbol_codes, zones_of
from tradesim.market.settings import CONTRACT

_DATED = re.compile(r"(.+?)[ _.-]?(?:[FGHJKMNQUVXZ]\d{1,4}|\d{4,8})")  # NQH4, CL_202403
_WITH_MONTH = re.compile(r"(.+?)[ _.-]?([FGHJKMNQUVXZ])\d{1,4}")  # a product, its month's code and a year
MIN_MONTHS = 3  # of one product, that show names to be those of contracts
REUSED_DAYS = 5 * 365  # without a bar, after which a name is a later decade's contract

# From today, the contract held, each one's volume on the day before and its last day: whether to roll.
Due = Callable[[int, int, pd.Series, np.ndarray], bool]


def futures_contracts(symbols: Iterable[str]) -> set[str]:
    """Return the symbols that are named as a series of expiring contracts, such as NQH4, NQM4 and NQU4."""
    matches = [match for name in symbols if (match := _WITH_MONTH.fullmatch(name))]
    months = Counter(product for product, _ in {match.groups() for match in matches})
    return {match[0] for match in matches if months[match[1]] >= MIN_MONTHS}


def continuous_series(bars: pd.DataFrame, rule: str, zone: str | None) -> pd.DataFrame:
    """Of bars whose symbols are contracts. `rule` is volume, a number of days such as 5d, or dates."""
    names, zone = bars["symbol"].cat.categories, zone or zones_of(bars)[0]
    if spreads := [
        name for name in names if len(legs := re.split("[-:/]", name)) > 1 and all(map(_DATED.fullmatch, legs))
    ]:
        notify(f"Left out the spreads {format_list(spreads, 4)}.")
    if len(outright := names.difference(spreads)) < 2:
        raise InputError("Rolling needs several contracts. If a column names them, use --columns symbol=NAME.")
    roots = {name: dated[1] if (dated := _DATED.fullmatch(name)) else None for name in outright}
    roots = roots if all(roots.values()) else dict.fromkeys(outright, UNNAMED_SYMBOL)
    of_rows, days = bars["symbol"].map(roots).astype(object), wall_clock(nanoseconds(bars), zone) // DAY_NS
    due, chosen = _rule(rule, bars), np.zeros(len(bars), bool)
    for rows in of_rows.groupby(of_rows).indices.values():
        chosen[rows] = _front(symbol_codes(bars)[rows], days[rows], bars["volume"].to_numpy()[rows], due)
    series = bars.assign(**{CONTRACT: bars["symbol"], "symbol": of_rows})[chosen].sort_values(
        ["symbol", "timestamp"], ignore_index=True
    )
    series = series.assign(
        **{CONTRACT: series[CONTRACT].cat.remove_unused_categories(), "symbol": series["symbol"].astype("category")}
    )
    return standard_frame(dict(series.items()), dict.fromkeys(series["symbol"].cat.categories, zone))


def _rule(rule: str, bars: pd.DataFrame) -> Due:
    if rule == "volume":
        if not bars["volume"].any():
            raise InputError(
                "These bars have no volume to roll by. Give --roll a number of days, such as 5d, or dates."
            )
        return lambda day, held, volumes, lasts: bool(volumes.max() > volumes.get(held, 0))
    if days := re.fullmatch(r"(\d{1,4})d", rule):
        # A contract that trades to the end of the bars has not expired.
        return lambda day, held, volumes, lasts: bool(lasts[held] - int(days[1]) <= day and lasts[held] < lasts.max())
    try:
        dates = np.array([parse_time(date.strip(), "roll") // DAY_NS for date in rule.split(",")])
    except InputError:
        raise InputError(
            f"--roll takes volume, days before expiry such as 5d, or dates such as 2024-03-14, not {rule!r}."
        ) from None
    return lambda day, held, volumes, lasts: bool(((volumes.name < dates) & (dates <= day)).any())


def _front(codes: np.ndarray, days: np.ndarray, volume: np.ndarray, due: Due) -> np.ndarray:
    """Which rows are of the contract held. It changes between days, to the one that was traded most on the day before,
    and never goes back."""
    contracts = np.cumsum((np.diff(codes, prepend=-1) != 0) | (np.diff(days, prepend=0) > REUSED_DAYS)) - 1
    table = pd.DataFrame({"day": days, "contract": contracts, "volume": volume})
    lasts, daily = table.groupby("contract")["day"].max().to_numpy(), table.groupby(["day", "contract"])["volume"].sum()
    left, holdings, held, before = set[int](), {}, -1, None
    for day in np.unique(days).tolist():
        today = daily[day].rename(day)
        before = today if before is None else before  # the first day has no other to go by
        volumes = before.drop(list(left), errors="ignore")
        if held < 0 or lasts[held] < day or due(day, held, volumes, lasts):
            others = today.index.difference([*left, held])
            if len(others):
                left.add(held)
                held = min(others, key=lambda each: (-volumes.get(each, 0), lasts[each]))
        holdings[day], before = held, today
    return contracts == table["day"].map(holdings).to_numpy()
