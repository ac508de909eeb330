"""Compares a registry's real account with its book, which is the simulation that the account has followed."""

from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from tradesim.accounts import RealTrading, Retest, reconcile
from tradesim.backtesting import Record
from tradesim.config import merge
from tradesim.errors import InputError, notify
from tradesim.market import Source
from tradesim.policies import StrategyPlaceholder
from tradesim_agents.online import journal
from tradesim_agents.online.live.records import LiveRecords, read_live
from tradesim_agents.online.live.types import Mode
from tradesim_agents.online.registry import no_registry_error, open_registry
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.types import Role


def reconcile_registry(
    folder: Path, bars: Source, policy: Any, given: dict[str, Any], out: Path | None
) -> dict[str, Any]:
    """Return the gap between a registry's real account and its book, the true costs, and the verdict at those costs.

    `bars`, `policy` and the settings in `given` are for that verdict. The defaults are the registry's own.
    """
    folder = folder.expanduser()
    with open_registry(folder) as registry:
        live = read_live(folder)
        _check_mode(live, folder)
        state = registry.read_state()
        if state is None:
            raise no_registry_error(folder)
        with closing(Runner(registry, state, OnlineSettings.parse(state.settings))) as runner:
            records = _book_records(runner)
            retest = _retest(runner, bars, policy, given)
    return reconcile(records, _real_trading(live, records), retest, out)


def _check_mode(live: LiveRecords, folder: Path) -> None:
    """Refuse a dry run, and warn of a demo account, since neither pays real costs."""
    if live.account["mode"] == Mode.DRY:
        raise InputError(f"{folder} is a dry run, which sends no orders, so it has no real fills to compare.")
    if live.account["mode"] == Mode.DEMO:
        notify("These fills are from a demo account, whose costs may differ from a real one's.")


def _book_records(runner: Runner) -> list[Record]:
    """Return a record of each of the book's accounts."""
    periods = journal.traded_periods(runner.registry)
    spans = runner.trading.traded_spans(periods, None) if periods else []
    if not spans:
        raise InputError(f"{runner.registry.folder} has not yet traded a whole bar, so there is nothing to compare.")
    return journal.read_records(runner.registry, runner.state, spans, None)


def _real_trading(live: LiveRecords, records: list[Record]) -> RealTrading:
    """Return the account's fills and funding. Those in the bar that is still forming are left for a later time."""
    last_time = max(record.period.end for record in records)
    orders = live.orders[live.orders["filled"] != 0]
    orders = orders[orders["time"].fillna(0) < last_time]
    if orders.empty:
        raise InputError("The account has no fills in a bar that has closed, so there is nothing to compare yet.")
    fills = pd.DataFrame(
        {
            "time": orders["filled_at"].fillna(orders["sent_at"]).astype("int64"),
            "symbol": orders["symbol"],
            "units": orders["filled"],
            "price": orders["fill_price"],
            "fee": orders["fee"],
            "quote": orders["price"],
        }
    )
    payments = live.payments
    adopted = payments[(payments["kind"] == "adopted") & (payments["units"] != 0)]
    funding = payments[payments["kind"] == "funding"]
    return RealTrading(
        fills,
        transfers=adopted.assign(price=-adopted["amount"] / adopted["units"]),
        funding=funding.assign(amount=-funding["amount"]),
        since=int(live.targets["time"].min()),
        size_drift=float((live.targets["scale"] - 1).abs().max()),
    )


def _retest(runner: Runner, bars: Source, policy: Any, given: dict[str, Any]) -> Retest | None:
    """Return the backtest whose verdict is given again, or None if the registry's strategy was not given."""
    registry = runner.registry
    selected_on = []
    if policy is None:
        version = runner.deployment.version(Role.PRODUCTION)
        policy = None if version is None else registry.load(version)
        if policy is None or isinstance(policy.model, StrategyPlaceholder):
            cause = "No policy is in production" if policy is None else "This registry trades a strategy"
            notify(f"{cause}. For a verdict at the true costs, give --policy.")
            return None
        selected_on = registry.selection_periods(version)
    if bars is None:
        bars = runner.history.until(runner.history.counts).as_read
    traded_with = runner.settings.market().model_dump(mode="json", exclude_defaults=True)
    return Retest(bars, policy, merge(traded_with, given), selected_on)
