"""What looks wrong in valid bars."""

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.columns.returns import RETURNS_CURE
from tradesim.market.reading.notation.names import fold
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import first_rows, symbol_codes
from tradesim.market.settings import ReadSettings

MIN_SIGN_CHANGES = 5


def refuse_returns(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Refuse lone closes that change their sign as often as returns do. A spread that is near 0 does so far less."""
    close = bars["close"].to_numpy()
    if "close" in (settings.columns or ()) or close.min() >= 0 or (bars["high"] != bars["low"]).any():
        return
    codes = symbol_codes(bars)
    changes = ~first_rows(bars) & (close * np.roll(close, 1) < 0)
    counts = np.bincount(codes, changes)
    like_returns = counts >= np.maximum(MIN_SIGN_CHANGES, 0.25 * np.bincount(codes))
    report.refuse(
        f"the close changes its sign in {{rows}}, so these look like returns, not prices. {RETURNS_CURE} "
        "If they are prices, name them with --columns close=NAME.",
        bars,
        changes & like_returns[codes],
    )


def note_doubts(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Point out symbols that may be misspelled. These are guesses, so nothing is changed."""
    symbols = bars["symbol"].cat.categories

    # Most bytes are valid in several code pages, and only known column names tell those apart.
    encoding, guessed = report.layout.get("encoding", "utf"), [name for name in symbols if not name.isascii()]
    if guessed and not settings.encoding and not encoding.startswith("utf"):
        such = format_list(guessed, 3)
        report.note(f"the text is read as {encoding}, with symbols such as {such}. --encoding gives another.")

    # Twins are not merged, since some exchanges tell shares apart by a small letter.
    spellings: dict[str, list[str]] = {}
    for name in symbols:
        spellings.setdefault(fold(name).rstrip("."), []).append(name)
    if twins := [" and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1]:
        report.note(f"{format_list(twins, 4)} are read as different symbols. If they are the same, spell them alike.")
