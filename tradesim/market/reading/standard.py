"""From a table as it was found to the standard columns and types. Rows keep their order, and are not yet checked."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa

from tradesim.market.reading.aliases import is_feature, key, rank
from tradesim.market.reading.headerless import holds_codes
from tradesim.market.reading.last_line import note_cut, price_is_cut
from tradesim.market.reading.numbers import (
    examples,
    find_decimal_mark,
    is_numeric,
    looks_like_number,
    parse_flags,
    parse_numbers,
)
from tradesim.market.reading.roles import Roles, find_roles
from tradesim.market.reading.table import UNNAMED_SYMBOL, NoRows, Report, Table, one_symbol
from tradesim.market.reading.times import looks_like_time, read_times
from tradesim.market.reading.wide import stack_if_wide
from tradesim.market.reading.zones import remember_zones, zone_in_label, zones_among
from tradesim.market.settings import OPTIONAL, PRICES, STANDARD, ReadSettings

FIXED_POINT = 1e9  # Databento's raw prices count billionths


def in_standard_order(columns: dict[str, pd.Series]) -> pd.DataFrame:
    features = [name for name in columns if is_feature(name)]
    order = [*STANDARD, *features, *(name for name in OPTIONAL if name in columns), *columns]
    return pd.DataFrame({name: columns[name] for name in order}, copy=False)


def standardise(table: Table, settings: ReadSettings, report: Report) -> tuple[pd.DataFrame, bool]:
    """The bars, and whether the table named their symbol. Consumes the table, to free its text early."""
    if not len(table):
        raise NoRows(f"{table.name} has no rows of bars.")
    stack_if_wide(table, settings, report)
    index = report.admit(table)
    report.layout.update(table.layout)
    table.columns = [column.set_axis(index) for column in table.columns]
    roles = find_roles(table, settings, report)
    given = roles.given
    prices = {given[name] for name in PRICES if name in given}
    others = [at for at in range(len(table.names)) if at not in prices and at not in _not_numbers(roles)]
    mark = settings.decimal or find_decimal_mark(
        [table.columns[at] for at in prices],
        [table.columns[at] for at in others],
        table.layout.get("separator") or "",
        report,
    )
    if not is_numeric(table.columns[given["close"]]):
        report.layout["decimal"] = mark

    bars = _read_prices(table, roles, mark, report)
    named = _read_symbols(table, roles, bars, report)
    zones = _read_times(table, roles, bars, settings, report)
    bars["volume"] = _read_volume(table, roles, bars["close"], mark, report)
    for name, at in given.items():
        if name in OPTIONAL or is_feature(name):
            bars[name] = _numbers(table.columns[at], name, mark, report)
    report.layout["columns"] = {name: table.names[at] or f"column {at + 1}" for name, at in given.items()}
    _read_the_rest(table, roles, bars, mark, report)
    table.columns.clear()
    pa.default_memory_pool().release_unused()
    frame = in_standard_order(bars)
    remember_zones(frame, zones)
    return frame, named


def _not_numbers(roles: Roles) -> list[int]:
    return [at for name, at in roles.given.items() if name in ("timestamp", "time", "symbol")]


def _read_prices(table: Table, roles: Roles, mark: str, report: Report) -> dict[str, pd.Series]:
    """Also drops from the table the rows that are no bars: blank, null, a repeated header, a footer."""
    positions = {name: roles.given[name] for name in PRICES if name in roles.given}
    prices, unreadable = {}, {}
    for name, at in positions.items():
        prices[name], marked = parse_numbers(table.columns[at], mark)
        if marked is not None:
            unreadable[name] = marked
    times = table.columns[roles.given["timestamp"]]
    empty = np.isnan(prices["close"].to_numpy())
    if empty.any():
        empty &= np.logical_and.reduce([np.isnan(column.to_numpy()) for column in prices.values()])
    rows = table.stacked or len(times)
    footer = np.resize(_footer(times.iloc[:rows], empty[:rows]), len(times)) & ~empty
    for name, marked in unreadable.items():
        text = table.columns[positions[name]]
        # Among rows with no price, only a dated one with digits for its close is a bar gone wrong.
        doubtful = np.flatnonzero(marked & empty)[:1_000] if name == "close" else np.empty(0, int)
        wrong = marked & ~empty & ~footer
        wrong[doubtful] = [
            bool(re.search(r"\d", str(text.iloc[row]))) and looks_like_time(str(times.iloc[row])) for row in doubtful
        ]
        _refuse_text(text, wrong, name, report)
    if empty.all():
        raise NoRows(f"{table.name} has no rows with prices. If other columns hold them, name those with --columns.")

    dropped = empty | footer
    cut = table.last_field
    if cut is not None and cut in positions.values() and not dropped[-1] and price_is_cut(table.columns[cut], prices):
        note_cut((table.first_line or 0) + len(table) - 1, table.name, report)
        dropped[-1] = True
    for at in positions.values():
        if at not in roles.volumes and list(roles.given.values()).count(at) == 1:
            table.columns[at] = prices["close"]
    if dropped.any():
        report.count("dropped {rows}, for having no prices.", times, empty & (not table.stacked))
        report.count("dropped {rows}, as a summary below the bars.", times, footer)
        table.columns = [column[~dropped] for column in table.columns]
        prices = {name: column[~dropped] for name, column in prices.items()}
    if key(table.names[roles.given["timestamp"]]) == "tsevent" and _in_billionths(prices["close"].to_numpy()):
        report.note("prices are whole numbers beside ts_event, as Databento writes them, so they are divided by 1e9.")
        prices = {name: column.where(column < 2.0**63) / FIXED_POINT for name, column in prices.items()}
    if len(prices) == 1:
        report.note("there are closes only, so open, high and low equal the close and orders fill at the next close.")
    return {name: prices.get(name, prices["close"]).copy(deep=False) for name in PRICES}


def _footer(times: pd.Series, empty: np.ndarray) -> np.ndarray:
    """The last rows, when a word such as Total stands in place of their time."""
    marked = np.zeros(len(times), bool)
    if times.dtype.kind in "iufM":
        return marked
    for row in range(len(times) - 1, max(len(times) - 20, 0), -1):
        text = times.iloc[row]
        if not empty[row] and not (isinstance(text, str) and re.fullmatch(r"\s*[^\W\d]{3}\D*", text)):
            break
        marked[row] = True
    return marked


def _in_billionths(close: np.ndarray) -> bool:
    return bool(np.nanmedian(np.abs(close)) >= 1e6 and not np.nansum(close % 1))


def _refuse_text(column: pd.Series, marked: np.ndarray, name: str, report: Report) -> None:
    if marked.any():
        text = str(column.iloc[marked.argmax()])[:60]
        others = f", nor in {marked.sum() - 1:,} more rows" if marked.sum() > 1 else ""
        marks = " If the decimal mark was mistaken, give it with --decimal." if looks_like_number(text) else ""
        raise report.error(
            f"{name} is {text!r} at {report.first(column, marked)}, which is not a number{others}. "
            f"Correct it, or name the columns with --columns.{marks}"
        )


def _numbers(column: pd.Series, name: str, mark: str, report: Report) -> pd.Series:
    values, unreadable = parse_numbers(column, mark)
    if unreadable is not None:
        if (flags := parse_flags(column)) is not None:
            return flags.astype(np.float64)
        _refuse_text(column, unreadable, name, report)
    return values


def _read_symbols(table: Table, roles: Roles, bars: dict[str, pd.Series], report: Report) -> bool:
    given = roles.given
    dates = table.columns[given["timestamp"]]
    clocks = table.columns[given["time"]] if "time" in given else None
    if "symbol" not in given and roles.maybe_symbol is not None and table.symbol is None:
        times = pd.DataFrame({"date": dates, "clock": 0 if clocks is None else clocks})
        repeats = times.duplicated().sum()
        labels = table.columns[roles.maybe_symbol]
        tells_apart = times.assign(symbol=labels).duplicated().sum() < repeats / 2 > len(times) / 20
        if tells_apart or (holds_codes(table.names[roles.maybe_symbol], labels) and labels.nunique() == 1):
            given["symbol"] = roles.maybe_symbol
    if "symbol" in given and table.columns[given["symbol"]].isna().all():
        del given["symbol"]
    if "symbol" in given:
        bars["symbol"] = _as_symbols(table.columns[given["symbol"]], report)
    else:
        bars["symbol"] = one_symbol(table.symbol or UNNAMED_SYMBOL, dates.index)
    return "symbol" in given or table.symbol is not None


def _read_times(
    table: Table, roles: Roles, bars: dict[str, pd.Series], settings: ReadSettings, report: Report
) -> dict[str, str | None]:
    """Returns each symbol's own zone."""
    given, symbols = roles.given, bars["symbol"].array
    labels = " ".join(table.names[given[name]] for name in ("timestamp", "time") if name in given)
    if not settings.timezone and (zone := zone_in_label(labels) or table.zone):
        settings = settings.model_copy(update={"timezone": zone})
    clocks = table.columns[given["time"]] if "time" in given else None
    bars["timestamp"], zones, used_clocks = read_times(
        table.columns[given["timestamp"]], clocks, symbols, settings, report
    )
    if not used_clocks:
        given.pop("time", None)
    kept = zones_among(table.kept_zones, symbols.categories)
    found = {name: own or old for name, own, old in zip(symbols.categories, zones, kept, strict=True)}
    report.zone = next(iter(found.values()), None)
    return found


def _as_symbols(column: pd.Series, report: Report) -> pd.Series:
    symbols = column.array if isinstance(column.dtype, pd.CategoricalDtype) else None
    codes, found = pd.factorize(column) if symbols is None else (symbols.codes, symbols.categories)
    names = [str(int(name) if isinstance(name, float) and name.is_integer() else name).strip() for name in found]
    names = [unicodedata.normalize("NFC", name) for name in names]  # an accent has two encodings
    categories = pd.Index(sorted(set(names) - {""}), dtype="str")
    if symbols is None or not categories.equals(found) or found.dtype != "str" or symbols.ordered:
        recode = np.append(categories.get_indexer(names), -1).astype(np.min_scalar_type(-len(categories) - 1))
        codes = recode[codes]
        column = pd.Series(pd.Categorical.from_codes(codes, categories, validate=False), index=column.index)
    if codes.min() < 0:
        raise report.error(f"the symbol is missing at {report.first(column, codes < 0)}. Fill it in on every row.")
    return column


def _read_volume(table: Table, roles: Roles, close: pd.Series, mark: str, report: Report) -> pd.Series:
    """Of several volumes, the one that counts units traded."""
    parts = [parse_numbers(table.columns[at], mark) for at in roles.volume_parts]
    if parts and all(unreadable is None and not ((part < 0) | (part % 1 > 0)).any() for part, unreadable in parts):
        up, down = (table.names[at] for at in roles.volume_parts)
        report.note(f"the volume is read as {up!r} plus {down!r}, as TradeStation splits it.")
        return parts[0][0] + parts[1][0]
    if not roles.volumes:
        return pd.Series(np.zeros(len(close)), index=close.index, copy=False)
    best, *rest = roles.volumes
    volume = _numbers(table.columns[best], "volume", mark, report)
    for at in rest:
        other, unreadable = parse_numbers(table.columns[at], mark)
        if unreadable is not None or not (other > 0).any():
            continue
        stands_in = rank(table.names[at], "volume") is not None and not (volume > 0).any()
        # A volume in money is about the volume in units times the price, which shows unless the price is near 1.
        is_money = abs((volume / (other * close)).median() - 1) < 0.05 < abs((volume / other).median() - 1) / 2
        if stands_in or is_money:
            best, volume = at, other
    roles.given["volume"] = best
    return volume


def _read_the_rest(table: Table, roles: Roles, bars: dict[str, pd.Series], mark: str, report: Report) -> None:
    """Features, and any other named column of numbers or booleans."""
    left_out = []
    for at, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        if at in roles.given.values() or not name:
            continue
        if is_feature(name):
            name = "feature_" + name[len("feature_") :]
            if name in bars:
                raise report.error(f"two columns are named {name!r}. Rename or remove one.")
            bars[name] = _numbers(column, name, mark, report)
        elif (values := _other_column(column, name, mark, report)) is None:
            left_out.append(name)
        else:
            while name in bars or name in OPTIONAL:
                name += "_2"
            bars[name] = values
    report.layout["left_out"] = left_out


def _other_column(column: pd.Series, name: str, mark: str, report: Report) -> pd.Series | None:
    if column.dtype.kind in "Mmc":
        return None
    if is_numeric(column):
        return column if isinstance(column.dtype, np.dtype) else column.astype(np.float64)
    if (flags := parse_flags(column)) is not None:
        return flags
    texts = examples(column)
    if texts and not any(map(looks_like_number, texts)):
        return None
    values, unreadable = parse_numbers(column, mark)
    if unreadable is None:
        return values
    if values.count() > unreadable.sum():
        report.note(
            f"left out the column {name!r}: {str(column.iloc[unreadable.argmax()])[:60]!r}, "
            f"at {report.first(column, unreadable)}, is not a number."
        )
    return None
