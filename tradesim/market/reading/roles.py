"""Which column is which: by the user's word first, then by name, and without names by the values."""

import re
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain

import numpy as np
import pandas as pd

from tradesim.errors import suggest
from tradesim.market.reading.aliases import is_feature, key, rank
from tradesim.market.reading.dates import is_date
from tradesim.market.reading.headerless import guess_names, share_outside
from tradesim.market.reading.numbers import examples, looks_like_number, parse_numbers, sample
from tradesim.market.reading.table import Report, Table, listing
from tradesim.market.reading.times import holds_times, looks_like_clock
from tradesim.market.reading.zones import zone_in_label
from tradesim.market.settings import OPTIONAL, PRICES, STANDARD, ReadSettings

_TIMES = ("timestamp", "date", "time")
_CLOCKS = ("time", "hhmm", "hhmmss", "hour", "zeit", "uhrzeit", "heure", "hora", "ora", "czas", "tijd", "время", "时间")
_CLOCK_NUMBER = re.compile(r"\d{1,6}(\.0)?|0[.,]\d+|\d\d?[.h]\d\d(\.\d\d)?")
_NOT_VOLUME = re.compile(r"ma\d*$|avg|average|change|ratio|taker|buy|sell|adj|up|down|bid|ask|log|rel|score|\d|%")
_UNIT_COUNTS = ("shares", "units", "quantity", "qty", "contracts", "anzahl", "titres")


@dataclass
class Roles:
    """Positions in the table."""

    given: dict[str, int] = field(default_factory=dict)  # standard name: column; `time` is the time of day
    volumes: list[int] = field(default_factory=list)  # likeliest first
    volume_parts: list[int] = field(default_factory=list)  # traded on rising and on falling prices
    maybe_symbol: int | None = None


def find_roles(table: Table, settings: ReadSettings, report: Report) -> Roles:
    given: dict[str, int] = {}
    if isinstance(settings.columns, tuple):
        _rename(table, settings.columns, report)
    elif settings.columns:
        given = {role: _position(table, name, report) for role, name in settings.columns.items()}
    if tuple(table.names[: len(STANDARD)]) == STANDARD:
        # Bars that were read before keep their meaning, whatever their other columns are called.
        taken = {"timestamp" if role == "date" else role for role in given}
        given |= {name: at for at, name in enumerate(STANDARD) if name not in taken and at not in given.values()}
    if not any(table.names) and "close" not in given:
        table.names = guess_names(table, settings, report)
    names = {
        position: name
        for position, name in enumerate(table.names)
        if position not in given.values() and not is_feature(name)
    }
    chosen_times = [given.pop(role) for role in _TIMES if role in given]
    times = _find_times(table, names, chosen_times, report)
    names = {position: name for position, name in names.items() if position not in times.values()}
    tickers = _stray_letters(table, names)
    meant = {position: name for position, name in names.items() if position not in tickers}

    found = {role: _ranked(meant, role) for role in ("symbol", *PRICES, *OPTIONAL) if role not in given}
    if "close" in found and not found["close"]:  # the close may have been named to stand in for another price too
        found["close"] = _ranked({given[role]: table.names[given[role]] for role in PRICES if role in given}, "close")
    if "adj_close" in found:  # a flag may be called `adjusted` too
        found["adj_close"] = [at for at in found["adj_close"] if not _holds_flags(table.columns[at])]
    if not all(role in given or found[role] for role in PRICES) and "close" not in given:
        found |= {role: [position] for role, position in _affixed(names, found, report).items() if role not in given}
    roles = Roles(
        times | {role: _only(table, role, ranked, report) for role, ranked in found.items() if ranked} | given
    )
    _require_prices(table, names, tickers, roles.given, report)
    if roles.given.get("adj_close") == roles.given["close"]:
        del roles.given["adj_close"]

    if "volume" in roles.given:
        roles.volumes = [roles.given.pop("volume")]
    else:
        loose = [at for at, name in names.items() if "volume" in key(name) and not _NOT_VOLUME.search(key(name))]
        roles.volumes = list(dict.fromkeys([*_ranked(meant, "volume"), *loose]))
        if roles.volumes:  # alone, these could as well be a position or the shares outstanding
            roles.volumes += [at for at, name in names.items() if key(name) in _UNIT_COUNTS]
        else:
            roles.volume_parts = _up_and_down(table, names)
    unnamed = [at for at, name in names.items() if not name and at < 2 and at not in roles.given.values()]
    labels = (at for at in unnamed if not any(map(looks_like_number, examples(table.columns[at]))))
    roles.maybe_symbol = next(chain(_ranked(names, "maybe_symbol"), labels), None)
    for at in found.get("adj_close", [])[1:]:
        table.names[at] = ""  # left in, it would adjust the bars again when they are next read
    return roles


def _stray_letters(table: Table, names: dict[int, str]) -> list[int]:
    """O, H, L, C and V are tickers too. They name a bar's fields only when the first four make bars together."""
    letters = [key(re.sub(r"[(\[].*", "", name)) for name in table.names]
    positions = [at for at in names if letters[at] in tuple("ohlcv")]
    if positions and set("ohlc") <= set(letters):
        columns = [sample(table.columns[letters.index(letter)]) for letter in "ohlc"]
        readings = [np.array([parse_numbers(column, mark)[0] for column in columns]) for mark in ".,"]
        if share_outside(*min(readings, key=lambda prices: np.isnan(prices).sum())) <= 0.5:
            return []
    return positions


def _up_and_down(table: Table, names: dict[int, str]) -> list[int]:
    """TradeStation splits an intraday bar's volume in two."""
    sides = {re.sub("(volume|vol|ticks)$", "", key(name)): at for at, name in names.items()}
    parts = [sides[side] for side in ("up", "down") if side in sides]
    return parts if len(parts) == 2 and not all(_holds_flags(table.columns[at]) for at in parts) else []


def _holds_flags(column: pd.Series) -> bool:
    return {text.lower() for text in examples(column)} <= {
        "true",
        "false",
        "yes",
        "no",
        "0",
        "1",
    } and column.notna().any()


def _rename(table: Table, names: tuple[str, ...], report: Report) -> None:
    count = len(table.names)
    skipped = table.index_columns if len(names) <= count - table.index_columns else 0
    # Without a header, naming the first few is enough. With one, a short list is more likely a slip.
    if len(names) > count or (len(names) < count - skipped and any(table.names) and len(names) < 5):
        raise report.error(
            f"--columns gives {len(names)} names, but there are {count} columns: {_described(table)}. "
            "Name each in order (- leaves one out), or some by pairs, as in close=Last."
        )
    named = ["" if name in ("-", "_") else name for name in names]
    rest = table.names[skipped + len(named) :]
    table.names = [*table.names[:skipped], *named, *("" if key(name) in map(key, named) else name for name in rest)]


def _position(table: Table, name: str, report: Report) -> int:
    for wanted, names in ((name, table.names), (key(name), [key(name) for name in table.names])):
        if wanted and wanted in names:
            return names.index(wanted)
    if name.isdecimal() and 1 <= int(name) <= len(table.names):
        return int(name) - 1
    raise report.error(
        f"--columns names {name!r}, but there is no such column.{suggest(name, table.names)} "
        f"The columns are {_described(table)}."
    )


def _described(table: Table) -> str:
    return listing([name or f"{position} (no name)" for position, name in enumerate(table.names, 1)])


def _ranked(names: dict[int, str], role: str) -> list[int]:
    ranks = ((rank(name, role), position) for position, name in names.items())
    return [position for _, position in sorted(pair for pair in ranks if pair[0] is not None)]


def _only(table: Table, role: str, ranked: list[int], report: Report) -> int:
    best = ranked[0]
    for other in ranked[1:]:
        tied = rank(table.names[other], role) == rank(table.names[best], role)
        if tied and not table.columns[other].equals(table.columns[best]):
            raise report.error(
                f"columns {best + 1} and {other + 1}, {table.names[best]!r} and {table.names[other]!r}, could both be "
                f"the {role}. Choose one by name or number, as in --columns {role}={best + 1}."
            )
    return best


def _find_times(table: Table, names: dict[int, str], chosen: list[int], report: Report) -> dict[str, int]:
    zoned = [at for at, name in names.items() if re.search("time|date|^[a-z]+/", name.lower()) and zone_in_label(name)]
    named = list(dict.fromkeys([*chosen, *_ranked(names, "timestamp"), *zoned]))
    clocks = [
        at for at in named if _holds_clocks(table.columns[at], at in chosen[1:] or key(table.names[at]) in _CLOCKS)
    ]
    if clocks and len(named) == 1 and not any(map(looks_like_clock, examples(table.columns[named[0]]))):
        clocks = []
    dates = [at for at in named if at not in clocks]
    by_parts = len(chosen) < 2 and not any(isinstance(table.columns[at].dtype, pd.DatetimeTZDtype) for at in dates)
    if by_parts and (clock := _join(table, names, ("hour", "minute"), ("second",), ":")) is not None:
        clocks = [*(at for at in clocks if key(table.names[at]) != "hour"), clock]
    if not chosen and not _with_times(table, dates):
        day = _join(table, names, ("year", "month", "day"), (), "-")
        if day is not None:
            chosen = dates = [day]

    unnamed = [
        at
        for at, name in names.items()
        if table.columns[at].dtype.kind == "M" or re.search("date|time", key(name)) or at < max(table.index_columns, 1)
    ]
    ends = _ranked(names, "end_time")
    others = [at for at in unnamed if at not in ends and at not in named and rank(names[at], "volume") is None]
    candidates = (
        [at for at in dates if at in chosen]
        or _with_times(table, dates)
        or _with_times(table, others)
        or _with_times(table, ends)
        or dates
    )
    if not candidates:
        raise report.error(
            f"found no column of dates or timestamps among {_described(table)}. Name it with --columns timestamp=NAME."
        )
    if len(candidates) > 1 and not chosen and not clocks:  # a full time says more than the date beside it
        candidates.sort(
            key=lambda at: all(is_date(text.removesuffix(" 00:00:00")) for text in examples(table.columns[at]))
        )
    if candidates[0] in ends:
        report.note(
            f"{names[candidates[0]]!r} marks each bar's end, but is used as its timestamp, which marks the open."
        )
    return {"timestamp": candidates[0]} | ({"time": clocks[0]} if clocks else {})


def _with_times(table: Table, positions: list[int]) -> list[int]:
    return [at for at in positions if holds_times(table.columns[at])]


def _holds_clocks(column: pd.Series, named_so: bool) -> bool:
    if column.dtype.kind in "mM":
        return column.dtype.kind == "m"
    texts = examples(column)
    fitting = sum(looks_like_clock(text) or (named_so and bool(_CLOCK_NUMBER.fullmatch(text))) for text in texts)
    return 2 * fitting > len(texts)


def _join(
    table: Table, names: dict[int, str], needed: tuple[str, ...], extra: tuple[str, ...], mark: str
) -> int | None:
    """Parts of a date or a time in columns of their own become one more column."""
    parts = {key(name): table.columns[at] for at, name in names.items()}
    if not all(part in parts for part in needed):
        return None
    present = [parts[part] for part in needed + extra if part in parts]
    first, *rest = (column.astype("str").str.removesuffix(".0").str.zfill(2) for column in present)
    table.names.append("")
    table.columns.append(reduce(lambda left, right: left + mark + right, rest, first))
    return len(table.names) - 1


def _affixed(names: dict[int, str], found: dict[str, list[int]], report: Report) -> dict[str, int]:
    """Prices whose names share a prefix or a suffix: AAPL.Open, bidopen, Close_BTC."""
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for position, name in names.items():
        if parts := re.fullmatch("(.*?)(open|high|low|adjclose|adjusted$|close|volume)(.*)", key(name)):
            role = "adj_close" if parts[2].startswith("adj") else parts[2]
            groups.setdefault((parts[1], parts[3]), {})[role] = position
        elif parts := re.fullmatch("(bid|ask|mid)([ohlc])", key(name)):
            groups.setdefault((parts[1], ""), {})[PRICES["ohlc".index(parts[2])]] = position
    if "adj_close" in groups.get(("", ""), {}) and ("adj", "") in groups:
        groups["adj", ""]["close"] = groups["", ""]["adj_close"]
    full = {"".join(affixes): group for affixes, group in groups.items() if all(role in group for role in PRICES)}
    if not full and not any(found.get(role) for role in PRICES):
        closes = {"".join(affixes): group for affixes, group in groups.items() if "close" in group}
        full = {affix: group for affix, group in closes.items() if not re.search("time|date|prev|pre$|%", affix)}
    if len(full) <= 1:
        return next(iter(full.values()), {})
    for side in ("mid", "bid"):
        if side in full:
            report.note(f"there are prices for {listing(list(full))}; the {side} is used. --columns picks others.")
            return full[side]
    first = ",".join(f"{role}={names[position]}" for role, position in next(iter(full.values())).items())
    raise report.error(f"there are several sets of prices: {listing(list(full))}. Choose, as in --columns '{first}'.")


def _require_prices(
    table: Table, names: dict[int, str], tickers: list[int], given: dict[str, int], report: Report
) -> None:
    if not any(role in given for role in PRICES):
        volumes = [at for at in _ranked(names, "volume") if at not in tickers]
        rest = [at for at in names if at not in given.values() and names[at] and at not in volumes]
        if "adj_close" in given:
            given["close"] = given["adj_close"]
        elif len(table.names) == 2 and rest and any(map(looks_like_number, examples(table.columns[rest[0]]))):
            report.note(f"{names[rest[0]]!r}, the only column beside the time, is read as the close.")
            given["close"] = rest[0]
    missing = [role for role in PRICES if role not in given]
    if "close" in missing or 0 < len(missing) < 3:
        missing = ["close"] if "close" in missing else missing
        role = missing[0]
        hint = ""
        if role != "close":
            at = given["close"] + 1
            hint = f" If there is none, --columns {role}={at} uses the close: {at} is its position among the columns."
        if tickers:
            hint += " One-letter names count only when o, h, l and c are all there, and o and c lie between l and h."
        raise report.error(
            f"found no column for the {' or the '.join(missing)} among {_described(table)}. "
            f"Name it with --columns {role}=NAME.{hint}"
        )
