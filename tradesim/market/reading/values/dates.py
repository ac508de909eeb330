"""Parses a column's distinct dates, in the one order of day, month and year that fits them all."""

import re
from collections.abc import Callable
from datetime import date

import numpy as np

from tradesim.market.periods import DAY_NS
from tradesim.market.reading.notation.names import fold_text
from tradesim.market.reading.notation.times import MONTH_NUMBERS, YEAR_MONTH, date_readings, is_date, make_date
from tradesim.market.reading.report import AmbiguityError, ReadReport

# The orders of a date's fields, as positions in a DateReadings.
DAY_FIRST = 0
MONTH_FIRST = 1
YEAR_FIRST = 2
ORDER_NAMES = ("day first", "month first", "year first")

MAX_ORDINARY_GAP = 5  # in usual steps between dates: a long weekend
MIN_IMPLAUSIBLE_GAP = 20  # in the same steps: a month without trading
YEAR_FIRST_MARGIN = 1.5  # the year comes first if the other orders make the steps this many times as long
MAX_MONTH_STEP = 6  # between consecutive rows of monthly, quarterly or half-yearly data
MIN_ONWARD_FRACTION = 0.9  # of the steps between such rows must go one way
TIME_CURE = "Write it like 2024-01-31 09:30, or name the right column with --columns timestamp=NAME."
_MONTH_AND_TWO_DIGITS = re.compile(r"([^\W\d]{3,})\.?[-/ ']+(\d\d)|(\d\d)[-/ ]([^\W\d]{3,})\.?")  # Jan-15 or 15-Jan
_DOTTED_DATE = re.compile(r"\d+\. ?\d+\. ?\d+")


def read_dates(
    texts: list[str], intraday: bool, day_first: bool | None, quote: Callable[[int], str], report: ReadReport
) -> np.ndarray:
    """Return midnight of each of a column's distinct dates, in nanoseconds since 1970 on the local clock.

    `intraday` says whether there are several bars a day, and `day_first` is the user's setting. `quote(i)` returns the
    first cell that holds `texts[i]`, with its place, for messages.
    """
    if _are_numeric_months(texts):
        texts = [f"{text}01" for text in texts]
    texts = _expand_short_months(texts, quote, report) or texts
    readings = [date_readings(text) for text in texts]
    for position, dates in enumerate(readings):
        if not any(dates):
            raise report.error(f"cannot read the time {quote(position)}. {TIME_CURE}")

    # (orders, dates) day numbers, with NaN where a text is no date in that order.
    days = np.array([[day.toordinal() if day else np.nan for day in dates] for dates in readings]).T
    if (days == days[DAY_FIRST]).all():
        order = DAY_FIRST  # every order gives the same dates
    else:
        order = _choose_order(texts, days, intraday, day_first, quote, report)
        report.layout["date_order"] = ORDER_NAMES[order]
    has_full_years = any(re.search(r"\d{4}", text) and len(text) > len("yymmdd") for text in texts)
    if not has_full_years:
        report.note(f"years have two digits: {texts[0]} is read as {readings[0][order]}.")
    return (days[order].astype(np.int64) - date(1970, 1, 1).toordinal()) * DAY_NS


def _are_numeric_months(texts: list[str]) -> bool:
    """Return whether all the texts are months written as YYYYMM, such as 202001.

    If there are 12 or fewer and all are also valid six-digit dates, they are taken for dates and the answer is False.
    """
    if not all(re.fullmatch(YEAR_MONTH, text) for text in texts):
        return False
    return len(texts) > 12 or not all(map(is_date, texts))


def _expand_short_months(texts: list[str], quote: Callable[[int], str], report: ReadReport) -> list[str] | None:
    """Return months that a spreadsheet has shortened, such as Jan-15, as full dates. Return None for other texts.

    Jan-15 could also be a day without its year, so this raises an error unless the numbers must be years.
    """
    month_starts = []
    for text in texts:
        start = _parse_short_month(text)
        if start is None:
            return None
        month_starts.append(start)
    years = np.array([start.year for start in month_starts])
    months = np.array([start.month for start in month_starts])
    could_be_days = np.isin(years % 100, range(1, 32)).all()
    if could_be_days and not _number_changes_at_new_year(years, months):
        raise report.error(
            f"{quote(0)} could be a month of {years[0]}, or a day without its year. "
            "Save the dates with four-digit years, like 2024-01-31."
        )
    report.note(f"dates are months with two-digit years: {texts[0]} is read as {month_starts[0]}.")
    return [start.isoformat() for start in month_starts]


def _parse_short_month(text: str) -> date | None:
    """Return the first day of a month written as Jan-15 or 15-Jan, or None if the text has another form."""
    parts = _MONTH_AND_TWO_DIGITS.fullmatch(fold_text(text))
    if parts is None:
        return None
    leading_month, trailing_year, leading_year, trailing_month = parts.groups()
    month = MONTH_NUMBERS.get(leading_month or trailing_month)
    return None if month is None else make_date(leading_year or trailing_year, str(month), "1")


def _number_changes_at_new_year(years: np.ndarray, months: np.ndarray) -> bool:
    """Return whether these years and months run on steadily, forward or backward, across the end of a year.

    Nov-14, Dec-14, Jan-15 do, which shows that the numbers are years and not days of the month.
    """
    steps = np.diff(12 * years + months)
    if len(steps) < 2:
        return False
    direction = np.sign(np.sign(steps).sum())
    is_onward = np.isin(steps * direction, range(1, MAX_MONTH_STEP + 1))
    crosses_year = is_onward & (np.diff(years) != 0)
    return bool(crosses_year.any() and is_onward.mean() >= MIN_ONWARD_FRACTION)


def _choose_order(
    texts: list[str],
    days: np.ndarray,
    intraday: bool,
    day_first: bool | None,
    quote: Callable[[int], str],
    report: ReadReport,
) -> int:
    """Return DAY_FIRST, MONTH_FIRST or YEAR_FIRST for a column of dates, or raise an error if nothing shows which.

    `days` holds each date's day number under each order, with NaN where it is invalid in that order.
    """
    if _is_year_first(days):
        return YEAR_FIRST
    is_invalid = np.isnan(days)
    if day_first is not None:
        order = DAY_FIRST if day_first else MONTH_FIRST
        if is_invalid[order].any():
            raise report.error(
                f"{quote(is_invalid[order].argmax())} is no date with the {ORDER_NAMES[order]}. "
                f"For the other order of day and month, use {'--no-day-first' if day_first else '--day-first'}."
            )
        return order

    fits_day_first = not is_invalid[DAY_FIRST].any()
    fits_month_first = not is_invalid[MONTH_FIRST].any()
    if fits_day_first != fits_month_first:
        report.inferred_settings.setdefault("day_first", fits_day_first)
        return DAY_FIRST if fits_day_first else MONTH_FIRST
    if not fits_day_first:
        raise report.error(
            f"dates mix two orders: {quote(is_invalid[DAY_FIRST].argmax())} cannot have the day first, and "
            f"{quote(is_invalid[MONTH_FIRST].argmax())} cannot have the month first. Write them all one way."
        )

    orders_differ = days[DAY_FIRST] != days[MONTH_FIRST]
    if not orders_differ.any():
        return DAY_FIRST
    if "day_first" in report.inferred_settings:  # by another file of the same source
        return DAY_FIRST if report.inferred_settings["day_first"] else MONTH_FIRST
    if all(map(_DOTTED_DATE.fullmatch, texts)) and _only_day_first_is_regular(days, intraday):
        report.note(
            "dates with dots are read as day.month.year, since the other order would leave long gaps between the bars. "
            "If the month is first, use --no-day-first."
        )
        return DAY_FIRST
    raise AmbiguityError(
        f"{report.name}: cannot tell whether the day or the month comes first in dates such as "
        f"{quote(orders_differ.argmax())}. Say which with --day-first or --no-day-first "
        "(in Python, day_first=True or False)."
    )


def _is_year_first(days: np.ndarray) -> bool:
    """Return whether dates with two-digit years, such as 24-01-31, have the year first.

    They do if all are valid that way, and the other orders make the steps between them much longer. Read with the year
    at the wrong end, consecutive days leap a year at a time.
    """
    if np.isnan(days[YEAR_FIRST]).any():
        return False
    year_last = days[[DAY_FIRST, MONTH_FIRST]]
    if np.isnan(year_last).all():
        return True
    return YEAR_FIRST_MARGIN * _mean_step(days[YEAR_FIRST]) < min(map(_mean_step, year_last))


def _mean_step(days: np.ndarray) -> float:
    """Return the mean number of days between consecutive valid dates, or infinity if fewer than two are valid."""
    valid = days[~np.isnan(days)]
    return float(np.abs(np.diff(valid)).mean()) if len(valid) > 1 else np.inf


def _only_day_first_is_regular(days: np.ndarray, intraday: bool) -> bool:
    """Return whether dates such as 01/02/2024 are evenly spaced as day/month, but have a huge gap as month/day.

    `days` holds each date's day number under each order. `intraday` says whether there are several bars a day.
    """
    return (
        _longest_gap(days[DAY_FIRST], intraday) <= MAX_ORDINARY_GAP
        and _longest_gap(days[MONTH_FIRST], intraday) >= MIN_IMPLAUSIBLE_GAP
    )


def _longest_gap(days: np.ndarray, intraday: bool) -> float:
    """Return the longest gap between dates as a multiple of their usual step, which is one day for intraday bars."""
    steps = np.diff(np.unique(days))
    if not steps.size:
        return 0.0
    usual_step = 1 if intraday else np.median(steps)
    return float(steps.max() / usual_step)
