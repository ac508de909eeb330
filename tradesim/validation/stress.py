"""Stress tests, which replay a policy's decisions with higher costs or a delay.

The policy is not asked again, so it cannot adapt to the new conditions.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tradesim.backtesting.metrics import log_growth
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import replay_equity, run_jobs
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.market.panel import Panel
from tradesim.validation.statistics import interquartile_mean

COST_MULTIPLES = (0, 1, 2, 4)
MAX_FEE_BPS = 1000.0  # The break-even fee is searched for up to this.
MAX_LOG_GROWTH = 1e3  # stands in for infinity in that search
COST_SETTINGS = (
    "fee_bps",
    "fee_per_unit",
    "fee_fixed",
    "fee_min",
    "maker_fee_bps",
    "spread_bps",
    "slippage_bps",
    "slippage_ticks",
    "impact_bps",
    "borrow_bps_per_day",
    "interest_bps_per_day",
)


def delayed(targets: np.ndarray, bars: int = 1) -> np.ndarray:
    """Return the target positions shifted `bars` bars later, with zeros (a flat position) filling the start."""
    if bars == 0:
        return targets
    return np.concatenate([np.zeros_like(targets[:bars]), targets[:-bars]])


def with_costs(simulation: Simulation, multiple: float) -> Simulation:
    """Return the same market with every trading cost multiplied by `multiple`, and every rebate divided by it.

    Funding is left as it is, since it is as often income as a cost.
    """
    if multiple == 1:
        return simulation

    def scaled(cost: float) -> float:
        is_rebate = cost < 0
        return cost / multiple if is_rebate and multiple else cost * multiple

    frame = simulation.panel.frame
    if "spread_bps" in frame:
        simulation = replace(simulation, panel=Panel(frame.assign(spread_bps=frame["spread_bps"] * multiple)))
    return with_changed_settings(simulation, COST_SETTINGS, scaled)


def with_fee(simulation: Simulation, fee_bps: float) -> Simulation:
    """Return the same market with this fee on every symbol, for market and limit orders alike."""
    return with_changed_settings(simulation, ("fee_bps", "maker_fee_bps"), lambda _: fee_bps)


def with_changed_settings(simulation: Simulation, names: Sequence[str], change: Callable[[float], float]) -> Simulation:
    """Return the same market with `change` applied to the named costs, including their values for single symbols."""
    settings = simulation.settings.market().plain()
    for table in (settings, *settings["per_symbol"].values()):
        table |= {name: change(table[name]) for name in names if name in table}
    changed = MarketSettings.parse(settings)
    has_spread = "spread_bps" in simulation.panel.frame or any(
        each.spread_bps for each in simulation.settings.contracts()
    )
    return simulation.with_settings(changed) if has_spread and "spread_bps" in names else simulation.with_fees(changed)


class Stress:
    """Replays the decisions of a policy's backtests under other costs, or with a delay."""

    def __init__(self, seeds: Sequence[Sequence[Record]]) -> None:
        """Take the backtests of one market, with a record for each seed and each account."""
        self.simulation = seeds[0][0].simulation
        self._seeds = seeds
        self._growth_by_fee: dict[float, float] = {}

    def growth(self, simulation: Simulation, delay_bars: int = 0, excess: bool = False) -> float:
        """Return the total log return of the recorded decisions, replayed in `simulation` and `delay_bars` bars late.

        It is the interquartile mean over the seeds. With `excess`, it is the return over the risk-free rate.
        """

        def final_equity(record: Record) -> float:
            return replay_equity(record, delayed(record.decisions, delay_bars), simulation, excess)[-1]

        try:
            finals = [np.mean([final_equity(record) for record in seed]) for seed in self._seeds]
        except InputError:  # The equity overflowed, as it can on a planted signal without costs.
            return math.inf
        return float(interquartile_mean(log_growth(np.array(finals) / simulation.settings.cash)))

    def break_even_fee_bps(self) -> float | None:
        """Return the fee, in basis points, at which the replayed decisions earn only the risk-free rate.

        Return None if they lose even with no fee, or still profit at `MAX_FEE_BPS`.
        """

        def growth_at(fee_bps: float) -> float:
            return min(self._growth_at_fee(fee_bps), MAX_LOG_GROWTH)

        if not growth_at(0) > 0 > growth_at(MAX_FEE_BPS):
            return None
        from scipy.optimize import brentq

        return round(brentq(growth_at, 0, MAX_FEE_BPS, xtol=1e-4, rtol=1e-4), 3)

    def summary(self) -> dict[str, Any]:
        """Return the total return at each multiple of the costs and with one bar's delay, and the break-even fee."""

        def growth_at(multiple: float) -> float:
            simulation = with_costs(self.simulation, multiple)
            if multiple == 0 and self._is_same_as_no_fee(simulation):
                return self._growth_at_fee(0)  # The search for the break-even fee has begun with this.
            return self.growth(simulation)

        jobs: list[Callable[[], Any]] = [self.break_even_fee_bps, partial(self.growth, self.simulation, delay_bars=1)]
        jobs += [partial(growth_at, multiple) for multiple in COST_MULTIPLES]
        break_even_fee_bps, delayed_growth, *growths = run_jobs(jobs, self._seeds[0])
        return {
            "costs": [
                {"multiple": multiple, "total_return": _total_return(growth)}
                for multiple, growth in zip(COST_MULTIPLES, growths, strict=True)
            ],
            "delayed_return": _total_return(delayed_growth),
            "break_even_fee_bps": break_even_fee_bps,
        }

    def _growth_at_fee(self, fee_bps: float) -> float:
        """Return the total log return over the risk-free rate, at this fee. Each fee is replayed only once."""
        if fee_bps not in self._growth_by_fee:
            self._growth_by_fee[fee_bps] = self.growth(with_fee(self.simulation, fee_bps), excess=True)
        return self._growth_by_fee[fee_bps]

    def _is_same_as_no_fee(self, free: Simulation) -> bool:
        """Return whether a replay without any costs (`free`) would only repeat the replay at a fee of 0."""
        if self._seeds[0][0].span.earns_interest or "spread_bps" in free.panel.frame:
            return False
        return free.settings == with_fee(self.simulation, 0).settings


def _total_return(growth: float) -> float | None:
    """Convert a log return to a simple one, or to None if the equity overflowed."""
    return math.expm1(growth) if growth < math.inf else None


def describe_stress(stress: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Return the rows of a table of stress tests: each condition in words, with the total return under it."""
    rows = [(f"costs × {row['multiple']}", row["total_return"]) for row in stress["costs"]]
    rows.append(("one more bar of delay", stress["delayed_return"]))
    fee_bps = stress["break_even_fee_bps"]
    if fee_bps is not None:
        rows.append((f"break-even fee: {fee_bps:.2f} bp", 0.0))
    return rows
