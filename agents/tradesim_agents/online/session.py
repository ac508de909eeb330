"""One run of `tradesim online`, from opening the registry to the closing summary."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tradesim.engine import Simulation, warn_of_default_fee
from tradesim.errors import InputError, collecting_notices, notify
from tradesim.evaluation import ForeignOnnxFile, check_not_a_run, load_policy, warn_of_misuse
from tradesim.holdout import locked_holdout
from tradesim.market import STDIN, FeedFaults, Panel, Period, Source, open_feed, stamp
from tradesim.policies import Policy
from tradesim.strategies import Causality, Strategy, as_strategy, decide, with_features
from tradesim.validation import Reference
from tradesim_agents import signals
from tradesim_agents.online import opening
from tradesim_agents.online.registry import ORDERS, open_registry
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.summary import summarise
from tradesim_agents.online.trading.batch import Batch
from tradesim_agents.online.upgrade import upgrade_registry


def run(
    bars: Source,
    given: dict[str, Any],
    start_from: Path | Strategy | None,
    folder: Path | None,
    out: Path | None = None,
    on_batch: Callable[[Batch], None] | None = None,
) -> dict[str, Any]:
    """Paper-trade the bars under the `given` settings, and return the closing summary.

    Args:
        start_from: The training run whose policy starts as production, which an existing registry does not need.
            It may instead be a strategy, or its `file.py:name`, which is needed every time.
        folder: The registry's folder. If None, a temporary registry is used, and only the files in `out` are kept.
        out: Where to write a backtest's files and the report.
        on_batch: Called with each batch of decisions, once it is safely in the registry.
    """
    strategy = as_strategy(start_from)
    run_folder = None if strategy or isinstance(start_from, Strategy) else start_from
    run_folder, folder, out = (path and path.expanduser() for path in (run_folder, folder, out))
    if out is not None:
        check_not_a_run(out)
    if start_from is None and folder is None:
        raise InputError("Give --policy RUN to start from, or the --registry to go on with.")
    policy = None if run_folder is None else _load_policy(run_folder, bars, given)
    if strategy is not None:
        given = {"frozen": True} | given

    with ExitStack() as stack:
        home = folder or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tradesim-")))
        registry = stack.enter_context(open_registry(home, write=True, create=start_from is not None))
        if (home / ORDERS).exists():
            raise InputError(
                f"{home} trades a broker's account. Go on with `tradesim live`, or choose a new --registry."
            )
        state, policy, settings = opening.resolve_start(registry, strategy, policy, given)
        streamed = _is_streamed(bars, settings)
        is_untried = not (state and state.symbols)
        untried_policy = policy if is_untried and strategy is None else None
        notices: list[str] = []
        with collecting_notices(notices):
            panel = None if streamed else _read_file(bars, settings, untried_policy)
            if panel is not None:  # A mistake in the benchmark or the factors is refused before anything is traded.
                Reference.read(settings, panel, bars)
            if strategy is not None and is_untried:
                _try_strategy(strategy, panel, settings)
        if state is None:
            assert policy is not None
            state = opening.start_registry(registry, policy, run_folder, settings)
        upgrade_registry(registry, state)

        open_ended = streamed or folder is not None
        holdout = locked_holdout(bars) if streamed else None  # A file was cut as it was read.
        runner = Runner(
            registry, state, settings, streamed=streamed, open_ended=open_ended, strategy=strategy, holdout=holdout
        )
        stack.callback(runner.close)
        runner.start()
        _warn_if_end_has_passed(runner)
        received = stack.enter_context(signals.deferred())
        with _summarised_if_refused(runner, bars, out, notices):
            arrivals = _poll_feed(bars, runner, received) if panel is None else iter([panel.as_read])
            _trade(runner, runner.adapted_to(arrivals), untried_policy, on_batch, received)
        if received and not settings.follow:
            raise signals.Interrupted("Stopped. With a registry, the same command goes on from here.", received[0])
        if folder is not None:
            runner.retraining.wait(received)
        summary = summarise(runner, bars, out, [*notices, *runner.faults.notices])

    if not summary["bars"] and runner.validator.past_end:
        notify(f"Nothing was traded, because end = {settings.end} passed before there were enough bars to trade.")
    elif not summary["bars"]:
        notify("Too few bars came to trade" + ("." if strategy else ": the features need at least 64 to warm up."))
    summary["registry"] = None if folder is None else str(folder)
    summary["out"] = str(out) if out is not None and summary["bars"] else None
    return summary


def _trade(
    runner: Runner,
    arrivals: Iterator[pd.DataFrame],
    untried_policy: Policy | None,
    on_batch: Callable[[Batch], None] | None,
    received: list[int],
) -> None:
    """Paper-trade each table of bars in `arrivals`, until they end or a signal such as SIGINT appears in `received`.

    `on_batch` is called with each batch of decisions. `untried_policy` is the starting policy if it has not traded yet,
    in which case a live feed is checked against its training dates and bar length.
    """
    for bars in arrivals:
        for batch in runner.trade(bars):
            if on_batch is not None:
                on_batch(batch)
            if runner.streamed:  # a file was checked as a whole when it was read
                check_streamed_batch(batch, runner, untried_policy)
            runner.learn()
            if received:
                break


def _warn_if_end_has_passed(runner: Runner) -> None:
    """Warn if the registry has already taken bars from after the `end` date, so that it cannot trade up to it."""
    history = runner.history
    period = Period.from_settings(runner.settings)
    for symbol, series in history.series.items():
        zone = history.zones.get(symbol)
        if len(series.times) and series.times[-1] > period.local(zone).end:
            notify(
                f"end = {runner.settings.end} has already passed: the registry has bars up to "
                f"{stamp(series.times[-1], zone):%Y-%m-%d %H:%M}. No later bar is traded, and the summary covers all "
                "of the registry's trading, not only that before the end."
            )
            return


def _is_streamed(bars: Source, settings: OnlineSettings) -> bool:
    return settings.follow or (isinstance(bars, str) and bars == STDIN)


def _load_policy(run_folder: Path, bars: Source, given: dict[str, Any]) -> Policy:
    """Load and return the starting policy.

    An ONNX file that tradesim did not export lacks a description of its inputs, which is then inferred from the bars.
    That needs a whole file of bars, so such a policy is refused with a live feed or stdin.
    """
    if not run_folder.exists():
        raise InputError(f"There is no run folder {run_folder}. Give --policy one that `tradesim train` wrote.")
    try:
        return load_policy(run_folder)
    except ForeignOnnxFile as file:
        settings = OnlineSettings.parse(given)
        if _is_streamed(bars, settings):
            raise
        return file.policy(Panel.read(bars, settings), settings)


def _read_file(bars: Source, settings: OnlineSettings, untried_policy: Policy | None) -> Panel:
    """Read and validate a file of bars as a backtest would, and return them as a panel.

    `untried_policy` is the starting policy if the registry has no bars yet. Only then must the file be long enough to
    warm up the policy's features.
    """
    panel = Panel.read(bars, settings)
    observed = panel
    if untried_policy is not None:
        observed = with_features(panel, settings)
        _refuse_look_ahead(observed.computed_causality)
    simulation = Simulation.build(observed, settings.market(), untried_policy.layout if untried_policy else None)
    if untried_policy is not None:
        warn_of_default_fee(panel, settings)
        warn_of_misuse(untried_policy, panel, simulation.require(Period.from_settings(settings)))
    return panel


def _try_strategy(strategy: Strategy, panel: Panel | None, settings: OnlineSettings) -> None:
    """Refuse a strategy that fails or looks ahead on a new registry's file of bars. With a feed, `panel` is None."""
    if panel is None:
        if settings.stamps == "close":
            raise InputError(
                "A strategy does not say how long its bars are, which --stamps close needs for a feed. "
                "Start the registry on a file of earlier bars, and then go on with the feed."
            )
        return
    warn_of_default_fee(panel, settings)
    panel = with_features(panel, settings)
    _refuse_look_ahead(panel.computed_causality)
    _refuse_look_ahead(
        decide(strategy, panel, settings.portfolio, Period.from_settings(settings), settings.seed).causality
    )


def _refuse_look_ahead(causality: Causality | None) -> None:
    if causality is not None and causality.status == "violated":
        raise InputError(f"Paper trading cannot use later bars. {causality.reason}")


def _poll_feed(source: Source, runner: Runner, received: list[int]) -> Iterator[pd.DataFrame]:
    """Yield tables of bars as they arrive from a feed.

    Stop when the feed closes, passes the `end` date or is silent for `idle_seconds`, or when `received` has a signal.
    """
    settings = runner.settings
    with closing(open_feed(source, settings, runner.state.bar_ns, runner.faults, runner.state)) as feed:
        last_arrival = time.monotonic()
        while not (received or feed.ended or runner.validator.past_end):
            bars = feed.poll()
            if bars is not None:
                yield bars
                last_arrival = time.monotonic()
            elif settings.idle_seconds and time.monotonic() - last_arrival > settings.idle_seconds:
                break
    runner.validator.finish()


@contextmanager
def _summarised_if_refused(runner: Runner, bars: Source, out: Path | None, notices: list[str]) -> Iterator[None]:
    """Write the trading results so far to the folder `out` if the `with` block rejects a live feed's data.

    The block's `InputError` is then raised again. The report lists it with the warnings in `notices`.
    """
    try:
        yield
    except InputError as error:
        if out is not None and runner.streamed:
            with suppress(InputError):
                summarise(runner, bars, out, [f"Trading stopped early. {error}", *notices, *runner.faults.notices])
        raise


def check_streamed_batch(batch: Batch, runner: Runner, untried_policy: Policy | None) -> None:
    """Warn of missing features in a feed's batch, and of bars that do not suit a policy that has not traded before."""
    if untried_policy is not None:
        _warn_once_of_misuse(untried_policy, batch, runner.faults)
    _warn_once_of_missing_features(batch, runner)


def _warn_once_of_misuse(policy: Policy, batch: Batch, faults: FeedFaults) -> None:
    """Warn if a feed's bars overlap the policy's training dates, or are of another length than it learned on."""
    traded = batch.traded_rows()
    if not traded:
        return
    messages: list[str] = []
    with collecting_notices(messages, repeat=False):
        warn_of_misuse(policy, batch.panel, traded)
    for message in messages:
        faults.notify(message, topic=message)


def _warn_once_of_missing_features(batch: Batch, runner: Runner) -> None:
    """Warn, once for each user-supplied feature column, of the first traded bar in which its value is missing."""
    rows = np.array([row for rows in batch.traded_rows().values() for row in rows], int)
    for name in runner.history.user_features:
        missing = rows[~np.isfinite(batch.panel.column(name)[rows])]
        if len(missing):
            where = batch.panel.describe_row(missing[0])
            message = f"{name} is missing, first in {where}; such a bar takes the last value before it."
            runner.faults.notify(message, topic=name)
