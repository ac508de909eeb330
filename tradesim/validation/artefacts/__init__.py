"""Checks for artefacts, which are profits that the bars show but that no trader could have had.

Most checks ask one question. Would the result still be an edge under a less trusting assumption about the bars?
"""

from collections.abc import Callable, Iterable, Sequence

from tradesim.validation.artefacts import fills, last_bar, look_ahead, prices
from tradesim.validation.artefacts.common import Artefact
from tradesim.validation.evidence import Backtests, is_significant

# These can be why a policy was paid for mere holding, so they are worth naming even when the verdict is not edge.
HOLDING_CHECKS = (prices.interest, prices.delistings)
TRADING_CHECKS = (prices.gaps, prices.bad_ticks, fills.stale_prices, fills.limit_orders, fills.stops, fills.rebates)


def find(backtests: Backtests, columns: Sequence[str], looks_like_edge: bool) -> list[Artefact]:
    """Run the checks for data flaws, unrealistic fills and look-ahead, and return those that explain the profit.

    `columns` came with the bars, and the universe or a function of the user's depends on them.
    Checks that the user has switched off with `vouch` are left out. Most run only if the result `looks_like_edge`.
    """
    found = look_ahead.in_features(backtests, columns)
    if is_significant(backtests.evidence.net_return):
        found += _run(HOLDING_CHECKS, backtests)
    if not looks_like_edge:
        return _not_vouched(backtests, found)

    found += look_ahead.in_memory(backtests)
    found += _run(TRADING_CHECKS, backtests)
    # Stale prices and interest also follow from the last bar, and their own reasons say more.
    # They are the same profit, so vouching for them covers it too.
    is_diagnosed = any(artefact.kind in ("stale", "interest") for artefact in found)
    from_last_bar = None if is_diagnosed else last_bar.check(backtests)
    found = _not_vouched(backtests, found)
    if found:
        return found + _not_vouched(backtests, [from_last_bar])

    # Targets that exploit an artefact seem to know the next return, so they are blamed only when that is beyond doubt.
    found = _not_vouched(backtests, [from_last_bar])
    return look_ahead.in_targets(backtests, only_if_certain=bool(found)) + found


def _run(checks: Iterable[Callable[[Backtests], Artefact | None]], backtests: Backtests) -> list[Artefact]:
    results = [check(backtests) for check in checks]
    return [artefact for artefact in results if artefact]


def _not_vouched(backtests: Backtests, artefacts: Iterable[Artefact | None]) -> list[Artefact]:
    return [artefact for artefact in artefacts if artefact and artefact.name not in backtests.vouched]
