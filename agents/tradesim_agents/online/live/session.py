"""One run of `tradesim live`, and the commands that halt it, close its positions and let it go on."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tradesim.errors import InputError, notify
from tradesim.evaluation import check_not_a_run
from tradesim.market import MINUTE_NS, SECOND_NS, stamp
from tradesim.strategies import Strategy
from tradesim.venues import Clock, VenueError
from tradesim_agents import signals
from tradesim_agents.online.live.bookkeeping import SETTLING_NS
from tradesim_agents.online.live.brokers.base import current_session
from tradesim_agents.online.live.brokers.dry_run import DryRun
from tradesim_agents.online.live.connecting import connect
from tradesim_agents.online.live.desk import Desk
from tradesim_agents.online.live.follower import Follower
from tradesim_agents.online.live.opening import open_live
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.records import Records, open_records
from tradesim_agents.online.live.types import Halt, Mode, Order
from tradesim_agents.online.summary import summarise

OnOrder = Callable[[Order], None]

MAX_BACK_OFF_SECONDS = 60
CLOSING_NS = SETTLING_NS + MINUTE_NS  # how long `halt` tries to close the positions
CLOSING_PAUSE_SECONDS = 2.0  # A round makes five requests, and Alpaca allows 200 a minute.
# A ban grows with each request, and a bad key or a blocked country needs the user.
_FATAL_STATUSES = (401, 403, 418, 451)
_FATAL_KINDS = ("AuthenticationError", "PermissionDenied")
_HALT_NEWS = {
    None: "the halt was lifted",
    Halt.KEEP: "trading was halted",
    Halt.CLOSE: "trading was halted, and the positions are to be closed",
}


class BackOff:
    """Calls a function that talks to a venue, and after a failure says how long to wait before calling it again."""

    def __init__(self) -> None:
        self._failures = 0

    def attempt(self, step: Callable[[], float]) -> float:
        """Return the seconds that `step` asks to wait or, if it fails in a way that may pass, a growing pause."""
        try:
            seconds = step()
        except VenueError as error:
            if error.status in _FATAL_STATUSES or error.kind in _FATAL_KINDS:
                raise
            notify(f"{error} Trying again.")
            self._failures += 1
            return max(error.retry_after_s or 0, min(2 ** (self._failures - 1), MAX_BACK_OFF_SECONDS))
        self._failures = 0
        return seconds


def run(
    options: LiveOptions,
    given: dict[str, Any],
    start_from: Path | Strategy | None,
    folder: Path,
    out: Path | None = None,
    on_order: OnOrder = lambda _: None,
    clock: Clock = time,
    on_start: Callable[[dict[str, Any]], None] = lambda _: None,
) -> dict[str, Any]:
    """Trade until a signal, the `end` date or `idle_seconds` stops it. Return the book's summary and the account's.

    Positions stay open, and the policy's open orders are cancelled. `on_order` is called with each order once its
    outcome is known, and `on_start` with the account once every check has passed.
    """
    folder = folder.expanduser()
    if out is not None:
        check_not_a_run(out.expanduser())
    with open_live(options, given, start_from, folder, on_order, clock) as follower:
        on_start(describe_account(follower.desk.records))
        try:
            with signals.deferred() as received:
                _trade(follower, received, clock)
                _cancel_before_stopping(follower.desk)
        except Exception:
            notify(f"Any positions are still open. `tradesim registry halt --close --registry {folder}` closes them.")
            raise
        runner = follower.runner
        summary = summarise(runner, folder, out and out.expanduser(), list(runner.faults.notices))
        summary["account"] = describe_account(follower.desk.records)
    summary["registry"] = str(folder)
    summary["out"] = str(out) if out is not None and summary["bars"] else None
    return summary


def _trade(follower: Follower, received: list[int], clock: Clock) -> None:
    """Take one step after another, until `received` has a signal or the bars end."""
    runner = follower.runner
    back_off = BackOff()
    arrivals = follower.feed.arrivals
    halt = follower.desk.records.read_halt()
    idle_seconds = 0.0  # Waits are counted, and not read off the machine's clock, which may be set back.
    while not (received or runner.validator.past_end):
        last_halt, halt = halt, follower.desk.records.read_halt()
        if halt != last_halt:
            notify(f"At {stamp(int(clock.time()) * SECOND_NS):%Y-%m-%d %H:%M:%S} UTC, {_HALT_NEWS[halt]}.")
        seconds = back_off.attempt(follower.step)
        if follower.feed.arrivals != arrivals:
            arrivals = follower.feed.arrivals
            idle_seconds = 0.0
        idle_seconds += seconds
        if runner.settings.idle_seconds and idle_seconds > runner.settings.idle_seconds:
            return
        while not received and seconds > 0:  # in short sleeps, so that a signal is soon seen
            clock.sleep(min(seconds, 1.0))
            seconds -= 1.0


def _cancel_before_stopping(desk: Desk) -> None:
    """Cancel the policy's open orders, so that none fills while nothing watches it. A failure only gets a notice."""
    try:
        desk.cancel_policy_orders("tradesim is stopping")
    except VenueError as error:
        notify(f"An order may still be open, so check the account at the venue. {error}")


def describe_account(records: Records) -> dict[str, Any]:
    """Return the real account's mode, money, positions and pending orders, as they were last read."""
    account = records.read_account()
    return {
        "broker": account.broker,
        "mode": account.mode,
        "capital": account.capital,
        "equity": account.equity,
        "positions": {symbol: holding.units for symbol, holding in account.holdings.items() if holding.units},
        "pending_orders": [order.id for order in records.pending_orders()],
        "halt": records.read_halt(),
        "stop": account.stop,
    }


def halt(
    folder: Path, close: bool = False, url: str | None = None, clock: Clock = time, on_order: OnOrder = lambda _: None
) -> dict[str, Any]:
    """Stop a registry's orders and, with `close`, close its positions. This works whether or not its runner is alive.

    Return the account as it is afterwards. Raise `InputError` if a position could not be closed.
    """
    with open_records(folder.expanduser()) as records:
        records.set_halt(Halt.CLOSE if close else Halt.KEEP)
        if close:
            try:
                _close_positions(records, url, clock, on_order)
            except InputError as error:
                raise InputError(
                    f"Trading is halted, but not everything is closed. {error} A running `tradesim live` closes the "
                    "rest when it can. If none is running, give this command again."
                ) from None
        with records.locked():  # An order that was already being sent is then among the pending ones.
            return describe_account(records)


def _close_positions(records: Records, url: str | None, clock: Clock, on_order: OnOrder) -> None:
    """Do the desk's rounds until the account is flat, or raise `InputError` that says what is left."""
    account = records.read_account()
    if account.has_url != (url is not None):
        how = "with" if account.has_url else "without"
        raise InputError(f"This registry trades {how} --url, so do the same.")
    options = LiveOptions(account.broker, Mode(account.mode), url, account.max_capital)
    broker, _ = connect(options, list(account.holdings), account.bar_ns, clock)
    desk = Desk(DryRun(broker, records) if options.mode == Mode.DRY else broker, records, on_order)

    with records.locked() as account, records.transaction(account):
        for holding in account.holdings.values():  # Earlier refusals must not delay this.
            holding.failures = 0
            holding.next_order_at = 0

    def close_some() -> float:
        """Do one round, and return the seconds until the next, or 0 if no more can be done."""
        now = broker.now()
        if current_session(broker.sessions(now), now) is None:
            desk.cancel_policy_orders("trading is halted")  # They would otherwise fill at the next open.
            if _has_positions(records):
                raise InputError("The market is closed.")
        return CLOSING_PAUSE_SECONDS if desk.trade({}, fresh=()) else 0.0

    back_off = BackOff()
    seconds_left = CLOSING_NS / SECOND_NS
    while (seconds := back_off.attempt(close_some)) and seconds_left > 0:
        clock.sleep(seconds)
        seconds_left -= seconds
    if _has_positions(records):
        left = describe_account(records)
        held = ", ".join(f"{units:g} of {symbol}" for symbol, units in left["positions"].items()) or "nothing"
        raise InputError(
            f"By its own fills the registry holds {held}, and "
            f"{len(left['pending_orders'])} of its orders are pending. Check the account at {account.broker}."
        )


def _has_positions(records: Records) -> bool:
    """Return whether the account holds anything, or has an order that may yet fill."""
    with records.locked() as account:
        return any(holding.units for holding in account.holdings.values()) or bool(records.pending_orders())


def resume(folder: Path) -> dict[str, Any]:
    """Lift a halt, so that a running `tradesim live` trades back to the policy's positions. Return the account."""
    with open_records(folder.expanduser()) as records:
        records.set_halt(None)
        return describe_account(records)
