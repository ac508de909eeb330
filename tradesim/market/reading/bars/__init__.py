"""Stage 5, bars: the pieces of a source joined, checked, sorted and adjusted."""

import pandas as pd

from tradesim.errors import format_list, suggest
from tradesim.market.reading.bars.adjusting import adjusted
from tradesim.market.reading.bars.checks import checked, with_open_before_close
from tradesim.market.reading.bars.delistings import with_delistings
from tradesim.market.reading.bars.joining import join
from tradesim.market.reading.bars.order import sort_bars
from tradesim.market.reading.bars.rates import funding_paid_once, refuse_filled_funding, refuse_percent_rates
from tradesim.market.reading.bars.returns import has_returns, priced
from tradesim.market.reading.bars.stamps import stamped_at_open
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.values import Piece
from tradesim.market.settings import ReadSettings


def make_bars(pieces: list[Piece], settings: ReadSettings, report: ReadReport, read_before: bool) -> pd.DataFrame:
    """Empties the list, so that the bars are not held twice."""
    bars = join(pieces, report)
    pieces.clear()
    known = list(bars["symbol"].cat.categories)
    for name in settings.symbol or ():
        if name not in known:
            hint = suggest(name, known) or suggest(name.upper(), known)
            raise report.error(f"there is no symbol {name!r}.{hint} It holds {format_list(known)}.")
    if settings.symbol and set(settings.symbol) != set(known):
        bars = bars[bars["symbol"].isin(settings.symbol)]
    if has_returns(bars):  # compounding needs the rows in order, and the checks need prices
        bars = checked(with_delistings(priced(sort_bars(bars, report), report), report), report)
    else:
        bars = checked(with_delistings(bars, report), report, sort=True)
    if len(bars) < 2:
        raise report.error("too few bars: there is 1, and at least 2 are needed.")
    if not read_before and "open" not in (settings.columns or ()):
        bars = with_open_before_close(bars, report)
    bars = stamped_at_open(bars, settings, report)
    refuse_filled_funding(bars, settings, report)
    refuse_percent_rates(bars, settings, report)
    bars = funding_paid_once(bars, settings, report)
    return adjusted(bars, settings, report) if settings.adjust else bars
