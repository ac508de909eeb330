"""Warnings shown after a backtest, about ruin, orders that could not trade, and likely mistakes in the settings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.limit_notices import warn_of_limits
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import replay
from tradesim.backtesting.spans import PortfolioSpan
from tradesim.engine.sizing import MIN_ORDER_FEES
from tradesim.engine.types import Group, Reason
from tradesim.errors import InputError, format_list, grouping_notices, notify
from tradesim.market.calendar import delisting_rows

LARGE_ORDER = 0.1  # of the bar's volume
LARGE_LEVERAGE = 10
MIN_CAP_DIFFERENCE = 0.01  # of the positions' size. A volume cap that changes them by less gets no notice.
MAX_NAMES = 8  # of symbols in one notice

# Targets look like predicted returns if most are smaller than this share of equity, and they take many values.
TINY_POSITION = 0.05
TINY_QUANTILE = 0.9
MAX_BARS_PER_VALUE = 20
MAX_DISCRETE_VALUES = 3
SAMPLED_ACCOUNTS = 20
SAMPLED_DECISIONS = 1000  # the latest in each of those accounts


@grouping_notices()
def warn_of_problems(records: Sequence[Record]) -> None:
    """Warn of problems in a backtest, such as ruin, orders too small to trade, or targets in the wrong unit."""
    has_impact = records[0].simulation.market.rules["impact"].any()
    for record in records:
        span = record.span
        if record.ended:
            _warn_of_early_end(record)
        if has_impact:
            for leg in record.iter_legs():
                _warn_of_large_orders(leg)
        if isinstance(span, PortfolioSpan):
            _warn_of_delistings(record, span)
            warn_of_limits(record)
            _warn_of_untraded_symbols(record, span)
        else:
            _warn_of_targets(record)
    _warn_of_tiny_targets(records)
    _warn_of_volume_cap(records)


def _warn_of_early_end(record: Record) -> None:
    """Warn that ruin or the drawdown limit ended an account's trading."""
    cause = "was ruined" if record.equity[-1] == 0 else "reached max_drawdown"
    name = record.simulation.panel.symbols[record.symbol]
    notify(f"The account {cause} in {record.span.describe(record.ended)}.", kind=cause, about=name)


def _warn_of_large_orders(leg: LegRecord) -> None:
    """Warn of orders so large a part of a bar's volume that the model of market impact cannot be trusted."""
    if not leg.rules.impact:
        return
    fills = leg.fills
    volume = leg.simulation.market.volume[leg.rows.start + fills["step"] - 1]
    shares = np.abs(fills["units"]) / volume
    large = np.count_nonzero(shares > LARGE_ORDER)
    if large:
        notify(
            f"{large:,} of {len(shares):,} orders in {leg.name} exceed {LARGE_ORDER:.0%} of the bar's volume "
            f"(the largest is {shares.max():,.0%}). The square-root impact model is a guess at that size.",
            kind="large orders",
            about=leg.name,
            severity=shares.max(),
        )


def _warn_of_volume_cap(records: Sequence[Record]) -> None:
    """Warn if `max_volume_share` left the accounts with other positions than the same decisions give without it."""
    simulation = records[0].simulation
    share = simulation.settings.max_volume_share
    cut = [record for record in records if record.partial_fills or record.unfilled_orders]
    is_trial_order = len(records[0].rows) <= 2  # as training places, to see that an order can be
    if not share or not cut or is_trial_order:
        return
    uncapped = simulation.with_settings(simulation.settings.model_copy(update={"max_volume_share": None}))
    for record in cut:
        try:
            wanted = replay(record, record.decisions, uncapped).weights()
        except InputError:  # Without the cap, the equity overflowed.
            continue
        wanted_size = np.abs(wanted).sum()
        difference = np.abs(record.weights() - wanted).sum() / (wanted_size or 1)
        if difference >= MIN_CAP_DIFFERENCE:
            name = "the portfolio" if simulation.settings.portfolio else simulation.panel.symbols[record.symbol]
            notify(
                f"The volume cap, max_volume_share = {share:g}, changed the positions in {name}: on average they were "
                f"{difference:.0%} away from those asked for. The result describes what was filled, not the policy. "
                "Lower cash to see the policy's own.",
                kind="volume cap",
                about=name,
                severity=difference,
            )


def _warn_of_targets(record: Record) -> None:
    """Warn of likely mistakes in a single-symbol account's target positions.

    These are targets so large that they are probably share counts and not multiples of equity, shorts in a cash
    account, and orders too small to trade.
    """
    settings = record.simulation.settings
    name = record.simulation.panel.symbols[record.symbol]
    fills = record.fills
    largest = np.abs(fills["target"]).max(initial=0)
    if settings.sizing == "equity" and largest > max(settings.largest_position, LARGE_LEVERAGE):
        message = f"Targets in {name} reach {largest:,.4g} times equity. If they count units, use --sizing units."
        notify(message, kind="large targets", about=name, severity=largest)
    if settings.cash_account and record.decisions.min() < 0:
        notify(f"Targets in {name} go below 0, where a cash_account stays flat.", kind="shorts", about=name)
    if len(fills) and not fills["units"].any():
        limits = _minimum_order_limits(record.rules)
        if limits:
            minimum = " or ".join(limits)
            message = f"Every order in {name} was smaller than {minimum}, so nothing was traded. Raise cash."
            notify(message, kind=f"smaller than {minimum}", about=name)


def _minimum_order_limits(rules: Any) -> list[str]:
    """Return the names, for a warning, of the minimum order sizes that apply to a symbol, such as its lot size."""
    limits = []
    if rules["lot_size"]:
        limits.append("lot_size")
    if _has_fee_limit(rules):
        limits.append(f"{MIN_ORDER_FEES:g} times its fee")
    return limits


def _has_fee_limit(rules: Any) -> Any:
    """Return whether a symbol has a fixed or minimum fee, so that orders too small to be worth it are skipped.

    That does not apply if targets are given in units. `rules` is one symbol's record, or an array of them.
    """
    return (rules["groups"] & Group.FLAT_FEES != 0) & (rules["sized_in_units"] == 0)


def _warn_of_delistings(record: Record, span: PortfolioSpan) -> None:
    """Warn of symbols sold at their last close because their data ends early and gives no delisting return."""
    if (span.latest_rows[-1] >= 0).all():
        return
    panel = record.simulation.panel
    last_rows = np.array(panel.bounds[1:]) - 1
    is_payout_known = np.isin(last_rows, delisting_rows(panel))
    sold = np.flatnonzero((record.totals.legs["last_reason"] == Reason.DELISTED) & ~is_payout_known)
    if len(sold):
        names = format_list([panel.symbols[symbol] for symbol in sold], MAX_NAMES)
        notify(
            f"The bars of {names} end early, so what was held was sold at the last close, with costs, starting with "
            f"{panel.describe_row(last_rows[sold[0]])}. If holders got less, give that as a last bar or a "
            "delisting_return."
        )


def _warn_of_untraded_symbols(record: Record, span: PortfolioSpan) -> None:
    """Warn of symbols that a portfolio asked for and never traded, because each order was too small."""
    simulation = record.simulation
    has_band = bool(simulation.settings.no_trade_band)
    rules = simulation.market.rules
    has_limit = (rules["lot_size"] > 0) | _has_fee_limit(rules) | has_band
    if not has_limit.any():
        return
    was_wanted = ((np.abs(record.decisions) > 0) & simulation.members[span.rows.start : span.rows.stop - 1]).any(axis=0)
    untraded = np.flatnonzero(has_limit & was_wanted & (record.totals.legs["fills"] == 0))
    if len(untraded):
        names = format_list([simulation.panel.symbols[symbol] for symbol in untraded], MAX_NAMES)
        limits = _minimum_order_limits(rules[untraded[0]])
        if has_band:
            limits.append("no_trade_band")
        cure = "Lower that." if has_band else "Raise cash."
        notify(f"Every order in {names} was smaller than {' or '.join(limits)}, and not traded. {cure}")


def _warn_of_tiny_targets(records: Sequence[Record]) -> None:
    """Warn if the user's targets look like predicted returns, which are small and change at every bar."""
    settings = records[0].simulation.settings
    if records[0].targets_name is None or settings.sizing != "equity" or settings.portfolio_vol:
        return
    decisions = np.concatenate([record.decisions[-SAMPLED_DECISIONS:] for record in records[:SAMPLED_ACCOUNTS]])
    sizes = np.nansum(np.abs(decisions).reshape(len(decisions), -1), axis=1)
    sizes = sizes[sizes > 0]
    takes_many_values = len(np.unique(sizes)) > max(len(sizes) / MAX_BARS_PER_VALUE, MAX_DISCRETE_VALUES)
    if takes_many_values and np.quantile(sizes, TINY_QUANTILE) < TINY_POSITION:
        notify(
            f"The targets are tiny: the usual position is {np.median(sizes):.2%} of equity. A target is a position, "
            "not a forecast. Trade a forecast's sign, or scale it so that 1 is fully invested."
        )
