"""Which columns hold the prices, the volume and the symbol, by their names."""

import re
from dataclasses import dataclass

from tradesim.errors import format_list
from tradesim.market.reading.columns.column import Column, described, ranked, sampled_numbers, share_outside
from tradesim.market.reading.notation.names import key, rank
from tradesim.market.reading.notation.numbers import looks_like_number
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import OPTIONAL, PRICES

_NOT_VOLUME = re.compile(r"ma\d*$|avg|average|change|ratio|taker|buy|sell|adj|up|down|bid|ask|log|rel|score|\d|%")
_UNIT_COUNTS = ("shares", "units", "quantity", "qty", "contracts", "anzahl", "titres")


@dataclass
class Roles:
    sure: dict[str, Column]  # by standard name; `time` is the time of day. The values decide about those below
    volumes: list[Column]  # likeliest first
    volume_parts: list[Column]  # traded on rising and on falling prices
    maybe_symbol: Column | None


def find_roles(
    columns: list[Column], free: list[Column], times: dict[str, Column], given: dict[str, Column], report: ReadReport
) -> Roles:
    """`free` have no role yet, and the user has `given` some."""
    tickers = _stray_letters(columns, free)
    meant = [column for column in free if column not in tickers]
    fitting = {role: ranked(meant, role) for role in ("symbol", *PRICES, *OPTIONAL) if role not in given}
    if fitting.get("close") == []:  # the close may have been named to stand in for another price too
        fitting["close"] = ranked((column for column in columns if column in map(given.get, PRICES)), "close")
    if "adj_close" in fitting:  # a flag may be called `adjusted` too
        fitting["adj_close"] = [column for column in fitting["adj_close"] if not column.holds_flags()]
    if "close" not in given and not all(role in given or fitting[role] for role in PRICES):
        affixed = _affixed(free, any(map(fitting.get, PRICES)), report)
        fitting |= {role: [column] for role, column in affixed.items() if role not in given}
    sure = times | {role: _only(role, *candidates, report=report) for role, candidates in fitting.items() if candidates}
    sure |= given
    if not any(role in sure for role in PRICES):
        taken = {*sure.values(), *ranked(meant, "volume")}
        rest = [column for column in free if column.name and column not in taken]
        if "adj_close" in sure:
            sure["close"] = sure["adj_close"]
        elif len(columns) == 2 and rest and any(map(looks_like_number, rest[0].examples)):
            report.note(f"{rest[0].name!r}, the only column beside the time, is read as the close.")
            sure["close"] = rest[0]
    _require_prices(columns, sure, bool(tickers), report)
    if sure.get("adj_close") is sure["close"]:
        del sure["adj_close"]

    volumes = [sure.pop("volume")] if "volume" in sure else _volumes(free, meant)
    unnamed = [column for column in free if column.position < 2 and not column.name and column not in sure.values()]
    labels = ranked(free, "maybe_symbol") + [c for c in unnamed if not any(map(looks_like_number, c.examples))]
    roles = Roles(sure, volumes, [] if volumes else _up_and_down(free), labels[0] if labels else None)
    for column in fitting.get("adj_close", [])[1:]:
        column.name = ""  # left in, it would adjust the bars again when they are next read
    return roles


def _stray_letters(columns: list[Column], free: list[Column]) -> list[Column]:
    """O, H, L, C and V are tickers too. They name a bar's fields only when the first four make bars together."""
    letters = [key(re.sub(r"[(\[].*", "", column.name)) for column in columns]
    lettered = [column for column in free if letters[column.position] in tuple("ohlcv")]
    if not lettered or not set("ohlc") <= set(letters):
        return lettered
    prices = sampled_numbers([columns[letters.index(letter)] for letter in "ohlc"])
    return [] if share_outside(*prices) <= 0.5 else lettered


def _volumes(free: list[Column], meant: list[Column]) -> list[Column]:
    loose = [column for column in free if "volume" in key(column.name) and not _NOT_VOLUME.search(key(column.name))]
    volumes = list(dict.fromkeys(ranked(meant, "volume") + loose))
    # Alone, these could as well be a position or the shares outstanding.
    return volumes and volumes + [column for column in free if key(column.name) in _UNIT_COUNTS]


def _up_and_down(free: list[Column]) -> list[Column]:
    """TradeStation splits an intraday bar's volume in two."""
    sides = {re.sub("(volume|vol|ticks)$", "", key(column.name)): column for column in free}
    parts = [sides[side] for side in ("up", "down") if side in sides]
    return parts if len(parts) == 2 and not all(part.holds_flags() for part in parts) else []


def _only(role: str, best: Column, *others: Column, report: ReadReport) -> Column:
    for other in others:
        if rank(other.name, role) == rank(best.name, role) and not other.cells.equals(best.cells):
            raise report.error(
                f"columns {best.position + 1} and {other.position + 1}, {best.name!r} and {other.name!r}, could both "
                f"be the {role}. Choose one by name or number, as in --columns {role}={best.position + 1}."
            )
    return best


def _affixed(free: list[Column], some_price_fits: bool, report: ReadReport) -> dict[str, Column]:
    """Prices whose names share a prefix or a suffix: AAPL.Open, bidopen, Close_BTC."""
    groups: dict[tuple[str, str], dict[str, Column]] = {}
    for column in free:
        if parts := re.fullmatch("(.*?)(open|high|low|adjclose|adjusted$|close|volume)(.*)", key(column.name)):
            role = "adj_close" if parts[2].startswith("adj") else parts[2]
            groups.setdefault((parts[1], parts[3]), {})[role] = column
        elif parts := re.fullmatch("(bid|ask|mid)([ohlc])", key(column.name)):
            groups.setdefault((parts[1], ""), {})[PRICES["ohlc".index(parts[2])]] = column
    if "adj_close" in groups.get(("", ""), {}) and ("adj", "") in groups:
        groups["adj", ""]["close"] = groups["", ""]["adj_close"]
    full = {"".join(affixes): group for affixes, group in groups.items() if all(role in group for role in PRICES)}
    if not full and not some_price_fits:
        closes = {"".join(affixes): group for affixes, group in groups.items() if "close" in group}
        full = {affix: group for affix, group in closes.items() if not re.search("time|date|prev|pre$|%", affix)}
    if len(full) <= 1:
        return next(iter(full.values()), {})
    for side in ("mid", "bid"):
        if side in full:
            report.note(f"there are prices for {format_list(list(full))}; the {side} is used. --columns picks others.")
            return full[side]
    first = ",".join(f"{role}={column.name}" for role, column in next(iter(full.values())).items())
    raise report.error(
        f"there are several sets of prices: {format_list(list(full))}. Choose, as in --columns '{first}'."
    )


def _require_prices(columns: list[Column], sure: dict[str, Column], has_tickers: bool, report: ReadReport) -> None:
    """All four, or the close alone."""
    missing, hint = [role for role in PRICES if role not in sure] if "close" in sure else ["close"], ""
    if len(missing) in (0, 3):
        return
    if "close" in sure:
        at = sure["close"].position + 1
        hint = f" If there is none, --columns {missing[0]}={at} uses the close: {at} is its position among the columns."
    if has_tickers:
        hint += " One-letter names count only when o, h, l and c are all there, and o and c lie between l and h."
    raise report.error(
        f"found no column for the {' or the '.join(missing)} among {described(columns)}. "
        f"Name it with --columns {missing[0]}=NAME.{hint}"
    )
