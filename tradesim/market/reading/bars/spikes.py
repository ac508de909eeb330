"""Short stretches of prices that stand far from their calm neighbours, and come straight back."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.errors import format_list
from tradesim.market.reading.bars.jumps import MIN_JUMP, MIN_NEIGHBOURS, TRUST, Jump, gap_ratio, is_explained, place
from tradesim.market.reading.report import ReadReport
from tradesim.market.settings import PRICES, REAL_CLOSE

MIN_SPIKE = 4.5  # as a ratio; a little under 5
MAX_SPIKE_BARS = 10


class Spike(NamedTuple):
    first: int  # row
    back: Jump  # to the old level
    power: int  # of ten, by which the prices are off; 0 if the factor is no such power


def find_spikes(bars: pd.DataFrame, jumps: list[Jump]) -> list[Spike]:
    """Return the spikes that end in one of these jumps."""
    spikes: list[Spike] = []
    for jump in jumps:
        spike = _spike_before(bars, jump)
        if spike and (not spikes or spike.first > spikes[-1].back.row):  # the bars between two spikes are not one
            spikes.append(spike)
    return spikes


def refuse_spikes(bars: pd.DataFrame, spikes: list[Spike], report: ReadReport) -> None:
    if places := [place(bars, spike.back, report) for spike in spikes]:
        raise report.error(
            "the price stands far from its calm neighbours for a few bars, and comes straight back: "
            f"{format_list(places, 8)}. Correct or remove the bars before that. {TRUST}"
        )


def without_spikes(bars: pd.DataFrame, spikes: list[Spike], report: ReadReport) -> pd.DataFrame:
    """Return the bars with each of these spikes divided by its power of ten."""
    names = bars.columns.intersection([*PRICES, "adj_close", REAL_CLOSE])
    columns = {name: bars[name].to_numpy(copy=True) for name in names}
    changed = np.zeros(len(bars), bool)
    for first, back, power in spikes:
        changed[first : back.row] = True
        for prices in columns.values():
            stretch = prices[first : back.row]
            is_off = np.log10(stretch / prices[back.row]) / power > 0.5  # some of a bar's prices may be right
            stretch[is_off] /= 10.0**power
    report.count(
        "prices are a power of ten too high or too low in {rows}, and are converted to their neighbours' unit. "
        "--trust jumps leaves them as they are.",
        bars,
        changed,
    )
    repaired = np.array([columns[name][changed] for name in PRICES])
    columns["high"][changed] = repaired.max(axis=0)
    columns["low"][changed] = repaired.min(axis=0)
    return bars.assign(**columns)


def _spike_before(bars: pd.DataFrame, jump: Jump) -> Spike | None:
    if 1 / MIN_SPIKE < gap_ratio(bars, jump) < MIN_SPIKE:
        return None
    closes = bars["close"].to_numpy()[jump.around]
    if len(closes) < MIN_NEIGHBOURS or closes.min() <= 0 or is_explained(bars, jump):
        return None
    moves = np.diff(np.log(closes))
    is_large = np.abs(moves) > np.log(MIN_SPIKE)
    others = np.abs(moves[~is_large])
    if is_large.mean() > 0.25 or others.max() > np.log(MIN_JUMP):
        return None
    back = jump.row - jump.around.start - 1
    earlier = np.flatnonzero(is_large[:back])
    if not len(earlier) or back - (away := earlier[-1]) > MAX_SPIKE_BARS:
        return None
    if abs(moves[away] + moves[back]) > np.log(MIN_JUMP):
        return None
    size = (moves[away] - moves[back]) / 2
    power = round(size / np.log(10))
    is_power = abs(size - power * np.log(10)) <= max(0.05, 5 * others.mean())
    return Spike(int(jump.around.start + away + 1), jump, power if is_power else 0)
