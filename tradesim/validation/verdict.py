"""Judges a backtest as "edge", "no-edge" or "inconclusive".

An edge must pass significance tests of net return, alpha and timing, and not be explained by flawed data or fills.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tradesim.backtesting.metrics import format_percent
from tradesim.backtesting.record import Record
from tradesim.market.periods import Period
from tradesim.validation import artefacts
from tradesim.validation.causality import after_leak_checks, causality_of
from tradesim.validation.evidence import LEVEL, ROUNDING_BPS, Backtests, Test, is_significant
from tradesim.validation.other_tries import RecordedTry, count_tries
from tradesim.validation.reference.reference import Reference
from tradesim.validation.reference.wording import describe_alpha_basis, describe_reference

POWER = 0.8  # at which the smallest detectable Sharpe ratio is reported
MIN_BARS = 100
MIN_HOLDING_SHARE = 0.9  # A policy that is long in this share of the bars is little more than buy-and-hold.
MAX_CAUSES = 3  # artefacts that the summary names

TIMING_ADVICE = (
    "Interest and risk premia are paid for holding, so they are no edge. "
    "To show one, the policy must hold more of a symbol before it rises than before it falls."
)


def assess(
    seeds: Sequence[Sequence[Record]],
    seen: Sequence[Period] = (),
    recorded: RecordedTry | None = None,
    reference: Reference | None = None,
) -> dict[str, Any]:
    """Return a dict with the verdict ("edge", "no-edge" or "inconclusive") on a policy, its reasons and its tests.

    `seeds` holds each seed's backtest records, one for each account. `seen` lists any further periods that the policy
    was trained on, besides those noted in the records. A profit on such a period is never an edge. If the backtest
    was `recorded` as a try, an edge must also stand out from the other tries.
    `reference` holds any benchmark and factors, which the alpha must then be beyond too.
    """
    backtests = Backtests(seeds, reference)
    is_flat = all(np.ptp(record.excess) == 0 for record in backtests.records)
    if is_flat:
        verdict = "no-edge"
        summary = "No edge: the policy stayed flat."
    else:
        verdict, summary = _by_statistics(backtests, seen)

    causality = causality_of(backtests.records)
    looks_ahead = causality.status == "violated"
    if looks_ahead and verdict != "no-edge":
        verdict = "inconclusive"
        summary = "Inconclusive: its decisions use later bars, so its result could not have been had."

    counted = count_tries(backtests, recorded, looks_like_edge=verdict == "edge")
    if counted.could_be_luck:
        verdict = "inconclusive"
        summary = f"Inconclusive: it made money, but it could be the luckiest of {counted.tries:,} tries."

    found = artefacts.find(backtests, causality.columns, looks_like_edge=verdict == "edge")
    if found and verdict == "edge":
        causes = ", and ".join(artefact.in_brief for artefact in found[:MAX_CAUSES])
        verdict = "inconclusive"
        summary = f"Inconclusive: it made money, but {causes}."

    causality = after_leak_checks(causality, [each.in_brief for each in found if each.kind == "look-ahead"])
    reasons = [artefact.reason for artefact in found]
    reasons += ["A flat policy earns nothing, and its Sharpe ratio is undefined."] if is_flat else _describe(backtests)
    if causality.reason:
        reasons.insert(0 if looks_ahead else len(reasons), causality.reason)
    reasons += counted.reasons
    detectable_sharpe = None
    if backtests.bars >= MIN_BARS:
        detectable_sharpe = backtests.detectable_sharpe(POWER) * math.sqrt(backtests.bars_per_year)
    if verdict != "edge":
        reasons += [*describe_buy_and_hold(backtests.records), _describe_power(detectable_sharpe, backtests.bars)]
    elif backtests.vouched:
        reasons.append(f"Taken on trust, and not checked: {', '.join(backtests.vouched)}.")

    return {
        "verdict": verdict,
        "summary": summary,
        "reasons": reasons,
        "causality": causality.status,
        **backtests.evidence._asdict(),
        "benchmark": backtests.against_benchmark,
        "factors": backtests.against_factors,
        "artefacts": [{"name": each.name, "kind": each.kind, "reason": each.reason} for each in found],
        "detectable_sharpe": detectable_sharpe,
        "trials_counted": counted.tries,
        "reality_check": counted.reality_check,
    }


def describe_buy_and_hold(records: Sequence[Record]) -> list[str]:
    """Return a sentence of warning if the policy is nearly always long, and otherwise an empty list.

    Portfolios get none, since one that is always long may still pick its symbols.
    """
    if records[0].simulation.settings.portfolio or all(record.is_constant for record in records):
        return []
    long_bars = sum(np.count_nonzero(leg.held > 0) for record in records for leg in record.legs)
    share = long_bars / sum(len(record.rows) - 1 for record in records)
    if share < MIN_HOLDING_SHARE:
        return []
    return [f"It is long in {share:.0%} of the bars, so it is little more than buy-and-hold."]


def _by_statistics(backtests: Backtests, seen: Sequence[Period]) -> tuple[str, str]:
    """Return "edge", "no-edge" or "inconclusive", and a one-line summary, from tests of net return, alpha and timing.

    A profit on the `seen` periods, which the policy was trained on, is inconclusive. Flawed data and unrealistic fills
    are not checked here.
    """
    net_return, alpha, timing = backtests.evidence
    market = "the market" if backtests.reference is None else f"the market and {backtests.reference.in_brief}"
    if all(record.is_constant for record in backtests.records):
        return "no-edge", "No edge: the policy never changes its position."
    if backtests.bars < MIN_BARS:
        return "inconclusive", f"Inconclusive: {backtests.bars} bars are too few to tell. A verdict needs {MIN_BARS}."
    if net_return["bps"] <= ROUNDING_BPS:
        return "no-edge", "No edge: it made no money after costs."
    if alpha["bps"] <= ROUNDING_BPS:
        return "no-edge", f"No edge: it made money, but no more than its exposure to {market} explains."
    if not backtests.evidence.has_timing:
        return "no-edge", "No edge: it made money, but keeping its average holdings would have made about as much."
    if any(record.in_sample or any(map(record.period.overlaps, seen)) for record in backtests.records):
        return "inconclusive", "Inconclusive: the policy has seen these bars, so its profit proves nothing."
    if not is_significant(net_return):
        return "inconclusive", "Inconclusive: it made money, but that could be luck."
    if not is_significant(alpha):
        return "inconclusive", f"Inconclusive: it made money, but that could be its exposure to {market}."
    if not is_significant(timing):
        return "inconclusive", "Inconclusive: it made money, but that could come from its average holdings alone."
    return "edge", "Edge: it made money after costs, beyond what luck, the market or its average holdings explain."


def _describe(backtests: Backtests) -> list[str]:
    """Return a sentence on each significance test: of the net return, the alpha over the market, and timing.

    Timing is the gain over keeping the policy's own average holdings. Advice is added if only that test fails.
    """
    evidence = backtests.evidence
    net_return, alpha, timing = evidence
    over_cash = " over the risk-free rate" if backtests.records[0].span.earns_interest else ""
    market = "the equal-weight portfolio" if backtests.simulation.settings.portfolio else "buy-and-hold"
    if backtests.simulation.settings.portfolio_vol:
        market += " scaled to portfolio_vol"
    sentences = [
        f"The net return{over_cash} is {_describe_test(net_return)}",
        f"The alpha over {describe_alpha_basis(market, alpha, backtests.reference)} is {_describe_test(alpha)}",
        f"The gain from timing, over its own average holdings, is {_describe_test(timing)}",
    ]
    sentences += describe_reference(backtests.against_benchmark, backtests.against_factors)
    if is_significant(net_return) and is_significant(alpha) and not evidence.passes:
        sentences.append(TIMING_ADVICE)
    return sentences


def _describe_test(test: Test) -> str:
    """Return a significance test in words, to follow a phrase such as "The net return is".

    The text gives the estimate with its 95% interval, whether the test passes, and its p-value.
    """
    odds = "p<0.001" if test["p_value"] < 0.001 else f"p={test['p_value']:.3f}"
    outcome = "passes" if is_significant(test) else "fails"
    return f"{_describe_estimate(test)}. It {outcome} the one-sided {LEVEL:.0%} test: {odds}."


def _describe_estimate(test: Test) -> str:
    """Return a test's estimate for a year, with its interval, and for a bar. A very short test has only the second."""
    style = f"+z.{_decimals(np.ptp(test['interval_bps']), at_least=2)}f"
    for_a_bar = f"{test['bps']:{style}} bp a bar"
    if test["yearly"] is None:
        low, high = test["interval_bps"]
        return f"{for_a_bar} (95% interval {low:{style}} to {high:{style}})"
    low, high = test["yearly_interval"]
    decimals = _decimals(100 * (high - low), at_least=1)
    yearly, low, high = (format_percent(figure, decimals) for figure in (test["yearly"], low, high))
    return f"{yearly} a year (95% interval {low} to {high}), or {for_a_bar}"


def _decimals(width: float, at_least: int) -> int:
    """Return how many decimals show an interval of this width to two digits, up to five."""
    return min(max(1 - math.floor(math.log10(max(width, 1e-6))), at_least), 5)


def _describe_power(sharpe: float | None, bars: int) -> str:
    if sharpe is None:
        return f"Under {MIN_BARS} bars cannot show an edge, whatever its Sharpe ratio."
    return (
        f"With {bars:,} bars, this test reliably detects only a Sharpe ratio of {sharpe:,.1f} or more "
        f"({POWER:.0%} power)."
    )
