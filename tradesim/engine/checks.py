"""Checks that the price data suits the market settings, so that the compiled simulator need not validate its inputs."""

import numpy as np

from tradesim.engine.limit_settings import EQUAL_WEIGHT
from tradesim.engine.portfolio.weights import ROUNDING
from tradesim.engine.settings import BPS, VOUCHABLE, MarketSettings
from tradesim.errors import InputError, grouping_notices, notify, suggest
from tradesim.market.calendar import check_daily_overlap
from tradesim.market.panel import Panel


@grouping_notices()
def check_settings(panel: Panel, settings: MarketSettings) -> None:
    """Raise `InputError` if a setting needs data that a symbol lacks, such as volume for market impact.

    Also warn of names in the `per_symbol` and `vouch` settings that match nothing.
    """
    for symbol in sorted(settings.per_symbol.keys() - set(panel.symbols)):
        # This is not an error, since one config or one saved policy may serve several files.
        hint = suggest(symbol, panel.symbols)
        if len(panel.symbols) == 1:
            hint = f" Their one symbol is {panel.symbols[0]!r}: use that name, or give the settings without per_symbol."
        message = f"per_symbol names {symbol!r}, which these bars lack, so its settings are not used.{hint}"
        notify(message, kind="unknown symbol", about=symbol)

    for symbol in sorted(settings.beta_weights.keys() - set(panel.symbols)):
        raise InputError(
            f"Beta is to be measured against {symbol!r}, which is no symbol of these bars."
            f"{suggest(symbol, panel.symbols)} Add its bars, with per_symbol.{symbol}.max_weight = 0 if it must "
            f"not be held, or give beta_to = {EQUAL_WEIGHT}."
        )

    known = (*VOUCHABLE, *panel.frame.columns)
    for name in sorted(set(settings.vouch or ()) - set(known)):
        message = f"vouch names {name!r}, which is no check and no column, so it does nothing.{suggest(name, known)}"
        notify(message, kind="unknown vouch", about=name)

    for symbol, rows in zip(panel.symbols, panel.slices(), strict=True):
        contract = settings.contract(symbol)
        if contract.impact_bps and not panel.column("volume")[rows].any():
            raise InputError(f"impact_bps needs volume, and {symbol} has none. Use slippage_bps instead.")
        if settings.max_volume_share and not panel.column("volume")[rows].any():
            raise InputError(f"max_volume_share needs volume, and {symbol} has none. Leave it out.")
        if contract.slippage_ticks and not contract.tick_size:
            raise InputError(f"slippage_ticks needs a tick_size, and {symbol} has none.")


def check_bars(panel: Panel, settings: MarketSettings) -> None:
    """Raise `InputError` if the settings do not suit the data set, such as session hours with daily bars.

    These checks need the full history, so they are kept apart from those that run on a live feed's latest bars.
    """
    rate = settings.risk_free
    if isinstance(rate, str) and rate not in panel.frame:
        hint = suggest(rate, panel.frame.columns)
        raise InputError(f"risk_free names the column {rate!r}, which these bars lack.{hint}")
    if settings.portfolio and panel.is_daily:
        check_daily_overlap(panel)
    if settings.has_hours and panel.is_daily:
        given = "session" if settings.session else "calendar"
        raise InputError(f"{given} needs bars shorter than a day, and these are daily or slower.")
    if settings.has_hours and panel.sessions(settings).outside.all():
        raise InputError("No bar opens within the session. Check its hours, and their timezone.")


def check_universe(panel: Panel, settings: MarketSettings) -> None:
    """Raise `InputError` if no symbol of these bars is ever in the portfolio's universe."""
    if settings.universe_top and not panel.column("volume").any():
        raise InputError("universe_top ranks the symbols by the value traded, and these bars have no volume.")
    if settings.universe and not (panel.column(settings.universe) == 1).any():
        raise InputError(f"The universe column {settings.universe!r} is never true, so nothing could be held.")


def check_limits(settings: MarketSettings, min_weights: np.ndarray, members: np.ndarray) -> None:
    """Raise `InputError` if a portfolio's limits cannot be met together with these symbols.

    `min_weights` has each symbol's lowest weight, and `members` says which symbols can be held at each time.
    """
    can_be_short = (min_weights < 0).any()
    if settings.max_net == 0 and not can_be_short:
        raise InputError("max_net = 0 needs shorts to balance the longs, and min_weight forbids them in every symbol.")

    floors = np.flatnonzero(min_weights > 0)
    required = (members[:, floors] @ min_weights[floors]).max()
    limits = {"max_gross": settings.max_gross, "max_net": None if can_be_short else settings.max_net}
    for name, limit in limits.items():
        if limit is not None and required > limit + ROUNDING:
            raise InputError(f"The symbols' min_weight adds up to {required:g}, which is above {name} = {limit:g}.")
    if settings.max_net is not None and 2 * required - settings.max_net > settings.max_gross + ROUNDING:
        raise InputError(
            f"The symbols' min_weight adds up to {required:g}. With the shorts that max_net = {settings.max_net:g} "
            f"then needs, that is above max_gross = {settings.max_gross:g}."
        )


def warn_of_blank_membership(panel: Panel, settings: MarketSettings) -> None:
    """Warn if the universe column has blanks as well as false values, so that a blank may have meant "as before"."""
    if settings.universe is None:
        return
    flags = panel.column(settings.universe)
    is_blank = np.isnan(flags)
    if is_blank.any() and (flags == 0).any():
        notify(
            f"The universe column {settings.universe!r} is blank in {is_blank.sum():,} bars, which count as outside "
            f"the universe, starting with {panel.describe_row(int(is_blank.argmax()))}. If a blank means no change, "
            "fill each symbol's values forward."
        )


def check_prices(panel: Panel, settings: MarketSettings, traded: range) -> None:
    """Raise an `InputError` if a price in these rows is 0 or less, while positions are sized as a share of equity."""
    low = panel.column("low")[traded.start : traded.stop]
    ends_worthless = low[-1] == 0 and traded.stop in panel.bounds and panel.column("close")[traded[-1]] == 0
    if ends_worthless:  # a delisting that paid nothing
        low = low[:-1]
    if settings.sizing != "equity" or not low.min() <= 0:
        return
    if settings.portfolio:
        cure = "Leave that symbol or those dates out."
    elif settings.vol_target:
        cure = "Use --sizing units (sizing='units') and no vol_target."
    else:
        cure = "Use --sizing units (sizing='units')."
    first = int((low <= 0).argmax())
    raise InputError(
        f"The price falls to {low[first]:g} in {panel.describe_row(traded[first])}, so a position cannot be sized as "
        f"a share of equity. {cure}"
    )


def warn_of_default_fee(panel: Panel, settings: MarketSettings) -> None:
    """Warn if the default `fee_bps` is charged on top of a fixed or per-unit fee that the user gave.

    `settings` must be the object parsed from the user's input, since a copy does not record which fields were set
    explicitly.
    """
    if "fee_bps" in settings.model_fields_set:
        return
    for symbol, rows in zip(panel.symbols, panel.slices(), strict=True):
        contract = settings.contract(symbol)
        if (contract.fee_per_unit or contract.fee_fixed) and "fee_bps" not in settings.per_symbol.get(symbol, {}):
            name = "fee_per_unit" if contract.fee_per_unit else "fee_fixed"
            price = abs(panel.column("close")[rows][-1])
            extra_fee = contract.fee_bps * BPS * price * contract.multiplier
            notify(
                f"The default fee_bps of {contract.fee_bps:g} is charged on top of {name}: {extra_fee:,.2f} more for a "
                f"unit of {symbol} at {price:,g}. Use --fee-bps 0 if {name} is the whole fee."
            )
            return
