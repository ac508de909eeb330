"""Words what the verdict says about the benchmark and the factors."""

from collections.abc import Mapping
from typing import Any

from tradesim.backtesting.metrics import format_percent
from tradesim.errors import format_list
from tradesim.validation.reference.reference import Reference

MAX_LOADINGS_NAMED = 6


def describe_alpha_basis(market: str, alpha: Mapping[str, Any], reference: Reference | None) -> str:
    """Return what the verdict's alpha is measured against, to stand between "The alpha over" and "is"."""
    if reference is None:
        return f"{market}, at a beta of {alpha['beta']:z.2f},"
    joint = "," if " and " in reference.in_brief else " and"
    return f"{market}{joint} {reference.in_brief} together, in {describe_periods(alpha)},"


def describe_periods(test: Mapping[str, Any]) -> str:
    """Return the number and kind of the periods that a regression used, such as "156 months"."""
    return f"{test['periods']:,} {test['period']}s"


def describe_reference(benchmark: Mapping[str, Any] | None, factors: Mapping[str, Any] | None) -> list[str]:
    """Return a sentence on the tracking of the benchmark, and one on the factors' loadings, for each that is given."""
    sentences = []
    if benchmark is not None:
        ratio = benchmark["information_ratio"]
        active = benchmark["active_return"]
        yearly = "not given for so short a time" if active is None else f"{format_percent(active)} a year"
        sentences.append(
            f"Against {benchmark['name']}, the active return is {yearly}, "
            f"the tracking error is {benchmark['tracking_error']:.1%}, and the information ratio is "
            f"{'undefined' if ratio is None else f'{ratio:z.2f}'}."
        )
    if factors is not None:
        largest_first = sorted(factors["loadings"].items(), key=lambda item: -abs(item[1]))
        loadings = format_list([f"{name} {loading:+z.2f}" for name, loading in largest_first], MAX_LOADINGS_NAMED)
        sentences.append(
            f"The factors alone explain {factors['r_squared']:.0%} of its variance, with the loadings {loadings}."
        )
    return sentences
