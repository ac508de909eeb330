"""Funding rates that were filled forward, and risk-free rates that may be percentages."""

import numpy as np
import pandas as pd

from tradesim.market.periods import SECOND_NS
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import first_rows, nanoseconds, symbol_codes
from tradesim.market.settings import ReadSettings

FUNDING = "funding_rate"
HOUR_NS = 3_600 * SECOND_NS
COMMON_FUNDING_HOURS = (8, 4, 1)
MIN_REPEATS = 8
MAX_PLAUSIBLE_RATE = 0.2  # a year; 0.25 is far more often a percentage than a fraction


def funding_paid_once(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> pd.DataFrame:
    """Return the bars with a rate that was filled forward left only in the first bar of each funding period."""
    stated_hours = column_for(bars, "funding_hours")
    if FUNDING not in bars or not (settings.funding_hours or stated_hours):
        return bars
    codes = symbol_codes(bars)
    hours = settings.funding_hours or bars[stated_hours].where(bars[stated_hours] > 0).groupby(codes).ffill()
    period_ns = np.asarray(hours) * HOUR_NS
    times = pd.Series(nanoseconds(bars), bars.index)
    rates = bars[FUNDING].fillna(0)
    in_same_period = times // period_ns == times.groupby(codes).shift() // period_ns
    # A symbol's first bar follows no other, and is a copy unless a period begins with it.
    starts_late = times.groupby(codes).shift().isna() & (times % period_ns > 0) & (rates.groupby(codes).shift(-1) != 0)
    is_copy = (rates != 0) & (starts_late | (in_same_period & (rates.groupby(codes).shift() != 0)))
    report.count(f"{FUNDING} is paid once a period, so it is not paid again in {{rows}}.", bars, is_copy.to_numpy())
    return bars.assign(**{FUNDING: bars[FUNDING].mask(is_copy, 0)}) if is_copy.any() else bars


def refuse_filled_funding(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Refuse a rate that repeats from bar to bar, and changes only once in a usual funding period, if at all."""
    if FUNDING not in bars or "funding" in report.trusted:
        return
    if settings.funding_hours or column_for(bars, "funding_hours"):
        return
    times = nanoseconds(bars)
    rates = np.nan_to_num(bars[FUNDING].to_numpy())
    steps = np.diff(times, prepend=0)
    follows = ~first_rows(bars) & (rates != 0) & (np.roll(rates, 1) != 0)
    same = rates == np.roll(rates, 1)
    for hours in COMMON_FUNDING_HOURS:
        period_ns = hours * HOUR_NS
        close_by = follows & (steps < period_ns)
        repeats = close_by & same
        if repeats.sum() < MIN_REPEATS:
            continue
        phases = times[close_by & ~same & (steps == steps[close_by].min())] % period_ns
        if not len(phases) or pd.Series(phases).value_counts(normalize=True).iloc[0] >= 0.9:
            report.refuse(
                f"{FUNDING} repeats the bar before in {{rows}}, as a rate for {hours} hours does when it is filled "
                f"forward. If it is paid once in {hours} hours, give --funding-hours {hours}. "
                "If it is paid in every bar, give --trust funding.",
                bars,
                repeats,
            )


def refuse_percent_rates(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> None:
    """Refuse a risk-free rate that could be in either unit, if these settings would have cash earn it."""
    if not (trading := settings.trading()):
        return
    name = trading.rate_column
    if name not in bars or "rates" in report.trusted or bars[name].dtype.kind not in "fiu":
        return
    sizes = bars[name].abs()
    if MAX_PLAUSIBLE_RATE <= sizes.max() < 1:  # the engine refuses higher ones, trusted or not
        report.refuse(
            f"the unit of {name} is unclear: it is {MAX_PLAUSIBLE_RATE} or more in {{rows}}, and {sizes.max():g} as a "
            f"fraction is {100 * sizes.max():g}% a year. If it is in percent, divide it by 100. "
            "If it is a fraction, give --trust rates.",
            bars,
            (sizes >= MAX_PLAUSIBLE_RATE).to_numpy(),
        )
