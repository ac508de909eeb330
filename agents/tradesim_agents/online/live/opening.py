"""Sets up live trading: checks the policy and the account, opens the registry, and catches up on the venue's bars."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tradesim.config import merge
from tradesim.errors import InputError, collecting_notices, format_list, notify
from tradesim.evaluation import load_policy
from tradesim.holdout import locked_holdout
from tradesim.market import DAY_NS, Panel, Period, parse_interval, show_length, stamp
from tradesim.policies import Policy
from tradesim.strategies import Strategy, as_strategy, decide, with_features
from tradesim.venues import AlpacaSource, Clock, Source, keys_withheld, retrying
from tradesim_agents.online import opening
from tradesim_agents.online.history import VOLATILITY_LEAD_IN_NS
from tradesim_agents.online.live.brokers.base import Broker
from tradesim_agents.online.live.brokers.dry_run import DryRun
from tradesim_agents.online.live.connecting import connect
from tradesim_agents.online.live.desk import Desk
from tradesim_agents.online.live.feed import VenueFeed
from tradesim_agents.online.live.follower import Follower
from tradesim_agents.online.live.options import LiveOptions, check_tradable, needs_of
from tradesim_agents.online.live.records import LOCK, Records, create_records, open_records
from tradesim_agents.online.live.types import Account, Holding, Mode, Order
from tradesim_agents.online.registry import DATABASE, ORDERS, Registry, open_registry
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.session import check_streamed_batch
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.online.state import LoopState

# A venue's bars are as traded and stamped at their opens. Its funding and its events are what really happened.
_READING = {
    "follow": True,
    "stamps": "open",
    "adjust": True,
    "dividends_in_prices": False,
    "funding_hours": None,
    "trust": ["funding", "dividends", "jumps"],
}
# The time that passes for each unit of time in a stock's bars, given nights, weekends and holidays.
DAILY_STRETCH = 1.5
INTRADAY_STRETCH = 5.5


@contextmanager
def open_live(
    options: LiveOptions,
    given: dict[str, Any],
    start_from: Path | Strategy | None,
    folder: Path,
    on_order: Callable[[Order], None] = lambda _: None,
    clock: Clock = time,
) -> Iterator[Follower]:
    """Yield a follower whose book has caught up with the venue's bars. No order has been sent yet.

    `start_from` is a training run, which an existing registry does not need, or a strategy, which it does.
    """
    strategy = as_strategy(start_from)
    run = None if strategy or isinstance(start_from, Strategy) or start_from is None else start_from.expanduser()
    _check_policy_is_given(start_from, run, folder)
    policy = None if run is None else load_policy(run)
    given = _without_lots(merge({"frozen": True} if strategy else {}, given, _READING))

    with ExitStack() as stack:
        registry = stack.enter_context(open_registry(folder, write=True, create=start_from is not None))
        stack.callback(_discard_unused_records, registry)
        stored = _stored_account(registry, options)
        state, policy, settings = opening.resolve_start(registry, strategy, policy, given)
        symbols = _symbols(settings, stored)
        bar_ns = _bar_length(options, stored, None if strategy else policy, None if strategy else state)
        if stored is None:
            settings = _with_live_defaults(settings, given, options, len(symbols))
        check_tradable(settings, bar_ns)

        broker, source = connect(options, symbols, bar_ns, clock)
        stack.enter_context(keys_withheld())  # from the processes that retrain, and from the user's own code
        _check_listed(broker, symbols, options, is_new=stored is None)
        if options.mode != Mode.DRY:
            broker.check_account(needs_of(settings))
        now = broker.now()
        retrying(options.broker, partial(_check_bars_come_in_time, source, symbols[0], now), clock)
        if stored is None:
            create_records(folder, _new_account(broker, options, settings, bar_ns, now))
        records = stack.enter_context(open_records(folder))
        desk = Desk(DryRun(broker, records) if options.mode == Mode.DRY else broker, records, on_order)

        last_times = dict.fromkeys(broker.instruments, now - _history_ns(options, settings, bar_ns))
        last_times |= _last_stored_times(registry, broker)
        feed = VenueFeed(source, last_times, settings)
        bars = retrying(options.broker, lambda: feed.poll(broker.sessions(now), now), clock)
        if stored is None:
            settings = _starting_at_latest(settings, bars, symbols, options)
            _try_own_code(strategy, bars, settings)
        if state is None:
            assert policy is not None
            state = opening.start_registry(registry, policy, run, settings)

        runner = Runner(registry, state, settings, streamed=True, strategy=strategy, holdout=locked_holdout(folder))
        stack.enter_context(closing(runner))
        feed.faults = runner.faults
        runner.start()
        _set_limits(records, options, settings)
        untried_policy = policy if stored is None and strategy is None else None
        follower = Follower(
            runner, feed, desk, partial(check_streamed_batch, runner=runner, untried_policy=untried_policy)
        )
        for table in runner.adapted_to(iter([] if bars is None else [bars])):
            follower.trade_on_paper(table)
        if state.time is None:
            notify("Nothing is traded until more bars have come. With a new --registry, a longer --history gets them.")
        if options.adopt:
            desk.adopt_positions()
        yield follower


def _check_policy_is_given(start_from: Path | Strategy | None, run: Path | None, folder: Path) -> None:
    """Refuse a `run` that does not exist, such as the name of a baseline, and a new registry without any policy."""
    choices = "a run folder that `tradesim train` wrote, or a strategy as FILE.py:NAME"
    if run is not None and not run.exists():
        raise InputError(
            f"There is no run folder {run}. Give --policy {choices}. To trade a baseline or fixed weights, write it as "
            "a strategy, or get its orders from `tradesim orders`."
        )
    if start_from is None and not (folder / DATABASE).exists():
        raise InputError(f"There is no registry in {folder}. To start one, give --policy {choices}.")


def _check_bars_come_in_time(source: Source, symbol: str, now: int) -> None:
    """Refuse a feed that is so late that each bar would be stale when it came, and nothing would ever be traded."""
    if isinstance(source, AlpacaSource) and source.delay_ns(symbol, stamp(now)) >= source.length_ns:
        raise InputError(
            f"Your Alpaca plan gives bars of {show_length(source.length_ns)} too late to trade on. "
            "Give --feed iex, or subscribe to the sip feed."
        )


def _try_own_code(strategy: Strategy | None, bars: pd.DataFrame | None, settings: OnlineSettings) -> None:
    """Run the user's functions on a new registry's past bars. The runner would take an error for a lack of bars."""
    if strategy is None and settings.feature_fn is None:
        return
    with collecting_notices([], repeat=False):  # The runner gives them too.
        panel = with_features(Panel.read(bars, settings), settings)
        if strategy is not None:
            decide(strategy, panel, settings.portfolio, Period(), settings.seed, check=False)


def _stored_account(registry: Registry, options: LiveOptions) -> Account | None:
    """Return the registry's real account, or None if it has yet to take a bar. Refuse one of another kind."""
    folder = registry.folder
    _discard_unused_records(registry)
    if not (folder / ORDERS).exists():
        if registry.has_bars():
            raise InputError(
                f"{folder} has traded on paper, or has lost its {ORDERS}. Restore that, or choose a new --registry."
            )
        return None
    if not registry.has_bars():
        raise InputError(f"{folder} has the orders of a registry that is gone. Restore it, or choose a new --registry.")
    with open_records(folder, write=False) as records:
        account = records.read_account()
    options.check_same_as(account)
    return account


def _discard_unused_records(registry: Registry) -> None:
    """Delete the real account's records if a first start failed before any bar, so that the next may differ."""
    folder = registry.folder
    if not (folder / ORDERS).exists() or registry.has_bars():
        return
    with open_records(folder) as records:
        if records.has_orders():
            return
    (folder / ORDERS).unlink()
    (folder / LOCK).unlink(missing_ok=True)


def _symbols(settings: OnlineSettings, stored: Account | None) -> list[str]:
    """Return the symbols to trade, which never change once a registry has started."""
    symbols = sorted(set(settings.symbol or ()))
    if not symbols:
        raise InputError("Give the symbols to trade, as in --symbol AAPL,MSFT or --symbol BTC/USDT:USDT.")
    if stored is not None and symbols != sorted(stored.holdings):
        raise InputError(
            f"This registry trades {format_list(sorted(stored.holdings))}. Leave --symbol out, or choose a new "
            "--registry."
        )
    return symbols


def _bar_length(options: LiveOptions, stored: Account | None, policy: Policy | None, state: LoopState | None) -> int:
    """Return the length of the bars to trade. Only a strategy, which has no `policy` or `state` here, needs `every`."""
    asked = None if options.every is None else parse_interval(options.every).length_ns
    known = stored or state or (policy.layout if policy else None)
    if known is None and asked is None:
        raise InputError("A strategy does not say how long its bars are. Give that, as in --every 1h.")
    if known is not None and asked not in (None, known.bar_ns):
        raise InputError(f"This policy's bars are not of {options.every}. Leave --every out.")
    return asked or (known.bar_ns if known else 0)


def _with_live_defaults(
    settings: OnlineSettings, given: dict[str, Any], options: LiveOptions, symbols: int
) -> OnlineSettings:
    """Return a new registry's settings, with the defaults that suit real money in place of those for paper trading."""
    defaults = {"explore_share": 0.0}
    if options.max_capital is not None:
        defaults["cash"] = options.max_capital / (1 if settings.portfolio else symbols)
    if not settings.portfolio:  # A strategy's targets have no other bound.
        defaults["guard.max_position"] = settings.largest_position
    return OnlineSettings.parse(_without_lots(settings.plain()), defaults, given)


def _without_lots(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested settings without any `lot_size`. The venue's lots apply, and rounding twice would lose one."""
    return {
        name: _without_lots(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name != "lot_size"
    }


def _starting_at_latest(
    settings: OnlineSettings, bars: pd.DataFrame | None, symbols: Sequence[str], options: LiveOptions
) -> OnlineSettings:
    """Return the settings with the book starting at the venue's latest bar, unless the user has given a `start`."""
    missing = set(symbols) - set(() if bars is None else bars["symbol"])
    if bars is None or missing:
        raise InputError(f"{options.broker} has no recent bars of {format_list(sorted(missing))}.")
    if settings.start is not None:
        return settings
    return settings.model_copy(update={"start": stamp(bars["timestamp"].max().value).isoformat()})


def _check_listed(broker: Broker, symbols: Sequence[str], options: LiveOptions, is_new: bool) -> None:
    """Refuse a new registry's symbols that the venue does not trade, and report those that it has since dropped."""
    unlisted = format_list([symbol for symbol in symbols if symbol not in broker.instruments])
    if unlisted and is_new:
        example = "AAPL" if options.broker == "alpaca" else "BTC/USDT:USDT"
        raise InputError(f"{options.broker} does not trade {unlisted}. Its symbols are written like {example}.")
    if unlisted:
        notify(f"{options.broker} no longer trades {unlisted}. Check what has become of any position in it.")


def _new_account(broker: Broker, options: LiveOptions, settings: OnlineSettings, bar_ns: int, now: int) -> Account:
    """Return a new registry's account, after checking that the venue's has the money and none of the positions."""
    capital = settings.cash * (1 if settings.portfolio else len(broker.instruments))
    capital = min(capital, options.max_capital or math.inf)
    if options.mode != Mode.DRY:
        balance = broker.balance()
        if balance.equity < capital:
            raise InputError(
                f"The account has {balance.equity:,.2f}, and the policy would trade with {capital:,.2f}. "
                "Give a lower --max-capital."
            )
        if balance.positions and not options.adopt:
            held = format_list([f"{units:g} of {symbol}" for symbol, units in sorted(balance.positions.items())])
            raise InputError(
                f"The account already holds {held}. Close that first, leave it out of --symbol, or give --adopt to let "
                "the policy trade it, and perhaps sell it."
            )
    return Account(
        broker=options.broker,
        mode=options.mode,
        has_url=options.url is not None,
        bar_ns=bar_ns,
        is_portfolio=settings.portfolio,
        capital=capital,
        started_at=now,
        feed=options.feed,
        equity=capital,
        checked_equity=capital,
        peak=capital,
        holdings={symbol: Holding() for symbol in sorted(broker.instruments)},
    )


def _set_limits(records: Records, options: LiveOptions, settings: OnlineSettings) -> None:
    """Store this run's limits with the account. One on money that is left out keeps its last value."""
    with records.locked() as account, records.transaction(account):
        if options.max_capital not in (None, account.max_capital):
            account.max_capital = options.max_capital
            for holding in account.holdings.values():
                holding.simulated_orders = None  # The positions are sized again at once.
        account.max_order = options.max_order or account.max_order
        account.daily_loss = settings.guard.daily_loss
        account.max_drawdown = settings.max_drawdown
    if records.read_halt() is not None:
        notify(f"Trading is halted. `tradesim registry resume --registry {records.folder}` lets it go on.")


def _history_ns(options: LiveOptions, settings: OnlineSettings, bar_ns: int) -> int:
    """Return how far back a new registry's bars go, so that its features and its volatility are warmed up."""
    stretch = 1.0
    if options.broker == "alpaca":
        stretch = DAILY_STRETCH if bar_ns == DAY_NS else INTRADAY_STRETCH
    measures_risk = settings.sized_by_risk or settings.portfolio
    return max(int(options.history_bars * bar_ns * stretch), VOLATILITY_LEAD_IN_NS if measures_risk else 0)


def _last_stored_times(registry: Registry, broker: Broker) -> dict[str, int]:
    """Return the time of the last bar that the registry has of each symbol that the venue still trades."""
    rows = registry.sql.execute("SELECT symbol, max(time) FROM ledger GROUP BY symbol")
    return {symbol: time for symbol, time in rows if symbol in broker.instruments}
