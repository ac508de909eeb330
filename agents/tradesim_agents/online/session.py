"""One run of `tradesim online`, from opening the registry to the closing summary."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine.checks import warn_of_default_fee
from tradesim.engine.simulation import Simulation
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.evaluation.backtest import warn_of_misuse
from tradesim.evaluation.result import check_not_a_run
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import Period
from tradesim.market.reading.feed import STDIN, FeedFaults, open_feed
from tradesim.policies.loading import ForeignOnnxFile, load_policy
from tradesim.policies.policy import Policy
from tradesim_agents import signals
from tradesim_agents.online import opening, outcome
from tradesim_agents.online.intake import Decided, Intake
from tradesim_agents.online.portfolio import PortfolioTrader
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.store.registry import opened
from tradesim_agents.online.trader import Trader


def run(
    bars: Source,
    given: dict[str, Any],
    run_folder: Path | None,
    folder: Path | None,
    out: Path | None = None,
    on_batch: Callable[[Decided], None] | None = None,
) -> dict[str, Any]:
    """Without a folder for the registry, nothing outlasts the run but `out`."""
    run_folder, folder, out = (path and path.expanduser() for path in (run_folder, folder, out))
    if out is not None:
        check_not_a_run(out)
    if run_folder is not None and not run_folder.exists():
        raise InputError(f"There is no run folder {run_folder}. Give --policy one that `tradesim train` wrote.")
    try:
        policy = None if run_folder is None else load_policy(run_folder)
    except ForeignOnnxFile as file:
        if (alone := OnlineSettings.parse(given)).follow or (isinstance(bars, str) and bars == STDIN):
            raise
        policy = file.policy(Panel.read(bars, alone), alone)
    with ExitStack() as stack:
        home = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tradesim-")))
        if policy is None and folder is None:
            raise InputError("Give --policy RUN to start from, or the --registry to go on with.")
        registry = stack.enter_context(opened(home, write=True, create=policy is not None))
        state = registry.state()
        settings = opening.settle(registry, state, policy, given)
        streamed = settings.follow or (isinstance(bars, str) and bars == STDIN)
        newcomer, said = None if state and state.symbols else policy, list[str]()
        with collecting_notices(said):
            panel = None if streamed else _checked(bars, settings, newcomer)
        if state is None:
            assert policy is not None
            state = opening.create(registry, policy, Path(run_folder or ""), settings)
        state.settings = settings.lasting()
        trader: Trader | PortfolioTrader
        if settings.portfolio:
            trader = PortfolioTrader(registry, state, settings, open_ended=streamed or folder is not None)
        else:
            trader = Trader(registry, state, settings)
            stack.callback(trader.schedule.stop)

        received = stack.enter_context(signals.deferred())
        stack.enter_context(_written_if_refused(trader, out, said))
        for arrived in _arrivals(bars, trader, received) if panel is None else [panel.as_read]:
            for batch in trader.take(arrived):
                if on_batch is not None:
                    on_batch(batch)
                if streamed and newcomer is not None:
                    _warn_once_of_misuse(newcomer, batch, trader.faults)
                if streamed:
                    _warn_once_of_missing_features(batch, trader)
                if isinstance(trader, Trader):
                    trader.learn()
                if received:
                    break
        if received and not settings.follow:
            raise signals.Interrupted("Stopped. With a registry, the same command goes on from here.", received[0])
        if folder is not None and isinstance(trader, Trader):
            trader.schedule.finish(received)
        summary = outcome.conclude(trader, out, [*said, *trader.faults.notices])
    if not summary["bars"]:
        notify("Too few bars came to trade: the features need at least 64 to warm up.")
    return summary | {"registry": folder and str(folder), "out": out and str(out) if summary["bars"] else None}


@contextmanager
def _written_if_refused(trader: Trader | PortfolioTrader, out: Path | None, said: list[str]) -> Iterator[None]:
    """When a feed's bars are refused, still write what was traded before them."""
    try:
        yield
    except InputError as error:
        if out is not None and trader.streamed:
            with suppress(InputError):
                outcome.conclude(trader, out, [f"Trading stopped early. {error}", *said, *trader.faults.notices])
        raise


def _checked(bars: Source, settings: OnlineSettings, policy: Policy | None) -> Panel:
    """A file to replay is read as for a backtest. Only a new registry needs it to hold the warm-up."""
    panel = Panel.read(bars, settings)
    simulation = Simulation.build(panel, settings.market(), policy.layout if policy else None)
    if policy is not None:
        warn_of_default_fee(panel, settings)
        warn_of_misuse(policy, panel, simulation.require(Period.from_settings(settings)))
    return panel


def _warn_once_of_misuse(policy: Policy, batch: Decided, faults: FeedFaults) -> None:
    said: list[str] = []
    with collecting_notices(said, repeat=False):
        if traded := batch.traded():
            warn_of_misuse(policy, batch.panel, traded)
    for message in said:
        faults.notify(message, topic=message)


def _warn_once_of_missing_features(batch: Decided, trader: Intake) -> None:
    rows = np.array([row for rows in batch.traded().values() for row in rows], int)
    for name in trader.history.user_features:
        if len(missing := rows[~np.isfinite(batch.panel.column(name)[rows])]):
            where = batch.panel.describe_row(missing[0])
            trader.faults.notify(
                f"{name} is missing, first in {where}; such a bar takes the last value before it.", name
            )


def _arrivals(bars: Source, trader: Intake, received: list[int]) -> Iterator[pd.DataFrame]:
    settings = trader.settings
    feed = open_feed(bars, settings, trader.state.bar_ns, trader.faults, trader.state)
    trader.validate_as(streamed=True)
    with closing(feed):
        heard = time.monotonic()
        while not (received or feed.ended or trader.validator.past_end):
            if (arrived := feed.poll()) is not None:
                yield arrived
                heard = time.monotonic()
            elif settings.idle_seconds and time.monotonic() - heard > settings.idle_seconds:
                break
    trader.validator.finish()
