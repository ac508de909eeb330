"""Runs the checks on large price jumps, and recognises splits that no column marks from the prices and the volume."""

from typing import TypeAlias

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.adjustment import adjusted_prices
from tradesim.market.periods import MIN_DAILY_NS, Period
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.jumps import (
    MIN_NEIGHBOURS,
    TRUST_JUMPS,
    Jump,
    find_jump_rows,
    format_bar_time,
    gap_ratio,
    jumps_within,
    moves_around,
    refuse_relistings_and_unit_changes,
    symbol_prefix,
)
from tradesim.market.reading.bars.spikes import convert_spikes, find_spikes, refuse_spikes
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import nanoseconds
from tradesim.market.settings import SPLIT, UNADJUSTED_CLOSE, ReadSettings

THREE_FOR_TWO = 1.5
COMMON_SPLITS = np.array([THREE_FOR_TWO, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])
SPLIT_TOLERANCE = 0.05  # between the logs of a gap and of a split's ratio
THREE_FOR_TWO_TOLERANCE = 0.015  # bad news often takes off about a third, so that split must match more closely
GAP_OVER_LARGEST_MOVE = 2  # a split's gap is at least this many times the largest move near it,
GAP_OVER_MEAN_MOVE = 15  # and this many times the mean move. A crash has wild moves around it
NEWS_VOLUME = 4  # a jump with over this many times the usual volume is taken for news
MIN_VOLUME_BARS = 5  # on each side of a split, to show that the volume has changed with it
MAX_VOLUME_MISFIT = 0.3  # between the logs of the volume's change and of the split's ratio

Splits: TypeAlias = dict[Jump, float]  # the new units for an old one, at each jump


def check_jumps(
    bars: pd.DataFrame, settings: ReadSettings, report: ReadReport, read_before: bool, traded_rows: int = 0
) -> pd.DataFrame:
    """Return sorted bars after checking their large price jumps for bad ticks, unit changes, reused tickers and splits.

    Such a jump is repaired or reported, or raises an InputError. In bars that are to be traded, a jump is recorded as a
    split if the volume confirms it. `read_before` means that the bars were loaded once already, so suspected splits are
    not reported again. The first `traded_rows` rows of a live feed have been traded, and are not changed.
    """
    if "jumps" in report.trusted:
        return bars
    adjusted, jump_rows = _adjust_and_find_jumps(bars, traded_rows)
    spikes = find_spikes(adjusted, jumps_within(adjusted, jump_rows, Period()))
    convertible = [spike for spike in spikes if spike.power is not None and spike.first_row >= traded_rows]
    if convertible:
        bars = convert_spikes(bars, convertible, report)
        adjusted, jump_rows = _adjust_and_find_jumps(bars, traded_rows)

    trading = settings.trading()
    period = Period.parse(trading.start, trading.end, settings.timezone) if trading else Period()
    jumps = jumps_within(adjusted, jump_rows, period)
    refuse_spikes(adjusted, find_spikes(adjusted, jumps), report)
    refuse_relistings_and_unit_changes(adjusted, jumps, report)
    suspected = _suspected_splits(adjusted, jumps)

    if trading and settings.adjust:
        # A split before the start matters too, since the features look back over it.
        jumps_to_end = jumps_within(adjusted, jump_rows, Period.parse(None, trading.end, settings.timezone))
        likely = _likely_splits(adjusted, jumps_to_end, is_feed=traded_rows > 0)
        confirmed = {jump: ratio for jump, ratio in likely.items() if _volume_confirms(bars, jump, ratio)}
        suspected = {jump: ratio for jump, ratio in suspected.items() if jump not in confirmed}
        unconfirmed = {jump: ratio for jump, ratio in likely.items() if jump in suspected}
        if unconfirmed and not trading.vouches_for_splits:
            raise report.error(
                f"{_describe(bars, unconfirmed)}. A backtest would count a split as a gain or a loss. Use adjusted "
                "prices, mark splits in a column named split, or leave those dates out with --start or --end. "
                f"{TRUST_JUMPS}"
            )
        if confirmed:
            bars = _add_confirmed_splits(bars, confirmed, report)

    if suspected and not read_before:
        _note_suspected_splits(bars, suspected, report)
    return bars


def _adjust_and_find_jumps(bars: pd.DataFrame, first_row: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the bars adjusted for known splits, dividends and rolls, and the rows that still have a large price jump.

    Rows before `first_row` are left out of the second result.
    """
    adjusted = adjusted_prices(bars)
    rows = find_jump_rows(adjusted)
    return adjusted, rows[rows >= first_row]


def _suspected_splits(bars: pd.DataFrame, jumps: list[Jump]) -> Splits:
    """Return the price jumps that may be stock splits, each mapped to its ratio of new shares per old share.

    Such a jump has the size of a common split, such as 2-for-1, and dwarfs the price moves of the bars around it.
    """
    ratios = {jump: _matching_split(bars, jump) for jump in jumps}
    return {jump: ratio for jump, ratio in ratios.items() if ratio is not None}


def _matching_split(bars: pd.DataFrame, jump: Jump) -> float | None:
    """Return the common split ratio (new shares per old share) that matches the size of a price jump, or None.

    It is also None unless the jump dwarfs the price moves of the bars around it.
    """
    log_drop = -np.log(gap_ratio(bars, jump))
    size = abs(log_drop)
    nearest = float(COMMON_SPLITS[np.abs(np.log(COMMON_SPLITS) - size).argmin()])
    tolerance = THREE_FOR_TWO_TOLERANCE if nearest == THREE_FOR_TWO else SPLIT_TOLERANCE
    if abs(np.log(nearest) - size) > tolerance:
        return None
    moves = moves_around(bars, jump)
    if moves is None or moves.max() > size / GAP_OVER_LARGEST_MOVE or moves.mean() > size / GAP_OVER_MEAN_MOVE:
        return None
    return nearest if log_drop > 0 else 1 / nearest


def _likely_splits(bars: pd.DataFrame, jumps: list[Jump], is_feed: bool) -> Splits:
    """Return the price jumps whose size, timing and volume all fit a stock split, each with its split ratio.

    A jump in a symbol's last bar is excluded, since a stock keeps trading after a split. With `is_feed` it is included,
    since more bars may come.
    """
    jumps = [jump for jump in jumps if is_feed or jump.row < jump.symbol_rows[-1]]
    return {jump: ratio for jump, ratio in _suspected_splits(bars, jumps).items() if _behaves_as_split(bars, jump)}


def _behaves_as_split(bars: pd.DataFrame, jump: Jump) -> bool:
    """Return whether a price jump looks like a split: between sessions, in an active stock, with no volume surge."""
    row = jump.row
    nearby = jump.neighbourhood
    times = nanoseconds(bars)
    step_ns = times[row] - times[row - 1]
    follows_a_break = step_ns >= MIN_DAILY_NS or step_ns > np.median(np.diff(times[nearby]))
    price_moves = np.count_nonzero(np.diff(bars["close"].to_numpy()[nearby])) >= MIN_NEIGHBOURS / 2

    volume = bars["volume"].to_numpy()
    split_effect = max(1, 1 / gap_ratio(bars, jump))  # a split itself multiplies the number of units traded
    usual_volume = np.median(volume[nearby.start : row]) * split_effect
    is_news = usual_volume > 0 and volume[row] > NEWS_VOLUME * usual_volume
    return bool(follows_a_break and price_moves and not is_news)


def _volume_confirms(bars: pd.DataFrame, jump: Jump, ratio: float) -> bool:
    """Return whether the usual volume changes by a split's ratio at the jump, in bars that are not yet adjusted."""
    if UNADJUSTED_CLOSE in bars and not np.isnan(bars[UNADJUSTED_CLOSE].iloc[jump.row]):
        return False
    volume = bars["volume"].to_numpy()
    before = volume[jump.neighbourhood.start : jump.row]
    after = volume[jump.row : jump.neighbourhood.stop]
    if min(len(before), len(after)) < MIN_VOLUME_BARS:
        return False
    usual_before = np.median(before)
    usual_after = np.median(after)
    if not min(usual_before, usual_after) > 0:
        return False
    misfit = abs(np.log(usual_after / usual_before / ratio))
    # For a small split the limit is tighter, so that a volume that does not change cannot pass.
    return bool(misfit < min(MAX_VOLUME_MISFIT, abs(np.log(ratio)) / 3))


def _add_confirmed_splits(bars: pd.DataFrame, splits: Splits, report: ReadReport) -> pd.DataFrame:
    """Return the bars with these inferred splits written into their column of split ratios, and tell the user."""
    report.note(f"{_describe(bars, splits)}. The volume confirms that, so they are traded as splits. {TRUST_JUMPS}")
    ratios = np.ones(len(bars))
    for jump, ratio in splits.items():
        ratios[jump.row] = ratio
    return bars.assign(**{SPLIT: ratios * bars.get(SPLIT, 1)})


def _note_suspected_splits(bars: pd.DataFrame, splits: Splits, report: ReadReport) -> None:
    """Add a notice about jumps that look like splits and are left in the prices, with the way to remove them."""
    unapplied_roles = ["adj_close", "pre_close", "adj_factor"]
    if SPLIT not in bars:
        unapplied_roles.append("split")
    can_adjust = any(column_for(bars, role) for role in unapplied_roles)
    cure = "Read it with adjust=True" if can_adjust else "Use adjusted prices, or leave those dates out"
    report.note(f"{_describe(bars, splits)}. The prices are left as they are. {cure}.")


def _format_ratio(ratio: float) -> str:
    """Return a split ratio (new shares per old share) in words, such as "3-for-2" for 1.5 or "1-for-10" for 0.1."""
    size = max(ratio, 1 / ratio)
    larger, smaller = (3, 2) if np.isclose(size, THREE_FOR_TWO) else (round(size), 1)
    return f"{larger}-for-{smaller}" if ratio > 1 else f"{smaller}-for-{larger}"


def _describe(bars: pd.DataFrame, splits: Splits) -> str:
    """Return the opening of a message about suspected splits, which counts them and lists their ratios and dates."""
    places = [
        f"{symbol_prefix(bars, jump.row)}{_format_ratio(ratio)} on {format_bar_time(bars, jump.row)}"
        for jump, ratio in splits.items()
    ]
    if len(places) == 1:
        return f"1 jump looks like an unadjusted split: {format_list(places)}"
    return f"{len(places):,} jumps look like unadjusted splits: {format_list(places, 8)}"
