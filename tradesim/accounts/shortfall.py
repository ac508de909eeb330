"""Splits the gap between a real account's profit and its simulation's by cause (Perold, 1988).

Each account's profit is what its positions would have made had every fill been at its bar's open, less what the fills
cost beyond that. So the gap is the profit on the difference in positions, plus the difference in costs.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.backtesting.legs import LegRecord
from tradesim.backtesting.record import Record
from tradesim.engine.types import Reason
from tradesim.errors import InputError, notify
from tradesim.market.panel import Panel
from tradesim.market.periods import DAY_NS, Period, stamp, trading_days, wall_clock
from tradesim.market.settings import SPLIT

CAUSES = ("delay", "slippage", "fees", "funding", "rounding", "missed", "other")
MAX_DELAY_BARS = 5  # an order that fills later than this was missed
CAUGHT_UP_SHARE = 0.25  # a late position has caught up once no more than this share of its gap is left
SIZING_TOLERANCE = 0.02  # of a position: a real order is sized at a close, and a simulated one at the next open
PRICE_TOLERANCE = 0.005  # how far outside its bar's range a fill's price may lie, as a fraction of the price
MAX_LOT_DECIMALS = 9


class RealTrading(NamedTuple):
    """What a real account did. Its tables have a `time` in nanoseconds and a `symbol`, and units as traded."""

    fills: pd.DataFrame  # as `read_fills` gives them
    transfers: pd.DataFrame | None = None  # the `units` that it took over at a `price`, with no order of its own
    funding: pd.DataFrame | None = None  # each `amount` paid. If it is None, the bars' funding rates are charged
    since: int = Period.start  # the time of the bar at whose close it began, with only cash
    size_drift: float = 0.0  # how far its positions were scaled from the simulated ones on purpose, as a fraction


class Shortfall(NamedTuple):
    """A real account beside its simulation. Amounts are money, and a negative cause has cost the real account."""

    real_profit: float
    simulated_profit: float
    causes: dict[str, float]  # these add up to the real profit less the simulated one
    # Each real fill's `time` (that of its bar), `units`, `value`, `fee`, `slippage`, and the bars' own `half_spread`.
    fills: pd.DataFrame
    delay_by_bar: pd.Series  # by the bar's time
    missed_share: float  # of the bars in which either account held a symbol, those with a missed or an extra order


class _LegGap(NamedTuple):
    """One symbol's part of the gap, as arrays with a value for each of its bars."""

    leg: LegRecord
    real_held: np.ndarray  # adjusted units
    real_profit: np.ndarray
    causes: dict[str, np.ndarray]  # those that do not come from holding other positions
    fills: pd.DataFrame


def split_gap(records: Sequence[Record], real: RealTrading) -> Shortfall:
    """Compare a real account with the simulated accounts in `records`."""
    fills = real.fills.assign(is_order=True)
    if real.transfers is not None and len(real.transfers):
        transfers = real.transfers.assign(fee=0.0, quote=real.transfers["price"], is_order=False)
        fills = pd.concat([fills, transfers[fills.columns]])
    fills_by_symbol = defaultdict(lambda: fills.iloc[:0], list(fills.groupby("symbol")))
    gaps = []
    totals = dict.fromkeys(CAUSES, 0.0)
    delays = []
    bars_held = bars_missed = 0
    for record in records:
        account = [_leg_gap(leg, fills_by_symbol[leg.name], real.funding) for leg in record.iter_legs()]
        drift = np.maximum(_equity_drift(record, account), real.size_drift)
        for gap in account:
            marks = _position_causes(gap, drift[gap.leg.steps])
            difference = gap.real_held - gap.leg.held
            by_position = {name: _profit_on(difference * is_marked, gap.leg) for name, is_marked in marks.items()}
            is_compared = gap.leg.times > real.since
            is_held = is_compared & ((gap.real_held != 0) | (gap.leg.held != 0))
            bars_held += int(is_held.sum())
            bars_missed += int((is_held & marks["missed"]).sum())
            for name, amounts in [*gap.causes.items(), *by_position.items()]:
                totals[name] += float(amounts[is_compared].sum())
            delays.append(pd.Series(gap.causes["delay"] + by_position["delay"], gap.leg.times)[is_compared])
        gaps += account

    compared = pd.concat([gap.fills for gap in gaps], ignore_index=True)
    _check_fills(compared, len(real.fills), records[0].simulation.panel)
    real_profit = float(sum(gap.real_profit.sum() for gap in gaps))
    simulated_profit = float(sum(record.equity[-1] - _equity_at(record, real.since) for record in records))
    totals["other"] = real_profit - simulated_profit - sum(totals.values())
    delay_by_bar = pd.concat(delays).groupby(level=0).sum()
    return Shortfall(real_profit, simulated_profit, totals, compared, delay_by_bar, bars_missed / max(bars_held, 1))


def _equity_at(record: Record, time: int) -> float:
    """Return a simulated account's equity at the close of the last bar up to this time, or else at its start."""
    return record.equity[max(int(record.times.searchsorted(time, "right")) - 1, 0)]


def _leg_gap(leg: LegRecord, fills: pd.DataFrame, funding: pd.DataFrame | None) -> _LegGap:
    """Return one symbol's real positions and profit, and how its costs differ from the simulated ones."""
    panel = leg.simulation.panel
    bars = leg.bars
    multiplier = leg.rules.multiplier
    factors = panel.factors[leg.rows.start : leg.rows.stop]

    steps = bar_steps(panel, leg.symbol, leg.rows, fills["time"].to_numpy())
    fills = fills[steps >= 0]
    steps = steps[steps >= 0]

    def by_bar(amounts: np.ndarray, at: np.ndarray = steps) -> np.ndarray:
        return np.bincount(at, amounts, len(bars))

    units = fills["units"].to_numpy()
    prices = fills["price"].to_numpy()
    opens = bars["open"][steps] / factors[steps]
    quotes = np.where(fills["quote"].isna(), opens, fills["quote"])
    slippage = units * (prices - quotes) * multiplier
    waiting = by_bar(units * (quotes - opens) * multiplier)
    fees = by_bar(fills["fee"].to_numpy())
    splits = _shares_per_first_share(leg)
    held = by_bar(units / splits[steps]).cumsum() * splits / factors
    funding_paid = _real_funding(leg, held, funding)
    profit = _profit_on(held, leg) - by_bar(slippage) - waiting - fees - funding_paid

    simulated = leg.fills
    # A stop fills inside its bar, which is a cost of timing too.
    beyond_open = simulated["units"] * (simulated["price"] - bars["open"][simulated["step"]]) * multiplier
    simulated_waiting = np.where(simulated["reason"] == Reason.ROLL, 0.0, beyond_open - simulated["slippage"])
    causes = {
        "delay": by_bar(simulated_waiting, simulated["step"]) - waiting,
        "slippage": by_bar(simulated["slippage"], simulated["step"]) - by_bar(slippage),
        "fees": by_bar(simulated["fee"], simulated["step"]) - fees,
        "funding": leg.financing[:, 1] - funding_paid,
    }
    values = np.abs(units * quotes) * multiplier
    spreads_bps = panel.column("spread_bps")[leg.rows.start + steps] if "spread_bps" in panel.frame else 0.0
    compared = pd.DataFrame(
        {
            "time": leg.times[steps],
            "symbol": leg.name,
            "units": units,
            "value": values,
            "fee": fills["fee"].to_numpy(),
            "slippage": slippage,
            "half_spread": values * np.nan_to_num(spreads_bps) / 2e4,
            "is_outside_bar": _is_outside_bar(prices * factors[steps], bars[steps]),
        }
    )
    return _LegGap(leg, held, profit, causes, compared[fills["is_order"].to_numpy(bool)])


def bar_steps(panel: Panel, symbol: int, rows: range, times: np.ndarray) -> np.ndarray:
    """Return the position in `rows` of the bar in which each time falls, or −1 if it is before or after them all."""
    starts = panel.times[rows.start : rows.stop]
    end = starts[-1] + panel.bar_ns
    if panel.is_daily:  # a file may give only a fill's date
        zone = panel.zones[symbol]
        starts, times = trading_days(starts, zone), _local_days(times, zone)
        end = trading_days(np.array([end]), zone)[0]
    return np.where(times < end, starts.searchsorted(times, "right") - 1, -1)


def _local_days(times: np.ndarray, zone: str | None) -> np.ndarray:
    """Return each time's date on the zone's clock, in days since 1970."""
    return wall_clock(times, zone) // DAY_NS


def _shares_per_first_share(leg: LegRecord) -> np.ndarray:
    """Return, for each bar, how many shares one share of the first bar has become through splits."""
    frame = leg.simulation.panel.frame
    if SPLIT not in frame:
        return np.ones(len(leg.rows))
    return frame[SPLIT].iloc[leg.rows.start : leg.rows.stop].fillna(1).to_numpy().cumprod()


def _real_funding(leg: LegRecord, held: np.ndarray, funding: pd.DataFrame | None) -> np.ndarray:
    """Return the funding that the real account paid on one symbol in each bar."""
    panel = leg.simulation.panel
    if funding is not None:
        payments = funding[funding["symbol"] == leg.name]
        steps = bar_steps(panel, leg.symbol, leg.rows, payments["time"].to_numpy())
        return np.bincount(steps[steps >= 0], payments["amount"].to_numpy(float)[steps >= 0], len(held))
    if "funding_rate" not in panel.frame:
        return np.zeros(len(held))
    rates = np.nan_to_num(panel.column("funding_rate")[leg.rows.start : leg.rows.stop])
    return held * leg.rules.multiplier * np.abs(leg.bars["open"]) * rates


def _profit_on(held: np.ndarray, leg: LegRecord) -> np.ndarray:
    """Return each bar's profit on positions that are taken at the bars' opens.

    A dividend turns some of the adjusted units into cash at the close before it, so fewer are held overnight.
    """
    bars = leg.bars
    adjusted_units = _shares_per_first_share(leg) / leg.simulation.panel.factors[leg.rows.start : leg.rows.stop]
    kept = adjusted_units[1:] / adjusted_units[:-1]
    overnight = np.r_[0.0, held[:-1] * kept * (bars["open"][1:] - bars["close"][:-1])]
    return (overnight + held * (bars["close"] - bars["open"])) * leg.rules.multiplier


def _equity_drift(record: Record, gaps: list[_LegGap]) -> np.ndarray:
    """Return the furthest that the real equity has yet been from the simulated one, as a fraction, at each bar."""
    real_profit = np.zeros(len(record.equity))
    for gap in gaps:
        real_profit[gap.leg.steps] += gap.real_profit
    real_equity = record.equity[0] + real_profit.cumsum()
    ratios = np.divide(real_equity, record.equity, out=np.ones(len(real_equity)), where=record.equity > 0)
    return np.zeros(len(ratios)) if record.has_fixed_size else np.maximum.accumulate(np.abs(ratios - 1))


def _position_causes(gap: _LegGap, equity_drift: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for each cause, the bars in which it explains the difference between the real and simulated positions.

    It is delay if the real position reaches the simulated one within a few bars. Otherwise it is rounding if lots and
    the accounts' sizes explain it, and else a missed order.
    """
    leg = gap.leg
    simulated = leg.held
    size = np.abs(gap.real_held - simulated)
    lot = max(leg.rules.lot_size, _lot_shown(gap.fills["units"].to_numpy()))
    lots = lot / leg.simulation.panel.factors[leg.rows.start : leg.rows.stop]

    catches_up = np.zeros(len(size), bool)
    for bars in range(1, MAX_DELAY_BARS + 1):
        catches_up[:-bars] |= np.abs(gap.real_held[bars:] - simulated[:-bars]) <= CAUGHT_UP_SHARE * size[:-bars]
    is_small = size < lots + (SIZING_TOLERANCE + equity_drift) * np.abs(simulated)
    # A small difference often closes by chance, so it is a delay only in a bar in which the real account did not trade.
    is_behind = np.isin(np.arange(len(size)), leg.orders["step"]) & ~np.isin(leg.times, gap.fills["time"])
    is_behind &= size >= lots
    is_delay = catches_up & (is_behind | ~is_small)
    is_rounding = is_small & ~is_delay
    return {"delay": is_delay, "rounding": is_rounding, "missed": ~is_delay & ~is_rounding}


def _lot_shown(units: np.ndarray) -> float:
    """Return the largest of 1, 0.1, 0.01 and so on of which every fill is a multiple, or 0 if there is none."""
    for decimals in range(MAX_LOT_DECIMALS):
        if len(units) and np.allclose(units.round(decimals), units, rtol=1e-12, atol=0):
            return 10.0**-decimals
    return 0.0


def _is_outside_bar(prices: np.ndarray, bars: np.ndarray) -> np.ndarray:
    """Return whether each price lies well outside its bar's range. A bar that has only a close gets a wide range."""
    margin = np.abs(bars["close"]) * (PRICE_TOLERANCE + 3 * bars["vol"] * (bars["high"] == bars["low"]))
    return (prices > bars["high"] + margin) | (prices < bars["low"] - margin)


def _check_fills(compared: pd.DataFrame, fills_given: int, panel: Panel) -> None:
    """Refuse or warn of fills that lie outside the bars' dates or prices."""
    if compared.empty:
        raise InputError(f"No fill falls within the bars that are compared. The bars run from {panel.span}.")
    if len(compared) < fills_given:
        notify(
            f"Left out {fills_given - len(compared):,} of {fills_given:,} fills, which are outside the bars compared."
        )

    outside = compared[compared["is_outside_bar"]]
    if outside.empty:
        return
    first = outside.iloc[0]
    message = (
        f"{len(outside):,} of {len(compared):,} fills have a price well outside their bar's range, starting with "
        f"{first['symbol']} in the bar at {stamp(first['time'], panel.zone):%Y-%m-%d %H:%M}. Are the bars' prices "
        "adjusted for dividends or splits, or in another currency? If the fills' times are in another zone, write the "
        "offset after each."
    )
    if 2 * len(outside) > len(compared):
        raise InputError(message)
    notify(message)
