"""The same decisions under other conditions. The policy is not asked again, so it cannot adapt to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tradesim.backtesting.metrics import log_growth
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import replay_equity
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError
from tradesim.market.panel import Panel
from tradesim.validation.statistics import interquartile_mean

COST_MULTIPLES = (0, 1, 2, 4)
MAX_FEE_BPS = 1000.0
COSTS = (
    *("fee_bps", "fee_per_unit", "fee_fixed", "spread_bps", "slippage_bps", "impact_bps"),
    *("borrow_bps_per_day", "interest_bps_per_day", "maker_fee_bps", "fee_min", "slippage_ticks"),
)


def delayed(targets: np.ndarray, bars: int = 1) -> np.ndarray:
    return np.concatenate([np.zeros_like(targets[:bars]), targets[:-bars]])


def with_costs(simulation: Simulation, multiple: float) -> Simulation:
    """Funding is left as it is, since it is as often income as a cost. A rebate shrinks as costs grow."""
    if "spread_bps" in (frame := simulation.panel.frame):
        simulation = replace(simulation, panel=Panel(frame.assign(spread_bps=frame["spread_bps"] * multiple)))
    return _changed(simulation, COSTS, lambda cost: cost * multiple if cost >= 0 or not multiple else cost / multiple)


def with_fee(simulation: Simulation, fee_bps: float) -> Simulation:
    return _changed(simulation, ("fee_bps", "maker_fee_bps"), lambda _: fee_bps)


def _changed(simulation: Simulation, names: Sequence[str], change: Callable[[float], float]) -> Simulation:
    settings = simulation.settings.market().plain()
    for table in (settings, *settings["per_symbol"].values()):
        table |= {name: change(table[name]) for name in names if name in table}
    return simulation.with_settings(MarketSettings.parse(settings))


class Stress:
    def __init__(self, seeds: Sequence[Sequence[Record]]) -> None:
        """Each seed has a record for each account, all over one market."""
        self.simulation, self._seeds = seeds[0][0].simulation, seeds

    def growth(
        self, simulation: Simulation, alter: Callable[[np.ndarray], np.ndarray] = np.asarray, excess: bool = False
    ) -> float:
        """The log of final over starting equity: the interquartile mean over the seeds."""

        def final(record: Record) -> float:
            return replay_equity(record, alter(record.decisions), simulation, excess)[-1]

        try:
            finals = [np.mean([*map(final, seed)]) for seed in self._seeds]
        except InputError:  # equity overflowed, as a planted signal's can without costs
            return math.inf
        return float(interquartile_mean(log_growth(np.array(finals) / simulation.settings.cash)))

    def break_even_fee_bps(self) -> float | None:
        """The fee, on every symbol, at which nothing is earned. None if it loses without one, or wins at any."""

        def growth_at(fee_bps: float) -> float:
            return min(self.growth(with_fee(self.simulation, fee_bps), excess=True), 1e3)

        if not growth_at(0) > 0 > growth_at(MAX_FEE_BPS):
            return None
        from scipy.optimize import brentq

        return round(brentq(growth_at, 0, MAX_FEE_BPS, xtol=1e-4, rtol=1e-4), 3)

    def summary(self) -> dict[str, Any]:
        def total_return(growth: float) -> float | None:
            return math.expm1(growth) if growth < math.inf else None

        return {
            "costs": [
                {"multiple": multiple, "total_return": total_return(self.growth(with_costs(self.simulation, multiple)))}
                for multiple in COST_MULTIPLES
            ],
            "delayed_return": total_return(self.growth(self.simulation, delayed)),
            "break_even_fee_bps": self.break_even_fee_bps(),
        }


def describe(stress: dict[str, Any]) -> list[tuple[str, float | None]]:
    """A summary's conditions in words, each with its total return."""
    rows = [(f"costs × {row['multiple']}", row["total_return"]) for row in stress["costs"]]
    rows.append(("one more bar of delay", stress["delayed_return"]))
    if (fee_bps := stress["break_even_fee_bps"]) is not None:
        rows.append((f"break-even fee: {fee_bps:.2f} bp", 0.0))
    return rows
