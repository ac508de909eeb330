"""Finds the columns that hold the prices, the volume and the symbol, by their names."""

import re
from dataclasses import dataclass

from tradesim.errors import format_list
from tradesim.market.reading.columns.column import (
    Column,
    columns_for_role,
    describe_columns,
    fraction_outside_range,
    sample_numbers,
)
from tradesim.market.reading.notation.names import normalize_name, role_rank
from tradesim.market.reading.notation.numbers import looks_like_number
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import OPTIONAL, PRICES

_DERIVED_VOLUME = re.compile(r"ma\d*$|avg|average|change|ratio|taker|buy|sell|adj|up|down|bid|ask|log|rel|score|\d|%")
_UNIT_COUNTS = ("shares", "units", "quantity", "qty", "contracts", "anzahl", "titres")
_AFFIXED_NAME = re.compile("(?P<prefix>.*?)(?P<field>open|high|low|adjclose|adjusted$|close|volume)(?P<suffix>.*)")
_QUOTE_LETTER = re.compile("(?P<side>bid|ask|mid)(?P<letter>[ohlc])")
_PRICE_LETTERS = dict(zip("ohlc", PRICES, strict=True))
_FIELD_LETTERS = (*_PRICE_LETTERS, "v")


@dataclass
class Roles:
    """Which columns of a table hold the time, the prices and other standard fields, judging by their names.

    For the volume and the symbol it only lists candidates, which are later confirmed from the columns' values.
    """

    assigned: dict[str, Column]  # by role, which is a standard column name. "time" is the time of day
    volume_candidates: list[Column]  # likeliest first
    up_and_down_volume: list[Column]  # the volume traded on rising and on falling prices, or empty
    symbol_candidate: Column | None  # it is the symbol only if it separates rows that have the same time


def find_roles(
    columns: list[Column],
    unassigned: list[Column],
    times: dict[str, Column],
    given: dict[str, Column],
    report: ReadReport,
) -> Roles:
    """Return which columns hold the prices, the volume, the symbol and the optional values.

    `times` holds the time columns, `given` the roles that the user has set, and `unassigned` the remaining columns.
    Raise an InputError unless there are all four prices, or a close alone.
    """
    tickers = _one_letter_tickers(columns, unassigned)
    fields = [column for column in unassigned if column not in tickers]
    candidates = _candidates_by_role(columns, fields, given)
    if "close" not in given and not all(role in given or candidates[role] for role in PRICES):
        has_plain_price = any(candidates.get(role) for role in PRICES)
        affixed = _affixed_prices(unassigned, has_plain_price, report)
        candidates |= {role: [column] for role, column in affixed.items() if role not in given}
    best = {role: _best_candidate(role, found, report) for role, found in candidates.items() if found}
    assigned = times | best | given

    if not any(role in assigned for role in PRICES):
        close = _substitute_close(columns, fields, unassigned, assigned, report)
        if close is not None:
            assigned["close"] = close
    _require_prices(columns, assigned, bool(tickers), report)
    if assigned.get("adj_close") is assigned["close"]:
        del assigned["adj_close"]

    volumes = [assigned.pop("volume")] if "volume" in assigned else _volume_candidates(unassigned, fields)
    up_and_down = [] if volumes else _up_and_down_volume(unassigned)
    roles = Roles(assigned, volumes, up_and_down, _symbol_candidate(unassigned, assigned))
    for column in candidates.get("adj_close", [])[1:]:
        column.name = ""  # if it were kept, it would adjust the bars again when they are next read
    return roles


def _one_letter_tickers(columns: list[Column], unassigned: list[Column]) -> list[Column]:
    """Return the columns named O, H, L, C or V that are ticker symbols, and not abbreviations of OHLCV fields.

    They count as fields only if O, H, L and C are all present and form valid bars.
    """
    bare_names = [normalize_name(re.sub(r"[(\[].*", "", column.name)) for column in columns]
    lettered = [column for column in unassigned if bare_names[column.position] in _FIELD_LETTERS]
    if not lettered or not all(letter in bare_names for letter in _PRICE_LETTERS):
        return lettered
    prices = sample_numbers([columns[bare_names.index(letter)] for letter in _PRICE_LETTERS])
    return [] if fraction_outside_range(*prices) <= 0.5 else lettered


def _candidates_by_role(
    columns: list[Column], fields: list[Column], given: dict[str, Column]
) -> dict[str, list[Column]]:
    """Return, for each standard name such as "close" not in `given`, the matching columns in `fields`, best first."""
    open_roles = [role for role in ("symbol", *PRICES, *OPTIONAL) if role not in given]
    candidates = {role: columns_for_role(fields, role) for role in open_roles}
    if "close" in candidates and not candidates["close"]:
        # The user may have named the close to stand in for another price, and it is then still the close.
        given_prices = [given.get(role) for role in PRICES]
        candidates["close"] = columns_for_role((column for column in columns if column in given_prices), "close")
    if "adj_close" in candidates:  # a flag may be called `adjusted` too
        candidates["adj_close"] = [column for column in candidates["adj_close"] if not column.holds_flags()]
    return candidates


def _best_candidate(role: str, candidates: list[Column], report: ReadReport) -> Column:
    """Return the best of the ranked `candidates` for a standard column such as "close".

    Raise an InputError if another candidate ranks equally and holds different values.
    """
    best, *others = candidates
    for other in others:
        if role_rank(other.name, role) == role_rank(best.name, role) and not other.cells.equals(best.cells):
            raise report.error(
                f"columns {best.position + 1} and {other.position + 1}, {best.name!r} and {other.name!r}, could both "
                f"be the {role}. Choose one by name or number, as in --columns {role}={best.position + 1}."
            )
    return best


def _affixed_prices(unassigned: list[Column], has_plain_price: bool, report: ReadReport) -> dict[str, Column]:
    """Return the price columns whose names share a prefix or suffix, such as AAPL.Open, keyed by "open", "close" etc.

    Of bid, ask and mid prices, the mid is chosen, or else the bid. Any other choice between sets raises an error. A
    close on its own counts as a set only if there is no full set, and no plainly named price (`has_plain_price`).
    """
    groups = _group_by_affix(unassigned)
    price_sets = {affix: group for affix, group in groups if all(role in group for role in PRICES)}
    if not price_sets and not has_plain_price:
        # A close alone will do, unless its name shows it to be a time, an earlier close or a change.
        price_sets = {
            affix: group
            for affix, group in groups
            if "close" in group and not re.search("time|date|prev|pre$|%", affix)
        }
    first_set = next(iter(price_sets.values()), {})
    if len(price_sets) <= 1:
        return first_set
    affixes = format_list(list(price_sets))
    for side in ("mid", "bid"):
        if side in price_sets:
            report.note(f"there are prices for {affixes}; the {side} is used. --columns picks others.")
            return price_sets[side]
    example = ",".join(f"{role}={column.name}" for role, column in first_set.items())
    raise report.error(f"there are several sets of prices: {affixes}. Choose, as in --columns '{example}'.")


def _group_by_affix(columns: list[Column]) -> list[tuple[str, dict[str, Column]]]:
    """Group price and volume columns by the prefix or suffix in their names, such as "bid" in bidopen and bidclose.

    Return a pair for each group: that text, and the group's columns by standard name, such as "open".
    """
    groups: dict[tuple[str, str], dict[str, Column]] = {}  # by prefix and suffix
    for column in columns:
        name = normalize_name(column.name)
        if parts := _AFFIXED_NAME.fullmatch(name):
            role = "adj_close" if parts["field"].startswith("adj") else parts["field"]
            groups.setdefault((parts["prefix"], parts["suffix"]), {})[role] = column
        elif parts := _QUOTE_LETTER.fullmatch(name):
            groups.setdefault((parts["side"], ""), {})[_PRICE_LETTERS[parts["letter"]]] = column
    # Adj Close is also the close of Adj Open, Adj High and Adj Low.
    adjusted_close = groups.get(("", ""), {}).get("adj_close")
    if adjusted_close is not None and ("adj", "") in groups:
        groups["adj", ""]["close"] = adjusted_close
    return [(prefix + suffix, group) for (prefix, suffix), group in groups.items()]


def _substitute_close(
    columns: list[Column],
    fields: list[Column],
    unassigned: list[Column],
    assigned: dict[str, Column],
    report: ReadReport,
) -> Column | None:
    """Return the column to use as the close in a table that names no price, or None if there is none.

    That is the adjusted close, or else a column of numbers that is the only one beside the time.
    """
    if "adj_close" in assigned:
        return assigned["adj_close"]
    taken = {*assigned.values(), *columns_for_role(fields, "volume")}
    spare = next((column for column in unassigned if column.name and column not in taken), None)
    if len(columns) != 2 or spare is None or not any(map(looks_like_number, spare.examples)):
        return None
    report.note(f"{spare.name!r}, the only column beside the time, is read as the close.")
    return spare


def _require_prices(columns: list[Column], assigned: dict[str, Column], has_tickers: bool, report: ReadReport) -> None:
    """Raise an InputError that names the missing prices, unless the table has all four or the close alone."""
    found = [role for role in PRICES if role in assigned]
    if found in (list(PRICES), ["close"]):
        return
    if "close" in found:
        missing = [role for role in PRICES if role not in found]
        number = assigned["close"].position + 1
        hint = (
            f" If there is none, --columns {missing[0]}={number} uses the close: "
            f"{number} is its position among the columns."
        )
    else:
        missing = ["close"]
        hint = ""
    if has_tickers:
        hint += " One-letter names count only when o, h, l and c are all there, and o and c lie between l and h."
    raise report.error(
        f"found no column for the {' or the '.join(missing)} among {describe_columns(columns)}. "
        f"Name it with --columns {missing[0]}=NAME.{hint}"
    )


def _volume_candidates(unassigned: list[Column], fields: list[Column]) -> list[Column]:
    """Return the columns that may hold the volume, likeliest first: known names, then any other with "volume" in it."""
    names = {column: normalize_name(column.name) for column in unassigned}
    loose_matches = [column for column, name in names.items() if "volume" in name and not _DERIVED_VOLUME.search(name)]
    volumes = list(dict.fromkeys(columns_for_role(fields, "volume") + loose_matches))
    if not volumes:
        return []  # without a volume beside it, "shares" could as well be a position or the shares outstanding
    return volumes + [column for column, name in names.items() if name in _UNIT_COUNTS]


def _up_and_down_volume(unassigned: list[Column]) -> list[Column]:
    """Return the Up and Down columns into which TradeStation splits an intraday bar's volume, or else an empty list."""
    by_side = {re.sub("(volume|vol|ticks)$", "", normalize_name(column.name)): column for column in unassigned}
    if "up" not in by_side or "down" not in by_side:
        return []
    pair = [by_side["up"], by_side["down"]]
    return [] if all(column.holds_flags() for column in pair) else pair


def _symbol_candidate(unassigned: list[Column], assigned: dict[str, Column]) -> Column | None:
    """Return a column that might hold the symbol: one with a name like "asset", or unnamed text among the first two."""
    named = columns_for_role(unassigned, "possible_symbol")
    if named:
        return named[0]
    for column in unassigned:
        is_spare = column.position < 2 and not column.name and column not in assigned.values()
        if is_spare and not any(map(looks_like_number, column.examples)):
            return column
    return None
