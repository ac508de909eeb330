"""Matches a broker's names for symbols with the bars' names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tradesim.errors import InputError, format_list, notify
from tradesim.market.reading.report import ReadReport

MAX_NAMES = 8  # of symbols in one message


def match_symbols(names: Iterable[str], symbols: Sequence[str]) -> dict[str, str]:
    """Return the bars' symbol for each of a broker's names that has one.

    Case and punctuation may differ, so "brk.b" is "BRK-B", and "BTCUSDT" is "BTC/USDT:USDT".
    """
    by_plain_name = defaultdict(list)
    for symbol in symbols:
        by_plain_name[_plain(symbol)].append(symbol)
    exact = set(symbols)

    matched = {}
    for name in filter(None, names):
        candidates = [name] if name in exact else by_plain_name[_plain(name)]
        if len(candidates) > 1:
            raise InputError(f"{name!r} could be any of {format_list(candidates)}. Write it as the bars do.")
        if candidates:
            matched[name] = candidates[0]
    return matched


def check_unmatched(
    unmatched: Sequence[str], any_matched: bool, symbols: Sequence[str], report: ReadReport, advice: str = ""
) -> None:
    """Tell the user of the names that have no bars. If no name has any, the two probably name a symbol differently."""
    if not unmatched:
        return
    names = format_list(unmatched, MAX_NAMES)
    if not any_matched:
        raise report.error(
            f"none of its symbols ({names}) is among the bars' ({format_list(symbols, MAX_NAMES)}). "
            f"Write each symbol as the bars do.{advice}"
        )
    notify(f"{report.name}: left out {names}, for which there are no bars.")


def _plain(name: str) -> str:
    """Return a symbol without case, punctuation, or the currency in which a perpetual future settles."""
    without_settlement = re.sub(r"(?<=/)(\w+):\1$", r"\1", unicodedata.normalize("NFKC", name).casefold())
    plain = re.sub(r"[\s\0./_-]", "", without_settlement)
    return plain.lstrip("0") if plain.isdecimal() else plain  # a spreadsheet drops a code's leading zeros
