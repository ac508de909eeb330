"""Checks for fills that the bars allow but a broker would not give: stale prices, limit orders, stops and rebates."""

import numpy as np

from tradesim.backtesting.legs import LegRecord
from tradesim.market.ranking import distinct
from tradesim.validation.artefacts.common import (
    Artefact,
    blame,
    by_bar,
    forced_exits,
    relative_change,
    takes_the_edge,
)
from tradesim.validation.evidence import Backtests
from tradesim.validation.statistics import t_statistic

MAX_IDLE_BARS = 100  # After more bars than this without volume, the vendor has simply stopped giving it.
MIN_TICK_RANGES = 0.02  # Adjusted prices show no tick, so one is taken to be at least this share of a bar's mean range.


def stale_prices(backtests: Backtests) -> Artefact | None:
    """Return a warning (an `Artefact`) if a backtest's profit depends on fills at stale prices, and otherwise None.

    A price is stale if it had stopped changing, or its bar had no volume.
    """
    rows_by_leg = []
    for leg in backtests.legs:
        orders, _ = _stale_orders(leg)
        rows_by_leg.append(leg.rows.start + orders["step"])
    stale_rows = np.unique(np.concatenate(rows_by_leg))
    if not len(stale_rows) or not takes_the_edge(backtests, backtests.without(_gain_over_next_new_price)):
        return None

    simulation = backtests.simulation
    cure = "Drop those bars, or hold them at the last close with a volume of 0 for `halts`, and give true opens."
    return blame(
        "stale",
        "it was made on stale bars",
        f"The profit is made on stale bars: in {len(stale_rows):,}, starting with "
        f"{simulation.panel.describe_row(stale_rows[0])}, orders filled at a price that was unchanged or had no "
        f"volume. {cure if simulation.settings.halts else 'Leave `halts` on.'}",
    )


def _stale_orders(leg: LegRecord) -> tuple[np.ndarray, np.ndarray]:
    """Return the orders that filled at a stale price, and the indices of the bars whose price is not stale."""
    close = leg.closes
    is_stale = _is_idle(leg)
    is_stale[1:] |= close[1:] == close[:-1]
    if not is_stale.any():
        return leg.fills[:0], np.arange(len(close))
    orders = leg.orders
    steps = orders["step"]
    opens_at_stale_close = is_stale[steps - 1] & (leg.bars["open"][steps] == close[steps - 1])
    return orders.compress(is_stale[steps] | opens_at_stale_close), np.flatnonzero(~is_stale)


def _is_idle(leg: LegRecord) -> np.ndarray:
    """Return whether each bar is in a short run without volume, in a symbol that usually has some."""
    has_volume = leg.simulation.panel.column("volume")[leg.rows.start : leg.rows.stop] > 0
    if has_volume.all():
        return ~has_volume
    runs = has_volume.cumsum()
    return ~has_volume & (runs > 0) & (np.bincount(runs)[runs] <= MAX_IDLE_BARS)


def _gain_over_next_new_price(leg: LegRecord) -> np.ndarray:
    """Return, for each bar, the money that orders gained by filling at a stale price and not at the next fresh one."""
    orders, fresh_steps = _stale_orders(leg)
    bars = leg.bars
    steps = np.r_[fresh_steps, len(bars) - 1][fresh_steps.searchsorted(orders["step"])]
    has_new_open = bars["open"][steps] != bars["close"][steps - 1]
    new_price = np.where(has_new_open, bars["open"][steps], bars["close"][steps])
    return by_bar(leg, steps, orders["units"] * leg.rules.multiplier * (new_price - bars["open"][orders["step"]]))


def limit_orders(backtests: Backtests) -> Artefact | None:
    """Return an artefact if the profit depends on optimistic limit-order fills, and otherwise None.

    Such fills assume a good place in the order queue, or highs and lows at which nobody could have traded.
    """
    simulation = backtests.simulation
    if simulation.settings.limit_bps is None:
        return None

    ticks = np.array([_tick_fraction(simulation.market.bars[rows]) for rows in simulation.panel.slices()])
    if takes_the_edge(backtests, backtests.replayed_in(simulation.with_strict_limit_fills(ticks))):
        cause = "It is gone if the price must trade two ticks through each limit, with no better price at the open."
    elif takes_the_edge(backtests, backtests.without(_gain_of_any_limit_order)):
        cause = "On these bars any limit order gains by the close, so the highs and lows may not have been tradable."
    else:
        return None
    return blame(
        "limits",
        "it rests on how its limit orders fill",
        f"The profit rests on how limit orders fill, which bars cannot show. {cause} "
        "Try it without limit_bps, or check the fills against quotes.",
    )


def _tick_fraction(bars: np.ndarray) -> float:
    """Return a symbol's likely tick as a fraction of its price: the smallest step between any two of its closes."""
    prices = distinct(bars["close"])
    level = np.median(np.abs(bars["close"]))
    smallest_step = np.diff(prices).min() / level if len(prices) > 1 and level > 0 else 0.0
    return max(smallest_step, MIN_TICK_RANGES * relative_change(bars["low"], bars["high"]).mean())


def _gain_of_any_limit_order(leg: LegRecord) -> np.ndarray:
    """Return, for each bar, the part of a symbol's limit-order profit that orders placed blindly would also make.

    It is estimated by placing an order at the same offset in every bar, and holding each fill to the close. It should
    be zero if prices are a martingale and the highs and lows were tradable.
    """
    bars = leg.bars
    close_before = bars["close"][:-1]
    orders = leg.orders
    money = np.zeros(len(orders))
    for side, extreme in ((1, bars["low"][1:]), (-1, bars["high"][1:])):
        limit = close_before - side * np.abs(close_before) * leg.rules.limit_offset
        gains = side * relative_change(limit, bars["close"][1:])[side * (limit - extreme) > 0]
        if t_statistic(gains) > 1:
            money += gains.mean() * np.maximum(side * orders["units"], 0) * np.abs(orders["price"])
    return by_bar(leg, orders["step"], money * leg.rules.multiplier)


def stops(backtests: Backtests) -> Artefact | None:
    """Return a warning (an `Artefact`) if a backtest's profit depends on stops filling exactly at their level, or None.

    Unless prices jump, such a fill is on average no better than one at the bar's close. So a gain over exiting at the
    close suggests that prices jumped past the level, where a real stop would have filled worse.
    """
    if not any(len(forced_exits(leg)) for leg in backtests.legs):
        return None
    if not takes_the_edge(backtests, backtests.without(_gain_over_exit_at_close)):
        return None
    return blame(
        "stops",
        "it rests on stops filling exactly at their level",
        "The profit comes from stops that fill exactly at their level inside a bar, though prices may have jumped past "
        "it. Set slippage_bps or tick_size, or use finer bars.",
    )


def _gain_over_exit_at_close(leg: LegRecord) -> np.ndarray:
    """Return, for each bar, the money that stops and other forced exits gained by filling mid-bar, not at the close."""
    exits = forced_exits(leg)
    units = exits["units"] * leg.rules.multiplier
    bars = leg.bars[exits["step"]]
    quote = exits["price"] - exits["slippage"] / units
    is_inside_bar = ~np.isclose(quote, bars["open"], rtol=1e-10, atol=0)
    return by_bar(leg, exits["step"], units * (bars["close"] - quote) * is_inside_bar)


def rebates(backtests: Backtests) -> Artefact | None:
    """Return a warning (an `Artefact`) if a backtest's profit depends on unrealistic fee rebates, and otherwise None.

    Exchanges pay rebates only for orders that rest in the book, and no more than they charge the taker.
    """
    rules = backtests.simulation.market.rules
    if (np.minimum(rules["fee_rate"], rules["fee_rate"] + rules["maker_rate"]) >= 0).all():
        return None
    if not takes_the_edge(backtests, backtests.without(_rebates_received)):
        return None
    return blame(
        "rebates",
        "it rests on rebates",
        "The profit is rebates that no exchange pays: to market orders, or above the taker's fee. Give the taker's as "
        "fee_bps, and the rebate as maker_fee_bps with limit_bps.",
    )


def _rebates_received(leg: LegRecord) -> np.ndarray:
    return by_bar(leg, leg.fills["step"], -np.minimum(leg.fills["fee"], 0))
