"""Finds spikes: short runs of prices that stand far from their calm neighbours, and then come straight back."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.market.reading.bars.jumps import (
    MIN_JUMP,
    MIN_NEIGHBOURS,
    TRUST_JUMPS,
    Jump,
    describe_jumps,
    gap_ratio,
    is_explained,
    power_of_ten_tolerance,
)
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import PRICES, UNADJUSTED_CLOSE

MIN_SPIKE = 4.5  # as a ratio of prices: a little under 5
MAX_SPIKE_BARS = 10
MAX_LARGE_MOVE_FRACTION = 0.25  # of the moves near a spike may be as large as a spike's, if the prices are calm


class Spike(NamedTuple):
    """A short run of bars whose prices are far above or below those on both sides."""

    first_row: int
    end: Jump  # back to the old level
    power: int | None  # the power of ten by which the prices are off, or None if they are off by another factor


def find_spikes(bars: pd.DataFrame, jumps: list[Jump]) -> list[Spike]:
    """Return the spikes in the bars: short runs of outlying prices that then jump back to the earlier level.

    `jumps` lists the large gaps between a close and the next open. Each is tested as the possible end of a spike.
    """
    spikes: list[Spike] = []
    for jump in jumps:
        spike = _spike_ending_at(bars, jump)
        # The sound bars between two spikes would look like a spike too.
        if spike is not None and (not spikes or spike.first_row > spikes[-1].end.row):
            spikes.append(spike)
    return spikes


def refuse_spikes(bars: pd.DataFrame, spikes: list[Spike], report: ReadReport) -> None:
    """Raise an InputError that lists these spikes, if there are any."""
    if spikes:
        ends = describe_jumps(bars, [spike.end for spike in spikes], report)
        raise report.error(
            "the price stands far from its calm neighbours for a few bars, and comes straight back: "
            f"{ends}. Correct or remove the bars before that. {TRUST_JUMPS}"
        )


def convert_spikes(bars: pd.DataFrame, spikes: list[Spike], report: ReadReport) -> pd.DataFrame:
    """Return the bars with the prices in each of these spikes divided by the power of ten by which they are off."""
    names = bars.columns.intersection([*PRICES, "adj_close", UNADJUSTED_CLOSE])
    columns = {name: bars[name].to_numpy(copy=True) for name in names}
    in_spike = np.zeros(len(bars), bool)
    for spike in spikes:
        assert spike.power is not None
        rows = slice(spike.first_row, spike.end.row)
        in_spike[rows] = True
        for prices in columns.values():
            spike_prices = prices[rows]  # a view
            # Some of a bar's prices may be right. One is off if it is nearer to the spike's level than to the old one.
            is_off = np.log10(spike_prices / prices[spike.end.row]) / spike.power > 0.5
            spike_prices[is_off] /= 10.0**spike.power
    report.note_rows(
        "prices are a power of ten too high or too low in {rows}, and are converted to their neighbours' unit. "
        "--trust jumps leaves them as they are.",
        bars,
        in_spike,
    )
    converted = np.array([columns[name][in_spike] for name in PRICES])
    columns["high"][in_spike] = converted.max(axis=0)
    columns["low"][in_spike] = converted.min(axis=0)
    return bars.assign(**columns)


def _spike_ending_at(bars: pd.DataFrame, jump: Jump) -> Spike | None:
    """Return the short run of outlying prices that ends at this price gap, or None if there is no such run.

    There is one if `jump` reverses an equally large move a few bars earlier, and the bars around them are calm.
    """
    if 1 / MIN_SPIKE < gap_ratio(bars, jump) < MIN_SPIKE:
        return None
    closes = bars["close"].to_numpy()[jump.neighbourhood]
    if len(closes) < MIN_NEIGHBOURS or closes.min() <= 0 or is_explained(bars, jump):
        return None
    moves = np.diff(np.log(closes))
    is_large = np.abs(moves) > np.log(MIN_SPIKE)
    usual_moves = np.abs(moves[~is_large])
    if is_large.mean() > MAX_LARGE_MOVE_FRACTION or usual_moves.max() > np.log(MIN_JUMP):
        return None

    # Positions in `moves` of the move back to the old level, and of the one away from it.
    back = jump.row - jump.neighbourhood.start - 1
    earlier_large = np.flatnonzero(is_large[:back])
    if not len(earlier_large):
        return None
    away = earlier_large[-1]
    if back - away > MAX_SPIKE_BARS or abs(moves[away] + moves[back]) > np.log(MIN_JUMP):
        return None
    log_height = (moves[away] - moves[back]) / 2
    power = round(log_height / np.log(10))
    is_power_of_ten = power != 0 and abs(log_height - power * np.log(10)) <= power_of_ten_tolerance(usual_moves)
    first_row = int(jump.neighbourhood.start + away + 1)
    return Spike(first_row, jump, power if is_power_of_ten else None)
