"""Seeded runs of the desk, and of all of live trading, under faults and crashes, judged by the venue's books."""

import math
import random
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from tests.support.live import FIRST_LIVE_BAR, SERVERS, SYMBOLS, flat_bars, live, market_bars, open_bar, venue_for
from tradesim.market import DAY_NS
from tradesim.strategies import Strategy
from tradesim.venues import VenueError
from tradesim_agents.online.live import bookkeeping
from tradesim_agents.online.live.connecting import connect
from tradesim_agents.online.live.desk import Desk
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.records import Records, create_records, open_records
from tradesim_agents.online.live.session import BackOff
from tradesim_agents.online.live.sizing import Target
from tradesim_agents.online.live.types import Account, Holding, Mode
from tradesim_agents.online.registry import Registry

CAPITAL = 10_000.0
DECISIONS = 3
LIVE_BARS = 4
MAX_ROUNDS = 200
CRASH_RATE = 0.015  # before and after each commit
SEND_CRASH_RATE = 0.06  # before and after each order is sent or cancelled
ORDER_FAULTS = {
    **dict.fromkeys(["lost_reply", "error_after_success", "unknown_outcome", "late_request"], 0.07),
    **dict.fromkeys(["lost_request", "outage"], 0.04),
    **{"throttle": 0.02, "partial_fill": 0.25, "slow_fill": 0.25, "lagging_position": 0.4},
}
CANCEL_FAULTS = dict.fromkeys(["lost_reply", "error_after_success", "late_request", "lost_request", "outage"], 0.07)
STUCK_RATE = 0.4  # of the orders that a later decision soon overtakes
READ_FAULTS = {"lost_reply": 0.01, "outage": 0.01}
ID_FIELDS = ("newClientOrderId", "orderLinkId", "client_order_id")
WEIGHTS_IN_VOLUMES = Strategy(lambda bars: (bars["volume"] % 1000 - 500) / 100, cuts=0)


def places_order(request):
    return request.method == "POST" and not request.path.endswith("cancel")


def _end_ms(order):
    """Return when an order at the venue stopped being open, which for a stuck one may be never."""
    return math.inf if order.is_open else order.cancelled_ms or order.due_ms


class Crash(BaseException):
    """The process has died."""


class Trial(NamedTuple):
    problems: set  # of "doubled", "passed", "diverged" and "misbooked"
    orders: int  # that the venue accepted
    cancelled: int  # of those orders
    faults: Counter


class Rig:
    """One venue and one client, which serve many runs. The keys must be in the environment."""

    def __init__(self, venue, name):
        self.venue = venue
        self.name = name
        self.symbols = SYMBOLS[name][:2]
        self.broker, _ = connect(LiveOptions(name, Mode.DEMO, venue.url), self.symbols, DAY_NS, venue.clock)

    def run(self, seed):
        """Trade to a few random decisions, some of which come while orders are in flight."""
        venue = self.venue
        venue.reset(seed)
        self.random = random.Random(seed)
        self.goals = {}  # the latest decision
        self.goal_of_order = {}
        venue.on_request = self._note_goal
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            now = venue.clock.now.value
            holdings = {symbol: Holding() for symbol in self.symbols}
            # The cap is what positions are sized from, so the real units are the book's, whatever the fees.
            account = Account(self.name, "demo", True, 0, True, 2 * CAPITAL, now, CAPITAL, holdings=holdings)
            create_records(folder, account)
            for decision in range(DECISIONS):
                self.goals = {symbol: self._draw_goal(symbol) for symbol in self.symbols}
                is_cut_short = decision < DECISIONS - 1 and self.random.random() < 0.5
                self._set_faults(is_cut_short)
                self._trade(folder, decision, self.random.randint(1, 4) if is_cut_short else MAX_ROUNDS)
            with open_records(folder) as records:
                account = records.read_account()
        return self._judge(account)

    def _judge(self, account):
        """Let whatever is still on its way arrive, and return the run's outcome."""
        venue = self.venue
        venue.clock.advance(60)
        venue.account.settle()
        orders = venue.account.orders
        cancelled = sum(order.cancelled_ms is not None for order in orders)
        return Trial(self._problems(account), len(orders), cancelled, venue.faults.seen)

    def _set_faults(self, is_cut_short):
        """Set one decision's faults. An order gets stuck only if a later decision is coming, which cancels it."""
        faults = self.venue.faults
        faults.clear()
        faults.at_random("order", "POST", **ORDER_FAULTS, stuck_order=STUCK_RATE if is_cut_short else 0)
        faults.at_random("order", "DELETE", **CANCEL_FAULTS)  # Bybit cancels with a POST.
        faults.at_random("", "GET", **READ_FAULTS)

    def _draw_goal(self, symbol):
        lot = Decimal(repr(self.broker.instruments[symbol].lot))
        return self.random.choice([-1, 0, 1, 1]) * self.random.randint(1, 40) * lot

    def _note_goal(self, request):
        if places_order(request):
            (order_id,) = (request.params[name] for name in ID_FIELDS if name in request.params)
            self.goal_of_order[order_id] = dict(self.goals)

    def _trade(self, folder, decision, rounds):
        """Do rounds until the desk is at rest. Nothing but the files is kept from one round to the next."""
        back_off = BackOff()
        for _ in range(rounds):
            try:
                with open_records(folder) as records:
                    seconds = back_off.attempt(lambda records=records: self._round(records, decision))
            except Crash:
                self.venue.faults.seen["crash"] += 1
                seconds = 0.1
            if not seconds:
                return
            # Short pauses meet the venue's delays, and long ones save rounds.
            self.venue.clock.sleep(seconds * self.random.choice([0.1, 0.1, 1, 1]) + self._owed_pause())

    def _owed_pause(self):
        throttled_s = max(self.venue.throttled_until_ms - self.venue.clock.ms, 0) / 1000
        return throttled_s + self.random.choice([0, 0, 0, 70])

    def _round(self, records, decision):
        holdings = records.read_account().holdings
        targets = {
            symbol: Target(decision, 1.0, 1.0, float(goal), True, CAPITAL, 0)
            for symbol, goal in self.goals.items()
            if holdings[symbol].bar_time != decision
        }
        with self._crashing():
            return float(Desk(self.broker, records).trade(targets, self.symbols))

    @contextmanager
    def _crashing(self):
        """Let the process die just before and just after any commit, to either database, order or cancellation."""

        def crashing_transaction(transaction):
            @contextmanager
            def crashing(*arguments):
                with transaction(*arguments):
                    yield
                    self._maybe_crash(CRASH_RATE)
                self._maybe_crash(CRASH_RATE)

            return crashing

        def crashing_request(request):
            def crashing(broker, order):
                self._maybe_crash(SEND_CRASH_RATE)
                try:
                    request(broker, order)
                finally:
                    self._maybe_crash(SEND_CRASH_RATE)

            return crashing

        adapter = type(self.broker)
        with (
            mock.patch.object(Records, "transaction", crashing_transaction(Records.transaction)),
            mock.patch.object(Registry, "transaction", crashing_transaction(Registry.transaction)),
            mock.patch.object(adapter, "send", crashing_request(adapter.send)),
            mock.patch.object(adapter, "cancel", crashing_request(adapter.cancel)),
        ):
            yield

    def _maybe_crash(self, rate):
        if self.random.random() < rate:
            raise Crash

    def _problems(self, account):
        """Judge the run from the venue's orders, positions and cash."""
        books = self.venue.account
        problems = set()
        if len(self.goal_of_order) < sum(map(places_order, self.venue.requests)):
            problems.add("doubled")  # An id was sent twice.
        for index, order in enumerate(books.orders):
            earlier = [other for other in books.orders[:index] if other.symbol == order.symbol]
            if any(_end_ms(other) > order.created_ms for other in earlier):
                problems.add("doubled")  # An earlier order was still open.
            before = sum(other.filled for other in earlier)
            goal = self.goal_of_order[order.client_id][order.symbol]
            if not min(before, goal) <= before + order.units <= max(before, goal):
                problems.add("passed")
        if any(books.positions[symbol] != goal for symbol, goal in self.goals.items()):
            problems.add("diverged")
        cash = sum(-float(fill.units) * fill.price - fill.fee for fill in books.fills)
        if abs(sum(holding.cash for holding in account.holdings.values()) - cash) > 1e-6:
            problems.add("misbooked")
        return problems


@contextmanager
def rig_for(name):
    """Yield a `Rig` whose market stays open for the length of any run."""
    bars = market_bars(name, 3, every="1D").drop(columns="funding_rate", errors="ignore")
    now = bars["timestamp"].max().normalize().replace(hour=14, minute=35)
    with SERVERS[name](bars, now=now, lot="1" if name == "alpaca" else "0.1", slippage_bps=3) as venue:
        yield Rig(venue, name)


class WholeRig(Rig):
    """Runs all of live trading: the feed, the runner and the desk. After a crash it starts again from the files.

    Prices are flat and trading is free, so a weight of 1% is one unit. The strategy reads its weights from the volumes.
    """

    def run(self, seed):
        """Trade a few bars, of which some end while orders are in flight, and some while the process is dead."""
        venue = self.venue
        self.random = random.Random(seed)
        bars = flat_bars(self.name, len(self.symbols))
        percents = [self.random.choice([-1, 0, 1, 1]) * self.random.randint(1, 40) for _ in range(len(bars))]
        venue.list_bars(bars.assign(volume=1000 * bars["volume"] + 500 + percents))
        goals = bars.assign(goal=percents).pivot(index="timestamp", columns="symbol", values="goal")
        venue.reset(seed)
        self.goal_of_order = {}
        venue.on_request = self._note_goal
        self._given = {"fee_bps": 0, "cash": CAPITAL, "portfolio": self.random.random() < 0.5}
        self._follower = None

        with tempfile.TemporaryDirectory() as name, self._crashing(), ExitStack() as self._process:
            folder = Path(name) / "registry"
            for bar in range(LIVE_BARS):
                open_bar(venue, FIRST_LIVE_BAR + bar)
                self.goals = goals.iloc[FIRST_LIVE_BAR + bar - 1].to_dict()
                is_cut_short = bar < LIVE_BARS - 1 and self.random.random() < 0.5
                self._set_faults(is_cut_short)
                self._follow(folder, self.random.randint(0, 4) if is_cut_short else MAX_ROUNDS)
            account = self._follower.desk.records.read_account()
        return self._judge(account)

    def _follow(self, folder, steps):
        """Take steps until two have passed with the desk at rest. The first may only finish an older download."""
        back_off = BackOff()
        quiet_steps = 0

        def step():
            nonlocal quiet_steps
            seconds = self._follower.step()
            quiet_steps = 0 if self._follower.is_busy else quiet_steps + 1
            return seconds

        for _ in range(steps):
            seconds = 0.1
            try:
                if self._follower is None:
                    opening = live(self.venue, WEIGHTS_IN_VOLUMES, folder, self._given, history_bars=60)
                    self._follower = self._process.enter_context(opening)
                seconds = back_off.attempt(step)
                if quiet_steps == 2:
                    return
            except (Crash, VenueError):  # A request that fails as the process starts ends it too.
                self.venue.faults.seen["crash"] += 1
                self._process.close()
                self._follower = None
            self.venue.clock.sleep(seconds * self.random.choice([0.1, 1]) + self._owed_pause())


@contextmanager
def whole_rig_for(name):
    """Yield a `WholeRig` on a venue that charges nothing."""
    with venue_for(name, flat_bars(name, 2), fee_bps=0, lot=1) as venue:
        yield WholeRig(venue, name)


def _send_before_recording(desk, account, order):
    try:
        desk.broker.send(order)
    except VenueError as error:
        if not desk.broker.is_refusal(error):
            desk.books.save(account, order)
        raise
    desk.books.save(account, order)


def _trust_the_position(books, account, reading):
    for symbol in account.holdings.keys() - reading.unsettled:
        account.holdings[symbol].units = reading.balance.positions.get(symbol, 0.0)


def without(protection, rig):
    """Return a context in which the desk lacks one of its protections."""
    return {
        "recording first": mock.patch.object(Desk, "_send", _send_before_recording),
        "looking up": mock.patch.object(rig.broker, "is_refusal", return_value=True),
        "waiting": mock.patch.object(bookkeeping, "SETTLING_NS", 0),
        "own fills": mock.patch.object(bookkeeping.Bookkeeper, "_compare_positions", _trust_the_position),
    }[protection]


PROTECTIONS = ("recording first", "looking up", "waiting", "own fills")
