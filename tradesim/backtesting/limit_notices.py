"""Warnings shown after a portfolio's backtest, about limits that did not do what their user probably expected."""

import math

import numpy as np

from tradesim.backtesting.metrics import periods_per_year, simple_returns
from tradesim.backtesting.record import Record
from tradesim.engine.portfolio.limits.volatility import MAX_SCALE
from tradesim.engine.types import Limit
from tradesim.errors import notify
from tradesim.market.risk.estimate import risk_model
from tradesim.market.volatility import VOLATILITY_BARS

MAX_SHARE_BELOW_VOL = 0.1  # of the decisions, that may fall short of `portfolio_vol` without a notice
MIN_VOL_REACHED = 0.8  # the share of `portfolio_vol` below which a delay by `max_turnover` gets a notice
MAX_FIRST_PURCHASES = 20  # the rebalances that an empty account may take to reach its size, without that notice
MIN_PERCENTAGE = 2  # A smaller limit is not taken for a percentage.


def warn_of_limits(record: Record) -> None:
    """Warn of a portfolio's limits that cut its weights, gave way to the others, or cannot act."""
    _warn_of_scaled_weights(record)
    _warn_of_missed_volatility(record)
    _warn_of_excess_turnover(record)
    _warn_of_excess_beta(record)
    _warn_of_flat_book(record)
    _warn_of_empty_universe(record)
    _warn_of_percentages(record)
    _warn_of_vol_target_alone(record)


def _decisions(count: int) -> str:
    return "1 decision" if count == 1 else f"{count:,} decisions"


def _warn_of_scaled_weights(record: Record) -> None:
    """Warn if `max_gross` cut back a portfolio's weights, unless a trained policy chose them knowing that limit."""
    is_trained = record.actor is not None and bool(record.actor.seen)
    settings = record.simulation.settings
    count = record.times_limited(Limit.MAX_GROSS)
    if count and not is_trained and not settings.portfolio_vol:
        message = f"In {_decisions(count)} the weights were scaled back to max_gross = {settings.max_gross:g}."
        notify(message, kind="scaled weights", severity=count)


def _warn_of_missed_volatility(record: Record) -> None:
    """Warn if the other limits often kept a portfolio below `portfolio_vol`, and say which of them to loosen."""
    settings = record.simulation.settings
    scaled = record.times_limited(Limit.PORTFOLIO_VOL)
    if settings.portfolio_vol is None or not scaled:
        return
    target = f"portfolio_vol = {settings.portfolio_vol:g}"
    below = record.times_limited(Limit.BELOW_PORTFOLIO_VOL)
    if below > MAX_SHARE_BELOW_VOL * scaled:
        message = f"In {below:,} of {_decisions(scaled)} the portfolio could not reach {target}."
        notify(f"{message} {_cure_for_low_volatility(record)}", kind="below portfolio_vol", severity=below)
    elif record.times_limited(Limit.MAX_TURNOVER) > max(scaled / 2, MAX_FIRST_PURCHASES):
        predicted = risk_model(record.simulation.panel).volatility_of(record.weights(), record.rows)
        typical = float(np.median(predicted))
        if typical < MIN_VOL_REACHED * settings.portfolio_vol:
            notify(
                f"max_turnover = {settings.max_turnover:g} kept the portfolio from reaching {target}: the positions "
                f"typically had a predicted volatility of {typical:.1%}. Raise max_turnover, or ask for weights that "
                "change more slowly.",
                kind="slowed below portfolio_vol",
            )


def _cure_for_low_volatility(record: Record) -> str:
    """Return the advice to loosen the limit that acted most often when the portfolio was below `portfolio_vol`."""
    assert record.limits_acted is not None
    settings = record.simulation.settings
    cures = {Limit.MAX_GROSS: "Raise max_gross.", Limit.MAX_WEIGHT: "Raise max_weight."}
    # A limit of 0 changes the weights' proportions, but allows any size.
    if settings.min_weight:
        cures[Limit.MIN_WEIGHT] = "Lower min_weight."
    if settings.max_net:
        cures[Limit.MAX_NET] = "Raise max_net."
    if settings.max_beta:
        cures[Limit.MAX_BETA] = "Raise max_beta."
    when_below = record.limits_acted[record.limits_acted & int(Limit.BELOW_PORTFOLIO_VOL) != 0]
    counts = {cure: np.count_nonzero(when_below & int(limit)) for limit, cure in cures.items()}
    cure = max(counts, key=counts.__getitem__)
    return cure if counts[cure] else f"Weights are scaled up at most {MAX_SCALE:g} times."


def _warn_of_excess_turnover(record: Record) -> None:
    """Warn if the other limits forced more trading than `max_turnover` allows."""
    count = record.times_limited(Limit.ABOVE_MAX_TURNOVER)
    if count:
        notify(
            f"In {_decisions(count)} more than max_turnover = {record.simulation.settings.max_turnover:g} was traded, "
            "to sell symbols that left the universe or to keep within the other limits.",
            kind="above max_turnover",
            severity=count,
        )


def _warn_of_excess_beta(record: Record) -> None:
    """Warn if `max_turnover` slowed the sales that `max_beta` needed."""
    count = record.times_limited(Limit.ABOVE_MAX_BETA)
    if count:
        notify(
            f"In {_decisions(count)} the beta stayed above max_beta = {record.simulation.settings.max_beta:g}, because "
            "meeting it within max_net takes more sales than max_turnover allows. Raise max_beta, or add symbols.",
            kind="above max_beta",
            severity=count,
        )


def _warn_of_flat_book(record: Record) -> None:
    """Warn if `max_net` or `max_beta` left a portfolio with nothing to hold."""
    count = record.times_limited(Limit.LEFT_FLAT)
    if not count:
        return
    settings = record.simulation.settings
    names = " and ".join(name for name in ("max_net", "max_beta") if getattr(settings, name) is not None)
    if settings.long_only:
        cause = "long_only forbids the shorts that could offset the longs."
    elif settings.max_beta is not None and (record.decisions > 0).any() and (record.decisions < 0).any():
        cause = "The betas of the longs and the shorts could not offset each other. Raise max_beta, or add symbols."
    else:
        cause = (
            "Limits shrink positions and never open one, so the weights need longs and shorts that can offset each "
            "other. Subtracting the weights' mean gives both sides."
        )
    message = f"In {_decisions(count)} {names} could be met only by holding nothing."
    notify(f"{message} {cause}", kind="left flat", severity=count)


def _warn_of_empty_universe(record: Record) -> None:
    """Warn of closes at which the universe column allows no symbol, as when it marks only the dates of changes."""
    column = record.simulation.settings.universe
    if column is None or record.limits_acted is None:
        return
    is_empty = ~record.simulation.members[record.rows.start : record.rows.stop - 1].any(axis=1)
    if is_empty.any():
        notify(
            f"The universe is empty at {is_empty.sum():,} of {is_empty.size:,} closes, so nothing may be held then. "
            f"The column {column!r} must be true in every bar in which a symbol may be held, and not only on the dates "
            "of changes.",
            kind="empty universe",
            severity=is_empty.sum(),
        )


def _warn_of_percentages(record: Record) -> None:
    """Warn of a limit so large that it cannot act, which was probably given in percent."""
    if record.limits_acted is None:
        return
    settings = record.simulation.settings
    gross = settings.max_gross
    for name, largest in {"max_weight": gross, "max_net": gross, "max_turnover": 2 * gross}.items():
        limit = getattr(settings, name) or 0
        if limit > largest and limit >= MIN_PERCENTAGE:
            notify(
                f"{name} = {limit:g} is {limit:.0%} of the account, which is no limit under max_gross = {gross:g}. "
                f"For {limit:g}%, give {limit / 100:g}.",
                kind=f"{name} in percent",
            )


def _warn_of_vol_target_alone(record: Record) -> None:
    """Tell the user of a portfolio's real volatility, if they may have taken `vol_target` to be a target for that."""
    settings = record.simulation.settings
    if not settings.vol_target or settings.portfolio_vol or len(record.rows) <= VOLATILITY_BARS:
        return
    volatility = simple_returns(record.equity).std(ddof=1) * math.sqrt(periods_per_year(record.times))
    if volatility:
        notify(
            f"The portfolio's volatility was {volatility:.1%} a year. vol_target = {settings.vol_target:g} sizes each "
            "symbol by itself, without regard to the others. To set the whole portfolio's volatility, give "
            "portfolio_vol.",
            kind="vol_target alone",
        )
