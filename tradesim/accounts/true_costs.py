"""Estimates the cost settings under which a backtest pays what a real account paid."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from tradesim.accounts.shortfall import Shortfall
from tradesim.engine.settings import BPS

CONFIDENCE = 0.95
# A fee is taken to be for each unit or each order only if that leaves under this share of the squared error of a rate.
MAX_ERROR_SHARE = 0.5
DIGITS = 4
# Every setting that a fill's cost depends on. Those that are not estimated become 0, as the others cover them.
COST_SETTINGS = (
    "fee_bps", "fee_per_unit", "fee_fixed", "fee_min", "spread_bps", "slippage_bps", "slippage_ticks", "impact_bps",
)  # fmt: skip


class Rate(NamedTuple):
    """A cost in basis points of the value traded, with its 95% interval. Fills in a single bar give no interval."""

    bps: float
    interval: tuple[float, float] | None


class TrueCosts(NamedTuple):
    """What a real account paid to trade, and the settings that charge a backtest the same."""

    fees: Rate
    slippage: Rate
    delay: Rate
    settings: dict[str, float]


def estimate_costs(shortfall: Shortfall) -> TrueCosts:
    """Return a real account's costs.

    A delay gains or loses mostly by luck, so it is added to `slippage_bps` only if it is a loss beyond its interval.
    Fills that beat the market are not counted on to do so again, so `slippage_bps` is never negative.
    """
    fills = shortfall.fills
    by_bar = fills.groupby("time")[["value", "fee", "slippage"]].sum()
    fees = _rate(by_bar["fee"], by_bar["value"])
    slippage = _rate(by_bar["slippage"], by_bar["value"])
    delays = shortfall.delay_by_bar
    delay = _rate(-delays[delays != 0], by_bar["value"])

    # A backtest goes on charging the spread in the bars' own column.
    slippage_bps = slippage.bps - fills["half_spread"].sum() / fills["value"].sum() / BPS
    if delay.interval and delay.interval[0] > 0:
        slippage_bps += delay.bps
    estimated = _fee_setting(fills) | {"slippage_bps": max(slippage_bps, 0.0)}
    settings = {name: float(f"{estimated.get(name, 0.0):.{DIGITS}g}") for name in COST_SETTINGS}
    return TrueCosts(fees, slippage, delay, settings)


def _rate(costs: pd.Series, values: pd.Series) -> Rate:
    """Return the total cost over the total value, given each by bar. Fills of one bar share their luck."""
    costs, values = costs.align(values, fill_value=0.0)
    rate = costs.sum() / values.sum()
    bars = len(costs)
    if bars < 2:
        return Rate(float(rate / BPS), None)
    standard_error = np.sqrt(np.square(costs - rate * values).sum() * bars / (bars - 1)) / values.sum()
    margin = standard_error * stats.t.ppf((1 + CONFIDENCE) / 2, bars - 1)
    return Rate(float(rate / BPS), (float((rate - margin) / BPS), float((rate + margin) / BPS)))


def _fee_setting(fills: pd.DataFrame) -> dict[str, float]:
    """Return the one setting that best explains the fees: a rate on the value, a fee per unit, or one per order."""
    orders = fills.assign(units=fills["units"].abs(), count=1.0)
    orders = orders.groupby(["time", "symbol"]).agg({"value": "sum", "units": "sum", "count": "max", "fee": "sum"})
    fees = orders["fee"]
    bases = {"fee_bps": orders["value"] * BPS, "fee_per_unit": orders["units"], "fee_fixed": orders["count"]}
    rates = {name: float(fees.sum() / base.sum()) for name, base in bases.items()}
    errors = {name: np.square(fees - rates[name] * base).sum() for name, base in bases.items()}

    best = min(errors, key=errors.__getitem__)
    is_rate_exact = errors["fee_bps"] <= 1e-12 * np.square(fees).sum()
    if fees.sum() <= 0 or is_rate_exact or errors[best] >= MAX_ERROR_SHARE * errors["fee_bps"]:
        best = "fee_bps"
    return {best: rates[best]}
