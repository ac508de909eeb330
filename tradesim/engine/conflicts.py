"""Refuses market settings that are each valid, but are incomplete together or contradict each other."""

from typing import TYPE_CHECKING

from tradesim.engine.contract_settings import WEIGHT_BOUNDS
from tradesim.engine.limit_settings import LimitSettings
from tradesim.market.feature_names import RISK_FEATURE, source_of

if TYPE_CHECKING:
    from tradesim.engine.settings import MarketSettings

PORTFOLIO_SETTINGS = ("rebalance", "max_gross", "long_only", *WEIGHT_BOUNDS, *LimitSettings.model_fields)


def refuse_conflicts(settings: "MarketSettings") -> None:
    """Raise a ValueError that names the first conflict among these settings, if there is one."""
    _check_sizing(settings)
    _check_account_kind(settings)
    _check_broker_terms(settings)
    _check_limits(settings)


def _check_sizing(settings: "MarketSettings") -> None:
    """Refuse too few `positions`, `vol_target` with sizing in units, or leverage that breaches margin at once."""
    if len(settings.positions) < 2:
        raise ValueError("positions needs at least two targets to choose from, such as 0,1")
    if settings.vol_target and settings.sizing == "units":
        raise ValueError("vol_target sizes a position by the equity, so it cannot be used with sizing = units")
    if settings.portfolio:
        largest = settings.max_gross
        set_by = "max_gross"
    else:
        cap = settings.leverage_cap
        largest = cap if settings.vol_target else min(settings.largest_position, cap)
        set_by = "positions or max_leverage"
    for contract in settings.contracts():
        margin = contract.maintenance_margin
        if settings.sizing == "equity" and margin * largest >= 1:
            raise ValueError(
                f"A position of {largest:g} times equity would be liquidated at once with "
                f"maintenance_margin = {margin:g}. Lower that, or the position with {set_by}"
            )


def _check_account_kind(settings: "MarketSettings") -> None:
    """Refuse portfolio-only settings when `portfolio` is off, and single-symbol settings when it is on."""

    def changed(names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(settings, name) != type(settings).model_fields[name].default]

    if settings.portfolio:
        misplaced = changed(("positions", "sizing"))
        if misplaced:
            raise ValueError(
                f"A portfolio takes weights, so {misplaced[0]} cannot be used with it. "
                "Limit them with max_gross, max_weight and long_only"
            )
    else:
        cross_sectional = [name for name in settings.features or () if name != source_of(name) or name == RISK_FEATURE]
        own_bounds = [
            f"per_symbol.{symbol}.{name}"
            for symbol, contract in settings.per_symbol.items()
            for name in WEIGHT_BOUNDS
            if name in contract
        ]
        misplaced = changed(PORTFOLIO_SETTINGS) + own_bounds + cross_sectional
        if misplaced:
            raise ValueError(f"{misplaced[0]} is for portfolios. Add --portfolio (portfolio=True)")


def _check_limits(settings: "MarketSettings") -> None:
    """Refuse limits on a portfolio's weights that no position could meet together."""
    no_shorts = "cash_account" if settings.cash_account else "long_only"
    if settings.max_net == 0 and settings.long_only:
        raise ValueError(f"max_net = 0 needs shorts to balance the longs, and {no_shorts} forbids them")
    if settings.max_weight == 0 and not any(own.get("max_weight") for own in settings.per_symbol.values()):
        raise ValueError("max_weight = 0 leaves nothing to hold, unless per_symbol gives some symbols more")
    for symbol, contract in zip((None, *settings.per_symbol), settings.contracts(), strict=True):
        if contract.min_weight is None:
            continue
        given = f"min_weight = {contract.min_weight:g}" + (f" for {symbol}" if symbol else "")
        _, highest = settings.weight_bounds(contract)
        if contract.min_weight > highest:
            cap = "max_weight" if highest == contract.max_weight else "max_leverage"
            raise ValueError(f"{given} is above {cap} = {highest:g}")
        if contract.min_weight < 0 and settings.long_only:
            raise ValueError(f"{given} allows a short, and {no_shorts} forbids it")


def _check_broker_terms(settings: "MarketSettings") -> None:
    """Refuse broker settings that are incomplete or conflict, such as `slippage_ticks` without `tick_size`."""
    if settings.flat_overnight and not settings.has_hours:
        raise ValueError("flat_overnight needs the hours, from session or calendar")
    # Where symbols have settings of their own, the shared ones need not be complete.
    complete = [settings.contract(symbol) for symbol in settings.per_symbol] or [settings]
    if any(contract.slippage_ticks and not contract.tick_size for contract in complete):
        raise ValueError("slippage_ticks needs a tick_size")
    if settings.cash_account:
        _check_cash_account(settings)
    if settings.limit_bps is None and any(contract.maker_fee_bps is not None for contract in settings.contracts()):
        raise ValueError("maker_fee_bps is for limit orders, and needs limit_bps")


def _check_cash_account(settings: "MarketSettings") -> None:
    """Refuse any setting under which a cash account would go short or borrow."""
    if any(contract.futures for contract in settings.contracts()):
        raise ValueError("A cash_account cannot trade futures")
    if settings.portfolio:
        if not settings.long_only:
            raise ValueError("A cash_account cannot go short, so it needs long_only")
    elif min(settings.positions) < 0:
        raise ValueError("A cash_account cannot go short, as positions would")
    if settings.sizing == "equity" and not settings.vol_target and max(settings.positions) > 1:
        raise ValueError("A cash_account cannot borrow, as positions over 1 would")
    if settings.max_gross > 1:
        raise ValueError("A cash_account cannot borrow, as a max_gross over 1 would")
    if settings.max_leverage and settings.max_leverage > 1:
        raise ValueError("A cash_account cannot borrow, as a max_leverage over 1 would")
