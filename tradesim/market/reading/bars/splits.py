"""Splits that no column marks, as told from the prices and the volume."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.adjustment import adjusted_prices
from tradesim.market.periods import DAY_NS, Period
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.jumps import (
    MIN_NEIGHBOURS,
    TRUST,
    Jump,
    gap_ratio,
    jump_rows,
    jumps_within,
    moves_around,
    refuse_breaks,
    show_symbol,
    show_when,
)
from tradesim.market.reading.bars.spikes import find_spikes, refuse_spikes, without_spikes
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import nanoseconds
from tradesim.market.settings import REAL_CLOSE, SPLIT, ReadSettings

SPLITS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
NEWS_VOLUME = 4  # times the usual, at which a jump is taken for news
MIN_VOLUME_BARS = 5  # on each side of a split, to show that the volume has changed with it
MAX_VOLUME_MISFIT = 0.3  # between the logs of the volume's change and of the split's ratio


class SuspectedSplit(NamedTuple):
    row: int  # the first bar after it
    ratio: str


def suspected_splits(bars: pd.DataFrame) -> list[SuspectedSplit]:
    """Return the gaps by a round ratio between bars that are otherwise calm."""
    jumps = jumps_within(bars, jump_rows(bars), Period())
    return [SuspectedSplit(jump.row, _show(ratio)) for jump, ratio in _suspects(bars, jumps).items()]


def with_jumps_checked(
    bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, read_before: bool, known: int = 0
) -> pd.DataFrame:
    """Repair or refuse jumps that no holder earned. Bars to be traded get the splits that their volume confirms.

    A feed gives the number of first rows that are `known`, since it has traded them. Its last row is not a final one.
    """
    if "jumps" in report.trusted:
        return bars
    prices = adjusted_prices(bars)
    rows = jump_rows(prices)
    spikes = find_spikes(prices, jumps_within(prices, rows[rows >= known], Period()))
    if convertible := [spike for spike in spikes if spike.power and spike.first >= known]:
        bars = without_spikes(bars, convertible, report)
        prices = adjusted_prices(bars)
        rows = jump_rows(prices)
    rows = rows[rows >= known]

    trading = settings.trading()
    period = Period.parse(trading.start, trading.end, settings.timezone) if trading else Period()
    traded = jumps_within(prices, rows, period)
    refuse_spikes(prices, find_spikes(prices, traded), report)
    refuse_breaks(prices, traded, report)
    suspects = _suspects(prices, traded)

    if trading and settings.adjust:
        # A split before the start matters too, since the features look back over it.
        up_to_end = jumps_within(prices, rows, Period.parse(None, trading.end, settings.timezone))
        up_to_end = [jump for jump in up_to_end if known or jump.row < jump.symbol_rows[-1]]  # the share trades on
        likely = {jump: ratio for jump, ratio in _suspects(prices, up_to_end).items() if _is_likely(prices, jump)}
        sure = {jump: ratio for jump, ratio in likely.items() if _volume_confirms(bars, jump, ratio)}
        doubted = {jump: ratio for jump, ratio in likely.items() if jump in suspects and jump not in sure}
        if doubted and not trading.vouches_for_splits:
            raise report.error(
                f"{_describe(bars, doubted)}. A backtest would count a split as a gain or a loss. Use adjusted prices, "
                f"mark splits in a column named split, or leave those dates out with --start or --end. {TRUST}"
            )
        if sure:
            report.note(f"{_describe(bars, sure)}. The volume confirms that, so they are traded as splits. {TRUST}")
            ratios = np.ones(len(bars))
            ratios[[jump.row for jump in sure]] = list(sure.values())
            bars = bars.assign(**{SPLIT: ratios * bars.get(SPLIT, 1)})
            suspects = {jump: ratio for jump, ratio in suspects.items() if jump not in sure}

    if suspects and not read_before:
        roles = ["adj_close", "pre_close", "adj_factor"] + ["split"] * (SPLIT not in bars)
        can_adjust = any(column_for(bars, role) for role in roles)
        cure = "Read it with adjust=True" if can_adjust else "Use adjusted prices, or leave those dates out"
        report.note(f"{_describe(bars, suspects)}. The prices are left as they are. {cure}.")
    return bars


def _suspects(bars: pd.DataFrame, jumps: list[Jump]) -> dict[Jump, float]:
    return {jump: ratio for jump in jumps if (ratio := _split_ratio(bars, jump))}


def _split_ratio(bars: pd.DataFrame, jump: Jump) -> float | None:
    """Return the new units for an old one, if the gap is a round ratio between calm bars. A crash has wild ones."""
    gap = -np.log(gap_ratio(bars, jump))
    nearest = float(SPLITS[np.abs(np.log(SPLITS) - abs(gap)).argmin()])
    # Bad news often takes off about a third, so three-for-two has to match more closely.
    if abs(np.log(nearest) - abs(gap)) > (0.015 if nearest == 1.5 else 0.05):
        return None
    moves = moves_around(bars, jump)
    if moves is None or moves.max() > abs(gap) / 2 or moves.mean() > abs(gap) / 15:
        return None
    return nearest if gap > 0 else 1 / nearest


def _is_likely(bars: pd.DataFrame, jump: Jump) -> bool:
    """A split takes effect while the market is closed, and brings no rush of orders."""
    row, around = jump.row, jump.around
    times, volume = nanoseconds(bars), bars["volume"].to_numpy()
    step_ns = times[row] - times[row - 1]
    follows_a_break = step_ns >= 0.9 * DAY_NS or step_ns > np.median(np.diff(times[around]))
    price_moves = np.count_nonzero(np.diff(bars["close"].to_numpy()[around])) >= MIN_NEIGHBOURS / 2
    usual_volume = np.median(volume[around.start : row]) * max(1, 1 / gap_ratio(bars, jump))
    is_news = volume[row] > NEWS_VOLUME * usual_volume > 0
    return bool(follows_a_break and price_moves and not is_news)


def _volume_confirms(bars: pd.DataFrame, jump: Jump, ratio: float) -> bool:
    """Return whether the usual volume changes by the split's ratio, in prices that nothing else has adjusted."""
    if REAL_CLOSE in bars and not np.isnan(bars[REAL_CLOSE].iloc[jump.row]):
        return False
    volume = bars["volume"].to_numpy()
    before, after = volume[jump.around.start : jump.row], volume[jump.row : jump.around.stop]
    if min(len(before), len(after)) < MIN_VOLUME_BARS or not min(np.median(before), np.median(after)) > 0:
        return False
    misfit = abs(np.log(np.median(after) / np.median(before) / ratio))
    return bool(misfit < min(MAX_VOLUME_MISFIT, abs(np.log(ratio)) / 3))


def _show(ratio: float) -> str:
    size = max(ratio, 1 / ratio)
    more, fewer = (3, 2) if size < 1.75 else (round(size), 1)
    return f"{more}-for-{fewer}" if ratio > 1 else f"{fewer}-for-{more}"


def _describe(bars: pd.DataFrame, splits: dict[Jump, float]) -> str:
    places = [
        f"{show_symbol(bars, jump.row)}{_show(ratio)} on {show_when(bars, jump.row)}" for jump, ratio in splits.items()
    ]
    many = f"{len(places):,} jumps look like unadjusted splits"
    return f"{many if len(places) > 1 else '1 jump looks like an unadjusted split'}: {format_list(places, 8)}"
