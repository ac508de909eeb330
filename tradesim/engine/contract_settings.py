"""The settings that each symbol may have for itself: its costs, contract terms, stops and bounds on its weight."""

from pydantic import Field

from tradesim.config import Settings

STOPS = ("stop_loss", "take_profit", "trailing_stop", "stop_atr", "take_profit_atr")
WEIGHT_BOUNDS = ("max_weight", "min_weight")


class ContractSettings(Settings):
    """The costs, contract terms, stops and bounds on a weight, which may differ from symbol to symbol."""

    fee_bps: float = Field(
        5.0,
        ge=-1000,
        description="The fee on each order, in basis points of the value traded (1 bp is 0.01%). "
        "A negative fee is a rebate.",
    )
    maker_fee_bps: float | None = Field(
        None, ge=-1000, description="The fee on a limit order, in basis points. If unset, it is fee_bps."
    )
    fee_per_unit: float = Field(0.0, ge=0, description="The fee for each share or contract traded, in money.")
    fee_fixed: float = Field(0.0, ge=0, description="A fixed fee for each order, in money.")
    fee_min: float = Field(0.0, ge=0, description="The minimum total fee for an order, in money.")
    spread_bps: float = Field(
        0.0, ge=0, description="The bid-ask spread, in basis points. Each market order pays half of it."
    )
    slippage_bps: float = Field(
        0.0, ge=0, description="How far each market order's price moves against you, in basis points."
    )
    slippage_ticks: float = Field(
        0.0, ge=0, description="How far each market order's price moves against you, in ticks of tick_size."
    )
    impact_bps: float = Field(
        0.0,
        ge=0,
        description="How far an order as large as a bar's whole volume moves the price, in basis points. "
        "Impact grows with the square root of an order's size.",
    )
    borrow_bps_per_day: float = Field(
        0.0,
        ge=0,
        description="The cost of holding a short position, in basis points of its value for each calendar day.",
    )
    interest_bps_per_day: float = Field(
        0.0, ge=0, description="The interest on borrowed cash, in basis points for each calendar day."
    )
    multiplier: float = Field(
        1.0, gt=0, description="The money that one unit gains when the price rises by 1. Set it for futures contracts."
    )
    futures: bool | None = Field(
        None,
        description="Whether the symbol is a future, whose positions leave the cash free to earn risk_free. "
        "If unset, it is one if it has a multiplier, rolls or funding.",
    )
    lot_size: float | None = Field(
        None, gt=0, description="Positions are rounded toward zero to a multiple of this many units."
    )
    tick_size: float | None = Field(
        None, gt=0, description="The smallest step in price. Each fill's price is rounded to it, against you."
    )
    price_limit: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="The exchange's limit on a day's price move, as a fraction. "
        "You cannot buy while the price is stuck at the upper limit, or sell at the lower.",
    )
    maintenance_margin: float = Field(
        0.0,
        ge=0,
        lt=1,
        description="Close the position (a margin call) when equity falls to this fraction of the position's value.",
    )
    stop_loss: float | None = Field(
        None, gt=0, lt=1, description="Close the position at a loss of this fraction of the entry price: 0.05 is 5%."
    )
    take_profit: float | None = Field(
        None, gt=0, description="Close the position at a gain of this fraction of the entry price."
    )
    trailing_stop: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="Close the position when the price comes back by this fraction from its best "
        "level since the entry.",
    )
    stop_atr: float | None = Field(
        None,
        gt=0,
        description="Close the position at a loss of this many average true ranges (ATRs), as "
        "measured when it was ordered.",
    )
    take_profit_atr: float | None = Field(
        None,
        gt=0,
        description="Close the position at a gain of this many average true ranges (ATRs), as "
        "measured when it was ordered.",
    )
    max_weight: float | None = Field(
        None,
        ge=0,
        description="The largest weight that one symbol may have in a portfolio, long or short. "
        "per_symbol can give a symbol its own.",
    )
    min_weight: float | None = Field(
        None,
        description="The lowest weight that one symbol may have in a portfolio: −0.02 limits a short, 0 forbids one, "
        "and 0.05 always holds 5%.",
    )


# The settings that say what the market charges and allows. A policy's user chooses the others.
CONTRACT_TERMS = tuple(name for name in ContractSettings.model_fields if name not in (*STOPS, *WEIGHT_BOUNDS))
