"""Looks for signs that valid bars are not what the user meant: returns in place of prices, and misspelled symbols."""

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.columns.returns import RETURNS_CURE
from tradesim.market.reading.notation.names import fold_text
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import first_rows, symbol_codes
from tradesim.market.settings import ReadSettings

MIN_SIGN_CHANGES = 5  # closes look like returns if they change sign this many times,
MIN_SIGN_CHANGE_FRACTION = 0.25  # and in this fraction of their symbol's bars


def refuse_returns_as_prices(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Raise an InputError if bars that have only closes change their sign as often as returns do.

    The price of a spread that is near 0 changes its sign far less often.
    """
    close = bars["close"].to_numpy()
    user_named_close = "close" in (settings.columns or ())
    if user_named_close or close.min() >= 0 or (bars["high"] != bars["low"]).any():
        return
    codes = symbol_codes(bars)
    changes_sign = ~first_rows(bars) & (close * np.roll(close, 1) < 0)
    needed = np.maximum(MIN_SIGN_CHANGES, MIN_SIGN_CHANGE_FRACTION * np.bincount(codes))
    symbol_looks_like_returns = np.bincount(codes, changes_sign) >= needed
    report.refuse_rows(
        f"the close changes its sign in {{rows}}, so these look like returns, not prices. {RETURNS_CURE} "
        "If they are prices, name them with --columns close=NAME.",
        bars,
        changes_sign & symbol_looks_like_returns[codes],
    )


def warn_of_odd_symbols(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Add notices about symbols that may be garbled by their encoding, or spelled in two ways. Nothing is changed."""
    symbols = bars["symbol"].cat.categories

    # Most bytes are valid in several code pages, and only known column names tell those apart.
    encoding = report.layout.get("encoding", "utf-8")
    non_ascii = [symbol for symbol in symbols if not symbol.isascii()]
    if non_ascii and not settings.encoding and not encoding.startswith("utf"):
        examples = format_list(non_ascii, 3)
        report.note(f"the text is read as {encoding}, with symbols such as {examples}. --encoding gives another.")

    # Similar symbols are not merged, since some exchanges tell shares apart by a lower-case letter.
    spellings: dict[str, list[str]] = {}
    for symbol in symbols:
        spellings.setdefault(fold_text(symbol).rstrip("."), []).append(symbol)
    similar = [" and ".join(map(repr, group)) for group in spellings.values() if len(group) > 1]
    if similar:
        report.note(f"{format_list(similar, 4)} are read as different symbols. If they are the same, spell them alike.")
