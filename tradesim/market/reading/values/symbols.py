"""Each row's symbol, as a category."""

import re
import unicodedata

import numpy as np
import pandas as pd

from tradesim.files import storable
from tradesim.market.reading.columns.column import Column, ranked
from tradesim.market.reading.columns.roles import Roles
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import UNNAMED_SYMBOL

_DRESSED_CODE = re.compile(r"\d{4,}\.0|\d{1,3}(,\d{3})+")  # a numeric code, as a spreadsheet may show it
SHARE_SERIES = ("EQ", "BE", "BZ", "SM", "ST", "SZ")  # a share moves between these and stays the same share


def read_symbols(roles: Roles, columns: list[Column], stated: str | None, report: ReadReport) -> pd.Series:
    """`stated` is a symbol named outside the rows. Settles which column, if any, has the role."""
    sure = roles.sure
    if "symbol" not in sure and stated is None and (labels := roles.maybe_symbol):
        times = pd.DataFrame({role: sure[role].cells for role in ("timestamp", "time") if role in sure})
        repeats = times.duplicated().sum()
        tells_apart = times.assign(symbol=labels.cells).duplicated().sum() < repeats / 2 > len(times) / 20
        if tells_apart or (labels.holds_codes() and labels.cells.nunique() == 1):
            sure["symbol"] = labels
    if "symbol" in sure and sure["symbol"].cells.notna().any():
        return _as_categories(_with_series(sure["symbol"].cells, ranked(columns, "series"), report), report)
    sure.pop("symbol", None)
    index, names = sure["timestamp"].cells.index, pd.Index([storable(stated or UNNAMED_SYMBOL)], dtype="str")
    return pd.Series(pd.Categorical.from_codes(np.zeros(len(index), np.int8), names, validate=False), index)


def _with_series(symbols: pd.Series, found: list[Column], report: ReadReport) -> pd.Series:
    """India's exchange lists a company's bonds and warrants under its share's symbol, each in its own series."""
    if not found:
        return symbols
    series = found[0].cells.astype("string").str.strip()
    is_share = series.isin(SHARE_SERIES)
    if is_share.all() or not is_share.any():
        return symbols
    is_other = (~is_share & series.notna()).to_numpy()
    report.count(f"{found[0].name} is not a share's in {{rows}}, so it is added to the symbol there.", series, is_other)
    names = symbols.astype("string").str.strip()
    return names.mask(is_other, names + "-" + series)


def _as_categories(cells: pd.Series, report: ReadReport) -> pd.Series:
    symbols = cells.array if isinstance(cells.dtype, pd.CategoricalDtype) else None
    codes, labels = pd.factorize(cells) if symbols is None else (symbols.codes, symbols.categories)
    names = [str(int(name) if isinstance(name, float) and name.is_integer() else name).strip() for name in labels]
    names = [unicodedata.normalize("NFC", name) for name in names]  # an accent has two encodings
    names = [re.sub(r",|\.0+", "", name) if _DRESSED_CODE.fullmatch(name) else name for name in names]
    categories = pd.Index(sorted(set(names) - {""}), dtype="str")
    if symbols is None or not categories.equals(labels) or labels.dtype != "str" or symbols.ordered:
        codes = np.append(categories.get_indexer(names), -1).astype(np.min_scalar_type(-len(categories) - 1))[codes]
        cells = pd.Series(pd.Categorical.from_codes(codes, categories, validate=False), index=cells.index)
    report.refuse("the symbol is missing at {first}. Fill it in on every row.", cells, codes < 0)
    return cells
