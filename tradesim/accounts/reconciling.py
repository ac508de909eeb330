"""Compares a real account with its simulation, and backtests the policy again at the costs that were really paid."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import tomli_w

from tradesim.accounts.fills import read_fills
from tradesim.accounts.shortfall import RealTrading, bar_steps, split_gap
from tradesim.accounts.true_costs import COST_SETTINGS, TrueCosts, estimate_costs
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_backtest
from tradesim.config import merge
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, collecting_notices, grouping_notices, notify
from tradesim.evaluation.backtest import backtest_with, prepare
from tradesim.evaluation.settings import BacktestSettings
from tradesim.files import write_bytes
from tradesim.market.panel import Source
from tradesim.market.periods import SECOND_NS, Period, stamp

CONFIG_HEADER = "# Trading costs, as tradesim reconcile estimated them from real fills.\n"
MAX_MISSED_SHARE = 0.5  # of the bars: beyond this, the simulation is probably not of this account
_VERDICT_KEYS = ("verdict", "summary", "reasons")
_METRIC_KEYS = ("total_return", "sharpe", "costs", "start", "end")


class Retest(NamedTuple):
    """The arguments of the backtest whose verdict is given again at the true costs."""

    bars: Source
    policy: Any
    settings: dict[str, Any]
    selected_on: Sequence[Period] = ()  # dates that helped to choose the policy, beyond those that it knows of


def reconcile_file(bars: Source, policy: Any, fills: Any, settings: dict[str, Any], out: Path | None) -> dict[str, Any]:
    """Compare a broker's file of fills with a backtest of the policy, from the close before the first fill."""
    _check_replaceable(out)
    with grouping_notices():
        simulation, actor, period = prepare(bars, policy, settings)
        assert isinstance(simulation.settings, BacktestSettings)
        real_fills = read_fills(fills, simulation.panel, simulation.settings)
        if period.start == Period.start:  # The user gave no start.
            period = Period(_close_before(simulation, real_fills), period.local(simulation.panel.zone).end)
        records = run_backtest(simulation, simulation.require(period), actor)
        cash = simulation.settings.cash
        if len(records) > 1:
            notify(
                f"Without --portfolio, each of the {len(records)} symbols starts with cash of {cash:,.0f}. If they "
                f"shared one account, give --portfolio or, if it was split equally, each one's part as --cash."
            )
        elif "cash" not in settings:
            notify(f"The simulation starts with cash of {cash:,.0f}. If the real account did not, give its --cash.")

    undated = {name: value for name, value in settings.items() if name not in ("start", "end")}
    result = reconcile(records, RealTrading(real_fills), Retest(bars, policy, undated), out)
    if result["missed_share"] > MAX_MISSED_SHARE:
        notify(
            f"The real positions are far from the simulated ones in {result['missed_share']:.0%} of the bars. Check "
            "that the policy, its settings and the cash are the account's, and that no fills are left out."
        )
    return result


def reconcile(records: Sequence[Record], real: RealTrading, retest: Retest | None, out: Path | None) -> dict[str, Any]:
    """Return the gap between real fills and the simulated accounts in `records`, its causes, and the true costs.

    The costs are written to `out` as a config file.
    """
    _check_replaceable(out)
    shortfall = split_gap(records, real)
    costs = estimate_costs(shortfall)
    cost_settings = _cost_settings(costs, records[0].simulation)
    if out is not None:
        write_bytes(out.expanduser(), (CONFIG_HEADER + tomli_w.dumps(cost_settings)).encode())
    zone = records[0].simulation.panel.zone
    return {
        "start": stamp(max(min(record.period.start for record in records), real.since), zone).isoformat(),
        "end": stamp(max(record.period.end for record in records), zone).isoformat(),
        "fills": len(shortfall.fills),
        "traded": float(shortfall.fills["value"].sum()),
        "cash": float(sum(record.equity[0] for record in records)),
        "real_profit": shortfall.real_profit,
        "simulated_profit": shortfall.simulated_profit,
        "gap": shortfall.causes,
        "missed_share": shortfall.missed_share,
        "costs": {name: getattr(costs, name)._asdict() for name in ("fees", "slippage", "delay")},
        "settings": cost_settings,
        "backtests": _backtests(retest, cost_settings) if retest else None,
        "out": out and str(out),
    }


def _check_replaceable(out: Path | None) -> None:
    """Raise an InputError unless the path is free, or holds costs that were estimated before and not edited since."""
    if out is None or not out.expanduser().exists():
        return
    path = out.expanduser()
    lines = path.read_text("utf-8", "replace").splitlines(keepends=True) if path.is_file() else []
    names = {line.partition(" =")[0] for line in lines[1:]}
    if lines[:1] != [CONFIG_HEADER] or not names <= {*COST_SETTINGS, "maker_fee_bps"}:
        raise InputError(f"{out} already exists, and holds more than earlier estimates of costs. Choose another name.")


def _close_before(simulation: Simulation, fills: pd.DataFrame) -> int:
    """Return the time of the bar at whose close the first fill was decided."""
    panel = simulation.panel
    first = fills.iloc[0]
    symbol = panel.symbols.index(first["symbol"])
    rows = panel.rows(symbol, Period())
    step = bar_steps(panel, symbol, rows, fills["time"].to_numpy()[:1])[0]
    if step < 1:
        raise InputError(
            f"The first fill is at {stamp(first['time'], panel.zone):%Y-%m-%d %H:%M}, and the bars run from "
            f"{panel.span}. Give bars that begin before the fills, and cover them."
        )
    return int(panel.times[rows[step - 1]])


def _cost_settings(costs: TrueCosts, simulation: Simulation) -> dict[str, float]:
    """Return the estimated costs as settings. Limit orders get the same fee as the others."""
    if simulation.settings.limit_bps is None:
        return costs.settings
    return costs.settings | {"maker_fee_bps": costs.settings["fee_bps"]}


def _backtests(retest: Retest, costs: dict[str, float]) -> dict[str, Any] | None:
    """Backtest the policy at the assumed and at the true costs, on the bars that it has not seen, and sum both up."""
    bars, policy, settings, selected_on = retest
    assumed = merge(settings)
    with collecting_notices([], repeat=False):
        seen = [*prepare(bars, policy, assumed)[1].seen, *selected_on]
    if seen:
        assumed.setdefault("start", stamp(max(period.end for period in seen) + SECOND_NS).isoformat())
    true = assumed | costs
    if "per_symbol" in assumed:
        true["per_symbol"] = {
            symbol: {name: value for name, value in contract.items() if name not in costs}
            for symbol, contract in assumed["per_symbol"].items()
        }
    try:
        with collecting_notices([], repeat=False):  # The backtest at the true costs gives them too.
            before = backtest_with(bars, policy, assumed)
        after = backtest_with(bars, policy, true)
    except InputError as error:
        notify(f"The policy could not be backtested again. {error}")
        return None
    return {
        name: {key: result.metrics[key] for key in _METRIC_KEYS}
        | {key: result.assessment[key] for key in _VERDICT_KEYS}
        for name, result in (("assumed", before), ("true", after))
    }
