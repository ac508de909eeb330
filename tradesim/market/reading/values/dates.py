"""A column's distinct dates, read in the one order of day, month and year that fits them all."""

import re
from collections.abc import Callable
from datetime import date

import numpy as np

from tradesim.market.periods import DAY_NS
from tradesim.market.reading.notation.names import fold
from tradesim.market.reading.notation.times import MONTHS, YEAR_MONTH, date_readings, is_date, make_date
from tradesim.market.reading.report import ReadReport, Undecided

CALM_GAP, WILD_GAP = 5, 20  # in bars: a long weekend, and a month without trading
ORDERS = ("day first", "month first", "year first")
TIME_CURE = "Write it like 2024-01-31 09:30, or name the right column with --columns timestamp=NAME."
_SHORT_MONTH = re.compile(r"([^\W\d]{3,})\.?[-/ ']+(\d\d)|(\d\d)[-/ ]([^\W\d]{3,})\.?")


def read_dates(
    texts: list[str], intraday: bool, day_first: bool | None, locate: Callable[[int], str], report: ReadReport
) -> np.ndarray:
    """Midnight of each date in nanoseconds. `locate` quotes the first cell that holds one of them."""
    # A few such as 201001 could also be days with two-digit years.
    if all(re.fullmatch(YEAR_MONTH, text) for text in texts) and (len(texts) > 12 or not all(map(is_date, texts))):
        texts = [f"{text}01" for text in texts]
    texts = _full_months(texts, locate, report) or texts
    readings = [date_readings(text) for text in texts]
    for position, dates in enumerate(readings):
        if not any(dates):
            raise report.error(f"cannot read the time {locate(position)}. {TIME_CURE}")
    days = np.array([[day.toordinal() if day else np.nan for day in dates] for dates in readings]).T
    order = 0 if (days == days[0]).all() else _choose_order(texts, days, intraday, day_first, locate, report)
    if not any(re.search(r"\d{4}", text) and len(text) > 6 for text in texts):
        report.note(f"years have two digits: {texts[0]} is read as {readings[0][order]}.")
    return (days[order].astype(np.int64) - date(1970, 1, 1).toordinal()) * DAY_NS


def _full_months(texts: list[str], locate: Callable[[int], str], report: ReadReport) -> list[str] | None:
    """A spreadsheet shows January 2015 as Jan-15, which could also be a day without its year."""
    starts = []
    for text in texts:
        parts = _SHORT_MONTH.fullmatch(fold(text))
        month = parts and MONTHS.get(parts[1] or parts[4])
        if not (parts and month and (start := make_date(parts[2] or parts[3], str(month), "1"))):
            return None
        starts.append(start)
    years, months = np.array([(start.year, start.month) for start in starts]).T
    steps = np.diff(12 * years + months)
    onward = np.isin(steps * np.sign(np.sign(steps).sum()), range(1, 7))
    turns_with_the_year = (onward & (np.diff(years) != 0)).any() and len(steps) > 1 and onward.mean() >= 0.9
    if not turns_with_the_year and np.isin(years % 100, range(1, 32)).all():
        raise report.error(
            f"{locate(0)} could be a month of {years[0]}, or a day without its year. "
            "Save the dates with four-digit years, like 2024-01-31."
        )
    report.note(f"dates are months with two-digit years: {texts[0]} is read as {starts[0]}.")
    return [start.isoformat() for start in starts]


def _longest_gap(days: np.ndarray, intraday: bool) -> float:
    """In usual steps from one date to the next. Bars shorter than a day are expected daily."""
    steps = np.diff(np.unique(days))
    return float(steps.max() / (1 if intraday else np.median(steps))) if steps.size else 0.0


def _choose_order(
    texts: list[str],
    days: np.ndarray,
    intraday: bool,
    day_first: bool | None,
    locate: Callable[[int], str],
    report: ReadReport,
) -> int:
    misfits = np.isnan(days)
    fits = ~misfits.any(axis=1)
    # Read with the year at the wrong end, consecutive days leap a year at a time.
    leaps = [np.abs(np.diff(row[~np.isnan(row)])).mean() if (~np.isnan(row)).sum() > 1 else np.inf for row in days]
    if fits[2] and (misfits[:2].all() or 1.5 * leaps[2] < min(leaps[:2])):
        order = 2
    elif day_first is not None:
        order = 0 if day_first else 1
        if not fits[order]:
            raise report.error(
                f"{locate(misfits[order].argmax())} is no date with the {ORDERS[order]}. "
                f"For the other order of day and month, use {'--no-day-first' if day_first else '--day-first'}."
            )
    elif fits[0] != fits[1]:
        order = 0 if fits[0] else 1
        report.settled.setdefault("day_first", order == 0)
    elif not fits[0]:
        raise report.error(
            f"dates mix two orders: {locate(misfits[0].argmax())} cannot have the day first, and "
            f"{locate(misfits[1].argmax())} cannot have the month first. Write them all one way."
        )
    elif (days[0] == days[1]).all():
        order = 0
    elif "day_first" in report.settled:
        order = 0 if report.settled["day_first"] else 1
    elif (
        all(re.fullmatch(r"\d+\. ?\d+\. ?\d+", text) for text in texts)
        and _longest_gap(days[0], intraday) <= CALM_GAP
        and _longest_gap(days[1], intraday) >= WILD_GAP
    ):
        order = 0
        report.note(
            "dates with dots are read as day.month.year, since the other order would leave long gaps between the bars. "
            "If the month is first, use --no-day-first."
        )
    else:
        raise Undecided(
            f"{report.name}: cannot tell whether the day or the month comes first in dates such as "
            f"{locate((days[0] != days[1]).argmax())}. Say which with --day-first or --no-day-first "
            "(in Python, day_first=True or False)."
        )
    report.layout["date_order"] = ORDERS[order]
    return order
