"""Measures how a policy's Sharpe ratio falls as it manages more money, by replaying its decisions under market impact.

An order of q units moves its price by `impact` × volatility × √(q / volume), with the symbol's recent volatility over
one bar and the last bar's volume. That is the square-root law which the simulator's step already charges.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tradesim.backtesting.combined import CombinedAccounts
from tradesim.backtesting.episode_kinds import lean_episode
from tradesim.backtesting.metrics import curve_metrics, periods_per_year
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_jobs
from tradesim.engine.settings import BPS
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, format_list
from tradesim.market.volatility import volatilities
from tradesim.validation.statistics import interquartile_mean
from tradesim.validation.stress import with_changed_settings

# An order as large as the volume then costs one volatility. This is the default, b = 1, of the same model in
# cvxportfolio's `TransactionCost` (github.com/cvxgrp/cvxportfolio, cvxportfolio/costs.py).
# For evidence of the square root, see Tóth et al. (2011), Physical Review X 1, 021006.
DEFAULT_IMPACT = 1.0
DEFAULT_CASH = (1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10)
METRICS = ("sharpe", "cagr", "max_drawdown")
MAX_NAMES = 8  # of symbols in a message


def capacity_table(
    seeds: Sequence[Sequence[Record]], cash: Iterable[float] | float | None = None, impact: float = DEFAULT_IMPACT
) -> pd.DataFrame:
    """Return the metrics of a policy's recorded decisions at each amount of starting cash, with market impact.

    `seeds` holds each seed's records, one for each account, and the figures are interquartile means over the seeds.
    The column `cut_orders` counts the orders that filled only in part or not at all, if `max_volume_share` is set.
    """
    simulation = seeds[0][0].simulation
    amounts = _checked_amounts([*DEFAULT_CASH, simulation.settings.cash] if cash is None else cash)
    if isinstance(impact, bool) or not isinstance(impact, int | float | np.number) or not 0 <= impact < math.inf:
        raise InputError(f"impact must be a number of 0 or more, such as {DEFAULT_IMPACT:g}, not {impact!r}.")
    _check_volume(simulation)

    with_impact = _with_volatility_impact(simulation, impact)
    rows = run_jobs([partial(_row, seeds, _with_cash(with_impact, amount)) for amount in amounts], seeds[0])
    table = pd.DataFrame(rows, pd.Index(amounts, name="cash"))
    return table if simulation.settings.max_volume_share else table.drop(columns="cut_orders")


def _row(seeds: Sequence[Sequence[Record]], simulation: Simulation) -> pd.Series:
    """Return the metrics of each seed's decisions in this simulation, as interquartile means over the seeds."""
    by_seed = pd.DataFrame([_replay(records, simulation) for records in seeds], dtype=float)
    # A seed whose figure is undefined counts as 0, as in the other tables, unless all the seeds' are.
    means = interquartile_mean(by_seed.fillna(0).to_numpy())
    return pd.Series(means, by_seed.columns).mask(by_seed.isna().all())


def capacity_caveats(table: pd.DataFrame, records: Sequence[Record]) -> list[str]:
    """Return a sentence for each reason why a table from `capacity_table` may flatter the backtest in `records`."""
    simulation = records[0].simulation
    caveats = []
    if "cut_orders" in table and table["cut_orders"].any():
        cash = table.index[table["cut_orders"] > 0][0]
        caveats.append(
            f"From a cash of {cash:,.0f}, orders are cut short under max_volume_share = "
            f"{simulation.settings.max_volume_share:g}. Those rows describe a different portfolio, which holds less "
            "or trades later than the policy asked, so their Sharpe ratio is not the policy's at that size."
        )
    volume = simulation.panel.column("volume")
    late = [
        simulation.panel.symbols[leg.symbol]
        for record in records
        for leg in record.span.leg_spans()
        if not volume[simulation.panel.bounds[leg.symbol] : leg.rows.start + 2].any()
    ]
    if late:
        caveats.append(
            f"The first bars of {format_list(late, MAX_NAMES)} have no volume, so no impact is charged there."
        )
    return caveats


def _checked_amounts(cash: Any) -> list[float]:
    """Return the distinct amounts of cash in rising order, or raise `InputError` if any is not a positive number."""
    is_several = isinstance(cash, Iterable) and not isinstance(cash, str)
    try:
        amounts = np.unique(np.array(list(cash) if is_several else [cash], float))
    except (TypeError, ValueError):
        amounts = np.zeros(0)
    if not len(amounts) or not (np.isfinite(amounts) & (amounts > 0)).all():
        raise InputError(f"cash must be amounts above 0, such as [1e6, 1e7, 1e8], not {cash!r}.")
    return [int(amount) if amount.is_integer() else amount for amount in amounts.tolist()]  # Whole ones print better.


def _check_volume(simulation: Simulation) -> None:
    """Raise `InputError` if any symbol's bars have no volume."""
    panel = simulation.panel
    volume = panel.column("volume")
    lacking = [symbol for symbol, rows in zip(panel.symbols, panel.slices(), strict=True) if not volume[rows].any()]
    if lacking:
        whose = "these bars" if len(lacking) == len(panel.symbols) else f"the bars of {format_list(lacking, MAX_NAMES)}"
        raise InputError(
            f"Capacity depends on each order's share of the volume, and {whose} have no volume. "
            "Add a volume column, in the units that are traded."
        )


def _with_volatility_impact(simulation: Simulation, impact: float) -> Simulation:
    """Return the same market with impact that scales with volatility, in place of any `impact_bps`.

    The step charges a constant × √(units / volume). Dividing the volume that it sees by the variance multiplies that
    charge by the volatility.
    """
    simulation = with_changed_settings(simulation, ("impact_bps",), lambda _: impact / BPS)
    if not impact:
        return simulation
    with np.errstate(divide="ignore"):
        return simulation.with_volume(simulation.market.volume / np.square(_volatility_per_bar(simulation)))


def _volatility_per_bar(simulation: Simulation) -> np.ndarray:
    """Return each row's volatility over one bar, from that bar and earlier ones. It is at most 1.

    Until a symbol has enough returns for an estimate, its average true range over its close stands in.
    """
    panel = simulation.panel
    volatility = volatilities(panel)
    for rows in panel.slices():
        if rows.stop - rows.start > 1:
            volatility[rows] /= math.sqrt(periods_per_year(panel.times[rows]))
    np.copyto(volatility, simulation.raw_bars["vol"], where=np.isnan(volatility))
    return volatility.clip(max=1, out=volatility)


def _with_cash(simulation: Simulation, cash: float) -> Simulation:
    """Return the same market with this starting cash. A no-trade band in units grows in proportion."""
    settings = simulation.settings
    rules = simulation.market.rules.copy()
    rules["cash"] = cash
    if settings.sizing == "units":
        rules["no_trade_band"] *= cash / settings.cash
    return replace(simulation.with_rules(rules), settings=settings.model_copy(update={"cash": cash}))


def _replay(records: Sequence[Record], simulation: Simulation) -> dict[str, float | None]:
    """Return the metrics of one seed's decisions in this simulation. Targets in units grow with its starting cash."""
    first = records[0]
    scale = simulation.settings.cash / first.rules["cash"] if first.has_fixed_size else 1.0
    equities = []
    excesses = []
    cut_orders = 0
    for record in records:
        decisions = record.decisions if scale == 1 else scale * record.decisions
        episode = lean_episode(record.span.under(simulation), keep_fills=False).follow(decisions)
        equities.append(episode.equity)
        excesses.append(episode.excess)
        cut_orders += episode.incomplete_orders

    total = CombinedAccounts(records)
    metrics = curve_metrics(total.level(equities), total.times, first.has_fixed_size, None, total.level(excesses))
    return {name: metrics[name] for name in METRICS} | {"cut_orders": cut_orders}
