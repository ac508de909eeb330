"""Checks funding rates that may have been filled forward, and risk-free rates that may be percentages."""

import numpy as np
import pandas as pd

from tradesim.market.periods import HOUR_NS
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import first_rows, nanoseconds, symbol_codes
from tradesim.market.settings import ReadSettings

FUNDING = "funding_rate"
COMMON_FUNDING_HOURS = (8, 4, 1)
MIN_REPEATS = 8  # of a funding rate from one bar to the next, before it is suspected of being filled forward
MIN_ON_SCHEDULE = 0.9  # of the changes in such a rate come at the same point in the funding period
MAX_PLAUSIBLE_RATE = 0.2  # for a year. 0.25 is far more often a percentage than a fraction


def pay_funding_once(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return the bars with a funding rate that was filled forward kept only in the first bar of each funding period.

    The period comes from the `funding_hours` setting or the file's own column. Without either, nothing changes.
    """
    hours_column = column_for(bars, "funding_hours")
    if FUNDING not in bars or not (settings.funding_hours or hours_column):
        return bars
    codes = symbol_codes(bars)
    hours = settings.funding_hours or bars[hours_column].where(bars[hours_column] > 0).groupby(codes).ffill()
    period_ns = np.asarray(hours) * HOUR_NS
    times = pd.Series(nanoseconds(bars), bars.index)
    previous_times = times.groupby(codes).shift()
    rates = bars[FUNDING].fillna(0)

    in_same_period = times // period_ns == previous_times // period_ns
    follows_a_payment = in_same_period & (rates.groupby(codes).shift() != 0)
    # A symbol's first bar follows no other. Its rate is a copy if the period began earlier and the next bar has one.
    starts_mid_period = previous_times.isna() & (times % period_ns > 0) & (rates.groupby(codes).shift(-1) != 0)
    is_copy = (rates != 0) & (follows_a_payment | starts_mid_period)
    if not is_copy.any():
        return bars
    message = f"{FUNDING} is paid once a period, so it is not paid again in {{rows}}."
    report.note_rows(message, bars, is_copy.to_numpy())
    return bars.assign(**{FUNDING: bars[FUNDING].mask(is_copy, 0)})


def refuse_filled_funding(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Raise an InputError if a funding rate seems to be filled forward, since it would then be paid in every bar.

    Such a rate repeats from bar to bar, and changes only once in a common funding period, if at all.
    """
    if FUNDING not in bars or "funding" in report.trusted:
        return
    if settings.funding_hours or column_for(bars, "funding_hours"):
        return
    times = nanoseconds(bars)
    steps_ns = np.diff(times, prepend=0)
    rates = np.nan_to_num(bars[FUNDING].to_numpy())
    previous_rates = np.roll(rates, 1)
    both_have_rates = ~first_rows(bars) & (rates != 0) & (previous_rates != 0)
    is_unchanged = rates == previous_rates
    for hours in COMMON_FUNDING_HOURS:
        period_ns = hours * HOUR_NS
        is_within_period = both_have_rates & (steps_ns < period_ns)
        is_repeat = is_within_period & is_unchanged
        if is_repeat.sum() < MIN_REPEATS:
            continue
        # A change that follows a gap in the bars may have come at any time within it.
        follows_no_gap = steps_ns == steps_ns[is_within_period].min()
        change_phases = pd.Series(times[is_within_period & ~is_unchanged & follows_no_gap] % period_ns)
        if change_phases.empty or change_phases.value_counts(normalize=True).max() >= MIN_ON_SCHEDULE:
            report.refuse_rows(
                f"{FUNDING} repeats the bar before in {{rows}}, as a rate for {hours} hours does when it is filled "
                f"forward. If it is paid once in {hours} hours, give --funding-hours {hours}. "
                "If it is paid in every bar, give --trust funding.",
                bars,
                is_repeat,
            )


def refuse_percent_rates(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Raise an InputError if the risk-free rate's unit is unclear, as when 0.5 might mean 0.5% or 50% a year."""
    trading = settings.trading()
    if trading is None or "rates" in report.trusted:
        return
    name = trading.rate_column
    if name not in bars or bars[name].dtype.kind not in "fiu":
        return
    sizes = bars[name].abs()
    largest = sizes.max()
    if MAX_PLAUSIBLE_RATE <= largest < 1:  # the engine refuses higher ones, even if they are trusted
        report.refuse_rows(
            f"the unit of {name} is unclear: it is {MAX_PLAUSIBLE_RATE} or more in {{rows}}, and {largest:g} as a "
            f"fraction is {100 * largest:g}% a year. If it is in percent, divide it by 100. "
            "If it is a fraction, give --trust rates.",
            bars,
            (sizes >= MAX_PLAUSIBLE_RATE).to_numpy(),
        )
